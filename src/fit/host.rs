//! One node with its pods, and the filters that look only at that node.

use std::sync::Arc;

use super::{IncomingPod, Obstacle, claims::Attachment};
use crate::model::{Amounts, HostPort, Name, Node, NodeDevices, NodeDrivers, Owner, Placement, Pod};

#[derive(Clone)]
pub struct Host {
    pub node: Arc<Node>,
    pub(super) is_closed: bool,
    pub(super) drivers: Option<Arc<NodeDrivers>>,
    /// The devices that a new node has yet to publish.
    pub(super) expected_devices: Option<Arc<NodeDevices>>,
    /// The driver and the name of each expected device that a DaemonSet's pod will take.
    pub(super) devices_set_aside: Vec<(Name, Name)>,
    pub(super) pods: Vec<Arc<Pod>>,
    taken: Amounts,
    /// The host ports in use, each with the controller of the pod that holds it.
    ports: Vec<(HostPort, Option<Arc<Owner>>)>,
    /// The volumes of the host's pods. A volume is listed once for each pod that uses it.
    pub(super) attached: Vec<Attachment>,
    /// The volumes of the node's VolumeAttachment objects, which can outlast their pods.
    pub(super) volume_attachments: Vec<Attachment>,
}

impl Host {
    pub fn new(node: Arc<Node>, drivers: Option<NodeDrivers>) -> Self {
        Self {
            node,
            is_closed: false,
            drivers: drivers.map(Arc::new),
            expected_devices: None,
            devices_set_aside: Vec::new(),
            pods: Vec::new(),
            taken: Amounts::default(),
            ports: Vec::new(),
            attached: Vec::new(),
            volume_attachments: Vec::new(),
        }
    }

    pub fn expect_devices(&mut self, devices: &Arc<NodeDevices>) {
        self.expected_devices = (!devices.is_empty()).then(|| devices.clone());
    }

    /// The node's capacity, with the count of each driver's expected devices.
    pub fn capacity_with_devices(&self) -> Amounts {
        let mut capacity = self.node.capacity.clone();
        self.expected_devices
            .iter()
            .flat_map(|it| it.counts())
            .for_each(|(name, count)| capacity.add_amount(&name, count));
        capacity
    }

    /// The room on a new node for a packing by size, in which its expected devices count as one resource.
    pub fn free_with_devices(&self) -> Amounts {
        let mut free = self.free();
        if let Some(devices) = &self.expected_devices {
            let count: i64 = devices.counts().map(|(_, count)| count).sum();
            free.add_amount(&super::any_device(), count - self.devices_set_aside.len() as i64);
        }
        free
    }

    /// A copy of the host with the same pods on another node.
    pub fn moved_to(&self, node: Node) -> Self {
        Self { node: Arc::new(node), ..self.clone() }
    }

    pub fn add(&mut self, incoming: &IncomingPod) {
        let pod = &incoming.pod;
        self.taken.add(&incoming.demand);
        self.ports
            .extend(pod.spec.placement.host_ports.iter().map(|port| (port.clone(), pod.controller.clone())));
        self.attached.extend(incoming.volume_needs.attachments.iter().cloned());
        self.pods.push(pod.clone());
    }

    /// Returns whether the pod was on this host.
    pub(super) fn remove(&mut self, incoming: &IncomingPod) -> bool {
        fn remove_one<T>(list: &mut Vec<T>, matches: impl FnMut(&T) -> bool) -> bool {
            list.iter().position(matches).map(|at| list.swap_remove(at)).is_some()
        }
        if !remove_one(&mut self.pods, |pod| Arc::ptr_eq(pod, &incoming.pod)) {
            return false;
        }
        self.taken.subtract(&incoming.demand);
        for port in &incoming.pod.spec.placement.host_ports {
            remove_one(&mut self.ports, |(held, _)| held == port);
        }
        for attachment in &incoming.volume_needs.attachments {
            remove_one(&mut self.attached, |other| other == attachment);
            // A pod that was only tried on this node does not take an existing VolumeAttachment with it.
            if incoming.pod.node.as_ref() == Some(&self.node.name) {
                remove_one(&mut self.volume_attachments, |other| other == attachment);
            }
        }
        true
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// The total that the host's pods request.
    pub fn taken(&self) -> &Amounts {
        &self.taken
    }

    pub fn free(&self) -> Amounts {
        let mut free = Amounts::default();
        for (name, amount) in self.node.allocatable.iter() {
            free.add_amount(name, amount.saturating_sub(self.taken.get(name)).max(0));
        }
        free
    }

    pub fn pods(&self) -> &[Arc<Pod>] {
        &self.pods
    }

    /// Checks resources first, because most hosts fail that check and it is the cheapest.
    pub(super) fn admits(&self, incoming: &IncomingPod) -> bool {
        self.shortfalls(incoming).next().is_none() && self.obstacles(incoming).next().is_none()
    }

    pub(super) fn obstacles<'a>(&'a self, incoming: &'a IncomingPod) -> impl Iterator<Item = Obstacle> + 'a {
        let placement = &incoming.pod.spec.placement;
        exclusions(placement, &self.node)
            .chain(self.port_conflicts(placement))
            .chain(self.shortfalls(incoming))
    }

    fn port_conflicts<'a>(&'a self, placement: &'a Placement) -> impl Iterator<Item = Obstacle> + 'a {
        placement.host_ports.iter().filter_map(|wanted| {
            let (_, holder) = self.ports.iter().find(|(held, _)| held.conflicts_with(wanted))?;
            Some(Obstacle::HostPort { port: wanted.clone(), holder: holder.clone() })
        })
    }

    fn shortfalls<'a>(&'a self, incoming: &'a IncomingPod) -> impl Iterator<Item = Obstacle> + 'a {
        incoming.demand.iter().filter_map(|(resource, wanted)| {
            let (allocatable, taken) = (self.node.allocatable.get(resource), self.taken.get(resource));
            // A request of zero passes even on an overcommitted node.
            (wanted > 0 && wanted > allocatable.saturating_sub(taken)).then(|| Obstacle::Insufficient {
                resource: resource.clone(),
                wanted,
                allocatable,
                taken,
            })
        })
    }
}

/// The obstacles that apply even if the node is empty: a cordon, taints, the node selector and node affinity.
pub fn exclusions<'a>(placement: &'a Placement, node: &'a Node) -> impl Iterator<Item = Obstacle> + 'a {
    let cordon = (node.cordoned && !placement.tolerates_cordon()).then_some(Obstacle::Cordoned);
    let taints = placement.untolerated_taints(node).cloned().map(Obstacle::Taint);
    let labels = placement.node_selector.iter().filter(|(key, value)| node.labels.value(key) != Some(value));
    let labels = labels.map(|(key, value)| Obstacle::NodeSelector { key: key.clone(), value: value.clone() });
    let terms = placement.node_terms.iter().filter(|terms| !terms.iter().any(|term| term.matches(node)));
    cordon.into_iter().chain(taints).chain(labels).chain(terms.cloned().map(Obstacle::NodeAffinity))
}

/// The part of a placement that [`exclusions`] reads. Pods that agree on this part can share the result.
pub fn exclusion_rules(placement: &Placement) -> Placement {
    let Placement { node_selector, node_terms, tolerations, .. } = placement;
    let (node_selector, node_terms, tolerations) =
        (node_selector.clone(), node_terms.clone(), tolerations.clone());
    Placement { node_selector, node_terms, tolerations, ..Placement::default() }
}
