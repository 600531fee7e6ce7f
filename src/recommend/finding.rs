//! The facts that the recommender reports about a VPA, and the conditions that they become.

use std::{fmt, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::hpa::HpaObstacle;
use crate::{
    api::Condition,
    cluster::{BlockedUpdate, WebhookFault},
    config::Period,
    model::{
        InitContainerKill, Name, Owner, OwnerKind, Resource, SignalsFailure, counted, joined, rough_duration,
    },
    state::PutBack,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    UnknownKind(Owner),
    KindNotServed(Owner),
    NotScalable(Owner),
    ScaleUnreadable(Owner, String),
    TargetMissing(Owner),
    NoPods(Owner),
    NothingControlled,
    /// The container policies that name none of the workload's `containers`.
    UnmatchedPolicies {
        policies: Vec<Name>,
        containers: Vec<Name>,
    },
    /// Names the container, if it has no samples because it keeps being OOM-killed.
    NoSamples(Option<Name>),
    /// The VPA of this name governs some or all of the pods.
    Overlap(Name),
    MetricsUnavailable(String),
    NoRecentSample {
        pod: Name,
        others: usize,
        /// The age of the sample that the metrics API serves for that pod, if it serves one.
        stale_by: Option<SignedDuration>,
    },
    InitContainerKilled(InitContainerKill),
    ShortHistory {
        /// `None` if every resource that has a recommendation lacks history.
        only: Option<Resource>,
        have: SignedDuration,
        since: Option<Timestamp>,
        need: Period,
        none_in_prometheus: bool,
    },
    FetchingHistory,
    HistoryUnavailable(String),
    HpaConflict {
        hpa: Name,
        resources: Vec<Resource>,
        obstacle: HpaObstacle,
    },
    SizedForHpa {
        hpa: Name,
        resources: Vec<Resource>,
        has_short_demand: bool,
    },
    UpdateBlocked(BlockedUpdate),
    Webhook(WebhookFault),
    /// Names one of the nodes that cannot be read.
    SignalsUnavailable(Name, SignalsFailure),
    PutBack(Arc<PutBack>),
}

impl Finding {
    fn reason(&self) -> &'static str {
        match self {
            Self::UnknownKind(_) | Self::KindNotServed(_) => "UnknownKind",
            Self::NotScalable(_) => "NotScalable",
            Self::ScaleUnreadable(..) => "TargetUnreadable",
            Self::FetchingHistory => "Loading",
            Self::HistoryUnavailable(_) => "PrometheusUnavailable",
            Self::HpaConflict { .. } => "LeftToHpa",
            Self::SizedForHpa { resources, .. } => Condition::sized_for_hpa(resources),
            Self::TargetMissing(_) => "TargetMissing",
            Self::NoPods(_) => "NoPodsMatched",
            Self::NothingControlled => "NothingControlled",
            Self::Overlap(_) => "AnotherVpaGoverns",
            Self::UnmatchedPolicies { .. } => "NoSuchContainer",
            Self::NoSamples(_) => "NoSamples",
            Self::UpdateBlocked(blocked_update) => blocked_update.reason,
            Self::Webhook(fault) => fault.label(),
            Self::SignalsUnavailable(_, failure) => failure.label(),
            Self::PutBack(put_back) => put_back.harm.symptom.label(),
            Self::MetricsUnavailable(_) => "MetricsUnavailable",
            Self::NoRecentSample { .. } => "NoRecentSample",
            Self::InitContainerKilled(_) => "InitContainerOomKilled",
            Self::ShortHistory { only, .. } => only.map_or("ShortHistory", Condition::short_history_of),
        }
    }

    /// `before` is the VPA's current conditions, from which an unchanged condition keeps its transition time.
    pub fn to_condition(&self, before: &[Condition], now: Timestamp) -> Option<Condition> {
        Some(Condition::new(self.condition()?, true, (self.reason(), self.to_string()), before, now))
    }

    /// The condition that this finding makes true, if it has one of its own.
    fn condition(&self) -> Option<&'static str> {
        match self {
            Self::UnknownKind(_)
            | Self::KindNotServed(_)
            | Self::NotScalable(_)
            | Self::ScaleUnreadable(..)
            | Self::TargetMissing(_) => Some(Condition::CONFIG_UNSUPPORTED),
            Self::FetchingHistory | Self::HistoryUnavailable(_) => Some(Condition::FETCHING_HISTORY),
            Self::HpaConflict { .. } => Some(HPA_CONFLICT),
            Self::SizedForHpa { .. } => Some(Condition::SIZED_FOR_HPA),
            Self::NoPods(_) => Some(Condition::NO_PODS_MATCHED),
            Self::ShortHistory { .. } => Some(Condition::LOW_CONFIDENCE),
            Self::MetricsUnavailable(_) | Self::NoRecentSample { .. } => Some(Condition::METRICS_UNAVAILABLE),
            Self::InitContainerKilled(_) => Some(INIT_CONTAINER_KILLED),
            Self::Overlap(_) => Some(Condition::OVERLAP),
            Self::UnmatchedPolicies { .. } => Some(Condition::UNMATCHED_POLICY),
            Self::UpdateBlocked(_) => Some(Condition::UPDATE_BLOCKED),
            Self::Webhook(_) => Some(WEBHOOK_UNREACHABLE),
            Self::SignalsUnavailable(..) => Some(Condition::SIGNALS_UNAVAILABLE),
            Self::PutBack(_) => Some(SHRINK_PUT_BACK),
            Self::NothingControlled | Self::NoSamples(_) => None,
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
            Self::KindNotServed(target) => write!(
                f,
                "the cluster serves no kind {} in that API group; check spec.targetRef's apiVersion and kind",
                target.kind.name()
            ),
            Self::NotScalable(target) => write!(
                f,
                "{target} controls no pod, and its kind has no /scale subresource with a pod selector; target the workload that owns the pods"
            ),
            Self::ScaleUnreadable(target, cause) => {
                write!(f, "the /scale of {target} cannot be read: {cause}")
            }
            Self::TargetMissing(target) => {
                write!(
                    f,
                    "{target} does not exist in namespace {}; check spec.targetRef",
                    target.key.namespace
                )
            }
            Self::NoPods(target) => {
                write!(f, "{target} has no live pod; if that is unexpected, see its events")
            }
            Self::NothingControlled => {
                f.write_str("spec.resourcePolicy leaves no container's cpu or memory to size")
            }
            Self::UnmatchedPolicies { policies, containers } => write!(
                f,
                "spec.resourcePolicy names {}, but the workload has no such container, so that policy has no effect; \
                 set containerName to one of {}, *",
                joined(policies, " and "),
                joined(containers, ", ")
            ),
            Self::Overlap(winner) => write!(
                f,
                "the VPA {winner} governs these pods, so this one only recommends; delete one of the two"
            ),
            Self::NoSamples(None) => f.write_str("the metrics API has no usage for these pods yet"),
            Self::NoSamples(Some(container)) => write!(
                f,
                "the container {container} is OOM-killed before its usage can be sampled, and this VPA does not control its memory"
            ),
            Self::MetricsUnavailable(cause) | Self::UpdateBlocked(BlockedUpdate { message: cause, .. }) => {
                f.write_str(cause)
            }
            Self::NoRecentSample { pod, others, stale_by } => {
                match stale_by {
                    Some(age) => {
                        write!(f, "the metrics API's sample of pod {pod} is {} old", coarse_duration(*age))?
                    }
                    None => write!(f, "the metrics API has no recent sample of pod {pod}")?,
                }
                if *others > 0 {
                    write!(f, " ({} too)", counted(*others, "other pod"))?;
                }
                f.write_str("; no pod shrinks until samples are recent. Check `kubectl top pod`")
            }
            Self::InitContainerKilled(kill) => kill.fmt(f),
            Self::PutBack(put_back) => put_back.fmt(f),
            Self::SignalsUnavailable(node, failure) => {
                f.write_str("throttling, memory peaks and killed child processes are not seen. ")?;
                match failure {
                    SignalsFailure::Disabled => write!(f, "To see them, {failure}"),
                    _ => write!(f, "Node {node}: {failure}"),
                }
            }
            Self::Webhook(fault) => write!(f, "new pods are not sized: {fault}"),
            Self::ShortHistory { only: Some(resource), have, need, .. } => write!(
                f,
                "{} {resource} history, less than recommender.minHistory ({need}); until then {resource} grows but does not shrink",
                amount_of_history(*have)
            ),
            Self::ShortHistory { only: None, have, since, need, none_in_prometheus } => {
                write!(f, "{} history", amount_of_history(*have))?;
                since.iter().try_for_each(|since| write!(f, " (since {since:.0})"))?;
                write!(
                    f,
                    ", less than recommender.minHistory ({need}); until then pods grow but do not shrink"
                )?;
                if *none_in_prometheus {
                    f.write_str(". Prometheus has nothing earlier; if these pods are not new, check recommender.prometheus")?;
                }
                Ok(())
            }
            Self::FetchingHistory => {
                f.write_str("earlier usage is being loaded from Prometheus; until then nothing shrinks")
            }
            Self::HistoryUnavailable(cause) => write!(
                f,
                "earlier usage cannot be loaded from Prometheus ({cause}); plimsoll keeps trying, and nothing shrinks meanwhile. \
                 Check recommender.prometheus, or set its url to an empty string"
            ),
            Self::HpaConflict { hpa, resources, obstacle } => write!(
                f,
                "HorizontalPodAutoscaler {hpa} scales on {} as a share of the request, which is left as written because {obstacle}",
                joined(resources, " and ")
            ),
            Self::SizedForHpa { hpa, resources, has_short_demand } => write!(
                f,
                "HorizontalPodAutoscaler {hpa} scales on {}, so that request is sized from the workload's total demand{}",
                joined(resources, " and "),
                if *has_short_demand {
                    "; the full saving waits until the daemon has seen a day of that demand"
                } else {
                    ""
                }
            ),
        }
    }
}

/// A history under 30 minutes is described without a number, because each new number would cost a status write for
/// every new VPA.
fn amount_of_history(duration: SignedDuration) -> String {
    if duration.as_mins() < 30 { "little".into() } else { format!("{} of", coarse_duration(duration)) }
}

/// Rounds down to steps that roughly double, so that a growing duration does not cause a status write at every
/// pass.
fn coarse_duration(duration: SignedDuration) -> String {
    let steps =
        [5, 15].into_iter().chain((0..18).map(|doublings| 30 << doublings)).map(SignedDuration::from_mins);
    let reached = steps.take_while(|step| *step <= duration).last();
    reached.map_or("under 5m".into(), |step| format!("over {}", rough_duration(step)))
}

/// The conditions after a pass, sorted by type. If no recommendation is `provided`, the first finding is given as
/// the cause. Conditions that other programs wrote are kept.
pub fn conditions(
    provided: bool,
    findings: &[Finding],
    before: &[Condition],
    now: Timestamp,
) -> Vec<Condition> {
    let mut conditions: Vec<_> =
        before.iter().filter(|old| !OWN_CONDITIONS.contains(&&*old.kind)).cloned().collect();
    let cause = findings.first().filter(|_| !provided);
    let why = (cause.map_or("", Finding::reason), cause.map(Finding::to_string).unwrap_or_default());
    conditions.push(Condition::new(Condition::RECOMMENDATION_PROVIDED, provided, why, before, now));
    conditions.extend(findings.iter().filter_map(|finding| finding.to_condition(before, now)));
    conditions.sort_by(|a, b| a.kind.cmp(&b.kind));
    conditions
}

/// The conditions that may stay on a VPA after plimsoll is uninstalled: those of other programs, and the three that
/// the upstream recommender keeps up to date.
pub fn without_own_conditions(conditions: &[Condition]) -> Vec<Condition> {
    let kept_by_upstream =
        [Condition::RECOMMENDATION_PROVIDED, Condition::NO_PODS_MATCHED, Condition::CONFIG_UNSUPPORTED];
    let stays = |condition: &&Condition| {
        !OWN_CONDITIONS.contains(&&*condition.kind) || kept_by_upstream.contains(&&*condition.kind)
    };
    conditions.iter().filter(stays).cloned().collect()
}

const INIT_CONTAINER_KILLED: &str = "InitContainerOomKilled";
const HPA_CONFLICT: &str = "HpaConflict";
const WEBHOOK_UNREACHABLE: &str = "WebhookUnreachable";
const SHRINK_PUT_BACK: &str = "ShrinkPutBack";
/// The condition types that plimsoll replaces or removes at each pass.
const OWN_CONDITIONS: [&str; 17] = [
    Condition::SIZED_FOR_HPA,
    Condition::UNMATCHED_POLICY,
    // Old releases of upstream leave this condition behind.
    "ConfigDeprecated",
    HPA_CONFLICT,
    Condition::FETCHING_HISTORY,
    Condition::OVERLAP,
    Condition::CAPPED,
    Condition::UPDATE_BLOCKED,
    Condition::RECOMMENDATION_PROVIDED,
    Condition::NO_PODS_MATCHED,
    Condition::CONFIG_UNSUPPORTED,
    Condition::LOW_CONFIDENCE,
    Condition::METRICS_UNAVAILABLE,
    INIT_CONTAINER_KILLED,
    WEBHOOK_UNREACHABLE,
    Condition::SIGNALS_UNAVAILABLE,
    SHRINK_PUT_BACK,
];
