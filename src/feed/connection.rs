//! Connects to the API server.

use std::{path::Path, sync::Arc, time::Duration};

use futures_util::stream;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::Request;
use kube::{
    Client, Config,
    client::Body,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::time::{Instant, timeout_at};
use tower::BoxError;

use super::ApiError;
use crate::{
    credentials::{self, CredentialError},
    model::root_cause,
};

#[derive(Clone)]
pub struct Connection {
    /// Every call has a deadline and a limit on its reply, and none is retried.
    pub client: Client,
    /// A client without the deadline and the size limit. Watches use it, and apply their own limits.
    pub(super) streaming: Client,
    /// The API server's URL.
    pub server: String,
    /// The API server's version, such as `v1.34.1`.
    pub version: String,
    /// The certificates, in DER, that the API server's certificate is checked against.
    pub root_certificates: Arc<[Vec<u8>]>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(
        "no cluster is configured: there is no kubeconfig, and this is not a pod. \
         Pass --kubeconfig FILE or set KUBECONFIG"
    )]
    NoCluster,
    #[error("the kubeconfig cannot be used: {0}. Check --kubeconfig and --context")]
    Kubeconfig(String),
    #[error(
        "the API server at {server} refuses these credentials. Log in again, or check the kubeconfig's user"
    )]
    Unauthorized { server: String },
    #[error(
        "cannot reach the API server at {server}: {cause}. Check that `kubectl version` works with this kubeconfig"
    )]
    Unreachable { server: String, cause: ApiError },
}

#[derive(Debug, thiserror::Error)]
pub enum ManagementClusterError {
    #[error(transparent)]
    File(#[from] CredentialError),
    #[error("{MANAGEMENT_SETTING}: {0}")]
    Kubeconfig(String),
    #[error("{MANAGEMENT_SETTING}: {0}")]
    Connect(ConnectError),
}

const MANAGEMENT_SETTING: &str = "nodes.clusterApi.kubeconfig";

impl Connection {
    /// Finds the cluster as kubectl would, or else as a pod would, and checks that it answers.
    pub async fn open(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Self, ConnectError> {
        let mut config = configuration(kubeconfig, context).await?;
        // kube would retry a 429 for minutes, but a 429 is how an eviction is refused by a PodDisruptionBudget.
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_DEADLINE);
        config.headers.push((hyper::header::USER_AGENT, hyper::header::HeaderValue::from_static(USER_AGENT)));
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let root_certificates = config.root_cert.clone().unwrap_or_default().into();
        let streaming =
            Client::try_from(config).map_err(|error| ConnectError::Kubeconfig(root_cause(&error)))?;
        let streaming = with_request_counter(streaming);
        let client = with_limits(streaming.clone());

        let answer = tokio::time::timeout(CONNECT_DEADLINE, client.apiserver_version()).await;
        match answer.map_err(|_| ApiError::no_answer(CONNECT_DEADLINE)).and_then(|answer| Ok(answer?)) {
            Ok(info) => Ok(Self { client, streaming, server, version: info.git_version, root_certificates }),
            Err(failure) if failure.is(401) => Err(ConnectError::Unauthorized { server }),
            Err(cause) => Err(ConnectError::Unreachable { server, cause }),
        }
    }

    /// Connects to Cluster API's management cluster. `kubeconfig` is the setting `nodes.clusterApi.kubeconfig`.
    pub async fn to_management_cluster(kubeconfig: &str) -> Result<Self, ManagementClusterError> {
        let file = credentials::locate(MANAGEMENT_SETTING, kubeconfig)?;
        Self::open(Some(&file), None).await.map_err(|error| match error {
            ConnectError::Kubeconfig(problem) => ManagementClusterError::Kubeconfig(problem),
            error => ManagementClusterError::Connect(error),
        })
    }
}

async fn configuration(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Config, ConnectError> {
    let unusable =
        |error: kube::config::KubeconfigError| ConnectError::Kubeconfig(kubeconfig_problem(&error));
    let in_home = || std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
    let in_variable = || std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
    let file = match kubeconfig {
        Some(path) => Kubeconfig::read_from(path),
        None if context.is_some() || in_variable() || in_home() => Kubeconfig::read(),
        None => return Config::incluster().map_err(|_| ConnectError::NoCluster),
    };
    let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
    Config::from_custom_kubeconfig(file.map_err(unusable)?, &options).await.map_err(unusable)
}

/// Keeps only the first line of the error. The rest quotes the kubeconfig, which holds credentials.
fn kubeconfig_problem(error: &kube::config::KubeconfigError) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

fn with_request_counter(inner: Client) -> Client {
    let namespace = inner.default_namespace().to_owned();
    let service = tower::service_fn(move |request: Request<Body>| {
        metrics::counter!("plimsoll_api_requests_total", "method" => request.method().to_string())
            .increment(1);
        let inner = inner.clone();
        async move { inner.send(request).await }
    });
    Client::new(service, namespace)
}

/// Applies `CALL_DEADLINE` and `MAX_REPLY_BYTES` to every call. The deadline covers reading the body too.
fn with_limits(inner: Client) -> Client {
    let namespace = inner.default_namespace().to_owned();
    let service = tower::service_fn(move |request: Request<Body>| {
        let inner = inner.clone();
        async move {
            let (deadline, timed_out) =
                (Instant::now() + CALL_DEADLINE, |_| ApiError::no_answer(CALL_DEADLINE));
            let reply = timeout_at(deadline, inner.send(request)).await.map_err(timed_out)??;
            Ok::<_, BoxError>(reply.map(|body| {
                StreamBody::new(stream::try_unfold(
                    Limited::new(body, MAX_REPLY_BYTES),
                    move |mut body| async move {
                        let frame =
                            timeout_at(deadline, body.frame()).await.map_err(timed_out)?.transpose()?;
                        Ok::<_, BoxError>(frame.map(|frame| (frame, body)))
                    },
                ))
            }))
        }
    });
    Client::new(service, namespace)
}

const USER_AGENT: &str = concat!("plimsoll/", env!("CARGO_PKG_VERSION"));
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
pub(super) const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// The metrics API has no pagination, and its reply for 150,000 pods is about 100 MiB.
const MAX_REPLY_BYTES: usize = 256 << 20;
