//! How far a pod may grow and still fit some node.

use super::{
    Sizer,
    cap::{CapSource, CeilingSource},
    rooms::NodeRoom,
    rules::Bound,
};
use crate::{
    api::Vpa,
    fit,
    model::{Amounts, Name, Node, PerResource, Pod, PodSpec, Resource, ResourceName},
    state::AddableNode,
};

impl Sizer<'_> {
    /// The most that the replacement of an evicted pod may request and still be sure of a node. A template
    /// that has been raised since, and a shrink that has been put back, count for more.
    pub(super) fn reserved_room(
        &self,
        vpa: &Vpa,
        pod: &Pod,
        written: &PodSpec,
    ) -> Option<PerResource<Bound>> {
        let room = self.cluster.updates().reserved_room(&vpa.key, &pod.key.name)?;
        let is_back = self.cluster.pod(&pod.key).is_some_and(|it| it.is_live());
        (!is_back && self.cluster.updates().put_back(&vpa.key).is_none()).then(|| {
            PerResource::from_fn(|resource| {
                let written = written.demand().get(&resource.into());
                let most =
                    room.requests[resource].max(if written > room.written[resource] { written } else { 0 });
                Bound::new(resource.quantity(most), CapSource::ReservedRoom)
            })
        })
    }
    /// The most that the whole pod may request, overhead included, or `None` if nodes do not limit `wanted`. The
    /// result is never below the written size, because plimsoll does not shrink a pod to make it fit.
    pub(super) fn node_ceiling(
        &self,
        pod: &Pod,
        written: &PodSpec,
        wanted: &PodSpec,
    ) -> Option<PerResource<Bound>> {
        let (written, wanted) = (written.demand(), wanted.demand());
        let amount = |amounts: &Amounts, resource: Resource| amounts.get(&resource.into());
        let granted = |room: &Amounts, resource| {
            amount(room, resource).max(amount(&written, resource)).min(amount(&wanted, resource))
        };
        let suffices = |room: &Amounts| {
            Resource::ALL.into_iter().all(|resource| granted(room, resource) == amount(&wanted, resource))
        };
        if suffices(&Amounts::default()) {
            return None;
        }

        let mut best: Option<(_, CeilingSource, Amounts)> = None;
        for (candidate, room) in self.candidate_nodes(pod, &wanted)? {
            // Room to grow is useless on a node that is too small for the pod's other requests.
            let fits_as_written =
                wanted.iter().all(|(name, amount)| amount.min(written.get(name)) <= room.get(name).max(0));
            if fits_as_written && suffices(&room) {
                return None;
            }
            // Prefer the node that grants the largest fraction of its scarcer resource. The fractions are
            // fixed-point.
            let granted_fractions = Resource::ALL.map(|resource| {
                (i128::from(granted(&room, resource)) << 40) / i128::from(amount(&wanted, resource).max(1))
            });
            let score = (
                fits_as_written,
                granted_fractions[0].min(granted_fractions[1]),
                granted_fractions[0] + granted_fractions[1],
            );
            if best.as_ref().is_none_or(|(best, ..)| score > *best) {
                best = Some((score, candidate, room));
            }
        }
        Some(PerResource::from_fn(|resource| {
            let Some((_, candidate, room)) = &best else {
                return Bound::new(resource.quantity(amount(&written, resource)), CapSource::NoNode);
            };
            let source = CapSource::Node {
                source: candidate.clone(),
                room: resource.quantity(amount(room, resource).max(0)),
            };
            Bound::new(resource.quantity(amount(room, resource).max(amount(&written, resource))), source)
        }))
    }

    /// Whether some node, present or addable, is large enough for the pod at this size.
    pub fn has_node_for(&self, pod: &Pod, spec: &PodSpec) -> bool {
        let demand = spec.demand();
        self.candidate_nodes(pod, &demand)
            .is_none_or(|mut candidate_nodes| candidate_nodes.any(|(_, room)| room.holds(&demand)))
    }

    /// The most room for a resource on any node, present or addable, that the pod may run on.
    pub(super) fn largest_room(&self, pod: &Pod, resource: Resource) -> Option<i64> {
        let (name, nodes) = (resource.into(), &self.settings.nodes);
        let is_allowed = |node: &Node| fit::exclusions(&pod.spec.placement, node).next().is_none();
        // `room` already subtracts DaemonSets' pods, so a DaemonSet's pod is held to the node's whole allocatable.
        let rooms = self.rooms.allowing(self.cluster, &pod.spec.placement);
        let existing = rooms.map(|NodeRoom { node, room }| {
            if pod.is_per_node() { &node.allocatable } else { &room }.get(&name)
        });
        let addable =
            self.next_nodes.get_or_init(|| self.addable_nodes().iter().map(AddableNode::as_node).collect());
        let addable = addable.iter().filter(|node| is_allowed(node));
        let from_other_autoscaler = nodes
            .other_autoscaler
            .enabled
            .then(|| resource.amount_down(nodes.other_autoscaler.largest_node[resource]));
        addable
            .map(|node| node.allocatable.get(&name))
            .chain(existing)
            .chain(from_other_autoscaler)
            .max()
            .filter(|room| *room > 0)
    }

    fn addable_nodes(&self) -> &[AddableNode] {
        if self.settings.nodes.has_provider() { &self.cluster.state().addable_nodes } else { &[] }
    }

    /// The nodes, present or addable, that the pod may run on, each with its room. `None` if node sizes do not
    /// limit this pod.
    fn candidate_nodes<'a>(
        &'a self,
        pod: &'a Pod,
        wanted: &Amounts,
    ) -> Option<Box<dyn Iterator<Item = (CeilingSource, Amounts)> + 'a>> {
        let (cluster, nodes) = (self.cluster, &self.settings.nodes);
        if let Some(name) = self.tied_node(pod) {
            let free = cluster.node(name).map(|node| self.room_on_own_node(pod, node));
            return Some(Box::new(free.into_iter().map(|room| (CeilingSource::OwnNode(name.clone()), room))));
        }
        // This is a DaemonSet's template. It gets no ceiling, because the room on nodes is measured after
        // DaemonSets have been sized.
        if pod.is_per_node() {
            return None;
        }

        let addable = self.addable_nodes();
        let from_other_autoscaler = nodes.other_autoscaler.enabled.then(|| {
            let mut room = Amounts::default();
            for (name, amount) in
                wanted.iter().filter(|(name, _)| !matches!(name, ResourceName::Cpu | ResourceName::Memory))
            {
                room.add_amount(name, amount);
            }
            for resource in Resource::ALL {
                room.add_amount(
                    &resource.into(),
                    resource.amount_down(nodes.other_autoscaler.largest_node[resource]),
                );
            }
            (CeilingSource::OtherAutoscaler, room)
        });
        // Without any node, as when `plan` reads only manifests, there is no size to compare with.
        if cluster.nodes().len() == 0 && addable.is_empty() && from_other_autoscaler.is_none() {
            return None;
        }

        let is_allowed = |node: &Node| fit::exclusions(&pod.spec.placement, node).next().is_none();
        let existing = self.rooms.allowing(cluster, &pod.spec.placement);
        let existing = existing.map(|NodeRoom { node, room }| (CeilingSource::Node(node.name.clone()), room));
        let addable =
            addable.iter().map(|next| (next, next.as_node())).filter(move |(_, node)| is_allowed(node));
        let addable =
            addable.map(|(next, node)| (CeilingSource::Group(next.group.clone()), node.allocatable));
        Some(Box::new(from_other_autoscaler.into_iter().chain(existing).chain(addable)))
    }

    /// The only node that the pod can run on, if it is tied to one. A running pod always has a `nodeName`, so only
    /// its template shows whether the author wrote one.
    pub fn tied_node<'a>(&'a self, pod: &'a Pod) -> Option<&'a Name> {
        if self.stays_on_node {
            return pod.node.as_ref();
        }
        let template = pod
            .controller
            .as_ref()
            .and_then(|owner| self.cluster.workload(owner))
            .map(|workload| &workload.template);
        let written = if self.is_cached(pod) { template } else { Some(pod) };
        pod.spec.placement.only_node().or(written.and_then(|written| written.node.as_ref()))
    }

    fn room_on_own_node(&self, pod: &Pod, node: &Node) -> Amounts {
        let is_sibling = |other: &Pod| other.controller == pod.controller;
        let mut room = self
            .free_room(node, |other| other.key != pod.key && !(other.is_terminating() && is_sibling(other)));
        // A DaemonSet that surges runs two pods on the node during a rollout.
        let workload = pod.controller.as_ref().and_then(|owner| self.cluster.workload(owner));
        if pod.is_per_node() && workload.is_some_and(|workload| workload.surge > 0) {
            let for_both = self.free_room(node, |other| !is_sibling(other));
            for name in Resource::ALL.map(ResourceName::from) {
                room.add_amount(&name, (for_both.get(&name) / 2).saturating_sub(room.get(&name)).min(0));
            }
        }
        room
    }

    /// The node's allocatable minus the pods that `counts` selects.
    fn free_room(&self, node: &Node, counts: impl Fn(&Pod) -> bool) -> Amounts {
        let mut room = node.allocatable.clone();
        self.cluster
            .pods_on(&node.name)
            .filter(|pod| counts(pod))
            .for_each(|pod| room.subtract(&pod.demand()));
        room
    }
}
