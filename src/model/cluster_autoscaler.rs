//! The ConfigMap in which cluster-autoscaler, or plimsoll in its place, publishes its status.

use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

use super::{Key, Name};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub struct AutoscalerStatus {
    pub key: Key,
    /// When a program other than plimsoll last wrote the status.
    pub written_by_another: Option<Timestamp>,
}

impl AutoscalerStatus {
    pub const NAME: &str = "cluster-autoscaler-status";
    pub const OWN_FIELD_MANAGER: &str = "plimsoll";
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: WireMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireMetadata {
    namespace: Name,
    name: Name,
    managed_fields: Vec<ManagedFields>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ManagedFields {
    manager: String,
    time: Option<Timestamp>,
    fields_v1: Fields,
}

#[derive(Default, Deserialize)]
struct Fields {
    #[serde(rename = "f:data")]
    data: Option<IgnoredAny>,
}

impl From<Wire> for AutoscalerStatus {
    fn from(Wire { metadata }: Wire) -> Self {
        let writers = metadata.managed_fields.iter().filter(|entry| entry.fields_v1.data.is_some());
        let others = writers.filter(|entry| entry.manager != Self::OWN_FIELD_MANAGER);
        Self {
            written_by_another: others.filter_map(|entry| entry.time).max(),
            key: Key::new(metadata.namespace, metadata.name),
        }
    }
}
