//! Signs that a container ran out of memory: OOM kills, and evictions under memory pressure.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::{Key, Labels, Name, Quantity};

/// One time that a container was stopped for using too much memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Kill {
    pub container: Name,
    pub at: Timestamp,
    /// The container's memory use in bytes, if the kubelet evicted the pod. `None` for an OOM kill by the kernel.
    pub usage_at_eviction: Option<i64>,
    pub started: Option<Timestamp>,
}

impl Kill {
    /// How long the container had been running.
    pub fn run_time(&self) -> Option<SignedDuration> {
        Some(self.at.duration_since(self.started?))
    }
}

/// An OOM kill of an init container that is not a sidecar. plimsoll does not size such containers, so it only
/// reports the kill.
#[derive(Clone, Debug, PartialEq)]
pub struct InitContainerKill {
    pub container: Name,
    pub limit: Option<Quantity>,
}

impl fmt::Display for InitContainerKill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the init container {} is OOM-killed", self.container)?;
        self.limit.iter().try_for_each(|limit| write!(f, " at its memory limit of {limit}"))?;
        f.write_str("; init containers are not sized, so give it more memory in the pod template")
    }
}

/// A kubelet's `Evicted` event, which lists the containers that used more than they requested.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WireEvent")]
pub struct PressureEviction {
    pub key: Key,
    pub pod: Key,
    pub pod_uid: Name,
    pub kills: Vec<Kill>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireEvent {
    metadata: EventMetadata,
    involved_object: InvolvedObject,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EventMetadata {
    namespace: Name,
    name: Name,
    creation_timestamp: Option<Timestamp>,
    annotations: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct InvolvedObject {
    name: Name,
    uid: Name,
}

impl From<WireEvent> for PressureEviction {
    fn from(WireEvent { metadata, involved_object }: WireEvent) -> Self {
        let list = |key| metadata.annotations.get(key).unwrap_or_default().split(',');
        // The kubelet names one starved resource for all the containers, or else one for each.
        let offenders = list("offending_containers")
            .zip(list("offending_containers_usage"))
            .zip(list("starved_resource").cycle());
        let kills =
            offenders.filter(|(_, resource)| *resource == "memory").filter_map(|((container, usage), _)| {
                let used = usage.parse::<Quantity>().ok()?.units();
                Some(Kill {
                    container: container.into(),
                    at: metadata.creation_timestamp?,
                    usage_at_eviction: Some(used),
                    started: None,
                })
            });
        Self {
            kills: kills.collect(),
            pod: Key::new(metadata.namespace.clone(), involved_object.name),
            pod_uid: involved_object.uid,
            key: Key::new(metadata.namespace, metadata.name),
        }
    }
}
