//! Which Machines Cluster API deletes when a group shrinks, and how it deletes one.

use std::time::Duration;

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{Cloud, Refusal, items, text};

pub const FINALIZER: &str = "machine.cluster.x-k8s.io";

impl Cloud {
    /// Sorts a group's machines, given oldest first, into the order in which they are deleted.
    ///
    /// A Machine that is being deleted comes first. v1beta2 behaves as Cluster API 1.9 and later do, where a marked
    /// Machine comes before an unhealthy one. v1beta1 behaves as 1.8 does, where they tie; here the unhealthy Machine
    /// wins the tie, which is the worst case for the caller.
    pub(super) async fn in_order_of_deletion(&self, group: &Value, names: &[String]) -> Vec<String> {
        let machines = self
            .management
            .call("GET", &self.path(group, "machines"), &Value::Null)
            .await
            .unwrap_or_default();
        let nodes = self.workload.call("GET", "/api/v1/nodes", &Value::Null).await.unwrap_or_default();
        let mut names = names.to_vec();
        names.sort_by_cached_key(|name| {
            let [machine, node] = [&machines, &nodes].map(|list| {
                items(&list["items"])
                    .iter()
                    .find(|it| it["metadata"]["name"] == **name)
                    .unwrap_or(&Value::Null)
            });
            let is_going = machine.is_null() || machine["metadata"]["deletionTimestamp"].is_string();
            let is_marked = machine["metadata"]["annotations"]["cluster.x-k8s.io/delete-machine"].is_string();
            let is_healthy = is_ready(node);
            (
                !is_going,
                if self.version == "v1beta1" { (is_healthy, !is_marked) } else { (!is_marked, is_healthy) },
            )
        });
        names
    }

    /// Cordons and drains the Machine's node, and only then lets the Machine go. A drain has no time limit.
    pub(super) async fn tear_down(self, machine: Value) {
        let name = text(&machine["metadata"]["name"]);
        let node = format!("/api/v1/nodes/{name}");
        let cordoned = self.workload.call("PATCH", &node, &json!({"spec": {"unschedulable": true}})).await;
        while cordoned.as_ref().is_ok_and(is_ready) && !self.evict_pods(name).await.unwrap_or(false) {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let time = text(&machine["metadata"]["annotations"]["sandbox/deletes-in"]).parse();
        tokio::time::sleep(time.map_or(DELETION_TIME, SignedDuration::unsigned_abs)).await;
        let _ = self.workload.call("DELETE", &node, &Value::Null).await;
        let path = self.path(&machine, &format!("machines/{name}"));
        let _ = self.management.call("PATCH", &path, &json!({"metadata": {"finalizers": null}})).await;
    }

    /// Returns whether the node is empty, apart from DaemonSet pods.
    async fn evict_pods(&self, node: &str) -> Result<bool, Refusal> {
        let listed = self
            .workload
            .call("GET", &format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"), &Value::Null)
            .await?;
        let pods = items(&listed["items"]).iter().map(|pod| &pod["metadata"]);
        let pods: Vec<_> = pods.filter(|pod| pod["ownerReferences"][0]["kind"] != "DaemonSet").collect();
        for pod in pods.iter().filter(|pod| pod["deletionTimestamp"].is_null()) {
            let (namespace, name) = (text(&pod["namespace"]), text(&pod["name"]));
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
            let _ = self
                .workload
                .call("POST", &format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"), &eviction)
                .await;
        }
        Ok(pods.is_empty())
    }
}

fn is_ready(node: &Value) -> bool {
    items(&node["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

const DELETION_TIME: Duration = Duration::from_secs(1);
