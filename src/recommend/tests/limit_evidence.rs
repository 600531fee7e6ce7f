//! What is published about peaks, kills and restart loops.

use super::*;
use crate::api::{ContainerEvidence, LimitEvidence};

const WRITTEN: &str = r#"{"app": {"requests": {"memory": "2Gi"}, "limits": {"memory": "2Gi"}}}"#;

fn with_limit(memory: &str) -> Draft {
    let member = pod("web-0").requests("100m", memory).limits("1", memory);
    member.annotated(Originals::ANNOTATION, WRITTEN).owned_by("ReplicaSet", "web-1").running_on("a")
}

impl Rig {
    pub fn limit_evidence(&mut self) -> LimitEvidence {
        let (World { cluster, settings, now }, vpa) = (&self.world, self.world.vpa("web"));
        self.histories.recall_kills(cluster, settings, &vpa, *now);
        self.histories.update_limit_evidence(cluster, settings, &vpa, *now);
        self.histories.limit_evidence(cluster, settings, &vpa, *now)
    }

    pub fn app_evidence(&mut self) -> ContainerEvidence {
        self.limit_evidence().of("app").cloned().unwrap_or_default()
    }

    /// In MiB.
    pub fn least_limit(&mut self) -> Option<i64> {
        self.app_evidence().peak.map(|peak| (peak.least_limit + 1) >> 20)
    }
}

fn vpa_of_another_recommender() -> Draft {
    vpa("web").with_yaml("spec.recommenders", "[{name: other}]")
}

#[test]
fn a_peak_is_published_only_where_a_limit_could_fall_below_it() {
    let mut rig = Rig::new();
    rig.world.add(vpa_of_another_recommender()).add(with_limit("2Gi"));
    rig.run(1, "10m", "1000Mi");
    rig.run(5, "10m", "250Mi");
    assert_eq!(rig.least_limit(), None);
    rig.world.configure(RATIO);
    assert_eq!(rig.least_limit(), Some(1150));

    rig.world.configure("").add(with_limit("4Gi"));
    rig.run(1, "10m", "3000Mi");
    assert_eq!(rig.least_limit(), Some(3450), "above the written limit");
}

#[test]
fn the_margin_on_a_peak_stops_at_the_higher_of_the_current_and_written_limits() {
    for (limit, expected) in [("1000Mi", 1150), ("1900Mi", 2048), ("3000Mi", 3000)] {
        let mut rig = Rig::new();
        rig.world.configure(RATIO).add(vpa_of_another_recommender()).add(with_limit(limit));
        rig.run(1, "10m", limit);
        assert_eq!(rig.least_limit(), Some(expected));
    }
}

#[test]
fn a_peak_outlasts_a_restart_and_expires_after_eight_days() {
    let mut rig = Rig::new();
    rig.world.configure(RATIO).add(vpa_of_another_recommender()).add(with_limit("2Gi"));
    rig.run(1, "10m", "1000Mi");
    let published = rig.limit_evidence();
    rig.world.add(
        vpa_of_another_recommender().annotated(LimitEvidence::ANNOTATION, &published.to_json().unwrap()),
    );
    rig.run(30, "10m", "1030Mi");
    assert_eq!(rig.limit_evidence(), published, "a rise within the margin is not worth a write");

    rig.histories = Histories::default();
    rig.world.advance("191h");
    rig.run(1, "10m", "200Mi");
    assert_eq!(rig.least_limit(), Some(1150));
    rig.world.advance("1h");
    rig.limit_evidence();
    rig.run(1, "10m", "200Mi");
    assert_eq!(rig.least_limit(), Some(230));
}

#[test]
fn a_peak_in_a_checkpoint_counts() {
    let mut rig = Rig::new();
    rig.world.configure(RATIO).add(with_limit("2Gi"));
    rig.run(1, "10m", "1000Mi");
    rig.restart();
    assert!(rig.least_limit() > Some(1150));
}

#[test]
fn a_restart_loop_is_noted_only_below_the_written_limit() {
    let is_noted = |limit, restarts: u32| {
        let mut rig = Rig::new();
        let end = json!({"reason": "Error", "exitCode": 3, "finishedAt": rig.world.now});
        let status = json!({"name": "app", "restartCount": restarts, "state": {"running": {}}, "lastState": {"terminated": end}});
        rig.world.add(with_limit(limit).with("status.containerStatuses", [status]));
        rig.app_evidence().restart_loop.is_some()
    };
    assert_eq!([is_noted("500Mi", 2), is_noted("500Mi", 1), is_noted("2Gi", 2)], [true, false, false]);
}

#[test]
fn a_kill_is_noted_for_another_recommenders_vpa_without_any_history() {
    let mut rig = Rig::new();
    let status = json!({"name": "app", "lastState": {"terminated": {"reason": "OOMKilled", "finishedAt": rig.world.now}}});
    rig.world
        .add(vpa_of_another_recommender())
        .add(with_limit("1000Mi").with("status.containerStatuses", [status]));
    let kill = rig.app_evidence().oom_kill.unwrap();
    assert_eq!([kill.limit >> 20, kill.next_limit >> 20], [1000, 1200]);
    assert_eq!(rig.histories.unsaved(Unsaved::Samples).len(), 0);
}

#[test]
fn when_the_highest_peak_expires_the_next_highest_takes_its_place() {
    let mut rig = Rig::new();
    rig.world.configure(RATIO).add(vpa_of_another_recommender()).add(with_limit("2Gi"));
    for (wait, memory) in [("0s", "1600Mi"), ("72h", "1000Mi"), ("1h", "200Mi"), ("120h", "200Mi")] {
        rig.world.advance(wait);
        rig.run(1, "10m", memory);
    }
    assert_eq!(rig.least_limit(), Some(1150));
}
