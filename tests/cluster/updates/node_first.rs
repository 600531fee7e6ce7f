//! Replacements that need a node. The sandbox's story has the plain case.

use std::time::Duration;

use super::*;

/// One node of 8 cores, of which a bystander takes 6.
fn full_cluster(nodes: &str) -> (Daemon, Testbed) {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::from_secs(2));
    bed.configure(&format!(
        "recommender: {{interval: 1s}}\nupdater: {{interval: 1s, resizeTimeouts: {{deferred: 2s}}}}\nnodes: {nodes}"
    ));
    bed.create(&deployment("bystander", 1, "6", "1Gi"));
    bed.wait_until_ready("bystander", 1);
    (bed.start_daemon(), bed)
}

#[test]
fn a_deferred_resize_gets_a_node_once_one_can_come_and_until_then_the_vpa_says_why() {
    let (daemon, bed) = full_cluster("{clusterApi: {enabled: true}}");
    let group = machine_deployment("workers", 1, "8", "16Gi").with("spec.replicas", 1);
    bed.create(&group);
    bed.create(&deployment("lodger", 1, "6", "1Gi"));
    bed.wait_until_ready("lodger", 1);
    bed.create(&small("web", 2).using("2500m", "60Mi"));
    bed.wait_until_ready("web", 2);
    bed.create(&vpa("web", "InPlaceOrRecreate"));
    let blockage = bed.wait_for_condition("web", "UpdateBlocked", "True");
    assert!(blockage.contains("none can be added") && blockage.contains("maximum size (1)"), "{blockage}");
    assert_eq!(evictions(&bed, "web"), 0);

    let maximum = json!({"cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": "5"});
    bed.api.patch(&group.path(), json!({"metadata": {"annotations": maximum}}));
    wait_until("the group's size", 2, || bed.api.get(&group.path())["spec"]["replicas"].take());
    drop(daemon);
    let daemon = bed.start_daemon();
    wait_for_cpu(&bed, "web", &[text(&bed.target("web")["cpu"]); 2]);
    daemon.wait_for_passes("updater", 2);
    assert!(!bed.kubelets.was_ever("web", PodState::Unschedulable));
    assert_eq!(bed.api.get(&group.path())["spec"]["replicas"], 2);
}

#[test]
fn room_that_a_decrease_or_a_predecessor_frees_costs_no_node() {
    let (daemon, bed) = full_cluster("{clusterApi: {enabled: true}}");
    let group = machine_deployment("workers", 5, "8", "16Gi");
    bed.create(&group);
    let slow = json!({"metadata": {"annotations": {"sandbox/resize": "InProgress"}}});
    let bystander = path_of(&bed.pods("bystander")[0]);
    bed.api.patch(&bystander, slow);
    bed.configure("updater: {interval: 1s}\nnodes: {interval: 1s, clusterApi: {enabled: true}}");
    bed.recommend(vpa("bystander", "InPlace"), "app: {cpu: 2}");
    // Each replacement fits only once its predecessor has gone, and that takes its time.
    let workload = deployment("web", 2, "1", "50Mi").having("metadata.annotations", "{sandbox/stops-in: 3s}");
    run(&bed, &workload, vpa("web", "Recreate"), "{cpu: 3}");
    wait_until("the pods that wait", 2.0, || {
        daemon.metric("plimsoll_updater_pods{reason=\"RoomBeingFreed\"}")
    });

    bed.api.patch(&bystander, json!({"metadata": {"annotations": {"sandbox/resize": null}}}));
    wait_for_cpu(&bed, "web", &["3"; 2]);
    bed.wait_for_event("WaitingForNode", "has terminated");
    assert_eq!(bed.api.get(&group.path())["spec"]["replicas"], 0);
}

#[test]
fn a_node_whose_room_others_take_is_not_followed_by_another() {
    let (daemon, bed) = full_cluster("{interval: 1s, clusterApi: {enabled: true}}");
    let group = machine_deployment("workers", 5, "4", "16Gi");
    bed.create(&group);
    run(&bed, &small("web", 2), vpa("web", "Recreate"), "{cpu: 3}");
    wait_until("the group's size", 1, || bed.api.get(&group.path())["spec"]["replicas"].take());
    bed.create(&deployment("thief", 1, "3", "1Gi"));
    bed.wait_for_event(
        "NotResized",
        "other pods took the room that group MachineDeployment/default/workers added",
    );
    bed.wait_until_ready("thief", 1);
    daemon.wait_for_passes("updater", 2);
    assert_eq!(
        (bed.api.get(&group.path())["spec"]["replicas"].take(), evictions(&bed, "web")),
        (json!(1), 0)
    );
}

#[test]
fn beside_another_autoscaler_one_pod_at_a_time_waits_for_its_node() {
    let (daemon, bed) =
        full_cluster("{otherAutoscaler: {enabled: true, largestNode: {cpu: 10, memory: 16Gi}}}");
    run(&bed, &small("web", 4), vpa("web", "Recreate"), "{cpu: 12}");
    wait_for_cpu(&bed, "web", &["100m", "100m", "100m", "Unschedulable"]);
    daemon.wait_for_passes("updater", 3);
    assert_eq!(evictions(&bed, "web"), 1);
    bed.add_node("theirs", "10", "16Gi");
    wait_for_cpu(&bed, "web", &["10", "100m", "100m", "Unschedulable"]);
}
