//! The `adaptive` model for CPU. The cost of a request is its idle share, plus a price for the time that usage
//! spends above it.
//!
//! The target is the cheapest request. The bounds span all requests that cost only a little more, so a pod is
//! resized only when the gain is worth a restart.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    model::Resource,
    recommend::{
        estimate::Estimate,
        evidence::{Adjustment, AdjustmentLog, Bar},
    },
};

/// A histogram in which each bucket has two weights: one decays slowly, and the other quickly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    /// The time, in Unix seconds, to which the weights have been decayed.
    at: i64,
    weights: BTreeMap<u16, [f32; 2]>,
}

impl Samples {
    pub fn starting(at: i64) -> Self {
        Self { at, weights: BTreeMap::new() }
    }

    pub fn add(&mut self, millicores: i64, weight: f64, time: i64) {
        // Decay over less than five minutes would be lost to rounding.
        if time - self.at >= 300 {
            self.decay_until(time);
        }
        let bucket = ((millicores.max(1) as f64).ln() / BUCKET_RATIO.ln()) as u16;
        let weights = self.weights.entry(bucket.min(LAST_BUCKET)).or_default();
        weights
            .iter_mut()
            .zip(decay_factors(time - self.at))
            .for_each(|(sum, growth)| *sum += weight as f32 * growth);
    }

    pub fn merge(&mut self, other: &Self) {
        self.decay_until(self.at.max(other.at));
        let growth = decay_factors(other.at - self.at);
        for (bucket, theirs) in &other.weights {
            let ours = self.weights.entry(*bucket).or_default();
            *ours = [0, 1].map(|i| ours[i] + theirs[i] * growth[i]);
        }
    }

    /// Whether stored values are within the ranges that real samples up to `latest` could produce.
    pub fn is_valid(&self, latest: i64) -> bool {
        let is_valid = |(bucket, weights): (&u16, &[f32; 2])| {
            *bucket <= LAST_BUCKET && weights.iter().all(|weight| (0.0..1e20).contains(weight))
        };
        (0..=latest).contains(&self.at) && self.weights.iter().all(is_valid)
    }

    pub fn estimate(&self, minimum: i64, adjustments: &mut AdjustmentLog) -> Option<Estimate> {
        let (mut shares, mut candidates) = (self.shares()?.peekable(), Vec::new());
        let (mut covered, mut used) = (0.0, 0.0);
        let mut best = CostedRequest { request: 0, cost: f64::MAX, overrun: 1.0 };
        let first = shares.peek()?.0;
        let mut ends = (0..).scan(end_of(first), |end, _| Some(std::mem::replace(end, *end * BUCKET_RATIO)));
        for bucket in first.. {
            let end = ends.next()? * (1.0 + MARGIN);
            if let Some((_, share)) = shares.next_if(|(next, _)| *next == bucket) {
                (covered, used) = (covered + share, used + share * end.ceil());
            }
            if end * BUCKET_RATIO <= minimum as f64 && bucket <= LAST_BUCKET {
                continue;
            }
            let (request, overrun) = ((end.ceil() as i64).max(minimum), (1.0 - covered).max(0.0));
            let cost = covered - used / request as f64 + OVERRUN_PRICE * overrun;
            let candidate = CostedRequest { request, cost, overrun };
            best = if cost < best.cost { candidate } else { best };
            candidates.push(candidate);
            if shares.peek().is_none() && (!candidate.is_nearly_as_good_as(best) || bucket > LAST_BUCKET) {
                break;
            }
        }
        adjustments.note(Resource::Cpu, Adjustment::Cheapest { overrun: best.overrun }, best.request);
        let mut nearly_as_good = candidates
            .into_iter()
            .filter(|candidate| candidate.is_nearly_as_good_as(best))
            .map(|candidate| candidate.request);
        let lower = nearly_as_good.next()?;
        Some(Estimate { lower, target: best.request, upper: nearly_as_good.next_back().unwrap_or(lower) })
    }

    pub fn bars(&self) -> Vec<Bar> {
        let bar = |(bucket, share)| {
            let end = end_of(bucket);
            Bar { from: (end / BUCKET_RATIO) as i64, to: end.ceil() as i64, share }
        };
        self.shares().into_iter().flatten().map(bar).collect()
    }

    /// Each bucket's share of the total, as a blend of its slow and fast weights. `None` without samples.
    fn shares(&self) -> Option<impl Iterator<Item = (u16, f64)>> {
        let [slow, fast] =
            [0, 1].map(|i| self.weights.values().map(|weights| f64::from(weights[i])).sum::<f64>());
        let recent = if fast > 0.0 { RECENT_SHARE } else { 0.0 };
        let share = move |[of_slow, of_fast]: [f64; 2]| {
            (1.0 - recent) * of_slow / slow + recent * of_fast / fast.max(f64::MIN_POSITIVE)
        };
        (slow > 0.0).then(|| {
            self.weights.iter().map(move |(bucket, weights)| (*bucket, share(weights.map(f64::from))))
        })
    }

    fn decay_until(&mut self, time: i64) {
        let growth = decay_factors(self.at - time);
        self.weights.retain(|_, weights| {
            *weights =
                [0, 1].map(|i| Some(weights[i] * growth[i]).filter(|weight| *weight > 1e-4).unwrap_or(0.0));
            weights[0] > 0.0
        });
        self.at = time;
    }
}

#[derive(Clone, Copy)]
struct CostedRequest {
    request: i64,
    cost: f64,
    /// The fraction of the time that usage is above the request.
    overrun: f64,
}

impl CostedRequest {
    fn is_nearly_as_good_as(self, best: Self) -> bool {
        self.cost <= best.cost + COST_TOLERANCE && self.request <= best.request.saturating_mul(3)
    }
}

/// The factor by which a sample outweighs a sample that is `seconds` older, for each half-life.
fn decay_factors(seconds: i64) -> [f32; 2] {
    HALF_LIVES.map(|half_life| (seconds as f64 / half_life).exp2() as f32)
}

fn end_of(bucket: u16) -> f64 {
    BUCKET_RATIO.powi(i32::from(bucket) + 1)
}

const BUCKET_RATIO: f64 = 1.03;
/// This bucket is above 10,000 cores.
const LAST_BUCKET: u16 = 550;
const HALF_LIVES: [f64; 2] = [7.0 * 86_400.0, 3600.0];
/// The share of the quickly decaying weights in the blend.
const RECENT_SHARE: f64 = 0.35;
const MARGIN: f64 = 0.02;
/// Usage above the request for 1% of the time costs as much as leaving this many percent of the request idle.
const OVERRUN_PRICE: f64 = 1.95;
/// A request that costs at most this much more than the cheapest request is within the bounds.
const COST_TOLERANCE: f64 = 0.065;
