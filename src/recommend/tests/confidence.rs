//! When a history is too short or too old to justify shrinking a pod.

use super::*;
use crate::api::LowConfidence;

impl Rig {
    fn low_confidence_reasons(&self) -> [Option<LowConfidence>; 2] {
        Resource::ALL.map(|resource| self.status().low_confidence(resource))
    }

    fn message(&self, kind: &str) -> String {
        self.status().condition(kind).unwrap().message.clone()
    }
}

#[test]
fn a_day_of_cpu_history_gives_no_confidence_in_one_sample_of_memory() {
    let mut rig = Rig::new();
    rig.run(20 * 60, "100m", "200Mi");
    let mut from_upstream = rig.checkpoint();
    (from_upstream.open_windows, from_upstream.status.memory_histogram) = (None, Default::default());
    rig.histories = Histories::default();
    rig.restore(&from_upstream).unwrap();
    rig.run(1, "100m", "200Mi");
    assert_eq!(rig.low_confidence_reasons(), [None, Some(LowConfidence::ShortHistory)]);
    assert!(rig.message(Condition::LOW_CONFIDENCE).starts_with("little memory history"));

    rig.run(30, "100m", "200Mi");
    rig.restart();
    assert_eq!(
        rig.low_confidence_reasons(),
        [None, Some(LowConfidence::ShortHistory)],
        "a checkpoint keeps the count"
    );
    rig.run(30, "100m", "200Mi");
    assert_eq!(rig.low_confidence_reasons(), [None; 2]);
}

#[test]
fn short_runs_count_for_their_own_length_and_not_for_the_time_between_them() {
    let mut rig = Rig::new();
    for _ in 0..20 {
        rig.world.advance("24h");
        rig.run(3, "100m", "200Mi");
        assert_eq!(rig.low_confidence_reasons(), [Some(LowConfidence::ShortHistory); 2]);
    }
    rig.run(1, "100m", "200Mi");
    assert_eq!(rig.low_confidence_reasons(), [None; 2]);
}

#[test]
fn a_resource_that_is_no_longer_reported_loses_its_confidence() {
    let mut rig = Rig::new();
    rig.run(61, "100m", "200Mi");
    rig.run(10, "-1", "200Mi");
    assert_eq!(rig.low_confidence_reasons(), [Some(LowConfidence::ShortHistory), None]);
}

#[test]
fn a_stale_sample_is_ignored_and_stops_all_shrinking() {
    let mut rig = Rig::new();
    let three_hours_ago = |rig: &Rig| rig.world.now - SignedDuration::from_hours(3);
    rig.sample_at(three_hours_ago(&rig), "100m", "200Mi");
    assert_eq!(rig.status().recommendation, None);

    rig.run(61, "100m", "200Mi");
    assert_eq!(rig.low_confidence_reasons(), [None; 2]);
    rig.sample_at(three_hours_ago(&rig), "100m", "200Mi");
    assert_eq!(rig.low_confidence_reasons(), [Some(LowConfidence::NoRecentUsage); 2]);
    assert!(
        rig.message(Condition::METRICS_UNAVAILABLE)
            .starts_with("the metrics API's sample of pod web-0 is over 2h old")
    );
    rig.run(1, "100m", "200Mi");
    assert_eq!(rig.low_confidence_reasons(), [None; 2]);
}

#[test]
fn an_old_history_shrinks_nothing_while_the_metrics_api_leaves_its_pods_out() {
    let mut rig = Rig::new();
    rig.run(61, "100m", "200Mi");
    rig.world.advance("720h");
    rig.restart();
    assert_eq!(rig.low_confidence_reasons(), [Some(LowConfidence::NoRecentUsage); 2]);
    rig.world.cluster.remove(Kind::Pod, &Key::new("shop", "web-0"));
    assert_eq!(rig.low_confidence_reasons(), [None; 2], "a CronJob between its runs");
}

#[test]
fn a_pod_without_samples_is_reported_once_its_first_sample_is_overdue() {
    let mut rig = Rig::new();
    rig.run(61, "100m", "200Mi");
    let newcomer =
        pod("web-1").owned_by("ReplicaSet", "web-1").running_on("a").with("status.startTime", rig.world.now);
    rig.world.add(newcomer);
    rig.run(6, "100m", "200Mi");
    assert_eq!(rig.low_confidence_reasons(), [None; 2]);
    rig.run(1, "100m", "200Mi");
    assert!(
        rig.message(Condition::METRICS_UNAVAILABLE)
            .starts_with("the metrics API has no recent sample of pod web-1;")
    );
}
