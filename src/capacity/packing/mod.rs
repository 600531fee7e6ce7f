//! Packs pods onto nodes by size alone, which is quick enough to compare thousands of sets of nodes.
//!
//! The caller says in `PodKind::suits` which nodes the other filters allow, and checks the result in a `Projection`.
//!
//! - `bound` gives the price that no packing can beat.
//! - `scheduler` chooses a node as kube-scheduler's default profile would.
//! - `mix` chooses the nodes to buy for pending pods, and `spreading` judges each choice.
//! - `fleet` holds running nodes, and `swap` searches for cheaper ones.

mod axes;
mod bound;
mod fleet;
mod mix;
pub(super) mod scheduler;
mod spreading;
mod swap;
#[cfg(test)]
mod tests;

use std::{ops, rc::Rc};

pub use self::{
    axes::Axes,
    bound::cheapest_room,
    fleet::{Fleet, FleetNode},
    mix::{Load, Mix},
    scheduler::Bin,
    swap::{Swap, SwapRules},
};
use crate::model::Price;

/// An amount on each of the [`Axes`]. CPU comes first, and memory second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub [i64; AXES]);

const AXES: usize = 6;

/// Identical pods of one workload.
#[derive(Clone)]
pub struct PodKind {
    /// The scheduler never sees a placeholder, so it is packed into the room that real pods leave.
    pub is_placeholder: bool,
    pub size: Size,
    pub max_per_node: u16,
    /// By column, whether the pod may run there if it has room. The offers are the first columns.
    pub suits: Rc<[bool]>,
}

/// A kind of node that can be bought.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// What the DaemonSets leave free.
    pub room: Size,
    pub allocatable: Size,
    pub price: Price,
    pub available: u32,
}

impl Size {
    /// A negative amount counts as zero.
    pub fn holds(&self, demand: &Self) -> bool {
        self.0.iter().zip(demand.0).fold(true, |holds, (free, needed)| holds & (needed <= (*free).max(0)))
    }

    /// With this much more CPU and memory.
    pub fn with_margin(mut self, percent: i64) -> Self {
        self.0[..2]
            .iter_mut()
            .for_each(|amount| *amount = amount.saturating_add(amount.saturating_mul(percent) / 100));
        self
    }

    fn times(self, count: i64) -> Self {
        Self(self.0.map(|amount| amount.saturating_mul(count)))
    }

    fn cpu_and_memory(self) -> [f64; 2] {
        [self.0[0] as f64, self.0[1] as f64]
    }

    /// One number to sort by, in which 7.5 GiB count as a core, as they do in cloud prices.
    pub fn weight(&self) -> i64 {
        self.0[0].saturating_add(self.0[1] / ((15 << 29) / 1000))
    }
}

impl ops::Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|axis| self.0[axis].saturating_add(other.0[axis])))
    }
}

impl ops::Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|axis| self.0[axis].saturating_sub(other.0[axis])))
    }
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), ops::Add::add)
    }
}

impl Offer {
    /// A price to divide by, since a user may state a price of zero.
    fn positive_price(&self) -> f64 {
        self.price.get().max(1e-7)
    }
}
