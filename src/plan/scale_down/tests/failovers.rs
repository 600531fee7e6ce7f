//! Removals that meet a change of leader, a restart of the updater, an unwritable ConfigMap or a stale review.

use super::{drains::replace, *};

const DELAY: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/lb";

fn logs() -> Draft {
    pod("logs").owned_by("DaemonSet", "logs").running_on("a")
}

/// Takes the removal of node `a` through its steps, and stops at `step`.
fn removal_at(step: Step) -> Rig {
    let mut rig = two_nodes("delayAfterTaint: 5s");
    rig.app("web", "100m", &["a", "b"]);
    let events: [fn(&mut Rig); 8] = [
        |_| {},
        |rig| _ = rig.world.advance("5s"),
        |rig| {
            assert_eq!(rig.evictions(), ["web-0"]);
            replace(rig, "web-0");
            rig.world
                .add(member("a").leaving_since(Timestamp::UNIX_EPOCH).with("status.volumesInUse", ["disk"]));
        },
        |rig| _ = rig.world.add(member("a").leaving_since(Timestamp::UNIX_EPOCH)).add(logs()),
        |rig| _ = rig.world.add(member("a").leaving_since(Timestamp::UNIX_EPOCH).annotated(DELAY, "")),
        |rig| {
            rig.world.advance("2m");
            rig.group.unsettled = Some("is rolling out".into());
        },
        |rig| (rig.group.unsettled, rig.provider_answers) = (None, false),
        |rig| rig.provider_answers = true,
    ];
    for (at, event) in events.into_iter().enumerate() {
        event(&mut rig);
        if at == 4 {
            // The pods are older than any taint that this test writes.
            rig.remove_pod("logs");
        }
        rig.pass();
        let stored = &rig.world.cluster.state().removals.under_way["a"];
        assert_eq!(stored.step, stored.steps[at]);
        if stored.step == step {
            break;
        }
    }
    rig
}

#[test]
fn at_every_step_a_new_leader_undoes_or_finishes_a_removal() {
    for step in removal_at(Step::TaintNode).planner.state.removals.under_way["a"].steps.clone() {
        let mut rig = removal_at(step);
        (rig.group.unsettled, rig.provider_answers) = (None, true);
        rig.change_leader();
        assert_eq!(rig.evictions(), [""; 0], "{step:?}");
        let label = rig.labels()[0];
        let expected = match step.undo() {
            Undo::Impossible => ("Removing", true, 1),
            _ => ("RemovalUndone", false, 2),
        };
        assert_eq!((label, rig.is_tainted("a"), rig.group.target), expected, "{step:?}");

        // In both cases node `a` is removed in the end, and no other node is.
        for _ in 0..6 {
            rig.world.advance(if step == Step::DetachVolumes { "5m" } else { "5s" });
            rig.pass();
            rig.evictions().iter().for_each(|name| replace(&mut rig, name));
        }
        assert!(rig.group.target == 1 && rig.removed.iter().all(|it| it == "a"), "{step:?}");
    }
}

#[test]
fn a_drain_goes_on_after_a_restart_of_the_updater() {
    let mut rig = removal_at(Step::DrainNode);
    // The updater stops before it carries out its plan, and the planner outlives the updater.
    drop(rig.planner.step(rig.world.inputs(&rig.facts), Task::UpdatePods(PodScope::AllPods)));
    rig.world.advance("1m");
    assert_eq!((rig.labels()[0], rig.evictions()), ("Draining", vec!["web-0".to_owned()]));
}

#[test]
fn while_the_state_cannot_be_saved_no_node_is_tainted_or_deleted_and_each_says_why() {
    let mut rig = two_nodes("");
    rig.can_save = false;
    assert!(rig.pass().marks.is_empty());
    assert_eq!([rig.labels()[0], rig.labels()[0]], ["RemovalUndone", "StateNotSaved"]);
    assert!(
        rig.message("a").ends_with("plimsoll-state cannot be written: it is too long")
            && !rig.is_tainted("a")
    );

    let mut rig = removal_at(Step::AwaitGroup);
    (rig.group.unsettled, rig.can_save) = (None, false);
    assert!(rig.pass().deletions.is_empty());
    rig.can_save = true;
    assert_eq!(rig.pass().deletions.len(), 1);
}

#[test]
fn a_stale_review_removes_no_node_that_is_needed_again() {
    let mut rig = two_nodes("");
    let review = rig.review();
    rig.app("web", "1500m", &["a"]);
    let message = rig.pass_after(&review).verdicts["a"].decision.to_string();
    assert!(message.ends_with("room has yet to be found for its new pod shop/web-0") && !rig.is_tainted("a"));

    let mut rig = removal_at(Step::AwaitGroup);
    rig.group.unsettled = None;
    let review = rig.review();
    rig.world.add(pod("new").requests("2", "1Gi").unschedulable());
    assert_eq!(rig.planner.scale_up(&rig.world, std::slice::from_mut(&mut rig.group)).scale_ups, []);
    assert_eq!(
        rig.pass_after(&review).verdicts["a"].decision,
        NodeDecision::Goes(RemovalStatus::MayBeNeeded)
    );
    assert_eq!((rig.labels()[0], rig.removed.len()), ("RemovalUndone", 0));
}

#[test]
fn an_eviction_that_never_landed_does_not_make_its_node_look_empty() {
    let mut rig = removal_at(Step::DrainNode);
    assert_eq!(rig.evictions(), ["web-0"]);
    for _ in 0..6 {
        rig.world.advance("30s");
        assert_eq!(rig.labels()[0], "Draining");
    }
}

#[test]
fn a_failed_save_only_delays_the_eviction_of_the_last_pods() {
    let mut rig = removal_at(Step::DrainNode);
    rig.world.add(logs());
    assert_eq!(rig.evictions(), ["web-0"]);
    replace(&mut rig, "web-0");
    let last_pods = [false, false, true, true].map(|can_save| {
        rig.can_save = can_save;
        rig.pass().last_pods.len()
    });
    assert_eq!(last_pods, [0, 0, 1, 0]);
}

#[test]
fn a_node_whose_machine_may_be_going_stays_cordoned_while_its_provider_is_down() {
    for step in [Step::RemoveMachine, Step::AwaitDeletion] {
        let mut rig = removal_at(step);
        rig.can_list = false;
        rig.world.advance("1h");
        assert!(rig.labels()[0] == "Removing" && rig.is_tainted("a"), "{step:?}");
    }
}

#[test]
fn evictions_that_are_still_queued_are_dropped_when_the_removal_is_undone() {
    let mut rig = removal_at(Step::DrainNode);
    let task = Task::UpdatePods(PodScope::AllPods);
    let [mut taken_before, mut taken_after] =
        [(); 2].map(|()| rig.planner.step(rig.world.inputs(&rig.facts), task).pod_effects);
    assert!(rig.planner.next_pod_effect(&mut taken_before, &rig.world.settings, rig.world.now).is_some());
    rig.world.add(pod("new").requests("2", "1Gi").unschedulable());
    assert_eq!(rig.labels()[0], "RemovalUndone");
    assert!(rig.planner.next_pod_effect(&mut taken_after, &rig.world.settings, rig.world.now).is_none());
}
