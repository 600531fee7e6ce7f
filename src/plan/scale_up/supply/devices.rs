//! The devices that a group's next node will publish in ResourceSlices.

use std::sync::Arc;

use crate::{
    cluster::Cluster,
    config::NodeSettings,
    model::{Attribute, Device, Name, Node, NodeDevices, NodeGroup},
};

/// The settings override the provider.
pub fn declared(settings: &NodeSettings, group: &NodeGroup) -> NodeDevices {
    settings.devices.get(&group.id).unwrap_or(&group.declared.devices).iter().collect()
}

/// The devices of `model`, without what only that node has. `other` is another node of the group, and `expected` is what
/// the template had so far.
pub fn learnt(
    cluster: &Cluster,
    model: &Node,
    other: Option<&Node>,
    expected: Option<&NodeDevices>,
) -> NodeDevices {
    let mut devices = cluster.devices_of(&model.name);
    let others =
        other.filter(|_| !devices.is_empty()).map(|node| cluster.devices_of(&node.name)).unwrap_or_default();
    for (driver, devices) in &mut devices.0 {
        let [on_other_node, expected] = [Some(&others), expected].map(|it| it?.0.get(driver));
        devices.truncate(on_other_node.map_or(MAX_DEVICES, |others| others.len().min(MAX_DEVICES)));
        let generalise = |(at, device): (usize, &Arc<Device>)| {
            let mut general =
                Device { name: format!("device-{at}").into(), taints: Vec::new(), ..Device::clone(device) };
            for (name, value) in
                general.attributes.iter_mut().filter(|(_, value)| matches!(value, Attribute::String(_)))
            {
                let value_in = |devices: &'_ Vec<Arc<Device>>| devices.get(at)?.attributes.get(name).cloned();
                let is_nodes_own = match on_other_node {
                    Some(others) => value_in(others).as_ref() != Some(value),
                    None => {
                        matches!(expected.and_then(value_in), Some(Attribute::String(text)) if text.starts_with(UNKNOWN))
                    }
                };
                if is_nodes_own || is_serial_number(name) {
                    // Devices that had the same value still do, which a constraint may need.
                    let first = devices.iter().position(|other| other.attributes.get(name) == Some(value));
                    *value = Attribute::String(format!("{UNKNOWN} {}", first.unwrap_or(at)).into());
                }
            }
            Arc::new(general)
        };
        *devices = devices.iter().enumerate().map(generalise).collect();
    }
    devices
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
/// For each driver. It bounds the size of the stored template.
const MAX_DEVICES: usize = 128;
