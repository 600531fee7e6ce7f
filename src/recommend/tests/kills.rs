use super::*;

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
fn a_limit_that_stood_above_its_ratio_is_cleared_too() {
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
