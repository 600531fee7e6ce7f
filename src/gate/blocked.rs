//! What keeps a pod from being resized or evicted now.

use std::fmt;

use jiff::Zoned;

use super::{budget::ReplicaFloor, controls::PROTECTED, marks::NoEvictionMark, surge::NoSurge};
use crate::{
    cluster::{SwitchedOn, Upstream, WebhookFault},
    model::{Name, PdbStatus, Quantity, ResourceName, counted, joined},
    sizing::Untouched,
    state::{Pause, PauseReason, SurgeFailure, UndoneSurge},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Blocked {
    Paused(SwitchedOn),
    /// The pod has the annotation `plimsoll.dev/protected`.
    Protected,
    Marked(NoEvictionMark),
    Job,
    /// The replacement would come from a newer template.
    OutdatedRevision,
    /// The replacement would come from a newer template, as has the named pod, which is not getting Ready.
    NewRevisionFails(Name),
    /// The API server refuses the workload's new pods, with this message.
    ReplacementRefused(Name),
    WebhookSkips(WebhookFault),
    WebhookDown(String),
    /// Holds the time at which the next window opens.
    OutsideWindow(Box<Zoned>),
    BackedOff(PauseReason, Pause),
    NodeLeaving(Name),
    /// A surge is replacing the named pod, which is this pod or its predecessor.
    Surging(Name),
    SurgeUndone(Box<UndoneSurge>),

    Rollout,
    TooFewReplicas {
        replicas: u32,
        floor: ReplicaFloor,
        /// Why the only replica is not replaced by a surge.
        no_surge: Option<Box<NoSurge>>,
    },
    /// A workload's only pod is replaced by a surge once it is Ready.
    OnlyPodStarting,
    /// More replicas would be down than `updater.evictionTolerance` allows, or fewer than `minReplicas` pods exist.
    Tolerance {
        ready: u32,
        replicas: u32,
        tolerated: u32,
    },
    /// The StatefulSet would not recreate the pod until the named earlier pod is Ready.
    EarlierOrdinal(Name),
    OneOrdinalAtATime,
    Pdb {
        name: Name,
        status: PdbStatus,
        /// The budget is used up only until other pods are back.
        is_temporary: bool,
    },
    SeveralPdbs(Vec<Name>),
    /// The inner reason is normally temporary, but the workload is not going to recover by itself.
    Stalled(Box<Self>, Stall),
    Upstream(Upstream),
    MaxDisruptions(u32),
    QuotaFull(Box<QuotaShortage>),
    /// The named quota has room, but earlier changes and missing pods need that room.
    QuotaClaimed(Name),
    RateLimit,
}

/// Why a workload is not going to recover, or to finish its rollout.
#[derive(Clone, Debug, PartialEq)]
pub enum Stall {
    RolloutStopped,
    LongUnready(Name),
    PodsRefused,
}

#[derive(Clone, Debug, PartialEq)]
pub struct QuotaShortage {
    pub quota: Name,
    /// The key in the quota's `hard`, such as `requests.cpu`.
    pub entry: ResourceName,
    pub shortfall: Quantity,
    /// The replacement is created while the old pod is still charged.
    pub is_old_pod_still_charged: bool,
}

/// How serious a reason is for the workload's owner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// The pod needs no change, or plimsoll is not meant to change it.
    NothingToDo,
    /// The change will go ahead without anyone's help.
    Waiting,
    /// The pod stays as it is for a long time, or until someone steps in.
    Blocked,
}

impl Blocked {
    pub fn label(&self) -> &'static str {
        self.label_and_severity().0
    }

    pub fn severity(&self) -> Severity {
        self.label_and_severity().1
    }

    /// Whether the reason applies to the whole cluster at this moment, and says nothing about the pod.
    pub fn is_cluster_wide(&self) -> bool {
        matches!(
            self,
            Self::OutsideWindow(_) | Self::WebhookDown(_) | Self::MaxDisruptions(_) | Self::RateLimit
        )
    }

    fn label_and_severity(&self) -> (&'static str, Severity) {
        use Severity::{Blocked, NothingToDo, Waiting};
        match self {
            Self::Paused(_) => ("Paused", Blocked),
            Self::Protected | Self::Marked(_) => ("Protected", Blocked),
            Self::Job => ("Job", Blocked),
            Self::OutdatedRevision | Self::NewRevisionFails(_) => ("OutdatedRevision", Blocked),
            Self::ReplacementRefused(_) => ("ReplacementRefused", Blocked),
            Self::WebhookSkips(_) | Self::WebhookDown(_) => ("WebhookUnreachable", Blocked),
            Self::OutsideWindow(_) => ("OutsideWindow", Blocked),
            Self::BackedOff(PauseReason::PodsRefused, _) => ("PodsRefused", Blocked),
            Self::BackedOff(PauseReason::CameBackUnchanged, _) => ("CameBackUnchanged", Blocked),
            Self::BackedOff(PauseReason::EvictionRefused, _) => ("EvictionRefused", Blocked),
            Self::BackedOff(PauseReason::ResizeRefused, _) => ("ResizeRefused", Blocked),
            Self::BackedOff(PauseReason::RoomTaken, _) => ("RoomTaken", Blocked),
            Self::NodeLeaving(_) => ("NodeLeaving", Waiting),
            Self::Surging(_) => ("Surging", Waiting),
            Self::SurgeUndone(undone) => (
                "SurgeUndone",
                if let SurgeFailure::Interrupted(_) = undone.cause { Waiting } else { Blocked },
            ),
            Self::OnlyPodStarting => ("Starting", Waiting),
            Self::Rollout => ("Rollout", Waiting),
            Self::TooFewReplicas { .. } => ("TooFewReplicas", Blocked),
            Self::Tolerance { .. } => ("Budget", Waiting),
            Self::EarlierOrdinal(_) => ("EarlierOrdinal", Waiting),
            Self::OneOrdinalAtATime => ("OthersFirst", Waiting),
            Self::Pdb { is_temporary, .. } => {
                ("PodDisruptionBudget", if *is_temporary { Waiting } else { Blocked })
            }
            Self::SeveralPdbs(_) => ("PodDisruptionBudget", Blocked),
            Self::Stalled(wait, _) => (wait.label(), Blocked),
            Self::Upstream(_) => ("UpstreamActive", NothingToDo),
            Self::MaxDisruptions(_) => ("MaxDisruptions", Waiting),
            Self::QuotaFull(_) => ("QuotaFull", Blocked),
            Self::QuotaClaimed(_) => ("QuotaClaimed", Waiting),
            Self::RateLimit => ("RateLimit", Waiting),
        }
    }
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Paused(by) => by.fmt(f),
            Self::Protected => write!(f, "it has the annotation {PROTECTED}"),
            Self::Marked(mark) => write!(f, "it has the annotation {mark}"),
            Self::Job => f.write_str(
                "it runs to completion, so it would lose its work, and a Job would count that toward backoffLimit; \
                 set updater.evictJobPods to allow that",
            ),
            Self::OutdatedRevision => f.write_str(
                "its replacement would come from a newer template, so the pod is left to the rollout",
            ),
            Self::NewRevisionFails(pod) => {
                write!(f, "its replacement would come from a newer template, whose pod {pod} is not getting Ready")
            }
            Self::NodeLeaving(node) => write!(f, "its node {node} is being removed"),
            Self::OutsideWindow(opens) => {
                write!(f, "the next window in updater.windows opens on {}", opens.strftime("%a %F at %R %Z"))
            }
            Self::BackedOff(pause_reason, pause) => describe_pause(f, *pause_reason, pause),
            Self::ReplacementRefused(message) => {
                write!(
                    f,
                    "the API server refuses the workload's new pods even at their written size: {message}"
                )
            }
            Self::Upstream(upstream) => upstream.fmt(f),
            Self::Rollout => f.write_str("its workload is rolling out"),
            Self::Tolerance { ready, replicas, tolerated } => write!(
                f,
                "it waits its turn: {ready} of {replicas} replicas are left Ready, and only {tolerated} may be down"
            ),
            Self::Pdb { name, is_temporary: true, .. } => {
                write!(f, "it waits its turn under the PodDisruptionBudget {name}")
            }
            Self::Pdb { name, status, .. } if status.current_healthy < status.desired_healthy => write!(
                f,
                "the PodDisruptionBudget {name} needs {} healthy and has {}; with unhealthyPodEvictionPolicy: \
                 AlwaysAllow, unready pods could be replaced",
                status.desired_healthy, status.current_healthy
            ),
            Self::Pdb { name, status, .. } => write!(
                f,
                "the PodDisruptionBudget {name} allows no disruption: it needs {} healthy and has {}",
                status.desired_healthy, status.current_healthy
            ),
            Self::SeveralPdbs(names) => write!(
                f,
                "the PodDisruptionBudgets {} all select it, \
                 and the API server evicts no pod that has more than one",
                joined(names, ", ")
            ),
            Self::EarlierOrdinal(pod) => {
                write!(f, "its StatefulSet would not recreate it until {pod} is Ready")
            }
            Self::MaxDisruptions(max) => {
                write!(f, "it waits its turn: the cluster has reached updater.maxDisruptions ({max})")
            }
            Self::RateLimit => f.write_str("it waits its turn under updater.rateLimit"),
            Self::QuotaFull(shortage) => {
                let QuotaShortage { quota, entry, shortfall, is_old_pod_still_charged } = &**shortage;
                write!(f, "ResourceQuota {quota} is {shortfall} short of {entry} for the change")?;
                f.write_str(if *is_old_pod_still_charged {
                    "; a replacement is created while the old pod is still charged"
                } else {
                    ""
                })
            }
            Self::QuotaClaimed(name) => {
                write!(
                    f,
                    "the room left in ResourceQuota {name} is needed for pods that are yet to be created"
                )
            }
            Self::WebhookSkips(fault) => write!(f, "its replacement would not be sized: {fault}"),
            Self::WebhookDown(cause) => write!(f, "its replacement would not be sized: {cause}"),
            Self::TooFewReplicas { replicas, floor, no_surge } => {
                write!(f, "its workload has {}, {floor}", counted(*replicas as usize, "replica"))?;
                no_surge.iter().try_for_each(|cause| write!(f, "; a new pod cannot start first: {cause}"))
            }
            Self::OnlyPodStarting => f.write_str("it is its workload's only pod, and is replaced once it is Ready"),
            Self::Surging(old) => write!(f, "a surge is replacing {old}, which runs until the new pod is available"),
            Self::SurgeUndone(undone) => undone.fmt(f),
            Self::OneOrdinalAtATime => {
                f.write_str("its StatefulSet recreates one pod at a time, and another pod goes first")
            }
            Self::Stalled(wait, Stall::RolloutStopped) => {
                write!(f, "{wait}; the rollout is paused or past its deadline")
            }
            Self::Stalled(wait, Stall::LongUnready(pod)) => write!(f, "{wait}; {pod} has long been unready"),
            Self::Stalled(wait, Stall::PodsRefused) => {
                write!(f, "{wait}; the API server refuses the missing pods")
            }
        }
    }
}

fn describe_pause(f: &mut fmt::Formatter<'_>, pause_reason: PauseReason, pause: &Pause) -> fmt::Result {
    let Pause { until, evidence, .. } = pause;
    match pause_reason {
        PauseReason::PodsRefused => write!(f, "{}", Untouched::PodsRefused(pause.clone())),
        PauseReason::CameBackUnchanged => write!(
            f,
            "after the last eviction, {evidence} was created at the old size, so no other pod is evicted before \
             {until:.0}; check that the selectors of plimsoll's webhook include this pod, and that no later webhook \
             resets resources"
        ),
        PauseReason::EvictionRefused => {
            write!(f, "an eviction was refused, and none is tried before {until:.0}: {evidence}")
        }
        PauseReason::ResizeRefused => {
            write!(f, "a resize was refused, and none is tried before {until:.0}: {evidence}")
        }
        PauseReason::RoomTaken => write!(
            f,
            "its replacement would fit no node: other pods took the room that group {evidence} added for it, \
             so plimsoll orders no other node before {until:.0}"
        ),
    }
}
