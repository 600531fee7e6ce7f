//! Why a pod is left as it is.

use std::fmt;

use jiff::Zoned;

use super::{action::percent, controls::PROTECTED, marks::NoEvictionMark, not_in_place::NotInPlace};
use crate::{
    api::{Doubt, UpdateMode, Vpa},
    cluster::Upstream,
    config::Period,
    fit::{Obstacle, Unmodelled},
    model::{
        InitContainerKill, Mishap, Name, Pause, PdbStatus, Quantity, ResizeState, ResourceName, counted,
        joined,
    },
    sizing::{Cap, Change, Source, Untouched},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    Mode(UpdateMode),
    Untouched(Untouched),
    RightSize,
    Capped(Box<Cap>),
    WouldStarve {
        change: Box<Change>,
        cause: Option<Box<Source>>,
    },
    SmallChange {
        difference: f64,
        threshold: f64,
    },
    Young {
        difference: f64,
        min_age: Period,
    },
    InDoubt(Doubt),
    /// It has grown past its written size, and its target has fallen since.
    Guaranteed,
    OnlyLowerLimit,
    InitContainerKilled(Box<InitContainerKill>),
    Unscheduled,
    Starting,
    Boosted,
    BoostStuck(NotInPlace),
    Resizing(ResizeState),
    NotInPlace(NotInPlace),
    ShrinkRefused(NotInPlace),
    Unmeasured(Name),
    MemoryInUse {
        container: Name,
        limit: Quantity,
    },

    /// By an annotation on this object.
    Paused(String),
    Protected,
    Marked(NoEvictionMark),
    Job,
    EvictionRequirements,
    OutdatedRevision,
    NodeLeaving(Name),
    OutsideWindow(Box<Zoned>),
    BackedOff(Mishap, Pause),
    WebhookUnreachable(String),
    /// With the API server's words. plimsoll's size is not the cause.
    ReplacementRefused(Name),
    Upstream(Upstream),

    Rollout,
    Budget {
        ready: u32,
        replicas: u32,
        tolerated: u32,
    },
    TooFewReplicas {
        live: u32,
        min_replicas: u32,
    },
    Pdb {
        name: Name,
        status: PdbStatus,
        is_passing: bool,
    },
    SeveralPdbs(Vec<Name>),
    /// Its StatefulSet would not recreate it before this pod is Ready.
    EarlierOrdinal(Name),
    FirstOutcome,
    MaxDisruptions(u32),
    RateLimit,
    QuotaFull(Box<Shortage>),
    QuotaClaimed(Name),

    /// A hold that would pass, or would not matter, but for this.
    Lasting(Box<Self>, String),
    /// The pod missed the webhook, and keeps its written size because of this hold.
    Unsized(Box<Self>),

    OthersFirst,
    RoomBeingFreed,
    /// The demand for a node. The group is known once the scaler has answered.
    AwaitsNode(Option<Name>),
    NoNodeCanCome(Name),
    RoomContested,
    NoPlace {
        node: Name,
        obstacles: Vec<Obstacle>,
        unmodelled: Option<Unmodelled>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    pub name: Name,
    pub entry: ResourceName,
    pub short: Quantity,
    pub overlaps: bool,
}

/// What a hold means for whoever runs the workload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// Nothing is to be done for the pod.
    Content,
    /// Its turn comes without anyone's help.
    Waiting,
    /// It has the wrong size, and keeps it for a long time or until someone steps in.
    Blocked,
}

impl Hold {
    pub fn label(&self) -> &'static str {
        self.traits().0
    }

    pub fn standing(&self) -> Standing {
        self.traits().1
    }

    /// Whether the scaler is to be asked for a node for this pod's replacement.
    pub fn is_demand(&self) -> bool {
        matches!(self, Self::AwaitsNode(_) | Self::NoNodeCanCome(_) | Self::RoomContested)
    }

    fn traits(&self) -> (&'static str, Standing) {
        use Standing::{Blocked, Content, Waiting};
        match self {
            Self::Mode(_) => ("UpdateMode", Content),
            Self::Untouched(cause @ Untouched::PodsRefused(_)) => (cause.label(), Blocked),
            Self::Untouched(cause) => (cause.label(), Content),
            Self::RightSize => ("RightSize", Content),
            Self::Capped(_) => ("Capped", Content),
            Self::WouldStarve { .. } => ("WouldStarve", Content),
            Self::SmallChange { .. } => ("SmallChange", Content),
            Self::Young { .. } => ("Young", Content),
            Self::InDoubt(Doubt::NoRecentUsage) => ("MetricsUnavailable", Content),
            Self::InDoubt(_) => ("LowConfidence", Content),
            Self::Guaranteed => ("Guaranteed", Content),
            Self::OnlyLowerLimit => ("OnlyLowerLimit", Content),
            Self::InitContainerKilled(_) => ("InitContainerOomKilled", Blocked),
            Self::Unscheduled => ("Unscheduled", Content),
            Self::Starting => ("Starting", Waiting),
            Self::Boosted => ("Boosted", Content),
            Self::BoostStuck(_) => ("BoostStuck", Blocked),
            Self::Resizing(_) => ("Resizing", Waiting),
            Self::NotInPlace(cause) | Self::ShrinkRefused(cause) => (cause.label(), Blocked),
            Self::Unmeasured(_) => ("Unmeasured", Blocked),
            Self::MemoryInUse { .. } => ("MemoryInUse", Blocked),
            Self::Paused(_) => ("Paused", Blocked),
            Self::Protected | Self::Marked(_) => ("Protected", Blocked),
            Self::Job => ("Job", Blocked),
            Self::EvictionRequirements => ("EvictionRequirements", Blocked),
            Self::OutdatedRevision => ("OutdatedRevision", Blocked),
            Self::NodeLeaving(_) => ("NodeLeaving", Waiting),
            Self::OutsideWindow(_) => ("OutsideWindow", Blocked),
            Self::BackedOff(Mishap::PodsRefused, _) => ("PodsRefused", Blocked),
            Self::BackedOff(Mishap::CameBackUnchanged, _) => ("CameBackUnchanged", Blocked),
            Self::BackedOff(Mishap::EvictionRefused, _) => ("EvictionRefused", Blocked),
            Self::BackedOff(Mishap::ResizeRefused, _) => ("ResizeRefused", Blocked),
            Self::BackedOff(Mishap::RoomTaken, _) => ("RoomTaken", Blocked),
            Self::WebhookUnreachable(_) => ("WebhookUnreachable", Blocked),
            Self::ReplacementRefused(_) => ("ReplacementRefused", Blocked),
            Self::Unsized(_) => ("Unsized", Blocked),
            Self::Upstream(_) => ("UpstreamActive", Content),
            Self::Rollout => ("Rollout", Waiting),
            Self::Budget { .. } => ("Budget", Waiting),
            Self::TooFewReplicas { .. } => ("TooFewReplicas", Blocked),
            Self::Pdb { is_passing, .. } => {
                ("PodDisruptionBudget", if *is_passing { Waiting } else { Blocked })
            }
            Self::SeveralPdbs(_) => ("PodDisruptionBudget", Blocked),
            Self::EarlierOrdinal(_) => ("EarlierOrdinal", Waiting),
            Self::Lasting(hold, _) => (hold.label(), Blocked),
            Self::FirstOutcome => ("FirstOutcome", Waiting),
            Self::MaxDisruptions(_) => ("MaxDisruptions", Waiting),
            Self::RateLimit => ("RateLimit", Waiting),
            Self::QuotaFull(_) => ("QuotaFull", Blocked),
            Self::QuotaClaimed(_) => ("QuotaClaimed", Waiting),
            Self::OthersFirst => ("OthersFirst", Waiting),
            Self::RoomBeingFreed => ("RoomBeingFreed", Waiting),
            Self::AwaitsNode(_) => ("AwaitsNode", Waiting),
            Self::NoNodeCanCome(_) => ("NoNodeCanCome", Blocked),
            Self::NoPlace { .. } | Self::RoomContested => ("NoPlace", Blocked),
        }
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mode(mode) => write!(f, "updateMode is {mode}"),
            Self::Untouched(cause) => cause.fmt(f),
            Self::RightSize => f.write_str("a new size would be no closer to the target"),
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
                "its requests are {} off but within bounds, and it is younger than updater.minPodAge ({min_age})",
                percent(*difference)
            ),
            Self::InDoubt(doubt) => write!(f, "it would shrink, and {doubt}"),
            Self::Guaranteed => f.write_str("it is Guaranteed, so a lower request would lower its limit too"),
            Self::OnlyLowerLimit => f.write_str("only a limit would fall, which is not worth a restart"),
            Self::InitContainerKilled(kill) => kill.fmt(f),
            Self::ShrinkRefused(cause) => write!(f, "{cause}, and a pod is not evicted for a shrink that was refused"),
            Self::Unscheduled => f.write_str("it has no node yet, and a replacement would fare no better"),
            Self::Starting => f.write_str("it is resized once it has started"),
            Self::Boosted => f.write_str("it holds a start-up boost"),
            Self::BoostStuck(cause) => write!(f, "its start-up boost cannot be taken back: {cause}"),
            Self::Resizing(state) => f.write_str(match state {
                ResizeState::Deferred => "its resize waits for room on its node",
                ResizeState::Failing => "its resize has met an error, and the kubelet is trying again",
                _ => "its resize is under way",
            }),
            Self::NotInPlace(cause) => write!(f, "{cause}, and updateMode InPlace never evicts"),
            Self::Unmeasured(container) => {
                write!(f, "the memory limit of {container} is not lowered while its use is unknown")
            }
            Self::MemoryInUse { container, limit } => {
                write!(f, "{container} uses too much memory now for its limit to be lowered to {limit}")
            }
            Self::Paused(object) => write!(f, "{object} has the annotation {}", Vpa::PAUSED),
            Self::Protected => write!(f, "it has the annotation {PROTECTED}"),
            Self::Marked(mark) => write!(f, "it has the annotation {mark}"),
            Self::Job => f.write_str("a Job's pod would lose its work, and count toward backoffLimit; updater.evictJobPods allows that"),
            Self::EvictionRequirements => {
                f.write_str("the change does not meet updatePolicy.evictionRequirements")
            }
            Self::OutdatedRevision => f.write_str("its replacement would be of a newer template, so it is left to its rollout"),
            Self::NodeLeaving(node) => write!(f, "its node {node} is being removed"),
            Self::OutsideWindow(opens) => {
                write!(f, "the next of updater.windows opens on {}", opens.strftime("%a %F at %R %Z"))
            }
            Self::BackedOff(mishap, pause) => describe_pause(f, *mishap, pause),
            Self::WebhookUnreachable(cause) => write!(f, "its replacement would not be sized: {cause}"),
            Self::ReplacementRefused(words) => {
                write!(f, "the API server refuses the workload's new pods even at their written size: {words}")
            }
            Self::Unsized(hold) => write!(f, "it was created unsized, and {hold}"),
            Self::Upstream(upstream) => upstream.fmt(f),
            Self::Rollout => f.write_str("its workload is rolling out"),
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
            Self::Pdb { name, is_passing: true, .. } => {
                write!(f, "it waits its turn under the PodDisruptionBudget {name}")
            }
            Self::Pdb { name, status, .. } if status.current_healthy < status.desired_healthy => write!(
                f,
                "the PodDisruptionBudget {name} needs {} healthy and has {}; with unhealthyPodEvictionPolicy: \
                 AlwaysAllow, unready pods could be replaced",
                status.desired_healthy, status.current_healthy
            ),
            Self::Pdb { name, status, .. } => write!(
                f,
                "the PodDisruptionBudget {name} allows no disruption: it needs {} healthy and has {}",
                status.desired_healthy, status.current_healthy
            ),
            Self::SeveralPdbs(names) => write!(
                f,
                "the PodDisruptionBudgets {} all select it, and the API server evicts no pod that has more than one",
                joined(names, ", ")
            ),
            Self::EarlierOrdinal(pod) => write!(f, "its StatefulSet would not recreate it before {pod} is Ready"),
            Self::Lasting(hold, cause) => write!(f, "{hold}; {cause}"),
            Self::FirstOutcome => {
                f.write_str("one pod goes first, to see that its replacement gets the new size")
            }
            Self::MaxDisruptions(most) => {
                write!(f, "it waits its turn: updater.maxDisruptions ({most}) are under way in the cluster")
            }
            Self::RateLimit => f.write_str("it waits its turn under updater.rateLimit"),
            Self::QuotaFull(shortage) => {
                let Shortage { name, entry, short, overlaps } = &**shortage;
                write!(f, "ResourceQuota {name} is {short} short of {entry} for the change")?;
                f.write_str(if *overlaps {
                    "; a replacement is created while the old pod is still charged"
                } else {
                    ""
                })
            }
            Self::QuotaClaimed(name) => {
                write!(f, "pods that are yet to be created need what ResourceQuota {name} has free")
            }
            Self::OthersFirst => {
                f.write_str("it waits until the pods ahead of it have their nodes")
            }
            Self::RoomBeingFreed => f.write_str("it waits for room that other pods are giving up"),
            Self::AwaitsNode(None) => {
                f.write_str("its replacement would fit no node, so one is asked for first")
            }
            Self::AwaitsNode(Some(group)) => {
                write!(f, "its replacement would fit no node, so it waits for one from group {group}")
            }
            Self::NoNodeCanCome(refusal) => {
                write!(
                    f,
                    "its replacement would fit no node, and none can be added: {}",
                    refusal.trim_end_matches('.')
                )
            }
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

fn describe_pause(f: &mut fmt::Formatter<'_>, mishap: Mishap, pause: &Pause) -> fmt::Result {
    let Pause { until, evidence, .. } = pause;
    match mishap {
        Mishap::PodsRefused => write!(f, "{}", Untouched::PodsRefused(pause.clone())),
        Mishap::CameBackUnchanged => write!(
            f,
            "after the last eviction, {evidence} was created at the old size, so no other is evicted before \
             {until:.0}; check that the selectors of plimsoll's webhook include this pod, and that no later webhook \
             resets resources"
        ),
        Mishap::EvictionRefused => {
            write!(f, "an eviction was refused, and none is tried before {until:.0}: {evidence}")
        }
        Mishap::ResizeRefused => {
            write!(f, "a resize was refused, and none is tried before {until:.0}: {evidence}")
        }
        Mishap::RoomTaken => write!(
            f,
            "its replacement would fit no node: other pods took the room that group {evidence} added for it, \
             so no other node is asked for before {until:.0}"
        ),
    }
}
