use serde_json::json;

use super::{declared::CAPACITY, *};
use crate::{
    cluster::fixture::{Draft, World, node, object},
    model::{Node, ResourceName},
};

fn capi(kind: &str, name: &str) -> Draft {
    object("cluster.x-k8s.io/v1beta1", kind, name)
}

fn sized(kind: &str, name: &str) -> Draft {
    capi(kind, name).annotated(MAX_SIZE, "3")
}

fn node_of_cluster(cluster: &str) -> Draft {
    let node = node("ours", "1", "1Gi").annotated("cluster.x-k8s.io/cluster-namespace", "shop");
    node.annotated("cluster.x-k8s.io/cluster-name", cluster)
}

fn found(world: &World) -> NodeGroups {
    groups(&world.cluster, &world.settings.nodes.cluster_api)
}

fn ids(world: &World) -> Vec<String> {
    found(world).usable.iter().map(|group| group.id.to_string()).collect()
}

#[test]
fn annotations_override_the_infrastructure_template_in_both_api_versions() {
    for reference in
        ["apiVersion: infrastructure.cluster.x-k8s.io/v1beta2", "apiGroup: infrastructure.cluster.x-k8s.io"]
    {
        let template = format!(
            "{{metadata: {{labels: {{node-role.kubernetes.io/gpu: '', team: ml}}}}, spec: {{failureDomain: eu-1b, \
             infrastructureRef: {{{reference}, kind: AWSMachineTemplate, name: big}}, \
             taints: [{{key: gpu, value: old, effect: NoSchedule}}, {{key: boot, effect: NoSchedule, propagation: OnInitialization}}]}}}}"
        );
        let annotations = [
            ("cpu", "4"),
            ("labels", "pool=gpu, a=b"),
            ("taints", "gpu:NoSchedule"),
            ("csi-driver", "ebs=25"),
        ];
        let group = sized("MachineDeployment", "gpu").with_yaml("spec.template", &template);
        let mut world = World::default();
        world.add(
            annotations
                .iter()
                .fold(group, |group, (key, value)| group.annotated(&format!("{CAPACITY}{key}"), value)),
        );
        let status = r#"{"capacity": {"cpu": 8, "memory": "16Gi"}, "nodeInfo": {"architecture": "arm64"}}"#;
        for template in templates(&world.cluster, &world.settings.nodes.cluster_api) {
            world.cluster.set_infrastructure(&template, Some(Ok(serde_json::from_str(status).unwrap())));
        }

        let declared = found(&world).usable.remove(0).declared;
        assert_eq!(json!(declared.capacity), json!({"cpu": "4", "memory": "16Gi"}));
        let labels = json!({
            "a": "b", "pool": "gpu", "kubernetes.io/arch": "arm64", "kubernetes.io/os": "linux",
            "node-role.kubernetes.io/gpu": "", Node::ZONE: "eu-1b",
        });
        assert_eq!(json!(declared.labels), labels);
        assert_eq!(
            (joined(declared.taints, ","), declared.attach_limits["ebs"]),
            ("gpu:NoSchedule,boot:NoSchedule".into(), Some(25))
        );
        assert_eq!(declared.capacity.get(ResourceName::Pods), None);
    }
}

#[test]
fn discovery_skips_owned_machine_sets_and_filters_every_kind_of_group() {
    let mut world = World::default();
    world
        .add(sized("MachineDeployment", "md").with("spec.clusterName", "prod"))
        .add(capi("MachineDeployment", "fixed"))
        .add(node_of_cluster("prod"));
    world
        .add(sized("MachineSet", "owned").owned_by("MachineDeployment", "md"))
        .add(sized("MachineSet", "alone"));
    world.add(sized("MachinePool", "pool").with("metadata.labels.team", "ml"));
    assert_eq!(ids(&world), ["MachineDeployment/shop/md", "MachineSet/shop/alone", "MachinePool/shop/pool"]);
    world.configure(
        "nodes: {clusterApi: {discovery: [{clusterName: prod}, {namespace: shop, labels: {team: ml}}]}}",
    );
    assert_eq!(ids(&world), ["MachineDeployment/shop/md", "MachinePool/shop/pool"]);
}

#[test]
fn nodes_are_matched_by_provider_id_and_failures_are_read_in_both_api_versions() {
    let mut world = World::default();
    let machine = |name| capi("Machine", name).owned_by("MachineSet", "ms");
    world
        .add(sized("MachineDeployment", "md"))
        .add(capi("MachineSet", "ms").owned_by("MachineDeployment", "md"));
    world
        .add(machine("a").with("spec.providerID", "aws:////i-1"))
        .add(machine("b").with("status.failureMessage", "quota"));
    world.add(machine("c").with("status.deprecated.v1beta1.failureMessage", "no capacity")).add(machine("d"));
    world.add(sized("MachinePool", "pool").with("spec.providerIDList", ["azure:///one/0", "azure:///one/1"]));
    for (name, id) in [("n", "aws:///eu-1b/i-1"), ("p", "azure:///one/0"), ("stranger", "azure:///two/1")] {
        world.add(node(name, "1", "1Gi").with("spec.providerID", id));
    }
    let instances = found(&world).usable.into_iter().flat_map(|group| group.instances);
    let states = instances.map(|instance| {
        instance.node.map(|node| node.to_string()).or(instance.failure).unwrap_or("-".into())
    });
    assert_eq!(joined(states, ","), "n,quota,no capacity,-,p,-");
}

#[test]
fn a_broken_group_is_reported_and_does_not_affect_the_others() {
    let mut world = World::default();
    world
        .add(capi("MachineDeployment", "bad").annotated(MAX_SIZE, "ten"))
        .add(sized("MachineDeployment", "good"));
    world
        .add(
            sized("MachineDeployment", "paused")
                .with_yaml("status.v1beta2.conditions", "[{type: Paused, status: 'True'}]"),
        )
        .add(sized("MachinePool", "managed").annotated(MANAGED_BY, "external-autoscaler"))
        .add(sized("MachineSet", "foreign"));
    for name in ["a", "b"] {
        world.add(capi("Machine", name).owned_by("MachineSet", "foreign").with("status.nodeRef.name", name));
    }
    let NodeGroups { usable, broken, .. } = found(&world);
    assert_eq!((usable.len(), broken.len()), (1, 4));
    assert_eq!(broken[0].problem, format!("its annotation {MAX_SIZE}, \"ten\", is not a whole number"));
}

#[test]
fn no_node_is_removed_while_cluster_api_could_delete_another_machine() {
    let machine = |name| capi("Machine", name).owned_by("MachineSet", "ms").with("status.nodeRef.name", name);
    let marked = |by| machine("b").annotated("cluster.x-k8s.io/delete-machine", by);
    for (second, expected) in [
        (machine("b"), ""),
        (marked("plimsoll 2026-01-01T00:00:00Z"), ""),
        (machine("b").with("status.nodeRef.name", "sick"), "b is not Ready"),
        (marked("yes"), "b is marked for deletion"),
        (machine("b").with("status.nodeRef.name", ""), "b has no node"),
        (machine("b").with("status.phase", "Failed"), "b has failed"),
        (
            machine("b").with_yaml("status.conditions", "[{type: HealthCheckSucceeded, status: 'False'}]"),
            "b is unhealthy",
        ),
        (machine("b").owned_by("MachineSet", "next"), "is rolling out"),
        (machine("b").owned_by("MachineSet", "unrelated"), "is creating machines"),
    ] {
        let mut world = World::default();
        world.add(sized("MachineDeployment", "md").with("spec.replicas", 2)).add(node("a", "1", "1Gi"));
        for set in ["ms", "next"] {
            world.add(capi("MachineSet", set).owned_by("MachineDeployment", "md"));
        }
        world
            .add(node("b", "1", "1Gi"))
            .add(node("sick", "1", "1Gi").with("status.conditions.0.status", "False"));
        let group = found(world.add(machine("a")).add(second)).usable.remove(0);
        let rival = group.instances.into_iter().find_map(|instance| instance.goes_first);
        let rollout = group.is_rolling_out.then(|| "is rolling out".into());
        assert_eq!(rollout.or(group.unsettled).or(rival).unwrap_or_default(), expected);

        // From Cluster API 1.9, only another mark ties with plimsoll's.
        world.add(sized("MachineDeployment", "md").with("status.v1beta2", json!({})));
        let has_rival =
            found(&world).usable[0].instances.iter().any(|instance| instance.goes_first.is_some());
        assert_eq!(has_rival, expected == "b is marked for deletion");
    }
}

#[test]
fn an_invalid_scale_down_option_blocks_only_scale_down() {
    let option = |name: &str| format!("cluster.x-k8s.io/autoscaling-options-scaledown{name}");
    let mut world = World::default();
    world.add(sized("MachineSet", "a").annotated(&option("utilizationthreshold"), "0.7"));
    world.add(sized("MachineSet", "b").annotated(&option("unneededtime"), "long"));
    let groups = found(&world).usable;
    assert_eq!((groups[0].options.utilization_threshold, &groups[0].unsettled), (Some(0.7), &None));
    assert!(groups[1].unsettled.as_ref().unwrap().ends_with("unneededtime, \"long\", is not a duration"));
}

#[test]
fn only_the_groups_of_the_nodes_own_cluster_are_used() {
    let mut world = World::default();
    for cluster in ["prod", "staging"] {
        world.add(sized("MachineSet", cluster).with("spec.clusterName", cluster));
    }
    assert!(found(&world).broken[0].problem.ends_with("discovery to [{namespace: shop, clusterName: prod}]"));
    for (filter, expected) in
        [("namespace: shop", &[][..]), ("clusterName: staging", &["MachineSet/shop/staging"])]
    {
        assert_eq!(
            ids(world.configure(&format!("nodes: {{clusterApi: {{discovery: [{{{filter}}}]}}}}"))),
            expected
        );
    }
    world.add(node_of_cluster("prod"));
    assert!(found(&world).broken[0].is_of_another_cluster);
    assert_eq!(ids(world.configure("")), ["MachineSet/shop/prod"]);
}

#[test]
fn a_node_with_another_provider_id_is_not_matched_by_its_name() {
    let machine =
        capi("Machine", "m").owned_by("MachineSet", "ms").with("spec.providerID", "aws:///z/i-theirs");
    for (provider_id, is_matched) in [("aws:///z/i-ours", false), ("", true)] {
        let mut world = World::default();
        world.add(sized("MachineSet", "ms")).add(machine.clone().with("status.nodeRef.name", "ip-10"));
        world.add(node("ip-10", "1", "1Gi").with("spec.providerID", provider_id));
        assert_eq!(found(&world).usable[0].instances[0].node.is_some(), is_matched);
    }
}

#[test]
fn a_pool_shrinks_only_if_it_is_known_to_delete_the_marked_machine() {
    for (kind, opted_in, is_anonymous) in
        [("AzureMachinePool", "", false), ("OCIMachinePool", "", true), ("OCIMachinePool", "true", false)]
    {
        let pool = sized("MachinePool", "p").with("spec.template.spec.infrastructureRef.kind", kind);
        let mut world = World::default();
        world.add(pool.annotated("plimsoll.dev/deletes-marked-machine", opted_in));
        world.add(capi("Machine", "m").owned_by("MachinePool", "p"));
        assert_eq!(found(&world).usable[0].instances[0].is_anonymous, is_anonymous);
    }
}

#[test]
fn a_paused_rollout_or_a_maximum_of_zero_stops_a_group_from_shrinking() {
    for group in [
        sized("MachineDeployment", "md").with("spec.paused", true),
        capi("MachineSet", "off").annotated(MAX_SIZE, "0"),
    ] {
        assert!(found(World::default().add(group)).usable[0].cannot_shrink.is_some());
    }
}
