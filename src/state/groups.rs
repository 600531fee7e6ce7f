//! What scale-up remembers about each node group.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Labels, Name, Node, NodeDrivers, ResourceList, Taint};

/// The next node of a group that is below its maximum.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AddableNode {
    pub group: Name,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Allocatable, less what DaemonSets will take.
    pub room: ResourceList,
}

/// What the provider's listing of a group does not show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupRecord {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learnt: Option<NodeTemplate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backoff: Option<Backoff>,
    /// The size before plimsoll's resizes that are still under way. Nothing below it is taken back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grown_from: Option<u32>,
    /// The instances that had failed by then, or had no node, which are not plimsoll's to remove.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub failed_before: BTreeSet<Name>,
    /// Since when each instance has named a node that is not there.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub missing: BTreeMap<Name, Timestamp>,
    /// The instances whose failure has been counted.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub blamed: BTreeSet<Name>,
}

/// A new member of a group, before any DaemonSet's pod is on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTemplate {
    /// The group's shape when this was learnt.
    pub shape: Name,
    /// The fully started member that this was learnt from.
    pub model: Option<Name>,
    pub labels: Labels,
    /// The keys whose value is each node's own name.
    pub name_labels: Vec<Name>,
    /// For a group that spans zones, the labels of each.
    pub zones: Vec<Labels>,
    pub taints: Vec<Taint>,
    pub capacity: ResourceList,
    pub allocatable: ResourceList,
    pub drivers: Option<NodeDrivers>,
    /// The requests of the pods that every member runs without a DaemonSet.
    pub static_pods: Vec<ResourceList>,
}

/// Nodes are on their way, whoever asked for them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub opened: Timestamp,
    /// When the target was last seen to rise, and to what.
    pub raised: Timestamp,
    pub target: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backoff {
    pub failed: Timestamp,
    pub until: Timestamp,
    #[serde(rename = "setback")]
    pub reason: BackoffReason,
    /// In the provider's own words, where it gave any.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BackoffReason {
    ResizeRefused,
    MachineFailed,
    TimedOut,
}

impl AddableNode {
    /// A node whose allocatable is this one's room.
    pub fn as_node(&self) -> Node {
        Node {
            labels: self.labels.clone(),
            taints: self.taints.clone(),
            allocatable: (&self.room).into(),
            ..Node::default()
        }
    }
}

impl BackoffReason {
    pub fn label(self) -> &'static str {
        match self {
            Self::ResizeRefused => "ResizeRefused",
            Self::MachineFailed => "MachineFailed",
            Self::TimedOut => "TimedOut",
        }
    }
}
