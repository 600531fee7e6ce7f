//! The parts of a HorizontalPodAutoscaler that interact with requests and quotas.

use serde::Deserialize;

use super::{Key, Name, Object, Owner, OwnerKind, Resource};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, serde::de::IgnoredAny>")]
pub struct Hpa {
    pub key: Key,
    pub target: Owner,
    pub max_replicas: u32,
    /// The metrics that divide usage by the request, and so change when the request does.
    utilizations: Vec<Utilization>,
}

#[derive(Clone, Debug, PartialEq)]
struct Utilization {
    resource: Name,
    /// `None` means all the containers of the pod.
    container: Option<Name>,
}

impl Hpa {
    /// Whether changing this request would change the number of replicas.
    pub fn depends_on(&self, container: &str, resource: Resource) -> bool {
        self.utilizations.iter().any(|metric| {
            &*metric.resource == resource.name()
                && metric.container.as_deref().is_none_or(|name| name == container)
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    scale_target_ref: Reference,
    max_replicas: u32,
    #[serde(rename = "metrics")]
    measures: Vec<Metric>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reference {
    api_version: String,
    kind: String,
    name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metric {
    resource: Option<ResourceMetric>,
    container_resource: Option<ResourceMetric>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResourceMetric {
    name: Name,
    container: Option<Name>,
    target: Target,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Target {
    average_utilization: Option<i64>,
}

impl From<Object<Spec, serde::de::IgnoredAny>> for Hpa {
    fn from(Object { metadata, spec, .. }: Object<Spec, serde::de::IgnoredAny>) -> Self {
        let Spec { scale_target_ref: target, max_replicas, measures } = spec;
        // An HPA without metrics, as in autoscaling/v1, scales on CPU utilisation.
        let implied = measures
            .is_empty()
            .then(|| Utilization { resource: Resource::Cpu.name().into(), container: None });
        let written = measures
            .into_iter()
            .filter_map(|metric| metric.resource.or(metric.container_resource))
            .filter(|metric| metric.target.average_utilization.is_some())
            .map(|metric| Utilization { resource: metric.name, container: metric.container });
        Self {
            key: metadata.key(),
            target: Owner {
                kind: OwnerKind::new(&target.api_version, &target.kind),
                key: Key::new(metadata.namespace, target.name),
            },
            max_replicas,
            utilizations: written.chain(implied).collect(),
        }
    }
}
