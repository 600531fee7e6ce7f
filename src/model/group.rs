//! Node groups, as every provider describes them.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Labels, Name, ResourceList, Taint};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeGroups {
    pub usable: Vec<NodeGroup>,
    pub broken: Vec<BrokenGroup>,
    /// A provider cannot be reached, so a group that is not listed may still exist.
    pub is_partial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeGroup {
    pub id: Name,
    pub min: u32,
    pub max: u32,
    /// The size that has been asked for, nodes still on their way included.
    pub target: u32,
    pub instances: Vec<Instance>,
    pub declared: Declared,
    /// Changes when new members would differ from earlier ones, which voids what was learnt from those.
    pub shape: Name,
    /// Changes whenever the target does, so that a resize can be conditional.
    pub version: Name,
    pub options: GroupOptions,
    /// What the provider says is wrong with the group as a whole.
    pub failure: Option<GroupFailure>,
    /// Why none of its nodes may be removed now, as a predicate of the group.
    pub unsettled: Option<String>,
}

/// The group's own values for the settings of these names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupOptions {
    pub max_provision_time: Option<SignedDuration>,
    pub max_startup_time: Option<SignedDuration>,
    pub utilization_threshold: Option<f64>,
    pub gpu_utilization_threshold: Option<f64>,
    pub unneeded_time: Option<SignedDuration>,
    pub unready_time: Option<SignedDuration>,
    pub ignore_daemon_sets: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupFailure {
    pub words: String,
    /// If it is an attempt that failed, rather than a state that lasts, when that began.
    pub at: Option<Timestamp>,
}

/// One machine of a group. There are thousands to publish, so what is usual is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instance {
    #[serde(skip_serializing_if = "is_default")]
    pub id: Name,
    /// The node that it registered as, which may since have been deleted.
    #[serde(skip_serializing_if = "is_default")]
    pub node: Option<Name>,
    #[serde(skip_serializing_if = "is_default")]
    pub created: Option<Timestamp>,
    /// The provider's words, if it has given up on it.
    #[serde(skip_serializing_if = "is_default")]
    pub failure: Option<String>,
    /// The provider's words on what it is waiting for.
    #[serde(skip_serializing_if = "is_default")]
    pub progress: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub terminating: bool,
    /// It is of an earlier shape.
    #[serde(skip_serializing_if = "is_default")]
    pub is_outdated: bool,
    /// The provider cannot be told to remove this one rather than any.
    #[serde(skip_serializing_if = "is_default")]
    pub is_anonymous: bool,
    /// Why the provider might remove it in place of another that it is told to.
    #[serde(skip_serializing_if = "is_default")]
    pub goes_first: Option<String>,
}

/// What the provider says about a new member. Whatever it leaves out is unknown, not absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Declared {
    pub capacity: ResourceList,
    pub allocatable: ResourceList,
    pub labels: Labels,
    /// For a group that spans zones, the labels of each.
    pub zones: Vec<Labels>,
    pub taints: Vec<Taint>,
    pub attach_limits: BTreeMap<Name, Option<u32>>,
    /// How a person can declare more.
    pub advice: String,
}

/// A group that is meant to be scaled and cannot be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokenGroup {
    pub id: Name,
    pub problem: String,
}

/// Why a group's size was not set, with the provider's own words.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ResizeError {
    #[error("the group changed meanwhile")]
    Changed,
    #[error("{0}")]
    Refused(String),
    /// The resize may have landed, and it is safe to try again.
    #[error("{0}")]
    Passing(String),
    /// The resize may have landed, and must not be tried again.
    #[error("{0}")]
    LowConfidence(String),
}

impl NodeGroups {
    /// All that is known of a provider that cannot be reached.
    pub fn outage(provider: &str, problem: impl ToString) -> Self {
        let broken = vec![BrokenGroup { id: provider.into(), problem: problem.to_string() }];
        Self { usable: Vec::new(), broken, is_partial: true }
    }

    pub fn add(&mut self, id: Name, group: Result<NodeGroup, impl ToString>) {
        match group {
            Ok(group) => self.usable.push(group),
            Err(problem) => self.broken.push(BrokenGroup { id, problem: problem.to_string() }),
        }
    }

    /// Adds another provider's. An id names one group everywhere, so the earlier provider keeps it.
    pub fn merge(&mut self, later: Self) {
        for group in later.usable {
            let is_taken = self.get(&group.id).is_some();
            let clash = || Err("another provider has a group of this name, which is used instead");
            self.add(group.id.clone(), if is_taken { clash() } else { Ok(group) });
        }
        self.broken.extend(later.broken);
        self.is_partial |= later.is_partial;
    }

    pub fn get(&self, id: &str) -> Option<&NodeGroup> {
        self.usable.iter().find(|group| *group.id == *id)
    }
}

impl NodeGroup {
    /// Those that are not on their way out.
    pub fn present(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| !instance.terminating)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
