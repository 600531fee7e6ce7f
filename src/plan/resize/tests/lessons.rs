use super::*;
use crate::{plan::PodEffect, sizing::Sizer, state::PauseReason};

fn replace(world: &mut World, cpu: &str) {
    world.add(replica("web-0", cpu).with("metadata.uid", world.now.to_string() + cpu));
}

#[test]
fn one_pod_goes_first_and_the_rest_follow_its_success() {
    let mut world = web(4, starved());
    let planner = &mut planner_of(&world);
    assert_eq!(next(&world, planner), ["evict", "FirstOutcome", "FirstOutcome", "FirstOutcome"]);
    assert_eq!(next(&world, planner), ["FirstOutcome"; 3]);
    replace(&mut world, "587m");
    assert_eq!(next(&world, planner), ["RightSize", "evict", "evict", "Budget"]);
}

#[test]
fn a_replacement_at_the_old_size_pauses_evictions_ever_longer_across_restarts() {
    let mut world = web(2, starved());
    let mut planner = planner_of(&world);
    for almost in ["9m59s", "19m59s", "39m59s"] {
        assert_eq!(next(&world, &mut planner), ["evict", "Budget"]);
        replace(&mut world, "100m");
        for wait in ["0s", almost] {
            planner = restarted(world.advance(wait), &planner);
            assert_eq!(next(&world, &mut planner), ["CameBackUnchanged"; 2]);
        }
        world.advance("1s");
    }
}

#[test]
fn a_target_that_has_moved_back_is_not_blamed_on_admission() {
    let mut world = web(2, starved());
    let planner = &mut planner_of(&world);
    next(&world, planner);
    replace(world.add(vpa("web").recommends("app", "100m", "250Mi")), "100m");
    assert_eq!(next(&world, planner), ["RightSize"; 2]);
    assert_eq!(next(world.add(starved()), planner), ["evict", "Budget"]);
}

const DENIAL: &str = "pods \"web-1-abcde\" is forbidden: ValidatingAdmissionPolicy 'small' denied request";

/// One of two replicas is missing, and the planner's state is saved after every step.
struct Refused {
    world: World,
    planner: Planner,
}

impl Refused {
    fn with(message: &str) -> Self {
        let mut world = web(2, starved());
        world.cluster.remove(Kind::Pod, &Key::new("shop", "web-1"));
        let mut this = Self { planner: planner_of(&world), world };
        this.refuse_after("1s", message);
        this
    }

    fn refuse_after(&mut self, wait: &str, message: &str) -> &'static str {
        let report = object("v1", "Event", "e")
            .with("message", message)
            .with("lastTimestamp", self.world.advance(wait).now);
        let report = report.with("involvedObject", json!({"kind": "ReplicaSet", "name": "web-1"}));
        self.world
            .cluster
            .apply(Kind::FailedCreate, Kind::FailedCreate.decode(&report.0.to_string()).unwrap());
        self.admission()
    }

    /// What the webhook does with the next pod.
    fn admission(&mut self) -> &'static str {
        let Self { world, planner } = self;
        for _ in 0..2 {
            planner.reconcile_earlier_effects(world.inputs(&Facts::default()));
            *planner = planner_of(world.store(&planner.state));
        }
        Sizer::new(&world.cluster, &world.settings)
            .size(&world.pod("web-0"))
            .map_or_else(|it| it.label(), |_| "sized")
    }

    fn create_a_pod_as_written(&mut self) -> &'static str {
        let created = self.world.advance("1s").now;
        self.world.add(replica("web-1", "100m").with("metadata.creationTimestamp", created));
        self.admission()
    }
}

#[test]
fn a_refusal_pauses_sizing_once_a_pod_as_written_is_admitted_and_until_the_spec_is_edited() {
    let mut refused = Refused::with(DENIAL);
    assert_eq!(refused.admission(), "TryingAsWritten");
    assert_eq!(refused.create_a_pod_as_written(), "PodsRefused");
    refused.world.advance("1m").add(starved().with("metadata.generation", 2));
    assert_eq!(refused.admission(), "PodsRefused", "under an old CRD, a status raises the generation");
    refused.world.add(starved().policy("maxAllowed: {cpu: 500m}"));
    assert_eq!(refused.admission(), "sized");
}

#[test]
fn sizing_goes_on_if_pods_as_written_are_refused_too_and_nothing_is_evicted_meanwhile() {
    let mut refused = Refused::with(DENIAL);
    assert_eq!(refused.refuse_after("1s", DENIAL), "TryingAsWritten", "that pod may have been sized");
    assert_eq!(refused.refuse_after("2s", DENIAL), "sized");
    assert_eq!(refused.refuse_after("5m", &DENIAL.replace("abcde", "fghij")), "sized");
    assert_eq!(next(&refused.world, &mut refused.planner), ["ReplacementRefused"]);
    assert_eq!(refused.refuse_after("5m", &DENIAL.replace("small", "another")), "TryingAsWritten");
}

#[test]
fn a_pod_that_comes_long_after_the_refusal_proves_nothing_against_the_size() {
    let mut late = Refused::with(DENIAL);
    late.world.advance("3m");
    assert_eq!(late.create_a_pod_as_written(), "sized");

    let mut retested = Refused::with(DENIAL);
    assert_eq!(retested.refuse_after("3s", DENIAL), "sized");
    assert_eq!(retested.refuse_after("1h", DENIAL), "TryingAsWritten");
    assert_eq!(retested.create_a_pod_as_written(), "sized");
}

#[test]
fn dry_run_does_not_undo_the_finding_that_the_size_was_not_the_cause() {
    let mut refused = Refused::with(DENIAL);
    assert_eq!(refused.refuse_after("3s", DENIAL), "sized");
    for settings in ["dryRun: true", "{}"] {
        refused.world.configure(settings);
        assert_eq!(refused.refuse_after("3s", DENIAL), "sized");
    }
    assert_eq!(refused.create_a_pod_as_written(), "sized");
}

#[test]
fn a_refusal_test_times_out_without_a_new_pod_or_event() {
    let mut refused = Refused::with(DENIAL);
    refused.world.advance("19m");
    assert_eq!(refused.admission(), "TryingAsWritten");
    refused.world.advance("1m");
    assert_eq!(refused.admission(), "sized");
}

#[test]
fn a_refusal_with_a_known_other_cause_is_not_tested() {
    for message in
        ["pods \"web-1\" is forbidden: exceeded quota: q", "Internal error occurred: failed calling webhook"]
    {
        assert_eq!(Refused::with(message).admission(), "sized");
    }
}

#[test]
fn while_sizing_is_paused_pods_grow_in_place_and_do_not_shrink() {
    for (target, expected) in [("587m", "resize"), ("25m", "PodsRefused")] {
        let world = web(1, vpa("web").recommends("app", target, "250Mi").mode("InPlace"));
        let planner = &mut proven_planner(&world);
        let record = planner.state.updates.vpas.values_mut().next().unwrap();
        crate::plan::resize::lessons::pause(record, PauseReason::PodsRefused, "denied".into(), world.now);
        assert_eq!(next(&world, planner), [expected]);
    }
}

#[test]
fn a_pause_that_was_stored_without_a_hash_of_the_spec_holds() {
    let mut world = web(2, starved());
    let pause = json!({"until": "2026-01-01T10:00:00Z", "isOver": false, "count": 1, "evidence": "web-0", "pod": null});
    let record = json!({"uid": "uid-web", "generation": 7, "pauses": {"CameBackUnchanged": pause}});
    let updates = json!({"updates.json": json!({"vpas": {"shop/web": record}}).to_string()});
    world.add(object("v1", "ConfigMap", "plimsoll-state").with("data", updates));
    assert_eq!(next(&world, &mut planner_of(&world)), ["CameBackUnchanged"; 2]);
}

#[test]
fn a_pod_that_missed_the_webhook_grows_in_place_or_is_reported() {
    for (mode, expected) in
        [("InPlace", "resize"), ("Recreate", "Unsized"), ("Initial", "Unsized"), ("Off", "UpdateMode")]
    {
        let within_bounds = starved().mode(mode).with(&format!("{BOUNDS}.lowerBound.cpu"), "50m");
        let mut world = web(1, within_bounds);
        assert_ne!(outcomes(&world), ["Unsized"], "it is older than the VPA");
        let late = replica("web-0", "100m").with("metadata.creationTimestamp", world.advance("1m").now);
        assert_eq!(outcomes(world.add(late.clone())), [expected], "{mode}");
        assert!(
            !["resize", "Unsized"]
                .contains(&outcomes(world.add(late.annotated(Pod::SEEN_AT_ADMISSION, "app")))[0])
        );
    }
}

#[test]
fn no_pod_is_evicted_until_the_end_of_a_sizing_pause_is_saved() {
    let mut world = web(2, starved());
    let planner = &mut proven_planner(&world);
    let record = planner.state.updates.vpas.values_mut().next().unwrap();
    crate::plan::resize::lessons::pause(record, PauseReason::PodsRefused, "denied".into(), world.now);
    world.store(&planner.state);
    assert_eq!(next(world.advance("1h"), planner), ["PodsRefused"; 2]);
    world.store(&planner.state);
    assert_eq!(next(&world, planner), ["evict", "Budget"]);
}

/// Returns what happens to `web-0` in each minute, if only its resizes are refused, with this status code.
fn with_refusals(code: u16) -> Vec<&'static str> {
    let mut world = web(2, starved().mode("InPlaceOrRecreate"));
    let (mut planner, mut seen) = (proven_planner(&world), Vec::new());
    for _ in 0..10 {
        let verdicts = planner.update_all(&world, &Facts::default(), |effect| match effect {
            PodEffect::Update(it) if &*it.pod.key.name == "web-0" => {
                Outcome::Refused { code, message: "denied" }
            }
            _ => Outcome::Done,
        });
        let labelled = verdicts.iter().zip(labels(&verdicts));
        seen.extend(
            labelled.filter(|(verdict, _)| &*verdict.pod.key.name == "web-0").map(|(_, label)| label),
        );
        if planner.cluster_with_own_writes(&world.cluster, world.now).pods().any(|pod| pod.resize.is_some()) {
            world.add(replica("web-1", "587m"));
        }
        world.advance("1m");
    }
    assert!(code == 429 || world.pod("web-1").spec != world.pod("web-0").spec, "the sibling had its turn");
    seen
}

#[test]
fn a_refused_resize_becomes_an_eviction_only_when_it_has_lasted_and_only_for_that_pod() {
    let (tried, paused) = ("resize", "ResizeRefused");
    // The sibling's resize in the second minute starts the count afresh.
    assert_eq!(
        with_refusals(403),
        [tried, tried, tried, paused, tried, paused, paused, paused, tried, "evict"]
    );
    assert_eq!(with_refusals(429)[7..], [tried, paused, paused]);
}

#[test]
fn an_empty_record_is_removed() {
    let mut world = web(2, starved());
    let mut planner = proven_planner(&world);
    planner.reconcile_earlier_effects(world.inputs(&Facts::default()));
    assert_eq!(planner.state.updates.vpas.len(), 1);
    world.advance("1h");
    planner.reconcile_earlier_effects(world.inputs(&Facts::default()));
    assert_eq!(planner.state.updates.vpas.len(), 0);
}
