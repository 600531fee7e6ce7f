//! The devices of dynamic resource allocation, and the ResourceSlices in which drivers publish them.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{Key, Name, NodeTerm, Object, Quantity, ResourceName, placement::NodeSelector};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    pub name: Name,
    pub attributes: BTreeMap<Name, Attribute>,
    pub capacity: BTreeMap<Name, DeviceCapacity>,
    /// Only the taints that keep a claim off the device.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<DeviceTaint>,
    /// A field that the device sets, and that plimsoll cannot judge.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unjudged_field: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Attribute {
    Bool(bool),
    Int(i64),
    String(Name),
    Version(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceCapacity {
    pub value: Quantity,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceTaint {
    pub key: Name,
    pub value: Name,
    pub effect: Name,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct DeviceId {
    pub driver: Name,
    pub pool: Name,
    pub device: Name,
}

/// By driver, the devices that belong to one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeDevices(pub BTreeMap<Name, Vec<Arc<Device>>>);

/// Identical devices that each node of a group is said to have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredDevices {
    pub driver: Name,
    pub count: u8,
    #[serde(default)]
    pub attributes: BTreeMap<Name, Attribute>,
    #[serde(default)]
    pub capacity: BTreeMap<Name, DeviceCapacity>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<SliceSpec, IgnoredAny>")]
pub struct ResourceSlice {
    pub key: Key,
    /// The driver's name and the pool's.
    pub pool: (Name, Name),
    pub generation: i64,
    pub slices_in_pool: usize,
    /// Empty if several nodes share the devices.
    pub node: Name,
    /// The nodes that share the devices, if not all nodes do.
    pub node_terms: Option<Arc<[NodeTerm]>>,
    pub devices: Vec<Arc<Device>>,
}

impl Device {
    /// `name` is qualified, as in `gpu.example.com/model`. A driver may leave out its own domain.
    pub fn attribute(&self, driver: &str, name: &str) -> Option<&Attribute> {
        self.attributes
            .get(name)
            .or_else(|| self.attributes.get(name.strip_prefix(driver)?.strip_prefix('/')?))
    }
}

impl NodeDevices {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many devices each driver has, under the name that [`Self::resource_of`] gives.
    pub fn counts(&self) -> impl Iterator<Item = (ResourceName, i64)> {
        self.0.iter().map(|(driver, devices)| (Self::resource_of(driver), devices.len() as i64))
    }

    /// A name under which a driver's devices are counted like an extended resource.
    pub fn resource_of(driver: &str) -> ResourceName {
        ResourceName::Other(format!("{driver}/devices").into())
    }
}

impl<'a> FromIterator<&'a DeclaredDevices> for NodeDevices {
    fn from_iter<I: IntoIterator<Item = &'a DeclaredDevices>>(declared: I) -> Self {
        let mut by_driver = BTreeMap::<_, Vec<_>>::new();
        for DeclaredDevices { driver, count, attributes, capacity } in declared {
            for _ in 0..*count {
                let devices = by_driver.entry(driver.clone()).or_default();
                devices.push(Arc::new(Device {
                    name: format!("device-{}", devices.len()).into(),
                    attributes: attributes.clone(),
                    capacity: capacity.clone(),
                    ..Device::default()
                }));
            }
        }
        Self(by_driver)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SliceSpec {
    driver: Name,
    pool: WirePool,
    node_name: Name,
    node_selector: Option<NodeSelector>,
    per_device_node_selection: bool,
    devices: Vec<WireDevice>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WirePool {
    name: Name,
    generation: i64,
    resource_slice_count: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireDevice {
    name: Name,
    attributes: BTreeMap<Name, WireAttribute>,
    capacity: BTreeMap<Name, DeviceCapacity>,
    taints: Vec<DeviceTaint>,
    consumes_counters: Vec<IgnoredAny>,
    binding_conditions: Vec<IgnoredAny>,
    allow_multiple_allocations: bool,
}

/// A value of a type that is newer than these is left out.
#[derive(Default, Deserialize)]
#[serde(default)]
struct WireAttribute {
    bool: Option<bool>,
    int: Option<i64>,
    string: Option<Name>,
    version: Option<Name>,
}

impl From<Object<SliceSpec, IgnoredAny>> for ResourceSlice {
    fn from(Object { metadata, spec, .. }: Object<SliceSpec, IgnoredAny>) -> Self {
        let device = |wire: WireDevice| {
            let count = wire.attributes.len();
            let attributes = wire.attributes.into_iter().filter_map(
                |(name, WireAttribute { bool, int, string, version })| {
                    let values = [
                        bool.map(Attribute::Bool),
                        int.map(Attribute::Int),
                        string.map(Attribute::String),
                        version.map(Attribute::Version),
                    ];
                    Some((name, values.into_iter().flatten().next()?))
                },
            );
            let attributes: BTreeMap<_, _> = attributes.collect();
            let unjudged = [
                ("consumesCounters", !wire.consumes_counters.is_empty()),
                ("bindingConditions", !wire.binding_conditions.is_empty()),
                ("allowMultipleAllocations", wire.allow_multiple_allocations),
                ("perDeviceNodeSelection", spec.per_device_node_selection),
                ("an attribute that is a list", attributes.len() < count),
            ];
            Arc::new(Device {
                name: wire.name,
                attributes,
                capacity: wire.capacity,
                taints: wire
                    .taints
                    .into_iter()
                    .filter(|it| matches!(&*it.effect, "NoSchedule" | "NoExecute"))
                    .collect(),
                unjudged_field: unjudged
                    .into_iter()
                    .find(|(_, is_set)| *is_set)
                    .map(|(field, _)| field.into()),
            })
        };
        Self {
            key: metadata.key(),
            devices: spec.devices.into_iter().map(device).collect(),
            pool: (spec.driver, spec.pool.name),
            generation: spec.pool.generation,
            slices_in_pool: spec.pool.resource_slice_count,
            node: spec.node_name,
            node_terms: spec.node_selector.map(|selector| selector.node_selector_terms.into()),
        }
    }
}
