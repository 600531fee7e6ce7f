//! The recommender.

use serde_json::json;

use crate::{
    FAST,
    testbed::{
        Testbed,
        objects::{deployment, vpa},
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
