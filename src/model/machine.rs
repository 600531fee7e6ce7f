//! Cluster API's objects. The fields read here are the same in v1beta1 and v1beta2.

use serde::{Deserialize, de::IgnoredAny};

use super::{Annotations, Key, Name, Object, Owner};

/// A MachineDeployment or a MachineSet.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<GroupSpec, IgnoredAny>")]
pub struct MachineGroup {
    pub api_version: Name,
    pub key: Key,
    pub resource_version: Name,
    pub annotations: Annotations,
    pub controller: Option<Owner>,
    pub replicas: u32,
    pub paused: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupSpec {
    paused: bool,
    replicas: u32,
}

impl From<Object<GroupSpec, IgnoredAny>> for MachineGroup {
    fn from(Object { api_version, metadata, spec, .. }: Object<GroupSpec, IgnoredAny>) -> Self {
        Self {
            key: metadata.key(),
            api_version,
            controller: metadata.controller(),
            resource_version: metadata.resource_version,
            annotations: metadata.annotations,
            replicas: spec.replicas,
            paused: spec.paused,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<MachineSpec, MachineStatus>")]
pub struct Machine {
    pub key: Key,
    pub controller: Option<Owner>,
    pub provider_id: Name,
    pub node: Option<Name>,
    pub terminating: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MachineSpec {
    #[serde(rename = "providerID")]
    provider_id: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MachineStatus {
    node_ref: Option<NodeRef>,
}

#[derive(Deserialize)]
struct NodeRef {
    name: Name,
}

impl From<Object<MachineSpec, MachineStatus>> for Machine {
    fn from(Object { metadata, spec, status, .. }: Object<MachineSpec, MachineStatus>) -> Self {
        Self {
            key: metadata.key(),
            controller: metadata.controller(),
            provider_id: spec.provider_id,
            node: status.node_ref.map(|node| node.name),
            terminating: metadata.deletion_timestamp.is_some(),
        }
    }
}
