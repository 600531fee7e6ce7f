//! Groups that are not what they seem, and that must not be grown in vain.

use super::*;

#[test]
fn a_declared_taint_in_the_namespace_of_kubernetes_own_taints_keeps_a_group_from_growing() {
    let bed = cluster();
    let windows = group("a-windows", "")
        .declaring("taints", "node.kubernetes.io/os=windows:NoSchedule")
        .with("spec.replicas", 1);
    let linux = machine_deployment("linux", 10, "8", "32Gi");
    [&windows, &linux].iter().for_each(|group| drop(bed.create(group)));
    let daemon = bed.start_daemon();
    bed.create(&large_pods("web", 1));
    bed.wait_until_ready("web", 1);
    assert_eq!(settled_sizes(&bed, &daemon, [&windows, &linux]), [1, 1]);
}

#[test]
fn a_label_that_an_agent_adds_late_belongs_to_the_template() {
    let bed = cluster();
    let workers = group("workers", "").annotated("sandbox/late-labels", "{feature: avx}");
    let daemon = bed.start_daemon();
    bed.create(&workers.clone().with("spec.replicas", 1));
    wait_until("the nodes", 1, || node_names(&bed).len());
    bed.create(&large_pods("web", 2).whose("nodeSelector", "{feature: avx}"));
    bed.wait_until_ready("web", 2);
    assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [2]);
}

#[test]
fn an_undeclared_taint_or_a_missing_label_or_device_costs_one_node_and_is_named() {
    let bed = cluster();
    configure(&bed, &format!("maxStartupTime: 3s, backoff: {{initial: 1s, max: 1s}}, {PROMPT_SCALE_DOWN}"));
    let with_gpu = |group: Object| group.declaring("gpu-type", "example.com/gpu").declaring("gpu-count", "1");
    let no_gpu = "status: {capacity: &none {example.com/gpu: 0}, allocatable: *none}";
    let groups = [
        group("tainted", "pool=tainted")
            .annotated("sandbox/node", "spec: {taints: [{key: team, effect: NoSchedule}]}"),
        group("bare", "pool=bare").annotated("sandbox/node", "metadata: {labels: {pool: other}}"),
        with_gpu(group("gpu", "pool=gpu")).annotated("sandbox/node", no_gpu),
    ];
    groups.iter().for_each(|group| drop(bed.create(group)));
    let daemon = bed.start_daemon();
    let pod_for = |pool: &str| large_pods(pool, 1).whose("nodeSelector", &format!("{{pool: {pool}}}"));
    for pods in [
        pod_for("tainted"),
        pod_for("bare"),
        pod_for("gpu").whose("containers.0.resources.limits", "{example.com/gpu: 1}"),
    ] {
        bed.create(&pods);
    }
    refusal(&bed, "tainted", "differ from what the group declares: they have the taint team:NoSchedule");
    refusal(&bed, "bare", "they have the label pool=other, not bare");
    refusal(&bed, "gpu", "they have 0 of example.com/gpu, not 1");
    bed.wait_for_event("TemplateCorrected", "node gpu-1 advertises no example.com/gpu");
    wait_until("the nodes", 0, || node_names(&bed).len());
    daemon.wait_for_passes("scaler", 3);
    assert_eq!(settled_sizes(&bed, &daemon, groups.each_ref()), [0; 3]);
    assert_eq!(daemon.metric("plimsoll_nodes_added_total"), 3.0);
}

#[test]
fn a_machine_that_is_stuck_deleting_does_not_keep_its_own_pods_from_a_node() {
    let bed = cluster();
    let workers = group("workers", "").with("spec.replicas", 1);
    bed.create(&workers);
    bed.create(&deployment("web", 2, "1", "1Gi"));
    bed.create(&budget("web", 1));
    bed.wait_until_ready("web", 2);
    let _daemon = bed.start_daemon();
    // The first pod is evicted and has nowhere to go, and the budget then blocks the second.
    bed.api.delete(&object("cluster.x-k8s.io/v1beta1", "Machine", "workers-1").path());
    wait_until("the old node", false, || node_names(&bed).contains(&"workers-1".into()));
    bed.wait_until_ready("web", 2);
}

#[test]
fn a_paused_group_and_another_clusters_group_are_named_and_not_grown() {
    let bed = cluster();
    let in_cluster = |name: &str, cluster: &str| group(name, "").with("spec.clusterName", cluster);
    let groups = [in_cluster("ours", "prod").with("spec.replicas", 1), in_cluster("theirs", "staging")];
    groups.iter().for_each(|group| drop(bed.create(group)));
    wait_until("the nodes", 1, || node_names(&bed).len());
    let status = format!("{}/status", groups[0].path());
    let paused =
        json!([{"type": "Paused", "status": "True", "message": "Cluster spec.paused is set to true"}]);
    bed.api.patch(&status, json!({"status": {"conditions": paused}}));
    let daemon = bed.start_daemon();
    bed.create(&large_pods("web", 2));
    let message = refusal(&bed, "web", "Cluster API has paused it: Cluster spec.paused is set to true");
    assert!(message.contains("it belongs to the cluster default/staging"), "{message}");
    assert_eq!(settled_sizes(&bed, &daemon, groups.each_ref()), [1, 0]);

    // A paused rollout does not stop a MachineDeployment from growing.
    bed.api.patch(&groups[0].path(), json!({"spec": {"paused": true}}));
    bed.api.patch(&status, json!({"status": {"conditions": null}}));
    bed.wait_until_ready("web", 2);
    assert_eq!(settled_sizes(&bed, &daemon, groups.each_ref()), [2, 0]);
}
