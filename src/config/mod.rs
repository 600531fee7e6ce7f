//! Settings. `config/default.yaml` is their one source of keys, defaults and documentation.

mod file;
pub mod import;
mod nodes;
mod parse;
mod prices;
mod providers;
mod rules;
mod sources;
mod updater;
mod values;

use std::num::NonZeroU32;

use serde::Deserialize;

pub use crate::api::Model;
pub use nodes::{Expander, NodeSettings, Priorities, ScaleDownSettings};
pub use parse::SettingsError;
pub use prices::{PriceSettings, UnitPrices};
pub use providers::{AwsSettings, ClusterApiSettings, Discovery, GrpcSettings};
pub use rules::{LabelSelector, NamePattern, Rule};
pub use sources::{ExternalMetrics, KubeletSettings, PrometheusSettings};
pub use updater::{RateLimit, UpdaterSettings};
pub use values::{Fraction, Interval, Period, ValueError};

use crate::{
    api::{ContainerPolicy, LimitPolicy, LowConfidence, Vpa},
    model::{Name, PerResource, Quantity, Resource, is_dns_label},
};

pub const DEFAULT_NAMESPACE: &str = "plimsoll";
pub const CONFIG_MAP_NAME: &str = "plimsoll-config";
pub const CONFIG_MAP_KEY: &str = "config.yaml";
pub const DEFAULTS: &str = include_str!("../../config/default.yaml");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Settings {
    pub dry_run: bool,
    pub yield_to_upstream: bool,
    pub namespaces: Namespaces,
    pub rules: Vec<Rule>,
    pub recommender: RecommenderSettings,
    pub sizing: SizingSettings,
    pub updater: UpdaterSettings,
    pub nodes: NodeSettings,
    pub metrics: MetricsSettings,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct MetricsSettings {
    pub per_vpa: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Namespaces {
    include: Vec<Name>,
    exclude: Vec<Name>,
}

impl Namespaces {
    pub fn covers(&self, namespace: &Name) -> bool {
        (self.include.is_empty() || self.include.contains(namespace)) && !self.exclude.contains(namespace)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RecommenderSettings {
    pub interval: Interval,
    pub model: Model,
    pub min_history: Period,
    pub checkpoint_interval: Interval,
    pub keep_orphans_for: Period,
    pub writes_per_second: NonZeroU32,
    pub name: Name,
    pub margin_fraction: f64,
    pub memory_window: Interval,
    pub memory_window_count: u32,
    pub oom_bump_up_ratio: f64,
    pub oom_min_bump_up: Quantity,
    pub cpu: EstimateSettings,
    pub memory: EstimateSettings,
    pub integer_cpu: bool,
    pub humanize_memory: bool,
    pub kubelet: KubeletSettings,
    pub prometheus: PrometheusSettings,
    pub external_metrics: ExternalMetrics,
}

impl RecommenderSettings {
    /// How long a removed container's history, or the record of an OOM kill, is kept.
    pub fn retention_seconds(&self) -> i64 {
        self.memory_window.seconds().saturating_mul(self.memory_window_count.into())
    }

    /// Whether throttling, peaks and kills are read from any source.
    pub fn reads_signals(&self) -> bool {
        self.kubelet.enabled || self.prometheus.is_enabled()
    }

    /// The memory, in bytes, that a container is assumed to need after an OOM kill at `bytes`.
    pub fn oom_bump(&self, bytes: i64) -> i64 {
        let by_ratio = (bytes as f64 * self.oom_bump_up_ratio) as i64;
        by_ratio.max(bytes.saturating_add(self.oom_min_bump_up.units())).clamp(0, 100_000_000_000_000)
    }

    /// How far a memory limit stays above the peak, as a fraction of the peak.
    pub fn limit_margin(&self) -> f64 {
        self.margin_fraction.max(0.15)
    }

    /// Clamps an amount to a container's policy. If the policy has no `maxAllowed`, the setting `containerMaximum`
    /// applies instead.
    pub fn bound(&self, policy: &ContainerPolicy, resource: Resource, amount: i64) -> i64 {
        let maximum = resource.amount_down(self.of(resource).container_maximum);
        let applies = maximum > 0 && policy.max(resource).is_none();
        policy.bound(resource, amount).min(if applies { maximum } else { i64::MAX })
    }

    pub fn of(&self, resource: Resource) -> &EstimateSettings {
        match resource {
            Resource::Cpu => &self.cpu,
            Resource::Memory => &self.memory,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct EstimateSettings {
    pub lower_percentile: Fraction,
    pub target_percentile: Fraction,
    pub upper_percentile: Fraction,
    pub pod_minimum: Quantity,
    container_maximum: Quantity,
    pub round_up_to: Quantity,
    pub half_life: Interval,
    pub confidence_interval: Interval,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SizingSettings {
    pub limit_policy: PerResource<LimitPolicy>,
    pub lower_limits_after: Period,
    pub max_cpu_boost: Quantity,
    pub restore: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self::parse("").expect("a test parses the embedded defaults")
    }
}

impl Settings {
    /// Whether plimsoll is the VPA's recommender, and so writes its status and checkpoints.
    pub fn recommends_for(&self, vpa: &Vpa) -> bool {
        vpa.is_served_by(&self.recommender.name) && self.namespaces.covers(&vpa.key.namespace)
    }

    /// Why a VPA's recommendation for a resource is too uncertain to shrink a pod. Always `None` if the
    /// recommendation comes from another recommender.
    pub fn low_confidence(&self, vpa: &Vpa, resource: Resource) -> Option<LowConfidence> {
        vpa.status.low_confidence(resource).filter(|_| self.recommends_for(vpa))
    }

    /// Whether a request that an HPA scales on may follow the VPA's target.
    pub fn is_sized_for_hpa(&self, vpa: &Vpa, resource: Resource) -> bool {
        vpa.status.is_sized_for_hpa(resource) && self.recommends_for(vpa)
    }

    pub fn limit_policy(&self, vpa: &Vpa, resource: Resource) -> LimitPolicy {
        vpa.limit_policy(resource).unwrap_or(self.sizing.limit_policy[resource])
    }

    /// Whether the limit policy lets a limit fall below the written one.
    pub fn lowers_limits(&self, vpa: &Vpa, resource: Resource) -> bool {
        self.limit_policy(vpa, resource) != LimitPolicy::Floor
    }

    /// Checks the rules that the types cannot enforce. Each error has the form `key: problem`.
    fn contradictions(&self) -> Vec<String> {
        let mut problems = Vec::new();
        let mut require = |holds: bool, key: &str, rule: &str| {
            if !holds {
                problems.push(format!("{key}: {rule}"));
            }
        };
        let Self { namespaces, recommender, sizing, updater, nodes, .. } = self;
        require(!recommender.name.is_empty(), "recommender.name", "must not be empty");
        require(
            (0.0..=10.0).contains(&recommender.margin_fraction),
            "recommender.marginFraction",
            "must be from 0 to 10; 0.15 adds 15%",
        );
        require(recommender.memory_window_count >= 1, "recommender.memoryWindowCount", "must be at least 1");
        require(recommender.oom_bump_up_ratio >= 1.0, "recommender.oomBumpUpRatio", "must be at least 1");
        require(
            recommender.oom_min_bump_up >= Quantity::ZERO,
            "recommender.oomMinBumpUp",
            "must not be negative",
        );
        for resource in Resource::ALL {
            let estimate = recommender.of(resource);
            require(
                (estimate.lower_percentile..=estimate.upper_percentile).contains(&estimate.target_percentile),
                &format!("recommender.{resource}.targetPercentile"),
                "must lie between lowerPercentile and upperPercentile",
            );
            for (key, quantity) in [
                ("podMinimum", estimate.pod_minimum),
                ("containerMaximum", estimate.container_maximum),
                ("roundUpTo", estimate.round_up_to),
            ] {
                require(
                    quantity >= Quantity::ZERO,
                    &format!("recommender.{resource}.{key}"),
                    "must not be negative",
                );
            }
        }
        for (key, rule) in recommender.prometheus.contradictions() {
            require(false, &format!("recommender.prometheus.{key}"), rule);
        }
        let ExternalMetrics { enabled, series, .. } = &recommender.external_metrics;
        require(
            !(*enabled && series.cpu.is_empty() && series.memory.is_empty()),
            "recommender.externalMetrics.series",
            "must name a metric for cpu or for memory",
        );
        for (key, list) in [("include", &namespaces.include), ("exclude", &namespaces.exclude)] {
            let rule = "must list names of namespaces, one per item, without wildcards";
            require(list.iter().all(|name| is_dns_label(name)), &format!("namespaces.{key}"), rule);
        }
        for (at, problems) in self.rules.iter().map(Rule::contradictions).enumerate() {
            problems.into_iter().for_each(|(key, rule)| require(false, &format!("rules[{at}].{key}"), rule));
        }
        require(sizing.max_cpu_boost >= Quantity::ZERO, "sizing.maxCpuBoost", "must not be negative");
        for (key, rule) in updater.contradictions() {
            require(false, &format!("updater.{key}"), rule);
        }
        for (key, rule) in nodes.contradictions() {
            require(false, &format!("nodes.{key}"), rule);
        }
        problems
    }
}
