//! The one disruption budget of a workload, across all its ReplicaSets.

use std::collections::BTreeSet;

use super::Hold;
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    model::{Name, Owner, OwnerKind, Pod},
};

pub struct Budget {
    replicas: u32,
    live: u32,
    ready: u32,
    tolerated: u32,
    default_min_replicas: u32,
    rolling_out: bool,
}

impl Budget {
    /// The workload whose budget a pod spends: its highest controller with a known replica count,
    /// or else its own.
    pub fn workload_of<'a>(cluster: &'a Cluster, pod: &'a Pod) -> Option<&'a Owner> {
        cluster.controllers(pod).filter(|owner| owner.kind.is_built_in()).last().or(pod.controller.as_deref())
    }

    pub fn new(cluster: &Cluster, settings: &Settings, workload: &Owner, evicted: &BTreeSet<Name>) -> Self {
        let pods = cluster.pods_of(workload);
        let unfinished = || pods.iter().filter(|pod| !pod.is_finished());
        let live = || unfinished().filter(|pod| !pod.terminating && !evicted.contains(&pod.uid));
        let replicas =
            cluster.workload(workload).map_or(unfinished().count() as u32, |workload| workload.replicas);
        let revisions: BTreeSet<_> = live().map(|pod| &pod.controller).collect();
        Self {
            replicas,
            live: live().count() as u32,
            ready: live().filter(|pod| pod.ready).count() as u32,
            tolerated: ((f64::from(replicas) * settings.updater.eviction_tolerance.get()) as u32).max(1),
            default_min_replicas: settings.updater.min_replicas,
            rolling_out: workload.kind == OwnerKind::Deployment && revisions.len() > 1,
        }
    }

    pub fn check(&self, pod: &Pod, vpa: &Vpa) -> Result<(), Hold> {
        let Self { replicas, ready, tolerated, .. } = *self;
        let min_replicas =
            vpa.update_policy.min_replicas.map_or(self.default_min_replicas, |min| min.max(1) as u32);
        if self.rolling_out {
            Err(Hold::Rollout)
        } else if replicas.saturating_sub(ready.saturating_sub(u32::from(pod.ready))) > tolerated {
            Err(Hold::Budget { ready, replicas, tolerated })
        } else if self.live.min(replicas) < min_replicas {
            Err(Hold::TooFewReplicas { live: self.live.min(replicas), min_replicas })
        } else {
            Ok(())
        }
    }

    pub fn spend(&mut self, pod: &Pod) {
        self.ready -= u32::from(pod.ready);
    }
}
