//! Resizes, put to the real `resize` subresource.

use super::*;
use crate::testbed::proxy::Handling;

fn force(bed: &Testbed, pod: &Value, state: Option<&str>) {
    bed.api.patch(&path_of(pod), json!({"metadata": {"annotations": {"sandbox/resize": state}}}));
}

#[test]
fn a_lone_pod_is_resized_again_and_again_whatever_errors_pass() {
    let (daemon, bed) = start(FAST);
    let sidecar = "[{name: mesh, image: m, restartPolicy: Always, resources: {requests: {cpu: 10m}}}]";
    let workload = small("web", 1)
        .having("spec.initContainers", sidecar)
        .having("metadata.annotations", "{sandbox/resize: Error}");
    let requirement = yaml("[{resources: [cpu], changeRequirement: TargetLowerThanRequests}]");
    let autoscaler =
        vpa("web", "InPlaceOrRecreate").with("spec.updatePolicy.evictionRequirements", requirement);
    let limited = workload.having("spec.containers.0.resources.limits", "{cpu: 150m}");
    let pod =
        run(&bed, &limited, autoscaler.clone(), "{cpu: 201m}\nmesh: {cpu: 20m, memory: 30Mi}").remove(0);
    bed.wait_for_event("InPlaceResizedByVPA", "app cpu request 100m -> 201m");
    wait_until("the pods that wait", 1.0, || daemon.metric("plimsoll_updater_pods{reason=\"Resizing\"}"));
    force(&bed, &pod, None);
    wait_for_cpu(&bed, "web", &["201m"]);

    bed.retarget(&autoscaler, "app: {cpu: 400m}\nmesh: {cpu: 20m, memory: 30Mi}");
    let resized = wait_for_cpu(&bed, "web", &["400m"]).remove(0);
    assert_eq!(
        resized["spec"]["containers"][0]["resources"]["limits"]["cpu"], "600m",
        "the ratio does not drift"
    );
    assert_eq!(
        resized["spec"]["initContainers"][0]["resources"]["requests"],
        json!({"cpu": "20m", "memory": "30Mi"})
    );
    assert_eq!(resized["metadata"]["annotations"]["vpaInPlaceUpdated"], "true");
    daemon.wait_for_passes("updater", 2);
    assert_eq!((evictions(&bed, "web"), daemon.metric("plimsoll_resizes_total")), (0, 2.0));
    assert_eq!(daemon.metric("vpa_updater_in_place_updated_pods_total"), 2.0);
}

#[test]
fn a_best_effort_pod_is_recreated_once_or_not_at_all_and_restarts_take_turns() {
    let (daemon, bed) = start(FAST);
    for (name, mode) in [("either", "InPlaceOrRecreate"), ("never", "InPlace")] {
        run(
            &bed,
            &small(name, 2).having("spec.containers.0.resources", "{}"),
            vpa(name, mode),
            "{cpu: 200m}",
        );
    }
    wait_for_cpu(&bed, "either", &["200m"; 2]);
    bed.wait_for_event(
        "NotResized",
        "QoS class from BestEffort to Burstable, and updateMode InPlace does not allow an eviction",
    );
    assert_eq!(daemon.metric("plimsoll_resizes_total"), 0.0);
    bed.retarget(&vpa("either", "InPlace"), "app: {cpu: 300m}");
    wait_for_cpu(&bed, "either", &["300m"; 2]);

    let policy = "[{resourceName: cpu, restartPolicy: RestartContainer}]";
    run(
        &bed,
        &small("jvm", 3).having("spec.containers.0.resizePolicy", policy),
        vpa("jvm", "InPlace"),
        "{cpu: 200m}",
    );
    wait_for_cpu(&bed, "jvm", &["200m"; 3]);
    assert_eq!(bed.kubelets.fewest_ready("jvm", 3), Some(2));
    assert_eq!(["either", "never", "jvm"].map(|app| evictions(&bed, app)), [2, 0, 0]);
}

#[test]
fn a_blocked_resize_becomes_an_eviction_when_its_time_is_up_and_only_if_the_mode_allows() {
    let (daemon, bed) = start(FAST);
    let states = ["Infeasible", "Deferred", "Error", "InProgress"];
    for state in states {
        let (name, forced) = (state.to_lowercase(), format!("{{sandbox/resize: {state}}}"));
        run(
            &bed,
            &small(&name, 2).having("metadata.annotations", &forced),
            vpa(&name, "InPlaceOrRecreate"),
            "{cpu: 200m}",
        );
    }
    let forced = small("never", 2).having("metadata.annotations", "{sandbox/resize: Infeasible}");
    run(&bed, &forced, vpa("never", "InPlace"), "{cpu: 200m}");
    wait_for_cpu(&bed, "infeasible", &["200m"; 2]);
    bed.wait_for_event("NotResized", "the kubelet finds its resize infeasible (simulated)");
    wait_until("the pods that wait", 6.0, || daemon.metric("plimsoll_updater_pods{reason=\"Resizing\"}"));

    bed.configure("updater: {interval: 1s, resizeTimeouts: {deferred: 1s}}");
    ["deferred", "error"].iter().for_each(|app| drop(wait_for_cpu(&bed, app, &["200m"; 2])));
    assert_eq!(evictions(&bed, "inprogress"), 0);
    bed.configure("updater: {interval: 1s, resizeTimeouts: {inProgress: 1s}}");
    wait_for_cpu(&bed, "inprogress", &["200m"; 2]);
    bed.wait_for_event("EvictedByVPA", "Not in place: the kubelet keeps deferring its resize");
    assert_eq!((evictions(&bed, "never"), daemon.metric("plimsoll_resizes_total")), (0, 10.0));
}

#[test]
fn a_memory_limit_stays_above_its_use_and_a_boost_is_taken_back() {
    let (daemon, bed) = start(FAST);
    let workload =
        deployment("web", 1, "100m", "1Gi").having("spec.containers.0.resources.limits", "{memory: 1Gi}");
    let autoscaler = vpa("web", "InPlaceOrRecreate").annotated("plimsoll.dev/memory-limit-policy", "ratio");
    run(&bed, &workload.using("10m", "600Mi"), autoscaler, "{memory: 500Mi}");
    let pod = wait_for_memory_limits(&bed, "web", &[690]).remove(0);
    assert_eq!(pod["spec"]["containers"][0]["resources"]["requests"]["memory"], "500Mi");

    let boost = yaml("{cpu: {type: Factor, factor: 4, durationSeconds: 2}}");
    bed.recommend(vpa("java", "Off").with("spec.startupBoost", boost), "app: {cpu: 200m}");
    wait_until("the VPAs in the cache", 2.0, || {
        daemon.metric("plimsoll_cache_objects{kind=\"VerticalPodAutoscaler\"}")
    });
    bed.create(&small("java", 1));
    bed.wait_for_event(
        "InPlaceResizedByVPA",
        "its start-up boost is over. It gets app cpu request 400m -> 100m.",
    );
    wait_until("the boost's annotation", Value::Null, || {
        wait_for_cpu(&bed, "java", &["100m"])[0]["metadata"]["annotations"]["vpaCpuStartupBoost/app"].clone()
    });
}

#[test]
fn a_failing_or_refused_call_costs_no_eviction_and_a_cluster_without_resizes_gets_no_call() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let proxy = bed.proxy();
    proxy.set_rule(
        |request| if request.contains("/resize") { Handling::Refuse(500) } else { Handling::Forward },
    );
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    let pods = run(&bed, &small("web", 2), vpa("web", "InPlaceOrRecreate"), "{cpu: 200m}");
    wait_until("a second try", true, || proxy.count("/resize") > 2);
    let trial = format!("{}/resize?dryRun=All", path_of(&pods[0]));
    forbid(&bed, ("UPDATE", "pods/resize"), "false", || bed.api.try_patch(&trial, json!({})).is_err());
    proxy.set_rule(|_| Handling::Forward);
    bed.wait_for_event("NotResized", "a resize was refused, and none is tried before");
    daemon.wait_for_passes("updater", 2);
    assert_eq!(
        (daemon.metric("plimsoll_resizes_total{result=\"refused\""), evictions(&bed, "web")),
        (1.0, 0)
    );

    drop(daemon);
    let calls = proxy.count("/resize");
    proxy.set_rule(|it| {
        if it == "/api/v1" { Handling::ForwardAs("/apis/apps/v1".into()) } else { Handling::Forward }
    });
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    wait_for_cpu(&bed, "web", &["200m"; 2]);
    bed.wait_for_event("EvictedByVPA", "this cluster does not serve pods/resize");
    assert_eq!(proxy.count("/resize"), calls);
}
