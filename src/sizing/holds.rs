//! Values that are held up for a while, whatever the target: after a raise in the template, after a shrink that did
//! harm, and while a canary has not passed.

use super::{Sizer, cap::CapSource, limits::LimitBound};
use crate::{
    api::Vpa,
    model::{Container, Field, Pod, Resource},
    state::{Cut, Step},
};

impl Sizer<'_> {
    /// The floors on a request or a limit. `written` must hold the written values.
    pub(super) fn holds(
        &self,
        vpa: &Vpa,
        written: &Container,
        resource: Resource,
        field: Field,
    ) -> Vec<LimitBound> {
        let published =
            vpa.limit_evidence.raises(&written.name).iter().map(|it| (it.resource, it.field, it.value));
        let unpublished =
            self.cluster.unpublished_raises(&vpa.target).iter().filter(|it| it.container == written.name);
        let raised = (published.chain(unpublished.map(|it| (it.resource, it.field, it.value))))
            .filter(|(of, in_field, value)| {
                (*of, *in_field) == (resource, field) && written.amount(field, resource) >= Some(*value)
            })
            .map(|(.., amount)| LimitBound { amount, source: CapSource::RaisedInTemplate });
        let put_back = self.cluster.updates().put_back(&vpa.key).and_then(|put_back| {
            let cut = put_back.cuts.iter().find(|cut| cut.applies_to(written, resource, field))?;
            Some(LimitBound { amount: cut.from, source: CapSource::PutBack(put_back.until) })
        });
        raised.chain(put_back).collect()
    }

    /// The lowest limit that has been proven, if that limits the pod. It limits only a new pod, since the updater
    /// chooses which running pod shrinks first.
    pub(super) fn proven_limit(
        &self,
        vpa: &Vpa,
        pod: &Pod,
        written: &Container,
        resource: Resource,
        is_guaranteed: bool,
    ) -> Option<LimitBound> {
        if !self.is_for_admission
            || !self.settings.updater.uses_canaries()
            || self.replaces_the_canary(vpa, pod)
        {
            return None;
        }
        let (updates, applies) =
            (self.cluster.updates(), |cut: &&Cut| cut.applies_to(written, resource, Field::Limit));
        let trial = updates.shrink(&vpa.key).filter(|operation| operation.is_on_trial());
        let before_trial =
            trial.and_then(|operation| operation.target.cuts.iter().find(applies)).map(|cut| cut.from);
        let guaranteed = written.limit(resource).filter(|_| is_guaranteed).map(|limit| {
            let proven =
                updates.vpas.get(&vpa.key).and_then(|record| record.proven_limits.iter().find(applies));
            proven.map_or(limit, |cut| cut.to.min(limit))
        });
        Some(LimitBound { amount: before_trial.max(guaranteed)?, source: CapSource::Unproven })
    }

    /// Whether the canary is being evicted, and no pod has taken its place yet.
    fn replaces_the_canary(&self, vpa: &Vpa, pod: &Pod) -> bool {
        let Some(operation) = self.cluster.updates().shrink(&vpa.key) else { return false };
        let shrink = &operation.target;
        operation.step == Step::ShrinkCanary
            && shrink.evicted_uid.is_some()
            && !self
                .cluster
                .replicas_of(pod)
                .any(|replica| replica.is_live() && shrink.is_shown_by(&replica.spec))
    }
}
