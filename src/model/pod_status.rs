//! Decodes a pod's status, and works out what a resize holds on its node.

use jiff::Timestamp;
use serde::Deserialize;

use super::{
    Amounts, Name, PodSpec, Requirements, ResourceList, Role, kill::ContainerStatus, meta::StatusCondition,
    pod::Phase,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireStatus {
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
