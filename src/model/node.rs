use jiff::Timestamp;
use serde::Deserialize;

use super::{Amounts, Annotations, Key, Labels, Name, Object, ResourceList, Taint, meta::StatusCondition};

/// A node that exists, or one that a group could add.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<WireSpec, WireStatus>")]
pub struct Node {
    pub name: Name,
    pub uid: Name,
    pub provider_id: Name,
    /// The Cluster API Machine that its annotations name.
    pub machine: Option<Key>,
    pub created: Option<Timestamp>,
    pub labels: Labels,
    pub annotations: Annotations,
    pub taints: Vec<Taint>,
    pub capacity: Amounts,
    pub allocatable: Amounts,
    pub cordoned: bool,
    pub ready: bool,
    /// Whether the kubelet has stopped reporting.
    pub unreachable: bool,
    /// For example, 34 for a kubelet of version v1.34.3.
    pub kubelet_minor_version: Option<u16>,
}

impl Node {
    pub const HOSTNAME: &str = "kubernetes.io/hostname";
    pub const OS: &str = "kubernetes.io/os";
    pub const ZONE: &str = "topology.kubernetes.io/zone";
    /// The providers' labels for a node that has, or is about to have, a GPU.
    const GPU_LABELS: [&str; 2] = ["cluster-api/accelerator", "k8s.amazonaws.com/accelerator"];

    pub fn is_windows(&self) -> bool {
        self.labels.get(Self::OS) == Some("windows")
    }

    pub fn is_labelled_with_a_gpu(&self) -> bool {
        Self::GPU_LABELS.iter().any(|label| self.labels.get(label).is_some())
    }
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
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    kubelet_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    node_info: NodeInfo,
    capacity: Option<ResourceList>,
    allocatable: Option<ResourceList>,
    conditions: Vec<StatusCondition>,
}

impl From<Object<WireSpec, WireStatus>> for Node {
    fn from(Object { metadata, spec, status, .. }: Object<WireSpec, WireStatus>) -> Self {
        let has_condition = |kind, state| status.conditions.iter().any(|condition| condition.is(kind, state));
        let (capacity, allocatable) = (status.capacity.as_ref(), status.allocatable.as_ref());
        let [machine_namespace, machine_name] =
            ["cluster.x-k8s.io/cluster-namespace", "cluster.x-k8s.io/machine"]
                .map(|key| metadata.annotations.get(key));
        let version = &status.node_info.kubelet_version;
        Self {
            machine: machine_namespace.zip(machine_name).map(|(namespace, name)| Key::new(namespace, name)),
            name: metadata.name,
            provider_id: spec.provider_id,
            created: metadata.creation_timestamp,
            uid: metadata.uid,
            labels: metadata.labels,
            annotations: metadata.annotations,
            taints: spec.taints,
            capacity: capacity.or(allocatable).map(Into::into).unwrap_or_default(),
            allocatable: allocatable.or(capacity).map(Into::into).unwrap_or_default(),
            cordoned: spec.unschedulable,
            ready: has_condition("Ready", "True") && !has_condition("NetworkUnavailable", "True"),
            unreachable: has_condition("Ready", "Unknown"),
            kubelet_minor_version: version.split('.').nth(1).and_then(|minor| minor.parse().ok()),
        }
    }
}
