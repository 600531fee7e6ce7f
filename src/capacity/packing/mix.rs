//! Chooses the cheapest mix of new nodes for a set of pods.
//!
//! Nodes are chosen one at a time. Each offer is filled, beginning with the pod that is hardest to place, and the offer
//! that holds the most for its price wins. The scheduler will not follow that packing, so a small order also compares a
//! few mixes by their `expected_price`.

use std::{cmp::Reverse, collections::BTreeSet, rc::Rc};

use super::{Offer, PodKind, Size, bound::FractionalPrice};

pub struct Mix<'a> {
    pub kinds: &'a [PodKind],
    pub offers: &'a [Offer],
    /// The most nodes of all offers together.
    pub max_nodes: usize,
}

/// One node, with the kind of each pod on it.
#[derive(Clone)]
pub struct Load {
    pub offer: usize,
    pub pods: Vec<usize>,
}

/// A packing that is being built.
#[derive(Clone)]
struct Packing {
    loads: Vec<Load>,
    /// By kind, how many pods are not placed.
    counts: Vec<u32>,
    /// The kinds that may still be placed, the hardest first.
    open: Vec<usize>,
    pods_left: usize,
    size_left: Size,
    /// By offer.
    available: Vec<u32>,
}

impl Mix<'_> {
    /// `queue` has the kind of each pod, in the order in which the scheduler will take them. A pod that no available
    /// node holds is left out.
    pub fn cheapest(&self, queue: &[usize]) -> Vec<Load> {
        let any = self.pack(queue, |_| true, true);
        if queue.len() > MAX_PODS_TO_SCHEDULE || any.len() < 2 {
            return any;
        }
        let mut sizes = Vec::from_iter(BTreeSet::from_iter(any.iter().map(|load| self.cpu(load.offer))));
        sizes = sizes.split_off(sizes.len().saturating_sub(ALTERNATIVES).max(1));
        let of_larger_nodes =
            sizes.iter().map(|least| self.pack(queue, |offer| self.cpu(offer) >= *least, true));
        let mut of_one_offer: Vec<_> =
            (0..self.offers.len()).map(|only| self.pack(queue, |offer| offer == only, false)).collect();
        let placed = |loads: &[Load]| Reverse(loads.iter().map(|load| load.pods.len()).sum::<usize>());
        of_one_offer.sort_by(|a, b| placed(a).cmp(&placed(b)).then(self.price(a).total_cmp(&self.price(b))));
        of_one_offer.truncate(ALTERNATIVES);
        let mixes = [any].into_iter().chain(of_larger_nodes).chain(of_one_offer);
        // Rounding lets equal prices tie, and the mix with fewer nodes then wins.
        let rank = |loads: &Vec<Load>| {
            (placed(loads), (self.expected_price(loads, queue) * 1e6).round() as i64, loads.len())
        };
        mixes.min_by_key(rank).unwrap_or_default()
    }

    /// Places as many pods as it can on the available nodes, which have been paid for already.
    pub fn fill(&self, queue: &[usize]) -> Vec<Load> {
        let placed = |loads: &[Load]| loads.iter().map(|load| load.pods.len()).sum::<usize>();
        let by_price = self.pack(queue, |_| true, false);
        if placed(&by_price) == queue.len() || queue.len() > MAX_PODS_TO_SCHEDULE {
            return by_price;
        }
        let with_look_ahead = self.pack(queue, |_| true, true);
        if placed(&with_look_ahead) > placed(&by_price) { with_look_ahead } else { by_price }
    }

    fn cpu(&self, offer: usize) -> i64 {
        self.offers[offer].allocatable.0[0]
    }

    pub(super) fn price(&self, loads: &[Load]) -> f64 {
        loads.iter().map(|load| self.offers[load.offer].price.get()).sum()
    }

    pub(super) fn pack(
        &self,
        queue: &[usize],
        is_allowed: impl Fn(usize) -> bool,
        looks_ahead: bool,
    ) -> Vec<Load> {
        let offers = self.offers.iter().enumerate();
        let available: Vec<_> =
            offers.map(|(at, offer)| if is_allowed(at) { offer.available } else { 0 }).collect();
        let mut counts = vec![0; self.kinds.len()];
        queue.iter().for_each(|kind| counts[*kind] += 1);
        let mut open: Vec<_> = (0..counts.len()).filter(|kind| counts[*kind] > 0).collect();
        open.sort_by_cached_key(|kind| {
            (self.offers_for(*kind, &available).count(), Reverse(self.kinds[*kind].size.weight()))
        });
        let size_left = queue.iter().map(|kind| self.kinds[*kind].size).sum();
        let packing =
            Packing { loads: Vec::new(), counts, open, pods_left: queue.len(), size_left, available };
        self.finish(packing, looks_ahead).loads
    }

    fn offers_for(&self, kind: usize, available: &[u32]) -> impl Iterator<Item = usize> {
        let PodKind { size, suits, .. } = &self.kinds[kind];
        (0..self.offers.len())
            .filter(move |at| available[*at] > 0 && suits[*at] && self.offers[*at].room.holds(size))
    }

    fn finish(&self, mut packing: Packing, looks_ahead: bool) -> Packing {
        let (mut shortlist, mut last_suits) = (Vec::new(), None::<(&Rc<[bool]>, FractionalPrice)>);
        while let Some(&hardest) = packing.open.first().filter(|_| packing.loads.len() < self.max_nodes) {
            let mut offers: Vec<_> = self.offers_for(hardest, &packing.available).collect();
            if packing.pods_left > MAX_PODS_TO_TRY_EVERY_OFFER
                && !packing.loads.len().is_multiple_of(NODES_PER_SHORTLIST)
                && offers.iter().any(|offer| shortlist.contains(offer))
            {
                offers.retain(|offer| shortlist.contains(offer));
            }
            let suits = &self.kinds[hardest].suits;
            last_suits.take_if(|(last, _)| *last != suits);
            let (_, prices) = last_suits.get_or_insert_with(|| {
                let suitable =
                    self.offers.iter().zip(&**suits).filter(|(offer, suits)| **suits && offer.available > 0);
                (suits, FractionalPrice::of(suitable.map(|(offer, _)| offer)))
            });
            let mut loads: Vec<_> = offers
                .into_iter()
                .map(|offer| {
                    let load = self.load(&mut packing, offer);
                    let size: Size = load.pods.iter().map(|kind| self.kinds[*kind].size).sum();
                    let saved = prices.of_room(packing.size_left) - prices.of_room(packing.size_left - size);
                    // Pods that need none of the scarcer resource save nothing, but must be placed too.
                    let value = saved + 0.01 * prices.of_room(size) + 1e-9 * load.pods.len() as f64;
                    (value / self.offers[load.offer].positive_price(), load)
                })
                .collect();
            loads.sort_by(|a, b| b.0.total_cmp(&a.0));
            shortlist = loads.iter().take(SHORTLIST).map(|(_, load)| load.offer).collect();
            let most = loads.iter().map(|(_, load)| load.pods.len()).max().unwrap_or(0);
            let is_near_the_end =
                looks_ahead && packing.pods_left <= (LAST_NODES * most).min(MAX_PODS_TO_LOOK_AHEAD);
            let mut loads = loads.into_iter().map(|(_, load)| load);
            let outcome = |load: &Load| {
                let mut trial = packing.clone();
                self.commit(&mut trial, load.clone());
                let Packing { counts, loads, .. } = self.finish(trial, false);
                (counts.iter().sum::<u32>(), (self.price(&loads) * 1e6).round() as i64, loads.len())
            };
            match if is_near_the_end {
                loads.take(LOOK_AHEAD_OFFERS).min_by_key(outcome)
            } else {
                loads.next()
            } {
                Some(load) => self.commit(&mut packing, load),
                None => {
                    let unplaced = packing.counts[packing.open.remove(0)];
                    packing.pods_left -= unplaced as usize;
                    packing.size_left = packing.size_left - self.kinds[hardest].size.times(unplaced.into());
                }
            }
        }
        packing
    }

    fn commit(&self, packing: &mut Packing, load: Load) {
        for kind in &load.pods {
            packing.counts[*kind] -= 1;
            packing.size_left = packing.size_left - self.kinds[*kind].size;
        }
        if load.pods.iter().any(|kind| packing.counts[*kind] == 0) {
            packing.open.retain(|kind| packing.counts[*kind] > 0);
        }
        packing.pods_left -= load.pods.len();
        packing.available[load.offer] -= 1;
        packing.loads.push(load);
    }

    /// Fills one node, and leaves `packing` as it was. After the hardest pod it takes, again and again, the pod that
    /// leaves the least room and the most even room. It looks at a bounded number of kinds, spaced over all sizes.
    fn load(&self, Packing { counts, open, .. }: &mut Packing, offer: usize) -> Load {
        let Offer { room, .. } = self.offers[offer];
        let shares = room.0.map(|whole| 1.0 / whole.max(1) as f64);
        let stride = open.len().div_ceil(KINDS_IN_VIEW);
        // Each cursor is a range of `open`, and the number of pods of the range's first kind that are on the node.
        let mut cursors: Vec<_> =
            (0..open.len()).step_by(stride).map(|at| (at..open.len().min(at + stride), 0)).collect();
        let (mut free, mut pods, mut chosen) = (room, Vec::new(), Some(0));
        while let Some(cursor) = chosen {
            let (range, taken) = &mut cursors[cursor];
            let kind = open[range.start];
            (free, *taken) = (free - self.kinds[kind].size, *taken + 1);
            counts[kind] -= 1;
            pods.push(kind);
            if counts[kind] == 0 || *taken >= self.kinds[kind].max_per_node {
                (range.start, *taken) = (range.start + 1, 0);
            }
            let leftovers =
                cursors.iter().enumerate().filter(|(_, (range, _))| !range.is_empty()).filter_map(
                    |(at, (range, _))| {
                        let PodKind { size, suits, .. } = &self.kinds[open[range.start]];
                        (suits[offer] && free.holds(size)).then(|| {
                            let left = |axis: usize| (free.0[axis] - size.0[axis]) as f64 * shares[axis];
                            let devices: f64 = (3..super::AXES).map(|axis| left(axis).powi(2)).sum();
                            (
                                left(0).powi(2)
                                    + left(1).powi(2)
                                    + devices
                                    + EVENNESS * (left(0) - left(1)).powi(2),
                                at,
                            )
                        })
                    },
                );
            chosen = leftovers.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, at)| at);
        }
        pods.iter().for_each(|kind| counts[*kind] += 1);
        Load { offer, pods }
    }
}

/// How much evenness counts against fullness. What is left of one resource is wasted once the other is used up.
const EVENNESS: f64 = 3.0;
/// The last nodes of an order are chosen by the price of the whole rest, as they will not be full.
const LAST_NODES: usize = 3;

// These bound the work.
const MAX_PODS_TO_SCHEDULE: usize = 400;
const MAX_PODS_TO_LOOK_AHEAD: usize = 120;
const MAX_PODS_TO_TRY_EVERY_OFFER: usize = 2000;
const ALTERNATIVES: usize = 3;
const LOOK_AHEAD_OFFERS: usize = 9;
const KINDS_IN_VIEW: usize = 48;
const SHORTLIST: usize = 3;
const NODES_PER_SHORTLIST: usize = 16;
