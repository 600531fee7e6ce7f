//! Whether a pod can run on a node, answered as kube-scheduler's filters would, with every
//! obstacle rather than the first.
//!
//! The filters here look at one node at a time. A pod whose
//! [`unmodelled`](crate::model::Placement::unmodelled) list is not empty has further rules, and
//! callers must not promise it a place.

mod obstacle;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

pub use obstacle::Obstacle;

use crate::{
    cluster::Cluster,
    model::{Amounts, HostPort, Node, Owner, Placement, Pod, PodSpec, Taint, TaintEffect},
};

/// A pod that is looking for a place, with its demand worked out once.
#[derive(Clone)]
pub struct Guest {
    pub spec: Arc<PodSpec>,
    pub demand: Amounts,
    controller: Option<Arc<Owner>>,
}

impl Guest {
    pub fn new(pod: &Pod) -> Self {
        Self::with_spec(pod, pod.spec.clone())
    }

    /// The pod as it would be with another spec.
    pub fn with_spec(pod: &Pod, spec: Arc<PodSpec>) -> Self {
        Self { demand: spec.demand(), spec, controller: pod.controller.clone() }
    }
}

/// A node, and what the pods on it have taken. Asking and committing are separate steps.
#[derive(Clone)]
pub struct Host {
    pub node: Arc<Node>,
    taken: Amounts,
    ports: Vec<(HostPort, Option<Arc<Owner>>)>,
}

impl Host {
    pub fn empty(node: Arc<Node>) -> Self {
        Self { node, taken: Amounts::default(), ports: Vec::new() }
    }

    pub fn occupied(cluster: &Cluster, node: &Arc<Node>) -> Self {
        let mut host = Self::empty(node.clone());
        cluster.pods_on(&node.name).for_each(|pod| host.add(&Guest::new(pod)));
        host
    }

    pub fn add(&mut self, guest: &Guest) {
        self.taken.add(&guest.demand);
        self.ports.extend(
            guest.spec.placement.host_ports.iter().map(|port| (port.clone(), guest.controller.clone())),
        );
    }

    pub fn remove(&mut self, guest: &Guest) {
        self.taken.subtract(&guest.demand);
        self.ports.retain(|(port, _)| !guest.spec.placement.host_ports.contains(port));
    }

    pub fn taken(&self) -> &Amounts {
        &self.taken
    }

    pub fn fits(&self, guest: &Guest) -> bool {
        self.obstacles(guest).next().is_none()
    }

    pub fn obstacles<'a>(&'a self, guest: &'a Guest) -> impl Iterator<Item = Obstacle> + 'a {
        let placement = &guest.spec.placement;
        let ports = placement.host_ports.iter().filter_map(|wanted| {
            let (_, holder) = self.ports.iter().find(|(held, _)| held.conflicts_with(wanted))?;
            Some(Obstacle::HostPort { port: wanted.clone(), holder: holder.clone() })
        });
        let shortfalls = guest.demand.iter().filter_map(|(resource, wanted)| {
            let (allocatable, taken) = (self.node.allocatable.get(resource), self.taken.get(resource));
            // A request of zero passes even on an overcommitted node.
            (wanted > 0 && wanted > allocatable.saturating_sub(taken)).then(|| Obstacle::Insufficient {
                resource: resource.clone(),
                wanted,
                allocatable,
                taken,
            })
        });
        exclusions(placement, &self.node).chain(ports).chain(shortfalls)
    }
}

/// What keeps a pod off a node however empty the node is.
pub fn exclusions<'a>(placement: &'a Placement, node: &'a Node) -> impl Iterator<Item = Obstacle> + 'a {
    static CORDON: LazyLock<Taint> = LazyLock::new(|| Taint {
        key: "node.kubernetes.io/unschedulable".into(),
        value: "".into(),
        effect: TaintEffect::NoSchedule,
    });
    let cordon = (node.cordoned && !placement.tolerates(&CORDON)).then_some(Obstacle::Cordoned);
    let taints = node.taints.iter().filter(|taint| taint.effect != TaintEffect::PreferNoSchedule);
    let taints = taints.filter(|taint| !placement.tolerates(taint)).cloned().map(Obstacle::Taint);
    let labels = placement.node_selector.iter().filter(|(key, value)| node.labels.get(key) != Some(value));
    let labels = labels.map(|(key, value)| Obstacle::NodeSelector { key: key.clone(), value: value.clone() });
    let terms = placement.node_terms.iter().filter(|terms| !terms.iter().any(|term| term.matches(node)));
    cordon.into_iter().chain(taints).chain(labels).chain(terms.cloned().map(Obstacle::NodeAffinity))
}
