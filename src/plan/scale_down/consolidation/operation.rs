//! The operation that consolidates: wait until the saving has lasted, order the new nodes, wait for them, and remove the
//! old nodes.
//!
//! Ending the operation is the whole undo. The old nodes lose their soft taint, and scale-down removes a new node that
//! has stayed empty. Nodes that were bought for no saving stop further purchases for a while, so that no loop arises.

use std::sync::Arc;

use jiff::SignedDuration;

use super::{ConsolidationNotice, ConsolidationWait, search::rest};
use crate::{
    capacity::{Arrival, ArrivalKind, NodePrice},
    model::{Name, Node, Price, exponential_backoff, rough_duration},
    plan::{
        GroupResize, PlanContext,
        operation::{Overdue, Progress, Wait, advance},
        scale_down::{KeepReason, NodeDecision, NodeReview, RemovalDelay, ScaleDown, UndoCause},
    },
    state::{Consolidation, OldNode, Operation, RemovalFailure, Step},
};

impl<'a> ScaleDown<'a, '_> {
    /// What an old node has to wait for, given the `delays` of an ordinary removal.
    pub(in crate::plan::scale_down) fn delays_of_old_node(
        context: &PlanContext,
        operation: &Operation<Consolidation>,
        mut delays: Vec<RemovalDelay>,
    ) -> Vec<RemovalDelay> {
        // The consolidation has waited for these already, and its own purchase starts `delayAfterAdd` again.
        delays.retain(|delay| {
            operation.step == Step::ConfirmSaving
                || !matches!(
                    delay,
                    RemovalDelay::UnneededTime(..) | RemovalDelay::CoolDown("delayAfterAdd", _)
                )
        });
        let wait = match operation.step {
            Step::OrderNodes | Step::AwaitNodes => ConsolidationWait::NewNodes,
            Step::RemoveNodes if delays.is_empty() => {
                let is_recent = context.now.duration_since(operation.progressed) < MAX_WAIT_FOR_REPLACEMENTS;
                let is_on_its_way = |it: &Arrival| {
                    !matches!(it.kind, ArrivalKind::Unscheduled)
                        || context.now.duration_since(it.pod.created.unwrap_or_default())
                            < MAX_WAIT_FOR_REPLACEMENTS
                };
                if !(is_recent && context.arrivals().all.iter().any(is_on_its_way)) {
                    return delays;
                }
                ConsolidationWait::Replacements
            }
            _ if delays.is_empty() => ConsolidationWait::OtherNodes,
            _ => ConsolidationWait::Delay(delays.remove(0)),
        };
        delays.insert(0, RemovalDelay::consolidation(&operation.target, wait));
        delays
    }

    /// Call this once every node has its verdict.
    pub(in crate::plan::scale_down) fn advance_consolidation(&mut self, review: &NodeReview) {
        let Some(mut operation) = self.plan.removals.consolidation.take() else { return };
        let (now, step) = (self.context.now, operation.step);
        self.drop_nodes_that_stay(&mut operation);
        if self.old_nodes(&operation.target).any(|node| self.plan.removals.under_way.contains_key(&node.name))
        {
            operation.progressed = now;
        }
        if step == Step::ConfirmSaving {
            self.update_prices(&mut operation.target);
        }
        let outcome = self.check_still_wanted().and_then(|()| {
            advance(&mut operation, now, |step, operation| match step {
                Step::ConfirmSaving => self.check_saving(&operation.target, review),
                Step::OrderNodes => self.check_orders(&operation.target),
                Step::AwaitNodes => self.check_new_nodes(operation),
                Step::RemoveNodes => self.check_old_nodes(&operation.target),
                _ => Err(UndoCause::UnknownSteps.to_string()),
            })
        });
        if step == Step::ConfirmSaving && operation.step != step && outcome.is_ok() {
            self.plan.consolidation_notices.push(ConsolidationNotice::Started(operation.target.clone()));
        }
        let left = self.old_nodes(&operation.target).count() + operation.target.setbacks.len();
        match (outcome, operation.target.setbacks.last().map(ToString::to_string)) {
            (Ok(Some(())), _) => {
                self.order_nodes(&mut operation);
                self.plan.removals.consolidation = Some(operation);
            }
            // Nothing has been done yet.
            (Err(_), _) if step == Step::ConfirmSaving => self.plan.has_ended_consolidation = true,
            (Ok(None), None) => self.end(&operation.target, None),
            (Ok(None), Some(cause)) | (Err(cause), _) => self.end(&operation.target, Some((left, cause))),
        }
    }

    /// Call this when a group is asked to remove a node.
    pub(in crate::plan::scale_down) fn note_shrinking(&mut self, group: &Name) {
        let (PlanContext { settings, now, .. }, shrunk) =
            (self.context, &mut self.plan.removals.cool_downs.shrunk_groups);
        shrunk.retain(|_, at| now.duration_since(*at) < rest(settings));
        shrunk.extend(settings.nodes.scale_down.consolidate.then(|| (group.clone(), *now)));
    }

    /// The old nodes that have yet to go.
    fn old_nodes<'s>(&'s self, consolidation: &'s Consolidation) -> impl Iterator<Item = &'a Arc<Node>> + 's {
        consolidation.old_nodes.iter().filter_map(|old| self.remaining_node(old))
    }

    fn remaining_node(&self, OldNode { name, uid, .. }: &OldNode) -> Option<&'a Arc<Node>> {
        let is_gone = self.plan.removals.under_way.get(name).is_some_and(Operation::awaits_deletion);
        self.context.cluster.node(name).filter(|node| node.uid == *uid && !is_gone)
    }

    /// Once the drains are due, a lack of room is waited out, because it may only be the room of a pod that is on its way.
    fn drop_nodes_that_stay(&mut self, operation: &mut Operation<Consolidation>) {
        let has_begun = operation.step != Step::ConfirmSaving;
        for old @ OldNode { name, .. } in &operation.target.old_nodes.clone() {
            let verdict = self.remaining_node(old).and_then(|_| self.plan.verdicts.get_mut(name));
            let stays = match verdict.map(|verdict| &mut verdict.decision) {
                None => !has_begun,
                Some(NodeDecision::Stays(KeepReason::Undone(cause))) if **cause == UndoCause::NewLeader => {
                    false
                }
                Some(decision) if let NodeDecision::Stays(reason) = decision.clone() => {
                    let lacks_room =
                        has_begun && matches!(reason, KeepReason::NoPlace { .. } | KeepReason::KeptFor(_));
                    match lacks_room {
                        true => {
                            *decision = NodeDecision::Waits(RemovalDelay::consolidation(
                                &operation.target,
                                ConsolidationWait::Room(reason),
                            ))
                        }
                        false => {
                            let setback = || format!("node {name} stays, because {reason}").into();
                            operation.target.setbacks.extend(has_begun.then(setback))
                        }
                    }
                    !lacks_room
                }
                Some(_) => false,
            };
            operation.target.old_nodes.retain(|other| !stays || other.name != *name);
        }
    }

    fn update_prices(&self, Consolidation { old_nodes, orders, .. }: &mut Consolidation) {
        let PlanContext { cluster, settings, .. } = self.context;
        for OldNode { name, price, .. } in old_nodes {
            let group = self.candidates.member(name).map(|member| member.group);
            *price = cluster.node(name).map_or(Price::ZERO, |node| {
                NodePrice::of_node(&settings.nodes.prices, cluster, node, group).range.lowest
            });
        }
        for offer in self.planner.last_scale_up.offers.iter() {
            orders.entry(offer.group.clone()).and_modify(|order| order.price = offer.price.range.highest);
        }
    }

    fn check_still_wanted(&self) -> Result<(), String> {
        let PlanContext { cluster, settings, now, .. } = self.context;
        let rules = &settings.nodes.scale_down;
        let has_begun =
            cluster.state().removals.consolidation.as_ref().is_some_and(|it| it.step != Step::ConfirmSaving);
        match cluster.reason_not_to_change_nodes(settings, *now).filter(|_| has_begun) {
            _ if !(rules.enabled && rules.consolidate) => Err("consolidation was turned off".into()),
            Some(cause) => Err(cause.to_string()),
            None => Ok(()),
        }
    }

    /// An ending in this step is not reported, so its cause is left empty.
    fn check_saving(&self, consolidation: &Consolidation, review: &NodeReview) -> Progress<(), String> {
        let (rules, last_scale_up) = (&self.context.settings.nodes.scale_down, &self.planner.last_scale_up);
        let (old_price, orders) = (consolidation.old_price(), &consolidation.orders);
        let is_worth_it =
            old_price - consolidation.new_price() > old_price.times(rules.consolidation.min_saving.get());
        let can_order = orders.values().map(|order| order.count).sum::<u32>() <= last_scale_up.max_new_nodes
            && orders.iter().all(|(group, order)| {
                let offers = super::pool::trusted_offers(&last_scale_up.offers, &self.candidates);
                offers.iter().any(|offer| offer.group == *group && offer.room >= order.count)
            });
        let is_outside_window = self.context.settings.updater.closed_until(self.context.now).is_some();
        if !is_worth_it || !can_order || is_outside_window || review.is_consolidation_early {
            return Err(String::new());
        }
        let is_about_the_drain =
            |delay: &RemovalDelay| matches!(delay, RemovalDelay::Parallelism(..) | RemovalDelay::NewPod(_));
        let is_ready = |node: &Arc<Node>| {
            self.plan.verdicts.get(&node.name).is_some_and(|verdict| {
                let NodeDecision::Waits(RemovalDelay::Consolidation(_, wait)) = &verdict.decision else {
                    return false;
                };
                !matches!(&**wait, ConsolidationWait::Delay(delay) if !is_about_the_drain(delay))
                    && verdict.further_delays.iter().all(is_about_the_drain)
            })
        };
        let longest_option =
            self.candidates.groups.usable.iter().filter_map(|group| group.options.unneeded_time).max();
        let timeout = rules
            .unneeded_time
            .0
            .max(longest_option.unwrap_or_default())
            .saturating_add(rules.delay_after_add.0)
            .saturating_add(STALL_TIMEOUT);
        let is_resizing = |group: &Name| {
            let mut removals = self.plan.removals.under_way.values();
            last_scale_up.growing_groups.contains(group)
                || last_scale_up.resized_groups.contains(group)
                || removals.any(|it| it.target.group == *group && !it.awaits_deletion())
        };
        Ok((orders.keys().any(is_resizing) || !self.old_nodes(consolidation).all(is_ready))
            .then(|| wait(timeout, String::new())))
    }

    fn check_orders(&self, consolidation: &Consolidation) -> Progress<(), String> {
        let mut unplaced = None;
        for (id, order) in &consolidation.orders {
            let target = self.target_of(id, consolidation)?;
            if order.to.is_some_and(|to| target.saturating_add(order.count) < to) {
                return Err(format!("something else has made group {id} smaller"));
            }
            unplaced = unplaced.or(order.to.is_none_or(|to| target < to).then_some(id));
        }
        Ok(unplaced.map(|id| {
            wait(
                ORDER_TIMEOUT,
                format!("group {id} could not be grown within {}", rough_duration(ORDER_TIMEOUT)),
            )
        }))
    }

    fn check_new_nodes(&self, operation: &Operation<Consolidation>) -> Progress<(), String> {
        let (PlanContext { cluster, settings, .. }, consolidation) = (self.context, &operation.target);
        let mut awaited = None;
        for (id, order) in &consolidation.orders {
            let target = self.target_of(id, consolidation)?;
            if Some(target) < order.to {
                return Err(format!("something else has made group {id} smaller"));
            }
            let members = self.candidates.groups.get(id).into_iter().flat_map(|group| group.present());
            let has_started = |node: &&Arc<Node>| {
                !self.planner.last_scale_up.starting.contains(&node.name)
                    && (node.ready || node.created < Some(operation.began))
            };
            let started = members
                .filter_map(|instance| cluster.node(instance.node.as_ref()?))
                .filter(has_started)
                .count();
            awaited = awaited.or((Some(started as u32) < order.to
                || self.planner.last_scale_up.growing_groups.contains(id))
            .then_some(id));
        }
        let timeout = settings.nodes.max_provision_time.0.saturating_add(settings.nodes.max_startup_time.0);
        Ok(awaited.map(|id| {
            wait(
                timeout,
                format!("the nodes of group {id} had not started after {}", rough_duration(timeout)),
            )
        }))
    }

    /// Fails if the group's scale-up has failed since the order.
    fn target_of(&self, id: &Name, consolidation: &Consolidation) -> Result<u32, String> {
        let backoff = self.context.cluster.state().groups.get(id).and_then(|record| record.backoff.as_ref());
        match backoff.filter(|backoff| consolidation.ordered_at.is_some_and(|at| backoff.failed >= at)) {
            Some(backoff) => Err(format!("group {id} failed to grow: {}", backoff.cause)),
            None => Ok(self
                .candidates
                .groups
                .get(id)
                .ok_or_else(|| UndoCause::GroupGone(id.clone()).to_string())?
                .target),
        }
    }

    fn check_old_nodes(&self, consolidation: &Consolidation) -> Progress<(), String> {
        let verdicts: Vec<_> =
            self.old_nodes(consolidation).filter_map(|node| self.plan.verdicts.get(&node.name)).collect();
        let lacks_room = |decision: &NodeDecision| match decision {
            NodeDecision::Waits(RemovalDelay::Consolidation(_, wait)) => {
                matches!(**wait, ConsolidationWait::Room(_))
            }
            _ => false,
        };
        let rules = &self.context.settings.nodes.scale_down;
        let timeout = match verdicts.iter().all(|verdict| lacks_room(&verdict.decision)) {
            true => rules.max_eviction_time.0.min(rules.unneeded_time.0),
            false => STALL_TIMEOUT,
        };
        Ok(verdicts.first().map(|verdict| match &verdict.decision {
            NodeDecision::Waits(RemovalDelay::Consolidation(_, cause)) => {
                wait(timeout, format!("node {} was to be drained next, {cause}", verdict.node.name))
            }
            other => wait(timeout, format!("node {} was to be drained next, but {other}", verdict.node.name)),
        }))
    }

    fn order_nodes(&mut self, operation: &mut Operation<Consolidation>) {
        let (now, Consolidation { orders, ordered_at, .. }) = (self.context.now, &mut operation.target);
        for (id, order) in orders.iter_mut().filter(|_| operation.step == Step::OrderNodes) {
            let Some(group) = self.candidates.groups.get(id) else { continue };
            let to = *order.to.get_or_insert(group.target.saturating_add(order.count));
            ordered_at.get_or_insert(now);
            let resize = || GroupResize {
                group: group.clone(),
                to,
                instances: Vec::new(),
                nodes: Vec::new(),
                planned_at: now,
            };
            self.plan.orders.extend((group.target < to).then(resize));
        }
    }

    /// What the ordered nodes cost now that they have come, and the groups that failed or cost more than was planned.
    fn outcome_of_orders(&self, consolidation: &Consolidation) -> (Price, Vec<Name>) {
        let (PlanContext { cluster, settings, .. }, mut spent, mut culprits) =
            (self.context, Price::ZERO, Vec::new());
        for (id, order) in &consolidation.orders {
            let group = self.candidates.groups.get(id);
            let members = group
                .into_iter()
                .flat_map(|group| group.present())
                .filter_map(|it| cluster.node(it.node.as_ref()?));
            let newest = members.max_by_key(|node| node.created);
            let price = newest.map_or(order.price, |node| {
                NodePrice::of_node(&settings.nodes.prices, cluster, node, group).range.highest
            });
            spent = spent + price.max(order.price).times(order.count.into());
            culprits.extend(
                (price > order.price || self.target_of(id, consolidation).is_err()).then(|| id.clone()),
            );
        }
        (spent, culprits)
    }

    /// `failure` has the number of old nodes that stay, and the cause.
    fn end(&mut self, consolidation: &Consolidation, failure: Option<(usize, String)>) {
        let (now, unneeded_time) = (self.context.now, self.context.settings.nodes.scale_down.unneeded_time.0);
        let gone = consolidation.old_nodes.iter().filter(|old| self.remaining_node(old).is_none());
        let saved: Price = gone.map(|old| old.price).sum();
        let (spent, culprits) = self.outcome_of_orders(consolidation);
        let cool_downs = &mut self.plan.removals.cool_downs;
        cool_downs.last_consolidated = Some(now);
        if consolidation.ordered_at.is_some() {
            let earlier = cool_downs
                .failed_consolidation
                .take()
                .filter(|it| now.duration_since(it.until) < LONGEST_BACKOFF);
            let count = earlier.map_or(0, |earlier| earlier.count);
            let pause = exponential_backoff(
                unneeded_time.saturating_mul(3).max(SHORTEST_BACKOFF),
                count,
                LONGEST_BACKOFF,
            );
            cool_downs.groups_to_avoid = culprits;
            cool_downs.failed_consolidation = (saved <= spent).then(|| RemovalFailure {
                until: now.checked_add(pause).unwrap_or(now),
                count: count.saturating_add(1),
                cause: failure
                    .as_ref()
                    .map_or("its new nodes cost as much as the old ones", |(_, cause)| cause)
                    .into(),
            });
        }
        self.plan.has_ended_consolidation = true;
        self.plan.consolidation_notices.push(match failure {
            None => ConsolidationNotice::Finished(consolidation.clone()),
            Some((left, cause)) => ConsolidationNotice::Abandoned(left, cause.into()),
        });
    }
}

fn wait(timeout: SignedDuration, failure: String) -> Wait<(), String> {
    Wait { status: (), timeout, when_overdue: Overdue::End(failure) }
}

/// Counts from the end of the last removal, since a busy cluster always has some pod on its way.
const MAX_WAIT_FOR_REPLACEMENTS: SignedDuration = SignedDuration::from_mins(2);
const ORDER_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);
/// How long to wait for something that should end by itself, such as a rollout.
const STALL_TIMEOUT: SignedDuration = SignedDuration::from_mins(15);
const SHORTEST_BACKOFF: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_hours(24);
