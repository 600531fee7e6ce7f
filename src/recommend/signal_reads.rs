//! Chooses the nodes whose signals are read next. A node's answer has about a megabyte, so a large cluster is read in
//! turns, and only the few nodes on which something is happening are read often.

use std::{collections::BTreeSet, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use crate::{
    cluster::Cluster,
    config::Settings,
    model::{Name, Node, Pod},
};

/// How often the nodes of canaries and of suspect containers are read, unless `recommender.interval` is shorter.
pub const QUICK_INTERVAL: SignedDuration = SignedDuration::from_secs(20);

/// Call this once in each quick interval. The most urgent nodes come first.
pub fn nodes_to_read(cluster: &Cluster, settings: &Settings, now: Timestamp) -> Vec<Arc<Node>> {
    let interval = settings.recommender.interval.seconds() as f64;
    let tick = interval.min(QUICK_INTERVAL.as_secs_f64());
    let signals = |node: &Node| cluster.node_signals(&node.name);
    let mut nodes: Vec<_> = cluster.nodes().filter(|node| !node.unreachable).collect();
    nodes.sort_by_cached_key(|node| signals(node).map(|signals| signals.asked_at));

    let on_trial = nodes_on_trial(cluster);
    let is_urgent = |node: &&&Arc<Node>| {
        let signals = signals(node);
        signals.is_none_or(|signals| signals.failure.is_none())
            && (on_trial.contains(&node.name)
                || signals.is_some_and(|it| it.containers.iter().any(|it| it.is_suspect)))
    };
    let urgent: Vec<_> = nodes.iter().filter(is_urgent).take(MAX_URGENT_NODES).collect();
    let is_due = |node: &&&Arc<Node>| {
        signals(node)
            .is_none_or(|signals| now.duration_since(signals.asked_at).as_secs_f64() >= interval - tick / 2.0)
            && !urgent.iter().any(|other| other.name == node.name)
            && cluster.pods_on(&node.name).any(|pod| needs_signals(cluster, settings, pod))
    };
    let per_interval = FEWEST_NODES_PER_INTERVAL.max(nodes.len() / INTERVALS_PER_ROUND);
    let in_turn = nodes.iter().filter(is_due).take((per_interval as f64 * tick / interval).ceil() as usize);
    urgent.iter().copied().chain(in_turn).map(|node| Arc::clone(node)).collect()
}

/// The nodes of each canary, and of a few pods to compare that canary with.
fn nodes_on_trial(cluster: &Cluster) -> BTreeSet<&Name> {
    let mut nodes = BTreeSet::new();
    for (vpa, operation) in cluster.updates().shrinks().filter(|(_, operation)| operation.is_on_trial()) {
        let pods = cluster.vpa(vpa).into_iter().flat_map(|vpa| cluster.pods_under(vpa));
        let (canary, others): (Vec<_>, Vec<_>) =
            pods.partition(|pod| pod.key.name == operation.target.canary);
        let unshrunk = others.into_iter().filter(|pod| !operation.target.is_shown_by(pod.applied()));
        nodes.extend(
            canary.into_iter().chain(unshrunk.take(SIBLINGS_TO_COMPARE)).filter_map(|pod| pod.node.as_ref()),
        );
    }
    nodes
}

/// Without a limit nothing is throttled or killed, so only a shrink makes such a pod worth reading.
fn needs_signals(cluster: &Cluster, settings: &Settings, pod: &Pod) -> bool {
    let namespace = &pod.key.namespace;
    let has_a_limit = pod.spec.running().any(|container| container.has_a_limit());
    pod.is_live()
        && (has_a_limit || !cluster.updates().vpas.is_empty())
        && settings.namespaces.covers(namespace)
        && cluster.vpas_in(namespace).next().is_some()
        && cluster.vpa_for(pod).is_some_and(|vpa| has_a_limit || cluster.updates().shrink(&vpa.key).is_some())
}

const MAX_URGENT_NODES: usize = 40;
const FEWEST_NODES_PER_INTERVAL: usize = 15;
/// At the default interval, a round must end before its readings of page cache expire, after half an hour.
const INTERVALS_PER_ROUND: usize = 27;
const SIBLINGS_TO_COMPARE: usize = 2;
