//! Stands in for Cluster API's controllers and for a cloud: each replica of a group becomes a
//! machine, and after a boot time a Node.
//!
//! The Node matches the group's `capacity.…` annotations. These annotations on the group change the outcome:
//!
//! | Annotation | Effect |
//! |---|---|
//! | `sandbox/node` | YAML that is merged into the Node |
//! | `sandbox/drivers` | YAML for the drivers of its CSINode |
//! | `sandbox/failure` | The machine fails with this message |
//! | `sandbox/stall` | The machine never becomes ready, and reports this message |
//! | `sandbox/real` | The test boots a real node for each Machine, with its name and its `providerID` |

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{Api, Refusal, items, kubelet, objects, text};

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

impl Cloud {
    pub fn start(self) {
        let groups = ["MachineDeployment", "MachineSet", "MachinePool"];
        for kind in groups.into_iter().rev().chain(["Machine"]) {
            self.management.define(&self.api_version(), kind, kind != "Machine");
        }
        for kind in groups {
            let (cloud, mut controllers) = (self.clone(), BTreeMap::new());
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
                                let (sender, versions) = mpsc::unbounded_channel();
                                tokio::spawn(cloud.clone().reconcile(versions));
                                sender
                            });
                        let _ = controller.send(group);
                    }
                },
            );
        }
    }

    async fn reconcile(self, mut versions: mpsc::UnboundedReceiver<Value>) {
        let (mut machines, mut made) = (Vec::<(String, tokio::task::JoinHandle<_>)>::new(), 0);
        while let Some(group) = versions.recv().await {
            let wanted = group["spec"]["replicas"].as_u64().unwrap_or(0).min(MAX_MACHINES) as usize;
            let before = machines.len();
            while machines.len() < wanted {
                made += 1;
                let name = format!("{}-{made}", text(&group["metadata"]["name"]));
                machines.push((name.clone(), tokio::spawn(self.clone().boot(group.clone(), name))));
            }
            while machines.len() > wanted {
                let all = self
                    .management
                    .call("GET", &self.path(&group, "machines"), &Value::Null)
                    .await
                    .unwrap_or_default();
                let is_marked = |name: &str| {
                    let mut all = items(&all["items"]).iter().map(|machine| &machine["metadata"]);
                    all.any(|it| {
                        it["name"] == name && it["annotations"]["cluster.x-k8s.io/delete-machine"].is_string()
                    })
                };
                // If no machine is marked for deletion, delete the oldest, which is the worst case for the caller.
                let (name, boot) =
                    machines.remove(machines.iter().position(|(name, _)| is_marked(name)).unwrap_or(0));
                boot.abort();
                let _ = self
                    .management
                    .call("DELETE", &self.path(&group, &format!("machines/{name}")), &Value::Null)
                    .await;
                let _ = self.workload.call("DELETE", &format!("/api/v1/nodes/{name}"), &Value::Null).await;
            }
            if group["kind"] == "MachinePool" && machines.len() != before {
                let ids: Vec<_> = machines.iter().map(|(name, _)| provider_id(name)).collect();
                let path = self.path(&group, &format!("machinepools/{}", text(&group["metadata"]["name"])));
                let _ = self.management.call("PATCH", &path, &json!({"spec": {"providerIDList": ids}})).await;
            }
        }
    }

    async fn boot(self, group: Value, name: String) -> Result<(), Refusal> {
        let annotation = |key: &str| group["metadata"]["annotations"][key].as_str();
        let has_machines = group["kind"] != "MachinePool";
        if has_machines {
            self.create_machine(&group, &name).await?;
        }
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
        if has_machines {
            self.management
                .call(
                    "PATCH",
                    &self.path(&group, &format!("machines/{name}/status")),
                    &json!({"status": status}),
                )
                .await?;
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
