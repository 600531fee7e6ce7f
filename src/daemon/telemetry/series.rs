//! The name and help text of every metric.

const OWN: &[(&str, &str)] = &[
    ("plimsoll_actor_restarts_total", "Restarts of an actor after a panic."),
    ("plimsoll_admission_duration_seconds", "Time to answer an admission review."),
    ("plimsoll_admissions_total", "Pod creations reviewed, by result: Patched, or the reason for no patch."),
    ("plimsoll_api_requests_total", "Requests sent to an API server."),
    ("plimsoll_build_info", "Always 1; the label holds the version."),
    ("plimsoll_cache_age_seconds", "Time since a watch last showed that it is alive."),
    ("plimsoll_cache_live", "0 while a watch is failing, and nothing is disrupted or scaled."),
    ("plimsoll_cache_objects", "Objects in the cache."),
    ("plimsoll_cache_unreadable_objects", "Objects that are ignored because they cannot be decoded."),
    ("plimsoll_canaries", "Workloads in which one pod has shrunk first, and is being watched."),
    ("plimsoll_certificate_expiry_timestamp_seconds", "When the webhook's certificate expires."),
    ("plimsoll_checkpoint_writes_total", "Writes of a checkpoint, by outcome."),
    (
        "plimsoll_cluster_autoscaler_active",
        "1 while cluster-autoscaler runs, and plimsoll therefore changes no node.",
    ),
    (
        "plimsoll_cluster_bound_hourly_cost",
        "Price of the cheapest nodes whose summed room holds the summed requests.",
    ),
    (
        "plimsoll_cluster_estimated_hourly_cost",
        "The part of the nodes' cost that is estimated from their capacity.",
    ),
    ("plimsoll_cluster_hourly_cost", "What all nodes cost for an hour."),
    ("plimsoll_cluster_nodes", "The nodes that the cost is for."),
    ("plimsoll_consolidations_total", "Consolidations that started, finished or were abandoned."),
    (
        "plimsoll_decision_duration_seconds",
        "Time that an actor's pass spends computing, without its API calls.",
    ),
    ("plimsoll_dry_run", "1 while dryRun is on, and no pod, node or node group is changed."),
    ("plimsoll_events_dropped_total", "Kubernetes events that could not be written."),
    ("plimsoll_evictions_total", "Evictions requested, by outcome and reason."),
    (
        "plimsoll_generated_vpa_writes_total",
        "Creations, updates and deletions of generated VPAs, by outcome.",
    ),
    ("plimsoll_history_loads_total", "Loads of a container's earlier usage from Prometheus, by outcome."),
    ("plimsoll_leader", "1 on the replica that acts."),
    ("plimsoll_lists_total", "Complete lists: one at start, and one more whenever a watch cannot resume."),
    ("plimsoll_metrics_api_up", "1 if the last read of live usage succeeded."),
    ("plimsoll_node_group_backoff", "1 while a node group is in back-off after a failure."),
    (
        "plimsoll_node_group_hourly_price",
        "The most that a group's next node costs for an hour, by the price's source.",
    ),
    ("plimsoll_node_group_size", "A group's bounds and target, and its nodes by state."),
    ("plimsoll_nodes_added_total", "Nodes ordered from a group."),
    ("plimsoll_nodes_removed_total", "Nodes removed from a group, by why they were not needed."),
    ("plimsoll_pass_duration_seconds", "Time that one pass of an actor takes, its API calls included."),
    ("plimsoll_pending_pods", "Unschedulable pods, by the result of scale-up planning."),
    ("plimsoll_provider_listings_total", "Listings of a remote provider's groups, by outcome."),
    ("plimsoll_reclaimable_cpu_cores", "Requests minus recommended targets, for all pods under a VPA."),
    ("plimsoll_reclaimable_memory_bytes", "Requests minus recommended targets, for all pods under a VPA."),
    ("plimsoll_removals_undone_total", "Removals of a node that failed, or were no longer wanted."),
    ("plimsoll_requested_cpu_cores", "Total requests of all pods under a VPA."),
    ("plimsoll_requested_memory_bytes", "Total requests of all pods under a VPA."),
    ("plimsoll_resizes_total", "In-place resizes requested, by outcome and reason."),
    (
        "plimsoll_sampled_pods",
        "Running pods under a VPA, by whether their latest sample is recent, stale or missing.",
    ),
    ("plimsoll_saved_cpu_cores", "Original requests minus current requests, for all pods under a VPA."),
    ("plimsoll_saved_memory_bytes", "Original requests minus current requests, for all pods under a VPA."),
    ("plimsoll_scale_down_nodes", "Nodes, by why they stay or how far their removal has come."),
    ("plimsoll_scale_up_failures_total", "Back-offs of a group, by their cause."),
    ("plimsoll_settings_loads_total", "Loads of new settings, by whether they were applied or rejected."),
    ("plimsoll_settings_valid", "0 while the latest settings are invalid or missing, and so not in force."),
    ("plimsoll_shrinks_total", "Shrinks whose canary passed, and shrinks that did harm and were put back."),
    ("plimsoll_signal_reads_total", "Reads of a node's signals, by result: Read, or why they cannot be had."),
    ("plimsoll_state_bytes", "Size of the planner's records in the ConfigMap plimsoll-state."),
    ("plimsoll_state_saved", "1 if the ConfigMap plimsoll-state holds all of the planner's records."),
    ("plimsoll_state_unreadable_records_total", "Stored records that could not be read, and were set aside."),
    ("plimsoll_status_writes_total", "Writes of a VPA's status, by outcome."),
    (
        "plimsoll_surges_total",
        "Surges, in which a workload's only pod is replaced without downtime, by outcome.",
    ),
    ("plimsoll_updater_pods", "Pods under a VPA, by the updater's action or its reason for taking none."),
    ("plimsoll_upstream_active", "1 while the upstream VPA runs, and plimsoll therefore only watches."),
    ("plimsoll_vpa_condition", "1 for each of a VPA's conditions."),
    ("plimsoll_vpa_pods", "The live pods that a VPA governs."),
    (
        "plimsoll_vpa_reclaimable_cpu_cores",
        "A container's requests minus its target, summed over the VPA's pods.",
    ),
    (
        "plimsoll_vpa_reclaimable_memory_bytes",
        "A container's requests minus its target, summed over the VPA's pods.",
    ),
    ("plimsoll_vpa_recommendation_cpu_cores", "A container's target and bounds."),
    ("plimsoll_vpa_recommendation_memory_bytes", "A container's target and bounds."),
    ("plimsoll_vpa_requested_cpu_cores", "A container's requests, summed over the VPA's pods."),
    ("plimsoll_vpa_requested_memory_bytes", "A container's requests, summed over the VPA's pods."),
    (
        "plimsoll_vpa_saved_cpu_cores",
        "A container's original requests minus its current requests, summed over the VPA's pods.",
    ),
    (
        "plimsoll_vpa_saved_memory_bytes",
        "A container's original requests minus its current requests, summed over the VPA's pods.",
    ),
    ("plimsoll_vpas", "VPAs, by the status of each of their conditions."),
    ("plimsoll_watch_errors_total", "Lists and watches that failed or expired."),
    ("plimsoll_webhook_reachable", "1 if the API server reached the webhook in the latest probe."),
    (
        "plimsoll_webhook_registered",
        "1 if the webhook configurations trusted this replica's certificate at the last check.",
    ),
    ("plimsoll_workload_hourly_cost", "The share of the nodes' cost that a workload's pods request."),
    ("plimsoll_workload_pods", "A workload's live pods that have a node."),
];

/// The metrics of the upstream VPA and cluster-autoscaler that alerts commonly use, under their upstream names.
const UPSTREAM: &[(&str, &str)] = &[
    ("cluster_autoscaler_cluster_safe_to_autoscale", "0 while too many nodes are unready."),
    ("cluster_autoscaler_evicted_pods_total", "Evictions for a drain, by outcome."),
    ("cluster_autoscaler_failed_scale_ups_total", "Back-offs of any group."),
    ("cluster_autoscaler_last_activity", "When the scaler last finished a pass, in Unix seconds."),
    ("cluster_autoscaler_nodes_count", "Nodes, by state."),
    ("cluster_autoscaler_scaled_down_nodes_total", "Nodes removed."),
    ("cluster_autoscaler_scaled_up_nodes_total", "Nodes ordered."),
    ("cluster_autoscaler_unneeded_nodes_count", "Nodes that are waiting to be removed."),
    ("cluster_autoscaler_unschedulable_pods_count", "Pods that the scheduler cannot place."),
    ("vpa_admission_controller_admission_latency_seconds", "Time to answer a review of a pod."),
    ("vpa_admission_controller_admission_pods_total", "Pod creations reviewed."),
    ("vpa_recommender_execution_latency_seconds", "Time that a full pass of the recommender takes."),
    ("vpa_recommender_metric_server_responses", "Reads of live usage."),
    ("vpa_recommender_vpa_objects_count", "VPAs, by their mode and conditions."),
    ("vpa_updater_evicted_pods_total", "Pods evicted."),
    ("vpa_updater_execution_latency_seconds", "Time that a pass of the updater takes."),
    ("vpa_updater_failed_eviction_attempts_total", "Evictions that were refused or failed."),
    ("vpa_updater_failed_in_place_update_attempts_total", "Resizes that were refused or failed."),
    ("vpa_updater_in_place_updated_pods_total", "Pods resized in place."),
];

const PROCESS: &[(&str, &str)] = &[
    ("process_cpu_seconds_total", "CPU time used."),
    ("process_open_fds", "Open file descriptors."),
    ("process_resident_memory_bytes", "Resident memory."),
    ("process_start_time_seconds", "When the process started, in Unix seconds."),
    ("process_threads", "Threads."),
];

pub fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
    OWN.iter().chain(UPSTREAM).chain(PROCESS).copied()
}

/// Derives a metric's Prometheus type from the suffix of its name.
pub fn kind(name: &str) -> &'static str {
    match ["_total", "_responses", "_duration_seconds", "_latency_seconds"]
        .iter()
        .position(|end| name.ends_with(end))
    {
        Some(0 | 1) => "counter",
        Some(_) => "histogram",
        None => "gauge",
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_exactly_these_series() {
        let rows = include_str!("../../../docs/monitoring.md")
            .lines()
            .filter(|line| line.starts_with("| `plimsoll_"));
        let names =
            rows.filter_map(|row| row.split('|').nth(1)).flat_map(|cell| cell.split('`').skip(1).step_by(2));
        let mut documented: Vec<_> = names.collect();
        documented.sort_unstable();
        assert_eq!(documented, super::OWN.iter().map(|(name, _)| *name).collect::<Vec<_>>());
        for (name, _) in super::UPSTREAM {
            assert!(
                include_str!("../../../docs/migration.md").contains(&format!("| `{name}` | the same")),
                "{name}"
            );
        }
    }
}
