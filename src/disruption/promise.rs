//! The promise of a place to a pod that has none yet.
//!
//! The scheduler may put each pod on any node that fits it, in any order. So a promise holds only
//! if no choice for the others can break it.

use std::sync::Arc;

use crate::{
    fit,
    model::{Amounts, Node, Pod},
};

#[derive(Clone)]
pub struct Promise {
    pub pod: Arc<Pod>,
    pub demand: Amounts,
    /// Some or all of the nodes that could take it, with what is free on each.
    pub rooms: Vec<(Arc<Node>, Amounts)>,
}

impl Promise {
    /// Each rival can spoil one room at most. With as many rivals as rooms, one must hold them all.
    pub fn holds_against<'a>(&self, others: impl Iterator<Item = &'a Self> + Clone) -> bool {
        let rooms = || self.rooms.iter().filter(|(_, free)| free.holds(&self.demand));
        let outnumbers = |rivals: usize| rooms().nth(rivals).is_some();
        outnumbers(others.clone().count())
            || outnumbers(others.clone().filter(|other| other.is_rival_of(self)).count())
            || rooms().any(|room| {
                let (mut total, mut is_spoilt) = (self.demand.clone(), false);
                for rival in others.clone().filter(|other| other.could_take(room)) {
                    total.add(&rival.demand);
                    is_spoilt |= self.shuns_company() || rival.shuns_company();
                }
                !is_spoilt && room.1.holds(&total)
            })
    }

    pub fn is_rival_of(&self, other: &Self) -> bool {
        other.rooms.iter().any(|room| self.could_take(room))
    }

    /// Whether placing one replica changes the answer for the next on more than one node.
    pub fn has_wide_rules(&self) -> bool {
        let placement = &self.pod.spec.placement;
        let terms = placement.pod_anti_affinity.iter().map(|term| &term.topology_key);
        let mut keys = terms.chain(placement.spreads.iter().map(|spread| &spread.topology_key));
        !placement.pod_affinity.is_empty() || keys.any(|key| &**key != Node::HOSTNAME)
    }

    fn could_take(&self, (node, free): &(Arc<Node>, Amounts)) -> bool {
        free.holds(&self.demand) && fit::exclusions(&self.pod.spec.placement, node).next().is_none()
    }

    fn shuns_company(&self) -> bool {
        let placement = &self.pod.spec.placement;
        !(placement.pod_anti_affinity.is_empty()
            && placement.spreads.is_empty()
            && placement.host_ports.is_empty())
    }
}
