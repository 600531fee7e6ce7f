//! Decides which nodes to remove, and why each of the others stays.
//!
//! - `review` finds the unneeded nodes. It checks each node (`candidates`), each pod (`blocker`), and the room on
//!   other nodes (`rescheduling`).
//! - `timing` says when the removal of an unneeded node may begin, and [`plan`] begins it.
//! - `removal` takes a removal through its steps, which wait for `volumes` and for the group's `settling`.
//! - `drain` chooses the pods to evict for the removals.
//! - `consolidation` chooses nodes to replace by cheaper ones, whose removals are then like any other.
//! - `inspection` lists every obstacle of one node, for `explain`.
//! - `outlook` says which nodes will be left in the end, and what they will cost.

mod blocker;
mod candidates;
mod consolidation;
mod decision;
mod drain;
mod inspection;
mod outlook;
mod removal;
mod rescheduling;
mod review;
mod settling;
#[cfg(test)]
mod tests;
mod timing;
mod utilization;
mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::SignedDuration;

pub(super) use self::drain::{DrainedPod, choose_evictions};
use self::{
    candidates::{Membership, NodeChecks},
    removal::{Ending, LeavingNode},
    review::Unneeded,
};
pub use self::{
    consolidation::{ConsolidationNotice, SearchLog},
    decision::{DrainWait, KeepReason, NodeDecision, RemovalDelay, RemovalStatus, UndoCause},
    inspection::{InspectedPod, Inspection},
    outlook::{CostlyObstacle, Outlook, Total},
    review::{NodeReview, Reviewer},
};
use super::{GroupResize, NodeEffects, PlanContext, Planner, scale_up};
use crate::{
    capacity::GroupOffer,
    model::{Mark, Name, Node, NodeGroup, NodeGroups},
    state::{Removal, RemovalCause, Removals, Step, Undo},
};

#[derive(Default)]
pub(super) struct Plan {
    pub removals: Removals,
    pub verdicts: BTreeMap<Name, NodeVerdict>,
    pub ended_early: Vec<(Arc<Node>, KeepReason)>,
    pub effects: NodeEffects,
    /// The orders of the consolidation.
    pub orders: Vec<GroupResize>,
    /// How many of the removals are new.
    pub begun: u64,
    pub consolidation_notices: Vec<ConsolidationNotice>,
    pub has_ended_consolidation: bool,
}

#[derive(Clone)]
pub struct NodeVerdict {
    pub node: Arc<Node>,
    pub group: Option<Name>,
    pub decision: NodeDecision,
    /// What an unneeded node must wait for besides the delay in `decision`.
    pub further_delays: Vec<RemovalDelay>,
}

/// What scale-down needs to know about the last scale-up.
#[derive(Clone, Default)]
pub(super) struct ScaleUpSummary {
    pub is_cluster_healthy: bool,
    /// If the cluster is unhealthy only because of one group's nodes, that group.
    pub unhealthy_only_in: Option<Name>,
    /// The groups that have nodes on their way.
    pub growing_groups: BTreeSet<Name>,
    /// The nodes that have registered but not finished starting.
    pub starting: BTreeSet<Name>,
    pub resized_groups: BTreeSet<Name>,
    /// The existing nodes that pending pods were placed on, instead of ordering nodes for those pods.
    pub nodes_needed_by_pending_pods: BTreeSet<Name>,
    pub offers: Arc<[GroupOffer]>,
    pub max_new_nodes: u32,
}

impl ScaleUpSummary {
    /// Whether the cluster is healthy enough for this group to shrink.
    fn is_healthy_for(&self, group: &NodeGroup) -> bool {
        self.is_cluster_healthy || self.unhealthy_only_in.as_ref().is_some_and(|id| *id != group.id)
    }
    /// Whether the group cannot lose a node now.
    fn holds_up(&self, group: &NodeGroup) -> bool {
        group.is_rolling_out
            || group.unsettled.is_some()
            || group.present().any(|instance| instance.goes_first.is_some())
            || self.growing_groups.contains(&group.id)
            || !self.is_healthy_for(group)
    }

    pub fn of(plan: &scale_up::Plan) -> Self {
        let resized = plan
            .scale_ups
            .iter()
            .map(|up| &up.group)
            .chain(plan.withdrawals.iter().map(|withdrawal| &withdrawal.group));
        Self {
            is_cluster_healthy: plan.health.is_healthy,
            unhealthy_only_in: plan.health.unhealthy_only_in.clone(),
            growing_groups: plan
                .groups
                .iter()
                .filter(|it| it.health.is_growing)
                .map(|it| it.id.clone())
                .collect(),
            starting: plan.starting.clone(),
            offers: plan.offers.clone(),
            max_new_nodes: plan.max_new_nodes,
            resized_groups: resized.cloned().collect(),
            nodes_needed_by_pending_pods: plan
                .answers
                .iter()
                .filter_map(|(_, answer)| answer.existing_node())
                .cloned()
                .collect(),
        }
    }
}

struct ScaleDown<'a, 'c> {
    context: &'a PlanContext<'c>,
    planner: &'a Planner,
    candidates: NodeChecks<'a, 'c>,
    plan: Plan,
}

/// The review may be some seconds old, so this repeats the checks of each node. Pod blockers and room are checked again
/// at each eviction.
pub(super) fn plan(
    context: &PlanContext,
    planner: &Planner,
    groups: &NodeGroups,
    review: &NodeReview,
) -> Plan {
    let (cluster, mut removals) = (context.cluster, context.cluster.state().removals.clone());
    removals.consolidation =
        removals.consolidation.or_else(|| Some(review.proposal.clone()?.begin(context.now)));
    let consolidation = removals.consolidation.clone().map(|operation| operation.target);
    let candidates =
        NodeChecks::new(context, groups, &planner.last_scale_up.starting, consolidation.as_ref());
    // Clear the unneeded timers, which `begin_or_delay_removal` restores. Keep the timer of a node whose provider
    // cannot be listed.
    let is_unlisted =
        |name: &Name| groups.is_partial && cluster.node(name).is_some() && candidates.member(name).is_none();
    removals.unneeded.retain(|name, _| is_unlisted(name));
    removals
        .under_way
        .retain(|name, removal| cluster.node(name).is_some_and(|node| node.uid == removal.target.uid));
    removals.failures.retain(|name, failure| {
        cluster.node(name).is_some() && context.now.duration_since(failure.until) < FAILURE_RETENTION
    });
    let mut this = ScaleDown { context, planner, candidates, plan: Plan { removals, ..Plan::default() } };
    this.advance_removals(review);
    for (reviewed, finding) in &review.findings {
        let node = cluster.node(&reviewed.name).filter(|node| node.uid == reviewed.uid);
        if let Some(node) = node.filter(|node| !this.plan.verdicts.contains_key(&node.name)) {
            let outcome = finding.as_ref().map_err(Clone::clone);
            if let Err(reason) = outcome.and_then(|unneeded| this.begin_or_delay_removal(node, unneeded)) {
                this.record_verdict(node, NodeDecision::Stays(reason));
            }
        }
    }
    this.advance_consolidation(review);
    this.update_marks();
    this.plan
}

impl<'a> ScaleDown<'a, '_> {
    fn advance_removals(&mut self, review: &NodeReview) {
        let (context, mut under_way) = (self.context, Vec::from_iter(self.plan.removals.under_way.clone()));
        // The oldest removals are counted first, so that the newest removals are undone if a minimum has been raised.
        under_way.sort_by_key(|(_, removal)| removal.began);
        let mut to_ask = BTreeMap::<_, Vec<_>>::new();
        for (name, mut removal) in under_way {
            let Some(node) = context.cluster.node(&name) else { continue };
            let member = self.candidates.member(&name);
            let mut others = self.plan.removals.under_way.values();
            let is_queued = member.is_none_or(|member| member.instance.goes_first.is_none())
                && others.any(|other| {
                    other.step == Step::RemoveMachine && other.target.group == removal.target.group
                });
            let (planner, candidates) = (self.planner, &self.candidates);
            let leaving = LeavingNode { context, planner, candidates, review, node, is_queued };
            match leaving.advance(&mut removal) {
                Ok(status) => {
                    if planner.last_pods_evicted.get(&name) != Some(&removal.step) {
                        let last_pods = removal::last_pods(context, node, removal.step, removal.target.cause);
                        self.plan.effects.last_pods.extend(last_pods);
                    }
                    if let Some(member) = member.filter(|_| status == RemovalStatus::AskNow) {
                        to_ask.entry(&member.group.id).or_default().push((node, member));
                    }
                    self.candidates.count_removal(node, &removal);
                    self.plan.removals.under_way.insert(name, removal);
                    self.record_verdict(node, NodeDecision::Goes(status));
                }
                Err(ending) => self.end_removal(node, ending),
            }
        }
        to_ask.into_values().for_each(|nodes| self.ask_provider(&nodes));
    }

    /// Removes these nodes of one group in one request, unless a node that must go with them is not among them.
    fn ask_provider(&mut self, nodes: &[(&Arc<Node>, Membership)]) {
        let Some((_, first @ Membership { group, .. })) = nodes.first() else { return };
        let goes_too = |other: &Name| nodes.iter().any(|(node, _)| node.name == *other);
        if let Some(state) = settling::unsettled_reason(&self.planner.last_scale_up, *first, goes_too) {
            let status = RemovalStatus::GroupUnsettled(group.id.clone(), state);
            return nodes
                .iter()
                .for_each(|(node, _)| self.record_verdict(node, NodeDecision::Goes(status.clone())));
        }
        self.note_shrinking(&group.id);
        self.plan.effects.resizes.push(GroupResize {
            group: (*group).clone(),
            to: group.target.saturating_sub(nodes.len() as u32),
            instances: nodes.iter().map(|(_, member)| member.instance.id.clone()).collect(),
            nodes: nodes.iter().map(|(node, _)| Arc::clone(node)).collect(),
            planned_at: self.context.now,
        });
    }

    fn end_removal(&mut self, node: &Arc<Node>, ending: Ending) {
        self.plan.removals.under_way.remove(&node.name);
        let reason = match ending {
            Ending::Undone(cause) => KeepReason::Undone(cause.into()),
            Ending::Failed(cause) => {
                KeepReason::Failed(self.plan.removals.fail(&node.name, cause, self.context.now))
            }
        };
        self.plan.ended_early.push((node.clone(), reason.clone()));
        self.record_verdict(node, NodeDecision::Stays(reason));
    }

    fn begin_or_delay_removal(&mut self, node: &'a Arc<Node>, reviewed: &Unneeded) -> Result<(), KeepReason> {
        let (PlanContext { cluster, now, .. }, candidate) = (self.context, self.candidates.check(node)?);
        let (group, pods) = (candidate.member.group, candidate.pods.len());
        self.candidates.minimums.count_as_removed(node, group);
        let earlier = cluster.state().removals.unneeded.get(&node.name).copied();
        let since =
            earlier.filter(|since| node.created.is_none_or(|created| created <= *since)).unwrap_or(*now);
        let removals = &mut self.plan.removals;
        let mut delays = timing::delays(self.context, self.planner, removals, &candidate, reviewed, since);
        let is_taken_back = self.candidates.is_taken_back(node);
        delays.retain(|it| {
            !(is_taken_back && matches!(it, RemovalDelay::UnneededTime(..) | RemovalDelay::CoolDown(..)))
        });
        let consolidation = removals.consolidation.as_ref().filter(|it| it.target.turn_of(node).is_some());
        let is_consolidated = consolidation.is_some();
        let mut delays = match consolidation {
            Some(operation) => Self::delays_of_old_node(self.context, operation, delays),
            None => delays,
        }
        .into_iter();
        if let Some(delay) = delays.next() {
            removals.unneeded.insert(node.name.clone(), since);
            let verdict = NodeVerdict {
                further_delays: delays.collect(),
                ..self.verdict(node, NodeDecision::Waits(delay))
            };
            self.plan.verdicts.insert(node.name.clone(), verdict);
            return Ok(());
        }
        let cause = match pods {
            _ if is_taken_back => RemovalCause::TakenBack,
            0 if node.ready => RemovalCause::Empty,
            _ if node.ready && is_consolidated => RemovalCause::Consolidated,
            _ if node.ready => RemovalCause::Underutilized,
            _ => RemovalCause::Unready,
        };
        let removal =
            Removal { uid: node.uid.clone(), group: group.id.clone(), cause, pods, refused_eviction: None };
        removals.under_way.insert(node.name.clone(), removal.begin(*now));
        self.plan.begun += 1;
        let status = RemovalStatus::Begins { cause, pods, utilization: candidate.utilization };
        self.record_verdict(node, NodeDecision::Goes(status));
        Ok(())
    }

    /// A node has the hard taint while it has an operation, and the soft taint while its removal waits. A terminating
    /// node keeps its taint, and any other node has none.
    fn update_marks(&mut self) {
        let PlanContext { cluster, settings, now, .. } = self.context;
        let (is_standing_by, mut soft_taint_changes) =
            (cluster.reason_not_to_change_nodes(settings, *now).is_some(), 0);
        for NodeVerdict { node, decision, further_delays, .. } in self.plan.verdicts.values() {
            let removal = self.plan.removals.under_way.get(&node.name);
            let wanted = match decision {
                _ if removal
                    .is_some_and(|removal| removal.undos_so_far().any(|undo| undo == Undo::RemoveTaint)) =>
                {
                    Some(Mark::Leaving)
                }
                NodeDecision::Waits(RemovalDelay::Consolidation(..))
                    if self.plan.removals.consolidation.is_none() =>
                {
                    None
                }
                // The pods of the better nodes must not be turned away.
                NodeDecision::Waits(delay)
                    if further_delays
                        .iter()
                        .chain([delay])
                        .any(|it| *it == RemovalDelay::BetterNodesFirst) =>
                {
                    None
                }
                NodeDecision::Waits(_) if !is_standing_by => Some(Mark::Unneeded),
                _ if self.candidates.is_terminating(node) => node.mark(),
                _ => None,
            };
            // All of a consolidation's old nodes must turn pods away before the first of them is drained.
            let is_soft = ![wanted, node.mark()].contains(&Some(Mark::Leaving))
                && self.candidates.turn_of(node).is_none();
            let has_lost_its_taint = wanted == Some(Mark::Leaving) && node.tainted_for_removal_at().is_none();
            if (wanted != node.mark() || has_lost_its_taint)
                && (!is_soft || soft_taint_changes < MAX_SOFT_TAINT_CHANGES)
            {
                soft_taint_changes += usize::from(is_soft);
                self.plan.effects.marks.push((node.clone(), wanted));
            }
        }
    }

    fn record_verdict(&mut self, node: &Arc<Node>, decision: NodeDecision) {
        self.plan.verdicts.insert(node.name.clone(), self.verdict(node, decision));
    }

    fn verdict(&self, node: &Arc<Node>, decision: NodeDecision) -> NodeVerdict {
        let group = self.candidates.member(&node.name).map(|member| member.group.id.clone());
        NodeVerdict { node: node.clone(), group, decision, further_delays: Vec::new() }
    }
}

/// How many nodes may gain or lose the soft `Mark::Unneeded` taint in one pass.
const MAX_SOFT_TAINT_CHANGES: usize = 10;
const FAILURE_RETENTION: SignedDuration = SignedDuration::from_hours(24);
