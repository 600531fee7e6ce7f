//! Judges a mix by what the scheduler will make of it.
//!
//! The scheduler spreads pods over new nodes, and does not follow a packing. The last large pods then fit nowhere, and
//! need a second order. How many pods that hits depends on how the nodes arrive.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::{
    Load, Mix,
    scheduler::{Bin, schedule},
};

impl Mix<'_> {
    /// The price of these nodes, plus the mean price of the second order.
    pub(super) fn expected_price(&self, loads: &[Load], queue: &[usize]) -> f64 {
        let second_orders = WAVES.into_iter().enumerate().map(|(run, waves)| {
            let mut nodes: Vec<_> = loads.iter().map(|load| load.offer).enumerate().collect();
            nodes.sort_by_key(|(at, _)| noise(run, *at));
            let mut pending = slightly_shuffled(queue, run);
            for wave in nodes.chunks(nodes.len().div_ceil(waves).max(1)) {
                let bought = |(_, offer): &(usize, usize)| Bin::bought(self.offers, *offer, self.kinds.len());
                let mut bins: Vec<_> = wave.iter().map(bought).collect();
                let places = schedule(&mut bins, self.kinds, pending);
                pending = places.filter(|(_, bin)| bin.is_none()).map(|(kind, _)| kind).collect();
            }
            self.price(&self.pack(&pending, |_| true, false))
        });
        self.price(loads) + LATE_NODE_FACTOR * second_orders.sum::<f64>() / WAVES.len() as f64
    }
}

/// The scheduler takes the pods in about the order of their creation.
fn slightly_shuffled(queue: &[usize], run: usize) -> Vec<usize> {
    let mut pods: Vec<_> = queue.iter().copied().enumerate().collect();
    pods.sort_by_key(|(at, _)| *at as u64 + noise(run, *at) % MAX_OVERTAKEN);
    pods.into_iter().map(|(_, kind)| kind).collect()
}

/// The same in every pass and every process, so that a later pass chooses the same mix.
fn noise(run: usize, at: usize) -> u64 {
    FixedState::with_seed(0).hash_one((run, at))
}

/// For each run, in how many waves the nodes become ready: from all together to one by one.
const WAVES: [usize; 8] = [1, 1, 1, 2, 3, 6, 12, usize::MAX];
const MAX_OVERTAKEN: u64 = 16;
/// A second order costs more than its price, since its pods wait twice and may be stranded again.
const LATE_NODE_FACTOR: f64 = 1.25;
