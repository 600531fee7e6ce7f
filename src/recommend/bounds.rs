//! From a model's estimates to the figures that a container's status shows.

use super::classic::Estimate;
use crate::{
    api::{ContainerRecommendation, Vpa},
    config::RecommenderSettings,
    model::{Name, PerResource, Resource},
};

/// Rounds and caps in upstream's order. `None` if nothing that is controlled has an estimate.
pub fn publishable(
    vpa: &Vpa,
    settings: &RecommenderSettings,
    name: &Name,
    estimates: PerResource<Option<Estimate>>,
    largest_request: PerResource<i64>,
) -> Option<ContainerRecommendation> {
    let policy = vpa.policy(name);
    let mut entry = ContainerRecommendation { container_name: name.clone(), ..Default::default() };
    for resource in Resource::ALL.into_iter().filter(|resource| policy.controls(*resource)) {
        let Some(Estimate { lower, target, upper }) = estimates[resource] else { continue };
        let rounded = |amount| {
            let amount = round_up(amount, resource.amount(settings.of(resource).round_up_to));
            if resource == Resource::Memory && settings.humanize_memory { humanized(amount) } else { amount }
        };
        let wants_cores = resource == Resource::Cpu && settings.integer_cpu && vpa.wants_whole_cores(name);
        let wanted = |amount| round_up(rounded(amount), if wants_cores { 1000 } else { 1 });
        let bounded = |amount| settings.bound(policy, resource, wanted(amount));

        // With little history the model's upper bound is astronomical. No current request lies
        // above this cap, so it changes no eviction.
        let plausible = bounded(target).saturating_mul(10).max(largest_request[resource]);
        entry.lower_bound.set(resource, resource.quantity(bounded(lower)));
        entry.target.set(resource, resource.quantity(bounded(target)));
        entry.upper_bound.set(resource, resource.quantity(bounded(upper).min(plausible)));
        entry.uncapped_target.set(resource, resource.quantity(wanted(target)));
    }
    (!entry.target.is_empty()).then_some(entry)
}

/// The estimate, with no figure below the one that is published.
pub fn no_lower_than(
    published: Option<&ContainerRecommendation>,
    resource: Resource,
    estimate: Option<Estimate>,
) -> Option<Estimate> {
    let Some((published, target)) = published.and_then(|it| Some((it, it.target.amount(resource)?))) else {
        return estimate;
    };
    let fresh = estimate.unwrap_or(Estimate { lower: 0, target: 0, upper: 0 });
    let target = fresh.target.max(target).max(published.uncapped_target.amount(resource).unwrap_or(0));
    Some(Estimate {
        lower: fresh.lower.max(published.lower_bound.amount(resource).unwrap_or(0)).min(target),
        target,
        upper: fresh.upper.max(published.upper_bound.amount(resource).unwrap_or(0)).max(target),
    })
}

fn round_up(amount: i64, step: i64) -> i64 {
    if step > 1 { amount.saturating_add((step - amount % step) % step) } else { amount }
}

/// To two decimals of the largest unit from Ki to Ti that fits, and then up to a whole byte.
fn humanized(bytes: i64) -> i64 {
    let Some(unit) = [1 << 40, 1 << 30, 1 << 20, 1 << 10].into_iter().find(|unit| bytes >= *unit) else {
        return bytes;
    };
    let (bytes, unit) = (i128::from(bytes), i128::from(unit));
    let hundredths = (bytes * 100 + unit / 2) / unit;
    i64::try_from((hundredths * unit + 99) / 100).unwrap_or(i64::MAX)
}
