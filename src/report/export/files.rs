//! Writes a workload's sizes as a patch, as `resources:` blocks, or as a VPA.

use serde_json::{Value, json};

use super::rounding::ContainerSize;
use crate::{
    api::{LimitPolicy, UpdateMode, Vpa, yaml},
    model::{Owner, OwnerKind, Requirements, Resource, ResourceList, Role},
    report::full_name,
};

/// The first line of every file. A file that lacks it is never overwritten.
pub const HEADER: &str = "# Written by plimsoll export";

#[derive(Clone, Copy)]
pub enum Format {
    /// Strategic merge patches. kustomize finds a patch's object only if both name the same namespace, or none.
    Patches {
        with_namespace: bool,
    },
    Values,
    /// VPAs in this mode, whose `minAllowed` is the size.
    Vpas(UpdateMode),
}

impl Format {
    pub(super) fn file_suffix(self) -> &'static str {
        match self {
            Self::Patches { .. } => ".yaml",
            Self::Values => "_values.yaml",
            Self::Vpas(_) => "_vpa.yaml",
        }
    }

    pub(super) fn text(self, vpa: &Vpa, sizes: &[ContainerSize]) -> String {
        let mut document = match self {
            Self::Patches { with_namespace } => patch(&vpa.target, sizes, with_namespace),
            Self::Values => sized(sizes)
                .map(|size| (size.name.to_string(), json!({"resources": block(&size.whole)})))
                .collect(),
            Self::Vpas(mode) => exported_vpa(vpa, sizes, mode),
        };
        yaml::drop_null_members(&mut document);
        format!("{HEADER} for {}\n{}", full_name(&vpa.target), yaml::to_string(&document).unwrap_or_default())
    }
}

pub(super) fn is_exported(vpa: &Vpa) -> bool {
    *vpa.key.name == name_of_vpa(&vpa.target)
}

fn name_of_vpa(Owner { kind, key }: &Owner) -> String {
    format!("exported-{}-{}", kind.name().to_lowercase(), key.name)
}

fn sized(sizes: &[ContainerSize]) -> impl Iterator<Item = &ContainerSize> {
    sizes.iter().filter(|size| !size.resources.requests.is_empty())
}

fn non_empty(list: &ResourceList) -> Value {
    json!((!list.is_empty()).then_some(list))
}

fn block(resources: &Requirements) -> Value {
    json!({"requests": non_empty(&resources.requests), "limits": non_empty(&resources.limits)})
}

/// A patch moves the containers that it names to the front. So it names all, to keep their order.
fn patch(Owner { kind, key }: &Owner, sizes: &[ContainerSize], with_namespace: bool) -> Value {
    let list = |is_main: bool| {
        let members = sizes.iter().filter(|size| (size.role == Role::Main) == is_main);
        let is_sized = |size: &ContainerSize| !size.resources.requests.is_empty();
        let entry = |size: &ContainerSize| json!({"resources": is_sized(size).then(|| block(&size.resources)), "name": size.name});
        members.clone().any(is_sized).then(|| members.map(entry).collect::<Value>())
    };
    let mut spec = json!({"template": {"spec": {"containers": list(true), "initContainers": list(false)}}});
    if *kind == OwnerKind::CronJob {
        spec = json!({"jobTemplate": {"spec": spec}});
    }
    let metadata = json!({"name": key.name, "namespace": with_namespace.then_some(&key.namespace)});
    json!({"apiVersion": kind.built_in_api_version(), "kind": kind.name(), "metadata": metadata, "spec": spec})
}

/// It keeps what a rule has given a generated VPA. Pods may still grow, as they must after an OOM kill.
fn exported_vpa(vpa: &Vpa, sizes: &[ContainerSize], mode: UpdateMode) -> Value {
    let Owner { kind, key } = &vpa.target;
    let policies = sizes.iter().filter(|size| size.role != Role::Init).map(|size| {
        let policy = vpa.policy(&size.name);
        let least = if size.resources.requests.is_empty() { &policy.min_allowed } else { &size.resources.requests };
        json!({
            "containerName": size.name, "minAllowed": non_empty(least), "maxAllowed": non_empty(&policy.max_allowed),
            "controlledResources": policy.controlled_resources, "controlledValues": policy.controlled_values,
        })
    });
    let limit_policies = Resource::ALL
        .into_iter()
        .filter_map(|it| Some((LimitPolicy::annotation(it), vpa.limit_policy(it)?.to_string())));
    let annotations = Some(Value::from_iter(limit_policies)).filter(|it| *it != json!({}));
    let recommenders = Vec::from_iter(vpa.recommenders.iter().map(|name| json!({"name": name})));
    json!({
        "apiVersion": "autoscaling.k8s.io/v1",
        "kind": "VerticalPodAutoscaler",
        "metadata": {"name": name_of_vpa(&vpa.target), "namespace": key.namespace, "annotations": annotations},
        "spec": {
            "targetRef": {"apiVersion": kind.built_in_api_version(), "kind": kind.name(), "name": key.name},
            "updatePolicy": {"updateMode": mode.to_string()},
            "resourcePolicy": {"containerPolicies": policies.collect::<Value>()},
            "recommenders": (!recommenders.is_empty()).then_some(recommenders),
        },
    })
}
