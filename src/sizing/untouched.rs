use std::fmt;

use super::CapSource;
use crate::{
    cluster::{Kind, SwitchedOn},
    model::Name,
    state::Pause,
};

/// Why a pod is admitted exactly as it was submitted.
#[derive(Clone, Debug, PartialEq)]
pub enum Untouched {
    NoVpa,
    OwnNamespace,
    NamespaceExcluded,
    Restored(SwitchedOn),
    ModeOff,
    NoRecommendation,
    /// A LimitRange or ResourceQuota in the pod's namespace could not be decoded.
    UnreadableRule(Kind, Name),
    NoValidSize(CapSource),
    PodsRefused(Pause),
    /// The workload's pods are being refused with this message. The pod is left as written to test whether its size
    /// is the cause.
    TryingAsWritten(Name),
    /// The state ConfigMap has no room for the records of the pod's namespace.
    StateFull,
}

impl Untouched {
    pub fn label(&self) -> &'static str {
        match self {
            Self::NoVpa => "NoVpa",
            Self::OwnNamespace => "OwnNamespace",
            Self::NamespaceExcluded => "NamespaceExcluded",
            Self::Restored(_) => "Restored",
            Self::ModeOff => "ModeOff",
            Self::NoRecommendation => "NoRecommendation",
            Self::UnreadableRule(..) => "UnreadableRule",
            Self::NoValidSize(_) => "NoValidSize",
            Self::PodsRefused(_) => "PodsRefused",
            Self::TryingAsWritten(_) => "TryingAsWritten",
            Self::StateFull => "StateFull",
        }
    }
}

impl fmt::Display for Untouched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoVpa => f.write_str("no VPA targets a controller of the pod"),
            Self::OwnNamespace => f.write_str("pods in plimsoll's own namespace are never sized"),
            Self::NamespaceExcluded => f.write_str("the setting `namespaces` excludes this namespace"),
            Self::Restored(by) => write!(f, "pods are to have their written size, because {by}"),
            Self::ModeOff => f.write_str("updateMode is Off"),
            Self::NoRecommendation => {
                f.write_str("there is no recommendation yet for any of the pod's containers")
            }
            Self::UnreadableRule(kind, name) => {
                write!(f, "{kind} {name} cannot be read, so no size is sure to be admitted")
            }
            Self::PodsRefused(Pause { until, evidence, .. }) => write!(
                f,
                "the API server refused the workload's sized pods but accepted an unsized one, so new pods \
                 are left as written until {until:.0} or until the VPA's spec is edited; set minAllowed and \
                 maxAllowed to sizes that the admission policy accepts. The refusal: {evidence}"
            ),
            Self::TryingAsWritten(message) => write!(
                f,
                "the API server refuses the workload's pods, so the next pod is left as written to test whether \
                 its size is the cause. The refusal: {message}"
            ),
            Self::StateFull => f.write_str(
                "the ConfigMap plimsoll-state has no room for this namespace's pauses, so its new pods are left as written",
            ),
            Self::NoValidSize(source) => {
                write!(f, "the API server would refuse the pod, sized or not: {source}")
            }
        }
    }
}
