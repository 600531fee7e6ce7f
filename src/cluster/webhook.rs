//! Whether the API server will call plimsoll's webhook for a new pod.

use std::fmt;

use super::Cluster;
use crate::model::{Key, Name, Pod, WebhookConfiguration};

#[derive(Clone, Debug, PartialEq)]
pub enum WebhookFault {
    /// The leader's probe of the webhook failed, for this reason.
    ProbeFailed(Name),
    /// This field of the webhook's configuration excludes the pod.
    NotSelected(&'static str),
    /// The webhook has `matchConditions`, and no replica shows that the pod would meet them.
    UntestedConditions,
}

impl Cluster {
    /// The namespace of the Service that plimsoll's webhook is registered with.
    pub fn webhook_namespace(&self) -> Option<&Name> {
        self.own_webhooks()?.pod_webhook()?.service_namespace()
    }

    /// Whether the registered webhook's selectors or rules exclude a pod like this one. An operator may have
    /// narrowed them, and AKS does so itself. A missing configuration is not reported here, because it fails the
    /// probe.
    pub fn webhook_skips(&self, pod: &Pod) -> Option<WebhookFault> {
        let Some(webhook) = self.own_webhooks()?.pod_webhook() else {
            return Some(WebhookFault::NotSelected("webhooks"));
        };
        let namespace_labels = self.namespace_labels(&pod.key.namespace);
        let field = if !webhook.is_called_for_new_pods() {
            "rules"
        } else if namespace_labels.is_some_and(|labels| !webhook.namespace_selector.matches(labels)) {
            "namespaceSelector"
        } else if !webhook.object_selector.matches(&pod.labels) {
            "objectSelector"
        } else {
            return None;
        };
        Some(WebhookFault::NotSelected(field))
    }

    /// Whether the webhook's `matchConditions` might exclude the pod. plimsoll cannot evaluate them, so the only
    /// proof that they are met is a replica that has passed through the webhook.
    pub fn webhook_may_skip(&self, pod: &Pod) -> Option<WebhookFault> {
        self.own_webhooks()?.pod_webhook().filter(|webhook| webhook.has_match_conditions())?;
        let annotations = [Pod::SEEN_AT_ADMISSION, Pod::SIZED_AT_ADMISSION];
        let was_seen_by_webhook = self
            .replicas_of(pod)
            .any(|replica| annotations.iter().any(|key| replica.annotations.get(key).is_some()));
        (!was_seen_by_webhook).then_some(WebhookFault::UntestedConditions)
    }

    /// Why a new pod like this one would not be sized. Only the leader knows the probe's result.
    pub fn webhook_fault(&self, pod: &Pod) -> Option<WebhookFault> {
        self.webhook_skips(pod).or_else(|| self.probe_failure.clone().map(WebhookFault::ProbeFailed))
    }

    pub fn probe_failure(&self) -> Option<&Name> {
        self.probe_failure.as_ref()
    }

    pub fn set_probe_failure(&mut self, cause: Option<Name>) {
        if self.probe_failure != cause {
            self.probe_failure = cause;
            self.vpas.keys().for_each(|vpa| self.dirty_vpas.note(vpa.clone()));
        }
    }

    fn own_webhooks(&self) -> Option<&WebhookConfiguration> {
        let key = Key::new(Name::default(), WebhookConfiguration::OWN_NAME);
        self.plain.webhook_configurations.get(&key).map(|configuration| &**configuration)
    }
}

impl WebhookFault {
    pub fn label(&self) -> &'static str {
        match self {
            Self::ProbeFailed(_) => "ProbeFailed",
            Self::NotSelected(_) | Self::UntestedConditions => "NotSelected",
        }
    }
}

impl fmt::Display for WebhookFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ProbeFailed(cause) => f.write_str(cause),
            Self::UntestedConditions => f.write_str(
                "plimsoll's webhook has matchConditions, and no pod of this workload has been seen to meet them; \
                 restart one pod to test them",
            ),
            Self::NotSelected(field) => write!(
                f,
                "the API server does not call plimsoll's webhook for these pods; see its {field} in the \
                 MutatingWebhookConfiguration {}",
                WebhookConfiguration::OWN_NAME
            ),
        }
    }
}
