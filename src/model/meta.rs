//! Metadata that all objects have in common, such as names and owners.

use std::{cmp::Ordering, fmt, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Annotations, Labels};

/// A string that many records can share.
pub type Name = Arc<str>;

/// If the two are equal, replaces `value` with a clone of `other`, so that they share one allocation.
pub fn share<T: Clone + PartialEq>(value: &mut T, other: &T) {
    if value == other {
        value.clone_from(other);
    }
}

/// Identifies an object within its kind. The namespace is empty for a cluster-scoped object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct Key {
    pub namespace: Name,
    pub name: Name,
}

impl Key {
    /// The key of an object that has no namespace.
    pub fn global(name: &Name) -> Self {
        Self::new(Name::default(), name.clone())
    }

    pub fn new(namespace: impl Into<Name>, name: impl Into<Name>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// By namespace, and then by name. Cached objects share their namespace's string, which then needs no comparison.
impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        let compare = |a: &Name, b: &Name| if Arc::ptr_eq(a, b) { Ordering::Equal } else { a.cmp(b) };
        compare(&self.namespace, &other.namespace).then_with(|| compare(&self.name, &other.name))
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.to_string()
    }
}

impl From<String> for Key {
    fn from(text: String) -> Self {
        let (namespace, name) = text.split_once('/').unwrap_or(("", &text));
        Self::new(namespace, name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() {
            f.write_str(&self.name)
        } else {
            write!(f, "{}/{}", self.namespace, self.name)
        }
    }
}

/// A reference to an object that can control other objects. The object need not exist.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Owner {
    pub kind: OwnerKind,
    pub key: Key,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.name(), self.key.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum OwnerKind {
    Deployment,
    ReplicaSet,
    StatefulSet,
    DaemonSet,
    ReplicationController,
    Job,
    CronJob,
    Custom { group: Name, kind: Name },
}

impl OwnerKind {
    /// `None` for a custom resource.
    pub fn built_in_api_version(&self) -> Option<&'static str> {
        match self {
            Self::Deployment | Self::ReplicaSet | Self::StatefulSet | Self::DaemonSet => Some("apps/v1"),
            Self::Job | Self::CronJob => Some("batch/v1"),
            Self::ReplicationController => Some("v1"),
            Self::Custom { .. } => None,
        }
    }

    pub const BUILT_IN: [Self; 7] = [
        Self::Deployment,
        Self::ReplicaSet,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::ReplicationController,
        Self::Job,
        Self::CronJob,
    ];

    /// A custom resource's group always holds a dot. Any other `apiVersion`, even a missing or
    /// outdated one, means the built-in kind, as it does upstream.
    pub fn new(api_version: &str, kind: &str) -> Self {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        let built_in = Self::BUILT_IN.into_iter().find(|known| known.name() == kind && !group.contains('.'));
        built_in.unwrap_or_else(|| Self::Custom { group: group.into(), kind: kind.into() })
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Deployment => "Deployment",
            Self::ReplicaSet => "ReplicaSet",
            Self::StatefulSet => "StatefulSet",
            Self::DaemonSet => "DaemonSet",
            Self::ReplicationController => "ReplicationController",
            Self::Job => "Job",
            Self::CronJob => "CronJob",
            Self::Custom { kind, .. } => kind,
        }
    }

    pub fn is_built_in(&self) -> bool {
        !matches!(self, Self::Custom { .. })
    }
}

/// The top-level fields of an object's JSON. The types of this module are converted from it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object<Spec: Default, Status: Default> {
    pub api_version: Name,
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: Name,
    pub name: Name,
    pub uid: Name,
    pub resource_version: Name,
    pub generation: i64,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
    pub labels: Labels,
    pub annotations: Annotations,
    owner_references: Vec<OwnerReference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OwnerReference {
    api_version: String,
    kind: String,
    name: Name,
    controller: bool,
}

impl Metadata {
    pub fn key(&self) -> Key {
        Key::new(self.namespace.clone(), self.name.clone())
    }

    pub fn controller_api_version(&self) -> Option<Name> {
        Some(self.owner_references.iter().find(|reference| reference.controller)?.api_version.as_str().into())
    }

    pub fn controller(&self) -> Option<Owner> {
        let reference = self.owner_references.iter().find(|reference| reference.controller)?;
        Some(Owner {
            kind: OwnerKind::new(&reference.api_version, &reference.kind),
            key: Key::new(self.namespace.clone(), reference.name.clone()),
        })
    }
}

/// One entry of a pod's or a node's `status.conditions`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct StatusCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Option<Timestamp>,
    pub observed_generation: Option<i64>,
}

impl StatusCondition {
    pub fn is(&self, kind: &str, status: &str) -> bool {
        self.kind == kind && self.status == status
    }
}
