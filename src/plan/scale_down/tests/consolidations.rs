//! Replacing nodes by cheaper ones.

use super::*;
use crate::model::Declared;

/// Two busy nodes that cost 1 each, and an empty group of the same nodes at `price`.
pub(super) fn with_cheaper_group(price: &str, rules: &str) -> Rig {
    let mut rig = Rig::new(&["a", "b"], &format!("consolidate: true, delayAfterAdd: 0s, {rules}"));
    rig.app("web", "3", &["a", "b"]);
    rig.group.prices.annotated = Some("1".into());
    let capacity = serde_json::from_value(json!({"cpu": 4, "memory": "16Gi"})).unwrap();
    let mut cheap = NodeGroup {
        id: "cheap".into(),
        max: 9,
        declared: Declared { capacity, ..Default::default() },
        ..Default::default()
    };
    cheap.prices.annotated = Some(price.into());
    rig.other_groups.push(cheap);
    rig
}

impl Rig {
    /// The size of the cheaper group after a few passes.
    pub(super) fn ordered(&mut self) -> u32 {
        (0..3).for_each(|_| drop(self.pass()));
        self.other_groups[0].target
    }

    fn deliver(&mut self) {
        for name in (0..self.other_groups[0].target).map(|at| format!("new-{at}")) {
            self.world.add(member(&name).with("metadata.creationTimestamp", self.world.now));
            let name = Name::from(name);
            self.other_groups[0].instances.push(Instance {
                id: name.clone(),
                node: Some(name),
                ..Default::default()
            });
        }
    }
}

#[test]
fn busy_nodes_are_drained_only_once_their_cheaper_successors_are_ready() {
    let mut rig = with_cheaper_group("0.4", "");
    assert_eq!(rig.ordered(), 2);
    assert!(rig.message("a").contains("waits for the new nodes"), "{}", rig.message("a"));
    rig.change_leader();
    assert_eq!((rig.ordered(), rig.is_tainted("a") || rig.is_tainted("b")), (2, false));
    rig.deliver();
    assert_eq!((rig.ordered(), rig.evictions().len()), (2, 1));
    assert!(rig.removed.is_empty(), "a new node went: {:?}", rig.removed);
}

#[test]
fn nothing_is_bought_for_a_small_saving_under_dry_run_or_before_the_order_is_saved() {
    assert_eq!(with_cheaper_group("0.96", "").ordered(), 0);
    assert_eq!(with_cheaper_group("0.4", "").configure("consolidate: true", "dryRun: true").ordered(), 0);
    assert_eq!(with_cheaper_group("0.4", "consolidation: {maxNewNodes: 1}").ordered(), 1);
    let mut rig = with_cheaper_group("0.4", "");
    rig.can_save = false;
    assert_eq!(rig.ordered(), 0);
}

#[test]
fn a_saving_has_to_last_for_the_unneeded_time() {
    for (later_price, expected) in [("0.4", 2), ("1.1", 0)] {
        let mut rig = with_cheaper_group("0.4", "unneededTime: 10m");
        assert_eq!(rig.ordered(), 0);
        rig.other_groups[0].prices.annotated = Some(later_price.into());
        rig.world.advance("11m");
        assert_eq!(rig.ordered(), expected);
    }
}

#[test]
fn the_order_is_balanced_over_similar_groups() {
    let mut rig = with_cheaper_group("0.4", "");
    rig.other_groups.push(NodeGroup { id: "twin".into(), ..rig.other_groups[0].clone() });
    assert_eq!((rig.ordered(), rig.other_groups[1].target), (1, 1));
}

#[test]
fn outside_the_windows_nothing_is_bought_and_an_empty_node_still_goes() {
    let mut rig = with_cheaper_group("0.4", "");
    let [start, end] = [2, 3]
        .map(|hours| (rig.world.now + jiff::SignedDuration::from_hours(hours)).strftime("%H:%M").to_string());
    rig.configure("consolidate: true", &format!("updater: {{windows: [{{from: '{start}', to: '{end}'}}]}}"));
    rig.world.deployment_of("web", 1, &small());
    rig.remove_pod("web-0");
    assert_eq!((rig.ordered(), rig.message("b").contains("updater.windows")), (0, true));
    assert_eq!(rig.removed, ["a"]);
}

#[test]
fn after_a_stock_out_the_next_cheapest_group_is_tried() {
    let mut rig = with_cheaper_group("0.4", "");
    let mut dearer = NodeGroup { id: "dearer".into(), ..rig.other_groups[0].clone() };
    dearer.prices.annotated = Some("0.7".into());
    rig.other_groups.push(dearer);
    assert_eq!((rig.ordered(), rig.other_groups[1].target), (2, 0));
    rig.world.advance("16m");
    assert_eq!((rig.ordered(), rig.other_groups[1].target), (0, 0), "the order is withdrawn");
    rig.world.advance("6m");
    assert_eq!((rig.ordered(), rig.other_groups[1].target), (0, 2));
}

#[test]
fn an_old_node_that_has_to_stay_does_not_keep_the_other_old_nodes() {
    let mut rig = with_cheaper_group("0.4", "");
    assert_eq!(rig.ordered(), 2);
    rig.world.add(member("a").annotated(candidates::DISABLED, "true"));
    rig.deliver();
    rig.ordered();
    assert_eq!(rig.evictions(), ["web-1"]);
}

#[test]
fn without_consolidation_the_nodes_that_save_most_go_first() {
    let mut rig = with_cheaper_group("0.4", "");
    rig.configure("unneededTime: 10m, delayAfterAdd: 0s", "");
    rig.other_groups[0].target = 2;
    rig.deliver();
    rig.app("web", "1", &["a", "b"]).app("api", "900m", &["new-0", "new-1"]);
    let marked = |pass: Pass| {
        Vec::from_iter(pass.marks.iter().filter(|it| it.1.is_some()).map(|it| it.0.name.to_string()))
    };
    let first = marked(rig.pass());
    assert!(first.len() == 3 && first[..2] == ["a", "b"], "{first:?}");
}

#[test]
fn a_cheap_node_waits_untainted_while_a_dearer_node_can_be_drained() {
    let mut rig = with_cheaper_group("0.4", "");
    rig.configure("unneededTime: 10m, delayAfterAdd: 0s", "");
    rig.other_groups[0].target = 2;
    rig.deliver();
    // The pods of `a` and `new-0` fit on the two busy nodes if they are packed, but not if they are spread.
    rig.app("web", "1200m", &["a", "b"]).app("db", "1600m", &["b"]).app("cache", "2100m", &["new-1"]);
    rig.app("api", "950m", &["new-0", "new-0"]);
    let pass = rig.pass();
    assert!(pass.verdicts["new-0"].further_delays == [RemovalDelay::BetterNodesFirst]);
    assert_eq!(Vec::from_iter(pass.marks.iter().map(|it| &*it.0.name)), ["a"]);
}

#[test]
fn no_node_is_bought_for_pods_that_may_not_move() {
    let mut rig = with_cheaper_group("0.4", "");
    rig.world.add(pdb("web", 0, 2));
    assert_eq!(rig.ordered(), 0);
    assert!(rig.message("a").contains("cannot move pod shop/web-0: the PodDisruptionBudget web"));
}

#[test]
fn a_resize_that_cannot_happen_holds_up_no_consolidation_for_ever() {
    let with_resize_due = || {
        let mut rig = with_cheaper_group("0.4", "");
        rig.app("db", "500m", &["b", "b"])
            .world
            .add(vpa("db").mode("Recreate").recommends("app", "100m", "1Gi"));
        rig
    };
    let mut rig = with_resize_due();
    rig.world.add(pdb("db", 0, 2));
    assert_eq!(rig.ordered(), 1, "only the node of the pods under the budget stays");

    let mut rig = with_resize_due();
    assert_eq!(rig.ordered(), 0);
    rig.world.advance("61m");
    assert_eq!(rig.ordered(), 0, "the drains have a wait of their own");
    rig.world.advance("31m");
    assert_eq!(rig.ordered(), 2, "{}", rig.message("a"));
}

#[test]
fn an_estimate_is_never_weighed_against_a_real_price() {
    let mut rig = with_cheaper_group("", "");
    rig.other_groups[0].prices.annotated = None;
    assert_eq!(rig.ordered(), 0);
    let mut unpriced = with_cheaper_group("0.01", "");
    unpriced.group.prices.annotated = None;
    assert!(unpriced.message("a").ends_with("its estimated price with real prices; give it a price"));
    rig.group.prices.annotated = None;
    rig.world.add(member("a").annotated("plimsoll.dev/hourly-price", "30"));
    rig.world.advance("1h");
    assert_eq!(rig.ordered(), 0);
}
