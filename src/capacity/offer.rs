//! What a group would add, and at what price.

use super::NodePrice;
use crate::{
    fit::Host,
    model::{Name, Node},
};

#[derive(Clone)]
pub struct GroupOffer {
    pub group: Name,
    /// A new node with its DaemonSet pods, for each zone that the next node could go to. Never empty.
    pub hosts: Vec<Host>,
    pub price: NodePrice,
    /// How many nodes could be ordered now.
    pub room: u32,
    pub priority: Option<i64>,
    /// Similar groups, over which orders are balanced, have the same number here.
    pub family: usize,
}

impl GroupOffer {
    /// The node with this number, counted from 0, of several that are ordered together.
    pub fn host(&self, number: usize) -> Host {
        let host = &self.hosts[number % self.hosts.len()];
        let name = Name::from(format!("new node {} of {}", number + 1, self.group));
        let labels = host.node.labels.iter();
        let labels = labels
            .map(|(key, value)| (key.clone(), if *value == host.node.name { &name } else { value }.clone()));
        host.moved_to(Node { labels: labels.collect(), name, ..Node::clone(&host.node) })
    }
}
