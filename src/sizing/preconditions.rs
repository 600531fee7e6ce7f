//! The checks that leave a pod as written before any size is computed.

use super::{Sizer, Untouched};
use crate::{
    api::Vpa,
    cluster::{Kind, Switch, SwitchedOn},
    model::Pod,
    state::{Omission, PauseReason},
};

impl Sizer<'_> {
    pub(super) fn check_preconditions(&self, vpa: &Vpa, pod: &Pod) -> Result<(), Untouched> {
        let namespace = &pod.key.namespace;
        let restricts_sizes = |kind| matches!(kind, Kind::LimitRange | Kind::ResourceQuota);
        let mut unreadable = self
            .cluster
            .unreadable()
            .filter(|(kind, key, _)| restricts_sizes(*kind) && key.namespace == *namespace);
        if namespace == self.cluster.own_namespace() {
            Err(Untouched::OwnNamespace)
        } else if !self.settings.namespaces.covers(namespace) {
            Err(Untouched::NamespaceExcluded)
        } else if let Some(by) = self.restored_by(vpa, pod) {
            Err(Untouched::Restored(by))
        } else if !vpa.changes_new_pods() {
            Err(Untouched::ModeOff)
        } else if let Some(cause) = self.untouched_after_refusal(vpa, pod) {
            Err(cause)
        } else if let Some((kind, key, _)) = unreadable.next() {
            Err(Untouched::UnreadableRule(kind, key.name.clone()))
        } else {
            Ok(())
        }
    }

    pub(super) fn restored_by(&self, vpa: &Vpa, pod: &Pod) -> Option<SwitchedOn> {
        self.cluster.switched_on(Switch::Restore, self.settings, Some(vpa), pod)
    }

    /// Why a new pod is left as written after an admission policy refused, or may have refused, its workload's
    /// sized pods. Such a policy says nothing about resizes, so they go ahead. A workload that is being OOM-killed
    /// still has its memory sized, unless pods with only that change were refused too.
    fn untouched_after_refusal(&self, vpa: &Vpa, pod: &Pod) -> Option<Untouched> {
        let (updates, omissions) = (self.cluster.updates(), &self.cluster.stored().omissions);
        if !self.is_in_place && omissions.contains(&Omission::Namespace(vpa.key.namespace.clone())) {
            return Some(Untouched::StateFull);
        }
        let record = updates.vpas.get(&vpa.key).filter(|_| !self.is_in_place)?;
        let suspicion =
            pod.controller.as_ref().and_then(|controller| updates.suspicion(&vpa.key, controller));
        let gets_memory = vpa.limit_evidence.has_kill() && !record.refuses_memory_alone;
        match updates.pause(&vpa.key, PauseReason::PodsRefused) {
            Some(pause) if !gets_memory => Some(Untouched::PodsRefused(pause.clone())),
            _ => suspicion
                .filter(|suspicion| suspicion.cleared.is_none())
                .map(|suspicion| Untouched::TryingAsWritten(suspicion.words.clone())),
        }
    }
}
