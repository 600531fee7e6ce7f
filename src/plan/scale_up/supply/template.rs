//! The template of a group's next node. It is learnt from the group's nodes, or else built from what the provider
//! declares.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    devices,
    members::{GroupMembers, Member},
    taints,
};
use crate::{
    cluster::Cluster,
    config::NodeSettings,
    model::{
        Amounts, Declared, Labels, Migration, Name, Node, NodeDrivers, NodeGroup, OwnerKind, Quantity,
        Resource, ResourceList, ResourceName, Taint,
    },
    state::NodeTemplate,
};

/// Builds a template from the provider's declaration, which must include both CPU and memory. Missing values are taken,
/// where that is safe, from the Ready node with the most similar amount of memory.
pub fn declared(cluster: &Cluster, settings: &NodeSettings, group: &NodeGroup) -> Option<NodeTemplate> {
    let Declared { capacity, estimated, labels, zones, taints, attach_limits, unreliable, .. } =
        &group.declared;
    let is_usable = capacity.get(Resource::Cpu).is_some() && unreliable.is_none();
    let memory = capacity.amount(Resource::Memory).filter(|_| is_usable)?;
    let has_the_same_type = |node: &Node| {
        labels.get(Node::INSTANCE_TYPE).is_some_and(|it| node.labels.get(Node::INSTANCE_TYPE) == Some(it))
    };
    let peers = cluster.nodes().filter(|node| node.ready);
    let peer = peers.min_by_key(|node| {
        (!has_the_same_type(node), node.capacity.get(&ResourceName::Memory).abs_diff(memory))
    });
    let mut capacity = capacity.clone();
    capacity.set(ResourceName::Pods, capacity.get(ResourceName::Pods).unwrap_or(Quantity::from_count(110)));

    let mut allocatable = capacity.clone();
    // A peer's kubelet reservation counts only up to a tenth of the CPU and a quarter of the memory.
    for (resource, kubelet_default, max_reserved_divisor) in
        [(Resource::Cpu, 0, 10), (Resource::Memory, 100 << 20, 4)]
    {
        let (whole, name) = (capacity.amount(resource).unwrap_or(0), resource.into());
        let seen = peer.map_or(kubelet_default, |peer| {
            peer.capacity.get(&name).saturating_sub(peer.allocatable.get(&name))
        });
        let reserved =
            seen.min(whole / max_reserved_divisor).max(resource.amount(settings.reserved[resource]));
        let stated = group.declared.allocatable.amount(resource).filter(|amount| (1..whole).contains(amount));
        let left = stated.unwrap_or(whole.saturating_sub(reserved).max(0));
        allocatable.set(resource, resource.quantity(left));
    }
    for (name, estimate) in estimated.iter() {
        let seen =
            peer.filter(|peer| has_the_same_type(peer)).map(|peer| name.quantity(peer.allocatable.get(name)));
        let estimate = seen.unwrap_or(estimate);
        match name {
            ResourceName::Pods => [&mut capacity, &mut allocatable]
                .into_iter()
                .for_each(|list| list.set(name.clone(), estimate)),
            _ => allocatable.set(name.clone(), allocatable.get(name.clone()).min(Some(estimate))),
        }
    }
    let mut drivers = peer.and_then(|peer| cluster.drivers_of(&peer.name)).cloned();
    if !attach_limits.is_empty() {
        drivers.get_or_insert_default().limits.extend(attach_limits.clone());
    }
    // A peer without a required driver says nothing about this group. Assume the driver until a node shows otherwise.
    for driver in cluster.required_drivers() {
        drivers.get_or_insert_default().limits.entry(driver.clone()).or_default();
    }
    let with_aliases = |labels| zone_aliases(cluster, labels, peer.map(|it| &**it)).overlaid(labels);
    Some(NodeTemplate {
        shape: group.shape.clone(),
        labels: with_aliases(labels),
        zones: zones.iter().map(with_aliases).collect(),
        name_labels: vec![Node::HOSTNAME.into()],
        taints: permanent_taints(taints, settings).collect(),
        capacity,
        allocatable,
        devices: devices::declared(settings, group).into(),
        drivers,
        ..NodeTemplate::default()
    })
}

/// CSI drivers repeat a node's zone under keys of their own, which volumes then require.
fn zone_aliases(cluster: &Cluster, declared: &Labels, peer: Option<&Node>) -> Labels {
    let Some(zone) = declared.get(Node::ZONE) else { return Labels::default() };
    let installed =
        Migration::ALL.into_iter().filter(|migration| cluster.csi_driver(&migration.driver.into()).is_some());
    let repeated = peer.into_iter().flat_map(|peer| {
        peer.labels
            .iter()
            .filter(|(key, value)| key.ends_with("/zone") && peer.labels.value(Node::ZONE) == Some(value))
    });
    installed
        .filter_map(|migration| migration.zone_label)
        .chain(repeated.map(|(key, _)| &**key))
        .map(|key| (key, zone))
        .collect()
}

/// Builds a template from the group's nodes, or returns `None` if no node is suitable. `expected` is the template so
/// far, and `earlier` is the last learnt template, even if the group has changed its shape since.
pub fn learnt(
    cluster: &Cluster,
    settings: &NodeSettings,
    group: &NodeGroup,
    members: &GroupMembers,
    expected: Option<&NodeTemplate>,
    earlier: Option<&NodeTemplate>,
    now: Timestamp,
) -> Option<NodeTemplate> {
    let current = |members: &[Member<'_>]| -> Vec<_> {
        members
            .iter()
            .filter(|member| member.node.ready && !member.is_outdated)
            .map(|member| member.node.clone())
            .collect()
    };
    let (mut samples, starting) = (current(&members.ready), current(&members.starting));
    if samples.is_empty() {
        match (starting.iter().max_by_key(|node| node.created), expected) {
            (Some(node), Some(expected)) => return Some(corrected_by_starting_node(expected, node)),
            (Some(node), None) => samples.push(node.clone()),
            (None, Some(_)) => return None,
            // Nodes of an earlier shape are better than no template.
            (None, None) => samples.extend(members.ready.iter().map(|member| member.node.clone())),
        }
    }
    let samples: Vec<&Node> = samples.iter().map(|node| &**node).collect();
    let model = *samples.iter().max_by_key(|node| (node.created, &node.name))?;
    let is_name = |value: &Name| *value == model.name || model.labels.value(Node::HOSTNAME) == Some(value);
    let zones = zones(&samples, expected);
    let is_common = |key: &Name, value: &Name| {
        samples.iter().all(|node| node.labels.value(key) == Some(value))
            && zones.iter().all(|zone| zone.get(key).is_none())
    };
    let mut labels = model.labels.filtered(|key, value| !is_name(value) && is_common(key, value));
    let mut taints: Vec<_> = permanent_taints(&model.taints, settings)
        .filter(|taint| samples.iter().all(|node| node.taints.contains(taint)))
        .collect();
    // If the template was learnt from this same node, a later change to the node was made by hand and is ignored. The
    // exception is a label that an agent has added: one that comes soon, is about topology, or is on several nodes.
    if let Some(known) = earlier.filter(|earlier| earlier.model.as_ref() == Some(&model.name)) {
        let startup_time = group.options.max_startup_time.unwrap_or(settings.max_startup_time.0);
        let is_young = model.created.is_some_and(|created| now.duration_since(created) < startup_time);
        let is_from_an_agent = |key: &Name| is_young || samples.len() > 1 || key.contains("topology");
        labels = known
            .labels
            .overlaid(&labels.filtered(|key, _| known.labels.get(key).is_none() && is_from_an_agent(key)));
        let has_changed = known.shape != group.shape;
        let declared = permanent_taints(&group.declared.taints, settings)
            .filter(|taint| has_changed || known.taints.contains(taint));
        taints.retain(|taint| known.taints.contains(taint) && !group.declared.taints.contains(taint));
        taints.extend(declared);
        if has_changed {
            let is_assumed = |key: &Name| key.starts_with("kubernetes.io/") && labels.get(key).is_some();
            labels = labels.overlaid(&group.declared.labels.filtered(|key, _| !is_assumed(key)));
        }
    }
    let is_static = |pod: &&std::sync::Arc<crate::model::Pod>| {
        pod.is_per_node()
            && pod.is_live()
            && pod.controller.as_ref().is_none_or(|owner| owner.kind != OwnerKind::DaemonSet)
    };
    let declared_drivers =
        || Some(NodeDrivers { limits: group.declared.attach_limits.clone(), ..Default::default() });
    let mut allocatable = allocatable(model, &samples, group, expected);
    let mut capacity = ResourceList::from(&model.capacity);
    allocatable
        .iter()
        .filter(|(name, _)| model.capacity.get(name) == 0)
        .for_each(|(name, quantity)| capacity.set(name.clone(), quantity));
    for (least_capacity, least_allocatable) in possible_sizes(cluster, settings, group, model, &samples) {
        lower(&mut capacity, &least_capacity);
        lower(&mut allocatable, &least_allocatable);
    }
    if group.declared.is_mixed {
        labels = labels.filtered(|key, _| !key.ends_with("/instance-type"));
        for (device, most) in allocatable.clone().iter().filter(|(name, _)| name.is_extended()) {
            let counts = samples.iter().map(|node| node.allocatable.get(device)).filter(|count| *count > 0);
            allocatable.set(device.clone(), counts.min().map_or(most, |least| device.quantity(least)));
        }
    }
    Some(NodeTemplate {
        shape: group.shape.clone(),
        model: Some(model.name.clone()),
        devices: devices::learnt(cluster, settings, group, &samples, expected.map(|it| &*it.devices), now)
            .into(),
        labels,
        name_labels: model
            .labels
            .iter()
            .filter(|(_, value)| is_name(value))
            .map(|(key, _)| key.clone())
            .collect(),
        taints,
        drivers: cluster
            .drivers_of(&model.name)
            .cloned()
            .or_else(|| declared_drivers().filter(|drivers| !drivers.limits.is_empty())),
        static_pods: cluster
            .pods_on(&model.name)
            .filter(is_static)
            .map(|pod| (&pod.demand()).into())
            .collect(),
        zones,
        capacity,
        allocatable,
    })
}

/// The capacity and the allocatable resources of each size that the group's next node could have.
fn possible_sizes(
    cluster: &Cluster,
    settings: &NodeSettings,
    group: &NodeGroup,
    model: &Node,
    samples: &[&Node],
) -> Vec<(Amounts, Amounts)> {
    // The kernel keeps some of the memory that a provider declares.
    let percent_of_declared = |node: &Node| {
        Resource::ALL.map(|resource| {
            let declared = group.declared.capacity.amount(resource).filter(|amount| *amount > 0);
            declared
                .map_or(100, |declared| node.capacity.get(&resource.into()).saturating_mul(100) / declared)
        })
    };
    let is_below_declared = |node: &Node| percent_of_declared(node).iter().any(|percent| *percent < 85);
    let is_above_declared = |node: &Node| percent_of_declared(node).iter().any(|percent| *percent > 105);
    // A smaller node that is older is left over from before the group was changed.
    let current = samples.iter().filter(|node| is_below_declared(model) || !is_below_declared(node));
    let mut sizes: Vec<_> = current.map(|node| (node.capacity.clone(), node.allocatable.clone())).collect();
    if group.declared.is_mixed && samples.iter().all(|node| is_above_declared(node)) {
        let smallest = declared(cluster, settings, group);
        sizes.extend(smallest.map(|template| ((&template.capacity).into(), (&template.allocatable).into())));
    }
    sizes
}

fn lower(list: &mut ResourceList, most: &Amounts) {
    for name in [ResourceName::Cpu, ResourceName::Memory, ResourceName::Pods] {
        if most.get(&name) > 0 {
            list.set(name.clone(), list.get(name.clone()).min(Some(name.quantity(most.get(&name)))));
        }
    }
}

/// A starting node already shows its true size and labels. Whatever it lacks may still come, so nothing is removed.
fn corrected_by_starting_node(expected: &NodeTemplate, node: &Node) -> NodeTemplate {
    let mut template = expected.clone();
    for (known, seen) in
        [(&mut template.capacity, &node.capacity), (&mut template.allocatable, &node.allocatable)]
    {
        seen.iter()
            .filter(|(_, amount)| *amount > 0)
            .for_each(|(name, amount)| known.set(name.clone(), name.quantity(amount)));
    }
    let is_node_specific = |key: &Name, value: &Name| {
        *value == node.name
            || &**key == Node::HOSTNAME
            || expected.zones.iter().any(|zone| zone.get(key).is_some())
    };
    template.labels =
        expected.labels.overlaid(&node.labels.filtered(|key, value| !is_node_specific(key, value)));
    template
}

/// A device comes and goes with its plugin, so its count is taken from all the sample nodes and not from one.
fn allocatable(
    model: &Node,
    samples: &[&Node],
    group: &NodeGroup,
    expected: Option<&NodeTemplate>,
) -> ResourceList {
    let mut list = ResourceList::from(&model.allocatable);
    let devices: BTreeSet<_> = samples
        .iter()
        .flat_map(|node| node.allocatable.iter())
        .map(|(name, _)| name)
        .filter(|name| name.is_extended())
        .collect();
    for device in devices {
        let listing = samples.iter().filter(|node| node.allocatable.lists(device));
        let most = listing.clone().map(|node| node.allocatable.get(device)).max().filter(|most| *most > 0);
        let count = most
            .map(|most| device.quantity(most))
            .or(expected.and_then(|template| template.allocatable.get(device.clone())));
        list.set(device.clone(), count.filter(|_| listing.count() * 2 >= samples.len()));
    }
    for (name, declared) in group.declared.capacity.iter() {
        if !list.get(name.clone()).is_some_and(Quantity::is_positive) {
            list.set(name.clone(), declared);
        }
    }
    list
}

/// Empty for a group that has only ever been seen in one zone.
fn zones(samples: &[&Node], expected: Option<&NodeTemplate>) -> Vec<Labels> {
    let earlier = expected.into_iter().flat_map(|template| &template.zones).cloned();
    let present = samples.iter().map(|node| node.labels.filtered(|key, _| key.contains("zone")));
    let by_zone: BTreeMap<_, _> = earlier
        .chain(present)
        .filter_map(|labels| Some((labels.value(Node::ZONE)?.clone(), labels)))
        .collect();
    if by_zone.len() > 1 { by_zone.into_values().collect() } else { Vec::new() }
}

fn permanent_taints<'a>(all: &'a [Taint], settings: &'a NodeSettings) -> impl Iterator<Item = Taint> + 'a {
    all.iter().filter(|taint| !taints::is_temporary(taint, settings)).cloned()
}
