use jiff::Timestamp;
use serde::Deserialize;

use super::{Amounts, Labels, Name, Object, ResourceList, Taint, meta::StatusCondition};

/// A node that exists, or one that a group could add.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<WireSpec, WireStatus>")]
pub struct Node {
    pub name: Name,
    pub provider_id: Name,
    pub created: Option<Timestamp>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub allocatable: Amounts,
    pub cordoned: bool,
    pub ready: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireSpec {
    #[serde(rename = "providerID")]
    provider_id: Name,
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireStatus {
    capacity: ResourceList,
    allocatable: Option<ResourceList>,
    conditions: Vec<StatusCondition>,
}

impl From<Object<WireSpec, WireStatus>> for Node {
    fn from(Object { metadata, spec, status, .. }: Object<WireSpec, WireStatus>) -> Self {
        Self {
            name: metadata.name,
            provider_id: spec.provider_id,
            created: metadata.creation_timestamp,
            labels: metadata.labels,
            taints: spec.taints,
            allocatable: status.allocatable.as_ref().unwrap_or(&status.capacity).into(),
            cordoned: spec.unschedulable,
            ready: status.conditions.iter().any(|condition| condition.is("Ready", "True")),
        }
    }
}
