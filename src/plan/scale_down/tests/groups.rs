//! What a node's group, its volumes and other people's drains have to say about its removal.

use super::{drains::started_drain, *};

#[test]
fn a_provider_that_could_lose_another_machine_or_protects_this_one_keeps_the_node() {
    let changes: [(fn(&mut NodeGroup), _); 2] = [
        (|group| group.instances[0].is_protected = true, "its instance is protected from scale-in"),
        (|group| group.cannot_shrink = Some("rebalances".into()), "group g rebalances"),
    ];
    for (change, expected) in changes {
        let mut rig = started_drain("");
        change(&mut rig.group);
        assert_eq!(rig.message("a"), format!("its removal was undone: {expected}"));
        assert_eq!(rig.message("a"), expected);
    }
}

#[test]
fn a_volume_that_is_never_detached_keeps_its_machine_for_the_stated_time() {
    let mut rig = two_nodes("");
    let spec = json!({"nodeName": "a", "source": {"persistentVolumeName": "data"}});
    rig.world.add(
        object("storage.k8s.io/v1", "VolumeAttachment", "x")
            .with("metadata.namespace", "")
            .with("spec", spec),
    );
    let with_claim = "[{persistentVolumeClaim: {claimName: cache}}]";
    rig.world
        .add(pod("batch").with("spec.priority", -100).with_yaml("spec.volumes", with_claim).running_on("a"));
    rig.world.add(
        pod("csi")
            .annotated("cluster-autoscaler.kubernetes.io/enable-ds-eviction", "true")
            .owned_by("DaemonSet", "csi")
            .running_on("a"),
    );
    let mut last_pods_after = |delay| {
        rig.world.advance(delay);
        Vec::from_iter(rig.pass().last_pods.iter().map(|pod| pod.key.name.to_string())).concat()
    };
    assert_eq!(["0s", "0s", "299s", "1s"].map(&mut last_pods_after), ["", "batch", "", "csi"]);
}

#[test]
fn the_pods_of_a_node_that_someone_else_drains_get_their_room_first() {
    let drained_by_others: [fn(&mut Rig); 4] = [
        |rig| (rig.group.instances[1].terminating, rig.group.target) = (true, 1),
        |rig| _ = rig.world.add(member("b").with("spec.unschedulable", true)),
        |rig| {
            _ = rig.world.add(
                member("b").with_yaml("spec.taints", "[{key: karpenter.sh/disrupted, effect: NoSchedule}]"),
            )
        },
        |rig| _ = rig.world.add(member("b").with("status.conditions.0.status", "Unknown")),
    ];
    for (drain, has_begun) in drained_by_others.into_iter().flat_map(|drain| [(drain, false), (drain, true)])
    {
        let mut rig = two_nodes("");
        if has_begun {
            rig.pass();
        }
        drain(&mut rig);
        assert!(rig.message("a").contains("needed by pod shop/big-0, whose node b"), "{}", rig.message("a"));
        assert!(rig.removed.is_empty());
    }
}

#[test]
fn machines_that_the_provider_would_choose_first_go_in_one_request() {
    let mut rig = Rig::new(&["a", "b", "c"], "");
    rig.app("big", "3", &["c"]).group.instances[..2]
        .iter_mut()
        .for_each(|it| it.goes_first = Some("it is dead".into()));
    let requests: Vec<_> =
        (0..5).flat_map(|_| rig.pass().deletions).map(|it| (it.instances.len(), it.to)).collect();
    assert_eq!(requests, [(2, 1)]);
}

#[test]
fn a_failure_or_dead_nodes_in_another_group_hold_up_no_removal() {
    for (group, expected) in [("g", "CoolDown"), ("other", "Draining")] {
        let mut rig = two_nodes("delayAfterFailure: 3m");
        let cool_downs = &mut rig.planner.state.removals.cool_downs;
        (cool_downs.last_failed, cool_downs.failed_group) = (Some(rig.world.now), Some(group.into()));
        assert_eq!(rig.labels()[0], expected);
    }

    let (mut rig, dead) = (two_nodes(""), ["w", "x", "y", "z"]);
    dead.iter()
        .for_each(|name| _ = rig.world.add(member(name).with("status.conditions.0.status", "Unknown")));
    let instances =
        dead.map(|name| Instance { id: name.into(), node: Some(name.into()), ..Instance::default() });
    let mut groups = [
        rig.group.clone(),
        NodeGroup { id: "other".into(), target: 4, instances: instances.into(), ..rig.group.clone() },
    ];
    assert!(!rig.planner.scale_up(&rig.world, &mut groups).health.is_healthy);
    let review =
        rig.planner.reviewer(&rig.world.cluster, &rig.listing(), rig.world.now).review(&rig.world.settings);
    assert_eq!(rig.pass_after(&review).verdicts["a"].decision.label(), "Draining");
}

#[test]
fn a_node_that_its_group_cannot_lose_now_takes_no_room_from_another_groups_drain() {
    let troubles: [fn(&mut NodeGroup); 2] = [
        |group| group.target += 1,
        |group| {
            group.instances.push(Instance {
                id: "x".into(),
                goes_first: Some("x is marked".into()),
                ..Instance::default()
            });
            group.target += 1;
        },
    ];
    for trouble in troubles {
        let mut rig = Rig::new(&["a", "b"], "");
        rig.app("web", "1", &["a"]).app("db", "1500m", &["b"]);
        let instances = rig.group.instances.split_off(1);
        rig.group.target = 1;
        let mut groups =
            [rig.group.clone(), NodeGroup { id: "other".into(), instances, ..rig.group.clone() }];
        trouble(&mut groups[0]);
        rig.planner.scale_up(&rig.world, &mut groups);
        let review = rig
            .planner
            .reviewer(&rig.world.cluster, &listing_of(&groups), rig.world.now)
            .review(&rig.world.settings);
        let unneeded = review.findings.iter().filter(|(_, finding)| finding.is_ok());
        assert_eq!(Vec::from_iter(unneeded.map(|(node, _)| &*node.name)), ["b"]);
    }
}

#[test]
fn a_group_whose_removals_are_reverted_twice_is_left_alone() {
    let mut rig = two_nodes("");
    for name in ["c", "d"] {
        (0..3).for_each(|_| _ = rig.pass());
        let gone =
            rig.group.instances.pop_if(|it| it.terminating).unwrap_or_else(|| rig.group.instances.remove(0));
        rig.world.cluster.remove(Kind::Node, &Key::global(&gone.id));
        rig.group.instances.push(Instance {
            id: name.into(),
            node: Some(name.into()),
            ..Instance::default()
        });
        rig.group.target = 2;
        rig.world.add(member(name));
    }
    assert!(rig.message("d").starts_with("something else keeps setting the size of group g back"));
    rig.world.advance("3h");
    assert_eq!(rig.labels()[1], "Draining");
}
