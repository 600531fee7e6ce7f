//! Stands in for Cluster API's controllers and for a cloud: each replica of a MachineDeployment
//! becomes a Machine, and after a boot time a Node of the declared size.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};

use super::{Api, Refusal, kubelet, objects, text};

const ROOT: &str = "/apis/cluster.x-k8s.io/v1beta1";

pub fn start(api: &Api, boot_time: Duration) {
    for kind in ["MachineDeployment", "MachineSet", "Machine"] {
        api.define("cluster.x-k8s.io/v1beta1", kind, kind != "Machine");
    }
    let (api, mut started) = (api.clone(), BTreeMap::<String, u64>::new());
    api.clone().follow(&format!("{ROOT}/machinedeployments"), move |deployment, deleted| {
        let wanted =
            deployment["spec"]["replicas"].as_u64().filter(|_| !deleted).unwrap_or(0).min(MOST_MACHINES);
        let running = started.insert(text(&deployment["metadata"]["uid"]).into(), wanted).unwrap_or(0);
        for index in running..wanted {
            tokio::spawn(boot(api.clone(), deployment.clone(), index, boot_time));
        }
        for index in wanted..running {
            tokio::spawn(terminate(api.clone(), deployment.clone(), index));
        }
    });
}

async fn boot(api: Api, deployment: Value, index: u64, boot_time: Duration) -> Result<(), Refusal> {
    let (root, name) = place(&deployment, index);
    let owned_by = |kind: &str, name: &str, owner: &Value| {
        let reference = json!({
            "apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": true,
            "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"],
        });
        json!({"apiVersion": owner["apiVersion"], "kind": kind, "metadata": {"name": name, "ownerReferences": [reference]}})
    };
    let set_name = format!("{}-set", text(&deployment["metadata"]["name"]));
    // Whichever machine comes first creates the set.
    let _ = api
        .call("POST", &format!("{root}/machinesets"), &owned_by("MachineSet", &set_name, &deployment))
        .await;
    let set = api.call("GET", &format!("{root}/machinesets/{set_name}"), &Value::Null).await?;
    let mut machine = owned_by("Machine", &name, &set);
    machine["spec"]["providerID"] = format!("sandbox://{name}").into();
    api.call("POST", &format!("{root}/machines"), &machine).await?;

    tokio::time::sleep(boot_time).await;
    let declared =
        |key: &str| text(&deployment["metadata"]["annotations"][format!("{}{key}", objects::CAPACITY)]);
    let mut node = objects::node(&name, declared("cpu"), declared("memory"))
        .with("spec.providerID", &machine["spec"]["providerID"])
        .0;
    for (key, value) in declared("labels").split(',').filter_map(|label| label.split_once('=')) {
        node["metadata"]["labels"][key] = value.into();
    }
    kubelet::register_node(&api, node).await?;
    api.call(
        "PATCH",
        &format!("{root}/machines/{name}/status"),
        &json!({"status": {"nodeRef": {"name": name}}}),
    )
    .await
    .map(drop)
}

async fn terminate(api: Api, deployment: Value, index: u64) {
    let (root, name) = place(&deployment, index);
    for path in [format!("{root}/machines/{name}"), format!("/api/v1/nodes/{name}")] {
        let _ = api.call("DELETE", &path, &Value::Null).await;
    }
}

/// The API path of a machine's namespace, and the machine's name, which its node shares.
fn place(deployment: &Value, index: u64) -> (String, String) {
    let metadata = &deployment["metadata"];
    (
        format!("{ROOT}/namespaces/{}", text(&metadata["namespace"])),
        format!("{}-{}", text(&metadata["name"]), index + 1),
    )
}

const MOST_MACHINES: u64 = 1000;
