use super::*;

#[test]
fn a_zone_spread_gets_its_nodes_in_the_empty_zone_alone() {
    let bed = cluster();
    let groups = ["b", "c", "a"]
        .map(|zone| machine_deployment(zone, 10, "8", "32Gi").declaring("labels", &format!("{ZONE}={zone}")));
    // Zones b and c hold 20 pods each and are full.
    for zone in ["b", "c"] {
        bed.add_node(zone, "20", "32Gi");
        bed.api.patch(&format!("/api/v1/nodes/{zone}"), json!({"metadata": {"labels": {ZONE: zone}}}));
    }
    groups.iter().for_each(|group| drop(bed.create(group)));
    bed.create(&deployment("web", 60, "1", "1Mi").whose("topologySpreadConstraints", &spread("web", ZONE)));
    wait_until("the pods that fit", 40, || {
        bed.pods("web").iter().filter(|pod| pod["spec"]["nodeName"].is_string()).count()
    });
    let daemon = bed.start_daemon();
    bed.wait_until_ready("web", 60);
    assert_eq!(settled_sizes(&bed, &daemon, groups.each_ref()), [0, 0, 3]);
}

#[test]
fn volumes_choose_the_zone_and_fill_the_attach_limit() {
    let bed = cluster();
    let key = "topology.ebs.csi.aws.com/zone";
    let groups = ["eu-1a", "eu-1b"].map(|zone| {
        group(zone, &format!("{key}={zone}"))
            .annotated("sandbox/drivers", "[{name: ebs.csi.aws.com, nodeID: i, allocatable: {count: 25}}]")
    });
    groups.iter().for_each(|group| drop(bed.create(group)));
    let daemon = bed.start_daemon();
    let disks: Vec<_> = (0..26).map(|at| format!("disk{at}")).collect();
    for disk in &disks {
        let terms = format!("[{{matchExpressions: [{{key: {key}, operator: In, values: [eu-1b]}}]}}]");
        let volume = format!(
            "{{awsElasticBlockStore: {{volumeID: vol-{disk}}}, nodeAffinity: {{required: {{nodeSelectorTerms: {terms}}}}}}}"
        );
        bind_claim(&bed, disk, &volume);
    }
    for (app, claims, expected) in [("many", &disks[..25], [0, 1]), ("one", &disks[25..], [0, 2])] {
        bed.create(&deployment(app, 1, "100m", "1Mi").whose("volumes", &mounts(claims)));
        bed.wait_until_ready(app, 1);
        assert_eq!(settled_sizes(&bed, &daemon, groups.each_ref()), expected);
    }
    assert_eq!(bed.events("TriggeredScaleUp")[0].split_once(": ").unwrap().0, "pod triggered scale-up");
}

#[test]
fn daemon_sets_at_their_real_size_call_for_a_larger_node_and_a_template_outlasts_its_node_and_a_restart() {
    let bed = cluster();
    let tight = machine_deployment("tight", 10, "16", "64Gi");
    // Nothing is declared about this one, which starts with a member.
    let size_of_node =
        "{status: {capacity: {cpu: 32, memory: 128Gi}, allocatable: {cpu: 31, memory: 120Gi}}}";
    let mut roomy = machine_deployment("roomy", 10, "", "")
        .annotated("sandbox/node", size_of_node)
        .with("spec.replicas", 1);
    roomy.0["metadata"]["annotations"].as_object_mut().unwrap().retain(|key, _| !key.starts_with(CAPACITY));
    bed.create(&daemon_set("agent", "630m"));
    bed.recommend(
        crate::testbed::objects::vpa("agent", "Initial").with("spec.targetRef.kind", "DaemonSet"),
        "app: {cpu: 1630m}",
    );
    let daemon = bed.start_daemon();
    [&tight, &roomy].into_iter().for_each(|group| drop(bed.create(group)));
    wait_until("the learnt template", true, || {
        bed.api.get("/api/v1/namespaces/plimsoll/configmaps/plimsoll-state").to_string().contains("roomy-1")
    });
    drop(daemon);
    bed.api.patch(&roomy.path(), json!({"spec": {"replicas": 0}}));
    wait_until("the nodes", 0, || bed.api.list("/api/v1/nodes").len());

    let daemon = bed.start_daemon();
    bed.create(&deployment("big", 1, "15", "1Gi"));
    bed.wait_until_ready("big", 1);
    assert_eq!(settled_sizes(&bed, &daemon, [&tight, &roomy]), [0, 1]);
}

#[test]
fn similar_groups_share_the_growth_and_the_status_config_map_shows_it() {
    let bed = cluster();
    configure(&bed, "enforceMinSize: true");
    let groups = ["a", "b"].map(|zone| group(zone, &format!("{ZONE}={zone}")));
    let standing = group("standing", "")
        .declaring("taints", "spare:NoSchedule")
        .annotated("cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size", "1");
    groups.iter().chain([&standing]).for_each(|group| drop(bed.create(group)));
    let daemon = bed.start_daemon();
    bed.create(&large_pods("web", 4));
    bed.wait_until_ready("web", 4);
    assert_eq!(settled_sizes(&bed, &daemon, [&groups[0], &groups[1], &standing]), [2, 2, 1]);

    let status = status(&bed);
    assert_eq!(
        (&status["autoscalerStatus"], &status["clusterWide"]["scaleUp"]["status"]),
        (&json!("Running"), &json!("NoActivity"))
    );
    assert_eq!(status["clusterWide"]["health"]["nodeCounts"]["registered"]["ready"], 5);
    let (first, health) = (&status["nodeGroups"][0], &status["nodeGroups"][0]["health"]);
    assert_eq!(
        json!([first["name"], health["status"], health["cloudProviderTarget"], health["maxSize"]]),
        json!(["MachineDeployment/default/a", "Healthy", 2, 10])
    );
    assert_eq!(
        daemon.metric("plimsoll_node_group_size{group=\"MachineDeployment/default/b\",state=\"ready\"}"),
        2.0
    );
    assert_eq!(daemon.metric("cluster_autoscaler_scaled_up_nodes_total"), 5.0);
    bed.wait_for_event(
        "ScaledUpGroup",
        "group MachineDeployment/default/standing size set to 1 instead of 0",
    );
}
