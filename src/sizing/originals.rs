//! The record, on a sized pod, of the values that its author wrote.
//!
//! Sizing always starts from these, so limit ratios never drift and sizing twice changes nothing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::changes;
use crate::model::{Name, Pod, PodSpec, Quantity, Resource};

/// By container and resource. Only the resources that were changed are listed.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Originals(BTreeMap<Name, BTreeMap<Resource, Written>>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Written {
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<Quantity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<Quantity>,
}

impl Originals {
    pub const ANNOTATION: &str = "plimsoll.dev/original-resources";

    /// A damaged record counts as none: the pod's present size is then the best that is known.
    pub fn of(pod: &Pod) -> Self {
        pod.annotations
            .get(Self::ANNOTATION)
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default()
    }

    pub fn between(written: &PodSpec, sized: &PodSpec) -> Self {
        let mut originals = Self::default();
        for change in changes(written, sized) {
            let resources = &written.containers[change.index].resources;
            let (request, limit) =
                (resources.requests.get(change.resource), resources.limits.get(change.resource));
            originals
                .0
                .entry(change.container)
                .or_default()
                .insert(change.resource, Written { request, limit });
        }
        originals
    }

    pub fn restore(&self, spec: &PodSpec) -> PodSpec {
        let mut spec = spec.clone();
        for container in &mut spec.containers {
            for (resource, written) in self.0.get(&container.name).into_iter().flatten() {
                container.resources.requests.set(*resource, written.request);
                container.resources.limits.set(*resource, written.limit);
            }
        }
        spec
    }
}
