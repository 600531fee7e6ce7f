//! Whether a pod can run on a node, answered as kube-scheduler's filters would, with every
//! obstacle rather than the first.
//!
//! A [`Layout`] holds every node as a [`Host`] with its pods. A [`NodeFilter`] checks one [`IncomingPod`] against
//! the layout's hosts, and [`Layout::place`] records the chosen host. `host` has the filters that look at one node,
//! `neighbours` the filters that look at other pods, `volumes` the storage filters, and `devices` the filter for resource
//! claims.
//!
//! If [`Unmodelled::of`] returns a rule for a pod, the answers for that pod are incomplete, and callers must not
//! rely on the pod being schedulable.

mod claims;
mod devices;
mod host;
mod layout;
mod neighbours;
mod obstacle;
mod tallies;
#[cfg(test)]
mod tests;
mod volumes;

use std::{cell::OnceCell, sync::Arc};

pub use devices::{ClaimNeed, DeviceProblem, Devices};
pub use host::{Host, exclusion_rules, exclusions};
pub use layout::{HostId, Layout, NodeFilter, Search};
pub use obstacle::{ClaimProblem, Obstacle, Unmodelled};
pub use volumes::Storage;

use self::{claims::VolumeNeeds, devices::DeviceNeeds, neighbours::TopologyRules};
use crate::{
    cluster::Cluster,
    model::{Amounts, Pod, PodSpec, ResourceName},
};

/// A pod to be scheduled, with its requirements computed once. Use it with one layout only, because it caches the
/// IDs of that layout's tallies.
pub struct IncomingPod {
    pub pod: Arc<Pod>,
    /// The resources that the scheduler counts for the pod.
    pub demand: Amounts,
    volume_needs: VolumeNeeds,
    device_needs: DeviceNeeds,
    topology_rules: OnceCell<TopologyRules>,
}

impl IncomingPod {
    pub fn new(cluster: &Cluster, pod: Arc<Pod>) -> Self {
        Self {
            demand: pod.demand(),
            volume_needs: VolumeNeeds::of(cluster, &pod),
            device_needs: DeviceNeeds::of(cluster, &pod),
            pod,
            topology_rules: OnceCell::new(),
        }
    }

    /// A new pod like `pod`, with another spec.
    pub fn like(cluster: &Cluster, pod: &Pod, spec: Arc<PodSpec>) -> Self {
        Self::new(cluster, Arc::new(pod.recreated_with(spec)))
    }

    /// A pod that takes up resources, and has no labels, ports, volumes or scheduling rules.
    pub fn placeholder(cluster: &Cluster, demand: Amounts) -> Self {
        Self { demand, ..Self::new(cluster, Arc::default()) }
    }

    /// The claims that the pod's `resourceClaims` lead to.
    pub fn resource_claims(&self) -> &[ClaimNeed] {
        &self.device_needs.claims
    }

    /// The demand for a packing by size, in which all devices count as the resource [`any_device`].
    pub fn demand_with_devices(&self) -> Amounts {
        let mut demand = self.demand.clone();
        if !self.device_needs.claims.is_empty() {
            demand.add_amount(&any_device(), self.device_needs.fewest_devices());
        }
        demand
    }
}

pub fn any_device() -> ResourceName {
    ResourceName::Other("resource.k8s.io/devices".into())
}
