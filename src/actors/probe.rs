//! Tests that the API server can reach the webhook. The test runs periodically, and again before evictions.

use std::time::Duration;

use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{ActorContext, LeaderContext, webhook::PROBE_LABEL};
use crate::{feed::ApiError, state::State};

/// Why the API server would not call the webhook.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum WebhookError {
    #[error("the webhook is not registered yet")]
    NotRegisteredYet,
    #[error(
        "the {kind} plimsoll does not exist, so no pod is sized or evicted. \
         Run `kubectl apply -k manifests`, or from outside the cluster pass --webhook-url"
    )]
    ConfigurationMissing { kind: String },
    #[error("cannot register the {kind} plimsoll: {failure}")]
    CannotRegister { kind: String, failure: ApiError },
    #[error(
        "a dry run shows that the API server does not reach plimsoll's webhook; check the \
         MutatingWebhookConfiguration plimsoll, its Service, and any firewall before the webhook's port"
    )]
    NotReached,
    #[error("the dry run that tests the webhook failed: {0}")]
    ProbeFailed(ApiError),
}

/// Whether the webhook is registered.
pub type RegistrationStatus = watch::Receiver<Result<(), WebhookError>>;

/// Probes periodically. A failure shows in a gauge at once, and in a condition on the VPAs once it has lasted for
/// `REPORT_FAILURE_AFTER`.
pub async fn run(context: LeaderContext, registration: RegistrationStatus) {
    let (mut last, mut failing_since, mut is_reported) = (None, None, false);
    loop {
        let retry = async move {
            match failing_since {
                Some(_) => sleep(RETRY_INTERVAL).await,
                None => sleep(MAX_INTERVAL).await,
            }
        };
        if context.next_pass(last, |settings| settings.updater.interval, retry).await.is_none() {
            return;
        }
        let began = *last.insert(Instant::now());
        let Some(outcome) = context
            .stopping
            .run_until_cancelled(probe(&context, &registration, "plimsoll-health-check"))
            .await
        else {
            return;
        };
        context.gauges.set("plimsoll_webhook_reachable", outcome.is_ok());
        failing_since = outcome.is_err().then(|| failing_since.unwrap_or(began));
        let lasting_failure = outcome
            .err()
            .filter(|_| failing_since.is_some_and(|since| since.elapsed() >= REPORT_FAILURE_AFTER));
        match (std::mem::replace(&mut is_reported, lasting_failure.is_some()), &lasting_failure) {
            (false, Some(cause)) => tracing::warn!("new pods are not sized: {cause}"),
            (true, None) => tracing::info!("the API server reaches the webhook again"),
            _ => {}
        }
        context.store.set_probe_failure(lasting_failure.map(|cause| cause.to_string().into()));
    }
}

pub async fn before_eviction(
    context: &ActorContext,
    registration: &RegistrationStatus,
) -> Result<(), WebhookError> {
    probe(context, registration, "plimsoll-probe").await
}

/// Makes the API server call the webhook, with a dry-run write of the state ConfigMap that the webhook labels. Using a
/// ConfigMap avoids the need for permission to create pods. `field_manager` distinguishes periodic probes from probes
/// before an eviction in an audit log.
async fn probe(
    context: &ActorContext,
    registration: &RegistrationStatus,
    field_manager: &str,
) -> Result<(), WebhookError> {
    let namespace = context.store.snapshot().own_namespace().clone();
    let dry_run_write = async {
        let metadata = json!({"name": State::CONFIG_MAP, "labels": {PROBE_LABEL: "asked"}});
        let body = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        let config_maps = Request::new(format!("/api/v1/namespaces/{namespace}/configmaps"));
        let options = PatchParams::apply(field_manager).dry_run();
        let request = config_maps.patch(State::CONFIG_MAP, &options, &Patch::Apply(body))?;
        Ok::<Value, ApiError>(context.client.request(request).await?)
    };
    let cause = match dry_run_write.await {
        Ok(reply) if reply["metadata"]["labels"][PROBE_LABEL] == "answered" => return Ok(()),
        Ok(_) => WebhookError::NotReached,
        Err(failure) => WebhookError::ProbeFailed(failure),
    };
    Err(registration.borrow().clone().err().unwrap_or(cause))
}

const MAX_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// A Service takes a few seconds to route to a new replica. So short a failure must not rewrite every VPA's status.
const REPORT_FAILURE_AFTER: Duration = Duration::from_secs(15);
