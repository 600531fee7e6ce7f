//! The answers that the scaler gives to pending pods, and the other problems that it reports.

use std::{fmt, sync::Arc};

use jiff::Timestamp;

use super::{
    ScaleUp,
    demand::DELAY_ANNOTATION,
    rejection::{GroupRejection, OtherGroups},
};
use crate::{
    cluster::StandBy,
    config::ValueError,
    fit::{Obstacle, Unmodelled},
    model::{BrokenGroup, ConfigMap, Name, NodeTerm, NotAPrice, Pod, Price, Workload, counted, joined},
    state::{Backoff, Correction},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Triggers(ScaleUp),
    /// The pod will fit a node that this group is already adding.
    AwaitsNode {
        group: Name,
        /// When the first of the group's upcoming nodes times out.
        deadline: Option<Timestamp>,
        /// What one of the group's starting nodes still lacks.
        awaited: Option<String>,
    },
    Fits(Name),
    /// The pod will fit this existing node once other pending pods have been placed.
    FitsAfterOthers(Name),
    /// The pod will fit this node once a terminating pod has left the node.
    AwaitsPredecessor {
        node: Name,
        pod: Name,
    },
    Nominated(Name),
    Refused(Refusal),
}

/// Why a pod triggers no scale-up.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    StandingBy(ScaleUp, StandBy),
    Gated(Vec<Name>),
    DaemonSetPod,
    ProvisioningRequest {
        name: Name,
        /// False if the request has ended or does not exist.
        is_open: bool,
    },
    Expendable {
        priority: i32,
        cutoff: i32,
    },
    Delayed {
        until: Timestamp,
        by_annotation: bool,
    },
    UnsettledClaim {
        claim: Name,
        until: Timestamp,
    },
    Unmodelled(Unmodelled),
    Pinned(Vec<NodeTerm>),
    Claims(Vec<Obstacle>),
    NoGroup {
        closest: Option<Box<GroupRejection>>,
        others: Vec<OtherGroups>,
        broken: Arc<[BrokenGroup]>,
        /// The index in `broken` of a group that might fit the pod, if the pod is too large for the closest group.
        might_fit: Option<usize>,
    },
}

/// A problem that is not the answer to any one pod.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    BackedOff(Name, Backoff),
    TemplateCorrected(Name, Box<Correction>),
    /// The group keeps machines that will not register. The text is the rest of a sentence that begins "the group".
    WithdrawalHeld(Name, String),
    BelowMinimum {
        group: Name,
        target: u32,
        min: u32,
    },
    InvalidDelay(Arc<Pod>, ValueError),
    InvalidPriorities(Arc<ConfigMap>, String),
    /// Holds the group or the node.
    InvalidPrice(String, NotAPrice),
    /// The API server refuses to create this workload's pods, so no pending pod can trigger a scale-up.
    PodsRefused(Arc<Workload>),
}

impl Answer {
    /// The answer without the details that keep changing. An event is repeated early only if this changes.
    pub fn dedup_key(&self) -> String {
        match self {
            Self::Refused(Refusal::NoGroup { closest: Some(closest), broken, .. }) => {
                format!("{} {}", closest.dedup_key(), joined(broken.iter().map(|group| &group.id), " "))
            }
            Self::AwaitsNode { group, awaited, .. } => format!("{group} {}", awaited.is_some()),
            Self::Fits(_) | Self::FitsAfterOthers(_) => self.label().into(),
            _ => self.to_string(),
        }
    }

    /// The existing node that the pod is expected on.
    pub fn existing_node(&self) -> Option<&Name> {
        match self {
            Self::Fits(node) | Self::FitsAfterOthers(node) | Self::AwaitsPredecessor { node, .. } => {
                Some(node)
            }
            _ => None,
        }
    }

    pub fn label(&self) -> &'static str {
        match self {
            Self::Triggers(_) => "TriggersScaleUp",
            Self::AwaitsNode { .. } => "AwaitsNode",
            Self::Fits(_) => "FitsExistingNode",
            Self::FitsAfterOthers(_) => "FitsAfterOthers",
            Self::AwaitsPredecessor { .. } => "AwaitsPredecessor",
            Self::Nominated(_) => "Nominated",
            Self::Refused(refusal) => match refusal {
                Refusal::StandingBy(_, cause) => cause.label(),
                Refusal::Gated(_) => "SchedulingGated",
                Refusal::DaemonSetPod => "DaemonSetPod",
                Refusal::ProvisioningRequest { .. } => "ProvisioningRequest",
                Refusal::Expendable { .. } => "Expendable",
                Refusal::Delayed { .. } | Refusal::UnsettledClaim { .. } => "Delayed",

                Refusal::Unmodelled(Unmodelled::Scheduler(_)) => "OtherScheduler",
                Refusal::Pinned(_) => "PinnedToNode",
                Refusal::Claims(obstacles) => obstacles.first().map_or("ClaimUnbound", Obstacle::label),
                Refusal::NoGroup { might_fit: Some(_), .. } => "GroupUnusable",
                Refusal::NoGroup { closest: Some(closest), .. } => closest.label(),
                Refusal::NoGroup { broken, .. } if broken.is_empty() => "NoGroups",
                Refusal::NoGroup { .. } => "NoUsableGroup",
            },
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // These two prefixes are cluster-autoscaler's, because people search and alert on them.
            Self::Triggers(ScaleUp { group, from, to, max }) => {
                write!(f, "pod triggered scale-up: [{{{group} {from}->{to} (max: {max})}}]")
            }
            Self::Refused(refusal) => write!(f, "pod didn't trigger scale-up: {refusal}"),
            Self::AwaitsNode { group, deadline, awaited } => {
                write!(f, "pod will fit a node that group {group} is already adding")?;
                deadline.iter().try_for_each(|deadline| {
                    write!(f, "; plimsoll waits for that node until {deadline:.0}")
                })?;
                awaited.iter().try_for_each(|awaited| write!(f, "; {awaited}"))
            }
            Self::Fits(node) => {
                write!(f, "pod fits the existing node {node}, so it is left to the scheduler")
            }
            Self::FitsAfterOthers(node) => {
                write!(f, "pod will fit the existing node {node} once other pending pods have been scheduled")
            }
            Self::AwaitsPredecessor { node, pod } => {
                write!(f, "pod will fit the existing node {node} once {pod} has terminated")
            }
            Self::Nominated(node) => write!(f, "the scheduler is making room for the pod on node {node}"),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StandingBy(ScaleUp { group, from, to, .. }, cause) => {
                write!(f, "group {group} should grow from {from} to {to}, but {cause}.")
            }
            Self::Gated(gates) => write!(
                f,
                "it is not to be scheduled until its scheduling gate {} is removed.",
                joined(gates, " and ")
            ),
            Self::DaemonSetPod => {
                f.write_str("a DaemonSet's pod is tied to its node, so another would not help.")
            }
            Self::ProvisioningRequest { name, is_open } => {
                write!(
                    f,
                    "it belongs to the ProvisioningRequest {name}, and gets nodes only through that request."
                )?;
                let advice = " That request has ended or does not exist; create a new one, or remove the pod's annotation.";
                f.write_str(if *is_open { "" } else { advice })
            }
            Self::Expendable { priority, cutoff } => write!(
                f,
                "its priority, {priority}, is below nodes.expendablePriorityCutoff ({cutoff}), which makes it expendable."
            ),
            Self::UnsettledClaim { claim, until } => write!(
                f,
                "its ephemeral PersistentVolumeClaim {claim} is being created or bound, so scale-up waits for the scheduler until {until:.0}."
            ),
            Self::Delayed { until, by_annotation } => {
                let source = if *by_annotation { DELAY_ANNOTATION } else { "nodes.newPodDelay" };
                write!(f, "{source} delays scale-up until {until:.0}.")
            }
            Self::Unmodelled(rule) => {
                write!(
                    f,
                    "it uses {rule}, whose rules plimsoll cannot judge on a new node; if they are the default scheduler's, list it in nodes.otherSchedulers."
                )
            }
            Self::Pinned(terms) => write!(
                f,
                "its node affinity ({}) ties it to a node by name, so a new one would not help.",
                joined(terms, " or ")
            ),
            Self::Claims(obstacles) => {
                let outcome = if obstacles.iter().all(Obstacle::is_unjudged) {
                    ". No node is added on a guess"
                } else {
                    ", so a new node would not help"
                };
                write!(
                    f,
                    "{}{outcome}.",
                    joined(obstacles.iter().map(|obstacle| obstacle.describe("")), "; ")
                )
            }
            Self::NoGroup { closest: None, broken, .. } if broken.is_empty() => {
                f.write_str("the enabled providers have no node group; give one a maximum size.")
            }
            Self::NoGroup { closest, others, broken, might_fit } => {
                let leading = might_fit.and_then(|at| broken.get(at));
                let mut sentences = Vec::from_iter(leading.map(|BrokenGroup { id, problem, .. }| {
                    format!("group {id} might fit it but is unusable: {problem}.")
                }));
                sentences.extend(closest.iter().map(|closest| match leading {
                    Some(_) => {
                        let obstacles =
                            closest.obstacles.iter().map(|obstacle| obstacle.describe("DaemonSets"));
                        format!(
                            "A node of group {} is too small: {}.",
                            closest.group,
                            joined(obstacles, "; ")
                        )
                    }
                    None => closest.to_string(),
                }));
                sentences.extend(others.iter().take(MAX_LISTED).map(|others| format!("{others}.")));
                let more: usize = others.iter().skip(MAX_LISTED).map(|others| others.count).sum();
                if more > 0 {
                    sentences.push(format!("{} cannot help either.", counted(more, "more group")));
                }
                let mut unlisted: Vec<_> = broken.iter().filter(|group| Some(*group) != leading).collect();
                unlisted.sort_by_key(|group| group.is_of_another_cluster);
                for BrokenGroup { id, problem, .. } in unlisted.iter().take(MAX_LISTED) {
                    sentences.push(format!("Group {id} is unusable: {problem}."));
                }
                if unlisted.len() > MAX_LISTED {
                    sentences.push(format!("{} groups are unusable in all.", broken.len()));
                }
                f.write_str(&sentences.join(" "))
            }
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BackedOff(group, Backoff { cause, until, .. }) => {
                write!(f, "Scale-up failed for group {group}: {cause}. Its next try is at {until:.0}")
            }
            Self::TemplateCorrected(group, correction) => {
                write!(
                    f,
                    "group {group} was grown for a pod that cannot use the new node: {correction}. plimsoll now expects the same of the group's next nodes"
                )
            }
            Self::WithdrawalHeld(group, state) => {
                write!(
                    f,
                    "the machines of group {group} that will not register stay for now, because the group {state}"
                )
            }
            Self::BelowMinimum { group, target, min } => {
                write!(
                    f,
                    "group {group} has size {target}, below its minimum of {min}; nodes.enforceMinSize would raise it"
                )
            }
            Self::InvalidDelay(_, problem) => {
                write!(f, "the annotation {DELAY_ANNOTATION} is ignored: {problem}")
            }
            Self::InvalidPrice(subject, problem) => {
                write!(f, "{} on {subject} is ignored: {problem}", Price::ANNOTATION)
            }
            Self::InvalidPriorities(_, problem) => {
                write!(f, "the priorities of groups are ignored: {problem}")
            }
            Self::PodsRefused(workload) => write!(
                f,
                "its missing pods cannot trigger scale-up, because they are refused at creation: {}",
                workload.refusal.as_deref().unwrap_or_default()
            ),
        }
    }
}

const MAX_LISTED: usize = 3;
