//! What allows an eviction, and what forbids one.

use super::*;
use crate::testbed::proxy::Handling;

#[test]
fn evictions_heed_a_disruption_budget_and_then_the_tolerance() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let budget = object("policy/v1", "PodDisruptionBudget", "web")
        .with("spec", json!({"minAvailable": 6, "selector": {"matchLabels": {"app": "web"}}}));
    bed.create(&budget);
    bed.create(&small("web", 6).using("500m", "60Mi"));
    bed.create(&small("single", 1).using("500m", "60Mi").with("spec.strategy.type", "Recreate"));
    bed.wait_until_ready("web", 6);
    let daemon = bed.start_daemon();
    bed.create(&vpa("web", "Recreate"));
    bed.create(&vpa("single", "Recreate"));
    bed.wait_for_event(
        "NotResized",
        "PodDisruptionBudget web allows no disruption: it needs 6 healthy and has 6",
    );
    let blockage = bed.wait_for_condition("single", "UpdateBlocked", "True");
    assert!(blockage.contains("1 replica, fewer than minReplicas (2)"), "{blockage}");
    assert_eq!(daemon.metric("plimsoll_evictions_total"), 0.0, "no call is made that must fail");

    bed.api.delete(&budget.path());
    wait_for_cpu(&bed, "web", &["587m"; 6]);
    daemon.wait_for_passes("updater", 2);
    assert_eq!((bed.kubelets.fewest_ready("web", 6), evictions(&bed, "web")), (Some(3), 6));
    bed.wait_for_event("EvictedByVPA", "app cpu request 100m -> 587m, app memory request 50Mi -> 250Mi");
    bed.wait_for_event("EvictedPod", "VPA Updater evicted Pod web-");
    wait_until("UpdateBlocked on web", false, || {
        bed.vpa("web")["status"].to_string().contains("UpdateBlocked")
    });
}

#[test]
fn each_control_holds_until_it_is_lifted_and_dry_run_only_reports() {
    let closed = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(3);
    let window = format!("{{from: '{}', to: '{}'}}", closed.strftime("%H:00"), closed.strftime("%H:30"));
    let (daemon, bed) = start(&format!("dryRun: true\n{FAST}"));
    let bigger = "{cpu: 200m}";
    run(&bed, &small("web", 2), vpa("web", "Recreate"), bigger);
    run(&bed, &small("still", 1), vpa("still", "InPlace"), bigger);
    bed.wait_for_event("DryRunEviction", "evicted but for dryRun");
    bed.wait_for_event("DryRunEviction", "in its turn but for dryRun");
    bed.wait_for_event("DryRunResize", "100m -> 200m");
    assert_eq!(daemon.metric("plimsoll_evictions_total") + daemon.metric("plimsoll_resizes_total"), 0.0);

    bed.configure(&format!("updater: {{interval: 1s, windows: [{window}]}}"));
    bed.wait_for_event("NotResized", "the next window in updater.windows opens on");
    wait_for_cpu(&bed, "still", &["200m"]);
    let pause = |value: Value| json!({"metadata": {"annotations": {"plimsoll.dev/paused": value}}});
    bed.api.patch(&small("web", 2).path(), pause("true".into()));
    bed.wait_for_event("UpdateBlocked", "Deployment web has the annotation plimsoll.dev/paused");
    bed.configure(FAST);
    let protected = path_of(&bed.pods("web")[0]);
    bed.api.patch(&protected, json!({"metadata": {"annotations": {"plimsoll.dev/protected": "true"}}}));
    daemon.wait_for_passes("updater", 2);
    assert_eq!(evictions(&bed, "web"), 0);

    bed.api.patch(&small("web", 2).path(), pause(Value::Null));
    wait_for_cpu(&bed, "web", &["100m", "200m"]);
    bed.wait_for_event("NotResized", "it has the annotation plimsoll.dev/protected");
    bed.api.get(&protected);
}

#[test]
fn a_fraction_of_a_byte_a_full_quota_and_a_job_cost_no_eviction() {
    let (daemon, bed) = start(FAST);
    run(
        &bed,
        &deployment("exact", 2, "100m", "1288490189"),
        vpa("exact", "Recreate"),
        "{memory: 1288490188800m}",
    );
    let template = small("batch", 2).having("spec.restartPolicy", "Never").0["spec"]["template"].take();
    bed.create(
        &object("batch/v1", "Job", "batch").with("spec", json!({"parallelism": 2, "template": template})),
    );
    bed.wait_until_ready("batch", 2);
    bed.recommend(vpa("batch", "Recreate").with("spec.targetRef.kind", "Job"), "app: {cpu: 200m}");
    let quota = object("v1", "ResourceQuota", "six").with("spec.hard.pods", "6");
    bed.create(&quota);
    bed.create(&small("web", 2));
    wait_until("the quota's count", "6", || bed.api.get(&quota.path())["status"]["used"]["pods"].take());
    bed.recommend(vpa("web", "Recreate"), "app: {cpu: 200m}");

    bed.wait_for_event("NotResized", "it runs to completion, so it would lose its work");
    bed.wait_for_event("NotResized", "ResourceQuota six is 1 short of pods");
    bed.api.patch(&quota.path(), json!({"spec": {"hard": {"pods": "7"}}}));
    wait_for_cpu(&bed, "web", &["200m"; 2]);
    daemon.wait_for_passes("updater", 2);
    assert_eq!(["exact", "batch", "web"].map(|app| evictions(&bed, app)), [0, 0, 2]);
    assert_eq!(bed.events("FailedCreate"), [""; 0]);
}

#[test]
fn a_429_is_not_tried_again_at_every_pass_nor_for_every_pod() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let proxy = bed.proxy();
    proxy.set_rule(
        |request| if request.contains("/eviction") { Handling::Refuse(429) } else { Handling::Forward },
    );
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    run(&bed, &small("web", 6), vpa("web", "Recreate"), "{cpu: 200m}");
    bed.wait_for_event("NotResized", "an eviction was refused, and none is tried before");
    daemon.wait_for_passes("updater", 3);
    assert_eq!(proxy.count("/eviction"), 1);
}

#[test]
fn the_cap_on_disruptions_and_the_rate_limit_span_workloads() {
    let (daemon, bed) =
        start("updater: {interval: 1s, maxDisruptions: 1, rateLimit: {perSecond: 0.001, burst: 3}}");
    // Only its first pods are made to run, so its replacements never turn Ready.
    let doomed = small("doomed", 2).having("spec.containers.0.resources.limits", "{memory: 50Mi}");
    bed.create(&doomed.having("metadata.annotations", "{sandbox/needs: 150Mi}"));
    for pod in wait_for_cpu(&bed, "doomed", &["Unready"; 2]) {
        bed.api.patch(&path_of(&pod), json!({"metadata": {"annotations": {"sandbox/needs": "1Mi"}}}));
    }
    bed.wait_until_ready("doomed", 2);
    bed.recommend(vpa("doomed", "Recreate"), "app: {cpu: 200m}");
    wait_for_cpu(&bed, "doomed", &["100m", "Unready"]);
    run(&bed, &small("web", 4), vpa("web", "Recreate"), "{cpu: 200m}");
    wait_until("the capped pods", 4.0, || daemon.metric("plimsoll_updater_pods{reason=\"MaxDisruptions\"}"));
    assert_eq!(evictions(&bed, "web"), 0);

    bed.api.delete(&vpa("doomed", "Recreate").path());
    wait_for_cpu(&bed, "web", &["100m", "100m", "200m", "200m"]);
    wait_until("the limited pods", 2.0, || daemon.metric("plimsoll_updater_pods{reason=\"RateLimit\"}"));
    assert_eq!(bed.kubelets.fewest_ready("web", 4), Some(3));
}

#[test]
fn pods_that_are_stranded_or_killed_by_their_size_are_rescued_in_a_stalled_rollout() {
    let (_daemon, bed) = start(FAST);
    bed.add_node("large", "32", "32Gi");
    bed.recommend(vpa("web", "Recreate"), "app: {cpu: 20}");
    let is_sized = |pod: Value| pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "20";
    bed.create(&small("web", 1));
    wait_for("a sized pod", || {
        let pod = bed.wait_until_ready("web", 1).remove(0);
        is_sized(pod.clone()).then_some(()).ok_or_else(|| bed.api.delete(&path_of(&pod)))
    });
    // The rollout's new pod finds the large node taken, and then the target falls.
    bed.api
        .patch(&small("web", 1).path(), json!({"spec": {"template": {"metadata": {"labels": {"v": "2"}}}}}));
    wait_for_cpu(&bed, "web", &["20", "Unschedulable"]);
    bed.retarget(&vpa("web", "Recreate"), "app: {cpu: 2}");
    wait_for_cpu(&bed, "web", &["2"]);
    bed.wait_for_event("EvictedByVPA", "unschedulable at a size that plimsoll would no longer give it");

    // The real recommender, a single replica, and no metrics at all.
    let hungry = deployment("hungry", 1, "100m", "200Mi")
        .having("spec.containers.0.resources.limits", "{memory: 200Mi}");
    bed.create(&hungry.having("metadata.annotations", "{sandbox/needs: 400Mi}"));
    bed.create(&vpa("hungry", "Recreate"));
    bed.wait_for_event("EvictedByVPA", "app was OOM-killed 1s after it started");
    wait_for("a pod with enough memory", || {
        let pods = bed.wait_until_ready("hungry", 1);
        let limit =
            text(&pods[0]["spec"]["containers"][0]["resources"]["limits"]["memory"]).parse().unwrap_or(0);
        (limit >= 400_u64 << 20).then_some(()).ok_or(limit)
    });
}

#[test]
fn an_ordered_stateful_set_is_rescued_from_its_first_pod_on() {
    let (_daemon, bed) = start(FAST);
    let set = deployment("db", 3, "100m", "50Mi").with("kind", "StatefulSet");
    bed.create(&set.having("spec.containers.0.resources.limits", "{memory: 50Mi}"));
    for pod in bed.wait_until_ready("db", 3) {
        bed.api.patch(&path_of(&pod), json!({"metadata": {"annotations": {"sandbox/needs": "100Mi"}}}));
    }
    wait_for_cpu(&bed, "db", &["Unready"; 3]);
    bed.recommend(vpa("db", "Recreate").with("spec.targetRef.kind", "StatefulSet"), "app: {memory: 200Mi}");
    wait_for_cpu(&bed, "db", &["100m"; 3]);
    let gone = bed.kubelets.history("db").into_iter().filter(|it| it.state == PodState::Gone);
    assert_eq!(
        gone.map(|it| it.pod["metadata"]["name"].clone()).collect::<Vec<_>>(),
        ["db-0", "db-1", "db-2"]
    );
}
