//! The built-in controllers of pods, in one shape.

use std::sync::Arc;

use serde::Deserialize;

use super::{Key, Metadata, Object, Owner, OwnerKind, Pod, pod_spec::WirePodSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub id: Owner,
    pub controller: Option<Owner>,
    /// How many pods it wants at once.
    pub replicas: u32,
    /// The pod that it would create now, before admission.
    pub template: Pod,
}

impl Workload {
    pub fn new(kind: OwnerKind, Object { metadata, spec, status, .. }: Object<WireSpec, WireStatus>) -> Self {
        let spec = match spec.job_template {
            Some(job) => job.spec,
            None => spec,
        };
        let replicas = match kind {
            OwnerKind::DaemonSet => status.desired_number_scheduled,
            _ => spec.replicas.or(spec.parallelism).unwrap_or(1),
        };
        let id = Owner { kind, key: metadata.key() };
        let template = Pod {
            key: Key::new(metadata.namespace.clone(), ""),
            labels: spec.template.metadata.labels,
            controller: Some(Arc::new(id.clone())),
            spec: Arc::new(spec.template.spec.into()),
            ..Pod::default()
        };
        Self { id, controller: metadata.controller(), replicas, template }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireSpec {
    replicas: Option<u32>,
    parallelism: Option<u32>,
    template: Template<WirePodSpec>,
    job_template: Option<Box<Template<Self>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template<Spec: Default> {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireStatus {
    desired_number_scheduled: u32,
}
