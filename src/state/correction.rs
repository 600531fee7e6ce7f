//! How a group's real node differed from the template that the node was ordered for.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::NodeTemplate;
use crate::model::{Labels, Name, Quantity, ResourceList, ResourceName, Taint, joined};

/// Holds only the differences that kept a pending pod off the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Correction {
    pub node: Name,
    pub created: Timestamp,
    /// Whether the group's next nodes are expected to differ in the same way.
    pub is_confirmed: bool,
    pub taints: Vec<Taint>,
    /// The node's value of each label that differs, or `None` if the node lacks the label.
    pub labels: BTreeMap<Name, Option<Name>>,
    /// The node's amount of each resource of which it has too little.
    pub allocatable: ResourceList,
}

impl Correction {
    pub fn is_empty(&self) -> bool {
        self.taints.is_empty() && self.labels.is_empty() && self.allocatable.is_empty()
    }

    /// Adds the differences of an earlier correction that this one does not mention.
    pub fn include(&mut self, earlier: Self) {
        self.taints
            .extend(earlier.taints.into_iter().filter(|it| !self.taints.contains(it)).collect::<Vec<_>>());
        self.labels = earlier.labels.into_iter().chain(std::mem::take(&mut self.labels)).collect();
        self.allocatable.fill_from(&earlier.allocatable);
    }

    pub fn apply_to(&self, template: &mut NodeTemplate) {
        template.taints.retain(|taint| !self.taints.contains(taint));
        template.taints.extend(self.taints.iter().cloned());
        template.labels = self.corrected_labels(&template.labels);
        template.zones.retain(|zone| {
            zone.iter()
                .all(|(key, value)| self.labels.get(key).is_none_or(|real| real.as_ref() == Some(value)))
        });
        for (name, quantity) in self.allocatable.iter() {
            template
                .allocatable
                .set(name.clone(), template.allocatable.get(name.clone()).min(Some(quantity)));
            if name.is_extended() {
                template.capacity.set(name.clone(), template.allocatable.get(name.clone()));
            }
        }
    }

    pub fn corrected_labels(&self, labels: &Labels) -> Labels {
        let present = self.labels.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
        labels.filtered(|key, _| !self.labels.contains_key(key)).overlaid(&present.collect())
    }

    /// Whether the group's nodes have turned out not to have this device.
    pub fn rules_out(&self, device: &ResourceName) -> bool {
        self.is_confirmed && self.allocatable.get(device.clone()) == Some(Quantity::ZERO)
    }
}

impl fmt::Display for Correction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let taints = self.taints.iter().map(|taint| format!("has the taint {taint}"));
        let labels = self.labels.iter().map(|(key, value)| match value {
            Some(value) => format!("has the label {key}={value}"),
            None => format!("lacks the label {key}"),
        });
        let resources = self.allocatable.iter().map(|(name, quantity)| match quantity.is_positive() {
            true => format!("has only {quantity} of {name} allocatable"),
            false => format!("advertises no {name}"),
        });
        write!(f, "node {} {}", self.node, joined(taints.chain(labels).chain(resources), " and "))
    }
}
