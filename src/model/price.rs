//! What nodes cost.

use std::{collections::BTreeMap, fmt, iter::Sum, ops, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Name, truncated};

/// A cost for one hour, in millionths of the user's currency. It is serialised as a number of whole units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Price(i64);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a price; write what one node costs for an hour as a plain number, such as 0.192")]
pub struct NotAPrice(String);

/// The prices that a node can have, such as its spot and its on-demand price.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PriceRange {
    pub lowest: Price,
    pub highest: Price,
}

/// What a provider knows about the price of a group's nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupPrices {
    /// The text of the group's [`Price::ANNOTATION`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub annotated: Option<Name>,
    /// Every instance type that the group may add, with the provider's price if that is known. A provider that has no
    /// instance types uses an empty name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub types: BTreeMap<Name, Option<PriceRange>>,
}

impl Price {
    pub const ANNOTATION: &str = "plimsoll.dev/hourly-price";
    pub const ZERO: Self = Self(0);
    pub const HOURS_PER_MONTH: f64 = 730.0;

    pub fn get(self) -> f64 {
        self.0 as f64 / MILLION
    }

    pub fn times(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor).round() as i64)
    }

    /// For a price that plimsoll has computed. [`Self::try_from`] checks one that comes from outside.
    pub fn rounded(hourly: f64) -> Self {
        Self((hourly * MILLION).round() as i64)
    }

    pub fn monthly(self) -> f64 {
        (self.get() * Self::HOURS_PER_MONTH * 100.0).round() / 100.0
    }
}

impl From<Price> for PriceRange {
    fn from(price: Price) -> Self {
        Self { lowest: price, highest: price }
    }
}

impl PriceRange {
    pub fn widened(self, other: Self) -> Self {
        Self { lowest: self.lowest.min(other.lowest), highest: self.highest.max(other.highest) }
    }
}

impl TryFrom<f64> for Price {
    type Error = NotAPrice;

    fn try_from(hourly: f64) -> Result<Self, NotAPrice> {
        (0.0..=HIGHEST)
            .contains(&hourly)
            .then(|| Self::rounded(hourly))
            .ok_or_else(|| NotAPrice(hourly.to_string()))
    }
}

impl FromStr for Price {
    type Err = NotAPrice;

    fn from_str(text: &str) -> Result<Self, NotAPrice> {
        let price = text.trim().parse::<f64>().ok().and_then(|hourly| hourly.try_into().ok());
        price.ok_or_else(|| NotAPrice(truncated(text, 40).into()))
    }
}

impl From<Price> for f64 {
    fn from(price: Price) -> Self {
        price.get()
    }
}

impl ops::Add for Price {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::Sub for Price {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Price {
    fn sum<I: Iterator<Item = Self>>(prices: I) -> Self {
        prices.fold(Self::ZERO, ops::Add::add)
    }
}

impl fmt::Display for Price {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.*}", if self.get().abs() < 10.0 { 3 } else { 2 }, self.get())
    }
}

const MILLION: f64 = 1e6;
/// High enough for any currency, and low enough that the sum over a cluster is exact.
const HIGHEST: f64 = 1e8;
