//! The kinds that the cache holds, where the API serves them, and how each decodes.

use std::fmt;

use super::plain::Plain;
use crate::{
    api::{self, FieldError, Vpa},
    model::{AutoscalerStatus, ConfigMap, Hpa, Key, Lease, Node, OwnerKind, Pod, PressureEviction, Workload},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Pod,
    Node,
    Deployment,
    ReplicaSet,
    StatefulSet,
    DaemonSet,
    ReplicationController,
    Job,
    CronJob,
    LimitRange,
    ResourceQuota,
    Namespace,
    Claim,
    PersistentVolume,
    StorageClass,
    CsiNode,
    CsiDriver,
    StorageCapacity,
    VolumeAttachment,
    /// Only the events that report a node-pressure eviction.
    Event,
    /// The events of controllers that cannot create a pod.
    FailedCreate,
    Pdb,
    /// Only the Services and NetworkPolicies that select on `pod-template-hash` are kept.
    Service,
    NetworkPolicy,
    Vpa,
    Hpa,
    /// Only the Lease of the upstream VPA's admission controller.
    Lease,
    WebhookConfiguration,
    ConfigMap,
    MachineDeployment,
    MachineSet,
    MachinePool,
    Machine,
    /// The ConfigMap of cluster-autoscaler's priority expander.
    Priorities,
    /// cluster-autoscaler's Lease.
    AutoscalerLease,
    /// cluster-autoscaler's status ConfigMap.
    AutoscalerStatus,
    PriorityClass,
    ServiceAccount,
    DeviceClass,
    ResourceSlice,
    ResourceClaim,
    ResourceClaimTemplate,
    PodTemplate,
    RuntimeClass,
    CapacityBuffer,
    ProvisioningRequest,
}

/// Where the API server keeps a kind.
pub struct Address {
    pub kind: &'static str,
    pub group: &'static str,
    /// `None` means the version that the server prefers.
    pub version: Option<&'static str>,
    pub plural: &'static str,
}

/// One decoded object.
#[derive(Debug)]
pub enum Record {
    Pod(Pod),
    Node(Node),
    Workload(Workload),
    Event(PressureEviction),
    Vpa(Vpa),
    Hpa(Hpa),
    Plain(Plain),
}

impl Kind {
    /// The kinds that are always watched. No actor starts until they have all been listed.
    pub const CORE: &[Self] = &[
        Self::Pod,
        Self::Node,
        Self::Deployment,
        Self::ReplicaSet,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::ReplicationController,
        Self::Job,
        Self::CronJob,
        Self::LimitRange,
        Self::ResourceQuota,
        Self::Namespace,
        Self::Claim,
        Self::PersistentVolume,
        Self::StorageClass,
        Self::CsiNode,
        Self::CsiDriver,
        Self::StorageCapacity,
        Self::VolumeAttachment,
        Self::Pdb,
        Self::Service,
        Self::NetworkPolicy,
        Self::Vpa,
        Self::Hpa,
        Self::Lease,
        Self::WebhookConfiguration,
        Self::ConfigMap,
    ];

    /// The kinds that are always watched but never waited for. The API server serves events straight from etcd, and
    /// cannot list them during an event storm.
    pub const EVENTS: &[Self] = &[Self::Event, Self::FailedCreate];

    /// The kinds of dynamic resource allocation, which are watched whenever the API server has them.
    pub const DEVICES: &[Self] =
        &[Self::DeviceClass, Self::ResourceSlice, Self::ResourceClaim, Self::ResourceClaimTemplate];

    /// The kinds that are watched while the Cluster API provider is enabled.
    pub const CLUSTER_API: &[Self] = &[Self::MachineDeployment, Self::MachineSet, Self::Machine];

    /// The kinds that are watched for a provider, but that not every installation needs.
    const OPTIONAL: &[Self] = &[
        Self::MachinePool,
        Self::Priorities,
        Self::AutoscalerLease,
        Self::AutoscalerStatus,
        Self::PriorityClass,
        Self::ServiceAccount,
        Self::PodTemplate,
        Self::RuntimeClass,
        Self::CapacityBuffer,
        Self::ProvisioningRequest,
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::CORE
            .iter()
            .chain(Self::EVENTS)
            .chain(Self::DEVICES)
            .chain(Self::CLUSTER_API)
            .chain(Self::OPTIONAL)
            .copied()
    }

    /// Whether plimsoll goes on if the API server lacks this kind, or does not let plimsoll read it.
    pub fn is_optional(self) -> bool {
        Self::OPTIONAL.contains(&self) || Self::DEVICES.contains(&self)
    }

    /// Whether a change to an object of this kind is worth a pass of the scaler.
    pub fn affects_capacity(self) -> bool {
        self.is_cluster_api()
            || matches!(
                self,
                Self::Node
                    | Self::CsiNode
                    | Self::ResourceSlice
                    | Self::PodTemplate
                    | Self::CapacityBuffer
                    | Self::ProvisioningRequest
            )
    }

    /// The kinds that the enabled providers need in addition to [`Self::CORE`].
    pub fn of_providers(settings: &crate::config::NodeSettings) -> Vec<Self> {
        let is_needed = |kind: &Self| match kind {
            Self::PriorityClass | Self::ServiceAccount => {
                settings.has_provider() && settings.scale_down.enabled
            }
            _ if kind.is_cluster_api() => settings.cluster_api.enabled,
            _ => settings.has_provider(),
        };
        Self::CLUSTER_API.iter().chain(Self::OPTIONAL).copied().filter(is_needed).collect()
    }

    /// The kinds that show whether cluster-autoscaler is active. No node is changed unless these watches work, as
    /// well as those of [`Self::CORE`].
    pub fn of_cluster_autoscaler(settings: &crate::config::NodeSettings) -> &'static [Self] {
        match settings.has_provider() && settings.yield_to_cluster_autoscaler {
            true => &[Self::AutoscalerLease, Self::AutoscalerStatus],
            false => &[],
        }
    }

    pub fn address(self) -> Address {
        const V1: Option<&str> = Some("v1");
        const STORAGE: &str = "storage.k8s.io";
        const RESOURCE: &str = "resource.k8s.io";
        let (kind, group, version, plural) = match self {
            Self::Pod => ("Pod", "", V1, "pods"),
            Self::Node => ("Node", "", V1, "nodes"),
            Self::Deployment => ("Deployment", "apps", V1, "deployments"),
            Self::ReplicaSet => ("ReplicaSet", "apps", V1, "replicasets"),
            Self::StatefulSet => ("StatefulSet", "apps", V1, "statefulsets"),
            Self::DaemonSet => ("DaemonSet", "apps", V1, "daemonsets"),
            Self::ReplicationController => ("ReplicationController", "", V1, "replicationcontrollers"),
            Self::Job => ("Job", "batch", V1, "jobs"),
            Self::CronJob => ("CronJob", "batch", V1, "cronjobs"),
            Self::LimitRange => ("LimitRange", "", V1, "limitranges"),
            Self::ResourceQuota => ("ResourceQuota", "", V1, "resourcequotas"),
            Self::Namespace => ("Namespace", "", V1, "namespaces"),
            Self::Service => ("Service", "", V1, "services"),
            Self::NetworkPolicy => ("NetworkPolicy", "networking.k8s.io", V1, "networkpolicies"),
            Self::ServiceAccount => ("ServiceAccount", "", V1, "serviceaccounts"),
            Self::PriorityClass => ("PriorityClass", "scheduling.k8s.io", V1, "priorityclasses"),
            Self::Claim => ("PersistentVolumeClaim", "", V1, "persistentvolumeclaims"),
            Self::PersistentVolume => ("PersistentVolume", "", V1, "persistentvolumes"),
            Self::StorageClass => ("StorageClass", STORAGE, V1, "storageclasses"),
            Self::CsiNode => ("CSINode", STORAGE, V1, "csinodes"),
            Self::CsiDriver => ("CSIDriver", STORAGE, V1, "csidrivers"),
            Self::StorageCapacity => ("CSIStorageCapacity", STORAGE, V1, "csistoragecapacities"),
            Self::VolumeAttachment => ("VolumeAttachment", STORAGE, V1, "volumeattachments"),
            Self::DeviceClass => ("DeviceClass", RESOURCE, V1, "deviceclasses"),
            Self::ResourceSlice => ("ResourceSlice", RESOURCE, V1, "resourceslices"),
            Self::ResourceClaim => ("ResourceClaim", RESOURCE, V1, "resourceclaims"),
            Self::ResourceClaimTemplate => ("ResourceClaimTemplate", RESOURCE, V1, "resourceclaimtemplates"),
            Self::PodTemplate => ("PodTemplate", "", V1, "podtemplates"),
            Self::RuntimeClass => ("RuntimeClass", "node.k8s.io", V1, "runtimeclasses"),
            Self::CapacityBuffer => {
                ("CapacityBuffer", "autoscaling.x-k8s.io", Some("v1beta1"), "capacitybuffers")
            }
            Self::ProvisioningRequest => {
                ("ProvisioningRequest", "autoscaling.x-k8s.io", V1, "provisioningrequests")
            }
            Self::MachinePool => ("MachinePool", "cluster.x-k8s.io", None, "machinepools"),
            Self::Event | Self::FailedCreate => ("Event", "", V1, "events"),
            Self::Pdb => ("PodDisruptionBudget", "policy", V1, "poddisruptionbudgets"),
            Self::Vpa => ("VerticalPodAutoscaler", "autoscaling.k8s.io", V1, "verticalpodautoscalers"),
            Self::Hpa => ("HorizontalPodAutoscaler", "autoscaling", Some("v2"), "horizontalpodautoscalers"),
            Self::Lease | Self::AutoscalerLease => ("Lease", "coordination.k8s.io", V1, "leases"),
            Self::WebhookConfiguration => (
                "MutatingWebhookConfiguration",
                "admissionregistration.k8s.io",
                V1,
                "mutatingwebhookconfigurations",
            ),
            Self::ConfigMap | Self::Priorities | Self::AutoscalerStatus => {
                ("ConfigMap", "", V1, "configmaps")
            }
            Self::MachineDeployment => ("MachineDeployment", "cluster.x-k8s.io", None, "machinedeployments"),
            Self::MachineSet => ("MachineSet", "cluster.x-k8s.io", None, "machinesets"),
            Self::Machine => ("Machine", "cluster.x-k8s.io", None, "machines"),
        };
        Address { kind, group, version, plural }
    }

    /// The kind that an object's `apiVersion` and `kind` name, at any version.
    pub fn named(api_version: &str, kind: &str) -> Option<Self> {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        Self::all().find(|known| known.address().kind == kind && known.address().group == group)
    }

    pub fn is_namespaced(self) -> bool {
        use Kind::{
            CsiDriver, CsiNode, DeviceClass, Namespace, Node, PersistentVolume, PriorityClass, ResourceSlice,
            StorageClass, VolumeAttachment, WebhookConfiguration,
        };
        !matches!(
            self,
            Node | Namespace
                | PersistentVolume
                | PriorityClass
                | StorageClass
                | CsiNode
                | CsiDriver
                | VolumeAttachment
                | DeviceClass
                | ResourceSlice
                | WebhookConfiguration
        )
    }

    /// Whether this kind is watched only in the daemon's own namespace.
    pub fn is_own_namespace_only(self) -> bool {
        self == Self::ConfigMap
    }

    /// The name that the watch is limited to, if it is limited to one.
    pub fn only_name(self) -> Option<&'static str> {
        match self {
            Self::Lease => Some(Lease::ADMISSION_CONTROLLER),
            Self::AutoscalerLease => Some(Lease::CLUSTER_AUTOSCALER),
            Self::AutoscalerStatus => Some(AutoscalerStatus::NAME),
            Self::Priorities => Some(ConfigMap::PRIORITIES),
            _ => None,
        }
    }

    pub fn field_selector(self) -> Option<String> {
        match self {
            Self::Event => Some("reason=Evicted,involvedObject.kind=Pod".into()),
            Self::FailedCreate => Some("reason=FailedCreate".into()),
            _ => self.only_name().map(|name| format!("metadata.name={name}")),
        }
    }

    pub fn is_cluster_api(self) -> bool {
        self.address().group == "cluster.x-k8s.io"
    }

    pub fn is_workload(self) -> bool {
        OwnerKind::BUILT_IN.iter().any(|built_in| built_in.name() == self.address().kind)
    }

    pub fn decode(self, json: &str) -> Result<Record, FieldError> {
        Ok(match self {
            Self::Pod => Record::Pod(api::from_json(json)?),
            Self::Node => Record::Node(api::from_json(json)?),
            Self::Event => Record::Event(api::from_json(json)?),
            Self::Vpa => Record::Vpa(Vpa::decode(json)?),
            Self::Hpa => Record::Hpa(api::from_json(json)?),
            _ if self.is_workload() => {
                Record::Workload(Workload::new(self.owner_kind(), api::from_json(json)?))
            }
            _ => Record::Plain(Plain::decode(self, json)?),
        })
    }

    /// How an owner reference names this kind.
    pub fn owner_kind(self) -> OwnerKind {
        let Address { group, kind, .. } = self.address();
        OwnerKind::new(&format!("{group}/"), kind)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Priorities => "PriorityConfigMap",
            Self::FailedCreate => "FailedCreateEvent",
            Self::AutoscalerLease => "ClusterAutoscalerLease",
            Self::AutoscalerStatus => "ClusterAutoscalerStatus",
            _ => self.address().kind,
        })
    }
}

impl Record {
    pub fn key(&self) -> Key {
        match self {
            Self::Node(node) => Key::new("", node.name.clone()),
            Self::Workload(workload) => workload.id.key.clone(),
            Self::Plain(record) => record.key().clone(),
            Self::Pod(Pod { key, .. })
            | Self::Event(PressureEviction { key, .. })
            | Self::Vpa(Vpa { key, .. })
            | Self::Hpa(Hpa { key, .. }) => key.clone(),
        }
    }
}
