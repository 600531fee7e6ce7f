//! The recommender and the updater.

use serde_json::json;

use crate::{
    FAST,
    testbed::{
        Testbed,
        objects::{deployment, object, vpa},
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
fn evictions_heed_a_disruption_budget_and_then_the_tolerance() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let budget = object("policy/v1", "PodDisruptionBudget", "web")
        .with("spec", json!({"minAvailable": 4, "selector": {"matchLabels": {"app": "web"}}}));
    bed.create(&budget);
    bed.create(&deployment("web", 4, "100m", "50Mi").using("500m", "40Mi"));
    bed.create(&deployment("single", 1, "100m", "50Mi").using("500m", "40Mi"));
    bed.wait_until_ready("web", 4);
    let daemon = bed.start_daemon();
    bed.create(&vpa("web", "Recreate"));
    bed.create(&vpa("single", "Recreate"));
    bed.wait_for_event("EvictionFailed", "disruption budget");
    bed.wait_for_event("NotEvicted", "1 replica, fewer than minReplicas (2)");
    assert_eq!(bed.kubelets.fewest_ready("web", 4), Some(4));

    bed.api.delete(&budget.path());
    wait_until("the pods at the right size", 4.0, || {
        daemon.metric("plimsoll_updater_pods{reason=\"RightSize\"}")
    });
    bed.wait_until_ready("web", 4);
    daemon.wait_for_passes("updater", 2);
    assert_eq!(bed.kubelets.fewest_ready("web", 4), Some(2));
    assert_eq!((bed.events("EvictedByVPA").len(), bed.events("NotEvicted").len()), (4, 1));
}

#[test]
fn when_admission_misses_a_workload_one_eviction_is_the_last() {
    let bed = Testbed::new();
    bed.configure(FAST);
    bed.create(&deployment("web", 2, "100m", "50Mi").using("500m", "40Mi"));
    bed.wait_until_ready("web", 2);
    // Registered, but at a port that does not serve the webhook.
    let daemon = bed
        .launch(&bed.kubeconfig_of("plimsoll", "plimsoll"), &["--webhook-url=https://127.0.0.1:{dashboard}"]);
    daemon.wait_until_ready();
    bed.create(&vpa("web", "Recreate"));
    bed.wait_for_event("NotEvicted", "was created at the old size");
    bed.wait_until_ready("web", 2);
    daemon.wait_for_passes("updater", 2);
    assert_eq!(daemon.metric("plimsoll_evictions_total"), 1.0);
}
