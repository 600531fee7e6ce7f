//! The `adaptive` model: for CPU the request that costs least, and for memory the week's peak with
//! a margin that follows the workload's own spread.
//!
//! Its constants were fitted to recorded usage. `docs/models.md` has the method and the scores.

mod cpu;
mod memory;

use serde::{Deserialize, Serialize};

use super::{estimate::Estimate, evidence::AdjustmentLog};
use crate::model::Resource;

/// The model's state, which is stored beside the histograms that upstream can read. Times are Unix seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// From this time on, the profile has received every sample that the histograms have.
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

    /// Merges a profile of earlier samples. `histograms_start` is the time of the histograms' first sample before
    /// the merge. If the histograms have samples that this profile lacks, a gap remains, so `first` does not move
    /// back.
    pub fn merge(&mut self, other: &Self, histograms_start: i64) {
        self.first =
            if self.reaches_back_to(histograms_start) { self.first.min(other.first) } else { self.first };
        self.last = self.last.max(other.last);
        self.cpu.merge(&other.cpu);
        self.memory.merge(&other.memory);
    }

    /// Of two overlapping profiles, picks the more recent. If both end in the same hour, picks the longer.
    pub fn most_complete(both: [Option<Box<Self>>; 2]) -> Option<Box<Self>> {
        both.into_iter().flatten().max_by_key(|profile| (profile.last / HOUR, -profile.first))
    }

    /// Whether the model may be used. Its margins are narrow, so they are safe only once most of a daily cycle has
    /// been seen. For memory, the profile must also cover the last week or reach back to `histograms_start`, so
    /// that it misses no recent peak that the histograms have.
    pub fn is_ready(&self, resource: Resource, histograms_start: i64) -> bool {
        let knows_the_week = self.reaches_back_to(histograms_start) || self.last - self.first >= WEEK;
        self.last - self.first >= LEARNING_SECONDS
            && self.memory.hours_seen() * HOUR >= LEARNING_SECONDS
            && (resource == Resource::Cpu || knows_the_week)
    }

    /// Whether a stored profile holds only values that samples could produce, and ends when its histograms end.
    /// Upstream keeps the profile's annotation on a checkpoint without updating it.
    pub fn is_valid(&self, histograms_end: i64) -> bool {
        (0..=self.last).contains(&self.first)
            && self.last.abs_diff(histograms_end) <= HOUR as u64
            && self.cpu.is_valid(self.last)
            && self.memory.is_valid(self.last + HOUR)
    }

    fn reaches_back_to(&self, time: i64) -> bool {
        self.first <= time + HOUR
    }

    /// `None` without samples.
    pub fn estimate(
        &self,
        resource: Resource,
        minimum: i64,
        adjustments: &mut AdjustmentLog,
    ) -> Option<Estimate> {
        match resource {
            Resource::Cpu => self.cpu.estimate(minimum, adjustments),
            Resource::Memory => self.memory.estimate(self.last - self.first, adjustments),
        }
    }
}

const HOUR: i64 = 3600;
const WEEK: i64 = 7 * 24 * HOUR;
const LEARNING_SECONDS: i64 = 22 * HOUR;
