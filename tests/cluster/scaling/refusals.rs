use super::*;

#[test]
fn each_pending_pod_hears_its_real_cause_once_and_a_new_one_at_once() {
    let bed = cluster();
    let gpu =
        machine_deployment("gpu", 1, "4", "16Gi").declaring("labels", "pool=gpu").with("spec.replicas", 1);
    bed.create(&gpu);
    (0..5).for_each(|at| drop(bed.create(&group(&format!("g{at}"), ""))));
    bed.create(&group("paused", "").annotated("cluster.x-k8s.io/paused", ""));
    let port = "[{containerPort: 80, hostPort: 80}]";
    bed.create(&daemon_set("ingress", "500m").whose("containers.0.ports", port));
    bed.wait_until_ready("ingress", 1);
    let for_gpu = |pods: Object| pods.whose("nodeSelector", "{pool: gpu}");
    bed.create(&for_gpu(large_pods("resident", 1)));
    bed.wait_until_ready("resident", 1);
    bed.create(&claim("data"));
    let daemon = bed.start_daemon();

    let affinity = "[{matchExpressions: [{key: disk, operator: In, values: [nvme, ssd]}]}]";
    let cases = [
        (
            for_gpu(large_pods("full", 1)),
            "group MachineDeployment/default/gpu would fit it but is at its maximum size (1); raise the maximum. 5 other groups lack label pool=gpu. Group MachineDeployment/default/paused is unusable",
        ),
        (
            large_pods("unbound", 1).whose("volumes", &mounts(&["data"])),
            "scale-up: PersistentVolumeClaim data is unbound",
        ),
        (
            large_pods("picky", 1)
                .whose(&format!("affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms"), affinity),
            "required node affinity disk In (nvme, ssd)",
        ),
        (
            large_pods("shy", 1).whose(
                &format!("affinity.podAntiAffinity.{REQUIRED}"),
                &term("ingress", "kubernetes.io/hostname"),
            ),
            "required pod anti-affinity {app=ingress} by kubernetes.io/hostname",
        ),
        (
            for_gpu(large_pods("port", 1)).whose("containers.0.ports", port),
            "DaemonSet ingress holds host port 80/TCP. Change that, or add a group that suits the pod. The group also is at its maximum size (1), but raising the maximum would not help.",
        ),
        (
            deployment("huge", 1, "3600m", "1Gi"),
            "the pod requests cpu 3600m, and it has 4 allocatable of which DaemonSets take 500m",
        ),
        (
            large_pods("storing", 1).whose("containers.0.resources.requests.ephemeral-storage", "1Gi"),
            "its capacity of ephemeral-storage is unknown",
        ),
        (
            large_pods("gated", 1).whose("schedulingGates", "[{name: example.com/queue}]"),
            "scheduling gate example.com/queue",
        ),
    ];
    cases.iter().for_each(|(pods, _)| drop(bed.create(pods)));
    for (pods, cause) in &cases {
        let app = text(&pods.0["metadata"]["name"]);
        let message = refusal(&bed, app, cause);
        assert_eq!(message.contains("the pod requests"), app == "huge", "{message}");
    }
    daemon.wait_for_passes("scaler", 3);
    assert_eq!(bed.events("NotTriggerScaleUp").len(), cases.len());
    assert_eq!(daemon.metric("plimsoll_pending_pods{reason=\"GroupAtMaximum\"}"), 1.0);

    // A pod can reach a new node before a DaemonSet does, and must not take this one.
    cases[1..].iter().for_each(|(pods, _)| bed.api.delete(&pods.path()));
    configure(&bed, "maxCoresTotal: 7");
    refusal(&bed, "full", "nodes.maxCoresTotal (7)");
    bed.api.patch(&gpu.path(), json!({"metadata": {"annotations": {"cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": "2"}}}));
    refusal(&bed, "full", "would fit it but would exceed nodes.maxCoresTotal (7)");
    configure(&bed, "");
    bed.wait_until_ready("full", 1);
    assert_eq!(daemon.metric("plimsoll_nodes_added_total"), 1.0);
}

#[test]
fn an_unhealthy_cluster_and_a_quota_are_named_as_causes() {
    let bed = cluster();
    let workers = group("workers", "");
    bed.create(&workers);
    for node in ["a", "b", "c", "d"] {
        bed.add_node(node, "1", "1Gi");
        bed.api.patch(
            &format!("/api/v1/nodes/{node}/status"),
            json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
        );
    }
    let quota = object("v1", "ResourceQuota", "team").with("spec.hard.pods", "1");
    bed.create(&quota);
    wait_until("the quota's count", true, || bed.api.get(&quota.path())["status"]["used"].is_object());
    let daemon = bed.start_daemon();
    bed.create(&large_pods("web", 2));
    refusal(&bed, "web", "the cluster is unhealthy, with 4 of 4 nodes unready");
    refusal(&bed, "web", "exceeded quota: team");
    bed.wait_for_event("ClusterUnhealthy", "4 of 4");
    assert_eq!(
        (settled_sizes(&bed, &daemon, [&workers]), &status(&bed)["clusterWide"]["health"]["status"]),
        ([0], &json!("Unhealthy"))
    );

    bed.api.delete("/api/v1/nodes/d");
    bed.wait_until_ready("web", 1);
}
