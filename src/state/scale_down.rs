//! What scale-down remembers.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Consolidation, Operation, Removal, Step};
use crate::model::{Mark, Name, Node, exponential_backoff};

/// The state of scale-down. Each map's key is a node's name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Removals {
    pub under_way: BTreeMap<Name, Operation<Removal>>,
    /// Since when each node has not been needed.
    pub unneeded: BTreeMap<Name, Timestamp>,
    /// A failure stays listed for a while after its pause, so that the next pause is longer.
    pub failures: BTreeMap<Name, RemovalFailure>,
    pub cool_downs: CoolDowns,
    pub consolidation: Option<Operation<Consolidation>>,
}

/// The times from which `delayAfterAdd`, `delayAfterDelete` and `delayAfterFailure` count.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CoolDowns {
    pub last_added: Option<Timestamp>,
    pub last_removed: Option<Timestamp>,
    pub last_failed: Option<Timestamp>,
    /// The group whose removal failed at `last_failed`. If it is not known, the delay applies to every group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_group: Option<Name>,
    /// When the last consolidation ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_consolidated: Option<Timestamp>,
    /// Set if the last consolidation that bought nodes saved nothing. No consolidation buys a node during its pause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_consolidation: Option<RemovalFailure>,
    /// The groups that made that consolidation fail. The first searches after the pause leave them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups_to_avoid: Vec<Name>,
    /// By group, when it last lost a node while consolidation was on.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shrunk_groups: BTreeMap<Name, Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemovalFailure {
    /// No removal of the node is tried again before this time.
    pub until: Timestamp,
    /// How many removals of the node have failed in a row.
    pub count: u32,
    pub cause: String,
}

impl Removals {
    /// Whether the node is marked as leaving and its removal can still be undone. That includes a removal that has
    /// ended while the node still carries the mark.
    pub fn can_undo_removal(&self, node: &Node) -> bool {
        node.mark() == Some(Mark::Leaving)
            && self.under_way.get(&node.name).is_none_or(Operation::can_be_undone)
    }

    /// Whether any removal, or a consolidation that has begun, has steps left for plimsoll to take.
    pub fn has_steps_left(&self) -> bool {
        self.under_way.values().any(|removal| !removal.awaits_deletion())
            || self.consolidation.as_ref().is_some_and(|operation| operation.step != Step::ConfirmSaving)
    }

    /// Ends a removal as failed. The node is then left alone for 5 minutes, which doubles with each further
    /// failure.
    pub fn fail(&mut self, node: &Name, cause: String, now: Timestamp) -> RemovalFailure {
        let count = self.failures.get(node).map_or(0, |earlier| earlier.count);
        let pause = exponential_backoff(SignedDuration::from_mins(5), count, SignedDuration::from_mins(1280));
        let until = now.checked_add(pause).unwrap_or(now);
        let failure = RemovalFailure { until, count: count.saturating_add(1), cause };
        self.failures.insert(node.clone(), failure.clone());
        self.cool_downs.failed_group = self.under_way.remove(node).map(|removal| removal.target.group);
        self.cool_downs.last_failed = Some(now);
        failure
    }
}
