//! Claims, volumes, classes and the CSI objects, as the scheduler reads them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{
    Disk, Key, Labels, Metadata, Name, NodeTerm, Object, Owner, Quantity, Requirements, ResourceList,
    ResourceName, Selector, placement::NodeSelector, volume::WireVolume,
};

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<ClaimSpec, Phase>")]
pub struct Claim {
    pub key: Key,
    pub uid: Name,
    pub controller: Option<Owner>,
    pub traits: VolumeTraits,
    pub selector: Option<Selector>,
    pub volume: Option<Name>,
    pub is_bound: bool,
    pub is_lost: bool,
    pub terminating: bool,
    /// The node for which a volume is being provisioned.
    pub selected_node: Option<Name>,
}

/// The properties that a claim requests or a volume offers.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeTraits {
    pub class: Name,
    pub size: Quantity,
    pub access_modes: Vec<Name>,
    pub is_block: bool,
    pub attributes_class: Name,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<VolumeSpec, Phase>")]
pub struct PersistentVolume {
    pub key: Key,
    pub labels: Labels,
    pub traits: VolumeTraits,
    pub node_terms: Option<Vec<NodeTerm>>,
    /// The claim that the volume is bound to or reserved for, and the claim's UID, which is empty if not given.
    pub claim: Option<(Key, Name)>,
    pub is_available: bool,
    pub terminating: bool,
    /// The CSI driver's name and the volume handle.
    pub csi: Option<(Name, Name)>,
    pub disk: Option<Disk>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StorageClass {
    #[serde(rename = "metadata", deserialize_with = "key_of")]
    pub key: Key,
    pub provisioner: Name,
    #[serde(default)]
    volume_binding_mode: Name,
    #[serde(default)]
    allowed_topologies: Vec<TopologyTerm>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<CsiNodeSpec, IgnoredAny>")]
pub struct CsiNode {
    pub key: Key,
    pub drivers: NodeDrivers,
}

/// The CSI drivers of a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeDrivers {
    /// By driver, how many volumes can be attached. `None` means no limit.
    pub limits: BTreeMap<Name, Option<u32>>,
    pub migrated_plugins: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<DriverSpec, IgnoredAny>")]
pub struct CsiDriver {
    pub key: Key,
    pub tracks_capacity: bool,
    /// Whether the scheduler keeps pods that use this driver's volumes off nodes where the driver is not installed.
    pub must_be_installed: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StorageCapacity {
    #[serde(rename = "metadata", deserialize_with = "key_of")]
    pub key: Key,
    pub storage_class_name: Name,
    pub node_topology: Option<Selector>,
    capacity: Option<Quantity>,
    maximum_volume_size: Option<Quantity>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<AttachmentSpec, IgnoredAny>")]
pub struct VolumeAttachment {
    pub key: Key,
    pub node: Name,
    pub driver: Name,
    pub volume: Name,
}

impl StorageClass {
    pub fn waits_for_first_consumer(&self) -> bool {
        &*self.volume_binding_mode == "WaitForFirstConsumer"
    }

    pub fn can_provision(&self) -> bool {
        !matches!(&*self.provisioner, "" | "kubernetes.io/no-provisioner")
    }

    /// The class's `allowedTopologies`. A node must match one of the terms, unless the list is empty.
    pub fn topologies(&self) -> Vec<NodeTerm> {
        let terms = self.allowed_topologies.iter();
        terms
            .map(|term| {
                NodeTerm::of_labels(
                    term.match_label_expressions.iter().map(|label| (&label.key, &label.values[..])),
                )
            })
            .collect()
    }
}

impl StorageCapacity {
    pub fn largest_volume(&self) -> Option<Quantity> {
        self.maximum_volume_size.or(self.capacity)
    }
}

fn key_of<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Key, D::Error> {
    Metadata::deserialize(deserializer).map(|metadata| metadata.key())
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TopologyTerm {
    match_label_expressions: Vec<LabelValues>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct LabelValues {
    key: Name,
    values: Vec<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Phase {
    phase: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireTraits {
    storage_class_name: Name,
    access_modes: Vec<Name>,
    volume_mode: String,
    volume_attributes_class_name: Name,
}

impl WireTraits {
    fn with_size(self, sizes: &ResourceList, metadata: &Metadata) -> VolumeTraits {
        let annotated = metadata.annotations.get("volume.beta.kubernetes.io/storage-class");
        VolumeTraits {
            class: annotated.map_or(self.storage_class_name, Into::into),
            size: sizes.get(ResourceName::named("storage")).unwrap_or_default(),
            access_modes: self.access_modes,
            is_block: self.volume_mode == "Block",
            attributes_class: self.volume_attributes_class_name,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSpec {
    #[serde(flatten)]
    traits: WireTraits,
    resources: Requirements,
    selector: Option<Selector>,
    volume_name: Name,
}

impl From<Object<ClaimSpec, Phase>> for Claim {
    fn from(Object { metadata, spec, status, .. }: Object<ClaimSpec, Phase>) -> Self {
        let volume = Some(spec.volume_name).filter(|name| !name.is_empty());
        Self {
            key: metadata.key(),
            controller: metadata.controller(),
            traits: spec.traits.with_size(&spec.resources.requests, &metadata),
            selector: spec.selector,
            is_bound: volume.is_some()
                && metadata.annotations.get("pv.kubernetes.io/bind-completed").is_some(),
            volume,
            is_lost: status.phase == "Lost",
            terminating: metadata.deletion_timestamp.is_some(),
            selected_node: metadata.annotations.get("volume.kubernetes.io/selected-node").map(Into::into),
            uid: metadata.uid,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSpec {
    #[serde(flatten)]
    traits: WireTraits,
    #[serde(flatten)]
    source: WireVolume,
    capacity: ResourceList,
    node_affinity: VolumeAffinity,
    claim_ref: Option<ClaimReference>,
    csi: Option<CsiSource>,
}

#[derive(Default, Deserialize)]
struct VolumeAffinity {
    required: Option<NodeSelector>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimReference {
    namespace: Name,
    name: Name,
    uid: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CsiSource {
    driver: Name,
    volume_handle: Name,
}

impl From<Object<VolumeSpec, Phase>> for PersistentVolume {
    fn from(Object { metadata, spec, status, .. }: Object<VolumeSpec, Phase>) -> Self {
        Self {
            key: metadata.key(),
            traits: spec.traits.with_size(&spec.capacity, &metadata),
            node_terms: spec.node_affinity.required.map(|required| required.node_selector_terms),
            claim: spec.claim_ref.map(|claim| (Key::new(claim.namespace, claim.name), claim.uid)),
            is_available: status.phase == "Available",
            terminating: metadata.deletion_timestamp.is_some(),
            csi: spec.csi.map(|csi| (csi.driver, csi.volume_handle)),
            disk: spec.source.into_disk(),
            labels: metadata.labels,
        }
    }
}

#[derive(Default, Deserialize)]
struct CsiNodeSpec {
    drivers: Option<Vec<Driver>>,
}

#[derive(Deserialize)]
struct Driver {
    name: Name,
    allocatable: Option<Count>,
}

#[derive(Deserialize)]
struct Count {
    count: Option<u32>,
}

impl From<Object<CsiNodeSpec, IgnoredAny>> for CsiNode {
    fn from(Object { metadata, spec, .. }: Object<CsiNodeSpec, IgnoredAny>) -> Self {
        let limits = spec
            .drivers
            .into_iter()
            .flatten()
            .map(|driver| (driver.name, driver.allocatable.and_then(|allocatable| allocatable.count)));
        let migrated =
            metadata.annotations.get("storage.alpha.kubernetes.io/migrated-plugins").unwrap_or_default();
        let migrated_plugins = migrated.split_terminator(',').map(Into::into).collect();
        Self { key: metadata.key(), drivers: NodeDrivers { limits: limits.collect(), migrated_plugins } }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DriverSpec {
    storage_capacity: bool,
    prevent_pod_scheduling_if_missing: bool,
}

impl From<Object<DriverSpec, IgnoredAny>> for CsiDriver {
    fn from(Object { metadata, spec, .. }: Object<DriverSpec, IgnoredAny>) -> Self {
        Self {
            key: metadata.key(),
            tracks_capacity: spec.storage_capacity,
            must_be_installed: spec.prevent_pod_scheduling_if_missing,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachmentSpec {
    attacher: Name,
    node_name: Name,
    source: AttachmentSource,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachmentSource {
    persistent_volume_name: Name,
}

impl From<Object<AttachmentSpec, IgnoredAny>> for VolumeAttachment {
    fn from(Object { metadata, spec, .. }: Object<AttachmentSpec, IgnoredAny>) -> Self {
        Self {
            key: metadata.key(),
            node: spec.node_name,
            driver: spec.attacher,
            volume: spec.source.persistent_volume_name,
        }
    }
}
