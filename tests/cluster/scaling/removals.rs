//! Drains, and their undoing. `providers` sees an empty node go.

use super::*;
use crate::testbed::{PodState, objects::vpa};

/// `workers-1` is busy and has 1 core free, and `workers-2` runs the three small pods of `web`.
pub(super) fn lopsided() -> (Testbed, Object) {
    let (bed, workers) = (cluster(), group("workers", "").with("spec.replicas", 1));
    bed.create(&workers);
    bed.create(&large_pods("big", 1));
    bed.wait_until_ready("big", 1);
    bed.kubectl(&["cordon", "workers-1"]);
    bed.api.patch(&workers.path(), json!({"spec": {"replicas": 2}}));
    bed.create(&deployment("web", 3, "100m", "50Mi").whose("terminationGracePeriodSeconds", "3600"));
    bed.wait_until_ready("web", 3);
    bed.kubectl(&["uncordon", "workers-1"]);
    (bed, workers)
}

fn configure(bed: &Testbed, dry_run: bool, rules: &str) {
    let rules = PROMPT_SCALE_DOWN.replace('}', &format!(", {rules}}}"));
    bed.configure(&format!(
        "dryRun: {dry_run}\nnodes: {{interval: 1s, clusterApi: {{enabled: true}}, {rules}}}"
    ));
}

fn await_reason(bed: &Testbed, part: &str) {
    await_node_reason(bed, "workers-2", part);
}

/// The keys of its taints, and whether it is cordoned.
pub(super) fn marks(bed: &Testbed) -> String {
    bed.kubectl(&["get", "node", "workers-2", "-o", "jsonpath={.spec.taints[*].key}{.spec.unschedulable}"])
}

#[test]
fn an_only_pod_moves_without_downtime_or_else_keeps_its_node() {
    let (bed, workers) = lopsided();
    let web = deployment("web", 1, "100m", "50Mi");
    bed.api.patch(&web.path(), yaml("spec: {replicas: 1, strategy: {type: Recreate, rollingUpdate: null}}"));
    bed.wait_until_ready("web", 1);
    bed.create(&budget("web", 0));
    bed.configure(&format!(
        "updater: {{surge: {{minReadyTime: 1s}}}}\nnodes: {{interval: 1s, clusterApi: {{enabled: true}}, {PROMPT_SCALE_DOWN}}}"
    ));
    let _daemon = bed.start_daemon();
    await_reason(&bed, "a new pod cannot start first: its Deployment has the strategy Recreate");

    bed.api.patch(&web.path(), yaml("spec: {strategy: {type: RollingUpdate}}"));
    wait_until("the group's size", 1, || size(&bed, &workers));
    assert_eq!(bed.wait_until_ready("web", 1)[0]["spec"]["nodeName"], "workers-1");
    assert_eq!(bed.kubelets.fewest_ready("web", 1), Some(1));
    bed.wait_for_event("SurgeStarted", "node workers-2 is being removed");
}

#[test]
fn a_pod_outside_the_chosen_namespaces_keeps_its_node() {
    let (bed, _) = lopsided();
    let nodes = format!("nodes: {{interval: 1s, clusterApi: {{enabled: true}}, {PROMPT_SCALE_DOWN}}}");
    bed.configure(&format!("namespaces: {{include: [tools]}}\n{nodes}"));
    let daemon = bed.start_daemon();
    wait_until("the nodes that stay", 1.0, || {
        daemon.metric("plimsoll_scale_down_nodes{reason=\"NamespaceExcluded\"}")
    });
    assert_eq!((marks(&bed), bed.kubelets.was_ever("web", PodState::Terminating)), (String::new(), false));
}

#[test]
fn a_node_says_why_it_stays_and_is_then_drained_within_the_budget() {
    let (bed, workers) = lopsided();
    let (autoscaler, budget) = (vpa("web", "Initial"), object("policy/v1", "PodDisruptionBudget", "web"));
    bed.recommend(autoscaler.clone(), "app: {cpu: 400m, memory: 50Mi}");
    bed.create(
        &budget.clone().with("spec", yaml("{maxUnavailable: 0, selector: {matchLabels: {app: web}}}")),
    );
    bed.create(&daemon_set("logs", "10m"));
    configure(&bed, true, "maxGracePeriod: 40s");
    let daemon = bed.start_daemon();

    let blocked = "the PodDisruptionBudget web allows no disruption";
    await_reason(&bed, blocked);
    let plan = yaml(&bed.plimsoll(&["plan", "-o", "json"]));
    assert_eq!([0, 1].map(|at| text(&plan["nodes"][at]["reason"])), ["Utilized", "PodDisruptionBudget"]);
    wait_until("the dashboard", true, || {
        daemon.get(daemon.dashboard_port, "/nodes").unwrap().1.contains(blocked)
    });
    // As they are, all three would fit.
    bed.api.patch(&budget.path(), json!({"spec": {"maxUnavailable": 3}}));
    await_reason(&bed, "with cpu 400m and memory 50Mi, would fit no node that stays");
    bed.retarget(&autoscaler, "app: {cpu: 300m, memory: 50Mi}");
    bed.wait_for_event("DryRunScaleDown", "would be removed but for dryRun");
    assert_eq!((marks(&bed), bed.kubelets.was_ever("web", PodState::Terminating)), (String::new(), false));

    configure(&bed, false, "maxGracePeriod: 40s");
    wait_until("the machines", "machine.cluster.x-k8s.io/workers-1\n", || {
        bed.kubectl(&["get", "machines", "-o", "name"])
    });
    for pod in bed.wait_until_ready("web", 3) {
        assert_eq!(pod["spec"]["containers"][0]["resources"]["requests"]["cpu"], "300m");
    }
    assert_eq!(
        (bed.kubelets.fewest_ready("web", 3), settled_sizes(&bed, &daemon, [&workers])),
        (Some(2), [1])
    );
    let evicted = bed.kubelets.history("web").into_iter().filter(|it| it.state == PodState::Terminating);
    assert_eq!(
        evicted.map(|it| it.pod["metadata"]["deletionGracePeriodSeconds"].clone()).collect::<Vec<_>>(),
        [40; 3]
    );
    assert!(bed.kubelets.was_ever("logs", PodState::Terminating));
    bed.wait_for_event("ScaleDown", "node workers-2 removed with drain");
    assert_eq!(daemon.metric("cluster_autoscaler_scaled_down_nodes_total{reason=\"underutilized\"}"), 1.0);
}

#[test]
fn a_drain_is_undone_by_a_new_leader_for_a_pending_pod_and_when_an_eviction_is_refused() {
    let (bed, workers) = lopsided();
    let draining = || {
        wait_until("the marks", true, || {
            marks(&bed).starts_with("ToBeDeleted") && marks(&bed).ends_with("true")
        })
    };
    let hesitant = PROMPT_SCALE_DOWN.replace("Taint: 1s", "Taint: 1h");
    super::configure(&bed, &hesitant);
    let daemon = bed.start_daemon();
    draining();
    drop(daemon);
    super::configure(&bed, &hesitant.replace("unneededTime: 1s", "unneededTime: 1h"));
    let daemon = bed.start_daemon();
    bed.wait_for_event("ScaleDownUndone", "a change of leader interrupted it");
    wait_until("the marks", "DeletionCandidateOfClusterAutoscaler", || marks(&bed));
    wait_until("the candidates", json!(1), || status(&bed)["clusterWide"]["scaleDown"]["candidates"].take());

    super::configure(&bed, &hesitant);
    draining();
    let late = large_pods("late", 1);
    bed.create(&late);
    assert_eq!(bed.wait_until_ready("late", 1)[0]["spec"]["nodeName"], "workers-2");
    assert_eq!(settled_sizes(&bed, &daemon, [&workers]), [2]);

    let policy = |kind| object("admissionregistration.k8s.io/v1", kind, "no-evictions").global();
    let rules = "{matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}]}, \
                 validations: [{expression: 'false', message: not today}]}";
    bed.api
        .post(
            "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies",
            &policy("ValidatingAdmissionPolicy").with("spec", yaml(rules)).0,
        )
        .unwrap();
    bed.create(
        &policy("ValidatingAdmissionPolicyBinding")
            .with("spec", yaml("{policyName: no-evictions, validationActions: [Deny]}")),
    );
    let pod = bed.pods("web")[0]["metadata"]["name"].clone();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    let path = format!("{}/eviction?dryRun=All", object("v1", "Pod", text(&pod)).path());
    wait_until("the policy's effect", true, || bed.api.post(&path, &eviction).is_err());
    configure(&bed, false, "maxEvictionTime: 3s");
    bed.api.delete(&late.path());
    assert!(bed.wait_for_event("ScaleDownFailed", "made no progress for").contains("not today"));
    wait_until("the marks", "", || marks(&bed));
    await_reason(&bed, "is not retried before");
    assert_eq!((bed.kubelets.fewest_ready("web", 3), size(&bed, &workers)), (Some(3), 2));
}
