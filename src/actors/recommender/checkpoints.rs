//! Keeps the histories in VerticalPodAutoscalerCheckpoints.
//!
//! They are listed at the start and for each new VPA, and not watched. Every write is conditional, and a conflict leads to
//! reading what is there, so that nothing is overwritten unseen.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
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
    api::{self, Checkpoint, HistoryId},
    cluster::Kind,
    config::{RecommenderSettings, Settings},
    feed::{ApiError, checkpoints_in, read_checkpoints},
    model::{Key, Metadata, Name, Object, truncated},
    recommend::{Histories, Unsaved},
};

#[derive(Default)]
pub struct Checkpoints {
    stored: BTreeMap<HistoryId, StoredCheckpoint>,
    /// Names held by a damaged checkpoint or by another subject's. Those are never written.
    taken: BTreeSet<Key>,
    next_save: BTreeMap<HistoryId, Instant>,
}

#[derive(Clone)]
struct StoredCheckpoint {
    name: Name,
    version: Name,
}

enum WriteOutcome {
    Saved(StoredCheckpoint),
    /// Something else is under that name: this JSON.
    Conflict(String),
    Vanished,
}

impl Checkpoints {
    /// One damaged checkpoint is reported and left as it is, and the rest load.
    pub async fn load(
        &mut self,
        context: &ActorContext,
        settings: &RecommenderSettings,
        histories: &mut Histories,
        namespace: Option<&Name>,
    ) -> Result<(), ApiError> {
        let take = |item: &str| self.take_in(context, settings, histories, item);
        read_checkpoints(&context.client, namespace.map(|it| &**it), take).await
    }

    /// Saves kills. A full pass also saves what would otherwise be over a checkpoint interval old by
    /// the next, and collects what is orphaned.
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
        due.retain(|subject| {
            // A first save comes at a point of its own in the interval, which spreads all later ones.
            let first = || now + interval.mul_f64(fingerprint(subject) as f64 / f64::from(u32::MAX));
            let next = self.next_save.entry(subject.clone()).or_insert_with(first);
            *next = (*next).min(now + interval);
            *next < now + settings.recommender.interval.duration() || histories.has_unsaved_kill(subject)
        });
        self.save(context, settings, histories, due).await;
        self.next_save.retain(|subject, _| histories.holds(subject));
        if context.store.live(&[Kind::Vpa]).is_ok() {
            self.collect(context, histories).await;
        }
    }

    /// Saves everything before the process ends. No later pass can make up for a failure, so it insists.
    pub async fn flush(&mut self, context: &LeaderContext, settings: &Settings, histories: &mut Histories) {
        let (began, mut unsaved) = (Instant::now(), histories.unsaved(Unsaved::Samples));
        loop {
            unsaved = self.save(context, settings, histories, unsaved).await;
            if unsaved.is_empty() || began.elapsed() >= LONGEST_FLUSH || !context.held_lease.is_valid() {
                return;
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// Returns those whose failure may pass.
    async fn save(
        &mut self,
        context: &ActorContext,
        settings: &Settings,
        histories: &mut Histories,
        mut subjects: Vec<HistoryId>,
    ) -> Vec<HistoryId> {
        let mut failed = Vec::new();
        let cluster = context.store.snapshot();
        subjects.retain(|subject| cluster.vpa(&subject.vpa).is_some_and(|vpa| settings.recommends_for(vpa)));
        let settings = &settings.recommender;
        for _ in 0..ATTEMPTS {
            let now = Timestamp::now();
            let attempts: Vec<_> =
                subjects.drain(..).map(|subject| (self.place(&subject), subject)).collect();
            let saved_state = &*histories;
            let writes = paced(context, settings, attempts).map(|(place, subject)| async move {
                let checkpoint = saved_state.checkpoint(&subject, now)?;
                Some((subject, write(context, &checkpoint, place).await))
            });
            let outcomes: Vec<_> = writes.buffered(CONCURRENT_WRITES).collect().await;
            for (subject, outcome) in outcomes.into_iter().flatten() {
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
                        histories.mark_saved(&subject);
                        self.next_save.insert(
                            subject.clone(),
                            Instant::now() + settings.checkpoint_interval.duration(),
                        );
                        self.stored.insert(subject, stored);
                    }
                    Ok(found) => {
                        self.stored.remove(&subject);
                        if let WriteOutcome::Conflict(json) = found {
                            self.take_in(context, settings, histories, &json);
                        }
                        subjects.push(subject);
                    }
                    Err(error) => {
                        tracing::warn!(vpa = %subject.vpa, %error, "cannot save a checkpoint");
                        failed.extend(error.may_pass().then_some(subject));
                    }
                }
            }
        }
        failed
    }

    fn take_in(
        &mut self,
        context: &ActorContext,
        settings: &RecommenderSettings,
        histories: &mut Histories,
        json: &str,
    ) {
        let Ok(metadata) = metadata(json) else { return };
        self.taken.insert(metadata.key());
        let restored =
            api::from_json::<Checkpoint>(json).map_err(|error| error.to_string()).and_then(|checkpoint| {
                // Reading an orphan again must not renew it.
                let is_known = histories.holds(&checkpoint.subject)
                    && self
                        .stored
                        .get(&checkpoint.subject)
                        .is_some_and(|it| it.version == metadata.resource_version);
                if !is_known {
                    histories
                        .restore(&checkpoint, settings, Timestamp::now())
                        .map_err(|error| error.to_string())?;
                }
                Ok(checkpoint.subject)
            });
        match restored {
            Ok(subject) => drop(self.stored.insert(
                subject,
                StoredCheckpoint { name: metadata.name, version: metadata.resource_version },
            )),
            Err(problem) => {
                tracing::warn!(checkpoint = %metadata.key(), problem, "setting a damaged checkpoint aside");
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

    /// The name to write under, and the version that must be there. A new checkpoint gets
    /// upstream's name if that is free and short enough.
    fn place(&self, subject: &HistoryId) -> (Name, Option<Name>) {
        if let Some(StoredCheckpoint { name, version }) = self.stored.get(subject) {
            return (name.clone(), Some(version.clone()));
        }
        let usual = format!("{}-{}", subject.vpa.name, subject.container);
        let stem = truncated(&usual, 240).trim_end_matches(['.', '-']);
        let others = (0..).map(|attempt| format!("{stem}-{:08x}", fingerprint(&(subject, attempt))));
        let is_free = |name: &String| {
            name.len() <= 253 && !self.taken.contains(&Key::new(subject.vpa.namespace.clone(), &**name))
        };
        ([usual.clone()].into_iter().chain(others).find(is_free).unwrap_or_default().into(), None)
    }

    /// A history is dropped only once its VPA, or its container, has been gone for a long time.
    async fn collect(&mut self, context: &ActorContext, histories: &Histories) {
        let orphans: Vec<_> = self
            .stored
            .iter()
            .filter(|(subject, _)| !histories.holds(subject))
            .take(MOST_DELETIONS)
            .collect();
        let mut done = Vec::new();
        for (subject, stored) in orphans {
            match delete(context, &subject.vpa.namespace, stored).await {
                // A conflict means that someone else is writing it, so it is theirs.
                Err(error) if !error.is(404) && !error.is(409) => {
                    tracing::warn!(%error, "cannot delete an orphaned checkpoint")
                }
                _ => {
                    done.push((subject.clone(), Key::new(subject.vpa.namespace.clone(), stored.name.clone())))
                }
            }
        }
        for (subject, name) in done {
            self.stored.remove(&subject);
            self.taken.remove(&name);
        }
    }
}

async fn write(
    context: &ActorContext,
    checkpoint: &Checkpoint,
    (name, version): (Name, Option<Name>),
) -> Result<WriteOutcome, ApiError> {
    let collection = checkpoints_in(Some(&checkpoint.subject.vpa.namespace));
    let body = checkpoint.to_object(&name, version.as_deref()).to_string().into_bytes();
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
        Err(failure) if failure.is(404) && version.is_some() => Ok(WriteOutcome::Vanished),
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
const ATTEMPTS: u32 = 3;
const MOST_DELETIONS: usize = 200;
const LONGEST_FLUSH: Duration = Duration::from_secs(30);
