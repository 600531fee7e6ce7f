//! What the updater remembers of its own evictions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::Hold;
use crate::{
    cluster::Cluster,
    model::{Key, Name, Owner, Pod, PodSpec},
    sizing,
};

#[derive(Default)]
pub struct Recent {
    /// Pods by UID, until the cache shows them going.
    going: BTreeMap<Name, Key>,
    last: BTreeMap<Owner, LastEviction>,
}

struct LastEviction {
    at: Timestamp,
    spec: Arc<PodSpec>,
    /// The workload's pods at that time, by UID. Any other is a replacement.
    pods: BTreeSet<Name>,
}

impl Recent {
    pub fn note_eviction(&mut self, cluster: &Cluster, pod: &Pod, now: Timestamp) {
        self.going.insert(pod.uid.clone(), pod.key.clone());
        if let Some(workload) = cluster.replicating_controller(pod) {
            let pods = cluster.pods_of(workload).iter().map(|pod| pod.uid.clone()).collect();
            self.last.insert(workload.clone(), LastEviction { at: now, spec: pod.spec.clone(), pods });
        }
    }

    pub fn forget_what_has_passed(&mut self, cluster: &Cluster, now: Timestamp) {
        self.going.retain(|uid, key| cluster.pod(key).is_some_and(|pod| pod.uid == *uid && pod.is_live()));
        self.last.retain(|_, last| now.duration_since(last.at) < BACK_OFF);
    }

    pub(super) fn is_going(&self, pod: &Pod) -> bool {
        self.going.contains_key(&pod.uid)
    }

    /// A replacement at the old size shows that admission is not doing its part, whatever the cause.
    pub(super) fn check_outcome(&self, cluster: &Cluster, workload: &Owner) -> Result<(), Hold> {
        let Some(last) = self.last.get(workload) else { return Ok(()) };
        let mut replacements = cluster
            .pods_of(workload)
            .into_iter()
            .filter(|pod| pod.is_live() && !last.pods.contains(&pod.uid));
        match replacements.find(|pod| sizing::changes(&last.spec, &pod.spec).is_empty()) {
            Some(pod) => {
                Err(Hold::CameBackUnchanged { pod: pod.key.name.clone(), until: last.at + BACK_OFF })
            }
            None => Ok(()),
        }
    }
}

const BACK_OFF: SignedDuration = SignedDuration::from_hours(1);
