//! Runs the same scenarios, without plimsoll, on real kubelets and on the testbed's simulated kubelets.
//! Each workload describes its behaviour twice: in its steps for a real kubelet, and in `sandbox/`
//! annotations for a simulated kubelet.

use serde_json::{Value, json};

use crate::{
    cluster::{
        Cluster, images,
        node::Node,
        pods::{self, Size, requests, status, workload},
        wait_for,
    },
    testbed::{
        PodState, Testbed, items,
        objects::{Object, node, yaml},
        text,
    },
};

#[test]
#[ignore = "needs root, to run real nodes"]
fn real_kubelets_do_what_the_simulated_ones_do() {
    Cluster::test(|cluster| {
        cluster.add_nodes(&[Node::named("node-1").with_flag("--cpu-manager-policy=static")]);
        run_shared_scenarios(cluster);
    });
}

#[test]
fn simulated_kubelets_do_what_the_real_ones_do() {
    let bed = Testbed::empty();
    bed.register(node("node-1", "1900m", "6Gi").annotated("sandbox/cpu-manager-policy", "static"));
    run_shared_scenarios(&bed);
}

/// This test has no real counterpart. The real kubelets are older than 1.37, and cannot be made to report kills without
/// `OOMKilled` or to serve old samples.
#[test]
fn a_simulated_node_can_have_a_newer_kubelet_unlabelled_kills_and_old_samples() {
    let bed = Testbed::empty();
    bed.register(node("node-1", "1900m", "6Gi").with("status.nodeInfo.kubeletVersion", "v1.37.0"));
    let pod = resize_while_down(&bed, "sandbox/killed-as: Error, sandbox/sampled-at: '2020-01-02T03:04:05Z'");
    let cured = wait_for("the cure", || bed.ready_pods("doomed", 1)).remove(0);
    assert_eq!(status(&cured)["lastState"]["terminated"]["reason"], "Error");
    assert_eq!(wait_for("a sample", || sample(&bed, &pod).ok_or(()))["timestamp"], "2020-01-02T03:04:05Z");
    bed.api.patch(&pods::path(&pod), json!({"metadata": {"annotations": {"sandbox/sampled-at": "never"}}}));
    wait_for("no sample", || sample(&bed, &pod).map_or(Ok(()), Err));
}

fn run_shared_scenarios(bed: &Testbed) {
    run_scenarios!(
        bed,
        [
            a_resize_of_a_container_that_is_down_looks_applied_and_cures_nothing,
            a_killed_init_container_keeps_its_pod_pending,
            page_cache_blocks_a_lower_memory_limit_and_the_rest_of_its_resize,
            the_static_cpu_policy_refuses_a_whole_resize_that_changes_cpu,
            a_resize_beyond_the_node_is_infeasible,
        ]
    );
}

fn a_resize_of_a_container_that_is_down_looks_applied_and_cures_nothing(bed: &Testbed) {
    let pod = resize_while_down(bed, "");
    let restarts = status(&pod)["restartCount"].as_u64().unwrap();
    let pod = wait_for_pod(bed, "doomed", "a back-off after another kill", |pod| {
        let status = status(pod);
        status["restartCount"].as_u64() > Some(restarts)
            && status["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    });
    assert_eq!(status(&pod)["lastState"]["terminated"]["exitCode"], 137);
    assert_eq!((requests(&pod).mebibytes, resize_condition(&pod)), (200, None));
    assert_eq!(PodState::of(&pod), PodState::Unready);
    wait_for("no sample", || sample(bed, &pod).map_or(Ok(()), Err));
}

fn a_killed_init_container_keeps_its_pod_pending(bed: &Testbed) {
    let init = json!({
        "name": "migrate", "image": images::WORKLOAD, "args": ["hold=100", "exit"],
        "resources": {"limits": {"memory": "32Mi"}},
    });
    let pending = workload("init", 1, "{requests: {cpu: 10m}}", "listen")
        .with("spec.template.spec.initContainers", [init]);
    bed.create(&simulated(pending, "sandbox/init-needs: 100Mi"));
    let pod = wait_for_pod(bed, "init", "a back-off after a restart", |pod| {
        let init = &pod["status"]["initContainerStatuses"][0];
        init["restartCount"].as_u64() > Some(0) && init["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    });
    assert_eq!(pod["status"]["phase"], "Pending");
    assert_eq!(pod["status"]["initContainerStatuses"][0]["lastState"]["terminated"]["exitCode"], 137);
    assert_eq!(status(&pod)["state"]["waiting"]["reason"], "PodInitializing");
    assert_eq!(status(&pod)["resources"], Value::Null);
}

fn page_cache_blocks_a_lower_memory_limit_and_the_rest_of_its_resize(bed: &Testbed) {
    let cached = workload(
        "cached",
        1,
        "{requests: {cpu: 200m, memory: 100Mi}, limits: {memory: 160Mi}}",
        "hold=10 cache=192 listen",
    );
    let pod = bed.start(&simulated(cached, "sandbox/memory: 10Mi, sandbox/cache: 192Mi")).remove(0);
    if !bed.kubelets.are_simulated() {
        wait_until_the_kubelet_has_measured(bed, &pod, 40 << 20);
    }
    resize(bed, &pod, "{requests: {cpu: 100m, memory: 30Mi}, limits: {memory: 40Mi}}");
    let (pod, message) = wait_for_obstacle(bed, "cached", "PodResizeInProgress", "Error");
    let prefix =
        "cannot decrease memory limits: [attempting to set pod memory limit (41943040) below current usage (";
    assert!(
        message.starts_with(prefix) && message.contains(r#"set container "app" memory limit"#),
        "{message}"
    );
    assert_eq!(requests(&pod), Size { millicores: 200, mebibytes: 100 });
    assert_eq!(Size::of(&status(&pod)["allocatedResources"]), Size { millicores: 100, mebibytes: 30 });

    resize(bed, &pod, "{requests: {cpu: 100m, memory: 30Mi}, limits: {memory: 160Mi}}");
    wait_until_applied(bed, "cached", Size { millicores: 100, mebibytes: 30 });
}

/// A real kubelet judges a lower limit by its last samples of the pod and of the container, which can be 15 s old.
fn wait_until_the_kubelet_has_measured(bed: &Testbed, pod: &Value, bytes: u64) {
    wait_for("the kubelet's samples to show the cache", || {
        let summary = bed
            .api
            .try_get("/api/v1/nodes/node-1/proxy/stats/summary?only_cpu_and_memory=true")
            .unwrap_or_default();
        let stats = items(&summary["pods"]).iter().find(|it| it["podRef"]["uid"] == pod["metadata"]["uid"]);
        let used = stats.map(|it| [it, &it["containers"][0]].map(|it| it["memory"]["usageBytes"].as_u64()));
        used.is_some_and(|used| used.iter().all(|it| *it > Some(bytes))).then_some(()).ok_or(used)
    });
}

fn the_static_cpu_policy_refuses_a_whole_resize_that_changes_cpu(bed: &Testbed) {
    let guaranteed = |size: &str| format!("{{requests: {size}, limits: {size}}}");
    let pod =
        bed.start(&workload("guaranteed", 1, &guaranteed("{cpu: 200m, memory: 100Mi}"), "listen")).remove(0);
    resize(bed, &pod, &guaranteed("{cpu: 300m, memory: 200Mi}"));
    let (pod, message) = wait_for_obstacle(bed, "guaranteed", "PodResizePending", "Infeasible");
    assert_eq!(message, r#"Resize is infeasible for Guaranteed Pods alongside CPU Manager policy "static""#);
    assert_eq!(
        [requests(&pod), Size::of(&status(&pod)["allocatedResources"])],
        [Size { millicores: 200, mebibytes: 100 }; 2]
    );

    resize(bed, &pod, &guaranteed("{cpu: 200m, memory: 200Mi}"));
    wait_until_applied(bed, "guaranteed", Size { millicores: 200, mebibytes: 200 });
}

fn a_resize_beyond_the_node_is_infeasible(bed: &Testbed) {
    let pod = bed.start(&workload("huge", 1, "{requests: {cpu: 10m}}", "listen")).remove(0);
    resize(bed, &pod, "{requests: {cpu: 9}}");
    let (_, message) = wait_for_obstacle(bed, "huge", "PodResizePending", "Infeasible");
    assert_eq!(message, "Node didn't have enough capacity: cpu, requested: 9000, capacity: 1900");
}

/// Creates a pod that lacks memory, and gives it enough just after its third kill, when its
/// next start is still far off.
fn resize_while_down(bed: &Testbed, more_annotations: &str) -> Value {
    let doomed = workload(
        "doomed",
        1,
        "{requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 64Mi}}",
        "hold=120 listen",
    );
    bed.create(&simulated(
        doomed,
        &format!("sandbox/needs: 120Mi, sandbox/memory: 120Mi, {more_annotations}"),
    ));
    let pod = wait_for_pod(bed, "doomed", "a third kill", |pod| {
        status(pod)["restartCount"].as_u64() >= Some(2) && status(pod)["state"]["running"].is_null()
    });
    resize(bed, &pod, "{requests: {cpu: 50m, memory: 200Mi}, limits: {memory: 200Mi}}");
    wait_until_applied(bed, "doomed", Size { millicores: 50, mebibytes: 200 })
}

fn simulated(workload: Object, annotations: &str) -> Object {
    workload.with("spec.template.metadata.annotations", yaml(&format!("{{{annotations}}}")))
}

fn resize(bed: &Testbed, pod: &Value, resources: &str) {
    let mut container = pod["spec"]["containers"][0].clone();
    container["resources"] = yaml(resources);
    bed.api.patch(&format!("{}/resize", pods::path(pod)), json!({"spec": {"containers": [container]}}));
}

fn resize_condition(pod: &Value) -> Option<&Value> {
    items(&pod["status"]["conditions"]).iter().find(|it| text(&it["type"]).starts_with("PodResize"))
}

fn sample(bed: &Testbed, pod: &Value) -> Option<Value> {
    let samples = bed.api.list("/apis/metrics.k8s.io/v1beta1/pods");
    samples.into_iter().find(|it| it["metadata"]["name"] == pod["metadata"]["name"])
}

/// Returns the pod and the condition's message.
fn wait_for_obstacle(bed: &Testbed, app: &str, kind: &str, reason: &str) -> (Value, String) {
    let pod = wait_for_pod(bed, app, reason, |pod| {
        resize_condition(pod).is_some_and(|it| it["type"] == kind && it["reason"] == reason)
    });
    let message = text(&resize_condition(&pod).unwrap()["message"]).to_owned();
    (pod, message)
}

fn wait_until_applied(bed: &Testbed, app: &str, size: Size) -> Value {
    wait_for_pod(bed, app, &format!("{size:?}"), |pod| {
        requests(pod) == size && resize_condition(pod).is_none()
    })
}

fn wait_for_pod(bed: &Testbed, app: &str, what: &str, is_expected: impl Fn(&Value) -> bool) -> Value {
    wait_for(&format!("{what} of {app}"), || {
        let pod = bed.pods(app).pop().unwrap_or_default();
        if is_expected(&pod) { Ok(pod) } else { Err(pod["status"].to_string()) }
    })
}
