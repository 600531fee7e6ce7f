//! The connection to the server: one call at a time, as cluster-autoscaler makes them.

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

/// The calls add and delete machines, so they need TLS. A fault here stops this provider alone: the
/// other settings stay in force.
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
    /// Dropped when a call is lost, so that the next connects afresh and takes up renewed certificates.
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
    #[error("its PEM files: {}", root_cause(.0))]
    Pem(tonic::transport::Error),
    #[error("{}", root_cause(.0))]
    Transport(#[from] tonic::transport::Error),
}

impl Client {
    pub fn new(settings: GrpcSettings) -> Self {
        Self { settings, channel: Mutex::default() }
    }

    pub async fn call<Ask: Message + 'static, Reply: Message + Default + 'static>(
        &self,
        method: &'static str,
        ask: Ask,
    ) -> Result<Reply, CallError> {
        self.call_if(method, ask, &|| true).await
    }

    /// `may_send` is asked once it is this call's turn.
    pub async fn call_if<Ask: Message + 'static, Reply: Message + Default + 'static>(
        &self,
        method: &'static str,
        ask: Ask,
        may_send: &(dyn Fn() -> bool + Sync),
    ) -> Result<Reply, CallError> {
        let (mut kept, deadline) = (self.channel.lock().await, self.settings.timeout.duration());
        let late = || format!("no answer within {}s", deadline.as_secs());
        let unreachable = |cause| CallError {
            kind: CallErrorKind::NotTaken,
            message: format!("cannot reach {}: {cause}", self.settings.address),
        };
        let channel = match kept.take() {
            Some(channel) => channel,
            None => match timeout(deadline, self.connect()).await {
                Ok(connected) => connected.map_err(|error| unreachable(error.to_string()))?,
                Err(_) => return Err(unreachable(late())),
            },
        };
        if !may_send() {
            return Err(unreachable("this replica no longer leads".into()));
        }
        let (mut request, began) = (Request::new(ask), Instant::now());
        request.set_timeout(deadline);
        let exchange = async {
            let mut grpc = Grpc::new(channel.clone()).max_decoding_message_size(LARGEST_REPLY);
            grpc.ready().await.map_err(|error| tonic::Status::from_error(error.into()))?;
            let path =
                PathAndQuery::try_from(format!("/{SERVICE}/{method}")).expect("the methods' names are ours");
            grpc.unary(request, path, ProstCodec::default()).await
        };
        let (kind, cause) = match timeout(deadline, exchange).await {
            Ok(Ok(reply)) => {
                *kept = Some(channel);
                return Ok(reply.into_inner());
            }
            Err(_) => (CallErrorKind::Unanswered, late()),
            Ok(Err(status)) => match status.code() {
                // tonic has a timer of its own, which may be the first to fire.
                _ if began.elapsed() >= deadline => (CallErrorKind::Unanswered, late()),
                // One that has a source was made up on this side, from a failure of the connection.
                _ if std::error::Error::source(&status).is_some() => {
                    (CallErrorKind::Unanswered, root_cause(&status))
                }
                Code::DeadlineExceeded | Code::Cancelled | Code::Unavailable => {
                    (CallErrorKind::Unanswered, status.message().into())
                }
                Code::Unimplemented => {
                    (CallErrorKind::Unimplemented, "the server does not implement it".into())
                }
                code if status.message().is_empty() => (CallErrorKind::Refused, code.description().into()),
                _ => (CallErrorKind::Refused, status.message().into()),
            },
        };
        *kept = Some(channel).filter(|_| kind != CallErrorKind::Unanswered);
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
const LARGEST_REPLY: usize = 16 << 20;
