//! The usage behind a recommendation, and each adjustment that leads from that usage to the target.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    config::Model,
    model::{Name, PerResource, Resource, Scaling},
};

/// The evidence for one container's recommendation.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub container: Name,
    /// The model that the settings or the VPA select.
    pub chosen: Model,
    /// The model that produced each resource's recommendation. `classic` is used until `adaptive` has enough
    /// samples.
    pub models: PerResource<Model>,
    pub samples: u64,
    /// The times of the first and the last sample.
    pub sampled: Option<(Timestamp, Timestamp)>,
    pub usage: PerResource<Vec<Bar>>,
    /// Each adjustment in order, with the target after it.
    pub steps: PerResource<Vec<(Adjustment, i64)>>,
}

/// The weighted share of CPU samples, or of memory peaks, between two amounts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Bar {
    pub from: i64,
    pub to: i64,
    pub share: f64,
}

/// One step in the computation of a target. Its `Display` text is the explanation that users see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Adjustment {
    Percentile(Resource, f64),
    Cheapest {
        overrun: f64,
    },
    Peak {
        days: usize,
    },
    Spread {
        usual_peak: i64,
        mean: i64,
    },
    Margin(f64),
    PodMinimum {
        resource: Resource,
        containers: usize,
    },
    /// The written request, where that is below the pod minimum.
    WrittenRequest(Resource),
    SafeLimit {
        margin: f64,
    },
    Kill,
    Throttled,
    Fetching,
    Rounded,
    Held,
    MinAllowed,
    MaxAllowed,
    ContainerMaximum(Resource),
    HpaPeak {
        resource: Resource,
        peak: i64,
        scaling: Scaling,
        headroom: f64,
    },
    HpaGrowthBound(i64),
    HpaReserve,
    HpaQuiet {
        resource: Resource,
        quiet: i64,
        scaling: Scaling,
    },
    HpaShortHistory,
    HpaCheapest,
    HpaStep(f64),
    HpaHeld,
    /// Advice, which changes no target.
    HpaHigherTarget {
        percent: u32,
        saving: f64,
    },
}

/// Records adjustments for an explanation. The default log records nothing, so ordinary passes run the same code
/// cheaply.
#[derive(Default)]
pub struct AdjustmentLog(Option<PerResource<Vec<(Adjustment, i64)>>>);

impl AdjustmentLog {
    pub fn recording() -> Self {
        Self(Some(PerResource::default()))
    }

    /// Records an adjustment, unless it leaves the target unchanged.
    pub fn note(&mut self, resource: Resource, adjustment: Adjustment, target: i64) {
        if let Some(steps) = &mut self.0
            && (matches!(adjustment, Adjustment::HpaHigherTarget { .. })
                || steps[resource].last().is_none_or(|(_, before)| *before != target))
        {
            steps[resource].push((adjustment, target));
        }
    }

    /// Replaces the adjustments of a resource so far.
    pub fn restart(&mut self, resource: Resource, steps: &[(Adjustment, i64)]) {
        self.0.iter_mut().for_each(|all| all[resource].clear());
        steps.iter().for_each(|(adjustment, target)| self.note(resource, *adjustment, *target));
    }

    pub fn into_steps(self) -> PerResource<Vec<(Adjustment, i64)>> {
        self.0.unwrap_or_default()
    }
}

impl Adjustment {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Percentile(..) => "Percentile",
            Self::Cheapest { .. } => "Cheapest",
            Self::Peak { .. } => "Peak",
            Self::Spread { .. } => "Spread",
            Self::Margin(_) => "Margin",
            Self::PodMinimum { .. } | Self::WrittenRequest(_) => "PodMinimum",
            Self::SafeLimit { .. } => "SafeLimit",
            Self::Kill => "OomKill",
            Self::Throttled => "Throttled",
            Self::Fetching => "FetchingHistory",
            Self::Rounded => "Rounded",
            Self::Held => "Held",
            Self::MinAllowed => "MinAllowed",
            Self::MaxAllowed => "MaxAllowed",
            Self::ContainerMaximum(_) => "ContainerMaximum",
            Self::HpaPeak { .. } => "HpaPeak",
            Self::HpaGrowthBound(_) => "HpaGrowthBound",
            Self::HpaReserve => "HpaReserve",
            Self::HpaQuiet { .. } => "HpaQuiet",
            Self::HpaShortHistory => "HpaShortHistory",
            Self::HpaCheapest => "HpaCheapest",
            Self::HpaStep(_) => "HpaStep",
            Self::HpaHeld => "HpaHeld",
            Self::HpaHigherTarget { .. } => "HpaHigherTarget",
        }
    }
}

impl fmt::Display for Adjustment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = |fraction: f64| (fraction * 1000.0).round() / 10.0;
        match *self {
            Self::Percentile(resource, fraction) => {
                let of = if resource == Resource::Cpu { "samples" } else { "peaks, OOM kills included," };
                write!(f, "{}% of the {of} are below this, counting recent ones more", percent(fraction))
            }
            Self::Cheapest { overrun } => write!(
                f,
                "the best trade-off between idle CPU and overruns: usage would exceed it {}% of the time",
                percent(overrun)
            ),
            Self::Peak { days: 1 } => f.write_str("the peak of the last day"),
            Self::Peak { days } => write!(f, "the peak of the last {days} days"),
            Self::Spread { usual_peak, mean } => {
                let [peak, mean] = [usual_peak, mean].map(|bytes| Resource::Memory.roughly(bytes));
                write!(
                    f,
                    "raised because usage varies: the daily peak is usually {peak}, and the mean is {mean}"
                )
            }
            Self::Margin(fraction) => write!(f, "plus a margin of {}%", percent(fraction)),
            Self::PodMinimum { resource, containers: 1 } => {
                write!(f, "raised to recommender.{resource}.podMinimum")
            }
            Self::PodMinimum { resource, containers } => {
                write!(f, "raised to recommender.{resource}.podMinimum, which {containers} containers share")
            }
            Self::WrittenRequest(resource) => {
                write!(
                    f,
                    "raised toward recommender.{resource}.podMinimum, but not above the written request"
                )
            }
            Self::SafeLimit { margin } => {
                write!(
                    f,
                    "raised so that the limit, which follows the request, is over {}% above the peak",
                    percent(margin)
                )
            }
            Self::Kill => f.write_str("raised after an OOM kill"),
            Self::Throttled => f.write_str("raised because throttling hides how much the container needs"),
            Self::Fetching => f.write_str("kept as published while earlier usage is loaded"),
            Self::Rounded => f.write_str("rounded as the settings or the VPA ask"),
            Self::Held => f.write_str("kept at the published target, which is still within the bounds"),
            Self::MinAllowed => f.write_str("raised to the VPA's minAllowed"),
            Self::MaxAllowed => f.write_str("lowered to the VPA's maxAllowed"),
            Self::HpaPeak { peak: 0, .. } => {
                f.write_str("the lowest request allowed, as no two samples in a row have shown any demand")
            }
            Self::HpaPeak { resource, peak, scaling, headroom } => write!(
                f,
                "this container's share of the workload's peak of {} plus {}%, spread across the HPA's maxReplicas ({}) at its target of {}%",
                resource.roughly(peak),
                percent(headroom),
                scaling.max_replicas,
                scaling.target_percent
            ),
            Self::HpaGrowthBound(times) => {
                write!(f, "lowered to {times} times the written request; set maxAllowed to allow more")
            }
            Self::HpaReserve => f.write_str(
                "raised so that twice the highest sample would fit, but not above the written request",
            ),
            Self::HpaQuiet { resource, quiet, scaling } => write!(
                f,
                "raised so that minReplicas ({}) easily carry the quiet hours' {}, but not above the written request",
                scaling.min_replicas,
                resource.roughly(quiet)
            ),
            Self::HpaShortHistory => {
                f.write_str("the lowest request until more of the workload's demand has been seen")
            }
            Self::HpaCheapest => {
                f.write_str("raised because a lower request would add replicas, and save little or nothing")
            }
            Self::HpaStep(cut) => {
                write!(f, "raised because the request falls by at most {}% at a time", percent(cut))
            }
            Self::HpaHeld => f.write_str("kept at the pods' request, which is near enough"),
            Self::HpaHigherTarget { percent, saving } => {
                write!(
                    f,
                    "an HPA target of {percent}% would save {:.0}% of what the replicas request",
                    saving * 100.0
                )
            }
            Self::ContainerMaximum(resource) => {
                write!(f, "lowered to recommender.{resource}.containerMaximum")
            }
        }
    }
}
