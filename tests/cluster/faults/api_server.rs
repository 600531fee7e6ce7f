//! An API server, and a metrics API, that fail.

use std::time::Duration;

use super::*;

#[test]
fn a_restart_of_the_api_server_costs_no_history_and_no_leader() {
    let bed = Testbed::new();
    bed.configure(FAST);
    starved(&bed);
    bed.create(&vpa("web", "Off"));
    let service = bed.service();
    let mut leader = replica(&bed, &service);
    wait_until("a leader", true, || leader.leads());
    let follower = replica(&bed, &service);
    leader.wait_for_passes("recommender", 4);

    bed.restart_api_server(|| {
        leader.wait_for_log("no longer leading");
        for daemon in [&leader, &follower] {
            assert_eq!(
                ["/readyz", "/healthz"].map(|path| daemon.get(daemon.http_port, path).unwrap().0),
                [200; 2]
            );
            assert_eq!(daemon.metric("plimsoll_cache_live"), 0.0);
        }
    });
    wait_until("the same leader", true, || leader.leads());
    wait_until("a list after the watch has expired", true, || {
        leader.metric("plimsoll_lists_total{kind=\"Pod\"}") > 1.0
    });
    bed.api.patch(&vpa("web", "Off").path(), json!({"spec": {"updatePolicy": {"updateMode": "Initial"}}}));
    let served = bed.metrics.samples_served();
    leader.wait_for_passes("recommender", 2);
    leader.signal("INT");
    leader.wait_for_exit();
    // The outage can cut off one reading of the four pods, and the passes since have made up for that.
    assert!(
        bed.samples_saved("web-app") >= 4 * served,
        "the samples from before the outage are in the checkpoint"
    );

    bed.api.patch(&vpa("web", "Off").path(), json!({"spec": {"updatePolicy": {"updateMode": "Recreate"}}}));
    assert_replaced_once(&bed, &follower);
}

#[test]
fn throttling_a_hung_watch_and_a_partition_stop_evictions_and_not_admission() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let proxy = bed.proxy();
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    starved(&bed);
    let (pod, paused) = (sizeable(&bed), vpa("web", "Recreate").annotated("plimsoll.dev/paused", "true"));
    bed.create(&paused);
    bed.wait_for_condition("web", "UpdateBlocked", "True");

    // The connection that is open says nothing more, as nothing happens, and the next one hangs.
    proxy.set_rule(
        |it| if it.contains("/poddisruptionbudgets?") { Handling::Hang } else { Handling::Forward },
    );
    let age = "plimsoll_cache_age_seconds{kind=\"PodDisruptionBudget\"}";
    wait_until("a silent watch", true, || daemon.metric(age) > 5.0);
    bed.api.patch(&paused.path(), json!({"metadata": {"annotations": null}}));
    assert!(daemon.wait_for_log("changing no pod").contains("PodDisruptionBudget objects: no answer"));

    for fault in [(|_| Handling::Refuse(429)) as fn(&str) -> Handling, |_| Handling::Hang] {
        wait_until("a leader", true, || daemon.leads());
        proxy.set_rule(fault);
        proxy.cut();
        wait_until("a leader", false, || daemon.leads());
        assert!(is_sized(&bed, &pod) && daemon.get(daemon.http_port, "/readyz").unwrap().0 == 200);
        proxy.set_rule(|it| {
            if it.starts_with("/api/v1/pods?") { Handling::Refuse(503) } else { Handling::Forward }
        });
        proxy.cut();
    }
    assert_eq!(evictions(&bed), 0);
    proxy.set_rule(|_| Handling::Forward);
    assert_replaced_once(&bed, &daemon);
}

#[test]
fn a_hung_watch_stops_a_scale_up() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure("nodes: {interval: 1s, clusterApi: {enabled: true}}");
    let (proxy, group) = (bed.proxy(), machine_deployment("workers", 5, "16", "32Gi"));
    bed.create(&group);
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    wait_until("a leader", true, || daemon.get(daemon.http_port, "/readyz").is_some() && daemon.leads());
    proxy.set_rule(|it| if it.starts_with("/api/v1/nodes?") { Handling::Hang } else { Handling::Forward });
    wait_until("a silent watch", true, || daemon.metric("plimsoll_cache_age_seconds{kind=\"Node\"}") > 5.0);

    bed.create(&deployment("large", 1, "12", "1Gi"));
    assert!(daemon.wait_for_log("resizing no group").contains("Node objects: no answer"));
    assert_eq!(proxy.count("/scale"), 0);
    proxy.set_rule(|_| Handling::Forward);
    proxy.cut();
    bed.wait_until_ready("large", 1);
}

#[test]
fn history_is_saved_at_the_end_though_the_api_server_throttles() {
    let bed = Testbed::new();
    bed.configure(FAST);
    starved(&bed);
    bed.create(&vpa("web", "Off"));
    let proxy = bed.proxy();
    let mut daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.wait_for_condition("web", "RecommendationProvided", "True");
    proxy.set_rule(|it| if it.contains("checkpoints") { Handling::Refuse(429) } else { Handling::Forward });
    daemon.wait_for_passes("recommender", 1);

    daemon.signal("INT");
    daemon.wait_for_log("cannot save a checkpoint");
    proxy.set_rule(|_| Handling::Forward);
    daemon.wait_for_exit();
    assert!((0..=4).contains(&(4 * bed.metrics.samples_served() - bed.samples_saved("web-app"))));
}

#[test]
fn a_metrics_api_that_is_absent_or_talks_nonsense_changes_no_size() {
    let bed = Testbed::new();
    bed.configure(FAST);
    bed.create(&deployment("web", 2, "587m", "250Mi").using("500m", "60Mi"));
    bed.wait_until_ready("web", 2);
    bed.create(&vpa("web", "Recreate"));
    let proxy = bed.proxy();
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    let target = json!({"cpu": "587m", "memory": "250Mi"});
    wait_until("the target", target.clone(), || bed.target("web"));

    bed.api.delete("/apis/apiregistration.k8s.io/v1/apiservices/v1beta1.metrics.k8s.io");
    bed.wait_for_condition("web", "MetricsUnavailable", "True");
    bed.metrics.register(&bed.api, "metrics.k8s.io");
    for (cpu, memory) in [("-5", "-1Gi"), ("NaN", "lots"), ("9e18", "8Ei"), ("18446744073709551615n", "16Pi")]
    {
        bed.kubectl(&[
            "annotate",
            "pods",
            "--all",
            "--overwrite",
            &format!("sandbox/cpu={cpu}"),
            &format!("sandbox/memory={memory}"),
        ]);
        daemon.wait_for_passes("recommender", 1);
    }
    for reply in ["<html>", r#"{"items": 7}"#, r#"{"items": [null, {}, {"containers": 1}]}"#] {
        proxy.set_rule(move |it| {
            if it.contains("metrics.k8s.io") { Handling::Answer(reply) } else { Handling::Forward }
        });
        daemon.wait_for_passes("recommender", 1);
    }
    assert_eq!((bed.target("web"), evictions(&bed)), (target, 0));
    assert_eq!(daemon.metric("plimsoll_actor_restarts_total"), 0.0);
}
