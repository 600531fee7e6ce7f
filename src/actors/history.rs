//! Keeps the ConfigMap `plimsoll-history`, and writes an event on the workload and its VPA for each new change.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::{Mutex, mpsc},
    task::block_in_place,
    time::{Instant, sleep},
};

use super::{
    ActorContext, LeaderContext,
    events::InvolvedObject,
    state::{patch_config_map, with_latest},
};
use crate::{
    api::Vpa,
    cluster::Cluster,
    model::Owner,
    plan::history,
    state::{ChangeKind, ChangeOutcome, History, PastChange, PutBack},
};

/// The queue on which the other actors report their changes. When it is full, new changes are dropped.
#[derive(Clone)]
pub struct Changes {
    sender: mpsc::Sender<Report>,
    receiver: Arc<Mutex<mpsc::Receiver<Report>>>,
}

enum Report {
    Change(Box<PastChange>, Option<Arc<Vpa>>),
    PutBack { workload: Owner, began: Timestamp, put_back: Arc<PutBack> },
}

impl Default for Changes {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(QUEUE_LENGTH);
        Self { sender, receiver: Arc::new(receiver.into()) }
    }
}

impl Changes {
    pub fn record(&self, change: PastChange, vpa: Option<Arc<Vpa>>) {
        let _ = self.sender.try_send(Report::Change(change.into(), vpa));
    }

    pub fn record_put_back(&self, workload: Owner, began: Timestamp, put_back: Arc<PutBack>) {
        let _ = self.sender.try_send(Report::PutBack { workload, began, put_back });
    }
}

/// Lives as long as this replica leads.
pub struct HistoryWriter {
    history: History,
    /// How many entries of the cache's `dirty_vpas` journal have been read.
    dirty_seen: u64,
    is_unsaved: bool,
    next_write: Instant,
}

pub async fn run(context: LeaderContext, writer: Arc<Mutex<HistoryWriter>>) {
    let mut writer = writer.lock().await;
    loop {
        context.heartbeat.mark_idle();
        if context.stopping.run_until_cancelled(sleep(PASS_INTERVAL)).await.is_none() {
            return;
        }
        context.heartbeat.mark_busy();
        writer.update(&context).await;
        if Instant::now() >= writer.next_write {
            writer.save(&context).await;
        }
    }
}

impl HistoryWriter {
    pub async fn load(context: &ActorContext) -> Self {
        let history = with_latest(context, History::CONFIG_MAP).await.history();
        Self { history, dirty_seen: 0, is_unsaved: false, next_write: Instant::now() }
    }

    /// Saves the last changes, once the other actors have stopped.
    pub async fn finish(&mut self, context: &LeaderContext) {
        self.update(context).await;
        self.save(context).await;
    }

    async fn update(&mut self, context: &LeaderContext) {
        let (mut reports, cluster) = (context.events.changes.receiver.lock().await, context.store.snapshot());
        let (Some(settings), now) = (context.settings(), Timestamp::now()) else { return };
        while let Ok(report) = reports.try_recv() {
            match report {
                Report::Change(change, vpa) => self.add(context, &cluster, *change, vpa.as_deref()),
                Report::PutBack { workload, began, put_back } => {
                    history::note_put_back(&mut self.history, &workload, began, &put_back)
                }
            }
            self.is_unsaved = true;
        }
        let dirty: BTreeSet<_> = cluster.dirty_vpas().since(self.dirty_seen).collect();
        self.dirty_seen = cluster.dirty_vpas().count();
        // The upstream VPA's webhook writes the same annotation, but records no written size, so its pods are skipped.
        for vpa in dirty.into_iter().filter_map(|vpa| cluster.vpa(vpa)) {
            if let Some(change) = history::of_admission(&cluster, &self.history, vpa, now) {
                self.add(context, &cluster, change, Some(vpa));
                self.is_unsaved = true;
            }
        }
        self.is_unsaved |= history::settle(&mut self.history, &cluster, &settings, now);
    }

    fn add(&mut self, context: &LeaderContext, cluster: &Cluster, change: PastChange, vpa: Option<&Vpa>) {
        let PastChange { action, change: values, message, outcome, .. } = &change;
        let pod = change.pods_in_brief();
        let event = match action {
            _ if *outcome == ChangeOutcome::Failed => None,
            ChangeKind::Resize => {
                Some(("ResizedPod", format!("Resized Pod {pod} in place ({values}): {message}.")))
            }
            ChangeKind::Eviction => {
                Some(("EvictedPod", format!("Evicted Pod {pod} for a new size ({values}): {message}.")))
            }
            ChangeKind::Admission => Some((
                "SizedNewPod",
                format!("New Pod {pod} got another size than is written ({values}): {message}."),
            )),
            ChangeKind::ScaleUp | ChangeKind::ScaleDown => None,
        };
        // The updater itself tells the VPA of each eviction, as upstream does.
        let tells_vpa = *action != ChangeKind::Eviction;
        history::note_replaced(&mut self.history, &change);
        let is_new = self.history.add(change);
        if let Some(((reason, message), vpa)) = event.zip(vpa).filter(|_| is_new) {
            let vpa_itself = (tells_vpa && !vpa.is_stand_in()).then(|| vpa.into());
            let subjects = cluster
                .workload(&vpa.target)
                .map(|workload| (&**workload).into())
                .into_iter()
                .chain(vpa_itself);
            subjects.for_each(|subject: InvolvedObject| {
                _ = context.events.normal_always(subject, reason, &message)
            });
        }
    }

    async fn save(&mut self, context: &LeaderContext) {
        if !self.is_unsaved {
            return;
        }
        // Each write sends the whole history to every replica, so a long history is written less often.
        self.next_write = Instant::now() + PAUSE_PER_CHANGE * self.history.0.len() as u32;
        match patch_config_map(context, History::CONFIG_MAP, block_in_place(|| self.history.patch())).await {
            Ok(()) => self.is_unsaved = false,
            Err(error) => {
                tracing::warn!(%error, "cannot write the ConfigMap {}", History::CONFIG_MAP);
                self.next_write = Instant::now() + PAUSE_AFTER_FAILURE;
            }
        }
    }
}

const PASS_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_PER_CHANGE: Duration = Duration::from_millis(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
const QUEUE_LENGTH: usize = 20_000;
