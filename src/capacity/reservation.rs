//! The nodes that could take a pod which has none yet, and whether other such pods can take them all.
//!
//! The scheduler may put each pod on any node that fits it, in any order. So a reservation holds only if no
//! choice for the other pods, its rivals, can break it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    fit,
    model::{Amounts, Name, Node, Pod},
};

pub struct Reservation {
    pub pod: Arc<Pod>,
    pub demand: Amounts,
    /// Some or all of the nodes that could take the pod. A pod with none is only a rival to others.
    pub options: Vec<NodeOption>,
    /// The nodes that more room would not open to the pod, unless a sibling leaves them.
    pub excluded_nodes: BTreeSet<Name>,
}

pub struct NodeOption {
    pub node: Arc<Node>,
    /// What a rival could take when the pass began.
    pub free_at_start: Amounts,
    /// What the pod can count on once its predecessor is gone.
    pub free_without_predecessors: Amounts,
}

/// By node, what terminating pods and resizes are about to free and to take.
#[derive(Default)]
pub struct RoomChanges {
    pub freed: BTreeMap<Name, Amounts>,
    pub taken: BTreeMap<Name, Amounts>,
}

impl Reservation {
    /// Each rival can spoil one node at most. With as many rivals as nodes, one node must hold the pod and every rival.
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
        has_more_options_than(others.clone().count())
            || has_more_options_than(others.clone().filter(|other| other.is_rival_of(self, changes)).count())
            || options().any(|option| {
                let (mut total, mut may_conflict) = (self.demand.clone(), false);
                for rival in others.clone().filter(|other| other.could_take(option, self, changes)) {
                    total.add(&rival.demand);
                    may_conflict |=
                        self.may_conflict_with_neighbours() || rival.may_conflict_with_neighbours();
                }
                !may_conflict && holds(option, &total)
            })
    }

    pub fn is_rival_of(&self, other: &Self, changes: &RoomChanges) -> bool {
        other.options.iter().any(|option| self.could_take(option, other, changes))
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
            && placement.host_ports.is_empty())
    }
}
