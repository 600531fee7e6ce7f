//! Buys the cheapest mix of nodes for all the pending pods of one priority together.
//!
//! The mix depends on the pods and the prices, and not on which nodes are on their way. So the next pass chooses the
//! same mix, finds its nodes coming, and orders nothing. Pods that the mix leaves out go on to `pack`.

use std::{collections::BTreeMap, rc::Rc};

use super::{
    expanders::Expanders,
    pack::{Packer, PodBatch},
    supply::Origin,
};
use crate::{
    capacity::packing::{Axes, Load, Mix, Offer, PodKind, Size},
    fit::HostId,
};

/// The pods that no existing node holds.
struct Demand {
    /// By kind, the index of its batch, and of its class in that batch.
    classes: Vec<(usize, usize)>,
    /// Each kind suits the groups in its best tier.
    to_order: Vec<PodKind>,
    /// Each kind suits all of its candidates, since a node that is on its way is preferred to any order.
    to_place: Vec<PodKind>,
    queue: Vec<usize>,
    /// By supply.
    offers: Vec<Offer>,
}

impl Packer<'_, '_> {
    pub fn buy_cheapest_mix(&mut self, batches: &mut [PodBatch], expanders: &Expanders) {
        let demand = self.demand(batches, expanders);
        for (supply, load) in self.choose_nodes(&demand, expanders) {
            let mut host = None;
            for kind in load.pods {
                let (batch, class) = demand.classes[kind];
                let PodBatch { classes, places, .. } = &mut batches[batch];
                let node_filter = self.projection.node_filter(&classes[class].incoming);
                let fitting = match host {
                    Some(host) => node_filter.fits(host).then_some(host),
                    None => {
                        let may_take =
                            |origin| origin != Origin::ToOrder || self.supplies[supply].room(self.totals) > 0;
                        let mut next_nodes = self.supplies[supply].next_nodes.iter();
                        let next = next_nodes
                            .position(|next| may_take(next.origin) && node_filter.fits_new(&next.host));
                        next.map(|next| self.add_node(supply, next))
                    }
                };
                if let Some(fitting) = fitting {
                    self.place(&mut classes[class], &mut places[class], fitting);
                    host = Some::<HostId>(fitting);
                }
            }
        }
    }

    /// Places the pods that fit a node of the projection, and returns the others.
    fn demand(&mut self, batches: &mut [PodBatch], expanders: &Expanders) -> Demand {
        let mut classes = Vec::new();
        for (batch, PodBatch { classes: members, places, .. }) in batches.iter_mut().enumerate() {
            for (at, class) in members.iter_mut().enumerate().filter(|(_, class)| class.packs_by_size()) {
                while class.waiting() > 0
                    && let Some(host) =
                        self.projection.node_filter(&class.incoming).first_fit(&mut class.search)
                {
                    self.place(class, &mut places[at], host);
                }
                classes.extend((class.waiting() > 0).then_some((batch, at)));
            }
        }
        let class = |(batch, at): (usize, usize)| &batches[batch].classes[at];
        let axes = Axes::of(classes.iter().map(|it| &class(*it).incoming.demand));
        let offers = self.supplies.iter().map(|supply| {
            let (room, allocatable) = supply
                .next()
                .map(|next| (axes.size(&next.free()), axes.size(&next.node.allocatable)))
                .unwrap_or_default();
            let available = supply.unused().saturating_add(supply.room(self.totals));
            Offer { room, allocatable, price: supply.highest_price(), available }
        });
        let mut demand = Demand {
            offers: offers.collect(),
            classes,
            to_order: Vec::new(),
            to_place: Vec::new(),
            queue: Vec::new(),
        };
        let (mut masks, mut queue) = (BTreeMap::<_, [Rc<[bool]>; 2]>::new(), Vec::new());
        for (kind, &(batch, at)) in demand.classes.iter().enumerate() {
            let (class, candidates) = (class((batch, at)), &batches[batch].candidates);
            let waiting = &class.pods[class.placed..];
            let created = waiting.first().and_then(|pod| pod.created);
            let [to_order, to_place] = masks
                .entry((batch, created))
                .or_insert_with(|| {
                    let tier = |at: usize| {
                        (
                            self.opening_unusable_domain.contains(&at),
                            expanders.tier(at, &self.supplies[at], created),
                        )
                    };
                    let best = candidates
                        .iter()
                        .filter(|at| demand.offers[**at].available > 0)
                        .map(|at| tier(*at))
                        .min();
                    let all =
                        || (0..self.supplies.len()).map(|at| (at, candidates.binary_search(&at).is_ok()));
                    [
                        all().map(|(at, suits)| suits && Some(tier(at)) == best).collect(),
                        all().map(|(_, suits)| suits).collect(),
                    ]
                })
                .clone();
            let (size, max_per_node) = (axes.size(&class.incoming.demand), u16::MAX);
            demand.to_order.push(PodKind { size, max_per_node, suits: to_order, is_placeholder: false });
            demand.to_place.push(PodKind { size, max_per_node, suits: to_place, is_placeholder: false });
            queue.extend(waiting.iter().map(|pod| (pod.created, kind)));
        }
        queue.sort_unstable();
        demand.queue = queue.into_iter().map(|(_, kind)| kind).collect();
        demand
    }

    /// Returns each node's supply, with the pods for that node.
    fn choose_nodes(&self, demand: &Demand, expanders: &Expanders) -> Vec<(usize, Load)> {
        let coming: Vec<_> = self.supplies.iter().map(|supply| supply.unused()).collect();
        let all_coming = coming.iter().sum::<u32>() as usize;
        let max_nodes = all_coming.saturating_add(self.totals.room(&Default::default()) as usize);
        let cheapest =
            Mix { kinds: &demand.to_order, offers: &demand.offers, max_nodes }.cheapest(&demand.queue);
        let mut taken = vec![0; coming.len()];
        let mut nodes = self.spread_over_similar_groups(demand, expanders, cheapest, &mut taken);
        let pairs = || taken.iter().zip(&coming);
        if pairs().all(|(taken, coming)| taken <= coming) || all_coming == 0 {
            return nodes;
        }
        // The pods have changed since the last order. Fill the nodes that are on their way, and buy for the rest. The next
        // pass will fill all of those nodes in the same way, so the order is complete only once that works.
        taken = coming;
        for _ in 0..MAX_ROUNDS {
            let with = |available: &dyn Fn(usize, u32) -> u32| -> Vec<_> {
                let offers = demand.offers.iter().enumerate();
                offers
                    .map(|(at, offer)| Offer { available: available(at, offer.available), ..*offer })
                    .collect()
            };
            let (paid, unpaid) =
                (with(&|at, _| taken[at]), with(&|at, available| available.saturating_sub(taken[at])));
            let filled = Mix { kinds: &demand.to_place, offers: &paid, max_nodes }.fill(&demand.queue);
            let mut placed = vec![0_u32; demand.to_place.len()];
            filled.iter().flat_map(|load| &load.pods).for_each(|kind| placed[*kind] += 1);
            let mut rest = demand.queue.clone();
            rest.retain(|kind| placed[*kind].checked_sub(1).map(|left| placed[*kind] = left).is_none());
            let max_nodes = max_nodes.saturating_sub(taken.iter().sum::<u32>() as usize);
            let more = Mix { kinds: &demand.to_order, offers: &unpaid, max_nodes }.cheapest(&rest);
            let is_complete = more.is_empty();
            nodes = filled.into_iter().map(|load| (load.offer, load)).collect();
            nodes.extend(self.spread_over_similar_groups(demand, expanders, more, &mut taken));
            if is_complete {
                break;
            }
        }
        nodes
    }

    /// Gives each load to the smallest of the similar groups that suit its pods. `taken` counts the nodes by supply.
    fn spread_over_similar_groups(
        &self,
        Demand { to_order, offers, .. }: &Demand,
        expanders: &Expanders,
        loads: Vec<Load>,
        taken: &mut [u32],
    ) -> Vec<(usize, Load)> {
        let place = |load: Load| {
            let size: Size = load.pods.iter().map(|kind| to_order[*kind].size).sum();
            let similar = expanders.family(load.offer).filter(|at| {
                taken[*at] < offers[*at].available
                    && offers[*at].room.holds(&size)
                    && load.pods.iter().all(|kind| to_order[*kind].suits[*at])
            });
            let supply = similar.min_by_key(|at| {
                let supply = &self.supplies[*at];
                (taken[*at] >= supply.unused(), supply.size_in_use() + taken[*at], offers[*at].price)
            })?;
            taken[supply] += 1;
            Some((supply, load))
        };
        loads.into_iter().filter_map(place).collect()
    }
}

const MAX_ROUNDS: usize = 4;
