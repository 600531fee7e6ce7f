//! Which nodes stay, and when the others begin to go.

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
    for (resident, rules, expected) in [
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
        let (mut yard, description) = (two_nodes(rules), resident.0.to_string());
        yard.world.add(object("batch/v1", "Job", "train")).add(resident);
        assert_eq!(yard.labels()[0], expected, "{description}");
    }
}

#[test]
fn a_system_pod_keeps_its_node_for_an_hour_and_its_other_protections_outlast_that() {
    for (rules, annotation, expected) in
        [("systemPodTimeout: 3h", "x", "SystemPod"), ("", "x", "Draining"), ("", SAFE, "Protected")]
    {
        let (mut yard, system) =
            (two_nodes(rules), |draft: Draft| draft.with("metadata.namespace", "kube-system"));
        let dns =
            small().named("dns").owned_by("ReplicaSet", "dns").running_on("a").annotated(annotation, "false");
        yard.world.add(system(object("apps/v1", "ReplicaSet", "dns"))).add(system(dns));
        assert_eq!(yard.labels()[0], expected);
    }
}

#[test]
fn budgets_quotas_and_floors_of_replicas_keep_a_node() {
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
        let mut yard = two_nodes(rules);
        yard.app("web", "100m", &["a"]).world.add(object);
        let words = yard.words("a");
        assert!(words.starts_with("pod shop/web-0 cannot move: ") && words.contains(expected), "{words}");
    }
}

#[test]
fn utilization_is_the_larger_share_or_that_of_the_gpus() {
    let daemon = pod("logs").requests("2", "1Gi").owned_by("DaemonSet", "logs").running_on("a");
    let node_filter = |rules, change: &dyn Fn(&mut Yard)| {
        let mut yard = Yard::new(&["a", "b"], rules);
        yard.app("big", "10m", &["b"]).world.add(member("b").annotated(candidates::DISABLED, "true"));
        change(&mut yard);
        yard.words("a")
    };
    assert!(
        node_filter("", &|yard| _ = yard.app("web", "2", &["a"]))
            .contains("50% of its cpu, and other nodes have room")
    );
    let hungry = |yard: &mut Yard| _ = yard.app_of("web", pod("").requests("1", "12Gi"), &["a"]);
    assert_eq!(node_filter("", &hungry), "pods request 75% of its memory, more than the threshold of 50%");
    assert!(
        node_filter("", &|yard| (hungry(yard), yard.group.options.utilization_threshold = Some(0.8)).0)
            .contains("have room")
    );
    let with_daemon = |yard: &mut Yard| _ = yard.app("web", "500m", &["a"]).world.add(daemon.clone());
    assert!(node_filter("", &with_daemon).contains("more than the threshold"));
    assert!(node_filter("ignoreDaemonSets: true", &with_daemon).starts_with("pods request 25% of its cpu"));
    let gpu = member("a")
        .with("status.allocatable", json!({"cpu": 4, "memory": "16Gi", "pods": 9, "nvidia.com/gpu": 1}));
    assert!(
        node_filter("", &|yard| (hungry(yard), _ = yard.world.add(gpu.clone())).0)
            .starts_with("pods request 0% of its nvidia.com/gpu")
    );
}

#[test]
fn a_pod_needs_a_place_at_the_size_that_admission_will_give_it() {
    let mut yard = two_nodes("unneededTime: 1h");
    yard.app("web", "100m", &["a"]).world.add(vpa("web").mode("Initial").recommends("app", "1500m", "250Mi"));
    let words = yard.words("a");
    assert!(words.starts_with("the replacement of pod shop/web-0, with cpu 1.5 and memory 250Mi, would fit no node that stays (node b: "), "{words}");
    yard.app("web", "1500m", &["a"]).world.add(vpa("web").mode("Initial").recommends("app", "900m", "250Mi"));
    assert_eq!(yard.labels()[0], "Unneeded");
}

#[test]
fn room_is_kept_for_growth_in_place_and_a_node_for_a_pod_that_is_to_outgrow_its_own() {
    let mut yard = two_nodes("unneededTime: 1h");
    yard.app("web", "600m", &["a"]);
    assert_eq!(yard.labels()[0], "Unneeded");
    yard.world.add(vpa("big").mode("InPlace").recommends("app", "3500m", "250Mi"));
    assert_eq!(yard.labels()[0], "NoPlace");

    let mut yard = two_nodes("");
    yard.app("web", "400m", &["b", "b"]).world.add(vpa("web").recommends("app", "1500m", "250Mi"));
    assert_eq!(yard.words("a"), "its room is needed by pod shop/web-0, which is to outgrow its own node");
    // It will never be evicted, so it has no claim.
    yard.world.add(vpa("web").recommends("app", "1500m", "250Mi").with("spec.updatePolicy.minReplicas", 3));
    assert_eq!(yard.labels()[0], "Draining");
}

#[test]
fn moves_add_up_and_a_node_that_takes_them_stays() {
    let mut yard = Yard::new(&["a", "b", "c"], "unneededTime: 1h");
    yard.app("x", "1500m", &["a"]).app("y", "1600m", &["b"]).app("z", "1700m", &["c"]);
    for _ in 0..2 {
        assert_eq!(yard.labels(), ["Unneeded", "NoPlace", "KeptForOthers"]);
    }
    assert_eq!(yard.words("c"), "its room is needed by pod shop/x-0, so that node a can go");

    let mut yard = two_nodes("");
    yard.world.add(pod("new").requests("2", "1Gi"));
    assert_eq!(yard.words("a"), "its room is needed by the pending pod shop/new");
}

#[test]
fn minimums_hold_and_empty_nodes_go_first() {
    let crowd = |rules| {
        let mut yard = Yard::new(&["a", "b", "c", "d", "e"], rules);
        yard.app("big", "3", &["e"]).app("x", "100m", &["a"]).app("y", "200m", &["b"]);
        yard
    };
    assert_eq!(crowd("").labels(), ["Draining", "AwaitsTurn", "Draining", "Draining", "Utilized"]);
    assert_eq!(
        crowd("maxParallel: 1").labels(),
        ["AwaitsTurn", "AwaitsTurn", "Draining", "AwaitsTurn", "Utilized"]
    );
    assert_eq!(
        crowd("minCoresTotal: 12").labels()[..3],
        ["ClusterAtMinimum", "ClusterAtMinimum", "Draining"]
    );
    let mut yard = crowd("");
    yard.group.min = 4;
    (0..5).for_each(|_| _ = yard.pass());
    assert_eq!((&yard.removed[..], yard.group.target), (&["c".to_owned()][..], 4));
}

#[test]
fn the_time_runs_without_a_break_and_then_cool_downs_windows_and_dry_run_hold() {
    let mut yard = two_nodes("unneededTime: 10m");
    assert!(yard.words("a").ends_with("until 2026-01-01T11:10:00Z (nodes.scaleDown.unneededTime)"));
    yard.world.advance("9m").add(pod("visitor").requests("3", "1Gi").running_on("a"));
    assert_eq!(yard.labels()[0], "Utilized");
    yard.forget_pod("visitor");
    yard.app("web", "100m", &["a"]).pass();
    yard.world.advance("9m");
    assert_eq!(
        yard.pass().marks.into_iter().map(|(_, mark)| mark).collect::<Vec<_>>(),
        [Some(Mark::Candidate)]
    );

    yard.group.target = 3;
    yard.pass();
    yard.group.target = 2;
    yard.world.advance("9m");
    assert!(yard.words("a").ends_with("before 2026-01-01T11:28:00Z (nodes.scaleDown.delayAfterAdd)"));
    yard.world.advance("1m");
    let night = "updater: {windows: [{from: '02:00', to: '03:00'}]}";
    assert_eq!(yard.configure("unneededTime: 10m", night).labels()[0], "OutsideWindow");
    let review = yard.configure("unneededTime: 10m", "dryRun: true").pass();
    assert_eq!((review.verdicts["a"].decision.label(), review.marks.len()), ("DryRun", 0));
    assert_eq!(yard.configure("unneededTime: 10m", "").labels()[0], "Draining");
}

#[test]
fn an_unready_node_has_its_own_time_and_none_goes_from_an_unhealthy_cluster_or_an_unsettled_group() {
    let lost = |name| member(name).with("status.conditions.0.status", "Unknown");
    let mut yard = two_nodes("");
    yard.world.add(lost("a"));
    assert!(yard.words("a").ends_with("11:20:00Z (nodes.scaleDown.unreadyTime)"));
    yard.world.advance("20m");
    yard.group.unsettled = Some("is rolling out".into());
    assert_eq!(yard.words("a"), "it is not needed, but group g is rolling out");
    ["x", "y", "z"].iter().for_each(|name| _ = yard.world.add(lost(name)));
    assert_eq!(yard.labels()[..3], ["ClusterUnhealthy", "Utilized", "NoGroup"]);
}

#[test]
fn a_missing_place_is_explained_by_a_node_that_the_pod_is_meant_for() {
    let shy = small().with_yaml(
        "spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution",
        "[{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: web}}}]",
    );
    let mut yard = Yard::new(&["b", "c"], "");
    yard.app_of("web", shy, &["b", "c"])
        .world
        .add(member("a").with_yaml("spec.taints", "[{key: main, effect: NoSchedule}]"));
    let words = yard.words("b");
    assert!(words.contains("(node c: ") && words.contains("anti-affinity"), "{words}");
}

#[test]
fn a_stateful_set_whose_pod_is_only_stopping_is_not_rolling_out() {
    for (revision, expected) in [("2", "it waits its turn"), ("1", "its workload is rolling out")] {
        let mut yard = two_nodes("");
        let status = json!({"replicas": 2, "updatedReplicas": 1, "updateRevision": "2"});
        let set = object("apps/v1", "StatefulSet", "db").with("spec.replicas", 2).with("status", status);
        let replica = |name, revision| {
            small()
                .named(name)
                .owned_by("StatefulSet", "db")
                .with("metadata.labels.controller-revision-hash", revision)
        };
        let stopping =
            replica("db-1", revision).running_on("b").with("metadata.deletionTimestamp", yard.world.now);
        yard.world.add(set).add(replica("db-0", "2").running_on("a")).add(stopping);
        assert!(yard.words("a").contains(expected), "{}", yard.words("a"));
    }
}

#[test]
fn a_sized_pod_whose_replacement_would_miss_the_webhook_keeps_its_node() {
    let sized =
        small().annotated("plimsoll.dev/original-resources", r#"{"app": {"requests": {"cpu": "50m"}}}"#);
    for (template, expected) in [(sized, "WebhookUnreachable"), (small(), "Draining")] {
        let mut yard = two_nodes("");
        yard.app_of("web", template, &["a"]).world.add(vpa("web").recommends("app", "100m", "250Mi"));
        yard.world.own_webhook("name: pods.plimsoll.dev, objectSelector: {matchLabels: {app: other}}");
        assert_eq!(yard.labels()[0], expected);
    }
}

#[test]
fn no_drain_counts_on_room_that_its_pods_may_not_preempt() {
    for (policy, expected) in [("PreemptLowerPriority", "Draining"), ("Never", "NoPlace")] {
        let mut yard = two_nodes("");
        yard.world.add(pod("filler").requests("1", "1Gi").with("spec.priority", -100).running_on("b"));
        assert_eq!(
            yard.app_of("web", small().with("spec.preemptionPolicy", policy), &["a"]).labels()[0],
            expected
        );
    }
}

#[test]
fn an_empty_node_stays_for_a_replacement_that_its_controller_is_slow_to_create() {
    let mut yard = two_nodes("");
    yard.app("web", "2", &["a"]).forget_pod("web-0");
    assert_eq!(yard.words("a"), "its room is needed by a pod that ReplicaSet web-1 has yet to create");
}

#[test]
fn a_node_is_kept_for_a_growing_pod_whose_memory_limit_is_to_fall() {
    let mut yard = two_nodes("");
    yard.configure("", crate::cluster::fixture::RATIO);
    yard.app_of(
        "web",
        pod("").requests("400m", "1Gi").with("spec.containers.0.resources.limits.memory", "2Gi"),
        &["b", "b"],
    );
    yard.world.add(vpa("web").recommends("app", "1500m", "500Mi"));
    assert_eq!(yard.labels()[0], "KeptForOthers");
}
