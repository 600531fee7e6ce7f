//! Quotas and nodes, which limit growth.

use super::*;
use crate::state::{AddableNode, State};

fn quota(hard: &str, used: &str) -> Draft {
    object("v1", "ResourceQuota", "team").with("status.hard.cpu", hard).with("status.used.cpu", used)
}

fn wanting_nine_cores() -> World {
    web(pod("").requests("100m", "1Gi"), vpa("web").recommends("app", "9", "1Gi"))
}

#[test]
fn growth_leaves_room_for_every_replica_the_surge_and_other_pods() {
    let mut world = wanting_nine_cores();
    world.deployment("web", 4, "100m", "1Gi").add(pod("bare").requests("1", "0")).add(quota("6", "1400m"));
    assert_eq!(cpu(&world), ["1/-"]);
    assert!(
        caps(&world).contains("ResourceQuota team allows 6 cpu, which must hold 5 pods"),
        "{}",
        caps(&world)
    );

    // However many of the replicas have that size already, the answer is the same.
    let record = r#"{"app": {"requests": {"cpu": "100m"}}}"#;
    let grown = |name| {
        pod(name)
            .requests("1", "1Gi")
            .annotated(Originals::ANNOTATION, record)
            .owned_by("ReplicaSet", "web-1")
    };
    world.add(grown("web-0")).add(grown("web-1")).add(grown("web-2")).add(quota("6", "4100m"));
    assert_eq!(cpu(&world), ["1/-"]);
}

#[test]
fn the_old_pod_of_a_surge_takes_nothing_from_the_new_pods_share() {
    let mut world = wanting_nine_cores();
    assert_eq!(cpu(world.add(quota("4", "100m"))), ["2/-"]);
    let released = pod("old").requests("1", "1Gi").annotated(Pod::RELEASED_FROM, "web-1");
    assert_eq!(cpu(world.add(released).add(quota("4", "1100m"))), ["2/-"]);
}

#[test]
fn workloads_share_a_quota_and_an_unwanted_share_goes_to_the_other_workload() {
    let mut world = wanting_nine_cores();
    world.deployment("api", 1, "100m", "1Gi").add(quota("4", "200m"));
    assert_eq!(cpu(world.add(vpa("api").recommends("app", "9", "1Gi"))), ["1/-"]);
    assert_eq!(cpu(world.add(vpa("api").recommends("app", "200m", "1Gi"))), ["1800m/-"]);
}

#[test]
fn growth_leaves_the_room_that_an_hpa_needs_to_reach_its_maximum() {
    let hpa = |target: &str| {
        object("autoscaling/v2", "HorizontalPodAutoscaler", target).with_yaml(
            "spec",
            &format!(
                "{{scaleTargetRef: {{kind: Deployment, name: {target}}}, maxReplicas: 11, metrics: [{{}}]}}"
            ),
        )
    };
    let mut world = wanting_nine_cores();
    assert_eq!(cpu(world.add(quota("4", "100m"))), ["2/-"]);
    assert_eq!(cpu(world.add(hpa("web"))), ["1500m/-"]);
    assert!(
        caps(&world).contains("and the 10 more that HorizontalPodAutoscalers may add"),
        "{}",
        caps(&world)
    );
    assert_eq!(cpu(world.deployment("api", 1, "100m", "1Gi").add(hpa("api"))), ["900m/-"]);
}

#[test]
fn suspended_jobs_and_cron_jobs_hold_no_quota() {
    let template = pod("").requests("2", "1Gi").0["spec"].take();
    for (kind, path) in [("Job", "spec.template.spec"), ("CronJob", "spec.jobTemplate.spec.template.spec")] {
        let batch = object("batch/v1", kind, "batch").with(path, &template);
        let mut world = wanting_nine_cores();
        assert_ne!(cpu(world.add(quota("4", "100m")).add(batch.clone())), ["2/-"]);
        assert_eq!(cpu(world.add(batch.with("spec.suspend", true))), ["2/-"]);
    }
}

#[test]
fn reused_ledgers_give_the_same_sizes_as_new_ledgers() {
    let (mut random, mut world, mut ledgers) =
        (fastrand::Rng::with_seed(0), wanting_nine_cores(), Ledgers::default());
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..3000 {
        let (app, cpu) = (["api", "db", "queue"][random.usize(..3)], format!("{}m", 100 * random.u32(1..9)));
        let (set, replica) = (format!("{app}-1"), format!("{app}-{}", random.u8(..4)));
        let hpa = format!(
            "{{scaleTargetRef: {{kind: Deployment, name: {app}}}, maxReplicas: {}, metrics: [{{}}]}}",
            random.u8(..8)
        );
        let sized_pod = pod(&replica).requests(&cpu, "1Gi");
        let gone = [
            (Kind::Pod, &*replica),
            (Kind::ReplicaSet, &*set),
            (Kind::Deployment, app),
            (Kind::Vpa, app),
            (Kind::Hpa, app),
            (Kind::LimitRange, "bounds"),
            (Kind::ResourceQuota, "team"),
        ];
        match random.usize(..16) {
            0 => _ = world.deployment(app, random.u32(..4), &cpu, "1Gi"),
            1 => _ = world.add(vpa(app).recommends("app", &cpu, "1Gi")),
            2 => {
                _ = world
                    .add(object("autoscaling/v2", "HorizontalPodAutoscaler", app).with_yaml("spec", &hpa))
            }
            3 => _ = world.add(sized_pod),
            4 => _ = world.add(sized_pod.owned_by("ReplicaSet", &set)),
            5 => {
                _ = world
                    .add(sized_pod.owned_by("ReplicaSet", &set).with("metadata.deletionTimestamp", world.now))
            }
            6 => _ = world.add(limit_range(&format!("[{{type: Container, min: {{cpu: {cpu}}}}}]"))),
            7 | 8 => _ = world.add(quota(&random.u8(12..15).to_string(), "0")),
            at => world.cluster.remove(gone[at - 9].0, &crate::model::Key::new("shop", gone[at - 9].1)),
        }
        let sizer = Sizer::new(&world.cluster, &world.settings).with_ledgers(ledgers);
        let size = sizer.size(&world.pod("web-0"));
        assert_eq!(size, Sizer::new(&world.cluster, &world.settings).size(&world.pod("web-0")));
        ledgers = sizer.into_ledgers();
        seen.extend(size.map(|it| it.spec.total(Field::Request, Resource::Cpu)));
    }
    assert!(seen.len() > 50, "{seen:?}");
}

#[test]
fn growth_never_exceeds_the_free_quota_and_a_full_quota_leaves_the_written_size() {
    assert_eq!(cpu(wanting_nine_cores().add(quota("10", "9700m"))), ["300m/-"]);
    assert_eq!(cpu(wanting_nine_cores().add(quota("10", "11"))), ["100m/-"]);
}

#[test]
fn a_quota_whose_scope_excludes_the_pod_is_ignored() {
    assert_eq!(cpu(wanting_nine_cores().add(quota("1", "0").with("spec.scopes", ["Terminating"]))), ["9/-"]);
}

#[test]
fn a_best_effort_pod_is_not_moved_under_a_quota_that_would_refuse_it() {
    let mut world = web(pod(""), vpa("web").recommends("app", "1", "1Gi"));
    let wants_limits = object("v1", "ResourceQuota", "team").with("spec.scopes", ["NotBestEffort"]);
    world.add(wants_limits.with_yaml("status", "{hard: {limits.cpu: 9}, used: {limits.cpu: 0}}"));
    assert_eq!([cpu(&world), memory(&world)], [["-/-"]; 2]);
    assert!(caps(&world).contains("would refuse it because of limits.cpu"));
}

#[test]
fn the_whole_pod_fits_the_largest_allowed_node_after_daemon_sets() {
    let template =
        containers("[{name: a, resources: {requests: {memory: 1Gi}, limits: {memory: 1Gi}}}, {name: b}]");
    let mut world = web(
        template.with("spec.overhead.memory", "1Gi"),
        vpa("web").recommends("a", "0", "5Gi").recommends("b", "0", "5Gi"),
    );
    world
        .add(node("a", "4", "4Gi"))
        .add(node("b", "4", "8Gi"))
        .add(pod("busy").requests("1", "7Gi").running_on("b"));
    world.add(node("tainted", "4", "64Gi").with_yaml("spec.taints", "[{key: gpu, effect: NoSchedule}]"));
    world.add(pod("agent").requests("0", "1Gi").owned_by("DaemonSet", "agent").running_on("b"));
    assert_eq!(memory(&world), ["3Gi/5Gi", "3Gi/-"], "a's limit stays at its need");
    assert!(caps(&world).contains("the largest node that it may run on, b, has 7Gi after DaemonSets"));
}

#[test]
fn both_resources_fit_the_same_node() {
    let mut world = web(pod("").requests("1", "1Gi"), vpa("web").recommends("app", "8", "8Gi"));
    world.add(node("a", "16", "2Gi")).add(node("b", "4", "64Gi"));
    assert_eq!([cpu(&world), memory(&world)], [["4/-"], ["8Gi/-"]]);
}

#[test]
fn a_node_cap_never_takes_a_pod_below_what_is_written() {
    assert_eq!(cpu(wanting_nine_cores().add(node("a", "50m", "8Gi"))), ["100m/-"]);
    let mut world = wanting_nine_cores();
    world.add(node("a", "64", "8Gi").with("spec.unschedulable", true));
    assert!(cpu(&world) == ["100m/-"] && caps(&world).contains("no node that it may run on"));
}

#[test]
fn nodes_that_can_be_added_raise_the_ceiling() {
    let mut world = wanting_nine_cores();
    world.add(node("a", "2", "8Gi"));
    let room = serde_json::from_str(r#"{"cpu": 6, "memory": "8Gi", "pods": 9}"#).unwrap();
    world.cluster = world.cluster.with_state(State {
        addable_nodes: vec![AddableNode { room, ..Default::default() }],
        ..Default::default()
    });
    assert_eq!(cpu(&world), ["2/-"], "state left by a provider that is now off");
    assert_eq!(cpu(world.configure("nodes: {clusterApi: {enabled: true}}")), ["6/-"]);
    assert_eq!(
        cpu(world.configure("nodes: {otherAutoscaler: {enabled: true, largestNode: {cpu: 8, memory: 8Gi}}}")),
        ["8/-"]
    );
}

#[test]
fn a_pod_tied_to_a_node_gets_that_nodes_free_room() {
    let path = "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
    let tied = pod("")
        .requests("100m", "1Gi")
        .with_yaml(path, "[{matchFields: [{key: metadata.name, operator: In, values: [a]}]}]");
    let mut world = web(tied, vpa("web").recommends("app", "9", "1Gi"));
    world
        .add(node("a", "4", "8Gi"))
        .add(node("b", "64", "8Gi"))
        .add(pod("busy").requests("3", "0").running_on("a"));
    assert_eq!(cpu(&world), ["1/-"]);
}

#[test]
fn a_workload_without_a_vpa_keeps_room_for_its_rollout() {
    let mut world = wanting_nine_cores();
    assert_eq!(cpu(world.deployment("plain", 1, "1", "1Gi").add(quota("4", "1100m"))), ["1/-"]);
}

#[test]
fn a_quota_serves_requests_before_another_workloads_higher_limit() {
    let mut world =
        web(pod("").requests("1", "100Mi").limits("2", "100Mi"), vpa("web").recommends("app", "1", "1200Mi"));
    world
        .deployment_of("api", 1, &pod("").requests("1", "50Mi").limits("2", "500Mi"))
        .add(vpa("api").recommends("app", "1", "200Mi"));
    world.add(
        object("v1", "ResourceQuota", "team")
            .with_yaml("status", "{hard: {limits.memory: 3400Mi}, used: {limits.memory: 600Mi}}"),
    );
    assert_eq!(memory(&world), ["1200Mi/1200Mi"]);
}

#[test]
fn while_old_pods_terminate_growth_leaves_the_missing_replicas_their_written_size() {
    let mut world = wanting_nine_cores();
    let leaving = pod("old")
        .requests("1500m", "0")
        .owned_by("ReplicaSet", "web-1")
        .with("metadata.deletionTimestamp", world.now);
    world.deployment("web", 4, "100m", "1Gi").add(leaving).add(quota("2", "1600m"));
    (1..4).for_each(|index| world.cluster.remove(Kind::Pod, &world.pod(&format!("web-{index}")).key));
    assert_eq!(cpu(&world), ["100m/-"]);
}

#[test]
fn a_stateful_sets_replacement_can_use_the_quota_that_its_predecessor_frees() {
    let mut world = World::default();
    world.add(object("apps/v1", "StatefulSet", "web").with("spec.replicas", 2)).add(quota("200m", "140m"));
    world.add(vpa("web").with("spec.targetRef.kind", "StatefulSet").recommends("app", "100m", "0"));
    let sized = |name| {
        pod(name)
            .requests("70m", "0")
            .annotated(Originals::ANNOTATION, r#"{"app": {"requests": {"cpu": "10m"}}}"#)
    };
    world
        .add(sized("web-0").owned_by("StatefulSet", "web"))
        .add(sized("web-1").owned_by("StatefulSet", "web"));
    assert_eq!((cpu(&world), &*caps(&world)), (vec!["100m/-".into()], ""));
}

#[test]
fn a_daemon_set_that_surges_leaves_half_the_room_for_its_next_pod() {
    let mut world = World::default();
    let surging = object("apps/v1", "DaemonSet", "web").with("spec.updateStrategy.rollingUpdate.maxSurge", 1);
    world.add(surging.with("spec.template.spec.nodeName", "a")).add(node("a", "4", "8Gi"));
    world.add(vpa("web").with("spec.targetRef.kind", "DaemonSet").recommends("app", "9", "0"));
    world
        .add(pod("busy").requests("1", "0").running_on("a"))
        .add(pod("web-0").owned_by("DaemonSet", "web").running_on("a"));
    assert_eq!(cpu(&world), ["1500m/-"]);
}

#[test]
fn a_status_stays_within_the_largest_node_and_sizing_still_knows_the_need() {
    let mut world = web(pod("").requests("100m", "1Gi"), vpa("web"));
    let tainted = node("big", "64", "256Gi").with_yaml("spec.taints", "[{key: gpu, effect: NoSchedule}]");
    world.add(node("a", "4", "8Gi")).add(tainted);
    let range = |cpu, memory| serde_json::json!({"cpu": cpu, "memory": memory});
    let entry = serde_json::json!({
        "containerName": "app", "lowerBound": range("1", "9Gi"), "target": range("2", "9Gi"),
        "upperBound": range("20", "90Gi"), "uncappedTarget": range("2", "9Gi"),
    });
    let status = serde_json::json!({"recommendation": {"containerRecommendations": [entry]}});
    let sizer = Sizer::new(&world.cluster, &world.settings);
    let status =
        sizer.with_status(&world.vpa("web"), serde_json::from_value(status).unwrap(), world.now).status;
    let app = status.container("app").unwrap();
    assert_eq!(
        serde_json::json!([app.lower_bound, app.target, app.upper_bound, app.uncapped_target]),
        serde_json::json!([range("1", "8Gi"), range("2", "8Gi"), range("4", "8Gi"), range("2", "9Gi")])
    );
    assert!(status.condition("Capped").unwrap().message.starts_with("app memory request 8Gi instead of 9Gi"));

    world.add(vpa("web").with("status", status)).add(node("b", "4", "16Gi"));
    assert_eq!(memory(&world), ["9Gi/-"]);
}
