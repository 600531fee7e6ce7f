//! Settings for where usage comes from.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Interval, Period};
use crate::model::{Name, PerResource};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PrometheusSettings {
    pub url: String,
    pub length: Period,
    pub step: Interval,
    pub timeout: Interval,
    pub series: PerResource<String>,
    pub matchers: String,
    pub labels: SeriesLabels,
    pub bearer_token_file: String,
    pub username: String,
    pub password_file: String,
    pub ca_file: String,
    pub insecure_skip_verify: bool,
    pub tenant: String,
    pub tenant_header: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeriesLabels {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ExternalMetrics {
    pub enabled: bool,
    pub series: PerResource<Name>,
    pub container_label: Name,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct KubeletSettings {
    pub enabled: bool,
    pub ca_file: String,
    pub insecure_skip_verify: bool,
}

impl PrometheusSettings {
    pub fn is_enabled(&self) -> bool {
        !self.url.is_empty()
    }

    /// The error message of each rule that is broken, by the setting's key.
    pub fn contradictions(&self) -> BTreeMap<&'static str, &'static str> {
        let is_made_of = |text: &str, others: &str| {
            !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || others.contains(it))
        };
        let is_name = |text: &str, others| is_made_of(text, others) && !text.starts_with(char::is_numeric);
        let address = self.url.strip_prefix("http://").or(self.url.strip_prefix("https://"));
        let is_base_url = address
            .is_some_and(|address| is_made_of(address, "-._~:/[]%") && !address.starts_with(['/', ':']));
        let (metric, label) =
            ("must be a metric's name; put selectors under matchers", "must be a label's name");
        let rules = [
            (
                "url",
                is_base_url || !self.is_enabled(),
                "must be a URL such as http://prometheus-k8s.monitoring:9090, with no query and no password in it",
            ),
            (
                "length",
                self.length.0.as_secs() / self.step.seconds() <= MOST_STEPS,
                "must be at most a million steps",
            ),
            ("series.cpu", is_name(&self.series.cpu, "_:"), metric),
            ("series.memory", is_name(&self.series.memory, "_:"), metric),
            ("matchers", !self.matchers.trim_start().starts_with('{'), "must be written without braces"),
            ("labels.namespace", is_name(&self.labels.namespace, "_"), label),
            ("labels.pod", is_name(&self.labels.pod, "_"), label),
            ("labels.container", is_name(&self.labels.container, "_"), label),
            (
                "username",
                self.username.is_empty() || self.bearer_token_file.is_empty(),
                "cannot be used together with bearerTokenFile",
            ),
            ("passwordFile", self.password_file.is_empty() || !self.username.is_empty(), "needs a username"),
            (
                "tenant",
                self.tenant.chars().all(|it| it.is_ascii_graphic()),
                "must be printable ASCII without spaces",
            ),
            ("tenantHeader", is_made_of(&self.tenant_header, "-_"), "must be a header's name"),
        ];
        rules.into_iter().filter(|(_, holds, _)| !holds).map(|(key, _, rule)| (key, rule)).collect()
    }
}

const MOST_STEPS: i64 = 1_000_000;
