//! The scaler, with the real scheduler putting pods on the nodes that it adds.

mod cluster_api;
mod consolidations;
mod devices;
mod drains;
mod failovers;
mod generated;
mod growth;
mod keeping;
mod providers;
mod purchases;
mod refusals;
mod removals;
mod setbacks;
mod spare_room;
mod state;

use std::time::Duration;

use serde_json::{Value, json};

use crate::testbed::{
    Daemon, Testbed, items,
    objects::{CAPACITY, Object, deployment, machine_deployment, object, yaml},
    text, wait_for, wait_until,
};

const PROMPT_SCALE_DOWN: &str = "scaleDown: {enabled: true, unneededTime: 1s, delayAfterAdd: 0s, delayAfterFailure: 0s, delayAfterTaint: 1s}";
const ZONE: &str = "topology.kubernetes.io/zone";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// A cluster without nodes, whose machines boot at once.
fn cluster() -> Testbed {
    let bed = without_nodes();
    bed.install_cluster_api(Duration::ZERO);
    configure(&bed, "");
    bed
}

fn without_nodes() -> Testbed {
    let bed = Testbed::empty();
    bed.install();
    bed
}

/// `more` is further keys of `nodes`.
fn configure(bed: &Testbed, more: &str) {
    bed.configure(&format!("nodes: {{interval: 1s, clusterApi: {{enabled: true}}, {more}}}"));
}

/// Of 4 cores and at most 10 nodes.
fn group(name: &str, labels: &str) -> Object {
    machine_deployment(name, 10, "4", "16Gi").declaring("labels", labels)
}

/// Each needs a node of its own.
fn large_pods(name: &str, count: u32) -> Object {
    deployment(name, count, "3", "1Gi")
}

impl Object {
    fn declaring(self, suffix: &str, value: &str) -> Self {
        self.annotated(&format!("{CAPACITY}{suffix}"), value)
    }

    /// Sets a field of the pod template's spec from YAML.
    fn whose(self, field: &str, text: &str) -> Self {
        self.with(&format!("spec.template.spec.{field}"), yaml(text))
    }

    fn global(mut self) -> Self {
        self.0["metadata"].as_object_mut().unwrap().remove("namespace");
        self
    }
}

/// The groups' sizes, once the scaler has had two more chances to change them.
fn settled_sizes<const N: usize>(bed: &Testbed, daemon: &Daemon, groups: [&Object; N]) -> [u64; N] {
    daemon.wait_for_passes("scaler", 2);
    groups.map(|group| size(bed, group))
}

fn size(bed: &Testbed, group: &Object) -> u64 {
    bed.api.get(&group.path())["spec"]["replicas"].as_u64().unwrap()
}

/// Waits for a `NotTriggerScaleUp` on a pod of an app that holds `part`, and returns it.
fn refusal(bed: &Testbed, app: &str, part: &str) -> String {
    wait_for(&format!("a refusal of {app} with {part:?}"), || {
        let events = bed.api.list("/api/v1/events?fieldSelector=reason%3DNotTriggerScaleUp");
        let own =
            events.iter().filter(|it| text(&it["involvedObject"]["name"]).starts_with(&format!("{app}-")));
        let messages: Vec<_> = own.map(|event| text(&event["message"]).to_owned()).collect();
        messages.iter().find(|message| message.contains(part)).cloned().ok_or(messages)
    })
}

/// Waits until `explain` gives a node a reason that holds `part`.
fn await_node_reason(bed: &Testbed, node: &str, part: &str) {
    wait_for(part, || {
        let node = yaml(&bed.plimsoll(&["explain", &format!("node/{node}"), "-o", "json"]))["node"].take();
        text(&node["message"]).contains(part).then_some(()).ok_or(node)
    });
}

fn node_names(bed: &Testbed) -> Vec<String> {
    bed.api.list("/api/v1/nodes").iter().map(|node| text(&node["metadata"]["name"]).to_owned()).collect()
}

fn budget(app: &str, max_unavailable: u32) -> Object {
    let spec = json!({"maxUnavailable": max_unavailable, "selector": {"matchLabels": {"app": app}}});
    object("policy/v1", "PodDisruptionBudget", app).with("spec", spec)
}

fn status(bed: &Testbed) -> Value {
    let path = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status";
    yaml(text(&wait_for("the status ConfigMap", || bed.api.try_get(path))["data"]["status"]))
}

/// A claim that is bound to a volume of the same name, with this YAML in its spec.
fn bind_claim(bed: &Testbed, name: &str, volume: &str) {
    let volume = object("v1", "PersistentVolume", name).global().with("spec", yaml(volume));
    bed.create(&volume.with("spec.capacity.storage", "1Gi").with("spec.accessModes", ["ReadWriteOnce"]));
    bed.create(
        &claim(name).with("spec.volumeName", name).annotated("pv.kubernetes.io/bind-completed", "yes"),
    );
}

fn claim(name: &str) -> Object {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    object("v1", "PersistentVolumeClaim", name).with("spec", spec)
}

fn mounts<S: AsRef<str>>(claims: &[S]) -> String {
    let volumes = claims
        .iter()
        .map(|it| json!({"name": it.as_ref(), "persistentVolumeClaim": {"claimName": it.as_ref()}}));
    volumes.collect::<Value>().to_string()
}

fn daemon_set(name: &str, cpu: &str) -> Object {
    let mut daemon_set = deployment(name, 0, cpu, "10Mi").with("kind", "DaemonSet");
    daemon_set.0["spec"].as_object_mut().unwrap().remove("replicas");
    daemon_set
}

fn spread(app: &str, key: &str) -> String {
    format!(
        "[{{maxSkew: 1, topologyKey: {key}, whenUnsatisfiable: DoNotSchedule, labelSelector: {{matchLabels: {{app: {app}}}}}}}]"
    )
}

fn term(app: &str, key: &str) -> String {
    format!("[{{topologyKey: {key}, labelSelector: {{matchLabels: {{app: {app}}}}}}}]")
}
