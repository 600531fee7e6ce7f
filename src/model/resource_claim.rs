//! What pods ask of devices: ResourceClaims, their templates, and DeviceClasses.

use std::sync::Arc;

use serde::{Deserialize, de::IgnoredAny};

use super::{DeviceId, Key, Name, NodeTerm, Object, device::DeviceTaint, placement::NodeSelector};

/// An entry of a pod's `spec.resourceClaims`. It names either a claim or a template.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct PodClaim {
    pub name: Name,
    #[serde(rename = "resourceClaimName")]
    pub claim: Option<Name>,
    #[serde(rename = "resourceClaimTemplateName")]
    pub template: Name,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<ClassSpec, IgnoredAny>")]
pub struct DeviceClass {
    pub key: Key,
    pub selectors: Vec<DeviceSelector>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<TemplateSpec, IgnoredAny>")]
pub struct ResourceClaimTemplate {
    pub key: Key,
    pub devices: Arc<DeviceClaim>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WireClaim")]
pub struct ResourceClaim {
    pub key: Key,
    /// Set if the claim was made from a template.
    pub made_for: Option<ClaimOwner>,
    pub is_terminating: bool,
    pub devices: Arc<DeviceClaim>,
    pub allocation: Option<Allocation>,
    pub reserved_for: Vec<Consumer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClaimOwner {
    pub pod: Key,
    pub uid: Name,
    /// The name of the pod's [`PodClaim`].
    pub entry: Name,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    /// Without the devices that the claim only has admin access to, since other claims may still take those.
    pub devices: Vec<DeviceId>,
    /// `None` if every node can use the claim.
    pub node_terms: Option<Arc<[NodeTerm]>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Consumer {
    pub resource: Name,
    pub name: Name,
    pub uid: Name,
}

/// A claim's `spec.devices`.
#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct DeviceClaim {
    pub requests: Vec<DeviceRequest>,
    pub constraints: Vec<DeviceConstraint>,
}

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceRequest {
    pub name: Name,
    exactly: Option<ExactRequest>,
    first_available: Vec<ExactRequest>,
}

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExactRequest {
    /// Empty, except in `firstAvailable`.
    pub name: Name,
    pub device_class_name: Name,
    pub selectors: Vec<DeviceSelector>,
    pub allocation_mode: Name,
    count: usize,
    pub admin_access: bool,
    tolerations: Vec<DeviceToleration>,
    #[serde(rename = "capacity", deserialize_with = "is_set")]
    pub asks_for_capacity: bool,
}

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceConstraint {
    requests: Vec<Name>,
    pub match_attribute: Option<Name>,
    pub distinct_attribute: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct DeviceSelector {
    cel: Cel,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
struct Cel {
    expression: Name,
}

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
struct DeviceToleration {
    key: Name,
    operator: Name,
    value: Name,
    effect: Name,
}

impl DeviceSelector {
    pub fn expression(&self) -> &Name {
        &self.cel.expression
    }
}

impl DeviceRequest {
    /// The ways to meet the request, the preferred one first.
    pub fn alternatives(&self) -> &[ExactRequest] {
        if self.first_available.is_empty() { self.exactly.as_slice() } else { &self.first_available }
    }
}

impl ExactRequest {
    /// `None` if the request is for all matching devices.
    pub fn count(&self) -> Option<usize> {
        (&*self.allocation_mode != "All").then_some(self.count.max(1))
    }

    pub fn tolerates(&self, taint: &DeviceTaint) -> bool {
        self.tolerations.iter().any(|DeviceToleration { key, operator, value, effect }| {
            (effect.is_empty() || *effect == taint.effect)
                && (key.is_empty() || *key == taint.key)
                && (&**operator == "Exists" || *value == taint.value)
        })
    }
}

impl DeviceConstraint {
    pub fn attribute(&self) -> &str {
        self.match_attribute.as_deref().or(self.distinct_attribute.as_deref()).unwrap_or_default()
    }

    pub fn applies_to(&self, request: &DeviceRequest, alternative: &ExactRequest) -> bool {
        let names_it = |name: &Name| match name.split_once('/') {
            Some((main, sub)) => *main == *request.name && *sub == *alternative.name,
            None => *name == request.name,
        };
        self.requests.is_empty() || self.requests.iter().any(names_it)
    }
}

fn is_set<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(Option::<IgnoredAny>::deserialize(deserializer)?.is_some())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClassSpec {
    selectors: Vec<DeviceSelector>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateSpec {
    spec: ClaimSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimSpec {
    devices: Arc<DeviceClaim>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireClaim {
    metadata: ClaimMetadata,
    spec: ClaimSpec,
    status: ClaimStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimMetadata {
    namespace: Name,
    name: Name,
    deletion_timestamp: Option<IgnoredAny>,
    annotations: ClaimAnnotations,
    owner_references: Vec<Consumer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimAnnotations {
    #[serde(rename = "resource.kubernetes.io/pod-claim-name")]
    entry: Option<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimStatus {
    allocation: Option<WireAllocation>,
    reserved_for: Vec<Consumer>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireAllocation {
    devices: WireResults,
    node_selector: Option<NodeSelector>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireResults {
    results: Vec<WireResult>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireResult {
    driver: Name,
    pool: Name,
    device: Name,
    admin_access: bool,
}

impl From<Object<ClassSpec, IgnoredAny>> for DeviceClass {
    fn from(Object { metadata, spec, .. }: Object<ClassSpec, IgnoredAny>) -> Self {
        Self { key: metadata.key(), selectors: spec.selectors }
    }
}

impl From<Object<TemplateSpec, IgnoredAny>> for ResourceClaimTemplate {
    fn from(Object { metadata, spec, .. }: Object<TemplateSpec, IgnoredAny>) -> Self {
        Self { key: metadata.key(), devices: spec.spec.devices }
    }
}

impl From<WireClaim> for ResourceClaim {
    fn from(WireClaim { metadata, spec, status }: WireClaim) -> Self {
        let owner = metadata.owner_references.into_iter().next().zip(metadata.annotations.entry);
        let allocation = status.allocation.map(|WireAllocation { devices, node_selector }| Allocation {
            devices: (devices.results.into_iter())
                .filter(|result| !result.admin_access)
                .map(|WireResult { driver, pool, device, .. }| DeviceId { driver, pool, device })
                .collect(),
            node_terms: node_selector.map(|selector| selector.node_selector_terms.into()),
        });
        Self {
            made_for: owner.map(|(Consumer { name, uid, .. }, entry)| ClaimOwner {
                pod: Key::new(metadata.namespace.clone(), name),
                uid,
                entry,
            }),
            key: Key::new(metadata.namespace, metadata.name),
            is_terminating: metadata.deletion_timestamp.is_some(),
            devices: spec.devices,
            allocation,
            reserved_for: status.reserved_for,
        }
    }
}
