//! Learns from a node that was ordered for a pod and cannot take that pod.
//!
//! The template keeps only what all of a group's nodes have in common, and forgets a node once the node is removed.
//! Without a correction, such a group would be grown again and again for the same pod.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{is_idle, members::GroupMembers, taints};
use crate::{
    cluster::Cluster,
    config::NodeSettings,
    fit::{self, Host, IncomingPod, Storage},
    model::{Amounts, Labels, Name, Node, ResourceName},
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
    let skipped_zone = skipped_zone(expected, members, node);
    let (promised, storage) = (promised_node(expected, skipped_zone, node), Storage::new(cluster));
    let mut per_node_demand = Amounts::default();
    cluster.per_node_pods_on(&node.name).for_each(|pod| per_node_demand.add(&pod.demand()));
    let is_unused = is_idle(cluster, node);
    let pending = cluster.pods_needing_nodes().filter(|pod| is_unused || pod.created <= node.created);
    let mut correction = Correction { node: node.name.clone(), created, ..Correction::default() };
    let has_failed_a_pod = pending.filter(|pod| !pod.is_per_node()).any(|pod| {
        let mut incoming = IncomingPod::new(cluster, pod.clone());
        incoming.demand.add(&per_node_demand);
        let suits = |node: &Node| {
            let host = || Host::new(Arc::new(node.clone()), expected.drivers.clone());
            pod.spec.placement.selects(node)
                && (pod.volumes.is_empty() || storage.obstacles(&incoming, &host()).is_empty())
        };
        let was_promised = fit::exclusions(&pod.spec.placement, &promised).next().is_none()
            && promised.allocatable.holds(&incoming.demand)
            && suits(&promised);
        if was_promised {
            correction.labels.extend(label_differences(&promised, node, suits));
            note_taints_and_size(&mut correction, &incoming, node, settings);
        }
        !correction.is_empty()
    });
    // If earlier nodes did match the template, one node that differs may only be faulty.
    correction.is_confirmed =
        expected.model.is_none() || record.correction.is_some() || skipped_zone.is_some();
    has_failed_a_pod.then_some(correction)
}

/// The group's emptiest zone, if the node went to a zone that already had more nodes.
fn skipped_zone<'a>(template: &'a NodeTemplate, members: &GroupMembers, node: &Node) -> Option<&'a Labels> {
    let count = |zone: &Labels| {
        members.all().filter(|member| member.node.labels.get(Node::ZONE) == zone.get(Node::ZONE)).count()
    };
    let emptiest = template.zones.iter().min_by_key(|zone| count(zone))?;
    (members.upcoming() == 0 && count(&node.labels) > count(emptiest) + 1).then_some(emptiest)
}

/// The node that the template promised. It has the name of the node that came, and also its zone unless the template
/// promised another.
fn promised_node(template: &NodeTemplate, zone: Option<&Labels>, real: &Node) -> Node {
    let is_nodes_own = |key: &Name, _: &Name| {
        &**key == Node::HOSTNAME
            || template.name_labels.contains(key)
            || (key.contains("zone") && template.labels.get(key).is_none())
    };
    Node {
        name: real.name.clone(),
        labels: (template.labels.overlaid(&real.labels.filtered(is_nodes_own)))
            .overlaid(&zone.cloned().unwrap_or_default()),
        taints: template.taints.clone(),
        allocatable: (&template.allocatable).into(),
        ..Node::default()
    }
}

/// The real node's labels that keep a pod off that node. `suits` says whether a node's labels suit the pod and its
/// volumes.
fn label_differences(
    promised: &Node,
    real: &Node,
    suits: impl Fn(&Node) -> bool,
) -> BTreeMap<Name, Option<Name>> {
    if suits(&Node { labels: real.labels.clone(), ..promised.clone() }) {
        return BTreeMap::new();
    }
    let keys = promised.labels.iter().chain(real.labels.iter()).map(|(key, _)| key);
    let differing = keys.filter(|key| promised.labels.get(key) != real.labels.get(key));
    let matters_alone = |label: &(Name, Option<Name>)| {
        let only_this = Correction { labels: BTreeMap::from([label.clone()]), ..Correction::default() };
        !suits(&Node { labels: only_this.corrected_labels(&promised.labels), ..promised.clone() })
    };
    let (decisive, mut others): (BTreeMap<_, _>, BTreeMap<_, _>) =
        differing.map(|key| (key.clone(), real.labels.value(key).cloned())).partition(matters_alone);
    // A pod with several affinity terms is kept off only by several labels together.
    others.retain(|key, _| promised.labels.get(key).is_some());
    if decisive.is_empty() { others } else { decisive }
}

fn note_taints_and_size(
    correction: &mut Correction,
    incoming: &IncomingPod,
    real: &Node,
    settings: &NodeSettings,
) {
    let untolerated = incoming.pod.spec.placement.untolerated_taints(real);
    correction.taints.extend(untolerated.filter(|taint| !taints::is_temporary(taint, settings)).cloned());
    for (name, _) in incoming.demand.iter().filter(|(name, wanted)| *wanted > real.allocatable.get(name)) {
        correction.allocatable.set(name.clone(), name.quantity(real.allocatable.get(name)));
    }
}

/// A cloud skips a zone that has run out of machines, and that passes. So a group that spans zones gets another try.
pub fn forget_old_zone(
    correction: &mut Correction,
    zones: &[Labels],
    settings: &NodeSettings,
    now: Timestamp,
) {
    if now.duration_since(correction.created) >= settings.backoff.reset_after.0 {
        correction.labels.retain(|key, _| zones.iter().all(|zone| zone.get(key).is_none()));
    }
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
