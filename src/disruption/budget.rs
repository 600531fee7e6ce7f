//! The one disruption budget of a workload, across all its ReplicaSets.

use std::collections::BTreeSet;

use super::{Hold, Recent};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    model::{Owner, OwnerKind, Pod, Scale},
};

pub struct Budget {
    replicas: u32,
    live: u32,
    ready: u32,
    tolerated: u32,
    default_min_replicas: u32,
    /// What rules out every eviction from this workload.
    closed: Result<(), Hold>,
}

impl Budget {
    pub fn new(cluster: &Cluster, settings: &Settings, workload: &Owner, recent: &Recent) -> Self {
        let pods = cluster.pods_of(workload);
        let unfinished = || pods.iter().filter(|pod| !pod.is_finished());
        let live = || unfinished().filter(|pod| !pod.terminating && !recent.is_going(pod));
        let replicas = match (cluster.workload(workload), cluster.scale(workload)) {
            (Some(workload), _) => workload.replicas,
            (None, Some(Scale::Found { replicas, .. })) => *replicas,
            (None, _) => unfinished().count() as u32,
        };
        let revisions: BTreeSet<_> = live().map(|pod| &pod.controller).collect();
        let rolling_out = cluster.workload(workload).is_some_and(|it| it.has_outdated_pods)
            || (workload.kind == OwnerKind::Deployment && revisions.len() > 1);
        let available = cluster.workload(workload).and_then(|it| it.available).unwrap_or(u32::MAX);
        Self {
            replicas,
            live: live().count() as u32,
            ready: available.min(live().filter(|pod| pod.ready).count() as u32),
            tolerated: ((f64::from(replicas) * settings.updater.eviction_tolerance.get()) as u32).max(1),
            default_min_replicas: settings.updater.min_replicas,
            closed: if rolling_out { Err(Hold::Rollout) } else { recent.check_outcome(cluster, workload) },
        }
    }

    pub fn check(&self, pod: &Pod, vpa: &Vpa) -> Result<(), Hold> {
        let Self { replicas, ready, tolerated, .. } = *self;
        let written = vpa.update_policy.as_ref().and_then(|policy| policy.min_replicas);
        let min_replicas = written.map_or(self.default_min_replicas, |min| min.max(1) as u32);
        self.closed.clone()?;
        if replicas.saturating_sub(ready.saturating_sub(u32::from(pod.ready))) > tolerated {
            Err(Hold::Budget { ready, replicas, tolerated })
        } else if self.live.min(replicas) < min_replicas {
            Err(Hold::TooFewReplicas { live: self.live.min(replicas), min_replicas })
        } else {
            Ok(())
        }
    }

    pub fn spend(&mut self, pod: &Pod) {
        self.ready = self.ready.saturating_sub(pod.ready.into());
    }
}
