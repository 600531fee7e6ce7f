//! Prometheus's HTTP API.
//!
//! The transport is kube's client, because that already supports custom root certificates, a base path and gzip.

use std::time::Duration;

use base64::prelude::*;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{
    Request,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    config::PrometheusSettings,
    credentials::{CredentialError, read},
    model::{root_cause, truncated},
};

pub struct Client {
    transport: kube::Client,
    timeout: Duration,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum PrometheusError {
    /// The query or its reply was too large. A shorter range may succeed.
    #[error("{0}")]
    TooLarge(String),
    /// The query timed out. A shorter range may succeed, unless the server has hung.
    #[error("{0}")]
    TooSlow(String),
    #[error("{0}")]
    Failed(String),
    #[error("{0}; ask for fewer namespaces or a shorter time")]
    TooManyContainers(String),
    #[error(transparent)]
    File(#[from] CredentialError),
    #[error("{key} {problem}")]
    InvalidSetting { key: &'static str, problem: &'static str },
    #[error(
        "the series are from several clusters, {label}={first} and {label}={second}; \
         select this cluster in recommender.prometheus.matchers"
    )]
    SeveralClusters { label: &'static str, first: String, second: String },
}

#[derive(Deserialize)]
struct Envelope<T> {
    data: Option<T>,
    #[serde(default)]
    error: String,
    #[serde(default, rename = "errorType")]
    error_type: String,
    #[serde(default)]
    warnings: Vec<String>,
    /// VictoriaMetrics sets this when a storage node is down.
    #[serde(default, rename = "isPartial")]
    is_partial: bool,
}

impl Client {
    /// Reads the credential files, so each new client picks up rotated credentials.
    pub fn new(settings: &PrometheusSettings) -> Result<Self, PrometheusError> {
        let invalid = |key, problem| PrometheusError::InvalidSetting { key, problem };
        let url = settings.url.trim_end_matches('/').parse().map_err(|_| invalid("url", "is not a URL"))?;
        let mut config = kube::Config::new(url);
        config.default_retry = false;
        config.accept_invalid_certs = settings.insecure_skip_verify;
        if !settings.ca_file.is_empty() {
            let pem = read("caFile", &settings.ca_file)?;
            let roots = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().map(|root| root.to_vec());
            let roots = Some(roots.collect::<Vec<_>>()).filter(|roots| !roots.is_empty());
            config.root_cert = Some(roots.ok_or(invalid("caFile", "holds no PEM certificate"))?);
        } else if settings.url.starts_with("http:") {
            // Plain HTTP needs no root certificates, and the system may have none to load.
            config.root_cert = Some(Vec::new());
        }
        if let Some(credentials) = authorization(settings)? {
            let mut value = HeaderValue::try_from(credentials)
                .map_err(|_| invalid("bearerTokenFile", "must hold one line of ASCII"))?;
            value.set_sensitive(true);
            config.headers.push((AUTHORIZATION, value));
        }
        if !settings.tenant.is_empty() {
            let header = HeaderName::try_from(&settings.tenant_header).ok().zip(settings.tenant.parse().ok());
            config
                .headers
                .push(header.ok_or(invalid("tenantHeader", "and tenant do not form a valid HTTP header"))?);
        }
        let transport = config.try_into().map_err(|error| PrometheusError::Failed(root_cause(&error)))?;
        Ok(Self { transport, timeout: settings.timeout.duration() })
    }

    /// Posts a form to `/api/v1/{endpoint}`, and returns the reply's `data`. A partial answer is an error.
    pub async fn call<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        form: &[(&str, String)],
    ) -> Result<T, PrometheusError> {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let request = Request::post(format!("/api/v1/{endpoint}"))
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(body.into_bytes().into());
        let exchange = async {
            let (head, body) = self.transport.send(request?).await?.into_parts();
            Ok::<_, tower::BoxError>((
                head.status,
                Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes(),
            ))
        };
        let (status, body) = match tokio::time::timeout(self.timeout, exchange).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) if error.is::<LengthLimitError>() => {
                return Err(PrometheusError::TooLarge(format!(
                    "a reply is larger than {} MiB",
                    MAX_REPLY_BYTES >> 20
                )));
            }
            Ok(Err(error)) => return Err(PrometheusError::Failed(root_cause(&*error))),
            Err(_) => {
                return Err(PrometheusError::TooSlow(format!(
                    "no answer within {}s",
                    self.timeout.as_secs()
                )));
            }
        };
        let short = |text: &str| truncated(text, 200).to_owned();
        match tokio::task::block_in_place(|| serde_json::from_slice::<Envelope<T>>(&body)) {
            Ok(Envelope { is_partial: true, .. }) => Err(PrometheusError::Failed(
                "the answer is partial: the server has marked it isPartial".into(),
            )),
            Ok(Envelope { data: Some(data), warnings, .. }) if status.is_success() => {
                // Thanos leaves out the data of stores that are down, and reports that only as a warning.
                match warnings.iter().find(|warning| !warning.starts_with("PromQL")) {
                    Some(warning) => {
                        Err(PrometheusError::Failed(format!("the answer is partial: {}", short(warning))))
                    }
                    None => Ok(data),
                }
            }
            Ok(Envelope { error, .. }) if status == 422 => Err(PrometheusError::TooLarge(short(&error))),
            Ok(Envelope { error, error_type, .. }) if error_type == "timeout" => {
                Err(PrometheusError::TooSlow(short(&error)))
            }
            Ok(Envelope { error, .. }) if !error.is_empty() => {
                Err(PrometheusError::Failed(format!("{status}: {}", short(&error))))
            }
            // Any other body comes from a proxy or another program. It could echo the credentials, so it is not
            // shown.
            _ if status.is_success() => {
                Err(PrometheusError::Failed("the reply is not from a Prometheus API".into()))
            }
            _ => Err(PrometheusError::Failed(status.to_string())),
        }
    }
}

fn authorization(settings: &PrometheusSettings) -> Result<Option<String>, CredentialError> {
    let PrometheusSettings { bearer_token_file, username, password_file, .. } = settings;
    if !bearer_token_file.is_empty() {
        return Ok(Some(format!("Bearer {}", read("bearerTokenFile", bearer_token_file)?.trim())));
    }
    let password =
        if password_file.is_empty() { String::new() } else { read("passwordFile", password_file)? };
    let pair = format!("{username}:{}", password.trim_end_matches(['\r', '\n']));
    Ok((!username.is_empty()).then(|| format!("Basic {}", BASE64_STANDARD.encode(pair))))
}

const MAX_REPLY_BYTES: usize = 8 << 20;
