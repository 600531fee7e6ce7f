use std::sync::Arc;

use serde::Deserialize;

use super::{Key, Labels, Metadata, Name};
use crate::state::{History, State, StoredState};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub struct ConfigMap {
    pub key: Key,
    pub uid: Name,
    pub data: Labels,
    /// In base64. It is kept only for the history's ConfigMap.
    pub binary_data: Labels,
    /// The decoded state, if this is the state ConfigMap. It is parsed together with the object so that the work
    /// happens outside the cache's lock.
    pub stored: Option<Arc<StoredState>>,
}

impl ConfigMap {
    /// The name of the ConfigMap in which cluster-autoscaler keeps the priorities of node groups.
    pub const PRIORITIES: &str = "cluster-autoscaler-priority-expander";
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Wire {
    metadata: Metadata,
    data: Labels,
    binary_data: Labels,
}

impl From<Wire> for ConfigMap {
    fn from(Wire { metadata, data, binary_data }: Wire) -> Self {
        let key = metadata.key();
        let stored = (&*key.name == State::CONFIG_MAP).then(|| StoredState::read(&data, &binary_data).into());
        let binary_data = if &*key.name == History::CONFIG_MAP { binary_data } else { Labels::default() };
        Self { key, uid: metadata.uid, data, binary_data, stored }
    }
}
