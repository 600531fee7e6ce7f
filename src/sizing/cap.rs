//! Why a request or limit differs from the VPA's target.

use std::fmt;

use jiff::Timestamp;

use super::limits::KILL_GROWTH_FACTOR;
use crate::{
    api::{LimitPolicy, LowConfidence},
    config::Period,
    model::{Container, Field, Name, PodSpec, Quantity, Resource, ResourceName, counted},
};

/// One step by which a container's request or limit was moved, up or down.
#[derive(Clone, Debug, PartialEq)]
pub struct Cap {
    pub container: Name,
    pub resource: Resource,
    pub field: Field,
    pub wanted: Quantity,
    pub given: Quantity,
    pub source: CapSource,
}

/// The cause of a [`Cap`]. Its `Display` text is the explanation that users see.
#[derive(Clone, Debug, PartialEq)]
pub enum CapSource {
    MinAllowed,
    MaxAllowed,
    LowConfidence(LowConfidence),
    Hpa(Name),
    MaxBoost,
    BoostRestarts,
    LimitPolicy(LimitPolicy),
    /// A memory limit is kept at or above the container's known need.
    KnownNeed,
    /// The limit is zero, or the VPA does not control it, so the request cannot exceed it.
    FixedLimit(Quantity),
    /// The pod is Guaranteed, so its request falls only with its limit.
    Guaranteed(LimitStays),
    /// A Guaranteed container's CPU has shrunk as far as it may.
    GuaranteedCpu,
    WholeCores,
    Throttled,
    RaisedInTemplate,
    /// A shrink did harm, and is not tried again before this time.
    PutBack(Timestamp),
    /// No canary has passed with a lower limit.
    Unproven,
    /// `None` if the heap's size is not in the pod's spec.
    DeclaredHeap(Option<Quantity>),
    SizedFromLimit,
    Windows,
    OomKill,
    RestartLoop,
    OomKillBound,
    PodsRefused,
    LimitRange {
        name: Name,
        scope: Scope,
        rule: RangeRule,
        bound: Quantity,
    },
    PodLevel {
        field: Field,
        bound: Quantity,
    },
    /// The quota has too little free now. `is_stale` means that `used` counts more than the pods that exist, as it
    /// does just after a deletion.
    QuotaFree {
        name: Name,
        entry: ResourceName,
        hard: Quantity,
        used: Quantity,
        is_stale: bool,
    },
    QuotaShare {
        name: Name,
        entry: ResourceName,
        hard: Quantity,
        pods: usize,
        /// How many more replicas HPAs may add.
        hpa_headroom: usize,
    },
    /// A quota that does not cover the pod as written would cover and refuse it once sized.
    QuotaScope {
        name: Name,
        entry: ResourceName,
    },
    Node {
        source: CeilingSource,
        room: Quantity,
    },
    NoNode,
    ReservedRoom,
}

/// Why the limit of a Guaranteed container cannot follow its request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LimitStays {
    RequestsOnly,
    NoSignals,
    /// With the setting `sizing.lowerLimitsAfter`.
    NoProofYet(Period),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Container,
    Pod,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RangeRule {
    Min,
    Max,
    Ratio,
}

/// The node, existing or possible, whose room capped a pod.
#[derive(Clone, Debug, PartialEq)]
pub enum CeilingSource {
    /// The one node that the pod is tied to.
    OwnNode(Name),
    Node(Name),
    Group(Name),
    OtherAutoscaler,
}

impl CapSource {
    pub fn label(&self) -> &'static str {
        match self {
            Self::MinAllowed => "MinAllowed",
            Self::MaxAllowed => "MaxAllowed",
            Self::LowConfidence(low_confidence) => low_confidence.condition(),
            Self::Hpa(_) => "HpaConflict",
            Self::MaxBoost => "MaxCpuBoost",
            Self::BoostRestarts => "BoostRestarts",
            Self::LimitPolicy(_) => "LimitPolicy",
            Self::KnownNeed => "KnownNeed",
            Self::FixedLimit(_) => "FixedLimit",
            Self::Guaranteed(_) | Self::GuaranteedCpu => "Guaranteed",
            Self::Throttled => "Throttled",
            Self::RaisedInTemplate => "RaisedInTemplate",
            Self::PutBack(_) => "PutBack",
            Self::Unproven => "Unproven",
            Self::WholeCores => "WholeCores",
            Self::DeclaredHeap(_) => "DeclaredHeap",
            Self::SizedFromLimit => "SizedFromLimit",
            Self::Windows => "Windows",
            Self::OomKill => "OomKill",
            Self::RestartLoop => "RestartLoop",
            Self::OomKillBound => "OomKillBound",
            Self::PodsRefused => "PodsRefused",
            Self::LimitRange { .. } => "LimitRange",
            Self::PodLevel { .. } => "PodLevelResources",
            Self::QuotaFree { .. } | Self::QuotaShare { .. } | Self::QuotaScope { .. } => "ResourceQuota",
            Self::Node { .. } | Self::NoNode => "NodeSize",
            Self::ReservedRoom => "ReservedRoom",
        }
    }
}

impl CapSource {
    /// Whether the cap rests on evidence that expires or is still being gathered, and not on something to edit.
    pub fn ends_by_itself(&self) -> bool {
        matches!(
            self,
            Self::KnownNeed
                | Self::Throttled
                | Self::RaisedInTemplate
                | Self::PutBack(_)
                | Self::Unproven
                | Self::OomKill
                | Self::RestartLoop
                | Self::ReservedRoom
        )
    }
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { container, resource, field, wanted, given, source } = self;
        let [given, wanted] = given.format_distinctly(*wanted);
        write!(f, "{container} {resource} {} {given} instead of {wanted}: {source}", field.name())
    }
}

impl fmt::Display for CapSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MinAllowed => f.write_str("the VPA's minAllowed"),
            Self::MaxAllowed => f.write_str("the VPA's maxAllowed"),
            Self::LowConfidence(low_confidence) => low_confidence.fmt(f),
            Self::Hpa(name) => write!(f, "HorizontalPodAutoscaler {name} scales on the utilisation of this request"),
            Self::BoostRestarts => f.write_str("removing a boost would restart the container, because of its resizePolicy"),
            Self::ReservedRoom => f.write_str("the pod replaces an evicted one, and a node was found for no more than this"),
            Self::MaxBoost => f.write_str("the setting sizing.maxCpuBoost"),
            Self::LimitPolicy(policy) => write!(f, "the limit policy {policy}"),
            Self::KnownNeed => f.write_str("a lower limit would be less than the container is known to need"),
            Self::FixedLimit(limit) if limit.is_positive() => {
                write!(f, "its limit of {limit} stays as written under RequestsOnly")
            }
            Self::FixedLimit(_) => f.write_str("its limit is written as 0, which no request may exceed (remove that limit)"),
            Self::Guaranteed(LimitStays::RequestsOnly) => {
                f.write_str("the pod stays Guaranteed, and under RequestsOnly its limit cannot follow")
            }
            Self::Guaranteed(LimitStays::NoSignals) => {
                f.write_str("the pod stays Guaranteed, and its limit is not lowered while the kubelets' signals cannot be read")
            }
            Self::Guaranteed(LimitStays::NoProofYet(history)) => write!(
                f,
                "the pod stays Guaranteed, and its limit is lowered only with {history} of history \
                 (sizing.lowerLimitsAfter) and the kubelets' signals"
            ),
            Self::GuaranteedCpu => f.write_str(
                "the pod stays Guaranteed, and its CPU limit stays above its highest sample and a quarter of the written limit",
            ),
            Self::Throttled => f.write_str("the container has been throttled"),
            Self::RaisedInTemplate => f.write_str("the size was raised in the pod template, and the history is older than that"),
            Self::PutBack(until) => write!(f, "a smaller size was put back after a fault, and is not tried again before {until:.0}"),
            Self::Unproven => f.write_str("a new pod gets a lower limit only after a running pod has passed with it as the canary"),
            Self::WholeCores => f.write_str("a Guaranteed container that was written with whole cores keeps whole cores"),
            Self::DeclaredHeap(Some(heap)) => {
                write!(f, "the container declares a heap of {heap}, and the rest of its process needs room too")
            }
            Self::DeclaredHeap(None) => {
                f.write_str("the container may declare a heap in a ConfigMap, a Secret or a script, which plimsoll cannot read")
            }
            Self::SizedFromLimit => f.write_str(
                "the process sizes its heap from the memory limit, so that limit does not follow usage",
            ),
            Self::Windows => f.write_str("the limits of a Windows container are never lowered"),
            Self::OomKill => f.write_str("the container has been OOM-killed"),
            Self::RestartLoop => f.write_str("the container kept restarting under a limit below the written one"),
            Self::OomKillBound => write!(
                f,
                "OOM kills raise memory to at most {KILL_GROWTH_FACTOR} times the written size (set maxAllowed to allow more)"
            ),
            Self::PodsRefused => {
                f.write_str("a policy has refused the sized pods, so only memory is sized, to end the OOM kills")
            }
            Self::LimitRange { name, scope, rule, bound } => {
                let rule = match rule {
                    RangeRule::Min => "min",
                    RangeRule::Max => "max",
                    RangeRule::Ratio => "maxLimitRequestRatio",
                };
                write!(f, "LimitRange {name} has a {scope:?} {rule} of {bound}")
            }
            Self::PodLevel { field: Field::Request, bound } => write!(
                f,
                "the pod-level spec.resources has a request of {bound} (the API server fills it in if only a pod-level limit is written)"
            ),
            Self::PodLevel { field, bound } => write!(f, "the pod-level spec.resources has a {} of {bound}", field.name()),
            Self::QuotaFree { name, entry, hard, used, .. } => {
                write!(f, "ResourceQuota {name} has {used} of its {hard} {entry} in use")
            }
            Self::QuotaShare { name, entry, hard, pods, hpa_headroom } => {
                let pods = counted(*pods, "pod");
                write!(f, "ResourceQuota {name} allows {hard} {entry}, which must hold {pods}, rollout surge included")?;
                match hpa_headroom {
                    0 => Ok(()),
                    _ => write!(f, ", and the {hpa_headroom} more that HorizontalPodAutoscalers may add"),
                }
            }
            Self::QuotaScope { name, entry } => {
                write!(f, "with requests the pod would come under ResourceQuota {name}, which would refuse it because of {entry}")
            }
            Self::Node { source: CeilingSource::OwnNode(node), room } => write!(f, "its node {node} has {room} for it"),
            Self::Node { source: CeilingSource::Node(node), room } => {
                write!(f, "the largest node that it may run on, {node}, has {room} after DaemonSets")
            }
            Self::Node { source: CeilingSource::Group(group), room } => {
                write!(f, "the largest node that it may run on, a new node of {group}, has {room} after DaemonSets")
            }
            Self::Node { source: CeilingSource::OtherAutoscaler, room } => {
                write!(f, "the setting nodes.otherAutoscaler.largestNode allows {room}")
            }
            Self::NoNode => f.write_str(
                "no node that it may run on exists or can be added (if another autoscaler adds one, set nodes.otherAutoscaler)",
            ),
        }
    }
}

impl Cap {
    /// The request that this cap is about, if a running pod has less than the cap gives a new one.
    pub fn request_below_it(&self, running: &PodSpec) -> Option<i64> {
        let request = running.container(&self.container)?.amount(Field::Request, self.resource)?;
        (self.field == Field::Request && request < self.resource.amount(self.given)).then_some(request)
    }
    /// Returns `None` if `given` equals `wanted`.
    pub(super) fn between(
        container: &Container,
        resource: Resource,
        field: Field,
        wanted: i64,
        given: i64,
        source: CapSource,
    ) -> Option<Self> {
        let [wanted, given] = [wanted, given].map(|amount| resource.quantity(amount));
        (wanted != given).then(|| Self {
            container: container.name.clone(),
            resource,
            field,
            wanted,
            given,
            source,
        })
    }
}
