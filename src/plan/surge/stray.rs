//! The undo of a surge, which needs nothing but what the pod and its ReplicaSet show.

use std::sync::Arc;

use super::owner;
use crate::{
    cluster::Cluster,
    model::{Name, OwnerKind, Pod, Workload},
};

/// The next call that a pod needs whose surge has ended early.
pub enum StrayPod {
    /// Put the label back, with this value.
    Relabel(Name),
    /// The pod has been adopted, so remove the annotation, and the reference to the Deployment that has this UID.
    Unmark(Option<Name>),
    /// The ReplicaSet is gone, so nothing would adopt the pod.
    Evict,
}

impl StrayPod {
    /// `None` for a pod that no surge has marked, or that is only waiting to be adopted.
    pub fn of(cluster: &Cluster, pod: &Pod) -> Option<Self> {
        pod.annotations.value(Pod::RELEASED_FROM).filter(|_| pod.is_live())?;
        match former_replica_set(cluster, pod).and_then(|set| set.template.labels.value(Pod::TEMPLATE_HASH)) {
            _ if pod.controller.is_some() => Some(Self::unmark(cluster, pod)),
            Some(hash) => pod.labels.get(Pod::TEMPLATE_HASH).is_none().then(|| Self::Relabel(hash.clone())),
            None => Some(Self::Evict),
        }
    }

    pub fn unmark(cluster: &Cluster, pod: &Pod) -> Self {
        let deployment =
            former_replica_set(cluster, pod).and_then(|set| cluster.workload(set.controller.as_ref()?));
        Self::Unmark(deployment.map(|deployment| deployment.uid.clone()))
    }
}

fn former_replica_set<'a>(cluster: &'a Cluster, pod: &Pod) -> Option<&'a Arc<Workload>> {
    cluster.workload(&owner(OwnerKind::ReplicaSet, pod, pod.annotations.value(Pod::RELEASED_FROM)?))
}
