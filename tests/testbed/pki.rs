use std::sync::Arc;

use base64::prelude::*;
use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, crypto::CryptoProvider, pki_types::PrivatePkcs8KeyDer};
use tokio_rustls::TlsAcceptor;

/// Signs the certificates of the API server and of the simulated services.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, "testbed");
        Self(CertifiedIssuer::self_signed(parameters, key()).unwrap())
    }

    /// PEM in base64, as kubeconfigs and `caBundle` fields hold it.
    pub fn bundle(&self) -> String {
        BASE64_STANDARD.encode(self.pem())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, name: &str) -> (Certificate, KeyPair) {
        self.sign(CertificateParams::new([name.into()]).unwrap())
    }

    pub fn sign(&self, parameters: CertificateParams) -> (Certificate, KeyPair) {
        let key = key();
        (parameters.signed_by(&key, &self.0).unwrap(), key)
    }

    pub fn acceptor(&self, name: &str) -> TlsAcceptor {
        let (certificate, key) = self.issue(name);
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        Arc::new(
            builder.with_no_client_auth().with_single_cert(vec![certificate.der().clone()], key).unwrap(),
        )
        .into()
    }
}

#[allow(deprecated, reason = "ring is the one provider in the build")]
pub fn provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    // The order of Go, in which kubelets are written.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..default_provider() })
}

/// The curve of a real kubelet's serving certificate.
fn key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}
