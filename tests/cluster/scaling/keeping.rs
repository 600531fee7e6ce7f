//! Nodes that must not go too early, and nodes that must not stay for ever.

use super::{removals::lopsided, *};
use crate::testbed::{Cloud, PodState};

#[test]
fn pods_spread_over_hosts_are_gathered_only_if_their_spread_honours_taints() {
    let bed = cluster();
    let groups = ["Honor", "Ignore"].map(|policy| {
        let app = policy.to_lowercase();
        let workers = group(&app, &format!("pool={app}")).with("spec.replicas", 3);
        bed.create(&workers);
        wait_until("the nodes", 3, || node_names(&bed).iter().filter(|name| name.starts_with(&app)).count());
        wait_until("the taints", "", || {
            bed.kubectl(&["get", "nodes", "-o", "jsonpath={.items[*].spec.taints}"])
        });
        let pods = deployment(&app, 3, "100m", "50Mi")
            .whose("nodeSelector", &format!("{{pool: {app}}}"))
            .whose("topologySpreadConstraints", &spread(&app, "kubernetes.io/hostname"));
        bed.create(&pods.whose("topologySpreadConstraints.0.nodeTaintsPolicy", policy));
        bed.wait_until_ready(&app, 3);
        workers
    });
    configure(&bed, PROMPT_SCALE_DOWN);
    let daemon = bed.start_daemon();
    wait_until("the sizes", [1, 3], || settled_sizes(&bed, &daemon, groups.each_ref()));
    bed.wait_until_ready("honor", 3);
    assert!(!bed.kubelets.was_ever("ignore", PodState::Terminating));
    assert_eq!(daemon.metric("plimsoll_nodes_added_total"), 0.0);
}

#[test]
fn a_machine_that_never_comes_holds_up_no_other_groups_scale_down() {
    let bed = cluster();
    bed.create(&group("idle", "pool=idle").with("spec.replicas", 1));
    bed.create(&group("stalled", "pool=stalled").annotated("sandbox/stall", "no offers"));
    bed.create(&large_pods("web", 1).whose("nodeSelector", "{pool: stalled}"));
    wait_until("the nodes", 1, || node_names(&bed).len());
    let daemon = bed.start_daemon();
    bed.wait_for_event("TriggeredScaleUp", "stalled 0->1");
    configure(&bed, &PROMPT_SCALE_DOWN.replace("delayAfterAdd: 0s", "delayAfterAdd: 1h"));
    wait_until("the nodes", 0, || node_names(&bed).len());
    assert_eq!(daemon.metric("plimsoll_pending_pods{reason=\"AwaitsNode\"}"), 1.0);
}

#[test]
fn a_machine_and_its_csi_plugin_stay_until_its_volume_is_detached() {
    let (bed, workers) = lopsided();
    bed.create(&daemon_set("csi", "10m"));
    bed.wait_until_ready("csi", 2);
    bind_claim(&bed, "data", "{csi: {driver: disks, volumeHandle: one}}");
    let spec =
        json!({"attacher": "disks", "nodeName": "workers-2", "source": {"persistentVolumeName": "data"}});
    let attachment = object("storage.k8s.io/v1", "VolumeAttachment", "data").global().with("spec", spec);
    bed.create(&attachment);
    let status = "/api/v1/nodes/workers-2/status";
    bed.api.patch(status, json!({"status": {"volumesInUse": ["kubernetes.io/csi/disks^one"]}}));
    configure(&bed, PROMPT_SCALE_DOWN);
    let daemon = bed.start_daemon();

    let assert_stays = |volume: &str| {
        await_node_reason(&bed, "workers-2", &format!("it still holds 1 volume ({volume})"));
        daemon.wait_for_passes("scale-down", 2);
        assert_eq!((size(&bed, &workers), bed.kubelets.was_ever("csi", PodState::Terminating)), (2, false));
    };
    assert_stays("data");
    bed.api.delete(&attachment.path());
    assert_stays("kubernetes.io/csi/disks^one");
    bed.api.patch(status, json!({"status": {"volumesInUse": null}}));
    wait_until("the nodes", ["workers-1"], || node_names(&bed));
    assert!(bed.kubelets.was_ever("csi", PodState::Terminating));
}

#[test]
fn an_empty_node_stays_for_the_pod_that_cluster_api_is_slow_to_drain() {
    let bed = cluster();
    let workers = group("workers", "").with("spec.replicas", 1);
    bed.create(&workers);
    bed.create(&large_pods("db", 1));
    bed.create(&budget("db", 0));
    bed.wait_until_ready("db", 1);
    // A rollout adds the new Machine first, and then deletes the old one.
    bed.api.patch(&workers.path(), json!({"spec": {"replicas": 2}}));
    wait_until("the nodes", 2, || node_names(&bed).len());
    let old = object("cluster.x-k8s.io/v1beta1", "Machine", "workers-1");
    bed.api.patch(
        &old.path(),
        json!({"metadata": {"annotations": {"cluster.x-k8s.io/delete-machine": "rollout"}}}),
    );
    bed.api.patch(&workers.path(), json!({"spec": {"replicas": 1}}));
    wait_until("the deletion", true, || {
        bed.api.get(&old.path())["metadata"]["deletionTimestamp"].is_string()
    });
    configure(&bed, PROMPT_SCALE_DOWN);
    let daemon = bed.start_daemon();
    wait_until("the nodes kept", 1.0, || {
        daemon.metric("plimsoll_scale_down_nodes{reason=\"KeptForOthers\"}")
    });
    await_node_reason(&bed, "workers-2", "whose node workers-1 is cordoned, not Ready or being removed");

    bed.api.delete(&budget("db", 0).path());
    wait_until("the nodes", ["workers-2"], || node_names(&bed));
    bed.wait_until_ready("db", 1);
    assert_eq!(
        (settled_sizes(&bed, &daemon, [&workers]), daemon.metric("plimsoll_nodes_added_total")),
        ([1], 0.0)
    );
}

#[test]
fn two_dead_nodes_go_and_no_other_under_either_order_of_deletion() {
    for version in ["v1beta1", "v1beta2"] {
        let bed = without_nodes();
        Cloud { management: bed.api.clone(), workload: bed.api.clone(), version, boot_time: Duration::ZERO }
            .start();
        let workers = group("workers", "").with("apiVersion", format!("cluster.x-k8s.io/{version}"));
        bed.create(&workers.clone().with("spec.replicas", 3));
        bed.create(&large_pods("web", 3));
        bed.wait_until_ready("web", 3);
        bed.api.patch(&workers.path(), json!({"spec": {"replicas": 5}}));
        wait_until("the nodes", 5, || node_names(&bed).len());
        for dead in ["workers-4", "workers-5"] {
            let status = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
            bed.api.patch(&format!("/api/v1/nodes/{dead}/status"), status);
        }
        configure(&bed, &PROMPT_SCALE_DOWN.replace('}', ", unreadyTime: 1s}"));
        let daemon = bed.start_daemon();
        wait_until("the nodes", ["workers-1", "workers-2", "workers-3"], || node_names(&bed));
        assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [3]);
        assert_eq!(daemon.metric("plimsoll_removals_undone_total"), 0.0);
        assert!(!bed.kubelets.was_ever("web", PodState::Terminating));
    }
}

#[test]
fn explain_lists_every_obstacle_and_a_pod_stays_if_its_replacement_would_be_refused() {
    let (bed, _) = lopsided();
    bed.kubectl(&["cordon", "workers-1"]);
    let class = object("scheduling.k8s.io/v1", "PriorityClass", "gold").global().with("value", 100);
    let account = object("v1", "ServiceAccount", "robot");
    [&class, &account, &budget("web", 0)].iter().for_each(|object| drop(bed.create(object)));
    let orphan = deployment("orphan", 1, "100m", "50Mi")
        .whose("priorityClassName", "gold")
        .whose("serviceAccountName", "robot");
    bed.create(&orphan.whose("volumes", "[{name: cache, emptyDir: {}}]"));
    bed.wait_until_ready("orphan", 1);
    bed.kubectl(&["uncordon", "workers-1"]);
    [&class, &account].iter().for_each(|object| bed.api.delete(&object.path()));
    bed.kubectl(&[
        "annotate",
        "node",
        "workers-2",
        "cluster-autoscaler.kubernetes.io/scale-down-disabled=true",
    ]);
    configure(&bed, PROMPT_SCALE_DOWN);

    let node = yaml(&bed.plimsoll(&["explain", "node/workers-2", "-o", "json"]))["node"].take();
    let mut reasons: Vec<_> = items(&node["obstacles"]).iter().map(|it| text(&it["reason"])).collect();
    reasons.sort();
    let expected = [
        &["LocalStorage"][..],
        &["PodDisruptionBudget"; 3],
        &["ReplacementRefused"; 2],
        &["ScaleDownDisabled"],
    ];
    assert_eq!((reasons, items(&node["podList"]).len()), (expected.concat(), 4));
    assert!(node["hourlyCost"].as_f64() > Some(0.0) && node["priceSource"] == "Estimate", "{node}");
    let table = bed.plimsoll(&["explain", "node/workers-2"]);
    assert!(
        table.contains("PriorityClass gold") && table.contains("blocked: PodDisruptionBudget"),
        "{table}"
    );

    // The daemon sees the same, under its own permissions.
    bed.kubectl(&["annotate", "node", "workers-2", "cluster-autoscaler.kubernetes.io/scale-down-disabled-"]);
    bed.api.delete(&budget("web", 0).path());
    configure(&bed, &PROMPT_SCALE_DOWN.replace('}', ", skipLocalStorage: false}"));
    let daemon = bed.start_daemon();
    wait_until("the nodes kept", 1.0, || {
        daemon.metric("plimsoll_scale_down_nodes{reason=\"ReplacementRefused\"}")
    });
    [&class, &account].iter().for_each(|object| drop(bed.create(object)));
    wait_until("the nodes", ["workers-1"], || node_names(&bed));
}
