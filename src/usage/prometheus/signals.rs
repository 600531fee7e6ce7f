//! Reads cAdvisor's series from Prometheus, where the kubelets cannot be read.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Client, Matrix, PrometheusError, quoted};
use crate::{
    config::PrometheusSettings,
    model::{CgroupReading, CgroupReadings, Key, Series, SeriesLabels, joined},
};

pub struct SignalQueries<'a> {
    client: Client,
    settings: &'a PrometheusSettings,
}

impl<'a> SignalQueries<'a> {
    pub fn open(settings: &'a PrometheusSettings) -> Result<Self, PrometheusError> {
        Ok(Self { client: tokio::task::block_in_place(|| Client::new(settings))?, settings })
    }

    /// The latest values of the containers of these pods. The query asks for a range, because only then does each value
    /// come with the time at which it was measured.
    pub async fn read(&self, pods: &[Key]) -> Result<Vec<CgroupReading>, PrometheusError> {
        let PrometheusSettings { labels, matchers, .. } = self.settings;
        let any_of = |names: BTreeSet<&str>| quoted(&joined(names.into_iter().map(regex::escape), "|"));
        let query = format!(
            "{{__name__=~{},{}=~{},{}=~{},{}!=\"\",failure_type!=\"pgmajfault\",scope!=\"hierarchy\",{matchers}}}[2m]",
            any_of(Series::NAMES.iter().map(|(_, name)| *name).collect()),
            labels.namespace,
            any_of(pods.iter().map(|pod| &*pod.namespace).collect()),
            labels.pod,
            any_of(pods.iter().map(|pod| &*pod.name).collect()),
            labels.container,
        );
        let Matrix { result } = self.client.call("query", &[("query", query)]).await?;
        let mut readings = CgroupReadings::default();
        for found in &result {
            let label = |name: &str| found.metric.get(name).unwrap_or_default();
            let series_labels = SeriesLabels {
                namespace: label(&labels.namespace),
                pod: label(&labels.pod),
                container: label(&labels.container),
                id: label("id"),
                cpu: label("cpu"),
                failure_type: label("failure_type"),
                scope: label("scope"),
            };
            if let Some(series) = Series::named(label("__name__").as_bytes())
                && let Some((time, value)) = found.values.last()
                && let (Ok(at), Ok(value)) =
                    (Timestamp::from_millisecond((time * 1000.0) as i64), value.parse())
            {
                readings.add(series, &series_labels, value, at);
            }
        }
        readings
            .finish()
            .map_err(|_| PrometheusError::Failed("it has no recent series of the node's pods".into()))
    }
}
