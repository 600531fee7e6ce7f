//! What the VPA and the settings ask for.

use super::*;

#[test]
fn limits_keep_their_ratio_and_what_is_not_controlled_is_not_written() {
    let template = pod("").requests("100m", "256Mi").limits("1", "1Gi");
    let world =
        web(template, vpa("web").policy("controlledResources: [cpu]").recommends("app", "587m", "1Gi"));
    assert_eq!([cpu(&world), memory(&world)], [["587m/5870m"], ["256Mi/1Gi"]]);
    assert_eq!(caps(&world), "");
}

#[test]
fn a_written_request_stays_only_if_it_is_the_target_rounded_up() {
    for (written, expected) in [("600m", "600m/-"), ("625m", "587m/-")] {
        let world = web(pod("").requests(written, "1Gi"), vpa("web").recommends("app", "587m", "2Gi"));
        assert_eq!(cpu(&world), [expected]);
    }
}

#[test]
fn the_policy_is_applied_whatever_the_status_holds_and_the_fallback_is_not_merged() {
    let policies = "[{containerName: '*', maxAllowed: {cpu: 200m}}, {containerName: b, minAllowed: {cpu: 2}},
                     {containerName: c, mode: Off}]";
    let autoscaler = vpa("web").with_yaml("spec.resourcePolicy.containerPolicies", policies);
    let autoscaler =
        ["c", "gone", "b", "a"].iter().fold(autoscaler, |vpa, name| vpa.recommends(name, "1", "1Gi"));
    let world = web(containers("[{name: a}, {name: b}, {name: c}]"), autoscaler);
    assert_eq!(cpu(&world), ["200m/-", "2/-", "-/-"]);
    assert!(
        caps(&world).starts_with("a cpu request 200m instead of 1: the VPA's maxAllowed; b cpu request 2")
    );
}

#[test]
fn a_request_never_passes_a_limit_that_is_not_controlled() {
    let template = pod("").requests("1", "1Gi").limits("10", "1.2Gi");
    let world =
        web(template, vpa("web").policy("controlledValues: RequestsOnly").recommends("app", "10350m", "2Gi"));
    assert_eq!([cpu(&world), memory(&world)], [["10/10"], ["1288490188/1288490188800m"]]);
}

#[test]
fn a_guaranteed_pod_stays_guaranteed_and_only_grows() {
    let template = pod("").requests("1", "1Gi").limits("1", "1Gi");
    let autoscaler = vpa("web").recommends("app", "25m", "2Gi");
    let mut world = web(template.clone(), autoscaler.clone());
    world.configure("sizing: {limitPolicy: {cpu: ratio, memory: cap}}");
    assert_eq!([cpu(&world), memory(&world)], [["1/1"], ["2Gi/2Gi"]]);
    assert!(caps(&world).starts_with("app cpu request 1 instead of 25m: the pod stays Guaranteed"));
    let world = web(template, autoscaler.policy("controlledValues: RequestsOnly"));
    assert_eq!([cpu(&world), memory(&world)], [["1/1"], ["1Gi/1Gi"]]);
    assert!(caps(&world).contains("stays Guaranteed"));
}

#[test]
fn an_annotation_overrides_the_limit_policy_and_a_cap_never_cuts_the_request() {
    let template = pod("").requests("500m", "512Mi").limits("1", "4Gi");
    let autoscaler = vpa("web").recommends("app", "25m", "3Gi");
    let mut world = web(template, autoscaler.clone());
    world.configure("sizing: {limitPolicy: {cpu: floor, memory: cap=8Gi}}");
    assert_eq!([cpu(&world), memory(&world)], [["25m/1"], ["3Gi/8Gi"]]);
    world.add(
        autoscaler
            .annotated("plimsoll.dev/cpu-limit-policy", "ratio")
            .annotated("plimsoll.dev/memory-limit-policy", "cap=1Gi"),
    );
    assert_eq!([cpu(&world), memory(&world)], [["25m/50m"], ["3Gi/3Gi"]]);
}

#[test]
fn max_allowed_does_not_drag_a_memory_limit_below_the_need() {
    let template = pod("").requests("1", "1Gi").limits("2", "1Gi");
    let mut world =
        web(template, vpa("web").policy("maxAllowed: {memory: 500Mi}").recommends("app", "1", "800Mi"));
    assert_eq!(memory(world.configure(RATIO)), ["500Mi/800Mi"]);
}

#[test]
fn low_confidence_stops_shrinking_only_for_our_own_recommendations() {
    let autoscaler = vpa("web")
        .recommends("app", "587m", "250Mi")
        .with_yaml("status.conditions", "[{type: LowConfidence, status: 'True'}]");
    let mut world = web(pod("").requests("100m", "1Gi"), autoscaler.clone());
    assert_eq!([cpu(&world), memory(&world)], [["587m/-"], ["1Gi/-"]]);
    world.add(autoscaler.with_yaml("spec.recommenders", "[{name: other}]"));
    assert_eq!(memory(&world), ["250Mi/-"]);
}

#[test]
fn a_boost_builds_on_the_target_and_max_cpu_boost_never_cuts_the_target() {
    let boosting =
        |boost| vpa("web").recommends("app", "500m", "1Gi").with_yaml("spec.startupBoost.cpu", boost);
    let mut world =
        web(pod("").requests("100m", "1Gi").limits("200m", "2Gi"), boosting("{type: Factor, factor: 3}"));
    assert_eq!((cpu(&world), sized(&world).boosted), (vec!["1500m/3".to_owned()], vec![0]));
    world.add(boosting("{type: Quantity, quantity: 1}").mode("Off"));
    assert_eq!(cpu(&world), ["1100m/2200m"], "mode Off boosts what is written");
    world.add(boosting("{type: Factor, factor: 3}")).configure("sizing: {maxCpuBoost: 200m}");
    assert_eq!((cpu(&world), sized(&world).boosted), (vec!["500m/1".to_owned()], vec![]));
}

#[test]
fn a_boost_stops_just_short_of_a_limit_that_is_not_controlled() {
    let autoscaler = vpa("web").recommends("app", "500m", "1Gi").policy("controlledValues: RequestsOnly");
    let boosting = autoscaler.with_yaml("spec.startupBoost.cpu", "{type: Factor, factor: 3}");
    assert_eq!(cpu(&web(pod("").requests("100m", "1Gi").limits("1", "1Gi"), boosting)), ["999m/1"]);
}

#[test]
fn a_record_of_originals_that_was_pasted_into_the_template_is_ignored() {
    let record = r#"{"app": {"requests": {"cpu": "1m"}}}"#;
    let template =
        pod("").requests("100m", "1Gi").limits("200m", "1Gi").annotated(Originals::ANNOTATION, record);
    let mut world = web(template.clone(), vpa("web").recommends("app", "1", "1Gi"));
    assert_eq!(cpu(&world), ["1/200"]);
    world.add(
        object("apps/v1", "ReplicaSet", "web-1")
            .owned_by("Deployment", "web")
            .with("spec.template", template.0),
    );
    assert_eq!(cpu(&world), ["1/2"]);
}

#[test]
fn under_low_confidence_a_pod_keeps_the_size_that_its_siblings_were_given() {
    let low_confidence = vpa("web")
        .recommends("app", "200m", "2Gi")
        .with_yaml("status.conditions", "[{type: LowConfidence, status: 'True'}]");
    let mut world = web(pod("").requests("100m", "1Gi"), low_confidence);
    let sibling = pod("web-1").requests("587m", "1Gi").owned_by("ReplicaSet", "web-1").running_on("a");
    assert_eq!(cpu(world.add(sibling.clone())), ["200m/-"], "a size that its author wrote is no floor");
    world.add(sibling.annotated(Pod::SIZED_AT_ADMISSION, "sized"));
    assert_eq!([cpu(&world), memory(&world)], [["587m/-"], ["2Gi/-"]]);
}

#[test]
fn an_hpa_on_one_containers_utilisation_holds_only_that_request_unless_the_target_allows_for_it() {
    let autoscaler = vpa("web").recommends("app", "25m", "2Gi").recommends("proxy", "25m", "2Gi");
    let mut world =
        web(containers("[{name: app, resources: {requests: {cpu: 1}}}, {name: proxy}]"), autoscaler.clone());
    world.add(object("autoscaling/v2", "HorizontalPodAutoscaler", "replicas").with_yaml(
        "spec",
        "{scaleTargetRef: {kind: Deployment, name: web}, \
         metrics: [{containerResource: {name: cpu, container: app, target: {averageUtilization: 80}}}]}",
    ));
    assert_eq!([cpu(&world), memory(&world)], [["1/-", "25m/-"], ["2Gi/-", "2Gi/-"]]);
    let autoscaler =
        autoscaler.with_yaml("status.conditions", "[{type: SizedForHpa, status: 'True', reason: CpuDemand}]");
    assert_eq!(cpu(world.add(autoscaler.clone())), ["25m/-", "25m/-"]);
    assert_eq!(
        cpu(world.add(autoscaler.with_yaml("spec.recommenders", "[{name: other}]"))),
        ["1/-", "25m/-"]
    );
}

#[test]
fn no_pod_is_sized_in_a_namespace_whose_pauses_are_not_stored() {
    let mut world = World::default();
    world.deployment("web", 1, "100m", "50Mi").add(vpa("web").recommends("app", "1", "50Mi"));
    for (namespace, expected) in [("other", Ok(())), ("shop", Err("StateFull"))] {
        let data = serde_json::json!({"records.jsonl": serde_json::json!({"omitted": {"namespace": namespace}}).to_string()});
        world.add(object("v1", "ConfigMap", "plimsoll-state").with("data", data));
        let sized = Sizer::new(&world.cluster, &world.settings).size(&world.pod("web-0"));
        assert_eq!(sized.map(drop).map_err(|cause| cause.label()), expected);
    }
}
