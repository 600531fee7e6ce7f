use super::*;
use crate::{
    cluster::fixture::{Draft, World, node, object, pod, vpa},
    model::NodeGroup,
};

fn group(id: &str, target: u32, max: u32, declared: Draft) -> NodeGroup {
    let declared = Some(serde_json::from_value(declared.0).unwrap());
    NodeGroup { id: id.into(), max, target, nodes: Vec::new(), declared, version: "1".into() }
}

fn four_cores(target: u32) -> NodeGroup {
    group("small", target, 10, node("", "4", "16Gi"))
}

fn pending(count: u32, template: Draft) -> World {
    let mut world = World::default();
    for index in 0..count {
        world.add(template.clone().named(&format!("p{index}")).unschedulable());
    }
    world
}

fn planned(world: &World, usable: Vec<NodeGroup>) -> Plan {
    plan(&world.cluster, &world.settings, &NodeGroups { usable, broken: Vec::new() }, world.now)
}

fn growth(plan: &Plan) -> Vec<String> {
    plan.scale_ups.iter().map(|up| format!("{} {}->{}", up.group, up.from, up.to)).collect()
}

fn last_answer(plan: &Plan) -> String {
    plan.answers.last().unwrap().1.to_string()
}

#[test]
fn orders_exactly_the_nodes_that_the_pods_need() {
    let plan = planned(&pending(5, pod("").requests("1500m", "1Gi")), vec![four_cores(0)]);
    assert_eq!(growth(&plan), ["small 0->3"]);
    assert_eq!(last_answer(&plan), "pod triggered scale-up: [{small 0->3 (max: 10)}]");
}

#[test]
fn nodes_on_their_way_are_not_ordered_again() {
    let mut world = pending(5, pod("").requests("1500m", "1Gi"));
    assert!(planned(&world, vec![four_cores(3)]).scale_ups.is_empty());
    assert_eq!(growth(&planned(&world, vec![four_cores(2)])), ["small 2->3"]);

    let not_ready = "[{key: node.kubernetes.io/not-ready, effect: NoSchedule}]";
    world.add(node("n", "4", "16Gi").with_yaml("spec.taints", not_ready));
    let one_registered = vec![NodeGroup { nodes: vec!["n".into()], ..four_cores(3) }];
    assert!(planned(&world, one_registered.clone()).scale_ups.is_empty());
    world.advance("15m");
    assert_eq!(
        growth(&planned(&world, one_registered)),
        ["small 3->4"],
        "a node that never starts is no supply"
    );
}

#[test]
fn room_on_an_existing_node_is_used_first() {
    let mut world = pending(2, pod("").requests("3", "1Gi"));
    world.add(node("a", "4", "16Gi"));
    assert_eq!(growth(&planned(&world, vec![four_cores(0)])), ["small 0->1"]);
}

#[test]
fn a_live_member_shows_what_a_new_node_really_offers() {
    let mut world = pending(2, pod("").requests("2", "1Gi"));
    world.add(node("a", "3900m", "15Gi")).add(pod("resident").requests("3", "1Gi").running_on("a"));
    assert_eq!(
        growth(&planned(&world, vec![NodeGroup { nodes: vec!["a".into()], ..four_cores(1) }])),
        ["small 1->3"]
    );
}

#[test]
fn the_tighter_group_wins_and_pods_for_another_are_served_in_the_same_pass() {
    let mut world = pending(1, pod("").requests("3", "12Gi"));
    world.add(pod("gpu").requests("1", "1Gi").with("spec.nodeSelector.pool", "gpu").unschedulable());
    let gpu = group("gpu", 0, 1, node("", "1", "2Gi").with("metadata.labels.pool", "gpu"));
    let plan = planned(&world, vec![group("large", 0, 10, node("", "64", "256Gi")), gpu, four_cores(0)]);
    assert_eq!(growth(&plan), ["gpu 0->1", "small 0->1"]);
}

#[test]
fn daemon_sets_count_at_the_size_that_their_vpa_gives_them() {
    let mut world = pending(1, pod("").requests("3", "1Gi"));
    let spec = &pod("").requests("630m", "1Mi").0["spec"];
    world.add(object("apps/v1", "DaemonSet", "agent").with("spec.template.spec", spec));
    assert_eq!(growth(&planned(&world, vec![four_cores(0)])), ["small 0->1"]);

    world.add(vpa("agent").with("spec.targetRef.kind", "DaemonSet").recommends("app", "1630m", "1Mi"));
    assert_eq!(
        last_answer(&planned(&world, vec![four_cores(0)])),
        "pod didn't trigger scale-up: a new node of group small could not take it: \
         the pod requests cpu 3, and it has 4 allocatable of which DaemonSets take 1630m."
    );
}

#[test]
fn a_refusal_leads_with_the_full_group_that_would_have_fitted() {
    let world = pending(2, pod("").requests("3", "1Gi").with("spec.nodeSelector.pool", "gpu"));
    let gpu = group("gpu", 0, 1, node("", "4", "16Gi").with("metadata.labels.pool", "gpu"));
    let plan = planned(&world, vec![four_cores(0), gpu]);
    assert_eq!(growth(&plan), ["gpu 0->1"]);
    assert_eq!(
        last_answer(&plan),
        "pod didn't trigger scale-up: group gpu would fit it but is at its maximum size (1); raise that limit. \
         1 other group cannot help either."
    );
}

#[test]
fn the_cluster_total_counts_nodes_on_their_way() {
    let mut world = pending(5, pod("").requests("3", "1Gi"));
    world.configure("nodes: {maxNodesTotal: 3}").add(node("tiny", "1", "1Gi"));
    let plan = planned(&world, vec![four_cores(1)]);
    assert_eq!(growth(&plan), ["small 1->2"]);
    assert!(last_answer(&plan).contains("nodes.maxNodesTotal (3)"));
}

#[test]
fn pods_that_a_node_would_not_or_might_not_help_get_none_and_are_told_why() {
    for (template, cause) in [
        (pod("").owned_by("DaemonSet", "agent"), "DaemonSet's pod"),
        (pod("").with("spec.priority", -11), "expendable"),
        (
            pod("").with_yaml("spec.volumes", "[{persistentVolumeClaim: {claimName: data}}]"),
            "persistent volumes",
        ),
    ] {
        let plan = planned(&pending(1, template), vec![four_cores(0)]);
        assert!(plan.scale_ups.is_empty() && last_answer(&plan).contains(cause), "{}", last_answer(&plan));
    }
}

#[test]
fn a_ready_node_is_on_its_way_until_it_advertises_its_gpu() {
    let mut world = pending(1, pod("").with_yaml("spec.containers.0.resources.limits", "{gpu: 1}"));
    world.add(node("n", "4", "16Gi"));
    let gpus = group("gpu", 1, 6, node("", "4", "16Gi").with("status.allocatable.gpu", 1));
    let plan = planned(&world, vec![NodeGroup { nodes: vec!["n".into()], ..gpus }]);
    assert_eq!(plan.answers[0].1, Answer::AwaitsNode("gpu".into()));
}

#[test]
fn a_taint_on_one_member_says_nothing_about_the_next() {
    let mut world = pending(1, pod("").requests("3", "1Gi"));
    world.add(node("a", "4", "16Gi")).add(pod("resident").requests("3", "1Gi").running_on("a"));
    world.add(node("b", "4", "16Gi").with_yaml("spec.taints", "[{key: debug, effect: NoSchedule}]"));
    let members = NodeGroup { nodes: vec!["a".into(), "b".into()], ..four_cores(2) };
    assert_eq!(growth(&planned(&world, vec![members])), ["small 2->3"]);
}
