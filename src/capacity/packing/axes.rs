//! Turns amounts of any resources into the fixed list of numbers that packing compares.

use std::collections::BTreeSet;

use super::{AXES, Size};
use crate::model::{Amounts, ResourceName};

/// CPU, memory, pods, and the first few other resources that the pods request. Accelerators go first.
pub struct Axes(Vec<ResourceName>);

impl Axes {
    pub fn of<'a>(demands: impl IntoIterator<Item = &'a Amounts>) -> Self {
        let others = demands.into_iter().flat_map(Amounts::iter);
        let others = others.filter(|(name, amount)| matches!(name, ResourceName::Other(_)) && *amount > 0);
        let mut others = Vec::from_iter(others.map(|(name, _)| name).collect::<BTreeSet<_>>());
        others.sort_by_cached_key(|name| !name.is_accelerator());
        let usual = [ResourceName::Cpu, ResourceName::Memory, ResourceName::Pods];
        Self(usual.into_iter().chain(others.into_iter().cloned()).take(AXES).collect())
    }

    pub fn size(&self, amounts: &Amounts) -> Size {
        Size(std::array::from_fn(|axis| self.0.get(axis).map_or(0, |name| amounts.get(name))))
    }
}
