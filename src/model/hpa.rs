//! A HorizontalPodAutoscaler, as far as it depends on requests and on quotas.

use serde::Deserialize;

use super::{Key, Name, Object, Owner, OwnerKind, Resource};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, serde::de::IgnoredAny>")]
pub struct Hpa {
    pub key: Key,
    pub target: Owner,
    pub max_replicas: u32,
    /// The resources whose usage it divides by the request, each of one container or of all.
    utilizations: Vec<(Name, Option<Name>)>,
}

impl Hpa {
    /// Whether changing this request would change the number of replicas.
    pub fn depends_on(&self, container: &str, resource: Resource) -> bool {
        self.utilizations.iter().any(|(name, only)| {
            &**name == resource.name() && only.as_deref().is_none_or(|only| only == container)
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
        // Without metrics, as in autoscaling/v1, it follows CPU utilisation.
        let implied = measures.is_empty().then(|| (Resource::Cpu.name().into(), None));
        let written = measures
            .into_iter()
            .filter_map(|metric| metric.resource.or(metric.container_resource))
            .filter(|metric| metric.target.average_utilization.is_some());
        Self {
            key: metadata.key(),
            target: Owner {
                kind: OwnerKind::new(&target.api_version, &target.kind),
                key: Key::new(metadata.namespace, target.name),
            },
            max_replicas,
            utilizations: written.map(|metric| (metric.name, metric.container)).chain(implied).collect(),
        }
    }
}
