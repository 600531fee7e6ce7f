//! The recommender.

use serde_json::json;

use crate::{
    FAST,
    testbed::{
        Testbed,
        objects::{deployment, vpa},
        wait_until,
    },
};

#[test]
fn without_metrics_there_is_no_recommendation_and_the_status_says_why() {
    let bed = Testbed::new();
    bed.metrics.set_broken(true);
    bed.configure(FAST);
    bed.create(&deployment("web", 2, "100m", "50Mi").using("500000000n", "1048576Ki"));
    bed.create(&vpa("web", "Off"));
    bed.wait_until_ready("web", 2);
    let daemon = bed.start_daemon();
    let message = bed.wait_for_condition("web", "RecommendationProvided", "False");
    assert!(message.contains("metrics.k8s.io (metrics-server is down)"), "{message}");
    assert!(bed.vpa("web")["status"]["recommendation"].is_null());

    let writes = || daemon.metric("plimsoll_status_writes_total");
    daemon.wait_for_passes("recommender", 1);
    let before = writes();
    daemon.wait_for_passes("recommender", 1);
    assert_eq!(writes(), before, "an unchanged status is not written");

    bed.metrics.set_broken(false);
    bed.wait_for_condition("web", "LowConfidence", "True");
    let recommendation = &bed.vpa("web")["status"]["recommendation"]["containerRecommendations"][0];
    assert_eq!(recommendation["target"], json!({"cpu": "587m", "memory": "1238659775"}));
    assert_eq!(recommendation["upperBound"]["cpu"], "5870m");
    assert!(bed.kubectl(&["get", "vpa"]).contains("Off    587m   1238659775   True"));
}

#[test]
fn a_young_history_is_not_written_at_every_pass_and_a_settled_target_is() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1s, minHistory: 0s}");
    bed.create(&deployment("web", 1, "587m", "1238659775").using("500m", "1Gi"));
    let autoscaler = vpa("web", "Off");
    bed.create(&autoscaler);
    let daemon = bed.start_daemon();
    wait_until("the target", "587m", || bed.target("web")["cpu"].take());
    bed.wait_for_condition("web", "RecommendationProvided", "True");

    // The bounds of a young history move with every sample.
    let writes = || daemon.metric("plimsoll_status_writes_total");
    let before = writes();
    daemon.wait_for_passes("recommender", 10);
    assert!(writes() - before <= 2.0, "{} writes in ten passes", writes() - before);

    let mut status = bed.vpa("web")["status"].take();
    status["recommendation"]["containerRecommendations"][0]["target"]["cpu"] = "560m".into();
    bed.api.patch(&format!("{}/status", autoscaler.path()), json!({"status": status}));
    wait_until("the settled target", "587m", || bed.target("web")["cpu"].take());
}
