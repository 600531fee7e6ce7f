//! Node groups, as every provider describes them.

use super::{Name, Node};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeGroups {
    pub usable: Vec<NodeGroup>,
    pub broken: Vec<BrokenGroup>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeGroup {
    pub id: Name,
    pub max: u32,
    /// The size that has been asked for, nodes still on their way included.
    pub target: u32,
    /// The names of the members that have registered as nodes.
    pub nodes: Vec<Name>,
    /// What the provider says that a new member will look like.
    pub declared: Option<Node>,
    /// Changes whenever the group does, so that a resize can be conditional.
    pub version: Name,
}

/// A group that is meant to be scaled and cannot be.
#[derive(Clone, Debug, PartialEq)]
pub struct BrokenGroup {
    pub id: Name,
    pub problem: String,
}
