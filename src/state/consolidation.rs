//! The replacement of several nodes by cheaper ones, or by none.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Operation, Step};
use crate::model::{Name, Node, Price, counted, joined};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Consolidation {
    /// In the order of their drains. A node is taken off the list if it turns out to stay.
    pub old_nodes: Vec<OldNode>,
    /// The nodes that are to take the old nodes' pods, together with the new nodes.
    pub kept_nodes: Vec<Name>,
    /// By group.
    pub orders: BTreeMap<Name, ConsolidationOrder>,
    pub ordered_at: Option<Timestamp>,
    /// Whether the prices are estimates.
    pub is_estimate: bool,
    /// For each old node that was taken off the list after the start, why it stays.
    pub setbacks: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OldNode {
    pub name: Name,
    pub uid: Name,
    /// The lowest that the node can cost.
    pub price: Price,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConsolidationOrder {
    pub count: u32,
    /// The highest that one of the nodes can cost.
    pub price: Price,
    /// The group's size with the order. It is saved before the order is placed, so that no leader orders twice.
    pub to: Option<u32>,
}

impl Consolidation {
    pub fn begin(self, now: Timestamp) -> Operation<Self> {
        Operation::new(
            self,
            &[Step::ConfirmSaving, Step::OrderNodes, Step::AwaitNodes, Step::RemoveNodes],
            now,
        )
    }

    /// The node's place in the order of drains, if it is an old node.
    pub fn turn_of(&self, node: &Node) -> Option<usize> {
        self.old_nodes.iter().position(|old| old.uid == node.uid && old.name == node.name)
    }

    pub fn old_price(&self) -> Price {
        self.old_nodes.iter().map(|old| old.price).sum()
    }

    pub fn new_price(&self) -> Price {
        self.orders.values().map(|order| order.price.times(order.count.into())).sum()
    }
}

/// Completes the sentence "a consolidation …".
impl fmt::Display for Consolidation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "removes {}", counted(self.old_nodes.len(), "node"))?;
        if !self.orders.is_empty() {
            let orders = self.orders.iter().map(|(group, order)| format!("{} of group {group}", order.count));
            write!(f, " and adds {}", joined(orders, " and "))?;
        }
        let estimated = if self.is_estimate { "an estimated " } else { "" };
        write!(f, ", to save {estimated}{} an hour", self.old_price() - self.new_price())
    }
}
