use serde_json::json;

use super::*;
use crate::{
    cluster::{
        Kind, Originals, Record,
        fixture::{Draft, RATIO, World, node, pod, vpa},
    },
    model::{CgroupReading, Field, Resource, Series, Values},
    plan::{Facts, Outcome, PodEffect, resize::SkipReason},
    state::Symptom,
};

/// Pods of 1 core with a limit of 2, whose target is 100m. Each effect is applied at once.
struct Rig {
    world: World,
    planner: Planner,
}

fn member(name: &str) -> Draft {
    pod(name).requests("1", "250Mi").limits("2", "500Mi").owned_by("ReplicaSet", "web-1").running_on("a")
}

fn oversized(name: &str) -> Draft {
    vpa(name).mode("InPlace").recommends("app", "100m", "250Mi")
}

impl Rig {
    fn new(replicas: u32) -> Self {
        let mut world = World::default();
        world.configure(RATIO).add(node("a", "64", "256Gi")).deployment_of("web", replicas, &member(""));
        world.add(oversized("web")).advance("1h");
        Self { world, planner: Planner::default() }
    }

    /// Its canary `web-0` has shrunk and is being watched.
    fn with_canary(replicas: u32) -> Self {
        let mut rig = Self::new(replicas);
        (0..3).for_each(|_| drop(rig.pass("2s")));
        assert_eq!((rig.limits()[0], rig.step()), (200, Some(Step::WatchCanary)));
        rig
    }

    /// Returns the label of each verdict, by pod name.
    fn pass(&mut self, after: &str) -> Vec<&'static str> {
        self.world.advance(after);
        let mut resized = Vec::new();
        let mut verdicts = self.planner.update_all(&self.world, &Facts::default(), |effect| {
            let PodEffect::Update(update) = effect else { panic!() };
            resized.push((update.pod.clone(), update.action.patch().unwrap().clone()));
            Outcome::Done
        });
        for (pod, patch) in resized {
            self.edit(&pod.key.name, |pod| {
                pod.spec = patch.spec;
                patch.originals.iter().for_each(|it| {
                    pod.annotations = pod.annotations.with(Originals::ANNOTATION, it.to_json())
                });
            });
        }
        self.world.store(self.planner.state());
        verdicts.sort_by_key(|verdict| verdict.pod.key.clone());
        verdicts
            .iter()
            .map(|it| {
                it.decision.as_deref().map_or_else(SkipReason::label, |action| action.update_reason.label())
            })
            .collect()
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Pod)) {
        let mut pod = Pod::clone(&self.world.pod(name));
        change(&mut pod);
        self.world.cluster.apply(Kind::Pod, Record::Pod(pod));
    }

    fn set_ready(&mut self, name: &str, ready: bool) {
        let now = self.world.advance("1s").now;
        self.edit(name, |pod| (pod.ready, pod.ready_changed) = (ready, Some(now)));
    }

    fn stop(&mut self, name: &str, reason: &str) {
        let ended = json!({"reason": reason, "exitCode": 1, "finishedAt": self.world.advance("1s").now});
        let status = json!([{"name": "app", "restartCount": 1, "state": {"running": {}}, "lastState": {"terminated": ended}}]);
        let stopped: Pod =
            serde_json::from_value(member(name).with("status.containerStatuses", status).0).unwrap();
        self.edit(name, |pod| (pod.kills, pod.restarts) = (stopped.kills, stopped.restarts));
    }

    /// Two readings, 20 s apart, between which each pod's counter rises by its share of the time or of the periods.
    fn strain(&mut self, series: Series, shares: &[f64]) {
        for rises in [0.0, 1.0] {
            let now = self.world.advance("20s").now;
            let readings = shares.iter().enumerate().map(|(at, share)| {
                let mut values = Values::UNKNOWN;
                values.set(Series::Periods, 36_000.0 + 200.0 * rises);
                values.set(
                    series,
                    share * rises * if series == Series::ThrottledPeriods { 200.0 } else { 20.0 },
                );
                CgroupReading {
                    pod: Key::new("shop", format!("web-{at}")),
                    container: "app".into(),
                    cgroup: "".into(),
                    at: now,
                    values,
                }
            });
            self.world.cluster.apply_readings(&"a".into(), Ok(readings.collect()), now);
        }
    }

    fn limits(&self) -> Vec<i64> {
        self.world.cluster.pods().map(|pod| pod.spec.containers[0].limit(Resource::Cpu).unwrap()).collect()
    }

    fn step(&self) -> Option<Step> {
        self.planner.state().updates.shrink(&Key::new("shop", "web")).map(|operation| operation.step)
    }

    fn harm(&self) -> Option<Symptom> {
        self.planner.state().updates.put_back(&Key::new("shop", "web")).map(|it| it.harm.symptom.clone())
    }

    /// The CPU request and limit that the webhook would give.
    fn admitted(&self) -> [i64; 2] {
        let new = serde_json::from_value(member("new").0).unwrap();
        let spec = Sizer::new(&self.world.cluster, &self.world.settings).admitted_spec(&new);
        Field::ALL.map(|field| spec.containers[0].amount(field, Resource::Cpu).unwrap())
    }

    fn change_leader(&mut self) {
        self.planner = Planner::take_over(&self.world.cluster);
    }
}

#[test]
fn one_pod_shrinks_once_that_is_stored_and_the_others_follow_after_the_period_whoever_leads() {
    let mut rig = Rig::new(3);
    assert_eq!(rig.pass("0s"), ["AboveUpperBound", "AwaitsCanary", "AwaitsCanary"]);
    assert_eq!(rig.limits(), [2000; 3]);
    for after in ["2s", "2s", "9m59s"] {
        rig.change_leader();
        rig.pass(after);
        assert_eq!((rig.limits(), rig.admitted()), (vec![200, 2000, 2000], [100, 2000]));
    }
    rig.change_leader();
    rig.pass("1s");
    assert_eq!((rig.limits(), rig.admitted(), rig.step()), (vec![200; 3], [100, 200], Some(Step::WatchAll)));
    rig.pass("24h");
    assert_eq!(rig.step(), None);
}

#[test]
fn growth_does_not_wait_and_a_deeper_cut_needs_its_own_canary() {
    let mut rig = Rig::with_canary(2);
    rig.world.add(vpa("web").mode("InPlace").recommends("app", "100m", "400Mi"));
    rig.pass("1m");
    let memory = |pod: &Arc<Pod>| pod.spec.containers[0].limit(Resource::Memory);
    assert!(
        rig.world.cluster.pods().all(|pod| memory(pod) == Some(800 << 20)) && rig.limits() == [200, 2000]
    );
    rig.pass("10m");
    rig.world.add(vpa("web").mode("InPlace").recommends("app", "50m", "400Mi"));
    (0..3).for_each(|_| drop(rig.pass("1m")));
    assert_eq!(rig.limits(), [100, 200]);
}

type Fault = fn(&mut Rig, &str);
const FAULTS: [(Fault, &str); 4] = [
    (|rig, pod| rig.stop(pod, "OOMKilled"), "OomKill"),
    (|rig, pod| rig.stop(pod, "Error"), "Restart"),
    (|rig, pod| rig.set_ready(pod, false), "NotReady"),
    (|rig, pod| [false, true].into_iter().for_each(|ready| rig.set_ready(pod, ready)), "NotReady"),
];

#[test]
fn each_kind_of_harm_is_put_back_within_a_minute_and_is_remembered_for_eight_days() {
    for (fault, label) in FAULTS {
        let mut rig = Rig::with_canary(3);
        rig.world.configure(&format!(
            "{RATIO}\nupdater: {{windowsCoverResizes: true, windows: [{{from: '03:00', to: '04:00'}}]}}"
        ));
        fault(&mut rig, "web-0");
        for after in ["2s", "20s"] {
            rig.change_leader();
            rig.pass(after);
        }
        assert_eq!((rig.limits(), rig.harm().as_ref().map(Symptom::label)), (vec![2000; 3], Some(label)));
        rig.set_ready("web-0", true);
        rig.world.configure(RATIO);
        rig.change_leader();
        assert_eq!((rig.pass("191h"), rig.admitted()), (vec!["Capped"; 3], [1000, 2000]));
        rig.pass("1h");
        assert_eq!(rig.step(), Some(Step::ShrinkCanary));
    }
}

#[test]
fn a_fault_that_the_unshrunk_pods_share_is_not_harm() {
    for (fault, label) in FAULTS {
        let mut rig = Rig::with_canary(3);
        fault(&mut rig, "web-0");
        rig.pass("10s");
        fault(&mut rig, "web-1");
        (0..2).for_each(|_| drop(rig.pass("30s")));
        ["web-0", "web-1"].into_iter().for_each(|pod| rig.set_ready(pod, true));
        (0..2).for_each(|_| drop(rig.pass("10m")));
        assert_eq!((rig.harm(), rig.limits()), (None, vec![200; 3]), "{label}");
    }
}

#[test]
fn throttling_and_pressure_are_harm_only_if_well_above_the_siblings_or_the_pod_before() {
    for series in [Series::ThrottledPeriods, Series::CpuPressure] {
        for (shares, is_harm) in
            [(&[0.9, 0.1][..], true), (&[0.9], true), (&[0.9, 0.7], false), (&[0.2, 0.0], false)]
        {
            let mut rig = Rig::with_canary(shares.len() as u32);
            rig.strain(series, shares);
            rig.pass("1s");
            assert_eq!(rig.limits()[0] == 2000, is_harm, "{series:?} {shares:?}");
        }
    }
}

#[test]
fn harm_after_the_canary_has_passed_is_put_back_unless_it_is_one_pod_among_many() {
    for (replicas, limit) in [(3, 2000), (12, 200)] {
        let mut rig = Rig::with_canary(replicas);
        rig.pass("10m");
        rig.pass("5h");
        rig.stop("web-2", "OOMKilled");
        rig.pass("1s");
        assert_eq!(rig.limits(), vec![limit; replicas as usize]);
    }
}

#[test]
fn a_restart_that_plimsoll_causes_later_is_not_harm() {
    let mut rig = Rig::with_canary(2);
    let now = rig.world.advance("5m").now;
    rig.edit("web-0", |pod| {
        Arc::make_mut(&mut pod.spec).containers[0].restarts_for.memory = true;
        pod.annotations = pod.annotations.with("plimsoll.dev/resized-at", now.to_string());
    });
    rig.stop("web-0", "Completed");
    [false, true].into_iter().for_each(|ready| rig.set_ready("web-0", ready));
    (0..2).for_each(|_| drop(rig.pass("30s")));
    assert_eq!(rig.harm(), None);
}

#[test]
fn a_pod_that_was_failing_before_the_shrink_excuses_no_fault() {
    let mut rig = Rig::new(2);
    rig.set_ready("web-1", false);
    (0..3).for_each(|_| drop(rig.pass("2s")));
    rig.set_ready("web-0", false);
    rig.pass("30s");
    assert_eq!(rig.harm(), Some(Symptom::LostReadiness));
}

#[test]
fn a_killed_canary_is_put_back_even_if_a_rescue_has_replaced_it() {
    let mut rig = Rig::with_canary(3);
    rig.stop("web-0", "OOMKilled");
    rig.pass("1s");
    rig.world.cluster.remove(Kind::Pod, &Key::new("shop", "web-0"));
    (0..12).for_each(|_| drop(rig.pass("2s")));
    assert_eq!((rig.harm(), rig.limits()), (Some(Symptom::OomKill("app".into())), vec![2000; 2]));
}

#[test]
fn a_canary_that_is_killed_at_once_and_rescued_in_place_is_put_back() {
    let mut rig = Rig::new(3);
    (0..2).for_each(|_| drop(rig.pass("2s")));
    assert_eq!((rig.limits()[0], rig.step()), (200, Some(Step::ShrinkCanary)));
    rig.stop("web-0", "OOMKilled");
    rig.pass("1s");
    let unshrunk = rig.world.pod("web-1").spec.clone();
    rig.edit("web-0", |pod| pod.spec = unshrunk);
    rig.world.add(vpa("web").mode("InPlace").recommends("app", "1", "250Mi"));
    (0..12).for_each(|_| drop(rig.pass("2s")));
    assert_eq!(rig.harm(), Some(Symptom::OomKill("app".into())));
}

#[test]
fn a_kill_in_the_second_in_which_the_shrink_began_is_harm() {
    let mut rig = Rig::new(1);
    let second = rig.world.now;
    (0..2).for_each(|_| drop(rig.pass("100ms")));
    rig.stop("web-0", "OOMKilled");
    rig.edit("web-0", |pod| (pod.kills[0].at, pod.restarts[0].last_stop) = (second, second));
    rig.pass("1s");
    assert_eq!(rig.harm(), Some(Symptom::OomKill("app".into())));
}

#[test]
fn a_put_back_carries_over_from_a_written_vpa_to_a_generated_one_and_back() {
    let mut rig = Rig::with_canary(1);
    rig.stop("web-0", "OOMKilled");
    rig.pass("1s");
    let generated = oversized("web").named("plimsoll-deployment-web").annotated(Vpa::GENERATED, "a label");
    for (earlier, next) in [("web", generated), ("plimsoll-deployment-web", oversized("web"))] {
        rig.world.cluster.remove(Kind::Vpa, &Key::new("shop", earlier));
        rig.pass("2h");
        rig.world.add(next);
        (0..3).for_each(|_| drop(rig.pass("2s")));
        assert_eq!((rig.limits(), rig.admitted()), (vec![2000], [1000, 2000]));
    }
}

#[test]
fn a_put_back_that_its_leader_did_not_store_is_found_again() {
    let mut rig = Rig::with_canary(1);
    let stored = rig.planner.state().clone();
    rig.stop("web-0", "OOMKilled");
    rig.pass("1s");
    assert_eq!(rig.limits(), [2000]);
    rig.world.store(&stored);
    rig.change_leader();
    (0..3).for_each(|_| drop(rig.pass("2s")));
    assert_eq!((rig.harm(), rig.limits()), (Some(Symptom::OomKill("app".into())), vec![2000]));
}

#[test]
fn throttling_is_not_harm_while_a_pod_starts() {
    let mut rig = Rig::with_canary(2);
    rig.pass("10m");
    rig.set_ready("web-1", false);
    rig.strain(Series::ThrottledPeriods, &[0.0, 0.9]);
    rig.set_ready("web-1", true);
    rig.pass("1s");
    rig.strain(Series::ThrottledPeriods, &[0.0, 0.9]);
    rig.pass("1s");
    assert_eq!(rig.harm(), None);
    rig.strain(Series::ThrottledPeriods, &[0.0, 0.9]);
    rig.pass("1s");
    assert_eq!(rig.harm().as_ref().map(Symptom::label), Some("Throttled"));
}

#[test]
fn neither_a_second_shrink_nor_a_rollout_ends_the_watch() {
    let second_shrink: fn(&mut Rig) =
        |rig| _ = rig.world.add(vpa("web").mode("InPlace").recommends("app", "50m", "250Mi"));
    let rollout: fn(&mut Rig) = |rig| {
        for name in ["web-0", "web-1", "web-2"] {
            rig.edit(name, |pod| pod.labels = [("pod-template-hash", "new")].into_iter().collect());
        }
    };
    for change in [second_shrink, rollout] {
        let mut rig = Rig::with_canary(3);
        rig.pass("10m");
        change(&mut rig);
        (0..3).for_each(|_| drop(rig.pass("2s")));
        rig.change_leader();
        ["web-0", "web-1", "web-2"].into_iter().for_each(|pod| rig.set_ready(pod, false));
        (0..2).for_each(|_| drop(rig.pass("30s")));
        assert_eq!(rig.limits(), [2000; 3]);
    }
}

#[test]
fn a_canary_that_has_gone_or_whose_node_has_failed_proves_nothing() {
    let mut rig = Rig::with_canary(3);
    rig.world.cluster.remove(Kind::Pod, &Key::new("shop", "web-0"));
    (0..2).for_each(|_| drop(rig.pass("10m")));
    assert_eq!(rig.limits(), [200, 2000]);

    let mut rig = Rig::with_canary(3);
    rig.world.add(node("a", "64", "256Gi").with("status.conditions.0.status", "Unknown"));
    rig.set_ready("web-0", false);
    (0..2).for_each(|_| drop(rig.pass("10m")));
    assert_eq!((rig.harm(), rig.limits()), (None, vec![200, 2000, 2000]));
}

#[test]
fn canaries_are_capped_and_none_shrinks_in_a_freeze_or_while_the_state_cannot_be_saved() {
    let mut rig = Rig::new(1);
    rig.world.deployment_of("api", 1, &member("")).add(oversized("api"));
    rig.world.configure("updater: {windowsCoverResizes: true, windows: [{from: '03:00', to: '04:00'}]}");
    assert_eq!(rig.pass("1m"), ["OutsideWindow"; 2]);
    rig.world.configure("updater: {maxCanaries: 1}");
    rig.planner.record_save(Err("forbidden".into()));
    assert_eq!(rig.pass("1m"), ["StateNotSaved"; 2]);
    rig.change_leader();
    assert_eq!([rig.pass("1m"), rig.pass("1m")], [["AboveUpperBound", "MaxCanaries"]; 2]);
    rig.pass("1m");
    assert_eq!(rig.pass("10m"), ["RightSize", "AboveUpperBound"]);
}

#[test]
fn a_restore_needs_no_canary_no_window_and_no_update_mode_but_a_pause_holds_it() {
    let mut rig = Rig::with_canary(2);
    rig.pass("10m");
    rig.world
        .add(oversized("web").mode("Off").annotated(Vpa::RESTORE, "true").annotated(Vpa::PAUSED, "true"));
    assert_eq!((rig.pass("1m"), rig.admitted()), (vec!["Paused"; 2], [1000, 2000]));
    rig.world.add(oversized("web").mode("Off"));
    rig.world.configure("sizing: {restore: true}\nupdater: {windowsCoverResizes: true, windows: [{from: '03:00', to: '04:00'}]}");
    assert_eq!([rig.pass("1m"), rig.pass("1m")], [["Restore"; 2], ["Restored"; 2]]);
    assert_eq!((rig.limits(), rig.step()), (vec![2000; 2], None));
}
