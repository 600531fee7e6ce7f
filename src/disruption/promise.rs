//! The promise of a place to a pod that has none yet.
//!
//! The scheduler may put each pod on any node that fits it, in any order. So a promise holds only
//! if no choice for the others can break it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    fit,
    model::{Amounts, Name, Node, Pod},
};

pub struct Promise {
    pub pod: Arc<Pod>,
    pub demand: Amounts,
    /// Some or all of the nodes that could take it. With none it is only a rival to others.
    pub rooms: Vec<Room>,
    /// The nodes that it cannot take however much room they have, unless a sibling leaves them.
    pub barred: BTreeSet<Name>,
}

pub struct Room {
    pub node: Arc<Node>,
    /// What was free when the pass began, and what the pod can count on once its predecessor is gone.
    pub vacant: Amounts,
    pub assured: Amounts,
}

/// What the pods that are leaving or being resized will do to each node.
#[derive(Default)]
pub struct Shifts {
    pub freed: BTreeMap<Name, Amounts>,
    pub taken: BTreeMap<Name, Amounts>,
}

impl Promise {
    /// Each rival can spoil one room at most. With as many rivals as rooms, one must hold them all.
    pub fn holds_against<'a>(&self, others: impl Iterator<Item = &'a Self> + Clone, shifts: &Shifts) -> bool {
        let holds = |room: &Room, demand: &Amounts| {
            let mut left = room.assured.clone();
            shifts.taken.get(&room.node.name).into_iter().for_each(|taken| left.subtract(taken));
            left.holds(demand)
        };
        let rooms = || self.rooms.iter().filter(|room| holds(room, &self.demand));
        let outnumbers = |rivals: usize| rooms().nth(rivals).is_some();
        outnumbers(others.clone().count())
            || outnumbers(others.clone().filter(|other| other.is_rival_of(self, shifts)).count())
            || rooms().any(|room| {
                let (mut total, mut is_spoilt) = (self.demand.clone(), false);
                for rival in others.clone().filter(|other| other.could_take(room, self, shifts)) {
                    total.add(&rival.demand);
                    is_spoilt |= self.shuns_company() || rival.shuns_company();
                }
                !is_spoilt && holds(room, &total)
            })
    }

    pub fn is_rival_of(&self, other: &Self, shifts: &Shifts) -> bool {
        other.rooms.iter().any(|room| self.could_take(room, other, shifts))
    }

    pub fn has_room_on(&self, node: &Name) -> bool {
        self.rooms.iter().any(|room| room.node.name == *node)
    }

    /// Whether placing one replica changes the answer for the next on more than one node.
    pub fn has_wide_rules(&self) -> bool {
        let placement = &self.pod.spec.placement;
        let terms = placement.pod_anti_affinity.iter().map(|term| &term.topology_key);
        let mut keys = terms.chain(placement.spreads.iter().map(|spread| &spread.topology_key));
        !placement.pod_affinity.is_empty() || keys.any(|key| &**key != Node::HOSTNAME)
    }

    fn could_take(&self, Room { node, vacant, .. }: &Room, from: &Self, shifts: &Shifts) -> bool {
        let mut at_most = vacant.clone();
        shifts.freed.get(&node.name).into_iter().for_each(|freed| at_most.add(freed));
        at_most.holds(&self.demand)
            && (!self.barred.contains(&node.name) || self.pod.controller == from.pod.controller)
            && fit::exclusions(&self.pod.spec.placement, node).next().is_none()
    }

    fn shuns_company(&self) -> bool {
        let placement = &self.pod.spec.placement;
        !(placement.pod_anti_affinity.is_empty()
            && placement.spreads.is_empty()
            && placement.host_ports.is_empty())
    }
}
