//! The planner's checkpoint. The leader stores it in the ConfigMap `plimsoll-state`, so that every replica's
//! webhook, a later leader and `plan` decide from the same facts.
//!
//! `record` splits the state into records that can be decoded independently. `write` and `read` convert between
//! those records and the ConfigMap's data, and `version_1` reads the earlier format. `history` is a ConfigMap of its
//! own, which no decision reads.

mod consolidation;
mod correction;
mod groups;
mod gzip;
mod history;
mod operation;
mod provisioning;
mod read;
mod record;
mod scale_down;
mod shrink;
mod surge;
#[cfg(test)]
mod tests;
mod updates;
mod version_1;
mod write;

use std::{collections::BTreeMap, sync::Arc};

pub use self::{
    consolidation::{Consolidation, ConsolidationOrder, OldNode},
    correction::Correction,
    groups::{AddableNode, Backoff, BackoffReason, GroupRecord, NodeTemplate, Order, OwnResize},
    history::{ChangeKind, ChangeOutcome, History, PastChange},
    operation::{NodeOrder, Operation, RefusedEviction, Removal, RemovalCause, Replacement, Step, Undo},
    provisioning::{Provisioning, ProvisioningAttempt, TakeBack},
    read::{StoredState, Unreadable},
    record::Omission,
    scale_down::{CoolDowns, RemovalFailure, Removals},
    shrink::{Cut, Harm, PutBack, Shrink, Symptom},
    surge::{Surge, SurgeFailure, SurgeUpdate, Surges, UndoneSurge},
    updates::{
        DisruptedPods, EvictionTrial, Pause, PauseReason, ReservedRoom, SuspectedRefusal, UpdateRecord,
        Updates,
    },
    write::Encoded,
};
use crate::model::{Key, Name, NodeGroups};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub removals: Removals,
    /// The pods that wait for a new node before their eviction. The key is the VPA, since a workload waits for one
    /// node at a time.
    pub replacements: BTreeMap<Key, Operation<Replacement>>,
    pub surges: Surges,
    pub updates: Updates,
    pub groups: BTreeMap<Name, GroupRecord>,
    /// By ProvisioningRequest.
    pub provisionings: BTreeMap<Key, Provisioning>,
    /// Sorted by group id.
    pub addable_nodes: Vec<AddableNode>,
    /// The groups of the providers that only the leader polls. They are stored so that `plan` and the dashboards of
    /// other replicas can show them.
    pub polled_groups: Option<Arc<NodeGroups>>,
}

impl State {
    pub const CONFIG_MAP: &str = "plimsoll-state";
    /// The ConfigMap key that holds the last settings that were valid.
    pub const LAST_GOOD_SETTINGS: &str = "settings.yaml";

    /// Whether one of the group's machines has ever been seen as a node of this cluster.
    pub fn has_seen_node_of(&self, group: &str) -> bool {
        self.groups.get(group).is_some_and(|record| record.learnt.is_some())
    }
}

const VERSION: &str = "2";
const VERSION_KEY: &str = "version";
const RECORDS_KEY: &str = "records.jsonl";
/// A key in `binaryData`, which replaces [`RECORDS_KEY`] when the records are large.
const COMPRESSED_RECORDS_KEY: &str = "records.jsonl.gz";
/// Holds a copy of the records that could not be decoded.
const SET_ASIDE_KEY: &str = "unreadable.jsonl";
/// The most bytes that the uncompressed records may take, so that no ConfigMap can exhaust a replica's memory.
const LONGEST_TEXT: usize = 64 << 20;
