//! The ways in which a container is seen to have run out of memory.

use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

use super::{Key, Labels, Name, Quantity, Requirements, ResourceList};

#[derive(Clone, Debug, PartialEq)]
pub struct Kill {
    pub container: Name,
    pub at: Timestamp,
    /// What it was using, if its node evicted it. Otherwise the kernel killed it.
    pub evicted_using: Option<i64>,
    pub started: Option<Timestamp>,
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
    involved_object: Involved,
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
struct Involved {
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
                    evicted_using: Some(used),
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

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ContainerStatus {
    pub name: Name,
    state: State,
    last_state: State,
    pub resources: Option<Requirements>,
    pub allocated_resources: ResourceList,
}

#[derive(Default, Deserialize)]
struct State {
    running: Option<IgnoredAny>,
    terminated: Option<Termination>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Termination {
    reason: String,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
}

impl ContainerStatus {
    /// Whether the container is now running, waiting or dead for good makes no difference.
    pub fn kills(&self) -> impl Iterator<Item = Kill> {
        let ends = [&self.last_state, &self.state].into_iter().filter_map(|state| state.terminated.as_ref());
        ends.filter(|end| end.reason == "OOMKilled").filter_map(|end| {
            Some(Kill {
                container: self.name.clone(),
                at: end.finished_at?,
                evicted_using: None,
                started: end.started_at,
            })
        })
    }

    pub fn is_running(&self) -> bool {
        self.state.running.is_some()
    }
}
