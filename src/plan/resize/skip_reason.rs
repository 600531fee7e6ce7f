//! The reasons why a pod is neither resized nor evicted.

use std::{fmt, sync::Arc};

use jiff::Timestamp;

use super::{action::percent, not_in_place::NotInPlace};
use crate::{
    api::{LowConfidence, Throttling, UpdateMode},
    config::Period,
    fit::{Obstacle, Unmodelled},
    gate::{Blocked, Severity},
    model::{InitContainerKill, Name, Quantity, ResizeState, Resource, joined},
    plan::scale_up::Refusal,
    sizing::{Cap, CapSource, Change, Untouched},
};

#[derive(Clone, Debug, PartialEq)]
pub enum SkipReason {
    Mode(UpdateMode),
    Untouched(Untouched),
    RightSize,
    Capped(Box<Cap>),
    /// The new size would cut a request to below its target.
    WouldStarve {
        change: Box<Change>,
        cause: Option<Box<CapSource>>,
    },
    SmallChange {
        difference: f64,
        threshold: f64,
    },
    Young {
        difference: f64,
        min_age: Period,
    },
    LowConfidence(LowConfidence),
    /// The pod is Guaranteed and has grown past its written size, and its target has fallen since.
    Guaranteed,
    Throttled(Box<ThrottledContainer>),
    OnlyLowerLimit,
    InitContainerKilled(Box<InitContainerKill>),
    Unscheduled,
    Starting,
    Boosted,
    BoostStuck(NotInPlace),
    Resizing(ResizeState),
    NotInPlace(NotInPlace),
    ShrinkRefused(NotInPlace),
    /// The pod cannot get its written size in place, and its update mode never evicts.
    NotRestored(NotInPlace),
    /// This container's memory usage is unknown, so its limit is not lowered.
    Unmeasured(Name),
    MemoryInUse {
        container: Name,
        limit: Quantity,
    },

    EvictionRequirements,
    Gate(Blocked),
    /// Another pod of the VPA was evicted first, to check that a replacement gets the new size.
    FirstOutcome,
    /// The named pod shrinks first. The time is when it will have passed, if it has shrunk already.
    AwaitsCanary(Name, Option<Timestamp>),
    MaxCanaries(u32),
    UnreadyCanary,
    /// The pod is Guaranteed, and harm from a lower limit could go unseen.
    SignalsUnavailable,
    StateNotSaved(Name),

    /// A reason that is usually temporary or harmless. The text says why it blocks this pod.
    Lasting(Box<Self>, String),
    /// The pod missed the webhook, and keeps its written size for the inner reason.
    Unsized(Box<Self>),

    OthersFirst,
    RoomBeingFreed,
    /// Holds the node's group once scale-up has chosen one.
    AwaitsNode(Option<Name>),
    NoNodeCanCome(Arc<Refusal>),
    RoomContested,
    /// The replacement would have to start beside the pod, and no node is added for that.
    NoRoomToSurge,
    NoPlace {
        node: Name,
        obstacles: Vec<Obstacle>,
        unmodelled: Option<Unmodelled>,
    },
}

/// A container that is heavily throttled, and that gets no higher limit.
#[derive(Clone, Debug, PartialEq)]
pub struct ThrottledContainer {
    pub name: Name,
    pub throttling: Throttling,
    /// The last cap on its CPU.
    pub cap: Option<CapSource>,
}

impl From<Blocked> for SkipReason {
    fn from(blocked: Blocked) -> Self {
        Self::Gate(blocked)
    }
}

impl SkipReason {
    pub fn label(&self) -> &'static str {
        self.traits().0
    }

    pub fn severity(&self) -> Severity {
        self.traits().1
    }

    /// Whether scale-up should find a node for this pod's replacement.
    pub fn needs_a_node(&self) -> bool {
        matches!(self, Self::AwaitsNode(_) | Self::NoNodeCanCome(_) | Self::RoomContested)
    }

    fn traits(&self) -> (&'static str, Severity) {
        use Severity::{Blocked, NothingToDo, Waiting};
        match self {
            Self::Mode(_) => ("UpdateMode", NothingToDo),
            Self::Untouched(cause @ Untouched::PodsRefused(_)) => (cause.label(), Blocked),
            Self::Untouched(cause) => (cause.label(), NothingToDo),
            Self::RightSize => ("RightSize", NothingToDo),
            Self::Capped(_) => ("Capped", NothingToDo),
            Self::WouldStarve { .. } => ("WouldStarve", NothingToDo),
            Self::SmallChange { .. } => ("SmallChange", NothingToDo),
            Self::Young { .. } => ("Young", NothingToDo),
            Self::LowConfidence(LowConfidence::NoRecentUsage) => ("MetricsUnavailable", NothingToDo),
            Self::LowConfidence(_) => ("LowConfidence", NothingToDo),
            Self::Guaranteed => ("Guaranteed", NothingToDo),
            Self::OnlyLowerLimit => ("OnlyLowerLimit", NothingToDo),
            Self::Throttled(container) if container.throttling.least_request.is_some() => {
                ("Throttled", Blocked)
            }
            Self::Throttled(_) => ("Throttled", NothingToDo),
            Self::AwaitsCanary(..) | Self::UnreadyCanary => ("AwaitsCanary", Waiting),
            Self::MaxCanaries(_) => ("MaxCanaries", Waiting),
            Self::SignalsUnavailable => ("SignalsUnavailable", NothingToDo),
            Self::StateNotSaved(_) => ("StateNotSaved", Blocked),
            Self::InitContainerKilled(_) => ("InitContainerOomKilled", Blocked),
            Self::Unscheduled => ("Unscheduled", NothingToDo),
            Self::Starting => ("Starting", Waiting),
            Self::Boosted => ("Boosted", NothingToDo),
            Self::BoostStuck(_) => ("BoostStuck", Blocked),
            Self::Resizing(_) => ("Resizing", Waiting),
            Self::NotInPlace(cause) | Self::ShrinkRefused(cause) | Self::NotRestored(cause) => {
                (cause.label(), Blocked)
            }
            Self::Unmeasured(_) => ("Unmeasured", Blocked),
            Self::MemoryInUse { .. } => ("MemoryInUse", Blocked),
            Self::EvictionRequirements => ("EvictionRequirements", Blocked),
            Self::Gate(blocked) => (blocked.label(), blocked.severity()),
            Self::Unsized(_) => ("Unsized", Blocked),
            Self::Lasting(skip_reason, _) => (skip_reason.label(), Blocked),
            Self::FirstOutcome => ("FirstOutcome", Waiting),
            Self::OthersFirst => ("OthersFirst", Waiting),
            Self::RoomBeingFreed => ("RoomBeingFreed", Waiting),
            Self::AwaitsNode(_) => ("AwaitsNode", Waiting),
            Self::NoNodeCanCome(_) => ("NoNodeCanCome", Blocked),
            Self::NoPlace { .. } | Self::RoomContested | Self::NoRoomToSurge => ("NoPlace", Blocked),
        }
    }
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mode(mode) => write!(f, "updateMode is {mode}"),
            Self::Untouched(Untouched::Restored(by)) => write!(f, "it has its written size, and keeps that size because {by}"),
            Self::Untouched(cause) => cause.fmt(f),
            Self::RightSize => f.write_str("it has the right size"),
            Self::Capped(cap) => write!(f, "it is as close to the target as it can come: {cap}"),
            Self::WouldStarve { change, cause } => {
                write!(f, "a new size would fall further below the target ({change})")?;
                cause.iter().try_for_each(|cause| write!(f, ": {cause}"))
            }
            Self::SmallChange { difference, threshold } => write!(
                f,
                "its requests would change by {}, less than updater.changeThreshold ({})",
                percent(*difference),
                percent(*threshold)
            ),
            Self::Young { difference, min_age } => write!(
                f,
                "its requests would change by {}, but they are between the VPA's lower and upper bound, and \
                 the pod is younger than updater.minPodAge ({min_age})",
                percent(*difference)
            ),
            Self::LowConfidence(low_confidence) => write!(f, "it would shrink, and {low_confidence}"),
            Self::Guaranteed => f.write_str("it is Guaranteed, so a lower request would lower its limit too"),
            Self::Throttled(container) => container.fmt(f),
            Self::NotRestored(cause) => write!(f, "it cannot get its written size in place, and is not evicted for that: {cause}"),
            Self::AwaitsCanary(canary, None) => write!(f, "pod {canary} shrinks first, as the canary"),
            Self::AwaitsCanary(canary, Some(until)) => {
                write!(f, "pod {canary} has shrunk first, and is watched until {until:.0}")
            }
            Self::MaxCanaries(max) => write!(f, "it waits its turn to shrink: the cluster has reached updater.maxCanaries ({max})"),
            Self::UnreadyCanary => f.write_str("a Ready pod has to shrink first, as the canary"),
            Self::SignalsUnavailable => f.write_str("it is Guaranteed, and does not shrink while the kubelets' signals cannot be read"),
            Self::StateNotSaved(cause) => write!(f, "a shrink could not be recorded in the ConfigMap plimsoll-state: {cause}"),
            Self::OnlyLowerLimit => f.write_str("only a limit would fall, which is not worth a restart"),
            Self::InitContainerKilled(kill) => kill.fmt(f),
            Self::ShrinkRefused(cause) => write!(f, "{cause}, and a pod is not evicted for a shrink that was refused"),
            Self::Unscheduled => f.write_str("it has no node yet; such a pod is replaced only if a size from plimsoll keeps it Pending, and a new pod would fit"),
            Self::Starting => f.write_str("it is resized once it has started"),
            Self::Boosted => f.write_str("it holds a start-up boost"),
            Self::BoostStuck(cause) => write!(f, "its start-up boost cannot be taken back: {cause}"),
            Self::Resizing(state) => f.write_str(match state {
                ResizeState::Deferred => "its resize waits for room on its node",
                ResizeState::Failing => "its resize has met an error, and the kubelet is trying again",
                _ => "its resize is under way",
            }),
            Self::NotInPlace(cause) => write!(f, "{cause}, and updateMode InPlace does not allow an eviction"),
            Self::Unmeasured(container) => {
                write!(f, "the memory limit of {container} is not lowered while its use is unknown")
            }
            Self::MemoryInUse { container, limit } => {
                write!(f, "{container} uses too much memory now for its limit to be lowered to {limit}")
            }
            Self::EvictionRequirements => {
                f.write_str("the change does not meet updatePolicy.evictionRequirements")
            }
            Self::Gate(blocked) => blocked.fmt(f),
            Self::Unsized(skip_reason) => write!(f, "it was created unsized, and {skip_reason}"),
            Self::Lasting(skip_reason, cause) => write!(f, "{skip_reason}; {cause}"),
            Self::FirstOutcome => {
                f.write_str("one pod goes first, to see that its replacement gets the new size")
            }
            Self::OthersFirst => {
                f.write_str("it waits until the pods ahead of it have their nodes")
            }
            Self::RoomBeingFreed => f.write_str("it waits for room that other pods are giving up"),
            Self::AwaitsNode(None) => {
                f.write_str("its replacement would fit no node, so a node is requested first")
            }
            Self::AwaitsNode(Some(group)) => {
                write!(f, "its replacement would fit no node, so it waits for one from group {group}")
            }
            Self::NoNodeCanCome(refusal) => {
                write!(
                    f,
                    "its replacement would fit no node, and none can be added: {}",
                    refusal.to_string().trim_end_matches('.')
                )
            }
            Self::NoRoomToSurge => f.write_str(
                "it is its workload's only pod, and no node fits its replacement while it runs",
            ),
            Self::RoomContested => f.write_str(
                "a node has room for its replacement, but pods that have long been Pending could take that room first",
            ),
            Self::NoPlace { node, obstacles, unmodelled } => {
                match unmodelled {
                    None => f.write_str("its replacement would fit no node")?,
                    Some(rule) => {
                        write!(f, "it uses {rule}, so only its own node is sure to suit a replacement")?
                    }
                }
                match joined(obstacles.iter().map(|obstacle| obstacle.describe("other pods")), "; ") {
                    none if none.is_empty() => {
                        write!(f, " (node {node} is not Ready, or pending pods would take its room)")
                    }
                    obstacles => write!(f, " (node {node}: {obstacles})"),
                }
            }
        }
    }
}

impl fmt::Display for ThrottledContainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, throttling: Throttling { at, percent, limit, least_request, .. }, cap } = self;
        let limit = Resource::Cpu.roughly(*limit);
        write!(
            f,
            "at {at:.0}, {name} was throttled in {percent}% of its CPU periods under a limit of {limit}"
        )?;
        match (least_request, cap) {
            (None, _) => f.write_str(", but its mean usage was not near that limit for long"),
            (Some(_), Some(cap)) if *cap != CapSource::Throttled => write!(f, ", and it gets no more: {cap}"),
            (Some(_), _) => {
                f.write_str(", and throttling raises that limit no further; see the VPA's maxAllowed")
            }
        }
    }
}
