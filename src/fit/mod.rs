//! Whether a pod can run on a node, answered as kube-scheduler's filters would, with every
//! obstacle rather than the first.
//!
//! A [`Layout`] holds every node as a [`Host`] with its pods. A [`NodeFilter`] answers for one
//! [`IncomingPod`] against it, and [`Layout::place`] commits the choice. `host` has the filters that look
//! at one node, `neighbours` those that look at other pods, and `volumes` those of storage.
//!
//! Callers must not promise a place to a pod for which [`Unmodelled::of`] finds a rule.

mod claims;
mod host;
mod layout;
mod neighbours;
mod obstacle;
mod tallies;
#[cfg(test)]
mod tests;
mod volumes;

use std::{cell::OnceCell, sync::Arc};

pub use host::{Host, excluding_rules, exclusions};
pub use layout::{HostId, Layout, NodeFilter, Search};
pub use obstacle::{ClaimProblem, Obstacle, Unmodelled};

use self::{claims::VolumeNeeds, neighbours::TopologyRules};
use crate::{
    cluster::Cluster,
    model::{Amounts, Pod, PodSpec},
};

/// A pod that is looking for a place in one layout, with what it needs worked out once.
pub struct IncomingPod {
    pub pod: Arc<Pod>,
    pub demand: Amounts,
    volume_needs: VolumeNeeds,
    topology_rules: OnceCell<TopologyRules>,
}

impl IncomingPod {
    pub fn new(cluster: &Cluster, pod: Arc<Pod>) -> Self {
        Self {
            demand: pod.demand(),
            volume_needs: VolumeNeeds::of(cluster, &pod),
            pod,
            topology_rules: OnceCell::new(),
        }
    }

    /// A new pod like `pod`, with another spec.
    pub fn like(cluster: &Cluster, pod: &Pod, spec: Arc<PodSpec>) -> Self {
        Self::new(cluster, Arc::new(pod.recreated_with(spec)))
    }

    /// Takes room, and plays no other part.
    pub fn placeholder(cluster: &Cluster, demand: Amounts) -> Self {
        Self { demand, ..Self::new(cluster, Arc::default()) }
    }
}
