//! The usage history of one container name, across all of a workload's pods.

use std::{collections::BTreeMap, num::NonZeroI64, ops::Range};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    adaptive::Profile, backfill::BackfillState, classic::scale, coverage::Coverage, freshness,
    histogram::Histogram, hpa::Demand,
};
use crate::{
    cluster::MemorySize,
    config::{Model, RecommenderSettings},
    model::{Kill, Name, PerResource, Resource},
};

#[derive(Clone, Debug, PartialEq)]
pub struct ContainerHistory {
    pub(super) histograms: PerResource<Histogram>,
    /// The `adaptive` model's state. It is kept from the time that the model is first chosen.
    pub(super) profile: Option<Box<Profile>>,
    /// Kept while an HPA scales the workload on a request.
    pub(super) demand: Option<Box<Demand>>,
    /// The times of the first and the last sample.
    pub(super) sampled: Option<(Timestamp, Timestamp)>,
    pub(super) samples: u64,
    pub(super) coverage: PerResource<Coverage>,
    pub(super) pods: BTreeMap<Name, PodSamples>,
    pub(super) oom_floor: Option<OomFloor>,
    /// A period, in Unix seconds, during which no daemon took samples and which has not been backfilled yet.
    pub(super) outage: Option<Range<i64>>,
    pub(super) backfill_state: BackfillState,
    pub(super) unsaved: Unsaved,
}

/// The most urgent kind of change since the last checkpoint, in rising order of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsaved {
    Nothing,
    Samples,
    RaisedPeak,
    Kill,
}

/// The lowest memory recommendation for a container that was OOM-killed at its limit. One kill among many replicas
/// does not move a percentile, so without this floor the next pod would get the same limit and be killed too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OomFloor {
    pub bytes: i64,
    /// The time of the kill, in Unix seconds.
    pub since: i64,
}

/// The samples of one pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PodSamples {
    /// The Unix millisecond of the last sample. An `Option<Timestamp>` takes three times the room, for every container.
    last: Option<NonZeroI64>,
    pub window: Option<MemoryWindow>,
}

/// Memory enters the histogram as one peak per window, dated at the window's end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct MemoryWindow {
    /// In Unix seconds.
    pub end: i64,
    /// The bytes that this window has added to the histogram: `usage`, or more after a kill.
    pub peak: i64,
    /// The highest sampled usage. The bump after a kill is computed from this and never from `peak`, so that
    /// repeated kills do not compound.
    usage: i64,
    /// The time of the pod's latest kill. The pod's status keeps showing that kill, so this stops it from being
    /// counted again, even after the daemon restarts.
    #[serde(skip_serializing_if = "Option::is_none")]
    killed: Option<i64>,
}

/// No machine has more than this, so a larger sample is a fault in the metrics source, such as a wrapped counter.
pub(super) const LARGEST_SAMPLE: PerResource<i64> = PerResource { cpu: 10_000_000, memory: 1 << 48 };

impl Default for ContainerHistory {
    fn default() -> Self {
        Self {
            histograms: PerResource::from_fn(Histogram::new),
            profile: None,
            demand: None,
            sampled: None,
            samples: 0,
            coverage: PerResource::default(),
            pods: BTreeMap::new(),
            oom_floor: None,
            outage: None,
            backfill_state: BackfillState::Due,
            unsaved: Unsaved::Nothing,
        }
    }
}

impl ContainerHistory {
    /// Records a sample if it is newer than the pod's last sample. The metrics API repeats a sample until it has a
    /// newer one.
    pub fn observe(
        &mut self,
        pod: &Name,
        time: Timestamp,
        usage: PerResource<Option<i64>>,
        settings: &RecommenderSettings,
    ) {
        let pod_samples = self.pods.entry(pod.clone()).or_default();
        let millisecond = NonZeroI64::new(time.as_millisecond());
        if pod_samples.last.is_some() && pod_samples.last >= millisecond {
            return;
        }
        pod_samples.last = millisecond;
        let measured = |resource: Resource| {
            usage[resource].filter(|amount| (0..=LARGEST_SAMPLE[resource]).contains(amount))
        };

        for resource in Resource::ALL {
            if let Some(amount) = measured(resource) {
                self.add(pod, resource, time, amount, 1.0, settings);
                self.coverage[resource].add_sample(time.as_second(), settings);
            }
        }
        if Resource::ALL.into_iter().any(|resource| measured(resource).is_some()) {
            self.extend_to(time);
            self.samples = self.samples.saturating_add(1);
            self.unsaved = self.unsaved.max(Unsaved::Samples);
        }
    }

    /// `weight` is the number of live samples that the point stands for.
    pub(super) fn add(
        &mut self,
        pod: &Name,
        resource: Resource,
        time: Timestamp,
        amount: i64,
        weight: f64,
        settings: &RecommenderSettings,
    ) {
        let second = time.as_second();
        match resource {
            Resource::Cpu => {
                self.histograms.cpu.add(
                    amount,
                    CPU_WEIGHT * weight,
                    second,
                    settings.cpu.half_life.seconds(),
                );
            }
            Resource::Memory => self.observe_memory(pod, time, amount, settings),
        }
        if let Some(profile) = self.profile(second, settings) {
            profile.add(resource, amount, weight, second);
        }
    }

    fn profile(&mut self, time: i64, settings: &RecommenderSettings) -> Option<&mut Profile> {
        if settings.model == Model::Adaptive && self.profile.is_none() {
            self.profile = Some(Box::new(Profile::starting(time)));
        }
        self.profile.as_deref_mut()
    }

    /// Adds the histograms, coverage and profile of an earlier period.
    pub(super) fn merge_earlier(&mut self, other: &Self, settings: &RecommenderSettings) {
        for resource in Resource::ALL {
            self.histograms[resource]
                .merge(&other.histograms[resource], settings.of(resource).half_life.seconds());
            self.coverage[resource].add(other.coverage[resource]);
        }
        match (&mut self.profile, &other.profile, self.sampled) {
            (Some(ours), Some(theirs), sampled) => {
                ours.merge(theirs, sampled.map_or(i64::MAX / 2, |(first, _)| first.as_second()))
            }
            (ours @ None, theirs, None) => ours.clone_from(theirs),
            _ => {}
        }
    }

    pub(super) fn observe_memory(
        &mut self,
        pod: &Name,
        time: Timestamp,
        bytes: i64,
        settings: &RecommenderSettings,
    ) {
        let pod_samples = self.pods.entry(pod.clone()).or_default();
        let before = pod_samples.window;
        let window = pod_samples.raise_peak(bytes, time.as_second(), &mut self.histograms.memory, settings);
        window.usage = window.usage.max(bytes);
        if before != Some(*window) {
            self.unsaved = self.unsaved.max(Unsaved::RaisedPeak);
        }
    }

    pub(super) fn extend_to(&mut self, time: Timestamp) {
        self.sampled =
            Some(self.sampled.map_or((time, time), |(first, last)| (first.min(time), last.max(time))));
    }

    /// Counts a kill as usage somewhat above the greater of the request and the sampled peak. Returns false if the
    /// kill is too old or has been counted already.
    pub fn observe_kill(
        &mut self,
        pod: &Name,
        kill: &Kill,
        killed_at: MemorySize,
        written: MemorySize,
        settings: &RecommenderSettings,
    ) -> bool {
        let time = kill.at.as_second();
        let latest = self.sampled.map_or(time, |(_, last)| last.as_second());
        let pod_samples = self.pods.entry(pod.clone()).or_default();
        if time < latest - settings.memory_window.seconds()
            || pod_samples.window.is_some_and(|window| window.killed >= Some(time))
        {
            return false;
        }
        let bump = |bytes| settings.oom_bump(bytes);
        let request = killed_at.request.unwrap_or(0);
        let bumped = bump(
            kill.usage_at_eviction
                .unwrap_or(request)
                .max(pod_samples.window.map_or(0, |window| window.usage)),
        );
        pod_samples.raise_peak(bumped, time, &mut self.histograms.memory, settings).killed = Some(time);
        if let Some(profile) = self.profile(time, settings) {
            profile.memory.add_kill(bumped, time);
        }

        if let Some(limit_at_kill) = killed_at.limit.filter(|_| kill.usage_at_eviction.is_none()) {
            // The limit at the kill may have been higher than the written ratio gives. So compute the request that,
            // at the written ratio, gives a limit above that limit.
            let share = written.request.zip(written.limit);
            let request_for_bumped_limit =
                share.map_or(0, |(request, limit)| scale(bump(limit_at_kill), request as f64 / limit as f64));
            let bytes = bumped.max(request_for_bumped_limit).max(self.oom_floor_at(time, settings));
            self.oom_floor = Some(OomFloor { bytes, since: time });
        }
        self.unsaved = Unsaved::Kill;
        true
    }

    pub fn oom_floor_at(&self, time: i64, settings: &RecommenderSettings) -> i64 {
        self.oom_floor
            .filter(|floor| time.saturating_sub(floor.since) < settings.retention_seconds())
            .map_or(0, |floor| floor.bytes)
    }

    /// The time from the first sample to the last.
    pub fn span(&self) -> SignedDuration {
        self.sampled.map_or(SignedDuration::ZERO, |(first, last)| last.duration_since(first))
    }

    /// How much time the samples of a resource cover. This is zero once the metrics source has stopped reporting
    /// the resource while it still reports the other resource.
    pub fn covered(&self, resource: Resource, settings: &RecommenderSettings) -> SignedDuration {
        let Coverage { seconds, last } = self.coverage[resource];
        let behind =
            self.sampled.zip(last).map(|((_, latest), last)| latest.as_second().saturating_sub(last));
        let is_current = behind.is_some_and(|behind| behind <= freshness::longest_gap(settings).as_secs());
        SignedDuration::from_secs(if is_current { seconds } else { 0 }).min(self.span())
    }

    pub fn is_empty(&self) -> bool {
        Resource::ALL.into_iter().all(|resource| self.histograms[resource].percentile(1.0).is_none())
    }

    /// Merges a stored history of the same container. If the stored history ended before this history began, the
    /// two are added. Otherwise they overlap, and the history with more samples is kept.
    pub fn reconcile(&mut self, mut stored: Self, settings: &RecommenderSettings) {
        let demand = Demand::merged(self.demand.take(), stored.demand.take());
        let stored_floor = stored.oom_floor;
        let floor = [self.oom_floor, stored_floor].into_iter().flatten().max_by_key(|floor| floor.since);
        match (self.sampled, stored.sampled) {
            (Some((first, last)), Some((stored_first, stored_last))) if stored_last < first => {
                self.merge_earlier(&stored, settings);
                self.sampled = Some((stored_first, last));
                self.samples = self.samples.saturating_add(stored.samples);
            }
            _ if stored.samples > self.samples || self.is_empty() => {
                let replaced = std::mem::replace(self, stored);
                Resource::ALL.into_iter().for_each(|resource| {
                    self.coverage[resource].merge_overlapping(replaced.coverage[resource])
                });
                self.profile = Profile::most_complete([replaced.profile, self.profile.take()]);
                replaced
                    .pods
                    .into_iter()
                    .for_each(|(pod, pod_samples)| self.keep_open_peak(pod, pod_samples, settings));
            }
            _ => {}
        }
        if floor != stored_floor {
            self.unsaved = Unsaved::Kill;
        }
        (self.oom_floor, self.demand) = (floor, demand);
    }

    /// Carries a pod's open memory window into a history that was just loaded. Upstream's checkpoints leave open
    /// windows out, so even a longer history lacks their peaks.
    fn keep_open_peak(&mut self, pod: Name, observed: PodSamples, settings: &RecommenderSettings) {
        let Some(window) = observed.window else { return };
        let stored = self.pods.get(&pod).and_then(|stored| stored.window);
        match stored {
            Some(stored)
                if stored.end > window.end || (stored.end == window.end && stored.peak >= window.peak) =>
            {
                return;
            }
            Some(stored) if stored.end == window.end => {
                stored.remove_from(&mut self.histograms.memory, settings)
            }
            _ => {}
        }
        self.histograms.memory.add(window.peak, PEAK_WEIGHT, window.end, settings.memory.half_life.seconds());
        self.pods.insert(pod, observed);
        self.unsaved = self.unsaved.max(Unsaved::RaisedPeak);
    }
}

impl MemoryWindow {
    pub(super) fn remove_from(&self, histogram: &mut Histogram, settings: &RecommenderSettings) {
        histogram.subtract(self.peak, PEAK_WEIGHT, self.end, settings.memory.half_life.seconds());
    }
}

impl PodSamples {
    pub fn new(last: Option<Timestamp>, window: MemoryWindow) -> Self {
        Self { last: last.and_then(|time| NonZeroI64::new(time.as_millisecond())), window: Some(window) }
    }

    pub fn last(&self) -> Option<Timestamp> {
        Timestamp::from_millisecond(self.last?.get()).ok()
    }

    /// Raises the current window's peak to `bytes`, or starts a new window if `time` is past the end of the current
    /// window.
    fn raise_peak(
        &mut self,
        bytes: i64,
        time: i64,
        histogram: &mut Histogram,
        settings: &RecommenderSettings,
    ) -> &mut MemoryWindow {
        let (length, half_life) = (settings.memory_window.seconds(), settings.memory.half_life.seconds());
        let window = self.window.get_or_insert(MemoryWindow { end: time, peak: 0, usage: 0, killed: None });
        if time >= window.end {
            window.end += ((time - window.end) / length + 1) * length;
            window.usage = 0;
        } else if bytes > window.peak {
            window.remove_from(histogram, settings);
        } else {
            return window;
        }
        window.peak = bytes;
        histogram.add(bytes, PEAK_WEIGHT, window.end, half_life);
        window
    }
}

const CPU_WEIGHT: f64 = 0.1;
const PEAK_WEIGHT: f64 = 1.0;
