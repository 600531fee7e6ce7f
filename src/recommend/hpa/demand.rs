//! The history of one container's usage, summed over all of a workload's Ready pods.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    api::SavedHistogram,
    config::RecommenderSettings,
    model::{PerResource, Resource},
    recommend::histogram::Histogram,
};

/// Times are Unix seconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    histograms: PerResource<Histogram>,
    /// By the start of each day. A histogram would forget a short peak.
    peaks: BTreeMap<i64, PerResource<Peak>>,
    previous: PerResource<i64>,
    /// How much time the samples cover.
    pub seconds: i64,
    last: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Peak {
    highest: i64,
    /// The most that two samples in a row have reached.
    lasting: i64,
}

impl Peak {
    fn max(self, other: Self) -> Self {
        Self { highest: self.highest.max(other.highest), lasting: self.lasting.max(other.lasting) }
    }
}

#[derive(Serialize, Deserialize)]
struct SavedDemand {
    histograms: PerResource<SavedHistogram>,
    peaks: BTreeMap<i64, PerResource<Peak>>,
    seconds: i64,
    last: i64,
}

impl Demand {
    pub fn starting(time: i64) -> Self {
        Self {
            histograms: PerResource::from_fn(Histogram::new),
            peaks: BTreeMap::new(),
            previous: PerResource::default(),
            seconds: 0,
            last: time,
        }
    }

    pub fn observe(&mut self, time: i64, total: PerResource<Option<i64>>, settings: &RecommenderSettings) {
        self.seconds = match time - self.last {
            // Every peak has expired.
            gap if gap >= settings.retention_seconds().max(DAY) => 0,
            gap => self.seconds.saturating_add(gap.clamp(0, LONGEST_STEP.max(settings.interval.seconds()))),
        };
        self.last = self.last.max(time);
        self.peaks.retain(|day, _| time - day < settings.retention_seconds().saturating_add(DAY));
        let peak = self.peaks.entry(time - time.rem_euclid(DAY)).or_default();
        for resource in Resource::ALL {
            if let Some(amount) = total[resource] {
                let lasting = amount.min(std::mem::replace(&mut self.previous[resource], amount));
                peak[resource] = peak[resource].max(Peak { highest: amount, lasting });
                self.histograms[resource].add(amount, 1.0, time, settings.of(resource).half_life.seconds());
            }
        }
    }

    pub fn peak(&self, resource: Resource) -> i64 {
        self.peaks.values().map(|peak| peak[resource].highest).max().unwrap_or(0)
    }

    pub fn lasting_peak(&self, resource: Resource) -> i64 {
        self.peaks.values().map(|peak| peak[resource].lasting).max().unwrap_or(0)
    }

    pub fn percentile(&self, resource: Resource, fraction: f64) -> Option<i64> {
        Some(self.histograms[resource].percentile(fraction)?.min(self.peak(resource)))
    }

    /// Keeps the longer history, with the peaks of both.
    pub fn merged(a: Option<Box<Self>>, b: Option<Box<Self>>) -> Option<Box<Self>> {
        let (mut longer, shorter) = match (a, b) {
            (Some(a), Some(b)) => {
                if a.seconds >= b.seconds {
                    (a, b)
                } else {
                    (b, a)
                }
            }
            (a, b) => return a.or(b),
        };
        for (day, other) in shorter.peaks {
            let peak = longer.peaks.entry(day).or_default();
            *peak = PerResource::from_fn(|resource| peak[resource].max(other[resource]));
        }
        Some(longer)
    }

    pub fn save(&self) -> Option<String> {
        let histograms = PerResource::from_fn(|resource| self.histograms[resource].save());
        let saved =
            SavedDemand { histograms, peaks: self.peaks.clone(), seconds: self.seconds, last: self.last };
        serde_json::to_string(&saved).ok()
    }

    /// `None` if the JSON is damaged, or has a time after `latest`. The history then begins again.
    pub fn load(json: &str, settings: &RecommenderSettings, latest: i64) -> Option<Self> {
        let SavedDemand { histograms, peaks, seconds, last } = serde_json::from_str(json).ok()?;
        let [cpu, memory] = Resource::ALL.map(|resource| {
            Histogram::load(
                resource,
                &histograms[resource],
                latest + settings.of(resource).half_life.seconds(),
            )
            .ok()
        });
        let is_valid = peaks.keys().chain([&last, &seconds]).all(|time| (0..=latest).contains(time))
            && peaks.values().all(|peak| {
                Resource::ALL.iter().all(|it| {
                    (0..=peak[*it].highest).contains(&peak[*it].lasting) && peak[*it].highest <= LARGEST_TOTAL
                })
            });
        is_valid.then_some(Self {
            histograms: PerResource { cpu: cpu?, memory: memory? },
            peaks,
            previous: PerResource::default(),
            seconds,
            last,
        })
    }
}

pub const DAY: i64 = 86_400;
/// A longer gap between two samples counts as this much history.
const LONGEST_STEP: i64 = 600;
pub const LARGEST_TOTAL: i64 = 1 << 54;
