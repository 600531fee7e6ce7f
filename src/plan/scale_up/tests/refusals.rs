//! What a pod that gets no node is told.

use super::*;

fn daemon_set(template: Draft) -> Draft {
    object("apps/v1", "DaemonSet", "agent").with("spec.template.spec", &template.0["spec"])
}

#[test]
fn a_refusal_leads_with_the_full_group_that_would_have_fitted() {
    let gpu = NodeGroup { max: 11, ..group("gpu-a", small().labelled("pool", "gpu")) };
    let mut rig = Rig::new((0..5).map(|at| group(&format!("g{at}"), small())).chain([gpu]));
    assert_eq!(
        rig.pending(12, pod("").requests("3", "1Gi").with("spec.nodeSelector.pool", "gpu")).growth(),
        ["gpu-a 0->11"]
    );
    let plan = rig.pass();
    let refused: Vec<_> = plan
        .answers
        .iter()
        .filter(|(_, it)| it.label() == "GroupAtMaximum")
        .map(|(_, it)| it.to_string())
        .collect();
    assert_eq!(
        refused,
        [
            "pod didn't trigger scale-up: group gpu-a would fit it but is at its maximum size (11); raise the maximum. \
          5 other groups lack label pool=gpu."
        ]
    );
}

#[test]
fn each_cluster_total_counts_nodes_on_their_way_and_is_named_with_its_value() {
    for (setting, expected) in [
        ("maxNodesTotal: 3", "nodes.maxNodesTotal (3) with one more node, as the cluster has or awaits 3"),
        ("maxCoresTotal: 12", "nodes.maxCoresTotal (12) with one more node, as the cluster has or awaits 9"),
        (
            "maxMemoryTotal: 40Gi",
            "nodes.maxMemoryTotal (40Gi) with one more node, as the cluster has or awaits 33Gi",
        ),
        (
            "maxGpusTotal: {nvidia/gpu: 5}",
            "nodes.maxGpusTotal for nvidia/gpu (5) with one more node, as the cluster has or awaits 4",
        ),
    ] {
        let mut rig = Rig::new([NodeGroup {
            target: 1,
            ..group("small", small().with("status.allocatable.nvidia/gpu", 2))
        }]);
        rig.world.configure(&format!("nodes: {{{setting}}}")).add(node("tiny", "1", "1Gi"));
        assert_eq!(rig.pending(5, pod("").requests("3", "1Gi")).growth(), ["small 1->2"], "{setting}");
        assert!(
            rig.pass().answers.iter().any(|(_, answer)| answer.to_string().contains(expected)),
            "{setting}"
        );
    }
}

#[test]
fn a_problem_that_no_group_can_solve_is_reported_without_naming_a_group() {
    let pinned = "[{matchFields: [{key: metadata.name, operator: In, values: [a]}]}]";
    let terms = "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
    for (template, expected) in [
        (pod("").owned_by("DaemonSet", "agent"), "DaemonSetPod: a DaemonSet's pod"),
        (pod("").with("spec.priority", -11), "Expendable: its priority, -11, is below"),
        (
            pod("").with_yaml("spec.schedulingGates", "[{name: quota}]"),
            "SchedulingGated: it is not to be scheduled until its scheduling gate quota",
        ),
        (pod("").with("spec.schedulerName", "volcano"), "OtherScheduler: it uses the scheduler volcano"),
        (
            pod("").with_yaml("spec.resourceClaims", "[{name: gpu}]"),
            "ResourceClaims: resource claim gpu cannot be judged, because there is no DeviceClass",
        ),
        (
            pod("").annotated(demand::DELAY_ANNOTATION, "10m"),
            "Delayed: cluster-autoscaler.kubernetes.io/pod-scale-up-delay delays scale-up until 2026-01-01T09:10:00Z",
        ),
        (pod("").with_yaml(terms, pinned), "PinnedToNode: its node affinity (metadata.name=a)"),
        (pod("").mounting("absent"), "ClaimMissing: PersistentVolumeClaim absent does not exist"),
        (
            pod("").mounting("data"),
            "ClaimUnbound: PersistentVolumeClaim data is unbound, and must be bound before scheduling (StorageClass now), so a new node would not help.",
        ),
        (
            pod("").mounting("tied"),
            "ClaimTiedToNode: PersistentVolumeClaim tied is being provisioned for node a",
        ),
    ] {
        let mut rig = Rig::new([group("one", small()), group("two", small())]);
        for (claim, class, mode) in [("data", "now", "Immediate"), ("tied", "later", "WaitForFirstConsumer")]
        {
            let claim = object("v1", "PersistentVolumeClaim", claim)
                .annotated("volume.kubernetes.io/selected-node", "a");
            rig.world.add(claim.with("spec.storageClassName", class));
            let class = object("storage.k8s.io/v1", "StorageClass", class).with("metadata.namespace", "");
            rig.world.add(class.with("provisioner", "disk").with("volumeBindingMode", mode));
        }
        let answer = rig.pending(1, template).answer();
        assert!(answer.starts_with(expected) && !answer.contains("group"), "{answer}");
    }
}

#[test]
fn no_node_is_added_for_a_new_pod_whose_ephemeral_claim_the_scheduler_has_just_bound() {
    let mut rig = Rig::new([group("one", small())]);
    rig.pending(1, pod("").with_yaml("spec.volumes", "[{name: tmp, ephemeral: {}}]"));
    let name = rig.world.cluster.pods().next().unwrap().key.name.clone();
    let global = |draft: Draft| draft.with("metadata.namespace", "");
    let class = global(object("storage.k8s.io/v1", "StorageClass", "later")).with("provisioner", "disk");
    let claim = object("v1", "PersistentVolumeClaim", &format!("{name}-tmp"))
        .owned_by("Pod", &name)
        .annotated("pv.kubernetes.io/bind-completed", "yes")
        .with_yaml("spec", "{storageClassName: later, volumeName: free}");
    rig.world.add(class.with("volumeBindingMode", "WaitForFirstConsumer")).add(claim);
    rig.world.add(global(object("v1", "PersistentVolume", "free")));
    assert!(rig.answer().starts_with("Delayed: its ephemeral PersistentVolumeClaim"));
    rig.world.advance("30s");
    assert_eq!(rig.growth(), ["one 0->1"]);
}

#[test]
fn a_faulty_delay_is_reported_and_delays_nothing() {
    let mut rig = Rig::new([group("small", small())]);
    let plan = rig.pending(1, pod("").annotated(demand::DELAY_ANNOTATION, "soon")).pass();
    assert!(plan.scale_ups.len() == 1 && plan.notices[0].to_string().contains("\"soon\" is not a duration"));
}

#[test]
fn an_affinity_is_named_with_its_term() {
    let mut rig = Rig::new([group("one", small().in_zone("a")), group("two", small().in_zone("a"))]);
    rig.world.add(small().named("n").in_zone("a")).add(pod("db").labelled("app", "db").running_on("n"));
    assert_eq!(
        rig.pending(1, pod("").with_term("podAntiAffinity", "db", Node::ZONE)).answer(),
        "PodAntiAffinity: a new node of group one could not take it: the required pod anti-affinity {app=db} by \
         topology.kubernetes.io/zone matches a pod in a. Change that, or add a group that suits the pod. \
         1 other group is ruled out by pod anti-affinity."
    );
}

#[test]
fn a_host_port_is_blamed_on_its_daemon_set_and_not_on_the_maximum() {
    let listening = pod("").with_yaml("spec.containers.0.ports", "[{hostPort: 80}]");
    let mut rig = Rig::new([NodeGroup { target: 10, ..group("small", small()) }]);
    rig.world.add(daemon_set(listening.clone()));
    let answer = rig.pending(1, listening).answer();
    assert!(answer.contains("could not take it: DaemonSet agent holds host port 80/TCP."), "{answer}");
    assert!(
        answer.ends_with("at its maximum size (10), but raising the maximum would not help."),
        "{answer}"
    );
}

#[test]
fn daemon_sets_count_at_the_size_that_admission_gives_them() {
    let sidecar = "[{name: app, resources: {requests: {cpu: 630m}}}, {name: unsized}]";
    let defaults = object("v1", "LimitRange", "defaults")
        .with_yaml("spec.limits", "[{type: Container, defaultRequest: {cpu: 1}}]");
    for cause in [
        None,
        Some(defaults),
        Some(vpa("agent").with("spec.targetRef.kind", "DaemonSet").recommends("app", "1630m", "1Mi")),
    ] {
        let mut rig = Rig::new([group("big", node("", "16", "64Gi"))]);
        rig.world.add(daemon_set(pod("").with_yaml("spec.containers", sidecar)));
        let expected = match cause.map(|cause| rig.world.add(cause)) {
            None => "TriggersScaleUp: pod triggered scale-up: [{big 0->1 (max: 10)}]",
            Some(_) => {
                "Insufficient: a new node of group big could not take it: the pod requests cpu 15, and it has 16 allocatable \
                 of which DaemonSets take 1630m. Lower the request, or add a group of larger nodes."
            }
        };
        assert_eq!(rig.pending(1, pod("").requests("15", "1Gi")).answer(), expected);
    }
}

#[test]
fn an_unhealthy_cluster_does_not_grow_and_says_so() {
    let mut rig = Rig::new([group("small", small())]);
    for name in ["a", "b", "c", "d"] {
        rig.world.add(small().named(name).with("status.conditions.0.status", "Unknown"));
    }
    let answer = rig.pending(1, pod("")).answer();
    assert!(answer.starts_with("ClusterUnhealthy") && answer.contains("4 of 4 nodes unready"), "{answer}");
    rig.world.cluster.remove(Kind::Node, &Key::new("", "d"));
    assert_eq!(rig.growth(), ["small 0->1"]);
}
