use serde_json::json;

use super::*;
use crate::{
    api::UpdateMode,
    cluster::fixture::{Draft, World, object, vpa},
    model::Resource,
};

fn labelled(mut draft: Draft, mode: &str) -> Draft {
    draft.0["metadata"]["labels"]["plimsoll.dev/mode"] = mode.into();
    draft
}

fn namespace() -> Draft {
    object("v1", "Namespace", "shop").with("metadata.namespace", "").with("metadata.labels.env", "prod")
}

fn web() -> Draft {
    object("apps/v1", "Deployment", "web").with("metadata.labels.tier", "front")
}

fn shop(mode: &str) -> World {
    let mut world = World::default();
    world.add(labelled(namespace(), mode)).deployment("web", 2, "100m", "50Mi");
    world
}

/// Makes the changes, checks that they settle, and returns each VPA's name and mode.
fn settle(world: &mut World) -> Vec<String> {
    world.cluster = applied_to(&world.cluster, &world.settings, true);
    assert!(changes(&world.cluster, &world.settings).is_empty());
    world.cluster.vpas().map(|vpa| format!("{} {}", vpa.key.name, vpa.mode())).collect()
}

#[test]
fn each_lasting_workload_of_a_labelled_namespace_gets_its_own_vpa_until_the_label_goes() {
    let mut world = shop("inplace");
    let rollout =
        json!([{"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout", "name": "api", "controller": true}]);
    for name in ["api-1", "api-2"] {
        world.add(object("apps/v1", "ReplicaSet", name).with("metadata.ownerReferences", &rollout));
    }
    world.add(object("apps/v1", "StatefulSet", "web").with("metadata.ownerReferences", &rollout));
    world.add(object("batch/v1", "CronJob", "report")).add(object("batch/v1", "Job", "once"));
    world.add(object("batch/v1", "Job", "report-1").owned_by("CronJob", "report"));
    let names = ["cronjob-report", "deployment-web", "rollout-api", "statefulset-web"];
    assert_eq!(settle(&mut world), names.map(|name| format!("plimsoll-{name} InPlace")));
    let old = labelled(object("apps/v1", "ReplicaSet", "api-1"), "Recreate").with("spec.replicas", 0);
    world.add(old.with("metadata.ownerReferences", &rollout)).add(namespace());
    assert_eq!(applied_to(&world.cluster, &world.settings, false).vpas().count(), 4);
    assert_eq!(settle(&mut world), [""; 0]);
}

#[test]
fn the_narrowest_label_or_rule_gives_the_mode_whatever_the_order_of_the_rules() {
    let widening = [
        "{workloads: [web], mode: InPlace}",
        "{selector: {matchLabels: {tier: front}}, mode: Initial}",
        "{namespaces: [shop], mode: Recreate}",
        "{namespaces: [s*o*], mode: InPlaceOrRecreate}",
        "{namespaces: ['*'], workloads: ['*'], mode: Off}",
    ];
    let mode = |rules: &[&str], namespace: Draft, workload: Draft| {
        let mut world = World::default();
        world.configure(&format!("rules: [{}]", rules.join(", "))).add(namespace).add(workload);
        settle(&mut world).concat().replace("plimsoll-deployment-web ", "")
    };
    for (first, expected) in
        ["InPlace", "Initial", "Recreate", "InPlaceOrRecreate", "Off", ""].iter().enumerate()
    {
        assert_eq!(mode(&widening[first..], namespace(), web()), *expected);
    }
    assert_eq!(mode(&widening[2..], labelled(namespace(), "Auto"), web()), "Auto");
    assert_eq!(mode(&widening[1..], labelled(namespace(), "Auto"), web()), "Initial");
    assert_eq!(mode(&widening, labelled(namespace(), "Auto"), labelled(web(), "Off")), "Off");
    assert_eq!(
        mode(&["{kinds: [Deployment], selector: {}, mode: Auto}"], labelled(namespace(), "Off"), web()),
        "Off"
    );
    let deleted = web().with("metadata.deletionTimestamp", "2026-01-01T09:00:00Z");
    assert_eq!(mode(&widening, namespace(), deleted), "");
    assert_eq!(mode(&["{mode: Off}", "{mode: Initial}"], namespace(), web()), "Initial");
    for unselected in
        ["namespaces: [sho, hop*, s*x]", "kinds: [DaemonSet]", "namespaceSelector: {matchLabels: {env: dev}}"]
    {
        assert_eq!(mode(&[&format!("{{{unselected}, mode: Off}}")], namespace(), web()), "");
    }
}

#[test]
fn a_mistyped_label_means_off_and_says_so() {
    let mut world = shop("InPlace");
    assert_eq!(settle(world.add(labelled(web(), "false"))), ["plimsoll-deployment-web Off"]);
    let choice = choice_for(&world.cluster, &world.settings, &world.vpa("plimsoll-deployment-web").target);
    assert!(
        choice.unwrap().problem().unwrap().starts_with("the workload's label plimsoll.dev/mode is \"false\"")
    );
}

#[test]
fn each_bound_comes_from_the_narrowest_rule_that_has_it_and_goes_with_that_rule() {
    let mut world = shop("InPlace");
    world.configure(
        "rules:
        - {workloads: [web], maxAllowed: {cpu: 200m}, limitPolicy: {memory: ratio}}
        - {minAllowed: {cpu: 1, memory: 64Mi}, maxAllowed: {cpu: 4}, controlledValues: RequestsOnly}",
    );
    settle(&mut world);
    let generated = world.vpa("plimsoll-deployment-web");
    let policy = generated.policy("app");
    assert_eq!(
        Resource::ALL.map(|it| (policy.min(it), policy.max(it))),
        [(Some(200), Some(200)), (Some(64 << 20), None)]
    );
    assert!(!policy.controls_limits() && world.settings.lowers_limits(&generated, Resource::Memory));
    settle(world.configure("{}"));
    let generated = world.vpa("plimsoll-deployment-web");
    assert!(generated.container_policies.is_empty() && generated.limit_policy(Resource::Memory).is_none());
}

#[test]
fn a_written_vpa_governs_at_once_whatever_its_mode_and_the_generated_one_goes() {
    let of_replica_set = vpa("web-1").with("spec.targetRef.kind", "ReplicaSet");
    let copy = vpa("web").named("copy").annotated(Vpa::GENERATED, "a label");
    for written in [vpa("web").named("goldilocks-web"), of_replica_set, copy] {
        let mut world = shop("InPlace");
        settle(&mut world);
        world.add(written.mode("Off").with("metadata.creationTimestamp", "2030-01-01T00:00:00Z"));
        let governing = world.cluster.vpa_for(&world.pod("web-0")).unwrap().clone();
        assert_eq!(governing.mode(), UpdateMode::Off);
        assert_eq!(settle(&mut world), [format!("{} Off", governing.key.name)]);
        world.cluster.remove(Kind::Vpa, &governing.key);
        assert_eq!(settle(&mut world), ["plimsoll-deployment-web InPlace"]);
    }
}

#[test]
fn nothing_is_generated_beside_an_unreadable_vpa_or_where_no_rule_was_meant_to_reach() {
    let mut world = shop("InPlace");
    let error = crate::api::FieldError { field: ".".into(), problem: "damaged".into() };
    world.cluster.set_aside(Kind::Vpa, Key::new("shop", "damaged"), error);
    for namespace in ["kube-system", "plimsoll", "excluded"] {
        world.add(object("v1", "Namespace", namespace).with("metadata.namespace", ""));
        world.add(web().with("metadata.namespace", namespace));
    }
    assert_eq!(settle(world.configure("rules: [{mode: Off}]\nnamespaces: {exclude: [excluded]}")), [""; 0]);
    assert_eq!(settle(world.configure("rules: [{namespaces: [kube-system, plimsoll], mode: Off}]")).len(), 1);
}

#[test]
fn long_names_stay_distinct_and_short_enough_for_a_checkpoint() {
    let mut world = shop("Off");
    ["a", "b"].iter().for_each(|end| _ = world.add(web().named(&format!("{}{end}", "x".repeat(252)))));
    assert_eq!(settle(&mut world).len(), 3);
    assert!(world.cluster.vpas().all(|vpa| vpa.key.name.len() + 64 <= 253 && vpa.is_generated()));
}

#[test]
fn a_rule_that_would_select_more_than_was_meant_is_refused() {
    for (rule, expected) in [
        ("{selector: {tier: web}}", "rules[0].selector: {\"tier\":\"web\"} is not a label selector"),
        ("{selector: {matchExpressions: [{key: a, operator: Is}]}}", "is not a label selector"),
        ("{namespace: shop}", "unknown field `namespace`"),
        ("{namespaces: []}", "rules[0].namespaces: must not be empty"),
        ("{namespaces: , mode: Off}", "rules[0].namespaces: has no value"),
        ("{namespaces: [team-.*]}", "is not a name"),
        ("{namespaces: ['a, b']}", "is not a name"),
        ("{kinds: [deployment]}", "rules[0].kinds: must list"),
        ("{maxAllowed: {mem: 1Gi}}", "unknown field `mem`"),
        ("{maxAllowed: {memory: 500m}}", "write it like 512Mi"),
        ("{maxAllowed: {memory: 16}}", "write it like 512Mi"),
        ("{minAllowed: {cpu: 2}, maxAllowed: {cpu: 1}}", "rules[0].maxAllowed.cpu: must not be below"),
    ] {
        let problem = Settings::parse(&format!("rules: [{rule}]")).unwrap_err().to_string();
        assert!(problem.contains(expected), "{problem}");
    }
}
