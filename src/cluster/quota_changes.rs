//! Records which workloads' quota usage may have changed, so that admission need not read a whole namespace.

use std::sync::Arc;

use super::{Cluster, journal::Journal};
use crate::model::{Key, Name, Owner, OwnerKind, Pod};

#[derive(Clone)]
pub enum QuotaChange {
    /// An object that is, or was, the [`Cluster::quota_holder`] of some pods.
    Holder(Owner),
    /// The usage of any workload in this namespace may have changed.
    Namespace(Name),
}

impl Cluster {
    /// Changes to pods and workloads are recorded only in namespaces that have a quota.
    pub fn quota_changes(&self) -> &Journal<QuotaChange> {
        &self.quota_changes
    }

    /// The workload that a pod's quota usage is counted under. A pod without a controller is its own holder.
    pub fn quota_holder(&self, pod: &Pod) -> Owner {
        self.replicating_controller(pod).cloned().unwrap_or_else(|| bare_pod(&pod.key))
    }

    /// The unfinished pods whose [`Self::quota_holder`] is `holder`.
    pub fn pods_held_by(&self, holder: &Owner) -> Vec<&Arc<Pod>> {
        let mut pods = if *holder == bare_pod(&holder.key) {
            Vec::from_iter(self.pod(&holder.key))
        } else if self.has(holder) {
            self.descendants(holder)
        } else {
            self.pods_by_controller.get(holder).collect()
        };
        // Consecutive pods mostly have the same owners, so the previous pod's answer is reused.
        let mut previous = None::<(&Pod, bool)>;
        pods.retain(|&pod| {
            previous.take_if(|(sibling, _)| !sibling.is_owned_like(pod));
            !pod.is_finished() && previous.get_or_insert_with(|| (pod, self.quota_holder(pod) == *holder)).1
        });
        pods
    }

    /// The highest `maxReplicas` of the HPAs that target a workload or, unless the workload is scaled to zero, the
    /// custom resource that controls it.
    pub fn hpa_maximum(&self, holder: &Owner) -> Option<u32> {
        let is_in_use = self.workload(holder).is_none_or(|workload| workload.replicas > 0);
        let targets = self.controller_references(Some(holder)).take(if is_in_use { 2 } else { 1 });
        targets.flat_map(|target| self.hpas_by_target.get(target)).map(|hpa| hpa.max_replicas).max()
    }

    pub(super) fn note_pod_for_quotas(&mut self, pod: &Pod) {
        if self.has_quota(&pod.key.namespace) {
            let bare = pod.controller.is_none().then(|| bare_pod(&pod.key));
            self.note_holders(
                self.controller_references(pod.controller.as_deref()).cloned().chain(bare).collect(),
            );
        }
    }

    /// Call this when a workload changes, or a VPA or an HPA that targets the workload.
    pub(super) fn note_workload_for_quotas(&mut self, id: &Owner) {
        if !self.has_quota(&id.key.namespace) {
            return;
        }
        // A custom resource that nothing names as its controller may select any pod.
        if id.kind.is_built_in() || self.is_named_as_controller(id) {
            let children = self.workloads_of(id).map(|child| &child.id);
            self.note_holders(self.controller_references(Some(id)).chain(children).cloned().collect());
        } else {
            self.note_namespace_for_quotas(&id.key.namespace);
        }
    }

    pub(super) fn note_namespace_for_quotas(&mut self, namespace: &Name) {
        self.quota_changes.note(QuotaChange::Namespace(namespace.clone()));
    }

    fn note_holders(&mut self, holders: Vec<Owner>) {
        holders.into_iter().for_each(|holder| self.quota_changes.note(QuotaChange::Holder(holder)));
    }

    fn has_quota(&self, namespace: &Name) -> bool {
        self.quotas_in(namespace).next().is_some()
    }
}

/// The quota holder of a pod without a controller.
fn bare_pod(key: &Key) -> Owner {
    Owner { kind: OwnerKind::Custom { group: Name::default(), kind: "Pod".into() }, key: key.clone() }
}
