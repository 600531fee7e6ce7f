//! The leader is killed at every step of each kind of operation.

use super::{removals::*, *};
use crate::testbed::{
    PodState,
    objects::{node, vpa},
    proxy::{Handling, Proxy},
};

const DELAY: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/balancer";

/// No request whose path has one of these parts reaches the API server.
fn hold_back(proxy: &Proxy, parts: &'static [&str]) {
    proxy.set_rule(move |path| match parts.iter().any(|part| path.contains(part)) {
        true => Handling::Hang,
        false => Handling::Forward,
    });
}

fn start(bed: &Testbed, proxy: &Proxy) -> Daemon {
    let daemon = bed.launch(&proxy.kubeconfig, &[]);
    bed.connect(&daemon);
    daemon
}

#[test]
fn a_removal_is_undone_or_finished_by_a_new_leader_at_every_step() {
    let (bed, workers) = lopsided();
    let logs = daemon_set("logs", "10m").whose("terminationGracePeriodSeconds", "3600");
    let evicted = "{cluster-autoscaler.kubernetes.io/enable-ds-eviction: 'true', sandbox/stops-in: 1h}";
    bed.create(&logs.with("spec.template.metadata.annotations", yaml(evicted)));
    let path_of = |pod: &Value| object("v1", "Pod", text(&pod["metadata"]["name"])).path();
    let last_pod =
        bed.wait_until_ready("logs", 2).into_iter().find(|it| it["spec"]["nodeName"] == "workers-2");
    let (last_pod, slow_pod) = (path_of(&last_pod.unwrap()), path_of(&bed.pods("web")[0]));
    let (node, finish) =
        ("/api/v1/nodes/workers-2", |pod| bed.api.delete(&format!("{pod}?gracePeriodSeconds=0")));
    bed.api.patch(&slow_pod, json!({"metadata": {"annotations": {"sandbox/stops-in": "1h"}}}));
    bed.api
        .patch(node, json!({"metadata": {"annotations": {DELAY: ""}, "finalizers": ["example.com/slow"]}}));
    let proxy = bed.proxy();
    hold_back(&proxy, &["/scale"]);
    super::configure(&bed, &PROMPT_SCALE_DOWN.replace("Taint: 1s", "Taint: 1h"));

    let reach = |step| wait_until("the removal's step", [step], || bed.stored_steps("removal"));
    let undo_at = |step, daemon: Daemon| {
        reach(step);
        wait_until("the taint", true, || marks(&bed).contains("ToBeDeleted"));
        drop(daemon);
        let daemon = start(&bed, &proxy);
        wait_until(step, 1.0, || daemon.metric("plimsoll_removals_undone_total{reason=\"unwanted\"}"));
        daemon
    };
    let daemon = undo_at("TaintNode", start(&bed, &proxy));
    super::configure(&bed, PROMPT_SCALE_DOWN);
    wait_until("an eviction", true, || bed.kubelets.was_ever("web", PodState::Terminating));
    let daemon = undo_at("DrainNode", daemon);
    wait_until("the slow pod's eviction", true, || {
        bed.api.get(&slow_pod)["metadata"]["deletionTimestamp"].is_string()
    });
    finish(&slow_pod);
    wait_until("the last pod's eviction", true, || bed.kubelets.was_ever("logs", PodState::Terminating));
    let daemon = undo_at("StopLastPods", daemon);
    bed.api.delete(&daemon_set("logs", "").path());
    finish(&last_pod);
    let daemon = undo_at("AwaitAnnotations", daemon);
    wait_until("the cordon", true, || {
        !bed.events("ClusterAutoscalerCleanup").is_empty() && marks(&bed).ends_with("true")
    });
    reach("AwaitAnnotations");
    let unreadable_option = |value: Value| {
        let annotations = json!({"cluster.x-k8s.io/autoscaling-options-scaledownunneededtime": value});
        bed.api.patch(&workers.path(), json!({"metadata": {"annotations": annotations}}));
    };
    unreadable_option("soon".into());
    daemon.wait_for_passes("scaler", 1);
    bed.api.patch(node, json!({"metadata": {"annotations": {DELAY: null}}}));
    let daemon = undo_at("AwaitGroup", daemon);
    wait_until("the cordon", false, || marks(&bed).ends_with("true"));
    assert_eq!(proxy.count("/scale"), 0);

    // From here on the provider may have been told, so the node stays cordoned.
    unreadable_option(Value::Null);
    wait_until("the call to the provider", true, || proxy.count("/scale") > 0);
    reach("RemoveMachine");
    drop(daemon);
    hold_back(&proxy, &[]);
    let daemon = start(&bed, &proxy);
    reach("AwaitDeletion");
    assert_eq!(daemon.metric("plimsoll_removals_undone_total"), 0.0);
    drop(daemon);
    let daemon = start(&bed, &proxy);
    daemon.wait_for_passes("scale-down", 2);
    assert!(marks(&bed).ends_with("true") && daemon.metric("plimsoll_removals_undone_total") == 0.0);

    bed.api.patch(node, json!({"metadata": {"finalizers": null}}));
    wait_until("the stored removals", 0, || bed.stored("removal").len());
    assert_eq!(bed.kubectl(&["get", "machines", "-o", "name"]), "machine.cluster.x-k8s.io/workers-1\n");
    assert_eq!(
        (bed.kubelets.fewest_ready("web", 3), settled_sizes(&bed, &daemon, [&workers])),
        (Some(2), [1])
    );
}

/// `web-0`'s replacement fits no node. The test decides when the group's node comes.
pub(super) fn outgrown(bed: &Testbed, nodes: &str) -> Object {
    bed.add_node("small", "1", "16Gi");
    bed.configure(&format!(
        "updater: {{interval: 1s, minReplicas: 1}}\nnodes: {{interval: 1s, clusterApi: {{enabled: true}}, {nodes}}}"
    ));
    let workers = group("workers", "").annotated("sandbox/real", "");
    bed.create(&workers);
    bed.create(&deployment("web", 1, "100m", "50Mi").with("spec.strategy.type", "Recreate"));
    bed.wait_until_ready("web", 1);
    bed.recommend(vpa("web", "Recreate"), "app: {cpu: 1500m}");
    workers
}

pub(super) fn boot_the_node(bed: &Testbed) {
    bed.register(node("workers-1", "4", "16Gi").with("spec.providerID", "sandbox://workers-1"));
}

/// Waits for the replacement, and checks that it took one node and one eviction.
pub(super) fn assert_replaced_on_one_node(bed: &Testbed, daemon: &Daemon, workers: &Object) {
    wait_until("the replacement's node", "workers-1", || {
        bed.wait_until_ready("web", 1)[0]["spec"]["nodeName"].take()
    });
    wait_until("the stored replacements", 0, || bed.stored("replacement").len());
    assert_eq!(settled_sizes(bed, daemon, [workers]), [1]);
    let states: Vec<_> = bed.kubelets.history("web").iter().map(|it| it.state).collect();
    let count = |state| states.iter().filter(|it| **it == state).count();
    assert_eq!([count(PodState::Terminating), count(PodState::Unschedulable)], [1, 0]);
}

#[test]
fn a_replacement_gets_one_node_and_one_eviction_whichever_step_its_leader_is_killed_at() {
    let bed = cluster();
    let (workers, proxy) = (outgrown(&bed, ""), bed.proxy());
    let reach = |step| wait_until("the replacement's step", [step], || bed.stored_steps("replacement"));
    hold_back(&proxy, &["/scale"]);
    let daemon = start(&bed, &proxy);
    reach("OrderNode");
    wait_until("the order", true, || proxy.count("/scale") > 0);
    drop(daemon);

    hold_back(&proxy, &["/eviction"]);
    let daemon = start(&bed, &proxy);
    reach("AwaitNode");
    drop(daemon);

    let daemon = start(&bed, &proxy);
    daemon.wait_for_passes("updater", 2);
    assert_eq!((proxy.count("/eviction"), size(&bed, &workers)), (0, 1));
    boot_the_node(&bed);
    reach("EvictPod");
    wait_until("the eviction", true, || proxy.count("/eviction") > 0);
    drop(daemon);

    hold_back(&proxy, &[]);
    assert_replaced_on_one_node(&bed, &start(&bed, &proxy), &workers);
}

#[test]
fn the_node_for_a_replacement_stays_while_its_controller_lags() {
    let bed = cluster();
    let (workers, daemon) = (outgrown(&bed, PROMPT_SCALE_DOWN), bed.start_daemon());
    wait_until("the order", 1, || size(&bed, &workers));
    bed.freeze_controllers(|| {
        boot_the_node(&bed);
        wait_until("the evicted pod's end", true, || bed.kubelets.was_ever("web", PodState::Gone));
        daemon.wait_for_passes("scale-down", 5);
        let node = yaml(&bed.plimsoll(&["explain", "node/workers-1", "-o", "json"]))["node"].take();
        assert_eq!((text(&node["reason"]), bed.pods("web").len()), ("KeptForOthers", 0), "{node}");
    });
    assert_replaced_on_one_node(&bed, &daemon, &workers);
    assert_eq!(bed.events("ScaleDown"), [""; 0]);
}
