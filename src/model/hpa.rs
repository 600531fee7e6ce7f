//! The parts of a HorizontalPodAutoscaler that interact with requests and quotas.

use serde::Deserialize;

use super::{Key, Name, Object, Owner, OwnerKind, Resource};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<Spec, serde::de::IgnoredAny>")]
pub struct Hpa {
    pub key: Key,
    pub target: Owner,
    min_replicas: u32,
    pub max_replicas: u32,
    /// The metrics that divide usage by the request, and so change when the request does.
    utilizations: Vec<Utilization>,
    /// Whether any other metric, such as the length of a queue, also decides the number of replicas.
    pub has_other_metrics: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Utilization {
    resource: Name,
    target_percent: u32,
    /// `None` means all the containers of the pod.
    container: Option<Name>,
}

/// How an HPA scales on one metric. Each number is at least 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scaling {
    pub min_replicas: u32,
    pub max_replicas: u32,
    pub target_percent: u32,
}

impl Scaling {
    pub fn target(self) -> f64 {
        f64::from(self.target_percent) / 100.0
    }
}

impl Utilization {
    pub fn covers(&self, container: &str) -> bool {
        self.container.as_deref().is_none_or(|name| name == container)
    }
}

impl Hpa {
    /// Whether changing this request would change the number of replicas.
    pub fn depends_on(&self, container: &str, resource: Resource) -> bool {
        self.metrics_on(resource).any(|metric| metric.covers(container))
    }

    pub fn min_replicas(&self) -> u32 {
        self.min_replicas.max(1)
    }

    pub fn depends_on_a_request(&self) -> bool {
        !self.utilizations.is_empty()
    }

    pub fn metrics_on(&self, resource: Resource) -> impl Iterator<Item = &Utilization> {
        self.utilizations.iter().filter(move |metric| &*metric.resource == resource.name())
    }

    pub fn scaling(&self, metric: &Utilization) -> Scaling {
        let min_replicas = self.min_replicas();
        Scaling {
            min_replicas,
            max_replicas: self.max_replicas.max(min_replicas),
            target_percent: metric.target_percent.max(1),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    scale_target_ref: Reference,
    min_replicas: u32,
    /// Only autoscaling/v1 has this.
    #[serde(rename = "targetCPUUtilizationPercentage")]
    cpu_percent: Option<u32>,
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
    average_utilization: Option<u32>,
}

impl From<Object<Spec, serde::de::IgnoredAny>> for Hpa {
    fn from(Object { metadata, spec, .. }: Object<Spec, serde::de::IgnoredAny>) -> Self {
        let Spec { scale_target_ref: target, min_replicas, max_replicas, cpu_percent, measures } = spec;
        // An HPA without metrics, as in autoscaling/v1, scales on CPU utilisation.
        let implied = measures.is_empty().then(|| Utilization {
            resource: Resource::Cpu.name().into(),
            target_percent: cpu_percent.unwrap_or(80),
            container: None,
        });
        let count = measures.len();
        let written = measures
            .into_iter()
            .filter_map(|metric| metric.resource.or(metric.container_resource))
            .filter_map(|ResourceMetric { name, container, target }| {
                Some(Utilization { resource: name, target_percent: target.average_utilization?, container })
            });
        let utilizations: Vec<_> = written.chain(implied).collect();
        Self {
            key: metadata.key(),
            has_other_metrics: utilizations.len() < count,
            target: Owner {
                kind: OwnerKind::new(&target.api_version, &target.kind),
                key: Key::new(metadata.namespace, target.name),
            },
            min_replicas,
            max_replicas,
            utilizations,
        }
    }
}
