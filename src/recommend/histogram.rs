//! A histogram whose buckets grow by 5% and whose samples decay with a half-life.
//!
//! The floating-point operations are in upstream's order, because the results must match upstream's to the byte.

use jiff::Timestamp;

use super::{evidence::Bar, weights::Weights};
use crate::{api::SavedHistogram, model::Resource};

/// Times are Unix seconds, and the half-life is in seconds.
///
/// Old samples are never touched: a new one is given more weight instead, relative to a reference
/// time that moves forward before the weights could overflow.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    resource: Resource,
    weights: Weights,
    total: f64,
    reference: i64,
}

impl Histogram {
    pub fn new(resource: Resource) -> Self {
        Self { resource, weights: Weights::default(), total: 0.0, reference: YEAR_ONE }
    }

    pub fn add(&mut self, amount: i64, weight: f64, time: i64, half_life: i64) {
        let weight = weight * self.decay_factor(time, half_life);
        self.weights.add(self.bucket_of(amount), weight);
        self.total += weight;
    }

    /// Undoes an earlier `add` with the same arguments.
    pub fn subtract(&mut self, amount: i64, weight: f64, time: i64, half_life: i64) {
        let bucket = self.bucket_of(amount);
        // A checkpoint rounds weights, so the bucket may hold a little less than was added.
        let weight = (weight * self.decay_factor(time, half_life)).min(self.weights.get(bucket));
        let less = |before: f64| Some(before - weight).filter(|left| *left >= NEGLIGIBLE).unwrap_or(0.0);
        self.weights.set(bucket, less(self.weights.get(bucket)));
        self.total = less(self.total);
    }

    /// The end of the bucket that holds the percentile, or `None` without samples.
    pub fn percentile(&self, fraction: f64) -> Option<i64> {
        let mut significant = self.weights.iter().filter(|(_, weight)| *weight >= NEGLIGIBLE);
        let (lowest, _) = significant.next()?;
        let highest = significant.next_back().map_or(lowest, |(bucket, _)| bucket);
        let mut sum = 0.0;
        let mut below_highest = self.weights.iter().filter(|(bucket, _)| (lowest..highest).contains(bucket));
        let reached = below_highest.find(|(_, weight)| {
            sum += weight;
            sum >= fraction * self.total
        });
        let bucket = reached.map_or(highest, |(bucket, _)| bucket);
        Some(self.bucket_start((bucket + 1).min(LAST_BUCKET)))
    }

    /// Whether the percentile is in the bucket of `amount`, or a lower one.
    pub fn is_at_most(&self, fraction: f64, amount: i64) -> bool {
        self.percentile(fraction) <= Some(self.bucket_start((self.bucket_of(amount) + 1).min(LAST_BUCKET)))
    }

    /// Finds the highest bucket that outweighs a sample of weight 1 taken at `since`. Returns the bucket's end, and
    /// the time at which a single sample of weight 1 would weigh as much as the bucket.
    pub fn highest_since(&self, since: i64, half_life: i64) -> Option<(i64, i64)> {
        let time_of = |weight: f64| self.reference.saturating_add((weight.log2() * half_life as f64) as i64);
        let mut buckets = self.weights.iter().rev().map(|(bucket, weight)| (bucket, time_of(weight)));
        let (bucket, time) = buckets.find(|(_, time)| *time > since)?;
        Some((self.bucket_start((bucket + 1).min(LAST_BUCKET)), time))
    }

    pub fn bars(&self) -> Vec<Bar> {
        let bars = self.weights.iter().map(|(bucket, weight)| Bar {
            from: self.bucket_start(bucket),
            to: self.bucket_start((bucket + 1).min(LAST_BUCKET)),
            share: weight / self.total,
        });
        bars.filter(|bar| bar.share.is_finite() && bar.share >= NEGLIGIBLE).collect()
    }

    pub fn merge(&mut self, other: &Self, half_life: i64) {
        let (mut other, reference) = (other.clone(), self.reference.max(other.reference));
        self.move_reference(reference, half_life);
        other.move_reference(reference, half_life);
        other.weights.iter().for_each(|(bucket, weight)| self.weights.add(bucket, weight));
        self.total += other.total;
    }

    pub fn save(&self) -> SavedHistogram {
        let scale = 10_000.0 / self.weights.iter().map(|(_, weight)| weight).fold(NEGLIGIBLE, f64::max);
        let scaled = self.weights.iter().map(|(bucket, weight)| (bucket, (weight * scale + 0.5) as u32));
        SavedHistogram {
            reference_timestamp: Timestamp::from_second(self.reference)
                .ok()
                .filter(|_| self.reference != YEAR_ONE),
            bucket_weights: scaled.filter(|(_, weight)| *weight > 0).collect(),
            total_weight: self.total,
        }
    }

    /// Loads a checkpoint's histogram. Fails if it is corrupt, or if its reference time is after `latest`.
    pub fn load(resource: Resource, saved: &SavedHistogram, latest: i64) -> Result<Self, &'static str> {
        let reference = saved.reference_timestamp.map_or(YEAR_ONE, Timestamp::as_second);
        if !(0.0..1e60).contains(&saved.total_weight) {
            return Err("has a totalWeight that is negative or too large");
        }
        if saved.bucket_weights.keys().any(|bucket| *bucket > LAST_BUCKET) {
            return Err("has a bucket beyond 175");
        }
        if reference > latest {
            return Err("has a referenceTimestamp in the future");
        }
        let stored = saved.bucket_weights.iter().filter(|(_, weight)| **weight > 0);
        let scale = saved.total_weight / stored.clone().map(|(_, weight)| f64::from(*weight)).sum::<f64>();
        Ok(Self {
            resource,
            total: if stored.clone().next().is_none() { 0.0 } else { saved.total_weight },
            weights: stored.map(|(bucket, weight)| (*bucket, f64::from(*weight) * scale)).collect(),
            reference,
        })
    }

    /// The factor by which a sample at `time` outweighs one at the reference time.
    fn decay_factor(&mut self, time: i64, half_life: i64) -> f64 {
        if time > self.reference + 100 * half_life {
            let nearest = YEAR_ONE + (time - YEAR_ONE + half_life / 2).div_euclid(half_life) * half_life;
            self.move_reference(nearest, half_life);
        }
        ((time - self.reference) as f64 / half_life as f64).exp2()
    }

    fn move_reference(&mut self, reference: i64, half_life: i64) {
        let shrink = ((self.reference - reference) as f64 / half_life as f64).round().exp2();
        self.weights = self.weights.iter().map(|(bucket, weight)| (bucket, weight * shrink)).collect();
        self.total *= shrink;
        self.reference = reference;
    }

    fn bucket_of(&self, amount: i64) -> u8 {
        let (first_size, per_unit) = self.units();
        let value = amount as f64 / per_unit;
        if value < first_size {
            return 0;
        }
        (((value * (RATIO - 1.0) / first_size + 1.0).ln() / RATIO.ln()) as u8).min(LAST_BUCKET)
    }

    fn bucket_start(&self, bucket: u8) -> i64 {
        // Square and multiply, as Go does: `powf` differs in the last bit, and so by one byte.
        let (mut power, mut square) = (1.0, RATIO);
        for bit in 0..u8::BITS {
            if bucket >> bit & 1 == 1 {
                power *= square;
            }
            square *= square;
        }
        let (first_size, per_unit) = self.units();
        (first_size * (power - 1.0) / (RATIO - 1.0) * per_unit) as i64
    }

    /// The first bucket's size in cores or bytes, and the factor from that unit to millicores or bytes.
    fn units(&self) -> (f64, f64) {
        match self.resource {
            Resource::Cpu => (0.01, 1000.0),
            Resource::Memory => (1e7, 1.0),
        }
    }
}

const RATIO: f64 = 1.05;
const LAST_BUCKET: u8 = 175;
const NEGLIGIBLE: f64 = 1e-4;
/// Go's zero time, from which upstream counts half-lives.
const YEAR_ONE: i64 = -62_135_596_800;

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400;
    const START: i64 = 1_704_100_620;

    #[test]
    fn bucket_boundaries_are_upstreams() {
        let memory = Histogram::new(Resource::Memory);
        assert_eq!(
            [1, 4, 38].map(|bucket| memory.bucket_start(bucket)),
            [10_000_000, 43_101_249, 1_077_095_457]
        );
        assert_eq!(Histogram::new(Resource::Cpu).bucket_start(26), 511);
    }

    #[test]
    fn newer_samples_outweigh_older_ones() {
        let mut cpu = Histogram::new(Resource::Cpu);
        (0..3).for_each(|_| cpu.add(2000, 1.0, START, DAY));
        cpu.add(500, 1.0, START + 2 * DAY, DAY);
        assert_eq!(cpu.percentile(0.5), Some(511));
        assert!(cpu.percentile(0.6) > Some(2000));
    }

    #[test]
    fn the_highest_sample_is_dated_by_its_weight() {
        let mut memory = Histogram::new(Resource::Memory);
        memory.add(1 << 30, 1.0, START, DAY);
        memory.add(40_000_000, 1.0, START + 3 * DAY, DAY);
        let highest =
            |since| memory.highest_since(since, DAY).map(|(bytes, at)| (bytes, (at - START + 1) / DAY));
        assert_eq!(highest(START - DAY), Some((1_077_095_457, 0)));
        assert_eq!(highest(START + DAY), Some((43_101_249, 3)));
        assert_eq!(highest(START + 4 * DAY), None);
    }

    #[test]
    fn years_of_samples_do_not_overflow() {
        let mut cpu = Histogram::new(Resource::Cpu);
        (0..3000)
            .for_each(|day| cpu.add(if day < 2900 { i64::MAX } else { 500 }, 0.1, START + day * DAY, DAY));
        assert_eq!(cpu.percentile(0.95), Some(511));
    }

    #[test]
    fn taking_back_the_only_sample_leaves_nothing() {
        let mut memory = Histogram::new(Resource::Memory);
        memory.add(1 << 30, 1.0, START, DAY);
        memory.subtract(1 << 30, 1.0, START, DAY);
        assert_eq!(memory.percentile(0.9), None);
    }
}
