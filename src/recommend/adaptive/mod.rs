//! The `adaptive` model: for CPU the request that costs least, and for memory the week's peak with
//! a margin that follows the workload's own spread.
//!
//! Its constants were fitted to recorded usage. `docs/models.md` has the method and the scores.

mod cpu;
mod memory;

use serde::{Deserialize, Serialize};

use super::{estimate::Estimate, evidence::Trail};
use crate::model::Resource;

/// What the model keeps, beside the histograms that upstream can read. Times are Unix seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    first: i64,
    last: i64,
    pub cpu: cpu::Samples,
    pub memory: memory::Days,
}

impl Profile {
    pub fn starting(time: i64) -> Self {
        Self { first: time, last: time, cpu: cpu::Samples::starting(time), memory: memory::Days::default() }
    }

    /// A live sample has a weight of 1.
    pub fn add(&mut self, resource: Resource, amount: i64, weight: f64, time: i64) {
        (self.first, self.last) = (self.first.min(time), self.last.max(time));
        match resource {
            Resource::Cpu => self.cpu.add(amount, weight, time),
            Resource::Memory => self.memory.add(amount, weight, time),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        (self.first, self.last) = (self.first.min(other.first), self.last.max(other.last));
        self.cpu.merge(&other.cpu);
        self.memory.merge(&other.memory);
    }

    /// Of two that share samples, the one that covers more time.
    pub fn longer(both: [Option<Box<Self>>; 2]) -> Option<Box<Self>> {
        both.into_iter().flatten().max_by_key(|it| it.last - it.first)
    }

    /// When it will be ready, if samples keep coming.
    pub fn ready_at(&self) -> i64 {
        self.first + LEARNING_SECONDS
    }

    /// Margins this narrow are safe only once most of a daily cycle has been seen.
    pub fn is_ready(&self) -> bool {
        self.last >= self.ready_at()
    }

    /// Whether a stored one holds only what samples up to `latest` could have made.
    pub fn is_sound(&self, latest: i64) -> bool {
        (0..=self.last).contains(&self.first)
            && self.last <= latest
            && self.cpu.is_sound(self.first..=self.last)
            && self.memory.is_sound(latest)
    }

    /// `None` without samples.
    pub fn estimate(&self, resource: Resource, minimum: i64, trail: &mut Trail) -> Option<Estimate> {
        match resource {
            Resource::Cpu => self.cpu.estimate(minimum, trail),
            Resource::Memory => self.memory.estimate(self.last - self.first, trail),
        }
    }
}

const LEARNING_SECONDS: i64 = 22 * 3600;
