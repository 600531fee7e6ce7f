//! Searches the pools for a consolidation, a few at a time and each in its turn.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{
    NotConsolidated, is_being_right_sized,
    pool::{self, Pool, PoolNode},
};
use crate::{
    capacity::GroupOffer,
    config::Settings,
    gate::Gate,
    model::{Name, Node, Pod},
    plan::{
        PlanContext,
        scale_down::{KeepReason, Reviewer, blocker, candidates::NodeChecks, rescheduling::Rescheduling},
    },
    state::{Consolidation, CoolDowns},
};

/// What the leader remembers of its searches.
#[derive(Clone, Default)]
pub struct SearchLog {
    /// `None` if a search is due at once.
    pub(in crate::plan) last: Option<Timestamp>,
    /// How many pools have been searched.
    turn: u64,
    pub(in crate::plan::scale_down) outcome: NotConsolidated,
    /// Since when every search has met pods that are about to change.
    waits_since: Option<Timestamp>,
    /// By node, why its last search left it out.
    left_out: Arc<BTreeMap<Name, NotConsolidated>>,
}

impl SearchLog {
    /// A resize can be held up for ever, and that must not keep the nodes.
    pub(in crate::plan::scale_down) fn waits_for_right_sizing(&self, now: Timestamp) -> bool {
        self.waits_since.is_none_or(|since| now.duration_since(since) < MAX_WAIT_FOR_RIGHT_SIZING)
    }

    pub(in crate::plan::scale_down) fn outcome_for(&self, node: &Name) -> &NotConsolidated {
        self.left_out.get(node).filter(|_| self.outcome == NotConsolidated::NoSaving).unwrap_or(&self.outcome)
    }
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
        let waits_since = log.waits_since.take().unwrap_or(*now);
        Arc::make_mut(&mut log.left_out).retain(|node, _| cluster.node(node).is_some());
        for _ in 0..pools.min(POOLS_PER_SEARCH) {
            let members = pool::divide(nodes.clone(), &checks, log.turn / pools)
                .swap_remove((log.turn % pools) as usize);
            log.turn += 1;
            if is_being_right_sized(context, &members) {
                log.waits_since = Some(waits_since);
                if log.waits_for_right_sizing(*now) {
                    continue;
                }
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
            let pool = self.pool(
                context,
                &checks,
                &mut gate,
                rescheduling,
                members,
                Arc::make_mut(&mut log.left_out),
            );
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
        rescheduling: &Rescheduling<'c>,
        members: Vec<&'a Arc<Node>>,
        left_out: &mut BTreeMap<Name, NotConsolidated>,
    ) -> Pool<'a> {
        let mut offers = pool::trusted_offers(&self.last_scale_up.offers, checks);
        let members: Vec<_> = members.into_iter().map(|node| PoolNode::new(context, checks, node)).collect();
        let has_real_prices = pool::has_real_prices(&offers, &members);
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
            let held_pod = it.pods.iter().find_map(|pod| match blocker::check(context, gate, pod) {
                Err(blocker) => Some(NotConsolidated::Pod(pod.key.clone(), blocker.to_string().into())),
                Ok(()) => was_just_moved(context, pod).then(|| NotConsolidated::JustMoved(pod.key.clone())),
            });
            let is_estimate = has_real_prices && it.price.is_estimate() && !it.pods.is_empty();
            let cause = is_estimate.then_some(NotConsolidated::EstimatedPrice).or(held_pod);
            it.may_go = cause.is_none()
                && checks.obstacles(node).all(|obstacle| matches!(obstacle, KeepReason::Utilized(_)))
                && it.group.is_some_and(|group| !self.last_scale_up.holds_up(group))
                && rescheduling.keep_reason(node).is_none();
            left_out.remove(&node.name);
            left_out.extend(cause.map(|cause| (node.name.clone(), cause)));
            it.pods.retain(|_| it.may_go);
            it
        };
        let nodes: Vec<_> = members.into_iter().map(describe).collect();
        let indexes: BTreeMap<_, _> = nodes.iter().map(|it| &it.node.name).zip(0..).collect();
        let placeholders =
            rescheduling.placeholders().filter_map(|(pod, node)| Some((pod, Some(*indexes.get(node)?))));
        Pool { placeholders: placeholders.collect(), nodes, offers, arrivals: Vec::new() }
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

const MAX_WAIT_FOR_RIGHT_SIZING: SignedDuration = SignedDuration::from_hours(1);
const URGENT_PAUSE: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(10);

/// Bounds the time that a review takes.
const POOLS_PER_SEARCH: u64 = 4;
