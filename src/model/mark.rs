//! The taints by which others see that scale-down may remove a node.

use jiff::Timestamp;

use super::Node;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    Candidate,
    Leaving,
}

impl Mark {
    /// Says that the taint is plimsoll's, and whether the cordon is.
    pub const ANNOTATION: &str = "plimsoll.dev/scale-down";
    pub const CANDIDATE: &str = "candidate";
    pub const TAINTED: &str = "leaving";
    pub const CORDONED: &str = "leaving,cordoned";

    pub fn taint(self) -> &'static str {
        match self {
            Self::Candidate => "DeletionCandidateOfClusterAutoscaler",
            Self::Leaving => "ToBeDeletedByClusterAutoscaler",
        }
    }
}

impl Node {
    /// The one that plimsoll has put on it.
    pub fn mark(&self) -> Option<Mark> {
        self.annotations
            .get(Mark::ANNOTATION)
            .map(|it| if it == Mark::CANDIDATE { Mark::Candidate } else { Mark::Leaving })
    }

    /// When it was tainted for removal, by whomever. The value is in Unix seconds.
    pub fn doomed_at(&self) -> Option<Timestamp> {
        let taint = self.taints.iter().find(|taint| *taint.key == *Mark::Leaving.taint())?;
        Some(taint.value.parse().ok().and_then(|it| Timestamp::from_second(it).ok()).unwrap_or_default())
    }

    /// As it would be if its removal were undone.
    pub fn unmarked(&self) -> Self {
        let mut node = self.clone();
        node.cordoned &= self.annotations.get(Mark::ANNOTATION) != Some(Mark::CORDONED);
        node.taints.retain(|it| {
            *it.key != *Mark::Leaving.taint()
                && (node.cordoned || &*it.key != "node.kubernetes.io/unschedulable")
        });
        node
    }
}
