//! What the daemon would do now, and why.

mod document;
mod workload;

use serde::Serialize;

pub(super) use self::workload::Workload;
use super::{Forecast, Reason, RequestTotals, node::NodeSummary};
use crate::{
    config::NodeSettings,
    model::{Name, Pod},
    plan::scale_up::{Notice, ScaleUp, Withdrawal},
    sizing::Sizer,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    dry_run: bool,
    caveats: Vec<String>,
    workloads: Vec<Workload>,
    totals: RequestTotals,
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

impl Plan {
    /// Nodes serve every namespace, so they are listed whatever `is_shown` says.
    pub fn new(forecast: &Forecast, is_shown: impl Fn(&Name) -> bool) -> Self {
        let Forecast { cluster, settings, growth, .. } = forecast;
        let sizers = [Sizer::new(cluster, settings), Sizer::new(cluster, settings).without_boosts()];
        let vpas = cluster.vpas().filter(|vpa| is_shown(&vpa.key.namespace));
        let workloads: Vec<_> = vpas.map(|vpa| Workload::new(forecast, &sizers, vpa)).collect();
        let pending = forecast.pending_pods().into_iter().filter(|(pod, ..)| is_shown(&pod.key.namespace));
        let pending = pending.map(|(pod, reason, message)| PendingPod {
            namespace: pod.key.namespace.clone(),
            name: pod.key.name.clone(),
            why: Reason::new(reason, message),
        });
        let unusable = growth.iter().flat_map(|it| it.unusable.iter().cloned());
        Self {
            dry_run: settings.dry_run,
            caveats: forecast.caveats(),
            totals: workloads.iter().map(|it| it.totals).sum(),
            workloads,
            scale_ups: growth.iter().flat_map(|it| it.scale_ups.clone()).collect(),
            withdrawals: growth.iter().flat_map(|it| it.withdrawals.clone()).collect(),
            node_notes: growth.iter().flat_map(|it| &it.notices).map(note).collect(),
            pending_pods: pending.collect(),
            nodes: forecast
                .nodes
                .iter()
                .map(|(name, it)| Node { name: name.clone(), summary: NodeSummary::new(it) })
                .collect(),
            scales_down: settings.nodes.scale_down.enabled,
            unusable_groups: unusable.map(|it| UnusableGroup { group: it.id, message: it.problem }).collect(),
        }
    }
}

impl Forecast {
    /// Each with the label and the words of its answer, by name.
    pub fn pending_pods(&self) -> Vec<(&Pod, &'static str, &(dyn std::fmt::Display + Sync))> {
        let mut pods: Vec<(&Pod, _, &(dyn std::fmt::Display + Sync))> = match &self.growth {
            Some(growth) => growth.answers.iter().map(|(pod, it)| (&**pod, it.label(), &**it as _)).collect(),
            None => self
                .cluster
                .pods_needing_nodes()
                .map(|pod| (&**pod, "NoProvider", &NodeSettings::NO_PROVIDER as _))
                .collect(),
        };
        pods.sort_by_key(|(pod, ..)| &pod.key);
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
