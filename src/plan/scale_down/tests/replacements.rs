//! A drain is judged by the pod that the controller would make, and not by the pod that leaves.

use super::*;
use crate::model::Scale;

fn custom(kind: &str) -> Draft {
    let owner = json!([{"apiVersion": "x.io/v1", "kind": kind, "name": "t", "controller": true}]);
    small().named("p").running_on("a").with("metadata.ownerReferences", owner)
}

fn global(api_version: &str, kind: &str, name: &str) -> Draft {
    object(api_version, kind, name).with("metadata.namespace", "")
}

#[test]
fn a_custom_controller_is_treated_by_what_it_does() {
    let pinned = "{requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [a]}]}]}}";
    let daemon = custom("Agent")
        .with_yaml("spec.affinity.nodeAffinity", pinned)
        .with_yaml("spec.tolerations", "[{operator: Exists}]");
    for (pod_on_a, has_scale, expected) in [
        (custom("Thing"), false, "without a scale subresource"),
        (custom("Thing"), true, "other nodes have room for its 1 pod"),
        (custom("Workflow").with("spec.restartPolicy", "Never"), true, "it runs to completion"),
        (custom("ExtendedDaemonSet"), false, "it has no pod to move"),
        (daemon.clone(), false, "it has no pod to move"),
        (daemon.clone().with("spec.restartPolicy", "Never"), false, "it runs to completion"),
        (daemon.with("metadata.labels.app", "storage"), false, "without a scale subresource"),
    ] {
        let mut rig = two_nodes("");
        rig.world.add(
            object("policy/v1", "PodDisruptionBudget", "b").with("spec.selector.matchLabels.app", "storage"),
        );
        let owner = rig.world.add(pod_on_a).pod("p").controller.clone().unwrap();
        rig.world.cluster.set_scale(
            &owner,
            if has_scale { Scale::Found { replicas: 1, selector: None } } else { Scale::NotScalable },
        );
        let message = rig.message("a");
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_outdated_pod_is_judged_by_the_new_template_unless_that_templates_pods_fail() {
    let replica = |name, revision| {
        small()
            .named(name)
            .owned_by("StatefulSet", "db")
            .with("metadata.labels.controller-revision-hash", revision)
    };
    let failing = replica("db-1", "2").running_on("b").with("status.conditions.0.status", "False");
    for (cpu, sibling, expected) in
        [("500m", None, "Draining"), ("2", None, "NoPlace"), ("500m", Some(failing), "OutdatedRevision")]
    {
        let mut rig = two_nodes("");
        let set = object("apps/v1", "StatefulSet", "db")
            .with("spec.updateStrategy.type", "OnDelete")
            .with("spec.template.spec", &pod("").requests(cpu, "1Gi").0["spec"])
            .with("status", json!({"replicas": 1, "updateRevision": "2"}));
        rig.world.add(set).add(replica("db-0", "1").running_on("a"));
        sibling.into_iter().for_each(|sibling| _ = rig.world.add(sibling));
        assert_eq!(rig.labels()[0], expected);
    }
}

#[test]
fn a_bare_replica_sets_edited_template_decides() {
    let elsewhere = small().with("spec.nodeSelector.pool", "gone");
    for (template, expected) in
        [(small(), "Draining"), (pod("").requests("2", "1Gi"), "NoPlace"), (elsewhere, "NoPlace")]
    {
        let mut rig = two_nodes("");
        rig.world.add(object("apps/v1", "ReplicaSet", "web").with("spec.template.spec", &template.0["spec"]));
        rig.world.add(small().named("web-0").owned_by("ReplicaSet", "web").running_on("a"));
        assert_eq!(rig.labels()[0], expected);
    }
}

#[test]
fn a_terminating_pod_ties_its_replacement_to_its_node_by_their_affinity() {
    let mut rig = two_nodes("");
    let near_web = "[{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: web}}}]";
    let rule = "spec.affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution";
    assert_eq!(rig.app_of("web", small().with_yaml(rule, near_web), &["a"]).labels()[0], "NoPlace");
}

#[test]
fn an_expendable_pods_budget_keeps_its_node() {
    let mut rig = two_nodes("");
    rig.app_of("batch", small().with("spec.priority", -100), &["a"]);
    rig.world
        .add(object("policy/v1", "PodDisruptionBudget", "b").with("spec.selector.matchLabels.app", "batch"));
    assert_eq!(rig.labels()[0], "PodDisruptionBudget");
}

#[test]
fn a_new_templates_claims_and_labels_count() {
    let against_web = "[{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {tier: web}}}]";
    let with_claim = small().with_yaml("spec.volumes", "[{persistentVolumeClaim: {claimName: gone}}]");
    for (template, expected) in [
        (small(), "Draining"),
        (with_claim, "NoPlace"),
        (small().with("metadata.labels.tier", "web"), "NoPlace"),
    ] {
        let mut rig = two_nodes("");
        let set = object("apps/v1", "StatefulSet", "db")
            .with("spec.updateStrategy.type", "OnDelete")
            .with("spec.template", &template.0)
            .with("status", json!({"replicas": 1, "updateRevision": "2"}));
        let outdated = small().with("metadata.labels.controller-revision-hash", "1");
        rig.world.add(set).add(outdated.named("db-0").owned_by("StatefulSet", "db").running_on("a"));
        let rule = "spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution";
        rig.world.add(pod("loner").with_yaml(rule, against_web).running_on("b"));
        assert_eq!(rig.labels()[0], expected);
    }
}

#[test]
fn an_edit_of_the_running_pod_does_not_reach_its_replacement() {
    let replica =
        |name, template: Draft| template.named(name).owned_by("ReplicaSet", "web-1").running_on("a");
    let mut rig = two_nodes("");
    rig.app("web", "2", &["a"]).world.add(replica("web-0", small()));
    assert_eq!(rig.labels()[0], "NoPlace");

    let tolerant = || small().with_yaml("spec.tolerations", "[{key: spot, operator: Exists}]");
    for (edited, expected) in [(&["web-0"][..], "NoPlace"), (&["web-0", "web-1"], "Draining")] {
        let mut rig = two_nodes("");
        rig.app_of("web", small(), &["a", "a"][..edited.len()]);
        rig.world.add(member("b").with_yaml("spec.taints", "[{key: spot, effect: NoSchedule}]"));
        edited.iter().for_each(|name| _ = rig.world.add(replica(name, tolerant())));
        assert_eq!(rig.labels()[0], expected);
    }
}

#[test]
fn a_canary_that_has_come_to_rest_keeps_no_node() {
    let mut rig = two_nodes("");
    let rollout =
        json!([{"apiVersion": "argoproj.io/v1", "kind": "Rollout", "name": "web", "controller": true}]);
    for (set, node) in [("stable", "a"), ("canary", "b")] {
        rig.world.add(object("apps/v1", "ReplicaSet", set).with("metadata.ownerReferences", &rollout));
        let created = small().with("metadata.creationTimestamp", rig.world.now);
        rig.world.add(created.named(set).owned_by("ReplicaSet", set).running_on(node));
    }
    assert!(rig.message("a").ends_with("its workload is rolling out"));
    rig.world.advance("15m");
    assert_eq!((rig.labels()[0], rig.evictions()), ("Draining", vec!["stable".to_owned()]));
}

#[test]
fn a_replacement_that_the_api_server_would_refuse_keeps_its_node() {
    let limits =
        object("v1", "LimitRange", "floor").with_yaml("spec.limits", "[{type: Container, min: {cpu: 200m}}]");
    for (known, expected) in [
        (object("v1", "ServiceAccount", "default"), "the ServiceAccount robot does not exist"),
        (
            global("scheduling.k8s.io/v1", "PriorityClass", "system-node-critical"),
            "the PriorityClass gold does not exist",
        ),
        (limits, "the LimitRange floor would refuse its replacement"),
        (object("v1", "ServiceAccount", "other"), "other nodes have room for its 1 pod"),
    ] {
        let mut rig = two_nodes("");
        rig.app_of(
            "web",
            small().with("spec.serviceAccountName", "robot").with("spec.priorityClassName", "gold"),
            &["a"],
        );
        rig.world.add(known);
        assert!(rig.message("a").ends_with(expected), "{expected}");
    }
}

#[test]
fn an_ephemeral_volume_needs_a_new_claim_wherever_the_old_one_is() {
    for (provisioner, expected) in [("local", "Draining"), ("kubernetes.io/no-provisioner", "NoPlace")] {
        let mut rig = two_nodes("");
        rig.app_of("web", small().with_yaml("spec.volumes", "[{name: tmp, ephemeral: {}}]"), &["a"]);
        let class = global("storage.k8s.io/v1", "StorageClass", "scratch").with("provisioner", provisioner);
        let on_a = "{nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [a]}]}]}";
        let claim = object("v1", "PersistentVolumeClaim", "web-0-tmp")
            .owned_by("Pod", "web-0")
            .annotated("pv.kubernetes.io/bind-completed", "yes")
            .with_yaml("spec", "{storageClassName: scratch, volumeName: old}");
        rig.world.add(class.with("volumeBindingMode", "WaitForFirstConsumer")).add(claim);
        rig.world.add(global("v1", "PersistentVolume", "old").with_yaml("spec.nodeAffinity.required", on_a));
        assert_eq!(rig.labels()[0], expected);
    }
}

#[test]
fn a_drain_waits_while_a_new_pod_awaits_its_ephemeral_claim() {
    let mut rig = two_nodes("");
    rig.app("web", "100m", &["a"]).pass();
    let new = small().named("new").with_yaml("spec.volumes", "[{name: tmp, ephemeral: {}}]");
    rig.world.add(new.with("metadata.creationTimestamp", rig.world.now));
    assert_eq!(rig.evictions(), [""; 0]);
    rig.world.advance("30s");
    assert_eq!(rig.evictions(), ["web-0"]);
}

#[test]
fn a_pod_with_affinity_follows_its_anchor_once_that_anchor_has_moved() {
    let mut rig = two_nodes("");
    let near_db = "[{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: db}}}]";
    let follower = pod("")
        .requests("500m", "1Gi")
        .with_yaml("spec.affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution", near_db);
    rig.app_of("web", follower, &["a"]).app("db", "100m", &["a"]);
    assert_eq!((rig.labels()[0], rig.evictions()), ("Draining", vec!["db-0".to_owned()]));
    rig.remove_pod("db-0");
    assert_eq!(rig.evictions(), [""; 0]);
    rig.app("db", "100m", &["b"]);
    assert_eq!(rig.evictions(), ["web-0"]);
}
