//! Measured usage, in the shape of `metrics.k8s.io`'s PodMetrics.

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
