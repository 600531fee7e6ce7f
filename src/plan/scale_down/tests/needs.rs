//! Which nodes stay, and when the removal of the others begins.

use super::*;

const SAFE: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

#[test]
fn each_pod_that_upstream_protects_keeps_its_node() {
    let on_disk =
        || small().with_yaml("spec.volumes", "[{name: a, emptyDir: {}}, {name: b, hostPath: {path: /}}]");
    let tolerant = || small().with_yaml("spec.tolerations", "[{operator: Exists}]");
    for (template, expected) in [
        (small(), "Draining"),
        (small().annotated(SAFE, "false"), "Protected"),
        (small().annotated(SAFE, "on-completion"), "Protected"),
        (small().annotated(SAFE, "true").annotated("plimsoll.dev/protected", "true"), "Protected"),
        (on_disk(), "LocalStorage"),
        (on_disk().annotated(&format!("{SAFE}-local-volumes"), "a"), "LocalStorage"),
        (on_disk().annotated(&format!("{SAFE}-local-volumes"), "a, b"), "Draining"),
        (on_disk().annotated(SAFE, "true"), "Draining"),
        (on_disk().with("spec.priority", -11), "Draining"),
        (small().annotated(SAFE, "true").annotated("karpenter.sh/do-not-disrupt", "true"), "Protected"),
        (small().with("spec.priority", -11).annotated(SAFE, "false"), "Protected"),
        (small().with_yaml("spec.volumes", "[{name: a, emptyDir: {medium: Memory}}]"), "Draining"),
        (tolerant(), "ToleratesDrain"),
        (small().with("spec.schedulerName", "volcano"), "Unmodelled"),
        (small().with("spec.nodeName", "a"), "TiedToNode"),
        (small().with_yaml("spec.nodeSelector", "{kubernetes.io/hostname: a}"), "NoPlace"),
    ] {
        let description = template.0.to_string();
        assert_eq!(
            two_nodes("").app_of("web", template, &["a"]).labels(),
            [expected, "Utilized"],
            "{description}"
        );
    }
}

#[test]
fn a_pod_needs_a_controller_that_will_replace_it() {
    let lone = || small().named("lone").running_on("a");
    let custom = json!([{"apiVersion": "x.io/v1", "kind": "Thing", "name": "t", "controller": true}]);
    for (pod_on_a, rules, expected) in [
        (lone(), "", "NotReplicated"),
        (lone().annotated(SAFE, "true"), "", "Draining"),
        (lone().with("status.phase", "Succeeded"), "", "Draining"),
        (lone().with("metadata.deletionTimestamp", "2026-01-01T09:00:00Z"), "", "Draining"),
        (lone().owned_by("ReplicaSet", "gone").annotated(SAFE, "true"), "", "NotReplicated"),
        (lone().owned_by("DaemonSet", "logs"), "", "Draining"),
        (lone().owned_by("DaemonSet", "logs").annotated(SAFE, "false"), "", "Draining"),
        (lone().owned_by("Node", "a"), "", "Draining"),
        (lone().owned_by("Job", "train"), "", "Job"),
        (lone().with("metadata.ownerReferences", &custom), "", "CustomController"),
        (lone().with("metadata.ownerReferences", &custom), "skipCustomControllers: false", "Draining"),
    ] {
        let (mut rig, description) = (two_nodes(rules), pod_on_a.0.to_string());
        rig.world.add(object("batch/v1", "Job", "train")).add(pod_on_a);
        assert_eq!(rig.labels()[0], expected, "{description}");
    }
}

#[test]
fn a_system_pod_keeps_its_node_for_an_hour_and_its_other_protections_outlast_that() {
    for (rules, annotation, expected) in
        [("systemPodTimeout: 3h", "x", "SystemPod"), ("", "x", "Draining"), ("", SAFE, "Protected")]
    {
        let (mut rig, system) =
            (two_nodes(rules), |draft: Draft| draft.with("metadata.namespace", "kube-system"));
        let dns =
            small().named("dns").owned_by("ReplicaSet", "dns").running_on("a").annotated(annotation, "false");
        rig.world.add(system(object("apps/v1", "ReplicaSet", "dns"))).add(system(dns));
        assert_eq!(rig.labels()[0], expected);
    }
}

#[test]
fn by_default_an_only_pod_that_cannot_surge_keeps_its_node_unless_its_downtime_is_accepted() {
    assert_eq!(crate::config::Settings::default().nodes.scale_down.min_replicas, 2);
    let only = || {
        small().named("db-0").with("metadata.labels.app", "db").owned_by("StatefulSet", "db").running_on("a")
    };
    let safe = || only().annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "true");
    let strict =
        vpa("db").with("spec.targetRef.kind", "StatefulSet").with("spec.updatePolicy.minReplicas", 2);
    for (objects, expected) in [
        (vec![only()], "a new pod cannot start first: its workload is a StatefulSet, and not a Deployment"),
        (vec![only(), pdb("db", 0, 1)], "fewer than nodes.scaleDown.minReplicas (2)"),
        (vec![safe(), strict], "fewer than its VPA's updatePolicy.minReplicas (2)"),
        (vec![safe()], "it is not needed"),
        (vec![only(), pdb("db", 1, 1)], "it is not needed"),
        (vec![only().with("status.conditions.0.status", "False")], "it is not needed"),
    ] {
        let mut rig = two_nodes("minReplicas: 2, unneededTime: 1m");
        rig.world.add(object("apps/v1", "StatefulSet", "db").with("spec.template", &small().0));
        objects.into_iter().for_each(|object| _ = rig.world.add(object));
        let message = rig.message("a");
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn budgets_quotas_and_min_replicas_keep_a_node() {
    let full = json!({"hard": {"cpu": "3100m"}, "used": {"cpu": "3100m"}});
    for (object, rules, expected) in [
        (pdb("web", 0, 1), "", "the PodDisruptionBudget web allows no disruption"),
        (object("v1", "ResourceQuota", "q").with("status", full), "", "ResourceQuota q is 100m short of cpu"),
        (
            vpa("web").with("spec.updatePolicy.minReplicas", 2),
            "",
            "fewer than its VPA's updatePolicy.minReplicas (2)",
        ),
        (vpa("web").annotated("plimsoll.dev/paused", "true"), "", "the VPA web has the annotation"),
        (vpa("web"), "minReplicas: 2", "has 1 replica, fewer than nodes.scaleDown.minReplicas (2)"),
    ] {
        let mut rig = two_nodes(rules);
        rig.app("web", "100m", &["a"]).world.add(object);
        let message = rig.message("a");
        assert!(
            message.starts_with("pod shop/web-0 cannot move: ") && message.contains(expected),
            "{message}"
        );
    }
}

#[test]
fn utilization_is_the_larger_share_or_that_of_the_gpus() {
    let daemon = pod("logs").requests("2", "1Gi").owned_by("DaemonSet", "logs").running_on("a");
    let message_after = |rules, change: &dyn Fn(&mut Rig)| {
        let mut rig = Rig::new(&["a", "b"], rules);
        rig.app("big", "10m", &["b"]).world.add(member("b").annotated(candidates::DISABLED, "true"));
        change(&mut rig);
        rig.message("a")
    };
    assert!(
        message_after("", &|rig| _ = rig.app("web", "2", &["a"]))
            .contains("50% of its cpu, and other nodes have room")
    );
    let memory_heavy = |rig: &mut Rig| _ = rig.app_of("web", pod("").requests("1", "12Gi"), &["a"]);
    assert_eq!(
        message_after("", &memory_heavy),
        "pods request 75% of its memory, more than the threshold of 50%"
    );
    assert!(
        message_after("", &|rig| (memory_heavy(rig), rig.group.options.utilization_threshold = Some(0.8)).0)
            .contains("have room")
    );
    let deferred = pod("big").requests("5", "1Gi").running_on("a").with_yaml(
        "status.conditions",
        "[{type: Ready, status: 'True'}, {type: PodResizePending, status: 'True', reason: Deferred}]",
    );
    let deferred = deferred
        .with_yaml("status.containerStatuses", "[{name: app, resources: {requests: {cpu: 3, memory: 1Gi}}}]");
    let message = message_after("", &|rig| _ = rig.world.add(deferred.clone()));
    assert!(
        message.starts_with("pods request 125% of its cpu (with a resize that waits for room)"),
        "{message}"
    );
    let with_daemon = |rig: &mut Rig| _ = rig.app("web", "500m", &["a"]).world.add(daemon.clone());
    assert!(message_after("", &with_daemon).contains("more than the threshold"));
    assert!(message_after("ignoreDaemonSets: true", &with_daemon).starts_with("pods request 25% of its cpu"));
    let gpu = member("a")
        .with("status.allocatable", json!({"cpu": 4, "memory": "16Gi", "pods": 9, "nvidia.com/gpu": 1}));
    assert!(
        message_after("", &|rig| (memory_heavy(rig), _ = rig.world.add(gpu.clone())).0)
            .starts_with("pods request 0% of its nvidia.com/gpu")
    );
}

#[test]
fn a_pod_needs_a_place_at_the_size_that_admission_will_give_it() {
    let mut rig = two_nodes("unneededTime: 1h");
    rig.app("web", "100m", &["a"]).world.add(vpa("web").mode("Initial").recommends("app", "1500m", "250Mi"));
    let message = rig.message("a");
    assert!(message.starts_with("the replacement of pod shop/web-0, with cpu 1.5 and memory 250Mi, would fit no node that stays (node b: "), "{message}");
    let mut rig = two_nodes("unneededTime: 1h");
    rig.app("web", "1500m", &["a"]).world.add(vpa("web").mode("Initial").recommends("app", "900m", "250Mi"));
    assert_eq!(rig.labels()[0], "Unneeded");
}

#[test]
fn room_is_kept_for_pods_that_will_grow_in_place_or_outgrow_their_node() {
    let mut rig = two_nodes("unneededTime: 1h");
    rig.app("web", "600m", &["a"]);
    assert_eq!(rig.labels()[0], "Unneeded");
    rig.world.add(vpa("big").mode("InPlace").recommends("app", "3500m", "250Mi"));
    assert_eq!(rig.labels()[0], "NoPlace");

    let mut rig = two_nodes("");
    rig.app("web", "400m", &["b", "b"]).world.add(vpa("web").recommends("app", "1500m", "250Mi"));
    assert_eq!(rig.message("a"), "its room is needed by pod shop/web-0, which will outgrow its own node");
    // These pods will never be evicted, so no node is kept for them.
    rig.world.add(vpa("web").recommends("app", "1500m", "250Mi").with("spec.updatePolicy.minReplicas", 3));
    assert_eq!(rig.labels()[0], "Draining");
}

#[test]
fn a_drain_waits_up_to_half_an_hour_for_a_growing_pod_whose_room_it_could_take() {
    let mut rig = Rig::new(&["a", "b", "c"], "");
    rig.app("x", "900m", &["a"]).app("big", "2", &["b", "c"]).app("web", "1", &["b", "c"]);
    rig.world.add(vpa("web").mode("Recreate").recommends("app", "1", "12Gi"));
    assert!(rig.message("a").ends_with("the room that pod shop/web-0 needs to grow, so that pod goes first"));
    rig.world.advance("30m");
    assert_eq!(rig.labels()[0], "Draining");
}

#[test]
fn among_several_groups_a_drain_waits_up_to_half_an_hour_for_right_sizing() {
    let shrinking = |size_of_other_group| {
        let mut rig = two_nodes("");
        rig.app("x", "100m", &["a"]).app("web", "400m", &["b", "b"]);
        rig.world.add(vpa("web").mode("InPlace").recommends("app", "100m", "250Mi"));
        rig.other_groups.push(NodeGroup {
            id: "other".into(),
            max: 9,
            target: size_of_other_group,
            ..Default::default()
        });
        rig
    };
    assert_eq!(shrinking(0).labels()[0], "Draining");
    let mut rig = shrinking(1);
    assert!(
        rig.message("a").ends_with("their new sizes decide which nodes are best kept"),
        "{}",
        rig.message("a")
    );
    rig.world.advance("30m");
    assert_eq!(rig.labels()[0], "Draining");
}

#[test]
fn moved_pods_add_up_and_the_node_that_receives_them_stays() {
    let mut rig = Rig::new(&["a", "b", "c"], "unneededTime: 1h");
    rig.app("x", "1500m", &["a"]).app("y", "1600m", &["b"]).app("z", "1700m", &["c"]);
    for _ in 0..2 {
        assert_eq!(rig.labels(), ["Unneeded", "NoPlace", "KeptForOthers"]);
    }
    assert_eq!(rig.message("c"), "its room is needed by pod shop/x-0, so that node a can go");

    let mut rig = two_nodes("");
    rig.world.add(pod("new").requests("2", "1Gi"));
    assert_eq!(rig.message("a"), "its room is needed by the pending pod shop/new");
}

#[test]
fn minimums_hold_and_empty_nodes_go_first() {
    let five_nodes = |rules| {
        let mut rig = Rig::new(&["a", "b", "c", "d", "e"], rules);
        rig.app("big", "3", &["e"]).app("x", "100m", &["a"]).app("y", "200m", &["b"]);
        rig
    };
    assert_eq!(five_nodes("").labels(), ["Draining", "AwaitsTurn", "Draining", "Draining", "Utilized"]);
    assert_eq!(
        five_nodes("maxParallel: 1").labels(),
        ["AwaitsTurn", "AwaitsTurn", "Draining", "AwaitsTurn", "Utilized"]
    );
    assert_eq!(
        five_nodes("minCoresTotal: 12").labels()[..3],
        ["ClusterAtMinimum", "ClusterAtMinimum", "Draining"]
    );
    let mut rig = five_nodes("");
    rig.group.min = 4;
    (0..5).for_each(|_| _ = rig.pass());
    assert_eq!((&rig.removed[..], rig.group.target), (&["c".to_owned()][..], 4));
}

#[test]
fn a_removal_waits_for_unbroken_unneeded_time_then_cool_downs_windows_and_dry_run() {
    let mut rig = two_nodes("unneededTime: 10m");
    assert!(rig.message("a").ends_with("until 2026-01-01T11:10:00Z (nodes.scaleDown.unneededTime)"));
    rig.world.advance("9m").add(pod("visitor").requests("3", "1Gi").running_on("a"));
    assert_eq!(rig.labels()[0], "Utilized");
    rig.remove_pod("visitor");
    rig.app("web", "100m", &["a"]).pass();
    rig.world.advance("9m");
    assert_eq!(
        rig.pass().marks.into_iter().map(|(_, mark)| mark).collect::<Vec<_>>(),
        [Some(Mark::Unneeded)]
    );

    rig.group.target = 3;
    rig.pass();
    rig.group.instances.push(Instance { id: "c".into(), node: Some("c".into()), ..Instance::default() });
    let joined =
        member("c").with("metadata.creationTimestamp", rig.world.now).annotated(candidates::DISABLED, "true");
    rig.world.add(joined).advance("9m");
    assert!(rig.message("a").ends_with("before 2026-01-01T11:28:00Z (nodes.scaleDown.delayAfterAdd)"));
    rig.world.advance("1m");
    let night = "updater: {windows: [{from: '02:00', to: '03:00'}]}";
    assert_eq!(rig.configure("unneededTime: 10m", night).labels()[0], "OutsideWindow");
    let pass = rig.configure("unneededTime: 10m", "dryRun: true").pass();
    assert_eq!((pass.verdicts["a"].decision.label(), pass.marks.len()), ("DryRun", 0));
    assert_eq!(rig.configure("unneededTime: 10m", "").labels()[0], "Draining");
}

#[test]
fn unready_time_an_unsettled_group_and_an_unhealthy_cluster_each_delay_a_removal() {
    let lost = |name| member(name).with("status.conditions.0.status", "Unknown");
    let mut rig = two_nodes("");
    rig.world.add(lost("a"));
    assert!(rig.message("a").ends_with("11:20:00Z (nodes.scaleDown.unreadyTime)"));
    rig.world.advance("20m");
    rig.group.unsettled = Some("is rolling out".into());
    assert_eq!(rig.message("a"), "it is not needed, but group g is rolling out");
    ["x", "y", "z"].iter().for_each(|name| _ = rig.world.add(lost(name)));
    assert_eq!(rig.labels()[..3], ["ClusterUnhealthy", "Utilized", "NoGroup"]);
}

#[test]
fn no_place_is_explained_with_a_node_whose_taints_the_pod_tolerates() {
    let anti_affine = small().with_yaml(
        "spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution",
        "[{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: web}}}]",
    );
    let mut rig = Rig::new(&["b", "c"], "");
    rig.app_of("web", anti_affine, &["b", "c"])
        .world
        .add(member("a").with_yaml("spec.taints", "[{key: main, effect: NoSchedule}]"));
    let message = rig.message("b");
    assert!(message.contains("(node c: ") && message.contains("anti-affinity"), "{message}");
}

#[test]
fn a_stateful_set_whose_pod_is_only_stopping_is_not_rolling_out() {
    for (revision, expected) in [("2", "it waits its turn"), ("1", "its workload is rolling out")] {
        let mut rig = two_nodes("");
        let status = json!({"replicas": 2, "updatedReplicas": 1, "updateRevision": "2"});
        let set = object("apps/v1", "StatefulSet", "db").with("spec.replicas", 2).with("status", status);
        let replica = |name, revision| {
            small()
                .named(name)
                .owned_by("StatefulSet", "db")
                .with("metadata.labels.controller-revision-hash", revision)
        };
        let stopping =
            replica("db-1", revision).running_on("b").with("metadata.deletionTimestamp", rig.world.now);
        rig.world.add(set).add(replica("db-0", "2").running_on("a")).add(stopping);
        assert!(rig.message("a").contains(expected), "{}", rig.message("a"));
    }
}

#[test]
fn a_sized_pod_whose_replacement_would_miss_the_webhook_keeps_its_node() {
    let sized =
        small().annotated("plimsoll.dev/original-resources", r#"{"app": {"requests": {"cpu": "50m"}}}"#);
    for (template, expected) in [(sized, "WebhookUnreachable"), (small(), "Draining")] {
        let mut rig = two_nodes("");
        rig.app_of("web", template, &["a"]).world.add(vpa("web").recommends("app", "100m", "250Mi"));
        rig.world.own_webhook("name: pods.plimsoll.dev, objectSelector: {matchLabels: {app: other}}");
        assert_eq!(rig.labels()[0], expected);
    }
}

#[test]
fn no_drain_counts_on_room_that_its_pods_may_not_preempt() {
    for (policy, expected) in [("PreemptLowerPriority", "Draining"), ("Never", "NoPlace")] {
        let mut rig = two_nodes("");
        rig.world.add(pod("filler").requests("1", "1Gi").with("spec.priority", -100).running_on("b"));
        assert_eq!(
            rig.app_of("web", small().with("spec.preemptionPolicy", policy), &["a"]).labels()[0],
            expected
        );
    }
}

#[test]
fn an_empty_node_stays_for_a_replacement_that_its_controller_is_slow_to_create() {
    let mut rig = two_nodes("");
    rig.app("web", "2", &["a"]).remove_pod("web-0");
    assert_eq!(rig.message("a"), "its room is needed by a pod that ReplicaSet web-1 has yet to create");
}

#[test]
fn a_node_is_kept_for_a_growing_pod_whose_memory_limit_is_to_fall() {
    let mut rig = two_nodes("");
    rig.configure("", crate::cluster::fixture::RATIO);
    rig.app_of(
        "web",
        pod("").requests("400m", "1Gi").with("spec.containers.0.resources.limits.memory", "2Gi"),
        &["b", "b"],
    );
    rig.world.add(vpa("web").recommends("app", "1500m", "500Mi"));
    assert_eq!(rig.labels()[0], "KeptForOthers");
}

#[test]
fn a_node_is_kept_for_a_growing_pod_that_cannot_come_back_to_its_own_node() {
    let obstacles: [fn(&mut Rig); 2] = [
        |rig| _ = rig.world.add(member("b").with("spec.unschedulable", true)),
        |rig| {
            _ = rig
                .world
                .add(pod("filler").requests("800m", "1Gi").with("spec.priority", -100).running_on("b"))
        },
    ];
    for obstacle in obstacles {
        let mut rig = two_nodes("unneededTime: 1h");
        rig.app_of("web", small().with("spec.preemptionPolicy", "Never"), &["b", "b"]);
        rig.world.add(vpa("web").recommends("app", "300m", "250Mi"));
        assert_eq!(rig.labels()[0], "Unneeded");
        obstacle(&mut rig);
        assert_eq!(rig.labels()[0], "KeptForOthers");
    }
}

#[test]
fn no_node_is_kept_for_pods_that_will_not_come_or_cannot_use_it() {
    let deleted = object("apps/v1", "ReplicaSet", "old")
        .with("metadata.deletionTimestamp", Timestamp::UNIX_EPOCH)
        .with_yaml("spec.template.spec.containers", "[{name: app, resources: {requests: {cpu: 2}}}]");
    let large = || pod("batch").requests("2", "1Gi");
    for object in [
        deleted,
        large().with_yaml("spec.resourceClaims", "[{name: gpu}]").unschedulable(),
        large().with("spec.schedulerName", "volcano"),
    ] {
        let mut rig = two_nodes("");
        rig.world.add(object);
        assert_eq!(rig.labels()[0], "Draining");
    }
}

#[test]
fn no_drain_begins_that_a_long_pending_pod_would_keep_from_finishing() {
    let mut rig = two_nodes("");
    rig.app_of("web", small().with_yaml("spec.containers.0.ports", "[{hostPort: 80}]"), &["a"]);
    rig.world.add(small().named("batch").unschedulable());
    assert_eq!(rig.labels()[0], "NoPlace");
    rig.remove_pod("batch");
    assert_eq!(rig.labels()[0], "Draining");
}
