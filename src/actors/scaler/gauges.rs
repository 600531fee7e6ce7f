//! Publishes the state of the node groups as metrics.

use jiff::Timestamp;

use crate::{
    actors::gauges::Gauges,
    plan::scale_up::{GroupHealth, Plan},
};

/// `plan` is `None` when no provider is enabled, and all these series are then removed.
pub fn measure(gauges: &Gauges, plan: Option<&Plan>) {
    let groups = || plan.into_iter().flat_map(|plan| &plan.groups);
    let sizes = groups().flat_map(|GroupHealth { id, min, max, target, health, .. }| {
        let bounds =
            [("min", *min), ("max", *max), ("target", *target), ("unregistered", health.unregistered)];
        let nodes = [("ready", health.ready), ("starting", health.not_started), ("unready", health.unready)];
        let counts = bounds.into_iter().chain(nodes.map(|(state, count)| (state, count as u32)));
        counts.map(|(state, count)| (vec![("group", id.to_string()), ("state", state.into())], count.into()))
    });
    gauges.set_all("plimsoll_node_group_size", sizes);
    let backoffs =
        groups().map(|group| (vec![("group", group.id.to_string())], group.backoff.is_some().into()));
    gauges.set_all("plimsoll_node_group_backoff", backoffs);

    let nodes = plan.into_iter().flat_map(|Plan { health, .. }| {
        let registered =
            [("ready", health.ready), ("notStarted", health.not_started), ("unready", health.unready)];
        let absent = [("unregistered", health.unregistered), ("longUnregistered", health.long_unregistered)];
        registered.map(|(state, count)| (state, count as u32)).into_iter().chain(absent)
    });
    gauges.set_all(
        "cluster_autoscaler_nodes_count",
        nodes.map(|(state, count)| (vec![("state", state.into())], count.into())),
    );
    let unschedulable =
        plan.map(|plan| plan.answers.iter().filter(|(pod, _)| pod.unschedulable.is_some()).count());
    let unschedulable = unschedulable.map(|count| (vec![("type", "unschedulable".into())], count as f64));
    gauges.set_all("cluster_autoscaler_unschedulable_pods_count", unschedulable);
    gauges.set_all(
        "cluster_autoscaler_cluster_safe_to_autoscale",
        plan.map(|plan| (vec![], plan.health.is_healthy.into())),
    );
    let now = plan.map(|_| (vec![("activity", "main".into())], Timestamp::now().as_second() as f64));
    gauges.set_all("cluster_autoscaler_last_activity", now);
}
