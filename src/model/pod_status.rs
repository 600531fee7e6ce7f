//! Decodes a pod's status. For a pod that is being resized, works out the state of the resize and the resources
//! that the pod occupies on its node.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;

use super::{
    Amounts, Field, Metadata, Name, PodSpec, Requirements, Resize, ResizeState, Resource, ResourceList, Role,
    container_status::ContainerStatus, meta::StatusCondition, pod::Phase, truncated,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireStatus {
    observed_generation: Option<i64>,
    pub phase: Phase,
    pub start_time: Option<Timestamp>,
    pub nominated_node_name: Name,
    pub conditions: Vec<StatusCondition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    resources: Option<Requirements>,
    allocated_resources: ResourceList,
}

impl WireStatus {
    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses.iter().chain(&self.container_statuses)
    }

    pub fn resize(&self, spec: &PodSpec, metadata: &Metadata) -> Option<Resize> {
        let applied = Arc::new(self.applied(spec)?);
        let current = |kind: &str| {
            let mut conditions = self.conditions.iter().filter(|condition| condition.is(kind, "True"));
            conditions.find(|condition| {
                condition.observed_generation.is_none_or(|seen| seen >= metadata.generation)
            })
        };
        let (state, condition) = match (current("PodResizePending"), current("PodResizeInProgress")) {
            (Some(condition), _) if condition.reason == "Infeasible" => (ResizeState::Infeasible, condition),
            (Some(condition), _) => (ResizeState::Deferred, condition),
            (_, Some(condition)) if condition.reason == "Error" => (ResizeState::Failing, condition),
            (_, Some(condition)) => (ResizeState::InProgress, condition),
            // A container that is not running takes its new size when it next starts.
            _ if self.observed_generation.is_some_and(|seen| seen >= metadata.generation) => return None,
            _ => {
                let since = metadata.annotations.get(Resize::ANNOTATION).and_then(|time| time.parse().ok());
                return Some(Resize { state: ResizeState::Asked, since, message: Name::default(), applied });
            }
        };
        let message = truncated(&condition.message, 300).into();
        Some(Resize { state, since: condition.last_transition_time, message, applied })
    }

    /// The spec with the resources that the containers actually have. `None` if those match `spec`.
    fn applied(&self, spec: &PodSpec) -> Option<PodSpec> {
        let mut applied = None::<PodSpec>;
        for (index, container) in
            spec.containers.iter().enumerate().filter(|(_, container)| container.role != Role::Init)
        {
            let status = self.containers().find(|status| status.name == container.name);
            let Some(reported) = status.and_then(|status| status.resources.as_ref()) else { continue };
            for (field, resource) in
                Field::ALL.into_iter().flat_map(|field| Resource::ALL.map(|resource| (field, resource)))
            {
                let [desired, actual] = [&container.resources, reported]
                    .map(|resources| resources[field].amount(resource).unwrap_or(0));
                // The runtime rounds CPU up to its minimum share or quota, and memory to whole pages.
                let is_rounding = match resource {
                    Resource::Cpu => desired.max(actual) <= 10,
                    Resource::Memory => field == Field::Limit && desired.abs_diff(actual) < 1 << 16,
                };
                if desired != actual && !is_rounding {
                    let resources =
                        &mut applied.get_or_insert_with(|| spec.clone()).containers[index].resources;
                    resources[field].set(resource, reported[field].get(resource));
                }
            }
        }
        applied
    }

    /// The resources that the pod occupies on its node during a resize. An increase counts at once, and a decrease
    /// only when the kubelet has applied it. `None` if the status agrees with the spec.
    pub fn demand_while_resizing(&self, spec: &PodSpec) -> Option<Amounts> {
        let is_infeasible = self
            .conditions
            .iter()
            .any(|condition| condition.kind == "PodResizePending" && condition.reason == "Infeasible");
        let held = |desired: &ResourceList, applied: &Option<Requirements>, allocated: &ResourceList| {
            let applied = &applied.as_ref()?.requests;
            if applied == desired && (allocated == desired || allocated.is_empty()) {
                return None;
            }
            let mut held = if is_infeasible { ResourceList::default() } else { desired.clone() };
            for (name, quantity) in applied.iter().chain(allocated.iter()) {
                held.set(name.clone(), held.get(name.clone()).max(Some(quantity)));
            }
            Some(held)
        };
        let mut resized = None::<PodSpec>;
        for (index, container) in
            spec.containers.iter().enumerate().filter(|(_, container)| container.role != Role::Init)
        {
            let status = self.containers().find(|status| status.name == container.name);
            if let Some(held) = status.and_then(|status| {
                held(&container.resources.requests, &status.resources, &status.allocated_resources)
            }) {
                resized.get_or_insert_with(|| spec.clone()).containers[index].resources.requests = held;
            }
        }
        if spec.has_pod_level_resources()
            && let Some(held) = held(&spec.resources.requests, &self.resources, &self.allocated_resources)
        {
            resized.get_or_insert_with(|| spec.clone()).resources.requests = held;
        }
        resized.map(|resized| resized.demand())
    }
}
