//! Whether a new size would do one pod enough good.

use std::sync::Arc;

use jiff::SignedDuration;

use super::{Action, Hold, Means, Motive, Scene};
use crate::{
    api::Vpa,
    model::{Field, Kill, Labels, Owner, Pod, PodSpec, Quantity, Resource},
    sizing::{self, Cap, Change},
};

/// The eviction that would take the pod from the size that it has to `next`, if that is worth it.
pub fn assess(
    scene: &Scene,
    vpa: &Vpa,
    pod: &Pod,
    next: &Arc<PodSpec>,
    caps: &[Cap],
) -> Result<Action, Hold> {
    let age = pod.started.map(|it| scene.now.duration_since(it)).unwrap_or_default();
    let is_young = age < scene.settings.updater.min_pod_age.0;
    let question = Question {
        owners: (pod.controller.clone(), pod.labels.clone()),
        sizes: [pod.applied().clone(), next.clone()],
        caps: caps.into(),
        kills: pod.kills.clone(),
        is_ready: pod.ready,
        is_young,
    };
    scene.assessed.or(question, || weigh(scene, vpa, pod, (next, caps), is_young))
}

#[derive(PartialEq)]
pub struct Question {
    owners: (Option<Arc<Owner>>, Labels),
    sizes: [Arc<PodSpec>; 2],
    caps: Vec<Cap>,
    kills: Box<[Kill]>,
    is_ready: bool,
    is_young: bool,
}

fn weigh(
    scene: &Scene,
    vpa: &Vpa,
    pod: &Pod,
    (next, caps): (&PodSpec, &[Cap]),
    is_young: bool,
) -> Result<Action, Hold> {
    let Scene { cluster, settings, once_started: sizer, .. } = scene;
    let changes = sizing::changes(pod.applied(), next);
    let is_left_to_hpa = |change: &Change| {
        !vpa.overrides_hpa() && cluster.hpa_depending_on(pod, &change.container, change.resource).is_some()
    };
    let requests: Vec<&Change> =
        changes.iter().filter(|it| it.field == Field::Request && !is_left_to_hpa(it)).collect();
    let target = |change: &Change| {
        sizer.target(vpa, &change.container, change.resource).map(|target| change.resource.quantity(target))
    };
    let request_caps = || caps.iter().filter(|cap| cap.field == Field::Request);
    let after_oom = quick_kills(scene, vpa, pod).find_map(|(kill, after)| {
        let is_its_cure = |it: &&Change| {
            (&it.container, it.resource) == (&kill.container, Resource::Memory) && it.to > it.from
        };
        let motive = Motive::QuickOom { container: kill.container.clone(), after, is_down: !pod.ready };
        requests.iter().copied().find(is_its_cure).map(|change| (motive, change))
    });
    // A pod that is down gains more by memory than it can lose of CPU.
    let matters = |change: &Change| change.resource == Resource::Memory || pod.ready || after_oom.is_none();
    if let Some(change) = requests.iter().find(|change| starves(scene, vpa, change) && matters(change)) {
        let cap = request_caps()
            .rfind(|cap| (&cap.container, cap.resource) == (&change.container, change.resource));
        return Err(Hold::WouldStarve {
            change: Box::new((*change).clone()),
            cause: cap.map(|cap| Box::new(cap.source.clone())),
        });
    }
    let is_toward_target = |change: &&Change| {
        target(change).is_none_or(|target| (change.to > change.from) == (Some(target) > change.from))
    };
    let helpful: Vec<&Change> = requests.iter().copied().filter(is_toward_target).collect();
    let share = |change: &&Change| difference(pod.applied(), &[change]).to_bits();
    let Some(largest) = helpful.iter().copied().max_by_key(share) else {
        return Err(request_caps()
            .next_back()
            .map_or(Hold::RightSize, |cap| Hold::Capped(Box::new(cap.clone()))));
    };

    let (difference, threshold) = (difference(pod.applied(), &helpful), settings.updater.change_threshold);
    let min_age = settings.updater.min_pod_age;
    let beyond_bounds = || helpful.iter().find_map(|it| Some((out_of_bounds(vpa, it, threshold)?, *it)));
    let (motive, lead) = match after_oom.or_else(beyond_bounds) {
        Some(found) => found,
        None if difference < threshold => return Err(Hold::SmallChange { difference, threshold }),
        None if is_young => return Err(Hold::Young { difference, min_age }),
        None => (Motive::Drifted { difference, min_age }, largest),
    };
    let is_oom = matches!(motive, Motive::QuickOom { .. });
    if settings.forbids_shrinking(vpa) && !is_oom && requests.iter().any(|change| change.to < change.from) {
        return Err(Hold::LowConfidence);
    }
    Ok(Action {
        motive,
        lead: Some(lead.clone()),
        changes: changes.into(),
        difference,
        means: Means::Evict(None),
    })
}

/// A cap can make a new size worse, as when a quota has filled up since the pod was created.
pub fn starves(scene: &Scene, vpa: &Vpa, change: &Change) -> bool {
    let target = scene.once_started.target(vpa, &change.container, change.resource);
    change.field == Field::Request
        && change.to < change.from.min(target.map(|it| change.resource.quantity(it)))
}

/// The OOM kills that came soon after a start, with how soon. One that the container has long
/// outlived is no emergency.
pub fn quick_kills<'a>(
    scene: &Scene,
    vpa: &Vpa,
    pod: &'a Pod,
) -> impl Iterator<Item = (&'a Kill, SignedDuration)> {
    let written = vpa.update_policy.as_ref().and_then(|policy| policy.evict_after_oom_seconds);
    let soon = written.map_or(scene.settings.updater.quick_oom.0, |it| SignedDuration::from_secs(it.into()));
    let now = scene.now;
    let fresh = pod.kills.iter().filter(move |kill| now.duration_since(kill.at) < soon.max(STALE_KILL));
    fresh.filter_map(move |kill| {
        Some((kill, kill.at.duration_since(kill.started?))).filter(|(_, ran)| *ran < soon)
    })
}

/// A request outside its bounds is a motive if the replacement comes within them, or at least
/// moves a good step their way: a cap that loosens by a hair must not cost an eviction.
fn out_of_bounds(vpa: &Vpa, change: &Change, threshold: f64) -> Option<Motive> {
    let Change { container, resource, from, to, .. } = change;
    let recommendation = vpa.status.container(container)?;
    let (container, resource) = (container.clone(), *resource);
    let Some(request) = *from else { return Some(Motive::NoRequest { container, resource }) };
    let to = (*to)?;
    let is_a_good_step = moved(change) >= threshold * resource.amount(request) as f64;

    // Bounds are rounded as admission rounds, so that a fraction of a byte is no motive.
    let whole = |bound: Quantity| resource.quantity(resource.amount(bound));
    if let Some(bound) = recommendation.lower_bound.get(resource).map(whole)
        && request < bound
        && to > request
        && (to >= bound || is_a_good_step)
    {
        return Some(Motive::BelowLowerBound { container, resource, request, bound });
    }
    let bound = recommendation.upper_bound.get(resource).map(whole)?;
    (request > bound && to < request && (to <= bound || is_a_good_step)).then_some(Motive::AboveUpperBound {
        container,
        resource,
        request,
        bound,
    })
}

/// The relative change in requests, summed over resources. Containers that move in opposite
/// directions do not cancel.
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

const STALE_KILL: SignedDuration = SignedDuration::from_hours(1);
