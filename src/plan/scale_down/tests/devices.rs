//! Nodes whose pods have resource claims.

use super::*;

/// Each node has two GPUs, and each of these pods has one of them.
fn with_gpu_pods(nodes: &[&str]) -> Rig {
    let mut rig = Rig::new(&["a", "b"], "");
    rig.world.claim_template("gpu", "{requests: [{name: r, exactly: {deviceClassName: gpu}}]}");
    rig.world.gpus("a", 2, "a100").gpus("b", 2, "a100");
    rig.app_of("train", small().claiming("gpu"), nodes);
    for (at, node) in nodes.iter().enumerate() {
        let earlier = nodes[..at].iter().filter(|other| *other == node).count();
        rig.world.allocate(&format!("train-{at}"), "gpu", node, earlier);
    }
    rig
}

#[test]
fn a_pod_moves_only_where_its_claim_can_be_met_again() {
    let mut rig = with_gpu_pods(&["a", "b"]);
    rig.app("big", "3", &["b"]);
    assert_eq!(rig.labels(), ["Draining", "Utilized"]);
    rig.pass();
    assert_eq!(rig.evictions(), ["train-0"]);

    let mut rig = with_gpu_pods(&["a", "b", "b"]);
    assert_eq!(rig.labels(), ["NoPlace", "Utilized"]);
    assert!(
        rig.message("a").contains("resource claim gpu needs devices that other claims have there"),
        "{}",
        rig.message("a")
    );
    assert!(rig.message("b").starts_with("pods request 100% of its gpu.io/devices"));
}

#[test]
fn a_node_whose_devices_only_a_daemon_set_has_is_idle() {
    let mut rig = with_gpu_pods(&["b", "b"]);
    for at in 0..2 {
        let name = format!("agent-{at}");
        rig.world.add(small().named(&name).claiming("gpu").owned_by("DaemonSet", "agent").running_on("a"));
        rig.world.allocate(&name, "gpu", "a", at);
    }
    assert_eq!(rig.labels(), ["Draining", "Utilized"]);
}

#[test]
fn a_claim_that_another_pod_shares_stays_where_it_is() {
    for (nodes, expected) in [(&["a"][..], "Draining"), (&["a", "a"], "NoPlace")] {
        let mut rig = with_gpu_pods(&[]);
        let template = small().with_yaml("spec.resourceClaims", "[{name: gpu, resourceClaimName: shared}]");
        rig.app("big", "3", &["b"]).app_of("team", template, nodes);
        let user = |at| json!({"resource": "pods", "name": format!("team-{at}"), "uid": rig.world.pod(&format!("team-{at}")).uid});
        let claim = object("resource.k8s.io/v1", "ResourceClaim", "shared")
            .with_yaml("spec.devices.requests", "[{name: r, exactly: {deviceClassName: gpu}}]")
            .with("status.reservedFor", Vec::from_iter((0..nodes.len()).map(user)))
            .allocated("a", 0);
        rig.world.add(claim);
        assert_eq!(rig.labels()[0], expected);
    }
}

#[test]
fn a_node_with_devices_stays_for_a_pending_pod_whose_claim_cannot_be_judged() {
    let mut rig = Rig::new(&["a", "b"], "");
    rig.world.claim_template(
        "gpu",
        "{requests: [{name: r, exactly: {deviceClassName: gpu, capacity: {requests: {memory: 1Gi}}}}]}",
    );
    rig.world.gpus("b", 1, "a100").add(small().named("train").claiming("gpu").unschedulable());
    assert_eq!(rig.labels()[0], "Draining");
    assert!(rig.message("b").contains("shop/train"), "{}", rig.message("b"));
}

#[test]
fn the_forecast_counts_devices() {
    assert_eq!(with_gpu_pods(&["a", "b"]).outlook().0, 1);
    assert_eq!(with_gpu_pods(&["a", "b", "b"]).outlook().0, 2);
}

#[test]
fn the_forecast_counts_every_device_of_a_pod_that_claims_all() {
    let mut rig = with_gpu_pods(&[]);
    rig.world.claim_template(
        "gpu",
        "{requests: [{name: r, exactly: {deviceClassName: gpu, allocationMode: All}}]}",
    );
    for name in ["x", "y"] {
        rig.world.add(small().named(name).claiming("gpu").owned_by("Job", name).unschedulable());
    }
    assert_eq!(rig.outlook().0, 2);
}
