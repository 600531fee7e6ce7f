use super::*;
use crate::{api::LimitEvidence, model::Resource};

/// Four pods that were written with 100m and have grown to 500m, and a ReplicaSet whose 1-core pods a quota refuses.
fn over_quota(mode: &str, hard: &str, missing: u32) -> World {
    let mut world = web(4, vpa("web").recommends("app", "500m", "250Mi").mode(mode));
    (0..4).for_each(|at| _ = world.add(replica(&format!("web-{at}"), "500m").sized_from("100m")));
    let refusal = json!({"type": "ReplicaFailure", "status": "True", "reason": "FailedCreate", "message": "pods \"api-x\" is forbidden: exceeded quota: team, requested: cpu=1"});
    let api = object("apps/v1", "ReplicaSet", "api")
        .with("spec.replicas", missing)
        .with("spec.template.spec", &pod("").requests("1", "0").0["spec"])
        .with("status.conditions", [refusal]);
    world.add(api).add(
        object("v1", "ResourceQuota", "team").with("status.hard.cpu", hard).with("status.used.cpu", "2"),
    );
    world
}

fn requests_after(world: &World) -> Vec<String> {
    let verdicts = pass(world, &mut proven_planner(world), &Facts::default());
    let after = |it: &PodVerdict| {
        it.decision.as_ref().map_or("-".into(), |action| action.changes[0].to.unwrap().exact())
    };
    verdicts.iter().map(after).collect()
}

#[test]
fn grown_pods_give_back_equal_shares_in_place_until_the_refused_pod_fits() {
    for mode in ["InPlace", "Recreate", "Initial"] {
        assert_eq!(requests_after(&over_quota(mode, "2200m", 1)), ["300m"; 4], "{mode}");
    }
    assert_eq!(requests_after(&over_quota("InPlace", "2850m", 1)), ["400m", "400m", "-", "-"]);
    assert_eq!(requests_after(&over_quota("Off", "2200m", 1)), ["-"; 4]);
}

#[test]
fn nothing_is_given_back_for_a_pod_that_would_be_refused_anyway() {
    assert_eq!(requests_after(&over_quota("InPlace", "1300m", 1)), ["-"; 4]);
    assert_eq!(requests_after(&over_quota("InPlace", "2200m", 9)), ["300m"; 4], "one of the nine fits");
}

#[test]
fn a_resize_that_is_under_way_counts_as_given_back() {
    let world = over_quota("InPlace", "2850m", 1);
    let planner = &mut proven_planner(&world);
    assert_eq!(next(&world, planner)[..2], ["resize"; 2]);
    assert!(!next(&world, planner).contains(&"resize"));
}

#[test]
fn without_in_place_resizes_only_as_many_are_evicted_as_it_takes() {
    let facts = Facts { resizing: ResizeSupport::None, ..Facts::default() };
    for (mode, expected) in [("Recreate", 1), ("Initial", 0)] {
        let world = over_quota(mode, "2850m", 1);
        let outcomes = labels(&pass(&world, &mut proven_planner(&world), &facts));
        assert_eq!(outcomes.iter().filter(|it| **it == "evict").count(), expected, "{outcomes:?}");
    }
}

#[test]
fn a_protected_pod_gives_nothing_and_the_others_give_more() {
    let mut world = over_quota("InPlace", "2200m", 1);
    world.add(replica("web-0", "500m").sized_from("100m").annotated("plimsoll.dev/protected", "true"));
    assert_eq!(requests_after(&world), ["-", "200m", "200m", "200m"]);
}

fn refused_with(world: &mut World, api_version: &str, kind: &str, message: &str) {
    let event = object("v1", "Event", "e")
        .with("message", message)
        .with("lastTimestamp", world.now)
        .with("involvedObject", json!({"apiVersion": api_version, "kind": kind, "name": "api"}));
    world.cluster.apply(Kind::FailedCreate, Kind::FailedCreate.decode(&event.0.to_string()).unwrap());
}

#[test]
fn room_is_made_for_a_sidecar_that_the_template_lacks() {
    let mut world = over_quota("InPlace", "3", 1);
    assert_eq!(requests_after(&world), ["-"; 4], "the template alone fits");
    let message = "exceeded quota: team, requested: cpu=1400m, used: cpu=2, limited: cpu=3";
    world.add(
        object("apps/v1", "ReplicaSet", "api")
            .with("spec.replicas", 1)
            .with("spec.template.spec", &pod("").requests("1", "0").0["spec"]),
    );
    refused_with(&mut world, "apps/v1", "ReplicaSet", message);
    assert_eq!(requests_after(&world), ["400m"; 4]);
    assert_eq!(requests_after(world.advance("20m")), ["-"; 4], "the controller has fallen silent");
}

#[test]
fn nothing_is_given_back_while_another_entry_of_the_quota_is_full() {
    let mut world = over_quota("InPlace", "2200m", 1);
    world.add(
        object("v1", "ResourceQuota", "count").with("status.hard.pods", "4").with("status.used.pods", "4"),
    );
    assert_eq!(requests_after(&world), ["-"; 4]);
}

#[test]
fn a_pod_whose_eviction_is_blocked_gives_nothing_back() {
    let facts = Facts { resizing: ResizeSupport::None, ..Facts::default() };
    let mut world = over_quota("Recreate", "2850m", 1);
    world.configure("updater: {minReplicas: 5}");
    assert_eq!(labels(&pass(&world, &mut proven_planner(&world), &facts)), ["WouldStarve"; 4]);
}

#[test]
fn a_memory_limit_is_given_back_no_further_than_the_known_peak_and_not_after_a_kill() {
    let limit_after = |evidence: serde_json::Value| {
        let autoscaler = vpa("web").recommends("app", "100m", "1000Mi").mode("InPlace");
        let mut world =
            web(1, autoscaler.annotated(LimitEvidence::ANNOTATION, &json!([evidence]).to_string()));
        let written = json!({"app": {"requests": {"memory": "200Mi"}, "limits": {"memory": "200Mi"}}});
        let restarts = "[{resourceName: memory, restartPolicy: RestartContainer}]";
        world.configure("updater: {minReplicas: 1}").add(
            replica("web-0", "100m")
                .requests("100m", "1000Mi")
                .limits("1", "1000Mi")
                .with_yaml("spec.containers.0.resizePolicy", restarts)
                .annotated("plimsoll.dev/original-resources", &written.to_string()),
        );
        let template = pod("").requests("100m", "300Mi").limits("1", "300Mi");
        let api = object("apps/v1", "ReplicaSet", "api").with("spec.template.spec", &template.0["spec"]);
        let quota = object("v1", "ResourceQuota", "team").with(
            "status",
            json!({"hard": {"limits.memory": "1000Mi"}, "used": {"limits.memory": "1000Mi"}}),
        );
        world.add(api.with("spec.replicas", 1)).add(quota);
        refused_with(
            &mut world,
            "apps/v1",
            "ReplicaSet",
            "exceeded quota: team, requested: limits.memory=300Mi",
        );
        let facts = Facts { memory_in_use: Some(Default::default()), ..Facts::default() };
        let verdict = pass(&world, &mut proven_planner(&world), &facts).remove(0);
        let limit = verdict.decision.ok()?.patch()?.spec.containers[0].limit(Resource::Memory);
        limit.map(|bytes| bytes >> 20)
    };
    let at = World::default().now;
    let peak =
        |mebibytes: i64| json!({"container": "app", "peak": {"at": at, "leastLimit": mebibytes << 20}});
    assert_eq!(limit_after(json!({"container": "app"})), Some(200));
    assert_eq!(limit_after(peak(650)), Some(650));
    assert_eq!(limit_after(peak(800)), None, "that would not make room");
    let kill = json!({"at": at, "request": 200 << 20, "limit": 200 << 20, "nextLimit": 300 << 20});
    assert_eq!(limit_after(json!({"container": "app", "oomKill": kill})), None);
}

#[test]
fn the_room_for_a_custom_controllers_pod_is_not_taken_again_by_growth() {
    let mut world = web(2, vpa("web").recommends("app", "150m", "250Mi").mode("InPlace"));
    let owner = json!([{"apiVersion": "x.io/v1", "kind": "Thing", "name": "api", "controller": true}]);
    world.add(pod("x").requests("1", "0").with("metadata.ownerReferences", owner).running_on("a")).add(
        object("v1", "ResourceQuota", "team")
            .with("status.hard.cpu", "2200m")
            .with("status.used.cpu", "1200m"),
    );
    assert_eq!(outcomes(&world), ["resize"; 2]);
    refused_with(&mut world, "x.io/v1", "Thing", "exceeded quota: team, requested: cpu=1");
    assert_eq!(outcomes(&world), ["QuotaClaimed"; 2]);
}
