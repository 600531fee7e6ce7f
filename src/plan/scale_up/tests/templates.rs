//! How the template of a group's next node is built.

use super::*;

pub fn empty_the_group(rig: &mut Rig) {
    for instance in std::mem::take(&mut rig.groups[0].instances) {
        rig.world.cluster.remove(Kind::Node, &Key::global(&instance.id));
    }
    rig.groups[0].target = 0;
}

#[test]
fn a_learnt_template_outlasts_its_node_until_the_group_changes_shape() {
    let mut rig = Rig::new([NodeGroup { id: "g".into(), max: 10, ..Default::default() }]);
    rig.join("a", node("", "3900m", "15Gi").labelled("disk", "ssd")).pass();
    empty_the_group(&mut rig);
    assert_eq!(
        rig.pending(2, pod("").requests("2", "1Gi").with("spec.nodeSelector.disk", "ssd")).growth(),
        ["g 0->2"]
    );
    rig.groups[0].shape = "another".into();
    assert!(rig.answer().starts_with("NoUsableGroup: Group g is unusable: no node of it has been seen"));
}

#[test]
fn an_empty_group_assumes_the_kubelet_reservation_of_a_similar_node() {
    let mut rig = Rig::new([group("small", small())]);
    let peer =
        node("peer", "3900m", "15Gi").with_yaml("status.capacity", "{cpu: 4, memory: 16Gi, pods: 110}");
    rig.world.add(peer);
    assert_eq!(rig.fill("peer").pending(2, pod("").requests("2", "1Gi")).growth(), ["small 0->2"]);
}

#[test]
fn a_live_node_erases_no_declared_resource_and_an_undeclared_one_is_unknown() {
    let storing = pod("").with_yaml("spec.containers.0.resources.requests", "{ephemeral-storage: 1Gi}");
    let mut rig = Rig::new([group("small", small())]);
    assert_eq!(
        rig.pending(1, storing.clone()).answer(),
        "UnknownCapacity: group small might fit it. No node of the group has been seen, so its capacity of ephemeral-storage is unknown; declare it."
    );
    let mut rig = Rig::new([group("small", small().with("status.allocatable.ephemeral-storage", "20Gi"))]);
    assert_eq!(rig.join("a", small()).pending(1, storing).growth(), ["small 1->2"]);
}

#[test]
fn a_taint_or_cordon_added_to_a_member_does_not_change_the_template() {
    let mut rig = Rig::new([group("small", small())]);
    rig.join("a", small()).pass();
    let marked = small()
        .named("a")
        .with_yaml("spec", "{unschedulable: true, taints: [{key: debug, effect: NoSchedule}]}");
    rig.world.add(marked);
    assert_eq!(rig.pending(1, pod("")).growth(), ["small 1->2"]);
}

#[test]
fn static_pods_take_their_share_of_a_new_node() {
    let mut rig = Rig::new([group("small", small())]);
    rig.join("a", small())
        .fill("a")
        .world
        .add(pod("proxy").requests("100m", "1Mi").owned_by("Node", "a").running_on("a"));
    assert_eq!(rig.pending(2, pod("").requests("2", "1Gi")).growth(), ["small 1->3"]);
}

#[test]
fn a_zonal_volume_grows_its_zones_group_or_names_the_label_that_is_unknown() {
    let key = "topology.ebs.csi.aws.com/zone";
    let mut rig = Rig::new(["eu-1a", "eu-1b"].map(|zone| group(zone, small().in_zone(zone))));
    let affinity = format!(
        "{{nodeAffinity: {{required: {{nodeSelectorTerms: [{{matchExpressions: [{{key: {key}, operator: In, values: [eu-1b]}}]}}]}}}}}}"
    );
    let answer = rig.bound_claim("data", &affinity).pending(1, pod("").mounting("data")).answer();
    assert!(
        answer.starts_with("UnknownLabel") && answer.contains(&format!("its label {key} is unknown")),
        "{answer}"
    );
    rig.world.add(small().named("peer").in_zone("eu-1a").labelled(key, "eu-1a"));
    assert_eq!(rig.growth(), ["eu-1b 0->1"]);
}

#[test]
fn a_group_that_spans_zones_is_expected_to_even_them_out() {
    let mut rig = Rig::new([group("wide", small())]);
    for (name, zone) in [("a1", "a"), ("b1", "b"), ("a2", "a")] {
        rig.join(name, small().in_zone(zone)).fill(name);
    }
    let in_zone = |zone| {
        pod("").requests("3", "1Gi").with_yaml("spec.nodeSelector", &format!("{{{}: {zone}}}", Node::ZONE))
    };
    assert!(
        rig.pending(1, in_zone("a"))
            .answer()
            .contains("spans zones, and its next node, which is expected in b")
    );
    assert_eq!(rig.pending(1, in_zone("b")).pass().scale_ups[0].from, 3);
}

#[test]
fn migrated_volumes_count_against_an_attach_limit_that_new_nodes_have_too() {
    let mut rig = Rig::new([group("small", small())]);
    let drivers = object("storage.k8s.io/v1", "CSINode", "a").with("metadata.namespace", "");
    rig.join("a", small())
        .world
        .add(drivers.with_yaml("spec.drivers", "[{name: ebs.csi.aws.com, allocatable: {count: 25}}]"));
    for at in 0..51 {
        let name = format!("v{at}");
        let user = pod(&name).mounting(&name);
        rig.bound_claim(&name, &format!("{{awsElasticBlockStore: {{volumeID: vol-{at}}}}}"));
        rig.world.add(if at < 25 { user.running_on("a") } else { user.unschedulable() });
        let expected = [(25, "small 1->2"), (50, "small 2->3")].into_iter().filter(|(when, _)| *when == at);
        assert_eq!(rig.growth(), expected.map(|(_, growth)| growth).collect::<Vec<_>>());
    }
}

fn global(kind: &str, name: &str) -> Draft {
    object("storage.k8s.io/v1", kind, name).with("metadata.namespace", "")
}

/// Adds a pending pod with a volume of the driver `disks`, and an empty node without that driver.
fn with_a_bare_node(rig: &mut Rig) {
    rig.bound_claim("data", "{csi: {driver: disks, volumeHandle: one}}");
    rig.world
        .add(small().named("bare"))
        .add(pod("user").requests("1", "1Gi").mounting("data").unschedulable());
    assert_eq!(rig.growth(), NOTHING);
    rig.world.add(global("CSIDriver", "disks").with("spec.preventPodSchedulingIfMissing", true));
}

#[test]
fn a_driver_that_must_be_installed_rules_out_a_node_without_it_but_not_one_that_is_starting() {
    let mut rig = Rig::new([group("small", small())]);
    rig.join("a", small())
        .fill("a")
        .world
        .add(global("CSINode", "a").with_yaml("spec.drivers", "[{name: disks}]"));
    with_a_bare_node(&mut rig);
    assert_eq!(rig.growth(), ["small 1->2"]);
    rig.join("b", small()).world.add(global("CSINode", "b")).add(pod("early").running_on("b"));
    assert_eq!(rig.growth(), NOTHING);
}

#[test]
fn an_empty_group_is_tried_once_for_a_required_driver_and_its_node_gets_time_to_install_it() {
    let mut rig = Rig::new([group("first", small()), group("second", node("", "64", "256Gi"))]);
    rig.world.add(global("CSINode", "bare"));
    with_a_bare_node(&mut rig);
    assert_eq!(rig.growth(), ["first 0->1"]);
    rig.join("a", small()).world.add(global("CSINode", "a"));
    assert_eq!(rig.growth(), NOTHING);

    rig.world.now += jiff::SignedDuration::from_hours(1);
    assert_eq!(rig.growth(), ["second 0->1"]);
}

#[test]
fn manual_edits_of_a_known_member_are_ignored_but_a_new_declaration_is_used() {
    let mut rig = Rig::new([group("small", small().labelled("pool", "c"))]);
    rig.join("a", small().labelled("pool", "c")).pass();
    rig.world.advance("15m");
    let edited = small().named("a").labelled("pool", "quarantine").labelled("special", "yes");
    rig.world.add(edited.with_yaml("spec.taints", "[{key: debug, effect: NoSchedule}]"));
    assert_eq!(rig.pending(1, pod("").with("spec.nodeSelector.special", "yes")).growth(), NOTHING);

    rig.groups[0].declared.labels = [("pool", "c"), ("team", "x")].into_iter().collect();
    rig.groups[0].shape = "team=x".into();
    assert_eq!(
        rig.pending(1, pod("").with_yaml("spec.nodeSelector", "{pool: c, team: x}")).growth(),
        ["small 1->2"]
    );
}

#[test]
fn a_group_that_does_not_balance_its_zones_is_not_grown_for_its_emptiest_zone() {
    let mut rig = Rig::new([group("wide", small())]);
    for (name, zone) in [("a1", "a"), ("b1", "b"), ("b2", "b"), ("b3", "b")] {
        rig.join(name, small().in_zone(zone)).fill(name);
    }
    let answer = rig
        .pending(
            1,
            pod("").requests("3", "1Gi").with_yaml("spec.nodeSelector", &format!("{{{}: a}}", Node::ZONE)),
        )
        .answer();
    assert!(
        answer.contains("which is expected in b") && answer.contains("a group for each zone"),
        "{answer}"
    );
}
