//! Tells this cluster's groups from those of the other Clusters that the management cluster holds.

use std::collections::BTreeSet;

use super::{discovered, id, members::Members};
use crate::{
    cluster::{Cluster, Kind},
    config::ClusterApiSettings,
    model::{Key, MachineGroup},
    providers::GroupError,
};

pub struct OwnCluster<'a> {
    cluster: &'a Cluster,
    settings: &'a ClusterApiSettings,
    members: &'a Members<'a>,
    /// The Clusters that this cluster's nodes belong to.
    of_nodes: BTreeSet<Key>,
    /// The Clusters of the groups that the settings select.
    selected: BTreeSet<Key>,
}

impl<'a> OwnCluster<'a> {
    pub fn find(cluster: &'a Cluster, settings: &'a ClusterApiSettings, members: &'a Members<'a>) -> Self {
        let mut of_nodes: BTreeSet<_> = cluster.nodes().filter_map(|node| node.cluster()).collect();
        if of_nodes.is_empty() {
            let has_had_a_node_here = |(kind, group): &(Kind, &'a MachineGroup)| {
                let machines = members.machines(kind.address().kind, group).iter();
                let mut provider_ids = machines.map(|it| &it.machine.provider_id).chain(&group.provider_ids);
                provider_ids.any(|id| members.node_with(id).is_some())
                    || cluster.state().has_seen_node_of(&id(*kind, &group.key))
            };
            let groups = cluster.machine_groups().map(|(kind, group)| (kind, &**group));
            of_nodes.extend(groups.filter(has_had_a_node_here).filter_map(|(_, group)| cluster_of(group)));
        }
        let selected = discovered(cluster, settings).filter_map(|(_, group)| cluster_of(group)).collect();
        Self { cluster, settings, members, of_nodes, selected }
    }

    /// The nodes are the best evidence. Without that evidence, the settings must narrow the groups to one Cluster.
    pub fn check(&self, kind: Kind, group: &'a MachineGroup) -> Result<(), GroupError> {
        let Some(owner) = cluster_of(group) else { return self.check_nodes(kind, group) };

        if self.of_nodes.contains(&owner) {
            Ok(())
        } else if !self.of_nodes.is_empty() {
            Err(GroupError::OfAnotherCluster {
                name: owner.to_string(),
                setting: "nodes.clusterApi.discovery",
            })
        } else if self.selected.len() == 1 && !self.settings.discovery.is_empty() {
            Ok(())
        } else {
            Err(GroupError::ClusterUnclear(owner))
        }
    }

    /// Judges a group that names no Cluster. One missing node may only have been deleted.
    fn check_nodes(&self, kind: Kind, group: &'a MachineGroup) -> Result<(), GroupError> {
        let instances = self.members.instances(kind.address().kind, group);
        let nodes: Vec<_> = instances.iter().filter(|it| !it.terminating).flat_map(|it| &it.node).collect();
        let are_elsewhere = nodes.len() > 1 && nodes.iter().all(|node| self.cluster.node(node).is_none());
        if are_elsewhere && self.settings.discovery.is_empty() {
            Err(GroupError::NodesElsewhere)
        } else {
            Ok(())
        }
    }
}

fn cluster_of(group: &MachineGroup) -> Option<Key> {
    (!group.cluster_name.is_empty())
        .then(|| Key::new(group.key.namespace.clone(), group.cluster_name.clone()))
}
