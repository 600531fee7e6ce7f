//! Nodes for pods that claim devices, with the real claim controller and scheduler.

use super::*;
use crate::testbed::PodState;

const VERSION: &str = "resource.k8s.io/v1";

fn claim_template(bed: &Testbed, name: &str, selector: &str) {
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu", "selectors": [{"cel": {"expression": selector}}]}});
    bed.create(&object(VERSION, "ResourceClaimTemplate", name).with("spec.spec.devices.requests", [request]));
}

fn claiming(name: &str, replicas: u32, template: &str) -> Object {
    deployment(name, replicas, "100m", "100Mi")
        .whose("resourceClaims", &format!("[{{name: gpu, resourceClaimTemplateName: {template}}}]"))
}

#[test]
fn pods_with_claims_get_nodes_from_zero_are_moved_together_and_leave_no_node_behind() {
    let bed = cluster();
    bed.start_controllers("resourceclaim-controller");
    let gpus = group("gpus", "").declaring("dra-driver", "gpu.example.com").declaring("gpu-count", "2");
    let plain = group("plain", "");
    for group in [&gpus, &plain] {
        bed.create(group);
    }
    let class = json!([{"cel": {"expression": "device.driver == 'gpu.example.com'"}}]);
    bed.create(&object(VERSION, "DeviceClass", "gpu").global().with("spec.selectors", class));
    claim_template(&bed, "any", "device.attributes['gpu.example.com'].type == 'gpu'");
    claim_template(&bed, "rare", "device.attributes['gpu.example.com'].type == 'tpu'");
    bed.create(&claiming("rare", 1, "rare"));
    bed.create(&claiming("train", 3, "any"));
    let daemon = bed.start_daemon();

    // The nodes are Ready some seconds before their devices are published.
    bed.wait_until_ready("train", 3);
    assert_eq!(settled_sizes(&bed, &daemon, [&gpus, &plain]), [2, 0]);
    refusal(
        &bed,
        "rare",
        "with the selector `device.attributes['gpu.example.com'].type == 'tpu'`, and the node has none",
    );

    configure(&bed, PROMPT_SCALE_DOWN);
    let on_node = |node: &str| {
        Vec::from_iter(bed.pods("train").into_iter().filter(|pod| pod["spec"]["nodeName"] == node))
    };
    let [lighter, fuller] =
        if on_node("gpus-1").len() == 1 { ["gpus-1", "gpus-2"] } else { ["gpus-2", "gpus-1"] };
    await_node_reason(&bed, lighter, "resource claim gpu needs devices that other claims have there");
    await_node_reason(&bed, fuller, "pods request 100% of its gpu.example.com/devices");

    let earlier = bed.kubelets.history("train").len();
    let train = claiming("train", 2, "any");
    bed.api.patch(&train.path(), json!({"spec": {"replicas": 2}}));
    wait_until("one node", 1, || node_names(&bed).len());
    bed.wait_until_ready("train", 2);
    assert!(bed.kubelets.history("train")[earlier..].iter().all(|it| it.state != PodState::Unschedulable));

    bed.api.patch(&train.path(), json!({"spec": {"replicas": 0}}));
    wait_until("no node", 0, || node_names(&bed).len());
    assert_eq!(
        (settled_sizes(&bed, &daemon, [&gpus, &plain]), daemon.metric("plimsoll_nodes_added_total")),
        ([0, 0], 2.0)
    );
}
