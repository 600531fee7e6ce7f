//! Remembers what a pod's kubelet has refused to change, so that the rest of a resize can go ahead.
//!
//! A kubelet applies a resize completely or not at all. With the static CPU policy it finds any change to a Guaranteed
//! pod's CPU infeasible. It also refuses a memory limit that is below the usage including page cache.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    model::{Pod, Resize, ResizeState, Resource},
    sizing,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Refused {
    Cpu,
    Memory,
    LowerMemoryLimit,
}

/// The refusals, each with its time. They are stored on the pod, because the next resize clears the kubelet's answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Refusals(BTreeMap<Refused, Timestamp>);

impl Refusals {
    pub const ANNOTATION: &str = "plimsoll.dev/refused-resizes";

    /// Reads the refusals that have not expired from the pod's annotation.
    pub fn recorded(pod: &Pod, now: Timestamp) -> Self {
        let json = pod.annotations.get(Self::ANNOTATION);
        let mut refusals: Self = json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        refusals.0.retain(|_, at| now.duration_since(*at).abs() < RETRY_AFTER);
        refusals
    }

    /// Adds the refusal, if any, that the status of the pod's current resize shows.
    pub fn with_latest(mut self, pod: &Pod, now: Timestamp) -> Self {
        let latest = match infeasible_resources(pod)[..] {
            [resource] => Some(resource.into()),
            _ => pod
                .resize
                .as_deref()
                .is_some_and(is_blocked_by_page_cache)
                .then_some(Refused::LowerMemoryLimit),
        };
        self.0.extend(latest.map(|refused| (refused, now)));
        self
    }

    pub fn has(&self, refused: Refused) -> bool {
        self.0.contains_key(&refused)
    }

    pub fn to_json(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| !self.0.is_empty())
    }
}

impl From<Resource> for Refused {
    fn from(resource: Resource) -> Self {
        match resource {
            Resource::Cpu => Self::Cpu,
            Resource::Memory => Self::Memory,
        }
    }
}

/// The resources that the pod's resize would change, if the kubelet finds that resize infeasible.
pub fn infeasible_resources(pod: &Pod) -> Vec<Resource> {
    let resize = pod.resize.as_ref().filter(|resize| resize.state == ResizeState::Infeasible);
    let changes = resize.map(|resize| sizing::changes(&resize.applied, &pod.spec)).unwrap_or_default();
    Resource::ALL
        .into_iter()
        .filter(|resource| changes.iter().any(|change| change.resource == *resource))
        .collect()
}

/// The kubelet compares a new limit with all memory usage, including page cache, which no metrics API shows.
pub fn is_blocked_by_page_cache(resize: &Resize) -> bool {
    resize.state == ResizeState::Failing && resize.message.contains("below current usage")
}

const RETRY_AFTER: SignedDuration = SignedDuration::from_hours(24);
