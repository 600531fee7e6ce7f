use serde_json::json;

use super::*;
use crate::{
    cluster::{
        Kind,
        fixture::{Draft, World, node, object, pod, vpa},
    },
    plan::{Facts, Outcome},
};

/// The Deployment `web`, whose only pod `old` requests 100m and should have 200m.
struct Rig {
    world: World,
    planner: Planner,
}

fn deployment() -> Draft {
    object("apps/v1", "Deployment", "web").with("spec.replicas", 1)
}

fn replica_set() -> Draft {
    let template = replica("");
    object("apps/v1", "ReplicaSet", "web-1")
        .owned_by("Deployment", "web")
        .with("spec.replicas", 1)
        .with("spec.template", &template.0)
}

fn replica(name: &str) -> Draft {
    pod(name)
        .requests("100m", "250Mi")
        .with("metadata.labels", json!({"app": "web", Pod::TEMPLATE_HASH: "1"}))
        .owned_by("ReplicaSet", "web-1")
}

fn old() -> Draft {
    replica("old").running_on("a")
}

fn released() -> Draft {
    old().with("metadata.labels", json!({"app": "web"})).annotated(Pod::RELEASED_FROM, "web-1")
}

fn autoscaler(cpu: &str) -> Draft {
    vpa("web").mode("Recreate").recommends("app", cpu, "250Mi")
}

fn budget(healthy: i32, desired: i32) -> Draft {
    let status = json!({"currentHealthy": healthy, "desiredHealthy": desired, "disruptionsAllowed": (healthy - desired).max(0)});
    object("policy/v1", "PodDisruptionBudget", "web")
        .with("spec.selector.matchLabels.app", "web")
        .with("status", status)
}

impl Rig {
    fn new() -> Self {
        let mut world = World::default();
        world
            .add(node("a", "4", "16Gi"))
            .add(deployment())
            .add(replica_set())
            .add(old())
            .add(autoscaler("200m"));
        Self { planner: Planner::new(&world.cluster), world }
    }

    fn surging() -> Self {
        let mut rig = Self::new();
        assert_eq!(rig.pass(), "release");
        rig.world.add(released());
        rig
    }

    fn pass(&mut self) -> String {
        self.pass_with(Outcome::Done)
    }

    /// The calls that the pass makes, or else why the VPA's first pod is left alone.
    fn pass_with(&mut self, outcome: Outcome<'static>) -> String {
        let mut calls = Vec::new();
        let verdicts = self.planner.update_all(&self.world, &Facts::default(), |effect| {
            calls.push(match effect {
                PodEffect::BeginSurge(_) => "release".into(),
                PodEffect::EndSurge(..) => "evict the old pod".into(),
                PodEffect::UndoSurge(_, StrayPod::Relabel(hash), Some(cause)) => {
                    format!("relabel {hash}: {cause}")
                }
                PodEffect::UndoSurge(_, StrayPod::Relabel(hash), None) => format!("relabel {hash}"),
                PodEffect::UndoSurge(_, StrayPod::Unmark(uid), _) => format!("unmark {uid:?}"),
                PodEffect::UndoSurge(_, StrayPod::Evict, _) => "evict the stray pod".into(),
                _ => "evict".into(),
            });
            outcome
        });
        self.world.store(&self.planner.state().clone());
        let skipped = verdicts.into_iter().find_map(|verdict| verdict.decision.err());
        if calls.is_empty() { skipped.map(|it| it.to_string()).unwrap_or_default() } else { calls.join(", ") }
    }

    fn add_ready_new_pod(&mut self) {
        let new = replica("new").requests("200m", "250Mi").running_on("a");
        self.world.add(new.with("status.conditions.0.lastTransitionTime", self.world.now));
    }
}

const WAITS: &str = "it has the right size";

#[test]
fn the_old_pod_is_evicted_once_the_new_pod_has_been_ready_for_a_while_whoever_leads() {
    let mut rig = Rig::new();
    rig.world.add(budget(1, 1));
    assert_eq!([rig.pass(), rig.pass()], ["release", ""], "the cache still shows the pod in its ReplicaSet");
    rig.world.add(released());
    rig.add_ready_new_pod();
    for (wait, expected) in [("29s", WAITS), ("1s", WAITS)] {
        rig.planner = Planner::take_over(&rig.world.advance(wait).cluster);
        assert_eq!(rig.pass(), expected, "the budget does not count the new pod yet");
    }
    rig.world.add(budget(2, 1)).add(replica_set().with("spec.minReadySeconds", 60));
    assert_eq!(rig.pass(), WAITS);
    rig.world.add(replica_set().with("spec.minReadySeconds", 60).with("status.availableReplicas", 1));
    assert_eq!([rig.pass(), rig.pass()], ["evict the old pod", WAITS]);
    assert_eq!(rig.planner.state().surges, Default::default());
}

#[test]
fn the_old_pod_stays_until_every_replica_that_an_hpa_has_added_is_ready() {
    let mut rig = Rig::surging();
    rig.add_ready_new_pod();
    rig.world.advance("29s");
    assert_eq!(rig.pass(), WAITS);
    rig.world
        .advance("1s")
        .add(deployment().with("spec.replicas", 2))
        .add(replica_set().with("spec.replicas", 2));
    assert_eq!(rig.pass(), WAITS);
    rig.world.add(replica("added").requests("200m", "250Mi").running_on("a"));
    assert_eq!(rig.pass(), "evict the old pod");
}

#[test]
fn where_two_copies_may_not_run_the_reason_says_why() {
    let claim = |modes| object("v1", "PersistentVolumeClaim", "data").with_yaml("spec.accessModes", modes);
    let mounting =
        || old().with_yaml("spec.volumes", "[{name: data, persistentVolumeClaim: {claimName: data}}]");
    let policy = |spec: &str| object("networking.k8s.io/v1", "NetworkPolicy", "web").with_yaml("spec", spec);
    let from_elsewhere =
        |peer| policy(&format!("{{ingress: [{{from: [{peer}]}}]}}")).with("metadata.namespace", "db");
    let service = |selector| object("v1", "Service", "web").with_yaml("spec.selector", selector);
    let quota = object("v1", "ResourceQuota", "q").with_yaml("status", "{hard: {pods: 1}, used: {pods: 1}}");
    for (objects, expected) in [
        (
            vec![deployment().with("spec.strategy.type", "Recreate")],
            "cannot start first: its Deployment has the strategy",
        ),
        (vec![deployment().with("spec.strategy.rollingUpdate.maxSurge", "0%")], "or a maxSurge of 0"),
        (vec![deployment().with("spec.paused", true)], "its Deployment is paused"),
        (
            vec![deployment().with_yaml("status", "{replicas: 1, updatedReplicas: 0}")],
            "its workload is rolling out",
        ),
        (vec![mounting(), claim("[ReadWriteOnce]")], "its claim data is neither"),
        (vec![mounting(), claim("[ReadWriteOnce, ReadOnlyMany]")], "its claim data is neither"),
        (vec![mounting(), claim("[ReadWriteOncePod]")], "its claim data is neither"),
        (
            vec![service("{app: web, pod-template-hash: '1'}")],
            "the Service shop/web selects on pod-template-hash",
        ),
        (
            vec![policy("{podSelector: {matchLabels: {pod-template-hash: '1'}}}")],
            "the NetworkPolicy shop/web",
        ),
        (vec![policy("{podSelector: {matchLabels: {pod-template-hash: '2'}}, ingress: [{}]}")], "release"),
        (
            vec![policy(
                "{egress: [{to: [{podSelector: {matchExpressions: [{key: pod-template-hash, operator: NotIn, values: ['1']}]}}]}]}",
            )],
            "NetworkPolicy",
        ),
        (vec![from_elsewhere("{podSelector: {matchLabels: {pod-template-hash: '1'}}}")], "release"),
        (
            vec![from_elsewhere(
                "{podSelector: {matchLabels: {pod-template-hash: '1'}}, namespaceSelector: {}}",
            )],
            "NetworkPolicy db/web",
        ),
        (vec![service("{app: web, pod-template-hash: '1'}"), service("{app: web}")], "release"),
        (vec![service("{pod-template-hash: '2'}")], "release"),
        (
            vec![old().with_yaml("spec.volumes", "[{name: data, hostPath: {path: /data}}]")],
            "it mounts a hostPath",
        ),
        (vec![quota], "ResourceQuota q is 1 short of pods"),
        (vec![budget(1, 2)], "the PodDisruptionBudget web needs 2 healthy and has 1"),
        (vec![autoscaler("200m").with("spec.updatePolicy.minReplicas", 3)], "fewer than minReplicas (3)"),
        (
            vec![old().annotated("karpenter.sh/do-not-disrupt", "true")],
            "it has the annotation karpenter.sh/do-not-disrupt",
        ),
    ] {
        let mut rig = Rig::new();
        objects.into_iter().for_each(|object| _ = rig.world.add(object));
        let outcome = rig.pass();
        assert!(outcome.contains(expected), "{outcome}");
    }
}

#[test]
fn a_resize_that_would_restart_the_pod_becomes_a_surge_unless_the_mode_never_evicts() {
    for (mode, min_replicas, expected) in [
        ("InPlaceOrRecreate", 2, "release"),
        ("InPlaceOrRecreate", 1, "release"),
        ("InPlace", 2, "fewer than minReplicas (2)"),
    ] {
        let mut rig = Rig::new();
        rig.world.configure(&format!("updater: {{minReplicas: {min_replicas}}}")).add(budget(1, 1));
        let policy = "[{resourceName: cpu, restartPolicy: RestartContainer}]";
        rig.world
            .add(old().with_yaml("spec.containers.0.resizePolicy", policy))
            .add(autoscaler("200m").mode(mode));
        let outcome = rig.pass();
        assert!(outcome.contains(expected), "{outcome}");
    }
}

#[test]
fn without_room_for_both_pods_only_growth_asks_for_a_node_and_accepted_downtime_evicts() {
    let outcome = |autoscaler: Draft| {
        let mut rig = Rig::new();
        rig.world
            .configure("nodes: {clusterApi: {enabled: true}}")
            .add(old().requests("3", "250Mi"))
            .add(autoscaler);
        // A canary is chosen in one pass, and shrinks in the next.
        let outcome = Some(rig.pass()).filter(|it| !it.is_empty()).unwrap_or_else(|| rig.pass());
        (outcome, rig.planner.state().replacements.values().any(|it| it.target.is_surge))
    };
    assert_eq!(
        outcome(autoscaler("3500m")),
        ("its replacement would fit no node, so a node is requested first".into(), true)
    );
    assert!(outcome(autoscaler("2")).0.ends_with("no node fits its replacement while it runs"));
    assert_eq!(outcome(autoscaler("2").with("spec.updatePolicy.minReplicas", 1)).0, "evict");
    assert_eq!(outcome(autoscaler("1").with("spec.updatePolicy.minReplicas", 1)).0, "release");
}

#[test]
fn a_new_pod_that_never_gets_ready_ends_the_surge_and_holds_back_even_an_allowed_eviction() {
    let mut rig = Rig::new();
    rig.world.add(autoscaler("200m").with("spec.updatePolicy.minReplicas", 1));
    for wait in ["30m", "60m"] {
        assert_eq!(rig.pass(), "release");
        rig.world.add(released());
        rig.pass();
        rig.world.advance("10m29s").add(replica("new").requests("200m", "250Mi"));
        assert!(!rig.pass().contains("relabel"));
        rig.world.advance("1s");
        assert_eq!(rig.pass(), "relabel 1: the new pod was not available in time: new is not Ready");
        rig.world
            .add(old().annotated(Pod::RELEASED_FROM, "web-1"))
            .cluster
            .remove(Kind::Pod, &Key::new("shop", "new"));
        assert_eq!(rig.pass(), "unmark Some(\"uid-web\")");
        rig.world.add(old()).advance(wait).advance("-1s");
        assert!(rig.pass().starts_with("no surge is tried again before"));
        rig.world.advance("1s");
    }
}

#[test]
fn a_surge_that_is_no_longer_wanted_is_undone_even_if_its_new_pod_is_ready() {
    type Change = fn(&mut World) -> &mut World;
    let changes: [(Change, &str); 8] = [
        (|it| it.add(deployment().annotated("plimsoll.dev/restore", "true")), "plimsoll.dev/restore"),
        (|it| it.add(deployment().with("spec.replicas", 0)), "scaled to zero"),
        (|it| it.add(replica_set().named("web-2")), "has begun a rollout"),
        (|it| it.add(deployment().annotated("plimsoll.dev/paused", "true")), "plimsoll.dev/paused"),
        (|it| it.add(autoscaler("200m").annotated("plimsoll.dev/paused", "true")), "plimsoll.dev/paused"),
        (|it| it.add(released().annotated("karpenter.sh/do-not-disrupt", "true")), "do-not-disrupt"),
        (|it| it.configure("dryRun: true"), "dryRun"),
        (|it| it.configure("namespaces: {exclude: [shop]}"), "the settings no longer allow it"),
    ];
    for (change, cause) in changes {
        let mut rig = Rig::surging();
        rig.add_ready_new_pod();
        change(&mut rig.world).advance("30s");
        let outcome = rig.pass();
        assert!(outcome.starts_with("relabel 1: ") && outcome.contains(cause), "{outcome}");
    }
}

#[test]
fn the_old_pod_outlives_a_canary_that_is_killed_and_gets_ready_again() {
    let mut rig = Rig::new();
    let limited = |pod: Draft, memory| pod.requests("100m", memory).limits("1", memory);
    rig.world.configure(crate::cluster::fixture::RATIO).add(limited(old(), "1Gi")).add(autoscaler("100m"));
    assert_eq!([rig.pass(), rig.pass()], ["", "release"]);
    let new = limited(replica("new"), "250Mi")
        .running_on("a")
        .with("status.conditions.0.lastTransitionTime", rig.world.now);
    rig.world.add(limited(released(), "1Gi")).add(new.clone());
    rig.pass();
    let (started, killed) = (rig.world.now, rig.world.advance("20s").now);
    let kill = json!({"reason": "OOMKilled", "exitCode": 137, "startedAt": started, "finishedAt": killed});
    let status = json!([{"name": "app", "restartCount": 1, "state": {"running": {}}, "lastState": {"terminated": kill}}]);
    rig.world.add(new.with("status.containerStatuses", status)).advance("40s");
    let outcome = rig.pass();
    assert!(
        outcome.starts_with("relabel 1: the new pod did not run well: ")
            && !outcome.contains("evict the old"),
        "{outcome}"
    );
}

#[test]
fn a_restore_gets_one_attempt_soon_after_a_failed_surge() {
    let mut rig = Rig::surging();
    for expected in ["release", "no surge is tried again before"] {
        rig.pass();
        rig.world.advance("11m");
        assert!(rig.pass().starts_with("relabel 1: the new pod was not available"));
        let resized = old().requests("150m", "250Mi").annotated(
            crate::cluster::Originals::ANNOTATION,
            r#"{"app":{"requests":{"cpu":"100m","memory":"250Mi"}}}"#,
        );
        rig.world.add(resized.with_yaml(
            "spec.containers.0.resizePolicy",
            "[{resourceName: cpu, restartPolicy: RestartContainer}]",
        ));
        rig.world.configure("sizing: {restore: true}");
        let outcome = rig.pass();
        assert!(outcome.starts_with(expected), "{outcome}");
        rig.world.add(released());
    }
}

#[test]
fn a_released_pod_without_an_operation_is_put_back_or_else_evicted() {
    let mut rig = Rig::new();
    rig.world.add(released());
    assert_eq!(rig.pass(), "relabel 1");
    rig.world.cluster.remove(Kind::ReplicaSet, &Key::new("shop", "web-1"));
    assert_eq!(rig.pass(), "evict the stray pod");
}

#[test]
fn refusals_are_retried_later_and_then_end_the_surge() {
    const REFUSED: Outcome = Outcome::Refused { code: 403, message: "house rules" };
    let mut rig = Rig::new();
    assert_eq!(rig.pass_with(REFUSED), "release");
    assert!(rig.pass().ends_with("could not be released from its ReplicaSet: house rules"));
    rig.world.add(autoscaler("200m").with("spec.updatePolicy.minReplicas", 1));
    assert_eq!(rig.pass(), "evict");

    let mut rig = Rig::surging();
    rig.add_ready_new_pod();
    for (wait, expected) in [
        ("30s", "evict the old pod"),
        ("4s", WAITS),
        ("1s", "evict the old pod"),
        ("5m", "relabel 1: the old pod could not be evicted: house rules"),
    ] {
        rig.world.advance(wait);
        assert_eq!(rig.pass_with(REFUSED), expected);
    }
}
