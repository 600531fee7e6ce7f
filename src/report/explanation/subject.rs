//! Resolves the `KIND/NAME` argument of `explain`, with kinds spelt as kubectl accepts them.

use crate::{
    api::Vpa,
    cluster::{Cluster, Kind},
    model::{Key, Name, Owner, OwnerKind, is_dns_label, joined},
    report::spare_room,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Workload(Owner),
    Vpa(Key),
    Pod(Key),
    Node(Name),
    /// A CapacityBuffer or a ProvisioningRequest.
    SpareRoom(Owner),
}

#[derive(Debug, thiserror::Error)]
pub enum SubjectError {
    #[error("{0:?} should read KIND/NAME, as in deployment/web or pod/web-0")]
    Malformed(String),
    #[error(
        "the kind {0:?} is unknown; write pod, node, vpa, capacitybuffer, provisioningrequest, {built_in}, or a custom kind that a VPA targets",
        built_in = joined(OwnerKind::BUILT_IN.map(|kind| kind.name().to_lowercase()), ", ")
    )]
    UnknownKind(String),
    #[error("there is no node {0}, and plimsoll's history has no change to it")]
    NoNode(Name),
    #[error(
        "there is no {kind} {} in namespace {}{}", .key.name, .key.namespace,
        .found_in.as_ref().map(|namespace| format!("; there is one in namespace {namespace}")).unwrap_or_default()
    )]
    NotFound { kind: String, key: Key, found_in: Option<Name> },
}

impl Subject {
    /// Resolves `KIND/NAME`, or `KIND/NAMESPACE/NAME` as reports write it. Fails if the object does not exist.
    pub fn find(cluster: &Cluster, written: &str, namespace: &Name) -> Result<Self, SubjectError> {
        let (kind, key) = Self::split(written, namespace)?;
        let names_kind = |name: &str, short: &str| {
            let word = kind.split('.').next().unwrap_or_default().to_lowercase();
            [short, &name.to_lowercase(), &format!("{}s", name.to_lowercase())].contains(&&*word)
        };
        // A custom kind has no short name, and `/` cannot match any kind.
        let custom = cluster
            .vpas()
            .map(|vpa| &vpa.target.kind)
            .find(|known| !known.is_built_in() && names_kind(known.name(), "/"));
        let built_in = OwnerKind::BUILT_IN
            .into_iter()
            .zip(SHORT_NAMES)
            .find(|(known, short)| names_kind(known.name(), short));
        let spare_room = [(Kind::CapacityBuffer, "cb"), (Kind::ProvisioningRequest, "provreq")];
        let spare_room = spare_room.into_iter().find(|(kind, short)| names_kind(kind.address().kind, short));
        let in_namespace = |namespace: &Name| {
            let key = Key::new(namespace.clone(), key.name.clone());
            Ok(match built_in.as_ref().map(|(kind, _)| kind).or(custom) {
                _ if names_kind("Pod", "po") => Self::Pod(key),
                _ if names_kind("Node", "no") => Self::Node(key.name),
                _ if names_kind("VerticalPodAutoscaler", "vpa") => Self::Vpa(key),
                _ if let Some((kind, _)) = spare_room => {
                    Self::SpareRoom(Owner { kind: kind.owner_kind(), key })
                }
                Some(kind) => Self::Workload(Owner { kind: kind.clone(), key }),
                None => return Err(SubjectError::UnknownKind(kind.into())),
            })
        };
        let subject = in_namespace(&key.namespace)?;
        if subject.exists(cluster) {
            return Ok(subject);
        } else if let Self::Node(name) = subject {
            return Err(SubjectError::NoNode(name));
        }
        let namespaces =
            cluster.pods().map(|pod| &pod.key.namespace).chain(cluster.vpas().map(|vpa| &vpa.key.namespace));
        let mut namespaces: Vec<_> = namespaces.collect();
        namespaces.dedup();
        let elsewhere = namespaces
            .into_iter()
            .find(|other| in_namespace(other).is_ok_and(|subject| subject.exists(cluster)));
        Err(SubjectError::NotFound { kind: kind.into(), key, found_in: elsewhere.cloned() })
    }

    /// Splits the argument into the kind as written and the object's key.
    pub fn split<'a>(written: &'a str, namespace: &Name) -> Result<(&'a str, Key), SubjectError> {
        match written.split('/').collect::<Vec<_>>()[..] {
            [kind, name] if !kind.is_empty() && !name.is_empty() => {
                Ok((kind, Key::new(namespace.clone(), name)))
            }
            [kind, namespace, name] if is_dns_label(namespace) => Ok((kind, Key::new(namespace, name))),
            _ => Err(SubjectError::Malformed(written.into())),
        }
    }

    /// The VPA that the subject is, or that governs the subject.
    pub fn vpa<'a>(&'a self, cluster: &'a Cluster) -> Option<&'a Vpa> {
        let vpa = match self {
            Self::Vpa(key) => cluster.vpa(key),
            Self::Pod(key) => cluster.vpa_for(cluster.pod(key)?),
            Self::Workload(owner) => cluster
                .example_pod(owner)
                .and_then(|pod| cluster.vpa_for(pod))
                .or_else(|| cluster.vpas_above(owner).next()),
            Self::Node(_) | Self::SpareRoom(_) => None,
        };
        vpa.map(|vpa| &**vpa)
    }

    fn exists(&self, cluster: &Cluster) -> bool {
        match self {
            Self::Workload(owner) => cluster.workload(owner).is_some() || self.vpa(cluster).is_some(),
            Self::Vpa(key) => cluster.vpa(key).is_some(),
            Self::Pod(key) => cluster.pod(key).is_some(),
            Self::SpareRoom(id) => spare_room::objects(cluster).any(|object| object == *id),
            Self::Node(name) => {
                cluster.node(name).is_some() || cluster.history().0.iter().any(|it| it.is_about_node(name))
            }
        }
    }
}

/// kubectl's short names, in the order of [`OwnerKind::BUILT_IN`].
const SHORT_NAMES: [&str; 7] = ["deploy", "rs", "sts", "ds", "rc", "job", "cj"];
