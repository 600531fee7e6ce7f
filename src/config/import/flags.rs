//! Maps each of upstream's flags to plimsoll's settings. `docs/migration.md` shows the same table, and a test
//! compares the two.

pub enum FlagMapping {
    /// The value goes to this key.
    Setting(&'static str, ValueFormat),
    /// The `autoscaler` module converts the value. The text names the keys that it sets.
    Converted(&'static str),
    /// plimsoll does not need the flag. The text says why.
    Needless(&'static str),
    /// The flag cannot be imported. The text is advice for the user.
    Manual(&'static str),
}

#[derive(Clone, Copy)]
pub enum ValueFormat {
    Text,
    Number,
    Switch,
    List,
    /// A number, to which this unit is appended.
    Unit(&'static str),
    Percent,
    /// The value of this label, as a PromQL matcher.
    Matcher(&'static str),
}

use FlagMapping::{Converted, Manual, Needless, Setting};
use ValueFormat::{List, Matcher, Number, Percent, Switch, Text, Unit};

/// A name that ends in `*` matches every flag with that prefix.
#[rustfmt::skip]
pub const FLAGS: &[(&[&str], FlagMapping)] = &[
    (&["vpa-object-namespace"], Setting("namespaces.include", List)),
    (&["ignored-vpa-object-namespaces"], Setting("namespaces.exclude", List)),
    (&["recommender-name"], Setting("recommender.name", Text)),
    (&["recommender-interval"], Setting("recommender.interval", Text)),
    (&["recommendation-margin-fraction"], Setting("recommender.marginFraction", Number)),
    (&["pod-recommendation-min-cpu-millicores"], Setting("recommender.cpu.podMinimum", Unit("m"))),
    (&["pod-recommendation-min-memory-mb"], Setting("recommender.memory.podMinimum", Unit("Mi"))),
    (&["target-cpu-percentile"], Setting("recommender.cpu.targetPercentile", Number)),
    (&["target-memory-percentile"], Setting("recommender.memory.targetPercentile", Number)),
    (&["recommendation-lower-bound-cpu-percentile"], Setting("recommender.cpu.lowerPercentile", Number)),
    (&["recommendation-lower-bound-memory-percentile"], Setting("recommender.memory.lowerPercentile", Number)),
    (&["recommendation-upper-bound-cpu-percentile"], Setting("recommender.cpu.upperPercentile", Number)),
    (&["recommendation-upper-bound-memory-percentile"], Setting("recommender.memory.upperPercentile", Number)),
    (&["confidence-interval-cpu"], Setting("recommender.cpu.confidenceInterval", Text)),
    (&["confidence-interval-memory"], Setting("recommender.memory.confidenceInterval", Text)),
    (&["cpu-histogram-decay-half-life"], Setting("recommender.cpu.halfLife", Text)),
    (&["memory-histogram-decay-half-life"], Setting("recommender.memory.halfLife", Text)),
    (&["memory-aggregation-interval"], Setting("recommender.memoryWindow", Text)),
    (&["memory-aggregation-interval-count"], Setting("recommender.memoryWindowCount", Number)),
    (&["oom-bump-up-ratio"], Setting("recommender.oomBumpUpRatio", Number)),
    (&["oom-min-bump-up-bytes"], Setting("recommender.oomMinBumpUp", Unit(""))),
    (&["round-cpu-millicores"], Setting("recommender.cpu.roundUpTo", Unit("m"))),
    (&["round-memory-bytes"], Setting("recommender.memory.roundUpTo", Unit(""))),
    (&["humanize-memory"], Setting("recommender.humanizeMemory", Switch)),
    (&["cpu-integer-post-processor-enabled"], Setting("recommender.integerCpu", Switch)),
    (&["container-recommendation-max-allowed-cpu"], Setting("recommender.cpu.containerMaximum", Text)),
    (&["container-recommendation-max-allowed-memory"], Setting("recommender.memory.containerMaximum", Text)),
    (&["prometheus-address"], Setting("recommender.prometheus.url", Text)),
    (&["prometheus-insecure"], Setting("recommender.prometheus.insecureSkipVerify", Switch)),
    (&["prometheus-query-timeout"], Setting("recommender.prometheus.timeout", Text)),
    (&["prometheus-cadvisor-job-name"], Setting("recommender.prometheus.matchers", Matcher("job"))),
    (&["history-length"], Setting("recommender.prometheus.length", Text)),
    (&["history-resolution"], Setting("recommender.prometheus.step", Text)),
    (&["history-cpu-metric"], Setting("recommender.prometheus.series.cpu", Text)),
    (&["history-memory-metric"], Setting("recommender.prometheus.series.memory", Text)),
    (&["container-namespace-label"], Setting("recommender.prometheus.labels.namespace", Text)),
    (&["container-pod-name-label"], Setting("recommender.prometheus.labels.pod", Text)),
    (&["container-name-label"], Setting("recommender.prometheus.labels.container", Text)),
    (&["username"], Setting("recommender.prometheus.username", Text)),
    (&["prometheus-bearer-token-file"], Setting("recommender.prometheus.bearerTokenFile", Text)),
    (&["use-external-metrics"], Setting("recommender.externalMetrics.enabled", Switch)),
    (&["external-metrics-cpu-metric"], Setting("recommender.externalMetrics.series.cpu", Text)),
    (&["external-metrics-memory-metric"], Setting("recommender.externalMetrics.series.memory", Text)),
    (&["max-allowed-cpu-boost"], Setting("sizing.maxCpuBoost", Text)),
    (&["updater-interval"], Setting("updater.interval", Text)),
    (&["min-replicas"], Setting("updater.minReplicas", Number)),
    (&["eviction-tolerance"], Setting("updater.evictionTolerance", Number)),
    (&["pod-update-threshold"], Setting("updater.changeThreshold", Number)),
    (&["in-recommendation-bounds-eviction-lifetime-threshold"], Setting("updater.minPodAge", Text)),
    (&["evict-after-oom-threshold"], Setting("updater.quickOom", Text)),
    (&["eviction-rate-limit"], Setting("updater.rateLimit.perSecond", Number)),
    (&["eviction-rate-burst"], Setting("updater.rateLimit.burst", Number)),
    (&["scan-interval"], Setting("nodes.interval", Text)),
    (&["max-nodes-total"], Setting("nodes.maxNodesTotal", Number)),
    (&["cores-total"], Converted("nodes.scaleDown.minCoresTotal and nodes.maxCoresTotal")),
    (&["memory-total"], Converted("nodes.scaleDown.minMemoryTotal and nodes.maxMemoryTotal")),
    (&["expander"], Setting("nodes.expanders", List)),
    (&["balance-similar-node-groups"], Setting("nodes.balanceSimilarGroups", Switch)),
    (&["balancing-ignore-label"], Setting("nodes.balancingIgnoredLabels", List)),
    (&["enforce-node-group-min-size"], Setting("nodes.enforceMinSize", Switch)),
    (&["expendable-pods-priority-cutoff"], Setting("nodes.expendablePriorityCutoff", Number)),
    (&["new-pod-scale-up-delay"], Setting("nodes.newPodDelay", Text)),
    (&["startup-taint", "startup-taint-prefix", "ignore-taint"], Setting("nodes.startupTaints", List)),
    (&["status-taint"], Setting("nodes.statusTaints", List)),
    (&["max-node-provision-time"], Setting("nodes.maxProvisionTime", Text)),
    (&["max-node-startup-time"], Setting("nodes.maxStartupTime", Text)),
    (&["initial-node-group-backoff-duration"], Setting("nodes.backoff.initial", Text)),
    (&["max-node-group-backoff-duration"], Setting("nodes.backoff.max", Text)),
    (&["node-group-backoff-reset-timeout"], Setting("nodes.backoff.resetAfter", Text)),
    (&["ok-total-unready-count"], Setting("nodes.unhealthyBeyond.unreadyNodes", Number)),
    (&["max-total-unready-percentage"], Setting("nodes.unhealthyBeyond.unreadyFraction", Percent)),
    (&["namespace"], Setting("nodes.configMapNamespace", Text)),
    (&["write-status-configmap"], Setting("nodes.writeStatus", Switch)),
    (&["scale-down-enabled"], Setting("nodes.scaleDown.enabled", Switch)),
    (&["scale-down-utilization-threshold"], Setting("nodes.scaleDown.utilizationThreshold", Number)),
    (&["scale-down-gpu-utilization-threshold"], Setting("nodes.scaleDown.gpuUtilizationThreshold", Number)),
    (&["ignore-daemonsets-utilization"], Setting("nodes.scaleDown.ignoreDaemonSets", Switch)),
    (&["ignore-mirror-pods-utilization"], Setting("nodes.scaleDown.ignoreMirrorPods", Switch)),
    (&["scale-down-unneeded-time"], Setting("nodes.scaleDown.unneededTime", Text)),
    (&["scale-down-unready-time"], Setting("nodes.scaleDown.unreadyTime", Text)),
    (&["scale-down-delay-after-add"], Setting("nodes.scaleDown.delayAfterAdd", Text)),
    (&["scale-down-delay-after-delete"], Setting("nodes.scaleDown.delayAfterDelete", Text)),
    (&["scale-down-delay-after-failure"], Setting("nodes.scaleDown.delayAfterFailure", Text)),
    (&["min-replica-count"], Setting("nodes.scaleDown.minReplicas", Number)),
    (&["skip-nodes-with-system-pods"], Setting("nodes.scaleDown.skipSystemPods", Switch)),
    (&["blocking-system-pod-distruption-timeout"], Setting("nodes.scaleDown.systemPodTimeout", Text)),
    (&["skip-nodes-with-local-storage"], Setting("nodes.scaleDown.skipLocalStorage", Switch)),
    (&["skip-nodes-with-custom-controller-pods"], Setting("nodes.scaleDown.skipCustomControllers", Switch)),
    (&["max-scale-down-parallelism", "max-empty-bulk-delete"], Setting("nodes.scaleDown.maxParallel", Number)),
    (&["max-drain-parallelism"], Setting("nodes.scaleDown.maxDrains", Number)),
    (&["node-delete-delay-after-taint"], Setting("nodes.scaleDown.delayAfterTaint", Text)),
    (&["max-pod-eviction-time"], Setting("nodes.scaleDown.maxEvictionTime", Text)),
    (&["max-graceful-termination-sec"], Setting("nodes.scaleDown.maxGracePeriod", Unit("s"))),
    (&["node-deletion-delay-timeout"], Setting("nodes.scaleDown.maxDeletionDelay", Text)),
    (&["scale-down-unready-enabled"], Converted("nodes.scaleDown.unreadyTime, where false becomes ten years")),
    (&["nodes"], Converted("nodes.aws.groups")),
    (&["node-group-auto-discovery"], Converted("nodes.aws.tags or nodes.clusterApi.discovery")),
    (&["cloud-provider"], Manual("stop cluster-autoscaler, and then enable nodes.aws (and give its region), nodes.clusterApi or nodes.externalGrpc")),
    (&["cloud-config", "clusterapi-cloud-config-authoritative"], Manual("mount the files, and set nodes.clusterApi.kubeconfig or nodes.externalGrpc")),
    (&["gpu-total"], Manual("set nodes.maxGpusTotal, whose keys are resource names")),
    (&["scale-down-candidates-pool-*", "scale-down-non-empty-candidates-count", "scale-down-simulation-timeout", "unremovable-node-recheck-timeout"], Needless("every node is reviewed at every pass")),
    (&["daemonset-eviction-for-*"], Manual("annotate the pods with cluster-autoscaler.kubernetes.io/enable-ds-eviction")),
    (&["scale-down-delay-type-local"], Manual("each delay applies to the whole cluster")),
    (&["cordon-node-before-terminating"], Needless("a node is always cordoned")),
    (&["aws-use-static-instance-list"], Needless("only the instance types in use are looked up")),
    (&["password"], Manual("mount it from a Secret, and set recommender.prometheus.passwordFile")),
    (&["prometheus-bearer-token"], Manual("mount it from a Secret, and set recommender.prometheus.bearerTokenFile")),
    (&["webhook-timeout-seconds", "webhook-failure-policy-fail", "webhook-labels"], Manual("edit manifests/webhooks.yaml")),
    (&["min-tls-version", "tls-ciphers"], Manual("TLS is 1.2 or 1.3 with AEAD ciphers only, and cannot be narrowed")),
    (&["kube-api-qps", "kube-api-burst", "update-worker-count"], Needless("writes are paced by recommender.writesPerSecond")),
    (&["storage"], Needless("checkpoints are always kept, and Prometheus adds to them")),
    (&["checkpoints-*", "min-checkpoints"], Needless("see recommender.checkpointInterval and recommender.keepOrphansFor")),
    (&["metric-for-pod-labels", "pod-label-prefix", "pod-namespace-label", "pod-name-label"], Needless("past pods are found by owner, not by label")),
    (&["in-place-skip-disruption-budget"], Needless("a resize counts as a disruption only if it restarts a container")),
    (&["memory-saver"], Needless("only pods under a VPA are tracked")),
    (&["feature-gates"], Needless("every field of the API is always enabled")),
    (&["enable-dynamic-resource-allocation", "enable-provisioning-requests", "capacity-buffer-*"], Needless("each of these APIs is used if the cluster serves it")),
    (&["use-admission-controller-status", "status-lease-*", "admission-controller-status-*", "leader-elect*"], Needless("plimsoll is a single program with its own leader election")),
    (&["client-ca-file", "tls-cert-file", "tls-private-key", "reload-cert", "register-*", "webhook-service", "webhook-address", "webhook-port"], Needless("plimsoll creates its own certificate and maintains its webhook registration")),
    (&["address", "port", "kubeconfig", "profiling"], Needless("plimsoll runs in the cluster that it scales; see the flags of plimsoll run")),
    (&["v", "vmodule", "log*", "alsologtostderr*", "stderrthreshold", "legacy-stderr-*", "add-dir-header", "one-output", "skip-*"], Needless("see --log-format and PLIMSOLL_LOG")),
];

pub fn mapping_of(flag: &str) -> &'static FlagMapping {
    let matches =
        |listed: &&str| listed.strip_suffix('*').map_or(*listed == flag, |start| flag.starts_with(start));
    let found = FLAGS.iter().find(|(listed, _)| listed.iter().any(matches));
    found.map_or(&Manual("plimsoll has no setting for it"), |(_, mapping)| mapping)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::joined;

    #[test]
    fn the_migration_guide_shows_this_table() {
        let rows = FLAGS.iter().map(|(names, mapping)| {
            let outcome = match mapping {
                Setting(key, _) => format!("`{key}`"),
                Converted(keys) => format!("Converted to {keys}"),
                Needless(reason) => format!("Not needed: {reason}"),
                Manual(advice) => format!("Not carried over: {advice}"),
            };
            format!("| {} | {outcome} |", joined(names.iter().map(|name| format!("`--{name}`")), ", "))
        });
        let table = joined(rows, "\n");
        assert!(include_str!("../../../docs/migration.md").contains(&table), "it should hold:\n{table}");
    }
}
