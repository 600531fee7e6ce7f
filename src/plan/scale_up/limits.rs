//! What can forbid a node that would help, and the cluster's totals behind some of that.

use std::fmt;

use crate::{
    cluster::Cluster,
    config::NodeSettings,
    model::{Amounts, Quantity, ResourceName},
    state::Backoff,
};

/// It prints as a predicate of a group.
#[derive(Clone, Debug, PartialEq)]
pub enum ScaleUpLimit {
    Backoff(Backoff),
    GroupUnhealthy {
        unready: usize,
        nodes: usize,
    },
    GroupMaximum(u32),
    ClusterUnhealthy {
        unready: usize,
        nodes: usize,
    },
    /// `None` is the count of nodes.
    Total {
        resource: Option<ResourceName>,
        most: Quantity,
        used: Quantity,
    },
}

/// The cluster's size, with the nodes on their way and those that the plan orders.
pub struct ClusterTotals {
    /// What is limited, with the limit and the amount in use.
    caps: Vec<(Option<ResourceName>, i64, i64)>,
    unhealthy: Option<ScaleUpLimit>,
}

impl ClusterTotals {
    pub fn new(cluster: &Cluster, settings: &NodeSettings, unhealthy: Option<ScaleUpLimit>) -> Self {
        let sizes = [
            (ResourceName::Cpu, settings.max_cores_total),
            (ResourceName::Memory, settings.max_memory_total),
        ];
        let gpus = settings.max_gpus_total.iter().map(|(name, most)| (name.clone(), most));
        let caps = sizes
            .into_iter()
            .filter(|(_, most)| most.is_positive())
            .chain(gpus)
            .map(|(name, most)| (Some(name.clone()), name.amount(most), 0));
        let nodes = (settings.max_nodes_total > 0).then_some((None, settings.max_nodes_total.into(), 0));
        let mut totals = Self { caps: nodes.into_iter().chain(caps).collect(), unhealthy };
        for node in cluster.nodes() {
            // A virtual kubelet's capacity is not anything that has been bought.
            let is_virtual = node.labels.get("type") == Some("virtual-kubelet");
            totals.add(&if is_virtual { Amounts::default() } else { node.capacity.clone() }, 1);
        }
        totals
    }

    pub fn add(&mut self, capacity: &Amounts, nodes: u32) {
        for (resource, _, used) in &mut self.caps {
            *used = used.saturating_add(size(resource, capacity).saturating_mul(nodes.into()));
        }
    }

    /// Counts the devices that a starting node will advertise.
    pub fn add_devices(&mut self, promised: &Amounts, advertised: &Amounts) {
        for (resource, _, used) in
            self.caps.iter_mut().filter(|(it, ..)| it.as_ref().is_some_and(ResourceName::is_extended))
        {
            *used = used
                .saturating_add(size(resource, promised).saturating_sub(size(resource, advertised)).max(0));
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
        let reached =
            self.caps.iter().filter(|cap| nodes_within(cap, capacity) == 0).map(|(resource, most, used)| {
                let [most, used] = [most, used]
                    .map(|it| resource.as_ref().map_or(Quantity::from_count(*it), |name| name.quantity(*it)));
                ScaleUpLimit::Total { resource: resource.clone(), most, used }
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

fn nodes_within((resource, most, used): &(Option<ResourceName>, i64, i64), capacity: &Amounts) -> u32 {
    let nodes = most.saturating_sub(*used).max(0).checked_div(size(resource, capacity));
    nodes.and_then(|nodes| nodes.try_into().ok()).unwrap_or(u32::MAX)
}

impl ScaleUpLimit {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Backoff(backoff) => backoff.reason.label(),
            Self::GroupUnhealthy { .. } => "GroupUnhealthy",
            Self::GroupMaximum(_) => "GroupAtMaximum",
            Self::ClusterUnhealthy { .. } => "ClusterUnhealthy",
            Self::Total { resource: None, .. } => "MaxNodesTotal",
            Self::Total { resource: Some(ResourceName::Cpu), .. } => "MaxCoresTotal",
            Self::Total { resource: Some(ResourceName::Memory), .. } => "MaxMemoryTotal",
            Self::Total { .. } => "MaxGpusTotal",
        }
    }

    pub fn advice(&self) -> Option<&'static str> {
        match self {
            Self::Backoff(_) => None,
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
            Self::ClusterUnhealthy { unready, nodes } => {
                write!(
                    f,
                    "may not grow while the cluster is unhealthy, with {unready} of {nodes} nodes unready"
                )
            }
            Self::Total { resource, most, used } => {
                match resource {
                    None => f.write_str("would pass nodes.maxNodesTotal"),
                    Some(ResourceName::Cpu) => f.write_str("would pass nodes.maxCoresTotal"),
                    Some(ResourceName::Memory) => f.write_str("would pass nodes.maxMemoryTotal"),
                    Some(gpu) => write!(f, "would pass nodes.maxGpusTotal for {gpu}"),
                }?;
                write!(f, " ({most}) with one more node, as the cluster has or awaits {used}")
            }
        }
    }
}
