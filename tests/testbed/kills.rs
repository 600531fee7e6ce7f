//! Containers that the kernel kills as they start, as a real kubelet reports them.
//!
//! | Annotation on the pod | Effect |
//! |---|---|
//! | `sandbox/needs` | Each container needs this much memory, and is killed at every start while its limit or its pod's is lower |
//! | `sandbox/init-needs` | The same for the first plain init container. Meanwhile the pod stays Pending |
//! | `sandbox/killed-as` | The reason of those kills, such as `Error`, instead of `OOMKilled`. The exit code is 137 |
//!
//! A kill shows in `state` for a second. Then it moves to `lastState`, and the container waits in
//! `CrashLoopBackOff` until its next start, two seconds later.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{items, objects::thousandths, runtime::containers, text};

pub(super) fn may_be_killed(pod: &Value) -> bool {
    ["sandbox/needs", "sandbox/init-needs"].iter().any(|key| pod["metadata"]["annotations"][key].is_string())
}

pub(super) fn is_down(status: &Value) -> bool {
    status["state"]["waiting"].is_object() || status["state"]["terminated"].is_object()
}

/// Whether a container needs more memory than the limit in its status, or than the limit of its pod's cgroup allows.
pub(super) fn lacks_memory(pod: &Value, status: &Value, pod_limit: Option<f64>) -> bool {
    let need = thousandths(&pod["metadata"]["annotations"]["sandbox/needs"]);
    memory_limit(status).is_some_and(|limit| limit < need)
        || pod_limit.is_some_and(|limit| limit < need * containers(pod).count() as f64)
}

/// The index of the first plain init container, if it has too little memory to finish.
pub(super) fn failing_init_container(pod: &Value) -> Option<usize> {
    let all = items(&pod["spec"]["initContainers"]);
    let at = all.iter().position(|it| it["restartPolicy"] != "Always")?;
    (memory_limit(&all[at])? < thousandths(&pod["metadata"]["annotations"]["sandbox/init-needs"]))
        .then_some(at)
}

/// The memory limit in a container's spec or status, in thousandths of a byte.
pub(super) fn memory_limit(container: &Value) -> Option<f64> {
    container["resources"]["limits"].get("memory").map(thousandths)
}

/// Moves a container's status to the next step of its crash loop, if that step is due.
pub(super) fn advance(pod: &Value, status: &mut Value, will_be_killed: bool, now: Timestamp) {
    let seconds_since = |state: &Value| {
        let end = text(&state["terminated"]["finishedAt"]).parse();
        end.map_or(0, |end| now.duration_since(end).as_secs())
    };
    if status["state"]["terminated"].is_object() {
        if seconds_since(&status["state"]) >= 1 {
            status["lastState"] = status["state"].take();
            status["state"] = json!({"waiting": {"reason": "CrashLoopBackOff"}});
        }
        return;
    }
    if status["state"]["waiting"].is_object() {
        if seconds_since(&status["lastState"]) < 3 {
            return;
        }
        restart(status, now);
    }
    if will_be_killed {
        let reason = pod["metadata"]["annotations"]["sandbox/killed-as"].as_str().unwrap_or("OOMKilled");
        let started = now - SignedDuration::from_secs(1);
        status["state"] = json!({"terminated": {"reason": reason, "exitCode": 137, "startedAt": started, "finishedAt": now}});
        (status["ready"], status["started"]) = (false.into(), false.into());
    }
}

pub(super) fn restart(status: &mut Value, now: Timestamp) {
    status["restartCount"] = (status["restartCount"].as_u64().unwrap_or(0) + 1).into();
    status["state"] = json!({"running": {"startedAt": now}});
    (status["ready"], status["started"]) = (true.into(), true.into());
}
