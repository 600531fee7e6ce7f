//! How a pod whose container is OOM-killed at its start is rescued.

use super::*;
use crate::{
    cluster::{MemoryBeforeResize, Originals},
    model::{Field, Resize, Resource},
    state::{Cut, Harm, PutBack, Symptom},
};

/// A lone replica that was written at 64Mi, on a node of this version, with a target of 250Mi.
fn undersized(mode: &str, kubelet: &str) -> World {
    let mut world = web(0, vpa("web").mode(mode).recommends("app", "100m", "250Mi"));
    world.add(node("a", "4", "16Gi").with("status.nodeInfo.kubeletVersion", kubelet));
    world.deployment_of("web", 1, &sized("64Mi"));
    world
}

fn sized(memory: &str) -> Draft {
    replica("web-0", "100m")
        .requests("100m", memory)
        .with("spec.containers.0.resources.limits.memory", memory)
}

/// Unready, after a kill one second into its last run.
fn killed(pod: Draft, restarts: u32, state: &str) -> Draft {
    pod.unready()
        .killed_after(1)
        .with("status.containerStatuses.0.restartCount", restarts)
        .with_yaml("status.containerStatuses.0.state", state)
}

fn with_spec_applied(pod: Draft) -> Draft {
    let resources = pod.0["spec"]["containers"][0]["resources"].clone();
    pod.with("status.containerStatuses.0.resources", resources)
}

fn crashing(pod: Draft) -> Draft {
    with_spec_applied(killed(pod, 1, "{waiting: {reason: CrashLoopBackOff}}"))
}

const WRITTEN: &str = r#"{"app": {"requests": {"memory": "64Mi"}, "limits": {"memory": "64Mi"}}}"#;

#[test]
fn a_container_that_is_down_is_resized_only_by_a_kubelet_that_can_do_it() {
    let outcome = |mode, kubelet| outcomes(undersized(mode, kubelet).add(crashing(sized("64Mi"))))[0];
    for kubelet in ["v1.34.3", "v1.36.1-eks-1", ""] {
        assert_eq!(
            ["Recreate", "InPlaceOrRecreate", "InPlace"].map(|mode| outcome(mode, kubelet)),
            ["evict", "evict", "ContainerDown"]
        );
    }
    assert_eq!(["InPlaceOrRecreate", "InPlace"].map(|mode| outcome(mode, "v1.37.0")), ["resize"; 2]);
}

#[test]
fn an_outdated_pod_that_is_down_is_rescued_if_its_rollout_would_replace_it_with_a_pod_that_works() {
    let outcome = |strategy: &str, updated: Draft, quota: &str| {
        let autoscaler = vpa("web").recommends("app", "100m", "250Mi");
        let mut world = web(0, autoscaler.with("spec.targetRef.kind", "StatefulSet"));
        let set = object("apps/v1", "StatefulSet", "web")
            .with_yaml("spec", &format!("{{replicas: 2, updateStrategy: {{type: {strategy}}}}}"));
        world.add(set.with_yaml("status", "{replicas: 2, updatedReplicas: 1, updateRevision: new}"));
        let updated =
            updated.with("metadata.name", "web-1").with("spec.containers.0.resources.limits.cpu", 3);
        let outdated = crashing(sized("64Mi").with("spec.containers.0.resources.limits.cpu", 1));
        for (pod, revision) in [(outdated, "old"), (updated, "new")] {
            world.add(
                pod.owned_by("StatefulSet", "web").with("metadata.labels.controller-revision-hash", revision),
            );
        }
        let status = format!("{{hard: {{limits.cpu: {quota}}}, used: {{limits.cpu: 4}}}}");
        outcomes(world.add(object("v1", "ResourceQuota", "team").with_yaml("status", &status)))[0]
    };

    assert_eq!(outcome("RollingUpdate", sized("250Mi"), "6"), "evict");
    assert_eq!(outcome("RollingUpdate", sized("250Mi"), "5"), "QuotaFull");
    assert_eq!(outcome("RollingUpdate", crashing(sized("250Mi")), "6"), "OutdatedRevision");
    assert_eq!(outcome("OnDelete", sized("250Mi"), "6"), "OutdatedRevision");
}

#[test]
fn a_pod_that_is_down_under_a_lowered_limit_is_evicted_for_a_put_back_or_a_restore_even_under_in_place() {
    let written = r#"{"app": {"requests": {"memory": "250Mi"}, "limits": {"memory": "250Mi"}}}"#;
    let mut world = undersized("InPlace", "v1.34.3");
    world
        .deployment_of("web", 1, &sized("250Mi"))
        .add(crashing(sized("64Mi")).annotated(Originals::ANNOTATION, written));
    assert_eq!(outcomes(&world), ["ContainerDown"]);

    let (mut planner, at, from) = (proven_planner(&world), world.now, 250 << 20);
    let cut = Cut {
        container: "app".into(),
        resource: Resource::Memory,
        field: Field::Limit,
        from,
        to: 64 << 20,
        written: Some(from),
    };
    let harm = Harm { at, pod: "web-0".into(), symptom: Symptom::OomKill("app".into()) };
    let put_back = PutBack { at, until: jiff::Timestamp::MAX, cuts: vec![cut], harm };
    planner
        .state
        .updates
        .vpas
        .values_mut()
        .for_each(|record| record.put_back = Some(put_back.clone().into()));
    assert_eq!(next(&world, &mut planner), ["evict"]);

    world.configure("sizing: {restore: true}");
    assert_eq!(outcomes(&world), ["evict"]);

    let only_a_request = r#"{"app": {"requests": {"cpu": "500m"}}}"#;
    world.add(crashing(sized("250Mi")).annotated(Originals::ANNOTATION, only_a_request));
    assert_eq!(outcomes(&world), ["ContainerDown"]);
}

#[test]
fn a_container_that_has_just_started_again_is_resized_once_it_has_stayed_up() {
    let mut world = undersized("InPlace", "v1.34.3");
    let state = format!("{{running: {{startedAt: '{}'}}}}", world.now);
    world.add(with_spec_applied(killed(sized("64Mi"), 3, &state)));
    assert_eq!([outcomes(world.advance("9s")), outcomes(world.advance("1s"))], [["Starting"], ["resize"]]);
}

#[test]
fn a_lone_replica_that_is_starting_up_after_one_kill_is_not_evicted() {
    let outcome = |restarts| {
        outcomes(undersized("Recreate", "v1.34.3").add(with_spec_applied(killed(
            sized("64Mi"),
            restarts,
            "{running: {}}",
        ))))[0]
    };
    assert_eq!([outcome(1), outcome(2)], ["TooFewReplicas", "evict"]);
}

#[test]
fn a_resize_that_did_not_help_is_not_repeated() {
    let after_resize = |mode| {
        let mut world = undersized(mode, "v1.37.0");
        world.advance("-1m").add(crashing(sized("64Mi")));
        let verdicts = pass(&world, &mut proven_planner(&world), &Facts::default());
        let [(key, Some(record))] =
            &verdicts[0].decision.as_ref().unwrap().patch().unwrap().annotations_to_write[..]
        else {
            panic!()
        };
        assert_eq!(*key, MemoryBeforeResize::ANNOTATION);
        world
            .advance("1m")
            .add(crashing(sized("250Mi")).annotated(key, record).annotated(Originals::ANNOTATION, WRITTEN));
        world
    };
    let text = message(&after_resize("InPlaceOrRecreate"), &Facts::default());
    assert!(text.contains("Its replacement should get app memory request 64Mi -> 250Mi"), "{text}");
    let mut world = after_resize("InPlace");
    assert_eq!(outcomes(&world), ["ResizeDidNotHelp"]);
    world.add(vpa("web").mode("InPlace").recommends("app", "100m", "400Mi"));
    assert_eq!(outcomes(&world), ["ResizeDidNotHelp"]);
}

#[test]
fn a_pod_that_has_never_been_ready_through_any_number_of_resizes_is_replaced() {
    let mut world = undersized("InPlaceOrRecreate", "v1.34.3");
    let inflated = crashing(sized("932Mi"))
        .annotated(Originals::ANNOTATION, WRITTEN)
        .annotated(Resize::ANNOTATION, "2026-01-01T07:00:00Z")
        .with("status.conditions.0.lastTransitionTime", "2026-01-01T06:00:00Z");
    assert!(message(world.add(inflated), &Facts::default()).contains("app memory limit 64Mi -> 250Mi"));
}

#[test]
fn a_higher_request_under_the_same_limit_is_no_rescue() {
    let mut world = undersized("Recreate", "v1.34.3");
    world.add(vpa("web").policy("controlledValues: RequestsOnly").recommends("app", "100m", "250Mi"));
    let pod = crashing(sized("64Mi").with("spec.containers.0.resources.limits.memory", "1Gi"));
    assert_eq!(outcomes(world.add(pod)), ["TooFewReplicas"]);
}

#[test]
fn between_passes_only_rescues_are_planned() {
    let mut world = undersized("Recreate", "v1.34.3");
    world.deployment_of("web", 3, &sized("64Mi")).add(crashing(sized("64Mi")));
    let crashing_vpas = world.cluster.crashing_vpas().since(0).cloned().collect();
    let verdicts =
        planner_of(&world)
            .update(&world, &Facts::default(), PodScope::CrashingPods(&crashing_vpas), |_| Outcome::Done);
    assert_eq!((labels(&verdicts), &*verdicts[0].pod.key.name), (vec!["evict"], "web-0"));
}

#[test]
fn a_sibling_whose_resize_did_not_help_either_is_not_taken_for_an_unchanged_replacement() {
    let mut world = undersized("InPlaceOrRecreate", "v1.37.0");
    let before = json!({"at": "2026-01-01T08:59:00Z", "containers": {"app": {"request": 64 << 20, "limit": 64 << 20}}});
    let resized = |name| {
        let pod = sized("250Mi").named(name).annotated(Originals::ANNOTATION, WRITTEN);
        pod.annotated(MemoryBeforeResize::ANNOTATION, &before.to_string())
    };
    world.deployment_of("web", 2, &sized("64Mi")).add(crashing(resized("web-0"))).add(resized("web-1"));
    let planner = &mut proven_planner(&world);
    assert_eq!(next(&world, planner), ["evict", "RightSize"]);
    assert_eq!(next(world.add(crashing(resized("web-1"))), planner), ["evict"]);
}

#[test]
fn old_restarts_do_not_make_a_pod_that_has_just_turned_unready_a_rescue() {
    let mut world = undersized("Recreate", "v1.34.3");
    let lowered = r#"{"app": {"requests": {"memory": "1Gi"}, "limits": {"memory": "1Gi"}}}"#;
    let state = format!("{{running: {{startedAt: '{}'}}}}", world.now);
    let pod = with_spec_applied(killed(sized("250Mi").annotated(Originals::ANNOTATION, lowered), 2, &state));
    let now = world.advance("720h").now;
    assert_eq!(
        outcomes(world.add(pod.with("status.conditions.0.lastTransitionTime", now))),
        ["TooFewReplicas"]
    );
}

#[test]
fn a_pod_that_is_down_and_gets_no_more_memory_is_reported_as_blocked() {
    let mut world = undersized("Recreate", "v1.34.3");
    world.add(crashing(sized("64Mi"))).add(vpa("web").policy("controlledResources: [cpu]"));
    assert!(message(&world, &Facts::default()).ends_with("app keeps being OOM-killed at this size"));
}
