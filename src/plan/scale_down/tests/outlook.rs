//! The forecast keeps to the limits that the daemon keeps to.

use super::{consolidations::with_cheaper_group, *};

impl Rig {
    /// How many nodes are left in the end, and what they cost.
    pub(super) fn outlook(&self) -> (usize, f64) {
        let World { cluster, settings, now, .. } = &self.world;
        let after = Outlook::of(cluster, settings, &self.listing().groups, &[], false, *now).after();
        (after.nodes, after.cost.get())
    }
}

/// The pods of these four nodes would fit on one node.
fn idle_nodes(price: &str, rules: &str) -> Rig {
    let mut rig = Rig::new(&["a", "b", "c", "d"], rules);
    rig.app("web", "500m", &["a", "b", "c", "d"]);
    rig.group.prices.annotated = Some(price.into());
    rig
}

#[test]
fn the_minimums_of_the_group_and_of_the_cluster_hold() {
    assert_eq!(idle_nodes("1", "").outlook(), (1, 1.0));
    assert_eq!(idle_nodes("1", "minCoresTotal: 12").outlook(), (3, 3.0));
    let mut rig = idle_nodes("1", "");
    rig.group.min = 2;
    assert_eq!(rig.outlook(), (2, 2.0));
}

#[test]
fn a_long_plan_for_small_pods_leaves_room_to_spare() {
    for (count, pods_each, cpu, left) in [(4, 4, "250m", 1), (16, 4, "250m", 5), (16, 1, "2", 8)] {
        let names = Vec::from_iter((0..count).map(|at| format!("n{at}")));
        let names = Vec::from_iter(names.iter().map(String::as_str));
        let mut rig = Rig::new(&names, "");
        rig.app("web", cpu, &names.repeat(pods_each));
        assert_eq!(rig.outlook().0, left);
    }
}

#[test]
fn a_node_that_costs_nothing_goes_too() {
    assert_eq!(idle_nodes("0", "").outlook(), (1, 0.0));
}

#[test]
fn pending_pods_get_nodes_up_to_the_maximum_of_the_group() {
    for (max, expected) in [(20, 7), (5, 5)] {
        let mut rig = Rig::new(&["a"], "");
        (rig.group.max, rig.group.prices.annotated) = (max, Some("1".into()));
        rig.app("big", "3", &["a"]);
        (0..6)
            .for_each(|at| _ = rig.world.add(pod(&format!("new-{at}")).requests("3", "1Gi").unschedulable()));
        assert_eq!(rig.outlook(), (expected, expected as f64));
    }
}

#[test]
fn pending_pods_get_the_nodes_that_scale_up_would_buy_whatever_they_cost() {
    let with_pending_pods = |cheap_price: Option<&str>, settings: &str, max: u32| {
        let mut rig = with_cheaper_group("", "");
        (rig.other_groups[0].prices.annotated, rig.group.max) = (cheap_price.map(Into::into), max);
        rig.world.configure(&format!("nodes: {{clusterApi: {{enabled: true}}, {settings}}}"));
        rig.world.add(pdb("web", 0, 2));
        for name in ["new-0", "new-1"] {
            rig.world.add(pod(name).requests("3", "1Gi").owned_by("Job", "batch").unschedulable());
        }
        rig.outlook()
    };
    assert_eq!(with_pending_pods(Some("0.25"), "", 9), (4, 2.5));
    assert_eq!(with_pending_pods(Some("0.25"), "priorities: {50: [g]}", 9), (4, 4.0));
    assert_eq!(with_pending_pods(Some("0.25"), "priorities: {50: [g]}", 3), (4, 3.25));
    assert_eq!(with_pending_pods(None, "prices: {estimate: {core: 0.5, gibibyte: 0.125}}", 2), (4, 10.0));
}

#[test]
fn a_node_at_an_estimated_price_is_not_swapped_for_one_at_a_real_price() {
    let mut rig = with_cheaper_group("0.01", "");
    assert_eq!(rig.outlook(), (2, 0.02));
    rig.group.prices.annotated = None;
    assert!(rig.outlook().1 > 0.3);
}

#[test]
fn a_pod_that_a_budget_never_lets_go_keeps_its_size() {
    for (allowed, nodes) in [(1, 1), (0, 2)] {
        let mut rig = Rig::new(&["a", "b"], "");
        rig.app("db", "1500m", &["a", "a"]).app("web", "1500m", &["b"]);
        rig.world.add(vpa("db").mode("Recreate").recommends("app", "500m", "1Gi")).add(pdb("db", allowed, 2));
        assert_eq!(rig.outlook().0, nodes);
    }
}

#[test]
fn an_hpas_minimum_is_not_blamed_if_another_metric_may_need_the_replicas() {
    let cpu = json!({"resource": {"name": "cpu", "target": {"averageUtilization": 80}}});
    for (scaled_on, blamed) in [(json!([cpu]), 1), (json!([cpu, {"external": {}}]), 0)] {
        let mut rig = idle_nodes("1", "");
        let target = json!({"kind": "Deployment", "name": "web"});
        let spec =
            json!({"scaleTargetRef": target, "minReplicas": 4, "maxReplicas": 9, "metrics": scaled_on});
        rig.world.add(object("autoscaling/v2", "HorizontalPodAutoscaler", "web").with("spec", spec));
        let World { cluster, settings, now, .. } = &rig.world;
        let sample = |pod: &Arc<Pod>| {
            let metadata = json!({"namespace": "shop", "name": pod.key.name});
            let containers = json!([{"name": "app", "usage": {"cpu": "10m"}}]);
            serde_json::from_value(json!({"metadata": metadata, "timestamp": now, "containers": containers}))
                .unwrap()
        };
        let usage = Vec::from_iter(cluster.pods().map(sample));
        assert_eq!(
            Outlook::of(cluster, settings, &rig.listing().groups, &usage, false, *now).obstacles.len(),
            blamed
        );
    }
}

#[test]
fn pods_that_may_not_share_a_node_keep_their_nodes() {
    let mut rig = Rig::new(&["a", "b", "c", "d"], "");
    rig.group.prices.annotated = Some("1".into());
    let term = json!({"topologyKey": Node::HOSTNAME, "labelSelector": {"matchLabels": {"app": "db"}}});
    let apart =
        small().with("spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution", [term]);
    rig.app_of("db", apart, &["a", "b", "c"]);
    assert_eq!(rig.outlook(), (3, 3.0));
}
