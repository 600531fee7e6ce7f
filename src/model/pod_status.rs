//! Decodes a pod's status, and works out how far a resize has come and what it holds on its node.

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
            let mut conditions = self.conditions.iter().filter(|it| it.is(kind, "True"));
            conditions.find(|it| it.observed_generation.is_none_or(|seen| seen >= metadata.generation))
        };
        let (state, condition) = match (current("PodResizePending"), current("PodResizeInProgress")) {
            (Some(it), _) if it.reason == "Infeasible" => (ResizeState::Infeasible, it),
            (Some(it), _) => (ResizeState::Deferred, it),
            (_, Some(it)) if it.reason == "Error" => (ResizeState::Failing, it),
            (_, Some(it)) => (ResizeState::InProgress, it),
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

    /// `None` if the containers have what the spec asks for.
    fn applied(&self, spec: &PodSpec) -> Option<PodSpec> {
        let mut applied = None::<PodSpec>;
        for (index, container) in spec.containers.iter().enumerate().filter(|(_, it)| it.role != Role::Init) {
            let status = self.containers().find(|status| status.name == container.name);
            let Some(reported) = status.and_then(|it| it.resources.as_ref()) else { continue };
            for (field, resource) in Field::ALL.into_iter().flat_map(|it| Resource::ALL.map(|of| (it, of))) {
                let [asked, has] =
                    [&container.resources, reported].map(|it| it[field].amount(resource).unwrap_or(0));
                // The runtime rounds: to its least share or quota of CPU, and to pages of memory.
                let is_rounding = match resource {
                    Resource::Cpu => asked.max(has) <= 10,
                    Resource::Memory => field == Field::Limit && asked.abs_diff(has) < 1 << 16,
                };
                if asked != has && !is_rounding {
                    let resources =
                        &mut applied.get_or_insert_with(|| spec.clone()).containers[index].resources;
                    resources[field].set(resource, reported[field].get(resource));
                }
            }
        }
        applied
    }

    /// An increase takes room at once, and a decrease frees it only when the kubelet has applied it.
    /// `None` if that comes to what the spec asks for.
    pub fn demand_while_resizing(&self, spec: &PodSpec) -> Option<Amounts> {
        let is_infeasible =
            self.conditions.iter().any(|it| it.kind == "PodResizePending" && it.reason == "Infeasible");
        let held = |asked: &ResourceList, applied: &Option<Requirements>, allocated: &ResourceList| {
            let applied = &applied.as_ref()?.requests;
            if applied == asked && (allocated == asked || allocated.is_empty()) {
                return None;
            }
            let mut held = if is_infeasible { ResourceList::default() } else { asked.clone() };
            for (name, quantity) in applied.iter().chain(allocated.iter()) {
                held.set(name.clone(), held.get(name.clone()).max(Some(quantity)));
            }
            Some(held)
        };
        let mut resized = None::<PodSpec>;
        for (index, container) in spec.containers.iter().enumerate().filter(|(_, it)| it.role != Role::Init) {
            let status = self.containers().find(|status| status.name == container.name);
            if let Some(held) = status
                .and_then(|it| held(&container.resources.requests, &it.resources, &it.allocated_resources))
            {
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
