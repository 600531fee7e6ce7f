//! Resources in the scheduler's units.

use super::{ResourceList, ResourceName, resources::position};

/// Amounts by resource: millicores of CPU, and whole units of every other resource. A resource that is not listed
/// is zero. Arithmetic saturates.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Amounts(Vec<(ResourceName, i64)>);

impl Amounts {
    pub fn get(&self, name: &ResourceName) -> i64 {
        position(&self.0, name).map_or(0, |at| self.0[at].1)
    }

    /// Whether the resource has an entry, even one of zero.
    pub fn lists(&self, name: &ResourceName) -> bool {
        position(&self.0, name).is_some()
    }

    pub fn add_amount(&mut self, name: &ResourceName, amount: i64) {
        match self.0.binary_search_by(|(listed, _)| listed.cmp(name)) {
            Ok(at) => self.0[at].1 = self.0[at].1.saturating_add(amount),
            Err(at) => self.0.insert(at, (name.clone(), amount)),
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.iter().for_each(|(name, amount)| self.add_amount(name, amount));
    }

    pub fn subtract(&mut self, other: &Self) {
        other.iter().for_each(|(name, amount)| self.add_amount(name, amount.saturating_neg()));
    }

    /// Whether `demand` fits within these amounts. A negative amount counts as zero.
    pub fn holds(&self, demand: &Self) -> bool {
        demand.iter().all(|(name, amount)| amount <= self.get(name).max(0))
    }

    /// The difference `self - other`, with only the resources for which it is positive.
    pub fn beyond(&self, other: &Self) -> Self {
        let excess = self.iter().map(|(name, amount)| (name.clone(), amount.saturating_sub(other.get(name))));
        Self(excess.filter(|(_, amount)| *amount > 0).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ResourceName, i64)> {
        self.0.iter().map(|(name, amount)| (name, *amount))
    }
}

impl From<&ResourceList> for Amounts {
    fn from(list: &ResourceList) -> Self {
        Self(list.iter().map(|(name, quantity)| (name.clone(), name.amount(quantity))).collect())
    }
}

impl From<&Amounts> for ResourceList {
    fn from(amounts: &Amounts) -> Self {
        let mut list = Self::default();
        amounts.iter().for_each(|(name, amount)| list.set(name.clone(), name.quantity(amount)));
        list
    }
}
