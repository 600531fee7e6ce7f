//! The taints that tell other programs that scale-down may remove a node.

use jiff::Timestamp;

use super::Node;

/// The scale-down taint that plimsoll has put on a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// The node is not needed, and may be removed later.
    Unneeded,
    /// The node is being removed.
    Leaving,
}

impl Mark {
    /// Shows that plimsoll added the taint. Its value is one of the three constants below.
    pub const ANNOTATION: &str = "plimsoll.dev/scale-down";
    pub const CANDIDATE: &str = "candidate";
    /// The node is being removed, and someone else had already cordoned it.
    pub const LEAVING_THEIR_CORDON: &str = "leaving";
    /// The node is being removed, and plimsoll cordoned it.
    pub const LEAVING_OUR_CORDON: &str = "leaving,cordoned";

    pub fn taint_key(self) -> &'static str {
        match self {
            Self::Unneeded => "DeletionCandidateOfClusterAutoscaler",
            Self::Leaving => "ToBeDeletedByClusterAutoscaler",
        }
    }
}

impl Node {
    /// The mark that plimsoll has put on the node. Another program's taint does not count.
    pub fn mark(&self) -> Option<Mark> {
        self.annotations
            .get(Mark::ANNOTATION)
            .map(|value| if value == Mark::CANDIDATE { Mark::Unneeded } else { Mark::Leaving })
    }

    /// When the node was tainted for removal, by plimsoll or by another program. The taint's value is in Unix
    /// seconds, and an unreadable value counts as the epoch.
    pub fn tainted_for_removal_at(&self) -> Option<Timestamp> {
        let taint = self.taints.iter().find(|taint| *taint.key == *Mark::Leaving.taint_key())?;
        Some(
            taint
                .value
                .parse()
                .ok()
                .and_then(|seconds| Timestamp::from_second(seconds).ok())
                .unwrap_or_default(),
        )
    }

    /// Whether the node has the taint that precedes a drain: cluster-autoscaler's, which plimsoll uses too, or
    /// Karpenter's.
    pub fn has_drain_taint(&self) -> bool {
        let keys = [Mark::Leaving.taint_key(), "karpenter.sh/disrupted", "karpenter.sh/disruption"];
        self.taints.iter().any(|taint| keys.contains(&&*taint.key))
    }

    /// The node as it would be if its removal were undone.
    pub fn unmarked(&self) -> Self {
        let mut node = self.clone();
        node.cordoned &= self.annotations.get(Mark::ANNOTATION) != Some(Mark::LEAVING_OUR_CORDON);
        node.taints.retain(|taint| {
            *taint.key != *Mark::Leaving.taint_key() && (node.cordoned || &*taint.key != Self::UNSCHEDULABLE)
        });
        node
    }
}
