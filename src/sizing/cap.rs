//! Why a value differs from the plain target.

use std::fmt;

use crate::{
    api::LimitPolicy,
    model::{Container, Field, Name, Quantity, Resource, ResourceName, counted},
};

/// One step by which a container's request or limit was moved.
#[derive(Clone, Debug, PartialEq)]
pub struct Cap {
    pub container: Name,
    pub resource: Resource,
    pub field: Field,
    pub wanted: Quantity,
    pub given: Quantity,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    MinAllowed,
    MaxAllowed,
    LowConfidence,
    FetchingHistory,
    Hpa(Name),
    MaxBoost,
    BoostRestarts,
    LimitPolicy(LimitPolicy),
    /// A memory limit is kept up to what the container is known to need.
    KnownNeed,
    /// The limit is zero, or is not controlled.
    FixedLimit(Quantity),
    Guaranteed,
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
    /// It is stale if `used` counts more than the pods that exist, as it does just after a deletion.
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
    },
    /// A quota that does not cover the pod as written would cover and refuse it once sized.
    QuotaScope {
        name: Name,
        entry: ResourceName,
    },
    Node {
        place: Place,
        room: Quantity,
    },
    NoNode,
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

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// The one node that the pod is tied to.
    OwnNode(Name),
    Node(Name),
    Group(Name),
    OtherAutoscaler,
}

impl Source {
    pub fn label(&self) -> &'static str {
        match self {
            Self::MinAllowed => "MinAllowed",
            Self::MaxAllowed => "MaxAllowed",
            Self::LowConfidence => "LowConfidence",
            Self::FetchingHistory => "FetchingHistory",
            Self::Hpa(_) => "HpaConflict",
            Self::MaxBoost => "MaxCpuBoost",
            Self::BoostRestarts => "BoostRestarts",
            Self::LimitPolicy(_) => "LimitPolicy",
            Self::KnownNeed => "KnownNeed",
            Self::FixedLimit(_) => "FixedLimit",
            Self::Guaranteed => "Guaranteed",
            Self::LimitRange { .. } => "LimitRange",
            Self::PodLevel { .. } => "PodLevelResources",
            Self::QuotaFree { .. } | Self::QuotaShare { .. } | Self::QuotaScope { .. } => "ResourceQuota",
            Self::Node { .. } | Self::NoNode => "NodeSize",
        }
    }
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { container, resource, field, wanted, given, source } = self;
        write!(f, "{container} {resource} {} {given} instead of {wanted}: {source}", field.name())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MinAllowed => f.write_str("the VPA's minAllowed"),
            Self::MaxAllowed => f.write_str("the VPA's maxAllowed"),
            Self::LowConfidence => f.write_str("there is less history than recommender.minHistory"),
            Self::FetchingHistory => f.write_str("history is still being loaded from Prometheus"),
            Self::Hpa(name) => write!(f, "HorizontalPodAutoscaler {name} scales on its utilisation"),
            Self::BoostRestarts => f.write_str("by its resizePolicy, taking a boost back would restart it"),
            Self::MaxBoost => f.write_str("the setting sizing.maxCpuBoost"),
            Self::LimitPolicy(policy) => write!(f, "the limit policy {policy}"),
            Self::KnownNeed => f.write_str("a lower limit would be less than the container is known to need"),
            Self::FixedLimit(limit) if limit.is_positive() => {
                write!(f, "its limit of {limit} stays as written under RequestsOnly")
            }
            Self::FixedLimit(_) => f.write_str("its limit is written as 0, which no request may pass (remove that limit)"),
            Self::Guaranteed => {
                f.write_str("the pod stays Guaranteed, and under RequestsOnly its limit cannot follow")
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
                "the pod-level spec.resources has a request of {bound} (if not written, it is filled in beside a pod-level limit)"
            ),
            Self::PodLevel { field, bound } => write!(f, "the pod-level spec.resources has a {} of {bound}", field.name()),
            Self::QuotaFree { name, entry, hard, used, .. } => {
                write!(f, "ResourceQuota {name} has {used} of its {hard} {entry} in use")
            }
            Self::QuotaShare { name, entry, hard, pods } => write!(
                f,
                "ResourceQuota {name} allows {hard} {entry}, which must hold {}, rollout surge included",
                counted(*pods, "pod")
            ),
            Self::QuotaScope { name, entry } => {
                write!(f, "with requests the pod would come under ResourceQuota {name}, which would refuse it over {entry}")
            }
            Self::Node { place: Place::OwnNode(node), room } => write!(f, "its node {node} has {room} for it"),
            Self::Node { place: Place::Node(node), room } => {
                write!(f, "the roomiest node that it may run on, {node}, has {room} after DaemonSets")
            }
            Self::Node { place: Place::Group(group), room } => {
                write!(f, "the roomiest node that it may run on, a new one of {group}, has {room} after DaemonSets")
            }
            Self::Node { place: Place::OtherAutoscaler, room } => {
                write!(f, "the setting nodes.otherAutoscaler.largestNode gives {room}")
            }
            Self::NoNode => f.write_str(
                "no node that it may run on exists or can be added (if another autoscaler adds one, set nodes.otherAutoscaler)",
            ),
        }
    }
}

impl Cap {
    /// `None` if the amount given is the one wanted.
    pub(super) fn between(
        container: &Container,
        resource: Resource,
        field: Field,
        (wanted, given): (i64, i64),
        source: Source,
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
