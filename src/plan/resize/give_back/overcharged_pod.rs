//! How one running pod can give growth back, and how much of it.
//!
//! Like a start-up boost, growth is taken back in place in every mode that acts.

use std::sync::Arc;

use crate::{
    api::{UpdateMode, Vpa},
    gate::{Blocked, Call, Cause, Gate, Request, Stall, controls},
    model::{Container, Field, Heap, Name, Phase, Pod, PodSpec, Qos, ResizeState, Resource},
    plan::{
        PlanContext,
        resize::{
            Action, Severity, SkipReason, UpdateMethod, UpdateReason, in_place, keep, refusals::Refusals,
        },
    },
    sizing::{self, QuotaEntry},
};

/// A running pod that one entry of a quota charges more than as written.
pub struct OverchargedPod<'a> {
    pub pod: &'a Pod,
    /// The most that it can free, in thousandths.
    pub most: i128,
    vpa: &'a Vpa,
    quota_entry: QuotaEntry<'a>,
    /// The written size, raised to what is safe.
    floor: PodSpec,
    method: GiveBackMethod,
}

#[derive(Clone, Copy, PartialEq)]
enum GiveBackMethod {
    /// By at most so many quarters of its growth.
    Resize {
        quarters: i128,
        restarts: bool,
    },
    Eviction,
}

/// The action, unless the pod has to be measured first, and the charge that it frees.
type GiveBackAction = (Result<Action, SkipReason>, i128);

impl<'a> OverchargedPod<'a> {
    pub fn of(
        context: &PlanContext<'a>,
        gate: &mut Gate,
        quota_entry: QuotaEntry<'a>,
        pod: &'a Pod,
    ) -> Option<Self> {
        let vpa = context.cluster.vpa_for(pod).filter(|vpa| vpa.mode() != UpdateMode::Off)?;
        let floor = safe_floor(vpa, pod, context.in_place.written(pod));
        let may_give = quota_entry.charge(&pod.spec) > quota_entry.charge(&floor)
            && context.settings.namespaces.covers(&pod.key.namespace)
            && controls::check_annotations(context.cluster, Some(vpa), pod).is_ok();
        let overcharged_pod = may_give.then_some(Self {
            pod,
            most: 0,
            vpa,
            quota_entry,
            floor,
            method: GiveBackMethod::Eviction,
        })?;
        let update_reason = UpdateReason::GivesBack { quota: Name::default(), refused: Name::default() };
        // A pod whose turn would never come must not be counted on.
        let passes = |blocked: Blocked| {
            blocked.severity() == Severity::Waiting
                || matches!(blocked, Blocked::Stalled(_, Stall::PodsRefused))
        };
        let eviction = Request { pod, vpa: Some(vpa), cause: Cause::GiveBack, call: Call::Evict };
        let may_disrupt = gate.blocks(eviction).all(passes);
        let mut may_resize = |(outcome, _): &GiveBackAction| match outcome {
            Ok(action) => gate.blocks(action.request(vpa, pod)).all(passes),
            Err(_) => {
                may_disrupt || !pod.spec.containers.iter().any(|container| container.restarts_for.memory)
            }
        };
        let largest_resize = (1..=4).rev().find_map(|quarters| {
            let (outcome, most) =
                overcharged_pod.resize(context, quarters, &update_reason).filter(&mut may_resize)?;
            Some((GiveBackMethod::Resize { quarters, restarts: outcome.is_ok_and(|it| it.disrupts()) }, most))
        });
        let (method, most) = largest_resize.or_else(|| {
            Some((
                GiveBackMethod::Eviction,
                overcharged_pod.eviction(context, &update_reason).filter(|_| may_disrupt)?.1,
            ))
        })?;
        Some(Self { method, most, ..overcharged_pod })
    }

    pub fn is_evicted(&self) -> bool {
        self.method == GiveBackMethod::Eviction
    }

    pub fn is_disrupted(&self) -> bool {
        !matches!(self.method, GiveBackMethod::Resize { restarts: false, .. })
    }

    /// A resize gives so many quarters of the growth, and an eviction whatever its replacement does without.
    pub fn give(
        &self,
        context: &PlanContext,
        quarters: i128,
        update_reason: &UpdateReason,
    ) -> Option<GiveBackAction> {
        match self.method {
            GiveBackMethod::Resize { quarters: most, .. } => {
                self.resize(context, quarters.min(most), update_reason)
            }
            GiveBackMethod::Eviction => self.eviction(context, update_reason),
        }
    }

    fn resize(
        &self,
        context: &PlanContext,
        quarters: i128,
        update_reason: &UpdateReason,
    ) -> Option<GiveBackAction> {
        let Self { pod, vpa, quota_entry, .. } = *self;
        let is_being_resized = pod
            .resize
            .as_ref()
            .is_some_and(|it| !matches!(it.state, ResizeState::Deferred | ResizeState::Infeasible));
        if pod.phase != Phase::Running || is_being_resized {
            return None;
        }
        // The other field follows only where the API server would refuse one alone.
        let fields = [&[quota_entry.field][..], &Field::ALL];
        let mut sizes = fields.into_iter().map(|fields| self.lowered(fields, quarters));
        let mut next = sizes.find(|next| self.is_valid(context, next))?;
        keep::limits(context, pod, &mut next, |container, resource| container.program.reads_limit[resource]);
        if let Err(skip_reason) =
            keep::memory_limits(context, pod, &mut next, &Refusals::recorded(pod, context.now))
        {
            return Some((Err(skip_reason), self.freed_by(&next)?));
        }
        let freed = self.freed_by(&next).filter(|_| self.is_valid(context, &next))?;
        let action = in_place::action(context, pod, next, update_reason.clone(), |_| {}).ok()?;
        let is_allowed = !action.disrupts() || vpa.mode() != UpdateMode::Initial;
        is_allowed.then_some((Ok(action), freed))
    }

    fn eviction(&self, context: &PlanContext, update_reason: &UpdateReason) -> Option<GiveBackAction> {
        let Self { pod, vpa, quota_entry, .. } = *self;
        let next = context.at_admission.admitted_spec(pod);
        let mut containers =
            next.containers.iter().zip(&self.floor.containers).zip(&pod.applied().containers);
        let is_safe = containers.all(|((next, floor), now)| {
            let [next, floor, now] = [next, floor, now].map(|it| it.limit(Resource::Memory));
            next >= floor.min(now)
        });
        if matches!(vpa.mode(), UpdateMode::InPlace | UpdateMode::Initial) || pod.resize.is_some() || !is_safe
        {
            return None;
        }
        let freed = self.freed_by(&next)?;
        let changes = sizing::changes(&pod.spec, &next);
        let lead = changes
            .iter()
            .find(|it| (it.field, it.resource) == (quota_entry.field, quota_entry.resource))
            .cloned();
        let action = Action {
            update_reason: update_reason.clone(),
            lead,
            changes: changes.into(),
            difference: 0.0,
            method: UpdateMethod::Evict(None),
        };
        match keep::check_replacement(context, pod, &next) {
            Ok(()) => Some((Ok(action), freed)),
            Err(skip_reason @ SkipReason::Unmeasured(_)) => Some((Err(skip_reason), freed)),
            Err(_) => None,
        }
    }

    fn freed_by(&self, next: &PodSpec) -> Option<i128> {
        Some(self.quota_entry.charge(&self.pod.spec) - self.quota_entry.charge(next))
            .filter(|freed| *freed > 0)
    }

    fn lowered(&self, fields: &[Field], quarters: i128) -> Arc<PodSpec> {
        let (mut next, resource) = (PodSpec::clone(&self.pod.spec), self.quota_entry.resource);
        for (container, floor) in next.containers.iter_mut().zip(&self.floor.containers) {
            for &field in fields {
                let values =
                    container.resources[field].amount(resource).zip(floor.resources[field].amount(resource));
                if let Some((now, floor)) = values.filter(|(now, floor)| now > floor) {
                    let kept = i128::from(now - floor) * (4 - quarters) / 4;
                    container.resources[field].set(resource, resource.quantity(floor + kept as i64));
                }
            }
        }
        next.into()
    }

    fn is_valid(&self, context: &PlanContext, next: &PodSpec) -> bool {
        let resource = self.quota_entry.resource;
        let is_within_limit = |it: &Container| {
            it.limit(resource).is_none_or(|limit| it.resources.requests.amount(resource) <= Some(limit))
        };
        next.containers.iter().all(is_within_limit)
            && next.qos() == self.pod.spec.qos()
            && context.in_place.range_against(self.pod, next).is_none()
    }
}

/// No memory limit falls below what its container is known to need, or at all after an OOM kill.
fn safe_floor(vpa: &Vpa, pod: &Pod, mut written: PodSpec) -> PodSpec {
    let memory = Resource::Memory;
    for (floor, running) in written.containers.iter_mut().zip(&pod.applied().containers) {
        let Some((written, now)) = floor.limit(memory).zip(running.limit(memory)) else { continue };
        let evidence = vpa.limit_evidence.of(&running.name);
        let needs = [
            evidence.and_then(|seen| seen.peak).map(|peak| peak.least_limit),
            evidence.and_then(|seen| seen.oom_kill).map(|_| now),
            running.program.heap.map(Heap::least_limit),
        ];
        if let Some(need) =
            needs.into_iter().flatten().map(|need| need.min(now)).max().filter(|it| *it > written)
        {
            floor.resources.limits.set(memory, memory.quantity(need));
            if pod.spec.qos() == Qos::Guaranteed {
                floor.resources.requests.set(memory, memory.quantity(need));
            }
        }
    }
    written
}
