//! The objects of the benchmark: Deployments of ten two-container pods, on nodes of thirty.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::objects::{self, Object, object};

pub const REPLICAS: usize = 10;
pub const PODS_PER_NODE: usize = 30;
pub const OLD_REVISIONS: usize = 3;
pub const POOLS: usize = 20;
/// The share of its peak usage at which the updater leaves a pod alone.
pub const RIGHT: f64 = 1.3;
/// The share that the authors wrote.
pub const WRITTEN: f64 = 3.0;
pub static APPS_PER_NAMESPACE: AtomicUsize = AtomicUsize::new(25);
pub const CONTAINERS: [&str; 2] = ["app", "proxy"];

#[derive(Clone, Copy)]
pub struct App(pub usize);

impl App {
    pub fn name(self) -> String {
        format!("service-{:05}", self.0)
    }

    pub fn namespace(self) -> String {
        format!("team-{:03}", self.0 / APPS_PER_NAMESPACE.load(Ordering::Relaxed))
    }

    pub fn named(name: &str) -> Option<Self> {
        name.strip_prefix("service-")?.get(..5)?.parse().ok().map(Self)
    }

    pub fn hash(self, revision: usize) -> String {
        format!("{:05x}{revision:05x}", self.0)
    }

    /// The most millicores and mebibytes that each container uses.
    fn peak(self) -> (u64, u64) {
        (100 + self.0 as u64 * 37 % 300, 150 + self.0 as u64 * 53 % 500)
    }

    /// Requests at a share of the peak, with the memory limit that the policy `floor` gives.
    pub fn resources(self, share: f64) -> Value {
        let (cpu, memory) = self.peak();
        let limit = 2 * (memory as f64 * share.max(WRITTEN)) as u64;
        let [cpu, memory] = [cpu, memory].map(|it| (it as f64 * share) as u64);
        json!({"requests": {"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")}, "limits": {"memory": format!("{limit}Mi")}})
    }

    pub fn labels(self, hash: Option<&str>) -> Value {
        let mut labels = json!({
            "app": self.name(), "app.kubernetes.io/part-of": self.namespace(), "app.kubernetes.io/managed-by": "Helm",
        });
        hash.into_iter().for_each(|hash| labels["pod-template-hash"] = hash.into());
        labels
    }

    pub fn pod_spec(self, revision: &str, share: f64) -> Value {
        let container = |(at, name)| {
            let variable = |at| json!({"name": format!("SETTING_NUMBER_{at}"), "value": format!("https://{}.example.com/{at}", self.name())});
            json!({
                "name": name, "image": format!("registry.example.com/{}/{name}:{revision}", self.name()),
                "env": (0..5).map(variable).collect::<Value>(), "resources": self.resources(share),
                "ports": [{"name": name, "containerPort": 8080 + at, "protocol": "TCP"}],
                "readinessProbe": {"httpGet": {"path": "/ready", "port": name}, "periodSeconds": 10},
            })
        };
        json!({"containers": CONTAINERS.into_iter().enumerate().map(container).collect::<Value>()})
    }

    fn object(self, api_version: &str, kind: &str, name: &str) -> Object {
        object(api_version, kind, name).with("metadata.namespace", self.namespace())
    }

    pub fn deployment(self, revision: usize, share: f64) -> Object {
        let template = json!({"metadata": {"labels": self.labels(None)}, "spec": self.pod_spec(&revision.to_string(), share)});
        let spec = json!({"replicas": REPLICAS, "selector": {"matchLabels": {"app": self.name()}}, "template": template});
        self.object("apps/v1", "Deployment", &self.name()).with("spec", spec)
    }

    pub fn replica_set(self, revision: usize, share: f64, replicas: usize, owner: &Value) -> Object {
        let labels = self.labels(Some(&self.hash(revision)));
        let Object(mut deployment) = self.deployment(revision, share);
        self.object("apps/v1", "ReplicaSet", &format!("{}-{}", self.name(), self.hash(revision)))
            .with("metadata.labels", &labels)
            .with("metadata.ownerReferences", controller("Deployment", &self.name(), owner))
            .with("spec", deployment["spec"].take())
            .with("spec.replicas", replicas)
            .with("spec.selector.matchLabels", &labels)
            .with("spec.template.metadata.labels", &labels)
    }

    pub fn vpa(self) -> Object {
        objects::vpa(&self.name(), "Recreate").with("metadata.namespace", self.namespace())
    }

    /// A day of what [`Self::usage`] gives.
    pub fn checkpoints(self, now: Timestamp) -> [Object; 2] {
        let (cpu, memory) = self.peak();
        CONTAINERS.map(|container| {
            checkpoint(&self.name(), container, cpu / 2..cpu, memory, REPLICAS, 1, now)
                .with("metadata.namespace", self.namespace())
        })
    }

    /// One pod's item in the metrics API, as metrics-server writes it.
    pub fn usage(self, pod: &str, labels: &str, now: Timestamp) -> String {
        let (cpu, memory) = self.peak();
        let [app, proxy] = CONTAINERS.map(|name| {
            let cpu = fastrand::u64(cpu * 500_000..cpu * 1_000_000);
            let memory = fastrand::u64(memory * 980..memory * 1024);
            format!(r#"{{"name":"{name}","usage":{{"cpu":"{cpu}n","memory":"{memory}Ki"}}}}"#)
        });
        format!(
            r#"{{"metadata":{{"name":"{pod}","namespace":"{}","creationTimestamp":"{now:.0}","labels":{labels}}},"timestamp":"{now:.0}","window":"15.012s","containers":[{app},{proxy}]}}"#,
            self.namespace()
        )
    }

    /// A pod as its ReplicaSet submits it.
    pub fn new_pod(self, replica_set: &str, hash: &str, share: f64) -> Value {
        let mut spec = self.pod_spec(hash, share);
        for container in spec["containers"].as_array_mut().unwrap() {
            container["volumeMounts"] = json!([{"name": "kube-api-access", "readOnly": true, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}]);
            container["terminationMessagePath"] = "/dev/termination-log".into();
        }
        let toleration =
            |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
        spec["tolerations"] =
            json!(["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].map(toleration));
        spec["volumes"] = json!([{"name": "kube-api-access", "projected": {"sources": [
            {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        ]}}]);
        let managed = json!({"manager": "kube-controller-manager", "operation": "Update", "fieldsV1": {"f:spec": fields(&spec)}});
        let metadata = json!({
            "namespace": self.namespace(), "generateName": format!("{replica_set}-"), "labels": self.labels(Some(hash)),
            "ownerReferences": controller("ReplicaSet", replica_set, &json!(UID)), "managedFields": [managed],
        });
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    }

    /// As it is once plimsoll has sized it and it runs, but without a name and a node.
    pub fn running_pod(self, revision: usize, share: f64, now: Timestamp) -> Object {
        let hash = self.hash(revision);
        let pod = self.new_pod(&format!("{}-{hash}", self.name()), &hash, share);
        let status = |container: &Value| {
            json!({
                "name": container["name"], "image": container["image"], "ready": true, "restartCount": 0,
                "containerID": format!("containerd://{UID}{UID}"), "resources": container["resources"],
                "allocatedResources": container["resources"]["requests"], "state": {"running": {"startedAt": now}},
            })
        };
        let conditions =
            ["PodReadyToStartContainers", "PodScheduled", "Initialized", "ContainersReady", "Ready"];
        let status = json!({
            "phase": "Running", "startTime": now, "podIP": "127.88.0.1", "qosClass": "Burstable",
            "conditions": conditions.map(|kind| json!({"type": kind, "status": "True", "lastProbeTime": null, "lastTransitionTime": now})),
            "containerStatuses": pod["spec"]["containers"].as_array().unwrap().iter().map(status).collect::<Value>(),
        });
        let originals = json!({"app": self.resources(WRITTEN), "proxy": self.resources(WRITTEN)}).to_string();
        let managed = [
            pod["metadata"]["managedFields"][0].clone(),
            json!({"manager": "kubelet", "fieldsV1": fields(&status["conditions"])}),
        ];
        Object(pod)
            .annotated("plimsoll.dev/original-resources", &originals)
            .annotated("vpaUpdates", &format!("Pod resources updated by {}: container 0: cpu request, memory request, memory limit; container 1: cpu request, memory request, memory limit", self.name()))
            .with("metadata.managedFields", managed)

            .with("status", status)
    }
}

/// The history of so many `days`, in millicores and mebibytes.
pub fn checkpoint(
    vpa: &str,
    container: &str,
    cpu: Range<u64>,
    memory: u64,
    replicas: usize,
    days: usize,
    now: Timestamp,
) -> Object {
    let bucket = |first_buckets: f64| ((first_buckets * 0.05 + 1.0).ln() / 1.05_f64.ln()) as usize;
    let histogram = |buckets: Vec<usize>, total: usize| {
        let mut counts = BTreeMap::<_, usize>::new();
        buckets
            .iter()
            .for_each(|bucket| *counts.entry(bucket.to_string()).or_default() += 10_000 / buckets.len());
        json!({"referenceTimestamp": now, "bucketWeights": counts, "totalWeight": total})
    };
    let status = json!({
        "version": "v3", "lastUpdateTime": now, "firstSampleStart": now - SignedDuration::from_hours(24 * days as i64),
        "lastSampleStart": now, "totalSamplesCount": 1440 * days * replicas,
        "cpuHistogram": histogram(cpu.map(|it| bucket(it as f64 / 10.0)).collect(), 104 * replicas),
        "memoryHistogram": histogram(vec![bucket((memory << 20) as f64 / 1e7)], 2 * replicas),
    });
    object("autoscaling.k8s.io/v1", "VerticalPodAutoscalerCheckpoint", &format!("{vpa}-{container}"))
        .with("spec", json!({"vpaObjectName": vpa, "containerName": container}))
        .with("status", status)
}

pub const UID: &str = "0b5d2a0e-7a53-4c1e-9d55-6a1f0c3e8b21";

fn controller(kind: &str, name: &str, uid: &Value) -> Value {
    json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": true, "blockOwnerDeletion": true}])
}

/// As `managedFields` would list them.
fn fields(value: &Value) -> Value {
    match value {
        Value::Object(map) => map.iter().map(|(key, value)| (format!("f:{key}"), fields(value))).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, it)| (format!("k:{{\"at\":{at}}}"), fields(it))).collect()
        }
        _ => json!({}),
    }
}

pub fn node_name(at: usize) -> String {
    format!("node-{at:05}.compute.example.com")
}

/// `kubelet` holds the fields of the status that lead to the node's kubelet.
pub fn node(at: usize, kubelet: &Value) -> Object {
    let mut node =
        objects::node(&node_name(at), "48", "192Gi").with("spec.providerID", format!("cloud://{at}"));
    node.0["status"].as_object_mut().unwrap().extend(kubelet.as_object().unwrap().clone());
    let labels = &mut node.0["metadata"]["labels"];
    labels["topology.kubernetes.io/zone"] = format!("zone-{}", at % POOLS % 3).into();
    labels["node.kubernetes.io/instance-type"] = "m7.12xlarge".into();
    labels["pool"] = (at % POOLS).to_string().into();
    node
}

pub fn pool(at: usize, nodes: usize) -> Object {
    let members: Vec<_> = (at..nodes).step_by(POOLS).map(|node| format!("cloud://{node}")).collect();
    object("cluster.x-k8s.io/v1beta1", "MachinePool", &format!("pool-{at}"))
        .annotated("cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size", "1000")
        .annotated("plimsoll.dev/deletes-marked-machine", "true")
        .with("spec", json!({"replicas": members.len(), "providerIDList": members}))
}

/// A pool's node can be removed only if the node has a Machine.
pub fn machine(at: usize, pool: &Value) -> Object {
    let owner = json!({
        "apiVersion": pool["apiVersion"], "kind": pool["kind"], "name": pool["metadata"]["name"],
        "uid": pool["metadata"]["uid"], "controller": true,
    });
    object("cluster.x-k8s.io/v1beta1", "Machine", &format!("machine-{at}"))
        .with("metadata.ownerReferences", [owner])
        .with("spec.providerID", format!("cloud://{at}"))
}

/// It fits only an empty node of the first pool.
pub fn large_pod(at: usize) -> Object {
    let container = json!({"name": "app", "image": "app", "resources": {"requests": {"cpu": "47900m"}}});
    object("v1", "Pod", &format!("large-{at}"))
        .with("spec", json!({"containers": [container], "nodeSelector": {"pool": "0"}}))
}
