//! A PodDisruptionBudget, and what the Eviction API will make of it.

use serde::Deserialize;

use super::{Key, Object, Pod, Selector};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, PdbStatus>")]
pub struct Pdb {
    pub key: Key,
    pub status: PdbStatus,
    pub selector: Option<Selector>,
    always_allows_unready: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PdbStatus {
    disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
    observed_generation: i64,
}

impl Pdb {
    pub fn selects(&self, pod: &Pod) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }

    /// Whether the pod may go, after `spent` other Ready ones that the status does not show.
    pub fn allows(&self, pod: &Pod, spent: i32) -> bool {
        let PdbStatus { disruptions_allowed, current_healthy, desired_healthy, .. } = self.status;
        let is_met = desired_healthy > 0 && current_healthy.saturating_sub(spent) >= desired_healthy;
        disruptions_allowed > spent || (!pod.ready && (self.always_allows_unready || is_met))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    selector: Option<Selector>,
    unhealthy_pod_eviction_policy: String,
}

impl From<Object<Spec, PdbStatus>> for Pdb {
    fn from(Object { metadata, spec, mut status, .. }: Object<Spec, PdbStatus>) -> Self {
        if status.observed_generation < metadata.generation {
            status.disruptions_allowed = 0;
        }
        Self {
            key: metadata.key(),
            status,
            selector: spec.selector,
            always_allows_unready: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
        }
    }
}
