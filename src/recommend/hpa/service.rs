//! Chooses the request for one metric of an HPA.
//!
//! The HPA runs about `demand / (request * target)` replicas. So a lower request saves only while the workload is at
//! `minReplicas`, and at other times adds replicas, each with its other requests. The demand hardly depends on the
//! request, which is why the HPA and plimsoll do not chase each other.

use super::{
    demand::{DAY, Demand},
    workload::MAX_GROWTH,
};
use crate::{
    config::RecommenderSettings,
    model::{Resource, Scaling},
    recommend::{classic::scale, evidence::Adjustment},
};

/// Requests are per pod, and summed over the containers that the metric covers.
#[derive(Clone)]
pub struct Service {
    pub resource: Resource,
    pub scaling: Scaling,
    pub written: i64,
    pub least: i64,
    pub most: i64,
    /// The request of the running pods. `None` if no pod is going to be resized.
    pub current: Option<i64>,
    /// What a replica's other requests cost, as an amount of this resource.
    pub other_requests: f64,
    pub load: Load,
}

/// The total demand of those containers.
#[derive(Clone)]
pub struct Load {
    peak: i64,
    /// The peak that two samples in a row have reached.
    lasting_peak: i64,
    /// Evenly spaced percentiles, from the lowest.
    levels: [i64; LEVELS],
    seconds: i64,
}

pub struct Goal {
    pub request: i64,
    /// A pod with less than this has to grow.
    pub lowest: i64,
    /// Whether the running pods' request is safe, and costs little more.
    pub is_current_enough: bool,
    /// Each step, with the request after it.
    pub steps: Vec<(Adjustment, i64)>,
    pub advice: Option<Adjustment>,
}

impl Load {
    /// Takes the containers to be busy at the same times.
    pub fn of(demands: &[&Demand], resource: Resource) -> Option<Self> {
        let mut load = Self {
            peak: 0,
            lasting_peak: 0,
            levels: [0; LEVELS],
            seconds: demands.iter().map(|it| it.seconds).max()?,
        };
        for demand in demands {
            load.peak = load.peak.saturating_add(demand.peak(resource));
            load.lasting_peak = load.lasting_peak.saturating_add(demand.lasting_peak(resource));
            for (at, level) in load.levels.iter_mut().enumerate() {
                *level =
                    level.saturating_add(demand.percentile(resource, (at as f64 + 0.5) / LEVELS as f64)?);
            }
        }
        Some(load)
    }
}

impl Service {
    pub fn goal(&self, settings: &RecommenderSettings) -> Goal {
        let mut steps = self.floors(settings);
        let floor = steps.last().map_or(0, |(_, request)| *request);
        let (request, lowest) = (self.cheapest(floor), scale(floor, 1.0 - TOLERANCE));
        steps.push((Adjustment::HpaCheapest, request));
        let is_history_short = self.load.seconds < settings.min_history.0.as_secs();
        let is_current_enough = self.current.is_some_and(|current| {
            (is_history_short && current >= lowest)
                || (lowest..=self.written.max(floor)).contains(&current)
                    && self.cost(current) <= self.cost(request) * (1.0 + LEAST_SAVING)
        });
        Goal { request, lowest, is_current_enough, steps, advice: self.higher_target(settings, request) }
    }

    /// Each is at least as high as the one before. Only a lasting peak raises a request above the written one.
    fn floors(&self, settings: &RecommenderSettings) -> Vec<(Adjustment, i64)> {
        let Self { resource, scaling, written, load: Load { peak, lasting_peak, levels, seconds }, .. } =
            *self;
        let for_peak = self.request_for(peak, scaling.max_replicas);
        let unproven = match seconds {
            _ if seconds < settings.min_history.0.as_secs() => written,
            ..DAY => written / 2,
            _ => 0,
        };
        let needed =
            scale(self.request_for(lasting_peak, scaling.max_replicas), 1.0 + HEADROOM).max(self.least);
        let mut floor = needed.min(self.most);
        let mut floors = vec![
            (Adjustment::HpaPeak { resource, peak: lasting_peak, scaling, headroom: HEADROOM }, needed),
            (Adjustment::HpaGrowthBound(MAX_GROWTH), floor),
        ];
        // Some of the quiet demand is each replica's idle usage. If that reached the target, the HPA would never scale in.
        let quiet = levels[0];
        for (adjustment, request) in [
            (Adjustment::HpaReserve, scale(for_peak, 2.0)),
            (
                Adjustment::HpaQuiet { resource, quiet, scaling },
                scale(self.request_for(quiet, scaling.min_replicas), 1.25),
            ),
            (Adjustment::HpaShortHistory, unproven),
        ] {
            floor = floor.max(request.min(written));
            floors.push((adjustment, floor));
        }
        floors
    }

    /// The written request stays unless another is clearly cheaper.
    fn cheapest(&self, floor: i64) -> i64 {
        let highest = self.written.max(floor);
        let lower = std::iter::successors(Some(highest), |request| {
            (*request > floor).then(|| scale(*request, 0.95).max(floor))
        });
        let cheapest = lower.min_by(|a, b| self.cost(*a).total_cmp(&self.cost(*b))).unwrap_or(highest);
        if self.cost(cheapest) * (1.0 + LEAST_SAVING) < self.cost(highest) { cheapest } else { highest }
    }

    /// The mean of what all replicas request. Replicas are not rounded, because a saving from rounding would not last.
    fn cost(&self, request: i64) -> f64 {
        let Scaling { min_replicas, max_replicas, .. } = self.scaling;
        let replicas = |level: &i64| {
            (*level as f64 / (request.max(1) as f64 * self.scaling.target()))
                .min(max_replicas.into())
                .max(min_replicas.into())
        };
        self.load.levels.iter().map(replicas).sum::<f64>() / LEVELS as f64
            * (request as f64 + self.other_requests)
    }

    /// The request at which this many replicas carry the demand at the HPA's target.
    fn request_for(&self, demand: i64, replicas: u32) -> i64 {
        scale(demand, 1.0 / (self.scaling.target() * f64::from(replicas))) + 1
    }

    fn higher_target(&self, settings: &RecommenderSettings, best: i64) -> Option<Adjustment> {
        let percent = self.scaling.target_percent.saturating_add(15).min(90);
        let other = Self { scaling: Scaling { target_percent: percent, ..self.scaling }, ..self.clone() };
        let floor = other.floors(settings).last()?.1;
        let saving = 1.0 - other.cost(other.cheapest(floor)) / self.cost(best);
        (saving >= 0.01).then_some(Adjustment::HpaHigherTarget { percent, saving })
    }
}

const LEVELS: usize = 20;
const HEADROOM: f64 = 0.15;
/// How far a request may be below its floors before it is raised.
const TOLERANCE: f64 = 0.05;
const LEAST_SAVING: f64 = 0.05;
