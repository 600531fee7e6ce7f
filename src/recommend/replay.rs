//! Replays recorded usage through a model, and scores the requests that a pod would have had.
//!
//! The pod is resized as the updater would resize it: when a request is out of bounds, or when the pod is old
//! enough and its requests are far enough from the targets. Its usage does not depend on its size.

use jiff::{SignedDuration, Timestamp};

use super::{Estimate, estimate::EstimateInputs, evidence::AdjustmentLog, history::ContainerHistory};
use crate::{
    api::ContainerPolicy,
    config::Settings,
    model::{PerResource, Resource, TracePoint},
};

/// Scores, summed over traces.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReplayTotals {
    pub traces: u64,
    /// The sum over traces of the idle share of the requests. Divide by `traces` for the mean.
    pub slack: PerResource<f64>,
    pub samples: u64,
    /// The samples in which CPU usage was above the request.
    pub samples_over_cpu: u64,
    pub days: u64,
    /// The days on which memory usage was above the request at least once.
    pub days_over_memory: u64,
    pub resizes: u64,
}

/// The model learns from the samples in this first part of a trace, but they are not scored.
pub const WARM_UP: SignedDuration = SignedDuration::from_hours(24);

/// The recommendation after each point. The points must be in order of time.
pub fn recommendations(points: &[TracePoint], settings: &Settings) -> Vec<PerResource<Estimate>> {
    let (settings, pod, policy) = (&settings.recommender, "pod".into(), ContainerPolicy::default());
    let (mut history, mut inputs) = (ContainerHistory::default(), EstimateInputs::default());
    let after = |TracePoint { time, usage }: &TracePoint| {
        history.observe(&pod, *time, PerResource::from_fn(|resource| Some(usage[resource])), settings);
        inputs.published =
            history.estimates(settings, &inputs, time.as_second(), &mut AdjustmentLog::default());
        PerResource::from_fn(|resource| {
            let estimate = inputs.published[resource].unwrap_or(Estimate::flat(0));
            estimate.map(|amount| settings.bound(&policy, resource, amount))
        })
    };
    points.iter().map(after).collect()
}

/// Scores one trace. The totals are zero if the trace ends within the warm-up.
pub fn score(
    points: &[TracePoint],
    recommendations: &[PerResource<Estimate>],
    settings: &Settings,
) -> ReplayTotals {
    let Some((first, later)) = points.split_first() else { return ReplayTotals::default() };
    let (mut totals, mut pod) = (ReplayTotals::default(), None::<Replica>);
    let (mut requested, mut idle) = (PerResource::<f64>::default(), PerResource::<f64>::default());
    let (mut last_day, mut last_day_over) = (None, None);
    for (TracePoint { time, usage }, recommendation) in later.iter().zip(recommendations) {
        let elapsed = time.duration_since(first.time);
        if elapsed < WARM_UP {
            continue;
        }
        let next = Replica {
            requests: PerResource::from_fn(|resource| recommendation[resource].target),
            started: *time,
        };
        let pod = pod.get_or_insert(next);
        if pod.requests != next.requests && pod.needs_resize(recommendation, *time, settings) {
            (*pod, totals.resizes) = (next, totals.resizes + 1);
        }
        for resource in Resource::ALL {
            requested[resource] += pod.requests[resource] as f64;
            idle[resource] += (pod.requests[resource] - usage[resource]).max(0) as f64;
        }
        let day = elapsed.as_hours() / 24;
        totals.samples += 1;
        totals.samples_over_cpu += u64::from(usage.cpu > pod.requests.cpu);
        totals.days += u64::from(last_day.replace(day) != Some(day));
        totals.days_over_memory +=
            u64::from(usage.memory > pod.requests.memory && last_day_over.replace(day) != Some(day));
    }
    let slack = PerResource::from_fn(|resource| idle[resource] / requested[resource].max(1.0));
    ReplayTotals { traces: pod.is_some().into(), slack, ..totals }
}

#[derive(Clone, Copy)]
struct Replica {
    requests: PerResource<i64>,
    started: Timestamp,
}

impl Replica {
    fn needs_resize(
        &self,
        recommendation: &PerResource<Estimate>,
        now: Timestamp,
        settings: &Settings,
    ) -> bool {
        let is_outside = |resource| {
            !(recommendation[resource].lower..=recommendation[resource].upper)
                .contains(&self.requests[resource])
        };
        let relative_change = |resource| {
            recommendation[resource].target.abs_diff(self.requests[resource]) as f64
                / self.requests[resource].max(1) as f64
        };
        Resource::ALL.into_iter().any(is_outside)
            || now.duration_since(self.started) >= settings.updater.min_pod_age.0
                && Resource::ALL.into_iter().map(relative_change).sum::<f64>()
                    >= settings.updater.change_threshold
    }
}

impl std::iter::Sum for ReplayTotals {
    fn sum<I: Iterator<Item = Self>>(totals: I) -> Self {
        totals.fold(Self::default(), |a, b| Self {
            traces: a.traces + b.traces,
            slack: PerResource::from_fn(|resource| a.slack[resource] + b.slack[resource]),
            samples: a.samples + b.samples,
            samples_over_cpu: a.samples_over_cpu + b.samples_over_cpu,
            days: a.days + b.days,
            days_over_memory: a.days_over_memory + b.days_over_memory,
            resizes: a.resizes + b.resizes,
        })
    }
}
