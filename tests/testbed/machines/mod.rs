//! Stands in for Cluster API's controllers and for a cloud: each replica of a group becomes a
//! machine, and after a boot time a Node.
//!
//! The Node matches the group's `capacity.…` annotations. With `dra-driver`, its devices are published 3 s after it is
//! Ready. These annotations on the group change the outcome:
//!
//! | Annotation | Effect |
//! |---|---|
//! | `sandbox/node` | YAML that is merged into the Node |
//! | `sandbox/drivers` | YAML for the drivers of its CSINode |
//! | `sandbox/late-labels` | YAML for labels that an agent adds 6 s after the Node is Ready |
//! | `sandbox/deletes-in` | How long the cloud takes to delete a drained machine, such as `1h` |
//! | `sandbox/failure` | The machine fails with this message |
//! | `sandbox/stall` | The machine never becomes ready, and reports this message |
//! | `sandbox/real` | The test boots a real node for each Machine, with its name and its `providerID` |

mod deletion;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::{Value, json};
use tokio::{sync::mpsc, task::AbortHandle};

use super::{Api, Refusal, Shared, items, kubelet, objects, text};

#[derive(Clone)]
pub struct Cloud {
    /// The cluster that holds the groups and their machines.
    pub management: Api,
    /// The cluster that holds the nodes.
    pub workload: Api,
    /// The version of the `cluster.x-k8s.io` API, such as `v1beta1`.
    pub version: &'static str,
    pub boot_time: Duration,
}

/// What wakes a group's controller.
enum Change {
    Group(Value),
    MachineGone(String),
}

/// By the name of each machine, the task that boots it, and its group's controller.
type Machines = Shared<BTreeMap<String, (AbortHandle, mpsc::UnboundedSender<Change>)>>;

impl Cloud {
    pub fn start(self) {
        let groups = ["MachineDeployment", "MachineSet", "MachinePool"];
        for kind in groups.into_iter().rev().chain(["Machine"]) {
            self.management.define(&self.api_version(), kind, kind != "Machine");
        }
        let machines = Machines::default();
        self.follow_machines(machines.clone());
        for kind in groups {
            let (cloud, machines, mut controllers) = (self.clone(), machines.clone(), BTreeMap::new());
            self.management.follow(
                &format!("/apis/{}/{}s", self.api_version(), kind.to_lowercase()),
                move |mut group, deleted| {
                    if deleted {
                        group["spec"]["replicas"] = 0.into();
                    }
                    if items(&group["metadata"]["ownerReferences"]).is_empty() {
                        let controller = controllers
                            .entry(text(&group["metadata"]["uid"]).to_owned())
                            .or_insert_with(|| {
                                let (sender, changes) = mpsc::unbounded_channel();
                                tokio::spawn(cloud.clone().reconcile(
                                    machines.clone(),
                                    sender.clone(),
                                    changes,
                                ));
                                sender
                            });
                        let _ = controller.send(Change::Group(group));
                    }
                },
            );
        }
    }

    fn follow_machines(&self, machines: Machines) {
        let (cloud, mut deleting) = (self.clone(), BTreeSet::new());
        self.management.follow(&format!("/apis/{}/machines", self.api_version()), move |machine, is_gone| {
            let name = text(&machine["metadata"]["name"]).to_owned();
            let Some((boot, controller)) = machines.lock().get(&name).cloned() else { return };
            if is_gone {
                let _ = controller.send(Change::MachineGone(name));
            } else if machine["metadata"]["deletionTimestamp"].is_string() && deleting.insert(name) {
                boot.abort();
                tokio::spawn(cloud.clone().tear_down(machine));
            }
        });
    }

    /// As in a MachineSet, a Machine that is being deleted counts as a replica until it is gone.
    async fn reconcile(
        self,
        machines: Machines,
        sender: mpsc::UnboundedSender<Change>,
        mut changes: mpsc::UnboundedReceiver<Change>,
    ) {
        let (mut group, mut names, mut made) = (Value::Null, Vec::<String>::new(), 0);
        while let Some(change) = changes.recv().await {
            match change {
                Change::Group(latest) => group = latest,
                Change::MachineGone(name) => names.retain(|other| *other != name),
            }
            if !changes.is_empty()
                || items(&group["status"]["conditions"]).iter().any(|it| it["type"] == "Paused")
            {
                continue;
            }
            let wanted = group["spec"]["replicas"].as_u64().unwrap_or(0).min(MAX_MACHINES) as usize;
            let (before, is_pool) = (names.len(), group["kind"] == "MachinePool");
            while names.len() < wanted {
                made += 1;
                let name = format!("{}-{made}", text(&group["metadata"]["name"]));
                if !is_pool {
                    let _ = self.create_machine(&group, &name).await;
                }
                let boot = tokio::spawn(self.clone().boot(group.clone(), name.clone()));
                machines.lock().insert(name.clone(), (boot.abort_handle(), sender.clone()));
                names.push(name);
            }
            let surplus = names.len().saturating_sub(wanted);
            if is_pool && wanted != before {
                // The cloud chooses the instances, and nothing drains them.
                for name in names.drain(..surplus).collect::<Vec<_>>() {
                    machines.lock()[&name].0.abort();
                    let _ =
                        self.workload.call("DELETE", &format!("/api/v1/nodes/{name}"), &Value::Null).await;
                }
                let ids: Vec<_> = names.iter().map(|name| provider_id(name)).collect();
                let path = self.path(&group, &format!("machinepools/{}", text(&group["metadata"]["name"])));
                let _ = self.management.call("PATCH", &path, &json!({"spec": {"providerIDList": ids}})).await;
            } else if surplus > 0 {
                for name in &self.in_order_of_deletion(&group, &names).await[..surplus] {
                    let _ = self
                        .management
                        .call("DELETE", &self.path(&group, &format!("machines/{name}")), &Value::Null)
                        .await;
                }
            }
        }
    }

    async fn boot(self, group: Value, name: String) -> Result<(), Refusal> {
        let annotation = |key: &str| group["metadata"]["annotations"][key].as_str();
        let status = match (annotation("sandbox/failure"), annotation("sandbox/stall")) {
            (Some(message), _) if self.version == "v1beta1" => json!({"failureMessage": message}),
            (Some(message), _) => json!({"deprecated": {"v1beta1": {"failureMessage": message}}}),
            (_, Some(message)) => {
                json!({"conditions": [{"type": "InfrastructureReady", "status": "False", "message": message}]})
            }
            _ if annotation("sandbox/real").is_some() => {
                let path = format!("/api/v1/nodes/{name}");
                while self.workload.call("GET", &path, &Value::Null).await.is_err() {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                json!({"nodeRef": {"name": name}})
            }
            _ => {
                tokio::time::sleep(self.boot_time).await;
                kubelet::register_node(&self.workload, node(&group, &name)).await?;
                if let Some(drivers) = annotation("sandbox/drivers") {
                    let object =
                        json!({"metadata": {"name": name}, "spec": {"drivers": objects::yaml(drivers)}});
                    self.workload.call("POST", "/apis/storage.k8s.io/v1/csinodes", &object).await?;
                }
                json!({"nodeRef": {"name": name}})
            }
        };
        if group["kind"] != "MachinePool" {
            let path = self.path(&group, &format!("machines/{name}/status"));
            self.management.call("PATCH", &path, &json!({"status": status})).await?;
        }
        let declared = |key: &str| annotation(&format!("{}{key}", objects::CAPACITY));
        if let Some((driver, count)) = declared("dra-driver").zip(declared("gpu-count")) {
            tokio::time::sleep(Duration::from_secs(3)).await;
            let device = |at| json!({"name": format!("gpu-{at}"), "attributes": {"type": {"string": "gpu"}}});
            let devices = Vec::from_iter((0..count.parse::<u32>().unwrap()).map(device));
            let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
            let slice = json!({"metadata": {"name": name}, "spec": {"driver": driver, "nodeName": name, "pool": pool, "devices": devices}});
            self.workload.call("POST", "/apis/resource.k8s.io/v1/resourceslices", &slice).await?;
        }
        if let Some(labels) = annotation("sandbox/late-labels") {
            tokio::time::sleep(Duration::from_secs(6)).await;
            let patch = json!({"metadata": {"labels": objects::yaml(labels)}});
            self.workload.call("PATCH", &format!("/api/v1/nodes/{name}"), &patch).await?;
        }
        Ok(())
    }

    async fn create_machine(&self, group: &Value, name: &str) -> Result<Value, Refusal> {
        let owned_by = |kind: &str, name: &str, owner: &Value| {
            let reference = json!({
                "apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": true,
                "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"],
            });
            json!({"apiVersion": owner["apiVersion"], "kind": kind, "metadata": {"name": name, "ownerReferences": [reference]}})
        };
        let mut set = group.clone();
        if group["kind"] == "MachineDeployment" {
            let name = format!("{}-set", text(&group["metadata"]["name"]));
            // Whichever machine comes first creates the set.
            let _ = self
                .management
                .call("POST", &self.path(group, "machinesets"), &owned_by("MachineSet", &name, group))
                .await;
            set = self
                .management
                .call("GET", &self.path(group, &format!("machinesets/{name}")), &Value::Null)
                .await?;
        }
        let mut machine = owned_by("Machine", name, &set);
        machine["spec"]["providerID"] = provider_id(name).into();
        machine["metadata"]["finalizers"] = json!([deletion::FINALIZER]);
        if let Some(time) = group["metadata"]["annotations"].get("sandbox/deletes-in") {
            machine["metadata"]["annotations"]["sandbox/deletes-in"] = time.clone();
        }
        self.management.call("POST", &self.path(group, "machines"), &machine).await
    }

    fn api_version(&self) -> String {
        format!("cluster.x-k8s.io/{}", self.version)
    }

    fn path(&self, group: &Value, rest: &str) -> String {
        format!("/apis/{}/namespaces/{}/{rest}", self.api_version(), text(&group["metadata"]["namespace"]))
    }
}

fn node(group: &Value, name: &str) -> Value {
    let annotations = &group["metadata"]["annotations"];
    let declared = |key: &str| text(&annotations[format!("{}{key}", objects::CAPACITY)]);
    let mut node =
        objects::node(name, declared("cpu"), declared("memory")).with("spec.providerID", provider_id(name)).0;
    for (key, value) in declared("labels").split(',').filter_map(|label| label.split_once('=')) {
        node["metadata"]["labels"][key] = value.into();
    }
    if let Some(cluster) = group["spec"].get("clusterName") {
        node["metadata"]["annotations"] = json!({
            "cluster.x-k8s.io/cluster-name": cluster,
            "cluster.x-k8s.io/cluster-namespace": group["metadata"]["namespace"],
            "cluster.x-k8s.io/machine": name,
        });
    }
    let taints =
        declared("taints").split(',').filter_map(|taint| taint.rsplit_once(':')).map(|(pair, effect)| {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            json!({"key": key, "value": value, "effect": effect})
        });
    node["spec"]["taints"] = taints.collect();
    if !declared("gpu-type").is_empty() {
        ["capacity", "allocatable"]
            .iter()
            .for_each(|list| node["status"][list][declared("gpu-type")] = declared("gpu-count").into());
    }
    merge(&mut node, objects::yaml(annotations["sandbox/node"].as_str().unwrap_or("{}")));
    node
}

fn merge(base: &mut Value, patch: Value) {
    match patch {
        Value::Object(members) => members.into_iter().for_each(|(key, value)| merge(&mut base[key], value)),
        other => *base = other,
    }
}

fn provider_id(name: &str) -> String {
    format!("sandbox://{name}")
}

const MAX_MACHINES: u64 = 1000;
