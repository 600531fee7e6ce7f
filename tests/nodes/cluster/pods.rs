//! Workloads that run in real containers, and the status that their kubelets report.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{images, wait_for};
use crate::testbed::{
    PodState, Testbed,
    objects::{self, Object, thousandths, yaml},
    text,
};

pub const CONTAINER: &str = "spec.template.spec.containers.0";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub millicores: u64,
    pub mebibytes: u64,
}

impl Size {
    pub fn of(resources: &Value) -> Self {
        let bytes = (thousandths(&resources["memory"]) / 1000.0) as u64;
        Self { millicores: thousandths(&resources["cpu"]) as u64, mebibytes: bytes >> 20 }
    }
}

/// A Deployment on `node-1` that runs `guests/workload.rs`. Its pods are Ready from the step `listen` on.
pub fn workload(name: &str, replicas: u32, resources: &str, steps: &str) -> Object {
    let probe = json!({"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 10});
    objects::deployment(name, replicas, "0", "0")
        .with(&format!("{CONTAINER}.image"), images::WORKLOAD)
        .with(&format!("{CONTAINER}.args"), Vec::from_iter(steps.split(' ')))
        .with(&format!("{CONTAINER}.resources"), yaml(resources))
        .with(&format!("{CONTAINER}.readinessProbe"), probe)
        // As process 1 without a handler, the program ignores SIGTERM.
        .with("spec.template.spec.terminationGracePeriodSeconds", 1)
        .on_node("node-1")
}

pub fn bare_pod(name: &str) -> Object {
    objects::object("v1", "Pod", name)
        .with("spec.containers", [json!({"name": "app", "image": images::WORKLOAD})])
}

impl Object {
    pub fn on_node(self, name: &str) -> Self {
        self.with("spec.template.spec.nodeSelector", json!({"kubernetes.io/hostname": name}))
    }
}

impl Testbed {
    /// Creates a Deployment, and returns its pods once all are Ready.
    pub fn start(&self, workload: &Object) -> Vec<Value> {
        self.create(workload);
        let name = text(&workload.0["metadata"]["name"]);
        wait_for(&format!("the pods of {name} to be Ready"), || {
            self.ready_pods(name, workload.0["spec"]["replicas"].as_u64().unwrap() as usize)
        })
    }

    pub fn ready_pods(&self, app: &str, replicas: usize) -> Result<Vec<Value>, String> {
        let pods = self.pods(app);
        let states: Vec<_> = pods.iter().map(PodState::of).collect();
        if states == vec![PodState::Ready; replicas] { Ok(pods) } else { Err(format!("{states:?}")) }
    }

    /// Reads these pods again. Panics if any of them was replaced.
    pub fn same_pods(&self, before: &[Value]) -> Vec<Value> {
        let app = text(&before[0]["metadata"]["labels"]["app"]);
        let now = self.pods(app);
        let uids =
            |pods: &[Value]| BTreeSet::from_iter(pods.iter().map(|it| it["metadata"]["uid"].to_string()));
        assert_eq!(uids(&now), uids(before), "a pod of {app} was replaced");
        now
    }

    /// As `same_pods`, but also panics if a container has stopped or restarted.
    pub fn undisturbed(&self, before: &[Value]) -> Vec<Value> {
        let now = self.same_pods(before);
        for status in now.iter().map(status) {
            assert!(
                status["restartCount"] == 0 && status["state"]["running"].is_object(),
                "a container ended: {status}"
            );
        }
        now
    }
}

/// The status of the pod's first container.
pub fn status(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

/// The requests that the kubelet reports as applied. On cgroup v1, a memory request is visible nowhere else.
pub fn requests(pod: &Value) -> Size {
    Size::of(&status(pod)["resources"]["requests"])
}

pub fn path(pod: &Value) -> String {
    format!(
        "/api/v1/namespaces/{}/pods/{}",
        text(&pod["metadata"]["namespace"]),
        text(&pod["metadata"]["name"])
    )
}
