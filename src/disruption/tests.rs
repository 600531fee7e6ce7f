use super::*;
use crate::cluster::fixture::{Draft, World, node, object, pod, vpa};

const BOUNDS: &str = "status.recommendation.containerRecommendations.0";

/// Pods of 100m and 250Mi on a large node.
fn web(replicas: u32, autoscaler: Draft) -> World {
    let mut world = World::default();
    world.add(node("a", "64", "256Gi")).deployment("web", replicas, "100m", "250Mi").add(autoscaler);
    world
}

fn starved() -> Draft {
    vpa("web").recommends("app", "587m", "250Mi")
}

fn after_evicting(world: &World, pod: &str) -> Recent {
    let mut recent = Recent::default();
    recent.note_eviction(&world.cluster, &world.pod(pod), world.now);
    recent
}

fn outcomes_after(world: &World, recent: &Recent) -> Vec<&'static str> {
    let mut verdicts = plan(&world.cluster, &world.settings, recent, world.now);
    verdicts.sort_by_key(|verdict| verdict.pod.key.clone());
    verdicts.iter().map(|verdict| verdict.decision.as_ref().map_or_else(Hold::label, |_| "evict")).collect()
}

fn outcomes(world: &World) -> Vec<&'static str> {
    outcomes_after(world, &Recent::default())
}

#[test]
fn evicts_within_the_tolerance() {
    assert_eq!(outcomes(&web(2, starved())), ["evict", "Budget"]);
    assert_eq!(outcomes(&web(5, starved())), ["evict", "evict", "Budget", "Budget", "Budget"]);
    assert_eq!(
        outcomes(web(3, starved()).configure("updater: {evictionTolerance: 0}")),
        ["evict", "Budget", "Budget"]
    );
}

#[test]
fn an_eviction_that_the_cache_does_not_show_yet_is_charged() {
    let world = web(2, starved());
    assert_eq!(outcomes_after(&world, &after_evicting(&world, "web-0")), ["Budget"]);
}

#[test]
fn the_next_pod_waits_until_the_replacement_is_ready() {
    let mut world = web(2, starved());
    let replacement = pod("web-0").requests("587m", "250Mi").owned_by("ReplicaSet", "web-1").running_on("a");
    world.add(replacement.clone().with("status.conditions.0.status", "False"));
    assert_eq!(outcomes(&world), ["RightSize", "Budget"]);
    world.add(replacement);
    assert_eq!(outcomes(&world), ["RightSize", "evict"]);
}

#[test]
fn spares_the_only_replica_unless_the_vpa_says_otherwise() {
    assert_eq!(outcomes(&web(1, starved())), ["TooFewReplicas"]);
    assert_eq!(outcomes(&web(1, starved().with("spec.updatePolicy.minReplicas", 1))), ["evict"]);
}

#[test]
fn modes_that_never_evict_do_not() {
    for mode in ["Off", "Initial", "InPlace"] {
        assert_eq!(outcomes(&web(2, starved().mode(mode))), ["UpdateMode"; 2]);
    }
}

#[test]
fn a_pod_within_bounds_goes_only_when_old_and_far_off() {
    let loose =
        |cpu| vpa("web").recommends("app", cpu, "250Mi").with(&format!("{BOUNDS}.lowerBound.cpu"), "50m");
    assert_eq!(outcomes(web(2, loose("110m")).advance("11h59m")), ["Young"; 2]);
    assert_eq!(outcomes(web(2, loose("110m")).advance("12h")), ["evict", "Budget"]);
    assert_eq!(outcomes(web(2, loose("109m")).advance("12h")), ["SmallChange"; 2]);
}

#[test]
fn a_pod_is_not_evicted_for_a_size_that_admission_cannot_give() {
    let mut world =
        web(2, vpa("web").policy("controlledValues: RequestsOnly").recommends("app", "10350m", "1Gi"));
    world.deployment_of("web", 2, &pod("").requests("10", "1Gi").limits("10", "1Gi"));
    assert_eq!(outcomes(world.advance("100h")), ["RightSize"; 2]);
}

#[test]
fn a_fraction_of_a_byte_is_no_motive() {
    let mut world = web(2, vpa("web").recommends("app", "100m", "1288490188800m"));
    assert_eq!(outcomes(world.deployment("web", 2, "100m", "1288490189")), ["RightSize"; 2]);
}

#[test]
fn eviction_requirements_are_honoured() {
    let only = |change| {
        let requirement = format!("[{{resources: [cpu], changeRequirement: {change}}}]");
        outcomes(&web(2, starved().with_yaml("spec.updatePolicy.evictionRequirements", &requirement)))
    };
    assert_eq!(only("TargetLowerThanRequests"), ["EvictionRequirements"; 2]);
    assert_eq!(only("TargetHigherThanRequests"), ["evict", "Budget"]);
}

#[test]
fn a_replacement_needs_a_place_that_no_other_has_been_promised() {
    let mut world = web(4, starved());
    world.add(node("a", "900m", "4Gi"));
    assert_eq!(outcomes(&world), ["evict", "NoPlace", "NoPlace", "NoPlace"]);
    world.add(node("b", "600m", "4Gi"));
    assert_eq!(outcomes(&world), ["evict", "evict", "Budget", "Budget"]);
}

#[test]
fn a_rollout_is_left_to_finish() {
    let mut world = web(2, starved());
    world.add(object("apps/v1", "ReplicaSet", "web-2").owned_by("Deployment", "web"));
    world.add(pod("web-new").requests("587m", "250Mi").owned_by("ReplicaSet", "web-2").running_on("a"));
    assert_eq!(outcomes(&world), ["Rollout", "Rollout", "RightSize"]);
}

#[test]
fn a_replacement_at_the_old_size_stops_evictions_for_an_hour() {
    let mut world = web(2, starved());
    let mut recent = after_evicting(&world, "web-0");
    let unchanged = pod("web-0").with("metadata.uid", "new").requests("100m", "250Mi");
    world.add(unchanged.owned_by("ReplicaSet", "web-1").running_on("a"));
    for (wait, expected) in [("59m", ["CameBackUnchanged"; 2]), ("1m", ["evict", "Budget"])] {
        world.advance(wait);
        recent.forget_what_has_passed(&world.cluster, world.now);
        assert_eq!(outcomes_after(&world, &recent), expected);
    }
}

#[test]
fn a_stateful_sets_rollout_and_min_ready_seconds_are_respected() {
    let with_status = |status| {
        let mut world = web(0, starved().with("spec.targetRef.kind", "StatefulSet"));
        let set =
            object("apps/v1", "StatefulSet", "web").with_yaml("spec", "{replicas: 2, minReadySeconds: 60}");
        world.add(set.with_yaml("status", status));
        for name in ["web-0", "web-1"] {
            world.add(pod(name).requests("100m", "250Mi").owned_by("StatefulSet", "web").running_on("a"));
        }
        outcomes(&world)
    };
    assert_eq!(with_status("{replicas: 2, updatedReplicas: 1, availableReplicas: 2}"), ["Rollout"; 2]);
    assert_eq!(with_status("{replicas: 2, updatedReplicas: 2, availableReplicas: 1}"), ["Budget"; 2]);
    assert_eq!(with_status("{replicas: 2, updatedReplicas: 2, availableReplicas: 2}"), ["evict", "Budget"]);
}

#[test]
fn a_well_sized_pod_is_not_evicted_into_a_full_quota() {
    let mut world = web(2, starved());
    let originals = r#"{"app": {"requests": {"cpu": "100m"}}}"#;
    let sized = pod("").requests("587m", "250Mi").annotated("plimsoll.dev/original-resources", originals);
    world.deployment_of("web", 2, &sized).advance("100h");
    world.add(
        object("v1", "ResourceQuota", "q").with_yaml("status", "{hard: {cpu: 1300m}, used: {cpu: 1174m}}"),
    );
    assert_eq!(outcomes(&world), ["WouldStarve"; 2]);
}

#[test]
fn a_boost_is_no_motive() {
    let boost = "{cpu: {type: Factor, factor: 3}}";
    let mut world =
        web(2, vpa("web").recommends("app", "100m", "250Mi").with_yaml("spec.startupBoost", boost));
    assert_eq!(outcomes(world.advance("100h")), ["RightSize"; 2]);
}
