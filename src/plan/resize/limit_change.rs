//! Decides whether a change of limits alone is worth an update, when the requests are close enough to the target.

use super::UpdateReason;
use crate::{
    model::{Field, Pod, Quantity},
    sizing::{Change, SizedPod},
};

/// Finds the first limit that is below the minimum that sizing allows, and that the new size would raise.
///
/// A return to the written limit always counts. Any other rise must reach `threshold`, so that a slowly rising peak
/// does not restart the pod again and again.
pub fn too_low<'a>(
    pod: &Pod,
    sized: &SizedPod,
    changes: &'a [Change],
    threshold: f64,
) -> Option<(UpdateReason, &'a Change)> {
    limit_changes(changes).find_map(|(change, from, to)| {
        let Change { container, index, resource, .. } = change;
        let least = sized.least_limits[*index][*resource];
        let is_restored = to >= least && sized.written.containers[*index].limit(*resource) == Some(least);
        let is_worth_it = is_restored || to as f64 >= from as f64 * (1.0 + threshold);
        let update_reason = || UpdateReason::LimitTooLow {
            container: container.clone(),
            resource: *resource,
            limit: resource.quantity(from),
            least: resource.quantity(least),
            is_down: pod.is_down_because_of(container),
        };
        (from < least && to > from && is_worth_it).then(|| (update_reason(), change))
    })
}

/// Finds the limits that would change by `threshold` more than the change of their request explains. That happens when
/// the limit policy has changed.
pub fn off_policy(changes: &[Change], threshold: f64) -> impl Iterator<Item = (UpdateReason, &Change)> {
    limit_changes(changes).filter_map(move |(change, from, to)| {
        let Change { container, index, resource, .. } = change;
        let request = changes
            .iter()
            .find(|other| (other.index, other.resource, other.field) == (*index, *resource, Field::Request));
        let amount = |value: Option<Quantity>| resource.amount(value.unwrap_or_default()).max(1) as f64;
        let explained = request.map_or(1.0, |request| amount(request.to) / amount(request.from));
        let factor = to as f64 / from as f64;
        let is_off = factor > explained.max(1.0) * (1.0 + threshold)
            || factor < explained.min(1.0) * (1.0 - threshold);
        is_off.then(|| {
            (UpdateReason::LimitOffPolicy { container: container.clone(), resource: *resource }, change)
        })
    })
}

/// The changes of limits, each with the amounts before and after.
fn limit_changes(changes: &[Change]) -> impl Iterator<Item = (&Change, i64, i64)> {
    changes.iter().filter(|change| change.field == Field::Limit).filter_map(|change| {
        let [from, to] = [change.from?, change.to?].map(|value| change.resource.amount(value));
        (from > 0).then_some((change, from, to))
    })
}
