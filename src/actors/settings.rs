//! Applies edits of the settings as they happen, and keeps the last good ones through a bad edit.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use super::{Context, Term, events::Subject, state};
use crate::{
    cluster::{Cluster, Kind},
    config::{CONFIG_MAP_KEY, CONFIG_MAP_NAME, Settings, SettingsError},
    feed::files,
    model::{State, printable},
};

pub async fn run(context: Context, file: Option<PathBuf>) {
    let following = async {
        match file {
            Some(path) => follow_file(&context, &path).await,
            None => follow_config_map(&context).await,
        }
    };
    context.stopping.run_until_cancelled(following).await;
}

pub fn read_file(path: &Path) -> Result<Settings, SettingsError> {
    let text = files::read_text(path, LARGEST_FILE).map_err(SettingsError::new)?;
    Settings::parse(&text)
        .map_err(|error| SettingsError::new(format!("{}: {}", path.display(), error.with_lines(&text))))
}

async fn follow_config_map(context: &Context) {
    context.store.until_synced(&[Kind::ConfigMap]).await;
    let mut current = context.store.snapshot().config_map(CONFIG_MAP_NAME).cloned();
    loop {
        let subject = current.as_ref().map(|map| Subject {
            kind: Kind::ConfigMap,
            key: map.key.clone(),
            uid: map.uid.clone(),
        });
        let read = Settings::from_config_map(current.as_deref());
        if read.is_err() && context.settings().is_none() {
            let cluster = context.store.snapshot();
            let last_good = cluster.last_good_settings().and_then(|text| Settings::parse(text).ok());
            context.settings.send_replace(last_good.map(Arc::new));
        }
        apply(context, read, subject);
        let edited =
            context.store.when(|cluster| cluster.config_map(CONFIG_MAP_NAME) != current.as_ref()).await;
        current = edited.config_map(CONFIG_MAP_NAME).cloned();
    }
}

/// Keeps a copy of the ConfigMap's settings while they are valid, for a start when they are not.
pub async fn keep_last_good(context: Term) {
    fn written(cluster: &Cluster) -> &str {
        cluster.config_map(CONFIG_MAP_NAME).and_then(|it| it.data.get(CONFIG_MAP_KEY)).unwrap_or_default()
    }
    let keeping = async {
        loop {
            let cluster = context.store.snapshot();
            let config_map = cluster.config_map(CONFIG_MAP_NAME);
            // An older copy is worse than none, so one that is too large is stored as invalid.
            let text = Some(written(&cluster))
                .filter(|text| text.len() <= LARGEST_COPY)
                .unwrap_or("too large to keep");
            if cluster.last_good_settings() != Some(text)
                && Settings::from_config_map(config_map.map(|it| &**it)).is_ok()
            {
                state::publish_text(&context, cluster.own_namespace(), State::LAST_GOOD_SETTINGS, text).await;
            }
            let config_map = config_map.cloned();
            drop(cluster);
            let edited = context.store.when(|later| later.config_map(CONFIG_MAP_NAME) != config_map.as_ref());
            let _ = tokio::time::timeout(Duration::from_secs(30), edited).await;
        }
    };
    context.stopping.run_until_cancelled(keeping).await;
}

/// Polling sees every way of saving a file, a mounted ConfigMap's swap of links included.
async fn follow_file(context: &Context, path: &Path) {
    let read = || tokio::task::block_in_place(|| read_file(path));
    let mut applied = read();
    apply(context, applied.clone(), None);
    let mut previous = applied.clone();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let latest = read();
        // An editor empties the file before it writes, and an empty file means the defaults.
        if latest == previous && latest != applied {
            applied = latest.clone();
            apply(context, latest.clone(), None);
        }
        previous = latest;
    }
}

fn apply(context: &Context, read: Result<Settings, SettingsError>, subject: Option<Subject>) {
    metrics::gauge!("plimsoll_settings_valid").set(u8::from(read.is_ok()));
    let result = if read.is_ok() { "applied" } else { "rejected" };
    match read {
        Ok(settings) => {
            tracing::info!(dry_run = settings.dry_run, "settings applied");
            context.settings.send_replace(Some(Arc::new(settings)));
        }
        Err(error) => {
            let meanwhile = match context.settings() {
                Some(_) => "The last good settings stay in force",
                None => "Until this is mended, pods pass untouched and nothing acts",
            };
            let message = format!("invalid settings: {error} ({meanwhile}.)");
            tracing::error!("{}", printable(&message));
            subject
                .into_iter()
                .for_each(|subject| context.events.warning(subject, "InvalidSettings", &message));
        }
    }
    metrics::counter!("plimsoll_settings_loads_total", "result" => result).increment(1);
}

const LARGEST_COPY: usize = 64 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// The limit of a ConfigMap.
const LARGEST_FILE: u64 = 1 << 20;
