//! Updates a pod whose container is starved of CPU, and says so when a throttled container gets no more.

use jiff::SignedDuration;

use super::{PlanContext, UpdateReason, skip_reason::ThrottledContainer};
use crate::{
    api::{Throttling, Vpa},
    model::{Field, Pod, Resource},
    sizing::{Change, SizedPod},
};

/// Finds the change that raises a CPU limit by at least `threshold` because of throttling.
pub fn relief<'a>(vpa: &Vpa, changes: &'a [Change], threshold: f64) -> Option<(UpdateReason, &'a Change)> {
    let mut cpu_limits =
        changes.iter().filter(|change| (change.resource, change.field) == (Resource::Cpu, Field::Limit));
    cpu_limits.find_map(|change| {
        let throttling = vpa.limit_evidence.throttling(&change.container)?;
        let [from, to] = [change.from?, change.to?].map(|limit| Resource::Cpu.amount(limit));
        let reason =
            UpdateReason::Throttled { container: change.container.clone(), percent: throttling.percent };
        (from < to && to.min(throttling.least_limit) as f64 >= from as f64 * (1.0 + threshold))
            .then_some((reason, change))
    })
}

/// Finds a container that was heavily throttled lately, under the limit that it still has.
pub fn unrelieved(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    sized: &SizedPod,
) -> Option<ThrottledContainer> {
    pod.applied().running().find_map(|container| {
        let throttling = *vpa.limit_evidence.throttling(&container.name)?;
        let cap =
            sized.caps.iter().rfind(|cap| (&cap.container, cap.resource) == (&container.name, Resource::Cpu));
        let applies = throttling.percent >= Throttling::HEAVY_PERCENT
            && container.limit(Resource::Cpu)? <= throttling.limit
            && context.now.duration_since(throttling.at) < REPORTED_FOR;
        applies.then(|| ThrottledContainer {
            name: container.name.clone(),
            throttling,
            cap: cap.map(|cap| cap.source.clone()),
        })
    })
}

/// Throttling that goes on is published again every hour.
const REPORTED_FOR: SignedDuration = SignedDuration::from_mins(90);
