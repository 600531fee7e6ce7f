//! Makes a certificate, and checks a stored one as the API server will.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use base64::prelude::*;
use jiff::{SignedDuration, Timestamp, tz::Offset};
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use rustls::{
    CertificateError, Error, RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};

#[derive(Clone)]
pub struct Certificate {
    pub key: Arc<CertifiedKey>,
    /// What the API server must trust.
    pub authorities: Vec<CertificateDer<'static>>,
    pub expires: Timestamp,
}

/// ring, which kube and rcgen use too, so that the binary holds one implementation.
#[allow(deprecated, reason = "rustls deprecates ring only for its lack of post-quantum key exchange")]
pub fn crypto_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub type SecretData = BTreeMap<String, ByteString>;

/// No error quotes the data, which holds a key.
pub fn load(data: Option<&SecretData>, names: &[String], now: Timestamp) -> Result<Certificate, String> {
    let entry = |key: &str| data.and_then(|data| data.get(key)).map_or(&[][..], |bytes| &bytes.0);
    let chain = certificates(entry("tls.crt"));
    let (leaf, intermediates) = chain.split_first().ok_or("tls.crt holds no certificate")?;
    let key = PrivateKeyDer::from_pem_slice(entry("tls.key")).map_err(|_| "tls.key holds no key")?;
    let mut authorities = certificates(entry("ca.crt"));
    if authorities.is_empty() {
        authorities.extend(chain.last().cloned());
    }

    let (provider, mut roots) = (Arc::new(crypto_provider()), RootCertStore::empty());
    roots.add_parsable_certificates(authorities.clone());
    let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider.clone());
    let verifier = verifier.build().map_err(|error| format!("ca.crt: {error}"))?;
    let mut expires = Timestamp::MAX;
    for name in names {
        let name = ServerName::try_from(name.as_str()).map_err(|error| format!("{name}: {error}"))?;
        let verify_at = |time: Timestamp| {
            let time = UnixTime::since_unix_epoch(Duration::from_secs(time.as_second().unsigned_abs()));
            verifier.verify_server_cert(leaf, intermediates, &name, &[], time)
        };
        verify_at(now).map_err(|error| error.to_string())?;
        // The verifier tells the end of a certificate's life only by refusing it.
        if let Err(Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) =
            verify_at(Timestamp::MAX)
        {
            expires = Timestamp::from_second(not_after.as_secs() as i64).unwrap_or(Timestamp::MAX);
        }
    }
    let key =
        CertifiedKey::from_der(chain, key, &provider).map_err(|_| "tls.key is not the key of tls.crt")?;
    Ok(Certificate { key: Arc::new(key), authorities, expires })
}

/// Whatever else the text holds is skipped.
pub fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).map_while(Result::ok).collect()
}

pub fn to_pem(certificate: &CertificateDer) -> String {
    let lines = certificate.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n");
    format!("-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n", lines.collect::<String>())
}

/// The authority signs this one certificate, and its key is then thrown away.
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
    fn a_stored_certificate_is_kept_only_while_it_is_good_for_every_name() {
        let now: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
        let names = ["plimsoll.plimsoll.svc", "127.0.0.1", "laptop.example"].map(String::from);
        let mut data = issue(&names[..2], now).unwrap();
        assert!(load(Some(&data), &names[..2], now).is_ok());
        assert!(load(Some(&data), &names, now).is_err(), "a new name");
        let expires = load(Some(&data), &names[..2], now).unwrap().expires;
        assert_eq!(expires.to_string(), "2027-01-01T00:00:00Z");
        assert!(load(Some(&data), &names[..2], expires + SignedDuration::from_secs(1)).is_err());
        data.insert("tls.key".into(), issue(&names, now).unwrap().remove("tls.key").unwrap());
        assert!(load(Some(&data), &names[..2], now).is_err(), "another certificate's key");
    }
}
