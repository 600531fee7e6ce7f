//! What the daemon would do now, and why.

mod document;
mod money;
mod workload;

use std::fmt::Display;

use serde::Serialize;

use self::money::Money;
pub(super) use self::{money::marked, workload::Workload};
use super::{Forecast, Reason, RequestTotals, Sizers, node::NodeSummary};
use crate::{
    config::NodeSettings,
    model::{Name, Pod, PodUsage},
    plan::scale_up::{Notice, ScaleUp, Withdrawal},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    dry_run: bool,
    caveats: Vec<String>,
    workloads: Vec<Workload>,
    totals: RequestTotals,
    forecast: Money,
    scale_ups: Vec<ScaleUp>,
    withdrawals: Vec<Withdrawal>,
    node_notes: Vec<String>,
    pending_pods: Vec<PendingPod>,
    unusable_groups: Vec<UnusableGroup>,
    nodes: Vec<Node>,
    #[serde(skip)]
    scales_down: bool,
}

#[derive(Serialize)]
struct Node {
    name: Name,
    #[serde(flatten)]
    summary: NodeSummary,
}

#[derive(Serialize)]
struct PendingPod {
    namespace: Name,
    name: Name,
    #[serde(flatten)]
    why: Reason,
}

#[derive(Serialize)]
struct UnusableGroup {
    group: Name,
    message: String,
}

/// A pod that needs a node, with what plimsoll does about it.
pub struct PendingPodStatus<'a> {
    pub pod: &'a Pod,
    pub reason: &'static str,
    pub message: &'a (dyn Display + Sync),
}

impl Plan {
    /// `is_shown` selects the namespaces to report on. Nodes serve every namespace, so they are always listed.
    /// With `sizes_all`, the cost is forecast as if the VPAs in mode `Off` were on.
    pub fn new(
        forecast: &Forecast,
        usage: &[PodUsage],
        sizes_all: bool,
        is_shown: impl Fn(&Name) -> bool,
    ) -> Self {
        let Forecast { cluster, settings, growth, .. } = forecast;
        let sizers = Sizers::new(cluster, settings);
        let vpas = cluster.vpas().filter(|vpa| is_shown(&vpa.key.namespace));
        let workloads: Vec<_> = vpas.map(|vpa| Workload::new(forecast, &sizers, vpa)).collect();
        let pending =
            forecast.pending_pods().into_iter().filter(|status| is_shown(&status.pod.key.namespace));
        let pending = pending.map(|PendingPodStatus { pod, reason, message }| PendingPod {
            namespace: pod.key.namespace.clone(),
            name: pod.key.name.clone(),
            why: Reason::new(reason, message),
        });
        let unusable = growth.iter().flat_map(|plan| plan.unusable.iter().cloned());
        Self {
            dry_run: settings.dry_run,
            caveats: forecast.caveats(),
            forecast: Money::new(&forecast.outlook(usage, sizes_all), settings, sizes_all),
            totals: workloads.iter().map(|workload| workload.totals).sum(),
            workloads,
            scale_ups: growth.iter().flat_map(|plan| plan.scale_ups.clone()).collect(),
            withdrawals: growth.iter().flat_map(|plan| plan.withdrawals.clone()).collect(),
            node_notes: growth
                .iter()
                .flat_map(|plan| &plan.notices)
                .map(note)
                .chain(money::unused_prices(forecast))
                .collect(),
            pending_pods: pending.collect(),
            nodes: forecast
                .nodes
                .iter()
                .map(|(name, verdict)| Node { name: name.clone(), summary: NodeSummary::new(verdict) })
                .collect(),
            scales_down: settings.nodes.scale_down.enabled,
            unusable_groups: unusable
                .map(|group| UnusableGroup { group: group.id, message: group.problem })
                .collect(),
        }
    }
}

impl Forecast {
    /// The pods that need a node, sorted by namespace and name.
    pub fn pending_pods(&self) -> Vec<PendingPodStatus<'_>> {
        let mut pods: Vec<_> = match &self.growth {
            Some(growth) => growth
                .answers
                .iter()
                .map(|(pod, answer)| PendingPodStatus { pod, reason: answer.label(), message: &**answer })
                .collect(),
            None => self
                .cluster
                .pods_needing_nodes()
                .map(|pod| PendingPodStatus {
                    pod,
                    reason: "NoProvider",
                    message: &NodeSettings::NO_PROVIDER,
                })
                .collect(),
        };
        pods.sort_by_key(|status| &status.pod.key);
        pods
    }
}

fn note(notice: &Notice) -> String {
    match notice {
        Notice::InvalidDelay(pod, _) => format!("pod {}: {notice}", pod.key),
        Notice::PodsRefused(workload) => format!("{} {}: {notice}", workload.id.kind.name(), workload.id.key),
        _ => notice.to_string(),
    }
}
