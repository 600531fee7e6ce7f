//! Nodes that are slow to start, and those that never come.

use serde_json::json;

use super::*;
use crate::model::GroupFailure;

fn one_large_pod(groups: impl IntoIterator<Item = NodeGroup>) -> Rig {
    let mut rig = Rig::new(groups);
    rig.pending(1, pod("").requests("3", "1Gi"));
    rig
}

#[test]
fn a_node_is_on_its_way_until_any_start_up_taint_is_gone() {
    for key in ["node.kubernetes.io/not-ready", "node.cilium.io/agent-not-ready", "nobody.has/heard-of-this"]
    {
        let mut rig = one_large_pod([group("small", small())]);
        assert_eq!(rig.growth(), ["small 0->1"]);
        rig.world.advance("1m");
        rig.join("n", small().with_yaml("spec.taints", &format!("[{{key: {key}, effect: NoSchedule}}]")))
            .world
            .advance("1m");
        assert_eq!(rig.growth(), NOTHING);
        assert!(rig.answer().starts_with("AwaitsNode"), "{key}");
        assert_eq!(rig.pending(1, pod("").requests("3", "1Gi")).growth(), ["small 1->2"], "{key}");
    }
}

#[test]
fn a_node_that_never_advertises_its_gpu_times_out_and_its_group_backs_off() {
    let mut rig = Rig::new([group("gpu", small().with("status.allocatable.nvidia/gpu", 1))]);
    assert_eq!(rig.pending(1, pod("")).growth(), ["gpu 0->1"]);
    rig.join("n", small()).world.advance("14m");
    assert!(rig.answer().starts_with("AwaitsNode"));
    rig.world.add(pod("p0000").running_on("n")).advance("1m");
    // This pod came after the node, so it is not the node's order that has failed the pod.
    let created = rig.world.now;
    rig.pending(
        1,
        pod("")
            .with("spec.containers.0.resources.limits.nvidia/gpu", 1)
            .with("metadata.creationTimestamp", created),
    );
    assert_eq!(
        rig.answer(),
        "TimedOut: group gpu would fit it but is in back-off until its next try at 2026-01-01T09:20:00Z \
         (after 15m, node n still advertises no nvidia/gpu)."
    );
}

#[test]
fn a_shared_gpu_counts_as_advertised() {
    let with = |device: &str| {
        small().with("status.allocatable", json!({"cpu": 4, "memory": "16Gi", "pods": 9, device: 1}))
    };
    let mut rig = one_large_pod([group("gpu", with("nvidia.com/gpu"))]);
    rig.growth();
    assert!(rig.join("n", with("nvidia.com/gpu.shared")).answer().starts_with("FitsExistingNode"));
}

#[test]
fn a_failed_machine_is_withdrawn_and_reported_with_a_doubling_back_off() {
    let mut rig = one_large_pod([group("spot", small())]);
    for (attempt, pause) in [5, 10, 20, 30, 30].into_iter().enumerate() {
        assert_eq!(rig.growth(), ["spot 0->1"]);
        let failure = Some("InsufficientInstanceCapacity".into());
        rig.groups[0].instances.push(Instance {
            id: format!("m{attempt}").into(),
            failure,
            ..Default::default()
        });
        assert_eq!(rig.growth(), ["spot 1->0"]);
        rig.world.advance(&format!("{}m59s", pause - 1));
        assert!(
            rig.answer().ends_with(&format!("(machine m{attempt} failed: InsufficientInstanceCapacity)."))
        );
        rig.world.advance("1s");
    }
}

#[test]
fn each_spot_group_is_tried_once_even_if_only_a_timeout_shows_its_lack_of_capacity() {
    let mut rig = one_large_pod(["spot-a", "spot-b", "spot-c", "on-demand"].map(|id| group(id, small())));
    rig.world.configure("nodes: {priorities: {50: [spot], 40: [on-demand]}}");
    let mut history = rig.growth();
    for _ in 0..3 {
        rig.world.advance("14m");
        assert_eq!(rig.growth(), NOTHING);
        rig.world.advance("1m");
        history.extend(rig.growth());
    }
    assert_eq!(
        history,
        [
            "spot-a 0->1",
            "spot-a 1->0",
            "spot-b 0->1",
            "spot-b 1->0",
            "spot-c 0->1",
            "spot-c 1->0",
            "on-demand 0->1"
        ]
    );
}

#[test]
fn only_plimsolls_own_orders_are_withdrawn_and_only_once() {
    let failed = |id: &str| Instance { id: id.into(), failure: Some("quota".into()), ..Default::default() };
    let mut rig =
        Rig::new([NodeGroup { instances: vec![failed("of-a-rollout")], ..group("small", small()) }]);
    assert_eq!(rig.join("n", small()).fill("n").growth(), NOTHING);

    rig.world.advance("5m");
    assert_eq!(rig.pending(2, pod("").requests("3", "1Gi")).growth(), ["small 2->4"]);
    rig.groups[0].instances.extend(["x", "y"].map(failed));
    assert_eq!(rig.growth(), ["small 4->2"]);
    // The provider has not yet removed the machines that it was told to.
    rig.groups[0].instances.extend(["x", "y"].map(failed));
    assert_eq!(rig.growth(), NOTHING);
}

#[test]
fn an_unknown_taint_is_waited_for_and_then_treated_as_permanent() {
    let mut rig = one_large_pod([group("small", small())]);
    rig.growth();
    rig.join("n", small().with_yaml("spec.taints", "[{key: dedicated, effect: NoSchedule}]"));
    assert!(rig.answer().ends_with("node n still has the taint dedicated:NoSchedule"));
    rig.world.advance("5m");
    assert!(rig.answer().starts_with("Taint: "));
}

#[test]
fn a_deleted_node_is_not_awaited() {
    let mut rig = one_large_pod([group("small", small())]);
    rig.join("n", small()).world.cluster.remove(Kind::Node, &Key::new("", "n"));
    assert_eq!(rig.growth(), NOTHING);
    rig.world.advance("20s");
    assert_eq!(rig.growth(), ["small 1->2"]);
}

#[test]
fn a_failed_group_is_not_blamed_for_a_pod_that_could_never_use_it() {
    let tainted =
        small().labelled("pool", "e").with_yaml("spec.taints", "[{key: debug, effect: NoSchedule}]");
    let mut rig = Rig::new([
        NodeGroup {
            target: 1,
            failure: Some(GroupFailure { words: "quota".into(), at: None }),
            ..group("f", small())
        },
        group("e", tainted),
    ]);
    let answer = rig.pending(1, pod("").with("spec.nodeSelector.pool", "e")).answer();
    assert!(answer.starts_with("Taint: a new node of group e") && !answer.contains("quota"), "{answer}");
}
