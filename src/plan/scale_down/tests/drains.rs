//! A removal from its taint to its end, or its undoing.

use super::*;

/// Two of `web`'s three pods are on `a`, which has just been tainted.
pub fn begun(rules: &str) -> Yard {
    let mut yard = two_nodes(rules);
    yard.app("web", "100m", &["a", "a", "b"]);
    assert_eq!(yard.labels()[0], "Draining");
    yard
}

pub fn replace(yard: &mut Yard, name: &str) {
    yard.forget_pod(name);
    yard.world.add(
        small()
            .named(&format!("{name}-next"))
            .with("metadata.labels.app", "web")
            .owned_by("ReplicaSet", "web-1")
            .running_on("b"),
    );
}

#[test]
fn pods_go_within_their_budget_after_the_taint_and_the_machine_only_once_they_have() {
    let mut yard = begun("delayAfterTaint: 5s");
    yard.world.add(pod("logs").owned_by("DaemonSet", "logs").running_on("a"));
    assert_eq!(yard.evictions(), [""; 0]);
    yard.world.advance("5s");
    assert_eq!((yard.evictions(), yard.evictions()), (vec!["web-0".to_owned()], vec![]));
    assert!(
        yard.words("a")
            .contains("1 pod left to evict; pod shop/web-1 cannot move yet: it waits its turn: 2 of 3")
    );
    replace(&mut yard, "web-0");
    assert_eq!(yard.evictions(), ["web-1"]);

    let stopping = small().named("web-1").owned_by("ReplicaSet", "web-1").running_on("a");
    yard.world.add(stopping.with("metadata.deletionTimestamp", "2026-01-01T11:30:00Z")).advance("25m");
    assert!(yard.words("a").ends_with("pod shop/web-1 is stopping, and has until 2026-01-01T11:30:00Z"));
    replace(&mut yard, "web-1");
    let review = yard.pass();
    assert_eq!((&*review.last_pods[0].key.name, review.deletions.len()), ("logs", 0));
    (0..3).for_each(|_| _ = yard.pass());
    assert_eq!((&yard.removed[..], yard.group.target), (&["a".to_owned()][..], 1));
    assert!(yard.is_tainted("a"));
}

#[test]
fn a_drain_and_the_updater_spend_one_budget_and_one_cap() {
    let mut yard = begun("");
    yard.world.add(vpa("web").recommends("app", "200m", "250Mi"));
    assert_eq!(yard.evictions(), ["web-0"]);
    let verdicts = yard.planner.update_all(&yard.world, &yard.facts, |_| Outcome::Done);
    assert_eq!(
        verdicts.iter().map(|it| it.decision.as_ref().unwrap_err().label()).collect::<Vec<_>>(),
        ["Budget"; 2]
    );

    let mut yard = two_nodes("");
    yard.app("x", "100m", &["a"])
        .app("y", "200m", &["a"])
        .configure("", "updater: {maxDisruptions: 1}")
        .pass();
    assert_eq!((yard.evictions(), yard.evictions()), (vec!["y-0".to_owned()], vec![]));
    yard.forget_pod("y-0");
    yard.planner = Planner::new(&yard.world.cluster, Timestamp::MIN);
    assert_eq!(yard.evictions(), [""; 0], "a restart does not bring y back");
}

#[test]
fn a_blocked_drain_moves_no_other_pod_and_is_undone_with_a_growing_pause() {
    let mut yard = begun("");
    for (pause, until) in [("5m", "11:07"), ("10m", "11:19")] {
        yard.app("db", "50m", &["a"]).world.add(pdb("db", 0, 1));
        assert_eq!((yard.evictions(), yard.labels()[0]), (vec![], "Draining"));
        yard.pass();
        yard.world.advance("2m");
        let words = yard.words("a");
        assert!(
            words.contains(until)
                && words
                    .contains("no progress for 2m, as pod shop/db-0 cannot move: the PodDisruptionBudget db"),
            "{words}"
        );
        yard.forget_pod("db-0");
        assert!(!yard.is_tainted("a") && yard.labels()[0] == "RemovalFailed");
        yard.world.advance(pause);
        assert_eq!(yard.labels()[0], "Draining");
    }
}

#[test]
fn no_pod_is_evicted_whose_place_has_gone_or_whose_size_is_unknown() {
    let mut yard = begun("");
    yard.world.add(pod("newcomer").requests("850m", "1Gi").running_on("b"));
    assert_eq!(yard.evictions(), [""; 0]);
    assert!(yard.words("a").ends_with("no other node has room that its replacement is sure to get"));

    let mut yard = begun("");
    yard.world.add(vpa("web").recommends("app", "100m", "250Mi"));
    yard.facts.webhook = WebhookProbe::Failed("no route".into());
    assert_eq!(yard.evictions(), [""; 0]);
}

#[test]
fn a_drain_is_undone_as_soon_as_it_is_no_longer_wanted() {
    type Change = fn(&mut Yard);
    let changes: [(Change, _); 7] = [
        (|yard| (yard.group.target, _) = (1, yard.group.instances.remove(0)), "it has left group g"),
        (Yard::change_leader, "a change of leader"),
        (|yard| _ = yard.configure("enabled: false", ""), "was turned off"),
        (|yard| _ = yard.configure("", "dryRun: true"), "dryRun"),
        (|yard| yard.group.min = 2, "below its minimum size (2)"),
        (|yard| yard.group.id = "other".into(), "group g can no longer be scaled"),
        (
            |yard| _ = yard.world.add(pod("new").requests("2", "1Gi").unschedulable()),
            "needed by the pending pod shop/new",
        ),
    ];
    for (change, expected) in changes {
        let mut yard = begun("");
        change(&mut yard);
        let World { cluster, settings, now } = &yard.world;
        let groups = NodeGroups { usable: vec![yard.group.clone()], ..NodeGroups::default() };
        assert_eq!(scale_up::plan(cluster, settings, &groups, *now).scale_ups, []);
        let words = yard.pass().undone[0].1.to_string();
        assert!(words.contains(expected) && !yard.is_tainted("a"), "{words}");
        assert_eq!(yard.evictions(), [""; 0]);
    }
}

#[test]
fn only_our_own_marks_are_undone_and_not_once_the_provider_may_have_been_asked() {
    let mut yard = Yard::new(&["a", "b"], "enabled: false");
    let marked = |name| member(name).leaving_since(Timestamp::UNIX_EPOCH);
    yard.world.add(marked("a")).add(marked("b").with("metadata.annotations", json!({})));
    yard.pass();
    assert!(!yard.is_tainted("a") && yard.is_tainted("b"));
    assert_eq!(yard.configure("", "").labels(), ["Draining", "LeavingOtherwise"]);

    // The provider accepts, and lowers the target long before the machine goes.
    yard.pass();
    yard.group.instances[0].terminating = false;
    yard.world.advance("1h");
    yard.change_leader();
    assert_eq!((yard.labels()[0], yard.removed.len()), ("Removing", 1));
    assert!(yard.words("a").contains("lowered over 5m ago"));
    yard.group.target = 2;
    assert!(yard.words("a").ends_with("its provider had not removed it after 5m") && !yard.is_tainted("a"));
}

#[test]
fn an_annotation_delays_the_deletion_and_a_later_node_of_the_same_name_is_spared() {
    let mut yard = two_nodes("");
    yard.pass();
    let delay = "delay-deletion.cluster-autoscaler.kubernetes.io/lb";
    yard.world.add(member("a").leaving_since(Timestamp::UNIX_EPOCH).annotated(delay, ""));
    assert!(yard.words("a").starts_with(&format!("it has been drained, but it has the annotation {delay}")));
    yard.world.advance("2m");
    yard.pass();
    assert_eq!(yard.removed, ["a"]);
    yard.world.add(member("a").with("metadata.uid", "another"));
    assert!(yard.pass().marks.is_empty());
}

#[test]
fn a_pod_that_turns_up_just_as_the_node_has_emptied_still_gets_it() {
    let mut yard = two_nodes("");
    yard.pass();
    yard.world.add(pod("new").requests("2", "1Gi").unschedulable());
    assert_eq!((yard.labels()[0], yard.removed.len()), ("RemovalUndone", 0));
}

#[test]
fn a_replacement_that_comes_back_ends_the_drain() {
    let mut yard = begun("");
    let created = yard.world.advance("10s").now;
    yard.world.add(small().named("again").with("metadata.creationTimestamp", created).running_on("a"));
    assert!(yard.words("a").ends_with("pod shop/again was put on it in spite of its taint"));
}

#[test]
fn a_node_that_waits_its_turn_with_the_provider_can_still_be_saved() {
    let mut yard = Yard::new(&["a", "b"], "");
    yard.pass();
    assert_eq!(yard.words("b"), "it has been drained, but its provider is asked for one node at a time");
    yard.configure("enabled: false", "").pass();
    assert!(yard.removed == ["a"] && !yard.is_tainted("b"));
}

#[test]
fn only_the_machine_that_the_provider_would_choose_anyway_can_go() {
    let mut yard = Yard::new(&["a", "b"], "");
    yard.group.instances[1].goes_first = Some("b has failed".into());
    assert_eq!(yard.labels(), ["GroupUnsettled", "Draining"]);
}

#[test]
fn a_drain_evicts_one_pod_of_an_ordered_stateful_set_at_a_time() {
    for (policy, expected) in [("OrderedReady", &["db-0"][..]), ("Parallel", &["db-0", "db-2"])] {
        let mut yard = two_nodes("");
        let set = object("apps/v1", "StatefulSet", "db").with("spec.replicas", 4);
        yard.world.add(set.with("spec.podManagementPolicy", policy));
        for (ordinal, node) in ["a", "b", "a", "b"].into_iter().enumerate() {
            yard.world
                .add(small().named(&format!("db-{ordinal}")).owned_by("StatefulSet", "db").running_on(node));
        }
        yard.pass();
        assert_eq!(yard.evictions(), expected);
        assert_eq!(yard.evictions(), [""; 0]);
    }
}
