//! Which groups grow, and by how much.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[test]
fn orders_exactly_the_nodes_that_the_pods_need_after_using_what_exists() {
    let mut rig = Rig::new([group("small", small())]);
    rig.world.add(node("a", "2", "4Gi"));
    assert_eq!(rig.pending(6, pod("").requests("1500m", "1Gi")).growth(), ["small 0->3"]);
    assert_eq!(rig.pending(1, pod("").requests("1500m", "1Gi")).growth(), NOTHING);
    assert_eq!(rig.pending(1, pod("").requests("1500m", "1Gi")).growth(), ["small 3->4"]);
}

#[test]
fn pods_with_few_choices_go_first_and_the_rest_fill_their_gaps() {
    let gpu = node("", "8", "32Gi").with("status.allocatable.nvidia/gpu", 1);
    let mut rig =
        Rig::new([group("gpu", gpu), group("large", node("", "64", "256Gi")), group("small", small())]);
    rig.pending(1, pod("").requests("4", "1Gi").with("spec.containers.0.resources.requests.nvidia/gpu", 1));
    assert_eq!(rig.pending(3, pod("").requests("3", "12Gi")).growth(), ["gpu 0->1", "small 0->2"]);
}

#[test]
fn each_expander_picks_its_group_and_the_next_expander_breaks_ties() {
    for (settings, expected) in [
        ("expanders: [least-waste]", vec!["snug 0->2", "small 0->1"]),
        ("expanders: [least-nodes]", vec!["large 0->1"]),
        ("expanders: [most-pods, least-waste]", vec!["small 0->2"]),
        ("priorities: {50: ['^l', '^sm'], 10: ['.*']}", vec!["small 0->2"]),
        ("priorities: {-5: ['^l\\w+']}", vec!["large 0->1"]),
    ] {
        let snug = NodeGroup { max: 2, ..group("snug", node("", "2", "4200Mi")) };
        let mut rig = Rig::new([group("large", node("", "64", "256Gi")), snug, group("small", small())]);
        rig.world.configure(&format!("nodes: {{{settings}}}"));
        assert_eq!(rig.pending(4, pod("").requests("2", "4Gi")).growth(), expected, "{settings}");
    }
}

#[test]
fn upstreams_priority_config_map_is_read_and_a_faulty_one_is_reported() {
    for (text, expected, notices) in [("10:\n  - .*\n50:\n  - large", "large", 0), ("50: ['*']", "small", 1)]
    {
        let mut rig = Rig::new([group("large", node("", "64", "256Gi")), group("small", small())]);
        let map = object("v1", "ConfigMap", "cluster-autoscaler-priority-expander")
            .with("metadata.namespace", "kube-system");
        let json = map.with("data.priorities", text).0.to_string();
        rig.world.cluster.apply(Kind::Priorities, Kind::Priorities.decode(&json).unwrap());
        let plan = rig.pending(1, pod("").requests("3", "1Gi")).pass();
        assert_eq!((&*plan.scale_ups[0].group, plan.notices.len()), (expected, notices));
    }
}

#[test]
fn similar_groups_are_balanced_and_others_are_not() {
    let zones = ["a", "b"].map(|zone| group(zone, small().in_zone(zone)));
    let mut rig = Rig::new(zones.into_iter().chain([group("spot", small().labelled("capacity", "spot"))]));
    rig.join("a1", small().in_zone("a")).fill("a1").pending(5, pod("").requests("3", "1Gi"));
    assert_eq!(rig.growth(), ["a 1->3", "b 0->3"]);
    rig.world.configure("nodes: {balanceSimilarGroups: false}");
    assert_eq!(rig.pending(2, pod("").requests("3", "1Gi")).growth(), ["a 3->5"]);
}

#[test]
fn a_zone_spread_grows_only_the_empty_zone_and_resolves_at_once() {
    let eight_cores = |zone| node("", "8", "32Gi").in_zone(zone);
    let mut rig = Rig::new(["b", "c", "a"].map(|zone| group(zone, eight_cores(zone))));
    let web = pod("").requests("200m", "1Mi").spread(Node::ZONE);
    for zone in ["b", "c"] {
        rig.world.add(node(zone, "20", "32Gi").in_zone(zone));
        (0..100).for_each(|at| _ = rig.world.add(web.clone().named(&format!("{zone}{at}")).running_on(zone)));
    }
    assert_eq!(rig.pending(100, web.clone()).growth(), ["a 0->3"]);
    assert_eq!(rig.pending(180, web).growth(), ["b 0->2", "c 0->2", "a 3->4"]);
}

#[test]
fn anti_affinity_orders_small_nodes_and_pods_with_affinity_share_them() {
    let mut rig = Rig::new([group("large", node("", "12", "12Gi")), group("small", node("", "5", "16Gi"))]);
    rig.pending(
        3,
        pod("").requests("1", "1Gi").with_term("podAffinity", "db", Node::HOSTNAME).with("spec.priority", 5),
    );
    rig.pending(
        3,
        pod("").requests("4", "4Gi").labelled("app", "db").with_term("podAntiAffinity", "db", Node::HOSTNAME),
    );
    assert_eq!(rig.growth(), ["small 0->3"]);
    assert!(rig.pass().answers.iter().all(|(_, answer)| answer.label() == "AwaitsNode"));
}

#[test]
fn a_minimum_is_reported_or_enforced_within_the_clusters_totals() {
    let mut rig = Rig::new([NodeGroup { min: 5, ..group("small", small()) }]);
    assert!(matches!(rig.pass().notices[..], [Notice::BelowMinimum { min: 5, .. }]));
    rig.world.configure("nodes: {enforceMinSize: true, maxNodesTotal: 4}").add(node("other", "1", "1Gi"));
    assert_eq!(rig.growth(), ["small 0->3"]);
}

#[test]
fn expendable_pods_are_preempted_and_nominated_pods_keep_their_room() {
    let mut rig = Rig::new([group("small", small())]);
    rig.world
        .add(small().named("a"))
        .add(pod("filler").requests("4", "1Gi").with("spec.priority", -11).running_on("a"));
    assert_eq!(rig.pending(1, pod("").requests("3", "1Gi")).growth(), NOTHING);
    assert_eq!(
        rig.pending(1, pod("").requests("3", "1Gi").with("status.nominatedNodeName", "a")).growth(),
        ["small 0->1"]
    );
    assert_eq!(
        rig.pending(1, pod("").requests("3", "1Gi").with("status.nominatedNodeName", "gone")).growth(),
        ["small 1->2"]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn whatever_is_planned_the_next_pass_orders_nothing_and_every_pod_has_an_answer(
        groups in prop::collection::vec((1..5_u32, 0..3_usize, 1..8_u32), 1..5),
        pods in prop::collection::vec((1..40_u32, 1..8_u32, 0..6), 1..6),
        expander in prop::sample::select(&["least-waste", "most-pods", "least-nodes", "random"]),
        most_nodes in 0..12,
    ) {
        let groups = groups.into_iter().enumerate().map(|(at, (size, zone, max))| {
            let like = node("", &(2 * size).to_string(), "16Gi").in_zone(["a", "b", "c"][zone]);
            NodeGroup { max, ..group(&format!("g{at}"), like) }
        });
        let mut rig = Rig::new(groups);
        rig.world.configure(&format!("nodes: {{expanders: [{expander}], maxNodesTotal: {most_nodes}}}"));
        for (tenths, count, rule) in pods {
            let template = pod("").requests(&format!("{tenths}00m"), "1Gi");
            rig.pending(count, match rule {
                0 => template.spread(Node::ZONE),
                1 => template.spread(Node::HOSTNAME),
                2 => template.labelled("app", "db").with_term("podAntiAffinity", "db", Node::HOSTNAME),
                3 => template.with_yaml("spec.nodeSelector", &format!("{{{}: a}}", Node::ZONE)),
                _ => template,
            });
        }
        rig.growth();
        prop_assert_eq!(rig.pass().answers.len(), rig.world.cluster.pods().count());
    }
}

#[test]
fn no_zone_is_opened_that_a_spreading_pod_could_never_use() {
    let mut rig = Rig::new([
        group("a", node("", "8", "16Gi").in_zone("a")),
        group("b", node("", "2", "2Gi").in_zone("b")),
    ]);
    rig.pending(2, pod("").requests("4", "1Gi").spread(Node::ZONE)).pending(1, pod("").requests("2", "1Gi"));
    assert_eq!(rig.growth(), ["a 0->2"]);
}
