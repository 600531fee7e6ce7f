//! Makes up node groups for a cluster that has no provider enabled: one for each kind of node that it has.

use std::collections::BTreeMap;

use crate::{
    cluster::Cluster,
    model::{Instance, Name, Node, NodeGroup, NodeGroups, Price, ResourceName},
};

pub fn of(cluster: &Cluster) -> NodeGroups {
    let mut kinds = BTreeMap::<_, Vec<&Name>>::new();
    for node in cluster.nodes().filter(|node| !node.is_control_plane() && !node.is_virtual()) {
        kinds.entry(kind_of(node)).or_default().push(&node.name);
    }
    let group = |(number, names): (usize, Vec<&Name>)| {
        let instance = |name: &&Name| Instance {
            id: (*name).clone(),
            node: Some((*name).clone()),
            ..Instance::default()
        };
        NodeGroup {
            id: format!("inferred-{number}").into(),
            max: u32::MAX,
            target: names.len() as u32,
            instances: names.iter().map(instance).collect(),
            is_known_ours: true,
            ..NodeGroup::default()
        }
    };
    NodeGroups { usable: kinds.into_values().enumerate().map(group).collect(), ..NodeGroups::default() }
}

/// Nodes of one type differ a little in memory, so that is rounded to a GiB.
fn kind_of(node: &Node) -> impl Ord + '_ {
    let words =
        ["instance-type", "/zone", "/arch", "/os", "pool", "nodegroup", "capacity-type", "capacityType"];
    let labels = node.labels.iter().filter(|(key, _)| words.iter().any(|word| key.contains(word)));
    let taints = node
        .taints
        .iter()
        .filter(|taint| !taint.key.starts_with("node.kubernetes.io/") && taint.blocks_scheduling());
    let devices = node.capacity.iter().filter(|(name, count)| *count > 0 && name.is_accelerator());
    (
        node.capacity.get(&ResourceName::Cpu),
        node.capacity.get(&ResourceName::Memory).saturating_add(1 << 29) >> 30,
        devices.collect::<Vec<_>>(),
        labels.collect::<Vec<_>>(),
        taints.map(|taint| (&taint.key, &taint.value)).collect::<Vec<_>>(),
        node.annotations.get(Price::ANNOTATION),
    )
}
