//! What a recommendation rests on, and each step from there to its target.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    config::Model,
    model::{Name, PerResource, Resource},
};

/// One container's.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub container: Name,
    pub chosen: Model,
    /// Those that gave the figures: `classic` serves while `adaptive` learns.
    pub models: PerResource<Model>,
    pub samples: u64,
    pub sampled: Option<(Timestamp, Timestamp)>,
    pub usage: PerResource<Vec<Bar>>,
    pub steps: PerResource<Vec<(Adjustment, i64)>>,
}

/// The weighted share of CPU samples, or of memory peaks, between two amounts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Bar {
    pub from: i64,
    pub to: i64,
    pub share: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Adjustment {
    Percentile(Resource, f64),
    Cheapest { overrun: f64 },
    Peak { days: usize },
    Spread { usual_peak: i64, mean: i64 },
    Margin(f64),
    PodMinimum { resource: Resource, containers: usize },
    SafeLimit { margin: f64 },
    Kill,
    Fetching,
    Rounded,
    Held,
    MinAllowed,
    MaxAllowed,
    ContainerMaximum(Resource),
}

/// Takes notes only for an explanation, so that the same code serves every pass.
#[derive(Default)]
pub struct AdjustmentLog(Option<PerResource<Vec<(Adjustment, i64)>>>);

impl AdjustmentLog {
    pub fn recording() -> Self {
        Self(Some(PerResource::default()))
    }

    /// A step that leaves the target as it was is not noted.
    pub fn note(&mut self, resource: Resource, adjustment: Adjustment, target: i64) {
        if let Some(steps) = &mut self.0
            && steps[resource].last().is_none_or(|(_, before)| *before != target)
        {
            steps[resource].push((adjustment, target));
        }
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
            Self::PodMinimum { .. } => "PodMinimum",
            Self::SafeLimit { .. } => "SafeLimit",
            Self::Kill => "OomKill",
            Self::Fetching => "FetchingHistory",
            Self::Rounded => "Rounded",
            Self::Held => "Held",
            Self::MinAllowed => "MinAllowed",
            Self::MaxAllowed => "MaxAllowed",
            Self::ContainerMaximum(_) => "ContainerMaximum",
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
                "the best trade between idle CPU and running above the request, which it would {}% of the time",
                percent(overrun)
            ),
            Self::Peak { days: 1 } => f.write_str("the peak of the last day"),
            Self::Peak { days } => write!(f, "the peak of the last {days} days"),
            Self::Spread { usual_peak, mean } => {
                let [peak, mean] = [usual_peak, mean].map(|bytes| Resource::Memory.roughly(bytes));
                write!(f, "raised for its spread: a day's peak is usually {peak}, and its mean {mean}")
            }
            Self::Margin(fraction) => write!(f, "plus a margin of {}%", percent(fraction)),
            Self::PodMinimum { resource, containers: 1 } => {
                write!(f, "raised to recommender.{resource}.podMinimum")
            }
            Self::PodMinimum { resource, containers } => {
                write!(f, "raised to recommender.{resource}.podMinimum, which {containers} containers share")
            }
            Self::SafeLimit { margin } => {
                write!(
                    f,
                    "raised so that the limit, which follows the request, is over {}% above the peak",
                    percent(margin)
                )
            }
            Self::Kill => f.write_str("raised after an OOM kill"),
            Self::Fetching => f.write_str("kept as published while earlier usage is loaded"),
            Self::Rounded => f.write_str("rounded as the settings or the VPA ask"),
            Self::Held => f.write_str("the published target stands, as it is within the bounds"),
            Self::MinAllowed => f.write_str("raised to the VPA's minAllowed"),
            Self::MaxAllowed => f.write_str("lowered to the VPA's maxAllowed"),
            Self::ContainerMaximum(resource) => {
                write!(f, "lowered to recommender.{resource}.containerMaximum")
            }
        }
    }
}
