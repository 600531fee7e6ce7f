use super::*;
use crate::sizing::Sizer;

/// A replica of 100m whose spec asks for more, with this condition since the world's start.
fn resizing(asked: &str, condition: &str) -> Draft {
    let mut condition = crate::api::yaml::documents(condition).unwrap().remove(0);
    (condition["status"], condition["lastTransitionTime"]) = ("True".into(), json!(World::default().now));
    let status = json!([{"name": "app", "resources": {"requests": {"cpu": "100m", "memory": "250Mi"}}}]);
    let conditions = json!([{"type": "Ready", "status": "True"}, condition]);
    replica("web-0", asked)
        .sized_from("100m")
        .with("status.containerStatuses", status)
        .with("status.conditions", conditions)
}

fn restarting(pod: Draft) -> Draft {
    pod.with_yaml("spec.containers.0.resizePolicy", "[{resourceName: cpu, restartPolicy: RestartContainer}]")
}

const DEFERRED: &str = "{type: PodResizePending, reason: Deferred}";

#[test]
fn a_resize_needs_a_second_replica_and_budget_only_if_it_restarts() {
    let autoscaler = || starved().mode("InPlace");
    assert_eq!(outcomes(&web(1, autoscaler())), ["resize"]);
    let template = restarting(pod("").requests("100m", "250Mi"));
    assert_eq!(outcomes(web(1, autoscaler()).deployment_of("web", 1, &template)), ["TooFewReplicas"]);

    let mut world = web(2, autoscaler());
    let planner = &mut proven_planner(world.deployment_of("web", 2, &template));
    assert_eq!(
        [next(&world, planner), next(&world, planner)],
        [["resize", "Budget"], ["Resizing", "Budget"]]
    );
    assert_eq!(outcomes(world.add(restarting(resizing("587m", DEFERRED)))), ["Resizing", "Budget"]);
}

#[test]
fn no_resize_is_tried_that_is_certain_to_fail() {
    let plain = || pod("").requests("100m", "250Mi");
    let old_kubelet = json!([{"name": "app", "state": {"running": {}}}]);
    for (member, resizing, expected) in [
        (pod("").running_on("a"), ResizeSupport::Full, "from BestEffort to Burstable"),
        (plain().running_on("a"), ResizeSupport::None, "does not serve pods/resize"),
        (plain().running_on("a").with("spec.os.name", "windows"), ResizeSupport::Full, "Windows"),
        (
            plain().running_on("a").with("spec.nodeSelector", json!({"kubernetes.io/os": "windows"})),
            ResizeSupport::Full,
            "Windows",
        ),
        (plain().running_on("a").with("spec.resources.limits.cpu", 4), ResizeSupport::Full, "pod-level"),
        (
            plain().running_on("a").with("status.containerStatuses", old_kubelet),
            ResizeSupport::Full,
            "kubelet cannot",
        ),
    ] {
        let message_of = |mode| {
            let mut world = web(2, starved().mode(mode));
            let os = member.0["spec"]["nodeSelector"].as_object().cloned().unwrap_or_default();
            world
                .add(node("a", "64", "256Gi").with("metadata.labels", os))
                .add(replica("web-1", "587m"))
                .add(member.clone().named("web-0").owned_by("ReplicaSet", "web-1"));
            message(&world, &Facts { resizing, ..Facts::default() })
        };
        let [fallback, refusal] = ["InPlaceOrRecreate", "InPlace"].map(message_of);
        assert!(fallback.contains("Its replacement should get") && fallback.contains(expected), "{fallback}");
        assert!(refusal.ends_with("does not allow an eviction") && refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn a_pod_too_large_for_its_node_moves_or_else_takes_what_is_there() {
    let on_a_small_node = |mode| {
        let mut world = web(2, starved().mode(mode));
        message(world.add(node("a", "500m", "4Gi")).add(node("b", "4", "4Gi")), &Facts::default())
    };
    assert!(on_a_small_node("InPlaceOrRecreate").ends_with("more cpu than the 500m that its node a has."));
    assert!(on_a_small_node("InPlace").ends_with("It gets app cpu request 100m -> 400m."));
}

#[test]
fn each_state_of_a_resize_has_its_own_timeout() {
    for (condition, timeout) in [
        (DEFERRED, "5m"),
        ("{type: PodResizeInProgress, reason: Error}", "5m"),
        ("{type: PodResizeInProgress}", "1h"),
        ("{type: PodResizePending, reason: Infeasible}", "0s"),
    ] {
        for (mode, expected) in [("InPlaceOrRecreate", true), ("Recreate", true), ("InPlace", false)] {
            let mut world = web(2, starved().mode(mode));
            world.add(replica("web-1", "587m")).add(resizing("587m", condition)).advance(timeout);
            let after = outcomes(&world)[0];
            assert_eq!((after == "evict", after == "Resizing"), (expected, false), "{condition} {mode}");
            assert!(timeout == "0s" || outcomes(world.advance("-1s"))[0] == "Resizing", "{condition} {mode}");
        }
    }
}

#[test]
fn a_condition_about_an_earlier_resize_is_ignored() {
    let stale = resizing("587m", "{type: PodResizePending, reason: Infeasible, observedGeneration: 2}");
    let mut world = web(2, starved().mode("InPlaceOrRecreate"));
    assert_eq!(outcomes(world.add(stale.with("metadata.generation", 3)))[0], "Resizing");
}

#[test]
fn a_blocked_resize_follows_a_target_that_has_fallen() {
    let message_of = |target| {
        let mut world = web(2, vpa("web").mode("InPlaceOrRecreate").recommends("app", target, "250Mi"));
        message(world.add(resizing("8", DEFERRED)).advance("5m"), &Facts::default())
    };
    assert!(message_of("1").ends_with("It gets app cpu request 8 -> 1."));
    assert_eq!(
        message_of("100m"),
        "its blocked resize is no longer needed. It gets app cpu request 8 -> 100m."
    );
}

#[test]
fn a_little_growth_that_is_deferred_does_not_hold_up_a_shrink() {
    let autoscaler = vpa("web").mode("InPlaceOrRecreate").recommends("app", "109m", "100Mi");
    let mut world = web(2, autoscaler.with(&format!("{BOUNDS}.lowerBound.cpu"), "50m"));
    world.add(node("a", "1", "4Gi")).add(pod("hog").requests("796m", "1Gi").running_on("a"));
    world.add(resizing("109m", DEFERRED).with("spec.containers.0.resources.requests.memory", "100Mi"));
    let text = message(world.advance("5m"), &Facts::default());
    assert!(text.ends_with("It gets app cpu request 109m -> 104m."), "{text}");
}

#[test]
fn under_a_quota_a_pod_without_room_is_evicted_instead_of_having_its_resize_deferred() {
    let mut world = web(2, starved().mode("InPlaceOrRecreate"));
    world
        .add(node("a", "1", "4Gi"))
        .add(node("b", "4", "4Gi"))
        .add(pod("hog").requests("800m", "1Gi").running_on("a"));
    assert_eq!(outcomes(&world), ["resize"; 2]);
    world.add(object("v1", "ResourceQuota", "q").with_yaml("status", "{hard: {cpu: 9}, used: {cpu: 1}}"));
    assert_eq!(outcomes(&world)[0], "evict");
}

#[test]
fn a_resize_is_credited_with_its_own_share_of_the_quota() {
    let mut world = web(1, starved().mode("InPlace"));
    world.add(object("apps/v1", "Deployment", "web").with("spec.strategy.type", "Recreate"));
    world.add(
        object("v1", "ResourceQuota", "q").with_yaml("status", "{hard: {cpu: 587m}, used: {cpu: 100m}}"),
    );
    assert!(message(&world, &Facts::default()).ends_with("100m -> 587m."));
}

#[test]
fn a_boost_is_taken_back_in_every_mode_once_it_is_over() {
    let boosted = |autoscaler: Draft, pod: fn(Draft) -> Draft| {
        let boost = "{cpu: {type: Factor, factor: 3, durationSeconds: 30}}";
        let mut world = web(1, autoscaler.with_yaml("spec.startupBoost", boost));
        let member = replica("web-0", "1761m").sized_from("100m").annotated("vpaCpuStartupBoost/app", "{}");
        world.add(pod(member.with("status.conditions.0.lastTransitionTime", world.now)));
        world
    };
    let message_of = |world: &World| message(world, &Facts::default());
    assert_eq!(outcomes(boosted(starved(), |it| it).advance("29s")), ["Boosted"]);
    for (autoscaler, cpu) in [
        (starved(), "587m"),
        (starved().mode("Initial").annotated(Vpa::PAUSED, "true"), "587m"),
        (starved().mode("Off"), "100m"),
        (starved().policy("controlledResources: [memory]"), "100m"),
    ] {
        let expected = format!("its start-up boost is over. It gets app cpu request 1761m -> {cpu}.");
        assert_eq!(message_of(boosted(autoscaler, |it| it).advance("30s")), expected);
    }
    let mut never_ready = boosted(starved(), Draft::unready);
    assert_eq!(outcomes(never_ready.advance("1h")), ["Boosted"]);
    assert_eq!(outcomes(never_ready.advance("30s")), ["resize"]);
    let facts = Facts { resizing: ResizeSupport::None, ..Facts::default() };
    assert!(
        message(boosted(starved(), |it| it).advance("100h"), &facts).contains("boost cannot be taken back")
    );
}

#[test]
fn a_pod_that_may_not_move_takes_what_its_node_has_and_gives_up_a_deferred_resize() {
    let mut world = web(1, starved().mode("InPlaceOrRecreate"));
    world.add(node("a", "1", "4Gi")).add(pod("hog").requests("600m", "1Gi").running_on("a"));
    assert!(message(&world, &Facts::default()).ends_with("100m -> 400m."));
    assert!(
        message(world.add(resizing("587m", DEFERRED)).advance("5m"), &Facts::default())
            .ends_with("587m -> 400m.")
    );
    assert_eq!(outcomes(world.add(replica("web-0", "400m").sized_from("100m"))), ["TooFewReplicas"]);
}

#[test]
fn a_resize_that_the_cache_does_not_show_yet_is_not_taken_for_the_written_size() {
    let world = web(1, starved().mode("InPlace"));
    let planner = &mut proven_planner(&world);
    assert_eq!(next(&world, planner), ["resize"]);
    let cluster = planner.cluster_with_own_writes(&world.cluster, world.now);
    let resized = cluster.pod(&Key::new("shop", "web-0")).unwrap();
    assert_ne!(resized.spec, world.pod("web-0").spec);
    assert_eq!(Sizer::new(&cluster, &world.settings).written(resized), *world.pod("web-0").spec);
}

#[test]
fn a_pod_gets_its_memory_although_a_quota_has_no_room_for_its_written_cpu() {
    let mut world = web(1, vpa("web").recommends("app", "2", "1Gi").mode("InPlace"));
    let full = object("v1", "ResourceQuota", "team")
        .with("status", json!({"hard": {"cpu": "3"}, "used": {"cpu": "3"}}));
    world.add(replica("web-0", "100m").sized_from("1")).add(full);
    assert!(message(&world, &Facts::default()).ends_with("It gets app memory request 250Mi -> 1Gi."));
}

#[test]
fn a_lone_pod_that_may_not_restart_still_gets_the_resource_that_needs_no_restart() {
    let mut world = web(0, vpa("web").mode("InPlaceOrRecreate").recommends("app", "1", "1Gi"));
    let restarting = |cpu| {
        replica("web-0", cpu).with_yaml(
            "spec.containers.0.resizePolicy",
            "[{resourceName: memory, restartPolicy: RestartContainer}]",
        )
    };
    world.deployment_of("web", 1, &restarting("100m")).add(restarting("100m"));
    assert!(message(&world, &Facts::default()).ends_with("It gets app cpu request 100m -> 1."));
    assert_eq!(outcomes(world.add(restarting("1"))), ["TooFewReplicas"]);
}
