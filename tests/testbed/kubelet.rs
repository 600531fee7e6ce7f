//! Simulates every node's kubelet: starts bound pods, and completes the deletion of terminating pods.
//!
//! The annotation `sandbox/stops-in` on a pod, such as `3s`, makes it slow to terminate.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{Api, Refusal, Shared, items, text};

#[derive(Clone, Default)]
pub struct Kubelets {
    pods: Shared<BTreeMap<String, Value>>,
    history: Shared<VecDeque<Transition>>,
    /// The pods that are being resized or may be OOM-killed, by UID.
    pub(super) pods_to_sync: Shared<BTreeMap<String, Value>>,
    is_simulating: Shared<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodState {
    Unscheduled,
    /// The scheduler has tried it and found no node.
    Unschedulable,
    Starting,
    Ready,
    Unready,
    Terminating,
    Gone,
}

/// A pod's change to a new state. Transitions are recorded in the order in which the API server saw them.
#[derive(Clone, Debug)]
pub struct Transition {
    pub pod: Value,
    pub state: PodState,
}

impl PodState {
    pub fn of(pod: &Value) -> Self {
        let fails = |kind| {
            items(&pod["status"]["conditions"]).iter().any(|it| it["type"] == kind && it["status"] == "False")
        };
        match pod["spec"]["nodeName"].is_string() {
            _ if !pod["metadata"]["deletionTimestamp"].is_null() => Self::Terminating,
            false if fails("PodScheduled") => Self::Unschedulable,
            false => Self::Unscheduled,
            true if pod["status"]["phase"] == "Pending" => Self::Starting,
            true if fails("Ready") => Self::Unready,
            true => Self::Ready,
        }
    }
}

impl Kubelets {
    /// Watches every pod, but changes none until `simulate` is called.
    pub(super) fn watch(api: &Api) -> Self {
        let (kubelets, api) = (Self::default(), api.clone());
        let this = kubelets.clone();
        api.clone().follow("/api/v1/pods", move |pod, deleted| {
            let uid = text(&pod["metadata"]["uid"]).to_owned();
            let state = if deleted { PodState::Gone } else { PodState::of(&pod) };
            match matches!(state, PodState::Starting | PodState::Ready | PodState::Unready)
                && super::runtime::needs_sync(&pod)
            {
                true => drop(this.pods_to_sync.lock().insert(uid.clone(), pod.clone())),
                false => drop(this.pods_to_sync.lock().remove(&uid)),
            }
            let before = if deleted {
                this.pods.lock().remove(&uid)
            } else {
                this.pods.lock().insert(uid, pod.clone())
            };
            if before.is_none_or(|before| PodState::of(&before) != state) {
                let mut history = this.history.lock();
                history.push_back(Transition { pod: pod.clone(), state });
                let excess = history.len().saturating_sub(LONGEST_HISTORY);
                history.drain(..excess);
                if *this.is_simulating.lock() {
                    tokio::spawn(start_or_stop(api.clone(), pod, state));
                }
            }
        });
        kubelets
    }

    pub(super) fn simulate(&self, api: &Api) {
        *self.is_simulating.lock() = true;
        api.runtime.spawn(super::runtime::run(api.clone(), self.clone()));
    }

    #[allow(dead_code, reason = "only the real-node tests use it")]
    pub fn are_simulated(&self) -> bool {
        *self.is_simulating.lock()
    }

    /// Every pod, as the watch last showed it.
    pub fn pods(&self) -> Vec<Value> {
        self.pods.lock().values().cloned().collect()
    }

    pub fn history(&self, app: &str) -> Vec<Transition> {
        self.history.lock().iter().filter(|it| it.pod["metadata"]["labels"]["app"] == app).cloned().collect()
    }

    /// The fewest Ready pods that an app has had since it first had `replicas` of them.
    pub fn fewest_ready(&self, app: &str, replicas: usize) -> Option<usize> {
        let mut states = BTreeMap::new();
        let counts = self.history(app).into_iter().map(|Transition { pod, state }| {
            states.insert(text(&pod["metadata"]["uid"]).to_owned(), state);
            states.values().filter(|state| **state == PodState::Ready).count()
        });
        counts.skip_while(|ready| *ready < replicas).min()
    }

    pub fn was_ever(&self, app: &str, state: PodState) -> bool {
        self.history(app).iter().any(|transition| transition.state == state)
    }

    pub(super) fn running_where(&self, test: impl Fn(&Value) -> bool) -> Vec<Value> {
        self.map_running(|pod| test(pod).then(|| pod.clone()))
    }

    pub fn map_running<T>(&self, map: impl Fn(&Value) -> Option<T>) -> Vec<T> {
        self.pods.lock().values().filter(|pod| pod["status"]["phase"] == "Running").filter_map(map).collect()
    }
}

/// Starts a bound pod, or deletes a terminating pod. A 404 or 409 is not retried, because it only means that the pod
/// has since changed or gone.
async fn start_or_stop(api: Api, pod: Value, state: PodState) {
    let metadata = &pod["metadata"];
    let path =
        format!("/api/v1/namespaces/{}/pods/{}", text(&metadata["namespace"]), text(&metadata["name"]));
    let (method, path, body) = match state {
        PodState::Starting => (
            "PATCH",
            format!("{path}/status"),
            json!({"metadata": {"uid": metadata["uid"]}, "status": super::runtime::first_status(&pod)}),
        ),
        PodState::Terminating => {
            ("DELETE", path, json!({"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}))
        }
        _ => return,
    };
    let stop_time = text(&metadata["annotations"]["sandbox/stops-in"]).parse::<SignedDuration>().ok();
    let stop_time = stop_time.filter(|_| state == PodState::Terminating).map(SignedDuration::unsigned_abs);
    tokio::time::sleep(stop_time.unwrap_or(START_OR_STOP_TIME)).await;
    while let Err(Refusal { code: 0 | 429 | 500.., .. }) = api.call(method, &path, &body).await {
        tokio::time::sleep(START_OR_STOP_TIME).await;
    }
}

/// Creates a node, then lifts the `not-ready` taint that admission gives it.
pub(super) async fn register_node(api: &Api, node: Value) -> Result<Value, Refusal> {
    api.call("POST", "/api/v1/nodes", &node).await?;
    let path = format!("/api/v1/nodes/{}", text(&node["metadata"]["name"]));
    api.call("PATCH", &path, &json!({"spec": {"taints": node["spec"]["taints"]}})).await
}

const START_OR_STOP_TIME: Duration = Duration::from_millis(400);
const LONGEST_HISTORY: usize = 10_000;
