//! Decides whether a new size is enough of an improvement to update a pod.

use std::sync::Arc;

use jiff::SignedDuration;

use super::{Action, PlanContext, SkipReason, UpdateReason, limit_change, throttling};
use crate::{
    api::Vpa,
    model::{Field, Kill, Labels, Owner, PerResource, Pod, PodSpec, Quantity, Resource, Restart},
    sizing::{self, Cap, CapSource, Change, SizedPod},
};

/// Returns the eviction that would take the pod from its applied size to `next`, if that change is worthwhile. `next`
/// is the size in `sized`, except for the values that the pod keeps.
pub fn assess(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    next: &Arc<PodSpec>,
    sized: &SizedPod,
) -> Result<Action, SkipReason> {
    let age = pod.started.map(|started| context.now.duration_since(started)).unwrap_or_default();
    let is_young = age < context.settings.updater.min_pod_age.0;
    let key = AssessmentKey {
        controller: pod.controller.clone(),
        labels: pod.labels.clone(),
        applied: pod.applied().clone(),
        next: next.clone(),
        written: sized.written.clone(),
        caps: sized.caps.clone(),
        least_limits: sized.least_limits.clone(),
        kills: pod.kills.clone(),
        restarts: pod.restarts.clone(),
        is_ready: pod.ready,
        is_young,
        is_unsized: vpa.missed_at_admission(pod),
    };
    context
        .caches
        .last_assessment
        .get_or_compute(key, || assess_uncached(context, vpa, pod, next, sized, is_young))
}

#[derive(PartialEq)]
pub struct AssessmentKey {
    controller: Option<Arc<Owner>>,
    labels: Labels,
    applied: Arc<PodSpec>,
    next: Arc<PodSpec>,
    written: Arc<PodSpec>,
    caps: Vec<Cap>,
    least_limits: Vec<PerResource<i64>>,
    kills: Box<[Kill]>,
    restarts: Box<[Restart]>,
    is_ready: bool,
    is_young: bool,
    is_unsized: bool,
}

fn assess_uncached(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    next: &PodSpec,
    sized: &SizedPod,
    is_young: bool,
) -> Result<Action, SkipReason> {
    let PlanContext { cluster, settings, once_started: sizer, .. } = context;
    let changes = sizing::changes(pod.applied(), next);
    let is_left_to_hpa = |change: &Change| {
        cluster.hpa_depending_on(pod, &change.container, change.resource).is_some()
            && !settings.is_sized_for_hpa(vpa, change.resource)
    };
    let requests: Vec<&Change> =
        changes.iter().filter(|change| change.field == Field::Request && !is_left_to_hpa(change)).collect();
    let target = |change: &Change| {
        sizer.target(vpa, &change.container, change.resource).map(|target| change.resource.quantity(target))
    };
    let request_caps = || sized.caps.iter().filter(|cap| cap.field == Field::Request);
    let (threshold, min_age) = (settings.updater.change_threshold, settings.updater.min_pod_age);
    let after_oom = change_after_oom_kill(context, vpa, pod, &changes, &requests);
    let too_low = || limit_change::too_low(pod, sized, &changes, threshold);
    let is_rescue = |(update_reason, _): &(UpdateReason, &Change)| update_reason.is_rescue();
    let urgent = (after_oom.clone().or_else(too_low).filter(is_rescue))
        .or_else(|| change_to_put_back(context, vpa, sized, &changes))
        .or(after_oom)
        .or_else(|| throttling::relief(vpa, &changes, threshold))
        .or_else(too_low);
    // A pod that is down gains more from extra memory than it loses from less CPU.
    let matters = |change: &Change| change.resource == Resource::Memory || pod.ready || urgent.is_none();
    if let Some(change) = requests.iter().find(|change| starves(context, vpa, change) && matters(change)) {
        let cap = request_caps()
            .rfind(|cap| (&cap.container, cap.resource) == (&change.container, change.resource));
        return Err(SkipReason::WouldStarve {
            change: Box::new((*change).clone()),
            cause: cap.map(|cap| Box::new(cap.source.clone())),
        });
    }
    let is_toward_target = |change: &&Change| {
        target(change).is_none_or(|target| (change.to > change.from) == (Some(target) > change.from))
    };
    let is_guaranteed = sized.written.is_guaranteed_by_containers();
    let (withheld, helpful): (Vec<&Change>, Vec<&Change>) =
        requests.iter().copied().filter(is_toward_target).partition(|change| {
            is_guaranteed
                && change.to < change.from
                && vpa.limit_evidence.lowest(&change.container, change.resource).is_none()
        });
    // A request can pass its target, as when it returns to the written size. Only the part up to the target is a gain.
    let gained = |change: &&Change| {
        let [low, high] = [change.from.min(change.to), change.from.max(change.to)];
        let reached = target(change).map_or(change.to, |target| Some(target).clamp(low, high));
        Change { to: reached, ..(*change).clone() }
    };
    let relative_gain = |changes: &[&Change]| {
        difference(pod.applied(), &changes.iter().map(gained).collect::<Vec<_>>().iter().collect::<Vec<_>>())
    };
    let difference = relative_gain(&helpful);
    let largest = helpful.iter().copied().max_by_key(|change| relative_gain(&[change]).to_bits());

    let beyond_bounds =
        || helpful.iter().find_map(|change| Some((out_of_bounds(vpa, change, threshold)?, *change)));
    let higher_limit =
        || limit_change::off_policy(&changes, threshold).find(|(_, change)| change.to > change.from);
    let drifted = || {
        Some((UpdateReason::Drifted { difference, min_age }, largest?))
            .filter(|_| difference >= threshold && !is_young)
    };
    let missed_growth = || {
        let growth: Vec<_> = helpful.iter().copied().filter(|change| change.to > change.from).collect();
        Some((UpdateReason::Unsized, *growth.first()?))
            .filter(|_| vpa.missed_at_admission(pod) && relative_gain(&growth) >= threshold)
    };
    // Under the limit policy `floor`, a limit falls only together with its request.
    let lower_limit = || {
        limit_change::off_policy(&changes, threshold).find(|(_, change)| {
            settings.lowers_limits(vpa, change.resource)
                && settings.low_confidence(vpa, change.resource).is_none()
                && !is_guaranteed
        })
    };
    let Some((update_reason, deciding_change)) = urgent
        .or_else(beyond_bounds)
        .or_else(higher_limit)
        .or_else(drifted)
        .or_else(missed_growth)
        .or_else(lower_limit)
    else {
        return Err(match request_caps().next_back() {
            _ if largest.is_some() && difference >= threshold => SkipReason::Young { difference, min_age },
            _ if let Some(container) = throttling::unrelieved(context, vpa, pod, sized) => {
                SkipReason::Throttled(container.into())
            }
            _ if largest.is_some() => SkipReason::SmallChange { difference, threshold },
            _ if !withheld.is_empty() => SkipReason::Guaranteed,
            // Low confidence gives a new pod its written size, but takes no running pod back to that size.
            Some(cap @ Cap { source: CapSource::LowConfidence(low_confidence), .. })
                if let Some(request) = cap.request_below_it(pod.applied()) =>
            {
                let is_near = request as f64 <= cap.resource.amount(cap.wanted) as f64 * (1.0 + threshold);
                if is_near { SkipReason::RightSize } else { SkipReason::LowConfidence(*low_confidence) }
            }
            Some(cap) => SkipReason::Capped(Box::new(cap.clone())),
            None => SkipReason::RightSize,
        });
    };
    let cannot_wait = matches!(update_reason, UpdateReason::QuickOom { .. } | UpdateReason::PutBack(_));
    let mut falling = requests.iter().filter(|change| change.to < change.from && !cannot_wait);
    if let Some(low_confidence) = falling.find_map(|change| settings.low_confidence(vpa, change.resource)) {
        return Err(SkipReason::LowConfidence(low_confidence));
    }
    let deciding_change = Some(deciding_change.clone());
    Ok(Action { difference, ..Action::eviction(update_reason, changes, deciding_change) })
}

/// Finds the change that raises a value which a harmful shrink had cut.
fn change_to_put_back<'a>(
    context: &PlanContext,
    vpa: &Vpa,
    sized: &SizedPod,
    changes: &'a [Change],
) -> Option<(UpdateReason, &'a Change)> {
    let put_back = context.cluster.updates().put_back(&vpa.key)?;
    let was_cut = |change: &&Change| {
        let Change { index, resource, field, from, to, .. } = change;
        let cut = put_back
            .cuts
            .iter()
            .find(|cut| cut.applies_to(&sized.written.containers[*index], *resource, *field));
        // A cap that loosens slightly must not disrupt the pod again and again.
        let is_worth_it = |earlier| {
            let step =
                context.settings.updater.change_threshold * resource.amount(from.unwrap_or_default()) as f64;
            *from < earlier && to > from && (*to >= earlier || moved(change) >= step)
        };
        cut.is_some_and(|cut| is_worth_it(Some(resource.quantity(cut.from))))
    };
    Some((UpdateReason::PutBack(put_back.clone()), changes.iter().find(was_cut)?))
}

/// Finds the change that gives more memory to a container which was OOM-killed soon after it started. If the container
/// has a limit, only a higher limit helps.
fn change_after_oom_kill<'a>(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    changes: &'a [Change],
    requests: &[&'a Change],
) -> Option<(UpdateReason, &'a Change)> {
    quick_oom_kills(context, vpa, pod).find_map(|(kill, after)| {
        let is_more_memory = |change: &&Change| {
            (&change.container, change.resource) == (&kill.container, Resource::Memory)
                && change.to > change.from
        };
        let change = match pod.applied().container(&kill.container)?.limit(Resource::Memory) {
            Some(_) => changes.iter().filter(|change| change.field == Field::Limit).find(is_more_memory),
            None => requests.iter().copied().find(is_more_memory),
        };
        let is_down = pod.is_down_because_of(&kill.container);
        Some((UpdateReason::QuickOom { container: kill.container.clone(), after, is_down }, change?))
    })
}

/// Whether the change cuts a request to below its target. A cap can cause that, as when a quota has filled up since the
/// pod was created.
pub fn starves(context: &PlanContext, vpa: &Vpa, change: &Change) -> bool {
    let target = context.once_started.target(vpa, &change.container, change.resource);
    change.field == Field::Request
        && change.to < change.from.min(target.map(|target| change.resource.quantity(target)))
}

/// The recent OOM kills that came soon after a container's start, each with how long the container had run. An old kill
/// is left out, because it is no longer an emergency.
pub fn quick_oom_kills<'a>(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &'a Pod,
) -> impl Iterator<Item = (&'a Kill, SignedDuration)> {
    let written = vpa.update_policy.as_ref().and_then(|policy| policy.evict_after_oom_seconds);
    let window = written
        .map_or(context.settings.updater.quick_oom.0, |seconds| SignedDuration::from_secs(seconds.into()));
    let now = context.now;
    let fresh = pod.kills.iter().filter(move |kill| now.duration_since(kill.at) < window.max(MAX_KILL_AGE));
    fresh.filter_map(move |kill| Some((kill, kill.run_time()?)).filter(|(_, ran)| *ran < window))
}

/// A request outside the recommendation's bounds justifies an update if the new request is within the bounds, or moves
/// toward them by at least `threshold`. A cap that loosens slightly must not cause an eviction.
fn out_of_bounds(vpa: &Vpa, change: &Change, threshold: f64) -> Option<UpdateReason> {
    let Change { container, resource, from, to, .. } = change;
    let recommendation = vpa.status.container(container)?;
    let (container, resource) = (container.clone(), *resource);
    let Some(request) = *from else { return Some(UpdateReason::NoRequest { container, resource }) };
    let to = (*to)?;
    let reaches_threshold = moved(change) >= threshold * resource.amount(request) as f64;

    // Bounds are rounded as admission rounds them, so that a fraction of a byte causes no update.
    let whole = |bound: Quantity| resource.quantity(resource.amount(bound));
    if let Some(bound) = recommendation.lower_bound.get(resource).map(whole)
        && request < bound
        && to > request
        && (to >= bound || reaches_threshold)
    {
        return Some(UpdateReason::BelowLowerBound { container, resource, request, bound });
    }
    let bound = recommendation.upper_bound.get(resource).map(whole)?;
    (request > bound && to < request && (to <= bound || reaches_threshold))
        .then_some(UpdateReason::AboveUpperBound { container, resource, request, bound })
}

/// The relative change in requests, summed over resources. Changes of containers in opposite directions do not cancel
/// out.
pub fn difference(spec: &PodSpec, requests: &[&Change]) -> f64 {
    let of = |resource: Resource| {
        let requested: Quantity =
            spec.running().filter_map(|container| container.resources.requests.get(resource)).sum();
        let moved: f64 =
            requests.iter().filter(|change| change.resource == resource).map(|change| moved(change)).sum();
        moved / resource.amount(requested).max(1) as f64
    };
    Resource::ALL.into_iter().map(of).sum()
}

fn moved(change: &Change) -> f64 {
    let [from, to] = [change.from, change.to].map(|value| change.resource.amount(value.unwrap_or_default()));
    from.abs_diff(to) as f64
}

const MAX_KILL_AGE: SignedDuration = SignedDuration::from_hours(1);
