//! What has been learnt about one container name across a workload's pods.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::histogram::Histogram;
use crate::{
    config::RecommenderSettings,
    model::{Name, PerResource, Resource, ResourceList},
};

#[derive(Clone, Debug, PartialEq)]
pub struct ContainerHistory {
    pub(super) histograms: PerResource<Histogram>,
    /// The times of the first and the last CPU sample.
    sampled: Option<(Timestamp, Timestamp)>,
    pub(super) cpu_samples: u64,
    pods: BTreeMap<Name, Stream>,
}

/// The samples of one pod.
#[derive(Clone, Debug, Default, PartialEq)]
struct Stream {
    last: Option<Timestamp>,
    window: Option<MemoryWindow>,
}

/// Memory enters the histogram as one peak per window, dated at the window's end.
#[derive(Clone, Copy, Debug, PartialEq)]
struct MemoryWindow {
    end: i64,
    peak: i64,
}

impl Default for ContainerHistory {
    fn default() -> Self {
        Self {
            histograms: PerResource::from_fn(Histogram::new),
            sampled: None,
            cpu_samples: 0,
            pods: BTreeMap::new(),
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
            self.cpu_samples += 1;
        }
        if let Some(bytes) = measured(Resource::Memory) {
            stream.raise_peak(bytes, time.as_second(), &mut self.histograms.memory, settings);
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
}

impl Stream {
    fn raise_peak(
        &mut self,
        bytes: i64,
        time: i64,
        histogram: &mut Histogram,
        settings: &RecommenderSettings,
    ) {
        let (length, half_life) = (settings.memory_window.seconds(), settings.memory.half_life.seconds());
        let end = match self.window {
            None => time + length,
            Some(window) if time >= window.end => window.end + ((time - window.end) / length + 1) * length,
            Some(window) if bytes > window.peak => {
                histogram.subtract(window.peak, PEAK_WEIGHT, window.end, half_life);
                window.end
            }
            Some(_) => return,
        };
        histogram.add(bytes, PEAK_WEIGHT, end, half_life);
        self.window = Some(MemoryWindow { end, peak: bytes });
    }
}

const CPU_WEIGHT: f64 = 0.1;
const PEAK_WEIGHT: f64 = 1.0;
