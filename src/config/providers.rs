//! Settings for where node groups come from.

use serde::Deserialize;

use super::Interval;
use crate::model::{Labels, Name, is_dns_label};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterApiSettings {
    pub enabled: bool,
    pub kubeconfig: String,
    pub discovery: Vec<Discovery>,
}

/// A filter for Cluster API groups. A field that is left out matches every group.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Discovery {
    pub namespace: Option<Name>,
    pub cluster_name: Option<Name>,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwsSettings {
    pub enabled: bool,
    pub region: String,
    pub groups: Vec<NamedGroup>,
    /// Each is `key` or `key=value`.
    pub tags: Vec<String>,
    pub prices: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a group, such as {name: workers}")]
pub struct NamedGroup {
    pub name: String,
    pub min: Option<u32>,
    pub max: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct GrpcSettings {
    pub enabled: bool,
    pub address: String,
    pub cert_file: String,
    pub key_file: String,
    pub ca_file: String,
    pub plaintext: bool,
    pub timeout: Interval,
}

/// The result of one check of the settings.
pub(super) struct Rule {
    pub holds: bool,
    /// The setting's path under `nodes`.
    pub key: &'static str,
    /// The error to show if the rule does not hold.
    pub message: &'static str,
}

impl Rule {
    fn new(holds: bool, key: &'static str, message: &'static str) -> Self {
        Self { holds, key, message }
    }
}

impl ClusterApiSettings {
    /// The namespace that all the filters name, if they name the same one. plimsoll then needs no permission to
    /// read other namespaces.
    pub fn only_namespace(&self) -> Option<&Name> {
        let first = self.discovery.first()?.namespace.as_ref();
        first.filter(|_| self.discovery.iter().all(|filter| filter.namespace.as_ref() == first))
    }

    pub(super) fn rules(&self) -> Vec<Rule> {
        let mut namespaces = self.discovery.iter().flat_map(|filter| &filter.namespace);
        let are_names = namespaces.all(|name| is_dns_label(name));
        vec![Rule::new(are_names, "clusterApi.discovery[].namespace", "must be the name of a namespace")]
    }
}

impl AwsSettings {
    /// The key and value of each tag. The value is `None` if any value matches.
    pub fn required_tags(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.tags.iter().map(|tag| match tag.split_once('=') {
            Some((key, value)) => (key.trim(), Some(value.trim()).filter(|value| !value.is_empty())),
            None => (tag.trim(), None),
        })
    }

    pub(super) fn rules(&self) -> Vec<Rule> {
        let Self { enabled, region, groups, tags, .. } = self;
        let is_new = |at: usize| groups[..at].iter().all(|earlier| earlier.name != groups[at].name);
        vec![
            Rule::new(
                !(*enabled && groups.is_empty() && tags.is_empty()),
                "aws.enabled",
                "needs nodes.aws.groups or nodes.aws.tags, to say which Auto Scaling groups are this cluster's",
            ),
            Rule::new(
                region.is_empty() || is_dns_label(region),
                "aws.region",
                "must be a region such as eu-west-1",
            ),
            Rule::new(
                groups.iter().all(|group| !group.name.trim().is_empty()) && (0..groups.len()).all(is_new),
                "aws.groups[].name",
                "must name each group once",
            ),
            Rule::new(
                groups.iter().all(|group| group.max.is_none() || group.min <= group.max),
                "aws.groups[].max",
                "must not be below min",
            ),
            Rule::new(
                self.required_tags().all(|(key, _)| !(key.is_empty() || key.starts_with("asg:")))
                    && tags.iter().all(|tag| !tag.contains(',')),
                "aws.tags",
                "must list tags, one per item, as key or key=value",
            ),
        ]
    }
}

impl GrpcSettings {
    pub(super) fn rules(&self) -> Vec<Rule> {
        let Self { enabled, address, cert_file, key_file, ca_file, .. } = self;
        let is_host = |host: &str| {
            !host.is_empty() && host.chars().all(|it| it.is_ascii_alphanumeric() || "-._:[]".contains(it))
        };
        let is_address =
            address.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok());
        vec![
            Rule::new(
                is_address || (address.is_empty() && !enabled),
                "externalGrpc.address",
                "must be a host and a port, such as provider.kube-system:8086",
            ),
            Rule::new(
                ca_file.is_empty() || !self.plaintext,
                "externalGrpc.plaintext",
                "cannot be used together with caFile",
            ),
            Rule::new(
                cert_file.is_empty() == key_file.is_empty(),
                "externalGrpc.keyFile",
                "must be set together with certFile, or not at all",
            ),
            Rule::new(
                cert_file.is_empty() || !ca_file.is_empty(),
                "externalGrpc.caFile",
                "must be given with certFile, because no other certificate authority is trusted",
            ),
        ]
    }
}
