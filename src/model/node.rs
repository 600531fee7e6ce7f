use std::collections::BTreeSet;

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
    /// The kubelet's host and port, such as `10.0.0.7:10250`.
    pub kubelet_address: Option<Name>,
    /// The volumes that the status lists as attached or in use, such as `kubernetes.io/csi/DRIVER^HANDLE`.
    pub volumes: Box<[Name]>,
}

impl Node {
    pub const HOSTNAME: &str = "kubernetes.io/hostname";
    pub const OS: &str = "kubernetes.io/os";
    pub const ZONE: &str = "topology.kubernetes.io/zone";
    pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
    /// The taint that goes with a cordon.
    pub const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
    /// The providers' labels for a node that has, or is about to have, a GPU.
    const GPU_LABELS: [&str; 2] = ["cluster-api/accelerator", "k8s.amazonaws.com/accelerator"];

    /// A virtual kubelet's capacity is not real hardware.
    pub fn is_virtual(&self) -> bool {
        self.labels.get("type") == Some("virtual-kubelet")
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels.get("node-role.kubernetes.io/control-plane").is_some()
    }

    pub fn is_windows(&self) -> bool {
        self.labels.get(Self::OS) == Some("windows")
    }

    /// The Cluster API Cluster that the node's annotations name.
    pub fn cluster(&self) -> Option<Key> {
        let [namespace, name] = [CLUSTER_NAMESPACE, "cluster.x-k8s.io/cluster-name"];
        Some(Key::new(self.annotations.get(namespace)?, self.annotations.get(name)?))
    }

    /// Whether the cloud reports the node's machine as stopped, as it is in a warm pool.
    pub fn is_shut_down(&self) -> bool {
        self.taints.iter().any(|taint| &*taint.key == "node.cloudprovider.kubernetes.io/shutdown")
    }

    pub fn is_labelled_with_a_gpu(&self) -> bool {
        Self::GPU_LABELS.iter().any(|label| self.labels.get(label).is_some())
    }
}

const CLUSTER_NAMESPACE: &str = "cluster.x-k8s.io/cluster-namespace";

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
    addresses: Vec<WireAddress>,
    daemon_endpoints: DaemonEndpoints,
    volumes_in_use: Vec<Name>,
    volumes_attached: Vec<AttachedVolume>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AttachedVolume {
    name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireAddress {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DaemonEndpoints {
    kubelet_endpoint: Endpoint,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Endpoint {
    #[serde(rename = "Port")]
    port: i64,
}

impl WireStatus {
    fn kubelet_address(&self) -> Option<Name> {
        let of_kind = |kind: &str| self.addresses.iter().find(|address| address.kind == kind);
        let kinds = ["InternalIP", "InternalDNS", "ExternalIP", "Hostname"];
        let host = &kinds.into_iter().find_map(of_kind)?.address;
        let port =
            Some(self.daemon_endpoints.kubelet_endpoint.port).filter(|port| *port > 0).unwrap_or(10250);
        let is_host = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".:-".contains(&byte));
        is_host.then(|| {
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }.into()
        })
    }
}

impl From<Object<WireSpec, WireStatus>> for Node {
    fn from(Object { metadata, spec, status, .. }: Object<WireSpec, WireStatus>) -> Self {
        let has_condition = |kind, state| status.conditions.iter().any(|condition| condition.is(kind, state));
        let (capacity, allocatable) = (status.capacity.as_ref(), status.allocatable.as_ref());
        let [machine_namespace, machine_name] =
            [CLUSTER_NAMESPACE, "cluster.x-k8s.io/machine"].map(|key| metadata.annotations.get(key));
        let version = &status.node_info.kubelet_version;
        let attached = status.volumes_attached.iter().map(|volume| &volume.name);
        let volumes: BTreeSet<_> = attached.chain(&status.volumes_in_use).collect();
        Self {
            volumes: volumes.into_iter().cloned().collect(),
            machine: machine_namespace.zip(machine_name).map(|(namespace, name)| Key::new(namespace, name)),
            kubelet_address: status.kubelet_address(),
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
