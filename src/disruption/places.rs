//! Finds each replacement a node, and keeps that room from the next.

use std::{collections::BTreeMap, sync::Arc};

use super::Hold;
use crate::{
    cluster::Cluster,
    fit::{Guest, Host},
    model::{Name, Node, Pod, PodSpec},
};

pub struct Places<'a> {
    cluster: &'a Cluster,
    /// Filled on demand: most replacements fit where their predecessor ran.
    hosts: BTreeMap<Name, Host>,
}

impl<'a> Places<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, hosts: BTreeMap::new() }
    }

    pub fn reserve(&mut self, pod: &Pod, replacement: Arc<PodSpec>) -> Result<(), Hold> {
        let guest = Guest::with_spec(pod, replacement);
        let cluster = self.cluster;
        let own_node = pod.node.as_ref().and_then(|name| cluster.node(name));

        let mut obstacles = Vec::new();
        if let Some(node) = own_node {
            let mut vacated = self.host(node).clone();
            vacated.remove(&Guest::new(pod));
            obstacles.extend(vacated.obstacles(&guest));
            if obstacles.is_empty() {
                vacated.add(&guest);
                self.hosts.insert(node.name.clone(), vacated);
                return Ok(());
            }
        }
        // Rules that `fit` cannot judge are known to be met only where the pod already runs.
        let unmodelled = guest.spec.placement.unmodelled.first().copied();
        if unmodelled.is_none() {
            for node in cluster.nodes().filter(|node| node.ready) {
                let host = self.host(node);
                if host.fits(&guest) {
                    host.add(&guest);
                    return Ok(());
                }
            }
        }
        Err(Hold::NoPlace { node: pod.node.clone().unwrap_or_default(), obstacles, unmodelled })
    }

    fn host(&mut self, node: &Arc<Node>) -> &mut Host {
        self.hosts.entry(node.name.clone()).or_insert_with(|| Host::occupied(self.cluster, node))
    }
}
