//! Finds the AWS region, endpoints and credentials.

use std::time::{Duration, SystemTime};

use aws_config::{BehaviorVersion, Region};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, SharedCredentialsProvider, error::CredentialsError},
};
use aws_smithy_http_client::{
    Builder, Connector,
    proxy::ProxyConfig,
    tls::{self, rustls_provider::CryptoMode},
};
use aws_smithy_runtime_api::client::http::HttpConnectorSettings;
use tokio::sync::Mutex;

use super::CallError;
use crate::model::{is_dns_label, root_cause, shortened};

pub struct Access {
    pub region: String,
    pub connector: Connector,
    /// If set, every service is called at this endpoint instead of the environment's or the region's.
    endpoint: Option<String>,
    chain: SharedCredentialsProvider,
    /// The current credentials, and the time at which to renew them.
    cached: Mutex<Option<(Credentials, SystemTime)>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    AutoScaling,
    Ec2,
    Eks,
}

impl Access {
    /// Uses AWS's standard credential chain: environment variables, profiles, a web identity (IRSA), a container
    /// endpoint (Pod Identity), and last the instance's role. An empty `region` is looked up too.
    pub async fn standard(region: &str) -> Result<Self, CallError> {
        let client = Builder::new().build_with_connector_fn(|settings, _| connector(settings.cloned()));
        let mut loader = aws_config::defaults(BehaviorVersion::latest()).http_client(client);
        if !region.is_empty() {
            loader = loader.region(Region::new(region.to_owned()));
        }
        let config = loader.load().await;
        let region = config.region().map(Region::to_string).filter(|region| is_dns_label(region));
        let found = region.zip(config.credentials_provider());
        let (region, chain) =
            found.ok_or_else(|| CallError::refused("the region is unknown; set nodes.aws.region"))?;
        Ok(Self::new(region, chain, None))
    }

    pub fn new(region: String, chain: impl ProvideCredentials + 'static, endpoint: Option<String>) -> Self {
        let chain = SharedCredentialsProvider::new(chain);
        Self { region, connector: connector(None), endpoint, chain, cached: Mutex::default() }
    }

    pub fn endpoint(&self, service: Service) -> String {
        let (region, variable) =
            (&self.region, |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty()));
        let domain = match region.split('-').next() {
            Some("cn") => "amazonaws.com.cn",
            Some("eusc") => "amazonaws.eu",
            _ => "amazonaws.com",
        };
        let service_variable = match service {
            Service::AutoScaling => "AWS_ENDPOINT_URL_AUTO_SCALING",
            Service::Ec2 => "AWS_ENDPOINT_URL_EC2",
            Service::Eks => "AWS_ENDPOINT_URL_EKS",
        };
        let given = self
            .endpoint
            .clone()
            .or_else(|| variable(service_variable))
            .or_else(|| variable("AWS_ENDPOINT_URL"));
        given.map_or(format!("https://{}.{region}.{domain}", service.name()), |url| {
            url.trim_end_matches('/').into()
        })
    }

    /// Returns the cached credentials, and renews them halfway to their expiry or after `MAX_CREDENTIALS_AGE`. If
    /// renewal fails, the old credentials are used until they expire.
    pub async fn credentials(&self) -> Result<Credentials, CallError> {
        let (mut cached, now) = (self.cached.lock().await, SystemTime::now());
        if let Some((credentials, _)) = cached.as_ref().filter(|(_, due)| now < *due) {
            return Ok(credentials.clone());
        }
        match self.chain.provide_credentials().await {
            Ok(fresh) => {
                let renew_after = fresh
                    .expiry()
                    .map_or(MAX_CREDENTIALS_AGE, |expiry| expiry.duration_since(now).unwrap_or_default() / 2);
                Ok(cached.insert((fresh, now + renew_after.min(MAX_CREDENTIALS_AGE))).0.clone())
            }
            Err(error) => {
                let valid =
                    cached.as_ref().filter(|(old, _)| old.expiry().is_some_and(|expiry| now < expiry));
                valid.map(|(credentials, _)| credentials.clone()).ok_or_else(|| match error {
                    CredentialsError::CredentialsNotLoaded(_) => CallError::refused(
                        "no AWS credentials were found; give plimsoll's ServiceAccount a role, through IRSA or Pod Identity",
                    ),
                    other => CallError::refused(format!("cannot get AWS credentials: {}", shortened(&root_cause(&other)))),
                })
            }
        }
    }
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::AutoScaling => "autoscaling",
            Self::Ec2 => "ec2",
            Self::Eks => "eks",
        }
    }
}

fn connector(settings: Option<HttpConnectorSettings>) -> Connector {
    let mut builder = Connector::builder().proxy_config(ProxyConfig::from_env());
    builder.set_connector_settings(settings);
    builder.tls_provider(tls::Provider::Rustls(CryptoMode::Ring)).build()
}

const MAX_CREDENTIALS_AGE: Duration = Duration::from_mins(15);
