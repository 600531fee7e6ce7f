//! Measured usage: live samples in the format of `metrics.k8s.io`'s PodMetrics, and historical series.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Deserializer};

use super::{Key, Name, PerResource, Pod, Quantity, Resource};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct PodUsage {
    pub pod: Key,
    pub time: Timestamp,
    pub containers: Box<[ContainerUsage]>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ContainerUsage {
    pub name: Name,
    /// Millicores and bytes.
    #[serde(default, deserialize_with = "amounts")]
    pub usage: PerResource<Option<i64>>,
}

impl PodUsage {
    /// An older sample is ignored. metrics-server takes a sample every minute by default.
    pub const MAX_AGE: SignedDuration = SignedDuration::from_mins(5);

    pub fn is_stale(&self, now: Timestamp) -> bool {
        now.duration_since(self.time) > Self::MAX_AGE
    }

    /// Shares the pod's strings to save memory, since a sample is kept for every pod.
    pub fn sharing_names_with(mut self, pod: &Pod) -> Self {
        self.pod.clone_from(&pod.key);
        for ContainerUsage { name, .. } in &mut self.containers {
            pod.spec.running().for_each(|container| super::share(name, &container.name));
        }
        self
    }
}

fn amounts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PerResource<Option<i64>>, D::Error> {
    let usage = PerResource::<Option<Quantity>>::deserialize(deserializer)?;
    Ok(PerResource::from_fn(|resource: Resource| usage[resource].map(|quantity| resource.amount(quantity))))
}

/// The recorded usage of one resource by one container of a pod, in millicores or bytes, oldest first.
#[derive(Debug, PartialEq)]
pub struct PastSeries {
    pub pod: Name,
    pub points: Vec<(Timestamp, i64)>,
}

/// What one container used at one time, in millicores and bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TracePoint {
    pub time: Timestamp,
    pub usage: PerResource<i64>,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Names,
    timestamp: Timestamp,
    containers: Option<Vec<ContainerUsage>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    namespace: Name,
    name: Name,
}

impl From<Wire> for PodUsage {
    fn from(wire: Wire) -> Self {
        Self {
            pod: Key::new(wire.metadata.namespace, wire.metadata.name),
            time: wire.timestamp,
            containers: wire.containers.unwrap_or_default().into(),
        }
    }
}
