//! Keeps the histories in VerticalPodAutoscalerCheckpoints.
//!
//! Checkpoints are not watched. They are listed at the start and for each new VPA. Every write is conditional, and
//! after a conflict the stored checkpoint is read, so no checkpoint is overwritten unread.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use futures_util::StreamExt;
use jiff::Timestamp;
use kube::api::{DeleteParams, Preconditions};
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep};

use super::paced;
use crate::{
    actors::{ActorContext, LeaderContext},
    api::{self, Checkpoint, Condition, HistoryId, Vpa},
    cluster::Kind,
    config::{RecommenderSettings, Settings},
    feed::{ApiError, checkpoints_in, read_checkpoints},
    model::{Key, Metadata, Name, Object, truncated},
    recommend::{Histories, Unsaved},
};

#[derive(Default)]
pub struct Checkpoints {
    stored: BTreeMap<HistoryId, StoredCheckpoint>,
    /// The name of every checkpoint that has been read, including damaged checkpoints. A new checkpoint never gets one
    /// of these names.
    used_names: BTreeSet<Key>,
    next_save: BTreeMap<HistoryId, Instant>,
}

#[derive(Clone)]
struct StoredCheckpoint {
    name: Name,
    version: Name,
}

/// The object that a checkpoint is written to.
struct WriteTarget {
    name: Name,
    /// The resource version to replace, or `None` to create the object.
    version: Option<Name>,
}

enum WriteOutcome {
    Saved(StoredCheckpoint),
    /// The object was created or changed by another writer. This is its current JSON.
    Conflict(String),
    Deleted,
}

impl Checkpoints {
    /// Reads checkpoints into `histories`. A damaged checkpoint is reported and left unchanged, and the others still
    /// load.
    pub async fn load(
        &mut self,
        context: &ActorContext,
        settings: &RecommenderSettings,
        histories: &mut Histories,
        namespace: Option<&Name>,
    ) -> Result<(), ApiError> {
        let restore_one = |item: &str| self.restore(context, settings, histories, item);
        read_checkpoints(&context.client, namespace.map(|it| &**it), restore_one).await
    }

    /// Saves the histories that have an unsaved OOM kill. A full pass also saves each history that would be overdue by
    /// the next full pass, and deletes orphaned checkpoints.
    pub async fn maintain(
        &mut self,
        context: &ActorContext,
        settings: &Settings,
        histories: &mut Histories,
        is_full: bool,
    ) {
        let (now, interval) = (Instant::now(), settings.recommender.checkpoint_interval.duration());
        if !is_full {
            let killed = histories.unsaved(Unsaved::Kill);
            self.save(context, settings, histories, killed).await;
            return;
        }
        let mut due = histories.unsaved(Unsaved::Samples);
        // `explain` shows no steps without a checkpoint, so some new histories are saved at once.
        let cluster = context.store.snapshot();
        let has_a_target = |vpa: &Arc<Vpa>| {
            !vpa.status.containers().is_empty() && !vpa.status.holds(Condition::FETCHING_HISTORY)
        };
        let is_new =
            |id: &&HistoryId| !self.stored.contains_key(id) && cluster.vpa(&id.vpa).is_some_and(has_a_target);
        let new: BTreeSet<_> = due.iter().filter(is_new).take(MAX_EARLY_SAVES_PER_PASS).cloned().collect();
        drop(cluster);
        due.retain(|id| {
            // Each history's first save gets its own offset within the interval, which also spreads out all later
            // saves.
            let first = || now + interval.mul_f64(fingerprint(id) as f64 / f64::from(u32::MAX));
            let next = self.next_save.entry(id.clone()).or_insert_with(first);
            *next = (*next).min(now + interval);
            *next < now + settings.recommender.interval.duration()
                || histories.has_unsaved_kill(id)
                || new.contains(id)
        });
        self.save(context, settings, histories, due).await;
        self.next_save.retain(|id, _| histories.holds(id));
        if context.store.live(&[Kind::Vpa]).is_ok() {
            self.delete_orphans(context, histories).await;
        }
    }

    /// Saves every changed history before the process exits. It retries for up to `FLUSH_TIMEOUT`, because no later
    /// pass can make up for a failure.
    pub async fn flush(&mut self, context: &LeaderContext, settings: &Settings, histories: &mut Histories) {
        let (began, mut unsaved) = (Instant::now(), histories.unsaved(Unsaved::Samples));
        loop {
            unsaved = self.save(context, settings, histories, unsaved).await;
            if unsaved.is_empty() || began.elapsed() >= FLUSH_TIMEOUT || !context.held_lease.is_valid() {
                return;
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// Returns the histories whose save failed with an error that is worth retrying.
    async fn save(
        &mut self,
        context: &ActorContext,
        settings: &Settings,
        histories: &mut Histories,
        mut ids: Vec<HistoryId>,
    ) -> Vec<HistoryId> {
        let mut failed = Vec::new();
        let cluster = context.store.snapshot();
        ids.retain(|id| cluster.vpa(&id.vpa).is_some_and(|vpa| settings.recommends_for(vpa)));
        let settings = &settings.recommender;
        for _ in 0..MAX_ATTEMPTS {
            let now = Timestamp::now();
            let attempts: Vec<_> = ids.drain(..).map(|id| (self.write_target(&id), id)).collect();
            let shared_histories = &*histories;
            let writes = paced(context, settings, attempts).map(|(target, id)| async move {
                let checkpoint = shared_histories.checkpoint(&id, now)?;
                Some((id, write(context, &checkpoint, target).await))
            });
            let outcomes: Vec<_> = writes.buffered(CONCURRENT_WRITES).collect().await;
            for (id, outcome) in outcomes.into_iter().flatten() {
                let result = if matches!(outcome, Ok(WriteOutcome::Saved(_))) {
                    "written"
                } else if outcome.is_ok() {
                    "superseded"
                } else {
                    "failed"
                };
                metrics::counter!("plimsoll_checkpoint_writes_total", "result" => result).increment(1);
                match outcome {
                    Ok(WriteOutcome::Saved(stored)) => {
                        histories.mark_saved(&id);
                        self.next_save
                            .insert(id.clone(), Instant::now() + settings.checkpoint_interval.duration());
                        self.stored.insert(id, stored);
                    }
                    Ok(found) => {
                        self.stored.remove(&id);
                        if let WriteOutcome::Conflict(json) = found {
                            self.restore(context, settings, histories, &json);
                        }
                        ids.push(id);
                    }
                    Err(error) => {
                        tracing::warn!(vpa = %id.vpa, %error, "cannot save a checkpoint");
                        failed.extend(error.is_transient().then_some(id));
                    }
                }
            }
        }
        failed
    }

    /// Merges one stored checkpoint into `histories`, or reports that it is damaged.
    fn restore(
        &mut self,
        context: &ActorContext,
        settings: &RecommenderSettings,
        histories: &mut Histories,
        json: &str,
    ) {
        let Ok(metadata) = metadata(json) else { return };
        self.used_names.insert(metadata.key());
        let restored =
            api::from_json::<Checkpoint>(json).map_err(|error| error.to_string()).and_then(|checkpoint| {
                // An unchanged checkpoint is not restored twice, because that would postpone the expiry of an orphan.
                let is_known = histories.holds(&checkpoint.history_id)
                    && self
                        .stored
                        .get(&checkpoint.history_id)
                        .is_some_and(|stored| stored.version == metadata.resource_version);
                if !is_known {
                    histories
                        .restore(&checkpoint, settings, Timestamp::now())
                        .map_err(|error| error.to_string())?;
                }
                Ok(checkpoint.history_id)
            });
        match restored {
            Ok(id) => drop(
                self.stored
                    .insert(id, StoredCheckpoint { name: metadata.name, version: metadata.resource_version }),
            ),
            Err(problem) => {
                tracing::warn!(checkpoint = %metadata.key(), problem, "ignoring a damaged checkpoint");
                let spec = serde_json::from_str::<serde_json::Value>(json).unwrap_or_default()["spec"].take();
                let vpa = Key::new(metadata.namespace, spec["vpaObjectName"].as_str().unwrap_or_default());
                if let Some(vpa) = context.store.snapshot().vpa(&vpa) {
                    let message =
                        format!("Checkpoint {} is ignored and left as it is: {problem}.", metadata.name);
                    context.events.warning(&**vpa, "CheckpointDamaged", message);
                }
            }
        }
    }

    /// A new checkpoint gets the name that the upstream VPA would use, if that name is free and short enough. Otherwise
    /// the name ends in a hash.
    fn write_target(&self, id: &HistoryId) -> WriteTarget {
        if let Some(StoredCheckpoint { name, version }) = self.stored.get(id) {
            return WriteTarget { name: name.clone(), version: Some(version.clone()) };
        }
        let upstream_name = format!("{}-{}", id.vpa.name, id.container);
        let stem = truncated(&upstream_name, 240).trim_end_matches(['.', '-']);
        let hashed_names = (0..).map(|attempt| format!("{stem}-{:08x}", fingerprint(&(id, attempt))));
        let is_free = |name: &String| {
            name.len() <= 253 && !self.used_names.contains(&Key::new(id.vpa.namespace.clone(), &**name))
        };
        let name = [upstream_name.clone()].into_iter().chain(hashed_names).find(is_free).unwrap_or_default();
        WriteTarget { name: name.into(), version: None }
    }

    /// Deletes the checkpoints whose histories have expired. A history expires only after its VPA or its container has
    /// been gone for a long time.
    async fn delete_orphans(&mut self, context: &ActorContext, histories: &Histories) {
        let orphans: Vec<_> =
            self.stored.iter().filter(|(id, _)| !histories.holds(id)).take(MAX_DELETIONS_PER_PASS).collect();
        let mut done = Vec::new();
        for (id, stored) in orphans {
            match delete(context, &id.vpa.namespace, stored).await {
                // A conflict means that another program writes this checkpoint, so plimsoll stops tracking it.
                Err(error) if !error.is(404) && !error.is(409) => {
                    tracing::warn!(%error, "cannot delete an orphaned checkpoint")
                }
                _ => done.push((id.clone(), Key::new(id.vpa.namespace.clone(), stored.name.clone()))),
            }
        }
        for (id, name) in done {
            self.stored.remove(&id);
            self.used_names.remove(&name);
        }
    }
}

async fn write(
    context: &ActorContext,
    checkpoint: &Checkpoint,
    WriteTarget { name, version }: WriteTarget,
) -> Result<WriteOutcome, ApiError> {
    let collection = checkpoints_in(Some(&checkpoint.history_id.vpa.namespace));
    let body = checkpoint.to_json(&name, version.as_deref()).into_bytes();
    let request = match version {
        Some(_) => collection.replace(&name, &Default::default(), body)?,
        None => collection.create(&Default::default(), body)?,
    };
    match context.client.request_text(request).await.map_err(ApiError::from) {
        Ok(json) => {
            Ok(WriteOutcome::Saved(StoredCheckpoint { name, version: metadata(&json)?.resource_version }))
        }
        Err(failure) if failure.is(409) => Ok(WriteOutcome::Conflict(
            context.client.request_text(collection.get(&name, &Default::default())?).await?,
        )),
        Err(failure) if failure.is(404) && version.is_some() => Ok(WriteOutcome::Deleted),
        Err(failure) => Err(failure),
    }
}

async fn delete(
    context: &ActorContext,
    namespace: &str,
    StoredCheckpoint { name, version }: &StoredCheckpoint,
) -> Result<(), ApiError> {
    let preconditions = Some(Preconditions { resource_version: Some(version.to_string()), uid: None });
    let request = checkpoints_in(Some(namespace))
        .delete(name, &DeleteParams { preconditions, ..Default::default() })?;
    context.client.request_text(request).await?;
    Ok(())
}

fn metadata(json: &str) -> Result<Metadata, ApiError> {
    Ok(serde_json::from_str::<Object<IgnoredAny, IgnoredAny>>(json)?.metadata)
}

fn fingerprint(value: &impl Hash) -> u32 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish() as u32
}

const CONCURRENT_WRITES: usize = 16;
const MAX_ATTEMPTS: u32 = 3;
const MAX_EARLY_SAVES_PER_PASS: usize = 50;
const MAX_DELETIONS_PER_PASS: usize = 200;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
