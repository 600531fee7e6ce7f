//! Converts between a container's estimates and its entry in the VPA's status.

use super::{
    estimate::Estimate,
    evidence::{Adjustment, AdjustmentLog},
};
use crate::{
    api::{ContainerPolicy, ContainerRecommendation},
    config::RecommenderSettings,
    model::{Name, PerResource, Resource},
};

/// Applies the container's policy to its estimates. `None` if no controlled resource has an estimate.
pub fn to_status_entry(
    name: &Name,
    policy: &ContainerPolicy,
    settings: &RecommenderSettings,
    estimates: PerResource<Option<Estimate>>,
    largest_request: PerResource<i64>,
    adjustments: &mut AdjustmentLog,
) -> Option<ContainerRecommendation> {
    let mut entry = ContainerRecommendation { container_name: name.clone(), ..Default::default() };
    for resource in Resource::ALL.into_iter().filter(|resource| policy.controls(*resource)) {
        let Some(wanted) = estimates[resource] else { continue };
        let Estimate { lower, target, upper } = wanted.map(|amount| settings.bound(policy, resource, amount));
        let adjustment = match policy.max(resource) {
            _ if target > wanted.target => Adjustment::MinAllowed,
            Some(_) => Adjustment::MaxAllowed,
            None => Adjustment::ContainerMaximum(resource),
        };
        adjustments.note(resource, adjustment, target);

        // With little history, the model's upper bound is far too large to be useful. No current request is above
        // this cap, so the cap never causes an eviction.
        let plausible = target.saturating_mul(10).max(largest_request[resource]);
        entry.lower_bound.set(resource, resource.quantity(lower));
        entry.target.set(resource, resource.quantity(target));
        entry.upper_bound.set(resource, resource.quantity(upper.min(plausible)));
        entry.uncapped_target.set(resource, resource.quantity(wanted.target));
    }
    (!entry.target.is_empty()).then_some(entry)
}

/// Reads an estimate back from a status entry, with `uncappedTarget` as the target.
pub fn from_status_entry(entry: &ContainerRecommendation, resource: Resource) -> Option<Estimate> {
    let capped = entry.target.amount(resource)?;
    let [lower, target, upper] =
        [&entry.lower_bound, &entry.uncapped_target, &entry.upper_bound].map(|list| list.amount(resource));
    Some(Estimate { lower: lower.unwrap_or(0), target: target.unwrap_or(capped), upper: upper.unwrap_or(0) })
}
