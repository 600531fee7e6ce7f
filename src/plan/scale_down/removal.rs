//! The operation that removes a node: what each of its steps waits for, and for how long.

use std::sync::Arc;

use jiff::SignedDuration;

use super::{
    NodeReview,
    blocker::DrainBlocker,
    candidates::{Membership, NodeChecks, protecting_annotation},
    decision::{DrainWait, RemovalStatus, UndoCause},
    settling::{self, has_more_machines_than_target},
    volumes,
};
use crate::{
    gate::Blocked,
    model::{Mark, Name, Node, Pod, rough_duration},
    plan::{
        PlanContext, Planner,
        operation::{self, Overdue, Wait},
        resize::SkipReason,
    },
    state::{Operation, Removal, RemovalCause, Step},
};

pub enum Ending {
    /// Nothing went wrong, but the removal is no longer wanted.
    Undone(UndoCause),
    /// The node is not tried again for a while.
    Failed(String),
}

type Progress = operation::Progress<RemovalStatus, Ending>;

pub struct LeavingNode<'a, 'c> {
    pub context: &'a PlanContext<'c>,
    pub planner: &'a Planner,
    pub candidates: &'a NodeChecks<'a, 'c>,
    pub review: &'a NodeReview,
    pub node: &'a Node,
    /// Whether another node of the group is at `RemoveMachine`. Only one node of a group is at that step, so that it is
    /// clear which node a refusal is about. The exception is the nodes that can only go together.
    pub is_queued: bool,
}

impl LeavingNode<'_, '_> {
    pub fn advance(&self, removal: &mut Operation<Removal>) -> Result<RemovalStatus, Ending> {
        let now = self.context.now;
        if self.candidates.is_terminating(self.node) {
            removal.go_to(Step::AwaitDeletion, now);
            return Ok(RemovalStatus::Accepted);
        }
        if removal.can_be_undone() {
            self.check_for_early_end(removal)?;
            let pods = self.context.pods_to_move(self.node);
            // A surge has a deadline of its own.
            let mut surges = self.context.cluster.state().surges.under_way.values();
            let is_surging = surges.any(|surge| pods.iter().any(|pod| pod.uid == surge.target.uid));
            if pods.len() < removal.target.pods || is_surging || self.stopping_pod().is_some() {
                removal.progressed = now;
            }
            removal.target.pods = pods.len();
        }
        let status = operation::advance(removal, now, |step, removal| match step {
            Step::TaintNode => self.check_taint(&removal.target),
            Step::DrainNode => self.check_drain(removal),
            Step::DetachVolumes => self.check_volumes(removal),
            Step::StopLastPods => self.check_last_pods(removal),
            Step::AwaitAnnotations => self.check_annotations(),
            Step::AwaitGroup => self.check_group(&removal.target),
            Step::RemoveMachine | Step::AwaitDeletion => self.check_provider(step, &removal.target),
            Step::OrderNode
            | Step::AwaitNode
            | Step::EvictPod
            | Step::ReleasePod
            | Step::AwaitNewPod
            | Step::EvictOldPod
            | Step::ShrinkCanary
            | Step::WatchCanary
            | Step::WatchAll
            | Step::ConfirmSaving
            | Step::OrderNodes
            | Step::AwaitNodes
            | Step::RemoveNodes => Err(Ending::Undone(UndoCause::UnknownSteps)),
        });
        // `AwaitDeletion` is never done, so an operation that runs out of steps had an unknown list of steps.
        status?.ok_or(Ending::Undone(UndoCause::UnknownSteps))
    }

    fn check_for_early_end(&self, removal: &Operation<Removal>) -> Result<(), Ending> {
        if self.planner.inherited_removals.contains(&self.node.name) {
            // The cache may not show the earlier leader's last evictions yet.
            return Err(Ending::Undone(UndoCause::NewLeader));
        }
        self.check_still_allowed(&removal.target).map_err(Ending::Undone)?;
        if let Some(reason) = self.review.needed_again.get(&self.node.name) {
            return Err(Ending::Undone(UndoCause::Needed(reason.clone())));
        }
        let failed =
            |pod: &Pod| Ending::Failed(format!("pod {} was scheduled on it after it was tainted", pod.key));
        self.pod_created_after_taint().map_or(Ok(()), |pod| Err(failed(pod)))
    }

    fn check_still_allowed(&self, removal: &Removal) -> Result<Membership<'_>, UndoCause> {
        let PlanContext { cluster, settings, now, .. } = self.context;
        if let Some(cause) = cluster.reason_not_to_change_nodes(settings, *now) {
            return Err(UndoCause::StandingBy(cause));
        } else if !settings.nodes.scale_down.enabled && !self.candidates.is_taken_back(self.node) {
            return Err(UndoCause::TurnedOff);
        } else if removal.cause == RemovalCause::Consolidated && !settings.nodes.scale_down.consolidate {
            return Err(UndoCause::ConsolidationOff);
        } else if let Some(key) = protecting_annotation(self.node) {
            return Err(UndoCause::Annotated(key));
        }
        let group =
            self.candidates.groups.get(&removal.group).ok_or(UndoCause::GroupGone(removal.group.clone()))?;
        let member =
            self.candidates.member(&self.node.name).ok_or(UndoCause::LeftGroup(removal.group.clone()))?;
        if let Some(reason) = self.candidates.provider_obstacles(member).next() {
            return Err(UndoCause::Needed(reason));
        }
        self.candidates.minimums.check(self.node, group).map(|()| member).map_err(UndoCause::Needed)
    }

    fn check_taint(&self, removal: &Removal) -> Progress {
        if self.context.is_taint_in_effect(self.node) {
            return Ok(None);
        } else if let Some(cause) =
            self.planner.save_failure.clone().filter(|_| self.node.mark() != Some(Mark::Leaving))
        {
            return Err(Ending::Undone(UndoCause::StateNotSaved(cause)));
        }
        let timeout = DEFAULT_WAIT_TIMEOUT + self.context.settings.nodes.scale_down.delay_after_taint.0;
        let failure = format!("it could not be tainted within {}", rough_duration(DEFAULT_WAIT_TIMEOUT));
        fail_after(timeout, RemovalStatus::Draining { pods: removal.pods, wait: None }, failure)
    }

    fn check_drain(&self, removal: &Operation<Removal>) -> Progress {
        let pods = removal.target.pods;
        let stopping =
            self.stopping_pod().and_then(|pod| Some(DrainWait::Stopping(pod.key.clone(), pod.deleted?)));
        if pods == 0 && stopping.is_none() {
            return Ok(None);
        }
        let wait = self.planner.drain_waits.get(&self.node.name).filter(|_| pods > 0).cloned().or(stopping);
        if let Some(DrainWait::Blocked(
            _,
            DrainBlocker::Skipped(SkipReason::Gate(Blocked::OutsideWindow(_))),
        )) = wait
        {
            return Err(Ending::Undone(UndoCause::WindowClosed));
        }
        // `maxEvictionTime` counts from when a pod was first blocked, and not from the ordinary waiting before that.
        let limit = self.context.settings.nodes.scale_down.max_eviction_time.0;
        let is_blocked = wait.as_ref().is_some_and(|wait| !wait.is_temporary());
        let blocked_since = self.planner.drains_blocked_since.get(&self.node.name).filter(|_| is_blocked);
        let timeout = blocked_since
            .map_or(SignedDuration::MAX, |since| {
                since.duration_since(removal.progressed).max(SignedDuration::ZERO) + limit
            })
            .min(limit.max(DEFAULT_WAIT_TIMEOUT));
        let cause = wait.as_ref().map(|wait| format!(": {wait}")).unwrap_or_default();
        let failure = format!("the drain made no progress for {}{cause}", rough_duration(timeout));
        fail_after(timeout, RemovalStatus::Draining { pods, wait }, failure)
    }

    fn check_volumes(&self, removal: &Operation<Removal>) -> Progress {
        if let Some(wait) = self.await_evictions(Step::DetachVolumes, removal.target.cause) {
            return Ok(Some(wait));
        }
        let volumes = volumes::being_released(self.context.cluster, self.node);
        Ok((!volumes.is_empty()).then(|| Wait {
            status: RemovalStatus::VolumesDetaching(volumes),
            timeout: self.context.settings.nodes.scale_down.max_volume_detach_time.0,
            when_overdue: Overdue::Skip,
        }))
    }

    /// A step's evictions are planned in every pass, until the step has been saved and they can be made.
    fn await_evictions(&self, step: Step, cause: RemovalCause) -> Option<Wait<RemovalStatus, Ending>> {
        let Planner { last_pods_evicted, save_failure, .. } = self.planner;
        let are_due = last_pods_evicted.get(&self.node.name) != Some(&step)
            && !last_pods(self.context, self.node, step, cause).is_empty();
        are_due.then(|| {
            let not_saved =
                UndoCause::StateNotSaved(save_failure.clone().unwrap_or_else(|| "it took too long".into()));
            let when_overdue = Overdue::End(Ending::Undone(not_saved));
            Wait { status: RemovalStatus::LastPodsStopping, timeout: LAST_PODS_TIMEOUT, when_overdue }
        })
    }

    fn check_last_pods(&self, removal: &Operation<Removal>) -> Progress {
        if let Some(wait) = self.await_evictions(Step::StopLastPods, removal.target.cause) {
            return Ok(Some(wait));
        }
        let status = RemovalStatus::LastPodsStopping;
        let are_stopping = self
            .context
            .cluster
            .pods_on(&self.node.name)
            .any(|pod| pod.is_stopping_in_time(self.context.now));
        Ok(are_stopping.then_some(Wait { status, timeout: LAST_PODS_TIMEOUT, when_overdue: Overdue::Skip }))
    }

    fn check_annotations(&self) -> Progress {
        let annotation = self.node.annotations.iter().find(|(key, _)| key.starts_with(DELAY_DELETION));
        Ok(annotation.map(|(key, _)| Wait {
            status: RemovalStatus::DeletionDelayed(key.clone()),
            timeout: self.context.settings.nodes.scale_down.max_deletion_delay.0,
            when_overdue: Overdue::Skip,
        }))
    }

    fn check_group(&self, removal: &Removal) -> Progress {
        let (last_scale_up, member) = (&self.planner.last_scale_up, self.candidates.member(&self.node.name));
        if let Some(state) = member.and_then(|member| self.unsettled_reason(member)) {
            let failure = format!("group {} {state}", removal.group);
            fail_after(
                DEFAULT_WAIT_TIMEOUT,
                RemovalStatus::GroupUnsettled(removal.group.clone(), state),
                failure,
            )
        } else if last_scale_up.nodes_needed_by_pending_pods.contains(&self.node.name) {
            // Scale-up has seen a pending pod that the review has not.
            fail_after(DEFAULT_WAIT_TIMEOUT, RemovalStatus::MayBeNeeded, "a pending pod may need it".into())
        } else if self.is_queued {
            let failure = "it waited 1h behind other removals in its group".into();
            fail_after(SignedDuration::from_hours(1), RemovalStatus::Queued, failure)
        } else {
            Ok(None)
        }
    }

    /// Never reports a step as done. `record_group_resize` moves on to `AwaitDeletion`, and `plan` drops the operation
    /// once the Node is gone.
    fn check_provider(&self, step: Step, removal: &Removal) -> Progress {
        let may_ask = || {
            self.check_still_allowed(removal).is_ok_and(|member| self.unsettled_reason(member).is_none())
                && self.context.is_taint_in_effect(self.node)
                && self.context.pods_to_move(self.node).is_empty()
        };
        let member = self.candidates.member(&self.node.name);
        let status = match step {
            Step::RemoveMachine if may_ask() => RemovalStatus::AskNow,
            // The provider may be the first to see the rollout, and then it removes nothing.
            Step::RemoveMachine if member.is_some_and(|member| member.group.is_rolling_out) => {
                RemovalStatus::GroupUnsettled(removal.group.clone(), settling::ROLLING_OUT.into())
            }
            Step::RemoveMachine => RemovalStatus::MayHaveBeenAsked,
            _ => RemovalStatus::Accepted,
        };
        let timeout = if member.is_some() { PROVIDER_TIMEOUT } else { DEFAULT_WAIT_TIMEOUT };
        let groups = &self.candidates.groups;
        // The node stays cordoned for as long as its machine may be going.
        let may_be_going = match groups.get(&removal.group) {
            Some(_) => !self.node.ready,
            None => groups.is_partial || groups.broken.iter().any(|group| group.id == removal.group),
        };
        let when_overdue = match member {
            None if may_be_going => Overdue::KeepWaiting(status.clone()),
            Some(Membership { group, .. }) if has_more_machines_than_target(group) => {
                Overdue::KeepWaiting(RemovalStatus::Overdue(timeout))
            }
            _ if step == Step::RemoveMachine => Overdue::End(Ending::Failed(format!(
                "no request to remove it was confirmed within {}",
                rough_duration(timeout)
            ))),
            _ => Overdue::End(Ending::Failed(format!(
                "its provider had not removed it after {}",
                rough_duration(timeout)
            ))),
        };
        Ok(Some(Wait { status, timeout, when_overdue }))
    }

    fn unsettled_reason(&self, member: Membership) -> Option<String> {
        let removals = &self.context.cluster.state().removals.under_way;
        let is_drained = |node: &Name| {
            removals.get(node).is_some_and(|it| matches!(it.step, Step::AwaitGroup | Step::RemoveMachine))
        };
        settling::unsettled_reason(&self.planner.last_scale_up, member, is_drained)
    }

    fn stopping_pod(&self) -> Option<&Arc<Pod>> {
        self.context
            .cluster
            .pods_on(&self.node.name)
            .find(|pod| pod.is_terminating() && self.context.must_leave_before_removal(pod))
    }

    /// Finds a pod that was scheduled onto the node in spite of its taint. That pod's replacement would come back too,
    /// so the drain would never end.
    fn pod_created_after_taint(&self) -> Option<&Arc<Pod>> {
        let slack = self.context.settings.nodes.scale_down.delay_after_taint.0.max(SCHEDULER_LAG);
        let in_effect_at = self.node.tainted_for_removal_at()?.checked_add(slack).ok()?;
        let mut pods = self.context.cluster.pods_on(&self.node.name);
        pods.find(|pod| pod.created > Some(in_effect_at) && self.context.must_leave_before_removal(pod))
    }
}

fn fail_after(timeout: SignedDuration, status: RemovalStatus, failure: String) -> Progress {
    Ok(Some(Wait { status, timeout, when_overdue: Overdue::End(Ending::Failed(failure)) }))
}

/// The DaemonSet pods and expendable pods to evict after the drain, so that they stop cleanly before the machine is
/// removed. These evictions do not pass the gate, and a refusal does not keep the node. The pods that have volumes go in
/// the step before the others, while the CSI plugins still run.
pub fn last_pods(context: &PlanContext, node: &Node, step: Step, cause: RemovalCause) -> Vec<Arc<Pod>> {
    let is_evicted = |pod: &&Arc<Pod>| match pod.annotations.get(ENABLE_DS_EVICTION) {
        _ if !pod.is_live() || pod.is_mirror() || pod.node.is_none() => false,
        _ if step != if pod.volumes.is_empty() { Step::StopLastPods } else { Step::DetachVolumes } => false,
        _ if !context.settings.namespaces.covers(&pod.key.namespace) => false,
        _ if !pod.is_per_node() => true,
        Some(value) => value == "true",
        None => matches!(cause, RemovalCause::Underutilized | RemovalCause::Consolidated),
    };
    context.cluster.pods_on(&node.name).filter(is_evicted).cloned().collect()
}

const DELAY_DELETION: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/";
const ENABLE_DS_EVICTION: &str = "cluster-autoscaler.kubernetes.io/enable-ds-eviction";
const SCHEDULER_LAG: SignedDuration = SignedDuration::from_secs(5);
const LAST_PODS_TIMEOUT: SignedDuration = SignedDuration::from_mins(1);
const PROVIDER_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);
/// How long to wait for something that should end by itself, such as the start of a sibling pod.
const DEFAULT_WAIT_TIMEOUT: SignedDuration = SignedDuration::from_mins(15);
