//! Where a group's price comes from, and what is bought at that price.

use super::*;
use crate::model::{Price, PriceRange};

fn priced(id: &str, like: Draft, price: &str) -> NodeGroup {
    let mut group = group(id, like);
    group.prices.annotated = Some(price.into());
    group
}

fn price_of(group: NodeGroup, prices: &str) -> (f64, &'static str) {
    let mut rig = Rig::new([group]);
    rig.world.configure(&format!("nodes: {{prices: {{{prices}}}}}"));
    let price = rig.pass().offers[0].price;
    (price.range.highest.get(), price.source.label())
}

#[test]
fn a_price_comes_from_the_annotation_then_the_settings_then_the_provider_and_last_an_estimate() {
    let from = |price: f64| Some(PriceRange::from(Price::rounded(price)));
    let mut mixed = priced("g", small(), " 0.1\n");
    mixed.prices.types = [("a".into(), from(0.3)), ("b".into(), from(0.4))].into();
    assert_eq!(price_of(mixed.clone(), "groups: {g: 0.2}"), (0.1, "Annotation"));
    mixed.prices.annotated = None;
    assert_eq!(price_of(mixed.clone(), "groups: {g: 0.2}"), (0.2, "Settings"));
    assert_eq!(price_of(mixed.clone(), ""), (0.4, "Provider"), "the dearest type counts");
    assert_eq!(price_of(mixed.clone(), "instanceTypes: {a: 0.5}").0, 0.5);

    mixed.prices.types.insert("c".into(), None);
    assert_eq!(price_of(mixed.clone(), "estimate: {core: 1, gibibyte: 0.5}"), (12.0, "Estimate"));
}

#[test]
fn an_annotation_that_is_no_price_is_reported_and_never_counts_as_zero() {
    for text in ["$0.19", "0,19", "-1", "NaN", ""] {
        let mut rig =
            Rig::new([priced("odd", node("", "64", "256Gi"), text), priced("small", small(), "0.2")]);
        let plan = rig.pending(1, pod("").requests("1", "1Gi")).pass();
        assert_eq!(&*plan.scale_ups[0].group, "small", "{text}");
        assert!(
            plan.notices
                .iter()
                .any(|it| it.to_string().contains("group odd") && it.to_string().contains("not a price")),
            "{text}"
        );
    }
}

#[test]
fn the_cheapest_mix_of_groups_is_bought_and_not_one_group_for_all_pods() {
    let groups = [
        ("compute", "16", "32Gi", "0.68"),
        ("memory", "4", "96Gi", "0.35"),
        ("general", "16", "64Gi", "1.2"),
    ];
    let mut rig = Rig::new(groups.map(|(id, cpu, memory, price)| priced(id, node("", cpu, memory), price)));
    rig.pending(6, pod("").requests("5", "4Gi")).pending(2, pod("").requests("1", "40Gi"));
    let mut growth = rig.growth();
    growth.sort();
    assert_eq!(growth, ["compute 0->2", "memory 0->1"]);
}

#[test]
fn pods_that_cannot_share_a_node_get_small_nodes() {
    let mut rig = Rig::new([priced("large", node("", "16", "64Gi"), "0.6"), priced("small", small(), "0.2")]);
    for ordinal in 0..5 {
        let member =
            pod("").requests("3", "1Gi").labelled("app", "db").labelled("ordinal", &ordinal.to_string());
        rig.pending(1, member.with_term("podAntiAffinity", "db", Node::HOSTNAME));
    }
    assert_eq!(rig.growth(), ["small 0->5"]);
}

#[test]
fn a_higher_priority_wins_over_a_lower_price() {
    for (priorities, expected) in [("{}", "cheap 0->1"), ("{9: [dear], 1: [cheap]}", "dear 0->1")] {
        let mut rig =
            Rig::new([priced("dear", small(), "0.9"), priced("cheap", node("", "16", "64Gi"), "0.1")]);
        rig.world.configure(&format!("nodes: {{priorities: {priorities}}}"));
        assert_eq!(rig.pending(1, pod("").requests("3", "1Gi")).growth(), [expected]);
    }
}
