use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn size(cores: i64, gibibytes: i64, pods: i64) -> Size {
    Size([cores * 1000, gibibytes << 30, pods, 0, 0, 0])
}

fn offer(cores: i64, gibibytes: i64, price: f64) -> Offer {
    let room = size(cores, gibibytes, 110);
    Offer { room, allocatable: room, price: Price::rounded(price), available: 100 }
}

fn kind(cores: i64, gibibytes: i64) -> PodKind {
    PodKind {
        size: size(cores, gibibytes, 1),
        max_per_node: u16::MAX,
        suits: [true; 64].into(),
        is_placeholder: false,
    }
}

/// Each node is the index of its offer, with the kind of each of its pods.
fn fleet(kinds: &[PodKind], offers: &[Offer], nodes: &[(usize, &[usize])]) -> Fleet {
    let node = |(at, (offer, pods)): (usize, &(usize, &[usize]))| {
        let mut bin = Bin { column: offers.len() + at, ..Bin::bought(offers, *offer, kinds.len()) };
        pods.iter().for_each(|kind| bin.add(kinds, *kind));
        FleetNode { bin, price: offers[*offer].price, group: *offer, pods: pods.to_vec(), may_go: true }
    };
    let nodes = nodes.iter().enumerate().map(node).collect();
    Fleet { kinds: kinds.into(), offers: offers.into(), nodes, removable: vec![100; offers.len()] }
}

const RULES: SwapRules = SwapRules { min_saving: 0.05, max_removed: 30, max_bought: 10, effort: 1_000_000 };

/// How many nodes go, and the offers that are bought.
fn swap(fleet: &Fleet, rules: SwapRules) -> Option<(usize, Vec<usize>)> {
    fleet.cheapest_swap(rules).map(|swap| (swap.removed.len(), swap.bought))
}

#[test]
fn pods_of_opposite_shapes_share_a_node_instead_of_each_getting_a_node_of_its_own_shape() {
    let offers = [offer(4, 4, 0.17), offer(4, 32, 0.25), offer(4, 16, 0.19)];
    let mix = Mix { kinds: &[kind(3, 1), kind(1, 15)], offers: &offers, max_nodes: 100 };
    assert_eq!(Vec::from_iter(mix.cheapest(&[0, 0, 1, 1]).iter().map(|load| load.offer)), [2, 2]);
}

#[test]
fn one_node_is_replaced_by_two_and_several_by_several() {
    let (kinds, offers) = ([kind(3, 1)], [offer(16, 64, 0.8), offer(4, 16, 0.2), offer(6, 16, 0.45)]);
    assert_eq!(swap(&fleet(&kinds, &offers, &[(0, &[0, 0])]), RULES), Some((1, vec![1, 1])));
    let (kinds, offers) = ([kind(2, 1)], [offer(4, 32, 0.3), offer(6, 8, 0.35)]);
    assert_eq!(swap(&fleet(&kinds, &offers, &[(0, &[0, 0][..]); 3]), RULES), Some((3, vec![1, 1])));
}

#[test]
fn a_swap_keeps_to_the_least_saving_the_budgets_and_the_nodes_that_may_go() {
    let full = |price| fleet(&[kind(4, 1)], &[offer(4, 16, 1.0), offer(4, 16, price)], &[(0, &[0][..]); 3]);
    assert_eq!(swap(&full(0.96), RULES), None);
    assert_eq!(swap(&full(0.94), RULES), Some((3, vec![1; 3])));
    assert_eq!(swap(&full(0.5), SwapRules { max_removed: 2, ..RULES }), Some((2, vec![1; 2])));
    assert_eq!(swap(&full(0.5), SwapRules { max_bought: 1, ..RULES }), Some((1, vec![1])));
    assert_eq!(swap(&Fleet { removable: vec![1, 0], ..full(0.5) }, RULES), Some((1, vec![1])));
    let mut pinned = full(0.5);
    pinned.nodes.iter_mut().for_each(|node| node.may_go = false);
    assert_eq!(swap(&pinned, RULES), None);
}

fn offers() -> impl Strategy<Value = Vec<Offer>> {
    let one = (2..17_i64, 2..65_i64, 1..100_u32)
        .prop_map(|(cores, memory, cents)| offer(cores, memory, f64::from(cents) / 100.0));
    prop::collection::vec(one, 1..4)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn the_bound_is_the_cheapest_of_all_sets_of_nodes(offers in offers(), cores in 0..24_i64, memory in 0..24_i64) {
        let (demand, mut sets) = (size(cores, memory, 0), vec![(Size::default(), Price::ZERO)]);
        for offer in &offers {
            let more = |(room, price): (Size, Price)| (0..=12).map(move |count| (room + offer.room.times(count), price + offer.price.times(count as f64)));
            sets = sets.into_iter().flat_map(more).collect();
        }
        let cheapest = sets.into_iter().filter(|(room, _)| room.holds(&demand)).map(|(_, price)| price).min();
        prop_assert_eq!(Some(cheapest_room(&offers, demand)), cheapest);
    }

    #[test]
    fn a_mix_places_each_pod_that_can_be_placed_once_and_overfills_no_node(
        offers in offers(),
        kinds in prop::collection::vec((1..6_i64, 1..20_i64, 1..4_u16, any::<[bool; 3]>()), 4),
        queue in prop::collection::vec(0..4_usize, 0..40),
    ) {
        let kinds = Vec::from_iter(kinds.into_iter().map(|(cores, memory, max_per_node, suits)| {
            PodKind { max_per_node, suits: suits.into(), ..kind(cores, memory) }
        }));
        let loads = Mix { kinds: &kinds, offers: &offers, max_nodes: 100 }.cheapest(&queue);
        let count = |pods: &[usize], kind| pods.iter().filter(|it| **it == kind).count();
        for (at, PodKind { size, max_per_node, suits, .. }) in kinds.iter().enumerate() {
            let has_an_offer = offers.iter().zip(&**suits).any(|(offer, suits)| *suits && offer.room.holds(size));
            let placed: usize = loads.iter().map(|load| count(&load.pods, at)).sum();
            prop_assert_eq!(placed, count(&queue, at) * usize::from(has_an_offer));
            let most = |load: &Load| usize::from(*max_per_node) * usize::from(suits[load.offer]);
            prop_assert!(loads.iter().all(|load| count(&load.pods, at) <= most(load)));
        }
        prop_assert!(loads.iter().all(|load| offers[load.offer].room.holds(&load.pods.iter().map(|it| kinds[*it].size).sum())));
    }
}
