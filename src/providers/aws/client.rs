//! Makes signed calls to AWS. Each call has a deadline, and is retried where that is safe.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use aws_smithy_runtime_api::client::{http::HttpConnector, orchestrator::HttpRequest};
use backon::{ExponentialBuilder, Retryable};
use http_body_util::{BodyExt, Limited};
use hyper::{Request, Response, body::Bytes};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::timeout;
use tower::BoxError;

use super::{
    CallError, CallErrorKind,
    access::{Access, Service},
    look_ups::LookUps,
};
use crate::model::{root_cause, shortened};

pub struct Client {
    pub access: Access,
    pub look_ups: LookUps,
}

pub type Parameters = Vec<(String, String)>;

/// One API call. It is a POST of `body` if there is one, and otherwise a GET of `path`.
struct Call<'a> {
    service: Service,
    action: &'a str,
    path: &'a str,
    headers: Vec<(&'static str, &'a str)>,
    body: Option<String>,
}

impl Client {
    pub fn new(access: Access) -> Self {
        Self { access, look_ups: LookUps::default() }
    }
    pub async fn read<T: DeserializeOwned>(
        &self,
        service: Service,
        action: &str,
        parameters: &Parameters,
    ) -> Result<T, CallError> {
        let call = Call::query(service, action, parameters);
        let body = retried(|| self.send(&call), |error| error.kind != CallErrorKind::Refused).await?;
        quick_xml::de::from_reader(&body[..]).map_err(|error| call.malformed(error))
    }

    /// Reads every page of a list. `items` splits a page into its items and the token for the next page.
    pub async fn read_pages<Page: DeserializeOwned, T>(
        &self,
        service: Service,
        action: &str,
        parameters: &Parameters,
        items: impl Fn(Page) -> (Vec<T>, String),
    ) -> Result<Vec<T>, CallError> {
        let (mut all, mut request) = (Vec::new(), parameters.clone());
        for _ in 0..MAX_PAGES {
            let (more, token) = items(self.read(service, action, &request).await?);
            all.extend(more);
            if token.is_empty() {
                return Ok(all);
            }
            request.splice(parameters.len().., [("NextToken".into(), token)]);
        }
        Err(CallError::refused(format!("{action} has more than {MAX_PAGES} pages")))
    }

    pub async fn read_json<T: DeserializeOwned>(
        &self,
        service: Service,
        action: &str,
        path: &str,
    ) -> Result<T, CallError> {
        self.call_json(Call { service, action, path, headers: Vec::new(), body: None }).await
    }

    /// For a service that speaks AWS's JSON 1.1 protocol, in which `target` names the action.
    pub async fn post_json<T: DeserializeOwned>(
        &self,
        service: Service,
        action: &str,
        target: &str,
        request: &serde_json::Value,
    ) -> Result<T, CallError> {
        let headers = vec![("content-type", "application/x-amz-json-1.1"), ("x-amz-target", target)];
        self.call_json(Call { service, action, path: "/", headers, body: Some(request.to_string()) }).await
    }

    async fn call_json<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, CallError> {
        let body = retried(|| self.send(&call), |error| error.kind != CallErrorKind::Refused).await?;
        serde_json::from_slice(&body).map_err(|error| call.malformed(error))
    }

    /// Makes an Auto Scaling call that changes something. It is retried only if the failed attempt is known to have
    /// had no effect, and only while `may_write` returns true.
    pub async fn write(
        &self,
        action: &str,
        parameters: &Parameters,
        may_write: &(dyn Fn() -> bool + Sync),
    ) -> Result<(), CallError> {
        let call = Call::query(Service::AutoScaling, action, parameters);
        retried(|| self.send(&call), |error| error.kind == CallErrorKind::NotApplied && may_write())
            .await
            .map(drop)
    }

    async fn send(&self, call: &Call<'_>) -> Result<Bytes, CallError> {
        let credentials = self.access.credentials().await?;
        let exchange = async {
            let request = HttpRequest::try_from(self.signed(call, credentials)?.map(Into::into))?;
            let (head, body) = self.access.connector.call(request).await?.try_into_http1x()?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes();
            Ok::<_, BoxError>(Response::from_parts(head, body))
        };
        match timeout(DEADLINE, exchange).await {
            Ok(Ok(reply)) if reply.status().is_success() => Ok(reply.into_body()),
            Ok(Ok(reply)) => Err(call.refused(&reply)),
            Ok(Err(error)) => Err(call.error(CallErrorKind::Unanswered, root_cause(&*error))),
            Err(_) => {
                Err(call
                    .error(CallErrorKind::Unanswered, format!("no answer within {}s", DEADLINE.as_secs())))
            }
        }
    }

    fn signed(
        &self,
        Call { service, path, headers, body, .. }: &Call<'_>,
        credentials: Credentials,
    ) -> Result<Request<Vec<u8>>, BoxError> {
        let (identity, url) = (credentials.into(), self.access.endpoint(*service) + path);
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(self.access.region_of(*service))
            .name(service.name())
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()?;
        let (method, body) = body.as_ref().map_or(("GET", &[][..]), |body| ("POST", body.as_bytes()));
        let signable =
            SignableRequest::new(method, &url, headers.iter().copied(), SignableBody::Bytes(body))?;
        let (signature, _) = sign(signable, &parameters.into())?.into_parts();
        let request = Request::builder().method(method).uri(url);
        let mut request = headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .body(body.to_vec())?;
        signature.apply_to_request_http1x(&mut request);
        Ok(request)
    }
}

impl<'a> Call<'a> {
    fn query(service: Service, action: &'a str, parameters: &Parameters) -> Self {
        let version = if service == Service::Ec2 { "2016-11-15" } else { "2011-01-01" };
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs([("Action", action), ("Version", version)]).extend_pairs(parameters);
        let headers = vec![("content-type", "application/x-www-form-urlencoded; charset=utf-8")];
        Self { service, action, path: "/", headers, body: Some(form.finish()) }
    }

    fn error(&self, kind: CallErrorKind, cause: String) -> CallError {
        CallError { kind, message: format!("{}:{}: {cause}", self.service.name(), self.action) }
    }

    fn malformed(&self, error: impl ToString) -> CallError {
        self.error(
            CallErrorKind::Refused,
            format!("the reply cannot be decoded: {}", shortened(&error.to_string())),
        )
    }

    fn refused(&self, reply: &Response<Bytes>) -> CallError {
        let (status, body) = (reply.status(), &reply.body()[..]);
        let from_xml = quick_xml::de::from_reader(body).ok().and_then(|parsed: ErrorReply| {
            parsed.error.or(parsed.errors.into_iter().flat_map(|list| list.error).next())
        });
        let ErrorDetail { mut code, message } =
            from_xml.or_else(|| serde_json::from_slice(body).ok()).unwrap_or_default();
        if let Some(named) = reply.headers().get("x-amzn-errortype").and_then(|header| header.to_str().ok()) {
            code = named.split(':').next().unwrap_or_default().into();
        }
        let kind = match status.as_u16() {
            _ if code.contains("Throttl") || BUSY_CODES.contains(&&*code) => CallErrorKind::NotApplied,
            429 => CallErrorKind::NotApplied,
            500.. => CallErrorKind::Unanswered,
            _ => CallErrorKind::Refused,
        };
        // The rest of a signature error quotes the request, including the session token, so it is cut off.
        let message = message.split("The Canonical String").next().and_then(|text| text.lines().next());
        let cause = match message.filter(|text| !text.is_empty()) {
            Some(message) => format!("{code}: {message}"),
            None => format!("{code} {status}"),
        };
        self.error(kind, shortened(cause.trim_start_matches(": ")))
    }
}

/// Auto Scaling replies with `error`, and EC2 with `errors`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorReply {
    error: Option<ErrorDetail>,
    errors: Option<ErrorList>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorList {
    error: Vec<ErrorDetail>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorDetail {
    #[serde(alias = "__type")]
    code: String,
    #[serde(alias = "message")]
    message: String,
}

async fn retried<F: Future<Output = Result<Bytes, CallError>>>(
    attempt: impl FnMut() -> F,
    may_repeat: impl FnMut(&CallError) -> bool,
) -> Result<Bytes, CallError> {
    let pauses =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(3).with_jitter();
    attempt.retry(pauses).when(may_repeat).await
}

/// Error codes with which AWS rejects a call for now, without carrying it out.
const BUSY_CODES: [&str; 5] = [
    "RequestLimitExceeded",
    "TooManyRequestsException",
    "PriorRequestNotComplete",
    "ResourceContention",
    "ScalingActivityInProgress",
];
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 32 << 20;
const MAX_PAGES: usize = 100;
