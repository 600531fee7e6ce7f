//! What scale-up remembers about each node group.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Correction, TakeBack};
use crate::model::{Labels, Name, Node, NodeDevices, NodeDrivers, ResourceList, Taint};

/// The next node of a group that is below its maximum.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AddableNode {
    pub group: Name,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// The node's allocatable resources minus the requests of its DaemonSet pods.
    pub room: ResourceList,
}

/// The facts about a group that plimsoll must remember because the provider does not report them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupRecord {
    /// The template that was learnt from the group's nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learnt: Option<NodeTemplate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correction: Option<Correction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    /// The last order that plimsoll placed, which is kept after its nodes have come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_order: Option<Order>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backoff: Option<Backoff>,
    /// The group's target before plimsoll's unfinished scale-ups. Cancelling a failed scale-up never lowers the
    /// target below this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grown_from: Option<u32>,
    /// The instances that had already failed, or had no node, when those scale-ups began. plimsoll does not remove
    /// them as failed instances, because it did not order them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub failed_before: BTreeSet<Name>,
    /// For each instance that names a Node that does not exist, when that was first noticed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub missing: BTreeMap<Name, Timestamp>,
    /// The instances whose failure has already been counted, so that it does not start a second back-off.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub blamed: BTreeSet<Name>,
    /// When each instance without a node was first listed, if its provider gives no creation time.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub first_listed: BTreeMap<Name, Timestamp>,
    /// The nodes that were unready before plimsoll's unfinished scale-ups, and so do not come from a warm pool.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unready_before: BTreeSet<Name>,
    /// plimsoll's last resize, while it is watched for being reverted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_resize: Option<OwnResize>,
    /// How many of plimsoll's resizes in a row have been reverted.
    #[serde(skip_serializing_if = "is_zero")]
    pub reverts: u32,
    /// Set after removals have been reverted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_removals_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub take_back: Option<TakeBack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnResize {
    pub at: Timestamp,
    pub from: u32,
    pub to: u32,
    /// The group's version before the resize, until a listing shows the resize. After that the same version means a
    /// revert, because some providers' version is only the size.
    pub version: Option<Name>,
}

impl OwnResize {
    /// A write that no listing shows after this long did not take effect, or has been undone.
    pub const MAX_LISTING_LAG: SignedDuration = SignedDuration::from_mins(1);
}

/// A new node of a group, before any DaemonSet pod runs on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTemplate {
    /// The group's `shape` when the template was learnt. The template is discarded when the shape changes.
    pub shape: Name,
    /// The fully started node that the template was learnt from.
    pub model: Option<Name>,
    pub labels: Labels,
    /// The label keys whose value is each node's own name.
    pub name_labels: Vec<Name>,
    /// For a group that spans zones, the labels of each zone.
    pub zones: Vec<Labels>,
    pub taints: Vec<Taint>,
    pub capacity: ResourceList,
    pub allocatable: ResourceList,
    pub drivers: Option<NodeDrivers>,
    #[serde(skip_serializing_if = "NodeDevices::is_empty")]
    pub devices: Arc<NodeDevices>,
    /// The requests of the pods that every node of the group runs without a DaemonSet.
    pub static_pods: Vec<ResourceList>,
}

/// A scale-up in progress, whether plimsoll or someone else requested it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// When the scale-up was first requested or seen.
    pub opened: Timestamp,
    /// When the group's target was last seen to rise. `target` is the value that it rose to.
    pub raised: Timestamp,
    pub target: u32,
}

/// A period after a failed scale-up during which the group is not grown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backoff {
    pub failed: Timestamp,
    pub until: Timestamp,
    #[serde(rename = "setback")]
    pub reason: BackoffReason,
    /// Describes the failure, with the provider's message if there was one.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BackoffReason {
    ResizeRefused,
    ResizeReverted,
    MachineFailed,
    TimedOut,
    NodeDiffers,
}

impl AddableNode {
    /// A Node with `room` as its allocatable resources.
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
            Self::ResizeReverted => "ResizeReverted",
            Self::NodeDiffers => "NodeDiffers",
        }
    }
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}
