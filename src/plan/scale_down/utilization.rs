//! How much of a node its pods request.

use std::{collections::BTreeSet, sync::Arc};

use super::decision::Utilization;
use crate::{
    cluster::Cluster,
    model::{
        Amounts, GroupOptions, Key, Node, NodeDevices, Pod, PodClaim, ResizeState, Resource, ResourceName,
    },
    plan::PlanContext,
};

pub fn utilization(context: &PlanContext, node: &Node, options: GroupOptions) -> Utilization {
    let PlanContext { cluster, settings, now, .. } = context;
    let rules = &settings.nodes.scale_down;
    let pods = || cluster.pods_on(&node.name).filter(|pod| pod.is_live() || pod.is_stopping_in_time(*now));
    let (mut requested, mut ignored) = (Amounts::default(), Amounts::default());
    for pod in pods() {
        let is_ignored = match pod.is_mirror() {
            true => rules.ignore_mirror_pods,
            false => pod.is_per_node() && options.ignore_daemon_sets.unwrap_or(rules.ignore_daemon_sets),
        };
        if is_ignored { &mut ignored } else { &mut requested }.add(&pod.demand());
    }
    let counts_a_deferred_resize =
        pods().any(|pod| pod.resize.as_ref().is_some_and(|it| it.state == ResizeState::Deferred));
    let of = |resource: ResourceName, threshold| {
        let whole = node.allocatable.get(&resource).saturating_sub(ignored.get(&resource)).max(1);
        Utilization {
            ratio: requested.get(&resource) as f64 / whole as f64,
            resource,
            threshold,
            counts_a_deferred_resize,
        }
    };
    let gpu_threshold = options.gpu_utilization_threshold.unwrap_or(rules.gpu_utilization_threshold.get());
    if let Some((gpu, _)) =
        node.allocatable.iter().find(|(name, count)| *count > 0 && name.as_str().ends_with("/gpu"))
    {
        return of(gpu.clone(), gpu_threshold);
    }
    let threshold = options.utilization_threshold.unwrap_or(rules.utilization_threshold.get());
    let [cpu, memory] = Resource::ALL.map(|resource| of(resource.into(), threshold));
    let busy_devices = of_devices(cluster, node, pods(), gpu_threshold).find(|it| it.ratio > it.threshold);
    busy_devices.unwrap_or(if memory.ratio > cpu.ratio { memory } else { cpu })
}

/// For each driver, the share of the node's devices that pods have claimed. A DaemonSet's claims go with the node, and
/// so do not count.
fn of_devices<'a>(
    cluster: &'a Cluster,
    node: &Node,
    pods: impl Iterator<Item = &'a Arc<Pod>>,
    threshold: f64,
) -> impl Iterator<Item = Utilization> {
    let claim = |pod: &Pod, entry: &PodClaim| match &entry.claim {
        Some(name) => cluster.resource_claim(&Key::new(pod.key.namespace.clone(), name.clone())),
        None => cluster.claim_made_for(pod, &entry.name),
    };
    let entries =
        pods.flat_map(|pod| pod.spec.placement.resource_claims.iter().map(move |entry| (pod, entry)));
    let allocations = entries
        .filter(|(pod, _)| !pod.is_per_node())
        .filter_map(|(pod, entry)| claim(pod, entry)?.allocation.as_ref());
    let is_own = |driver, pool| {
        cluster.slices_of(&node.name).any(|slice| (&slice.pool.0, &slice.pool.1) == (driver, pool))
    };
    let claimed = allocations.flat_map(|it| &it.devices).filter(|id| is_own(&id.driver, &id.pool));
    let claimed = BTreeSet::from_iter(claimed.map(|id| (&id.driver, &id.pool, &id.device)));
    let devices = if claimed.is_empty() { NodeDevices::default() } else { cluster.devices_of(&node.name) };
    devices.0.into_iter().map(move |(driver, devices)| Utilization {
        ratio: claimed.iter().filter(|(of, ..)| **of == driver).count() as f64 / devices.len() as f64,
        resource: NodeDevices::resource_of(&driver),
        counts_a_deferred_resize: false,
        threshold,
    })
}
