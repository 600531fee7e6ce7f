//! Estimates a container's needs from its history, before the VPA's policy is applied.

use super::{
    adaptive::Profile,
    classic::{self, scale},
    evidence::{Adjustment, AdjustmentLog},
    history::ContainerHistory,
};
use crate::{
    config::{Model, RecommenderSettings},
    model::{PerResource, Resource},
};

/// A target with its lower and upper bounds, in millicores or bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub lower: i64,
    pub target: i64,
    pub upper: i64,
}

/// The inputs to an estimate other than the history. The default describes a pod's only container, without limits.
#[derive(Default)]
pub struct EstimateInputs {
    /// How many other containers share the pod's minimum.
    pub siblings: usize,
    /// The written requests, or 0.
    pub written: PerResource<i64>,
    /// Whether a new memory request brings a new limit.
    pub controls_limits: bool,
    /// The written memory request as a share of its limit. Only `adaptive` needs it.
    pub share_of_limit: f64,
    /// The memory limit that stays however low the request goes, or 0. Only `adaptive` needs it.
    pub kept_limit: i64,
    /// The CPU that a container is given while throttling hides its need, or 0.
    pub starved_cpu: i64,
    pub wants_whole_cores: bool,
    /// The last recommendation, with its uncapped target.
    pub published: PerResource<Option<Estimate>>,
    /// Whether earlier usage is still being loaded. `published` may be based on that usage, so meanwhile no amount
    /// falls below `published`.
    pub is_fetching: bool,
}

impl Estimate {
    pub fn flat(amount: i64) -> Self {
        Self { lower: amount, target: amount, upper: amount }
    }

    pub fn map(self, change: impl Fn(i64) -> i64) -> Self {
        Self { lower: change(self.lower), target: change(self.target), upper: change(self.upper) }
    }

    pub(super) fn at_least(self, floor: Self) -> Self {
        let target = self.target.max(floor.target);
        Self {
            lower: self.lower.max(floor.lower).min(target),
            target,
            upper: self.upper.max(floor.upper).max(target),
        }
    }
}

impl ContainerHistory {
    /// `settings` are the container's own, and `now` is in Unix seconds.
    pub(super) fn estimates(
        &self,
        settings: &RecommenderSettings,
        inputs: &EstimateInputs,
        now: i64,
        adjustments: &mut AdjustmentLog,
    ) -> PerResource<Option<Estimate>> {
        let mut estimates =
            PerResource::from_fn(|resource| self.estimate(resource, settings, inputs, now, adjustments));
        // `adaptive` keeps both published targets until either leaves its bounds, so that one restart updates both.
        let published_targets = PerResource::from_fn(|resource| {
            self.profile_in_use(resource, settings)
                .and(inputs.published[resource])
                .map(|published| published.target)
        });
        let is_within_bounds = |resource| match (estimates[resource], published_targets[resource]) {
            (Some(fresh), Some(target)) => (fresh.lower..=fresh.upper).contains(&target),
            _ => true,
        };
        if Resource::ALL.into_iter().all(is_within_bounds) {
            for resource in Resource::ALL {
                if let (Some(fresh), Some(target)) = (&mut estimates[resource], published_targets[resource]) {
                    fresh.target = target;
                    adjustments.note(resource, Adjustment::Held, target);
                }
            }
        }
        estimates
    }

    pub(super) fn profile_in_use(
        &self,
        resource: Resource,
        settings: &RecommenderSettings,
    ) -> Option<&Profile> {
        let (profile, (began, _)) = self.profile.as_deref().zip(self.sampled)?;
        (settings.model == Model::Adaptive && profile.is_ready(resource, began.as_second()))
            .then_some(profile)
    }

    fn estimate(
        &self,
        resource: Resource,
        settings: &RecommenderSettings,
        inputs: &EstimateInputs,
        now: i64,
        adjustments: &mut AdjustmentLog,
    ) -> Option<Estimate> {
        let (profile, containers) = (self.profile_in_use(resource, settings), inputs.siblings + 1);
        let share = scale(resource.amount(settings.of(resource).pod_minimum), 1.0 / containers as f64);
        // The minimum must not make a container cost more than it was written to, if that is enough for it.
        let written = inputs.written[resource];
        let fraction = settings.of(resource).target_percentile.get();
        let keeps_written =
            (1..share).contains(&written) && self.histograms[resource].is_at_most(fraction, written);
        let minimum = if keeps_written { written } else { share };
        let published = inputs.published[resource].filter(|_| inputs.is_fetching);
        let modelled = profile
            .and_then(|profile| profile.estimate(resource, minimum, adjustments))
            .or_else(|| classic::estimate(self, resource, settings, adjustments));
        let mut estimate = modelled.or(published)?;
        let mut raise = |adjustment, floor| {
            estimate = estimate.at_least(floor);
            adjustments.note(resource, adjustment, estimate.target);
        };
        if modelled.is_some() {
            let adjustment = if keeps_written {
                Adjustment::WrittenRequest(resource)
            } else {
                Adjustment::PodMinimum { resource, containers }
            };
            raise(adjustment, Estimate::flat(minimum));
        }
        if resource == Resource::Memory && inputs.controls_limits {
            // Usage above the request does little harm, but usage above the limit kills the container.
            let (peak, margin) = (profile.and_then(|profile| profile.memory.peak()), settings.limit_margin());
            if let Some(peak) = peak.filter(|peak| scale(*peak, 1.0 + margin) > inputs.kept_limit) {
                let [lower, target, upper] = [0.0, 0.05, 0.12]
                    .map(|slack| scale(peak, (1.0 + margin + slack) * inputs.share_of_limit));
                raise(Adjustment::SafeLimit { margin }, Estimate { lower, target, upper });
            }
            raise(Adjustment::Kill, Estimate::flat(self.oom_floor_at(now, settings)));
        }
        if resource == Resource::Cpu && inputs.controls_limits {
            raise(Adjustment::Throttled, Estimate::flat(inputs.starved_cpu));
        }
        published.into_iter().for_each(|published| raise(Adjustment::Fetching, published));

        let wants_cores = resource == Resource::Cpu && settings.integer_cpu && inputs.wants_whole_cores;
        let estimate = estimate.map(|amount| {
            let amount = round_up(amount, resource.amount(settings.of(resource).round_up_to));
            let is_humanized = resource == Resource::Memory && settings.humanize_memory;
            round_up(
                if is_humanized { humanized(amount) } else { amount },
                if wants_cores { 1000 } else { 1 },
            )
        });
        adjustments.note(resource, Adjustment::Rounded, estimate.target);
        Some(estimate)
    }
}

fn round_up(amount: i64, step: i64) -> i64 {
    if step > 1 { amount.saturating_add((step - amount % step) % step) } else { amount }
}

/// Rounds to two decimals of the largest unit from Ki to Ti that fits, and then up to a whole byte.
fn humanized(bytes: i64) -> i64 {
    let Some(unit) = [1 << 40, 1 << 30, 1 << 20, 1 << 10].into_iter().find(|unit| bytes >= *unit) else {
        return bytes;
    };
    let (bytes, unit) = (i128::from(bytes), i128::from(unit));
    let hundredths = (bytes * 100 + unit / 2) / unit;
    i64::try_from((hundredths * unit + 99) / 100).unwrap_or(i64::MAX)
}
