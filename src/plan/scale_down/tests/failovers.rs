//! A removal whose leader, updater, ConfigMap or review lets it down.

use super::{drains::replace, *};

const DELAY: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/lb";

/// Takes the removal of `a` through each of its steps, and stops at this one.
fn removal_at(step: Step) -> Yard {
    let mut yard = two_nodes("delayAfterTaint: 5s");
    yard.app("web", "100m", &["a", "b"]).world.add(pod("logs").owned_by("DaemonSet", "logs").running_on("a"));
    let events: [fn(&mut Yard); 7] = [
        |_| {},
        |yard| _ = yard.world.advance("5s"),
        |yard| {
            assert_eq!(yard.evictions(), ["web-0"]);
            replace(yard, "web-0");
        },
        |yard| _ = yard.world.add(member("a").leaving_since(Timestamp::UNIX_EPOCH).annotated(DELAY, "")),
        |yard| {
            yard.world.advance("2m");
            yard.group.unsettled = Some("is rolling out".into());
        },
        |yard| (yard.group.unsettled, yard.provider_answers) = (None, false),
        |yard| yard.provider_answers = true,
    ];
    for (at, event) in events.into_iter().enumerate() {
        event(&mut yard);
        if at == 3 {
            // The pods are older than any taint that this test writes.
            yard.forget_pod("logs");
        }
        yard.pass();
        let stored = &yard.world.cluster.state().removals.under_way["a"];
        assert_eq!(stored.step, stored.steps[at]);
        if stored.step == step {
            break;
        }
    }
    yard
}

#[test]
fn at_every_step_a_new_leader_undoes_a_removal_or_sees_it_through() {
    for step in removal_at(Step::TaintNode).planner.state.removals.under_way["a"].steps.clone() {
        let mut yard = removal_at(step);
        (yard.group.unsettled, yard.provider_answers) = (None, true);
        yard.change_leader();
        assert_eq!(yard.evictions(), [""; 0], "{step:?}");
        let label = yard.labels()[0];
        let expected = match step.undo() {
            Undo::Impossible => ("Removing", true, 1),
            _ => ("RemovalUndone", false, 2),
        };
        assert_eq!((label, yard.is_tainted("a"), yard.group.target), expected, "{step:?}");

        // Either way the node goes in the end, and no other does.
        for _ in 0..6 {
            yard.world.advance("5s");
            yard.pass();
            yard.evictions().iter().for_each(|name| replace(&mut yard, name));
        }
        assert!(yard.group.target == 1 && yard.removed.iter().all(|it| it == "a"), "{step:?}");
    }
}

#[test]
fn a_drain_goes_on_after_a_restart_of_the_updater() {
    let mut yard = removal_at(Step::DrainNode);
    // The updater ends with its plan in hand, and the planner outlives it.
    drop(yard.planner.step(yard.world.inputs(&yard.facts), Task::UpdatePods(PodScope::AllPods)));
    yard.world.advance("1m");
    assert_eq!((yard.labels()[0], yard.evictions()), ("Draining", vec!["web-0".to_owned()]));
}

#[test]
fn while_the_state_cannot_be_saved_no_node_is_tainted_or_deleted_and_each_says_why() {
    let mut yard = two_nodes("");
    yard.can_save = false;
    assert!(yard.pass().marks.is_empty());
    assert_eq!([yard.labels()[0], yard.labels()[0]], ["RemovalUndone", "StateNotSaved"]);
    assert!(
        yard.words("a").ends_with("plimsoll-state cannot be written: it is too long")
            && !yard.is_tainted("a")
    );

    let mut yard = removal_at(Step::AwaitGroup);
    (yard.group.unsettled, yard.can_save) = (None, false);
    assert!(yard.pass().deletions.is_empty());
    yard.can_save = true;
    assert_eq!(yard.pass().deletions.len(), 1);
}

#[test]
fn a_slow_review_removes_no_node_that_has_come_to_be_needed() {
    let mut yard = two_nodes("");
    let review = yard.review();
    yard.app("web", "1500m", &["a"]);
    let words = yard.pass_after(&review).verdicts["a"].decision.to_string();
    assert!(words.ends_with("room has yet to be found for its new pod shop/web-0") && !yard.is_tainted("a"));

    let mut yard = removal_at(Step::AwaitGroup);
    yard.group.unsettled = None;
    let review = yard.review();
    yard.world.add(pod("new").requests("2", "1Gi").unschedulable());
    assert_eq!(yard.planner.scale_up(&yard.world, std::slice::from_mut(&mut yard.group)).scale_ups, []);
    assert_eq!(
        yard.pass_after(&review).verdicts["a"].decision,
        NodeDecision::Goes(RemovalStatus::MayBeNeeded)
    );
    assert_eq!((yard.labels()[0], yard.removed.len()), ("RemovalUndone", 0));
}

#[test]
fn an_eviction_that_never_landed_does_not_make_its_node_look_empty() {
    let mut yard = removal_at(Step::DrainNode);
    assert_eq!(yard.evictions(), ["web-0"]);
    for _ in 0..6 {
        yard.world.advance("30s");
        assert_eq!(yard.labels()[0], "Draining");
    }
}
