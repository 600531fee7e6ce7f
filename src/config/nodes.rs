//! Settings for node groups.

use std::{collections::BTreeMap, num::NonZeroU32};

use serde::Deserialize;

use super::{
    AwsSettings, ClusterApiSettings, Fraction, GrpcSettings, Interval, Period, PriceSettings, ValueError,
    providers::Rule,
};
use crate::model::{
    DeclaredDevices, Name, PerResource, Price, Quantity, Resource, ResourceList, is_dns_label,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NodeSettings {
    pub interval: Interval,
    pub max_nodes_total: u32,
    pub max_cores_total: Quantity,
    pub max_memory_total: Quantity,
    pub max_gpus_total: ResourceList,
    pub expanders: Vec<Expander>,
    pub prices: PriceSettings,
    pub priorities: Priorities,
    pub balance_similar_groups: bool,
    pub balancing_ignored_labels: Vec<Name>,
    pub enforce_min_size: bool,
    pub expendable_priority_cutoff: i32,
    pub new_pod_delay: Period,
    pub other_schedulers: Vec<Name>,
    pub reserved: PerResource<Quantity>,
    /// By the group's id.
    pub devices: BTreeMap<Name, Vec<DeclaredDevices>>,
    pub startup_taints: Vec<Name>,
    pub status_taints: Vec<Name>,
    pub max_provision_time: Period,
    pub max_startup_time: Period,
    pub backoff: BackoffSettings,
    pub unhealthy_beyond: UnreadyThreshold,
    pub config_map_namespace: Name,
    pub write_status: bool,
    pub yield_to_cluster_autoscaler: bool,
    pub cluster_api: ClusterApiSettings,
    pub aws: AwsSettings,
    pub external_grpc: GrpcSettings,
    pub scale_down: ScaleDownSettings,
    pub other_autoscaler: OtherAutoscaler,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Expander {
    Priority,
    Price,
    LeastWaste,
    MostPods,
    LeastNodes,
    Random,
}

/// For each priority, the patterns of the group ids that have it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Priorities(BTreeMap<i64, Vec<Pattern>>);

/// An unanchored regular expression. Character classes such as `\w` match only ASCII, as they do in RE2.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Pattern(regex::bytes::Regex);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BackoffSettings {
    pub initial: Interval,
    pub max: Interval,
    pub reset_after: Period,
}

/// A group or the cluster is unhealthy when its unready nodes exceed both the count and the fraction.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct UnreadyThreshold {
    unready_nodes: usize,
    unready_fraction: Fraction,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OtherAutoscaler {
    pub enabled: bool,
    pub largest_node: PerResource<Quantity>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ScaleDownSettings {
    pub enabled: bool,
    pub consolidate: bool,
    pub consolidation: ConsolidationSettings,
    pub utilization_threshold: Fraction,
    pub gpu_utilization_threshold: Fraction,
    pub ignore_daemon_sets: bool,
    pub ignore_mirror_pods: bool,
    pub unneeded_time: Period,
    pub unready_time: Period,
    pub delay_after_add: Period,
    pub delay_after_delete: Period,
    pub delay_after_failure: Period,
    pub min_cores_total: Quantity,
    pub min_memory_total: Quantity,
    pub min_replicas: u32,
    pub skip_system_pods: bool,
    pub system_pod_timeout: Period,
    pub skip_local_storage: bool,
    pub skip_custom_controllers: bool,
    pub max_parallel: NonZeroU32,
    pub max_drains: NonZeroU32,
    pub delay_after_taint: Period,
    pub max_eviction_time: Period,
    pub max_grace_period: Interval,
    pub max_volume_detach_time: Period,
    pub max_deletion_delay: Period,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ConsolidationSettings {
    pub min_saving: Fraction,
    pub max_nodes: NonZeroU32,
    pub max_new_nodes: u32,
}

impl Priorities {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The highest priority that has a pattern matching the group's id.
    pub fn of(&self, group: &str) -> Option<i64> {
        let matches =
            |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.0.is_match(group.as_bytes()));
        self.0.iter().rfind(|(_, patterns)| matches(patterns)).map(|(priority, _)| *priority)
    }
}

impl TryFrom<String> for Pattern {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self, ValueError> {
        let built = regex::bytes::RegexBuilder::new(&text).unicode(false).size_limit(1 << 20).build();
        built.map(Self).map_err(|_| ValueError::NotAPattern(text))
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl UnreadyThreshold {
    pub fn is_exceeded(&self, unready: usize, nodes: usize) -> bool {
        unready > self.unready_nodes && unready as f64 > nodes as f64 * self.unready_fraction.get()
    }
}

impl NodeSettings {
    /// No node is added or kept for an expendable pod, and the scheduler preempts it for other pods.
    pub fn is_expendable(&self, pod: &crate::model::Pod) -> bool {
        pod.spec.priority < self.expendable_priority_cutoff
    }

    pub const NO_PROVIDER: &str =
        "no node provider is enabled; see nodes.clusterApi, nodes.aws and nodes.externalGrpc";

    pub fn has_provider(&self) -> bool {
        self.cluster_api.enabled || self.aws.enabled || self.external_grpc.enabled
    }

    /// The key and the error message of each rule that is broken.
    pub(super) fn contradictions(&self) -> Vec<(String, &'static str)> {
        let mut problems = Vec::new();
        let mut require =
            |holds: bool, key: &str, rule| problems.extend((!holds).then(|| (key.to_owned(), rule)));
        let (negative, namespace) = ("must not be negative", "must be the name of a namespace");
        for resource in Resource::ALL {
            require(
                !self.other_autoscaler.enabled || self.other_autoscaler.largest_node[resource].is_positive(),
                &format!("otherAutoscaler.largestNode.{resource}"),
                "must be given when nodes.otherAutoscaler is enabled",
            );
            require(self.reserved[resource] >= Quantity::ZERO, &format!("reserved.{resource}"), negative);
        }
        let scale_down = &self.scale_down;
        for (key, cores) in
            [("maxCoresTotal", self.max_cores_total), ("scaleDown.minCoresTotal", scale_down.min_cores_total)]
        {
            require(cores >= Quantity::ZERO, key, negative);
        }
        for (key, memory) in [
            ("maxMemoryTotal", self.max_memory_total),
            ("scaleDown.minMemoryTotal", scale_down.min_memory_total),
        ] {
            require(
                memory == Quantity::ZERO || memory >= Quantity::from_bytes(1 << 28),
                key,
                "must be 0 or a quantity of memory with its unit, such as 4096Gi",
            );
        }
        for (key, min, max) in [
            ("scaleDown.minCoresTotal", scale_down.min_cores_total, self.max_cores_total),
            ("scaleDown.minMemoryTotal", scale_down.min_memory_total, self.max_memory_total),
        ] {
            require(min <= max || max == Quantity::ZERO, key, "must not be above the cluster's maximum");
        }
        require(
            self.max_gpus_total.iter().all(|(name, max)| name.is_extended() && max >= Quantity::ZERO),
            "maxGpusTotal",
            "must map resource names to counts, such as {nvidia.com/gpu: 16}",
        );
        let estimate = self.prices.estimate;
        for (key, price) in [("core", estimate.core), ("gibibyte", estimate.gibibyte), ("gpu", estimate.gpu)]
        {
            require(price > Price::ZERO, &format!("prices.estimate.{key}"), "must be above 0");
        }
        require(
            scale_down.consolidation.max_new_nodes <= 100,
            "scaleDown.consolidation.maxNewNodes",
            "must be at most 100",
        );
        let is_repeated = |at: usize| self.expanders[..at].contains(&self.expanders[at]);
        require(!(0..self.expanders.len()).any(is_repeated), "expanders", "must not list an expander twice");
        for (key, time) in
            [("maxProvisionTime", self.max_provision_time), ("maxStartupTime", self.max_startup_time)]
        {
            require(time.0.as_secs() >= 1, key, "must be at least 1s");
        }
        for (key, prefixes) in
            [("startupTaints", &self.startup_taints), ("statusTaints", &self.status_taints)]
        {
            let is_key = |key: &Name| !key.is_empty() && !key.contains([':', '=', '*']);
            require(
                prefixes.iter().all(is_key),
                key,
                "must list taint keys or key prefixes, without a value or an effect",
            );
        }
        require(is_dns_label(&self.config_map_namespace), "configMapNamespace", namespace);
        for Rule { holds, key, message } in
            [self.cluster_api.rules(), self.aws.rules(), self.external_grpc.rules()].into_iter().flatten()
        {
            require(holds, key, message);
        }
        problems
    }
}
