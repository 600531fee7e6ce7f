//! The objects that ask for room before any pod exists: CapacityBuffers, ProvisioningRequests and their PodTemplates.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Key, Labels, Metadata, Name, Object, Owner, OwnerKind, Pod, PodSpec, ResourceList, Toleration,
    pod_wire::WirePodSpec,
};
use crate::api::Condition;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WireTemplate")]
pub struct PodTemplate {
    pub key: Key,
    pub generation: i64,
    pub runtime_class: Name,
    pub pod: Pod,
}

/// What admission adds to a pod that names this class. A running pod has all of it already.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WireRuntimeClass")]
pub struct RuntimeClass {
    pub key: Key,
    overhead: ResourceList,
    scheduling: Scheduling,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<BufferSpec, BufferStatus>")]
pub struct CapacityBuffer {
    pub key: Key,
    pub resource_version: Name,
    pub strategy: Name,
    pub template: Option<Name>,
    pub scalable: Option<Owner>,
    pub replicas: Option<u32>,
    pub percentage: Option<u32>,
    pub limits: ResourceList,
    pub status: BufferStatus,
}

/// Absent fields are written as `null`, which in a merge patch removes them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BufferStatus {
    pub replicas: Option<u32>,
    pub pod_template_ref: Option<TemplateReference>,
    pub pod_template_generation: Option<i64>,
    pub provisioning_strategy: Option<Name>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TemplateReference {
    pub name: Name,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<RequestSpec, RequestStatus>")]
pub struct ProvisioningRequest {
    pub key: Key,
    pub uid: Name,
    pub resource_version: Name,
    pub created: Option<Timestamp>,
    pub class: Name,
    /// The name of each PodTemplate, with its count of pods.
    pub pod_sets: Vec<(Name, u32)>,
    /// False under the parameter `noRetry`.
    pub retries: bool,
    pub conditions: Vec<Condition>,
}

impl RuntimeClass {
    pub fn apply_to(&self, spec: &mut PodSpec) {
        spec.overhead.clone_from(&self.overhead);
        spec.placement.node_selector = spec.placement.node_selector.overlaid(&self.scheduling.node_selector);
        spec.placement.tolerations.extend_from_slice(&self.scheduling.tolerations);
    }
}

impl CapacityBuffer {
    pub const ACTIVE_CAPACITY: &str = "buffer.x-k8s.io/active-capacity";

    pub fn id(&self) -> Owner {
        Owner { kind: OwnerKind::new(API_VERSION, "CapacityBuffer"), key: self.key.clone() }
    }
}

impl ProvisioningRequest {
    pub const CHECK_CAPACITY: &str = "check-capacity.autoscaling.x-k8s.io";
    pub const ATOMIC_SCALE_UP: &str = "best-effort-atomic-scale-up.autoscaling.x-k8s.io";

    pub const PROVISIONED: &str = "Provisioned";
    pub const FAILED: &str = "Failed";
    pub const BOOKING_EXPIRED: &str = "BookingExpired";

    /// The name of the request that a pod belongs to.
    pub fn consumed_by(pod: &Pod) -> Option<&Name> {
        let keys = [
            "autoscaling.x-k8s.io/consume-provisioning-request",
            "cluster-autoscaler.kubernetes.io/consume-provisioning-request",
        ];
        keys.into_iter().find_map(|key| pod.annotations.value(key))
    }

    pub fn id(&self) -> Owner {
        Owner { kind: OwnerKind::new(API_VERSION, "ProvisioningRequest"), key: self.key.clone() }
    }

    /// Any other class belongs to another controller.
    pub fn is_of_a_known_class(&self) -> bool {
        [Self::CHECK_CAPACITY, Self::ATOMIC_SCALE_UP].contains(&&*self.class)
    }

    pub fn adds_nodes(&self) -> bool {
        *self.class == *Self::ATOMIC_SCALE_UP
    }

    /// The condition of this type, if it is true.
    pub fn holds(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|it| it.kind == kind && it.status == "True")
    }

    /// The condition that has ended the request for good.
    pub fn ending(&self) -> Option<&Condition> {
        [Self::FAILED, Self::BOOKING_EXPIRED, "CapacityRevoked"].into_iter().find_map(|kind| self.holds(kind))
    }
}

const API_VERSION: &str = "autoscaling.x-k8s.io/v1";

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireTemplate {
    metadata: Metadata,
    template: WirePod,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireRuntimeClass {
    metadata: Metadata,
    overhead: Overhead,
    scheduling: Scheduling,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Overhead {
    pod_fixed: ResourceList,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scheduling {
    node_selector: Labels,
    tolerations: Vec<Toleration>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WirePod {
    metadata: Metadata,
    spec: WirePodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BufferSpec {
    provisioning_strategy: Option<Name>,
    pod_template_ref: Option<TemplateReference>,
    scalable_ref: Option<ScalableReference>,
    replicas: Option<u32>,
    percentage: Option<u32>,
    limits: ResourceList,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ScalableReference {
    api_group: String,
    kind: String,
    name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RequestSpec {
    provisioning_class_name: Name,
    pod_sets: Vec<PodSet>,
    parameters: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSet {
    pod_template_ref: TemplateReference,
    count: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RequestStatus {
    conditions: Vec<Condition>,
}

impl From<WireTemplate> for PodTemplate {
    fn from(WireTemplate { metadata, mut template }: WireTemplate) -> Self {
        let runtime_class = template.spec.runtime_class_name.clone();
        let pod = Pod {
            key: Key::new(metadata.namespace.clone(), ""),
            labels: template.metadata.labels,
            volumes: template.spec.take_volumes(),
            spec: Arc::new(PodSpec::from(template.spec).with_pod_level_defaults()),
            ..Pod::default()
        };
        Self { key: metadata.key(), generation: metadata.generation, runtime_class, pod }
    }
}

impl From<WireRuntimeClass> for RuntimeClass {
    fn from(WireRuntimeClass { metadata, overhead, scheduling }: WireRuntimeClass) -> Self {
        Self { key: Key::global(&metadata.name), overhead: overhead.pod_fixed, scheduling }
    }
}

impl From<Object<BufferSpec, BufferStatus>> for CapacityBuffer {
    fn from(Object { metadata, spec, status, .. }: Object<BufferSpec, BufferStatus>) -> Self {
        let scalable = spec.scalable_ref.map(|ScalableReference { api_group, kind, name }| Owner {
            kind: OwnerKind::new(&format!("{api_group}/"), &kind),
            key: Key::new(metadata.namespace.clone(), name),
        });
        Self {
            key: metadata.key(),
            resource_version: metadata.resource_version,
            strategy: spec.provisioning_strategy.unwrap_or_else(|| Self::ACTIVE_CAPACITY.into()),
            template: spec.pod_template_ref.map(|reference| reference.name),
            scalable,
            replicas: spec.replicas,
            percentage: spec.percentage,
            limits: spec.limits,
            status,
        }
    }
}

impl From<Object<RequestSpec, RequestStatus>> for ProvisioningRequest {
    fn from(Object { metadata, spec, status, .. }: Object<RequestSpec, RequestStatus>) -> Self {
        Self {
            key: metadata.key(),
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            created: metadata.creation_timestamp,
            class: spec.provisioning_class_name,
            pod_sets: spec.pod_sets.into_iter().map(|set| (set.pod_template_ref.name, set.count)).collect(),
            retries: spec.parameters.get("noRetry").is_none_or(|value| value != "true"),
            conditions: status.conditions,
        }
    }
}
