//! One pod shrinks first, and a shrink that hurts is put back.

use super::*;

const SETTINGS: &str = "recommender: {interval: 1s}\nsizing: {limitPolicy: {memory: ratio}}\n";

fn with_updater(more: &str) -> String {
    format!("{SETTINGS}updater: {{interval: 1s, {more}}}")
}

fn roomy(name: &str, annotations: &str) -> Object {
    deployment(name, 3, "1", "500Mi").limited("2", "1000Mi").having("metadata.annotations", annotations)
}

fn sorted_limits(bed: &Testbed, app: &str) -> Vec<u64> {
    let mut limits: Vec<_> =
        bed.pods(app).iter().map(|pod| memory_limit(&pod["spec"]["containers"][0])).collect();
    limits.sort_unstable();
    limits
}

#[test]
fn the_others_follow_a_canary_through_a_change_of_leader_and_until_then_new_pods_keep_the_old_limit() {
    let (daemon, bed) = start(&with_updater("canaryPeriod: 1h"));
    for (app, mode) in [("resized", "InPlaceOrRecreate"), ("evicted", "Recreate")] {
        let workload =
            roomy(app, "{sandbox/memory: 50Mi}").having("spec.containers.0.resources.requests.cpu", "500m");
        run(&bed, &workload, vpa(app, mode), "{cpu: 500m, memory: 100Mi}");
        wait_until("the limits", vec![200, 1000, 1000], || sorted_limits(&bed, app));
    }
    let steps =
        || bed.stored("vpa").iter().map(|it| it["record"]["shrink"]["step"].clone()).collect::<Vec<_>>();
    wait_until("the steps", vec![json!("WatchCanary"); 2], steps);
    drop(daemon);
    let daemon = bed.start_daemon();
    for app in ["resized", "evicted"] {
        bed.api.patch(&small(app, 4).path(), json!({"spec": {"replicas": 4}}));
        bed.wait_until_ready(app, 4);
    }
    daemon.wait_for_passes("updater", 3);
    assert_eq!(["resized", "evicted"].map(|app| sorted_limits(&bed, app)), [[200, 1000, 1000, 1000]; 2]);
    assert_eq!(daemon.metric("plimsoll_canaries"), 2.0);
    assert!(bed.plimsoll(&["explain", "deployment/resized"]).contains("has shrunk first"));

    // Growth does not wait.
    bed.retarget(&vpa("resized", "InPlaceOrRecreate"), "app: {cpu: 700m, memory: 100Mi}");
    wait_for_cpu(&bed, "resized", &["700m"; 4]);
    assert_eq!(sorted_limits(&bed, "resized"), [200, 1000, 1000, 1000]);

    bed.configure(&with_updater("canaryPeriod: 2s"));
    wait_for_memory_limits(&bed, "resized", &[200; 4]);
    wait_for("the evicted pods to follow", || {
        let requests: Vec<_> = bed
            .pods("evicted")
            .iter()
            .map(|pod| pod["spec"]["containers"][0]["resources"]["requests"]["memory"].clone())
            .collect();
        (requests == ["100Mi"; 4]).then_some(()).ok_or(requests)
    });
    assert_eq!(bed.events("CanaryPassed").len(), 2);
}

#[test]
fn a_shrink_that_hurts_is_put_back_outside_the_windows_and_is_not_tried_again_after_a_restart() {
    let (daemon, bed) = start(&with_updater("canaryPeriod: 1h"));
    bed.serve_signals(&bed.cadvisor(true), "node-1");
    let workload = deployment("web", 3, "1", "500Mi").limited("2", "1000Mi").using("100m", "50Mi");
    let pods = run(
        &bed,
        &workload,
        vpa("web", "InPlace").annotated("plimsoll.dev/cpu-limit-policy", "ratio"),
        "{cpu: 100m}",
    );
    wait_for_cpu(&bed, "web", &["1", "1", "100m"]);
    let closed = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(12);
    let window = format!("[{{from: '{0}:00', to: '{0}:01'}}]", closed.strftime("%H"));
    bed.configure(&with_updater(&format!("canaryPeriod: 1h, windows: {window}, windowsCoverResizes: true")));
    pods.iter().for_each(|pod| {
        drop(
            bed.api.patch(&path_of(pod), json!({"metadata": {"annotations": {"sandbox/wants-cpu": "900m"}}})),
        )
    });

    wait_for_cpu(&bed, "web", &["1"; 3]);
    for kind in ["Deployment", "VerticalPodAutoscaler"] {
        let message = wait_for("the event", || bed.events_on(kind, "ShrinkPutBack").pop().ok_or(kind));
        assert!(
            message.contains("was throttled in") && message.contains("app cpu limit 2 -> 200m"),
            "{message}"
        );
        wait_until("the events of the two resizes", 2, || bed.events_on(kind, "ResizedPod").len());
    }
    let changes = || yaml(&bed.plimsoll(&["explain", "deployment/web", "-o", "json"]))["changes"].take();
    let outcomes = || {
        crate::testbed::items(&changes())
            .iter()
            .map(|it| format!("{} {}", text(&it["reason"]), text(&it["outcome"])))
            .collect::<Vec<_>>()
    };
    wait_until("the history", vec!["PutBack Done".to_owned(), "AboveUpperBound Undone".to_owned()], outcomes);

    drop(daemon);
    bed.configure(&with_updater("canaryPeriod: 1s"));
    let daemon = bed.start_daemon();
    daemon.wait_for_passes("updater", 4);
    let touched = wait_for_cpu(&bed, "web", &["1"; 3])
        .into_iter()
        .filter(|pod| pod["metadata"]["annotations"]["vpaInPlaceUpdated"].is_string());
    assert_eq!((touched.count(), outcomes().len()), (1, 2));
    let page = |filter| daemon.get(daemon.dashboard_port, &format!("/actions?q={filter}")).unwrap().1;
    assert!(
        page("default/web").contains("undone: a fault followed it") && !page("another").contains("undone")
    );
}
