//! Why a pod is evicted, and why it is not.

use std::fmt;

use jiff::Timestamp;

use crate::{
    api::UpdateMode,
    cluster::Upstream,
    config::Period,
    fit::{Obstacle, Unmodelled},
    model::{Name, Quantity, Resource, counted, joined},
    sizing::{Change, Source, Untouched},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Motive {
    NoRequest { container: Name, resource: Resource },
    BelowLowerBound { container: Name, resource: Resource, request: Quantity, bound: Quantity },
    AboveUpperBound { container: Name, resource: Resource, request: Quantity, bound: Quantity },
    Drifted { difference: f64, min_age: Period },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    Upstream(Upstream),
    Mode(UpdateMode),
    Untouched(Untouched),
    Boosted,
    WouldStarve { change: Box<Change>, cause: Option<Box<Source>> },
    RightSize,
    SmallChange { difference: f64, threshold: f64 },
    Young { difference: f64, min_age: Period },
    Unscheduled,
    Job,
    LowConfidence,
    EvictionRequirements,
    Rollout,
    CameBackUnchanged { pod: Name, until: Timestamp },
    Budget { ready: u32, replicas: u32, tolerated: u32 },
    TooFewReplicas { live: u32, min_replicas: u32 },
    NoPlace { node: Name, obstacles: Vec<Obstacle>, unmodelled: Option<Unmodelled> },
}

impl Motive {
    pub fn label(&self) -> &'static str {
        match self {
            Self::NoRequest { .. } => "NoRequest",
            Self::BelowLowerBound { .. } => "BelowLowerBound",
            Self::AboveUpperBound { .. } => "AboveUpperBound",
            Self::Drifted { .. } => "Drifted",
        }
    }
}

impl Hold {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Upstream(_) => "UpstreamActive",
            Self::Mode(_) => "UpdateMode",
            Self::Untouched(cause) => cause.label(),
            Self::Boosted => "Boosted",
            Self::WouldStarve { .. } => "WouldStarve",
            Self::RightSize => "RightSize",
            Self::SmallChange { .. } => "SmallChange",
            Self::Young { .. } => "Young",
            Self::Unscheduled => "Unscheduled",
            Self::Job => "Job",
            Self::LowConfidence => "LowConfidence",
            Self::EvictionRequirements => "EvictionRequirements",
            Self::CameBackUnchanged { .. } => "CameBackUnchanged",
            Self::Rollout => "Rollout",
            Self::Budget { .. } => "Budget",
            Self::TooFewReplicas { .. } => "TooFewReplicas",
            Self::NoPlace { .. } => "NoPlace",
        }
    }

    /// Whether the pod is at the wrong size and will stay so until someone steps in.
    pub fn is_stuck(&self) -> bool {
        matches!(
            self,
            Self::EvictionRequirements
                | Self::CameBackUnchanged { .. }
                | Self::TooFewReplicas { .. }
                | Self::NoPlace { .. }
        )
    }
}

impl fmt::Display for Motive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRequest { container, resource } => write!(f, "{container} has no {resource} request"),
            Self::BelowLowerBound { container, resource, request, bound } => {
                write!(f, "{container} requests {resource} {request}, below the lower bound of {bound}")
            }
            Self::AboveUpperBound { container, resource, request, bound } => {
                write!(f, "{container} requests {resource} {request}, above the upper bound of {bound}")
            }
            Self::Drifted { difference, min_age } => {
                write!(f, "it has run for over {min_age} and its requests are {} off", percent(*difference))
            }
        }
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mode(UpdateMode::InPlace) => {
                f.write_str("updateMode InPlace never evicts, and this version does not resize in place")
            }
            Self::Mode(mode) => write!(f, "updateMode is {mode}"),
            Self::Upstream(upstream) => upstream.fmt(f),
            Self::Untouched(cause) => cause.fmt(f),
            Self::Boosted => f.write_str("it holds a start-up boost"),
            Self::WouldStarve { change, cause } => {
                write!(f, "a replacement would fall further below the target ({change})")?;
                cause.iter().try_for_each(|cause| write!(f, ": {cause}"))
            }
            Self::RightSize => f.write_str("a replacement would be no closer to the target"),
            Self::SmallChange { difference, threshold } => write!(
                f,
                "its requests would change by {}, less than updater.changeThreshold ({})",
                percent(*difference),
                percent(*threshold)
            ),
            Self::Young { difference, min_age } => write!(
                f,
                "its requests are {} off but within bounds, and it is younger than updater.minPodAge ({min_age})",
                percent(*difference)
            ),
            Self::Unscheduled => f.write_str("it has no node yet"),
            Self::Job => f.write_str("evicting a Job's pod would lose its work"),
            Self::LowConfidence => f.write_str(
                "it would shrink, and history is shorter than recommender.minHistory or still loading",
            ),
            Self::EvictionRequirements => {
                f.write_str("the change does not meet updatePolicy.evictionRequirements")
            }
            Self::Rollout => f.write_str("its workload is rolling out"),
            Self::CameBackUnchanged { pod, until } => write!(
                f,
                "after the last eviction, {pod} was created at the old size, so no other is evicted before {until:.0}; \
                 check that the API server can reach plimsoll's webhook, that its selectors include this pod, \
                 and that no later webhook resets resources"
            ),
            Self::Budget { ready, replicas, tolerated } => write!(
                f,
                "it waits its turn: {ready} of {replicas} replicas are left Ready, and only {tolerated} may be down"
            ),
            Self::TooFewReplicas { live, min_replicas } => write!(
                f,
                "its workload has {}, fewer than minReplicas ({min_replicas}); \
                 lower the VPA's updatePolicy.minReplicas to accept the downtime",
                counted(*live as usize, "replica")
            ),
            Self::NoPlace { node, obstacles, unmodelled } => {
                match unmodelled {
                    None => f.write_str("its replacement would fit no node")?,
                    Some(rule) => {
                        write!(f, "it uses {rule}, so only its own node is sure to suit a replacement")?
                    }
                }
                let obstacles =
                    joined(obstacles.iter().map(|obstacle| obstacle.describe("other pods")), "; ");
                if obstacles.is_empty() {
                    write!(f, " (node {node} is gone)")
                } else {
                    write!(f, " (node {node}: {obstacles})")
                }
            }
        }
    }
}

fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}
