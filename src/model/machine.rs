//! Cluster API's objects, in v1beta1 and v1beta2.

use std::iter;

use jiff::Timestamp;
use serde::Deserialize;

use super::{
    Annotations, Key, Labels, Name, Object, Owner, OwnerKind, ResourceList, Taint, meta::StatusCondition,
    shortened,
};

/// A MachineDeployment, a MachineSet or a MachinePool.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<GroupSpec, Status>")]
pub struct MachineGroup {
    pub api_version: Name,
    pub key: Key,
    pub resource_version: Name,
    pub labels: Labels,
    pub annotations: Annotations,
    pub controller: Option<Owner>,
    pub cluster_name: Name,
    pub replicas: u32,
    /// `spec.paused`, which stops a MachineDeployment's rollout but not its scaling.
    pub is_rollout_paused: bool,
    /// The message of the condition `Paused`, while Cluster API's controllers ignore the group.
    pub paused: Option<String>,
    /// Whether this is Cluster API 1.9 or later, which deletes a marked Machine before an unhealthy one.
    pub deletes_marked_first: bool,
    pub terminating: bool,
    pub revision: MachineRevision,
    /// The labels of the group's Machine template. `taints` comes from the same template.
    pub machine_labels: Labels,
    pub taints: Vec<Taint>,
    /// The provider IDs of a MachinePool's instances.
    pub provider_ids: Vec<Name>,
    pub failure: Option<String>,
}

/// The configuration from which a Machine is created. Cluster API rolls out a change by replacing Machines.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineRevision {
    pub infrastructure: Option<Owner>,
    pub bootstrap: Name,
    pub failure_domains: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<MachineSpec, Status>")]
pub struct Machine {
    pub api_version: Name,
    pub key: Key,
    pub controller: Option<Owner>,
    pub created: Option<Timestamp>,
    pub provider_id: Name,
    pub node: Option<Name>,
    /// The `deletionTimestamp`.
    pub deleted: Option<Timestamp>,
    /// Whether a MachineHealthCheck or the node's conditions have marked the Machine as unhealthy.
    pub is_unhealthy: bool,
    /// The value of [`Self::DELETE_MARK`].
    pub delete_mark: Option<Name>,
    pub failure: Option<String>,
    pub progress: Option<String>,
}

impl Machine {
    /// The annotation that makes a Machine the first to be deleted when its group shrinks.
    pub const DELETE_MARK: &str = "cluster.x-k8s.io/delete-machine";
}

/// What an infrastructure template's status says about the machines made from it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Infrastructure {
    pub capacity: ResourceList,
    pub node_info: NodeInfo,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InfrastructureError {
    #[error("it does not exist")]
    Missing,
    /// Holds the API server's message.
    #[error("{0}")]
    Unreadable(String),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    pub architecture: Name,
    pub operating_system: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct GroupSpec {
    cluster_name: Name,
    paused: bool,
    replicas: u32,
    template: Template,
    #[serde(rename = "providerIDList")]
    provider_id_list: Vec<Name>,
    failure_domains: Vec<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: TemplateMetadata,
    spec: MachineSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateMetadata {
    labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MachineSpec {
    #[serde(rename = "providerID")]
    provider_id: Name,
    metadata: TemplateMetadata,
    infrastructure_ref: Option<Reference>,
    bootstrap: Bootstrap,
    failure_domain: Name,
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Bootstrap {
    config_ref: Reference,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reference {
    /// v1beta1 sets `api_version`, and v1beta2 sets `api_group`.
    api_version: String,
    api_group: String,
    kind: String,
    name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    node_ref: Option<Reference>,
    phase: String,
    failure_reason: String,
    failure_message: String,
    conditions: Vec<StatusCondition>,
    /// v1beta2 keeps the old fields under `deprecated.v1beta1`.
    #[serde(alias = "v1beta1")]
    deprecated: Option<Box<Self>>,
    /// From Cluster API 1.9, v1beta1 has the new conditions here.
    v1beta2: Option<Box<Self>>,
}

impl Status {
    /// This status, and those in the other API version's form.
    fn in_every_form(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |status| status.deprecated.as_deref()).chain(self.v1beta2.as_deref())
    }

    fn condition(&self, kind: &str, state: &str) -> Option<&StatusCondition> {
        self.in_every_form().flat_map(|status| &status.conditions).find(|it| it.is(kind, state))
    }

    fn failure(&self) -> Option<String> {
        let message = self
            .in_every_form()
            .flat_map(|status| [&status.failure_message, &status.failure_reason])
            .find(|message| !message.is_empty());
        let has_failed = self.phase == "Failed";
        message
            .map(|message| shortened(message))
            .or_else(|| has_failed.then(|| self.progress().unwrap_or("its phase is Failed".into())))
    }

    fn progress(&self) -> Option<String> {
        let unmet = |kind| {
            self.conditions
                .iter()
                .find(|condition| condition.is(kind, "False") && !condition.message.is_empty())
        };
        ["InfrastructureReady", "Ready"]
            .into_iter()
            .find_map(unmet)
            .map(|condition| shortened(&condition.message))
    }
}

impl From<Object<GroupSpec, Status>> for MachineGroup {
    fn from(Object { api_version, metadata, spec, status }: Object<GroupSpec, Status>) -> Self {
        let (template, machine) = (spec.template.metadata, spec.template.spec);
        let infrastructure = machine.infrastructure_ref.map(|reference| {
            let version = if reference.api_group.is_empty() {
                reference.api_version
            } else {
                format!("{}/", reference.api_group)
            };
            Owner {
                kind: OwnerKind::new(&version, &reference.kind),
                key: Key::new(metadata.namespace.clone(), reference.name),
            }
        });
        let failure_domains = spec
            .failure_domains
            .into_iter()
            .chain([machine.failure_domain])
            .filter(|domain| !domain.is_empty());
        let cluster_label = metadata.labels.get("cluster.x-k8s.io/cluster-name").unwrap_or_default();
        Self {
            deletes_marked_first: status.v1beta2.is_some() || !api_version.ends_with("/v1beta1"),
            key: metadata.key(),
            api_version,
            controller: metadata.controller(),
            cluster_name: if spec.cluster_name.is_empty() { cluster_label.into() } else { spec.cluster_name },
            terminating: metadata.deletion_timestamp.is_some(),
            resource_version: metadata.resource_version,
            labels: metadata.labels,
            annotations: metadata.annotations,
            replicas: spec.replicas,
            is_rollout_paused: spec.paused,
            paused: status.condition("Paused", "True").map(|condition| shortened(&condition.message)),
            revision: MachineRevision {
                infrastructure,
                bootstrap: machine.bootstrap.config_ref.name,
                failure_domains: failure_domains.collect(),
            },
            machine_labels: template.labels.overlaid(&machine.metadata.labels),
            taints: machine.taints,
            provider_ids: spec.provider_id_list,
            failure: status.failure(),
        }
    }
}

impl From<Object<MachineSpec, Status>> for Machine {
    fn from(Object { api_version, metadata, spec, status }: Object<MachineSpec, Status>) -> Self {
        Self {
            api_version,
            key: metadata.key(),
            controller: metadata.controller(),
            created: metadata.creation_timestamp,
            provider_id: spec.provider_id,
            deleted: metadata.deletion_timestamp,
            is_unhealthy: ["NodeHealthy", "HealthCheckSucceeded"]
                .iter()
                .any(|kind| status.condition(kind, "False").is_some()),
            delete_mark: metadata.annotations.value(Self::DELETE_MARK).cloned(),
            failure: status.failure(),
            progress: status.progress(),
            node: status.node_ref.map(|node| node.name).filter(|name| !name.is_empty()),
        }
    }
}
