//! Reads `/metrics/cadvisor` straight from a kubelet. The route through the API server would need `nodes/proxy`, which
//! also allows running commands in containers.
//!
//! A node could reuse the token that it is sent. So that token belongs to a ServiceAccount of its own, which may only
//! read `nodes/metrics`, and it expires after ten minutes.

mod page;

use std::{sync::Arc, time::Duration};

use http_body_util::BodyExt;
use hyper::{
    Request, StatusCode,
    header::{AUTHORIZATION, HeaderValue},
};
use jiff::Timestamp;
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::{Api, Client, client::Body};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::time::{Instant, timeout};

pub use self::page::Page;
use super::error_message;
use crate::{
    config::KubeletSettings,
    credentials,
    model::{CgroupReading, Node, SignalsFailure, root_cause, shortened},
};

/// Keeps the token between passes.
pub struct Kubelets {
    cluster_certificates: Arc<[Vec<u8>]>,
    token: Option<(HeaderValue, Instant)>,
}

/// What it takes to read any kubelet during one pass.
pub struct Access {
    token: HeaderValue,
    root_certificates: Vec<Vec<u8>>,
    accepts_any_certificate: bool,
}

impl Kubelets {
    pub fn new(cluster_certificates: Arc<[Vec<u8>]>) -> Self {
        Self { cluster_certificates, token: None }
    }

    pub async fn access(
        &mut self,
        client: &Client,
        namespace: &str,
        settings: &KubeletSettings,
    ) -> Result<Access, SignalsFailure> {
        let root_certificates = match &*settings.ca_file {
            "" => self.cluster_certificates.to_vec(),
            path => {
                let pem = credentials::read_pem("recommender.kubelet.caFile", path);
                let pem = pem.map_err(|error| SignalsFailure::Untrusted(error.to_string().into()))?;
                CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().map(|root| root.to_vec()).collect()
            }
        };
        let token = match self.token.take().filter(|(_, issued)| issued.elapsed() < TOKEN_LIFETIME / 2) {
            Some(token) => token,
            None => (request_token(client, namespace).await?, Instant::now()),
        };
        let (token, _) = self.token.insert(token);
        Ok(Access {
            token: token.clone(),
            root_certificates,
            accepts_any_certificate: settings.insecure_skip_verify,
        })
    }
}

async fn request_token(client: &Client, namespace: &str) -> Result<HeaderValue, SignalsFailure> {
    let spec =
        TokenRequestSpec { expiration_seconds: Some(TOKEN_LIFETIME.as_secs() as i64), ..Default::default() };
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
    let request = TokenRequest { spec: spec.into(), ..Default::default() };
    let issued = accounts.create_token_request(SignalsFailure::ACCOUNT, &Default::default(), &request).await;
    let status = issued.map_err(|error| SignalsFailure::NoToken(error_message(error).into()))?.status;
    let token = status.and_then(|status| status.token);
    let header = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
    let mut header = header.ok_or(SignalsFailure::NoToken("the API server's reply has none".into()))?;
    header.set_sensitive(true);
    Ok(header)
}

impl Access {
    pub async fn read(&self, node: &Node) -> Result<Vec<CgroupReading>, SignalsFailure> {
        let url = node.kubelet_address.as_ref().and_then(|address| format!("https://{address}").parse().ok());
        let mut config = kube::Config::new(url.ok_or(SignalsFailure::NoAddress)?);
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_DEADLINE);
        config.accept_invalid_certs = self.accepts_any_certificate;
        config.root_cert = Some(self.root_certificates.clone());
        config.headers.push((AUTHORIZATION, self.token.clone()));
        let client =
            Client::try_from(config).map_err(|error| SignalsFailure::Untrusted(root_cause(&error).into()))?;
        let late =
            |_| SignalsFailure::Unreachable(format!("no answer within {}s", READ_DEADLINE.as_secs()).into());
        timeout(READ_DEADLINE, read_page(client)).await.map_err(late)?
    }
}

async fn read_page(client: Client) -> Result<Vec<CgroupReading>, SignalsFailure> {
    let failure = |error: kube::Error| match shortened(&root_cause(&error)) {
        cause if cause.contains("invalid peer certificate") => SignalsFailure::Untrusted(cause.into()),
        cause => SignalsFailure::Unreachable(cause.into()),
    };
    let mut request = Request::new(Body::empty());
    *request.uri_mut() = hyper::Uri::from_static("/metrics/cadvisor");
    let (head, mut body) = client.send(request).await.map_err(failure)?.into_parts();
    match head.status {
        StatusCode::OK => {}
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Err(SignalsFailure::Forbidden),
        status => return Err(SignalsFailure::Unreachable(format!("it answers {status}").into())),
    }
    let mut page = Page::new(Timestamp::now());
    while let Some(frame) = body.frame().await.transpose().map_err(failure)? {
        frame.data_ref().map_or(Ok(()), |bytes| page.read(bytes))?;
    }
    page.finish()
}

/// The shortest lifetime that the API server allows.
const TOKEN_LIFETIME: Duration = Duration::from_mins(10);
const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const READ_DEADLINE: Duration = Duration::from_secs(10);
