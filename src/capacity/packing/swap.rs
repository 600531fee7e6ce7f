//! Searches for nodes to remove and nodes to buy, so that the same pods run for less.
//!
//! A swap is a count for each class of alike nodes and for each offer. From the empty swap, the search takes the step
//! that saves the most, as long as the scheduler would still find room for every pod of the removed nodes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    iter,
};

use super::{
    Fleet, Size,
    bound::FractionalPrice,
    scheduler::{Bin, schedule},
};
use crate::model::Price;

#[derive(Clone, Default)]
pub struct Swap {
    /// Indexes into `Fleet::nodes`, in the order in which to drain them.
    pub removed: Vec<usize>,
    /// The offer of each new node.
    pub bought: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct SwapRules {
    /// The share of a removed node's price that must be saved, to pay for moving its pods.
    pub min_saving: f64,
    pub max_removed: usize,
    pub max_bought: usize,
    /// Bounds the search, in checks of a pod against a node.
    pub effort: usize,
}

/// A class of nodes to remove from, or an offer to buy from.
struct Lever {
    group: usize,
    /// The class's nodes, the first to go first. Empty for an offer.
    nodes: Vec<usize>,
    most: u32,
    /// What one more removal or purchase adds to the cost, and to the room.
    cost: Price,
    room: Size,
}

/// By lever, how many nodes are removed or bought.
type Counts = Vec<u32>;

struct Search<'a> {
    fleet: &'a Fleet,
    rules: SwapRules,
    levers: Vec<Lever>,
    /// The free room that the pods which may move could use.
    spare: Size,
    tried: BTreeSet<Counts>,
}

impl Fleet {
    pub fn cheapest_swap(&self, rules: SwapRules) -> Option<Swap> {
        let mut search = Search::new(self, rules);
        let mut best = (Price::ZERO, Swap::default());
        for round in 0..ROUNDS {
            search.order_classes(round);
            let mut counts = vec![0; search.levers.len()];
            while let Some(cheaper) = search.improve(&counts) {
                counts = cheaper;
            }
            if search.cost(&counts) < best.0 {
                best = (search.cost(&counts), search.swap(&counts));
            }
            if search.rules.effort == 0 || search.levers.iter().all(|lever| lever.nodes.len() < 2) {
                break;
            }
        }
        Some(best.1).filter(|swap| !swap.removed.is_empty())
    }
}

impl Fleet {
    /// The removal of exactly these nodes, if the other nodes have room for their pods.
    pub fn removal_of(&self, removed: Vec<usize>) -> Option<Swap> {
        let swap = self.in_order_of_drains(Swap { removed, bought: Vec::new() });
        let rules = SwapRules { min_saving: 0.0, max_removed: usize::MAX, max_bought: 0, effort: 0 };
        (!swap.removed.is_empty() && Search::new(self, rules).has_room(&swap)).then_some(swap)
    }

    /// The nodes with the largest pods are drained first, while there is most room.
    fn in_order_of_drains(&self, mut swap: Swap) -> Swap {
        let largest =
            |at: &usize| self.nodes[*at].pods.iter().map(|kind| self.kinds[*kind].size.weight()).max();
        swap.removed.sort_by_cached_key(|at| Reverse(largest(at).unwrap_or(i64::MAX)));
        swap
    }
}

impl<'a> Search<'a> {
    fn new(fleet: &'a Fleet, rules: SwapRules) -> Self {
        let Fleet { kinds, offers, nodes, removable } = fleet;
        let has_elsewhere = |node: usize, kind: &usize| {
            let columns = (0..offers.len()).filter(|at| rules.max_bought > 0 && offers[*at].available > 0);
            let mut columns =
                columns.chain((0..nodes.len()).filter(|at| *at != node).map(|at| nodes[at].bin.column));
            columns.any(|column| kinds[*kind].suits[column])
        };
        let movable: Vec<_> = (0..nodes.len())
            .filter(|at| nodes[*at].may_go && nodes[*at].pods.iter().all(|kind| has_elsewhere(*at, kind)))
            .collect();
        let moving = BTreeSet::from_iter(movable.iter().flat_map(|at| &nodes[*at].pods));
        let is_usable = |column: usize| moving.iter().any(|kind| kinds[**kind].suits[column]);

        // A node whose pods suit few other nodes must not stand in the way of its class.
        let mut classes = BTreeMap::<_, Vec<_>>::new();
        for at in movable {
            let node = &nodes[at];
            let ruled_out =
                |kind: &usize| offers.iter().zip(&*kinds[*kind].suits).filter(|(_, suits)| !**suits).count();
            let key = (
                node.group,
                node.price,
                node.bin.allocatable,
                node.pods.iter().map(ruled_out).max().unwrap_or(0),
            );
            classes.entry(key).or_default().push(at);
        }
        let usable_free = |at: usize| {
            Size(
                nodes[at]
                    .bin
                    .free
                    .0
                    .map(|free| if is_usable(nodes[at].bin.column) { free.max(0) } else { 0 }),
            )
        };
        let removals = classes.into_iter().map(|((group, price, ..), members)| {
            let rooms = members.iter().map(|at| usable_free(*at) + fleet.load(*at));
            let room = rooms
                .reduce(|a, b| Size(std::array::from_fn(|axis| a.0[axis].min(b.0[axis]))))
                .unwrap_or_default();
            let (most, cost) =
                (removable[group].min(members.len() as u32), price.times(rules.min_saving) - price);
            Lever { group, nodes: members, most, cost, room: room.times(-1) }
        });
        let mut useful: Vec<_> = (0..offers.len())
            .filter(|at| rules.max_bought > 0 && offers[*at].available > 0 && is_usable(*at))
            .collect();
        let prices = FractionalPrice::of(useful.iter().map(|at| &offers[*at]));
        let worth = |at: &usize| prices.of_room(offers[*at].room) / offers[*at].positive_price();
        useful.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
        let purchases = useful.into_iter().take(MAX_OFFERS).map(|group| {
            let offer = offers[group];
            Lever { group, nodes: Vec::new(), most: offer.available, cost: offer.price, room: offer.room }
        });
        let (levers, spare) = (removals.chain(purchases).collect(), (0..nodes.len()).map(usable_free).sum());
        Self { fleet, rules, levers, spare, tried: BTreeSet::new() }
    }

    fn cost(&self, counts: &Counts) -> Price {
        iter::zip(&self.levers, counts).map(|(lever, count)| lever.cost.times((*count).into())).sum()
    }

    /// The emptiest nodes of a class go first, and those whose pods strand one resource by using up the other. Each
    /// round after the first varies that order.
    fn order_classes(&mut self, round: u64) {
        self.tried.clear();
        for lever in &mut self.levers {
            lever.nodes.sort_by_cached_key(|at| {
                let Bin { free, allocatable, .. } = &self.fleet.nodes[*at].bin;
                let (free, whole) = (free.cpu_and_memory(), allocatable.cpu_and_memory());
                let [cpu, memory] = [0, 1].map(|axis| 1.0 - free[axis] / whole[axis].max(1.0));
                let noise = ((*at as u64 + 1) * round * round) as f64 * std::f64::consts::SQRT_2 % 1.0;
                let merit = cpu.min(memory) - STRANDING * (cpu - memory).abs() * f64::from(round % 3 != 2)
                    + NOISE * noise;
                (merit * 1e6) as i64
            });
        }
    }

    /// The steps that save the most are the likeliest to fail. So after the best steps, it tries a sample of the others,
    /// and every small step.
    fn improve(&mut self, counts: &Counts) -> Option<Counts> {
        let mut steps = self.steps(counts);
        steps.sort_by_key(|(cost, _)| *cost);
        let stride = steps.len().div_ceil(STEPS_TO_TRY).max(1);
        for (at, (_, next)) in steps.into_iter().enumerate() {
            let is_small = || iter::zip(counts, &next).map(|(a, b)| a.abs_diff(*b)).sum::<u32>() <= 2;
            if (at < STEPS_TO_TRY || at.is_multiple_of(stride) || is_small())
                && self.rules.effort > 0
                && self.tried.insert(next.clone())
                && self.has_room(&self.swap(&next))
            {
                return Some(next);
            }
        }
        None
    }

    /// The cheaper swaps that are one step away and have enough room in total, each with its change of cost. A step
    /// drops up to two nodes and adds up to two. Or it adds several of one kind, and drops as many as that allows.
    fn steps(&self, counts: &Counts) -> Vec<(Price, Counts)> {
        let (mut drops, mut adds) = (Vec::new(), Vec::new());
        for (at, lever) in self.levers.iter().enumerate() {
            let (more, fewer) =
                if lever.nodes.is_empty() { (&mut adds, &mut drops) } else { (&mut drops, &mut adds) };
            more.extend((counts[at] < lever.most).then_some((at, 1)));
            fewer.extend((counts[at] > 0).then_some((at, -1)));
        }
        let total = |changes: &[(usize, i32)], start: (Price, Size)| {
            changes.iter().fold(start, |(cost, room), (at, by)| {
                (
                    cost + self.levers[*at].cost.times((*by).into()),
                    room + self.levers[*at].room.times((*by).into()),
                )
            })
        };
        let present: Vec<_> = counts.iter().enumerate().map(|(at, count)| (at, *count as i32)).collect();
        let start = (Price::ZERO, total(&present, (Price::ZERO, self.spare)).1);
        let is_enough = |room: Size| room.0[..3].iter().all(|spare| *spare >= 0);
        let mut steps = Vec::new();
        let mut consider = |parts: [&[(usize, i32)]; 2], (cost, room): (Price, Size)| {
            if cost < Price::ZERO && is_enough(room) {
                let mut next = counts.clone();
                parts.concat().into_iter().for_each(|(at, by)| next[at] = next[at].wrapping_add_signed(by));
                steps.extend(self.is_allowed(&next).then_some((cost, next)));
            }
        };
        let few = |changes: &[(usize, i32)]| -> Vec<Vec<(usize, i32)>> {
            let paired = &changes[..changes.len().min(MAX_PAIRED)];
            let pairs = (0..paired.len())
                .flat_map(|at| paired[at..].iter().map(move |other| vec![paired[at], *other]));
            changes.iter().map(|change| vec![*change]).chain(pairs).collect()
        };
        let dearness = |(at, _): &(usize, i32)| {
            self.levers[*at].cost.get().abs() / self.levers[*at].room.weight().saturating_abs().max(1) as f64
        };
        drops.sort_by(|a, b| dearness(b).total_cmp(&dearness(a)));
        let few_adds: Vec<_> =
            iter::once(Vec::new()).chain(few(&adds)).map(|added| (total(&added, start), added)).collect();
        for dropped in few(&drops) {
            let (saved, lost) = total(&dropped, Default::default());
            for ((cost, room), added) in &few_adds {
                consider([added, &dropped], (*cost + saved, *room + lost));
            }
        }
        for (lever, by) in adds {
            for count in 0..=self.rules.max_bought as i32 {
                let (added, mut dropped) = ([(lever, by * count)], Vec::new());
                let mut sum = total(&added, start);
                for change @ (at, by) in drops.iter().copied().filter(|(at, _)| *at != lever) {
                    for _ in 0..if by > 0 { self.levers[at].most - counts[at] } else { counts[at] } {
                        if is_enough(total(&[change], sum).1) {
                            sum = total(&[change], sum);
                            dropped.push(change);
                            consider([&added, &dropped], sum);
                        }
                    }
                }
            }
        }
        steps
    }

    fn is_allowed(&self, counts: &Counts) -> bool {
        let used = || iter::zip(&self.levers, counts).filter(|(_, count)| **count > 0);
        let sum = |is_removal: bool, group: Option<usize>| {
            let levers = used().filter(|(lever, _)| lever.nodes.is_empty() != is_removal);
            levers
                .filter(|(lever, _)| group.is_none_or(|group| lever.group == group))
                .map(|(_, count)| *count as usize)
                .sum::<usize>()
        };
        used().all(|(lever, count)| {
            // No group both loses and gains a node.
            let most_removed =
                if lever.nodes.is_empty() { 0 } else { self.fleet.removable[lever.group] as usize };
            *count <= lever.most && sum(true, Some(lever.group)) <= most_removed
        }) && sum(true, None) <= self.rules.max_removed
            && sum(false, None) <= self.rules.max_bought
    }

    fn swap(&self, counts: &Counts) -> Swap {
        let mut swap = Swap::default();
        for (lever, count) in iter::zip(&self.levers, counts) {
            match lever.nodes.is_empty() {
                true => swap.bought.extend(iter::repeat_n(lever.group, *count as usize)),
                false => swap.removed.extend(&lever.nodes[..*count as usize]),
            }
        }
        self.fleet.in_order_of_drains(swap)
    }

    /// Replacements are not scheduled in exactly the order of eviction, so the swap must work in other orders too.
    fn has_room(&mut self, Swap { removed, bought }: &Swap) -> bool {
        let Fleet { kinds, offers, nodes, .. } = self.fleet;
        let staying = (0..nodes.len()).filter(|at| !removed.contains(at)).map(|at| nodes[at].bin.clone());
        let bins: Vec<_> =
            staying.chain(bought.iter().map(|offer| Bin::bought(offers, *offer, kinds.len()))).collect();
        let is_real = |kind: &&usize| !kinds[**kind].is_placeholder;
        let mut placeholders =
            Vec::from_iter(removed.iter().flat_map(|at| &nodes[*at].pods).filter(|kind| !is_real(kind)));
        placeholders.sort_by_key(|kind| Reverse(kinds[**kind].size.weight()));
        (1..=ORDERS).all(|run| {
            let pods = removed
                .iter()
                .flat_map(|at| nodes[*at].pods.chunks(run).flat_map(|run| run.iter().rev()))
                .filter(is_real)
                .chain(placeholders.iter().copied())
                .copied();
            let work = pods.clone().count() * bins.len() + MIN_WORK;
            self.rules.effort = self.rules.effort.saturating_sub(work);
            schedule(&mut bins.clone(), kinds, pods).all(|(_, bin)| bin.is_some())
        })
    }
}

// These were tuned on generated clusters like the bill benchmark's.
const ROUNDS: u64 = 8;
const STRANDING: f64 = 2.0;
const NOISE: f64 = 0.25;
const ORDERS: usize = 3;

// These bound the work.
const MAX_OFFERS: usize = 12;
const MAX_PAIRED: usize = 16;
const STEPS_TO_TRY: usize = 100;
const MIN_WORK: usize = 500;
