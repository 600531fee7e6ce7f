use serde::Deserialize;

use super::{Key, Labels, Metadata, Name};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub struct ConfigMap {
    pub key: Key,
    pub uid: Name,
    pub data: Labels,
}

impl ConfigMap {
    /// The name under which cluster-autoscaler keeps the priorities of groups.
    pub const PRIORITIES: &str = "cluster-autoscaler-priority-expander";
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Metadata,
    data: Labels,
}

impl From<Wire> for ConfigMap {
    fn from(Wire { metadata, data }: Wire) -> Self {
        Self { key: metadata.key(), uid: metadata.uid, data }
    }
}
