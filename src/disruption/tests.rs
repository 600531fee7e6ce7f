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

fn outcomes_after(world: &World, evicted: &[&str]) -> Vec<&'static str> {
    let evicted = evicted.iter().map(|name| world.pod(name).uid.clone()).collect();
    let mut verdicts = plan(&world.cluster, &world.settings, &evicted, world.now);
    verdicts.sort_by_key(|verdict| verdict.pod.key.clone());
    verdicts.iter().map(|verdict| verdict.decision.as_ref().map_or_else(Hold::label, |_| "evict")).collect()
}

fn outcomes(world: &World) -> Vec<&'static str> {
    outcomes_after(world, &[])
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
    assert_eq!(outcomes_after(&web(2, starved()), &["web-0"]), ["Budget"]);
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
