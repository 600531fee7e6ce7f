//! Whether replacing one pod would do any good.

use jiff::Timestamp;

use super::{Eviction, Hold, Motive};
use crate::{
    api::{ChangeRequirement, UpdateMode, Vpa},
    cluster::Cluster,
    config::Settings,
    model::{Field, OwnerKind, Pod, Quantity, Resource},
    sizing::{self, BOOST_ANNOTATION, Change, Sizer},
};

pub struct Candidate {
    pub eviction: Eviction,
    /// Starved pods go before wasteful ones, and then the larger `difference` first.
    pub grows: bool,
    pub difference: f64,
}

pub fn assess(
    cluster: &Cluster,
    settings: &Settings,
    sizer: &Sizer,
    vpa: &Vpa,
    pod: &Pod,
    now: Timestamp,
) -> Result<Candidate, Hold> {
    if matches!(vpa.mode(), UpdateMode::Off | UpdateMode::Initial | UpdateMode::InPlace) {
        return Err(Hold::Mode(vpa.mode()));
    }
    if pod.annotations.iter().any(|(key, _)| key.starts_with(BOOST_ANNOTATION)) {
        return Err(Hold::Boosted);
    }
    let replacement = sizer.size(pod).map_err(Hold::Untouched)?;
    let changes = sizing::changes(&pod.spec, &replacement.spec);
    let is_left_to_hpa = |change: &Change| {
        !vpa.overrides_hpa() && cluster.hpa_depending_on(pod, &change.container, change.resource).is_some()
    };
    let requests: Vec<&Change> =
        changes.iter().filter(|it| it.field == Field::Request && !is_left_to_hpa(it)).collect();
    // A cap can make the replacement worse, as when a quota has filled up since the pod was created.
    let target = |change: &Change| {
        sizer.target(vpa, &change.container, change.resource).map(|target| change.resource.quantity(target))
    };
    if let Some(change) = requests.iter().find(|change| change.to < change.from.min(target(change))) {
        let is_its_cap = |cap: &&sizing::Cap| {
            (&cap.container, cap.resource, cap.field) == (&change.container, change.resource, change.field)
        };
        return Err(Hold::WouldStarve {
            change: Box::new((*change).clone()),
            cause: replacement.caps.iter().rfind(is_its_cap).map(|cap| Box::new(cap.source.clone())),
        });
    }
    let is_toward_target = |change: &&Change| {
        target(change).is_none_or(|target| (change.to > change.from) == (Some(target) > change.from))
    };
    let helpful: Vec<&Change> = requests.iter().copied().filter(is_toward_target).collect();
    if helpful.is_empty() {
        return Err(Hold::RightSize);
    }

    let difference = difference(pod, &helpful);
    let threshold = settings.updater.change_threshold;
    let age = pod.started.map(|started| now.duration_since(started)).unwrap_or_default();
    let motive = match helpful.iter().find_map(|change| out_of_bounds(vpa, change, threshold)) {
        Some(motive) => motive,
        None if difference < threshold => return Err(Hold::SmallChange { difference, threshold }),
        None if age < settings.updater.min_pod_age.0 => {
            return Err(Hold::Young { difference, min_age: settings.updater.min_pod_age });
        }
        None => Motive::Drifted { difference, min_age: settings.updater.min_pod_age },
    };

    if pod.node.is_none() {
        return Err(Hold::Unscheduled);
    }
    if cluster.controllers(pod).any(|owner| owner.kind == OwnerKind::Job) {
        return Err(Hold::Job);
    }
    if settings.forbids_shrinking(vpa) && requests.iter().any(|change| change.to < change.from) {
        return Err(Hold::LowConfidence);
    }
    if !meets_eviction_requirements(vpa, &requests) {
        return Err(Hold::EvictionRequirements);
    }
    let grows = requests.iter().any(|change| change.to > change.from);
    Ok(Candidate { eviction: Eviction { motive, changes }, grows, difference })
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
fn difference(pod: &Pod, requests: &[&Change]) -> f64 {
    let of = |resource: Resource| {
        let requested: Quantity =
            pod.spec.running().filter_map(|container| container.resources.requests.get(resource)).sum();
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

/// One container must meet every requirement, each through any of the resources that it lists.
fn meets_eviction_requirements(vpa: &Vpa, requests: &[&Change]) -> bool {
    requests.chunk_by(|a, b| a.index == b.index).any(|of_one_container| {
        vpa.update_policy.iter().flat_map(|policy| &policy.eviction_requirements).all(|requirement| {
            let wants_growth = requirement.change_requirement == ChangeRequirement::TargetHigherThanRequests;
            of_one_container
                .iter()
                .any(|change| requirement.lists(change.resource) && (change.to > change.from) == wants_growth)
        })
    })
}
