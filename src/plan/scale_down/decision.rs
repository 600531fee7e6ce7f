//! The decision on each node in a scale-down, with its reason.

use std::fmt;

use jiff::{SignedDuration, Timestamp, Zoned};

use super::{
    NodeVerdict,
    blocker::DrainBlocker,
    consolidation::{ConsolidationWait, NotConsolidated},
};
use crate::{
    cluster::StandBy,
    fit::Obstacle,
    model::{
        Key, Name, Owner, PerResource, Quantity, Resource, ResourceName, counted, joined, rough_duration,
    },
    plan::resize::action::percent,
    state::{Consolidation, RemovalCause, RemovalFailure},
};

/// Displays as a sentence about the node.
#[derive(Clone, Debug, PartialEq)]
pub enum NodeDecision {
    Stays(KeepReason),
    /// The node is not needed, and is removed once this delay is over.
    Waits(RemovalDelay),
    Goes(RemovalStatus),
}

#[derive(Clone, Debug, PartialEq)]
pub enum KeepReason {
    ScaleDownOff,
    NoGroup {
        /// A provider cannot be listed, so the node may have a group after all.
        is_partial: bool,
    },
    RemovedByOthers,
    Annotated(&'static str),
    Starting,
    /// This group's provider cannot be told which instance to remove.
    NotRemovable(Name),
    ScaleInProtected,
    /// The text is the rest of a sentence that begins "the group".
    GroupCannotShrink(Name, String),
    /// Something else has undone this group's last removals, so none is tried before this time.
    RemovalsReverted(Name, Timestamp),
    Utilized(Utilization),
    /// As `Utilized`, while consolidation is on.
    NotConsolidated(Utilization, NotConsolidated),
    /// A consolidation counts on the node's room.
    KeptForConsolidation,
    GroupMinimum {
        group: Name,
        min: u32,
    },
    ClusterMinimum {
        resource: Resource,
        minimum: Quantity,
    },
    Failed(RemovalFailure),
    Undone(Box<UndoCause>),
    Pod(Key, Box<DrainBlocker>),
    /// The pod's replacement would fit no node that stays.
    NoPlace {
        pod: Key,
        demand: PerResource<i64>,
        /// The node that comes closest to fitting the replacement, with the obstacles on that node.
        nearest: Option<(Name, Vec<Obstacle>)>,
    },
    KeptFor(NeedsRoom),
    /// The review had found its maximum of unneeded nodes before it reached this node.
    Unreviewed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum UndoCause {
    NewLeader,
    StandingBy(StandBy),
    TurnedOff,
    ConsolidationOff,
    Annotated(&'static str),
    GroupGone(Name),
    LeftGroup(Name),
    Needed(KeepReason),
    StateNotSaved(Name),
    WindowClosed,
    UnknownSteps,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DrainWait {
    Blocked(Key, DrainBlocker),
    /// The pod is terminating, and its grace period ends at this time.
    Stopping(Key, Timestamp),
}

impl DrainWait {
    /// Whether the wait ends without anyone's help.
    pub fn is_temporary(&self) -> bool {
        !matches!(self, Self::Blocked(_, blocker) if !blocker.is_temporary())
    }
}

/// A pod that needs room on a node where it does not run yet.
#[derive(Clone, Debug, PartialEq)]
pub enum NeedsRoom {
    Pending(Key),
    Replacement(Key),
    MissingReplica(Owner),
    /// Holds a CapacityBuffer or a ProvisioningRequest.
    Placeholder(Owner),
    Growth(Key),
    Move {
        pod: Key,
        from: Name,
    },
    /// The pod's node is cordoned, is not Ready, or is being removed by something else.
    Displaced {
        pod: Key,
        from: Name,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Utilization {
    pub resource: ResourceName,
    pub ratio: f64,
    pub threshold: f64,
    /// Whether a pod counts at a size that it has yet to get. The ratio can then be above 1.
    pub counts_a_deferred_resize: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RemovalDelay {
    /// The node has not yet been unneeded for as long as the named setting requires.
    UnneededTime(&'static str, Timestamp),
    CoolDown(&'static str, Timestamp),
    ClusterUnhealthy,
    /// The group cannot lose a node now. The text is the rest of a sentence that begins "the group".
    Unsettled(Name, String),
    /// The next update window opens at this time.
    Window(Box<Zoned>),
    Pod(Key, DrainBlocker),
    Parallelism(&'static str, usize),
    /// This pod arrived on the node after the review.
    NewPod(Key),
    /// This pod is due to be evicted for a larger size, and the node's pods could take the room that it needs.
    GrowthFirst(Key),
    /// The best nodes to remove depend on the sizes that many pods are about to get.
    RightSizingFirst,
    /// The pods of other nodes, whose removal saves more, may need this node's room.
    BetterNodesFirst,
    /// The node is an old node of the consolidation that the text describes.
    Consolidation(Name, Box<ConsolidationWait>),
    StandingBy(StandBy),
    StateNotSaved(Name),
}

#[derive(Clone, Debug, PartialEq)]
pub enum RemovalStatus {
    Begins {
        cause: RemovalCause,
        pods: usize,
        utilization: Utilization,
    },
    Draining {
        pods: usize,
        wait: Option<DrainWait>,
    },
    /// Holds the volumes that are still attached or mounted.
    VolumesDetaching(Vec<Name>),
    LastPodsStopping,
    /// The node has this annotation, which delays its deletion.
    DeletionDelayed(Name),
    GroupUnsettled(Name, String),
    MayBeNeeded,
    Queued,
    /// The provider is asked to remove the node in this pass.
    AskNow,
    /// The provider may already have been asked. It is asked again only if the removal is still allowed, the group is
    /// settled, and the node is tainted and empty.
    MayHaveBeenAsked,
    Accepted,
    /// The group's target was lowered over this long ago, and the machine still exists.
    Overdue(SignedDuration),
}

impl RemovalDelay {
    pub(super) fn consolidation(consolidation: &Consolidation, wait: ConsolidationWait) -> Self {
        Self::Consolidation(consolidation.to_string().into(), wait.into())
    }
}

impl NodeVerdict {
    /// Whether the node would be removed now but for `dryRun`.
    pub fn is_held_by_dry_run(&self) -> bool {
        let NodeDecision::Waits(delay) = &self.decision else { return false };
        let dry_run = RemovalDelay::StandingBy(StandBy::DryRun);
        match delay {
            RemovalDelay::Consolidation(_, wait) => **wait == ConsolidationWait::Delay(dry_run),
            delay => *delay == dry_run,
        }
    }
}

impl NodeDecision {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Stays(reason) => match reason {
                KeepReason::ScaleDownOff => "ScaleDownOff",
                KeepReason::NoGroup { .. } => "NoGroup",
                KeepReason::RemovedByOthers => "LeavingOtherwise",
                KeepReason::Annotated(_) => "ScaleDownDisabled",
                KeepReason::Starting => "Starting",
                KeepReason::NotRemovable(_) => "NotRemovable",
                KeepReason::ScaleInProtected => "ScaleInProtected",
                KeepReason::GroupCannotShrink(..) => "GroupCannotShrink",
                KeepReason::RemovalsReverted(..) => "ResizeReverted",
                KeepReason::Utilized(_) | KeepReason::NotConsolidated(..) => "Utilized",
                KeepReason::GroupMinimum { .. } => "GroupAtMinimum",
                KeepReason::ClusterMinimum { .. } => "ClusterAtMinimum",
                KeepReason::Failed(_) => "RemovalFailed",
                KeepReason::Undone(_) => "RemovalUndone",
                KeepReason::Pod(_, blocker) => blocker.label(),
                KeepReason::NoPlace { .. } => "NoPlace",
                KeepReason::KeptFor(..) | KeepReason::KeptForConsolidation => "KeptForOthers",
                KeepReason::Unreviewed => "Unreviewed",
            },
            Self::Waits(delay) => match delay {
                RemovalDelay::UnneededTime(..) => "Unneeded",
                RemovalDelay::CoolDown(..) => "CoolDown",
                RemovalDelay::ClusterUnhealthy => "ClusterUnhealthy",
                RemovalDelay::Unsettled(..) => "GroupUnsettled",
                RemovalDelay::Window(_) => "OutsideWindow",
                RemovalDelay::Pod(..)
                | RemovalDelay::NewPod(_)
                | RemovalDelay::GrowthFirst(_)
                | RemovalDelay::RightSizingFirst
                | RemovalDelay::BetterNodesFirst
                | RemovalDelay::Parallelism(..) => "AwaitsTurn",
                RemovalDelay::Consolidation(..) => "Consolidating",
                RemovalDelay::StateNotSaved(_) => "StateNotSaved",
                RemovalDelay::StandingBy(cause) => cause.label(),
            },
            Self::Goes(RemovalStatus::Begins { .. } | RemovalStatus::Draining { .. }) => "Draining",
            Self::Goes(_) => "Removing",
        }
    }
}

impl fmt::Display for NodeDecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stays(reason) => reason.fmt(f),
            Self::Waits(delay @ RemovalDelay::Consolidation(..)) => write!(f, "it {delay}"),
            Self::Waits(delay) => write!(f, "it is not needed, {delay}"),
            Self::Goes(status) => status.fmt(f),
        }
    }
}

impl fmt::Display for KeepReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ScaleDownOff => f.write_str("nodes.scaleDown is not enabled"),
            Self::NoGroup { is_partial: false } => f.write_str("it is in no group that plimsoll can scale"),
            Self::NoGroup { .. } => f.write_str("its group is not known while a provider cannot be listed"),
            Self::RemovedByOthers => {
                f.write_str("something else is removing it, or has tainted it for removal")
            }
            Self::Annotated(key) => write!(f, "it has the annotation {key}"),
            Self::Starting => f.write_str(
                "it is still starting: it is not Ready, lacks a device or a label, or has a start-up taint",
            ),
            Self::NotRemovable(group) => {
                write!(f, "group {group} cannot be told which of its nodes to remove")
            }
            Self::ScaleInProtected => f.write_str("its instance is protected from scale-in"),
            Self::GroupCannotShrink(group, cause) => write!(f, "group {group} {cause}"),
            Self::RemovalsReverted(group, until) => write!(
                f,
                "something else keeps setting the size of group {group} back, so none of its nodes is removed before {until:.0}"
            ),
            Self::Utilized(utilization) => {
                write!(f, "{utilization}, more than the threshold of {}", percent(utilization.threshold))
            }
            Self::NotConsolidated(utilization, cause) => {
                write!(f, "{}, and {cause}", Self::Utilized(utilization.clone()))
            }
            Self::KeptForConsolidation => {
                f.write_str("a consolidation needs its room for the pods of other nodes")
            }
            Self::GroupMinimum { group, min } => {
                write!(f, "group {group} would fall below its minimum size ({min})")
            }
            Self::ClusterMinimum { resource, minimum } => {
                let setting = if *resource == Resource::Cpu { "minCoresTotal" } else { "minMemoryTotal" };
                write!(f, "the cluster would fall below nodes.scaleDown.{setting} ({minimum})")
            }
            Self::Failed(RemovalFailure { until, cause, .. }) => {
                write!(f, "its removal failed, and is not retried before {until:.0}: {cause}")
            }
            Self::Undone(cause) => write!(f, "its removal was undone: {cause}"),
            Self::Pod(pod, blocker) => f.write_str(&describe_blocked_pod(pod, blocker)),
            Self::NoPlace { pod, demand, nearest } => {
                let size = Resource::ALL
                    .map(|resource| format!("{resource} {}", resource.roughly(demand[resource])));
                write!(
                    f,
                    "the replacement of pod {pod}, with {}, would fit no node that stays",
                    joined(size, " and ")
                )?;
                let Some((node, obstacles)) = nearest else {
                    return f.write_str(
                        " (no other node is Ready, uncordoned and allowed by the pod's selectors and tolerations)",
                    );
                };
                write!(
                    f,
                    " (node {node}: {})",
                    joined(obstacles.iter().map(|obstacle| obstacle.describe("other pods")), "; ")
                )
            }
            Self::KeptFor(needed_by) => match needed_by {
                NeedsRoom::Pending(pod) => write!(f, "its room is needed by the pending pod {pod}"),
                NeedsRoom::MissingReplica(owner) => {
                    write!(f, "its room is needed by a pod that {owner} has yet to create")
                }
                NeedsRoom::Placeholder(owner) => {
                    write!(f, "its room is needed by the {} {}", owner.kind.name(), owner.key)
                }
                NeedsRoom::Replacement(pod) => {
                    write!(f, "its room is needed by the replacement of pod {pod}")
                }
                NeedsRoom::Growth(pod) => {
                    write!(f, "its room is needed by pod {pod}, which will outgrow its own node")
                }
                NeedsRoom::Displaced { pod, from } => {
                    write!(
                        f,
                        "its room is needed by pod {pod}, whose node {from} is cordoned, not Ready or being removed"
                    )
                }
                NeedsRoom::Move { pod, from: node } => {
                    write!(f, "its room is needed by pod {pod}, so that node {node} can go")
                }
            },
            Self::Unreviewed => f.write_str(
                "it has not been examined yet; a review stops once it has found 500 unneeded nodes",
            ),
        }
    }
}

impl fmt::Display for RemovalDelay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnneededTime(setting, until) => {
                write!(f, "and is removed if it stays unneeded until {until:.0} ({setting})")
            }
            Self::CoolDown(setting, until) => {
                write!(f, "but no removal begins before {until:.0} (nodes.scaleDown.{setting})")
            }
            Self::ClusterUnhealthy => f.write_str("but no node is removed while the cluster is unhealthy"),
            Self::Unsettled(group, state) => write!(f, "but group {group} {state}"),
            Self::Window(opens) => {
                write!(f, "and is drained once updater.windows opens on {}", opens.strftime("%a %F at %R %Z"))
            }
            Self::Pod(pod, blocker) => write!(f, "but {}", describe_blocked_pod(pod, blocker)),
            Self::NewPod(pod) => write!(f, "but room has yet to be found for its new pod {pod}"),
            Self::GrowthFirst(pod) => write!(
                f,
                "but its pods could take the room that pod {pod} needs to grow, so that pod goes first"
            ),
            Self::RightSizingFirst => f.write_str("but many pods are being resized or rolled out, and their new sizes decide which nodes are best kept"),
            Self::BetterNodesFirst => f.write_str("but other nodes go first, because their removal saves more"),
            Self::Consolidation(consolidation, wait) => {
                write!(f, "is part of a consolidation that {consolidation}, {wait}")
            }
            Self::StateNotSaved(cause) => write!(f, "but {NOT_SAVED}: {cause}"),
            Self::Parallelism(setting, most) => {
                write!(f, "and waits its turn under nodes.scaleDown.{setting} ({most})")
            }
            Self::StandingBy(StandBy::DryRun) => f.write_str("and would be removed but for dryRun"),
            Self::StandingBy(cause) => write!(f, "and stays because {cause}"),
        }
    }
}

impl fmt::Display for RemovalStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Begins { cause: RemovalCause::TakenBack, .. } => f.write_str("it was ordered for a ProvisioningRequest that has not got all of its nodes"),
            Self::Begins { cause: RemovalCause::Empty, .. } => f.write_str("it has no pod to move"),
            Self::Begins { cause: RemovalCause::Unready, pods: 0, .. } => f.write_str("it is not Ready, and has no pod to move"),
            Self::Begins { cause: RemovalCause::Consolidated, pods, .. } => {
                write!(f, "a consolidation moves its {} to other nodes", counted(*pods, "pod"))
            }
            Self::Begins { cause, pods, utilization } => {
                let state = if *cause == RemovalCause::Unready { "it is not Ready, " } else { "" };
                write!(f, "{state}{utilization}, and other nodes have room for its {}", counted(*pods, "pod"))
            }
            Self::Draining { pods, wait } => {
                write!(f, "it is being drained, with {} left to evict", counted(*pods, "pod"))?;
                wait.iter().try_for_each(|wait| write!(f, "; {wait}"))
            }
            Self::VolumesDetaching(volumes) => write!(
                f,
                "{DRAINED} it still holds {} ({}), and stays for up to nodes.scaleDown.maxVolumeDetachTime",
                counted(volumes.len(), "volume"),
                joined(volumes.iter().take(3), ", ")
            ),
            Self::LastPodsStopping => write!(f, "{DRAINED} its last pods are stopping"),
            Self::DeletionDelayed(key) => {
                write!(
                    f,
                    "{DRAINED} it has the annotation {key}, which delays its deletion by up to nodes.scaleDown.maxDeletionDelay"
                )
            }
            Self::GroupUnsettled(group, state) => write!(f, "{DRAINED} group {group} {state}"),
            Self::MayBeNeeded => write!(f, "{DRAINED} a pending pod may need it"),
            Self::Queued => write!(f, "{DRAINED} another node of its group is being removed first"),
            Self::AskNow => f.write_str("its provider is being asked to remove it"),
            Self::MayHaveBeenAsked => {
                f.write_str("its provider may already have been asked to remove it, so plimsoll waits to see whether the machine goes")
            }
            Self::Overdue(duration) => write!(
                f,
                "its group's target was lowered over {} ago, and its machine is still there; it stays cordoned, as it may go at any moment",
                rough_duration(*duration)
            ),
            Self::Accepted => f.write_str("its provider is removing it"),
        }
    }
}

impl fmt::Display for UndoCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NewLeader => f.write_str("a restart or a change of leader interrupted it"),
            Self::StandingBy(cause) => cause.fmt(f),
            Self::TurnedOff => f.write_str("nodes.scaleDown was turned off"),
            Self::ConsolidationOff => f.write_str("nodes.scaleDown.consolidate was turned off"),
            Self::Annotated(key) => write!(f, "it was given the annotation {key}"),
            Self::GroupGone(group) => write!(f, "group {group} is no longer listed or usable"),
            Self::LeftGroup(group) => write!(f, "it has left group {group}"),
            Self::Needed(reason) => reason.fmt(f),
            Self::StateNotSaved(cause) => write!(f, "{NOT_SAVED}: {cause}"),
            Self::WindowClosed => f.write_str("updater.windows closed before the drain had finished"),
            Self::UnknownSteps => f.write_str("this release of plimsoll does not support its stored steps"),
        }
    }
}

impl fmt::Display for DrainWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blocked(pod, blocker) => f.write_str(&describe_blocked_pod(pod, blocker)),
            Self::Stopping(pod, until) => write!(f, "pod {pod} is stopping, and has until {until:.0}"),
        }
    }
}

impl fmt::Display for Utilization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let note = if self.counts_a_deferred_resize { " (with a resize that waits for room)" } else { "" };
        write!(f, "pods request {} of its {}{note}", percent(self.ratio), self.resource)
    }
}

fn describe_blocked_pod(pod: &Key, blocker: &DrainBlocker) -> String {
    format!("pod {pod} cannot move{}: {blocker}", if blocker.is_temporary() { " yet" } else { "" })
}

const DRAINED: &str = "it has been drained, but";
const NOT_SAVED: &str = "no node is removed while the ConfigMap plimsoll-state cannot be written";
