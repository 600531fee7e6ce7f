//! The room on each node that a pod may run on: the node's allocatable minus its DaemonSet and static pods.

use std::{cell::RefCell, rc::Rc};

use foldhash::{HashMap, HashSet};

use crate::{
    cluster::Cluster,
    fit,
    model::{Amounts, Node, Placement},
};

#[derive(Clone)]
pub struct NodeRoom<'a> {
    pub node: &'a Node,
    pub room: Amounts,
}

/// An admission asks once and usually stops at the first node, so the first call scans lazily. A pass asks for
/// every workload, so later calls scan all nodes and cache the result for each set of placement rules.
#[derive(Default)]
pub struct NodeRooms<'a>(RefCell<Option<HashMap<Placement, Rc<[NodeRoom<'a>]>>>>);

impl<'a> NodeRooms<'a> {
    /// The nodes that `placement` allows, in order of name. A node with the same room as an earlier node may be
    /// left out.
    pub fn allowing(
        &self,
        cluster: &'a Cluster,
        placement: &Placement,
    ) -> Box<dyn Iterator<Item = NodeRoom<'a>> + 'a> {
        let rules = fit::exclusion_rules(placement);
        let mut cache = self.0.borrow_mut();
        let Some(cache) = cache.as_mut() else {
            *cache = Some(HashMap::default());
            return Box::new(scan(cluster, rules));
        };
        let rooms = cache.entry(rules).or_insert_with_key(|rules| {
            let mut seen = HashSet::default();
            scan(cluster, rules.clone()).filter(|NodeRoom { room, .. }| seen.insert(room.clone())).collect()
        });
        let rooms = rooms.clone();
        Box::new((0..rooms.len()).map(move |i| rooms[i].clone()))
    }
}

fn scan(cluster: &Cluster, rules: Placement) -> impl Iterator<Item = NodeRoom<'_>> {
    cluster.nodes().filter(move |node| fit::exclusions(&rules, node).next().is_none()).map(|node| {
        let mut room = node.allocatable.clone();
        cluster.per_node_pods_on(&node.name).for_each(|pod| room.subtract(&pod.demand()));
        NodeRoom { node, room }
    })
}
