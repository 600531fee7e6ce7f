//! Ends a pod's start-up boost with an in-place resize, in every update mode.

use std::sync::Arc;

use jiff::SignedDuration;

use super::{Action, PlanContext, SkipReason, UpdateReason, in_place};
use crate::{
    api::Vpa,
    model::{Container, Field, Phase, Pod, PodSpec, Resource},
    sizing::Untouched,
};

/// `None` if no container of the pod is boosted.
pub fn take_back(context: &PlanContext, vpa: &Vpa, pod: &Pod) -> Option<Result<Action, SkipReason>> {
    let boosted = || pod.spec.running().filter(|container| pod.is_boosted(&container.name));
    boosted().next()?;
    let over: Vec<_> = boosted()
        .filter(|container| is_over(context, vpa, pod, container))
        .map(|container| container.name.clone())
        .collect();
    if over.is_empty() || pod.phase == Phase::Pending || pod.resize.is_some() {
        return Some(Err(SkipReason::Boosted));
    }
    let steady = match context.in_place.size(pod) {
        Ok(sized) => sized.spec,
        Err(cause @ (Untouched::OwnNamespace | Untouched::NamespaceExcluded)) => {
            return Some(Err(SkipReason::Untouched(cause)));
        }
        Err(_) => context.in_place.written(pod).into(),
    };
    let mut next = PodSpec::clone(&pod.spec);
    for (container, steady) in next.containers.iter_mut().zip(&steady.containers) {
        let cpu = |it: &Container| it.resources.requests.get(Resource::Cpu);
        if over.contains(&container.name) && cpu(steady) < cpu(container) {
            copy(container, steady, Resource::Cpu);
        }
    }
    let action =
        in_place::action(context, pod, next.into(), UpdateReason::BoostOver, |patch| patch.unboosted = over);
    Some(action.map_err(SkipReason::BoostStuck))
}

/// Returns `next` with the current CPU of each boosted container, so that a boost never causes an update.
pub fn kept(pod: &Pod, next: &Arc<PodSpec>) -> Arc<PodSpec> {
    let mut next = next.clone();
    for (at, current) in
        pod.applied().containers.iter().enumerate().filter(|(_, container)| pod.is_boosted(&container.name))
    {
        copy(&mut Arc::make_mut(&mut next).containers[at], current, Resource::Cpu);
    }
    next
}

/// Copies the request and the limit of one resource.
pub fn copy(to: &mut Container, from: &Container, resource: Resource) {
    Field::ALL
        .into_iter()
        .for_each(|field| to.resources[field].set(resource, from.resources[field].get(resource)));
}

fn is_over(context: &PlanContext, vpa: &Vpa, pod: &Pod, container: &Container) -> bool {
    let length = SignedDuration::from_secs(
        vpa.boost(&container.name).map_or(0, |boost| boost.duration_seconds.into()),
    );
    let since = |time: Option<_>| time.map(|time| context.now.duration_since(time)).unwrap_or_default();
    (pod.ready && (length.is_zero() || since(pod.ready_changed) >= length))
        || since(pod.started) >= length + LONGEST_START
}

/// A pod that never turns Ready loses its boost this long after the boost's duration.
const LONGEST_START: SignedDuration = SignedDuration::from_hours(1);
