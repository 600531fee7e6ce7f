//! The limits that can forbid adding a node, and the cluster-wide totals that some of those limits apply to.

use std::fmt;

use crate::{
    cluster::Cluster,
    config::NodeSettings,
    model::{Amounts, Quantity, ResourceName},
    state::Backoff,
};

/// Displays as the rest of a sentence that begins "the group".
#[derive(Clone, Debug, PartialEq)]
pub enum ScaleUpLimit {
    Backoff(Backoff),
    GroupUnhealthy {
        unready: usize,
        nodes: usize,
    },
    GroupMaximum(u32),
    /// Holds the provider's cause.
    GroupCannotGrow(String),
    ClusterUnhealthy {
        unready: usize,
        nodes: usize,
    },
    /// A `resource` of `None` stands for the number of nodes.
    Total {
        resource: Option<ResourceName>,
        max: Quantity,
        used: Quantity,
    },
}

/// The cluster's size, including the nodes on their way and those that the plan orders.
#[derive(Clone)]
pub struct ClusterTotals {
    caps: Vec<Total>,
    unhealthy: Option<ScaleUpLimit>,
}

/// A cluster-wide total that a setting limits.
#[derive(Clone)]
struct Total {
    /// `None` stands for the number of nodes.
    resource: Option<ResourceName>,
    max: i64,
    used: i64,
}

impl ClusterTotals {
    pub fn new(cluster: &Cluster, settings: &NodeSettings, unhealthy: Option<ScaleUpLimit>) -> Self {
        let sizes = [
            (ResourceName::Cpu, settings.max_cores_total),
            (ResourceName::Memory, settings.max_memory_total),
        ];
        let gpus = settings.max_gpus_total.iter().map(|(name, max)| (name.clone(), max));
        let caps = sizes
            .into_iter()
            .filter(|(_, max)| max.is_positive())
            .chain(gpus)
            .map(|(name, max)| Total { max: name.amount(max), resource: Some(name), used: 0 });
        let nodes = Total { resource: None, max: settings.max_nodes_total.into(), used: 0 };
        let nodes = (settings.max_nodes_total > 0).then_some(nodes);
        let mut totals = Self { caps: nodes.into_iter().chain(caps).collect(), unhealthy };
        for node in cluster.nodes() {
            totals.add(&if node.is_virtual() { Amounts::default() } else { node.capacity.clone() }, 1);
        }
        totals
    }

    pub fn add(&mut self, capacity: &Amounts, nodes: u32) {
        for Total { resource, used, .. } in &mut self.caps {
            *used = used.saturating_add(size(resource, capacity).saturating_mul(nodes.into()));
        }
    }

    /// Counts the devices that a starting node will advertise.
    pub fn add_devices(&mut self, promised: &Amounts, advertised: &Amounts) {
        for Total { resource, used, .. } in &mut self.caps {
            if resource.as_ref().is_some_and(ResourceName::is_extended) {
                let missing = size(resource, promised).saturating_sub(size(resource, advertised));
                *used = used.saturating_add(missing.max(0));
            }
        }
    }

    /// How many nodes of this capacity may be added.
    pub fn room(&self, capacity: &Amounts) -> u32 {
        if self.unhealthy.is_some() { 0 } else { self.room_by_size(capacity) }
    }

    pub fn allows_size(&self, capacity: &Amounts) -> bool {
        self.room_by_size(capacity) > 0
    }

    pub fn limits<'a>(&'a self, capacity: &'a Amounts) -> impl Iterator<Item = ScaleUpLimit> + 'a {
        let reached = self.caps.iter().filter(|cap| nodes_within(cap, capacity) == 0);
        let reached = reached.map(|Total { resource, max, used }| {
            let quantity =
                |amount| resource.as_ref().map_or(Quantity::from_count(amount), |name| name.quantity(amount));
            ScaleUpLimit::Total { resource: resource.clone(), max: quantity(*max), used: quantity(*used) }
        });
        self.unhealthy.clone().into_iter().chain(reached)
    }

    fn room_by_size(&self, capacity: &Amounts) -> u32 {
        self.caps.iter().map(|cap| nodes_within(cap, capacity)).min().unwrap_or(u32::MAX)
    }
}

fn size(resource: &Option<ResourceName>, capacity: &Amounts) -> i64 {
    resource.as_ref().map_or(1, |name| capacity.get(name).max(0))
}

fn nodes_within(Total { resource, max, used }: &Total, capacity: &Amounts) -> u32 {
    let nodes = max.saturating_sub(*used).max(0).checked_div(size(resource, capacity));
    nodes.and_then(|nodes| nodes.try_into().ok()).unwrap_or(u32::MAX)
}

impl ScaleUpLimit {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Backoff(backoff) => backoff.reason.label(),
            Self::GroupUnhealthy { .. } => "GroupUnhealthy",
            Self::GroupMaximum(_) => "GroupAtMaximum",
            Self::GroupCannotGrow(_) => "GroupCannotGrow",
            Self::ClusterUnhealthy { .. } => "ClusterUnhealthy",
            Self::Total { resource: None, .. } => "MaxNodesTotal",
            Self::Total { resource: Some(ResourceName::Cpu), .. } => "MaxCoresTotal",
            Self::Total { resource: Some(ResourceName::Memory), .. } => "MaxMemoryTotal",
            Self::Total { .. } => "MaxGpusTotal",
        }
    }

    pub fn advice(&self) -> Option<&'static str> {
        match self {
            Self::Backoff(_) | Self::GroupCannotGrow(_) => None,
            Self::GroupUnhealthy { .. } | Self::ClusterUnhealthy { .. } => {
                Some("repair or remove those nodes")
            }
            Self::GroupMaximum(_) => Some("raise the maximum"),
            Self::Total { .. } => Some("raise that setting"),
        }
    }
}

impl fmt::Display for ScaleUpLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backoff(Backoff { until, cause, .. }) => {
                write!(f, "is in back-off until its next try at {until:.0} ({cause})")
            }
            Self::GroupUnhealthy { unready, nodes } => {
                write!(f, "is unhealthy, with {unready} of its {nodes} nodes unready")
            }
            Self::GroupMaximum(max) => write!(f, "is at its maximum size ({max})"),
            Self::GroupCannotGrow(cause) => f.write_str(cause),
            Self::ClusterUnhealthy { unready, nodes } => {
                write!(
                    f,
                    "may not grow while the cluster is unhealthy, with {unready} of {nodes} nodes unready"
                )
            }
            Self::Total { resource, max, used } => {
                match resource {
                    None => f.write_str("would exceed nodes.maxNodesTotal"),
                    Some(ResourceName::Cpu) => f.write_str("would exceed nodes.maxCoresTotal"),
                    Some(ResourceName::Memory) => f.write_str("would exceed nodes.maxMemoryTotal"),
                    Some(gpu) => write!(f, "would exceed nodes.maxGpusTotal for {gpu}"),
                }?;
                write!(f, " ({max}) with one more node, as the cluster has or awaits {used}")
            }
        }
    }
}
