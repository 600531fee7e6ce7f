//! The floors and ceilings on limits.

use serde_json::json;

use super::*;
use crate::api::LimitEvidence;

const MIB: i64 = 1 << 20;

fn burstable() -> Draft {
    pod("").requests("1", "2Gi").limits("2", "4Gi")
}

fn idle() -> Draft {
    vpa("web").recommends("app", "25m", "250Mi")
}

fn with_variable(template: Draft, name: &str, value: &str) -> Draft {
    template.with("spec.containers.0.env", [json!({"name": name, "value": value})])
}

/// Publishes `fields` as the limit evidence of the container `app`.
fn with_evidence(autoscaler: Draft, mut fields: serde_json::Value) -> Draft {
    fields["container"] = "app".into();
    autoscaler.annotated(LimitEvidence::ANNOTATION, &json!([fields]).to_string())
}

fn killed_at(autoscaler: Draft, request: i64, limit: i64) -> Draft {
    let kill = json!({"at": World::default().now, "request": request * MIB, "limit": limit * MIB, "nextLimit": limit * MIB * 5 / 4});
    with_evidence(autoscaler, json!({"oomKill": kill}))
}

#[test]
fn by_default_requests_fall_and_limits_stay() {
    let mut world = web(burstable(), idle());
    assert_eq!([cpu(&world), memory(&world)], [["25m/2"], ["250Mi/4Gi"]]);
    assert_eq!(caps(&world), "");
    world.configure(RATIO);
    assert_eq!([cpu(&world), memory(&world)], [["25m/50m"], ["250Mi/500Mi"]]);
}

#[test]
fn a_request_stays_high_enough_for_a_limit_range_to_allow_the_written_limit() {
    for kind in ["Container", "Pod"] {
        let mut world = web(burstable(), idle());
        world.add(limit_range(&format!("[{{type: {kind}, maxLimitRequestRatio: {{memory: 4}}}}]")));
        assert_eq!(memory(&world), ["1Gi/4Gi"], "{kind}");
    }
}

#[test]
fn a_guaranteed_container_keeps_whole_cores() {
    let given =
        |written, autoscaler| cpu(&web(pod("").requests(written, "1Gi").limits(written, "1Gi"), autoscaler));
    let busy = || vpa("web").recommends("app", "4400m", "1Gi");
    assert_eq!(given("2", busy()), ["5/5"]);
    assert_eq!(given("2", busy().policy("maxAllowed: {cpu: 3500m}")), ["3/3"]);
    assert_eq!(given("1500m", busy()), ["4400m/4400m"]);

    let mut world = web(pod("").requests("2", "1Gi").limits("2", "1Gi"), busy());
    assert_eq!(cpu(world.add(node("a", "3900m", "8Gi"))), ["3/3"]);
}

#[test]
fn no_policy_lowers_a_memory_limit_to_a_declared_heap() {
    let java = || with_variable(burstable(), "JAVA_OPTS", "-Xmx3g");
    for policy in ["ratio", "cap", "cap=1Gi"] {
        let world = web(java(), idle().annotated("plimsoll.dev/memory-limit-policy", policy));
        assert_eq!(memory(&world), ["250Mi/3840Mi"], "{policy}");
        assert!(caps(&world).contains("declares a heap of 3Gi"));
    }
    let mut world = web(java(), idle());
    world.configure(RATIO).add(limit_range("[{type: Container, maxLimitRequestRatio: {memory: 2}}]"));
    assert_eq!(memory(&world), ["1920Mi/3840Mi"]);

    let tight = with_variable(burstable(), "GOMEMLIMIT", "3900MiB");
    assert_eq!(
        memory(web(tight, idle()).configure(RATIO)),
        ["250Mi/4Gi"],
        "the margin above a heap never raises a limit"
    );
    let guaranteed = java().requests("2", "4Gi");
    assert_eq!(
        memory(web(guaranteed, idle().policy("maxAllowed: {memory: 1Gi}")).configure(RATIO)),
        ["4Gi/4Gi"]
    );
}

#[test]
fn a_pod_is_left_alone_if_a_limit_range_would_put_its_limit_under_its_heap() {
    let mut world = web(with_variable(burstable(), "JAVA_OPTS", "-Xmx3g"), idle());
    world.add(limit_range("[{type: Container, max: {memory: 2Gi}}]"));
    let outcome = Sizer::new(&world.cluster, &world.settings).size(&world.pod("web-0"));
    assert_eq!(outcome.unwrap_err().label(), "NoValidSize");
}

#[test]
fn the_limit_of_a_process_that_sizes_itself_moves_only_after_a_kill() {
    let given = |template, autoscaler| {
        memory(
            web(with_variable(template, "JAVA_OPTS", "-XX:MaxRAMPercentage=75"), autoscaler).configure(RATIO),
        )
    };
    let wanting = |memory| vpa("web").recommends("app", "1", memory);
    assert_eq!(given(burstable(), wanting("250Mi")), ["250Mi/4Gi"]);
    assert_eq!(given(burstable(), wanting("3500Mi")), ["3500Mi/4Gi"]);
    assert_eq!(given(burstable(), wanting("4500Mi")), ["4Gi/4Gi"]);
    assert_eq!(given(burstable(), killed_at(wanting("4500Mi"), 2048, 4096)), ["4500Mi/5Gi"]);

    let guaranteed = || burstable().requests("2", "4Gi");
    assert_eq!(given(guaranteed(), wanting("4500Mi")), ["4Gi/4Gi"]);
    assert_eq!(given(guaranteed(), killed_at(wanting("6Gi"), 4096, 4096)), ["5Gi/5Gi"]);
}

#[test]
fn a_windows_pod_keeps_its_limits_however_its_os_is_detected() {
    let os = json!({"kubernetes.io/os": "windows"});
    let terms = "[{matchExpressions: [{key: kubernetes.io/os, operator: In, values: [windows]}]}]";
    let affinity =
        "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
    let mut worlds = [
        burstable().with("spec.os.name", "windows"),
        burstable().with("spec.nodeSelector", &os),
        burstable().with_yaml(affinity, terms),
        burstable(),
    ]
    .map(|template| web(template, idle()));
    worlds[3].add(node("a", "8", "32Gi").with("metadata.labels", &os));
    for world in &mut worlds {
        assert_eq!([cpu(world.configure(RATIO)), memory(world)], [["25m/2"], ["250Mi/4Gi"]]);
    }
}

#[test]
fn a_limit_stays_above_the_highest_use_of_any_pod() {
    let peak = json!({"peak": {"at": World::default().now, "leastLimit": 1800 * MIB}});
    assert_eq!(
        memory(web(burstable(), with_evidence(idle(), peak.clone())).configure(RATIO)),
        ["250Mi/1800Mi"]
    );
    let small = || pod("").requests("1", "500Mi").limits("1", "500Mi");
    assert_eq!(
        memory(&web(small(), with_evidence(idle(), peak.clone()))),
        ["1800Mi/1800Mi"],
        "the limit had grown past the written one"
    );
    let contained = with_evidence(idle(), peak).policy("maxAllowed: {memory: 1Gi}");
    assert_eq!(memory(&web(small(), contained)), ["1Gi/1Gi"]);
}

#[test]
fn after_a_kill_or_a_restart_loop_a_lowered_limit_goes_back_to_the_written_one() {
    let mut world = web(burstable(), killed_at(idle(), 250, 500));
    assert_eq!([cpu(world.configure(RATIO)), memory(&world)], [["25m/50m"], ["250Mi/4Gi"]]);
    world.add(with_evidence(idle(), json!({"restartLoop": world.now})));
    assert_eq!([cpu(&world), memory(&world)], [["25m/2"], ["250Mi/4Gi"]]);
}

#[test]
fn kills_raise_memory_to_eight_times_the_written_size_unless_max_allowed_gives_more() {
    let small = || pod("").requests("1", "100Mi").limits("2", "200Mi");
    let leaking = || vpa("web").recommends("app", "1", "3Gi");
    let world = web(small(), killed_at(leaking(), 800, 1600));
    assert_eq!(memory(&world), ["800Mi/1600Mi"]);
    let vpa = world.vpa("web");
    let status =
        Sizer::new(&world.cluster, &world.settings).with_status(&vpa, vpa.status.clone(), world.now).status;
    assert_eq!(status.container("app").unwrap().target.amount(Resource::Memory), Some(800 * MIB));

    let with_need = killed_at(leaking(), 800, 1600)
        .with("status.recommendation.containerRecommendations.0.uncappedTarget.memory", "3Gi");
    let world = web(small(), with_need);
    let vpa = world.vpa("web");
    let status =
        Sizer::new(&world.cluster, &world.settings).with_status(&vpa, vpa.status.clone(), world.now).status;
    assert_eq!(status.condition("Capped").unwrap().reason, "OomKillBound");

    assert_eq!(memory(&web(small(), leaking())), ["3Gi/6Gi"], "usage alone has no such bound");
    assert_eq!(
        memory(&web(small(), killed_at(leaking(), 2048, 4096))),
        ["2Gi/4Gi"],
        "a kill takes nothing away"
    );
    assert_eq!(
        memory(&web(small(), killed_at(leaking().policy("maxAllowed: {memory: 2Gi}"), 800, 1600))),
        ["2Gi/4Gi"]
    );
}

#[test]
fn low_confidence_in_one_resource_stops_only_that_resource_from_shrinking() {
    let with_condition = |kind, reason| {
        idle().with("status.conditions", [json!({"type": kind, "status": "True", "reason": reason})])
    };
    let world = web(burstable(), with_condition("LowConfidence", "ShortMemoryHistory"));
    assert_eq!([cpu(&world), memory(&world)], [["25m/2"], ["2Gi/4Gi"]]);

    let mut world = web(burstable(), with_condition("MetricsUnavailable", "NoRecentSample"));
    assert_eq!([cpu(&world), memory(&world)], [["1/2"], ["2Gi/4Gi"]]);
    let written = r#"{"app": {"requests": {"cpu": "1", "memory": "2Gi"}}}"#;
    world.deployment_of(
        "web",
        1,
        &burstable().requests("300m", "1Gi").annotated(Originals::ANNOTATION, written),
    );
    assert_eq!([cpu(&world), memory(&world)], [["300m/2"], ["1Gi/4Gi"]], "pods neither shrink nor grow back");
}

#[test]
fn a_limit_that_has_grown_does_not_fall_back_under_a_heap_or_a_process_that_sizes_itself() {
    let written = r#"{"app": {"requests": {"memory": "2Gi"}, "limits": {"memory": "4Gi"}}}"#;
    for (options, expected) in [("-Xmx4g", "250Mi/5Gi"), ("-XX:MaxRAMPercentage=75", "250Mi/8Gi")] {
        let template = with_variable(burstable(), "JAVA_OPTS", options);
        let grown = template
            .clone()
            .requests("1", "4Gi")
            .limits("2", "8Gi")
            .annotated(Originals::ANNOTATION, written);
        let mut world = web(template.clone(), idle());
        assert_eq!(memory(&world), ["250Mi/4Gi"]);
        world.add(grown.named("web-1").owned_by("ReplicaSet", "web-1").running_on("a"));
        assert_eq!(memory(&world), [expected], "a replica has more");
        world.add(template.limits("2", "3Gi").named("web-0").owned_by("ReplicaSet", "web-1"));
        assert_eq!(memory(&world), ["250Mi/3Gi"], "the template was edited");
    }
}

#[test]
fn after_a_kill_a_replacement_gets_its_share_of_a_quota_while_its_predecessor_terminates() {
    let written = r#"{"app": {"requests": {"memory": "60Mi"}, "limits": {"memory": "60Mi"}}}"#;
    let size = |memory| pod("").requests("1", memory).limits("2", memory);
    let mut world = World::default();
    world.deployment_of("web", 2, &size("60Mi")).add(killed_at(idle(), 60, 60));
    let rescued = |name| {
        size("130Mi")
            .annotated(Originals::ANNOTATION, written)
            .named(name)
            .owned_by("ReplicaSet", "web-1")
            .running_on("a")
    };
    let now = world.now;
    world.add(rescued("web-0")).add(rescued("web-1").with("metadata.deletionTimestamp", now));
    let quota = "{hard: {limits.memory: 390Mi}, used: {limits.memory: 260Mi}}";
    world.add(object("v1", "ResourceQuota", "q").with_yaml("status", quota));
    let replacement = serde_json::from_value(size("60Mi").owned_by("ReplicaSet", "web-1").0).unwrap();
    let sized = Sizer::new(&world.cluster, &world.settings).size(&replacement).unwrap();
    assert_eq!(sized.spec.containers[0].limit(Resource::Memory), Some(130 * MIB));
}
