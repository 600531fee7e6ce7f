//! Settings for what nodes cost.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::model::{Name, Price};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PriceSettings {
    pub groups: BTreeMap<Name, Price>,
    pub instance_types: BTreeMap<Name, Price>,
    pub estimate: UnitPrices,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct UnitPrices {
    pub core: Price,
    pub gibibyte: Price,
    pub gpu: Price,
}
