//! Resets the parts of a new size that a running pod must not get to the pod's current values.

use std::sync::Arc;

use super::{
    PlanContext, SkipReason, boost,
    in_place::NoResize,
    not_in_place::NotInPlace,
    refusals::{Refusals, Refused},
};
use crate::{
    api::Vpa,
    model::{Container, Pod, PodSpec, ResizeSupport, Resource},
    sizing::{self, Change},
};

/// Keeps one resource of every container as it is.
pub fn resource(pod: &Pod, next: &mut Arc<PodSpec>, resource: Resource) {
    for (next, current) in Arc::make_mut(next).containers.iter_mut().zip(&pod.applied().containers) {
        boost::copy(next, current, resource);
    }
}

/// Keeps the current values of each container's resource whose request or limit would fall.
pub fn falling_resources(pod: &Pod, next: &mut Arc<PodSpec>) {
    for change in sizing::changes(pod.applied(), next).into_iter().filter(|change| change.to < change.from) {
        let current = &pod.applied().containers[change.index];
        boost::copy(&mut Arc::make_mut(next).containers[change.index], current, change.resource);
    }
}

/// Keeps a Guaranteed pod's current values of each resource that would fall without the proof that this is safe.
pub fn unproven_resources(vpa: &Vpa, pod: &Pod, next: &mut Arc<PodSpec>) {
    for change in sizing::changes(pod.applied(), next).into_iter().filter(|change| change.to < change.from) {
        if vpa.limit_evidence.lowest(&change.container, change.resource).is_none() {
            let current = &pod.applied().containers[change.index];
            boost::copy(&mut Arc::make_mut(next).containers[change.index], current, change.resource);
        }
    }
}

/// Keeps each request and limit for which `applies` is true.
pub fn values(pod: &Pod, next: &mut Arc<PodSpec>, applies: impl Fn(&Change) -> bool) {
    for change in sizing::changes(pod.applied(), next).into_iter().filter(applies) {
        Arc::make_mut(next).containers[change.index].resources[change.field]
            .set(change.resource, change.from);
    }
}

/// Keeps each limit that would fall and for which `applies` is true. The request still changes, unless the API server
/// would refuse the result.
pub fn limits(
    context: &PlanContext,
    pod: &Pod,
    next: &mut Arc<PodSpec>,
    applies: impl Fn(&Container, Resource) -> bool,
) {
    for (at, current) in pod.applied().containers.iter().enumerate() {
        for resource in Resource::ALL {
            if falls(current, &next.containers[at], resource) && applies(current, resource) {
                limit(context, pod, next, at, resource);
            }
        }
    }
}

/// Keeps each memory limit whose lower value could kill its container or would be refused. Returns the reason for the
/// last limit that was kept.
pub fn memory_limits(
    context: &PlanContext,
    pod: &Pod,
    next: &mut Arc<PodSpec>,
    refusals: &Refusals,
) -> Result<Option<NoResize>, SkipReason> {
    let mut cause = None;
    for (at, current) in pod.applied().containers.iter().enumerate() {
        if !falls(current, &next.containers[at], Resource::Memory) {
            continue;
        }
        let needs_sample = !current.restarts_for.memory;
        cause = Some(if needs_sample && refusals.has(Refused::LowerMemoryLimit) {
            NotInPlace::PageCache.into()
        } else if needs_sample && context.facts.resizing == ResizeSupport::Limited {
            NotInPlace::LimitCannotFall.into()
        } else {
            match memory_in_use(context, pod, current)? {
                Some(used) if let Some(skip_reason) = too_low_for(used, &next.containers[at]) => {
                    skip_reason.into()
                }
                None if needs_sample => SkipReason::Unmeasured(current.name.clone()).into(),
                _ => continue,
            }
        });
        limit(context, pod, next, at, Resource::Memory);
    }
    Ok(cause)
}

/// Fails if a replacement would get a lower memory limit than one of the pod's containers uses now.
pub fn check_replacement(context: &PlanContext, pod: &Pod, replacement: &PodSpec) -> Result<(), SkipReason> {
    for (current, next) in pod.applied().containers.iter().zip(&replacement.containers) {
        if falls(current, next, Resource::Memory) {
            memory_in_use(context, pod, current)?
                .and_then(|used| too_low_for(used, next))
                .map_or(Ok(()), Err)?;
        }
    }
    Ok(())
}

/// `None` if the metrics API has no recent sample. Fails if that API has not been asked yet, so that the updater asks.
fn memory_in_use(context: &PlanContext, pod: &Pod, container: &Container) -> Result<Option<i64>, SkipReason> {
    let measured =
        context.facts.memory_in_use.as_ref().ok_or_else(|| SkipReason::Unmeasured(container.name.clone()))?;
    Ok(measured.get(&(pod.key.clone(), container.name.clone())).copied())
}

/// The sample may be minutes old, so the limit must be at least 5% above the usage.
fn too_low_for(used: i64, next: &Container) -> Option<SkipReason> {
    let limit = next.limit(Resource::Memory).filter(|limit| used.saturating_add(used / 20) > *limit)?;
    Some(SkipReason::MemoryInUse { container: next.name.clone(), limit: Resource::Memory.quantity(limit) })
}

fn falls(current: &Container, next: &Container, resource: Resource) -> bool {
    next.limit(resource).is_some_and(|to| current.limit(resource).is_none_or(|from| to < from))
}

fn limit(context: &PlanContext, pod: &Pod, next: &mut Arc<PodSpec>, at: usize, resource: Resource) {
    let (current, next) = (&pod.applied().containers[at], Arc::make_mut(next));
    next.containers[at].resources.limits.set(resource, current.resources.limits.get(resource));
    if next.qos() != pod.spec.qos() || context.in_place.violated_limit_range(pod, next).is_some() {
        boost::copy(&mut next.containers[at], current, resource);
    }
}
