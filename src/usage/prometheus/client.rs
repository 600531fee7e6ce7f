//! Prometheus's HTTP API.
//!
//! kube's client serves for the transport: it already has custom roots, a base path and gzip.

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
    /// A shorter range may succeed.
    #[error("{0}")]
    TooMuch(String),
    /// So may one for this, unless the server has hung.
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
         name this one in recommender.prometheus.matchers"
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
    /// VictoriaMetrics says this when a storage node is down.
    #[serde(default, rename = "isPartial")]
    is_partial: bool,
}

impl Client {
    /// Reads the credentials, so a new client takes up rotated ones.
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
            // Spares loading the system's roots, which may not exist.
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
            config.headers.push(header.ok_or(invalid("tenantHeader", "and tenant make no header"))?);
        }
        let transport = config.try_into().map_err(|error| PrometheusError::Failed(root_cause(&error)))?;
        Ok(Self { transport, timeout: settings.timeout.duration() })
    }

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
                Limited::new(body, LARGEST_REPLY).collect().await?.to_bytes(),
            ))
        };
        let (status, body) = match tokio::time::timeout(self.timeout, exchange).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) if error.is::<LengthLimitError>() => {
                return Err(PrometheusError::TooMuch(format!(
                    "a reply is larger than {} MiB",
                    LARGEST_REPLY >> 20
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
                // Thanos answers without the stores that are down, and only warns of it.
                match warnings.iter().find(|warning| !warning.starts_with("PromQL")) {
                    Some(warning) => {
                        Err(PrometheusError::Failed(format!("the answer is partial: {}", short(warning))))
                    }
                    None => Ok(data),
                }
            }
            Ok(Envelope { error, .. }) if status == 422 => Err(PrometheusError::TooMuch(short(&error))),
            Ok(Envelope { error, error_type, .. }) if error_type == "timeout" => {
                Err(PrometheusError::TooSlow(short(&error)))
            }
            Ok(Envelope { error, .. }) if !error.is_empty() => {
                Err(PrometheusError::Failed(format!("{status}: {}", short(&error))))
            }
            // Any other body is a proxy's or another program's, and could echo the credentials.
            _ if status.is_success() => Err(PrometheusError::Failed("the reply is not Prometheus's".into())),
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

const LARGEST_REPLY: usize = 8 << 20;
