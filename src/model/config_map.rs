use serde::{Deserialize, de::DeserializeOwned};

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

    /// State that plimsoll wrote. If it is damaged it counts as none, and is written afresh.
    pub fn state<T: DeserializeOwned + Default>(&self, key: &str) -> T {
        self.data.get(key).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }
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
