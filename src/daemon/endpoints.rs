//! The state that the daemon's three HTTP servers share, and the routes for health checks, metrics and the webhook.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::stream;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited, StreamBody};
use hyper::{
    Method, Request, StatusCode,
    body::{Body, Bytes, Frame, Incoming},
    header::{CONNECTION, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS},
};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{
    sync::{Semaphore, watch},
    task::block_in_place,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    certificate::PeerTrust,
    dashboard::{self, Views},
    leadership::Role,
    server::Reply,
    supervisor::Supervisor,
    telemetry,
};
use crate::{
    actors::probe::{RegistrationStatus, WebhookError},
    actors::{ActorContext, webhook},
    cluster::Kind,
    feed::FeedState,
};

pub struct Endpoints {
    pub context: ActorContext,
    pub metrics: PrometheusHandle,
    pub registration: RegistrationStatus,
    /// Whether registration has ever succeeded. A later failure, as in an API server outage, must not make this replica
    /// unready and take the webhook out of its Service.
    pub was_registered: AtomicBool,
    pub supervisor: Supervisor,
    pub role: watch::Receiver<Role>,
    pub shutting_down: CancellationToken,
    pub views: Views,
    pub peer_trust: watch::Receiver<PeerTrust>,
    /// The webhook has a runtime of its own.
    pub main_runtime: tokio::runtime::Handle,
    pub ledgers: webhook::LedgerCache,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum NotReady {
    #[error("stopping")]
    Stopping,
    #[error("{0}")]
    Cache(FeedState),
    #[error("there are no valid settings; see the log")]
    NoSettings,
    #[error(transparent)]
    Webhook(WebhookError),
}

impl Endpoints {
    pub async fn health_and_metrics(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        match request.uri().path() {
            "/healthz" => probe_reply(self.supervisor.health()),
            "/readyz" => probe_reply(self.readiness()),
            "/metrics" => {
                let role = self.role.borrow().clone();
                let page = block_in_place(|| telemetry::render(&self.metrics, &self.context, &role));
                let chunks = StreamBody::new(stream::iter(page.map(|chunk| Ok(Frame::data(chunk.into())))));
                reply(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", chunks)
            }
            _ => text(StatusCode::NOT_FOUND, "this port serves /metrics, /healthz and /readyz"),
        }
    }

    pub async fn webhook(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let began = Instant::now();
        let route = match (request.method(), request.uri().path()) {
            (&Method::POST, "/mutate") => "mutate",
            (&Method::POST, "/validate") => "validate",
            (_, "/mutate" | "/validate") => {
                return text(StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview");
            }
            (&Method::GET, path) if path.starts_with(dashboard::FORWARDED) => {
                return self.dashboard_for_follower(request).await;
            }
            _ => return text(StatusCode::NOT_FOUND, "this port serves /mutate and /validate"),
        };
        let body = match read_body(request.into_body()).await {
            Ok(body) => body,
            Err((status, cause)) => return text(status, cause),
        };
        let review = if route == "mutate" {
            webhook::mutate(&self.context, &self.ledgers, &body).await
        } else {
            webhook::validate(&body)
        };
        metrics::histogram!("plimsoll_admission_duration_seconds", "route" => route).record(began.elapsed());
        let mut answer = match review {
            Ok(review) => reply(StatusCode::OK, "application/json", Full::from(review)),
            Err(error) => text(StatusCode::BAD_REQUEST, format!("not an AdmissionReview: {error}")),
        };
        // Closing the connection makes the API server reconnect through the Service, which soon routes only to other
        // replicas.
        if self.shutting_down.is_cancelled() {
            answer.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        answer
    }

    pub(super) fn readiness(&self) -> Result<(), NotReady> {
        if self.shutting_down.is_cancelled() {
            return Err(NotReady::Stopping);
        }
        self.context.store.synced(Kind::CORE).map_err(NotReady::Cache)?;
        self.context.settings().ok_or(NotReady::NoSettings)?;
        let registration = self.registration.borrow().clone();
        if self.was_registered.fetch_or(registration.is_ok(), Ordering::Relaxed) {
            Ok(())
        } else {
            registration.map_err(NotReady::Webhook)
        }
    }
}

fn probe_reply(state: Result<(), impl ToString>) -> Reply {
    state.map_or_else(
        |cause| text(StatusCode::SERVICE_UNAVAILABLE, cause.to_string()),
        |()| text(StatusCode::OK, "ok"),
    )
}

async fn read_body(body: Incoming) -> Result<String, (StatusCode, String)> {
    let too_large =
        || (StatusCode::PAYLOAD_TOO_LARGE, format!("a review may be at most {} MiB", MAX_REVIEW_BYTES >> 20));
    if body.size_hint().lower() > MAX_REVIEW_BYTES as u64 {
        return Err(too_large());
    }
    let length = body.size_hint().upper().unwrap_or(MAX_REVIEW_BYTES as u64);
    let reading = async {
        // Only a few large reviews are read at a time, to bound memory. Small reviews never wait for a permit, because
        // the connection limit already bounds their memory.
        let _permit = if length > LARGE_REVIEW_BYTES { LARGE_REVIEWS.acquire().await.ok() } else { None };
        Limited::new(body, MAX_REVIEW_BYTES).collect().await
    };
    match timeout(BODY_DEADLINE, reading).await {
        Ok(Ok(body)) => String::from_utf8(body.to_bytes().into())
            .map_err(|_| (StatusCode::BAD_REQUEST, "the body is not UTF-8 text".into())),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err((StatusCode::BAD_REQUEST, format!("cannot read the body: {error}"))),
        Err(_) => {
            Err((StatusCode::REQUEST_TIMEOUT, format!("the body took over {}s", BODY_DEADLINE.as_secs())))
        }
    }
}

pub(super) fn text(status: StatusCode, message: impl AsRef<str>) -> Reply {
    reply(status, "text/plain; charset=utf-8", Full::from(format!("{}\n", message.as_ref().trim_end())))
}

pub(super) fn reply(
    status: StatusCode,
    content_type: &'static str,
    body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Reply {
    let mut reply = Reply::new(body.boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    reply
}

/// The API server accepts objects of up to 3 MiB, and the review of an update contains two objects.
const MAX_REVIEW_BYTES: usize = 7 << 20;
const BODY_DEADLINE: Duration = Duration::from_secs(5);
const LARGE_REVIEW_BYTES: u64 = 128 << 10;
static LARGE_REVIEWS: Semaphore = Semaphore::const_new(8);
