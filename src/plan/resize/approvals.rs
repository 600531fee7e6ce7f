//! Approves updates one at a time. Each needs the gate's permission, and room for the resized pod or its replacement.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::SignedDuration;

use super::{Action, Patch, PlanContext, SkipReason, UpdateReason, not_in_place::NotInPlace};
use crate::{
    api::Vpa,
    capacity::{NotReserved, OldPod, Reservations},
    fit::Unmodelled,
    gate::{Blocked, Cause, Gate, Request},
    model::{Key, Pod, PodSpec},
    plan::scale_up::ReplacementFit,
    state::{PauseReason, Step},
};

/// Drains and updates all reserve through this, so that no budget and no room is spent twice.
pub struct Approvals<'a> {
    context: &'a PlanContext<'a>,
    replacement_fits: &'a BTreeMap<Key, ReplacementFit>,
    pub gate: Gate<'a>,
    pub reservations: Reservations<'a>,
    /// The VPAs that have a pod evicted in this pass.
    evicting: BTreeSet<Key>,
    /// The VPAs that need a node, each with the reason that its waiting pods are given.
    needing_nodes: BTreeMap<Key, SkipReason>,
}

impl<'a> Approvals<'a> {
    pub fn new(context: &'a PlanContext<'a>, replacement_fits: &'a BTreeMap<Key, ReplacementFit>) -> Self {
        let (gate, reservations) = (context.gate(), context.reservations());
        Self {
            context,
            replacement_fits,
            gate,
            reservations,
            evicting: BTreeSet::new(),
            needing_nodes: BTreeMap::new(),
        }
    }

    /// Reserves the budget and the room that an action needs, or reserves nothing and says why.
    /// Marks an eviction that is to be made by a surge.
    pub fn approve(&mut self, vpa: &Vpa, pod: &Arc<Pod>, action: &mut Action) -> Result<(), SkipReason> {
        let next = || self.context.at_admission.largest_admitted_spec(pod);
        let request = self.choose_surge(action.request(vpa, pod), pod, next);
        self.gate.check(request)?;
        match action.patch() {
            // Other restores have taken the room in this pass, so the next pass finds another way.
            Some(patch) if request.cause == Cause::Restore => {
                self.resize(pod, patch).map_err(|_| SkipReason::OthersFirst)?
            }
            Some(patch) => self.resize(pod, patch)?,
            None => self.evict(vpa, pod, action, request)?,
        }
        self.gate.spend(request);
        action.is_surge = request.is_surge();
        Ok(())
    }

    /// Turns an eviction into a surge, if a surge is possible. The eviction stays if it is allowed, and no node fits the
    /// replacement while the pod runs.
    pub fn choose_surge<'r>(
        &mut self,
        request: Request<'r>,
        pod: &Arc<Pod>,
        next: impl Fn() -> Arc<PodSpec>,
    ) -> Request<'r> {
        let preferred = self.context.gate_inputs().prefer_surge(request);
        if !preferred.is_surge() || self.reservations.fits_a_node(pod, &next(), OldPod::KeepsRunning) {
            return preferred;
        }
        // Another autoscaler adds a node for a Pending pod, and the old pod can serve until then.
        let nodes = &self.context.settings.nodes;
        let awaits_other_autoscaler = nodes.other_autoscaler.enabled
            && !nodes.has_provider()
            && !self.reservations.fits_a_node(pod, &next(), OldPod::Stops);
        if awaits_other_autoscaler { preferred } else { self.gate.surge_if_required(request) }
    }

    fn resize(&mut self, pod: &Arc<Pod>, patch: &Patch) -> Result<(), SkipReason> {
        self.reservations.resize(pod, &patch.spec, patch.must_fit).map_err(|cause| match cause {
            NotReserved::NoNode(_) => {
                SkipReason::NotInPlace(NotInPlace::NoRoom(pod.node.clone().unwrap_or_default()))
            }
            NotReserved::OthersFirst => SkipReason::OthersFirst,
        })
    }

    fn evict(
        &mut self,
        vpa: &Vpa,
        pod: &Arc<Pod>,
        action: &Action,
        request: Request,
    ) -> Result<(), SkipReason> {
        let PlanContext { cluster, at_admission: sizer, .. } = self.context;
        let record = cluster.updates().vpas.get(&vpa.key);
        let is_replacing =
            self.evicting.contains(&vpa.key) || record.is_some_and(|record| record.trial.is_some());
        if is_replacing && record.is_none_or(|record| record.proven.is_none()) {
            return Err(SkipReason::FirstOutcome);
        }
        if action.update_reason == UpdateReason::Stranded {
            let next = sizer.admitted_spec(pod);
            let would_fit_some_node =
                || !sizer.has_node_for(pod, &pod.spec) && sizer.has_node_for(pod, &next);
            if self.reservations.fits_as_it_is(pod) {
                return Err(SkipReason::Unscheduled);
            }
            match self.reserve(pod, &next, OldPod::Stops) {
                Err(SkipReason::NoPlace { .. }) if would_fit_some_node() => {}
                Err(SkipReason::NoPlace { .. }) => return Err(SkipReason::Unscheduled),
                reserved => reserved?,
            }
        } else {
            let may_leave_pending = action.is_rescue() || self.gate.replicas_down(request) == 0;
            let (next, old_pod) = (sizer.largest_admitted_spec(pod), request.old_pod());
            // A node would cost more than the shrink saves.
            if request.is_surge() && !action.grows() && !self.reservations.fits_a_node(pod, &next, old_pod) {
                return Err(SkipReason::NoRoomToSurge);
            }
            match self.find_place(vpa, pod, &next, old_pod, is_replacing, may_leave_pending) {
                Err(SkipReason::NoPlace { .. } | SkipReason::Lasting(..))
                    if request.is_surge()
                        && !self.reservations.fits_a_node(pod, &next, old_pod)
                        && self.reservations.fits_a_node(pod, &next, OldPod::Stops) =>
                {
                    return Err(SkipReason::NoRoomToSurge);
                }
                found => found?,
            }
        }
        self.evicting.insert(vpa.key.clone());
        Ok(())
    }

    /// Reserves room for the pod's replacement. If there is none, the pod waits, and a node is requested where
    /// possible. `may_leave_pending` allows an eviction whose replacement has to wait for another autoscaler's node.
    fn find_place(
        &mut self,
        vpa: &Vpa,
        pod: &Arc<Pod>,
        next: &Arc<PodSpec>,
        old_pod: OldPod,
        is_replacing: bool,
        may_leave_pending: bool,
    ) -> Result<(), SkipReason> {
        let PlanContext { cluster, settings, at_admission: sizer, .. } = self.context;
        let operation = cluster.state().replacements.get(&vpa.key).filter(|_| settings.nodes.has_provider());
        let replacement_fit = self.replacement_fits.get(&vpa.key);
        // Only scale-up can tell when a new node has finished starting, so wait until scale-up says so.
        let own_operation = operation.filter(|operation| operation.target.pod == pod.key.name);
        let awaited = own_operation.and_then(|operation| match replacement_fit {
            Some(replacement_fit) => replacement_fit.group(),
            None if operation.step == Step::AwaitNode => {
                operation.target.order.as_ref().map(|order| &order.group)
            }
            None => None,
        });
        if let Some(group) = awaited {
            return Err(self.request_node(vpa, SkipReason::AwaitsNode(Some(group.clone()))));
        }
        let no_place = match self.reserve(pod, next, old_pod) {
            Err(_) if self.needing_nodes.contains_key(&vpa.key) => {
                return Err(self.needing_nodes[&vpa.key].clone());
            }
            Err(skip_reason @ SkipReason::NoPlace { .. }) => skip_reason,
            reserved => return reserved,
        };
        let can_move = matches!(no_place, SkipReason::NoPlace { unmodelled: None, .. })
            && !pod.is_per_node()
            && sizer.tied_node(pod).is_none();
        if is_replacing {
            return Err(SkipReason::OthersFirst);
        } else if self.reservations.is_room_being_freed(pod, next, old_pod) {
            return Err(SkipReason::RoomBeingFreed);
        } else if !can_move {
            return Err(no_place);
        }
        let is_refused =
            matches!(replacement_fit, Some(ReplacementFit::Refused(_))) || !settings.nodes.has_provider();
        if is_refused
            && settings.nodes.other_autoscaler.enabled
            && self.reservations.fits_a_node_of_another_autoscaler(pod, next)
        {
            return if may_leave_pending { Ok(()) } else { Err(SkipReason::OthersFirst) };
        }
        if let Some(pause) = cluster.updates().pause(&vpa.key, PauseReason::RoomTaken) {
            return Err(Blocked::BackedOff(PauseReason::RoomTaken, pause.clone()).into());
        }
        Err(match replacement_fit {
            _ if !settings.nodes.has_provider() && !settings.nodes.other_autoscaler.enabled => {
                let hint =
                    "if another autoscaler, such as Karpenter, adds nodes, enable nodes.otherAutoscaler";
                SkipReason::Lasting(Box::new(no_place), hint.into())
            }
            _ if !settings.nodes.has_provider() => no_place,
            None if self.needing_nodes.len() >= MAX_REPLACEMENTS => SkipReason::OthersFirst,
            Some(ReplacementFit::Refused(refusal)) => {
                self.request_node(vpa, SkipReason::NoNodeCanCome(refusal.clone()))
            }
            Some(ReplacementFit::ToOrder(group) | ReplacementFit::Coming(group)) => {
                self.request_node(vpa, SkipReason::AwaitsNode(Some(group.clone())))
            }
            // Some pods that seem to fit a node stay Pending, and they keep competing for the room that exists.
            Some(ReplacementFit::Fits)
                if operation.is_some_and(|operation| {
                    self.context.now.duration_since(operation.progressed) > MAX_WAIT_FOR_PENDING_PODS
                }) =>
            {
                self.request_node(vpa, SkipReason::RoomContested)
            }
            _ => self.request_node(vpa, SkipReason::AwaitsNode(None)),
        })
    }

    fn reserve(
        &mut self,
        pod: &Arc<Pod>,
        replacement: &Arc<PodSpec>,
        old_pod: OldPod,
    ) -> Result<(), SkipReason> {
        self.reservations.reserve(pod, replacement, old_pod).map_err(|cause| match cause {
            NotReserved::NoNode(obstacles) => SkipReason::NoPlace {
                node: pod.node.clone().unwrap_or_default(),
                obstacles,
                unmodelled: Unmodelled::of(&pod.spec.placement, &self.context.settings.nodes),
            },
            NotReserved::OthersFirst => SkipReason::OthersFirst,
        })
    }

    fn request_node(&mut self, vpa: &Vpa, skip_reason: SkipReason) -> SkipReason {
        self.needing_nodes.entry(vpa.key.clone()).or_insert(skip_reason).clone()
    }
}

/// Limits the work of scale-up, which packs every waiting replacement in every pass.
const MAX_REPLACEMENTS: usize = 200;
const MAX_WAIT_FOR_PENDING_PODS: SignedDuration = SignedDuration::from_mins(10);
