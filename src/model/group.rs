//! Node groups, as every provider describes them.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Amounts, GroupPrices, Labels, Name, ResourceList, ResourceName, Taint};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeGroups {
    pub usable: Vec<NodeGroup>,
    pub broken: Vec<BrokenGroup>,
    /// Whether a provider cannot be reached. If so, a group that is not listed may still exist.
    pub is_partial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeGroup {
    pub id: Name,
    pub min: u32,
    pub max: u32,
    /// The requested number of nodes, including those that are still being created.
    pub target: u32,
    pub instances: Vec<Instance>,
    pub declared: Declared,
    #[serde(skip_serializing_if = "is_default")]
    pub prices: GroupPrices,
    /// A fingerprint of the group's node configuration. It changes when new nodes would differ from earlier nodes,
    /// and the template that was learnt from the earlier nodes is then discarded.
    pub shape: Name,
    /// The fingerprint that format version 1 of the state has for the same configuration, if that one differs.
    #[serde(skip_serializing_if = "is_default")]
    pub version_1_shape: Option<Name>,
    /// Changes whenever `target` does, so that a resize can fail if someone else has resized the group first.
    pub version: Name,
    pub options: GroupOptions,
    /// An error that the provider reports for the whole group rather than for one instance.
    pub failure: Option<GroupFailure>,
    /// Why none of the group's nodes may be removed now. The text completes the sentence "the group …", as "is
    /// rolling out" does.
    pub unsettled: Option<String>,
    /// Like `unsettled`, but for a cause that lasts until someone changes the group.
    #[serde(skip_serializing_if = "is_default")]
    pub cannot_shrink: Option<String>,
    /// Why the group cannot add machines, in the same form as `unsettled`.
    #[serde(skip_serializing_if = "is_default")]
    pub cannot_grow: Option<String>,
    /// Whether the provider is replacing the group's machines, and so decides for itself which of them go.
    #[serde(skip_serializing_if = "is_default")]
    pub is_rolling_out: bool,
    /// Whether the group is certain to belong to this cluster, even if none of its machines is a node here.
    #[serde(skip_serializing_if = "is_default")]
    pub is_known_ours: bool,
}

/// A group's overrides of the settings with the same names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupOptions {
    pub max_provision_time: Option<SignedDuration>,
    pub max_startup_time: Option<SignedDuration>,
    pub utilization_threshold: Option<f64>,
    pub gpu_utilization_threshold: Option<f64>,
    pub unneeded_time: Option<SignedDuration>,
    pub unready_time: Option<SignedDuration>,
    pub ignore_daemon_sets: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupFailure {
    /// The provider's error message.
    pub words: String,
    /// When the failed attempt began. `None` if the failure is a lasting state rather than one attempt.
    pub at: Option<Timestamp>,
}

/// One machine of a group. The state ConfigMap may hold thousands, so fields at their default are not stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instance {
    #[serde(skip_serializing_if = "is_default")]
    pub id: Name,
    /// The Node that the machine registered as. That Node may have been deleted since.
    #[serde(skip_serializing_if = "is_default")]
    pub node: Option<Name>,
    #[serde(skip_serializing_if = "is_default")]
    pub created: Option<Timestamp>,
    /// The provider's error message, if the provider has given up on the machine.
    #[serde(skip_serializing_if = "is_default")]
    pub failure: Option<String>,
    /// The provider's message about what the machine is waiting for.
    #[serde(skip_serializing_if = "is_default")]
    pub progress: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub terminating: bool,
    /// When the machine's deletion began, if the machine counts toward the group's target until it is gone. The
    /// provider creates no machine in its place before then.
    #[serde(skip_serializing_if = "is_default")]
    pub holds_place_since: Option<Timestamp>,
    /// Whether the provider is starting the machine. A machine from a warm pool may have an old Node already.
    #[serde(skip_serializing_if = "is_default")]
    pub is_launching: bool,
    /// Whether someone has protected the machine from scale-in at the provider.
    #[serde(skip_serializing_if = "is_default")]
    pub is_protected: bool,
    /// Whether the machine was created from an earlier configuration of its group.
    #[serde(skip_serializing_if = "is_default")]
    pub is_outdated: bool,
    /// Whether the provider has no way to remove this particular machine when its group shrinks.
    #[serde(skip_serializing_if = "is_default")]
    pub is_anonymous: bool,
    /// Why the provider might remove this machine when it is asked to remove a different one.
    #[serde(skip_serializing_if = "is_default")]
    pub goes_first: Option<String>,
}

/// The provider's description of a new node of a group. A value that is missing is unknown: the node may still have
/// it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Declared {
    pub capacity: ResourceList,
    pub allocatable: ResourceList,
    /// The provider's estimate of some allocatable resources. A node of the same instance type is better evidence.
    #[serde(skip_serializing_if = "is_default")]
    pub estimated: ResourceList,
    /// Whether the group has several types of machine. `capacity` is then the least that a node will have.
    #[serde(skip_serializing_if = "is_default")]
    pub is_mixed: bool,
    /// Whether a look-up has failed, so that neither this description nor the group's `shape` is complete.
    #[serde(skip_serializing_if = "is_default")]
    pub is_incomplete: bool,
    /// The error of a failed look-up, if the node may have taints or an operating system that this description
    /// lacks. No node is ordered on the strength of such a description.
    #[serde(skip_serializing_if = "is_default")]
    pub unreliable: Option<String>,
    pub labels: Labels,
    /// For a group that spans zones, the labels of each zone.
    pub zones: Vec<Labels>,
    pub taints: Vec<Taint>,
    /// By CSI driver, how many volumes a node can attach. `None` means no limit.
    pub attach_limits: BTreeMap<Name, Option<u32>>,
    #[serde(skip_serializing_if = "is_default")]
    pub devices: Vec<super::DeclaredDevices>,
    /// Tells the user how to declare the missing values to this provider.
    pub advice: String,
}

/// A group that is configured for autoscaling but cannot be scaled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BrokenGroup {
    pub id: Name,
    pub problem: String,
    /// The capacity of the group's nodes. Empty if it is unknown.
    #[serde(skip_serializing_if = "is_default")]
    pub capacity: ResourceList,
    #[serde(skip_serializing_if = "is_default")]
    pub is_of_another_cluster: bool,
}

/// Why a group could not be resized. Each string is the provider's error message.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ResizeError {
    #[error("the group changed meanwhile")]
    Changed,
    #[error("{0}")]
    Refused(String),
    /// The resize may or may not have taken effect, and a retry is safe.
    #[error("{0}")]
    Transient(String),
    /// The resize may or may not have taken effect, and must not be retried.
    #[error("{0}")]
    OutcomeUnknown(String),
}

impl NodeGroups {
    /// The listing for a provider that cannot be reached: no usable groups, and one broken entry for the provider.
    pub fn outage(provider: &str, problem: impl ToString) -> Self {
        let broken = vec![BrokenGroup::new(provider.into(), problem)];
        Self { usable: Vec::new(), broken, is_partial: true }
    }

    pub fn add(&mut self, id: Name, group: Result<NodeGroup, impl ToString>) {
        match group {
            Ok(group) => self.usable.push(group),
            Err(problem) => self.broken.push(BrokenGroup::new(id, problem)),
        }
    }

    /// Adds another provider's groups. Group ids must be unique across providers, so a group whose id is already
    /// taken is listed as broken.
    pub fn merge(&mut self, later: Self) {
        for group in later.usable {
            let is_taken = self.get(&group.id).is_some();
            let conflict = || Err("another provider has a group of this name, which is used instead");
            self.add(group.id.clone(), if is_taken { conflict() } else { Ok(group) });
        }
        self.broken.extend(later.broken);
        self.is_partial |= later.is_partial;
    }

    pub fn get(&self, id: &str) -> Option<&NodeGroup> {
        self.usable.iter().find(|group| *group.id == *id)
    }
}

impl BrokenGroup {
    pub fn new(id: Name, problem: impl ToString) -> Self {
        Self { id, problem: problem.to_string(), ..Self::default() }
    }

    /// Whether a node of the group might hold a pod with this demand, were the group usable.
    pub fn might_hold(&self, demand: &Amounts) -> bool {
        let might_have = |(name, wanted): (&ResourceName, i64)| match self.capacity.get(name.clone()) {
            Some(capacity) => name.amount(capacity) >= wanted,
            None => self.capacity.is_empty() || !name.is_accelerator(),
        };
        !self.is_of_another_cluster && demand.iter().all(might_have)
    }
}

impl NodeGroup {
    /// The instances that are not terminating.
    pub fn present(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| !instance.terminating)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
