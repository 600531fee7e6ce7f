//! The record, on a sized pod, of the values that its author wrote.
//!
//! Sizing always starts from these, so limit ratios never drift, sizing twice changes nothing, and
//! a size can be taken back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Cluster;
use crate::model::{Field, Name, Pod, PodSpec, Quantity, Resource};

/// By container. Only what was changed is listed, and `null` is a value that was not written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Originals(BTreeMap<Name, WrittenResources>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct WrittenResources {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    limits: BTreeMap<Resource, Option<Quantity>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    requests: BTreeMap<Resource, Option<Quantity>>,
}

impl Originals {
    pub const ANNOTATION: &str = "plimsoll.dev/original-resources";

    /// A record that is damaged, or was pasted into the template with some other pod's metadata,
    /// counts as none.
    pub fn of(cluster: &Cluster, pod: &Pod) -> Self {
        let in_template =
            || cluster.workload(pod.controller.as_ref()?)?.template.annotations.get(Self::ANNOTATION);
        let record = pod.annotations.get(Self::ANNOTATION).filter(|record| Some(*record) != in_template());
        record.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn record(&mut self, container: &Name, field: Field, resource: Resource, value: Option<Quantity>) {
        let WrittenResources { requests, limits } = self.0.entry(container.clone()).or_default();
        if field == Field::Request { requests } else { limits }.insert(resource, value);
    }

    /// From Kubernetes 1.37 the API server fills these in from the sized containers. Taken for the
    /// author's, they would keep the pod from ever growing.
    pub fn record_unwritten_pod_level(&mut self, written: &PodSpec) {
        for field in Field::ALL.into_iter().filter(|_| written.has_pod_level_resources()) {
            for resource in
                Resource::ALL.into_iter().filter(|resource| written.resources[field].get(*resource).is_none())
            {
                self.record(&POD_LEVEL.into(), field, resource, None);
            }
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn restore(&self, spec: &PodSpec) -> PodSpec {
        let mut spec = spec.clone();
        let containers =
            spec.containers.iter_mut().map(|container| (&*container.name, &mut container.resources));
        for (name, resources) in containers.chain([(POD_LEVEL, &mut spec.resources)]) {
            let Some(WrittenResources { requests, limits }) = self.0.get(name) else { continue };
            for (list, written) in [(&mut resources.requests, requests), (&mut resources.limits, limits)] {
                written.iter().for_each(|(resource, value)| {
                    list.set(*resource, value.map(|quantity| quantity.max(Quantity::ZERO)))
                });
            }
        }
        spec
    }
}

/// No container can have this name.
const POD_LEVEL: &str = "spec.resources";
