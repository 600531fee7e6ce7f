//! The Prometheus recorder, and the meaning of every series.

use std::{collections::BTreeMap, time::Duration};

use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use tokio_util::sync::CancellationToken;

use crate::{
    api::{Condition, UpdateMode},
    cluster::{Cluster, Kind},
    feed::Store,
};

/// The suffix gives the type: `_total` is a counter, `_seconds` a histogram, the rest are gauges.
const SERIES: &[(&str, &str)] = &[
    ("plimsoll_admission_duration_seconds", "Time to answer an admission review."),
    ("plimsoll_admissions_total", "Pod creations reviewed, by what was done or why nothing was."),
    ("plimsoll_build_info", "Always 1; the label holds the version."),
    ("plimsoll_cache_objects", "Objects in the cache."),
    ("plimsoll_cache_unreadable_objects", "Objects that are ignored because they cannot be decoded."),
    ("plimsoll_checkpoint_writes_total", "Writes of a checkpoint, by outcome."),
    ("plimsoll_events_dropped_total", "Kubernetes events that could not be written."),
    ("plimsoll_evictions_total", "Evictions requested, by outcome and motive."),
    ("plimsoll_history_loads_total", "Loads of a container's earlier usage from Prometheus, by outcome."),
    ("plimsoll_lists_total", "Complete lists: one at start, and one more whenever a watch cannot resume."),
    ("plimsoll_metrics_api_up", "1 if the last read of live usage succeeded."),
    ("plimsoll_node_group_backoff", "1 while a group rests after a failure."),
    ("plimsoll_node_group_size", "A group's bounds and target, and its nodes by state."),
    ("plimsoll_nodes_added_total", "Nodes ordered from a group."),
    ("plimsoll_pass_duration_seconds", "Time that one pass of an actor takes, its API calls included."),
    ("plimsoll_pending_pods", "Unschedulable pods, by the scaler's answer."),
    ("plimsoll_resizes_total", "In-place resizes requested, by outcome and motive."),
    ("plimsoll_scale_up_failures_total", "Back-offs of a group, by their cause."),
    ("plimsoll_settings_loads_total", "Readings of new settings, applied or rejected."),
    ("plimsoll_settings_valid", "0 while the latest settings are invalid and so not in force."),
    ("plimsoll_status_writes_total", "Writes of a VPA's status, by outcome."),
    ("plimsoll_updater_pods", "Pods under a VPA, by the updater's verdict."),
    ("plimsoll_upstream_active", "1 while the upstream VPA runs, and plimsoll therefore only watches."),
    ("plimsoll_watch_errors_total", "Lists and watches that failed or expired."),
];

/// Upstream's series that alerts commonly rest on, under its names.
const UPSTREAM_SERIES: &[(&str, &str)] = &[
    ("cluster_autoscaler_cluster_safe_to_autoscale", "0 while too many nodes are unready."),
    ("cluster_autoscaler_failed_scale_ups_total", "Back-offs of any group."),
    ("cluster_autoscaler_last_activity", "When the scaler last finished a pass, in Unix seconds."),
    ("cluster_autoscaler_nodes_count", "Nodes, by state."),
    ("cluster_autoscaler_scaled_up_nodes_total", "Nodes ordered."),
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

pub fn install() -> Result<PrometheusHandle, BuildError> {
    let buckets = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];
    let handle = PrometheusBuilder::new().set_buckets(&buckets)?.install_recorder()?;
    for &(name, help) in SERIES.iter().chain(UPSTREAM_SERIES) {
        match name.rsplit('_').next() {
            Some("total" | "responses") => metrics::describe_counter!(name, help),
            Some("seconds") => metrics::describe_histogram!(name, help),
            _ => metrics::describe_gauge!(name, help),
        }
    }
    metrics::gauge!("plimsoll_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    Ok(handle)
}

/// Gauges of the cache are read at scrape time, so they cannot drift from it.
pub fn render(handle: &PrometheusHandle, store: &Store) -> String {
    let cluster = store.snapshot();
    for kind in Kind::all() {
        let unreadable = cluster.unreadable().filter(|(of, ..)| *of == kind).count();
        metrics::gauge!("plimsoll_cache_objects", "kind" => kind.to_string())
            .set(cluster.keys(kind).count() as f64);
        metrics::gauge!("plimsoll_cache_unreadable_objects", "kind" => kind.to_string())
            .set(unreadable as f64);
    }
    count_vpas(&cluster);
    handle.render()
}

fn count_vpas(cluster: &Cluster) {
    let mut counts = BTreeMap::<_, u32>::new();
    for vpa in cluster.vpas() {
        let holds = |condition| vpa.status.holds(condition);
        let traits = [
            !vpa.status.containers().is_empty(),
            !holds(Condition::NO_PODS_MATCHED),
            holds(Condition::CONFIG_UNSUPPORTED),
        ];
        *counts.entry((vpa.mode() as u8, traits)).or_default() += 1;
    }
    for (mode, bits) in UpdateMode::ALL.into_iter().flat_map(|mode| (0..8).map(move |bits| (mode, bits))) {
        let traits = [1, 2, 4].map(|bit| bits & bit != 0);
        let names = ["has_recommendation", "matches_pods", "unsupported_config"];
        let mut labels = vec![("update_mode", mode.to_string()), ("api", "v1".into())];
        labels.extend(names.into_iter().zip(traits.map(|holds| holds.to_string())));
        let count = counts.get(&(mode as u8, traits)).copied().unwrap_or(0);
        metrics::gauge!("vpa_recommender_vpa_objects_count", &labels).set(count);
    }
}

/// Histogram samples pile up until they are drained, which must not depend on being scraped.
pub async fn upkeep(handle: PrometheusHandle, stopping: CancellationToken) {
    while stopping.run_until_cancelled(tokio::time::sleep(Duration::from_secs(10))).await.is_some() {
        handle.run_upkeep();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_exactly_these_series() {
        let rows =
            include_str!("../../docs/operations.md").lines().filter(|line| line.starts_with("| `plimsoll_"));
        let documented: Vec<_> = rows.filter_map(|row| row.split('`').nth(1)).collect();
        assert_eq!(documented, super::SERIES.iter().map(|(name, _)| *name).collect::<Vec<_>>());
        for (name, _) in super::UPSTREAM_SERIES {
            assert!(
                include_str!("../../docs/migration.md").contains(&format!("| `{name}` | the same")),
                "{name}"
            );
        }
    }
}
