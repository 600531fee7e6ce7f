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
    decision::{KeepReason, RemovalDelay},
    rescheduling::Rescheduling,
};
use crate::{
    capacity::Reservations,
    cluster::Cluster,
    config::Settings,
    gate::Gate,
    model::{Key, Name, Node, NodeGroup, NodeGroups, Pod},
    plan::{Facts, Inputs, PlanContext, RateLimits},
};

pub struct Reviewer {
    pub(in crate::plan) cluster: Cluster,
    pub(in crate::plan) groups: NodeGroups,
    pub(in crate::plan) last_scale_up: ScaleUpSummary,
    pub(in crate::plan) now: Timestamp,
}

#[derive(Default)]
pub struct NodeReview {
    /// The result for each node that is not being removed. The unneeded nodes are in the order in which their removals
    /// may begin.
    pub(super) findings: Vec<(Arc<Node>, Result<Unneeded, KeepReason>)>,
    /// The nodes that are being removed, but that a pod now needs.
    pub(super) needed_again: BTreeMap<Name, KeepReason>,
}

pub(super) struct Unneeded {
    /// The UIDs of the pods that room was found for.
    pub pods: BTreeSet<Name>,
    /// Why one of those pods cannot be evicted yet.
    pub delay: Option<RemovalDelay>,
    /// A growing pod whose room those pods could take.
    pub growth_at_risk: Option<Key>,
}

impl Reviewer {
    pub fn review(&self, settings: &Settings) -> NodeReview {
        let (cluster, facts, removals) = (&self.cluster, &Facts::default(), &self.cluster.state().removals);
        let context =
            &PlanContext::new(Inputs { cluster, settings, facts, now: self.now }, RateLimits::UNLIMITED);
        let mut candidates = NodeChecks::new(context, &self.groups, &self.last_scale_up.starting);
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
        // Empty nodes go first, then unready nodes, then the longest unneeded, and then the least utilized. The nodes of
        // a group that cannot lose a node now come last, so that they use up no other group's turn.
        let is_held_up = |group: &&NodeGroup| {
            group.is_rolling_out
                || group.unsettled.is_some()
                || group.present().any(|instance| instance.goes_first.is_some())
                || self.last_scale_up.growing_groups.contains(&group.id)
                || !self.last_scale_up.is_healthy_for(group)
        };
        let held_up: BTreeSet<_> =
            self.groups.usable.iter().filter(is_held_up).map(|group| &group.id).collect();
        underutilized.sort_by_key(|Candidate { node, member, utilization, pods }| {
            let since = removals.unneeded.get(&node.name).copied().unwrap_or(Timestamp::MAX);
            (
                held_up.contains(&member.group.id),
                !pods.is_empty(),
                node.ready,
                since,
                utilization.ratio.to_bits(),
            )
        });
        // Pods move to the nodes that stay anyway, and then to the candidates that would be removed last.
        destinations.extend(underutilized.iter().rev().map(|candidate| candidate.node));
        let (mut rescheduling, mut gate) =
            (Rescheduling::new(context, &destinations, &leaving), context.gate());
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
        let drains = review.findings.iter_mut().filter_map(|(_, finding)| finding.as_mut().ok());
        let drains: Vec<_> = drains.filter(|unneeded| !unneeded.pods.is_empty()).collect();
        if !drains.is_empty() {
            let at_risk =
                rescheduling.pod_whose_growth_is_at_risk(drains.iter().map(|it| it.pods.len()).sum());
            drains.into_iter().for_each(|unneeded| unneeded.growth_at_risk.clone_from(&at_risk));
        }
        review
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
    rescheduling.simulate_drain(gate, node, pods)?;
    candidates.minimums.count_as_removed(node, member.group);
    Ok(Unneeded { pods: pods.iter().map(|pod| pod.uid.clone()).collect(), delay, growth_at_risk: None })
}

/// Limits how long a review takes.
const MAX_UNNEEDED: usize = 500;
