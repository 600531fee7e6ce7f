//! Node groups, as every provider describes them.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{Labels, Name, ResourceList, Taint};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeGroups {
    pub usable: Vec<NodeGroup>,
    pub broken: Vec<BrokenGroup>,
}

#[derive(Clone, Debug, Default, PartialEq)]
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
    /// Changes whenever the group does, so that a resize can be conditional.
    pub version: Name,
    /// The group's own values for the settings of these names.
    pub max_provision_time: Option<SignedDuration>,
    pub max_startup_time: Option<SignedDuration>,
    /// What the provider says is wrong with the group as a whole.
    pub failure: Option<String>,
}

/// One machine of a group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
    pub id: Name,
    /// The node that it registered as, which may since have been deleted.
    pub node: Option<Name>,
    pub created: Option<Timestamp>,
    /// The provider's words, if it has given up on it.
    pub failure: Option<String>,
    /// The provider's words on what it is waiting for.
    pub progress: Option<String>,
    pub terminating: bool,
    /// It is of an earlier shape.
    pub is_outdated: bool,
    /// The provider can remove this one rather than any.
    pub is_removable: bool,
}

/// What the provider says about a new member. Whatever it leaves out is unknown, not absent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Declared {
    pub capacity: ResourceList,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub attach_limits: BTreeMap<Name, Option<u32>>,
    /// How a person can declare more.
    pub advice: String,
}

/// A group that is meant to be scaled and cannot be.
#[derive(Clone, Debug, PartialEq)]
pub struct BrokenGroup {
    pub id: Name,
    pub problem: String,
}
