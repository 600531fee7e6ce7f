//! The status of a VerticalPodAutoscaler.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Name, ResourceList};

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

    pub fn holds(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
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
}

impl Condition {
    pub const RECOMMENDATION_PROVIDED: &str = "RecommendationProvided";
    pub const NO_PODS_MATCHED: &str = "NoPodsMatched";
    pub const CONFIG_UNSUPPORTED: &str = "ConfigUnsupported";
    pub const LOW_CONFIDENCE: &str = "LowConfidence";
}
