//! Containers that are OOM-killed at start-up, under plimsoll's own recommender.

use super::*;
use crate::testbed::proxy::Handling;

fn hungry(name: &str, needs: &str) -> Object {
    deployment(name, 2, "100m", "64Mi")
        .having("spec.containers.0.resources.limits", "{memory: 64Mi}")
        .having("metadata.annotations", &format!("{{sandbox/needs: {needs}}}"))
}

fn start_crashing(bed: &Testbed, workload: &Object, autoscaler: &Object) {
    bed.create(workload);
    wait_for_cpu(bed, text(&workload.0["metadata"]["name"]), &["Unready"; 2]);
    bed.create(autoscaler);
}

#[test]
fn a_rescue_does_not_wait_for_the_updaters_next_pass() {
    let (_daemon, bed) = start("updater: {interval: 24h}");
    let unlabelled = "{sandbox/needs: 120Mi, sandbox/killed-as: Error}";
    for (workload, mode) in [
        (hungry("either", "120Mi"), "InPlaceOrRecreate"),
        (hungry("recreate", "120Mi"), "Recreate"),
        (hungry("unlabelled", "120Mi").having("metadata.annotations", unlabelled), "Recreate"),
    ] {
        start_crashing(&bed, &workload, &vpa(text(&workload.0["metadata"]["name"]), mode));
    }
    for app in ["either", "recreate", "unlabelled"] {
        wait_for_memory_limits(&bed, app, &[250; 2]);
        assert_eq!(evictions(&bed, app), 2);
    }
}

#[test]
fn a_pod_that_holds_up_its_stateful_sets_rollout_is_rescued() {
    let (_daemon, bed) = start(FAST);
    let set = hungry("db", "120Mi").with("kind", "StatefulSet").with("spec.replicas", 1);
    bed.create(&set);
    let old = wait_for_cpu(&bed, "db", &["Unready"]).remove(0);
    bed.api.patch(&set.path(), json!({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}}));
    wait_until("the rollout", json!(2), || bed.api.get(&set.path())["status"]["observedGeneration"].take());
    assert_eq!(
        bed.pods("db")[0]["metadata"]["uid"],
        old["metadata"]["uid"],
        "the controller waits for the pod"
    );

    bed.create(&vpa("db", "Recreate").with("spec.targetRef.kind", "StatefulSet"));
    bed.wait_for_event("EvictedByVPA", "OOM-killed");
    assert_eq!(wait_for_memory_limits(&bed, "db", &[250])[0]["metadata"]["labels"]["version"], "2");
}

#[test]
fn mode_in_place_rescues_on_a_kubelet_that_can_do_it_and_otherwise_says_why_not() {
    let (daemon, bed) = start(FAST);
    start_crashing(&bed, &hungry("old", "120Mi"), &vpa("old", "InPlace"));
    // Until the first recommendation is there, the condition gives its absence as the cause.
    let blockage = || bed.wait_for_condition("old", "UpdateBlocked", "True");
    wait_until("the cause", true, || blockage().contains("app is not running, and a kubelet before 1.37"));
    assert_eq!(daemon.metric("plimsoll_resizes_total"), 0.0);

    bed.api
        .patch("/api/v1/nodes/node-1/status", json!({"status": {"nodeInfo": {"kubeletVersion": "v1.37.0"}}}));
    wait_for_memory_limits(&bed, "old", &[250; 2]);
    assert_eq!(evictions(&bed, "old"), 0);
}

#[test]
fn a_resize_that_does_not_cure_the_kills_is_followed_by_an_eviction_and_not_by_a_larger_resize() {
    let (daemon, bed) = start(FAST);
    bed.api
        .patch("/api/v1/nodes/node-1/status", json!({"status": {"nodeInfo": {"kubeletVersion": "v1.37.0"}}}));
    start_crashing(&bed, &hungry("stuck", "300Mi"), &vpa("stuck", "InPlace"));
    bed.wait_for_event("NotResized", "app is still OOM-killed after a resize");
    let restarts =
        || bed.pods("stuck")[0]["status"]["containerStatuses"][0]["restartCount"].as_u64().unwrap();
    let before = restarts();
    wait_until("three more kills", true, || restarts() >= before + 3);
    assert_eq!(
        (daemon.metric("plimsoll_resizes_total"), &bed.target("stuck")["memory"]),
        (2.0, &json!("250Mi"))
    );

    bed.api.patch(
        &vpa("stuck", "").path(),
        json!({"spec": {"updatePolicy": {"updateMode": "InPlaceOrRecreate"}}}),
    );
    bed.wait_for_event("EvictedByVPA", "app is still OOM-killed after a resize");
    wait_for_cpu(&bed, "stuck", &["100m"; 2]);
}

#[test]
fn kills_raise_memory_to_eight_times_the_written_size_until_max_allowed_gives_more() {
    let (_daemon, bed) = start(FAST);
    // Only maxAllowed is enough, so no pod can settle at a size that it was given on the way there.
    start_crashing(&bed, &hungry("leak", "690Mi"), &vpa("leak", "Recreate"));
    bed.wait_for_event("NotResized", "at most 8 times the written size");
    let capped = bed.wait_for_condition("leak", "Capped", "True");
    assert!(capped.starts_with("app memory request 512Mi instead of"), "{capped}");
    let limits =
        bed.kubelets.history("leak").into_iter().map(|it| memory_limit(&it.pod["spec"]["containers"][0]));
    assert_eq!(limits.max(), Some(512));

    let policy = json!({"containerPolicies": [{"containerName": "app", "maxAllowed": {"memory": "700Mi"}}]});
    bed.api.patch(&vpa("leak", "").path(), json!({"spec": {"resourcePolicy": policy}}));
    wait_for_memory_limits(&bed, "leak", &[700; 2]);
}

#[test]
fn a_marked_pod_is_not_evicted_for_a_rescue_and_a_killed_init_container_is_named() {
    let (_daemon, bed) = start(FAST);
    let marks = "{sandbox/needs: 120Mi, karpenter.sh/do-not-disrupt: 'true'}";
    start_crashing(
        &bed,
        &hungry("marked", "").having("metadata.annotations", marks),
        &vpa("marked", "Recreate"),
    );
    bed.wait_for_event("NotResized", "it has the annotation karpenter.sh/do-not-disrupt=true");
    assert_eq!(evictions(&bed, "marked"), 0);

    let init = "[{name: migrate, image: m, resources: {limits: {memory: 32Mi}}}]";
    let workload = small("setup", 1).having("spec.initContainers", init);
    bed.create(&workload.having("metadata.annotations", "{sandbox/init-needs: 100Mi}"));
    bed.create(&vpa("setup", "Off"));
    let message = bed.wait_for_condition("setup", "InitContainerOomKilled", "True");
    assert!(message.starts_with("the init container migrate is OOM-killed"), "{message}");
}

#[test]
fn a_hung_metrics_api_holds_up_neither_a_rescue_nor_another_pods_resize() {
    let bed = Testbed::new();
    bed.configure(&format!("{FAST}sizing: {{limitPolicy: {{memory: ratio}}}}"));
    let proxy = bed.proxy();
    proxy.set_rule(|target| {
        if target.starts_with("/apis/metrics.k8s.io") { Handling::Hang } else { Handling::Forward }
    });
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    let roomy =
        deployment("roomy", 1, "100m", "2Gi").having("spec.containers.0.resources.limits", "{memory: 2Gi}");
    run(&bed, &roomy, vpa("roomy", "InPlace"), "{memory: 250Mi}");
    wait_until("the updater's question", true, || {
        proxy.count("metrics.k8s.io/v1beta1/namespaces/default") > 0
    });

    run(&bed, &small("web", 1), vpa("web", "InPlace"), "{cpu: 200m}");
    start_crashing(&bed, &hungry("killed", "120Mi"), &vpa("killed", "Recreate"));
    wait_for_cpu(&bed, "web", &["200m"]);
    wait_for_memory_limits(&bed, "killed", &[250; 2]);
    assert_eq!(daemon.metric("vpa_recommender_metric_server_responses"), 0.0, "the first call is still open");
    assert_eq!(memory_limit(&bed.pods("roomy")[0]["spec"]["containers"][0]), 2048);
}
