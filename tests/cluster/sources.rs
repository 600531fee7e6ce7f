//! History from a real Prometheus, and live samples from the external metrics API.

use std::fs;

use serde_json::json;

use crate::history::checkpoint;
use crate::testbed::{
    Testbed,
    objects::{deployment, vpa},
    proxy::Handling,
    wait_for, wait_until,
};

#[test]
fn eight_days_load_once_prometheus_is_back_and_nothing_shrinks_meanwhile() {
    let bed = Testbed::new();
    // Fewer samples than one whole query needs, so that the daemon must split further.
    let prometheus = bed.start_prometheus(&["--query.max-samples=2000"]);
    prometheus.record_usage("web-5d8f7c9b64-x7k2p", 96..192, 2.0, 2 << 30);
    prometheus.record_usage("web-renamed", 0..96, 2.0, 2 << 30);
    for (series, labels) in [
        ("kube_pod_owner", [("pod", "web-renamed"), ("owner_kind", "ReplicaSet"), ("owner_name", "web-2")]),
        (
            "kube_replicaset_owner",
            [("replicaset", "web-2"), ("owner_kind", "Deployment"), ("owner_name", "web")],
        ),
    ] {
        prometheus.record(series, &labels, &(0..1), |_| 1.0);
    }
    prometheus.record_usage("web-api-5d8f7c9b64-x7k2p", 0..48, 7.0, 20 << 30);

    let secret = bed.scratch().join("secret");
    fs::write(&secret, "s3cret\n").unwrap();
    let configure = |credentials: &str| {
        bed.configure(&format!(
            "updater: {{interval: 1s}}\nrecommender: {{interval: 1s, checkpointInterval: 1s, minHistory: 0s, \
             prometheus: {{url: '{}', step: 30s, tenant: 42, {credentials}}}}}",
            prometheus.url
        ));
    };
    configure(&format!("caFile: {:?}, bearerTokenFile: {secret:?}, length: 9d", prometheus.ca_file));
    bed.create(&deployment("web", 2, "2406m", "2539377048").using("100m", "300Mi"));
    let autoscaler = vpa("web", "Recreate");
    bed.create(&autoscaler);
    let target = json!({"cpu": "2406m", "memory": "2539377048"});
    let published = json!({"containerRecommendations": [{"containerName": "app", "target": target}]});
    bed.api.patch(&format!("{}/status", autoscaler.path()), json!({"status": {"recommendation": published}}));
    bed.wait_until_ready("web", 2);

    let daemon = bed.start_daemon();
    let wait_for_message = |part: &str| {
        wait_until(part, true, || bed.wait_for_condition("web", "FetchingHistory", "True").contains(part));
    };
    wait_for_message("503 Service Unavailable");
    prometheus.admit(&[("authorization", "Bearer s3cret"), ("x-scope-orgid", "another")]);
    wait_for_message("401 Unauthorized");
    daemon.wait_for_passes("updater", 2);
    assert_eq!(bed.target("web"), target);

    prometheus.admit(&[("authorization", "Bearer s3cret"), ("x-scope-orgid", "42")]);
    let minutes = || bed.samples_saved("web-app");
    wait_until("eight days in the checkpoint", true, || minutes() > 8 * 1440 - 10);
    assert!(!bed.vpa("web")["status"].to_string().contains("FetchingHistory"));
    assert_eq!(bed.target("web"), target);
    assert_eq!(daemon.metric("plimsoll_evictions_total"), 0.0);

    // New settings start another search, which adds nothing a second time.
    let peaks = || bed.api.get(&checkpoint("web").path())["status"]["memoryHistogram"].take();
    let before = peaks();
    prometheus.admit(&[("authorization", "Basic bWU6czNjcmV0")]);
    configure(&format!("insecureSkipVerify: true, username: me, passwordFile: {secret:?}, length: 10d"));
    wait_until("another load", 2.0, || daemon.metric("plimsoll_history_loads_total{result=\"loaded\"}"));
    daemon.wait_for_passes("recommender", 2);
    assert_eq!(peaks(), before);
    assert!(!daemon.logged().contains("s3cret"));
}

#[test]
fn a_workload_that_prometheus_does_not_know_gets_plausible_bounds() {
    let bed = Testbed::new();
    let prometheus = bed.start_prometheus(&[]);
    prometheus.admit(&[]);
    let settings =
        json!({"url": prometheus.url, "caFile": prometheus.ca_file, "matchers": "job=\"kubelet\""});
    bed.configure(&json!({"recommender": {"interval": "1h", "prometheus": settings}}).to_string());
    let _daemon = bed.start_daemon();
    bed.create(&vpa("web.v2", "Off"));
    bed.create(&vpa("quotes", "Off").with("spec.targetRef.name", "a\"}[(\\"));
    bed.create(&deployment("web.v2", 1, "5m", "50Mi").using("15m", "130Mi"));
    wait_for("the search to end", || {
        let message = bed.wait_for_condition("web.v2", "LowConfidence", "True");
        if message.contains("Prometheus has nothing earlier") { Ok(()) } else { Err(message) }
    });
    let status = bed.vpa("web.v2")["status"].take();
    assert!(!status.to_string().contains("FetchingHistory"), "{status}");
    let upper = &status["recommendation"]["containerRecommendations"][0]["upperBound"];
    assert_eq!(*upper, json!({"cpu": "250m", "memory": "2500Mi"}));
    bed.wait_for_condition("quotes", "ConfigUnsupported", "True");
}

#[test]
fn external_metrics_serve_whether_or_not_the_adapter_names_the_pods() {
    let bed = Testbed::new();
    bed.metrics.serve_external(&bed.api);
    bed.create(&deployment("web", 2, "100m", "50Mi").using("500m", "1Gi"));
    bed.create(&vpa("web", "Off"));
    let configure = |memory: &str| {
        let external = json!({"enabled": true, "series": {"cpu": "cpu", "memory": memory}});
        bed.configure(&json!({"recommender": {"interval": "1s", "externalMetrics": external}}).to_string());
    };
    configure("misspelt");
    let _daemon = bed.start_daemon();
    wait_until("the target", json!({"cpu": "587m"}), || bed.target("web"));
    let message = bed.wait_for_condition("web", "MetricsUnavailable", "True");
    assert!(message.starts_with("misspelt cannot be read from external.metrics.k8s.io"), "{message}");

    configure("memory");
    wait_until("the target", json!({"cpu": "587m", "memory": "1238659775"}), || bed.target("web"));
}

#[test]
fn a_vpa_that_chooses_adaptive_learns_from_prometheus_and_keeps_that_over_a_restart() {
    let bed = Testbed::new();
    let prometheus = bed.start_prometheus(&[]);
    prometheus.admit(&[]);
    prometheus.record_usage("web-5d8f7c9b64-x7k2p", 0..48, 0.5, 1000 << 20);
    let source = format!("prometheus: {{url: '{}', caFile: {:?}}}", prometheus.url, prometheus.ca_file);
    bed.configure(&format!("recommender: {{interval: 1s, {source}}}"));
    bed.create(&deployment("web", 2, "2", "2Gi").using("500m", "1000Mi"));
    bed.wait_until_ready("web", 2);
    let mut daemon = bed.start_daemon();
    let choosing = |model| vpa("web", "Off").annotated("plimsoll.dev/model", model);
    assert!(bed.dry_run(&choosing("clever")).is_err());
    bed.create(&choosing("adaptive"));
    wait_until("the adaptive target", "522m", || bed.target("web")["cpu"].take());
    let target = bed.target("web");

    daemon.signal("INT");
    daemon.wait_for_exit();
    bed.configure("recommender: {interval: 1s}");
    bed.start_daemon().wait_for_passes("recommender", 2);
    assert_eq!(bed.target("web"), target);
}

#[test]
fn an_answer_that_is_partial_or_mixes_clusters_fails_the_load() {
    let bed = Testbed::new();
    let prometheus = bed.start_prometheus(&[]);
    prometheus.admit(&[]);
    for cluster in ["prod", "staging"] {
        let pod = format!("web-5d8f7c9b64-{}", if cluster == "prod" { "x7k2p" } else { "b9w4z" });
        let labels = [("container", "app"), ("pod", &*pod), ("cluster", cluster)];
        prometheus.record("container_memory_working_set_bytes", &labels, &(0..3), |_| 1e9);
    }
    let partial = bed.proxy();
    partial.set_rule(|target| match target.ends_with("/series") {
        true => Handling::Answer(r#"{"status": "success", "data": []}"#),
        false => Handling::Answer(r#"{"status": "success", "isPartial": true, "data": {"result": []}}"#),
    });
    let configure = |url: &str, matchers: &str| {
        let source = json!({"url": url, "caFile": prometheus.ca_file, "matchers": matchers});
        bed.configure(&json!({"recommender": {"interval": "1s", "prometheus": source}}).to_string());
    };
    let fails_with = |words: &str| {
        wait_until(words, true, || bed.wait_for_condition("web", "FetchingHistory", "True").contains(words));
    };
    configure(&partial.url(), "");
    bed.create(&deployment("web", 1, "100m", "50Mi").using("5m", "60Mi"));
    bed.create(&vpa("web", "Off"));
    let daemon = bed.start_daemon();
    fails_with("the answer is partial");
    configure(&prometheus.url, "");
    fails_with("the series are from several clusters, cluster=");
    let loads = || daemon.metric("plimsoll_history_loads_total{result=\"loaded\"}");
    assert_eq!(loads(), 0.0);
    configure(&prometheus.url, "cluster=\"prod\"");
    wait_until("the load", 1.0, loads);
}

#[test]
fn a_load_fails_too_if_only_another_cluster_has_run_the_workload() {
    let bed = Testbed::new();
    let prometheus = bed.start_prometheus(&[]);
    prometheus.admit(&[]);
    for [namespace, pod, cluster] in
        [["default", "web-5d8f7c9b64-x7k2p", "staging"], ["kube-system", "dns", "prod"]]
    {
        let labels = [("container", "app"), ("namespace", namespace), ("pod", pod), ("cluster", cluster)];
        prometheus.record("container_memory_working_set_bytes", &labels, &(0..3), |_| 1e9);
    }
    let source = json!({"url": prometheus.url, "caFile": prometheus.ca_file, "matchers": ""});
    bed.configure(&json!({"recommender": {"interval": "1s", "prometheus": source}}).to_string());
    bed.create(&deployment("web", 1, "100m", "50Mi").using("5m", "60Mi"));
    bed.create(&vpa("web", "Off"));
    let _daemon = bed.start_daemon();
    wait_until("the cause", true, || {
        bed.wait_for_condition("web", "FetchingHistory", "True").contains("from several clusters")
    });
}
