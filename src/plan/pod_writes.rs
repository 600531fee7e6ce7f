//! The planner's writes to pods that the cache does not show yet.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::resize::Patch;
use crate::{
    cluster::{Cluster, Kind, Originals, Record},
    model::{Key, Name, Pod, PodSpec, Resize, ResizeState},
};

#[derive(Default)]
pub struct PodWrites(BTreeMap<Key, PodWrite>);

struct PodWrite {
    at: Timestamp,
    before: Arc<Pod>,
    write: Write,
}

pub enum Write {
    Eviction,
    /// The pod was taken out of the named ReplicaSet.
    Release(Name),
    Resize {
        spec: Arc<PodSpec>,
        /// The new annotation of original resources, if the resize wrote one.
        originals: Option<Arc<Originals>>,
    },
}

impl Write {
    pub fn resize(patch: &Patch) -> Self {
        Self::Resize { spec: patch.spec.clone(), originals: patch.originals.clone() }
    }
}

impl PodWrite {
    fn is_unseen_in(&self, cluster: &Cluster, now: Timestamp) -> bool {
        let is_unchanged = |pod: &Pod| match self.write {
            Write::Eviction => true,
            Write::Release(_) => pod.annotations.get(Pod::RELEASED_FROM).is_none(),
            Write::Resize { .. } => pod.spec == self.before.spec,
        };
        now.duration_since(self.at) < MAX_CACHE_LAG
            && cluster
                .pod(&self.before.key)
                .is_some_and(|pod| pod.uid == self.before.uid && pod.is_live() && is_unchanged(pod))
    }
}

impl PodWrites {
    pub fn note(&mut self, pod: &Arc<Pod>, write: Write, at: Timestamp) {
        self.0.insert(pod.key.clone(), PodWrite { at, before: pod.clone(), write });
    }

    pub fn forget_those_seen_in(&mut self, cluster: &Cluster, now: Timestamp) {
        self.0.retain(|_, write| write.is_unseen_in(cluster, now));
    }

    /// Whether the pod has just been evicted or released.
    pub fn replaces(&self, pod: &Pod) -> bool {
        self.0.get(&pod.key).is_some_and(|it| !matches!(it.write, Write::Resize { .. }))
    }

    pub fn applied_to(&self, mut cluster: Cluster, now: Timestamp) -> Cluster {
        for (key, pod_write @ PodWrite { at, write, .. }) in &self.0 {
            let Some(pod) = cluster.pod(key).filter(|_| pod_write.is_unseen_in(&cluster, now)) else {
                continue;
            };
            let mut pod = Pod::clone(pod);
            match write {
                Write::Eviction => pod.deleted = Some(*at),
                Write::Release(replica_set) => {
                    pod.annotations = pod.annotations.with(Pod::RELEASED_FROM, replica_set.to_string());
                    (pod.labels, pod.controller) =
                        (pod.labels.filtered(|key, _| &**key != Pod::TEMPLATE_HASH), None);
                }
                Write::Resize { spec, originals } => {
                    if let Some(originals) = originals {
                        pod.annotations = pod.annotations.with(Originals::ANNOTATION, originals.to_json());
                    }
                    let mut demand = pod.demand();
                    demand.add(&spec.demand().beyond(&demand));
                    let (state, applied) = (ResizeState::Asked, pod.applied().clone());
                    pod.resize =
                        Some(Box::new(Resize { state, since: Some(*at), message: "".into(), applied }));
                    (pod.spec, pod.resizing_demand) = (spec.clone(), Some(Box::new(demand)));
                }
            }
            cluster.apply(Kind::Pod, Record::Pod(pod));
        }
        cluster
    }
}

/// A write that the cache does not show after this long did not take effect.
const MAX_CACHE_LAG: SignedDuration = SignedDuration::from_mins(1);
