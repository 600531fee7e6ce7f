//! What the recommender has to say about a VPA, and how that becomes its conditions.

use std::fmt;

use jiff::{SignedDuration, Timestamp};

use crate::{
    api::Condition,
    config::Period,
    model::{Name, Owner, OwnerKind, joined, rough_duration},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    UnknownKind(Owner),
    TargetMissing(Owner),
    NoPods(Owner),
    NothingControlled,
    NoSamples,
    /// The VPA of this name governs some or all of the pods.
    Overlap(Name),
    MetricsUnavailable(String),
    ShortHistory {
        have: SignedDuration,
        need: Period,
    },
}

impl Finding {
    fn reason(&self) -> &'static str {
        match self {
            Self::UnknownKind(_) => "UnknownKind",
            Self::TargetMissing(_) => "TargetMissing",
            Self::NoPods(_) => "NoPodsMatched",
            Self::NothingControlled => "NothingControlled",
            Self::Overlap(_) => "AnotherVpaGoverns",
            Self::NoSamples => "NoSamples",
            Self::MetricsUnavailable(_) => "MetricsUnavailable",
            Self::ShortHistory { .. } => "ShortHistory",
        }
    }

    /// The condition that this finding makes true, if it has one of its own.
    fn condition(&self) -> Option<&'static str> {
        match self {
            Self::UnknownKind(_) | Self::TargetMissing(_) => Some(Condition::CONFIG_UNSUPPORTED),
            Self::NoPods(_) => Some(Condition::NO_PODS_MATCHED),
            Self::ShortHistory { .. } => Some(Condition::LOW_CONFIDENCE),
            Self::MetricsUnavailable(_) => Some(METRICS_UNAVAILABLE),
            Self::Overlap(_) => Some(Condition::OVERLAP),
            Self::NothingControlled | Self::NoSamples => None,
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownKind(target) => write!(
                f,
                "spec.targetRef.kind is {:?}; write one of {}, or give a custom resource's apiVersion",
                target.kind.name(),
                joined(OwnerKind::BUILT_IN.iter().map(OwnerKind::name), ", ")
            ),
            Self::TargetMissing(target) => {
                write!(
                    f,
                    "{target} does not exist in namespace {}; check spec.targetRef",
                    target.key.namespace
                )
            }
            Self::NoPods(target) => write!(f, "{target} has no live pod"),
            Self::NothingControlled => {
                f.write_str("spec.resourcePolicy leaves no container's cpu or memory to size")
            }
            Self::Overlap(winner) => write!(
                f,
                "the VPA {winner} governs these pods, so this one only recommends; delete one of the two"
            ),
            Self::NoSamples => f.write_str("the metrics API has no usage for these pods yet"),
            Self::MetricsUnavailable(cause) => {
                write!(
                    f,
                    "usage cannot be read from metrics.k8s.io ({cause}); check that `kubectl top pod` works"
                )
            }
            Self::ShortHistory { have, need } => write!(
                f,
                "{} of history, less than recommender.minHistory ({need}); until then no pod gets less than is written, or is evicted to shrink",
                rough_duration(*have)
            ),
        }
    }
}

/// The conditions after a pass, sorted by type. Without a recommendation, the first finding is the
/// cause. Conditions that others wrote are kept.
pub fn conditions(
    provided: bool,
    findings: &[Finding],
    before: &[Condition],
    now: Timestamp,
) -> Vec<Condition> {
    let condition = |kind: &str, holds: bool, finding: Option<&Finding>| {
        let why = (finding.map_or("", Finding::reason), finding.map(Finding::to_string).unwrap_or_default());
        Condition::new(kind, holds, why, before, now)
    };
    let mut conditions: Vec<_> = before.iter().filter(|old| !OURS.contains(&&*old.kind)).cloned().collect();
    conditions.push(condition(
        Condition::RECOMMENDATION_PROVIDED,
        provided,
        findings.first().filter(|_| !provided),
    ));
    conditions.extend(
        findings.iter().filter_map(|finding| Some(condition(finding.condition()?, true, Some(finding)))),
    );
    conditions.sort_by(|a, b| a.kind.cmp(&b.kind));
    conditions
}

const METRICS_UNAVAILABLE: &str = "MetricsUnavailable";
const OURS: [&str; 7] = [
    Condition::OVERLAP,
    Condition::CAPPED,
    Condition::RECOMMENDATION_PROVIDED,
    Condition::NO_PODS_MATCHED,
    Condition::CONFIG_UNSUPPORTED,
    Condition::LOW_CONFIDENCE,
    METRICS_UNAVAILABLE,
];
