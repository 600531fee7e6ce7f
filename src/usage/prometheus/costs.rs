//! Reads the daemon's own series of costs back from Prometheus.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{CLUSTER_LABELS, Client, Matrix, PrometheusError, check_cluster};
use crate::{
    config::PrometheusSettings,
    model::{Labels, Name},
};

/// Times are Unix seconds.
pub struct RecordedCosts {
    /// The first and the last time at which the cluster's cost is known.
    pub first: i64,
    pub last: i64,
    /// For how long it is known. That is less than the whole time if plimsoll or Prometheus was down.
    pub seconds: i64,
    /// The length of the windows at the start and at the end, over which the means are taken.
    pub window: i64,
    pub cluster: Recorded,
    pub is_estimate: bool,
    /// By namespace, kind and name.
    pub workloads: BTreeMap<[Name; 3], Recorded>,
    pub actions: Actions,
}

/// What the daemon did between the first and the last time, in the whole cluster.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Actions {
    pub pods_resized: usize,
    pub pods_evicted: usize,
    pub nodes_added: usize,
    pub nodes_removed: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Recorded {
    pub total: f64,
    /// At the start and at the end.
    pub hourly: [f64; 2],
    /// Nodes or pods, at the start and at the end.
    pub count: [f64; 2],
}

#[derive(Deserialize)]
struct Vector {
    result: Vec<Sample>,
}

#[derive(Deserialize)]
struct Sample {
    metric: Labels,
    value: (f64, String),
}

struct Queries<'a> {
    client: Client,
    matchers: &'a str,
    step: i64,
    /// The times at which the cluster's cost is known.
    times: Vec<i64>,
}

/// `None` if Prometheus has no cost for that period.
pub async fn read(
    settings: &PrometheusSettings,
    from: i64,
    until: i64,
) -> Result<Option<RecordedCosts>, PrometheusError> {
    let client = tokio::task::block_in_place(|| Client::new(settings))?;
    let mut queries = Queries { client, matchers: &settings.matchers, step: 1, times: Vec::new() };
    // The series may cover only a small part of the period, so first find that part.
    let step = step_for(until - from);
    let recent =
        format!("max_over_time(plimsoll_cluster_hourly_cost{{{}}}[{}s])", settings.matchers, step + 1);
    let known = queries.times_with_a_value(&recent, from + step, until + step, step).await?;
    let Some((first, last)) = known.first().zip(known.last()) else { return Ok(None) };
    queries.find_times((first - step).max(from), (last + step).min(until)).await?;
    let Some((&first, &last)) = queries.times.first().zip(queries.times.last()) else { return Ok(None) };
    let window = (((last - first) / 4).min(DAY) / queries.step + 1) * queries.step;
    let cluster = queries.recorded("plimsoll_cluster_hourly_cost", "plimsoll_cluster_nodes", window).await?;
    let estimated = queries.sums("plimsoll_cluster_estimated_hourly_cost", first, last).await?;
    Ok(Some(RecordedCosts {
        first,
        last,
        seconds: queries.times.len() as i64 * queries.step,
        window,
        cluster: cluster.into_values().next().unwrap_or_default(),
        is_estimate: estimated.into_values().any(|sum| sum > 0.0),
        workloads: queries
            .recorded("plimsoll_workload_hourly_cost", "plimsoll_workload_pods", window)
            .await?,
        actions: Actions {
            pods_resized: queries
                .increase("plimsoll_resizes_total", r#"result="resized","#, first, last)
                .await?,
            pods_evicted: queries
                .increase("plimsoll_evictions_total", r#"result="evicted","#, first, last)
                .await?,
            nodes_added: queries.increase("plimsoll_nodes_added_total", "", first, last).await?,
            nodes_removed: queries.increase("plimsoll_nodes_removed_total", "", first, last).await?,
        },
    }))
}

impl Queries<'_> {
    /// A subquery is evaluated at multiples of its step, so these times are such multiples too.
    async fn find_times(&mut self, from: i64, until: i64) -> Result<(), PrometheusError> {
        self.step = step_for(until - from);
        let start = ((from + self.step - 1) / self.step * self.step).min(until);
        let series = format!("plimsoll_cluster_hourly_cost{{{}}}", self.matchers);
        self.times = self.times_with_a_value(&series, start, until, self.step).await?;
        Ok(())
    }

    /// In ascending order. Fails if the series are of several clusters.
    async fn times_with_a_value(
        &self,
        series: &str,
        start: i64,
        end: i64,
        step: i64,
    ) -> Result<Vec<i64>, PrometheusError> {
        let query = format!("max by ({}) ({series})", CLUSTER_LABELS.join(", "));
        let (Matrix { result }, mut clusters) = (self.range(query, start, end, step).await?, BTreeMap::new());
        result.iter().try_for_each(|series| check_cluster(&mut clusters, &series.metric))?;
        let times = result.iter().flat_map(|series| &series.values).map(|(time, _)| *time as i64);
        Ok(BTreeSet::from_iter(times.filter(|time| (start..=end).contains(time))).into_iter().collect())
    }

    async fn range(&self, query: String, start: i64, end: i64, step: i64) -> Result<Matrix, PrometheusError> {
        let range =
            [("start", start), ("end", end), ("step", step)].map(|(key, value)| (key, value.to_string()));
        self.client.call("query_range", &Vec::from_iter(range.into_iter().chain([("query", query)]))).await
    }

    /// By how much a counter rose, over all replicas. PromQL's `increase` would miss the first increment, at which the
    /// daemon's counters appear. What a counter has at `from` is from before the period.
    async fn increase(
        &self,
        counter: &str,
        filter: &str,
        from: i64,
        until: i64,
    ) -> Result<usize, PrometheusError> {
        let latest =
            format!("max_over_time({counter}{{{filter}{}}}[{}s])", self.matchers, self.step.max(LOOKBACK));
        let query = format!("max by (instance, pod) (sum without (result, reason, group) ({latest}))");
        let mut total = 0.0;
        for series in self.range(query, from, until, self.step).await?.result {
            let mut earlier = 0.0;
            for (time, value) in series.values.iter().filter_map(|(time, text)| Some((*time, finite(text)?)))
            {
                if time as i64 > from {
                    total += if value < earlier { value } else { value - earlier };
                }
                earlier = value;
            }
        }
        Ok(total as usize)
    }

    async fn recorded(
        &self,
        cost: &str,
        count: &str,
        window: i64,
    ) -> Result<BTreeMap<[Name; 3], Recorded>, PrometheusError> {
        let (mut all, first, last) =
            (BTreeMap::<_, Recorded>::new(), self.times[0], self.times[self.times.len() - 1]);
        for (key, sum) in self.sums(cost, first, last).await? {
            all.entry(key).or_default().total = sum * self.step as f64 / 3600.0;
        }
        for (end, (from, until)) in
            [(first, first + window - self.step), (last - window + self.step, last)].into_iter().enumerate()
        {
            // A workload that is absent for a part of the window costs nothing in that part.
            let points = self.times.iter().filter(|time| (from..=until).contains(time)).count().max(1) as f64;
            for (key, sum) in self.sums(cost, from, until).await? {
                all.entry(key).or_default().hourly[end] = sum / points;
            }
            for (key, sum) in self.sums(count, from, until).await? {
                all.entry(key).or_default().count[end] = sum / points;
            }
        }
        Ok(all)
    }

    /// By workload, the sum of a series at the steps from `from` to `until`, both included. `max` merges the series of
    /// two leaders. The range begins between two steps, since Prometheus 2 and 3 differ on whether it includes its start.
    async fn sums(
        &self,
        series: &str,
        from: i64,
        until: i64,
    ) -> Result<BTreeMap<[Name; 3], f64>, PrometheusError> {
        let (labels, matchers, step) = (WORKLOAD_LABELS.join(", "), self.matchers, self.step);
        let query = format!(
            "sum_over_time((max by ({labels}) ({series}{{{matchers}}}))[{}ms:{step}s])",
            (until - from) * 1000 + 500
        );
        let Vector { result } =
            self.client.call("query", &[("query", query), ("time", until.to_string())]).await?;
        let decode = |Sample { metric, value: (_, text) }| {
            let key = WORKLOAD_LABELS.map(|label| metric.value(label).cloned().unwrap_or_default());
            Some((key, finite(&text)?))
        };
        Ok(result.into_iter().filter_map(decode).collect())
    }
}

fn finite(text: &str) -> Option<f64> {
    text.parse::<f64>().ok().filter(|number| number.is_finite())
}

/// An odd step keeps the samples from always hitting, or always missing, a job that runs every hour.
fn step_for(seconds: i64) -> i64 {
    (seconds / POINTS) | 1
}

const WORKLOAD_LABELS: [&str; 3] = ["workload_namespace", "workload_kind", "workload_name"];
const POINTS: i64 = 1009;
const DAY: i64 = 86_400;
/// As in Prometheus, a sample counts for this many seconds.
const LOOKBACK: i64 = 300;
