//! Removals from the taint to the deletion of the node, and removals that are undone.

use super::*;

/// Two of `web`'s three pods are on `a`, which has just been tainted.
pub fn started_drain(rules: &str) -> Rig {
    let mut rig = two_nodes(rules);
    rig.app("web", "100m", &["a", "a", "b"]);
    assert_eq!(rig.labels()[0], "Draining");
    rig
}

pub fn replace(rig: &mut Rig, name: &str) {
    rig.remove_pod(name);
    rig.world.add(
        small()
            .named(&format!("{name}-next"))
            .with("metadata.labels.app", "web")
            .owned_by("ReplicaSet", "web-1")
            .running_on("b"),
    );
}

#[test]
fn a_drain_taints_then_evicts_within_the_budget_then_deletes_the_machine() {
    let mut rig = started_drain("delayAfterTaint: 5s");
    rig.world.add(pod("logs").owned_by("DaemonSet", "logs").running_on("a"));
    assert_eq!(rig.evictions(), [""; 0]);
    rig.world.advance("5s");
    assert_eq!((rig.evictions(), rig.evictions()), (vec!["web-0".to_owned()], vec![]));
    assert!(
        rig.message("a")
            .contains("1 pod left to evict; pod shop/web-1 cannot move yet: it waits its turn: 2 of 3")
    );
    replace(&mut rig, "web-0");
    assert_eq!(rig.evictions(), ["web-1"]);

    let stopping = small().named("web-1").owned_by("ReplicaSet", "web-1").running_on("a");
    rig.world.add(stopping.with("metadata.deletionTimestamp", "2026-01-01T11:30:00Z")).advance("25m");
    assert!(rig.message("a").ends_with("pod shop/web-1 is stopping, and has until 2026-01-01T11:30:00Z"));
    replace(&mut rig, "web-1");
    let pass = rig.pass();
    assert_eq!((&*pass.last_pods[0].key.name, pass.deletions.len()), ("logs", 0));
    (0..3).for_each(|_| _ = rig.pass());
    assert_eq!((&rig.removed[..], rig.group.target), (&["a".to_owned()][..], 1));
    assert!(rig.is_tainted("a"));
}

#[test]
fn a_drain_and_the_updater_spend_one_budget_and_one_cap() {
    let mut rig = started_drain("");
    rig.world.add(vpa("web").recommends("app", "200m", "250Mi"));
    assert_eq!(rig.evictions(), ["web-0"]);
    let verdicts = rig.planner.update_all(&rig.world, &rig.facts, |_| Outcome::Done);
    assert_eq!(
        verdicts.iter().map(|it| it.decision.as_ref().unwrap_err().label()).collect::<Vec<_>>(),
        ["Budget"; 2]
    );

    let mut rig = two_nodes("");
    rig.app("x", "100m", &["a"])
        .app("y", "200m", &["a"])
        .configure("", "updater: {maxDisruptions: 1}")
        .pass();
    assert_eq!((rig.evictions(), rig.evictions()), (vec!["y-0".to_owned()], vec![]));
    rig.remove_pod("y-0");
    rig.planner = Planner::new(&rig.world.cluster);
    assert_eq!(rig.evictions(), [""; 0], "a restart does not bring y back");
}

#[test]
fn a_blocked_drain_moves_no_other_pod_and_is_undone_with_a_growing_pause() {
    let mut rig = started_drain("");
    for (pause, until) in [("5m", "11:07"), ("10m", "11:19")] {
        rig.app("db", "50m", &["a"]).world.add(pdb("db", 0, 1));
        assert_eq!((rig.evictions(), rig.labels()[0]), (vec![], "Draining"));
        rig.pass();
        rig.world.advance("2m");
        let message = rig.message("a");
        assert!(
            message.contains(until)
                && message
                    .contains("no progress for 2m: pod shop/db-0 cannot move: the PodDisruptionBudget db"),
            "{message}"
        );
        rig.remove_pod("db-0");
        assert!(!rig.is_tainted("a") && rig.labels()[0] == "RemovalFailed");
        rig.world.advance(pause);
        assert_eq!(rig.labels()[0], "Draining");
    }
}

#[test]
fn no_pod_is_evicted_if_its_replacement_has_no_room_or_an_unknown_size() {
    let mut rig = started_drain("");
    rig.world.add(pod("newcomer").requests("850m", "1Gi").running_on("b"));
    assert_eq!(rig.evictions(), [""; 0]);
    assert!(rig.message("a").ends_with("no other node is sure to have room for its replacement"));

    let mut rig = started_drain("");
    rig.world.add(vpa("web").recommends("app", "100m", "250Mi"));
    rig.facts.webhook = WebhookProbe::Failed("no route".into());
    assert_eq!(rig.evictions(), [""; 0]);
}

#[test]
fn a_drain_is_undone_as_soon_as_it_is_no_longer_wanted() {
    type Change = fn(&mut Rig);
    let changes: [(Change, _); 7] = [
        (|rig| (rig.group.target, _) = (1, rig.group.instances.remove(0)), "it has left group g"),
        (Rig::change_leader, "a change of leader"),
        (|rig| _ = rig.configure("enabled: false", ""), "was turned off"),
        (|rig| _ = rig.configure("", "dryRun: true"), "dryRun"),
        (|rig| rig.group.min = 2, "below its minimum size (2)"),
        (|rig| rig.group.id = "other".into(), "group g is no longer listed or usable"),
        (
            |rig| _ = rig.world.add(pod("new").requests("2", "1Gi").unschedulable()),
            "needed by the pending pod shop/new",
        ),
    ];
    for (change, expected) in changes {
        let mut rig = started_drain("");
        change(&mut rig);
        let World { cluster, settings, now } = &rig.world;
        let groups = NodeGroups { usable: vec![rig.group.clone()], ..NodeGroups::default() };
        assert_eq!(scale_up::plan(cluster, settings, &groups, *now).scale_ups, []);
        let message = rig.pass().ended_early[0].1.to_string();
        assert!(message.contains(expected) && !rig.is_tainted("a"), "{message}");
        assert_eq!(rig.evictions(), [""; 0]);
    }
}

#[test]
fn only_our_own_marks_are_undone_and_not_once_the_provider_may_have_been_asked() {
    let mut rig = Rig::new(&["a", "b"], "enabled: false");
    let marked = |name| member(name).leaving_since(Timestamp::UNIX_EPOCH);
    rig.world.add(marked("a")).add(marked("b").with("metadata.annotations", json!({})));
    rig.pass();
    assert!(!rig.is_tainted("a") && rig.is_tainted("b"));
    assert_eq!(rig.configure("", "").labels(), ["Draining", "LeavingOtherwise"]);

    // The provider accepts the removal, and lowers the target long before it deletes the machine.
    rig.pass();
    rig.group.instances[0].terminating = false;
    rig.world.advance("1h");
    rig.change_leader();
    assert_eq!((rig.labels()[0], rig.removed.len()), ("Removing", 1));
    assert!(rig.message("a").contains("lowered over 5m ago"));
    rig.group.target = 2;
    assert!(rig.message("a").ends_with("its provider had not removed it after 5m") && !rig.is_tainted("a"));
}

#[test]
fn an_annotation_delays_the_deletion_and_a_later_node_of_the_same_name_is_spared() {
    let mut rig = two_nodes("");
    rig.pass();
    let delay = "delay-deletion.cluster-autoscaler.kubernetes.io/lb";
    rig.world.add(member("a").leaving_since(Timestamp::UNIX_EPOCH).annotated(delay, ""));
    assert!(rig.message("a").starts_with(&format!("it has been drained, but it has the annotation {delay}")));
    rig.world.advance("2m");
    rig.pass();
    assert_eq!(rig.removed, ["a"]);
    rig.world.add(member("a").with("metadata.uid", "another"));
    assert!(rig.pass().marks.is_empty());
}

#[test]
fn a_new_pending_pod_undoes_the_removal_of_a_drained_node() {
    let mut rig = two_nodes("");
    rig.pass();
    rig.world.add(pod("new").requests("2", "1Gi").unschedulable());
    assert_eq!((rig.labels()[0], rig.removed.len()), ("RemovalUndone", 0));
}

#[test]
fn a_pod_scheduled_onto_the_tainted_node_ends_the_drain() {
    let mut rig = started_drain("");
    let created = rig.world.advance("10s").now;
    rig.world.add(small().named("again").with("metadata.creationTimestamp", created).running_on("a"));
    assert!(rig.message("a").ends_with("pod shop/again was scheduled on it after it was tainted"));
}

#[test]
fn a_removal_that_is_queued_for_the_provider_can_still_be_undone() {
    let mut rig = Rig::new(&["a", "b"], "");
    rig.pass();
    assert_eq!(rig.message("b"), "it has been drained, but another node of its group is being removed first");
    rig.configure("enabled: false", "").pass();
    assert!(rig.removed == ["a"] && !rig.is_tainted("b"));
}

#[test]
fn only_the_machine_that_the_provider_would_choose_anyway_can_go() {
    let mut rig = Rig::new(&["a", "b"], "");
    rig.group.instances[1].goes_first = Some("b has failed".into());
    assert_eq!(rig.labels(), ["GroupUnsettled", "Draining"]);
}

#[test]
fn a_drain_evicts_one_pod_of_an_ordered_stateful_set_at_a_time() {
    for (policy, expected) in [("OrderedReady", &["db-0"][..]), ("Parallel", &["db-0", "db-2"])] {
        let mut rig = two_nodes("");
        let set = object("apps/v1", "StatefulSet", "db").with("spec.replicas", 4);
        rig.world.add(set.with("spec.podManagementPolicy", policy));
        for (ordinal, node) in ["a", "b", "a", "b"].into_iter().enumerate() {
            rig.world
                .add(small().named(&format!("db-{ordinal}")).owned_by("StatefulSet", "db").running_on(node));
        }
        rig.pass();
        assert_eq!(rig.evictions(), expected);
        assert_eq!(rig.evictions(), [""; 0]);
    }
}

#[test]
fn ordinary_waiting_does_not_use_up_the_time_that_a_blocked_eviction_gets() {
    let mut rig = started_drain("");
    assert_eq!(rig.evictions(), ["web-0"]);
    rig.remove_pod("web-0");
    rig.pass();
    rig.world.advance("3m");
    rig.app("db", "50m", &["a"]).world.add(pdb("db", 0, 1));
    let labels = ["0s", "119s", "1s"].map(|delay| {
        rig.world.advance(delay);
        assert_eq!(rig.evictions(), [""; 0]);
        rig.labels()[0]
    });
    assert_eq!(labels, ["Draining", "Draining", "RemovalFailed"]);
}

#[test]
fn a_window_that_closes_during_a_drain_undoes_the_removal_without_a_failure() {
    let mut rig = started_drain("");
    rig.configure("", "updater: {windows: [{from: '10:00', to: '11:01'}]}").world.advance("1m");
    assert_eq!(rig.evictions(), [""; 0]);
    assert_eq!([rig.labels()[0], rig.labels()[0]], ["RemovalUndone", "OutsideWindow"]);
}
