//! Groups whose nodes, sizes or machines are not what plimsoll expected.

use jiff::SignedDuration;

use super::{templates::empty_the_group, *};

fn large() -> Draft {
    pod("").requests("3", "1Gi")
}

fn tainted(node: Draft) -> Draft {
    node.with_yaml("spec.taints", "[{key: team, effect: NoSchedule}]")
}

fn remove_member(rig: &mut Rig, name: &str) {
    rig.world.cluster.remove(Kind::Node, &Key::new("", name));
    rig.groups[0].instances.retain(|instance| &*instance.id != name);
    rig.groups[0].target -= 1;
}

fn nodeless(id: &str) -> Instance {
    Instance { id: id.into(), ..Instance::default() }
}

#[test]
fn only_a_taint_that_is_known_to_pass_is_left_out_of_the_template() {
    for (key, expected) in
        [("node.kubernetes.io/os", &[][..]), ("node.kubernetes.io/disk-pressure", &["g 0->1"])]
    {
        let taints = format!("[{{key: {key}, effect: NoSchedule}}]");
        let mut rig = Rig::new([group("g", small().with_yaml("spec.taints", &taints))]);
        assert_eq!(rig.pending(1, large()).growth(), expected);
    }
}

#[test]
fn a_label_joins_the_template_if_it_comes_soon_or_is_on_every_node() {
    for (nodes, delay, expected) in [(1, "6s", 1), (1, "1h", 0), (2, "1h", 1)] {
        let (mut rig, names) = (Rig::new([group("g", small())]), &["a", "b"][..nodes]);
        names.iter().for_each(|name| _ = rig.join(name, small()).fill(name).pass());
        rig.world.advance(delay);
        names.iter().for_each(|name| _ = rig.world.add(small().named(name).labelled("feature", "avx")));
        assert_eq!(
            rig.pending(1, large().with("spec.nodeSelector.feature", "avx")).growth().len(),
            expected,
            "{delay}"
        );
    }
}

#[test]
fn one_odd_node_among_good_ones_is_a_failure_and_a_second_corrects_the_template() {
    for (odd, difference) in
        [(tainted(small()), "has the taint team:NoSchedule"), (node("", "2", "16Gi"), "has only 2 of cpu")]
    {
        let mut rig = Rig::new([group("g", small())]);
        rig.join("old", small()).fill("old").pass();
        for (name, expected) in
            [("first", "unlike the group's earlier nodes"), ("second", "now expects the same")]
        {
            rig.world.advance("20m");
            assert_eq!(rig.pending(u32::from(name == "first"), large()).growth(), ["g 1->2"]);
            let mut notices = rig.join(name, odd.clone()).pass().notices;
            rig.world.advance("16m");
            notices.extend(rig.pass().notices);
            assert!(
                matches!(&notices[..], [it] if it.to_string().contains(difference) && it.to_string().contains(expected)),
                "{notices:?}"
            );
            remove_member(&mut rig, name);
            rig.world.advance("20m");
            rig.world.settings.nodes.max_nodes_total = 1;
            rig.pass();
            rig.world.settings.nodes.max_nodes_total = 0;
        }
        rig.world.advance("24h");
        assert_eq!(rig.growth(), NOTHING);
        assert!(rig.answer().contains("differ from what the group declares"), "{}", rig.answer());

        // Someone mends the group, and adds a node by hand.
        assert_eq!(rig.join("mended", small()).fill("mended").growth(), ["g 2->3"]);
    }
}

#[test]
fn a_correction_outlasts_its_node_but_not_a_change_of_the_group() {
    let with_gpu = small().with("status.allocatable.nvidia/gpu", 1);
    let mut rig = Rig::new([group("g", with_gpu)]);
    rig.pending(1, pod("").with("spec.containers.0.resources.limits.nvidia/gpu", 1)).growth();
    rig.join("n", small()).pass();
    rig.world.advance("15m");
    assert!(rig.answer().contains("they have 0 of nvidia/gpu, not 1"));
    assert_eq!(rig.pass().groups[0].health.unready, 0);
    rig.world.advance("24h");
    empty_the_group(&mut rig);
    assert_eq!(rig.growth(), NOTHING);
    rig.groups[0].shape = "another image".into();
    assert_eq!(rig.growth(), ["g 0->1"]);
}

#[test]
fn any_label_that_a_pod_or_its_volume_needs_is_corrected() {
    for (key, by_volume) in
        [(Node::ZONE, false), ("security-zone", false), ("storage", true), (Node::ZONE, true)]
    {
        let mut rig = Rig::new([group("g", small().labelled(key, "wanted"))]);
        let terms = format!("[{{matchExpressions: [{{key: {key}, operator: In, values: [wanted]}}]}}]");
        rig.bound_claim("data", &format!("{{nodeAffinity: {{required: {{nodeSelectorTerms: {terms}}}}}}}"));
        let selecting = large().with_yaml("spec.nodeSelector", &format!("{{{key}: wanted}}"));
        assert_eq!(
            rig.pending(1, if by_volume { large().mounting("data") } else { selecting }).growth(),
            ["g 0->1"]
        );
        let notices = rig.join("n", small().labelled(key, "other")).pass().notices;
        assert!(notices[0].to_string().contains(&format!("has the label {key}=other")), "{notices:?}");
        rig.world.advance("24h");
        empty_the_group(&mut rig);
        assert_eq!(rig.growth(), NOTHING);
    }
}

#[test]
fn a_zone_that_the_cloud_skips_is_not_ordered_for_until_the_back_off_resets() {
    let mut rig = Rig::new([group("g", small())]);
    rig.groups[0].declared.zones = ["a", "b"].map(|zone| [(Node::ZONE, zone)].into_iter().collect()).into();
    rig.pending(1, large().with_yaml("spec.nodeSelector", &format!("{{{}: a}}", Node::ZONE)));
    for (name, growth) in [("first", "g 0->1"), ("second", "g 1->2")] {
        assert_eq!(rig.growth(), [growth]);
        rig.world.advance("2m");
        rig.join(name, small().in_zone("b"));
    }
    assert_eq!(rig.growth(), NOTHING);
    ["first", "second"].into_iter().for_each(|name| remove_member(&mut rig, name));
    rig.world.advance("179m");
    assert_eq!(rig.growth(), NOTHING);
    rig.world.advance("1m");
    assert_eq!(rig.growth(), ["g 0->1"]);
}

#[test]
fn a_group_of_mixed_types_promises_only_its_fewest_devices() {
    let with_gpus = |count: u32| small().with("status.allocatable.nvidia/gpu", count);
    let using = |count: u32| pod("").with("spec.containers.0.resources.requests.nvidia/gpu", count);
    let mut rig = Rig::new([group("g", with_gpus(1))]);
    rig.groups[0].declared.is_mixed = true;
    rig.join("a", with_gpus(1)).join("b", with_gpus(4)).world.add(using(4).named("busy").running_on("b"));
    assert_eq!(rig.pending(1, using(4)).growth(), NOTHING);
}

#[test]
fn a_larger_group_is_not_advised_while_one_exists() {
    let mut rig = Rig::new([group("small", small()), group("big", tainted(node("", "32", "64Gi")))]);
    let answer = rig.pending(1, pod("").requests("12", "1Gi")).answer();
    assert!(answer.contains("or let the pod use group big, whose nodes are large enough."), "{answer}");
}

#[test]
fn a_group_of_mixed_types_promises_only_its_smallest() {
    let big = || node("", "16", "64Gi");
    for (declared, is_mixed, has_small_node, expected) in [
        (small(), false, true, 0),
        (small(), true, false, 0),
        (small(), false, false, 1),
        (big(), false, true, 1),
    ] {
        let mut rig = Rig::new([group("g", declared)]);
        rig.groups[0].declared.is_mixed = is_mixed;
        if has_small_node {
            rig.join("a", small()).world.advance("1h");
        }
        rig.join("b", big()).world.add(pod("busy").requests("15", "1Gi").running_on("b"));
        assert_eq!(
            rig.pending(1, pod("").requests("12", "1Gi")).growth().len(),
            expected,
            "{is_mixed} {has_small_node}"
        );
    }
}

#[test]
fn a_providers_estimate_holds_until_a_node_of_the_same_type_is_seen() {
    let of_type = || small().labelled(Node::INSTANCE_TYPE, "t3");
    for (has_peer, expected) in [(false, "g 0->4"), (true, "g 0->1")] {
        let mut rig = Rig::new([group("g", of_type())]);
        rig.groups[0].declared.estimated = serde_json::from_str(r#"{"pods": 17}"#).unwrap();
        if has_peer {
            rig.world.add(tainted(of_type().named("peer")));
        }
        assert_eq!(rig.pending(60, pod("").requests("10m", "10Mi")).growth(), [expected]);
    }
}

#[test]
fn a_failed_look_up_or_an_upgrade_keeps_what_was_learnt_and_orders_nothing_blind() {
    let mut rig = Rig::new([group("g", small())]);
    let blind =
        Declared { is_incomplete: true, unreliable: Some("403".into()), ..rig.groups[0].declared.clone() };
    let complete = std::mem::replace(&mut rig.groups[0].declared, blind.clone());
    assert!(rig.pending(1, large()).answer().ends_with("its taints and operating system are unknown: 403."));

    rig.groups[0].declared = complete.clone();
    rig.join("n", tainted(small())).pass();
    empty_the_group(&mut rig);
    for (declared, shape, version_1_shape) in
        [(blind, "unknown", None), (complete.clone(), "", None), (complete, "new", Some(""))]
    {
        let group = &mut rig.groups[0];
        (group.declared, group.shape, group.version_1_shape) =
            (declared, shape.into(), version_1_shape.map(Into::into));
        assert!(rig.answer().starts_with("Taint"), "{shape}");
    }
}

#[test]
fn only_accelerators_count_as_waste() {
    for (device, expected) in [("vpc/pod-eni", "small 0->1"), ("nvidia/gpu", "large 0->1")] {
        let small = small().with(&format!("status.allocatable.{device}"), 9);
        let mut rig = Rig::new([group("large", node("", "64", "256Gi")), group("small", small)]);
        assert_eq!(rig.pending(1, pod("").requests("2", "4Gi")).growth(), [expected]);
    }
}

#[test]
fn a_pods_size_is_not_blamed_while_an_unusable_group_might_fit_it() {
    let mut rig = Rig::new([
        group("small", small()),
        NodeGroup { id: "unread".into(), max: 3, ..NodeGroup::default() },
    ]);
    let answer = rig.pending(1, pod("").requests("8", "1Gi")).answer();
    assert!(
        answer.starts_with("GroupUnusable: group unread might fit it") && !answer.contains("Lower"),
        "{answer}"
    );
    rig.groups[1].declared.capacity = serde_json::from_str(r#"{"cpu": 6}"#).unwrap();
    let answer = rig.answer();
    assert!(answer.starts_with("Insufficient") && answer.contains("Group unread is unusable"), "{answer}");
}

#[test]
fn a_raise_that_is_reverted_before_its_nodes_come_backs_the_group_off() {
    let mut rig = Rig::new([group("pinned", small()), group("other", node("", "64", "256Gi"))]);
    assert_eq!(rig.pending(1, large()).growth(), ["pinned 0->1"]);
    rig.groups[0].target = 0;
    let plan = rig.pass();
    assert_eq!(&*plan.scale_ups[0].group, "other");
    assert!(plan.notices[0].to_string().contains("something else set its size back to 0"));
}

#[test]
fn each_instance_has_its_own_time_to_register() {
    let mut rig = Rig::new([group("g", small())]);
    rig.join("a", small()).fill("a").pending(2, large()).growth();
    rig.groups[0].instances.push(nodeless("dead"));
    rig.pass();
    rig.world.advance("14m");
    rig.groups[0].instances.push(nodeless("young"));
    assert_eq!(rig.pending(1, large()).growth(), ["g 3->4"]);
    rig.world.advance("1m");
    assert_eq!(rig.pass().withdrawals[0].instances, ["dead".into()]);
}

#[test]
fn a_machine_from_a_warm_pool_is_on_its_way_but_a_node_that_was_dead_already_is_not() {
    let mut rig = Rig::new([group("g", small())]);
    let stopped = || small().with("status.conditions.0.status", "Unknown");
    rig.join("a", small())
        .fill("a")
        .join("dead", stopped())
        .world
        .add(stopped().named("warm"))
        .advance("10h");
    assert_eq!(rig.pending(1, large()).growth(), ["g 2->3"]);
    rig.groups[0].instances.push(Instance { node: Some("warm".into()), ..nodeless("warm") });
    rig.world.advance("14m");
    assert!(rig.answer().ends_with("node warm is still not Ready"));
    rig.world.advance("1m");
    assert!(rig.answer().starts_with("TimedOut"));
}

#[test]
fn the_place_of_a_machine_that_is_slow_to_delete_is_not_waited_for() {
    for (is_drained, seconds, expected) in [(true, 10, 0), (true, 60, 1), (false, 10, 1)] {
        let mut rig = Rig::new([group("g", small())]);
        rig.join("x", small().with("spec.unschedulable", true));
        if !is_drained {
            rig.fill("x");
        }
        let deleting = &mut rig.groups[0].instances[0];
        (deleting.terminating, deleting.holds_place_since) =
            (true, Some(rig.world.now - SignedDuration::from_secs(seconds)));
        assert_eq!(rig.pending(1, large()).growth().len(), expected, "{is_drained} {seconds}");
    }
}

#[test]
fn an_order_is_not_taken_back_while_another_machine_could_go_instead() {
    let holds: [(fn(&mut NodeGroup), _); 3] = [
        (
            |group| group.instances[0].goes_first = Some("a is marked".into()),
            "could lose the wrong machine, as a is marked",
        ),
        (|group| group.is_rolling_out = true, "is rolling out"),
        (
            |group| {
                (group.instances[0].terminating, group.instances[0].holds_place_since) =
                    (true, Some(Default::default()))
            },
            "is still being deleted",
        ),
    ];
    for (hold, expected) in holds {
        let mut rig = Rig::new([group("g", small())]);
        rig.join("a", small()).fill("a").pending(1, large()).growth();
        rig.groups[0].instances.push(Instance { failure: Some("quota".into()), ..nodeless("z") });
        let settled = rig.groups[0].clone();
        hold(&mut rig.groups[0]);
        assert_eq!(rig.growth(), NOTHING);
        assert!(rig.pass().notices[0].to_string().contains(expected), "{expected}");
        rig.groups[0] = settled;
        assert_eq!(rig.growth(), ["g 2->1"]);
    }
}

#[test]
fn a_group_whose_machines_never_join_this_cluster_is_neither_grown_nor_shrunk() {
    let mut rig =
        Rig::new([NodeGroup { target: 1, instances: vec![nodeless("theirs")], ..group("g", small()) }]);
    assert_eq!(rig.pending(2, large()).growth(), NOTHING);
    rig.world.advance("15m");
    assert_eq!(rig.growth(), NOTHING);
    assert!(rig.answer().contains("such as theirs, has ever joined this cluster"));
    rig.world.advance("1h");
    rig.groups[0].is_known_ours = true;
    assert_eq!(rig.growth(), ["g 1->3"]);
}
