//! The webhook's certificate, kept in a Secret so that it outlasts a restart.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp, tz::Offset};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, Client, api::ObjectMeta};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use rustls::{
    RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_rustls::TlsAcceptor;

use super::WebhookUrl;
use crate::feed::Failure;

pub const SECRET_NAME: &str = "plimsoll-webhook-tls";

pub struct Certificate {
    pub acceptor: TlsAcceptor,
    /// PEM, for the webhook configurations' `caBundle`.
    pub authority: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("the namespace {0} does not exist. Run `kubectl create namespace {0}`, or pass --namespace")]
    NoNamespace(String),
    #[error(
        "cannot keep the webhook's certificate in the Secret {SECRET_NAME}: {0}. Run `kubectl apply -k manifests`"
    )]
    Secret(Failure),
    #[error("cannot make a certificate for the webhook: {0}")]
    Issue(String),
}

/// ring, which kube and rcgen use too, so that the binary holds one implementation.
#[allow(deprecated, reason = "rustls deprecates ring only for its lack of post-quantum key exchange")]
pub fn crypto_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

type SecretData = BTreeMap<String, ByteString>;

/// Uses the stored certificate if it is good for every name that the webhook goes by, and
/// otherwise replaces it. Writes are conditional, so of two racing daemons one adopts the other's.
pub async fn obtain(
    client: &Client,
    namespace: &str,
    url: Option<&WebhookUrl>,
) -> Result<Certificate, CertificateError> {
    let names: Vec<String> =
        [format!("plimsoll.{namespace}.svc")].into_iter().chain(url.map(|url| url.host().into())).collect();
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let mut attempts = 0;
    loop {
        let stored =
            secrets.get_opt(SECRET_NAME).await.map_err(|error| CertificateError::Secret(error.into()))?;
        let cause =
            match load(stored.as_ref().and_then(|secret| secret.data.as_ref()), &names, Timestamp::now()) {
                Ok(certificate) => return Ok(certificate),
                Err(cause) => cause,
            };
        attempts += 1;
        if attempts > MOST_ATTEMPTS {
            return Err(CertificateError::Issue(cause));
        }
        tracing::info!(cause, "issuing a certificate for the webhook");
        let data = Some(
            issue(&names, Timestamp::now()).map_err(|error| CertificateError::Issue(error.to_string()))?,
        );
        let written = match stored {
            Some(secret) => {
                secrets.replace(SECRET_NAME, &Default::default(), &Secret { data, ..secret }).await
            }
            None => {
                let metadata = ObjectMeta { name: Some(SECRET_NAME.into()), ..Default::default() };
                secrets.create(&Default::default(), &Secret { metadata, data, ..Default::default() }).await
            }
        };
        match written.map_err(Failure::from) {
            Err(failure) if failure.is(404) => return Err(CertificateError::NoNamespace(namespace.into())),
            Err(failure) if !failure.is(409) => return Err(CertificateError::Secret(failure)),
            _ => {}
        }
    }
}

/// Checks the stored certificate as the API server will, now and a month from now.
fn load(data: Option<&SecretData>, names: &[String], now: Timestamp) -> Result<Certificate, String> {
    let entry = |key: &str| {
        data.and_then(|data| data.get(key)).map(|bytes| &bytes.0[..]).ok_or(format!("no {key} is stored"))
    };
    let certificates = |key: &str| {
        CertificateDer::pem_slice_iter(entry(key)?)
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| format!("{key} is not PEM"))
    };
    let chain = certificates("tls.crt")?;
    let (leaf, intermediates) = chain.split_first().ok_or("tls.crt holds no certificate")?;
    let key = PrivateKeyDer::from_pem_slice(entry("tls.key")?).map_err(|_| "tls.key is not a PEM key")?;

    let provider = Arc::new(crypto_provider());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates("ca.crt")?);
    let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider.clone())
        .build()
        .map_err(|error| format!("ca.crt: {error}"))?;
    for name in names {
        let name = ServerName::try_from(name.as_str()).map_err(|error| format!("{name}: {error}"))?;
        for ahead in [Duration::ZERO, LEAST_LIFE_LEFT] {
            let time = UnixTime::since_unix_epoch(now.as_duration().unsigned_abs() + ahead);
            verifier
                .verify_server_cert(leaf, intermediates, &name, &[], time)
                .map_err(|error| error.to_string())?;
        }
    }
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain.clone(), key));
    let acceptor = Arc::new(config.map_err(|error| error.to_string())?).into();
    Ok(Certificate { acceptor, authority: entry("ca.crt")?.to_vec() })
}

/// The authority signs this one certificate, and its key is then thrown away.
fn issue(names: &[String], now: Timestamp) -> Result<SecretData, rcgen::Error> {
    let day = |offset: i64| {
        let date = Offset::UTC.to_datetime(now + SignedDuration::from_hours(24 * offset));
        rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
    };
    let parameters = |names: &[String], common_name: &str| {
        let mut parameters = CertificateParams::new(names)?;
        parameters.distinguished_name.push(DnType::CommonName, common_name);
        (parameters.not_before, parameters.not_after) = (day(-1), day(DAYS_VALID));
        Ok::<_, rcgen::Error>(parameters)
    };
    let mut authority = parameters(&[], "plimsoll webhook authority")?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let mut leaf = parameters(names, "plimsoll webhook")?;
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    let leaf = leaf.signed_by(&key, &authority)?;
    let entries = [("ca.crt", authority.pem()), ("tls.crt", leaf.pem()), ("tls.key", key.serialize_pem())];
    Ok(entries.into_iter().map(|(name, pem)| (name.into(), ByteString(pem.into_bytes()))).collect())
}

const DAYS_VALID: i64 = 3650;
const LEAST_LIFE_LEFT: Duration = Duration::from_hours(30 * 24);
const MOST_ATTEMPTS: u32 = 3;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_certificate_is_kept_only_while_it_is_good_for_every_name() {
        let now: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
        let names = ["plimsoll.plimsoll.svc", "127.0.0.1", "laptop.example"].map(String::from);
        let mut data = issue(&names[..2], now).unwrap();
        assert!(load(Some(&data), &names[..2], now).is_ok());
        assert!(load(Some(&data), &names, now).is_err(), "a new name");
        let near_the_end = now + SignedDuration::from_hours(24 * (DAYS_VALID - 10));
        assert!(load(Some(&data), &names[..2], near_the_end).is_err(), "about to expire");
        data.insert("tls.key".into(), issue(&names, now).unwrap().remove("tls.key").unwrap());
        assert!(load(Some(&data), &names[..2], now).is_err(), "another certificate's key");
    }
}
