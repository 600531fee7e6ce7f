//! Lists every obstacle to removing one node. The review stops at a node's first obstacle.

use std::sync::Arc;

use super::{
    blocker::{self, DrainBlocker},
    candidates::NodeChecks,
    decision::{KeepReason, RemovalDelay},
    rescheduling::Rescheduling,
    review::Reviewer,
    settling,
};
use crate::{
    config::Settings,
    model::{Name, Node, Pod},
    plan::{Facts, Inputs, PlanContext, RateLimits},
};

pub struct Inspection {
    /// The obstacles that concern the node or its group, and none of its pods.
    pub obstacles: Vec<KeepReason>,
    /// What a removal would have to wait for in the node's group.
    pub group_delays: Vec<RemovalDelay>,
    pub pods: Vec<InspectedPod>,
}

pub struct InspectedPod {
    pub pod: Arc<Pod>,
    /// Whether a drain would have to evict the pod. Any other pod ends with the node.
    pub must_move: bool,
    /// Whether its replacement would start first.
    pub is_surge: bool,
    pub obstacles: Vec<KeepReason>,
}

impl Reviewer {
    /// Assumes that every node stays, other than this one and those that are leaving already.
    pub fn inspect(&self, settings: &Settings, node: &Arc<Node>) -> Inspection {
        let (cluster, facts) = (&self.cluster, &Facts::default());
        let context =
            &PlanContext::new(Inputs { cluster, settings, facts, now: self.now }, RateLimits::UNLIMITED);
        let consolidation =
            cluster.state().removals.consolidation.as_ref().map(|operation| &operation.target);
        let checks = NodeChecks::new(context, &self.groups, &self.last_scale_up.starting, consolidation);
        let is_ours = |node: &Node| cluster.state().removals.under_way.contains_key(&node.name);
        let (leaving, mut staying): (Vec<_>, Vec<_>) =
            cluster.nodes().partition(|other| is_ours(other) || checks.is_removed_by_others(other));
        staying.sort_by_key(|other| other.name == node.name);
        let mut rescheduling = Rescheduling::new(context, &staying, &leaving);
        consolidation
            .filter(|it| it.turn_of(node).is_some())
            .into_iter()
            .for_each(|it| rescheduling.add_new_nodes(it, &self.last_scale_up.offers));
        let mut obstacles = if is_ours(node) { Vec::new() } else { checks.obstacles(node).collect() };
        obstacles.extend(rescheduling.keep_reason(node));

        let (mut gate, to_move, mut pods) = (context.gate(), context.pods_to_move(node), Vec::new());
        for pod in &to_move {
            let blocked = |blocker: DrainBlocker| KeepReason::Pod(pod.key.clone(), blocker.into());
            let mut obstacles: Vec<_> =
                blocker::all(context, &mut gate, pod).into_iter().map(blocked).collect();
            obstacles.extend(rescheduling.simulate_drain(&mut gate, node, &[pod]).err());
            let is_surge = context.gate_inputs().prefer_surge(blocker::request(cluster, pod)).is_surge();
            pods.push(InspectedPod { pod: Arc::clone(pod), must_move: true, is_surge, obstacles });
        }
        obstacles.extend(rescheduling.simulate_removal(&mut gate, node, &[]).err());
        let others =
            cluster.pods_on(&node.name).filter(|pod| !to_move.iter().any(|moved| Arc::ptr_eq(moved, pod)));
        pods.extend(others.map(|pod| InspectedPod {
            pod: pod.clone(),
            must_move: false,
            is_surge: false,
            obstacles: Vec::new(),
        }));
        let removals = &cluster.state().removals;
        let will_go_too =
            |other: &Name| removals.unneeded.contains_key(other) || removals.under_way.contains_key(other);
        let group_delays =
            checks.member(&node.name).filter(|_| !is_ours(node)).into_iter().flat_map(|member| {
                let unsettled = settling::unsettled_reason(&self.last_scale_up, member, will_go_too);
                [
                    (!self.last_scale_up.is_healthy_for(member.group))
                        .then_some(RemovalDelay::ClusterUnhealthy),
                    unsettled.map(|state| RemovalDelay::Unsettled(member.group.id.clone(), state)),
                ]
            });
        Inspection { obstacles, group_delays: group_delays.flatten().collect(), pods }
    }
}
