//! A Deployment's only pod, replaced without downtime by the real controllers.

use super::*;
use crate::testbed::{STATE, items};

const RELEASED_FROM: &str = "plimsoll.dev/released-from";

fn settings(min_ready_time: &str) -> String {
    format!("updater: {{interval: 1s, surge: {{minReadyTime: {min_ready_time}}}}}")
}

fn budget(app: &str, rule: &str) -> Object {
    object("policy/v1", "PodDisruptionBudget", app)
        .with("spec", yaml(&format!("{{{rule}, selector: {{matchLabels: {{app: {app}}}}}}}")))
}

/// Returns the old pod, once it has been released and the new pod is Ready.
fn begin(bed: &Testbed, workload: &Object) -> Value {
    let app = text(&workload.0["metadata"]["name"]);
    let old = run(bed, workload, vpa(app, "Recreate"), "{cpu: 200m}").remove(0);
    wait_for_cpu(bed, app, &["100m", "200m"]);
    old
}

fn wait_for_one_ordinary_pod(bed: &Testbed, app: &str) -> Value {
    wait_for(&format!("{app} to have one pod, in a ReplicaSet"), || {
        let pods = bed.pods(app);
        let is_ordinary = |pod: &Value| {
            let owners: Vec<_> =
                items(&pod["metadata"]["ownerReferences"]).iter().map(|it| text(&it["kind"])).collect();
            owners == ["ReplicaSet"]
                && pod["metadata"]["annotations"][RELEASED_FROM].is_null()
                && PodState::of(pod) == PodState::Ready
        };
        match &pods[..] {
            [only] if is_ordinary(only) => Ok(only.clone()),
            _ => Err(json!(pods.iter().map(|pod| &pod["metadata"]).collect::<Vec<_>>())),
        }
    })
}

#[test]
fn the_new_pod_starts_first_under_any_budget_and_the_deployment_is_never_written() {
    let (daemon, bed) = start(&settings("1s"));
    let spread = "[{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, \
                  labelSelector: {matchLabels: {app: share}}, matchLabelKeys: [pod-template-hash]}]";
    let apps = [
        (small("count", 1), "minAvailable: 1"),
        (small("none", 1).with("spec.minReadySeconds", 3), "maxUnavailable: 0"),
        (small("share", 1).having("spec.topologySpreadConstraints", spread), "minAvailable: 100%"),
    ];
    for (workload, rule) in &apps {
        let app = text(&workload.0["metadata"]["name"]);
        bed.create(&budget(app, rule));
        run(&bed, workload, vpa(app, "Recreate"), "{cpu: 200m}");
    }
    let pinned = run(&bed, &small("pinned", 1), vpa("pinned", "Off"), "{cpu: 200m}").remove(0);
    let service = object("v1", "Service", "canary").with("spec.selector", &pinned["metadata"]["labels"]);
    bed.create(&service.with("spec.ports", yaml("[{port: 80}]")));
    let guarded = run(&bed, &small("guarded", 1), vpa("guarded", "Off"), "{cpu: 200m}").remove(0);
    let policy = object("networking.k8s.io/v1", "NetworkPolicy", "canary");
    bed.create(&policy.with("spec.podSelector.matchLabels", &guarded["metadata"]["labels"]));
    daemon.wait_for_passes("updater", 1);
    for app in ["pinned", "guarded"] {
        bed.api.patch(&vpa(app, "Off").path(), json!({"spec": {"updatePolicy": {"updateMode": "Recreate"}}}));
    }

    for (workload, _) in &apps {
        let app = text(&workload.0["metadata"]["name"]);
        wait_for_cpu(&bed, app, &["200m"]);
        wait_until("the evictions", 1, || evictions(&bed, app));
        assert_eq!(bed.kubelets.fewest_ready(app, 1), Some(1), "{app}");
        assert_eq!(bed.api.get(&workload.path())["metadata"]["generation"], 1);
    }
    bed.wait_for_event("SurgeStarted", "Pod keeps running until its replacement is available");
    bed.wait_for_event("EvictedByVPA", "app cpu request 100m -> 200m");
    bed.wait_for_event(
        "NotResized",
        "a new pod cannot start first: the Service default/canary selects on pod-template-hash",
    );
    bed.wait_for_event("NotResized", "the NetworkPolicy default/canary selects on pod-template-hash");
    assert_eq!(wait_for_one_ordinary_pod(&bed, "pinned")["metadata"]["uid"], pinned["metadata"]["uid"]);
    wait_until("the finished surges", 3.0, || daemon.metric("plimsoll_surges_total{result=\"finished\"}"));
    wait_until("the history", true, || {
        let changes = yaml(&bed.plimsoll(&["explain", "deployment/count", "-o", "json"]))["changes"].take();
        items(&changes)
            .iter()
            .any(|it| it["outcome"] == "Done" && text(&it["message"]).ends_with("the new pod starts first"))
    });
}

#[test]
fn a_node_comes_first_if_both_pods_do_not_fit_and_the_new_pod_gets_its_share_of_a_quota() {
    let bed = Testbed::empty();
    bed.install();
    bed.install_cluster_api(std::time::Duration::ZERO);
    bed.add_node("node-1", "2", "16Gi");
    bed.configure(&format!("{}\nnodes: {{interval: 1s, clusterApi: {{enabled: true}}}}", settings("1s")));
    let workers = machine_deployment("workers", 5, "4", "16Gi");
    bed.create(&workers);
    bed.create(&object("v1", "ResourceQuota", "team").with("spec.hard.cpu", "4"));
    let daemon = bed.start_daemon();
    run(&bed, &deployment("web", 1, "1", "50Mi"), vpa("web", "Recreate"), "{cpu: 3}");
    assert_eq!(wait_for_cpu(&bed, "web", &["2"])[0]["spec"]["nodeName"], "workers-1");
    daemon.wait_for_passes("updater", 3);
    assert_eq!(daemon.metric("plimsoll_surges_total{result=\"started\"}"), 1.0);
    assert_eq!(
        (bed.kubelets.fewest_ready("web", 1), bed.kubelets.was_ever("web", PodState::Unschedulable)),
        (Some(1), false)
    );
    assert_eq!(bed.api.get(&workers.path())["spec"]["replicas"], 1);
}

#[test]
fn the_old_pod_goes_on_serving_if_the_new_pod_never_gets_ready() {
    let (_daemon, bed) = start(&settings("1s"));
    let web = small("web", 1).having("metadata.annotations", "{sandbox/ready-only-with-cpu: 100m}");
    let autoscaler = vpa("web", "Recreate").with("spec.updatePolicy.minReplicas", 1);
    bed.create(&web);
    bed.wait_until_ready("web", 1);
    bed.api.patch(&web.path(), json!({"spec": {"progressDeadlineSeconds": 8}}));
    let old = bed.pods("web").remove(0);
    bed.recommend(autoscaler, "app: {cpu: 200m}");
    bed.wait_for_event("SurgeUndone", "the new pod was not available in time");
    let pod = wait_for_one_ordinary_pod(&bed, "web");
    assert_eq!(
        [&pod["metadata"]["uid"], &pod["metadata"]["labels"]],
        [&old["metadata"]["uid"], &old["metadata"]["labels"]]
    );
    bed.wait_for_event("NotResized", "no surge is tried again before");
    wait_until("the history", true, || {
        bed.plimsoll(&["explain", "deployment/web", "-o", "json"]).contains("Undone")
    });
    assert_eq!(bed.kubelets.fewest_ready("web", 1), Some(1));
}

#[test]
fn no_pod_is_left_by_a_rollout_a_scale_to_zero_or_a_pause() {
    let (_daemon, bed) = start(&settings("1h"));
    for app in ["rolled", "zero", "paused"] {
        bed.create(&budget(app, "minAvailable: 1"));
        begin(&bed, &small(app, 1));
    }
    let patch = |app, patch| bed.api.patch(&small(app, 1).path(), yaml(patch));
    patch("rolled", "spec: {revisionHistoryLimit: 0, template: {metadata: {labels: {version: two}}}}");
    patch("zero", "spec: {replicas: 0}");
    patch("paused", "metadata: {annotations: {plimsoll.dev/paused: 'true'}}");
    wait_until("the rollout", json!("two"), || {
        wait_for_one_ordinary_pod(&bed, "rolled")["metadata"]["labels"]["version"].take()
    });
    wait_for_one_ordinary_pod(&bed, "paused");
    wait_until("the pods at zero", 0, || bed.pods("zero").len());
    assert_eq!(["rolled", "paused"].map(|app| bed.kubelets.fewest_ready(app, 1)), [Some(1); 2]);
}

#[test]
fn no_pod_is_left_by_a_failover_a_stop_a_lost_state_a_deleted_deployment_or_an_uninstall() {
    let (daemon, bed) = start(&settings("1h"));
    ["deleted", "resumed"].into_iter().for_each(|app| drop(begin(&bed, &small(app, 1))));
    wait_until("the stored surges", ["AwaitNewPod"; 2].map(String::from).to_vec(), || {
        bed.stored_steps("surge")
    });
    drop(daemon);
    bed.api.delete(&small("deleted", 1).path());
    wait_until("the garbage collector", 0, || bed.pods("deleted").len());
    bed.configure(&settings("1s"));
    let daemon = bed.start_daemon();
    wait_for_cpu(&bed, "resumed", &["200m"]);
    wait_until("the evictions", 1, || evictions(&bed, "resumed"));
    assert_eq!(bed.kubelets.fewest_ready("resumed", 1), Some(1));

    let mut daemon = Some(daemon);
    for app in ["stopped", "forgotten", "uninstalled"] {
        bed.configure(&settings("1h"));
        daemon.as_ref().unwrap().wait_for_passes("updater", 2);
        let old = begin(&bed, &small(app, 1));
        bed.api.delete(&vpa(app, "").path());
        let mut stopping = daemon.take().unwrap();
        stopping.signal(if app == "stopped" { "TERM" } else { "KILL" });
        stopping.wait_for_exit();
        match app {
            "stopped" => {
                let uids = || Vec::from_iter(bed.pods(app).iter().map(|pod| pod["metadata"]["uid"].clone()));
                wait_until("the pods while no replica runs", [old["metadata"]["uid"].clone()], uids);
                daemon = Some(bed.start_daemon());
            }
            "forgotten" => {
                bed.api.delete(STATE);
                daemon = Some(bed.start_daemon());
                bed.wait_for_event("SurgeUndone", "no surge is under way for it");
            }
            _ => {
                bed.api.delete(crate::testbed::LEASE);
                assert!(bed.plimsoll(&["clean-up"]).contains("which returns to its ReplicaSet"));
            }
        }
        wait_for_one_ordinary_pod(&bed, app);
        assert_eq!(bed.kubelets.fewest_ready(app, 1), Some(1));
    }
}

/// Each pod needs most of the HPA's target, as with memory, so the HPA asks for two replicas while both pods run.
#[test]
fn an_hpa_that_counts_the_old_pod_does_not_keep_the_surge_from_ending() {
    let (_daemon, bed) = start(&settings("1h"));
    bed.start_controllers("horizontalpodautoscaling --horizontal-pod-autoscaler-sync-period=1s");
    let spec = "{scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}, maxReplicas: 2, metrics: \
                [{type: Resource, resource: {name: memory, target: {type: AverageValue, averageValue: 100Mi}}}]}";
    bed.create(&object("autoscaling/v2", "HorizontalPodAutoscaler", "web").with("spec", yaml(spec)));
    let web = small("web", 1).using("1m", "80Mi");
    run(&bed, &web, vpa("web", "Recreate"), "{cpu: 200m}");
    wait_for_cpu(&bed, "web", &["100m", "200m", "200m"]);
    bed.configure(&settings("1s"));
    wait_for_cpu(&bed, "web", &["200m", "200m"]);
    assert_eq!(bed.kubelets.fewest_ready("web", 1), Some(1));
}
