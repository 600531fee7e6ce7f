//! Chooses the action for one pod, without regard to the budgets and the room that it shares with other pods.

use std::sync::Arc;

use super::{
    Action, PlanContext, Severity, SkipReason, UpdateMethod, UpdateReason, boost, give_back,
    in_place::{self, NoResize},
    keep,
    not_in_place::NotInPlace,
    refusals, restore, update_reason,
};
use crate::{
    api::{UpdateMode, Vpa},
    cluster::Originals,
    gate::{Blocked, Call, Request, controls},
    model::{Field, Pod, PodSpec, Resize, ResizeState},
    sizing::{self, SizedPod, Untouched},
    state::PauseReason,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Any,
    /// The pod's shrink has to wait, and its growth does not.
    GrowthOnly,
}

impl Direction {
    pub(super) fn apply(self, pod: &Pod, next: &mut Arc<PodSpec>) {
        if self == Self::GrowthOnly {
            keep::values(pod, next, |change| change.to < change.from);
        }
    }
}

pub fn choose(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    direction: Direction,
) -> Result<Action, SkipReason> {
    if let Some(outcome) = context.caches.give_backs.get_or_init(|| give_back::plan(context)).get(&pod.key) {
        return outcome.clone();
    }
    if pod.node.is_none() {
        return rescue_unschedulable(context, vpa, pod);
    }
    if let Some(kill) = pod.init_container_kill().filter(|_| vpa.mode() != UpdateMode::Off) {
        return Err(SkipReason::InitContainerKilled(Box::new(kill)));
    }
    match boost::take_back(context, vpa, pod) {
        None => change_size(context, vpa, pod, direction).map_err(|skip_reason| {
            report_oom_kills(context, vpa, pod, report_missed_webhook(context, vpa, pod, skip_reason))
        }),
        Some(Ok(action)) => Ok(action),
        Some(Err(SkipReason::Boosted))
            if update_reason::quick_oom_kills(context, vpa, pod).next().is_none() =>
        {
            Err(SkipReason::Boosted)
        }
        Some(Err(boost_reason)) => change_size(context, vpa, pod, direction).map_err(|skip_reason| {
            if skip_reason.severity() == Severity::NothingToDo { boost_reason } else { skip_reason }
        }),
    }
}

/// Changes the reason to `Unsized` if the pod missed the webhook and keeps a size that admission would clearly have
/// changed.
fn report_missed_webhook(context: &PlanContext, vpa: &Vpa, pod: &Pod, skip_reason: SkipReason) -> SkipReason {
    let is_expected = matches!(skip_reason, SkipReason::Mode(UpdateMode::Initial) | SkipReason::Young { .. });
    let would_differ = || {
        let sized = context.once_started.size(pod).ok()?;
        let outcome = update_reason::assess(context, vpa, pod, &sized.spec, &sized);
        Some(matches!(outcome, Ok(_) | Err(SkipReason::Young { .. })))
    };
    let is_unsized = is_expected
        && !context.settings.dry_run
        && vpa.missed_at_admission(pod)
        && would_differ() == Some(true);
    if is_unsized { SkipReason::Unsized(Box::new(skip_reason)) } else { skip_reason }
}

/// Reports a pod as blocked if OOM kills keep it down and it gets no new size, even if its reason is usually harmless.
fn report_oom_kills(context: &PlanContext, vpa: &Vpa, pod: &Pod, skip_reason: SkipReason) -> SkipReason {
    let is_left_alone_on_purpose = match &skip_reason {
        SkipReason::Untouched(cause) => *cause != Untouched::NoRecommendation,
        other => matches!(other, SkipReason::Mode(_)),
    };
    let kill = update_reason::quick_oom_kills(context, vpa, pod)
        .find(|(kill, _)| pod.is_down_because_of(&kill.container));
    match kill.filter(|_| skip_reason.severity() == Severity::NothingToDo && !is_left_alone_on_purpose) {
        Some((kill, _)) => SkipReason::Lasting(
            Box::new(skip_reason),
            format!("{} keeps being OOM-killed at this size", kill.container),
        ),
        None => skip_reason,
    }
}

fn change_size(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    direction: Direction,
) -> Result<Action, SkipReason> {
    if let Some(by) = context.restored_by(vpa, pod) {
        return restore::choose(context, vpa, pod, by);
    }
    let mode = vpa.mode();
    if matches!(mode, UpdateMode::Off | UpdateMode::Initial) {
        return Err(SkipReason::Mode(mode));
    }
    if let Some(resize) = pod.resize.as_deref().filter(|resize| !is_resize_stuck(context, vpa, pod, resize)) {
        return Err(SkipReason::Resizing(resize.state));
    }
    let eviction = |cause| eviction(context, vpa, pod, direction, cause);
    if !mode.resizes_in_place() {
        return eviction(None);
    }
    let cause = match in_place::resize(context, vpa, pod, direction, mode == UpdateMode::InPlace) {
        Ok(action)
            if action.disrupts()
                && let Err(skip_reason) = check_worth_a_disruption(context, &action) =>
        {
            return Err(skip_reason);
        }
        Ok(action)
            if needs_a_surge(context, vpa, pod, &action)
                && let Ok(surge) = eviction(Some(NotInPlace::RestartsOnlyPod)) =>
        {
            return Ok(surge);
        }
        Ok(action)
            if action
                .patch()
                .is_some_and(|patch| patch.must_fit || in_place::has_room(context, pod, &patch.spec)) =>
        {
            return Ok(action);
        }
        // A quota is charged for a deferred resize, and would then have no room for the fallback's replacement.
        Ok(action)
            if context.cluster.quotas_in(&pod.key.namespace).next().is_none()
                && eviction(None).is_ok_and(|fallback| is_allowed(context, vpa, pod, &fallback)) =>
        {
            return Ok(action);
        }
        Ok(_) => NotInPlace::NoRoom(pod.node.clone().unwrap_or_default()),
        Err(NoResize::SkipReason(skip_reason)) => return Err(skip_reason),
        Err(NoResize::Impossible(cause))
            if mode == UpdateMode::InPlace && !is_down_after_a_harmful_shrink(context, vpa, pod, &cause) =>
        {
            return Err(SkipReason::NotInPlace(cause));
        }
        Err(NoResize::Impossible(cause)) => cause,
    };
    // If the pod may not be evicted, growing into its node's free room is better than a resize that stays deferred.
    match eviction(Some(cause)) {
        Ok(action) if is_allowed(context, vpa, pod, &action) => Ok(action),
        // The updater measures the pod's memory, and then plans again.
        Err(skip_reason @ SkipReason::Unmeasured(_)) => Err(skip_reason),
        forbidden => in_place::resize(context, vpa, pod, direction, true).or(forbidden),
    }
}

/// Such a pod is evicted even under `InPlace`. It serves nobody because of plimsoll, and nothing else brings it back.
fn is_down_after_a_harmful_shrink(context: &PlanContext, vpa: &Vpa, pod: &Pod, cause: &NotInPlace) -> bool {
    let mut cuts =
        context.cluster.updates().put_back(&vpa.key).into_iter().flat_map(|put_back| &put_back.cuts);
    in_place::container_needing_a_new_pod(context, pod, cause).is_some_and(|container| {
        cuts.any(|cut| {
            (&cut.container, cut.field) == (container, Field::Limit)
                && cut.value_in(pod.applied()).is_some_and(|limit| limit < cut.from)
        })
    })
}

/// `cause` is why the pod cannot be resized in place, if the update mode prefers a resize.
fn eviction(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    direction: Direction,
    cause: Option<NotInPlace>,
) -> Result<Action, SkipReason> {
    let replacement = match context.once_started.size(pod) {
        Err(Untouched::PodsRefused(_)) => SizedPod::as_written(context.once_started.written(pod)),
        sized => sized.map_err(SkipReason::Untouched)?,
    };
    let mut next = boost::kept(pod, &replacement.spec);
    direction.apply(pod, &mut next);
    let action = update_reason::assess(context, vpa, pod, &next, &replacement);
    if let Some(pause) = context.cluster.updates().pause(&vpa.key, PauseReason::PodsRefused)
        && !action.as_ref().is_ok_and(Action::is_rescue)
    {
        return Err(SkipReason::Untouched(Untouched::PodsRefused(pause.clone())));
    }
    let action = action?;
    // Missing the webhook justifies an early resize, but not an early eviction.
    if action.update_reason == UpdateReason::Unsized {
        return Err(SkipReason::Young {
            difference: action.difference,
            min_age: context.settings.updater.min_pod_age,
        });
    }
    check_worth_a_disruption(context, &action)?;
    if let Some(refusal) = cause.clone().filter(NotInPlace::is_refusal) {
        // A user who chose an in-place mode does not want an eviction just to shrink, so the growth alone must justify
        // it.
        keep::falling_resources(pod, &mut next);
        update_reason::assess(context, vpa, pod, &next, &replacement)
            .map_err(|_| SkipReason::ShrinkRefused(refusal))?;
    }
    keep::check_replacement(context, pod, &replacement.spec)?;
    Ok(Action { method: UpdateMethod::Evict(cause), ..action })
}

fn check_worth_a_disruption(context: &PlanContext, action: &Action) -> Result<(), SkipReason> {
    let (difference, threshold) = (action.difference, context.settings.updater.change_threshold);
    match action.update_reason {
        _ if action.only_lowers_a_limit() => Err(SkipReason::OnlyLowerLimit),
        // The upper bound of a steady workload narrows for days, until it crosses a request that is nearly right.
        UpdateReason::AboveUpperBound { .. }
            if difference < threshold && action.changes.iter().all(|it| it.to < it.from) =>
        {
            Err(SkipReason::SmallChange { difference, threshold })
        }
        _ => Ok(()),
    }
}

/// Whether an eviction or a restart is allowed, apart from blocks that are temporary.
pub fn is_allowed(context: &PlanContext, vpa: &Vpa, pod: &Pod, action: &Action) -> bool {
    let request = action.request(vpa, pod);
    let is_temporary =
        |blocked| matches!(blocked, Blocked::BackedOff(..) | Blocked::WebhookDown(_) | Blocked::Surging(_));
    action.meets_eviction_requirements(vpa)
        && controls::blocks(context.gate_inputs(), request).all(is_temporary)
        && context.has_min_replicas(vpa, request)
}

/// Whether a resize needs a restart that is not allowed, and a surge can replace the pod instead.
pub(super) fn needs_a_surge(context: &PlanContext, vpa: &Vpa, pod: &Pod, resize: &Action) -> bool {
    let request = resize.request(vpa, pod);
    resize.disrupts()
        && vpa.mode().evicts()
        && context.gate_inputs().prefer_surge(Request { call: Call::Evict, ..request }).is_surge()
        && (!context.has_min_replicas(vpa, request)
            || context.cluster.pdbs_of(pod).any(|pdb| !pdb.allows(pod, 0)))
}

/// Whether it is pointless to wait any longer for the kubelet to finish this resize.
pub(super) fn is_resize_stuck(context: &PlanContext, vpa: &Vpa, pod: &Pod, resize: &Resize) -> bool {
    let timeouts = &context.settings.updater.resize_timeouts;
    let timeout = match resize.state {
        ResizeState::Infeasible | ResizeState::DidNotHelp => return true,
        _ if refusals::is_blocked_by_page_cache(resize) => return true,
        ResizeState::Deferred
            if !pod.ready && update_reason::quick_oom_kills(context, vpa, pod).next().is_some() =>
        {
            return true;
        }
        ResizeState::Deferred | ResizeState::Failing => timeouts.deferred,
        ResizeState::Asked | ResizeState::InProgress => timeouts.in_progress,
    };
    resize.since.is_some_and(|since| context.now.duration_since(since) >= timeout.0)
}

/// Evicts a pod that is unschedulable at a size which plimsoll gave it. None of the pod's containers has run, so this
/// applies in every mode but `Off`, even those that otherwise never evict.
fn rescue_unschedulable(context: &PlanContext, vpa: &Vpa, pod: &Pod) -> Result<Action, SkipReason> {
    if vpa.mode() == UpdateMode::Off {
        return Err(SkipReason::Mode(UpdateMode::Off));
    }
    if pod.unschedulable.is_none() || Originals::of(context.cluster, pod) == Originals::default() {
        return Err(SkipReason::Unscheduled);
    }
    let next = match context.at_admission.size(pod) {
        Ok(sized) => sized.spec,
        Err(Untouched::NoRecommendation | Untouched::PodsRefused(_) | Untouched::Restored(_)) => {
            context.at_admission.written(pod).into()
        }
        Err(cause) => return Err(SkipReason::Untouched(cause)),
    };
    let changes = sizing::changes(&pod.spec, &next);
    let deciding_change =
        changes.iter().find(|change| change.field == Field::Request && change.to < change.from);
    let deciding_change = deciding_change.cloned().ok_or(SkipReason::Unscheduled)?;
    Ok(Action::eviction(UpdateReason::Stranded, changes, Some(deciding_change)))
}
