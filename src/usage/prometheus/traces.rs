//! Finds every container that Prometheus has usage for, and reads each as a trace for `plimsoll backtest`.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use regex::escape;

use super::{Client, MAX_STEPS, Matrix, PrometheusError, WorkloadPodNames, WorkloadQueries, quoted};
use crate::{
    config::PrometheusSettings,
    model::{Name, PastSeries, PerResource, Resource, TracePoint, joined},
};

/// One container of one workload.
pub struct RecordedContainer {
    /// `NAMESPACE_WORKLOAD_CONTAINER`.
    pub name: String,
    pod_names: WorkloadPodNames,
    container: Name,
}

/// Finds the containers that ran during `period`, which is in Unix seconds. Empty `namespaces` means all
/// namespaces.
pub async fn find(
    settings: &PrometheusSettings,
    namespaces: &[Name],
    period: &Range<i64>,
) -> Result<Vec<RecordedContainer>, PrometheusError> {
    let PrometheusSettings { series, labels, matchers, .. } = settings;
    let (namespace, pod, container) = (&labels.namespace, &labels.pod, &labels.container);
    let wanted = if namespaces.is_empty() {
        ".+".into()
    } else {
        joined(namespaces.iter().map(|name| escape(name)), "|")
    };
    let selector =
        format!("{}{{{namespace}=~{},{container}!~\"|POD\",{matchers}}}", series.memory, quoted(&wanted));
    let length = period.end - period.start;
    let query =
        format!("count by ({namespace}, {pod}, {container}) (count_over_time({selector}[{length}s]))");
    let client = tokio::task::block_in_place(|| Client::new(settings))?;
    let found =
        match client.call::<Matrix>("query", &[("query", query), ("time", period.end.to_string())]).await {
            Ok(Matrix { result }) => result,
            Err(PrometheusError::TooLarge(cause) | PrometheusError::TooSlow(cause)) => {
                return Err(PrometheusError::TooManyContainers(cause));
            }
            Err(error) => return Err(error),
        };
    let mut pods = BTreeMap::<_, BTreeSet<Name>>::new();
    for labels in found.iter().map(|series| &series.metric) {
        if let [Some(namespace), Some(pod), Some(container)] =
            [namespace, pod, container].map(|label| labels.value(label))
        {
            pods.entry((namespace, container)).or_default().insert(pod.clone());
        }
    }
    let recorded = pods.into_iter().flat_map(|((namespace, container), pods)| {
        WorkloadPodNames::by_name(namespace, &pods).into_iter().map(move |(workload, pod_names)| {
            // The name is used as a file name, and a label value may contain any character.
            let name = format!("{namespace}_{workload}_{container}");
            let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && !"-_.".contains(it), "-");
            RecordedContainer { name, pod_names, container: container.clone() }
        })
    });
    Ok(recorded.collect())
}

impl RecordedContainer {
    /// Returns, for each step, the highest usage among the workload's pods. Steps that lack CPU or memory are left
    /// out.
    pub async fn read(
        &self,
        settings: &PrometheusSettings,
        period: &Range<i64>,
    ) -> Result<Vec<TracePoint>, PrometheusError> {
        let client = tokio::task::block_in_place(|| Client::new(settings))?;
        let mut queries = WorkloadQueries {
            client,
            settings,
            pod_names: self.pod_names.clone(),
            steps_per_query: MAX_STEPS,
            clusters: BTreeMap::new(),
        };
        let mut steps = BTreeMap::<_, PerResource<Option<i64>>>::new();
        for resource in Resource::ALL {
            let take = |series: &PastSeries| {
                for (time, amount) in &series.points {
                    let highest = &mut steps.entry(*time).or_default()[resource];
                    *highest = Some(*amount).max(*highest);
                }
            };
            queries.read(&self.container, resource, period, take).await?;
        }
        let complete = steps.into_iter().filter_map(|(time, usage)| {
            Some(TracePoint { time, usage: PerResource { cpu: usage.cpu?, memory: usage.memory? } })
        });
        Ok(complete.collect())
    }
}
