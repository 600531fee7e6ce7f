//! The annotation in which a sized pod keeps the requests and limits that its author wrote.
//!
//! Sizing always starts from these values, so limit ratios never drift, sizing twice changes nothing, and the
//! written size can be restored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Cluster;
use crate::model::{Container, Field, Name, Pod, PodSpec, Quantity, Resource};

/// The written values of each container. Only the values that plimsoll changed are listed, and `null` means that
/// the author wrote no value.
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

    /// Reads a pod's annotation. The annotation is ignored if it is damaged, or if it was pasted into the
    /// workload's template with some other pod's metadata.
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

    /// Records which pod-level resources the author left out. From Kubernetes 1.37 the API server fills those in
    /// from the sized containers. If they were mistaken for the author's values, the pod could never grow.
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

    /// The request that the author wrote for this container, or 0.
    pub fn request(&self, container: &Container, resource: Resource) -> i64 {
        let recorded =
            self.0.get(&container.name).and_then(|written| written.requests.get(&resource).copied());
        let request = recorded.unwrap_or_else(|| container.resources.requests.get(resource));
        request.map_or(0, |quantity| resource.amount(quantity).max(0))
    }

    /// A copy of `spec` with the written values put back.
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

/// The key under which pod-level resources are recorded. No container can have this name.
const POD_LEVEL: &str = "spec.resources";
