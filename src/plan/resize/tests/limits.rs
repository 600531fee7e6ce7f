//! When a running pod's limits change, and what the kubelet's refusals lead to.

use super::*;
use crate::cluster::Originals;

const WRITTEN: &str =
    r#"{"app": {"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"cpu": "2", "memory": "2Gi"}}}"#;

fn burstable() -> Draft {
    pod("").requests("1", "1Gi").limits("2", "2Gi")
}

fn two_of(template: &Draft, mode: &str, cpu: &str, memory: &str) -> World {
    let mut world = World::default();
    world.add(node("a", "64", "256Gi")).deployment_of("web", 2, template);
    world.add(vpa("web").mode(mode).recommends("app", cpu, memory));
    world
}

/// The first pod uses this many MiB, or has no sample.
fn using(mebibytes: Option<i64>) -> Facts {
    let in_use = mebibytes.map(|used| ((Key::new("shop", "web-0"), "app".into()), used << 20));
    Facts { memory_in_use: Some(in_use.into_iter().collect()), ..Facts::default() }
}

/// A pod written as `template`, whose spec asks for `asked`, with the kubelet's answer.
fn refused(template: &Draft, asked: Draft, condition: serde_json::Value) -> Draft {
    let applied = &template.0["spec"]["containers"][0]["resources"];
    asked
        .named("web-0")
        .owned_by("ReplicaSet", "web-1")
        .running_on("a")
        .annotated(Originals::ANNOTATION, &json!({"app": applied}).to_string())
        .with("status.containerStatuses", json!([{"name": "app", "resources": applied}]))
        .with("status.conditions", json!([{"type": "Ready", "status": "True"}, condition]))
}

fn annotations_to_write(world: &World, facts: &Facts) -> Vec<(&'static str, Option<String>)> {
    pass(world, &mut proven_planner(world), facts)[0]
        .decision
        .as_ref()
        .unwrap()
        .patch()
        .unwrap()
        .annotations_to_write
        .clone()
}

#[test]
fn limits_that_were_lowered_come_back_though_the_requests_are_right() {
    let shrunk =
        pod("").requests("100m", "250Mi").limits("200m", "500Mi").annotated(Originals::ANNOTATION, WRITTEN);
    let text = message(&two_of(&shrunk, "InPlace", "100m", "250Mi"), &Facts::default());
    assert!(text.ends_with("It gets app cpu limit 200m -> 2, app memory limit 500Mi -> 2Gi."), "{text}");
    let mut world = two_of(&shrunk, "Recreate", "100m", "250Mi");
    assert_eq!(outcomes(&world), ["evict", "Budget"]);
    assert_eq!(outcomes(world.configure(RATIO)), ["RightSize"; 2]);
    world.add(vpa("web").policy("controlledValues: RequestsOnly").recommends("app", "100m", "250Mi"));
    assert_eq!(outcomes(&world), ["evict", "Budget"]);
}

#[test]
fn a_guaranteed_pod_that_was_shrunk_goes_back_to_its_written_size() {
    let written =
        r#"{"app": {"requests": {"cpu": "2", "memory": "4Gi"}, "limits": {"cpu": "2", "memory": "4Gi"}}}"#;
    let shrunk =
        pod("").requests("203m", "1Gi").limits("203m", "1Gi").annotated(Originals::ANNOTATION, written);
    let text = message(&two_of(&shrunk, "InPlace", "203m", "1Gi"), &Facts::default());
    assert!(text.ends_with("app cpu limit 203m -> 2, app memory limit 1Gi -> 4Gi."), "{text}");
}

#[test]
fn a_guaranteed_pod_that_has_grown_does_not_shrink_again() {
    let written = r#"{"app": {"requests": {"memory": "1Gi"}, "limits": {"memory": "1Gi"}}}"#;
    let grown =
        pod("").requests("500m", "4Gi").limits("500m", "4Gi").annotated(Originals::ANNOTATION, written);
    for mode in ["Recreate", "InPlaceOrRecreate"] {
        assert_eq!(outcomes(two_of(&grown, mode, "500m", "2Gi").advance("100h")), ["Guaranteed"; 2]);
    }
    let text = message(&two_of(&grown, "InPlace", "800m", "2Gi"), &using(Some(100)));
    assert!(text.ends_with("It gets app cpu request 500m -> 800m, app cpu limit 500m -> 800m."), "{text}");
}

#[test]
fn a_lower_limit_alone_is_worth_a_resize_but_no_restart() {
    let floored = burstable().requests("1", "500Mi").annotated(Originals::ANNOTATION, WRITTEN);
    let message_of = |mode| message(two_of(&floored, mode, "1", "500Mi").configure(RATIO), &using(Some(100)));
    assert!(message_of("InPlace").ends_with("It gets app memory limit 2Gi -> 1000Mi."));
    assert_eq!(message_of("Recreate"), "only a limit would fall, which is not worth a restart");
}

#[test]
fn a_replacement_that_comes_back_with_the_old_limit_pauses_evictions() {
    let shrunk = pod("").requests("1", "1Gi").limits("2", "1500Mi").annotated(Originals::ANNOTATION, WRITTEN);
    let mut world = two_of(&shrunk, "Recreate", "1", "1Gi");
    let planner = &mut proven_planner(&world);
    assert_eq!(next(&world, planner), ["evict", "Budget"]);
    world.cluster.remove(Kind::Pod, &Key::new("shop", "web-0"));
    world.add(shrunk.named("web-2").owned_by("ReplicaSet", "web-1").running_on("a"));
    assert_eq!(next(&world, planner), ["CameBackUnchanged"; 2]);
}

#[test]
fn a_memory_limit_falls_only_when_a_recent_sample_is_below_it_and_the_request_falls_regardless() {
    let mut world = two_of(&burstable(), "InPlaceOrRecreate", "1", "250Mi");
    world.configure(RATIO);
    assert!(message(&world, &using(Some(400))).ends_with("app memory limit 2Gi -> 500Mi."));
    let before_1_34 = Facts { resizing: ResizeSupport::Limited, ..using(Some(400)) };
    let mut stale = Facts::default();
    let sample = json!({
        "metadata": {"namespace": "shop", "name": "web-0"},
        "timestamp": world.now,
        "containers": [{"name": "app", "usage": {"memory": "100Mi"}}],
    });
    stale.measure(&[serde_json::from_value(sample).unwrap()], world.advance("3h").now);
    for facts in [using(Some(490)), using(None), before_1_34, stale] {
        assert!(message(&world, &facts).contains("It gets app memory request 1Gi -> 250Mi."));
    }
}

#[test]
fn a_pod_is_not_evicted_for_a_limit_below_what_it_uses() {
    let mut world = two_of(&burstable(), "Recreate", "1", "250Mi");
    assert_eq!(
        message(world.configure(RATIO), &using(Some(1536))),
        "app uses too much memory now for its limit to be lowered to 500Mi"
    );
    assert!(message(&world, &using(Some(200))).contains("Its replacement should get"));
}

#[test]
fn a_limit_is_not_lowered_under_a_process_that_has_read_it() {
    let variable = "[{name: GOMAXPROCS, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}]";
    let reader = burstable().with_yaml("spec.containers.0.env", variable);
    let message_of = |mode| message(two_of(&reader, mode, "100m", "1Gi").configure(RATIO), &Facts::default());
    assert!(message_of("InPlaceOrRecreate").ends_with("It gets app cpu request 1 -> 100m."));
    assert!(
        message_of("Recreate").ends_with("app cpu limit 2 -> 200m."),
        "a new process reads the new limit"
    );
}

#[test]
fn a_lower_limit_that_page_cache_blocks_is_left_out_and_causes_no_eviction() {
    let kubelet_message =
        "cannot decrease memory limits: [attempting to set pod memory limit (1) below current usage (2)]";
    let error = json!({"type": "PodResizeInProgress", "status": "True", "reason": "Error", "message": kubelet_message});
    let mut world = two_of(&burstable(), "InPlaceOrRecreate", "1", "250Mi");
    world.configure(RATIO).add(refused(
        &burstable(),
        pod("").requests("1", "250Mi").limits("2", "500Mi"),
        error,
    ));
    let facts = using(Some(100));
    assert!(message(&world, &facts).contains("It gets app memory limit 500Mi -> 2Gi. Part of the new size is left out: the kubelet refuses a memory limit"));

    let [(key, Some(record))] = &annotations_to_write(&world, &facts)[..] else { panic!() };
    let settled = burstable().requests("1", "250Mi").annotated(Originals::ANNOTATION, WRITTEN);
    world.add(settled.annotated(key, record).named("web-0").owned_by("ReplicaSet", "web-1").running_on("a"));
    assert_eq!(
        labels(&pass(world.advance("23h"), &mut proven_planner(&World::default()), &facts))[0],
        "OnlyLowerLimit"
    );
    assert!(message(world.advance("1h"), &facts).ends_with("It gets app memory limit 2Gi -> 500Mi."));
}

#[test]
fn no_refused_shrink_becomes_an_eviction() {
    for (kind, reason) in
        [("PodResizePending", "Infeasible"), ("PodResizeInProgress", "Error"), ("PodResizeInProgress", "")]
    {
        let mut world = two_of(&burstable(), "InPlaceOrRecreate", "1", "250Mi");
        let answer =
            json!({"type": kind, "status": "True", "reason": reason, "lastTransitionTime": world.now});
        world.add(refused(&burstable(), burstable().requests("1", "250Mi"), answer));
        let text = message(world.advance("100h"), &Facts::default());
        assert!(text.ends_with("a pod is not evicted for a shrink that was refused"), "{text}");
    }
}

#[test]
fn after_infeasible_each_resource_is_tried_alone_and_only_then_is_the_pod_evicted() {
    let size = |cpu, memory| pod("").requests(cpu, memory).limits(cpu, memory);
    let (written, facts) = (size("1", "1Gi"), Facts::default());
    let infeasible = json!({"type": "PodResizePending", "status": "True", "reason": "Infeasible"});
    let mut world = two_of(&written, "InPlaceOrRecreate", "2", "2Gi");

    world.add(refused(&written, size("2", "2Gi"), infeasible.clone()));
    assert!(
        message(&world, &facts).contains("It gets app cpu request 2 -> 1, app cpu limit 2 -> 1. Part of")
    );

    world.add(refused(&written, size("1", "2Gi"), infeasible.clone()));
    let text = message(&world, &facts);
    assert!(text.contains("app cpu request 1 -> 2, app memory request 2Gi -> 1Gi"), "{text}");

    let [(key, Some(record))] = &annotations_to_write(&world, &facts)[..] else { panic!() };
    world.add(refused(&written, size("2", "1Gi"), infeasible).annotated(key, record));
    assert!(message(&world, &facts).contains("Its replacement should get"));
}
