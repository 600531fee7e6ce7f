//! LimitRanges, pod-level resources, and the order in which values are lowered to meet them.

use super::*;

/// Containers `a`, `b`… that each request 100m, with these limits and targets.
fn with_cpu(each: &[(&str, &str)]) -> World {
    let names = || ('a'..).map(String::from).zip(each);
    let container = |(name, (limit, _)): (String, &(&str, &str))| {
        format!("{{name: {name}, resources: {{requests: {{cpu: 100m}}, limits: {{cpu: {limit}}}}}}}")
    };
    let autoscaler = names()
        .fold(vpa("web").policy("controlledResources: [cpu]"), |vpa, (name, (_, target))| {
            vpa.recommends(&name, target, "0")
        });
    web(containers(&format!("[{}]", joined(names().map(container), ", "))), autoscaler)
}

#[test]
fn limits_are_lowered_before_requests_and_meet_a_total_exactly() {
    let mut world = with_cpu(&[("125m", "171m"), ("175m", "381m"), ("125m", "274m")]);
    world.add(limit_range("[{type: Pod, max: {cpu: 1}}]"));
    assert_eq!(cpu(&world), ["171m/189m", "381m/507m", "274m/304m"]);
    assert!(
        caps(&world).starts_with("a cpu limit 189m instead of 213m: LimitRange bounds has a Pod max of 1;")
    );
}

#[test]
fn large_requests_share_a_total_equally_and_a_small_request_is_met_in_full() {
    let mut world = with_cpu(&[("200m", "9"), ("200m", "150m"), ("200m", "2")]);
    world.add(limit_range("[{type: Pod, max: {cpu: 1001m}}]"));
    assert_eq!(cpu(&world), ["401m/401m", "150m/200m", "400m/400m"], "b keeps its written limit");
    assert_eq!(cpu(world.configure(RATIO)), ["426m/426m", "150m/150m", "425m/425m"]);
}

#[test]
fn a_boost_is_dropped_before_another_containers_target_is_cut() {
    let mut world = with_cpu(&[("100m", "100m"), ("100m", "800m")]);
    let boost = "[{containerName: a, startupBoost: {cpu: {type: Factor, factor: 9}}}]";
    let autoscaler = vpa("web").with_yaml("spec.resourcePolicy.containerPolicies", boost);
    world.add(autoscaler.recommends("a", "100m", "0").recommends("b", "800m", "0"));
    world.add(limit_range("[{type: Pod, max: {cpu: 1}}]"));
    assert_eq!(cpu(&world), ["200m/200m", "800m/800m"]);
}

#[test]
fn a_container_maximum_lowers_the_limit_and_spares_the_request() {
    let mut world = with_cpu(&[("1", "768m")]);
    world.add(limit_range("[{type: Container, max: {cpu: 3}}]"));
    world.add(limit_range("[{type: Container, max: {cpu: 2}}]").named("tighter"));
    assert_eq!(
        (cpu(&world), &*caps(&world)),
        (
            vec!["768m/2".into()],
            "a cpu limit 2 instead of 7680m: LimitRange tighter has a Container max of 2"
        )
    );
}

#[test]
fn a_minimum_outranks_max_allowed_and_is_met_by_rounding_up() {
    let template = containers(
        "[{name: a, resources: {requests: {memory: 1Gi}}}, {name: b, resources: {requests: {memory: 1Gi}}}]",
    );
    let autoscaler =
        vpa("web").policy("maxAllowed: {memory: 10}").recommends("a", "0", "3").recommends("b", "0", "4");
    let mut world = web(template, autoscaler);
    world.add(limit_range("[{type: Pod, min: {memory: 100500m}}]"));
    assert_eq!(memory(&world), ["50/-", "51/-"]);
}

#[test]
fn a_ratio_is_judged_with_the_api_servers_rounding() {
    let mut world = with_cpu(&[("201m", "1")]);
    world.add(limit_range("[{type: Container, maxLimitRequestRatio: {cpu: 2.007}}]"));
    assert_eq!(cpu(&world), ["1/2006m"], "2007.0 / 1000.0 * 1000.0 is more than 2007.0");
}

#[test]
fn under_requests_only_a_ratio_holds_the_request_up() {
    let mut world = web(
        pod("").requests("500m", "1Gi").limits("1", "1Gi"),
        vpa("web").policy("controlledValues: RequestsOnly").recommends("app", "25m", "1Gi"),
    );
    world.add(limit_range("[{type: Container, maxLimitRequestRatio: {cpu: 3}}]"));
    assert_eq!(cpu(&world), ["334m/1"]);
}

#[test]
fn only_sidecars_that_run_beside_a_large_init_container_are_cut_for_it() {
    let template = pod("").requests("100m", "0").with("spec.resources.requests.cpu", "1").with_yaml(
        "spec.initContainers",
        "[{name: early, restartPolicy: Always}, {name: migrate, resources: {requests: {cpu: 900m}}},
          {name: late, restartPolicy: Always}]",
    );
    let autoscaler = ["early", "migrate", "late", "app"]
        .iter()
        .fold(vpa("web"), |vpa, name| vpa.recommends(name, "400m", "0"));
    assert_eq!(cpu(&web(template, autoscaler)), ["100m/-", "900m/-", "400m/-", "400m/-"]);
}

#[test]
fn a_pod_level_limit_caps_requests_but_a_defaulted_pod_level_request_does_not() {
    let submitted = pod("new")
        .owned_by("ReplicaSet", "web-1")
        .with("spec.resources.limits.memory", "1Gi")
        .with_yaml("spec.containers", "[{name: app, resources: {requests: {memory: 500Mi}}}]");
    let size = |pod: &Draft, target| {
        let world = web(super::pod(""), vpa("web").recommends("app", "1", target));
        let pod = serde_json::from_str(&pod.0.to_string()).unwrap();
        Sizer::new(&world.cluster, &world.settings).size(&pod).unwrap()
    };
    let request =
        |sized: &SizedPod| sized.spec.containers[0].resources.requests.get(Resource::Memory).unwrap();
    let grown = size(&submitted, "2Gi");
    assert_eq!(request(&grown).to_string(), "1Gi");
    assert!(joined(&grown.caps, "").contains("spec.resources has a limit of 1Gi"), "{:?}", grown.caps);
    let mut beyond = PodSpec::clone(&grown.spec);
    beyond.containers[0].resources.requests.set(Resource::Memory, Resource::Memory.quantity((1 << 30) + 1));
    assert!(limit_range::violation(&beyond, Resource::Memory, &[]).is_some());

    let record = size(&submitted, "300Mi").originals().to_json();
    let stored = submitted
        .with_yaml("spec.containers", "[{name: app, resources: {requests: {cpu: 1, memory: 300Mi}}}]")
        .with_yaml("spec.resources.requests", "{cpu: 1, memory: 300Mi}")
        .annotated(Originals::ANNOTATION, &record);
    assert_eq!(request(&size(&stored, "600Mi")).to_string(), "600Mi");
}

#[test]
fn a_pod_that_no_size_can_get_admitted_is_left_alone() {
    let mut world = web(pod("").requests("1", "1Gi"), vpa("web").recommends("app", "2", "2Gi"));
    world.add(limit_range("[{type: Pod, max: {cpu: 4}}]"));
    let cause = Sizer::new(&world.cluster, &world.settings).size(&world.pod("web-0")).unwrap_err();
    assert_eq!(
        cause.to_string(),
        "the API server would refuse the pod, sized or not: LimitRange bounds has a Pod max of 4"
    );
}

#[test]
fn the_largest_numbers_neither_wrap_nor_panic() {
    let huge = "4611686018427387904m";
    let container = |name| {
        format!(
            "{{name: {name}, resources: {{requests: {{cpu: {huge}, memory: 1}}, limits: {{cpu: 8Ei, memory: 8Ei}}}}}}"
        )
    };
    let autoscaler = vpa("web")
        .recommends("a", "8Ei", "8Ei")
        .recommends("b", "587m", "8Ei")
        .with_yaml("spec.startupBoost.cpu", "{type: Factor, factor: 9}");
    let mut world = web(containers(&format!("[{}, {}]", container("a"), container("b"))), autoscaler);
    world
        .add(node("a", "4", "8Gi"))
        .add(object("v1", "ResourceQuota", "q").with_yaml("spec.hard", "{cpu: 8Ei, limits.memory: 8Ei}"));
    for container in &sized(&world).spec.containers {
        let [request, limit] = Field::ALL.map(|field| container.resources[field].get(Resource::Cpu).unwrap());
        assert!(request.is_positive() && request <= limit, "{container:?}");
    }
}

#[test]
fn only_an_unreadable_rule_of_its_own_namespace_leaves_a_pod_untouched() {
    for (kind, namespace, expected) in [
        (Kind::LimitRange, "shop", Some("UnreadableRule")),
        (Kind::ResourceQuota, "other", None),
        (Kind::Pdb, "shop", None),
    ] {
        let mut world = web(pod(""), vpa("web").recommends("app", "1", "1Gi"));
        let error = kind.decode("[").err().unwrap();
        world.cluster.set_aside(kind, crate::model::Key::new(namespace, "odd"), error);
        let outcome = Sizer::new(&world.cluster, &world.settings).size(&world.pod("web-0"));
        assert_eq!(outcome.err().map(|it| it.label()), expected, "{kind} in {namespace}");
    }
}
