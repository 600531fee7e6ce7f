//! Keeps the two webhook configurations pointing at this daemon and trusting its certificate.

use std::{net::IpAddr, str::FromStr, sync::LazyLock, time::Duration};

use base64::prelude::*;
use hyper::Uri;
use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{ListenAddress, certificate::Certificates};
use crate::{
    actors::{ActorContext, probe::WebhookError},
    api::yaml,
    feed::ApiError,
    model::WebhookConfiguration,
};

pub const NAME: &str = WebhookConfiguration::OWN_NAME;

/// Where the API server reaches a daemon that runs outside the cluster.
#[derive(Clone, Debug)]
pub struct WebhookUrl(Uri);

impl WebhookUrl {
    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    /// Listens on the URL's port: only on loopback if the URL points there, and otherwise on every interface.
    pub fn listen_address(&self) -> ListenAddress {
        let is_loopback =
            self.host().parse::<IpAddr>().map_or(self.host() == "localhost", |ip| ip.is_loopback());
        ListenAddress::new(
            self.0.host().filter(|_| is_loopback).unwrap_or_default(),
            self.0.port_u16().unwrap_or(443),
        )
    }
}

impl FromStr for WebhookUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_base = |uri: &Uri| {
            uri.scheme_str() == Some("https") && uri.path_and_query().is_none_or(|path| path == "/")
        };
        let uri = text.parse().ok().filter(|uri| is_base(uri) && !text.contains('@'));
        uri.map(Self).ok_or("write it as https://HOST:PORT, without a path")
    }
}

pub struct Registration {
    pub certificates: Certificates,
    pub url: Option<WebhookUrl>,
}

impl Registration {
    /// Periodically refreshes the certificate and corrects the webhook configurations. Publishes in `state` whether the
    /// registration succeeded.
    pub async fn maintain(mut self, context: ActorContext, state: watch::Sender<Result<(), WebhookError>>) {
        let maintaining = async {
            let mut last_error = None;
            loop {
                let refresh_error = self.certificates.refresh().await.err();
                if let Some(error) = refresh_error.as_ref().filter(|_| refresh_error != last_error) {
                    tracing::error!("{error}. The present certificate stays in use");
                }
                last_error = refresh_error;
                let latest = self.ensure_all(&context).await;
                self.certificates.finish_round(latest.is_ok());
                metrics::gauge!("plimsoll_webhook_registered").set(u8::from(latest.is_ok()));
                if latest != *state.borrow() {
                    match &latest {
                        Ok(()) => tracing::info!("the webhooks are registered"),
                        Err(cause) => tracing::error!("{cause}"),
                    }
                }
                let pause = if latest.is_ok() { CHECK_INTERVAL } else { RETRY_INTERVAL };
                drop(state.send_replace(latest));
                tokio::time::sleep(pause).await;
            }
        };
        context.stopping.run_until_cancelled(maintaining).await;
    }

    async fn ensure_all(&self, context: &ActorContext) -> Result<(), WebhookError> {
        for shipped in SHIPPED.iter() {
            let kind = shipped["kind"].as_str().unwrap_or_default().to_owned();
            let mut outcome = self.ensure(context, &kind, shipped).await;
            // Another replica wrote the configuration first, so it is read again.
            if outcome.as_ref().is_err_and(|failure| failure.is(409)) {
                outcome = self.ensure(context, &kind, shipped).await;
            }
            outcome.map_err(|failure| match failure.is(404) {
                true => WebhookError::ConfigurationMissing { kind },
                false => WebhookError::CannotRegister { kind, failure },
            })?;
        }
        Ok(())
    }

    /// Corrects one webhook configuration, or creates it if it is missing and `--webhook-url` is set. Selectors and
    /// rules are never changed, so that an operator's edits to them survive.
    async fn ensure(&self, context: &ActorContext, kind: &str, shipped: &Value) -> Result<(), ApiError> {
        let collection =
            Request::new(format!("/apis/admissionregistration.k8s.io/v1/{}s", kind.to_lowercase()));
        let found = context.client.request::<Value>(collection.get(NAME, &Default::default())?).await;
        let request = match found.map_err(ApiError::from) {
            Ok(found) => {
                let mut wanted = found.clone();
                self.set_client_configs(&mut wanted, shipped);
                if wanted == found {
                    return Ok(());
                }
                let version = &found["metadata"]["resourceVersion"];
                let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": wanted["webhooks"]});
                collection.patch(NAME, &PatchParams::default(), &Patch::Merge(patch))?
            }
            Err(failure) if failure.is(404) && self.url.is_some() => {
                let mut created = shipped.clone();
                self.set_client_configs(&mut created, shipped);
                collection.create(&Default::default(), created.to_string().into_bytes())?
            }
            Err(failure) => return Err(failure),
        };
        context.client.request_text(request).await?;
        Ok(())
    }

    fn set_client_configs(&self, configuration: &mut Value, shipped: &Value) {
        let path = shipped["webhooks"][0]["clientConfig"]["service"]["path"].as_str().unwrap_or_default();
        let mut annotations = configuration["metadata"]["annotations"].as_object().into_iter().flatten();
        let is_injected = annotations.any(|(key, _)| key.starts_with("cert-manager.io/inject-"));
        let webhooks = configuration.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten();
        for client_config in webhooks.filter_map(|webhook| webhook.get_mut("clientConfig")?.as_object_mut()) {
            let registered = client_config.get("caBundle").and_then(Value::as_str).unwrap_or_default();
            if let Some(bundle) =
                self.certificates.bundle(&BASE64_STANDARD.decode(registered).unwrap_or_default(), is_injected)
            {
                client_config.insert("caBundle".into(), BASE64_STANDARD.encode(bundle).into());
            }
            if let Some(WebhookUrl(url)) = &self.url {
                client_config.remove("service");
                client_config
                    .insert("url".into(), format!("{}{path}", url.to_string().trim_end_matches('/')).into());
            }
        }
        // The probe stands in for the pod webhook, so it must use the same `clientConfig`. If the pod webhook has been
        // removed, the probe's webhook is removed too.
        if let Some(webhooks) = configuration.get_mut("webhooks").and_then(Value::as_array_mut) {
            let pod_client_config = webhooks
                .iter()
                .find(|webhook| webhook["name"] == WebhookConfiguration::POD_WEBHOOK)
                .map(|webhook| webhook["clientConfig"].clone());
            webhooks.retain(|webhook| webhook["name"] != PROBE_WEBHOOK || pod_client_config.is_some());
            if let Some((probe, pod_client_config)) =
                webhooks.iter_mut().find(|webhook| webhook["name"] == PROBE_WEBHOOK).zip(pod_client_config)
            {
                probe["clientConfig"] = pod_client_config;
            }
        }
    }
}

const PROBE_WEBHOOK: &str = "probe.plimsoll.dev";
/// The webhook configurations in the manifests.
static SHIPPED: LazyLock<Vec<Value>> =
    LazyLock::new(|| yaml::documents(include_str!("../../manifests/webhooks.yaml")).unwrap_or_default());
const CHECK_INTERVAL: Duration = Duration::from_secs(4);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
