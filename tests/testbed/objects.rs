//! Builders of objects with valid defaults, so that a test states only what matters to it.

use serde::Serialize;
use serde_json::{Value, json};

use super::text;

#[derive(Clone)]
pub struct Object(pub Value);

pub const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io/";

pub fn yaml(text: &str) -> Value {
    serde_yaml::from_str(text).unwrap()
}

/// A quantity in thousandths of its unit, or 0 if it is missing or invalid.
pub fn thousandths(quantity: &Value) -> f64 {
    let digits = text(quantity).trim_end_matches(char::is_alphabetic);
    let power = |base: f64, prefix| 1000.0 * base.powi("KMGT".find(prefix).unwrap_or(0) as i32 + 1);
    let unit = match &text(quantity).as_bytes()[digits.len()..] {
        [] => 1000.0,
        [b'm'] => 1.0,
        [b'n'] => 1e-6,
        [prefix] => power(1000.0, char::from(*prefix)),
        [prefix, ..] => power(1024.0, char::from(*prefix)),
    };
    digits.parse::<f64>().unwrap_or(0.0) * unit
}

/// An object in the namespace `default`.
pub fn object(api_version: &str, kind: &str, name: &str) -> Object {
    Object(
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": "default", "name": name}}),
    )
}

/// A Deployment whose pods have the label `app=NAME` and one container, `app`.
pub fn deployment(name: &str, replicas: u32, cpu: &str, memory: &str) -> Object {
    let container =
        json!({"name": "app", "image": "app", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
    object("apps/v1", "Deployment", name)
        .with("spec.replicas", replicas)
        .with("spec.selector.matchLabels.app", name)
        .with("spec.template.metadata.labels.app", name)
        .with("spec.template.spec.containers", [container])
}

/// A VPA that targets the Deployment of the same name.
pub fn vpa(name: &str, mode: &str) -> Object {
    object("autoscaling.k8s.io/v1", "VerticalPodAutoscaler", name)
        .with("spec.targetRef", json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name}))
        .with("spec.updatePolicy.updateMode", mode)
}

/// A node group with no replicas and a minimum size of 0.
pub fn machine_deployment(name: &str, max: u32, cpu: &str, memory: &str) -> Object {
    object("cluster.x-k8s.io/v1beta1", "MachineDeployment", name)
        .with("spec.replicas", 0)
        .annotated("cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size", "0")
        .annotated("cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size", &max.to_string())
        .annotated(&format!("{CAPACITY}cpu"), cpu)
        .annotated(&format!("{CAPACITY}memory"), memory)
}

/// A Ready node with the same kubelet version as the real nodes. A test may override `status.nodeInfo.kubeletVersion`.
pub fn node(name: &str, cpu: &str, memory: &str) -> Object {
    let size = json!({"cpu": cpu, "memory": memory, "pods": "110"});
    let labels =
        json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
    let info = json!({"kubeletVersion": "v1.34.3", "operatingSystem": "linux", "architecture": "amd64"});
    object("v1", "Node", name).with("metadata", json!({"name": name, "labels": labels})).with(
        "status",
        json!({"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]}),
    ).with("status.nodeInfo", info)
}

impl Object {
    /// Sets the value at a dotted path, in which a number indexes a list.
    pub fn with(mut self, path: &str, value: impl Serialize) -> Self {
        let pointer = path.split('.').fold(&mut self.0, |place, step| match step.parse::<usize>() {
            Ok(index) => &mut place[index],
            Err(_) => &mut place[step],
        });
        *pointer = json!(value);
        self
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    /// Sets the usage that the metrics API reports for each container of a workload's pods.
    pub fn using(self, cpu: &str, memory: &str) -> Self {
        self.with("spec.template.metadata.annotations", json!({"sandbox/cpu": cpu, "sandbox/memory": memory}))
    }

    /// The API path of the collection that holds this object.
    pub fn collection(&self) -> String {
        let version = text(&self.0["apiVersion"]);
        let root = if version == "v1" { "api" } else { "apis" };
        let scope = self.0["metadata"]["namespace"]
            .as_str()
            .map(|it| format!("/namespaces/{it}"))
            .unwrap_or_default();
        let plural = format!("{}s", text(&self.0["kind"]).to_lowercase())
            .replace("classs", "classes")
            .replace("itys", "ities")
            .replace("policys", "policies");
        format!("/{root}/{version}{scope}/{plural}")
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.collection(), text(&self.0["metadata"]["name"]))
    }
}
