//! What the daemon would do now, and why.

mod csv;
mod document;
mod money;
mod workload;

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use self::money::Money;
pub(super) use self::{money::marked, workload::Workload};
use super::{Forecast, Reason, RequestTotals, Sizers, Usage, node::NodeSummary, pending::PendingPodStatus};
use crate::{
    model::{Name, Owner},
    plan::scale_up::{Notice, ScaleUp, Withdrawal},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    dry_run: bool,
    caveats: Vec<String>,
    /// The largest saving first, as are the namespaces.
    workloads: Vec<Workload>,
    namespaces: Vec<Namespace>,
    totals: RequestTotals,
    forecast: Money,
    scale_ups: Vec<ScaleUp>,
    withdrawals: Vec<Withdrawal>,
    node_notes: Vec<String>,
    pending_pods: Vec<PendingPod>,
    spare_room: Vec<SpareRoom>,
    unusable_groups: Vec<UnusableGroup>,
    nodes: Vec<Node>,
    #[serde(skip)]
    scales_down: bool,
    /// Whether the forecast gives every workload its proposed size, whatever its VPA's mode.
    #[serde(skip)]
    sizes_all: bool,
}

#[derive(Serialize)]
struct Namespace {
    name: Name,
    workloads: usize,
    totals: RequestTotals,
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

/// A CapacityBuffer or a ProvisioningRequest.
#[derive(Serialize)]
struct SpareRoom {
    kind: String,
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
    /// `is_shown` selects the namespaces to report on. Nodes serve every namespace, so they are always listed.
    /// With `sizes_all`, the cost is forecast as if the VPAs in mode `Off` were on.
    pub fn new(forecast: &Forecast, usage: Usage, sizes_all: bool, is_shown: impl Fn(&Name) -> bool) -> Self {
        let Forecast { cluster, settings, growth, .. } = forecast;
        let sizers = Sizers::new(cluster, settings);
        let vpas = cluster.vpas().filter(|vpa| is_shown(&vpa.key.namespace));
        let (fill_in_usage, mut workloads) = (usage.filler(forecast), Vec::new());
        for vpa in vpas {
            let mut workload = Workload::new(forecast, &sizers, vpa);
            fill_in_usage(vpa, &mut workload.sizes);
            workloads.push(workload);
        }
        workloads.sort_by_key(|workload| Reverse(workload.totals.saving()));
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
            sizes_all,
            caveats: forecast.caveats(),
            forecast: Money::new(&forecast.outlook(usage.samples, sizes_all), settings, sizes_all),
            totals: workloads.iter().map(|workload| workload.totals).sum(),
            namespaces: by_namespace(&workloads),
            workloads,
            scale_ups: growth.iter().flat_map(|plan| plan.scale_ups.clone()).collect(),
            withdrawals: growth.iter().flat_map(|plan| plan.withdrawals.clone()).collect(),
            node_notes: growth
                .iter()
                .flat_map(|plan| &plan.notices)
                .map(note)
                .chain(money::unused_settings(forecast))
                .collect(),
            pending_pods: pending.collect(),
            spare_room: (forecast.spare_room().into_iter())
                .filter(|(object, _)| is_shown(&object.key.namespace))
                .map(|(Owner { kind, key }, why)| SpareRoom {
                    kind: kind.name().into(),
                    namespace: key.namespace,
                    name: key.name,
                    why,
                })
                .collect(),
            nodes: forecast
                .nodes
                .iter()
                .map(|(name, verdict)| Node { name: name.clone(), summary: NodeSummary::new(verdict) })
                .collect(),
            scales_down: settings.nodes.scale_down.enabled
                || cluster.state().groups.values().any(|group| group.take_back.is_some()),
            unusable_groups: unusable
                .map(|group| UnusableGroup { group: group.id, message: group.problem })
                .collect(),
        }
    }
}

fn by_namespace(workloads: &[Workload]) -> Vec<Namespace> {
    let mut totals = BTreeMap::<_, Vec<_>>::new();
    workloads.iter().for_each(|it| totals.entry(it.namespace.clone()).or_default().push(it.totals));
    let sums = totals.into_iter().map(|(name, all)| Namespace {
        name,
        workloads: all.len(),
        totals: all.into_iter().sum(),
    });
    let mut namespaces: Vec<_> = sums.collect();
    namespaces.sort_by_key(|namespace| Reverse(namespace.totals.saving()));
    namespaces
}

fn note(notice: &Notice) -> String {
    match notice {
        Notice::InvalidDelay(pod, _) => format!("pod {}: {notice}", pod.key),
        Notice::PodsRefused(workload) => format!("{} {}: {notice}", workload.id.kind.name(), workload.id.key),
        _ => notice.to_string(),
    }
}
