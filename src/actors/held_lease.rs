//! The leader's permission to write, which expires unless it is renewed, and the heartbeat that shows whether an actor
//! is making progress.

use std::sync::Arc;

use hyper::{Method, Request};
use kube::{Client, client::Body};
use tokio::{sync::watch, time::Instant};
use tower::BoxError;

/// The Lease as its holder sees it: valid until a deadline on the monotonic clock. Once the deadline has passed, it
/// cannot be extended.
#[derive(Clone)]
pub struct HeldLease(watch::Sender<Instant>);

/// The time at which a busy actor last made progress, or `None` while the actor waits for work.
#[derive(Clone, Default)]
pub struct Heartbeat(Arc<watch::Sender<Option<Instant>>>);

impl HeldLease {
    pub fn until(deadline: Instant) -> Self {
        Self(watch::Sender::new(deadline))
    }

    pub fn deadline(&self) -> Instant {
        *self.0.borrow()
    }

    pub fn is_valid(&self) -> bool {
        Instant::now() < self.deadline()
    }

    pub fn extend(&self, deadline: Instant) {
        self.0.send_modify(|old| *old = if Instant::now() < *old { deadline } else { *old });
    }

    pub fn revoke(&self) {
        self.0.send_replace(Instant::now());
    }

    /// Wraps a client so that it checks the Lease just before each write. A process that was frozen between deciding
    /// and acting then writes nothing when it resumes. Every request also counts as progress on `heartbeat`.
    pub fn guard(&self, inner: Client, heartbeat: &Heartbeat) -> Client {
        let (held_lease, heartbeat, namespace) =
            (self.clone(), heartbeat.clone(), inner.default_namespace().to_owned());
        let service = tower::service_fn(move |request: Request<Body>| {
            let (inner, held_lease) = (inner.clone(), held_lease.clone());
            heartbeat.record_progress();
            async move {
                if request.method() != Method::GET && !held_lease.is_valid() {
                    return Err(BoxError::from("this replica no longer leads"));
                }
                Ok(inner.send(request).await?)
            }
        });
        Client::new(service, namespace)
    }
}

impl Heartbeat {
    pub fn mark_idle(&self) {
        self.0.send_replace(None);
    }

    pub fn mark_busy(&self) {
        self.0.send_replace(Some(Instant::now()));
    }

    pub fn last_progress(&self) -> Option<Instant> {
        *self.0.borrow()
    }

    fn record_progress(&self) {
        self.0.send_modify(|last| *last = last.map(|_| Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_expired_lease_blocks_writes_permanently_but_allows_reads() {
        let server = tower::service_fn(async |_| Ok::<_, BoxError>(hyper::Response::new(Body::empty())));
        let held_lease = HeldLease::until(Instant::now() + Duration::from_secs(10));
        let client = held_lease.guard(Client::new(server, ""), &Heartbeat::default());
        let is_sent = async |method| {
            client.send(Request::builder().method(method).body(Body::empty()).unwrap()).await.is_ok()
        };
        assert!(is_sent("POST").await);
        tokio::time::advance(Duration::from_secs(10)).await;
        held_lease.extend(Instant::now() + Duration::from_secs(10));
        assert_eq!(
            [is_sent("POST").await, is_sent("PATCH").await, is_sent("GET").await],
            [false, false, true]
        );
    }
}
