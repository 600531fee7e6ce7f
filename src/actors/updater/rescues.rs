//! Tracks the VPAs whose pods are crashing, so that those pods are updated (rescued) without waiting for the updater's
//! next full pass.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use crate::{
    cluster::Cluster,
    feed::Store,
    gate::Blocked,
    model::Key,
    plan::resize::{PodVerdict, Severity, SkipReason},
};

#[derive(Default)]
pub struct Rescues {
    /// How many entries of the cache's `crashing_vpas` journal have been read.
    seen: u64,
    /// The VPAs to check again, each with the time at which it last appeared in that journal.
    watched: BTreeMap<Key, Instant>,
}

impl Rescues {
    /// Completes when there is a VPA to check.
    pub async fn until_due(&self, store: &Store) {
        if self.watched.is_empty() {
            store.when(|cluster| cluster.crashing_vpas().count() > self.seen).await;
        }
        sleep(MIN_INTERVAL).await;
    }

    /// Returns the VPAs to check in this pass.
    pub fn take_due(&mut self, cluster: &Cluster) -> BTreeSet<Key> {
        self.watched.retain(|_, last_change| last_change.elapsed() < WATCH_TIMEOUT);
        self.watched
            .extend(cluster.crashing_vpas().since(self.seen).map(|vpa| (vpa.clone(), Instant::now())));
        self.seen = cluster.crashing_vpas().count();
        self.watched.keys().cloned().collect()
    }

    /// Keeps only the VPAs with a crashing pod that is waiting for its turn or for the webhook.
    pub fn retain_waiting(&mut self, verdicts: &[PodVerdict]) {
        let is_waiting = |skip_reason: &SkipReason| {
            skip_reason.severity() == Severity::Waiting
                || matches!(skip_reason, SkipReason::Gate(Blocked::WebhookDown(_) | Blocked::WebhookSkips(_)))
        };
        let crashing =
            verdicts.iter().filter(|verdict| !verdict.pod.ready && !verdict.pod.restarts.is_empty());
        let waiting: BTreeSet<_> = crashing
            .filter(|verdict| verdict.decision.as_ref().is_err_and(is_waiting))
            .map(|verdict| &verdict.vpa.key)
            .collect();
        self.watched.retain(|vpa, _| waiting.contains(vpa));
    }
}

/// The shortest time between two checks, however many pods crash.
const MIN_INTERVAL: Duration = Duration::from_secs(2);
/// A VPA with no new journal entry for this long is left to the full passes.
const WATCH_TIMEOUT: Duration = Duration::from_secs(30);
