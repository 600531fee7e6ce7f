//! How one running pod can give growth back, and how much of it.
//!
//! Growth is given back in place in every update mode but `Off`, even in those that otherwise never resize.

use std::sync::Arc;

use crate::{
    api::{UpdateMode, Vpa},
    gate::{Blocked, Call, Cause, Gate, Request, Stall, controls},
    model::{Container, Field, Heap, Name, Phase, Pod, PodSpec, Qos, ResizeState, Resource},
    plan::{
        PlanContext,
        resize::{Action, Severity, SkipReason, UpdateReason, in_place, keep, refusals::Refusals},
    },
    sizing::{self, Change, QuotaEntry},
};

/// A running pod that one entry of a quota charges more than it would at its written size.
pub struct OverchargedPod<'a> {
    pub pod: &'a Pod,
    /// The most that the pod can free, in thousandths.
    pub max_freed: i128,
    vpa: &'a Vpa,
    quota_entry: QuotaEntry<'a>,
    /// The written size, with each memory limit raised to a safe value.
    floor: PodSpec,
    method: GiveBackMethod,
}

#[derive(Clone, Copy, PartialEq)]
enum GiveBackMethod {
    /// A resize that gives back at most this many quarters of the pod's growth.
    Resize {
        quarters: i128,
        restarts: bool,
    },
    Eviction,
}

pub struct GiveBackAction {
    /// `Err` if the pod's memory usage has to be measured first.
    pub outcome: Result<Action, SkipReason>,
    /// How much of the quota entry the action frees, in thousandths.
    pub freed: i128,
}

impl<'a> OverchargedPod<'a> {
    pub fn of(
        context: &PlanContext<'a>,
        gate: &mut Gate,
        quota_entry: QuotaEntry<'a>,
        pod: &'a Pod,
    ) -> Option<Self> {
        let vpa = context.cluster.vpa_for(pod).filter(|vpa| vpa.mode() != UpdateMode::Off)?;
        let floor = safe_floor(vpa, pod, context.in_place.written(pod));
        let may_give_back = quota_entry.charge(&pod.spec) > quota_entry.charge(&floor)
            && context.settings.namespaces.covers(&pod.key.namespace)
            && controls::check_not_paused(context.gate_inputs(), Some(vpa), pod).is_ok();
        let overcharged_pod = may_give_back.then_some(Self {
            pod,
            max_freed: 0,
            vpa,
            quota_entry,
            floor,
            method: GiveBackMethod::Eviction,
        })?;
        let update_reason = UpdateReason::GivesBack { quota: Name::default(), refused: Name::default() };
        // Do not count on a pod whose resize or eviction would never be allowed.
        let is_temporary = |blocked: Blocked| {
            blocked.severity() == Severity::Waiting
                || matches!(blocked, Blocked::Stalled(_, Stall::PodsRefused))
        };
        let eviction = Request { pod, vpa: Some(vpa), cause: Cause::GiveBack, call: Call::Evict };
        let may_disrupt = gate.blocks(eviction).all(is_temporary);
        let mut may_resize = |GiveBackAction { outcome, .. }: &GiveBackAction| match outcome {
            Ok(action) => gate.blocks(action.request(vpa, pod)).all(is_temporary),
            Err(_) => {
                may_disrupt || !pod.spec.containers.iter().any(|container| container.restarts_for.memory)
            }
        };
        let largest_resize = (1..=4).rev().find_map(|quarters| {
            let GiveBackAction { outcome, freed } =
                overcharged_pod.resize(context, quarters, &update_reason).filter(&mut may_resize)?;
            let restarts = outcome.is_ok_and(|action| action.disrupts());
            Some((GiveBackMethod::Resize { quarters, restarts }, freed))
        });
        let (method, max_freed) = largest_resize.or_else(|| {
            let eviction = overcharged_pod.eviction(context, &update_reason).filter(|_| may_disrupt)?;
            Some((GiveBackMethod::Eviction, eviction.freed))
        })?;
        Some(Self { method, max_freed, ..overcharged_pod })
    }

    pub fn is_evicted(&self) -> bool {
        self.method == GiveBackMethod::Eviction
    }

    pub fn is_disrupted(&self) -> bool {
        !matches!(self.method, GiveBackMethod::Resize { restarts: false, .. })
    }

    /// A resize gives back `quarters` quarters of the growth. An eviction gives back the difference between the pod and
    /// its replacement.
    pub fn give_back(
        &self,
        context: &PlanContext,
        quarters: i128,
        update_reason: &UpdateReason,
    ) -> Option<GiveBackAction> {
        match self.method {
            GiveBackMethod::Resize { quarters: max_quarters, .. } => {
                self.resize(context, quarters.min(max_quarters), update_reason)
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
            .is_some_and(|resize| !matches!(resize.state, ResizeState::Deferred | ResizeState::Infeasible));
        if pod.phase != Phase::Running || is_being_resized {
            return None;
        }
        // Lower only the field that the quota counts. Lower both request and limit only if one alone would be refused.
        let fields = [&[quota_entry.field][..], &Field::ALL];
        let mut sizes = fields.into_iter().map(|fields| self.lowered(fields, quarters));
        let mut next = sizes.find(|next| self.is_valid(context, next))?;
        keep::limits(context, pod, &mut next, |container, resource| container.program.reads_limit[resource]);
        if let Err(skip_reason) =
            keep::memory_limits(context, pod, &mut next, &Refusals::recorded(pod, context.now))
        {
            return Some(GiveBackAction { outcome: Err(skip_reason), freed: self.freed_by(&next)? });
        }
        let freed = self.freed_by(&next).filter(|_| self.is_valid(context, &next))?;
        let action = in_place::action(context, pod, next, update_reason.clone(), |_| {}).ok()?;
        let is_allowed = !action.disrupts() || vpa.mode() != UpdateMode::Initial;
        is_allowed.then_some(GiveBackAction { outcome: Ok(action), freed })
    }

    fn eviction(&self, context: &PlanContext, update_reason: &UpdateReason) -> Option<GiveBackAction> {
        let Self { pod, vpa, quota_entry, .. } = *self;
        let next = context.at_admission.admitted_spec(pod);
        let mut containers =
            next.containers.iter().zip(&self.floor.containers).zip(&pod.applied().containers);
        let is_safe = containers.all(|((next, floor), current)| {
            let [next, floor, current] =
                [next, floor, current].map(|container| container.limit(Resource::Memory));
            next >= floor.min(current)
        });
        if matches!(vpa.mode(), UpdateMode::InPlace | UpdateMode::Initial) || pod.resize.is_some() || !is_safe
        {
            return None;
        }
        let freed = self.freed_by(&next)?;
        let changes = sizing::changes(&pod.spec, &next);
        let is_charged =
            |change: &&Change| (change.field, change.resource) == (quota_entry.field, quota_entry.resource);
        let deciding_change = changes.iter().find(is_charged).cloned();
        let outcome = match keep::check_replacement(context, pod, &next) {
            Ok(()) => Ok(Action::eviction(update_reason.clone(), changes, deciding_change)),
            Err(skip_reason @ SkipReason::Unmeasured(_)) => Err(skip_reason),
            Err(_) => return None,
        };
        Some(GiveBackAction { outcome, freed })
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
                if let Some((current, floor)) = values.filter(|(current, floor)| current > floor) {
                    let kept = i128::from(current - floor) * (4 - quarters) / 4;
                    container.resources[field].set(resource, resource.quantity(floor + kept as i64));
                }
            }
        }
        next.into()
    }

    fn is_valid(&self, context: &PlanContext, next: &PodSpec) -> bool {
        let resource = self.quota_entry.resource;
        let is_within_limit = |container: &Container| {
            container
                .limit(resource)
                .is_none_or(|limit| container.resources.requests.amount(resource) <= Some(limit))
        };
        next.containers.iter().all(is_within_limit)
            && next.qos() == self.pod.spec.qos()
            && context.in_place.violated_limit_range(self.pod, next).is_none()
    }
}

/// No memory limit falls below what its container is known to need. After an OOM kill, the limit does not fall at all.
fn safe_floor(vpa: &Vpa, pod: &Pod, mut written: PodSpec) -> PodSpec {
    let memory = Resource::Memory;
    for (floor, running) in written.containers.iter_mut().zip(&pod.applied().containers) {
        let Some((written, current)) = floor.limit(memory).zip(running.limit(memory)) else { continue };
        let evidence = vpa.limit_evidence.of(&running.name);
        let needs = [
            evidence.and_then(|seen| seen.peak).map(|peak| peak.least_limit),
            evidence.and_then(|seen| seen.oom_kill).map(|_| current),
            running.program.heap.map(Heap::least_limit),
        ];
        if let Some(need) =
            needs.into_iter().flatten().map(|need| need.min(current)).max().filter(|need| *need > written)
        {
            floor.resources.limits.set(memory, memory.quantity(need));
            if pod.spec.qos() == Qos::Guaranteed {
                floor.resources.requests.set(memory, memory.quantity(need));
            }
        }
    }
    written
}
