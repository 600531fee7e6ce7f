//! The status of a VerticalPodAutoscaler.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Name, Resource, ResourceList};

/// Absent fields are written as `null`, which in a merge patch removes them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VpaStatus {
    pub recommendation: Option<Recommendation>,
    pub conditions: Vec<Condition>,
    pub observed_generation: Option<i64>,
}

impl VpaStatus {
    pub fn containers(&self) -> &[ContainerRecommendation] {
        self.recommendation.as_ref().map_or(&[], |recommendation| &recommendation.container_recommendations)
    }

    pub fn container(&self, name: &str) -> Option<&ContainerRecommendation> {
        self.containers().iter().find(|container| &*container.container_name == name)
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// Whether this status differs enough from `published` to be worth a write. Bounds narrow a little with every
    /// sample, so a change of up to 5% in a bound does not count.
    pub fn supersedes(&self, published: &Self) -> bool {
        let is_near = |ours: &ResourceList, theirs: &ResourceList| {
            Resource::ALL.into_iter().all(|resource| match (ours.amount(resource), theirs.amount(resource)) {
                (Some(ours), Some(theirs)) => ours.abs_diff(theirs) <= theirs.unsigned_abs() / 20,
                (ours, theirs) => ours == theirs,
            })
        };
        let is_alike = |(ours, theirs): (&ContainerRecommendation, &ContainerRecommendation)| {
            (&ours.container_name, &ours.target, &ours.uncapped_target)
                == (&theirs.container_name, &theirs.target, &theirs.uncapped_target)
                && is_near(&ours.lower_bound, &theirs.lower_bound)
                && is_near(&ours.upper_bound, &theirs.upper_bound)
        };
        // Older CRDs drop observedGeneration.
        published.observed_generation.is_some_and(|generation| self.observed_generation != Some(generation))
            || self.conditions != published.conditions
            || self.containers().len() != published.containers().len()
            || !self.containers().iter().zip(published.containers()).all(is_alike)
    }

    /// Adds a condition, keeping the list sorted by type.
    pub fn add(&mut self, condition: Condition) {
        self.conditions
            .insert(self.conditions.partition_point(|other| other.kind < condition.kind), condition);
    }

    /// The status with `FetchingHistory` replaced by `LowConfidence`, or `None` if `FetchingHistory` is not true.
    ///
    /// A leader writes this status when it stops. The upstream recommender saves no checkpoint while
    /// `FetchingHistory` is true, and never clears that condition. `LowConfidence` also keeps pods from shrinking.
    pub fn without_fetching_history(&self, now: Timestamp) -> Option<Self> {
        let mut status = self.holds(Condition::FETCHING_HISTORY).then(|| self.clone())?;
        status.conditions.retain(|other| {
            ![Condition::FETCHING_HISTORY, Condition::LOW_CONFIDENCE].contains(&&*other.kind)
        });
        let reason_and_message =
            ("ShortHistory", "plimsoll stopped before it had loaded earlier usage from Prometheus".into());
        status.add(Condition::new(
            Condition::LOW_CONFIDENCE,
            true,
            reason_and_message,
            &self.conditions,
            now,
        ));
        Some(status)
    }

    /// Whether the condition of this type has the status `True`.
    pub fn holds(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    /// Whether the target for a resource allows for the HPA that scales on that resource.
    pub fn is_sized_for_hpa(&self, resource: Resource) -> bool {
        let reasons = [Condition::sized_for_hpa(&[resource]), Condition::sized_for_hpa(&Resource::ALL)];
        self.condition(Condition::SIZED_FOR_HPA)
            .is_some_and(|it| it.status == "True" && reasons.contains(&&*it.reason))
    }

    /// Why the recommendation for a resource is too uncertain to shrink a pod.
    pub fn low_confidence(&self, resource: Resource) -> Option<LowConfidence> {
        let other = if resource == Resource::Cpu { Resource::Memory } else { Resource::Cpu };
        let is_short = self.condition(Condition::LOW_CONFIDENCE).is_some_and(|condition| {
            condition.status == "True" && condition.reason != Condition::short_history_of(other)
        });
        if self.holds(Condition::FETCHING_HISTORY) {
            Some(LowConfidence::FetchingHistory)
        } else if is_short {
            Some(LowConfidence::ShortHistory)
        } else {
            self.holds(Condition::METRICS_UNAVAILABLE).then_some(LowConfidence::NoRecentUsage)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LowConfidence {
    FetchingHistory,
    ShortHistory,
    NoRecentUsage,
}

impl LowConfidence {
    /// The type of the VPA condition that reports this cause.
    pub fn condition(self) -> &'static str {
        match self {
            Self::FetchingHistory => Condition::FETCHING_HISTORY,
            Self::ShortHistory => Condition::LOW_CONFIDENCE,
            Self::NoRecentUsage => Condition::METRICS_UNAVAILABLE,
        }
    }
}

impl fmt::Display for LowConfidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FetchingHistory => "history is still being loaded from Prometheus",
            Self::ShortHistory => "there is less history than recommender.minHistory",
            Self::NoRecentUsage => "the metrics API has no recent usage for the workload's pods",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recommendation {
    pub container_recommendations: Vec<ContainerRecommendation>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerRecommendation {
    pub container_name: Name,
    pub target: ResourceList,
    pub lower_bound: ResourceList,
    pub upper_bound: ResourceList,
    pub uncapped_target: ResourceList,
}

impl ContainerRecommendation {
    /// Lowers the target and its bounds to at most `max`. `uncapped_target` is left alone, so that it still shows
    /// what the container needs.
    pub fn cap_at(&mut self, resource: Resource, max: i64) {
        for list in [&mut self.lower_bound, &mut self.target, &mut self.upper_bound] {
            list.set(resource, list.amount(resource).map(|amount| resource.quantity(amount.min(max))));
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Set only by other controllers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

impl Condition {
    /// The transition time is kept from `previous`, unless the condition's status has changed.
    pub fn new(
        kind: &str,
        holds: bool,
        (reason, message): (&str, String),
        previous: &[Self],
        now: Timestamp,
    ) -> Self {
        let status = if holds { "True" } else { "False" };
        let unchanged = previous.iter().find(|old| old.kind == kind && old.status == status);
        let since = unchanged
            .and_then(|old| old.last_transition_time)
            .or(Timestamp::from_second(now.as_second()).ok());
        Self {
            kind: kind.into(),
            status: status.into(),
            last_transition_time: since,
            reason: reason.into(),
            message,
            observed_generation: None,
        }
    }

    /// The reason of `LowConfidence` when only this resource lacks history.
    pub fn short_history_of(resource: Resource) -> &'static str {
        match resource {
            Resource::Cpu => "ShortCpuHistory",
            Resource::Memory => "ShortMemoryHistory",
        }
    }

    /// The reason of `SizedForHpa` when these resources are sized.
    pub fn sized_for_hpa(resources: &[Resource]) -> &'static str {
        match resources {
            [Resource::Cpu] => "CpuDemand",
            [Resource::Memory] => "MemoryDemand",
            _ => "CpuAndMemoryDemand",
        }
    }

    pub const SIZED_FOR_HPA: &str = "SizedForHpa";
    pub const METRICS_UNAVAILABLE: &str = "MetricsUnavailable";
    pub const SIGNALS_UNAVAILABLE: &str = "SignalsUnavailable";
    pub const FETCHING_HISTORY: &str = "FetchingHistory";
    pub const UNMATCHED_POLICY: &str = "UnmatchedPolicy";
    pub const OVERLAP: &str = "Overlap";
    pub const UPDATE_BLOCKED: &str = "UpdateBlocked";
    pub const CAPPED: &str = "Capped";
    pub const RECOMMENDATION_PROVIDED: &str = "RecommendationProvided";
    pub const NO_PODS_MATCHED: &str = "NoPodsMatched";
    pub const CONFIG_UNSUPPORTED: &str = "ConfigUnsupported";
    pub const LOW_CONFIDENCE: &str = "LowConfidence";
}
