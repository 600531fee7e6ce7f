//! What a consolidation waits for, why none is made, and how one has ended.

use std::fmt;

use crate::{
    model::{Key, Name, counted},
    plan::scale_down::{KeepReason, RemovalDelay},
    state::{Consolidation, RemovalFailure},
};

/// Why an old node is not drained yet.
#[derive(Clone, Debug, PartialEq)]
pub enum ConsolidationWait {
    Delay(RemovalDelay),
    /// The consolidation's other old nodes have not waited long enough yet.
    OtherNodes,
    NewNodes,
    /// An evicted pod's replacement may need this node, if the scheduler gives its planned room to another pod.
    Replacements,
    /// Pods have not landed where the plan put them.
    Room(KeepReason),
}

/// Why a node above the utilisation threshold is not replaced, although consolidation is on.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum NotConsolidated {
    #[default]
    NoSaving,
    RightSizing,
    /// Holds the pod, and why it cannot move.
    Pod(Key, Name),
    JustMoved(Key),
    EstimatedPrice,
    OutsideWindow,
    /// Holds the failure of the last consolidation that bought nodes.
    BackedOff(RemovalFailure),
    AnotherUnderWay,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ConsolidationNotice {
    Started(Consolidation),
    Finished(Consolidation),
    /// Holds how many old nodes stay, and why.
    Abandoned(usize, Name),
}

impl ConsolidationNotice {
    /// The event's reason, and the metric's label.
    pub fn labels(&self) -> (&'static str, &'static str) {
        match self {
            Self::Started(_) => ("ConsolidationStarted", "started"),
            Self::Finished(_) => ("ConsolidationFinished", "finished"),
            Self::Abandoned(..) => ("ConsolidationAbandoned", "abandoned"),
        }
    }
}

impl fmt::Display for ConsolidationNotice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Started(consolidation) => write!(f, "Started a consolidation that {consolidation}"),
            Self::Finished(consolidation) => write!(f, "Finished a consolidation that {consolidation}"),
            Self::Abandoned(left, cause) => {
                write!(f, "Abandoned a consolidation with {} left: {cause}", counted(*left, "old node"))
            }
        }
    }
}

/// Continues a sentence about the node.
impl fmt::Display for ConsolidationWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Delay(delay) => delay.fmt(f),
            Self::OtherNodes => f.write_str("and waits for the other old nodes"),
            Self::NewNodes => f.write_str("and waits for the new nodes"),
            Self::Replacements => f.write_str("and waits until the pods that have moved are scheduled"),
            Self::Room(reason) => write!(f, "but for now {reason}"),
        }
    }
}

impl fmt::Display for NotConsolidated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSaving => f.write_str("no cheaper nodes for its pods have been found"),
            Self::Pod(pod, cause) => write!(f, "consolidation cannot move pod {pod}: {cause}"),
            Self::JustMoved(pod) => write!(
                f,
                "a consolidation has just moved pod {pod}, and does not move it again for six times unneededTime (an hour by default)"
            ),
            Self::EstimatedPrice => f.write_str(
                "consolidation does not compare its estimated price with real prices; give it a price",
            ),
            Self::RightSizing => {
                f.write_str("consolidation waits for the pods that are being resized or rolled out")
            }
            Self::BackedOff(RemovalFailure { until, cause, .. }) => {
                write!(f, "consolidation buys no node before {until:.0}, since the last one failed: {cause}")
            }
            Self::OutsideWindow => f.write_str("consolidation waits for one of updater.windows to open"),
            Self::AnotherUnderWay => f.write_str("a consolidation of other nodes is under way"),
        }
    }
}
