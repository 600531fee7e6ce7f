//! What has been learnt about one container name across a workload's pods.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::histogram::Histogram;
use crate::{
    config::RecommenderSettings,
    model::{Name, PerResource, Resource, ResourceList},
};

#[derive(Clone, Debug, PartialEq)]
pub struct ContainerHistory {
    pub(super) histograms: PerResource<Histogram>,
    /// The times of the first and the last CPU sample.
    pub(super) sampled: Option<(Timestamp, Timestamp)>,
    pub(super) cpu_samples: u64,
    pub(super) pods: BTreeMap<Name, Stream>,
    pub(super) unsaved: Unsaved,
}

/// The most pressing thing that has changed since the last checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsaved {
    Nothing,
    Samples,
    RaisedPeak,
}

/// The samples of one pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Stream {
    pub last: Option<Timestamp>,
    pub window: Option<MemoryWindow>,
}

/// Memory enters the histogram as one peak per window, dated at the window's end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct MemoryWindow {
    pub end: i64,
    pub peak: i64,
}

impl Default for ContainerHistory {
    fn default() -> Self {
        Self {
            histograms: PerResource::from_fn(Histogram::new),
            sampled: None,
            cpu_samples: 0,
            pods: BTreeMap::new(),
            unsaved: Unsaved::Nothing,
        }
    }
}

impl ContainerHistory {
    /// The metrics API repeats a sample until it has a newer one, so only a newer one counts.
    pub fn observe(
        &mut self,
        pod: &Name,
        time: Timestamp,
        usage: &ResourceList,
        settings: &RecommenderSettings,
    ) {
        let stream = self.pods.entry(pod.clone()).or_default();
        if stream.last >= Some(time) {
            return;
        }
        stream.last = Some(time);
        let measured = |resource| usage.amount(resource).filter(|amount| *amount >= 0);

        if let Some(millicores) = measured(Resource::Cpu) {
            self.histograms.cpu.add(
                millicores,
                CPU_WEIGHT,
                time.as_second(),
                settings.cpu.half_life.seconds(),
            );
            self.sampled =
                Some(self.sampled.map_or((time, time), |(first, last)| (first.min(time), last.max(time))));
            self.cpu_samples = self.cpu_samples.saturating_add(1);
            self.unsaved = self.unsaved.max(Unsaved::Samples);
        }
        if let Some(bytes) = measured(Resource::Memory)
            && stream.raise_peak(bytes, time.as_second(), &mut self.histograms.memory, settings)
        {
            self.unsaved = Unsaved::RaisedPeak;
        }
    }

    /// The time from the first sample to the last.
    pub fn span(&self) -> SignedDuration {
        self.sampled.map_or(SignedDuration::ZERO, |(first, last)| last.duration_since(first))
    }

    /// Frees what was kept for pods that are gone. Their samples stay.
    pub fn retain_pods(&mut self, exists: impl Fn(&Name) -> bool) {
        self.pods.retain(|pod, _| exists(pod));
    }

    /// Takes in a stored history of the same container. One that ended before this one began is
    /// added to it. Otherwise they share samples, and the one with more of them stands.
    pub fn reconcile(&mut self, stored: Self, settings: &RecommenderSettings) {
        match (self.sampled, stored.sampled) {
            (Some((first, last)), Some((stored_first, stored_last))) if stored_last < first => {
                for resource in Resource::ALL {
                    self.histograms[resource]
                        .merge(&stored.histograms[resource], settings.of(resource).half_life.seconds());
                }
                self.sampled = Some((stored_first, last));
                self.cpu_samples = self.cpu_samples.saturating_add(stored.cpu_samples);
            }
            _ if stored.cpu_samples > self.cpu_samples || *self == Self::default() => *self = stored,
            _ => {}
        }
    }
}

impl Stream {
    /// Returns whether the histogram changed.
    fn raise_peak(
        &mut self,
        bytes: i64,
        time: i64,
        histogram: &mut Histogram,
        settings: &RecommenderSettings,
    ) -> bool {
        let (length, half_life) = (settings.memory_window.seconds(), settings.memory.half_life.seconds());
        let end = match self.window {
            None => time + length,
            Some(window) if time >= window.end => window.end + ((time - window.end) / length + 1) * length,
            Some(window) if bytes > window.peak => {
                histogram.subtract(window.peak, PEAK_WEIGHT, window.end, half_life);
                window.end
            }
            Some(_) => return false,
        };
        histogram.add(bytes, PEAK_WEIGHT, end, half_life);
        self.window = Some(MemoryWindow { end, peak: bytes });
        true
    }
}

const CPU_WEIGHT: f64 = 0.1;
const PEAK_WEIGHT: f64 = 1.0;
