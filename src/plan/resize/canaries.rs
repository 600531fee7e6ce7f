//! Lets a shrink go to one pod first, and holds it back from the other pods until that canary has passed.

use std::collections::BTreeMap;

use super::{Action, PlanContext, SkipReason, UpdateReason};
use crate::{
    api::{Condition, Vpa},
    model::{Field, Key, Name, Pod, Qos},
    state::{Omission, Operation, Shrink, Step},
};

/// Create this for each pass.
pub struct Canaries<'a, 'c> {
    context: &'a PlanContext<'c>,
    /// Why the state ConfigMap cannot be written, if it cannot.
    save_failure: Option<&'a Name>,
    on_trial: usize,
    /// By VPA, the canaries that have been chosen in this pass.
    chosen: BTreeMap<Key, Name>,
}

impl<'a, 'c> Canaries<'a, 'c> {
    pub fn new(context: &'a PlanContext<'c>, save_failure: Option<&'a Name>) -> Self {
        let on_trial =
            context.cluster.updates().shrinks().filter(|(_, operation)| operation.is_on_trial()).count();
        Self { context, save_failure, on_trial, chosen: BTreeMap::new() }
    }

    /// Returns whether the pod would be a canary. Fails if the pod may only grow for now.
    pub fn check(&self, vpa: &Vpa, pod: &Pod, action: &Action) -> Result<bool, SkipReason> {
        let PlanContext { cluster, settings, .. } = self.context;
        if action.falls(pod).next().is_none() {
            return Ok(false);
        } else if let UpdateReason::PutBack(_) = action.update_reason {
            return Err(SkipReason::OthersFirst);
        } else if self.lacks_signals(vpa, pod) {
            return Err(SkipReason::SignalsUnavailable);
        } else if !settings.updater.uses_canaries() {
            return Ok(false);
        }
        let max = settings.updater.max_canaries;
        match (cluster.updates().shrink(&vpa.key), self.chosen.get(&vpa.key)) {
            (Some(operation), _) if !operation.is_on_trial() && operation.target.suspicion.is_some() => {
                Err(SkipReason::OthersFirst)
            }
            (Some(operation), _) if has_proven(operation, pod, action) => Ok(false),
            (Some(operation), _)
                if operation.step == Step::ShrinkCanary && operation.target.is_about_to_change(pod) =>
            {
                self.check_saved(vpa).map(|()| true)
            }
            (Some(operation), _) if operation.is_on_trial() => {
                let until = operation.progressed.checked_add(settings.updater.canary_period.0).ok();
                let until = until.filter(|_| operation.step == Step::WatchCanary);
                Err(SkipReason::AwaitsCanary(operation.target.canary.clone(), until))
            }
            (_, Some(canary)) => Err(SkipReason::AwaitsCanary(canary.clone(), None)),
            _ if !pod.ready => Err(SkipReason::UnreadyCanary),
            _ if max > 0 && self.on_trial >= max as usize => Err(SkipReason::MaxCanaries(max)),
            _ => self.check_saved(vpa).map(|()| true),
        }
    }

    /// Call this once the canary's action has been approved.
    pub fn choose(&mut self, vpa: &Vpa, pod: &Pod) {
        let is_counted = self.context.cluster.updates().shrink(&vpa.key).is_some_and(Operation::is_on_trial);
        self.on_trial += usize::from(!is_counted);
        self.chosen.insert(vpa.key.clone(), pod.key.name.clone());
    }

    fn check_saved(&self, vpa: &Vpa) -> Result<(), SkipReason> {
        let is_omitted =
            self.context.cluster.stored().omissions.contains(&Omission::Namespace(vpa.key.namespace.clone()));
        let cause = self.save_failure.cloned().or_else(|| is_omitted.then(|| "it is full".into()));
        cause.map_or(Ok(()), |cause| Err(SkipReason::StateNotSaved(cause)))
    }

    fn lacks_signals(&self, vpa: &Vpa, pod: &Pod) -> bool {
        let PlanContext { cluster, settings, in_place, .. } = self.context;
        pod.spec.qos() == Qos::Guaranteed
            && (cluster.signals_failure(settings, pod).is_some()
                || vpa.status.holds(Condition::SIGNALS_UNAVAILABLE))
            && in_place.written(pod).is_guaranteed_by_containers()
    }
}

/// Whether a canary has passed with a size that covers this shrink. A target moves a little all the time, so a request
/// may be a tenth lower than the canary's. A limit may not.
pub fn has_proven(operation: &Operation<Shrink>, pod: &Pod, action: &Action) -> bool {
    !operation.is_on_trial()
        && action.falls(pod).all(|change| {
            let to = change.resource.amount(change.to.unwrap_or_default());
            let mut cuts = operation.target.cuts.iter();
            cuts.find(|cut| {
                (&cut.container, cut.resource, cut.field)
                    == (&change.container, change.resource, change.field)
            })
            .is_some_and(|cut| to >= if cut.field == Field::Limit { cut.to } else { cut.to - cut.to / 10 })
        })
}
