use super::*;
use crate::cluster::MemoryBeforeResize;

fn limited(name: &str, memory: &str) -> Draft {
    pod(name).requests("100m", memory).limits("1", memory).owned_by("ReplicaSet", "web-1").running_on("a")
}

impl Rig {
    /// `state` is `state` or `lastState`.
    fn kill(&mut self, victim: Draft, state: &str) {
        let end = json!({"terminated": {"reason": "OOMKilled", "finishedAt": self.world.now}});
        self.world.add(victim.with("status.containerStatuses", [json!({"name": "app", state: end})]));
    }

    /// Reads the whole journal, as a new daemon does, and returns the memory target in MiB.
    fn target_after_kills(&mut self) -> i64 {
        let World { cluster, settings, now } = &self.world;
        self.histories.observe_kills(cluster, settings, 0, *now);
        self.status().container("app").unwrap().target.amount(Resource::Memory).unwrap() >> 20
    }
}

#[test]
fn a_kill_counts_without_metrics_and_after_its_pod_is_gone() {
    let mut rig = Rig::new();
    rig.kill(limited("brief", "1Gi"), "state");
    rig.world.cluster.remove(Kind::Pod, &Key::new("shop", "brief"));
    assert_eq!(rig.target_after_kills(), 1483);
}

#[test]
fn kills_at_one_size_do_not_compound_even_across_restarts() {
    let mut rig = Rig::new();
    rig.kill(limited("web-0", "995347778"), "lastState");
    let first = rig.target_after_kills();
    for _ in 0..250 {
        rig.run(4, "10m", "900Mi");
        rig.restart();
        rig.kill(limited("web-0", "995347778"), "lastState");
        assert_eq!(rig.target_after_kills(), first);
    }
}

#[test]
fn one_kill_that_moves_no_percentile_still_lifts_the_limit_for_eight_days() {
    let mut rig = Rig::new();
    rig.world.configure("recommender: {memory: {lowerPercentile: 0.1, targetPercentile: 0.1}}");
    rig.run(2 * 1440, "10m", "300Mi");
    rig.kill(limited("other", "1000Mi"), "lastState");
    assert_eq!(rig.target_after_kills(), 1200);
    rig.restart();
    rig.world.advance("191h");
    assert_eq!(rig.target_after_kills(), 1200);
    rig.world.advance("1h");
    assert!(rig.target_after_kills() < 400);
}

#[test]
fn a_node_pressure_eviction_counts_at_its_usage_with_the_vpas_own_bump() {
    let mut rig = Rig::new();
    rig.world.add(vpa("web").policy("oomBumpUpRatio: 2"));
    let event = object("v1", "Event", "e")
        .with("involvedObject.name", "web-0")
        .annotated("starved_resource", "memory");
    rig.world.add(
        event
            .annotated("offending_containers", "proxy,app")
            .annotated("offending_containers_usage", "9Gi,1048576Ki"),
    );
    assert_eq!(rig.target_after_kills(), 2421);
}

#[test]
fn after_a_kill_the_new_limit_exceeds_a_limit_that_was_above_the_written_ratio() {
    let mut rig = Rig::new();
    let written = r#"{"app": {"requests": {"memory": "1000Mi"}}}"#;
    let victim = limited("web-0", "4000Mi").requests("100m", "300Mi");
    rig.kill(victim.annotated(Originals::ANNOTATION, written), "lastState");
    assert_eq!(rig.target_after_kills(), 1200, "at the written ratio, a limit of 4800Mi");
}

#[test]
fn a_kill_counts_after_its_controller_is_gone_and_for_a_vpa_that_came_later() {
    let mut rig = Rig::new();
    rig.kill(limited("web-0", "1Gi"), "state");
    let World { cluster, settings, now } = &rig.world;
    let mut latecomer = Histories::default();
    latecomer.recall_kills(cluster, settings, &rig.world.vpa("web"), *now);
    assert_eq!(latecomer.unsaved(Unsaved::Kill).len(), 1);

    rig.world.cluster.remove(Kind::ReplicaSet, &Key::new("shop", "web-1"));
    assert_eq!(rig.target_after_kills(), 1483);
}

#[test]
fn a_sigkill_just_after_a_start_counts_even_if_the_runtime_calls_it_an_error() {
    let counts = |end: serde_json::Value, seconds| {
        let mut rig = Rig::new();
        let (mut end, now) = (end, rig.world.now);
        (end["finishedAt"], end["startedAt"]) = (json!(now), json!(now - SignedDuration::from_secs(seconds)));
        let status = json!({"name": "app", "lastState": {"terminated": end}});
        !rig.world
            .add(limited("web-0", "1Gi").with("status.containerStatuses", [status]))
            .pod("web-0")
            .kills
            .is_empty()
    };
    assert!(counts(json!({"reason": "Error", "exitCode": 137}), 1));
    assert!(counts(
        json!({"reason": "StartError", "message": "container init was OOM-killed"}),
        1_700_000_000
    ));
    assert!(!counts(json!({"reason": "Error", "exitCode": 137}), 40), "a failed liveness probe");
    assert!(!counts(json!({"reason": "Error", "exitCode": 1}), 1));
}

#[test]
fn kills_after_a_resize_that_may_not_have_been_applied_count_at_the_earlier_size() {
    let mut rig = Rig::new();
    rig.kill(limited("web-0", "1000Mi"), "lastState");
    let first = rig.target_after_kills();
    let before =
        json!({"at": rig.world.now, "containers": {"app": {"request": 1000 << 20, "limit": 1000 << 20}}});
    let resized = limited("web-0", "1500Mi").annotated(MemoryBeforeResize::ANNOTATION, &before.to_string());
    let mut killed_after = |wait, run_seconds| {
        let now = rig.world.advance(wait).now;
        let end = json!({"reason": "OOMKilled", "startedAt": now - SignedDuration::from_secs(run_seconds), "finishedAt": now});
        rig.world.add(
            resized
                .clone()
                .with("status.containerStatuses", [json!({"name": "app", "lastState": {"terminated": end}})]),
        );
        rig.target_after_kills()
    };
    assert_eq!([killed_after("2s", 3), killed_after("20s", 1), killed_after("5m", 1)], [first; 3]);
    assert!(killed_after("30m", 1200) > 1800, "the container has run with the new limit");
}

#[test]
fn a_killed_init_container_is_named_until_it_has_completed() {
    let mut rig = Rig::new();
    let end = json!({"terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": rig.world.now}});
    let starting = |state| {
        limited("web-0", "1Gi")
            .with_yaml("spec.initContainers", "[{name: migrate, resources: {limits: {memory: 32Mi}}}]")
            .with("status", json!({"phase": "Pending", "initContainerStatuses": [{"name": "migrate", "state": state, "lastState": end}]}))
    };
    rig.world.add(starting(json!({"waiting": {"reason": "CrashLoopBackOff"}})));
    for kind in [Condition::RECOMMENDATION_PROVIDED, "InitContainerOomKilled"] {
        let message = rig.status().condition(kind).unwrap().message.clone();
        assert!(
            message.starts_with("the init container migrate is OOM-killed at its memory limit of 32Mi"),
            "{message}"
        );
    }
    rig.world.add(starting(json!({"terminated": {"reason": "Completed", "exitCode": 0}})));
    assert!(!rig.status().holds("InitContainerOomKilled"));
}

#[test]
fn a_kill_is_still_saved_at_once_after_a_longer_checkpoint_is_loaded() {
    let mut rig = Rig::new();
    rig.run(100, "500m", "500Mi");
    let longer = rig.checkpoint();
    rig.histories = Histories::default();
    rig.kill(limited("web-0", "1Gi"), "lastState");
    rig.target_after_kills();
    rig.restore(&longer).unwrap();
    assert_eq!(rig.histories.unsaved(Unsaved::Kill).len(), 1);
}
