//! Checkpoints.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::{
    FAST,
    testbed::{
        Testbed,
        objects::{Object, deployment, object, vpa},
        wait_for, wait_until,
    },
};

/// As upstream writes it: 14 days at about 2 cores and 4Gi, ending a minute ago.
pub fn checkpoint(vpa: &str) -> Object {
    let ago = |minutes: i64| {
        Timestamp::from_second(Timestamp::now().as_second()).unwrap() - SignedDuration::from_mins(minutes)
    };
    let histogram = |bucket: &str, total| json!({"referenceTimestamp": ago(0), "bucketWeights": {bucket: 10_000}, "totalWeight": total});
    let status = json!({
        "version": "v3", "lastUpdateTime": ago(1), "firstSampleStart": ago(14 * 1440), "lastSampleStart": ago(1),
        "totalSamplesCount": 20_160, "cpuHistogram": histogram("49", 200), "memoryHistogram": histogram("63", 4),
    });
    object("autoscaling.k8s.io/v1", "VerticalPodAutoscalerCheckpoint", &format!("{vpa}-app"))
        .with("spec", json!({"vpaObjectName": vpa, "containerName": "app"}))
        .with("status", status)
}

#[test]
fn upstreams_history_outlasts_a_missing_target_and_what_is_damaged_or_foreign_is_left_alone() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1s, checkpointInterval: 1s}");
    let damaged = checkpoint("api").with("status.cpuHistogram.bucketWeights", json!({"x": 1}));
    let untouchable =
        [damaged, checkpoint("foreign"), checkpoint("orphan")].map(|it| (it.path(), bed.create(&it)));
    bed.create(&checkpoint("web"));
    bed.create(&vpa("web", "Off"));
    bed.create(&vpa("api", "Off"));
    bed.recommend(vpa("foreign", "Off"), "{}");
    for name in ["api", "foreign"] {
        bed.create(&deployment(name, 1, "100m", "50Mi").using("500m", "500Mi"));
    }
    let daemon = bed.start_daemon();
    bed.wait_for_event("CheckpointDamaged", "api-app is ignored");
    bed.wait_for_condition("web", "ConfigUnsupported", "True");
    daemon.wait_for_passes("recommender", 2);

    bed.create(&deployment("web", 1, "100m", "50Mi").using("500m", "500Mi"));
    wait_until("new samples", true, || {
        bed.api.get(&checkpoint("web").path())["status"]["totalSamplesCount"].as_u64() > Some(20_160)
    });
    assert_eq!(bed.target("web"), json!({"cpu": "2406m", "memory": "4992073454"}));
    assert!(!bed.vpa("web")["status"].to_string().contains("LowConfidence"));
    wait_for("api's history under another name", || {
        let all = bed.api.list(&checkpoint("").collection());
        if all.iter().filter(|it| it["spec"]["vpaObjectName"] == "api").count() == 2 {
            Ok(())
        } else {
            Err(all)
        }
    });
    for (path, created) in untouchable {
        assert_eq!(bed.api.get(&path), created);
    }
}

#[test]
fn explain_shows_the_steps_of_a_new_vpa_long_before_the_checkpoint_interval_is_over() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1s, checkpointInterval: 100d}");
    bed.create(&deployment("web", 1, "100m", "50Mi").using("500m", "500Mi"));
    bed.create(&vpa("web", "Off"));
    let _daemon = bed.start_daemon();
    wait_until("a checkpoint", true, || bed.samples_saved("web-app") > 0);
    let explanation = bed.plimsoll(&["explain", "deployment/web"]);
    assert!(explanation.contains("500m    is the most that one pod uses now"), "{explanation}");
    assert!(
        explanation.contains("plus a margin") && !explanation.contains("none was found"),
        "{explanation}"
    );
}

#[test]
fn sigterm_saves_everything_and_never_over_a_longer_history() {
    let bed = Testbed::new();
    bed.configure(&FAST.replace("recommender: {", "recommender: {checkpointInterval: 3000d, "));
    let mut daemon = bed.start_daemon();
    daemon.wait_for_passes("recommender", 1);
    bed.create(&checkpoint("early"));
    for name in ["web", "early", "late"] {
        bed.create(&deployment(name, 1, "100m", "50Mi").using("500m", "1Gi"));
        bed.create(&vpa(name, "Off"));
        bed.wait_for_condition(name, "RecommendationProvided", "True");
    }
    assert_eq!(bed.target("early")["cpu"], "2406m", "a new VPA's first status rests on its checkpoint");
    // These are restored from a backup, say, after the daemon has read the checkpoints. One comes before the daemon's first
    // save, and one after it.
    bed.create(&vpa("unsaved", "Off"));
    bed.wait_for_condition("unsaved", "ConfigUnsupported", "True");
    bed.create(&checkpoint("unsaved"));
    bed.create(&deployment("unsaved", 1, "100m", "50Mi").using("500m", "1Gi"));
    wait_until("the merged history", true, || bed.samples_saved("unsaved-app") > 20_160);
    wait_until("the first saves", true, || {
        bed.samples_saved("web-app").min(bed.samples_saved("late-app")) > 0
    });
    bed.api.delete(&checkpoint("late").path());
    bed.create(&checkpoint("late"));
    daemon.wait_for_passes("recommender", 3);
    let (before, saved) = (bed.target("web"), bed.samples_saved("web-app"));
    daemon.signal("TERM");
    assert!(daemon.wait_for_exit().success());
    assert!(bed.api.get(&checkpoint("late").path())["status"]["totalSamplesCount"].as_u64() > Some(20_160));
    assert!(bed.samples_saved("web-app") > saved);

    bed.metrics.set_broken(true);
    let _daemon = bed.start_daemon();
    bed.wait_for_condition("web", "MetricsUnavailable", "True");
    assert_eq!(bed.target("web"), before, "the open memory peak is there too");
}

#[test]
fn a_kill_raises_the_target_and_is_saved_without_waiting_for_any_interval() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1h, checkpointInterval: 3000d}");
    let limits = "spec.template.spec.containers.0.resources.limits.memory";
    for name in ["killed", "evicted"] {
        bed.create(&deployment(name, 1, "100m", "1Gi").with(limits, "1Gi"));
        bed.create(&vpa(name, "Initial"));
    }
    let [killed, evicted] = ["killed", "evicted"].map(|name| bed.wait_until_ready(name, 1).remove(0));
    let daemon = bed.start_daemon();
    wait_until("the first pass", 2.0, || daemon.metric("plimsoll_status_writes_total"));

    let mut status = killed["status"]["containerStatuses"][0].clone();
    status["lastState"] =
        json!({"terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": Timestamp::now()}});
    let path = Object(killed).with("apiVersion", "v1").with("kind", "Pod").path();
    bed.api.patch(&format!("{path}/status"), json!({"status": {"containerStatuses": [status]}}));
    let victim = json!({"kind": "Pod", "namespace": "default", "name": evicted["metadata"]["name"], "uid": evicted["metadata"]["uid"]});
    let event = object("v1", "Event", "pressure").with("reason", "Evicted").with("involvedObject", victim);
    let event = event.annotated("offending_containers", "app").annotated("offending_containers_usage", "1Gi");
    bed.create(&event.annotated("starved_resource", "memory"));

    for name in ["killed", "evicted"] {
        wait_until("the target", json!({"memory": "1555165137"}), || bed.target(name));
        wait_for("the checkpoint", || bed.api.try_get(&checkpoint(name).path()));
    }
    bed.api.delete(&path);
    assert_eq!(
        bed.wait_until_ready("killed", 1)[0]["spec"]["containers"][0]["resources"]["limits"]["memory"],
        "1555165137"
    );
}

#[test]
fn a_crash_loses_at_most_one_interval_and_only_an_orphan_is_collected() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1s, checkpointInterval: 4s, keepOrphansFor: 2s}\nnamespaces: {exclude: [kube-system]}");
    let kept = [checkpoint("foreign"), checkpoint("excluded").with("metadata.namespace", "kube-system")];
    bed.recommend(vpa("foreign", "Off"), "{}");
    for object in kept.iter().chain(&[checkpoint("orphan"), vpa("web", "Off")]) {
        bed.create(object);
    }
    bed.create(&deployment("web", 1, "100m", "50Mi").using("500m", "1Gi"));
    bed.wait_until_ready("web", 1);
    let mut daemon = bed.start_daemon();
    wait_until("the orphan", false, || bed.api.try_get(&checkpoint("orphan").path()).is_ok());
    daemon.wait_for_passes("recommender", 6);
    daemon.signal("KILL");
    daemon.wait_for_exit();

    // A sample a second, and the last one may have been on its way.
    let (served, saved) = (bed.metrics.samples_served(), bed.samples_saved("web-app"));
    assert!(served - saved <= 4 + 1, "{saved} of {served}");
    kept.iter().for_each(|checkpoint| drop(bed.api.get(&checkpoint.path())));
}

#[test]
fn one_pass_serves_a_thousand_vpas_and_sigterm_saves_them_all() {
    const VPAS: usize = 1000;
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1h, checkpointInterval: 3000d}");
    // Each VPA has a history of its own, even where they share a target.
    let apps: Vec<_> = (0..VPAS / 50).map(|index| format!("app{index}")).collect();
    for app in &apps {
        bed.create(&deployment(app, 1, "10m", "50Mi").using("500m", "1Gi"));
        (0..50).for_each(|index| {
            drop(bed.create(&vpa(app, "Off").with("metadata.name", format!("{app}-{index}"))))
        });
    }
    apps.iter().for_each(|app| drop(bed.wait_until_ready(app, 1)));
    let mut daemon = bed.start_daemon();
    wait_until("the first pass", 1.0, || daemon.metric("vpa_recommender_execution_latency_seconds_count"));
    let recommended =
        "vpa_recommender_vpa_objects_count{update_mode=\"Off\",api=\"v1\",has_recommendation=\"true\"";
    wait_until("the VPAs with a recommendation", VPAS as f64, || daemon.metric(recommended));
    assert_eq!(daemon.metric("plimsoll_status_writes_total"), VPAS as f64);

    daemon.signal("TERM");
    assert!(daemon.wait_for_exit().success());
    let saved = bed.api.list(&checkpoint("").collection());
    assert_eq!(saved.iter().filter(|it| it["status"]["totalSamplesCount"] == 1).count(), VPAS);
}
