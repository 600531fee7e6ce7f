//! A MutatingWebhookConfiguration: plimsoll's own, or a sign that the upstream VPA is installed.

use serde::Deserialize;

use super::{Key, Metadata, Name, Selector};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WireConfiguration")]
pub struct WebhookConfiguration {
    pub key: Key,
    webhooks: Vec<Webhook>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Webhook {
    name: Name,
    pub namespace_selector: Selector,
    pub object_selector: Selector,
    rules: Vec<Rule>,
    match_conditions: Vec<MatchCondition>,
    client_config: ClientConfig,
}

impl WebhookConfiguration {
    /// The name of both plimsoll's mutating and its validating webhook configuration.
    pub const OWN_NAME: &str = "plimsoll";
    /// The name of the webhook that sizes pods.
    pub const POD_WEBHOOK: &str = "pods.plimsoll.dev";

    pub fn pod_webhook(&self) -> Option<&Webhook> {
        self.webhooks.iter().find(|webhook| &*webhook.name == Self::POD_WEBHOOK)
    }

    /// Charts and cloud providers rename the configuration, but not the webhook in it.
    pub fn is_upstream_vpa(&self) -> bool {
        &*self.key.name == "vpa-webhook-config"
            || self.webhooks.iter().any(|webhook| &*webhook.name == "vpa.k8s.io")
    }
}

impl Webhook {
    pub fn is_called_for_new_pods(&self) -> bool {
        let lists = |names: &[Name], wanted: &[&str]| names.iter().any(|name| wanted.contains(&&**name));
        self.rules.iter().any(|rule| {
            lists(&rule.operations, &["CREATE", "*"]) && lists(&rule.resources, &["pods", "*", "*/*"])
        })
    }

    pub fn has_match_conditions(&self) -> bool {
        !self.match_conditions.is_empty()
    }

    /// `None` if the API server calls the webhook at a URL.
    pub fn service_namespace(&self) -> Option<&Name> {
        self.client_config.service.as_ref().map(|service| &service.namespace)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Rule {
    operations: Vec<Name>,
    resources: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct MatchCondition {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct ClientConfig {
    service: Option<Service>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Service {
    namespace: Name,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireConfiguration {
    metadata: Metadata,
    webhooks: Vec<Webhook>,
}

impl From<WireConfiguration> for WebhookConfiguration {
    fn from(WireConfiguration { metadata, webhooks }: WireConfiguration) -> Self {
        Self { key: metadata.key(), webhooks }
    }
}
