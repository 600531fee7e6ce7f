use std::time::Duration;

use serde_json::json;

use crate::testbed::{
    Testbed,
    objects::{CAPACITY, deployment, machine_deployment},
    proxy::Handling,
    wait_until,
};

#[test]
fn nodes_on_their_way_are_not_ordered_again_even_after_a_restart() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::from_hours(1));
    bed.configure("nodes: {interval: 1s, clusterApi: {enabled: true}}");
    let workers = machine_deployment("workers", 10, "16", "64Gi");
    bed.create(&workers);
    let size = || bed.api.get(&workers.path())["spec"]["replicas"].take();

    let daemon = bed.start_daemon();
    bed.create(&deployment("big", 2, "12", "1Gi"));
    wait_until("the group's size", 2, size);
    drop(daemon);

    let daemon = bed.start_daemon();
    wait_until("the pods that await a node", 2.0, || {
        daemon.metric("plimsoll_pending_pods{reason=\"AwaitsNode\"}")
    });
    daemon.wait_for_passes("scaler", 2);
    assert_eq!(size(), 2);
}

#[test]
fn a_pending_pod_wakes_the_scaler_and_hears_the_real_cause() {
    let bed = Testbed::new();
    // With this interval, only a pod can start a pass.
    let settings = "nodes: {interval: 1h, clusterApi: {enabled: true}}";
    bed.configure(settings);
    let proxy = bed.proxy();
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    daemon.wait_for_log("Cluster API's MachineDeployment CRD is not installed");
    daemon.wait_until_ready();
    let gpu_pods =
        |name, count| deployment(name, count, "3", "1Gi").with("spec.template.spec.nodeSelector.pool", "gpu");
    let early = gpu_pods("early", 1);
    bed.create(&early);
    bed.wait_for_event("NotTriggerScaleUp", "CRD is not installed");
    bed.api.delete(&early.path());
    wait_until("the early pods", 0, || bed.pods("early").len());

    bed.install_cluster_api(Duration::ZERO);
    bed.create(&machine_deployment("general", 10, "64", "256Gi"));
    bed.create(
        &machine_deployment("gpu", 1, "4", "16Gi").annotated(&format!("{CAPACITY}labels"), "pool=gpu"),
    );
    wait_until("the lists of Cluster API's kinds", 3.0, || {
        daemon.metric("plimsoll_lists_total{kind=\"Machine")
    });
    wait_until("the cached groups", 2.0, || {
        daemon.metric("plimsoll_cache_objects{kind=\"MachineDeployment\"}")
    });
    proxy
        .set_rule(|target| if target.contains("/scale") { Handling::Refuse(403) } else { Handling::Forward });
    let train = gpu_pods("train", 1);
    bed.create(&train);
    bed.wait_for_event("NotTriggerScaleUp", "should grow from 0 to 1, but the resize failed: injected fault");

    proxy.set_rule(|_| Handling::Forward);
    bed.api.patch(&train.path(), json!({"spec": {"replicas": 2}}));
    bed.wait_for_event("TriggeredScaleUp", "[{MachineDeployment/default/gpu 0->1 (max: 1)}]");
    bed.wait_for_event(
        "NotTriggerScaleUp",
        "group MachineDeployment/default/gpu would fit it but is at its maximum size (1)",
    );
    assert_eq!(daemon.metric("plimsoll_nodes_added_total"), 1.0);
}
