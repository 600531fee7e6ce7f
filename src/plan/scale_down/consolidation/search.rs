//! Searches the pools for a consolidation, a few at a time and each in its turn.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    NotConsolidated,
    pool::{self, Pool, PoolNode},
};
use crate::{
    api::UpdateMode,
    capacity::{
        GroupOffer, Projection,
        packing::{Fleet, Swap, SwapRules},
    },
    config::Settings,
    gate::Gate,
    model::{Name, Node, Pod},
    plan::{
        PlanContext,
        resize::{
            SkipReason,
            choice::{self, Direction},
        },
        scale_down::{
            KeepReason, Reviewer, blocker,
            candidates::{Candidate, NodeChecks},
            rescheduling::Rescheduling,
        },
    },
    state::{Consolidation, ConsolidationOrder, CoolDowns, OldNode},
};

/// What the leader remembers of its searches.
#[derive(Clone, Default)]
pub struct SearchLog {
    /// `None` if a search is due at once.
    pub(in crate::plan) last: Option<Timestamp>,
    /// How many pools have been searched.
    turn: u64,
    pub(in crate::plan::scale_down) outcome: NotConsolidated,
}

pub struct Search {
    pub proposal: Option<Consolidation>,
    pub log: SearchLog,
}

impl Reviewer {
    /// `None` if no search is due.
    pub(in crate::plan::scale_down) fn search<'c>(&self, context: &'c PlanContext<'c>) -> Option<Search> {
        let (PlanContext { cluster, settings, now, .. }, mut log) = (context, self.search_log.clone());
        let (rules, removals) = (&settings.nodes.scale_down, &cluster.state().removals);
        // A node that has become unneeded must not be drained before a search has decided whether it should stay.
        let is_urgent = log.outcome == NotConsolidated::RightSizing
            || removals.unneeded.values().any(|since| Some(*since) >= log.last);
        let pause = rules.unneeded_time.0.min(if is_urgent { URGENT_PAUSE } else { LONGEST_PAUSE });
        let is_due = log.last.is_none_or(|last| now.duration_since(last).abs() >= pause);
        if !(rules.enabled && rules.consolidate && is_due && removals.consolidation.is_none()) {
            return None;
        }
        // A consolidation that waited for a window would keep even empty nodes from going.
        if settings.updater.closed_until(*now).is_some() {
            return Some(Search {
                proposal: None,
                log: SearchLog { outcome: NotConsolidated::OutsideWindow, last: None, ..log },
            });
        }
        let mut checks = NodeChecks::new(context, &self.groups, &self.last_scale_up.starting, None);
        let (leaving, staying): (Vec<_>, Vec<_>) = cluster.nodes().partition(|node| {
            removals.under_way.contains_key(&node.name) || checks.is_removed_by_others(node)
        });
        for (node, removal) in
            leaving.iter().filter_map(|node| Some((node, removals.under_way.get(&node.name)?)))
        {
            checks.count_removal(node, removal);
        }
        let nodes: Vec<_> = staying
            .iter()
            .copied()
            .filter(|node| node.ready && !self.last_scale_up.starting.contains(&node.name))
            .collect();
        let (pools, mut gate, mut rescheduling) =
            (pool::pool_count(nodes.len()) as u64, context.gate(), None);
        let failure = removals.cool_downs.failed_consolidation.clone().filter(|failure| *now < failure.until);
        (log.last, log.outcome) = (Some(*now), NotConsolidated::RightSizing);
        for _ in 0..pools.min(POOLS_PER_SEARCH) {
            let members = pool::divide(nodes.clone(), &checks, log.turn / pools)
                .swap_remove((log.turn % pools) as usize);
            log.turn += 1;
            if is_being_right_sized(context, &members) {
                continue;
            }
            log.outcome = failure.clone().map_or(NotConsolidated::NoSaving, NotConsolidated::BackedOff);
            let rescheduling = rescheduling.get_or_insert_with(|| {
                let mut rescheduling = Rescheduling::new(context, &staying, &leaving);
                for node in leaving.iter().filter(|node| removals.under_way.contains_key(&node.name)) {
                    let _ = rescheduling.simulate_drain(&mut gate, node, &context.pods_to_move(node));
                }
                rescheduling
            });
            let max_bought = if failure.is_some() {
                0
            } else {
                rules.consolidation.max_new_nodes.min(self.last_scale_up.max_new_nodes)
            };
            let pool = self.pool(context, &checks, &mut gate, rescheduling, members);
            if let Some(proposal) = self.propose(context, &checks, &mut gate, rescheduling, &pool, max_bought)
            {
                return Some(Search { proposal: Some(proposal), log });
            }
        }
        Some(Search { proposal: None, log })
    }

    fn pool<'a, 'c>(
        &'a self,
        context: &PlanContext<'c>,
        checks: &NodeChecks<'a, 'c>,
        gate: &mut Gate,
        rescheduling: &Rescheduling,
        members: Vec<&'a Arc<Node>>,
    ) -> Pool<'a> {
        let mut offers = pool::trusted_offers(&self.last_scale_up.offers, checks);
        let members: Vec<_> = members.into_iter().map(|node| PoolNode::new(context, checks, node)).collect();
        let mut prices = offers
            .iter()
            .map(|it| it.price)
            .chain(members.iter().filter(|it| it.group.is_some()).map(|it| it.price));
        let has_real_prices = prices.any(|price| !price.is_estimate());
        offers.retain(|GroupOffer { group, price, room, .. }| {
            let is_comparable = !(has_real_prices && price.is_estimate());
            *room > 0
                && is_comparable
                && !self.last_scale_up.growing_groups.contains(group)
                && !has_just_failed(context, group)
                && !has_just_shrunk(context, group)
        });
        let describe = |mut it: PoolNode<'a>| {
            let node = it.node;
            it.pods = context.pods_to_move(node);
            it.may_go = checks.obstacles(node).all(|obstacle| matches!(obstacle, KeepReason::Utilized(_)))
                && (it.pods.is_empty() || !(has_real_prices && it.price.is_estimate()))
                && it.group.is_some_and(|group| !self.last_scale_up.holds_up(group))
                && rescheduling.keep_reason(node).is_none()
                && it
                    .pods
                    .iter()
                    .all(|pod| !was_just_moved(context, pod) && blocker::check(context, gate, pod).is_ok());
            it.pods.retain(|_| it.may_go);
            it
        };
        Pool { nodes: members.into_iter().map(describe).collect(), offers, arrivals: Vec::new() }
    }

    /// The search knows sizes only. If the scheduler's filters refute its result, it runs again without the node whose
    /// pods found no place.
    fn propose(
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

/// For how long consolidation moves no pod that it has moved, and buys from no group that has lost a node.
pub fn rest(settings: &Settings) -> SignedDuration {
    settings.nodes.scale_down.unneeded_time.0.saturating_mul(6)
}

fn has_just_shrunk(PlanContext { cluster, settings, now, .. }: &PlanContext, group: &Name) -> bool {
    let removals = &cluster.state().removals;
    removals.under_way.values().any(|removal| removal.target.group == *group)
        || removals
            .cool_downs
            .shrunk_groups
            .get(group)
            .is_some_and(|at| now.duration_since(*at) < rest(settings))
}

/// Otherwise a cheapest group that is out of stock would be chosen after every pause, and no other group ever.
fn has_just_failed(PlanContext { cluster, settings, now, .. }: &PlanContext, group: &Name) -> bool {
    let CoolDowns { failed_consolidation, groups_to_avoid, .. } = &cluster.state().removals.cool_downs;
    let rest = rest(settings).max(LONGEST_PAUSE);
    groups_to_avoid.contains(group)
        && failed_consolidation.as_ref().is_some_and(|it| now.duration_since(it.until) < rest)
}

/// Whether an earlier consolidation may have created the pod, not long ago.
fn was_just_moved(PlanContext { cluster, settings, now, .. }: &PlanContext, pod: &Pod) -> bool {
    let last = cluster.state().removals.cool_downs.last_consolidated;
    pod.created.is_some_and(|created| Some(created) <= last && now.duration_since(created) < rest(settings))
}

/// Whether so many of the nodes' pods are about to get a new size or template that the best nodes for them will change.
pub fn is_being_right_sized(context: &PlanContext, nodes: &[&Arc<Node>]) -> bool {
    let cluster = context.cluster;
    let mut rollouts = BTreeMap::new();
    let mut is_rolling_out = |pod: &Pod| {
        let Some(top) = cluster.controllers(pod).last().and_then(|owner| cluster.workload(owner)) else {
            return false;
        };
        *rollouts
            .entry(&top.id)
            .or_insert_with(|| !top.is_stalled && top.is_rolling_out(&cluster.pods_of(&top.id)))
    };
    let is_due = |pod: &Pod| {
        let vpa =
            cluster.vpa_for(pod).filter(|vpa| !matches!(vpa.mode(), UpdateMode::Off | UpdateMode::Initial));
        vpa.is_some_and(|vpa| match choice::choose(context, vpa, pod, Direction::Any) {
            Ok(action) => choice::is_allowed(context, vpa, pod, &action),
            Err(reason) => matches!(reason, SkipReason::Resizing(_)),
        })
    };
    let pods = nodes
        .iter()
        .flat_map(|node| cluster.pods_on(&node.name))
        .filter(|pod| pod.is_live() && !pod.is_per_node());
    let (mut all, mut changing) = (0, 0);
    for pod in pods {
        all += 1;
        changing += usize::from(is_rolling_out(pod) || is_due(pod));
    }
    changing * 100 > all * MAX_CHANGING_PERCENT
}

/// The candidates of an ordinary scale-down whose removal together saves the most, each with its turn. Empty if all are
/// of one group, since the emptiest are then the best. In a large cluster, only the first pools are searched.
pub fn best_to_remove<'a, 'c>(
    context: &PlanContext<'c>,
    checks: &NodeChecks<'a, 'c>,
    candidates: &[Candidate<'a>],
) -> BTreeMap<&'a Name, usize> {
    let PlanContext { cluster, settings, at_admission, now, .. } = context;
    let is_of_first_group = |it: &Candidate| it.member.group.id == candidates[0].member.group.id;
    if candidates.iter().all(is_of_first_group) || candidates.iter().all(|it| it.pods.is_empty()) {
        return BTreeMap::new();
    }
    let (mut gate, names) = (context.gate(), BTreeSet::from_iter(candidates.iter().map(|it| &it.node.name)));
    let is_staying = |node: &&Arc<Node>| {
        node.ready
            && !cluster.state().removals.under_way.contains_key(&node.name)
            && !checks.is_removed_by_others(node)
    };
    let mut best = Vec::new();
    for members in
        pool::divide(cluster.nodes().filter(is_staying).collect(), checks, 0).into_iter().take(POOLS_TO_ORDER)
    {
        let mut projection = Projection::new(
            cluster,
            settings,
            at_admission,
            members.iter().map(|node| Arc::clone(node)),
            *now,
        );
        for pod in members
            .iter()
            .flat_map(|node| cluster.pods_on(&node.name))
            .filter(|pod| pod.is_stopping_in_time(*now))
        {
            projection.remove(pod);
        }
        let describe = |node: &'a Arc<Node>| {
            let pods = if names.contains(&node.name) { context.pods_to_move(node) } else { Vec::new() };
            let may_move = |pod: &&Arc<Pod>| {
                blocker::check(context, &mut gate, pod).err().is_none_or(|it| it.is_temporary())
            };
            let may_go = names.contains(&node.name) && pods.iter().all(may_move);
            PoolNode { pods, may_go, ..PoolNode::new(context, checks, node) }
        };
        let pool = Pool {
            nodes: members.into_iter().map(describe).collect(),
            offers: Vec::new(),
            arrivals: Vec::new(),
        };
        let (fleet, _) = pool.fleet(&mut projection, checks, &[], |pod| context.replacement(pod));
        let rules =
            SwapRules { min_saving: 0.0, max_removed: usize::MAX, max_bought: 0, effort: EFFORT / 10 };
        best.extend(
            fleet
                .cheapest_swap(rules)
                .unwrap_or_default()
                .removed
                .into_iter()
                .map(|at| &pool.nodes[at].node.name),
        );
    }
    best.into_iter().zip(0..).collect()
}

const MAX_CHANGING_PERCENT: usize = 5;
const URGENT_PAUSE: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(10);

// These bound the time that a review takes.
const POOLS_PER_SEARCH: u64 = 4;
const POOLS_TO_ORDER: usize = 2;
const MAX_ATTEMPTS: usize = 4;
const EFFORT: usize = 20_000_000;
