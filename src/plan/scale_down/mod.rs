//! Decides which nodes to remove, and why each of the others stays.
//!
//! - `review` finds the unneeded nodes. It checks each node (`candidates`), each pod (`blocker`), and the room on
//!   other nodes (`rescheduling`).
//! - `timing` says when the removal of an unneeded node may begin, and [`plan`] begins it.
//! - `removal` takes a removal through its steps.
//! - `drain` chooses the pods to evict for the removals.

mod blocker;
mod candidates;
mod decision;
mod drain;
mod removal;
mod rescheduling;
mod review;
#[cfg(test)]
mod tests;
mod timing;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::SignedDuration;

pub(super) use self::drain::choose_evictions;
use self::{
    candidates::{Membership, NodeChecks},
    removal::{Ending, LeavingNode},
    review::Unneeded,
};
pub use self::{
    decision::{DrainWait, KeepReason, NodeDecision, RemovalDelay, RemovalStatus},
    review::{NodeReview, Reviewer},
};
use super::{GroupResize, NodeEffects, PlanContext, Planner, scale_up};
use crate::{
    model::{Mark, Name, Node, NodeGroups},
    state::{Removal, RemovalCause, Removals, Step, Undo},
};

#[derive(Default)]
pub(super) struct Plan {
    pub removals: Removals,
    pub verdicts: BTreeMap<Name, NodeVerdict>,
    pub ended_early: Vec<(Arc<Node>, KeepReason)>,
    pub effects: NodeEffects,
    /// How many of the removals are new.
    pub begun: u64,
}

pub struct NodeVerdict {
    pub node: Arc<Node>,
    pub group: Option<Name>,
    pub decision: NodeDecision,
}

/// What scale-down needs to know about the last scale-up.
#[derive(Default)]
pub(super) struct ScaleUpSummary {
    pub is_cluster_healthy: bool,
    /// The nodes that have registered but not finished starting.
    pub starting: BTreeSet<Name>,
    pub resized_groups: BTreeSet<Name>,
    /// The existing nodes that pending pods were placed on, instead of ordering nodes for those pods.
    pub nodes_needed_by_pending_pods: BTreeSet<Name>,
}

impl ScaleUpSummary {
    pub fn of(plan: &scale_up::Plan) -> Self {
        let resized = plan
            .scale_ups
            .iter()
            .map(|up| &up.group)
            .chain(plan.withdrawals.iter().map(|withdrawal| &withdrawal.group));
        Self {
            is_cluster_healthy: plan.health.is_healthy,
            starting: plan.starting.clone(),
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
    let (cluster, candidates) =
        (context.cluster, NodeChecks::new(context, groups, &planner.last_scale_up.starting));
    let mut removals = cluster.state().removals.clone();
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
            let decision = finding
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|unneeded| this.begin_or_delay_removal(node, unneeded));
            this.record_verdict(node, decision.unwrap_or_else(NodeDecision::Stays));
        }
    }
    this.update_marks();
    this.plan
}

impl<'a> ScaleDown<'a, '_> {
    fn advance_removals(&mut self, review: &NodeReview) {
        let (context, mut under_way) = (self.context, Vec::from_iter(self.plan.removals.under_way.clone()));
        // The oldest removals are counted first, so that the newest removals are undone if a minimum has been raised.
        under_way.sort_by_key(|(_, removal)| removal.began);
        for (name, mut removal) in under_way {
            let Some(node) = context.cluster.node(&name) else { continue };
            let mut others = self.plan.removals.under_way.values();
            let is_queued = others
                .any(|other| other.step == Step::RemoveMachine && other.target.group == removal.target.group);
            let (planner, candidates) = (self.planner, &self.candidates);
            let leaving = LeavingNode { context, planner, candidates, review, node, is_queued };
            match leaving.advance(&mut removal) {
                Ok(status) => {
                    let (effects, member) = (&mut self.plan.effects, self.candidates.member(&name));
                    if removal.step == Step::StopLastPods && !planner.last_pods_evicted.contains(&name) {
                        effects.last_pods.extend(removal::last_pods(context, node, removal.target.cause));
                    }
                    if let Some(Membership { group, instance }) =
                        member.filter(|_| status == RemovalStatus::AskNow)
                    {
                        effects.resizes.push(GroupResize {
                            group: group.clone(),
                            to: group.target.saturating_sub(1),
                            instances: vec![instance.id.clone()],
                            node: Some(node.clone()),
                            planned_at: context.now,
                        });
                    }
                    self.candidates.count_removal(node, &removal);
                    self.plan.removals.under_way.insert(name, removal);
                    self.record_verdict(node, NodeDecision::Goes(status));
                }
                Err(ending) => self.end_removal(node, ending),
            }
        }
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

    fn begin_or_delay_removal(
        &mut self,
        node: &'a Arc<Node>,
        reviewed: &Unneeded,
    ) -> Result<NodeDecision, KeepReason> {
        let (PlanContext { cluster, now, .. }, candidate) = (self.context, self.candidates.check(node)?);
        let (group, pods) = (candidate.member.group, candidate.pods.len());
        self.candidates.minimums.count_as_removed(node, group);
        let earlier = cluster.state().removals.unneeded.get(&node.name).copied();
        let since =
            earlier.filter(|since| node.created.is_none_or(|created| created <= *since)).unwrap_or(*now);
        let removals = &mut self.plan.removals;
        if let Some(delay) = timing::delay(self.context, self.planner, removals, &candidate, reviewed, since)
        {
            removals.unneeded.insert(node.name.clone(), since);
            return Ok(NodeDecision::Waits(delay));
        }
        let cause = match pods {
            0 if node.ready => RemovalCause::Empty,
            _ if node.ready => RemovalCause::Underutilized,
            _ => RemovalCause::Unready,
        };
        let removal =
            Removal { uid: node.uid.clone(), group: group.id.clone(), cause, pods, refused_eviction: None };
        removals.under_way.insert(node.name.clone(), removal.begin(*now));
        self.plan.begun += 1;
        Ok(NodeDecision::Goes(RemovalStatus::Begins { cause, pods, utilization: candidate.utilization }))
    }

    /// A node has the hard taint while it has an operation, and the soft taint while its removal waits. A terminating
    /// node keeps its taint, and any other node has none.
    fn update_marks(&mut self) {
        let PlanContext { cluster, settings, now, .. } = self.context;
        let (is_standing_by, mut soft_taint_changes) =
            (cluster.reason_not_to_change_nodes(settings, *now).is_some(), 0);
        for NodeVerdict { node, decision, .. } in self.plan.verdicts.values() {
            let removal = self.plan.removals.under_way.get(&node.name);
            let wanted = match decision {
                _ if removal
                    .is_some_and(|removal| removal.undos_so_far().any(|undo| undo == Undo::RemoveTaint)) =>
                {
                    Some(Mark::Leaving)
                }
                NodeDecision::Waits(_) if !is_standing_by => Some(Mark::Unneeded),
                _ if self.candidates.is_terminating(node) => node.mark(),
                _ => None,
            };
            let is_soft = ![wanted, node.mark()].contains(&Some(Mark::Leaving));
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
        let group = self.candidates.member(&node.name).map(|member| member.group.id.clone());
        self.plan.verdicts.insert(node.name.clone(), NodeVerdict { node: node.clone(), group, decision });
    }
}

/// How many nodes may gain or lose the soft `Mark::Unneeded` taint in one pass.
const MAX_SOFT_TAINT_CHANGES: usize = 10;
const FAILURE_RETENTION: SignedDuration = SignedDuration::from_hours(24);
