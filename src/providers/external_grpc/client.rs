//! The connection to the gRPC server. Like cluster-autoscaler, it makes one call at a time.

use std::net::IpAddr;

use hyper::http::uri::PathAndQuery;
use prost::Message;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};
use tonic::{
    Code, Request,
    client::Grpc,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_prost::ProstCodec;

use super::{CallError, CallErrorKind};
use crate::{
    config::GrpcSettings,
    credentials::{self, CredentialError},
    model::{root_cause, shortened},
};

/// Requires TLS unless the address is on loopback or the settings allow plaintext, because the calls add and delete
/// machines. This is separate from validating the settings, so that an error here stops only this provider.
pub fn check_transport(settings: &GrpcSettings) -> Result<(), NeedsTls> {
    let host = settings.address.rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']));
    let is_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    if !settings.enabled || is_loopback || settings.plaintext || !settings.ca_file.is_empty() {
        return Ok(());
    }
    Err(NeedsTls)
}

pub struct Client {
    settings: GrpcSettings,
    /// Dropped when a call goes unanswered, so that the next call reconnects and picks up renewed certificates.
    channel: Mutex<Option<Channel>>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "nodes.externalGrpc.caFile: must be given, because an address that is not on loopback needs TLS; \
     to do without, set nodes.externalGrpc.plaintext to true"
)]
pub struct NeedsTls;

#[derive(Debug, thiserror::Error)]
enum ConnectError {
    #[error(transparent)]
    NeedsTls(#[from] NeedsTls),
    #[error(transparent)]
    File(#[from] CredentialError),
    #[error("the PEM files cannot be used: {}", root_cause(.0))]
    Pem(tonic::transport::Error),
    #[error("{}", root_cause(.0))]
    Transport(#[from] tonic::transport::Error),
}

impl Client {
    pub fn new(settings: GrpcSettings) -> Self {
        Self { settings, channel: Mutex::default() }
    }

    pub async fn call<Body: Message + 'static, Reply: Message + Default + 'static>(
        &self,
        method: &'static str,
        body: Body,
    ) -> Result<Reply, CallError> {
        self.call_if(method, body, &|| true).await
    }

    /// Like `call`, but checks `may_send` just before sending, after waiting for earlier calls and for the
    /// connection.
    pub async fn call_if<Body: Message + 'static, Reply: Message + Default + 'static>(
        &self,
        method: &'static str,
        body: Body,
        may_send: &(dyn Fn() -> bool + Sync),
    ) -> Result<Reply, CallError> {
        let (mut cached, deadline) = (self.channel.lock().await, self.settings.timeout.duration());
        let timed_out = || format!("no answer within {}s", deadline.as_secs());
        let unreachable = |cause| CallError {
            kind: CallErrorKind::NotApplied,
            message: format!("cannot reach {}: {cause}", self.settings.address),
        };
        let channel = match cached.take() {
            Some(channel) => channel,
            None => match timeout(deadline, self.connect()).await {
                Ok(connected) => connected.map_err(|error| unreachable(error.to_string()))?,
                Err(_) => return Err(unreachable(timed_out())),
            },
        };
        if !may_send() {
            return Err(CallError {
                kind: CallErrorKind::NotApplied,
                message: "this replica no longer leads".into(),
            });
        }
        let (mut request, began) = (Request::new(body), Instant::now());
        request.set_timeout(deadline);
        let exchange = async {
            let mut grpc = Grpc::new(channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES);
            grpc.ready().await.map_err(|error| tonic::Status::from_error(error.into()))?;
            let path =
                PathAndQuery::try_from(format!("/{SERVICE}/{method}")).expect("the methods' names are ours");
            grpc.unary(request, path, ProstCodec::default()).await
        };
        let (kind, cause) = match timeout(deadline, exchange).await {
            Ok(Ok(reply)) => {
                *cached = Some(channel);
                return Ok(reply.into_inner());
            }
            Err(_) => (CallErrorKind::Unanswered, timed_out()),
            Ok(Err(status)) => match status.code() {
                // tonic has its own timeout, which may fire first.
                _ if began.elapsed() >= deadline => (CallErrorKind::Unanswered, timed_out()),
                // A status with a source did not come from the server. tonic made it from a connection failure.
                _ if std::error::Error::source(&status).is_some() => {
                    (CallErrorKind::Unanswered, root_cause(&status))
                }
                Code::DeadlineExceeded | Code::Cancelled | Code::Unavailable => {
                    (CallErrorKind::Unanswered, status.message().into())
                }
                // cluster-autoscaler's example server reports a missing method in words only.
                code if code == Code::Unimplemented
                    || status.message().to_lowercase().ends_with("not implemented") =>
                {
                    (CallErrorKind::Unimplemented, "the server does not implement it".into())
                }
                code if status.message().is_empty() => (CallErrorKind::Refused, code.description().into()),
                _ => (CallErrorKind::Refused, status.message().into()),
            },
        };
        *cached = Some(channel).filter(|_| kind != CallErrorKind::Unanswered);
        Err(CallError { kind, message: format!("{method}: {}", shortened(&cause)) })
    }

    async fn connect(&self) -> Result<Channel, ConnectError> {
        check_transport(&self.settings)?;
        let GrpcSettings { address, cert_file, key_file, ca_file, .. } = &self.settings;
        let pem = |key, path| credentials::read_pem(&format!("nodes.externalGrpc.{key}"), path);
        let scheme = if ca_file.is_empty() { "http" } else { "https" };
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))?;
        if !ca_file.is_empty() {
            let mut tls =
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem("caFile", ca_file)?));
            if !cert_file.is_empty() {
                tls =
                    tls.identity(Identity::from_pem(pem("certFile", cert_file)?, pem("keyFile", key_file)?));
            }
            endpoint = endpoint.tls_config(tls).map_err(ConnectError::Pem)?;
        }
        Ok(endpoint.connect().await?)
    }
}

const SERVICE: &str = "clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider";
const MAX_REPLY_BYTES: usize = 16 << 20;
