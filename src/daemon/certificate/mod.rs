//! Keeps the webhook's certificate in a Secret, renews it before it expires, and rotates it without downtime.
//!
//! A new certificate is served only after its CA has been in every `caBundle` for a full round of the registration
//! loop. The old CA stays in the bundles until every replica has had time to switch.

mod pem;

use std::{sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch, PatchParams},
};
use rustls::{
    ServerConfig,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::{sync::watch, time::Instant};
use tokio_rustls::TlsAcceptor;

use self::pem::Certificate;
pub use self::pem::crypto_provider;
use super::WebhookUrl;
use crate::feed::ApiError;

pub const SECRET_NAME: &str = "plimsoll-webhook-tls";

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CertificateError {
    #[error("the namespace {0} does not exist. Run `kubectl create namespace {0}`, or pass --namespace")]
    NoNamespace(String),
    #[error(
        "cannot keep the webhook's certificate in the Secret {SECRET_NAME}: {0}. Run `kubectl apply -k manifests`"
    )]
    Secret(ApiError),
    #[error("the Secret {SECRET_NAME} is not managed by plimsoll, and its certificate cannot be used: {0}")]
    External(pem::Unusable),
    #[error("cannot make a certificate for the webhook: {0}")]
    Issue(String),
}

/// What replicas need to recognise each other. It follows the certificate that is served.
#[derive(Clone, Default)]
pub struct PeerTrust {
    pub name: String,
    pub authorities: Vec<Vec<u8>>,
    pub token: String,
}

pub struct Certificates {
    peer_trust: watch::Sender<PeerTrust>,
    store: SecretStore,
    served: Certificate,
    resolver: Arc<Resolver>,
    /// The certificate in the Secret, which may not be served yet.
    latest: Certificate,
    /// When `latest` last changed.
    changed_at: Instant,
    /// Whether every `caBundle` trusted `latest` at the end of the last round.
    is_trusted: bool,
}

struct SecretStore {
    secrets: Api<Secret>,
    namespace: String,
    /// The host names that the certificate must be valid for.
    names: Vec<String>,
    /// The resource version of the Secret that was last validated, and the certificate in that version.
    checked: Option<(Option<String>, Certificate)>,
}

#[derive(Debug)]
struct Resolver(watch::Sender<Arc<CertifiedKey>>);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().clone())
    }
}

impl Certificates {
    pub async fn obtain(
        client: &Client,
        namespace: &str,
        url: Option<&WebhookUrl>,
    ) -> Result<Self, CertificateError> {
        let names = [format!("plimsoll.{namespace}.svc")]
            .into_iter()
            .chain(url.map(|url| url.host().into()))
            .collect();
        let secrets = Api::namespaced(client.clone(), namespace);
        let mut store = SecretStore { secrets, namespace: namespace.into(), names, checked: None };
        let latest = store.current().await?;
        let resolver = Arc::new(Resolver(watch::Sender::new(latest.key.clone())));
        let mut certificates = Self {
            store,
            peer_trust: watch::Sender::default(),
            served: latest.clone(),
            resolver,
            latest,
            changed_at: Instant::now(),
            is_trusted: false,
        };
        certificates.serve_latest();
        Ok(certificates)
    }

    pub fn peer_trust(&self) -> watch::Receiver<PeerTrust> {
        self.peer_trust.subscribe()
    }

    pub fn acceptor(&self) -> Result<TlsAcceptor, CertificateError> {
        let builder = ServerConfig::builder_with_provider(Arc::new(crypto_provider()))
            .with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| CertificateError::Issue(error.to_string()))?;
        Ok(Arc::new(builder.with_no_client_auth().with_cert_resolver(self.resolver.clone())).into())
    }

    /// Reads the Secret again, and renews the certificate if necessary. After a failure, the served certificate stays
    /// in use.
    pub async fn refresh(&mut self) -> Result<(), CertificateError> {
        let stored = self.store.current().await?;
        if stored != self.latest {
            (self.changed_at, self.is_trusted) = (Instant::now(), false);
        }
        self.latest = stored;
        Ok(())
    }

    /// Returns the new content for a `caBundle` that holds `registered`, or `None` if it needs no change. CAs that are
    /// no longer needed are dropped after `OVERLAP`, unless another program also writes the bundle (`is_shared`).
    pub fn bundle(&self, registered: &[u8], is_shared: bool) -> Option<String> {
        let registered = pem::certificates(registered);
        let keeps_others = is_shared || self.changed_at.elapsed() < OVERLAP;
        let others = registered.iter().take(MAX_AUTHORITIES).filter(|_| keeps_others);
        let mut wanted = Vec::new();
        for authority in self.latest.authorities.iter().chain(&self.served.authorities).chain(others) {
            wanted.extend((!wanted.contains(&authority)).then_some(authority));
        }
        let is_up_to_date = wanted.iter().all(|authority| registered.contains(authority))
            && (keeps_others || wanted.len() == registered.len());
        (!is_up_to_date).then(|| wanted.into_iter().map(pem::to_pem).collect())
    }

    /// Ends a round of the registration loop. `is_trusted` says whether every `caBundle` is up to date. A new
    /// certificate is served after two such rounds in a row.
    pub fn finish_round(&mut self, is_trusted: bool) {
        if std::mem::replace(&mut self.is_trusted, is_trusted) && is_trusted && self.served != self.latest {
            self.serve_latest();
        }
    }

    fn serve_latest(&mut self) {
        self.served = self.latest.clone();
        self.resolver.0.send_replace(self.served.key.clone());
        self.peer_trust.send_replace(PeerTrust {
            name: self.store.names[0].clone(),
            authorities: self.served.authorities.iter().map(|authority| authority.to_vec()).collect(),
            token: self.served.token.clone(),
        });
        tracing::info!(expires = %self.served.expires, "serving a certificate");
        metrics::gauge!("plimsoll_certificate_expiry_timestamp_seconds")
            .set(self.served.expires.as_second() as f64);
    }
}

impl SecretStore {
    /// Returns the Secret's certificate, after replacing it if plimsoll manages the Secret and the certificate is
    /// unusable or expires soon. Writes are conditional, so when two replicas race, the loser uses the winner's
    /// certificate.
    async fn current(&mut self) -> Result<Certificate, CertificateError> {
        let mut attempts = 0;
        loop {
            let stored = self
                .secrets
                .get_opt(SECRET_NAME)
                .await
                .map_err(|error| CertificateError::Secret(error.into()))?;
            let (version, now) = (
                stored.as_ref().and_then(|secret| secret.metadata.resource_version.clone()),
                Timestamp::now(),
            );
            let known = self
                .checked
                .clone()
                .filter(|(checked, _)| *checked == version)
                .map(|(_, certificate)| Ok(certificate));
            let loaded = known.unwrap_or_else(|| {
                pem::load(stored.as_ref().and_then(|secret| secret.data.as_ref()), &self.names, now)
            });
            let is_external = stored.as_ref().is_some_and(is_external);
            let cause = match loaded {
                Ok(certificate) if is_external || certificate.expires.duration_since(now) > RENEW_BEFORE => {
                    self.checked = Some((version, certificate.clone()));
                    return Ok(certificate);
                }
                Ok(certificate) => format!("it expires at {}", certificate.expires),
                Err(cause) if is_external => return Err(CertificateError::External(cause)),
                Err(cause) => cause.to_string(),
            };
            attempts += 1;
            if attempts > MAX_ATTEMPTS {
                return Err(CertificateError::Issue(cause));
            }
            tracing::info!(cause, "issuing a certificate for the webhook");
            match self.replace(stored, now).await? {
                Err(failure) if failure.is(404) => {
                    return Err(CertificateError::NoNamespace(self.namespace.clone()));
                }
                Err(failure) if !failure.is(409) => return Err(CertificateError::Secret(failure)),
                _ => {}
            }
        }
    }

    async fn replace(
        &self,
        stored: Option<Secret>,
        now: Timestamp,
    ) -> Result<Result<(), ApiError>, CertificateError> {
        let data =
            Some(pem::issue(&self.names, now).map_err(|error| CertificateError::Issue(error.to_string()))?);
        let written = match stored {
            Some(secret) => {
                self.secrets.replace(SECRET_NAME, &Default::default(), &Secret { data, ..secret }).await
            }
            // RBAC can restrict a server-side apply to one name, but cannot restrict a create. The unique field manager
            // makes this apply conflict if another replica created the Secret first.
            None => {
                let metadata = ObjectMeta { name: Some(SECRET_NAME.into()), ..Default::default() };
                let options = PatchParams::apply(&format!("plimsoll-{}", now.as_nanosecond()));
                self.secrets
                    .patch(
                        SECRET_NAME,
                        &options,
                        &Patch::Apply(Secret { metadata, data, ..Default::default() }),
                    )
                    .await
            }
        };
        Ok(written.map(drop).map_err(ApiError::from))
    }
}

/// Whether a user or another program, such as cert-manager, manages the Secret.
fn is_external(secret: &Secret) -> bool {
    secret.type_.as_deref() == Some("kubernetes.io/tls")
        || secret.metadata.owner_references.is_some()
        || secret.metadata.annotations.iter().flatten().any(|(key, _)| key.starts_with("cert-manager.io/"))
}

const RENEW_BEFORE: SignedDuration = SignedDuration::from_hours(90 * 24);
/// How long an old CA stays trusted. This is far longer than the two rounds that a replica needs to switch
/// certificates.
const OVERLAP: Duration = Duration::from_mins(10);
const MAX_AUTHORITIES: usize = 8;
const MAX_ATTEMPTS: u32 = 3;
