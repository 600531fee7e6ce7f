//! The status that a kubelet writes for a pod: at its start, as it is resized, and as its containers
//! are killed. `resizes.rs` and `kills.rs` list the annotations that cause trouble. A pod with the annotation
//! `sandbox/ready-only-with-cpu` never gets Ready if it starts with any other CPU request.
//!
//! A resize of a container that is not running looks applied, but leaves the pod's own cgroup at the old limit, so the
//! kills continue. Only a node whose `status.nodeInfo.kubeletVersion` is 1.37 or later raises that cgroup too.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Api, Kubelets, items, kills,
    resizes::{self, Obstacle, is_resizing},
    text,
};

pub(super) async fn run(api: Api, kubelets: Kubelets) {
    // By pod UID, the old memory limit of each pod cgroup that a resize failed to update.
    let mut stale_limits = BTreeMap::new();
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let pods_to_sync = kubelets.pods_to_sync.lock().clone();
        stale_limits.retain(|uid, _| pods_to_sync.contains_key(uid));
        for (uid, pod) in pods_to_sync {
            let mut sync =
                PodSync { stale_limit: stale_limits.get(&uid).copied().flatten(), ..PodSync::default() };
            if is_resizing(&pod) {
                let path = format!("/api/v1/nodes/{}", text(&pod["spec"]["nodeName"]));
                let node = api.call("GET", &path, &Value::Null).await.unwrap_or_default();
                (sync.obstacle, sync.kubelet_has_cgroup_fix) =
                    (resizes::obstacle(&kubelets, &pod, &node), has_cgroup_fix(&node));
            }
            let (status, metadata) = (sync.next_status(&pod), &pod["metadata"]);
            if status != pod["status"] {
                let (namespace, name) = (text(&metadata["namespace"]), text(&metadata["name"]));
                let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/status");
                let patch =
                    json!({"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status});
                // A conflict only means that the pod has changed. A later round syncs the new version.
                if api.call("PATCH", &path, &patch).await.is_ok() {
                    stale_limits.insert(uid, sync.stale_limit);
                }
            }
        }
    }
}

/// Each sidecar and regular container, with the name of its status list and its index in that list.
pub(super) fn containers(pod: &Value) -> impl Iterator<Item = (&Value, &'static str, usize)> {
    let listed = move |spec: &str, statuses| {
        items(&pod["spec"][spec]).iter().enumerate().map(move |(at, container)| (container, statuses, at))
    };
    let sidecars =
        listed("initContainers", "initContainerStatuses").filter(|(it, ..)| it["restartPolicy"] == "Always");
    sidecars.chain(listed("containers", "containerStatuses"))
}

pub(super) fn needs_sync(pod: &Value) -> bool {
    let is_transient = |condition: &Value| {
        text(&condition["type"]).starts_with("PodResize")
            || [RESTARTING, NOT_READY].contains(&text(&condition["reason"]))
    };
    pod["status"]["containerStatuses"].is_array()
        && (is_resizing(pod)
            || items(&pod["status"]["conditions"]).iter().any(is_transient)
            || kills::may_be_killed(pod))
}

/// The status of a pod that has just started. A pod that lacks memory is not Ready even in this first status.
pub(super) fn first_status(pod: &Value) -> Value {
    let mut started = pod.clone();
    started["status"] = all_running(pod);
    if let Some(at) = kills::failing_init_container(pod) {
        keep_pending(&mut started["status"], at);
    }
    let only_cpu = &pod["metadata"]["annotations"]["sandbox/ready-only-with-cpu"];
    if only_cpu.is_string() && *only_cpu != pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] {
        let conditions = started["status"]["conditions"].as_array_mut().unwrap();
        conditions.iter_mut().filter(|it| it["type"] == "Ready").for_each(|it| it["status"] = "False".into());
    }
    if kills::may_be_killed(pod) {
        PodSync::default().next_status(&started)
    } else {
        started["status"].take()
    }
}

fn all_running(pod: &Value) -> Value {
    let now = Timestamp::now();
    let statuses = |containers: &Value, is_main: bool| -> Vec<Value> {
        let status = |container: &Value| {
            let runs = is_main || container["restartPolicy"] == "Always";
            let state = if runs {
                json!({"running": {"startedAt": now}})
            } else {
                json!({"terminated": {"exitCode": 0}})
            };
            json!({
                "name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0,
                "ready": true, "started": runs, "state": state,
                "resources": container["resources"], "allocatedResources": container["resources"]["requests"],
            })
        };
        items(containers).iter().map(status).collect()
    };
    let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"];
    json!({
        "phase": "Running",
        "startTime": now,
        "podIP": format!("127.88.{}.{}", fastrand::u8(..), fastrand::u8(1..255)),
        "conditions": conditions.map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now})),
        "initContainerStatuses": statuses(&pod["spec"]["initContainers"], false),
        "containerStatuses": statuses(&pod["spec"]["containers"], true),
    })
}

/// Whether the node's kubelet raises a pod's cgroup limit even while the container is not running.
fn has_cgroup_fix(node: &Value) -> bool {
    let minor = text(&node["status"]["nodeInfo"]["kubeletVersion"]).split('.').nth(1);
    minor.and_then(|it| it.parse::<u32>().ok()).is_some_and(|minor| minor >= 37)
}

/// One sync of one pod by the kubelet.
#[derive(Default)]
struct PodSync {
    obstacle: Option<Obstacle>,
    kubelet_has_cgroup_fix: bool,
    /// The old memory limit of the pod's cgroup, if a resize failed to update it.
    stale_limit: Option<f64>,
}

impl PodSync {
    fn next_status(&mut self, pod: &Value) -> Value {
        let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap();
        let mut status = pod["status"].clone();
        let mut conditions = Vec::new();
        let unready = if status["phase"] == "Pending" {
            let Some(at) = kills::failing_init_container(pod) else { return all_running(pod) };
            kills::advance(pod, &mut status["initContainerStatuses"][at], true, now);
            conditions.push(
                json!({"type": "Initialized", "status": "False", "reason": "ContainersNotInitialized"}),
            );
            Some(NOT_READY)
        } else {
            let has_restarted = self.resize(pod, &mut status, now);
            for (_, list, at) in containers(pod) {
                let will_be_killed = kills::lacks_memory(pod, &status[list][at], self.stale_limit);
                kills::advance(pod, &mut status[list][at], will_be_killed, now);
            }
            let is_down = containers(pod).any(|(_, list, at)| kills::is_down(&status[list][at]));
            is_down.then_some(NOT_READY).or(has_restarted.then_some(RESTARTING))
        };

        let generation = &pod["metadata"]["generation"];
        let is_ready = if unready.is_none() { "True" } else { "False" };
        conditions.push(json!({"type": "Ready", "status": is_ready, "reason": unready}));
        conditions.extend(self.obstacle.as_ref().map(|it| {
            let kind = if it.is_after_allocation() { "PodResizeInProgress" } else { "PodResizePending" };
            json!({"type": kind, "status": "True", "reason": it.reason, "message": it.message, "observedGeneration": generation})
        }));
        status["conditions"] = replace_conditions(items(&pod["status"]["conditions"]), conditions, now);
        status["observedGeneration"] = generation.clone();
        status
    }

    /// Applies a pending resize to `status` as far as the obstacle allows. Returns whether a container was restarted.
    fn resize(&mut self, pod: &Value, status: &mut Value, now: Timestamp) -> bool {
        let pod_limit =
            containers(pod).map(|(_, list, at)| kills::memory_limit(&status[list][at])).sum::<Option<f64>>();
        let (mut has_restarted, mut found_down, mut found_running) = (false, false, false);
        for (container, list, at) in containers(pod) {
            let (container_status, asked) = (&mut status[list][at], &container["resources"]);
            if self.obstacle.as_ref().is_none_or(Obstacle::is_after_allocation)
                && asked["requests"].is_object()
            {
                container_status["allocatedResources"] = asked["requests"].clone();
            }
            if self.obstacle.is_some() || container_status["resources"] == *asked {
                continue;
            }
            if kills::is_down(container_status) {
                found_down = true;
            } else {
                found_running = true;
                if resizes::restarts(container, container_status) {
                    let started = &container_status["state"]["running"]["startedAt"];
                    let end = json!({"reason": "Completed", "exitCode": 0, "startedAt": started, "finishedAt": now});
                    (container_status["lastState"], has_restarted) = (json!({"terminated": end}), true);
                    kills::restart(container_status, now);
                }
            }
            container_status["resources"] = asked.clone();
        }
        if found_running {
            self.stale_limit = None;
        } else if found_down && !self.kubelet_has_cgroup_fix {
            self.stale_limit = self.stale_limit.or(pod_limit);
        }
        has_restarted
    }
}

/// Keeps a starting pod Pending on a failing init container. Later containers have no resources in their status.
fn keep_pending(status: &mut Value, failing: usize) {
    status["phase"] = "Pending".into();
    status["initContainerStatuses"][failing]["state"] = json!({"running": {}});
    for (list, first) in [("initContainerStatuses", failing + 1), ("containerStatuses", 0)] {
        for container_status in status[list].as_array_mut().unwrap().iter_mut().skip(first) {
            *container_status = json!({
                "name": container_status["name"], "image": container_status["image"], "imageID": "", "restartCount": 0,
                "ready": false, "started": false, "state": {"waiting": {"reason": "PodInitializing"}},
            });
        }
    }
}

/// Merges `new` into `before`. An unchanged condition keeps its transition time, and a resize condition
/// that is not in `new` is dropped.
fn replace_conditions(before: &[Value], new: Vec<Value>, now: Timestamp) -> Value {
    let is_replaced = |old: &&Value| {
        text(&old["type"]).starts_with("PodResize") || new.iter().any(|it| it["type"] == old["type"])
    };
    let dated = new.iter().cloned().map(|mut condition| {
        let is_same =
            |old: &&Value| condition.as_object().unwrap().iter().all(|(key, value)| old[key] == *value);
        before.iter().find(is_same).cloned().unwrap_or_else(|| {
            condition["lastTransitionTime"] = json!(now);
            condition
        })
    });
    before.iter().filter(|it| !is_replaced(it)).cloned().chain(dated).collect()
}

const RESTARTING: &str = "Restarting";
const NOT_READY: &str = "ContainersNotReady";
