//! What scale-down remembers.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::model::{Mark, Name, Node};

/// The maps are by node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Removals {
    pub unneeded: BTreeMap<Name, Timestamp>,
    pub under_way: BTreeMap<Name, Removal>,
    /// One that is over stays for a while, so that the next pause is longer.
    pub failures: BTreeMap<Name, RemovalFailure>,
    pub last_added: Option<Timestamp>,
    pub last_removed: Option<Timestamp>,
    pub last_failed: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Removal {
    /// A later node may have the same name.
    pub uid: Name,
    pub group: Name,
    pub cause: RemovalCause,
    pub began: Timestamp,
    pub stage: Stage,
    /// When it last made progress, and how many pods were then left to move.
    pub progressed: Timestamp,
    pub pods: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RemovalCause {
    Empty,
    Underutilized,
    Unready,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Stage {
    Draining,
    Emptied,
    /// From here on the provider may have been told, so the node cannot simply be taken back.
    Asked,
    Accepted,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemovalFailure {
    pub until: Timestamp,
    pub count: u32,
    pub cause: String,
}

/// What holds up a drain, as the updater last found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DrainWait {
    pub words: String,
    /// It ends without anyone's help.
    pub is_passing: bool,
}

impl Removals {
    /// Whether its removal could still be undone, or has been and the node does not show it yet.
    pub fn can_take_back(&self, node: &Node) -> bool {
        node.mark() == Some(Mark::Leaving)
            && self.under_way.get(&node.name).is_none_or(|it| it.stage < Stage::Asked)
    }

    pub fn draining(&self) -> impl Iterator<Item = (&Name, &Removal)> {
        self.under_way.iter().filter(|(_, removal)| removal.stage == Stage::Draining)
    }

    /// Whether any has steps left for plimsoll to take.
    pub fn is_busy(&self) -> bool {
        self.under_way.values().any(|removal| removal.stage < Stage::Accepted)
    }

    pub fn accept(&mut self, node: &Name, now: Timestamp) {
        if let Some(removal) = self.under_way.get_mut(node) {
            (removal.stage, removal.progressed, self.last_removed) = (Stage::Accepted, now, Some(now));
        }
    }

    /// Ends a removal. Its node is then left alone for 5 minutes, and twice as long each time.
    pub fn fail(&mut self, node: &Name, cause: String, now: Timestamp) {
        let count = self.failures.get(node).map_or(0, |earlier| earlier.count);
        let until = now.checked_add(SignedDuration::from_mins(5 << count.min(8))).unwrap_or(now);
        self.failures.insert(node.clone(), RemovalFailure { until, count: count.saturating_add(1), cause });
        self.under_way.remove(node);
        self.last_failed = Some(now);
    }
}

impl RemovalCause {
    /// As cluster-autoscaler's metric has it.
    pub fn label(self) -> &'static str {
        match self {
            Self::Empty => "empty",
            Self::Underutilized => "underutilized",
            Self::Unready => "unready",
        }
    }
}
