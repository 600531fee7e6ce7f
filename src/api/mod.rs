//! Wire formats: the VerticalPodAutoscaler API, admission reviews, and YAML.

pub mod admission;
mod checkpoint;
mod generated;
mod limit_evidence;
mod limit_policy;
mod list;
mod model;
mod status;
pub mod validation;
mod vpa;
pub mod yaml;

pub use checkpoint::{Checkpoint, CheckpointStatus, HistoryId, SavedHistogram};
pub use limit_evidence::{ContainerEvidence, LimitEvidence, Lowest, MemoryPeak, OomKill, Raise, Throttling};
pub use limit_policy::LimitPolicy;
pub use list::ListReader;
pub use model::Model;
pub use status::{Condition, ContainerRecommendation, LowConfidence, Recommendation, VpaStatus};
pub use vpa::{
    ChangeRequirement, ContainerPolicy, ControlledValues, CpuBoost, UpdateMode, UpdatePolicy, Vpa,
};

/// Decodes JSON, and on failure names the field at fault.
pub fn from_json<'a, T: serde::Deserialize<'a>>(json: &'a str) -> Result<T, FieldError> {
    // Tracking the field path is slow, so it is done only on a second attempt, after a failure.
    serde_json::from_str(json).or_else(|_| {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(|error| {
            let problem = error.inner().to_string();
            // The line and column are dropped, because they refer to JSON that the user never sees.
            let problem = problem.rsplit_once(" at line ").map_or(&*problem, |(cause, _)| cause);
            FieldError {
                field: error.path().to_string(),
                problem: crate::model::truncated(problem, 300).into(),
            }
        })
    })
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct FieldError {
    /// A path such as `spec.containers[0].name`, or `.` for the whole document.
    pub field: String,
    pub problem: String,
}

impl std::fmt::Display for FieldError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &*self.field {
            "." | "?" => f.write_str(&self.problem),
            field => write!(f, "{field}: {}", self.problem),
        }
    }
}
