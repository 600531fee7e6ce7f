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
use tokio::{sync::Mutex, time::timeout};

use super::{
    CallError, CallErrorKind,
    endpoints::{self, EndpointVariant},
};
use crate::model::{is_dns_label, root_cause, shortened};

pub struct Access {
    pub region: String,
    pub connector: Connector,
    /// If set, every service is called at this endpoint instead of the environment's or the region's.
    endpoint: Option<String>,
    variant: EndpointVariant,
    chain: SharedCredentialsProvider,
    /// The current credentials, and the time at which to renew them.
    cached: Mutex<Option<(Credentials, SystemTime)>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    AutoScaling,
    Ec2,
    Eks,
    Pricing,
}

impl Access {
    /// Uses AWS's standard credential chain: environment variables, profiles (with SSO and `credential_process`), a web
    /// identity (IRSA), a container endpoint (Pod Identity), and last the instance's role. An empty `region` is looked
    /// up too.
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
        let variant = EndpointVariant {
            is_fips: config.use_fips().unwrap_or_default(),
            is_dual_stack: config.use_dual_stack().unwrap_or_default(),
        };
        Ok(Self { variant, ..Self::new(region, chain, None) })
    }

    pub fn new(region: String, chain: impl ProvideCredentials + 'static, endpoint: Option<String>) -> Self {
        let chain = SharedCredentialsProvider::new(chain);
        Self {
            region,
            connector: connector(None),
            endpoint,
            variant: EndpointVariant::default(),
            chain,
            cached: Mutex::default(),
        }
    }

    pub fn region_of(&self, service: Service) -> &str {
        endpoints::pricing_region(&self.region)
            .filter(|_| service == Service::Pricing)
            .unwrap_or(&self.region)
    }

    pub fn endpoint(&self, service: Service) -> String {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let service_variable = match service {
            Service::AutoScaling => "AWS_ENDPOINT_URL_AUTO_SCALING",
            Service::Ec2 => "AWS_ENDPOINT_URL_EC2",
            Service::Eks => "AWS_ENDPOINT_URL_EKS",
            Service::Pricing => "AWS_ENDPOINT_URL_PRICING",
        };
        let given = self
            .endpoint
            .clone()
            .or_else(|| variable(service_variable))
            .or_else(|| variable("AWS_ENDPOINT_URL"));
        given.map_or(endpoints::url(service, self.region_of(service), self.variant), |url| {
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
        match self.fetch_credentials().await {
            Ok(fresh) => {
                let renew_after = fresh
                    .expiry()
                    .map_or(MAX_CREDENTIALS_AGE, |expiry| expiry.duration_since(now).unwrap_or_default() / 2);
                Ok(cached.insert((fresh, now + renew_after.min(MAX_CREDENTIALS_AGE))).0.clone())
            }
            Err(error) => {
                let (old, due) = cached.as_mut().ok_or_else(|| error.clone())?;
                let expiry = old.expiry().filter(|expiry| SystemTime::now() < *expiry).ok_or(error)?;
                *due = expiry.min(SystemTime::now() + RENEWAL_RETRY_DELAY);
                Ok(old.clone())
            }
        }
    }

    async fn fetch_credentials(&self) -> Result<Credentials, CallError> {
        let message = |cause: String| format!("cannot get AWS credentials: {cause}");
        match timeout(CREDENTIALS_DEADLINE, self.chain.provide_credentials()).await {
            Ok(Ok(credentials)) => Ok(credentials),
            Ok(Err(CredentialsError::CredentialsNotLoaded(_))) => Err(CallError::refused(
                "no AWS credentials were found; give plimsoll's ServiceAccount a role, through IRSA or Pod Identity",
            )),
            Ok(Err(error)) => Err(CallError::refused(message(shortened(&root_cause(&error))))),
            Err(_) => Err(CallError {
                kind: CallErrorKind::NotApplied,
                message: message(format!(
                    "their source, such as STS, gave no answer within {}s",
                    CREDENTIALS_DEADLINE.as_secs()
                )),
            }),
        }
    }
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::AutoScaling => "autoscaling",
            Self::Ec2 => "ec2",
            Self::Eks => "eks",
            Self::Pricing => "pricing",
        }
    }
}

fn connector(settings: Option<HttpConnectorSettings>) -> Connector {
    let mut builder = Connector::builder().proxy_config(ProxyConfig::from_env());
    builder.set_connector_settings(settings);
    builder.tls_provider(tls::Provider::Rustls(CryptoMode::Ring)).build()
}

const CREDENTIALS_DEADLINE: Duration = Duration::from_secs(10);
const RENEWAL_RETRY_DELAY: Duration = Duration::from_mins(1);
const MAX_CREDENTIALS_AGE: Duration = Duration::from_mins(15);
