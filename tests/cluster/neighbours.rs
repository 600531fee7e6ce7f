//! What makes plimsoll stand by for another autoscaler, and what does not.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    FAST,
    testbed::{
        Testbed,
        objects::{Object, deployment, machine_deployment, object, vpa},
        proxy::Handling,
        wait_until,
    },
};

fn lease(namespace: &str, name: &str, renewed: Timestamp) -> Object {
    object("coordination.k8s.io/v1", "Lease", name)
        .with("metadata.namespace", namespace)
        .with("spec.renewTime", format!("{renewed:.6}"))
}

fn first_cpu_request(pod: &Value) -> Value {
    pod["spec"]["containers"][0]["resources"]["requests"]["cpu"].clone()
}

#[test]
fn only_evidence_that_takes_cluster_rights_makes_it_yield_to_the_upstream_vpa() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let impostor = deployment("vpa-recommender", 1, "50m", "50Mi")
        .with("spec.template.spec.containers.0.image", "registry.k8s.io/autoscaling/vpa-recommender:1.7.1");
    bed.create(&impostor);
    bed.create(&lease("default", "vpa-admission-controller", Timestamp::now() + Duration::from_mins(4)));
    bed.kubectl(&[
        "create",
        "rolebinding",
        "tenant",
        "--clusterrole=cluster-admin",
        "--serviceaccount=default:default",
    ]);
    bed.wait_until_ready("vpa-recommender", 1);
    bed.recommend(vpa("web", "Initial"), "app: {cpu: 500m}");

    let daemon = bed.start_daemon();
    daemon.wait_for_passes("recommender", 1);
    bed.create(&deployment("web", 1, "100m", "50Mi"));
    assert_eq!(first_cpu_request(&bed.wait_until_ready("web", 1)[0]), "500m");
    let is_yielding = || daemon.metric("plimsoll_upstream_active") == 1.0;
    assert!(!is_yielding());

    let configurations = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    let webhook = json!({
        "name": "vpa.k8s.io", "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": "vpa", "name": "vpa-webhook"}},
    });
    bed.api.post(configurations, &json!({"metadata": {"name": "chart"}, "webhooks": [webhook]})).unwrap();
    wait_until("yielding to the webhook", true, is_yielding);
    daemon.wait_for_log("its MutatingWebhookConfiguration chart exists");
    bed.api.delete(&format!("{configurations}/chart"));
    wait_until("yielding", false, is_yielding);

    bed.kubectl(&["create", "serviceaccount", "real"]);
    bed.kubectl(&[
        "create",
        "clusterrolebinding",
        "real",
        "--clusterrole=plimsoll",
        "--serviceaccount=default:real",
    ]);
    bed.api.patch(&impostor.path(), json!({"spec": {"template": {"spec": {"serviceAccountName": "real"}}}}));
    wait_until("yielding to a pod with cluster rights", true, is_yielding);
    assert!(bed.plimsoll(&["explain", "deployment/web", "-o=json"]).contains("UpstreamActive"));
}

#[test]
fn no_group_grows_while_cluster_autoscaler_renews_its_lease_or_writes_its_status() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure("nodes: {interval: 1s, clusterApi: {enabled: true}}");
    let renewed = Timestamp::now() + Duration::from_mins(4);
    let (real, tenants) = (
        lease("kube-system", "cluster-autoscaler", renewed),
        lease("default", "cluster-autoscaler", renewed),
    );
    let workers = machine_deployment("workers", 3, "16", "64Gi");
    for object in [&real, &tenants, &workers, &deployment("big", 1, "12", "1Gi")] {
        bed.create(object);
    }
    let daemon = bed.start_daemon();
    bed.wait_for_event(
        "NotTriggerScaleUp",
        "but cluster-autoscaler is active (Lease kube-system/cluster-autoscaler",
    );
    daemon.wait_for_passes("scaler", 2);
    let status = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status";
    assert!(bed.api.try_get(status).is_err());
    assert_eq!(bed.api.get(&workers.path())["spec"]["replicas"], 0);
    assert_eq!(daemon.metric("plimsoll_cluster_autoscaler_active"), 1.0);
    assert!(bed.plimsoll(&["plan", "-o=json"]).contains("adds and removes no node"));

    bed.api.delete(&real.path());
    bed.wait_until_ready("big", 1);
    assert_eq!(daemon.metric("plimsoll_cluster_autoscaler_active"), 0.0);

    wait_until("standing by for the status", 1.0, || {
        let written = json!({"data": {"status": Timestamp::now()}});
        bed.api.patch(&format!("{status}?fieldManager=cluster-autoscaler"), written);
        daemon.metric("plimsoll_cluster_autoscaler_active")
    });
}

#[test]
fn no_group_grows_while_it_cannot_tell_whether_cluster_autoscaler_runs() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure(&format!("{FAST}nodes: {{interval: 1s, clusterApi: {{enabled: true}}}}"));
    let workers = machine_deployment("workers", 3, "16", "64Gi");
    bed.create(&workers);
    let proxy = bed.proxy();
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    daemon.wait_until_ready();
    daemon.wait_for_passes("scaler", 1);
    proxy.set_rule(|target| match target.contains("/leases?") && target.contains("cluster-autoscaler") {
        true => Handling::Refuse(500),
        false => Handling::Forward,
    });
    proxy.cut();
    wait_until("the cache to be stale", 0.0, || daemon.metric("plimsoll_cache_live"));
    bed.create(&deployment("big", 1, "12", "1Gi"));
    bed.wait_for_event("FailedScheduling", "Insufficient cpu");
    daemon.wait_for_passes("recommender", 4);
    assert_eq!(bed.api.get(&workers.path())["spec"]["replicas"], 0);

    proxy.set_rule(|_| Handling::Forward);
    bed.wait_until_ready("big", 1);
}
