//! Tracks the VPAs whose pods are crashing, so that a rescue does not wait for the updater's next pass.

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
    /// The count of the cache's journal at the last look.
    seen: u64,
    /// The VPAs to look at again, each with the time of its last news.
    watched: BTreeMap<Key, Instant>,
}

impl Rescues {
    /// Ends when there is a VPA to look at.
    pub async fn until_due(&self, store: &Store) {
        if self.watched.is_empty() {
            store.when(|cluster| cluster.crashing_vpas().count() > self.seen).await;
        }
        sleep(MIN_INTERVAL).await;
    }

    /// The VPAs to look at now.
    pub fn take_due(&mut self, cluster: &Cluster) -> BTreeSet<Key> {
        self.watched.retain(|_, last_change| last_change.elapsed() < WATCH_TIMEOUT);
        self.watched
            .extend(cluster.crashing_vpas().since(self.seen).map(|vpa| (vpa.clone(), Instant::now())));
        self.seen = cluster.crashing_vpas().count();
        self.watched.keys().cloned().collect()
    }

    /// Goes on watching only the VPAs with a crashing pod that waits for its turn, or for the webhook.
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

/// However many pods crash, there is at most one look in this time.
const MIN_INTERVAL: Duration = Duration::from_secs(2);
/// After this, the regular passes take over.
const WATCH_TIMEOUT: Duration = Duration::from_secs(30);
