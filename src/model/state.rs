//! What the acting daemon learns and publishes in its state ConfigMap, so that admission, a
//! successor and `plan` all decide from the same facts.

use serde::{Deserialize, Serialize};

use super::{ConfigMap, Labels, Name, Node, ResourceList, Taint};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct State {
    pub addable_nodes: Vec<AddableNode>,
}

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

impl State {
    pub const CONFIG_MAP: &str = "plimsoll-state";
    pub const KEY: &str = "state.json";

    /// Damaged state counts as none, and is written afresh by the scaler's next pass.
    pub fn read(config_map: &ConfigMap) -> Self {
        config_map.data.get(Self::KEY).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }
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
