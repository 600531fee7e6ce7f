//! Which nodes will be left once sizing, scale-down and consolidation have settled, and what they will cost.
//!
//! It gives the pods their final sizes in a copy of the cluster (`future`), and then runs consolidation's own search on
//! each pool until nothing changes. It assumes that plimsoll is installed, and that whatever is temporary has passed.
//! `obstacles` prices what keeps the rest of the nodes.

mod future;
mod inferred_groups;
mod obstacles;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    iter,
    rc::Rc,
};

use jiff::Timestamp;

pub use self::obstacles::CostlyObstacle;
use self::{future::Future, obstacles::Obstacles};
use super::{
    KeepReason,
    candidates::NodeChecks,
    consolidation::pool::{self, Pool, PoolNode},
};
use crate::{
    capacity::{
        Bill, GroupOffer, NodePrice, Placeholders, Projection,
        packing::{Fleet, FleetNode, Swap, SwapRules},
    },
    cluster::Cluster,
    config::{Expander, Settings},
    fit::IncomingPod,
    model::{Key, NodeGroups, Pod, PodUsage, Price, ProvisioningRequest},
    plan::{Facts, Inputs, PlanContext, RateLimits, scale_up},
};

pub struct Outlook {
    pub now: Bill,
    pub after_scale_down: Total,
    pub after_consolidation: Total,
    /// Whether the groups were made up from the nodes, since no provider is enabled.
    pub has_inferred_groups: bool,
    /// What each obstacle adds to [`Self::after`]. The dearest come first, and those that share their nodes come last.
    pub obstacles: Vec<CostlyObstacle>,
    /// Whether [`Self::after`] includes consolidation. It does unless scale-down runs without it.
    pub consolidates: bool,
    /// The nodes that stay because they are in no group.
    pub ungrouped: Total,
    /// The nodes that consolidation leaves out, because their price is an estimate while others are real.
    pub incomparable: Total,
}

#[derive(Clone, Copy, Default)]
pub struct Total {
    pub nodes: usize,
    pub cost: Price,
    pub is_estimate: bool,
}

/// A pool with its fleet. A column's index less the number of offers is an index into the pool's nodes.
struct Model<'a> {
    pool: Pool<'a>,
    fleet: Fleet,
    /// By node of the pool, whether it is under its utilisation threshold.
    is_underutilized: Vec<bool>,
    /// Whether nodes at an estimated price can go only by an ordinary scale-down.
    has_real_prices: bool,
}

impl Outlook {
    /// With `sizes_all`, VPAs in mode `Off` count as if they were on.
    pub fn of(
        cluster: &Cluster,
        settings: &Settings,
        groups: &NodeGroups,
        usage: &[PodUsage],
        sizes_all: bool,
        now: Timestamp,
    ) -> Self {
        let (has_inferred_groups, rules) = (!settings.nodes.has_provider(), &settings.nodes.scale_down);
        let consolidates = rules.consolidate || !rules.enabled;
        let groups = &if has_inferred_groups { inferred_groups::of(cluster) } else { groups.clone() };
        let mut assumed = Settings { dry_run: false, ..settings.clone() };
        assumed.nodes.scale_down.enabled = true;
        let (settings, facts) = (&assumed, &Facts::default());
        let context_of =
            |cluster| PlanContext::new(Inputs { cluster, settings, facts, now }, RateLimits::UNLIMITED);
        let offers_in = |cluster| scale_up::plan(cluster, settings, groups, now);
        let bill = Bill::of(cluster, &settings.nodes.prices, groups, &offers_in(cluster).offers);

        let future = Future::of(&context_of(cluster), usage, sizes_all);
        let (context, scale_up) = (&context_of(&future.cluster), offers_in(&future.cluster));
        let checks = NodeChecks::new(context, groups, &scale_up.starting, None);
        let mut obstacles = Obstacles::default();
        // A booking ends within minutes, so only the buffers count.
        let buffers = Vec::from_iter(context.placeholders().iter().filter(|set| set.is_of_a_buffer()));
        let without_buffers = (!buffers.is_empty())
            .then(|| models(context, &checks, &future, &[], &scale_up, &mut Obstacles::default()));
        let models = models(context, &checks, &future, &buffers, &scale_up, &mut obstacles);

        let limits = &settings.nodes.scale_down.consolidation;
        let effort = (TOTAL_EFFORT / models.len()).min(MAX_EFFORT);
        let scale_down = SwapRules { min_saving: 0.0, max_removed: usize::MAX, max_bought: 0, effort };
        let consolidation = SwapRules {
            min_saving: limits.min_saving.get(),
            max_removed: limits.max_nodes.get() as usize,
            max_bought: limits.max_new_nodes.min(scale_up.max_new_nodes) as usize,
            effort,
        };
        let settled = |models: &[Model], consolidates: bool| -> Vec<_> {
            let settle = |model: &Model| {
                model.settle(model.fleet.clone(), consolidates.then_some(consolidation), scale_down)
            };
            models.iter().map(settle).collect()
        };
        let fleets = [settled(&models, false), settled(&models, true)];
        let totals = fleets.each_ref().map(|fleets| total(&models, fleets));
        let cost_of_buffers = without_buffers.map_or(Price::ZERO, |models| {
            totals[usize::from(consolidates)].cost - total(&models, &settled(&models, consolidates)).cost
        });
        let [after_scale_down, after_consolidation] = totals;
        let [scale_down, consolidation] =
            [scale_down, consolidation].map(|rules| SwapRules { effort: effort / 8, ..rules });
        let settle =
            |model: &Model, fleet| model.settle(fleet, consolidates.then_some(consolidation), scale_down);
        let mut obstacles = obstacles.priced(&models, &fleets[usize::from(consolidates)], settle);
        obstacles.extend(future.idle_replicas.iter().map(|idle| idle.priced(&bill)));
        obstacles.extend(future.held_requests.iter().map(|(workload, held)| held.priced(workload, &bill)));
        obstacles.extend(obstacles::of_buffers(&buffers, cost_of_buffers, settings.nodes.prices.estimate));
        obstacles.retain(|obstacle| obstacle.cost > Price::ZERO);
        obstacles.sort_by_key(|obstacle| (!obstacle.shared_with.is_empty(), Reverse(obstacle.cost)));
        let nodes = || models.iter().flat_map(|model| model.pool.nodes.iter().map(move |node| (model, node)));
        let is_incomparable = |(model, node): &(&Model, &PoolNode)| {
            consolidates && model.has_real_prices && node.group.is_some() && node.price.is_estimate()
        };
        Self {
            ungrouped: Total::of(
                nodes().filter(|(_, node)| node.group.is_none()).map(|(_, node)| node.price),
            ),
            incomparable: Total::of(nodes().filter(is_incomparable).map(|(_, node)| node.price)),
            now: bill,
            after_scale_down,
            after_consolidation,
            has_inferred_groups,
            obstacles,
            consolidates,
        }
    }

    pub fn after(&self) -> Total {
        if self.consolidates { self.after_consolidation } else { self.after_scale_down }
    }
}

fn total(models: &[Model], fleets: &[Fleet]) -> Total {
    Total::of(
        iter::zip(models, fleets)
            .flat_map(|(model, fleet)| fleet.nodes.iter().map(|node| model.price_of(node))),
    )
}

impl Total {
    fn of(prices: impl Iterator<Item = NodePrice>) -> Self {
        prices.fold(Self::default(), |sum, price| Self {
            nodes: sum.nodes + 1,
            cost: sum.cost + price.range.highest,
            is_estimate: sum.is_estimate || price.is_estimate(),
        })
    }
}

/// The pods of the nodes that are leaving or down count as arrivals. Each pool gets its share of the arrivals, and of
/// each group's room to grow and to shrink.
fn models<'a>(
    context: &'a PlanContext<'a>,
    checks: &NodeChecks<'a, 'a>,
    future: &'a Future,
    buffers: &[&'a Placeholders],
    scale_up: &'a scale_up::Plan,
    obstacles: &mut Obstacles,
) -> Vec<Model<'a>> {
    let PlanContext { cluster, settings, at_admission, now, .. } = context;
    let (gone, staying): (Vec<_>, Vec<_>) =
        cluster.nodes().filter(|node| !node.is_virtual()).partition(|node| {
            let is_down =
                !node.ready && !scale_up.starting.contains(&node.name) && checks.member(&node.name).is_some();
            is_down
                || cluster.state().removals.under_way.contains_key(&node.name)
                || checks.is_removed_by_others(node)
        });
    let displaced =
        gone.iter().flat_map(|node| context.pods_to_move(node)).filter(|pod| pod.controller.is_some());
    let has_lost_its_request = |pod: &Pod| {
        ProvisioningRequest::consumed_by(pod).is_some_and(|name| {
            let request = cluster.provisioning_request(&Key::new(pod.key.namespace.clone(), name.clone()));
            request.is_none_or(|request| request.ending().is_some())
        })
    };
    let pending = cluster
        .pods_needing_nodes()
        .filter(|pod| !pod.is_per_node() && !settings.nodes.is_expendable(pod) && !has_lost_its_request(pod));
    let placeholders = buffers.iter().flat_map(|set| iter::repeat_n(&set.pod, set.count));
    let arrivals: Vec<_> = displaced.chain(pending).chain(&future.added_replicas).collect();
    let mut projection = Projection::new(cluster, settings, at_admission, cluster.nodes().cloned(), *now);
    cluster.pods().filter(|pod| pod.is_terminating()).for_each(|pod| projection.remove(pod));
    let replacement = |pod: &Pod| match future.resized.contains(&pod.key) {
        true => IncomingPod::like(cluster, pod, pod.spec.clone()),
        false => context.replacement(pod),
    };
    let (trusted, mut offers) =
        (pool::trusted_offers(&scale_up.offers, checks), Vec::from_iter(&*scale_up.offers));
    let is_ordered = |offer: &GroupOffer| scale_up.scale_ups.iter().any(|it| it.group == offer.group);
    offers.sort_by_key(|offer| (!is_ordered(offer), offer.price.range.highest));
    offers.truncate(MAX_OFFERS);

    // The fleets hold no node that has yet to come, and buy such nodes anew.
    let yet_to_come = |offer: &GroupOffer| {
        let ordered = scale_up.scale_ups.iter().find(|it| it.group == offer.group).map(|it| it.to);
        checks.groups.get(&offer.group).map_or(0, |group| {
            ordered
                .unwrap_or(group.target)
                .saturating_sub(group.present().filter(|it| it.node.is_some()).count() as u32)
        })
    };
    let (pools, mut gate, mut minimums) =
        (pool::divide(staying, checks, 0), context.gate(), checks.minimums.clone());
    let count = pools.len();
    let model = |(index, members): (usize, Vec<_>)| {
        let (mut nodes, mut is_underutilized) = (Vec::new(), Vec::new());
        for (at, node) in members.into_iter().enumerate() {
            let mut it = PoolNode::new(context, checks, node);
            it.pods = context.pods_to_move(node);
            it.may_go = !obstacles.note(context, checks, &mut gate, &mut minimums, (index, at), &it);
            is_underutilized
                .push(checks.obstacles(node).all(|reason| !matches!(reason, KeepReason::Utilized(_))));
            nodes.push(it);
        }
        let pool = Pool {
            nodes,
            offers: offers.clone(),
            placeholders: placeholders.clone().skip(index).step_by(count).map(|pod| (pod, None)).collect(),
            arrivals: arrivals.iter().copied().skip(index).step_by(count).collect(),
        };
        let (mut fleet, arrivals) = pool.fleet(&mut projection, checks, &scale_up.offers, replacement);
        let share = |whole: u32| (u64::from(whole) + (count - 1 - index) as u64) as usize / count;
        for (it, offer) in iter::zip(&mut fleet.offers, &offers) {
            it.available = share(it.available.saturating_add(yet_to_come(offer))) as u32;
        }
        // Scale-down also removes a node that costs nothing.
        fleet.nodes.iter_mut().for_each(|node| node.price = node.price.max(Price::rounded(1e-6)));
        fleet.removable.iter_mut().for_each(|removable| *removable = share(*removable) as u32);
        let outgrown = fleet.take_excess_pods();
        let heeds_priorities = settings.nodes.expanders.first() == Some(&Expander::Priority);
        let priorities =
            Vec::from_iter(offers.iter().map(|offer| offer.priority.filter(|_| heeds_priorities)));
        add_by_priority(&mut fleet, &priorities, outgrown.into_iter().chain(arrivals).collect());
        // Scale-up buys at any price, and consolidation only at a price that it can compare.
        let has_real_prices = pool::has_real_prices(&trusted, &pool.nodes);
        for (it, offer) in iter::zip(&mut fleet.offers, &offers) {
            if !trusted.iter().any(|it| it.group == offer.group)
                || (has_real_prices && offer.price.is_estimate())
            {
                it.available = 0;
            }
        }
        Model { pool, fleet, is_underutilized, has_real_prices }
    };
    pools.into_iter().enumerate().map(model).collect()
}

/// Buys from the offers of the highest priority first, as scale-up does. Consolidation moves no pod to a lower priority, so
/// the pods then no longer suit the offers that they did not need.
fn add_by_priority(fleet: &mut Fleet, priorities: &[Option<i64>], mut pods: Vec<usize>) {
    let mut originals = Vec::from_iter(0..fleet.kinds.len());
    for tier in BTreeSet::from_iter(priorities).into_iter().rev() {
        let is_allowed = |column: usize| priorities.get(column).is_none_or(|priority| priority >= tier);
        let mut copies = BTreeMap::new();
        for kind in &mut pods {
            let original = originals[*kind];
            let suits = fleet.kinds[original].suits.iter().enumerate();
            let suits: Rc<[bool]> = suits.map(|(column, suits)| *suits && is_allowed(column)).collect();
            *kind = match suits == fleet.kinds[original].suits {
                true => original,
                false => *copies.entry(original).or_insert_with(|| {
                    originals.push(original);
                    fleet.copy_kind(original, suits)
                }),
            };
        }
        pods = fleet.add_pods(pods);
    }
    if priorities.is_empty() {
        fleet.add_pods(pods);
    }
}

impl Model<'_> {
    /// Which of the pool's nodes this is. `None` for a node that the forecast has bought.
    fn node_at(&self, column: usize) -> Option<usize> {
        column.checked_sub(self.pool.offers.len())
    }

    fn settle(&self, mut fleet: Fleet, consolidation: Option<SwapRules>, scale_down: SwapRules) -> Fleet {
        if let Some(rules) = consolidation {
            let is_left_out = |node: &FleetNode| self.has_real_prices && self.price_of(node).is_estimate();
            for _ in 0..MAX_CONSOLIDATIONS + fleet.nodes.len() / rules.max_removed {
                let mut candidates = fleet.clone();
                candidates.nodes.iter_mut().for_each(|node| node.may_go &= !is_left_out(node));
                let Some(swap) = candidates.cheapest_swap(rules) else { break };
                fleet.apply(&swap);
            }
            if !fleet.nodes.iter().any(is_left_out) {
                return fleet;
            }
        }
        let mut candidates = fleet.clone();
        for node in &mut candidates.nodes {
            node.may_go &= self.node_at(node.bin.column).is_some_and(|at| self.is_underutilized[at]);
        }
        let Some(mut swap) = candidates.cheapest_swap(scale_down) else { return fleet };
        // Over many drains, pods stray from the plan. The last node's pods then find no room, or the node fills up past
        // its threshold. So a long plan must work with room to spare.
        if swap.removed.len() > MAX_DRAINS_AS_PLANNED {
            candidates.kinds.iter_mut().for_each(|kind| kind.size = kind.size.with_margin(MARGIN_PERCENT));
            // If the margin changes much of the plan, large pods only just fit. Such pods have no room to stray.
            let is_similar = |careful: &Swap| 4 * careful.removed.len() >= 3 * swap.removed.len();
            swap = candidates.cheapest_swap(scale_down).filter(is_similar).unwrap_or(swap);
        }
        fleet.apply(&swap);
        fleet
    }

    fn price_of(&self, node: &FleetNode) -> NodePrice {
        match self.node_at(node.bin.column) {
            Some(at) => self.pool.nodes[at].price,
            None => self.pool.offers[node.bin.column].price,
        }
    }
}

// These were tuned on the bill benchmark.
const MAX_DRAINS_AS_PLANNED: usize = 4;
const MARGIN_PERCENT: i64 = 8;

// These bound the time that a forecast takes.
const TOTAL_EFFORT: usize = 200_000_000;
const MAX_EFFORT: usize = 20_000_000;
/// Beyond those that it takes to replace every node once.
const MAX_CONSOLIDATIONS: usize = 4;
const MAX_OFFERS: usize = 64;
