//! The nodes that could take an unscheduled pod, and whether other unscheduled pods could fill them all first.
//!
//! The scheduler may put each pod on any node that fits it, in any order. So a reservation holds only if the pod
//! still has a node wherever the other pods go. A pod that could take one of those nodes is called a rival.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    fit,
    model::{Amounts, Name, Node, Pod, PodFilter, Volume},
};

pub struct Reservation {
    pub pod: Arc<Pod>,
    pub demand: Amounts,
    /// Whether the pod has resource claims, in a cluster with devices that several nodes share.
    pub may_take_shared_devices: bool,
    /// Some or all of the nodes that could take the pod. If the list is empty, the pod matters only as a rival.
    pub options: Vec<NodeOption>,
    /// The nodes that the pod could not use even with more free resources, unless a sibling leaves them.
    pub excluded_nodes: BTreeSet<Name>,
}

pub struct NodeOption {
    pub node: Arc<Node>,
    /// The resources that were free when the pass began, which a rival could take.
    pub free_at_start: Amounts,
    /// The resources that are free for the pod once the pods that it replaces are gone.
    pub free_without_predecessors: Amounts,
}

/// By node, the resources that terminating pods and resizes are about to free and to take.
#[derive(Default)]
pub struct RoomChanges {
    pub freed: BTreeMap<Name, Amounts>,
    pub taken: BTreeMap<Name, Amounts>,
}

impl Reservation {
    /// Whether the pod has a node wherever `others` go. Each rival can fill at most one node, so it is enough to
    /// have more nodes than rivals. Otherwise one node must hold the pod and every rival that could go there.
    pub fn holds_against<'a>(
        &self,
        others: impl Iterator<Item = &'a Self> + Clone,
        changes: &RoomChanges,
    ) -> bool {
        let holds = |option: &NodeOption, demand: &Amounts| {
            let mut left = option.free_without_predecessors.clone();
            changes.taken.get(&option.node.name).into_iter().for_each(|taken| left.subtract(taken));
            left.holds(demand)
        };
        let options = || self.options.iter().filter(|option| holds(option, &self.demand));
        let has_more_options_than = |rivals: usize| options().nth(rivals).is_some();
        // One rival can take a shared device from all of those nodes.
        if self.may_take_shared_devices
            && others.clone().any(|other| other.may_take_shared_devices && other.is_rival_of(self, changes))
        {
            return false;
        }
        has_more_options_than(others.clone().count())
            || has_more_options_than(others.clone().filter(|other| other.is_rival_of(self, changes)).count())
            || options().any(|option| {
                let (mut total, mut may_conflict) = (self.demand.clone(), false);
                for rival in others.clone().filter(|other| other.could_take(option, self, changes)) {
                    total.add(&rival.demand);
                    may_conflict |= self.may_conflict_with_neighbours()
                        || rival.may_conflict_with_neighbours()
                        || [self, rival].iter().all(|it| !it.pod.spec.placement.resource_claims.is_empty());
                }
                !may_conflict && holds(option, &total)
            })
    }

    pub fn is_rival_of(&self, other: &Self, changes: &RoomChanges) -> bool {
        other.options.iter().any(|option| self.could_take(option, other, changes))
    }

    /// Whether pods of which only the selectors and tolerations are known could fill every node that fits this pod.
    pub fn could_lose_its_nodes_to(&self, others: &[Arc<Pod>]) -> bool {
        let is_rival = |other: &&Arc<Pod>| {
            self.options
                .iter()
                .any(|option| fit::exclusions(&other.spec.placement, &option.node).next().is_none())
        };
        others.iter().filter(is_rival).count() >= self.options.len()
            || others.iter().any(|other| other.controller == self.pod.controller)
    }

    pub fn counts_on(&self, node: &Name) -> bool {
        self.options.iter().any(|option| option.node.name == *node)
    }

    /// Whether placing one replica changes the answer for the next replica on more than one node.
    pub fn has_rules_across_nodes(&self) -> bool {
        let placement = &self.pod.spec.placement;
        let terms = placement.pod_anti_affinity.iter().map(|term| &term.topology_key);
        let mut keys = terms.chain(placement.spreads.iter().map(|spread| &spread.topology_key));
        !placement.pod_affinity.is_empty() || keys.any(|key| &**key != Node::HOSTNAME)
    }

    /// Whether the eviction or the scheduling of either pod could rule out nodes for the other, beyond the one node
    /// that it leaves or lands on.
    pub fn depends_on(&self, other: &Self) -> bool {
        let needs_a_new_volume = |pod: &Pod| {
            pod.volumes.iter().any(|it| matches!(it, Volume::Ephemeral(_) | Volume::RecreatedEphemeral(_)))
        };
        has_rule_about(&self.pod, &other.pod)
            || has_rule_about(&other.pod, &self.pod)
            || (needs_a_new_volume(&self.pod) && needs_a_new_volume(&other.pod))
    }

    /// Whether this pod could be scheduled to a node that `other` counts on.
    fn could_take(
        &self,
        NodeOption { node, free_at_start, .. }: &NodeOption,
        other: &Self,
        changes: &RoomChanges,
    ) -> bool {
        let mut at_most = free_at_start.clone();
        changes.freed.get(&node.name).into_iter().for_each(|freed| at_most.add(freed));
        at_most.holds(&self.demand)
            && (!self.excluded_nodes.contains(&node.name) || self.pod.controller == other.pod.controller)
            && fit::exclusions(&self.pod.spec.placement, node).next().is_none()
    }

    fn may_conflict_with_neighbours(&self) -> bool {
        let placement = &self.pod.spec.placement;
        !(placement.pod_anti_affinity.is_empty()
            && placement.spreads.is_empty()
            && placement.host_ports.is_empty()
            && self.pod.volumes.is_empty())
    }
}

/// Whether `pod` has a rule that looks beyond one node, and that may select `other`.
fn has_rule_about(pod: &Pod, other: &Pod) -> bool {
    let placement = &pod.spec.placement;
    let anti_affinity =
        placement.pod_anti_affinity.iter().filter(|term| &*term.topology_key != Node::HOSTNAME);
    let terms = placement.pod_affinity.iter().chain(anti_affinity).map(|term| term.filter(pod));
    terms
        .chain(placement.spreads.iter().map(|spread| spread.filter(pod)))
        .any(|filter| may_select(&filter, other))
}

/// Takes any namespace selector to match.
pub fn may_select(PodFilter { selector, namespaces, namespace_selector }: &PodFilter, pod: &Pod) -> bool {
    selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
        && (namespace_selector.is_some() || namespaces.contains(&pod.key.namespace))
}
