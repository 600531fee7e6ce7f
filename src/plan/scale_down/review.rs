//! Finds the nodes that are not needed. This is the slow part of scale-down, so it works on a snapshot and
//! changes nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    ScaleUpSummary,
    blocker::{self, DrainBlocker},
    candidates::{Candidate, NodeChecks},
    consolidation::{self, NotConsolidated, Search, SearchLog},
    decision::{KeepReason, RemovalDelay},
    rescheduling::Rescheduling,
};
use crate::{
    capacity::Reservations,
    cluster::Cluster,
    config::Settings,
    gate::Gate,
    model::{Key, Name, Node, NodeGroups, Pod},
    plan::{Facts, Inputs, PlanContext, RateLimits},
    state::{Consolidation, Step},
};

pub struct Reviewer {
    pub(in crate::plan) cluster: Cluster,
    pub(in crate::plan) groups: NodeGroups,
    pub(in crate::plan) last_scale_up: ScaleUpSummary,
    pub(in crate::plan) search_log: SearchLog,
    pub(in crate::plan) now: Timestamp,
}

#[derive(Default)]
pub struct NodeReview {
    /// The result for each node that is not being removed. The unneeded nodes are in the order in which their removals
    /// may begin.
    pub(super) findings: Vec<(Arc<Node>, Result<Unneeded, KeepReason>)>,
    /// The nodes that are being removed, but that a pod now needs.
    pub(super) needed_again: BTreeMap<Name, KeepReason>,
    /// A new consolidation. The findings are as if it were under way.
    pub(super) proposal: Option<Consolidation>,
    /// Whether right-sizing has begun on the nodes of a consolidation that has done nothing yet.
    pub(super) is_consolidation_early: bool,
    /// `None` if this review did not search for a consolidation.
    pub(in crate::plan) search_log: Option<SearchLog>,
}

pub(super) struct Unneeded {
    /// The UIDs of the pods that room was found for.
    pub pods: BTreeSet<Name>,
    /// Why one of those pods cannot be evicted yet.
    pub delay: Option<RemovalDelay>,
    /// A growing pod whose room those pods could take.
    pub growth_at_risk: Option<Key>,
    /// Whether so many pods are changing their size that other nodes may soon be the best to remove.
    pub awaits_right_sizing: bool,
    /// Whether other nodes save more together, and their pods may need this node's room.
    pub is_second_choice: bool,
}

impl Reviewer {
    pub fn review(&self, settings: &Settings) -> NodeReview {
        let (cluster, facts) = (&self.cluster, &Facts::default());
        let context =
            &PlanContext::new(Inputs { cluster, settings, facts, now: self.now }, RateLimits::UNLIMITED);
        let (proposal, search_log) =
            self.search(context).map(|Search { proposal, log }| (proposal, Some(log))).unwrap_or_default();
        let under_way = cluster.state().removals.consolidation.as_ref();
        let (consolidation, step) =
            under_way.map_or((proposal.as_ref(), Step::ConfirmSaving), |it| (Some(&it.target), it.step));
        let (mut review, log) = (
            self.find_unneeded(context, consolidation, step),
            search_log.as_ref().unwrap_or(&self.search_log),
        );
        if let Some(Consolidation { old_nodes, kept_nodes, .. }) =
            consolidation.filter(|_| step == Step::ConfirmSaving)
        {
            let names = old_nodes.iter().map(|old| &old.name).chain(kept_nodes);
            let nodes: Vec<_> = names.filter_map(|name| cluster.node(name)).collect();
            review.is_consolidation_early =
                log.waits_for_right_sizing(self.now) && consolidation::is_being_right_sized(context, &nodes);
        }
        for (node, finding) in review.findings.iter_mut().filter(|_| settings.nodes.scale_down.consolidate) {
            let cause = if consolidation.is_some() {
                &NotConsolidated::AnotherUnderWay
            } else {
                log.outcome_for(&node.name)
            };
            match finding {
                Ok(unneeded) => unneeded.awaits_right_sizing = *cause == NotConsolidated::RightSizing,
                Err(KeepReason::Utilized(utilization)) => {
                    *finding = Err(KeepReason::NotConsolidated(utilization.clone(), cause.clone()))
                }
                Err(_) => {}
            }
        }
        NodeReview { proposal, search_log, ..review }
    }

    /// `step` is how far the consolidation has come.
    fn find_unneeded<'c>(
        &self,
        context: &'c PlanContext<'c>,
        consolidation: Option<&Consolidation>,
        step: Step,
    ) -> NodeReview {
        let (cluster, removals) = (&self.cluster, &self.cluster.state().removals);
        let mut candidates =
            NodeChecks::new(context, &self.groups, &self.last_scale_up.starting, consolidation);
        let removal_of =
            |node: &Node| removals.under_way.get(&node.name).filter(|removal| removal.target.uid == node.uid);
        let (mut leaving, others): (Vec<_>, Vec<_>) =
            cluster.nodes().partition(|node| removal_of(node).is_some());
        for node in &leaving {
            if let Some(removal) = removal_of(node) {
                candidates.count_removal(node, removal);
            }
        }

        let (mut review, mut destinations, mut underutilized) =
            (NodeReview::default(), Vec::new(), Vec::new());
        for node in others {
            match candidates.check(node) {
                Ok(candidate) => underutilized.push(candidate),
                Err(reason) => {
                    if candidates.is_removed_by_others(node) { &mut leaving } else { &mut destinations }
                        .push(node);
                    review.findings.push((node.clone(), Err(reason)));
                }
            }
        }
        if underutilized.is_empty() && !removals.has_steps_left() {
            return review;
        }
        let best = match context.settings.nodes.scale_down.consolidate {
            true => BTreeMap::new(),
            false => consolidation::best_to_remove(context, &candidates, &underutilized),
        };
        self.sort(&best, &candidates, &mut underutilized);
        // Pods move to the nodes that stay anyway, and then to the candidates that would be removed last.
        destinations.extend(underutilized.iter().rev().map(|candidate| candidate.node));
        let (mut rescheduling, mut gate) =
            (Rescheduling::new(context, &destinations, &leaving), context.gate());
        if let Some(consolidation) = consolidation {
            rescheduling.begin_consolidation(consolidation);
            if step != Step::RemoveNodes {
                rescheduling.add_new_nodes(consolidation, &self.last_scale_up.offers);
            }
        }
        for node in leaving.into_iter().filter(|node| removal_of(node).is_some_and(|it| it.can_be_undone())) {
            let reason = rescheduling.place_unplaced_pod_on(node).or_else(|| {
                // If the node's pods no longer fit elsewhere, the drain finds that out and reports it. But the drain
                // does not see the pods that someone else has yet to evict.
                let no_place =
                    rescheduling.simulate_drain(&mut gate, node, &context.pods_to_move(node)).err();
                no_place.filter(|_| rescheduling.has_displaced_pods)
            });
            review.needed_again.extend(reason.map(|reason| (node.name.clone(), reason)));
        }
        let (mut reservations, mut unneeded) = (context.reservations(), 0);
        for candidate in underutilized {
            if candidates.turn_of(candidate.node).is_none() {
                rescheduling.end_consolidation();
            }
            let finding = match unneeded {
                MAX_UNNEEDED.. => Err(KeepReason::Unreviewed),
                _ => review_candidate(
                    context,
                    &candidate,
                    &mut candidates,
                    &mut gate,
                    &mut reservations,
                    &mut rescheduling,
                ),
            };
            unneeded += usize::from(finding.is_ok());
            review.findings.push((candidate.node.clone(), finding));
        }
        self.mark_second_choices(&best, &candidates, &mut review);
        let drains = review.findings.iter_mut().filter_map(|(_, finding)| finding.as_mut().ok());
        let drains: Vec<_> = drains.filter(|unneeded| !unneeded.pods.is_empty()).collect();
        if !drains.is_empty() {
            let at_risk =
                rescheduling.pod_whose_growth_is_at_risk(drains.iter().map(|it| it.pods.len()).sum());
            let is_early = !context.settings.nodes.scale_down.consolidate
                && consolidation::is_too_early_to_choose(context, &candidates);
            for unneeded in drains {
                (unneeded.growth_at_risk, unneeded.awaits_right_sizing) = (at_risk.clone(), is_early);
            }
        }
        review
    }

    /// Only while one of the best nodes can really be drained.
    fn mark_second_choices(
        &self,
        best: &BTreeMap<&Name, Option<usize>>,
        checks: &NodeChecks,
        review: &mut NodeReview,
    ) {
        let can_go = |(node, finding): &(Arc<Node>, Result<Unneeded, KeepReason>)| {
            matches!(best.get(&node.name), Some(Some(_)))
                && finding.as_ref().is_ok_and(|it| it.delay.is_none() && !it.pods.is_empty())
                && checks.member(&node.name).is_some_and(|member| !self.last_scale_up.holds_up(member.group))
        };
        if review.findings.iter().any(can_go) {
            let others = review.findings.iter_mut().filter(|(node, _)| best.get(&node.name) == Some(&None));
            others.flat_map(|(_, finding)| finding).for_each(|unneeded| unneeded.is_second_choice = true);
        }
    }

    /// A consolidation's old nodes go first. Then come empty nodes, unready nodes, the longest unneeded, those whose
    /// removal saves the most, and the least utilized. The nodes of a group that cannot lose a node now come last, so that
    /// they use up no other group's turn.
    fn sort<'a, 'c>(
        &self,
        best: &BTreeMap<&Name, Option<usize>>,
        checks: &NodeChecks<'a, 'c>,
        candidates: &mut [Candidate<'a>],
    ) {
        let held_up = self.groups.usable.iter().filter(|group| self.last_scale_up.holds_up(group));
        let held_up: BTreeSet<_> = held_up.map(|group| &group.id).collect();
        // If only a node or two can go, the choice may keep changing, and must not keep resetting their time.
        let follows_the_search = best.values().flatten().count() > 2;
        candidates.sort_by_cached_key(|Candidate { node, member, utilization, pods }| {
            let since =
                self.cluster.state().removals.unneeded.get(&node.name).copied().unwrap_or(Timestamp::MAX);
            let rank = best.get(&node.name).copied().flatten().unwrap_or(usize::MAX);
            (
                checks.turn_of(node).unwrap_or(usize::MAX),
                held_up.contains(&member.group.id),
                !pods.is_empty(),
                node.ready,
                follows_the_search.then_some(rank),
                since,
                rank,
                utilization.ratio.to_bits(),
            )
        });
    }
}

fn review_candidate(
    context: &PlanContext,
    Candidate { node, member, pods, .. }: &Candidate,
    candidates: &mut NodeChecks,
    gate: &mut Gate,
    reservations: &mut Reservations,
    rescheduling: &mut Rescheduling,
) -> Result<Unneeded, KeepReason> {
    let mut delay = None;
    for pod in pods {
        match blocker::check(context, gate, pod) {
            Ok(()) => {}
            Err(blocker) if blocker.is_temporary() => {
                delay = delay.or(Some(RemovalDelay::Pod(pod.key.clone(), blocker)))
            }
            Err(blocker) => return Err(KeepReason::Pod(pod.key.clone(), blocker.into())),
        }
    }
    candidates.minimums.check(node, member.group)?;
    rescheduling.keep_reason(node).map_or(Ok(()), Err)?;
    let is_contested = |pod: &&&Arc<Pod>| {
        pod.controller.is_some() && reservations.is_contested(pod, || context.replacement(pod))
    };
    if let Some(pod) = pods.iter().find(is_contested) {
        return Err(KeepReason::Pod(pod.key.clone(), DrainBlocker::NoPlace.into()));
    }
    rescheduling.simulate_removal(gate, node, pods)?;
    candidates.minimums.count_as_removed(node, member.group);
    Ok(Unneeded {
        pods: pods.iter().map(|pod| pod.uid.clone()).collect(),
        delay,
        growth_at_risk: None,
        awaits_right_sizing: false,
        is_second_choice: false,
    })
}

/// Limits how long a review takes.
const MAX_UNNEEDED: usize = 500;
