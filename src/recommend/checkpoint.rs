//! Converts histories to checkpoints and back.
//!
//! Upstream leaves out the memory peaks whose windows are still open, and so forgets up to a day of peaks at each
//! restart. plimsoll includes those peaks and lists them in an annotation. After a restart, a pod then keeps
//! raising its listed peak instead of adding a second peak.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    CLOCK_SKEW, Histories,
    adaptive::Profile,
    coverage::Coverage,
    histogram::Histogram,
    history::{ContainerHistory, MemoryWindow, OomFloor, PodSamples, Unsaved},
    hpa::Demand,
};
use crate::{
    api::{Checkpoint, CheckpointStatus, HistoryId},
    config::RecommenderSettings,
    model::{Name, PerResource, Resource},
};

/// The state that upstream's checkpoint status has no fields for. It is stored in an annotation.
#[derive(Serialize, Deserialize)]
struct OpenWindows {
    /// The `lastUpdateTime` of the status that this describes. Upstream replaces the status but keeps the
    /// annotations, which are then out of date.
    of: Option<Timestamp>,
    pods: BTreeMap<Name, MemoryWindow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    floor: Option<OomFloor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    outage: Option<Range<i64>>,
    coverage: Option<PerResource<Coverage>>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CheckpointError {
    #[error("status.version is {0:?}, not {v}", v = Checkpoint::VERSION)]
    Version(String),
    #[error("spec.vpaObjectName or spec.containerName is missing")]
    NoOwner,
    #[error("status.{resource}Histogram {problem}")]
    Histogram { resource: Resource, problem: &'static str },
    #[error("status.lastSampleStart is before the first sample or in the future")]
    SampleTimes,
}

impl Histories {
    /// Merges a checkpoint into the history in memory, or says what is wrong with the checkpoint. No history is
    /// lost by the merge.
    pub fn restore(
        &mut self,
        checkpoint: &Checkpoint,
        settings: &RecommenderSettings,
        now: Timestamp,
    ) -> Result<(), CheckpointError> {
        let stored = ContainerHistory::from_checkpoint(checkpoint, settings, now)?;
        let HistoryId { vpa, container } = &checkpoint.history_id;
        self.entry(vpa, now).containers.entry(container.clone()).or_default().reconcile(stored, settings);
        Ok(())
    }

    /// Whether there is a history for this container of this VPA.
    pub fn holds(&self, id: &HistoryId) -> bool {
        self.container(&id.vpa, &id.container).is_some()
    }

    /// The histories that have changed since they were saved, the most urgent first.
    pub fn unsaved(&self, at_least: Unsaved) -> Vec<HistoryId> {
        let all =
            self.0.iter().flat_map(|(vpa, history)| history.containers.iter().map(move |entry| (vpa, entry)));
        let mut changed: Vec<_> = all.filter(|(_, (_, history))| history.unsaved >= at_least).collect();
        changed.sort_by_key(|(_, (_, history))| Reverse(history.unsaved));
        changed
            .into_iter()
            .map(|(vpa, (container, _))| HistoryId { vpa: vpa.clone(), container: container.clone() })
            .collect()
    }

    /// Whether the history has an unsaved kill, which should be saved without waiting for the checkpoint interval.
    pub fn has_unsaved_kill(&self, id: &HistoryId) -> bool {
        self.container(&id.vpa, &id.container).is_some_and(|history| history.unsaved == Unsaved::Kill)
    }

    pub fn checkpoint(&self, id: &HistoryId, now: Timestamp) -> Option<Checkpoint> {
        Some(self.container(&id.vpa, &id.container)?.to_checkpoint(id.clone(), now))
    }

    pub fn mark_saved(&mut self, id: &HistoryId) {
        if let Some(history) = self.0.get_mut(&id.vpa).and_then(|vpa| vpa.containers.get_mut(&id.container)) {
            history.unsaved = Unsaved::Nothing;
        }
    }
}

impl ContainerHistory {
    pub(super) fn to_checkpoint(&self, id: HistoryId, now: Timestamp) -> Checkpoint {
        let updated = Timestamp::from_second(now.as_second()).ok();
        let mut open: Vec<_> = self
            .pods
            .iter()
            .filter_map(|(pod, pod_samples)| Some((pod.clone(), pod_samples.window?)))
            .collect();
        // Annotations have a size limit. An unlisted peak is counted twice after a restart, so the highest peaks
        // are listed first.
        open.sort_by_key(|(_, window)| Reverse(window.peak));
        let mut bytes_left = MAX_OPEN_WINDOWS_BYTES;
        let listed = open.into_iter().take_while(|(pod, _)| {
            bytes_left.checked_sub(pod.len() + 110).map(|left| bytes_left = left).is_some()
        });
        Checkpoint {
            history_id: id,
            open_windows: serde_json::to_string(&OpenWindows {
                of: updated,
                pods: listed.collect(),
                floor: self.oom_floor,
                outage: self.outage.clone(),
                coverage: Some(self.coverage),
            })
            .ok(),
            profile: self.profile.as_ref().and_then(|profile| serde_json::to_string(profile).ok()),
            demand: self.demand.as_ref().and_then(|demand| demand.save()),
            status: CheckpointStatus {
                version: Checkpoint::VERSION.into(),
                last_update_time: updated,
                first_sample_start: self.sampled.map(|(first, _)| first),
                last_sample_start: self.sampled.map(|(_, last)| last),
                total_samples_count: self.samples,
                cpu_histogram: self.histograms.cpu.save(),
                memory_histogram: self.histograms.memory.save(),
            },
        }
    }

    pub(super) fn from_checkpoint(
        checkpoint: &Checkpoint,
        settings: &RecommenderSettings,
        now: Timestamp,
    ) -> Result<Self, CheckpointError> {
        let Checkpoint { history_id: id, status, open_windows, profile, demand } = checkpoint;
        if status.version != Checkpoint::VERSION {
            return Err(CheckpointError::Version(status.version.to_string()));
        }
        if id.vpa.name.is_empty() || id.container.is_empty() {
            return Err(CheckpointError::NoOwner);
        }
        // If a timestamp from the far future were loaded, real samples would have no weight and would never count
        // as new.
        let latest_valid = now + CLOCK_SKEW;
        // A memory peak is dated at the end of its window, which a VPA may have made long.
        let latest_window_end =
            latest_valid.as_second() + settings.memory_window.seconds().max(LONGEST_WINDOW);
        let load = |resource: Resource, saved| {
            let latest = latest_window_end + settings.of(resource).half_life.seconds();
            Histogram::load(resource, saved, latest)
                .map_err(|problem| CheckpointError::Histogram { resource, problem })
        };
        let histograms = PerResource {
            cpu: load(Resource::Cpu, &status.cpu_histogram)?,
            memory: load(Resource::Memory, &status.memory_histogram)?,
        };
        let sampled = status
            .first_sample_start
            .zip(status.last_sample_start)
            .filter(|_| status.total_samples_count > 0);
        if sampled.is_some_and(|(first, last)| first > last || last > latest_valid) {
            return Err(CheckpointError::SampleTimes);
        }

        let open = open_windows.as_deref().and_then(|json| serde_json::from_str::<OpenWindows>(json).ok());
        let floor =
            open.as_ref().and_then(|open| open.floor).filter(|floor| floor.since <= latest_valid.as_second());
        let outage = sampled.map(|(_, last)| last.as_second()..now.as_second());
        let unfilled = open.as_ref().and_then(|open| open.outage.clone());
        let outage = outage
            .filter(|outage| outage.end - outage.start > SHORTEST_OUTAGE)
            .or(unfilled.filter(|outage| (0..=latest_valid.as_second()).contains(&outage.end)));
        let open = open.filter(|open| open.of == status.last_update_time);
        let coverage = open.as_ref().and_then(|open| open.coverage).unwrap_or_else(|| {
            // Upstream samples once a minute. It saves no memory until the first day's window has closed.
            let seconds = i64::try_from(status.total_samples_count).unwrap_or(i64::MAX).saturating_mul(60);
            PerResource::from_fn(|resource| match sampled.zip(histograms[resource].percentile(1.0)) {
                Some(((first, last), _)) => Coverage {
                    seconds: seconds.min(last.duration_since(first).as_secs()),
                    last: Some(last.as_second()),
                },
                None => Coverage::default(),
            })
        });
        let open = open.into_iter().flat_map(|open| open.pods);
        let open = open.filter(|(_, window)| (0..=latest_window_end).contains(&window.end));
        let pods = open.map(|(pod, window)| (pod, PodSamples::new(sampled.map(|(_, last)| last), window)));
        // If the profile is missing or invalid, `adaptive` starts learning again, and `classic` is used meanwhile.
        let profile = profile.as_deref().and_then(|json| serde_json::from_str::<Box<Profile>>(json).ok());
        Ok(Self {
            histograms,
            profile: profile
                .filter(|profile| sampled.is_some_and(|(_, last)| profile.is_valid(last.as_second()))),
            sampled,
            samples: status.total_samples_count,
            demand: demand
                .as_ref()
                .and_then(|json| Demand::load(json, settings, latest_valid.as_second()))
                .map(Box::new),
            coverage,
            pods: pods.collect(),
            oom_floor: floor,
            outage,
            ..Self::default()
        })
    }
}

const MAX_OPEN_WINDOWS_BYTES: usize = 200 << 10;
const LONGEST_WINDOW: i64 = 31 * 86_400;
/// A shorter outage is not worth a Prometheus query for every VPA.
const SHORTEST_OUTAGE: i64 = 3600;
