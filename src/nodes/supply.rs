//! What one node group can deliver: the shape of a new node, and how many are on their way.

use std::{collections::BTreeSet, iter, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::ScaleUp;
use crate::{
    cluster::Cluster,
    fit::{self, Guest, Host},
    model::{AddableNode, BrokenGroup, Name, Node, NodeGroup, OwnerKind, ResourceList, Taint},
    sizing::Sizer,
};

pub struct Supply<'a> {
    pub group: &'a NodeGroup,
    /// A new member with its DaemonSets' pods on it, if its shape is known.
    pub template: Option<Host>,
    /// The member that the template was copied from.
    pub model: Option<Name>,
    /// Members that have registered but cannot take pods yet.
    pub starting: BTreeSet<Name>,
    /// Members that have been asked for and have not registered.
    pub unregistered: u32,
    ordered: u32,
}

impl<'a> Supply<'a> {
    pub fn new(cluster: &Cluster, sizer: &Sizer, group: &'a NodeGroup, now: Timestamp) -> Self {
        let members: Vec<_> = group.nodes.iter().filter_map(|name| cluster.node(name)).collect();
        let is_young =
            |node: &Node| node.created.is_some_and(|created| now.duration_since(created) < LONGEST_START);
        let starting = members.iter().filter(|node| !has_started(group, node) && is_young(node));
        Self {
            group,
            template: template(group, &members).map(|node| with_daemon_sets(cluster, sizer, node)),
            model: model(group, &members).map(|node| node.name.clone()),
            starting: starting.map(|node| node.name.clone()).collect(),
            unregistered: group.target.saturating_sub(members.len() as u32),
            ordered: 0,
        }
    }

    /// A stand-in for each node on its way, but no more than `most`.
    pub fn upcoming(&self, most: usize) -> impl Iterator<Item = Host> {
        let count = (self.unregistered as usize + self.starting.len()).min(most);
        self.template.iter().flat_map(move |template| iter::repeat_n(template.clone(), count))
    }

    /// How many more nodes the group's maximum allows.
    pub fn room(&self) -> u32 {
        self.group.max.saturating_sub(self.group.target + self.ordered)
    }

    pub fn order(&mut self, nodes: u32) -> ScaleUp {
        let from = self.group.target + self.ordered;
        self.ordered += nodes;
        ScaleUp { group: self.group.id.clone(), from, to: from + nodes, max: self.group.max }
    }

    /// The group's next node, if one is on its way or may be ordered.
    pub fn addable(&self, cluster_room: u32) -> Option<AddableNode> {
        let is_coming = self.room().min(cluster_room) > 0 || self.upcoming(1).next().is_some();
        let template = self.template.as_ref().filter(|_| is_coming)?;
        let mut room = ResourceList::default();
        for (name, allocatable) in template.node.allocatable.iter() {
            room.set(name.clone(), name.quantity(allocatable.saturating_sub(template.taken().get(name))));
        }
        let Node { labels, taints, .. } = Node::clone(&template.node);
        Some(AddableNode { group: self.group.id.clone(), labels, taints, room })
    }

    pub fn lack_of_template(&self) -> BrokenGroup {
        BrokenGroup {
            id: self.group.id.clone(),
            problem: "it has no Ready node to copy and declares no cpu and memory capacity".into(),
        }
    }
}

/// A device plugin advertises its resource some time after the node turns Ready.
fn has_started(group: &NodeGroup, node: &Node) -> bool {
    let mut declared = group.declared.iter().flat_map(|declared| declared.allocatable.iter());
    node.ready
        && !node.taints.iter().any(is_start_up_taint)
        && declared.all(|(resource, amount)| amount == 0 || node.allocatable.get(resource) > 0)
}

/// The newest working member shows what the next will be, reservations and all.
fn model<'a>(group: &NodeGroup, members: &[&'a Arc<Node>]) -> Option<&'a Arc<Node>> {
    members
        .iter()
        .copied()
        .filter(|node| has_started(group, node) && !node.cordoned)
        .max_by_key(|node| node.created)
}

fn template(group: &NodeGroup, members: &[&Arc<Node>]) -> Option<Node> {
    let mut node = model(group, members).map(|node| Node::clone(node)).or_else(|| group.declared.clone())?;
    let declared = group.declared.as_ref().unwrap_or(&node).clone();
    // A taint that only some members have was put there by hand.
    node.taints.retain(|taint| {
        group.declared.iter().any(|it| it.taints.contains(taint))
            || members.iter().all(|it| it.taints.contains(taint))
    });
    node.name = format!("new node of {}", group.id).into();
    let labels =
        declared.labels.iter().chain(node.labels.iter()).map(|(key, value)| (key.clone(), value.clone()));
    node.labels = labels.chain([("kubernetes.io/hostname".into(), node.name.clone())]).collect();
    node.taints.retain(|taint| !is_start_up_taint(taint) && !is_passing_taint(taint));
    Some(node)
}

/// DaemonSets count at the size that admission will give them.
fn with_daemon_sets(cluster: &Cluster, sizer: &Sizer, node: Node) -> Host {
    let mut host = Host::empty(Arc::new(node));
    for daemon_set in cluster.workloads(OwnerKind::DaemonSet) {
        let pod = &daemon_set.template;
        if fit::exclusions(&pod.spec.placement, &host.node).next().is_none() {
            host.add(&Guest::with_spec(pod, sizer.admitted_spec(pod)));
        }
    }
    host
}

fn is_start_up_taint(taint: &Taint) -> bool {
    [
        "node.kubernetes.io/not-ready",
        "node.kubernetes.io/network-unavailable",
        "node.cloudprovider.kubernetes.io/uninitialized",
        "node.cluster.x-k8s.io/uninitialized",
        "startup-taint.cluster-autoscaler.kubernetes.io/",
        "ignore-taint.cluster-autoscaler.kubernetes.io/",
    ]
    .iter()
    .any(|prefix| taint.key.starts_with(prefix))
}

/// A taint that says how one node is doing, and nothing about the next.
fn is_passing_taint(taint: &Taint) -> bool {
    taint.key.starts_with("node.kubernetes.io/")
        || taint.key.starts_with("status-taint.cluster-autoscaler.kubernetes.io/")
        || taint.key.ends_with("ClusterAutoscaler")
}

const LONGEST_START: SignedDuration = SignedDuration::from_mins(15);
