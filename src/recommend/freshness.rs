//! Whether the running pods of a VPA have recent samples. The metrics API answers without an error
//! when it serves old samples, and when it leaves pods out.

use jiff::{SignedDuration, Timestamp};

use super::{Histories, VpaHistory, finding::Finding};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::{RecommenderSettings, Settings},
    model::{Phase, Pod, PodUsage},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Freshness {
    Recent,
    /// The metrics API serves an old sample, which was taken at this time.
    Stale(Timestamp),
    /// The metrics API leaves the pod out.
    Missing,
}

impl Freshness {
    /// The values of the label `sample` in metrics.
    pub const NAMES: [&str; 3] = ["recent", "stale", "missing"];

    pub fn name(self) -> &'static str {
        match self {
            Self::Recent => "recent",
            Self::Stale(_) => "stale",
            Self::Missing => "missing",
        }
    }
}

impl Histories {
    /// The freshness of each running pod of a VPA, except pods whose first sample is not due yet.
    pub fn freshness<'a>(
        &self,
        cluster: &'a Cluster,
        settings: &Settings,
        vpa: &Vpa,
        now: Timestamp,
    ) -> Vec<(&'a Pod, Freshness)> {
        let Some(history) = self.0.get(&vpa.key) else { return Vec::new() };
        let running = cluster
            .pods_of(&vpa.target)
            .into_iter()
            .filter(|pod| pod.is_live() && pod.phase == Phase::Running);
        let cutoff = now.checked_sub(longest_gap(&settings.recommender)).unwrap_or(Timestamp::MIN);
        running.filter_map(|pod| Some((&**pod, history.freshness(pod, cutoff)?))).collect()
    }

    /// The finding about the pods that have no recent sample, if there are any.
    pub(super) fn unsampled_pods(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        now: Timestamp,
    ) -> Option<Finding> {
        let mut pods = self.freshness(cluster, settings, vpa, now);
        pods.retain(|(_, freshness)| *freshness != Freshness::Recent);
        let (pod, freshness) = pods.iter().min_by_key(|(pod, _)| &pod.key)?;
        Some(Finding::NoRecentSample {
            pod: pod.key.name.clone(),
            others: pods.len() - 1,
            stale_by: if let Freshness::Stale(time) = freshness {
                Some(now.duration_since(*time))
            } else {
                None
            },
        })
    }
}

impl VpaHistory {
    /// A sample from before `cutoff` is not recent. `None` if the pod's first sample is not due yet.
    fn freshness(&self, pod: &Pod, cutoff: Timestamp) -> Option<Freshness> {
        if let Some(time) = self.stale_samples.get(&pod.key.name) {
            return Some(Freshness::Stale(*time));
        }
        let latest_of_pod =
            self.containers.values().filter_map(|history| history.pods.get(&pod.key.name)?.last()).max();
        if latest_of_pod >= Some(cutoff) {
            return Some(Freshness::Recent);
        }
        // A new pod normally has no sample yet. It counts as missing only once it has been Ready since before the
        // cutoff, or if the workload's latest sample is old too.
        let latest_of_workload =
            self.containers.values().filter_map(|history| Some(history.sampled?.1)).max();
        let ready_since = pod.ready_changed.or(pod.started).filter(|_| pod.ready);
        let is_overdue = ready_since.is_some_and(|since| since.max(self.first_seen) < cutoff);
        (is_overdue || latest_of_workload.is_some_and(|last| last < cutoff)).then_some(Freshness::Missing)
    }
}

/// The greatest age that a pod's latest sample can have when sampling works normally.
pub(super) fn longest_gap(settings: &RecommenderSettings) -> SignedDuration {
    let step = if settings.prometheus.is_enabled() { settings.prometheus.step.seconds() } else { 0 };
    PodUsage::MAX_AGE.saturating_add(SignedDuration::from_secs(settings.interval.seconds().max(step)))
}
