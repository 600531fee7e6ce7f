//! Learns from a node that was ordered for a pod and cannot take that pod.
//!
//! The template keeps only what all of a group's nodes have in common, and forgets a node once the node is removed.
//! Without a correction, such a group would be grown again and again for the same pod.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{is_idle, members::GroupMembers, taints};
use crate::{
    cluster::Cluster,
    config::NodeSettings,
    fit,
    model::{Amounts, Name, Node, Pod, ResourceName},
    state::{Correction, GroupRecord, NodeTemplate},
};

/// Returns a new correction, if a recently ordered node has failed a pending pod that fits `expected`.
pub fn find(
    cluster: &Cluster,
    settings: &NodeSettings,
    record: &GroupRecord,
    members: &GroupMembers,
    expected: &NodeTemplate,
    now: Timestamp,
) -> Option<Correction> {
    let order = record.own_order.or(record.order)?;
    let node = members.newest_started(settings)?;
    let created = node.created.filter(|created| created.as_second() >= order.opened.as_second())?;
    let is_known =
        record.correction.as_ref().is_some_and(|known| known.node == node.name && !known.is_confirmed);
    if is_known || now.duration_since(order.raised) > MAX_ORDER_AGE {
        return None;
    }
    let promised = promised_node(expected, node);
    let mut per_node_demand = Amounts::default();
    cluster.per_node_pods_on(&node.name).for_each(|pod| per_node_demand.add(&pod.demand()));
    let is_unused = is_idle(cluster, node);
    let pending = cluster.pods_needing_nodes().filter(|pod| is_unused || pod.created <= node.created);
    let mut correction = Correction { node: node.name.clone(), created, ..Correction::default() };
    let has_failed_a_pod = pending.filter(|pod| !pod.is_per_node()).any(|pod| {
        let mut demand = pod.demand();
        demand.add(&per_node_demand);
        fit::exclusions(&pod.spec.placement, &promised).next().is_none()
            && promised.allocatable.holds(&demand)
            && note_differences(&mut correction, pod, &demand, &promised, node, settings)
    });
    // If earlier nodes did match the template, one node that differs may only be faulty.
    correction.is_confirmed = expected.model.is_none() || record.correction.is_some();
    has_failed_a_pod.then_some(correction)
}

/// The node that the template promised, with the name and the zone of the node that came.
fn promised_node(template: &NodeTemplate, real: &Node) -> Node {
    let is_nodes_own = |key: &Name, _: &Name| {
        &**key == Node::HOSTNAME
            || template.name_labels.contains(key)
            || (key.contains("zone") && template.labels.get(key).is_none())
    };
    Node {
        name: real.name.clone(),
        labels: template.labels.overlaid(&real.labels.filtered(is_nodes_own)),
        taints: template.taints.clone(),
        allocatable: (&template.allocatable).into(),
        ..Node::default()
    }
}

/// Adds to `correction` the differences that keep this pod off the real node. Returns whether there are any.
fn note_differences(
    correction: &mut Correction,
    pod: &Pod,
    demand: &Amounts,
    promised: &Node,
    real: &Node,
    settings: &NodeSettings,
) -> bool {
    let placement = &pod.spec.placement;
    let lasting = placement.untolerated_taints(real).filter(|taint| !taints::is_temporary(taint, settings));
    correction.taints.extend(lasting.cloned());
    if !placement.selects(real) {
        let keys = promised.labels.iter().chain(real.labels.iter()).map(|(key, _)| key);
        let differing =
            keys.filter(|key| !key.contains("zone") && promised.labels.get(key) != real.labels.get(key));
        let labels = differing.map(|key| (key.clone(), real.labels.value(key).cloned()));
        let matters = |label: &(Name, Option<Name>)| {
            let only_this = Correction { labels: BTreeMap::from([label.clone()]), ..Correction::default() };
            !placement
                .selects(&Node { labels: only_this.corrected_labels(&promised.labels), ..promised.clone() })
        };
        correction.labels.extend(labels.filter(matters));
    }
    for (name, _) in demand.iter().filter(|(name, wanted)| *wanted > real.allocatable.get(name)) {
        correction.allocatable.set(name.clone(), name.quantity(real.allocatable.get(name)));
    }
    !correction.is_empty()
}

/// Drops each part of a correction that the same node or a newer one contradicts, and then the correction itself if
/// nothing is left.
pub fn without_contradictions(mut correction: Correction, newest: Option<&Node>) -> Option<Correction> {
    if let Some(node) = newest.filter(|node| node.created >= Some(correction.created)) {
        correction.taints.retain(|taint| node.taints.contains(taint));
        correction.labels.retain(|key, value| node.labels.value(key) == value.as_ref());
        // Machines of one type differ a little in memory.
        let has_more = |name: &ResourceName, amount: i64| {
            node.allocatable.get(name) > amount.saturating_add(amount / 20)
        };
        for (name, quantity) in correction.allocatable.clone().iter() {
            correction
                .allocatable
                .set(name.clone(), Some(quantity).filter(|_| !has_more(name, name.amount(quantity))));
        }
    }
    (!correction.is_empty()).then_some(correction)
}

/// After this long, a node is no longer compared with the template that it was ordered for.
const MAX_ORDER_AGE: SignedDuration = SignedDuration::from_hours(1);
