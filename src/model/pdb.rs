//! A PodDisruptionBudget, and a prediction of whether the Eviction API will allow an eviction under it.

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

    /// Whether the budget will allow an eviction once one more pod is Ready.
    pub fn allows_surge(&self, already_disrupted: i32) -> bool {
        self.status.current_healthy.saturating_sub(already_disrupted) >= self.status.desired_healthy
    }

    /// Whether the budget allows this pod's eviction. `already_disrupted` is the number of other Ready pods whose
    /// disruption the status does not show yet.
    pub fn allows(&self, pod: &Pod, already_disrupted: i32) -> bool {
        let PdbStatus { disruptions_allowed, current_healthy, desired_healthy, .. } = self.status;
        let has_enough_healthy =
            desired_healthy > 0 && current_healthy.saturating_sub(already_disrupted) >= desired_healthy;
        disruptions_allowed > already_disrupted
            || (!pod.ready && (self.always_allows_unready || has_enough_healthy))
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
