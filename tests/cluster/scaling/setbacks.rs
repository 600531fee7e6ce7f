use super::*;
use crate::testbed::proxy::Handling;

#[test]
fn a_node_with_a_start_up_taint_is_not_ordered_again_even_across_restarts() {
    let bed = cluster();
    let workers = group("workers", "")
        .annotated("sandbox/node", "spec: {taints: [{key: cni.example.com/pending, effect: NoSchedule}]}");
    bed.create(&workers);
    let mut daemon = bed.start_daemon();
    bed.create(&large_pods("web", 1));
    wait_until("the nodes", 1, || bed.api.list("/api/v1/nodes").len());
    for _ in 0..2 {
        assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [1]);
        assert_eq!(daemon.metric("plimsoll_pending_pods{reason=\"AwaitsNode\"}"), 1.0);
        drop(daemon);
        daemon = bed.start_daemon();
    }
    assert_eq!(status(&bed)["nodeGroups"][0]["scaleUp"]["status"], "InProgress");
    bed.api.patch("/api/v1/nodes/workers-1", json!({"spec": {"taints": null}}));
    bed.wait_until_ready("web", 1);
    assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [1]);
}

#[test]
fn each_spot_group_is_tried_once_and_then_on_demand() {
    let bed = cluster();
    let priorities = object("v1", "ConfigMap", "cluster-autoscaler-priority-expander")
        .with("metadata.namespace", "kube-system");
    bed.create(&priorities.with("data.priorities", "50:\n  - .*spot.*\n40:\n  - .*on-demand.*\n"));
    let stalled = group("spot-c", "").annotated("sandbox/stall", "no spot offers");
    let groups = [
        group("spot-a", "").annotated("sandbox/failure", "InsufficientInstanceCapacity"),
        group("spot-b", "").annotated("sandbox/failure", "VcpuLimitExceeded").declaring("labels", "only=b"),
        stalled.annotated("cluster.x-k8s.io/autoscaling-options-maxnodeprovisiontime", "3s"),
        group("on-demand", ""),
    ];
    groups.iter().for_each(|group| drop(bed.create(group)));
    let daemon = bed.start_daemon();
    bed.create(&large_pods("web", 1));
    bed.wait_until_ready("web", 1);
    assert_eq!(settled_sizes(&bed, &daemon, groups.each_ref()), [0, 0, 0, 1]);
    for group in &groups {
        let name = text(&group.0["metadata"]["name"]);
        assert_eq!(
            daemon
                .metric(&format!("plimsoll_nodes_added_total{{group=\"MachineDeployment/default/{name}\"}}")),
            1.0
        );
    }
    bed.wait_for_event("ScaleUpFailed", "InsufficientInstanceCapacity");
    bed.wait_for_event("ScaleUpTimedOut", "did not register within 3s: no spot offers");

    drop(daemon);
    let _daemon = bed.start_daemon();
    bed.create(&large_pods("picky", 1).whose("nodeSelector", "{only: b}"));
    assert!(
        refusal(&bed, "picky", "machine spot-b-1 failed: VcpuLimitExceeded").contains("its next try at 20")
    );
    let spot_b = items(&status(&bed)["nodeGroups"])[2]["scaleUp"].clone();
    assert!(
        spot_b["status"] == "Backoff" && text(&spot_b["backoffInfo"]["errorMessage"]).contains("Vcpu"),
        "{spot_b}"
    );
}

#[test]
fn a_failed_machine_is_the_one_that_goes() {
    let bed = cluster();
    let workers = group("workers", "");
    bed.create(&workers);
    let daemon = bed.start_daemon();
    let web = large_pods("web", 1);
    bed.create(&web);
    bed.wait_until_ready("web", 1);
    bed.api.patch(&workers.path(), json!({"metadata": {"annotations": {"sandbox/failure": "quota"}}}));
    bed.api.patch(&web.path(), json!({"spec": {"replicas": 3}}));
    refusal(&bed, "web", "failed: quota");
    wait_until("the machines", "machine.cluster.x-k8s.io/workers-1\n", || {
        bed.kubectl(&["get", "machines", "-o", "name"])
    });
    assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [1]);
}

#[test]
fn a_pending_pod_wakes_the_scaler_and_a_refused_resize_leads_to_the_next_group() {
    let bed = Testbed::new();
    // With this interval, only news can start a pass.
    bed.configure("nodes: {interval: 1h, clusterApi: {enabled: true}}");
    let proxy = bed.proxy();
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    daemon.wait_for_log("Cluster API's MachineDeployment CRD is not installed");
    let train = large_pods("train", 1).whose("nodeSelector", "{pool: gpu}");
    bed.create(&train);
    refusal(&bed, "train", "CRD is not installed");

    proxy
        .set_rule(|target| if target.contains("/scale") { Handling::Refuse(403) } else { Handling::Forward });
    bed.install_cluster_api(Duration::ZERO);
    let groups = [
        group("first", "pool=gpu"),
        machine_deployment("second", 1, "64", "256Gi").declaring("labels", "pool=gpu"),
    ];
    bed.create(&groups[0]);
    refusal(&bed, "train", "(the resize to 1 failed: injected fault)");
    proxy.set_rule(|_| Handling::Forward);
    bed.create(&groups[1]);
    bed.wait_for_event("TriggeredScaleUp", "[{MachineDeployment/default/second 0->1 (max: 1)}]");
    bed.wait_until_ready("train", 1);
    assert_eq!(proxy.count("first/scale"), 1);
}
