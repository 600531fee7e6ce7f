//! The least that room for a total of CPU and memory can cost, however the pods are packed.

use super::{Offer, Size};
use crate::model::Price;

/// The price of room if nodes could be bought in fractions.
pub(super) struct FractionalPrice {
    /// Pairs of prices for a millicore and a byte, at each of which no offer is worth more than it costs.
    unit_prices: Vec<[f64; 2]>,
}

impl FractionalPrice {
    /// Each offer is a point: the CPU and the memory that a unit of money buys. Each edge of the points' convex hull
    /// gives one pair of prices.
    pub fn of<'a>(offers: impl IntoIterator<Item = &'a Offer>) -> Self {
        let for_money =
            |offer: &Offer| offer.room.cpu_and_memory().map(|room| room.max(0.0) / offer.positive_price());
        let mut points: Vec<_> = offers.into_iter().map(for_money).collect();
        let most = [0, 1].map(|axis| points.iter().map(|point| point[axis]).fold(0.0, f64::max));
        points.sort_by(|a, b| a[0].total_cmp(&b[0]).then(b[1].total_cmp(&a[1])));
        let mut hull = vec![[0.0, most[1]]];
        for c in points.into_iter().chain([[most[0], 0.0]]) {
            while let [.., a, b] = hull[..]
                && (b[0] - a[0]) * (c[1] - a[1]) >= (b[1] - a[1]) * (c[0] - a[0])
            {
                hull.pop();
            }
            hull.push(c);
        }
        let edges = hull.array_windows().filter_map(|[a, b]| {
            let area = b[0] * a[1] - a[0] * b[1];
            (area > 0.0).then(|| [(a[1] - b[1]) / area, (b[0] - a[0]) / area])
        });
        Self { unit_prices: edges.collect() }
    }

    pub fn of_room(&self, room: Size) -> f64 {
        let [cpu, memory] = room.cpu_and_memory().map(|amount| amount.max(0.0));
        self.unit_prices.iter().map(|prices| prices[0] * cpu + prices[1] * memory).fold(0.0, f64::max)
    }
}

/// The price of the cheapest set of nodes whose summed room holds the summed CPU and memory of `demand`. If the search
/// for that set takes too long, as it does for hundreds of nodes, the result is the price of fractions of nodes.
pub fn cheapest_room(offers: &[Offer], demand: Size) -> Price {
    let mut offers: Vec<_> =
        offers.iter().copied().filter(|offer| offer.room.0[..2].iter().all(|it| *it > 0)).collect();
    offers.sort_by_key(|offer| (offer.price, std::cmp::Reverse(offer.room)));
    let mut useful = Vec::<Offer>::new();
    for offer in offers {
        let beats = |cheaper: &Offer| (0..2).all(|axis| cheaper.room.0[axis] >= offer.room.0[axis]);
        useful.extend((!useful.iter().any(beats)).then_some(offer));
    }
    let fractional = FractionalPrice::of(&useful).of_room(demand);
    if useful.len() > MAX_OFFERS {
        return Price::rounded(fractional);
    }
    let prices = (0..useful.len()).map(|last| FractionalPrice::of(&useful[..=last])).collect();
    let mut search = Search { offers: &useful, prices, cheapest: f64::INFINITY, steps_left: MAX_STEPS };
    search.visit(useful.len(), demand, 0.0);
    Price::rounded(if search.steps_left > 0 && search.cheapest.is_finite() {
        search.cheapest
    } else {
        fractional
    })
}

/// A branch-and-bound search over the number of nodes of each offer, the dearest offer first.
struct Search<'a> {
    offers: &'a [Offer],
    /// By index, the price of room from the offers up to that one.
    prices: Vec<FractionalPrice>,
    cheapest: f64,
    steps_left: u32,
}

impl Search<'_> {
    fn visit(&mut self, offers_left: usize, missing: Size, spent: f64) {
        if missing.0[..2].iter().all(|amount| *amount <= 0) {
            self.cheapest = self.cheapest.min(spent);
        } else if let Some(at) = offers_left.checked_sub(1)
            && spent + self.prices[at].of_room(missing) < self.cheapest
        {
            let offer = self.offers[at];
            let enough = |axis: usize| (missing.0[axis].max(0) as u64).div_ceil(offer.room.0[axis] as u64);
            let most = enough(0).max(enough(1)) as i64;
            for count in (if at == 0 { most } else { 0 }..=most).rev() {
                let Some(steps_left) = self.steps_left.checked_sub(1) else { return };
                self.steps_left = steps_left;
                self.visit(at, missing - offer.room.times(count), spent + count as f64 * offer.price.get());
            }
        }
    }
}

const MAX_OFFERS: usize = 64;
const MAX_STEPS: u32 = 100_000;
