//! Applies changes to the settings as they happen. If a change is invalid or leaves the settings empty, the last good
//! settings stay in force.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde_json::json;

use super::{ActorContext, LeaderContext, events::InvolvedObject, state};
use crate::{
    cluster::Kind,
    config::{CONFIG_MAP_KEY, CONFIG_MAP_NAME, Settings, SettingsError},
    feed::files,
    model::{Key, printable},
    state::State,
};

/// Follows `file` if one is given, and otherwise the settings ConfigMap.
pub async fn run(context: ActorContext, file: Option<PathBuf>) {
    let following = async {
        match file {
            Some(path) => follow_file(&context, &path).await,
            None => follow_config_map(&context).await,
        }
    };
    context.stopping.run_until_cancelled(following).await;
}

pub fn read_file(path: &Path) -> Result<Settings, SettingsError> {
    let text = files::read_text(path, MAX_FILE_BYTES).map_err(SettingsError::new)?;
    Settings::parse_file(&text).map_err(|error| SettingsError::new(format!("{}: {error}", path.display())))
}

/// Whether settings other than the defaults are in force.
fn has_custom_settings(context: &ActorContext) -> bool {
    context.settings().is_some_and(|settings| !settings.is_default())
}

async fn follow_config_map(context: &ActorContext) {
    context.store.until_synced(&[Kind::ConfigMap]).await;
    let mut cluster = context.store.snapshot();
    loop {
        let current = cluster.config_map(CONFIG_MAP_NAME).cloned();
        let subject = InvolvedObject {
            kind: Kind::ConfigMap,
            key: Key::new(cluster.own_namespace().clone(), CONFIG_MAP_NAME),
            uid: current.as_ref().map(|map| map.uid.clone()).unwrap_or_default(),
        };
        let read = match context.settings() {
            Some(_) => Settings::from_config_map(current.as_deref(), has_custom_settings(context)),
            None => cluster.settings().map_err(|(error, last_good)| {
                context.settings.send_replace(last_good.map(Arc::from));
                error
            }),
        };
        apply(context, read, Some(subject));
        drop(cluster);
        cluster = context.store.when(|cluster| cluster.config_map(CONFIG_MAP_NAME) != current.as_ref()).await;
    }
}

/// Copies valid settings to the state ConfigMap, so that a replica can still start while the settings ConfigMap is
/// invalid or missing.
pub async fn keep_last_good(context: LeaderContext) {
    let keeping = async {
        let mut last_good = context.store.snapshot().last_good_settings().map(str::to_owned);
        loop {
            let cluster = context.store.snapshot();
            let config_map = cluster.config_map(CONFIG_MAP_NAME).cloned();
            if Settings::from_config_map(config_map.as_deref(), has_custom_settings(&context)).is_ok() {
                let text =
                    config_map.as_ref().and_then(|map| map.data.get(CONFIG_MAP_KEY)).unwrap_or_default();
                // An outdated copy is worse than no copy, so settings that are too large are replaced by text that does
                // not parse.
                last_good =
                    Some(if text.len() <= MAX_COPY_BYTES { text } else { "too large to keep" }.to_owned());
            }
            if let Some(text) = last_good.as_deref().filter(|text| cluster.last_good_settings() != Some(text))
                && let Err(error) = state::patch_config_map(
                    &context,
                    State::CONFIG_MAP,
                    json!({"data": {State::LAST_GOOD_SETTINGS: text}}),
                )
                .await
            {
                tracing::warn!(%error, "cannot keep a copy of the settings in the ConfigMap {}", State::CONFIG_MAP);
            }
            drop(cluster);
            let edited = context.store.when(|later| later.config_map(CONFIG_MAP_NAME) != config_map.as_ref());
            let _ = tokio::time::timeout(Duration::from_secs(30), edited).await;
        }
    };
    context.stopping.run_until_cancelled(keeping).await;
}

/// Polls the file, because polling notices every way of saving it, including the symlink swap of a mounted ConfigMap.
async fn follow_file(context: &ActorContext, path: &Path) {
    let read = || tokio::task::block_in_place(|| read_file(path));
    let mut applied = read();
    apply(context, applied.clone(), None);
    let mut previous = applied.clone();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let latest = read();
        // An editor empties the file before it writes, so a change is applied only after two reads agree.
        if latest == previous && latest != applied {
            applied = latest.clone();
            apply(context, latest.clone(), None);
        }
        previous = latest;
    }
}

fn apply(context: &ActorContext, read: Result<Settings, SettingsError>, subject: Option<InvolvedObject>) {
    metrics::gauge!("plimsoll_settings_valid").set(u8::from(read.is_ok()));
    let result = if read.is_ok() { "applied" } else { "rejected" };
    match read {
        Ok(settings) => {
            tracing::info!(dry_run = settings.dry_run, "settings applied");
            context.settings.send_replace(Some(Arc::new(settings)));
            context.settings_fault.send_replace(None);
        }
        Err(error) => {
            let consequence = match context.settings() {
                Some(_) if subject.is_some() => {
                    "The last good settings stay in force, and are under settings.yaml in the ConfigMap plimsoll-state"
                }
                Some(_) => "The last good settings stay in force",
                None => "Until this is fixed, pods pass untouched and nothing acts",
            };
            context.settings_fault.send_replace(Some(format!("{error}. {consequence}.")));
            let message = format!("invalid settings: {error} ({consequence}.)");
            tracing::error!("{}", printable(&message));
            subject
                .into_iter()
                .for_each(|subject| context.events.warning_always(subject, "InvalidSettings", &message));
        }
    }
    metrics::counter!("plimsoll_settings_loads_total", "result" => result).increment(1);
}

const MAX_COPY_BYTES: usize = 64 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// The same as the size limit of a ConfigMap.
const MAX_FILE_BYTES: u64 = 1 << 20;
