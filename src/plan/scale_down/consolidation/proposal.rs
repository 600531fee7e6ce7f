//! Finds the cheapest consolidation of one pool that the scheduler's filters allow.

use std::collections::{BTreeMap, BTreeSet};

use super::pool::{Pool, PoolNode};
use crate::{
    capacity::packing::{Fleet, Swap, SwapRules},
    gate::Gate,
    model::Name,
    plan::{
        PlanContext,
        scale_down::{Reviewer, candidates::NodeChecks, rescheduling::Rescheduling},
    },
    state::{Consolidation, ConsolidationOrder, OldNode},
};

impl Reviewer {
    /// The search knows sizes only. If the scheduler's filters refute its result, it runs again without the node whose
    /// pods found no place.
    pub(super) fn propose(
        &self,
        context: &PlanContext,
        checks: &NodeChecks,
        gate: &mut Gate,
        rescheduling: &mut Rescheduling,
        pool: &Pool,
        max_bought: u32,
    ) -> Option<Consolidation> {
        let limits = &context.settings.nodes.scale_down.consolidation;
        let rules = SwapRules {
            min_saving: limits.min_saving.get(),
            max_removed: limits.max_nodes.get() as usize,
            max_bought: max_bought as usize,
            effort: EFFORT,
        };
        let (mut fleet, _) =
            pool.fleet(&mut rescheduling.projection, checks, &self.last_scale_up.offers, |pod| {
                context.replacement(pod)
            });
        for attempt in 1..=MAX_ATTEMPTS {
            let swap = fleet.cheapest_swap(SwapRules { effort: EFFORT / attempt, ..rules })?;
            let mut minimums = checks.minimums.clone();
            let old = || swap.removed.iter().map(|at| &pool.nodes[*at]);
            // Scale-down removes empty nodes by itself.
            if swap.bought.is_empty() && old().all(|node| node.pods.is_empty()) {
                return None;
            }
            let below_minimum = old().position(|PoolNode { node, group, .. }| {
                group.is_none_or(|group| {
                    minimums.check(node, group).inspect(|()| minimums.count_as_removed(node, group)).is_err()
                })
            });
            let mut refuted = below_minimum;
            let candidates =
                [balanced(pool, checks, &swap), swap.clone()].map(|swap| consolidation(pool, &fleet, &swap));
            for proposal in candidates.into_iter().filter(|_| below_minimum.is_none()) {
                refuted = rescheduling.first_node_without_room(gate, &proposal, &self.last_scale_up.offers);
                if refuted.is_none() {
                    return Some(proposal);
                }
            }
            fleet.nodes[swap.removed[refuted?]].may_go = false;
        }
        None
    }
}

/// Buys each node from the smallest of the similar groups, such as one for each zone. No group both loses and gains a node.
fn balanced(Pool { nodes, offers, .. }: &Pool, checks: &NodeChecks, swap: &Swap) -> Swap {
    let is_shrinking =
        |id: &Name| swap.removed.iter().any(|at| nodes[*at].group.is_some_and(|group| group.id == *id));
    let mut bought = Vec::new();
    for chosen in swap.bought.iter().copied() {
        let ordered = |at: usize| bought.iter().filter(|other| **other == at).count() as u32;
        let similar = (0..offers.len()).filter(|at| {
            offers[*at].family == offers[chosen].family
                && ordered(*at) < offers[*at].room
                && !is_shrinking(&offers[*at].group)
        });
        let size = |at: &usize| {
            checks.groups.get(&offers[*at].group).map_or(0, |group| group.target).saturating_add(ordered(*at))
        };
        bought.push(similar.min_by_key(size).unwrap_or(chosen));
    }
    Swap { bought, ..swap.clone() }
}

fn consolidation(
    Pool { nodes, offers, .. }: &Pool,
    fleet: &Fleet,
    Swap { removed, bought }: &Swap,
) -> Consolidation {
    let old = || removed.iter().map(|at| &nodes[*at]);
    let mut orders = BTreeMap::new();
    for offer in bought.iter().map(|at| offers[*at]) {
        let none = ConsolidationOrder { count: 0, price: offer.price.range.highest, to: None };
        orders.entry(offer.group.clone()).or_insert(none).count += 1;
    }
    let old_nodes = old().map(|PoolNode { node, price, .. }| OldNode {
        name: node.name.clone(),
        uid: node.uid.clone(),
        price: price.range.lowest,
    });
    let moving = BTreeSet::from_iter(removed.iter().flat_map(|at| &fleet.nodes[*at].pods));
    let could_take_a_pod =
        |at: usize| moving.iter().any(|kind| fleet.kinds[**kind].suits[fleet.nodes[at].bin.column]);
    let kept = (0..nodes.len()).filter(|at| !removed.contains(at) && could_take_a_pod(*at));
    Consolidation {
        old_nodes: old_nodes.collect(),
        kept_nodes: kept.map(|at| nodes[at].node.name.clone()).collect(),
        orders,
        ordered_at: None,
        is_estimate: old().any(|node| node.price.is_estimate()),
        setbacks: Vec::new(),
    }
}

// These bound the time that a review takes.
const MAX_ATTEMPTS: usize = 4;
const EFFORT: usize = 20_000_000;
