//! Adds usage from Prometheus to a history: the time before its first sample, and any outage. Each period is added
//! only once.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use jiff::Timestamp;

use super::{
    CLOCK_SKEW, Histories,
    coverage::Coverage,
    history::{ContainerHistory, Unsaved},
    tuning::tuned,
};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::{RecommenderSettings, Settings},
    model::{Key, Name, PastSeries, PerResource, Resource},
};

/// The progress of loading a container's earlier usage.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum BackfillState {
    #[default]
    Due,
    Failed(String),
    FoundNothing,
    Done,
}

/// One container's missing usage. It is collected apart from the history, so that a failed load leaves the history
/// unchanged.
pub struct Backfill {
    pub container: Name,
    /// The periods to load, in Unix seconds and in order.
    pub periods: Vec<Range<i64>>,
    settings: RecommenderSettings,
    found: ContainerHistory,
    points: PerResource<u64>,
    /// The Prometheus query steps in which any pod has a point, numbered from 1970.
    steps: PerResource<BTreeSet<i64>>,
}

impl Backfill {
    pub fn has_only_memory(&self) -> bool {
        self.points.memory > 0 && self.points.cpu == 0
    }
    /// Each pod's points must arrive in order of time.
    pub fn add(&mut self, resource: Resource, PastSeries { pod, points }: &PastSeries) {
        let Self { found, settings, .. } = self;
        // A point stands for as many live samples as would have been taken during its step.
        let weight = settings.prometheus.step.seconds() as f64 / settings.interval.seconds() as f64;
        for &(time, amount) in points {
            found.add(pod, resource, time, amount, weight, settings);
            found.extend_to(time);
            self.points[resource] += 1;
            let step = settings.prometheus.step.seconds();
            let is_new_step = self.steps[resource].insert(time.as_second() / step);
            let seconds = if is_new_step { step } else { 0 };
            found.coverage[resource].add(Coverage { seconds, last: Some(time.as_second()) });
        }
    }
}

impl Histories {
    /// The backfills that a VPA's containers still need.
    pub fn backfills(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        now: Timestamp,
    ) -> Vec<Backfill> {
        let recommender = &settings.recommender;
        if !recommender.prometheus.is_enabled() || !settings.recommends_for(vpa) {
            return Vec::new();
        }
        let containers = cluster.example_pod(&vpa.target).into_iter().flat_map(|pod| pod.spec.running());
        let containers = containers.filter(|container| !vpa.policy(&container.name).is_off());
        let backfills = containers.filter_map(|container| {
            let periods = missing_periods(self.container(&vpa.key, &container.name), recommender, now);
            (!periods.is_empty()).then(|| Backfill {
                container: container.name.clone(),
                periods,
                settings: tuned(recommender, vpa, &container.name).into_owned(),
                found: ContainerHistory::default(),
                points: PerResource::default(),
                steps: PerResource::default(),
            })
        });
        backfills.collect()
    }

    pub fn finish_backfill(&mut self, vpa: &Key, backfill: Backfill, now: Timestamp) {
        let history = self.entry(vpa, now).containers.entry(backfill.container.clone()).or_default();
        let still_missing = missing_periods(Some(history), &backfill.settings, now);
        let is_still_missing = |period: &Range<i64>| {
            still_missing
                .iter()
                .any(|missing| period.end <= missing.end + CLOCK_SKEW.as_secs() && missing.start < period.end)
        };
        // If a checkpoint was loaded meanwhile, the result may overlap it. The result is then dropped, and the next
        // backfill loads the periods that are still missing.
        if backfill.periods.iter().all(is_still_missing) {
            history.apply_backfill(backfill);
        }
    }

    pub fn fail_backfill(&mut self, vpa: &Key, backfill: &Backfill, message: String, now: Timestamp) {
        self.entry(vpa, now).containers.entry(backfill.container.clone()).or_default().backfill_state =
            BackfillState::Failed(message);
    }

    /// Makes every backfill due again, because new settings may find usage that the old settings did not.
    pub fn retry_backfills(&mut self) {
        self.0
            .values_mut()
            .flat_map(|vpa| vpa.containers.iter_mut().map(|(_, history)| history))
            .for_each(|history| history.backfill_state = BackfillState::Due);
    }
}

fn missing_periods(
    history: Option<&ContainerHistory>,
    settings: &RecommenderSettings,
    now: Timestamp,
) -> Vec<Range<i64>> {
    if history.is_some_and(|history| {
        matches!(history.backfill_state, BackfillState::FoundNothing | BackfillState::Done)
    }) {
        return Vec::new();
    }
    let earliest = now.as_second() - settings.prometheus.length.0.as_secs();
    let first = history.and_then(|history| history.sampled).map_or(now, |(first, _)| first).as_second();
    let outage = history.and_then(|history| history.outage.clone());
    let periods =
        std::iter::once(earliest..first).chain(outage.map(|outage| outage.start.max(earliest)..outage.end));
    periods.filter(|period| period.end - period.start > settings.prometheus.step.seconds()).collect()
}

impl ContainerHistory {
    fn apply_backfill(&mut self, Backfill { mut found, settings, points, .. }: Backfill) {
        self.outage = None;
        let Some((first, last)) = found.sampled else {
            self.backfill_state = BackfillState::FoundNothing;
            return;
        };
        // A pod's open memory window must hold one peak, not one from Prometheus and another from live samples.
        let mut open_peaks = BTreeMap::new();
        for (pod, past) in std::mem::take(&mut found.pods) {
            match (past.window, self.pods.get(&pod).and_then(|live| live.last())) {
                (Some(window), Some(latest)) if window.end > latest.as_second() => {
                    window.remove_from(&mut found.histograms.memory, &settings);
                    open_peaks.insert(pod, (latest, window.peak));
                }
                _ => drop(self.pods.entry(pod).or_insert(past)),
            }
        }
        self.merge_earlier(&found, &settings);
        open_peaks
            .into_iter()
            .for_each(|(pod, (time, peak))| self.observe_memory(&pod, time, peak, &settings));
        [first, last].into_iter().for_each(|time| self.extend_to(time));
        let minutes =
            points.cpu.max(points.memory).saturating_mul(settings.prometheus.step.seconds().unsigned_abs())
                / 60;
        self.samples = self.samples.saturating_add(minutes.max(1));
        (self.backfill_state, self.unsaved) = (BackfillState::Done, self.unsaved.max(Unsaved::RaisedPeak));
    }
}
