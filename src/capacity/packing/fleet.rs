//! Running nodes with their pods, and what a drain would do to them.

use std::{cmp::Reverse, rc::Rc};

use super::{
    Mix, Offer, PodKind, Size, Swap,
    scheduler::{Bin, schedule},
};
use crate::model::Price;

#[derive(Clone)]
pub struct Fleet {
    pub kinds: Vec<PodKind>,
    pub offers: Vec<Offer>,
    pub nodes: Vec<FleetNode>,
    /// By group, how many nodes may go. A group that has an offer has that offer's index.
    pub removable: Vec<u32>,
}

#[derive(Clone)]
pub struct FleetNode {
    pub bin: Bin,
    /// What removing the node saves.
    pub price: Price,
    pub group: usize,
    /// The kind of each pod that a drain would move, in the order of eviction.
    pub pods: Vec<usize>,
    pub may_go: bool,
}

impl Fleet {
    pub fn price(&self) -> Price {
        self.nodes.iter().map(|node| node.price).sum()
    }

    /// Adds a kind that suits other columns than this kind, and returns its index.
    pub fn copy_kind(&mut self, kind: usize, suits: Rc<[bool]>) -> usize {
        self.kinds.push(PodKind { suits, ..self.kinds[kind].clone() });
        self.nodes.iter_mut().for_each(|node| node.bin.counts.push(node.bin.counts[kind]));
        self.kinds.len() - 1
    }

    /// Takes pods off the nodes that they have outgrown, and returns their kinds.
    pub fn take_excess_pods(&mut self) -> Vec<usize> {
        let mut taken = Vec::new();
        for FleetNode { bin, pods, .. } in &mut self.nodes {
            while bin.free.0[..2].iter().any(|free| *free < 0) && !pods.is_empty() {
                let kind = pods.remove(0);
                (bin.free, bin.counts[kind]) =
                    (bin.free + self.kinds[kind].size, bin.counts[kind].saturating_sub(1));
                taken.push(kind);
            }
        }
        taken
    }

    /// Schedules more pods, and buys nodes for those that find no room. Returns the pods that no available node holds.
    pub fn add_pods(&mut self, mut pods: Vec<usize>) -> Vec<usize> {
        pods.sort_by_key(|kind| self.kinds[*kind].is_placeholder);
        let mut bins: Vec<_> = self.nodes.iter().map(|node| node.bin.clone()).collect();
        let mut pending = Vec::new();
        for (kind, bin) in schedule(&mut bins, &self.kinds, pods).collect::<Vec<_>>() {
            match bin {
                Some(at) => self.place(at, kind),
                None => pending.push(kind),
            }
        }
        let mix = Mix { kinds: &self.kinds, offers: &self.offers, max_nodes: usize::MAX };
        for load in mix.cheapest(&pending) {
            self.buy(load.offer);
            for kind in load.pods {
                self.place(self.nodes.len() - 1, kind);
                pending.iter().rposition(|other| *other == kind).map(|at| pending.swap_remove(at));
            }
        }
        pending
    }

    pub fn apply(&mut self, Swap { removed, bought }: &Swap) {
        let pods: Vec<_> = removed.iter().flat_map(|node| self.nodes[*node].pods.clone()).collect();
        for FleetNode { group, .. } in removed.iter().map(|node| &self.nodes[*node]) {
            self.removable[*group] -= 1;
            if let Some(offer) = self.offers.get_mut(*group).filter(|offer| offer.available > 0) {
                offer.available = offer.available.saturating_add(1);
            }
        }
        let mut index = 0..;
        self.nodes.retain(|_| index.next().is_some_and(|at| !removed.contains(&at)));
        bought.iter().for_each(|offer| self.buy(*offer));
        self.add_pods(pods);
    }

    /// What the node's pods take.
    pub(super) fn load(&self, node: usize) -> Size {
        self.nodes[node].pods.iter().map(|kind| self.kinds[*kind].size).sum()
    }

    fn buy(&mut self, offer: usize) {
        let (bin, price) = (Bin::bought(&self.offers, offer, self.kinds.len()), self.offers[offer].price);
        self.offers[offer].available -= 1;
        self.removable[offer] = self.removable[offer].saturating_add(1);
        self.nodes.push(FleetNode { bin, price, group: offer, pods: Vec::new(), may_go: true });
    }

    pub fn place(&mut self, node: usize, kind: usize) {
        let FleetNode { bin, pods, .. } = &mut self.nodes[node];
        bin.add(&self.kinds, kind);
        pods.push(kind);
        pods.sort_by_key(|kind| Reverse(self.kinds[*kind].size.weight()));
    }
}
