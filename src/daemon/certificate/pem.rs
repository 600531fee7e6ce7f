//! Issues a certificate, and validates a stored certificate in the same way as the API server.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use base64::prelude::*;
use jiff::{SignedDuration, Timestamp, tz::Offset};
use k8s_openapi::ByteString;
use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use rustls::{
    Error, RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::parse_x509_certificate;

#[derive(Clone)]
pub struct Certificate {
    pub key: Arc<CertifiedKey>,
    /// The CA certificates that the API server must trust.
    pub authorities: Vec<CertificateDer<'static>>,
    pub expires: Timestamp,
    /// Only a holder of the private key can compute this.
    pub token: String,
}

/// The CAs are compared too, because a CA can be renewed while the leaf certificate stays the same.
impl PartialEq for Certificate {
    fn eq(&self, other: &Self) -> bool {
        (&self.key.cert, &self.authorities) == (&other.key.cert, &other.authorities)
    }
}

/// Uses ring, as kube and rcgen do, so that the binary contains only one crypto library.
#[allow(deprecated, reason = "rustls deprecates ring only for its lack of post-quantum key exchange")]
pub fn crypto_provider() -> CryptoProvider {
    use rustls::crypto::ring::{default_provider, kx_group};
    // The default begins with P-384, whose handshake takes over a millisecond. Each read of a kubelet makes a handshake.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    CryptoProvider { kx_groups, ..default_provider() }
}

type SecretData = BTreeMap<String, ByteString>;

/// Why a stored certificate cannot be used. No message quotes the Secret's data, because it contains a private key.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unusable {
    #[error("tls.crt holds no certificate")]
    NoCertificate,
    #[error("tls.key holds no key")]
    NoKey,
    #[error("tls.key is not the key of tls.crt")]
    WrongKey,
    #[error("ca.crt: {0}")]
    InvalidAuthority(String),
    #[error("the authority of tls.crt expired at {0}")]
    AuthorityExpired(Timestamp),
    #[error("{0} is not a host name")]
    InvalidName(String),
    #[error("{}", describe(.0))]
    Rejected(Error),
}

pub fn load(data: Option<&SecretData>, names: &[String], now: Timestamp) -> Result<Certificate, Unusable> {
    let entry = |key: &str| data.and_then(|data| data.get(key)).map_or(&[][..], |bytes| &bytes.0);
    let chain = certificates(entry("tls.crt"));
    let (leaf, intermediates) = chain.split_first().ok_or(Unusable::NoCertificate)?;
    let key = PrivateKeyDer::from_pem_slice(entry("tls.key")).map_err(|_| Unusable::NoKey)?;
    let mut authorities = certificates(entry("ca.crt"));
    if authorities.is_empty() {
        authorities.extend(chain.last().cloned());
    }

    let provider = Arc::new(crypto_provider());
    let verifier_for = |authorities: &[CertificateDer<'static>]| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.to_vec());
        let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider.clone());
        verifier.build().map_err(|error| Unusable::InvalidAuthority(error.to_string()))
    };
    let verifier = verifier_for(&authorities)?;
    let mut expires = Timestamp::MAX;
    for name in names {
        let name = ServerName::try_from(name.as_str()).map_err(|_| Unusable::InvalidName(name.clone()))?;
        let verify = |verifier: &WebPkiServerVerifier| {
            verifier.verify_server_cert(leaf, intermediates, &name, &[], unix(now))
        };
        verify(&verifier).map_err(Unusable::Rejected)?;
        // Unlike rustls, the API server also checks the expiry of the CA certificate.
        let signers = authorities
            .chunks(1)
            .filter(|authority| verifier_for(authority).is_ok_and(|verifier| verify(&verifier).is_ok()));
        let trusted_until = signers.flatten().map(expiry).max().unwrap_or(Timestamp::MAX);
        if trusted_until < now {
            return Err(Unusable::AuthorityExpired(trusted_until));
        }
        // Expired certificates in the chain are ignored, because verification succeeded without them.
        expires = chain.iter().map(expiry).filter(|end| *end >= now).fold(trusted_until, Timestamp::min);
    }
    let secret = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, key.secret_der());
    let token = format!("Bearer {}", BASE64_STANDARD.encode(ring::hmac::sign(&secret, b"plimsoll replica")));
    let key = CertifiedKey::from_der(chain, key, &provider).map_err(|_| Unusable::WrongKey)?;
    Ok(Certificate { key: Arc::new(key), authorities, expires, token })
}

fn expiry(certificate: &CertificateDer) -> Timestamp {
    let not_after =
        parse_x509_certificate(certificate).map(|(_, parsed)| parsed.validity().not_after.timestamp());
    not_after.ok().and_then(|second| Timestamp::from_second(second).ok()).unwrap_or(Timestamp::MAX)
}

fn unix(time: Timestamp) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(time.as_second().unsigned_abs()))
}

/// Explains how to fix the common mistakes made with openssl. It matches on the error's text, because rustls has no
/// variants for two of them.
fn describe(error: &Error) -> String {
    let text = error.to_string();
    let mistakes = [
        ("CaUsedAsEndEntity", "tls.crt is marked as an authority; issue it with basicConstraints=CA:FALSE"),
        ("UnsupportedCertVersion", "tls.crt has no extensions; issue it with a subjectAltName"),
        ("UnknownIssuer", "ca.crt does not hold the authority that signed tls.crt"),
    ];
    mistakes
        .into_iter()
        .find(|(error_name, _)| text.contains(error_name))
        .map_or(text, |(_, advice)| advice.into())
}

/// Parses the certificates in PEM text, and skips any other content.
pub fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).map_while(Result::ok).collect()
}

pub fn to_pem(certificate: &CertificateDer) -> String {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    pem::encode_config(&Pem::new("CERTIFICATE", certificate.to_vec()), config)
}

/// Creates a CA and a serving certificate. The CA signs only this certificate, and its key is then discarded.
pub fn issue(names: &[String], now: Timestamp) -> Result<SecretData, rcgen::Error> {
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

const DAYS_VALID: i64 = 365;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_certificate_is_usable_only_while_it_is_valid_for_every_name() {
        let now: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
        let names = ["plimsoll.plimsoll.svc", "127.0.0.1", "laptop.example"].map(String::from);
        let mut data = issue(&names[..2], now).unwrap();
        assert!(load(Some(&data), &names[..2], now).is_ok());
        assert!(load(Some(&data), &names, now).is_err(), "a new name");
        let expires = load(Some(&data), &names[..2], now).unwrap().expires;
        assert_eq!(expires.to_string(), "2027-01-01T00:00:00Z");
        assert!(load(Some(&data), &names[..2], expires + SignedDuration::from_secs(1)).is_err());
        let mut retrusted = data.clone();
        retrusted.get_mut("ca.crt").unwrap().0.extend(&issue(&names, now).unwrap()["ca.crt"].0);
        let [before, after] = [&data, &retrusted].map(|it| load(Some(it), &names[..2], now).unwrap());
        assert!(before != after, "a change of authorities alone is a change");
        data.insert("tls.key".into(), issue(&names, now).unwrap().remove("tls.key").unwrap());
        assert!(load(Some(&data), &names[..2], now).is_err(), "another certificate's key");
    }

    #[test]
    fn a_users_certificate_expires_with_its_ca_and_must_not_be_a_ca() {
        let names = ["plimsoll.plimsoll.svc".to_owned()];
        let until = |year, is_ca| {
            let mut parameters = CertificateParams::new(&names[..]).unwrap();
            parameters.distinguished_name.push(DnType::CommonName, format!("until {year}"));
            (parameters.not_after, parameters.is_ca) = (rcgen::date_time_ymd(year, 1, 1), is_ca);
            parameters
        };
        let authority = |year| {
            let parameters = until(year, IsCa::Ca(BasicConstraints::Unconstrained));
            CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
        };
        let expiry = |year: i32, authorities: &str, leaf: &str, key: &KeyPair| {
            let entries = [("ca.crt", authorities), ("tls.crt", leaf), ("tls.key", &key.serialize_pem())];
            let data = entries.map(|(name, pem)| (name.into(), ByteString(pem.into()))).into();
            let now = format!("{year}-06-01T00:00:00Z").parse().unwrap();
            load(Some(&data), &names, now).map(|it| it.expires.to_string())
        };
        let (signer, key) = (authority(2028), KeyPair::generate().unwrap());
        let leaf = until(2030, IsCa::NoCa).signed_by(&key, &signer).unwrap().pem();
        let bundle = [authority(2020).pem(), signer.pem(), authority(2040).pem()].concat();
        assert_eq!(expiry(2026, &bundle, &leaf, &key).unwrap(), "2028-01-01T00:00:00Z");
        assert!(
            expiry(2028, &bundle, &leaf, &key).unwrap_err().to_string().contains("expired at 2028-01-01")
        );
        assert!(expiry(2026, "", &signer.pem(), signer.key()).unwrap_err().to_string().contains("CA:FALSE"));
        assert!(expiry(2026, "", &leaf, &key).unwrap_err().to_string().starts_with("ca.crt does not hold"));

        let self_signed = until(2030, IsCa::ExplicitNoCa).self_signed(&key).unwrap().pem();
        assert_eq!(expiry(2026, "", &self_signed, &key).unwrap(), "2030-01-01T00:00:00Z");
    }
}
