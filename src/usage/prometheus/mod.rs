//! Reads usage history from Prometheus, in queries of bounded size.

mod client;
pub mod costs;
mod pod_names;
pub mod signals;
pub mod traces;

use std::{collections::BTreeMap, ops::Range};

use jiff::Timestamp;
use serde::Deserialize;

use self::client::Client;
pub use self::{client::PrometheusError, pod_names::WorkloadPodNames};
use crate::{
    config::PrometheusSettings,
    model::{Labels, Name, PastSeries, Resource, shortened},
};

/// Queries the usage history of one workload.
pub struct WorkloadQueries<'a> {
    client: Client,
    settings: &'a PrometheusSettings,
    pod_names: WorkloadPodNames,
    /// Reduced whenever a query turns out too large or too slow.
    steps_per_query: i64,
    /// For each of `CLUSTER_LABELS` seen so far, the value that all the series have had.
    clusters: BTreeMap<&'static str, Name>,
}

impl<'a> WorkloadQueries<'a> {
    /// Creates a client, and asks kube-state-metrics' series which past pods belonged to the workload.
    pub async fn open(
        settings: &'a PrometheusSettings,
        mut pod_names: WorkloadPodNames,
        now: Timestamp,
    ) -> Result<Self, PrometheusError> {
        let client = tokio::task::block_in_place(|| Client::new(settings))?;
        let mut form: Vec<_> = pod_names.ownership_series().map(|series| ("match[]", series)).collect();
        form.push(("start", (now.as_second() - settings.length.0.as_secs()).max(0).to_string()));
        form.push(("end", now.as_second().to_string()));
        match client.call::<Vec<Labels>>("series", &form).await {
            Ok(ownership) => pod_names.learn_owners(&ownership),
            // Only a CronJob or a DaemonSet has this many pods, and their pods can be recognised by name alone.
            Err(PrometheusError::TooLarge(_) | PrometheusError::TooSlow(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(Self { client, settings, pod_names, steps_per_query: MAX_STEPS, clusters: BTreeMap::new() })
    }

    /// Calls `take` with a container's usage during `period`, which is in Unix seconds. Each pod's points arrive in
    /// order of time, possibly over several calls.
    pub async fn read(
        &mut self,
        container: &str,
        resource: Resource,
        period: &Range<i64>,
        mut take: impl FnMut(&PastSeries),
    ) -> Result<(), PrometheusError> {
        let (step, candidate_pattern) = (self.settings.step.seconds(), self.pod_names.candidate_pattern());
        let query = self.query(&candidate_pattern, container, resource);
        // Each point covers the step before it, so the first point is a full step into the period. Points are
        // aligned to multiples of the step, so that a caching query frontend can reuse its results.
        let mut from = (period.start.max(0) + 2 * step - 1) / step * step;
        while from < period.end && !candidate_pattern.is_empty() {
            let until = (period.end - 1).min(from + (self.steps_per_query - 1) * step);
            let range = [("start", from), ("end", until), ("step", step)]
                .map(|(key, value)| (key, value.to_string()));
            let form: Vec<_> = range.into_iter().chain([("query", query.clone())]).collect();
            match self.client.call::<Matrix>("query_range", &form).await {
                Ok(Matrix { result }) => {
                    let known_labels = self.clusters.len();
                    result.iter().try_for_each(|series| check_cluster(&mut self.clusters, &series.metric))?;
                    if self.clusters.len() > known_labels {
                        self.rule_out_other_clusters().await?;
                    }
                    let decoded = result
                        .into_iter()
                        .filter_map(|series| self.decode(series, resource, from..until + 1));
                    tokio::task::block_in_place(|| decoded.for_each(|series| take(&series)));
                    from += self.steps_per_query * step;
                }
                Err(PrometheusError::TooLarge(_)) if until - from >= step => {
                    self.steps_per_query = ((until - from) / step + 1) / 2
                }
                Err(PrometheusError::TooSlow(_))
                    if (until - from) / step >= MIN_STEPS_TO_SPLIT_ON_TIMEOUT =>
                {
                    self.steps_per_query = ((until - from) / step + 1) / 4
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fails if this Prometheus also holds another cluster's series. The series seen so far could all be from the
    /// wrong cluster, if only that cluster has run the workload. So this looks at `kube-system` too, where every
    /// cluster has pods. The query selects only other clusters, so it is cheap when there are none.
    async fn rule_out_other_clusters(&mut self) -> Result<(), PrometheusError> {
        let PrometheusSettings { series, labels, matchers, .. } = self.settings;
        let namespaces = quoted(&format!("kube-system|{}", regex::escape(&self.pod_names.namespace)));
        for (label, value) in self.clusters.clone() {
            let others = format!("{label}!=\"\",{label}!={}", quoted(&value));
            let selector =
                format!("{}{{{}=~{namespaces},{others},{matchers}}}", series.memory, labels.namespace);
            let query = format!("count by ({label}) (count_over_time({selector}[1h]))");
            let Matrix { result } = self.client.call("query", &[("query", query)]).await?;
            result.iter().try_for_each(|series| check_cluster(&mut self.clusters, &series.metric))?;
        }
        Ok(())
    }

    /// Builds the PromQL query. `max` merges a container's restarts, and duplicate scrapes of a kubelet, into one
    /// series.
    ///
    /// `rate` spreads a container's CPU over the whole window, even if the container ran for a part of it, so a job
    /// of one minute would seem to use a fifth of what it does. `deriv` covers only the time that has samples, but is
    /// too low across a reset of the counter. So the higher of the two counts. The added label keeps `or` from
    /// dropping one of them.
    fn query(&self, pods: &str, container: &str, resource: Resource) -> String {
        let PrometheusSettings { series, labels, matchers, step, .. } = self.settings;
        let selector = format!(
            "{}{{{}={},{}=~{},{}={},{matchers}}}",
            series[resource],
            labels.namespace,
            quoted(&self.pod_names.namespace),
            labels.pod,
            quoted(pods),
            labels.container,
            quoted(container),
        );
        let usage = match resource {
            Resource::Cpu => {
                let range = format!("{selector}[{}s]", step.seconds().max(MIN_RATE_WINDOW_SECONDS));
                format!(
                    r#"rate({range}) or label_replace(deriv({range}), "plimsoll_function", "deriv", "", "")"#
                )
            }
            Resource::Memory => format!("max_over_time({selector}[{}s])", step.seconds()),
        };
        format!("max by ({}, {}) ({usage})", labels.pod, CLUSTER_LABELS.join(", "))
    }

    fn decode(
        &self,
        Series { metric, values }: Series,
        resource: Resource,
        requested: Range<i64>,
    ) -> Option<PastSeries> {
        let pod = metric.get(&self.settings.labels.pod).filter(|pod| !self.pod_names.excludes(pod))?;
        let per_unit = if resource == Resource::Cpu { 1000.0 } else { 1.0 };
        let points = values.into_iter().filter(|(time, _)| requested.contains(&(*time as i64))).filter_map(
            |(time, value)| {
                let amount = Some(value.parse::<f64>().ok()? * per_unit)
                    .filter(|amount| (0.0..1e14).contains(amount))?;
                Some((Timestamp::from_second(time as i64).ok()?, amount.round() as i64))
            },
        );
        Some(PastSeries { pod: pod.into(), points: points.collect() })
    }
}

#[derive(Deserialize)]
struct Matrix {
    result: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    metric: Labels,
    #[serde(default)]
    values: Vec<(f64, String)>,
}

/// Fails if a series is from a different cluster than the earlier ones. Otherwise, workloads with the same name
/// in several clusters would be mixed together.
fn check_cluster(
    clusters: &mut BTreeMap<&'static str, Name>,
    labels: &Labels,
) -> Result<(), PrometheusError> {
    for (label, value) in CLUSTER_LABELS.into_iter().filter_map(|label| Some((label, labels.value(label)?))) {
        let first = clusters.entry(label).or_insert_with(|| value.clone());
        if first != value {
            let [first, second] = [&*first, value].map(|value| quoted(&shortened(value)));
            return Err(PrometheusError::SeveralClusters { label, first, second });
        }
    }
    Ok(())
}

/// Quotes text as a PromQL string. PromQL uses Go's escapes, which include every escape that JSON writes.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The labels that multi-cluster Prometheus setups commonly use to tell clusters or tenants apart.
const CLUSTER_LABELS: [&str; 9] = [
    "cluster",
    "cluster_name",
    "cluster_id",
    "clusterID",
    "k8s_cluster",
    "k8s_cluster_name",
    "kubernetes_cluster",
    "__tenant_id__",
    "vm_account_id",
];
/// Prometheus refuses a query with more than 11,000 points per series.
const MAX_STEPS: i64 = 2880;
/// If a query with fewer steps than this times out, a smaller query is unlikely to do better.
const MIN_STEPS_TO_SPLIT_ON_TIMEOUT: i64 = 200;
/// The window of a rate must contain at least two scrapes.
const MIN_RATE_WINDOW_SECONDS: i64 = 300;
