//! Recorded usage, read from Prometheus a bounded piece at a time.

mod client;
mod pod_names;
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

/// The record of one workload.
pub struct WorkloadQueries<'a> {
    client: Client,
    settings: &'a PrometheusSettings,
    pod_names: WorkloadPodNames,
    /// Cut whenever a query proves too large or too slow.
    steps_per_query: i64,
    /// The value of each of `CLUSTER_LABELS` that the series so far have had.
    clusters: BTreeMap<&'static str, Name>,
}

impl<'a> WorkloadQueries<'a> {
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
            Ok(ownership) => pod_names.learn(&ownership),
            // So many pods are a CronJob's or a DaemonSet's, whose names suffice.
            Err(PrometheusError::TooMuch(_) | PrometheusError::TooSlow(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(Self { client, settings, pod_names, steps_per_query: MOST_STEPS, clusters: BTreeMap::new() })
    }

    /// Gives `take` what a container used during a period, each pod's points in order of time.
    pub async fn read(
        &mut self,
        container: &str,
        resource: Resource,
        period: &Range<i64>,
        mut take: impl FnMut(&PastSeries),
    ) -> Result<(), PrometheusError> {
        let (step, candidates) = (self.settings.step.seconds(), self.pod_names.candidates());
        let query = self.query(&candidates, container, resource);
        // Each point looks back over its step. At round times, a cache in front can reuse answers.
        let mut from = (period.start.max(0) + 2 * step - 1) / step * step;
        while from < period.end && !candidates.is_empty() {
            let until = (period.end - 1).min(from + (self.steps_per_query - 1) * step);
            let range =
                [("start", from), ("end", until), ("step", step)].map(|(key, it)| (key, it.to_string()));
            let form: Vec<_> = range.into_iter().chain([("query", query.clone())]).collect();
            match self.client.call::<Matrix>("query_range", &form).await {
                Ok(Matrix { result }) => {
                    let known_labels = self.clusters.len();
                    result.iter().try_for_each(|series| self.check_cluster(&series.metric))?;
                    if self.clusters.len() > known_labels {
                        self.rule_out_other_clusters().await?;
                    }
                    let decoded = result
                        .into_iter()
                        .filter_map(|series| self.decode(series, resource, from..until + 1));
                    tokio::task::block_in_place(|| decoded.for_each(|series| take(&series)));
                    from += self.steps_per_query * step;
                }
                Err(PrometheusError::TooMuch(_)) if until - from >= step => {
                    self.steps_per_query = ((until - from) / step + 1) / 2
                }
                Err(PrometheusError::TooSlow(_)) if (until - from) / step >= FEWEST_SLOW_STEPS => {
                    self.steps_per_query = ((until - from) / step + 1) / 4
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The series so far may all be another cluster's, if only that cluster has run the workload. Every cluster
    /// has pods in `kube-system`. The query selects other clusters alone, so it costs little where there are none.
    async fn rule_out_other_clusters(&mut self) -> Result<(), PrometheusError> {
        let PrometheusSettings { series, labels, matchers, .. } = self.settings;
        let namespaces = quoted(&format!("kube-system|{}", regex::escape(&self.pod_names.namespace)));
        for (label, value) in self.clusters.clone() {
            let others = format!("{label}!=\"\",{label}!={}", quoted(&value));
            let selector =
                format!("{}{{{}=~{namespaces},{others},{matchers}}}", series.memory, labels.namespace);
            let query = format!("count by ({label}) (count_over_time({selector}[1h]))");
            let Matrix { result } = self.client.call("query", &[("query", query)]).await?;
            result.iter().try_for_each(|series| self.check_cluster(&series.metric))?;
        }
        Ok(())
    }

    /// Workloads of one name in several clusters would otherwise pass for one.
    fn check_cluster(&mut self, labels: &Labels) -> Result<(), PrometheusError> {
        for (label, value) in
            CLUSTER_LABELS.into_iter().filter_map(|label| Some((label, labels.value(label)?)))
        {
            let first = self.clusters.entry(label).or_insert_with(|| value.clone());
            if first != value {
                let [first, second] = [&*first, value].map(|value| quoted(&shortened(value)));
                return Err(PrometheusError::SeveralClusters { label, first, second });
            }
        }
        Ok(())
    }

    /// `max` folds restarts of a container, and a kubelet that is scraped twice, into one series.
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
        let (function, window) = match resource {
            Resource::Cpu => ("rate", step.seconds().max(SHORTEST_RATE_WINDOW)),
            Resource::Memory => ("max_over_time", step.seconds()),
        };
        format!("max by ({}, {}) ({function}({selector}[{window}s]))", labels.pod, CLUSTER_LABELS.join(", "))
    }

    fn decode(
        &self,
        Series { metric, values }: Series,
        resource: Resource,
        asked: Range<i64>,
    ) -> Option<PastSeries> {
        let pod = metric.get(&self.settings.labels.pod).filter(|pod| !self.pod_names.disowns(pod))?;
        let per_unit = if resource == Resource::Cpu { 1000.0 } else { 1.0 };
        let points = values.into_iter().filter(|(time, _)| asked.contains(&(*time as i64))).filter_map(
            |(time, value)| {
                let amount =
                    Some(value.parse::<f64>().ok()? * per_unit).filter(|it| (0.0..1e14).contains(it))?;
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

/// A PromQL string. Every escape that JSON writes is one of Go's too.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The labels by which shared stores usually tell clusters, or their tenants, apart.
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
/// Prometheus refuses more than 11,000 points a series.
const MOST_STEPS: i64 = 2880;
/// If a query of fewer times out, a smaller one is unlikely to do better.
const FEWEST_SLOW_STEPS: i64 = 200;
/// A rate needs two scrapes.
const SHORTEST_RATE_WINDOW: i64 = 300;
