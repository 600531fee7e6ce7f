use std::time::Duration;

use serde_json::json;

use crate::{
    FAST,
    testbed::{
        Testbed,
        objects::{deployment, object, vpa},
        proxy::Handling,
        wait_until,
    },
};

const CACHED_PODS: &str = "plimsoll_cache_objects{kind=\"Pod\"}";

#[test]
fn nothing_acts_before_every_kind_is_listed() {
    let bed = Testbed::new();
    bed.configure(FAST);
    bed.create(&deployment("web", 2, "100m", "50Mi").using("500m", "60Mi"));
    bed.create(&vpa("web", "Recreate"));
    bed.wait_until_ready("web", 2);

    let proxy = bed.proxy();
    proxy.set_rule(
        |target| if target.contains("/replicasets") { Handling::Refuse(503) } else { Handling::Forward },
    );
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    wait_until("five failed lists", true, || proxy.count("/replicasets") >= 5);
    let (status, cause) = daemon.get(daemon.http_port, "/readyz").unwrap();
    assert!(status == 503 && cause.contains("ReplicaSet"), "{status} {cause}");
    assert_eq!(daemon.get(daemon.http_port, "/healthz").unwrap().0, 200);
    assert_eq!([proxy.count("metrics.k8s.io"), proxy.count("PATCH /apis"), proxy.count("/eviction")], [0; 3]);

    proxy.set_rule(|_| Handling::Forward);
    bed.wait_for_condition("web", "RecommendationProvided", "True");
}

#[test]
fn an_expired_watch_and_a_relist_that_breaks_off_lose_nothing() {
    let bed = Testbed::new();
    let web = deployment("web", 6, "100m", "50Mi");
    bed.create(&web);
    bed.wait_until_ready("web", 6);
    let proxy = bed.proxy();
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    daemon.wait_until_ready();
    wait_until("the cached pods", 6.0, || daemon.metric(CACHED_PODS));

    // A 410 comes as an event in the stream, or as the reply's status.
    for (expire, replicas) in [(Handling::EndWatch as fn(u16) -> Handling, 5), (Handling::Refuse, 3)] {
        let broken_off = proxy.count("continue=");
        proxy.set_rule(move |target| match target {
            _ if !target.starts_with("/api/v1/pods") => Handling::Forward,
            _ if target.contains("watch=") => expire(410),
            _ if target.contains("continue=") => Handling::Refuse(500),
            _ => Handling::ForwardAs(target.replace("limit=500", "limit=2")),
        });
        let before = daemon.metric(CACHED_PODS);
        proxy.cut();
        wait_until("a relist that breaks off", true, || proxy.count("continue=") > broken_off);
        bed.api.patch(&web.path(), json!({"spec": {"replicas": replicas}}));
        wait_until("the real pods", replicas, || bed.api.list("/api/v1/namespaces/default/pods").len());
        let broken_off = proxy.count("continue=");
        wait_until("another", true, || proxy.count("continue=") > broken_off);
        assert_eq!(daemon.metric(CACHED_PODS), before, "half a list must remove nothing");

        proxy.set_rule(|target| Handling::ForwardAs(target.replace("limit=500", "limit=2")));
        wait_until("the cached pods", replicas as f64, || daemon.metric(CACHED_PODS));
    }
    let lists = daemon.metric("plimsoll_lists_total{kind=\"Node\"}");
    assert_eq!(lists, 1.0, "a watch that is merely cut resumes without a list");
}

#[test]
fn an_undecodable_object_stops_no_other() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure(&format!("{FAST}nodes: {{clusterApi: {{enabled: true}}}}"));
    // The CRD's pattern lets this exponent through, and no parser of quantities takes it.
    let bound = |max| json!([{"containerName": "*", "maxAllowed": {"cpu": max}}]);
    let odd = vpa("odd", "Off").with("spec.resourcePolicy.containerPolicies", bound("1e1.5"));
    bed.create(&odd);
    bed.create(&deployment("web", 1, "100m", "50Mi").using("500m", "60Mi"));
    bed.create(&vpa("web", "Off"));
    let daemon = bed.start_daemon();
    let unreadable = |kind| daemon.metric(&format!("plimsoll_cache_unreadable_objects{{kind=\"{kind}\"}}"));

    bed.wait_for_condition("web", "RecommendationProvided", "True");
    assert_eq!(unreadable("VerticalPodAutoscaler"), 1.0);
    assert!(daemon.wait_for_log("default/odd").contains("containerPolicies[0].maxAllowed.cpu"));

    // The same when it comes by watch.
    wait_until("the list of Machines", 1.0, || daemon.metric("plimsoll_lists_total{kind=\"Machine\"}"));
    let machine = |name| object("cluster.x-k8s.io/v1beta1", "Machine", name);
    bed.create(&machine("odd").with("spec.providerID", 7));
    bed.create(&machine("sound"));
    wait_until("the cached Machines", 1.0, || daemon.metric("plimsoll_cache_objects{kind=\"Machine\"}"));
    assert_eq!(unreadable("Machine"), 1.0);

    bed.api.patch(&odd.path(), json!({"spec": {"resourcePolicy": {"containerPolicies": bound("1")}}}));
    bed.wait_for_condition("odd", "ConfigUnsupported", "True");
    assert_eq!(unreadable("VerticalPodAutoscaler"), 0.0);
}
