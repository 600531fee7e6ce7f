//! Work that takes several passes: a list of steps, and how far the planner has come.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::GroupRecord;
use crate::model::{Key, Name};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation<Target> {
    pub target: Target,
    pub began: Timestamp,
    pub steps: Vec<Step>,
    /// The current step, which is the first that is not done.
    pub step: Step,
    /// When the current step began or last made progress. Its timeout counts from this time.
    pub progressed: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Have a group add a node that fits the pod's replacement.
    OrderNode,
    AwaitNode,
    /// Evict the pod once the disruption checks in `gate` allow it.
    EvictPod,

    /// Take a Deployment's only pod out of its ReplicaSet, which then creates a new pod.
    ReleasePod,
    AwaitNewPod,
    EvictOldPod,

    /// Resize or evict one pod, the canary, and wait until a pod has the smaller size.
    ShrinkCanary,
    /// Watch the canary for harm, while the other pods keep their size.
    WatchCanary,
    /// Let the other pods follow, and keep watching all of them.
    WatchAll,

    /// Wait until a consolidation has been worthwhile for as long as a node must be unneeded.
    ConfirmSaving,
    OrderNodes,
    AwaitNodes,
    /// Begin a removal for each old node in turn.
    RemoveNodes,

    /// Taint and cordon the node, and give the scheduler time to see that.
    TaintNode,
    /// Evict the pods that have to move.
    DrainNode,
    /// Wait until the volumes of the evicted pods are detached, which takes the node's CSI plugins.
    DetachVolumes,
    /// Evict the last pods, which end with the node: DaemonSet pods and expendable pods.
    StopLastPods,
    /// Wait while the node has an annotation that delays its deletion.
    AwaitAnnotations,
    /// Wait until the provider would remove exactly this node from its group, and no pending pod needs the node.
    AwaitGroup,
    /// Ask the provider to remove the machine.
    RemoveMachine,
    AwaitDeletion,
}

/// What it takes to undo a step. Scale-down derives the taint of a node from this, so the taint goes with the
/// operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Undo {
    /// No undo is needed: an evicted pod stays where it went, and scale-down removes an ordered node that is not
    /// used.
    Nothing,
    RemoveTaint,
    /// Give the pod its label back, so that its ReplicaSet adopts it.
    RelabelPod,
    /// Store a `PutBack`, which sizing then keeps every pod at or above.
    PutSizeBack,
    /// The provider may already have been told to remove the machine.
    Impossible,
}

impl Step {
    pub fn undo(self) -> Undo {
        match self {
            Self::TaintNode => Undo::RemoveTaint,
            Self::ReleasePod => Undo::RelabelPod,
            Self::ShrinkCanary | Self::WatchAll => Undo::PutSizeBack,
            Self::RemoveMachine | Self::AwaitDeletion => Undo::Impossible,
            Self::OrderNode
            | Self::AwaitNode
            | Self::EvictPod
            | Self::AwaitNewPod
            | Self::EvictOldPod
            | Self::WatchCanary
            | Self::ConfirmSaving
            | Self::OrderNodes
            | Self::AwaitNodes
            | Self::RemoveNodes
            | Self::DrainNode
            | Self::DetachVolumes
            | Self::StopLastPods
            | Self::AwaitAnnotations
            | Self::AwaitGroup => Undo::Nothing,
        }
    }

    /// Whether the operation returns to this step if the step's result is lost, as when someone removes the taint.
    pub fn is_rechecked(self) -> bool {
        !matches!(
            self,
            Self::ShrinkCanary
                | Self::WatchCanary
                | Self::ConfirmSaving
                | Self::OrderNodes
                | Self::AwaitNodes
                | Self::DetachVolumes
                | Self::StopLastPods
                | Self::AwaitAnnotations
        )
    }
}

impl<Target> Operation<Target> {
    pub(super) fn new(target: Target, steps: &[Step], now: Timestamp) -> Self {
        Self { target, began: now, steps: steps.into(), step: steps[0], progressed: now }
    }

    pub fn go_to(&mut self, step: Step, now: Timestamp) {
        if step != self.step {
            (self.step, self.progressed) = (step, now);
        }
    }

    /// How many steps come before the present one.
    pub fn steps_done(&self) -> usize {
        self.steps.iter().position(|step| *step == self.step).unwrap_or(0)
    }

    /// What it would take to undo the steps that have begun.
    pub fn undos_so_far(&self) -> impl Iterator<Item = Undo> {
        self.steps.iter().take(self.steps_done() + 1).map(|step| step.undo())
    }

    pub fn can_be_undone(&self) -> bool {
        self.undos_so_far().all(|undo| undo != Undo::Impossible)
    }
}

/// A pod that needs a new size, and whose replacement does not fit on any node yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    pub pod: Name,
    /// The node that was ordered for the replacement. No second node is ordered unless this order fails.
    pub order: Option<NodeOrder>,
    /// Whether the replacement has to start while the pod still runs.
    #[serde(default, rename = "isSurge", skip_serializing_if = "std::ops::Not::not")]
    pub is_surge: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeOrder {
    pub group: Name,
    pub at: Timestamp,
}

impl NodeOrder {
    /// Whether a scale-up of the group has failed since the order was placed.
    pub fn has_failed(&self, groups: &BTreeMap<Name, GroupRecord>) -> bool {
        groups
            .get(&self.group)
            .and_then(|record| record.backoff.as_ref())
            .is_some_and(|backoff| backoff.failed >= self.at)
    }
}

impl Replacement {
    pub fn begin(self, now: Timestamp) -> Operation<Self> {
        Operation::new(self, &[Step::OrderNode, Step::AwaitNode, Step::EvictPod], now)
    }
}

/// The removal of one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Removal {
    /// The node's UID, since a later node may have the same name.
    pub uid: Name,
    pub group: Name,
    pub cause: RemovalCause,
    /// How many pods were left to move at the last pass.
    pub pods: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused_eviction: Option<RefusedEviction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RemovalCause {
    Empty,
    Underutilized,
    Unready,
    Consolidated,
    /// The node was ordered for a ProvisioningRequest that has not got all of its nodes.
    TakenBack,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefusedEviction {
    pub pod: Key,
    pub at: Timestamp,
    /// The API server's message.
    pub message: String,
}

impl Removal {
    pub fn begin(self, now: Timestamp) -> Operation<Self> {
        let steps = [
            Step::TaintNode,
            Step::DrainNode,
            Step::DetachVolumes,
            Step::StopLastPods,
            Step::AwaitAnnotations,
            Step::AwaitGroup,
            Step::RemoveMachine,
            Step::AwaitDeletion,
        ];
        Operation::new(self, &steps, now)
    }
}

impl Operation<Removal> {
    pub fn is_draining(&self) -> bool {
        matches!(self.step, Step::TaintNode | Step::DrainNode)
    }

    /// Whether the provider has accepted the removal, has given no answer, or lists the machine as terminating.
    pub fn awaits_deletion(&self) -> bool {
        self.step == Step::AwaitDeletion
    }
}

impl RemovalCause {
    /// The label value that cluster-autoscaler's metric uses for this cause.
    pub fn upstream_label(self) -> &'static str {
        match self {
            Self::Consolidated => Self::Underutilized.label(),
            Self::TakenBack => Self::Empty.label(),
            other => other.label(),
        }
    }
    pub fn label(self) -> &'static str {
        match self {
            Self::Empty => "empty",
            Self::Underutilized => "underutilized",
            Self::Unready => "unready",
            Self::Consolidated => "consolidated",
            Self::TakenBack => "taken-back",
        }
    }
}
