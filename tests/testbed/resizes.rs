//! The reasons why a simulated kubelet does not apply a resize, with a real kubelet's messages.
//!
//! | Annotation | On | Effect |
//! |---|---|---|
//! | `sandbox/resize` | A pod | Any resize stays `Deferred`, `Infeasible`, `InProgress` or in `Error` |
//! | `sandbox/cache` | A pod | Each container has this much page cache, which the metrics API does not show |
//! | `sandbox/cpu-manager-policy: static` | A node | A resize that changes a Guaranteed pod's CPU is `Infeasible` |
//!
//! A resize also waits for room on its node, and fails while it would lower a running container's
//! memory limit to `sandbox/memory` plus `sandbox/cache` or less. No part of a blocked resize is applied.

use serde_json::Value;

use super::{Kubelets, items, kills, objects::thousandths, runtime::containers, text};

pub(super) struct Obstacle {
    pub reason: String,
    pub message: String,
}

impl Obstacle {
    fn new(reason: &str, message: &str) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }

    /// Whether the kubelet has already allocated the new requests to the pod.
    pub fn is_after_allocation(&self) -> bool {
        matches!(&*self.reason, "Error" | "InProgress")
    }
}

pub(super) fn is_resizing(pod: &Value) -> bool {
    containers(pod).any(|(container, list, at)| {
        let applied = &pod["status"][list][at]["resources"];
        applied.is_object() && *applied != container["resources"]
    })
}

/// Finds what blocks the resize of a pod, if anything does. `node` is null if the pod's node does not exist.
pub(super) fn obstacle(kubelets: &Kubelets, pod: &Value, node: &Value) -> Option<Obstacle> {
    let forced = pod["metadata"]["annotations"]["sandbox/resize"].as_str();
    forced
        .map(|reason| Obstacle::new(reason, "simulated"))
        .or_else(|| pinned_cores(pod, node))
        .or_else(|| lack_of_room(kubelets, pod, node))
        .or_else(|| memory_in_use(pod))
}

/// Whether the container's `resizePolicy` demands a restart for a resource that differs between its spec and status.
pub(super) fn restarts(container: &Value, status: &Value) -> bool {
    let mut policies = items(&container["resizePolicy"]).iter();
    policies.any(|it| {
        it["restartPolicy"] == "RestartContainer" && changes(container, status, text(&it["resourceName"]))
    })
}

fn changes(container: &Value, status: &Value, resource: &str) -> bool {
    ["requests", "limits"]
        .iter()
        .any(|it| status["resources"][it][resource] != container["resources"][it][resource])
}

fn pinned_cores(pod: &Value, node: &Value) -> Option<Obstacle> {
    let is_refused = node["metadata"]["annotations"]["sandbox/cpu-manager-policy"] == "static"
        && pod["status"]["qosClass"] == "Guaranteed"
        && containers(pod).any(|(container, list, at)| changes(container, &pod["status"][list][at], "cpu"));
    let message = r#"Resize is infeasible for Guaranteed Pods alongside CPU Manager policy "static""#;
    is_refused.then(|| Obstacle::new("Infeasible", message))
}

fn lack_of_room(kubelets: &Kubelets, pod: &Value, node: &Value) -> Option<Obstacle> {
    let name = node["metadata"].get("name")?;
    let others = kubelets.running_where(|it| {
        it["spec"]["nodeName"] == *name && it["metadata"]["uid"] != pod["metadata"]["uid"]
    });
    let obstacles = [("cpu", 1.0), ("memory", 1000.0)].into_iter().filter_map(|(resource, unit)| {
        let amount = |list: &Value| thousandths(&list[resource]) / unit;
        let asked: f64 = containers(pod).map(|(it, ..)| amount(&it["resources"]["requests"])).sum();
        let statuses = others.iter().flat_map(|it| containers(it).map(move |(_, list, at)| &it["status"][list][at]));
        let taken: f64 = statuses.map(|it| amount(&it["resources"]["requests"]).max(amount(&it["allocatedResources"]))).sum();
        let room = amount(&node["status"]["allocatable"]);
        if asked > room {
            let message = format!("Node didn't have enough capacity: {resource}, requested: {asked}, capacity: {room}");
            return Some(Obstacle::new("Infeasible", &message));
        }
        let message = format!("Node didn't have enough resource: {resource}, requested: {asked}, used: {taken}, capacity: {room}");
        (asked + taken > room).then(|| Obstacle::new("Deferred", &message))
    });
    obstacles.max_by_key(|it| it.reason == "Infeasible")
}

fn memory_in_use(pod: &Value) -> Option<Obstacle> {
    let stated = |key: &str| thousandths(&pod["metadata"]["annotations"][key]);
    let refusal = |whose: &str, limit: f64, used: f64| {
        let (limit, used) = (limit / 1000.0, used / 1000.0);
        (limit <= used)
            .then(|| format!("attempting to set {whose} memory limit ({limit}) below current usage ({used})"))
    };
    let (mut refusals, mut pod_limit, mut pod_used) = (Vec::new(), Some(0.0), 0.0);
    for (container, list, at) in containers(pod) {
        let status = &pod["status"][list][at];
        let (old, new) = (kills::memory_limit(status).unwrap_or(f64::MAX), kills::memory_limit(container));
        let used = (stated("sandbox/memory") + stated("sandbox/cache")).min(old);
        (pod_limit, pod_used) = (pod_limit.zip(new).map(|(sum, limit)| sum + limit), pod_used + used);
        if let Some(new) =
            new.filter(|new| *new < old && !kills::is_down(status) && !restarts(container, status))
        {
            refusals.extend(refusal(&format!("container {}", container["name"]), new, used));
        }
    }
    if refusals.is_empty() {
        return None;
    }
    let all: Vec<_> =
        pod_limit.and_then(|limit| refusal("pod", limit, pod_used)).into_iter().chain(refusals).collect();
    let list = if let [one] = &all[..] { one.clone() } else { format!("[{}]", all.join(", ")) };
    Some(Obstacle::new("Error", &format!("cannot decrease memory limits: {list}")))
}
