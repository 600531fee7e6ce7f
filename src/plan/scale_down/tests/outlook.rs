//! The forecast keeps to the limits that the daemon keeps to.

use super::*;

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
fn pods_that_may_not_share_a_node_keep_their_nodes() {
    let mut rig = Rig::new(&["a", "b", "c", "d"], "");
    rig.group.prices.annotated = Some("1".into());
    let term = json!({"topologyKey": Node::HOSTNAME, "labelSelector": {"matchLabels": {"app": "db"}}});
    let apart =
        small().with("spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution", [term]);
    rig.app_of("db", apart, &["a", "b", "c"]);
    assert_eq!(rig.outlook(), (3, 3.0));
}
