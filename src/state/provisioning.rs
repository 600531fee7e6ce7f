//! What the planner remembers of a ProvisioningRequest until its status says that it is provisioned.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Name, Node};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Provisioning {
    /// The request's UID, since a later request may have the same name.
    pub uid: Name,
    pub failures: u32,
    pub retry_at: Option<Timestamp>,
    /// Set while every pod of the request has room, on nodes that exist or are on their way.
    pub attempt: Option<ProvisioningAttempt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProvisioningAttempt {
    pub began: Timestamp,
    /// By group, how many nodes have been ordered for the request.
    pub ordered: BTreeMap<Name, u32>,
}

/// Nodes that were ordered for a request which has not got all of its nodes. They are removed even if scale-down is off.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TakeBack {
    /// The nodes register between these times.
    pub since: Timestamp,
    pub until: Timestamp,
    /// The most nodes that are left to remove.
    pub nodes: u32,
}

impl TakeBack {
    /// The first of a group's nodes to register after the order, up to the number that is left to remove.
    pub fn delivered<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Vec<&'a Node> {
        let is_new =
            |node: &&Node| node.created.is_some_and(|created| created.as_second() >= self.since.as_second());
        let mut nodes = Vec::from_iter(nodes.filter(is_new));
        nodes.sort_by_key(|node| (node.created, &node.name));
        nodes.truncate(self.nodes as usize);
        nodes
    }
}
