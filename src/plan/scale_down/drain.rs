//! Chooses the pods to evict now from the nodes that are being drained.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    DrainWait,
    blocker::{self, DrainBlocker},
};
use crate::{
    capacity::NotReserved,
    model::{Mark, Name, Node, Pod, ResourceName},
    plan::{
        PlanContext, Planner,
        resize::{Approvals, LazyApprovals, SkipReason},
    },
    state::Removal,
};

#[derive(Default)]
pub struct Drains {
    pub evictions: Vec<DrainedPod>,
    /// By node, why its remaining pods are not evicted yet.
    pub waits: BTreeMap<Name, DrainWait>,
}

pub struct DrainedPod {
    pub pod: Arc<Pod>,
    /// Whether the replacement starts before the pod is evicted.
    pub is_surge: bool,
}

pub(in crate::plan) fn choose_evictions(
    context: &PlanContext,
    approvals: &mut LazyApprovals,
    inherited_removals: &BTreeSet<Name>,
) -> Drains {
    let (PlanContext { cluster, settings, now, .. }, mut drains) = (context, Drains::default());
    if cluster.reason_not_to_change_nodes(settings, *now).is_some() || !settings.nodes.scale_down.enabled {
        return drains;
    }
    for (name, removal) in &cluster.state().removals.under_way {
        let node = cluster
            .node(name)
            .filter(|node| node.uid == removal.target.uid && context.is_taint_in_effect(node));
        let node = node.filter(|_| removal.is_draining() && !inherited_removals.contains(name));
        let pods = node.map(|node| context.pods_to_move(node)).unwrap_or_default();
        if !pods.is_empty() {
            let wait = drain_node(context, approvals, &removal.target, &pods, &mut drains.evictions);
            drains.waits.extend(wait.map(|wait| (name.clone(), wait)));
        }
    }
    drains
}

/// Adds the pods to evict now to `evictions`. Returns why a remaining pod waits, and prefers a lasting reason.
fn drain_node(
    context: &PlanContext,
    approvals: &mut Approvals,
    removal: &Removal,
    pods: &[&Arc<Pod>],
    evictions: &mut Vec<DrainedPod>,
) -> Option<DrainWait> {
    // Evict nothing while any pod has a lasting blocker, or has just had its eviction refused.
    let refused = removal
        .refused_eviction
        .as_ref()
        .filter(|refused| context.now.duration_since(refused.at) < EVICTION_RETRY_DELAY);
    for pod in pods {
        let refusal = refused
            .filter(|refused| refused.pod == pod.key)
            .map(|refused| DrainBlocker::EvictionRefused(refused.message.clone()));
        let lasting = || {
            blocker::check(context, &mut approvals.gate, pod).err().filter(|blocker| !blocker.is_temporary())
        };
        if let Some(blocker) = refusal.or_else(lasting) {
            return Some(DrainWait::Blocked(pod.key.clone(), blocker));
        }
    }
    let mut wait = None;
    for pod in pods {
        match reserve_eviction(context, approvals, pod)
            .map_err(|blocker| DrainWait::Blocked(pod.key.clone(), blocker))
        {
            Ok(drained) => evictions.push(drained),
            Err(temporary) if temporary.is_temporary() => wait = wait.or(Some(temporary)),
            Err(lasting) => return Some(lasting),
        }
    }
    wait
}

fn reserve_eviction(
    context: &PlanContext,
    approvals: &mut Approvals,
    pod: &Arc<Pod>,
) -> Result<DrainedPod, DrainBlocker> {
    let replacement = || context.replacement(pod).pod.spec.clone();
    let request = approvals.choose_surge(blocker::request(context.cluster, pod), pod, replacement);
    let Approvals { gate, reservations, .. } = approvals;
    gate.check(request)?;
    if pod.controller.is_some() {
        let (replacement, old_pod) = (replacement(), request.old_pod());
        reservations.reserve(pod, &replacement, old_pod).map_err(|cause| match cause {
            NotReserved::NoNode(_) if gate.has_disruptions_in_flight() => SkipReason::OthersFirst.into(),
            NotReserved::NoNode(_) if reservations.is_room_being_freed(pod, &replacement, old_pod) => {
                SkipReason::RoomBeingFreed.into()
            }
            NotReserved::NoNode(_) => DrainBlocker::NoPlace,
            NotReserved::OthersFirst => SkipReason::OthersFirst.into(),
        })?;
    }
    gate.spend(request);
    Ok(DrainedPod { pod: pod.clone(), is_surge: request.is_surge() })
}

impl Planner {
    pub(in crate::plan) fn record_drain_waits(&mut self, waits: BTreeMap<Name, DrainWait>, now: Timestamp) {
        let removals = &self.state.removals.under_way;
        self.drains_blocked_since
            .retain(|node, since| removals.get(node).is_some_and(|removal| removal.progressed <= *since));
        for (node, _) in waits.iter().filter(|(_, wait)| !wait.is_temporary()) {
            self.drains_blocked_since.entry(node.clone()).or_insert(now);
        }
        self.drain_waits = waits;
    }
}

impl<'a> PlanContext<'a> {
    /// Whether the scheduler has had time to see plimsoll's taint.
    pub(super) fn is_taint_in_effect(&self, node: &Node) -> bool {
        let delay = self.settings.nodes.scale_down.delay_after_taint.0;
        node.mark() == Some(Mark::Leaving)
            && node.tainted_for_removal_at().is_some_and(|at| self.now.duration_since(at) >= delay)
    }

    /// The pods that a drain must evict. The largest come first, because they fit the fewest nodes. Pods with
    /// pod affinity come last, so that they can follow the pods that they need.
    pub(super) fn pods_to_move(&self, node: &Node) -> Vec<&'a Arc<Pod>> {
        let mut pods: Vec<_> = self
            .cluster
            .pods_on(&node.name)
            .filter(|pod| pod.is_live() && self.must_leave_before_removal(pod))
            .collect();
        pods.sort_by_cached_key(|pod| {
            let demand = pod.demand();
            let shares = demand.iter().filter(|(name, _)| **name != ResourceName::Pods);
            let shares = shares.map(|(name, amount)| {
                i128::from(amount) * 1000 / i128::from(node.allocatable.get(name).max(1))
            });
            (!pod.spec.placement.pod_affinity.is_empty(), Reverse(shares.max()), pod.key.clone())
        });
        pods
    }
}

const EVICTION_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(10);
