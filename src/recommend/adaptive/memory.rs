//! The `adaptive` model for memory. The target is at least the week's peak, and more if the daily peak is usually
//! far above the mean.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    model::Resource,
    recommend::{
        classic::scale,
        estimate::Estimate,
        evidence::{Adjustment, AdjustmentLog, Bar},
    },
};

/// The latest days that had samples, by days since 1970. Days without samples do not count, so a weekly job keeps
/// as many runs as a daily job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Days(BTreeMap<i64, Day>);

/// One day's memory usage in bytes, across all the workload's pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Day {
    peak: i64,
    sum: f64,
    weight: f64,
    /// A bit for each hour that had a sample.
    hours: u32,
    /// The memory that the day's worst OOM kill calls for.
    bump: i64,
}

impl Days {
    pub fn add(&mut self, bytes: i64, weight: f64, time: i64) {
        let hours = 1 << (time.rem_euclid(DAY) / 3600);
        self.merge_day(
            time.div_euclid(DAY),
            Day { peak: bytes, sum: bytes as f64 * weight, weight, hours, bump: 0 },
        );
    }

    pub fn add_kill(&mut self, bump: i64, time: i64) {
        self.merge_day(time.div_euclid(DAY), Day { bump, ..Day::default() });
    }

    pub fn hours_seen(&self) -> i64 {
        self.0.values().map(|day| i64::from(day.hours.count_ones())).sum()
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(date, day)| self.merge_day(*date, *day));
    }

    /// Whether stored values are within the ranges that real samples up to `latest` could produce.
    pub fn is_valid(&self, latest: i64) -> bool {
        let is_valid = |(date, day): (&i64, &Day)| {
            *date <= latest / DAY
                && [day.peak as f64, day.bump as f64, day.sum, day.weight]
                    .iter()
                    .all(|value| (0.0..1e30).contains(value))
        };
        self.0.len() <= DAYS_KEPT && self.0.iter().all(is_valid)
    }

    pub fn peak(&self) -> Option<i64> {
        self.0.values().map(|day| day.peak).max()
    }

    pub fn estimate(&self, seconds_seen: i64, adjustments: &mut AdjustmentLog) -> Option<Estimate> {
        let peak = self.peak()?;
        adjustments.note(Resource::Memory, Adjustment::Peak { days: self.0.len() }, peak);

        let weight = self.0.values().map(|day| day.weight).sum::<f64>().max(f64::MIN_POSITIVE);
        let usual_peak = self.0.values().map(|day| day.peak as f64 * day.weight).sum::<f64>() / weight;
        let mean = self.0.values().map(|day| day.sum).sum::<f64>() / weight;
        let base = peak.max((usual_peak + SPREAD_SHARE * (usual_peak - mean)) as i64);
        adjustments.note(
            Resource::Memory,
            Adjustment::Spread { usual_peak: usual_peak as i64, mean: mean as i64 },
            base,
        );

        let margin = MARGIN + FIRST_DAYS_MARGIN / (seconds_seen as f64 / DAY as f64).max(1.0);
        let target = scale(base, 1.0 + margin);
        adjustments.note(Resource::Memory, Adjustment::Margin(margin), target);
        let bump = self.0.values().map(|day| day.bump).max()?;
        let (lower, target) = (scale(peak, 1.0 + MARGIN / 2.0).max(bump), target.max(bump));
        adjustments.note(Resource::Memory, Adjustment::Kill, target);
        Some(Estimate { lower, target, upper: scale(target, 1.0 + UPPER_BOUND_MARGIN) })
    }

    /// The daily peaks.
    pub fn bars(&self) -> Vec<Bar> {
        let share = 1.0 / self.0.len() as f64;
        let mut bars: Vec<_> =
            self.0.values().map(|day| Bar { from: day.peak, to: day.peak, share }).collect();
        bars.sort_by_key(|bar| bar.to);
        bars
    }

    fn merge_day(&mut self, date: i64, more: Day) {
        let day = self.0.entry(date).or_default();
        *day = Day {
            peak: day.peak.max(more.peak),
            sum: day.sum + more.sum,
            weight: day.weight + more.weight,
            hours: day.hours | more.hours,
            bump: day.bump.max(more.bump),
        };
        if self.0.len() > DAYS_KEPT {
            self.0.pop_first();
        }
    }
}

const DAY: i64 = 86_400;
/// A whole week, and today.
const DAYS_KEPT: usize = 8;
/// The share of the gap between the usual daily peak and the mean that is added to that peak.
const SPREAD_SHARE: f64 = 0.2;
const MARGIN: f64 = 0.045;
/// An extra margin, which is divided by the number of days observed.
const FIRST_DAYS_MARGIN: f64 = 0.02;
const UPPER_BOUND_MARGIN: f64 = 0.08;
