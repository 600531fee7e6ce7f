//! What should be done for one pod, were it the only one.

use super::{
    Action, Context, Hold, Means, Motive, Standing, boost, give_back,
    in_place::{self, Failure},
    keep, motive,
    not_in_place::NotInPlace,
    refusals,
};
use crate::{
    api::{UpdateMode, Vpa},
    cluster::Originals,
    gate::{Blocked, controls},
    model::{Field, Pod, Resize, ResizeState},
    sizing::{self, Sized, Untouched},
    state::Mishap,
};

pub fn choose(context: &Context, vpa: &Vpa, pod: &Pod) -> Result<Action, Hold> {
    if let Some(outcome) = context.memos.give_backs.get_or_init(|| give_back::plan(context)).get(&pod.key) {
        return outcome.clone();
    }
    if pod.node.is_none() {
        return rescue(context, vpa, pod);
    }
    if let Some(kill) = pod.init_container_kill().filter(|_| vpa.mode() != UpdateMode::Off) {
        return Err(Hold::InitContainerKilled(Box::new(kill)));
    }
    match boost::take_back(context, vpa, pod) {
        None => change_size(context, vpa, pod)
            .map_err(|hold| unless_killed(context, vpa, pod, unless_unsized(context, vpa, pod, hold))),
        Some(Ok(action)) => Ok(action),
        Some(Err(Hold::Boosted)) if motive::quick_kills(context, vpa, pod).next().is_none() => {
            Err(Hold::Boosted)
        }
        Some(Err(about_boost)) => change_size(context, vpa, pod)
            .map_err(|hold| if hold.standing() == Standing::Content { about_boost } else { hold }),
    }
}

/// Names a pod that missed the webhook, if it keeps a size that admission would clearly have changed.
fn unless_unsized(context: &Context, vpa: &Vpa, pod: &Pod, hold: Hold) -> Hold {
    let is_expected = matches!(hold, Hold::Mode(UpdateMode::Initial) | Hold::Young { .. });
    let would_differ = || {
        let sized = context.once_started.size(pod).ok()?;
        let outcome = motive::assess(context, vpa, pod, &sized.spec, &sized);
        Some(matches!(outcome, Ok(_) | Err(Hold::Young { .. })))
    };
    let is_unsized =
        is_expected && !context.settings.dry_run && vpa.has_missed(pod) && would_differ() == Some(true);
    if is_unsized { Hold::Unsized(Box::new(hold)) } else { hold }
}

/// A pod that is down from OOM kills and gets no new size is blocked, whatever else the reason is.
fn unless_killed(context: &Context, vpa: &Vpa, pod: &Pod, hold: Hold) -> Hold {
    let is_left_alone_on_purpose = match &hold {
        Hold::Untouched(cause) => *cause != Untouched::NoRecommendation,
        other => matches!(other, Hold::Mode(_)),
    };
    let kill = motive::quick_kills(context, vpa, pod).find(|(kill, _)| pod.is_down_by(&kill.container));
    match kill.filter(|_| hold.standing() == Standing::Content && !is_left_alone_on_purpose) {
        Some((kill, _)) => {
            Hold::Lasting(Box::new(hold), format!("{} keeps being OOM-killed at this size", kill.container))
        }
        None => hold,
    }
}

fn change_size(context: &Context, vpa: &Vpa, pod: &Pod) -> Result<Action, Hold> {
    let mode = vpa.mode();
    if matches!(mode, UpdateMode::Off | UpdateMode::Initial) {
        return Err(Hold::Mode(mode));
    }
    if let Some(resize) = pod.resize.as_deref().filter(|resize| !is_blocked(context, vpa, pod, resize)) {
        return Err(Hold::Resizing(resize.state));
    }
    let eviction = |cause| eviction(context, vpa, pod, cause);
    if !matches!(mode, UpdateMode::InPlace | UpdateMode::InPlaceOrRecreate) {
        return eviction(None);
    }
    let cause = match in_place::resize(context, vpa, pod, mode == UpdateMode::InPlace) {
        Ok(action) if action.only_lowers_a_limit() && action.disrupts() => return Err(Hold::OnlyLowerLimit),
        Ok(action)
            if action.patch().is_some_and(|it| it.must_fit || in_place::has_room(context, pod, &it.spec)) =>
        {
            return Ok(action);
        }
        Ok(action) if eviction(None).is_ok_and(|it| is_allowed(context, vpa, pod, &it)) => return Ok(action),
        Ok(_) => NotInPlace::NoRoom(pod.node.clone().unwrap_or_default()),
        Err(Failure::Hold(hold)) => return Err(hold),
        Err(Failure::Impossible(cause)) if mode == UpdateMode::InPlace => {
            return Err(Hold::NotInPlace(cause));
        }
        Err(Failure::Impossible(cause)) => cause,
    };
    // A pod that may not move does better with what its node has than with a resize that only waits.
    match eviction(Some(cause)) {
        Ok(action) if is_allowed(context, vpa, pod, &action) => Ok(action),
        // The updater measures the pod, and then asks again.
        Err(hold @ Hold::Unmeasured(_)) => Err(hold),
        forbidden => in_place::resize(context, vpa, pod, true).or(forbidden),
    }
}

/// `cause` is why a resize will not do, if the mode prefers one.
fn eviction(context: &Context, vpa: &Vpa, pod: &Pod, cause: Option<NotInPlace>) -> Result<Action, Hold> {
    let replacement = match context.once_started.size(pod) {
        Err(Untouched::PodsRefused(_)) => Sized::as_written(context.once_started.written(pod)),
        sized => sized.map_err(Hold::Untouched)?,
    };
    let mut next = boost::kept(pod, &replacement.spec);
    let action = motive::assess(context, vpa, pod, &next, &replacement);
    if let Some(pause) = context.cluster.updates().pause(&vpa.key, Mishap::PodsRefused)
        && !action.as_ref().is_ok_and(Action::is_rescue)
    {
        return Err(Hold::Untouched(Untouched::PodsRefused(pause.clone())));
    }
    let action = action?;
    // A pod that missed the webhook is not worth an eviction any sooner than others.
    if action.motive == Motive::Unsized {
        return Err(Hold::Young {
            difference: action.difference,
            min_age: context.settings.updater.min_pod_age,
        });
    }
    if action.only_lowers_a_limit() {
        return Err(Hold::OnlyLowerLimit);
    }
    if let Some(refusal) = cause.clone().filter(NotInPlace::is_refusal) {
        // Whoever chose an in-place mode did not ask for a restart in order to save.
        keep::what_would_fall(pod, &mut next);
        motive::assess(context, vpa, pod, &next, &replacement).map_err(|_| Hold::ShrinkRefused(refusal))?;
    }
    keep::check_replacement(context, pod, &replacement.spec)?;
    Ok(Action { means: Means::Evict(cause), ..action })
}

/// Whether nothing lasting forbids an eviction.
pub fn is_allowed(context: &Context, vpa: &Vpa, pod: &Pod, eviction: &Action) -> bool {
    let request = eviction.request(vpa, pod);
    let soon_passes = |blocked| matches!(blocked, Blocked::BackedOff(..) | Blocked::WebhookDown(_));
    eviction.meets_eviction_requirements(vpa)
        && controls::blocks(context.inputs(), request).all(soon_passes)
        && context.has_min_replicas(vpa, request)
}

/// Whether waiting for the kubelet has lost its point.
fn is_blocked(context: &Context, vpa: &Vpa, pod: &Pod, resize: &Resize) -> bool {
    let timeouts = &context.settings.updater.resize_timeouts;
    let patience = match resize.state {
        ResizeState::Infeasible | ResizeState::DidNotHelp => return true,
        _ if refusals::is_stopped_by_cache(resize) => return true,
        ResizeState::Deferred if !pod.ready && motive::quick_kills(context, vpa, pod).next().is_some() => {
            return true;
        }
        ResizeState::Deferred | ResizeState::Failing => timeouts.deferred,
        ResizeState::Asked | ResizeState::InProgress => timeouts.in_progress,
    };
    resize.since.is_some_and(|since| context.now.duration_since(since) >= patience.0)
}

/// Nothing of such a pod has ever run, so even the modes that never evict have it recreated.
fn rescue(context: &Context, vpa: &Vpa, pod: &Pod) -> Result<Action, Hold> {
    if vpa.mode() == UpdateMode::Off {
        return Err(Hold::Mode(UpdateMode::Off));
    }
    if pod.unschedulable.is_none() || Originals::of(context.cluster, pod) == Originals::default() {
        return Err(Hold::Unscheduled);
    }
    let next = match context.at_admission.size(pod) {
        Ok(sized) => sized.spec,
        Err(Untouched::NoRecommendation | Untouched::PodsRefused(_)) => {
            context.at_admission.written(pod).into()
        }
        Err(cause) => return Err(Hold::Untouched(cause)),
    };
    let changes = sizing::changes(&pod.spec, &next);
    let lead =
        changes.iter().find(|it| it.field == Field::Request && it.to < it.from).ok_or(Hold::Unscheduled)?;
    Ok(Action {
        motive: Motive::Stranded,
        lead: Some(lead.clone()),
        changes: changes.into(),
        difference: 0.0,
        means: Means::Evict(None),
    })
}
