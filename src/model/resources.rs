//! Resource names, and lists of quantities as they appear in a spec.

use std::{
    fmt,
    ops::{Index, IndexMut},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{
    Name, Quantity,
    quantity::{rounded, rounded_bytes, saturate},
};

/// A resource that plimsoll sizes. Its *amounts* are whole millicores or bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resource {
    Cpu,
    Memory,
}

impl Resource {
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Memory];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }

    /// The smallest amount that is not below `quantity`.
    pub fn amount(self, quantity: Quantity) -> i64 {
        ResourceName::from(self).amount(quantity)
    }

    /// The largest amount that is not above `quantity`.
    pub fn amount_down(self, quantity: Quantity) -> i64 {
        saturate(match self {
            Self::Cpu => quantity.millis_down(),
            Self::Memory => quantity.millis_down().div_euclid(1000),
        })
    }

    pub fn quantity(self, amount: i64) -> Quantity {
        ResourceName::from(self).quantity(amount)
    }

    /// The next amount that a person would write, such as `600m`, `250Mi` or `1536Mi`. It is less than 10% more, or less
    /// than 5m or 5Mi more.
    pub fn rounded_up(self, amount: i64) -> i64 {
        let unit = if self == Self::Cpu { 1 } else { 1 << 20 };
        let units = amount.unsigned_abs().div_ceil(unit);
        let decade = 10_u64.pow(units.max(1).ilog10());
        let decimal_step = (decade / if units < 5 * decade / 2 { 10 } else { 4 }).max(5);
        let binary_step = (self == Self::Memory).then(|| (units.next_power_of_two() / 16).max(1));
        let steps = binary_step.into_iter().chain([decimal_step]);
        let rounded = steps.map(|step| units.next_multiple_of(step)).min().unwrap_or(units);
        i64::try_from(rounded.saturating_mul(unit)).unwrap_or(amount)
    }

    /// Formats an amount for people, such as `587m`, `12.5` or `1.15Gi`. It is rounded to three digits, but no
    /// digit before the decimal point is dropped.
    pub fn roughly(self, amount: i64) -> String {
        match self {
            Self::Cpu if (1..1000).contains(&amount.unsigned_abs()) => format!("{amount}m"),
            Self::Cpu => rounded(amount as f64 / 1000.0, 3),
            Self::Memory => rounded_bytes(amount, 3),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerResource<T> {
    pub cpu: T,
    pub memory: T,
}

impl<T> PerResource<T> {
    pub fn from_fn(mut value: impl FnMut(Resource) -> T) -> Self {
        Self { cpu: value(Resource::Cpu), memory: value(Resource::Memory) }
    }
}

impl<T> Index<Resource> for PerResource<T> {
    type Output = T;

    fn index(&self, resource: Resource) -> &T {
        match resource {
            Resource::Cpu => &self.cpu,
            Resource::Memory => &self.memory,
        }
    }
}

impl<T> IndexMut<Resource> for PerResource<T> {
    fn index_mut(&mut self, resource: Resource) -> &mut T {
        match resource {
            Resource::Cpu => &mut self.cpu,
            Resource::Memory => &mut self.memory,
        }
    }
}

/// Any resource that a pod can request or a node can offer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ResourceName {
    Pods,
    Cpu,
    Memory,
    Other(Name),
}

impl ResourceName {
    pub fn named(name: &str) -> Self {
        let known = [Self::Pods, Self::Cpu, Self::Memory].into_iter().find(|known| known.as_str() == name);
        known.unwrap_or_else(|| Self::Other(name.into()))
    }

    /// Whether this is an extended resource, such as a GPU. A device plugin advertises such a resource some time
    /// after the node has started.
    pub fn is_extended(&self) -> bool {
        self.as_str().contains('/')
    }

    /// Whether this is a GPU or a similar device, which makes a node costly. Other extended resources, such as
    /// network interfaces, come free with a node.
    pub fn is_accelerator(&self) -> bool {
        let words = ["gpu", "/mig-", "neuron", "/tpu", "gaudi", "fpga", "/npu", "ascend"];
        self.is_extended() && words.iter().any(|word| self.as_str().to_ascii_lowercase().contains(word))
    }

    pub fn as_str(&self) -> &str {
        match self {
            Self::Pods => "pods",
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Other(name) => name,
        }
    }

    /// Rounds up as the scheduler does: to millicores for CPU, and to whole units for the rest.
    pub fn amount(&self, quantity: Quantity) -> i64 {
        if *self == Self::Cpu { saturate(quantity.millis()) } else { quantity.units() }
    }

    pub fn quantity(&self, amount: i64) -> Quantity {
        match self.as_str() {
            "cpu" => Quantity::from_millis(amount),
            "memory" | "ephemeral-storage" => Quantity::from_bytes(amount),
            name if name.starts_with("hugepages-") => Quantity::from_bytes(amount),
            _ => Quantity::from_count(amount),
        }
    }
}

impl From<Resource> for ResourceName {
    fn from(resource: Resource) -> Self {
        match resource {
            Resource::Cpu => Self::Cpu,
            Resource::Memory => Self::Memory,
        }
    }
}

impl fmt::Display for ResourceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Finds a name in a sorted list. Nearly every list is short, but a pod may name thousands of resources.
pub(super) fn position<T>(list: &[(ResourceName, T)], name: &ResourceName) -> Option<usize> {
    match list.len() {
        ..=8 => list.iter().position(|(listed, _)| listed == name),
        _ => list.binary_search_by(|(listed, _)| listed.cmp(name)).ok(),
    }
}

/// Quantities by resource name. A missing entry is not the same as an entry of zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourceList(Vec<(ResourceName, Quantity)>);

impl ResourceList {
    pub fn get(&self, name: impl Into<ResourceName>) -> Option<Quantity> {
        let name = name.into();
        position(&self.0, &name).map(|at| self.0[at].1)
    }

    /// The listed quantity in millicores or bytes, rounded up.
    pub fn amount(&self, resource: Resource) -> Option<i64> {
        self.get(resource).map(|quantity| resource.amount(quantity))
    }

    pub fn amounts(&self) -> PerResource<Option<i64>> {
        PerResource::from_fn(|resource| self.amount(resource))
    }

    /// Lists `quantity` under `name`, or with `None` removes the entry.
    pub fn set(&mut self, name: impl Into<ResourceName>, quantity: impl Into<Option<Quantity>>) {
        let name = name.into();
        match (self.0.binary_search_by(|(listed, _)| listed.cmp(&name)), quantity.into()) {
            (Ok(at), Some(quantity)) => self.0[at].1 = quantity,
            (Err(at), Some(quantity)) => self.0.insert(at, (name, quantity)),
            (Ok(at), None) => drop(self.0.remove(at)),
            (Err(_), None) => {}
        }
    }

    /// Takes from `defaults` the entries that this list lacks.
    pub fn fill_from(&mut self, defaults: &Self) {
        let lacking: Vec<_> =
            defaults.0.iter().filter(|(name, _)| position(&self.0, name).is_none()).cloned().collect();
        self.0.extend(lacking);
        self.0.sort_by(|(a, _), (b, _)| a.cmp(b));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ResourceName, Quantity)> {
        self.0.iter().map(|(name, quantity)| (name, *quantity))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Serialize for ResourceList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(name, quantity)| (name.as_str(), quantity)))
    }
}

impl<'de> Deserialize<'de> for ResourceList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ListVisitor)
    }
}

struct ListVisitor;

impl<'de> de::Visitor<'de> for ListVisitor {
    type Value = ResourceList;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<ResourceList, M::Error> {
        let mut entries = Vec::with_capacity(2);
        while let Some((name, quantity)) = map.next_entry::<String, Quantity>()? {
            entries.push((ResourceName::named(&name), quantity));
        }
        // If a name is repeated, its last value wins.
        entries.reverse();
        entries.sort_by(|(a, _), (b, _)| a.cmp(b));
        entries.dedup_by(|(a, _), (b, _)| a == b);
        entries.shrink_to_fit();
        Ok(ResourceList(entries))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requirements {
    #[serde(skip_serializing_if = "ResourceList::is_empty")]
    pub requests: ResourceList,
    #[serde(skip_serializing_if = "ResourceList::is_empty")]
    pub limits: ResourceList,
}

/// One of the two lists in [`Requirements`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Field {
    #[default]
    Request,
    Limit,
}

impl Field {
    pub const ALL: [Self; 2] = [Self::Request, Self::Limit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Limit => "limit",
        }
    }
}

impl Index<Field> for Requirements {
    type Output = ResourceList;

    fn index(&self, field: Field) -> &ResourceList {
        match field {
            Field::Request => &self.requests,
            Field::Limit => &self.limits,
        }
    }
}

impl IndexMut<Field> for Requirements {
    fn index_mut(&mut self, field: Field) -> &mut ResourceList {
        match field {
            Field::Request => &mut self.requests,
            Field::Limit => &mut self.limits,
        }
    }
}
