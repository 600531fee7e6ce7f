//! What keeps limits up, and what evidence a shrink needs.

use jiff::{SignedDuration, Timestamp};

use super::*;
use crate::history::checkpoint;

const RATIO: &str = "sizing: {limitPolicy: {cpu: ratio, memory: ratio}}\n";

const FAST: &str = "recommender: {interval: 1s}\nupdater: {interval: 1s, canaryPeriod: 1s}\n";

fn limited(name: &str, replicas: u32, memory: &str) -> Object {
    deployment(name, replicas, "100m", memory)
        .having("spec.containers.0.resources.limits", &format!("{{memory: {memory}}}"))
}

fn annotate(bed: &Testbed, pod: &Value, annotations: Value) {
    bed.api.patch(&path_of(pod), json!({"metadata": {"annotations": annotations}}));
}

fn requests(bed: &Testbed, app: &str) -> Vec<Value> {
    bed.pods(app).iter().map(|pod| pod["spec"]["containers"][0]["resources"]["requests"].clone()).collect()
}

#[test]
fn no_pod_of_a_daemon_set_gets_a_limit_below_what_the_busiest_has_used() {
    let settings = "recommender: {interval: 1s, minHistory: 2s, memory: {targetPercentile: 0.5}}\nupdater: {interval: 1s, minPodAge: 0s, canaryPeriod: 1s}\n";
    let (daemon, bed) = start(&format!("{settings}{RATIO}"));
    ["node-2", "node-3"].iter().for_each(|name| bed.add_node(name, "8", "32Gi"));
    let mut agents = limited("agent", 0, "2Gi").using("50m", "250Mi").with("kind", "DaemonSet");
    agents.0["spec"].as_object_mut().unwrap().remove("replicas");
    bed.create(&agents);
    annotate(&bed, &bed.wait_until_ready("agent", 3)[0], json!({"sandbox/memory": "1536Mi"}));
    bed.create(&vpa("agent", "Recreate").with("spec.targetRef.kind", "DaemonSet"));
    // The top of the histogram's bucket for 1536Mi, plus 15%.
    wait_for_memory_limits(&bed, "agent", &[1850; 3]);
    assert!(requests(&bed, "agent").iter().all(|it| thousandths(&it["memory"]) < 400e9));
    let limits =
        bed.kubelets.history("agent").into_iter().map(|it| memory_limit(&it.pod["spec"]["containers"][0]));
    assert_eq!(limits.min(), Some(1850));

    // No pod uses that much now, and a new daemon knows of it only from the VPA.
    drop(daemon);
    let _daemon = bed.start_daemon();
    let pod = bed.pods("agent").remove(0);
    bed.api.delete(&path_of(&pod));
    wait_for_memory_limits(&bed, "agent", &[1850; 3]);
}

#[test]
fn limits_come_back_after_a_change_of_policy_a_kill_or_a_restart_loop() {
    let (daemon, bed) = start(&format!("{FAST}{RATIO}"));
    let modes = [("policy", "Recreate"), ("kill", "Recreate"), ("loop", "InPlace")];
    // The pods get their lower limits at admission, so there is no shrink to put back.
    modes.into_iter().for_each(|(app, mode)| bed.recommend(vpa(app, mode), "app: {memory: 250Mi}"));
    daemon.wait_for_passes("updater", 1);
    modes.into_iter().for_each(|(app, _)| drop(bed.create(&limited(app, 2, "2Gi").using("50m", "100Mi"))));
    let [_, killed, looping] = modes.map(|(app, _)| wait_for_memory_limits(&bed, app, &[250; 2]).remove(0));

    let policy = json!({"plimsoll.dev/memory-limit-policy": "floor"});
    bed.api.patch(&vpa("policy", "").path(), json!({"metadata": {"annotations": policy}}));
    annotate(&bed, &killed, json!({"sandbox/needs": "1500Mi"}));
    let mut status = looping["status"]["containerStatuses"][0].clone();
    let end = json!({"reason": "Error", "exitCode": 3, "finishedAt": Timestamp::now() + SignedDuration::from_secs(1)});
    (status["restartCount"], status["lastState"]) = (2.into(), json!({"terminated": end}));
    bed.api
        .patch(&format!("{}/status", path_of(&looping)), json!({"status": {"containerStatuses": [status]}}));
    for (app, _) in modes {
        wait_for_memory_limits(&bed, app, &[2048; 2]);
        assert!(requests(&bed, app).iter().all(|it| it["memory"] == "250Mi"));
    }
}

#[test]
fn a_guaranteed_jvm_keeps_its_size_and_a_burstable_one_its_heap() {
    let (daemon, bed) = start(&format!("{FAST}{RATIO}"));
    let java = |name, requests| {
        let resources = format!("{{requests: {requests}, limits: {{cpu: 2, memory: 4Gi}}}}");
        small(name, 2)
            .having("spec.containers.0.resources", &resources)
            .having("spec.containers.0.args", "[-Xmx3g]")
            .using("100m", "1200Mi")
    };
    let target = "{cpu: 203m, memory: 1400Mi}";
    run(&bed, &java("ledger", "{cpu: 2, memory: 4Gi}"), vpa("ledger", "InPlaceOrRecreate"), target);
    run(&bed, &java("billing", "{cpu: 1, memory: 4Gi}"), vpa("billing", "InPlaceOrRecreate"), target);
    wait_for_memory_limits(&bed, "billing", &[3840; 2]);
    bed.wait_for_event("Capped", "the pod stays Guaranteed");
    daemon.wait_for_passes("updater", 2);
    assert_eq!(requests(&bed, "ledger"), vec![json!({"cpu": "2", "memory": "4Gi"}); 2]);
}

#[test]
fn a_refused_part_of_a_resize_is_left_out_and_costs_no_eviction() {
    let (daemon, bed) = start(&format!(
        "updater: {{interval: 1s, canaryPeriod: 0s, resizeTimeouts: {{deferred: 1s}}}}\n{RATIO}"
    ));
    let cached = "{sandbox/memory: 100Mi, sandbox/cache: 1500Mi}";
    let workload = limited("cache", 2, "2Gi").having("metadata.annotations", cached);
    run(&bed, &workload, vpa("cache", "InPlaceOrRecreate"), "{cpu: 200m, memory: 250Mi}");
    wait_for_cpu(&bed, "cache", &["200m"; 2]);
    wait_for_memory_limits(&bed, "cache", &[2048; 2]);
    daemon.wait_for_passes("updater", 4);
    assert_eq!(requests(&bed, "cache"), vec![json!({"cpu": "200m", "memory": "250Mi"}); 2]);
    assert_eq!((evictions(&bed, "cache"), daemon.metric("plimsoll_resizes_total")), (0, 4.0));

    bed.api.patch(
        "/api/v1/nodes/node-1",
        json!({"metadata": {"annotations": {"sandbox/cpu-manager-policy": "static"}}}),
    );
    let pinned = small("pinned", 1).having("spec.containers.0.resources", "{limits: {cpu: 1, memory: 1Gi}}");
    run(&bed, &pinned, vpa("pinned", "InPlace"), "{cpu: 1500m, memory: 2Gi}");
    wait_for_memory_limits(&bed, "pinned", &[2048]);
    bed.wait_for_event("NotResized", "CPU Manager policy");
    assert_eq!(requests(&bed, "pinned"), [json!({"cpu": "2", "memory": "2Gi"})]);
}

#[test]
fn a_canary_whose_lower_limit_is_refused_still_goes_first_with_its_request() {
    let (daemon, bed) = start(&format!("updater: {{interval: 1s}}\n{RATIO}"));
    let workload = limited("cache", 2, "2Gi")
        .having("metadata.annotations", "{sandbox/memory: 100Mi, sandbox/cache: 1500Mi}");
    run(&bed, &workload, vpa("cache", "InPlaceOrRecreate"), "{memory: 250Mi}");
    wait_until("the resizes", 2.0, || daemon.metric("plimsoll_resizes_total"));
    daemon.wait_for_passes("updater", 5);
    assert_eq!(requests(&bed, "cache").iter().filter(|it| it["memory"] == "250Mi").count(), 1);
}

#[test]
fn nothing_shrinks_by_stale_missing_or_thin_samples() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let ago = |hours| Timestamp::now() - SignedDuration::from_hours(hours);
    let month_old =
        |it: Object| it.with("status.firstSampleStart", ago(1000)).with("status.lastSampleStart", ago(720));
    for (app, history, sampled_at) in [
        ("stale", checkpoint("stale"), ago(3).to_string()),
        ("missing", month_old(checkpoint("missing")), "never".into()),
        ("thin", checkpoint("thin").with("status.memoryHistogram", json!({})), String::new()),
    ] {
        let mut workload = deployment(app, 2, "100m", "4Gi").using("50m", "200Mi");
        if !sampled_at.is_empty() {
            workload.0["spec"]["template"]["metadata"]["annotations"]["sandbox/sampled-at"] =
                sampled_at.into();
        }
        bed.create(&workload.having("spec.containers.0.resources.limits", "{memory: 4Gi}"));
        bed.wait_until_ready(app, 2);
        bed.create(&history.with(
            "status.memoryHistogram.bucketWeights",
            if app == "thin" { json!({}) } else { json!({"15": 10_000}) },
        ));
        let memory_only = yaml("[{containerName: app, controlledResources: [memory]}]");
        bed.create(&vpa(app, "InPlace").with("spec.resourcePolicy.containerPolicies", memory_only));
    }
    let daemon = bed.start_daemon();
    assert!(bed.wait_for_condition("stale", "MetricsUnavailable", "True").contains("is over 2h old"));
    assert!(bed.wait_for_condition("missing", "MetricsUnavailable", "True").contains("no recent sample"));
    bed.wait_for_condition("thin", "LowConfidence", "True");
    daemon.wait_for_passes("updater", 3);
    assert_eq!(daemon.metric("plimsoll_resizes_total"), 0.0);
    let counts = ["recent", "stale", "missing"]
        .map(|it| daemon.metric(&format!("plimsoll_sampled_pods{{sample=\"{it}\"}}")));
    assert_eq!(counts, [2.0; 3]);

    bed.pods("stale").iter().for_each(|pod| annotate(&bed, pod, json!({"sandbox/sampled-at": null})));
    wait_until("the pods that have shrunk", 2.0, || daemon.metric("plimsoll_resizes_total"));
    assert!(requests(&bed, "stale").iter().all(|it| thousandths(&it["memory"]) < 1e12));
}
