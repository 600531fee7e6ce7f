//! Measured usage: live, in the shape of `metrics.k8s.io`'s PodMetrics, and past.

use jiff::Timestamp;
use serde::Deserialize;

use super::{Key, Metadata, Name, ResourceList};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct PodUsage {
    pub pod: Key,
    pub time: Timestamp,
    pub containers: Vec<ContainerUsage>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ContainerUsage {
    pub name: Name,
    #[serde(default)]
    pub usage: ResourceList,
}

/// One pod's recorded use of one resource by one container, in millicores or bytes, in order of time.
#[derive(Debug, PartialEq)]
pub struct PastSeries {
    pub pod: Name,
    pub points: Vec<(Timestamp, i64)>,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Metadata,
    timestamp: Timestamp,
    containers: Option<Vec<ContainerUsage>>,
}

impl From<Wire> for PodUsage {
    fn from(wire: Wire) -> Self {
        Self {
            pod: wire.metadata.key(),
            time: wire.timestamp,
            containers: wire.containers.unwrap_or_default(),
        }
    }
}
