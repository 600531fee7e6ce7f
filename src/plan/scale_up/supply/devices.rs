//! The devices that a group's next node will publish in ResourceSlices.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use jiff::Timestamp;

use crate::{
    cluster::Cluster,
    config::NodeSettings,
    model::{Attribute, Device, Name, Node, NodeDevices, NodeGroup},
};

/// The settings override the provider.
pub fn declared(settings: &NodeSettings, group: &NodeGroup) -> NodeDevices {
    settings.devices.get(&group.id).unwrap_or(&group.declared.devices).iter().collect()
}

/// Each driver's devices, as the newest of the `nodes` that has them publishes them. `expected` is what the template had so
/// far.
pub fn learnt(
    cluster: &Cluster,
    settings: &NodeSettings,
    group: &NodeGroup,
    nodes: &[&Node],
    expected: Option<&NodeDevices>,
    now: Timestamp,
) -> NodeDevices {
    let mut with_slices =
        Vec::from_iter(nodes.iter().filter(|node| cluster.slices_of(&node.name).next().is_some()));
    with_slices.sort_by_key(|node| Reverse((node.created, &node.name)));
    let published =
        Vec::from_iter(with_slices.iter().take(MAX_NODES).map(|node| cluster.devices_of(&node.name)));

    // A driver may be starting or restarting, and a drain stops it. Only its absence from two settled nodes counts.
    let is_settled = |node: &&&Node| {
        !node.cordoned
            && node.created.is_none_or(|created| now.duration_since(created) > settings.max_startup_time.0)
    };
    let declared = declared(settings, group);
    let mut devices = declared.clone();
    let kept = expected.filter(|_| nodes.iter().filter(is_settled).nth(1).is_none());
    devices.0.extend(kept.into_iter().flat_map(|it| it.0.clone()));
    for driver in BTreeSet::from_iter(published.iter().flat_map(|it| it.0.keys())) {
        let on_nodes = Vec::from_iter(published.iter().filter_map(|it| it.0.get(driver)));
        let count = usual_count(on_nodes.iter().copied().chain(declared.0.get(driver)).map(Vec::len));
        let mut complete = on_nodes.iter().copied().filter(|it| it.len() >= count);
        let (Some(newest), other) = (complete.next(), complete.next()) else { continue };
        let general = generalised(&newest[..count], other, expected.and_then(|it| it.0.get(driver)));
        devices.0.insert(driver.clone(), general);
    }
    devices
}

/// The median of the first three counts, so that one node with a failed device changes nothing. Of only two, the lower.
fn usual_count(counts: impl Iterator<Item = usize>) -> usize {
    let mut counts = Vec::from_iter(counts.take(3));
    counts.sort_unstable();
    counts.get(counts.len().saturating_sub(1) / 2).map_or(0, |count| MAX_DEVICES.min(*count))
}

/// One driver's devices on one node, without what only that node has.
fn generalised(
    devices: &[Arc<Device>],
    on_other_node: Option<&Vec<Arc<Device>>>,
    expected: Option<&Vec<Arc<Device>>>,
) -> Vec<Arc<Device>> {
    let generalise = |(at, device): (usize, &Arc<Device>)| {
        let mut general =
            Device { name: format!("device-{at}").into(), taints: Vec::new(), ..Device::clone(device) };
        for (name, value) in
            general.attributes.iter_mut().filter(|(_, value)| matches!(value, Attribute::String(_)))
        {
            let value_in = |devices: &'_ Vec<Arc<Device>>| devices.get(at)?.attributes.get(name).cloned();
            let was_unknown = || matches!(expected.and_then(value_in), Some(Attribute::String(text)) if text.starts_with(UNKNOWN));
            let is_nodes_own =
                on_other_node.map_or_else(was_unknown, |others| value_in(others).as_ref() != Some(value));
            if is_nodes_own || is_serial_number(name) {
                // Devices that had the same value still do, which a constraint may need.
                let first = devices.iter().position(|other| other.attributes.get(name) == Some(value));
                *value = Attribute::String(format!("{UNKNOWN} {}", first.unwrap_or(at)).into());
            }
        }
        Arc::new(general)
    };
    devices.iter().enumerate().map(generalise).collect()
}

/// A driver whose devices the template has, and that has not published any for this node.
pub fn awaited_driver<'a>(cluster: &Cluster, node: &Node, expected: &'a NodeDevices) -> Option<&'a Name> {
    let published = (!expected.is_empty()).then(|| cluster.devices_of(&node.name))?;
    expected.0.keys().find(|driver| !published.0.contains_key(*driver))
}

fn is_serial_number(attribute: &str) -> bool {
    ["uuid", "serial"].iter().any(|word| attribute.to_ascii_lowercase().contains(word))
}

/// Stands for a value that differs from node to node.
const UNKNOWN: &str = "(unknown)";
/// How many of a group's nodes are looked at.
const MAX_NODES: usize = 8;
/// For each driver. It bounds the size of the stored template.
const MAX_DEVICES: usize = 128;
