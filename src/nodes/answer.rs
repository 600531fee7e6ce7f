//! What the scaler tells a pending pod.

use std::fmt;

use super::ScaleUp;
use crate::{
    fit::Obstacle,
    model::{BrokenGroup, Name, UnmodelledRule, counted, joined},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Triggers(ScaleUp),
    /// A node of this group is already on its way.
    AwaitsNode(Name),
    Fits(Name),
    Nominated(Name),
    Refused(Refusal),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    DaemonSetPod,
    Expendable(i32),
    Unmodelled(Vec<UnmodelledRule>),
    NoGroup { closest: Option<Closest>, others: usize, broken: Vec<BrokenGroup> },
}

/// The group that came nearest to helping, and all that stands in its way.
#[derive(Clone, Debug, PartialEq)]
pub struct Closest {
    pub group: Name,
    /// The member by which a new node was judged.
    pub model: Option<Name>,
    pub obstacles: Vec<Obstacle>,
    pub limits: Vec<Limit>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    GroupMaximum(u32),
    MaxNodesTotal(u32),
}

/// Pods below this priority are fillers, as they are for cluster-autoscaler.
pub const EXPENDABLE_BELOW: i32 = -10;

impl Answer {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Triggers(_) => "TriggersScaleUp",
            Self::AwaitsNode(_) => "AwaitsNode",
            Self::Fits(_) => "FitsExistingNode",
            Self::Nominated(_) => "Nominated",
            Self::Refused(Refusal::DaemonSetPod) => "DaemonSetPod",
            Self::Refused(Refusal::Expendable(_)) => "Expendable",
            Self::Refused(Refusal::Unmodelled(_)) => "UnmodelledRule",
            Self::Refused(Refusal::NoGroup { closest: None, .. }) => "NoUsableGroup",
            Self::Refused(Refusal::NoGroup { closest: Some(closest), .. }) => {
                match (&closest.obstacles[..], &closest.limits[..]) {
                    ([], [Limit::GroupMaximum(_), ..]) => "GroupAtMaximum",
                    ([], _) => "MaxNodesTotal",
                    _ => "NoGroupFits",
                }
            }
        }
    }
}

impl Closest {
    /// A group that the pod is not meant for is further off than one that is too small.
    pub fn distance(&self) -> (usize, usize, i64) {
        let shortfalls = self.obstacles.iter().filter_map(|obstacle| match obstacle {
            Obstacle::Insufficient { wanted, allocatable, taken, .. } => {
                Some(wanted.saturating_sub(allocatable.saturating_sub(*taken)))
            }
            _ => None,
        });
        let is_mismatch = |obstacle: &&Obstacle| {
            !matches!(obstacle, Obstacle::Insufficient { .. } | Obstacle::HostPort { .. })
        };
        (
            self.obstacles.iter().filter(is_mismatch).count(),
            self.obstacles.len(),
            shortfalls.max().unwrap_or(0),
        )
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // The two openings are cluster-autoscaler's, which people search and alert on.
            Self::Triggers(ScaleUp { group, from, to, max }) => {
                write!(f, "pod triggered scale-up: [{{{group} {from}->{to} (max: {max})}}]")
            }
            Self::Refused(refusal) => write!(f, "pod didn't trigger scale-up: {refusal}"),
            Self::AwaitsNode(group) => write!(f, "pod will fit a node that group {group} is already adding"),
            Self::Fits(node) => {
                write!(f, "pod fits the existing node {node}, so it is left to the scheduler")
            }
            Self::Nominated(node) => write!(f, "the scheduler is making room for the pod on node {node}"),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DaemonSetPod => {
                f.write_str("a DaemonSet's pod is tied to its node, so another would not help.")
            }
            Self::Expendable(priority) => {
                write!(f, "its priority, {priority}, is below {EXPENDABLE_BELOW}, which makes it expendable.")
            }
            Self::Unmodelled(rules) => {
                write!(f, "it uses {}, which plimsoll cannot judge on a new node.", joined(rules, " and "))
            }
            Self::NoGroup { closest, others, broken } => {
                let mut sentences: Vec<String> = closest.iter().map(Closest::to_string).collect();
                if *others > 0 {
                    sentences.push(format!("{} cannot help either.", counted(*others, "other group")));
                }
                sentences.extend(
                    broken.iter().map(|group| format!("Group {} is unusable: {}.", group.id, group.problem)),
                );
                if sentences.is_empty() {
                    sentences
                        .push("the enabled providers have no node group; give one a maximum size.".into());
                }
                f.write_str(&sentences.join(" "))
            }
        }
    }
}

impl fmt::Display for Closest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, model, obstacles, limits } = self;
        if obstacles.is_empty() {
            return write!(
                f,
                "group {group} would fit it but {}; raise that limit.",
                joined(limits, " and ")
            );
        }
        let obstacles = joined(obstacles.iter().map(|obstacle| obstacle.describe("DaemonSets")), "; ");
        let like = model.as_ref().map(|node| format!(", judged by its member {node},")).unwrap_or_default();
        write!(f, "a new node of group {group}{like} could not take it: {obstacles}.")?;
        if limits.is_empty() {
            return Ok(());
        }
        write!(f, " The group also {}, but raising that would not help.", joined(limits, " and "))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GroupMaximum(max) => write!(f, "is at its maximum size ({max})"),
            Self::MaxNodesTotal(max) => write!(f, "is held back by nodes.maxNodesTotal ({max})"),
        }
    }
}
