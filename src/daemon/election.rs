//! Leader election with a Lease.
//!
//! Every write is conditional, and the clocks of different replicas are never compared. A replica treats the Lease as
//! expired once it has seen no change to it for the Lease's duration. The holder stops acting well before then.

use std::{net::SocketAddr, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{actors::held_lease::HeldLease, feed::ApiError};

pub const LEASE_NAME: &str = "plimsoll";

/// The replica that holds the Lease.
#[derive(Clone, PartialEq)]
pub struct Holder {
    pub identity: String,
    /// Where its webhook listens.
    pub address: Option<SocketAddr>,
}

impl Holder {
    pub fn own_pod() -> String {
        std::env::var("HOSTNAME").unwrap_or_else(|_| "plimsoll".into())
    }

    pub fn pod(&self) -> &str {
        self.identity.rsplit_once('_').map_or(&self.identity, |(pod, _)| pod)
    }
}

const ADDRESS_ANNOTATION: &str = "plimsoll.dev/address";

pub struct Election {
    address: SocketAddr,
    leases: Api<Lease>,
    identity: String,
    /// The Lease as it was last read or written.
    lease: Option<Lease>,
}

impl Election {
    pub fn new(client: Client, namespace: &str, address: SocketAddr) -> Self {
        let host = Holder::own_pod();
        let mut random = [0; 4];
        let _ = super::crypto_provider().secure_random.fill(&mut random);
        Self {
            leases: Api::namespaced(client, namespace),
            identity: format!("{host}_{:08x}", u32::from_le_bytes(random)),
            address,
            lease: None,
        }
    }

    /// Waits until this replica holds the Lease. Meanwhile, `follow` is called with the current holder.
    pub async fn acquire(&mut self, mut follow: impl FnMut(Holder)) -> HeldLease {
        // The Lease's resource version, and when that version was first seen.
        let mut last_seen: Option<(Option<String>, Instant)> = None;
        let (mut was_held, mut last_failure) = (false, None);
        loop {
            let attempt = async {
                self.read().await?;
                let version = self.lease.as_ref().and_then(|lease| lease.metadata.resource_version.clone());
                let holder = self.holder();
                let since = last_seen
                    .take()
                    .filter(|(seen, _)| *seen == version)
                    .map_or_else(Instant::now, |(_, since)| since);
                last_seen = Some((version, since));
                let duration = self.spec().and_then(|spec| spec.lease_duration_seconds).unwrap_or(0);
                let duration =
                    Duration::from_secs(duration.clamp(LEASE_DURATION_SECONDS, 600).unsigned_abs().into());
                // If the Lease was deleted, its last holder may still be acting, so the full duration must pass.
                let is_free =
                    holder == self.identity || (holder.is_empty() && !(was_held && self.lease.is_none()));
                if !is_free && since.elapsed() < duration {
                    was_held = true;
                    let annotations =
                        self.lease.as_ref().and_then(|lease| lease.metadata.annotations.as_ref());
                    let address = annotations.and_then(|all| all.get(ADDRESS_ANNOTATION)?.parse().ok());
                    follow(Holder { identity: holder.into(), address });
                    return Ok(None);
                }
                let began = Instant::now();
                self.write(true).await.map(|()| Some(HeldLease::until(began + RENEW_DEADLINE)))
            };
            match with_timeout(attempt).await {
                Ok(Some(held_lease)) => return held_lease,
                Ok(None) => last_failure = None,
                Err(failure) if failure.is(409) => {}
                Err(failure) => {
                    // After an outage the expiry timer starts again, so that the holder can stay the leader and keep
                    // its in-memory history.
                    last_seen = None;
                    if last_failure.replace(failure.clone()).as_ref() != Some(&failure) {
                        tracing::error!("cannot use the Lease {LEASE_NAME} for leader election: {failure}");
                    }
                }
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Renews the Lease until renewals have failed for too long or another replica has taken it. Returns the cause.
    pub async fn keep_renewing(&mut self, held_lease: &HeldLease) -> String {
        let (mut pause, mut cause) = (RENEW_INTERVAL, "this process was paused or starved of CPU".to_owned());
        loop {
            let renewal = async {
                sleep(pause).await;
                let began = Instant::now();
                with_timeout(self.renew()).await.map(|is_held| is_held.then_some(began + RENEW_DEADLINE))
            };
            match timeout_at(held_lease.deadline(), renewal).await {
                Ok(Ok(Some(deadline))) if held_lease.is_valid() => {
                    held_lease.extend(deadline);
                    pause = RENEW_INTERVAL;
                }
                Ok(Ok(None)) => return format!("{} has taken the Lease", self.holder()),
                Ok(Err(failure)) => (pause, cause) = (RETRY_INTERVAL, failure.to_string()),
                _ => {
                    return format!(
                        "the Lease was not renewed within {}s: {cause}",
                        RENEW_DEADLINE.as_secs()
                    );
                }
            }
        }
    }

    /// Releases the Lease, so that a successor can start at once. If this fails, the successor waits for the Lease to
    /// expire.
    pub async fn release(&mut self) {
        let release = async {
            self.read().await?;
            if self.holder() == self.identity { self.write(false).await } else { Ok(()) }
        };
        match with_timeout(release).await {
            Ok(()) => tracing::info!("handed the Lease over"),
            Err(error) => tracing::warn!(%error, "cannot hand the Lease over"),
        }
    }

    /// Returns whether this replica still holds the Lease. A conflict does not prove a takeover: it may come from this
    /// replica's own earlier write, whose response was lost.
    async fn renew(&mut self) -> Result<bool, ApiError> {
        match self.write(true).await {
            Err(failure) if failure.is(409) || failure.is(404) => self.read().await?,
            written => return written.map(|()| true),
        }
        if self.holder() == self.identity || self.lease.is_none() {
            self.write(true).await.map(|()| true)
        } else {
            Ok(false)
        }
    }

    fn spec(&self) -> Option<&LeaseSpec> {
        self.lease.as_ref()?.spec.as_ref()
    }

    fn holder(&self) -> &str {
        self.spec().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
    }

    async fn read(&mut self) -> Result<(), ApiError> {
        self.lease = self.leases.get_opt(LEASE_NAME).await?;
        Ok(())
    }

    /// Writes this replica as the holder, or no holder if `holds` is false. An update without a resource version
    /// creates the Lease, and fails if the Lease exists.
    async fn write(&mut self, holds: bool) -> Result<(), ApiError> {
        let (now, before) = (Some(MicroTime(Timestamp::now())), self.spec().cloned().unwrap_or_default());
        let is_new_holder = self.holder() != self.identity;
        let transitions =
            before.lease_transitions.map_or(0, |count| count.checked_add(is_new_holder.into()).unwrap_or(0));
        let new_metadata = || ObjectMeta { name: Some(LEASE_NAME.into()), ..ObjectMeta::default() };
        let mut metadata = self.lease.as_ref().map_or_else(new_metadata, |lease| lease.metadata.clone());
        metadata
            .annotations
            .get_or_insert_default()
            .insert(ADDRESS_ANNOTATION.into(), self.address.to_string());
        let lease = Lease {
            metadata,
            spec: Some(LeaseSpec {
                holder_identity: holds.then(|| self.identity.clone()),
                lease_duration_seconds: Some(LEASE_DURATION_SECONDS),
                acquire_time: if is_new_holder { now.clone() } else { before.acquire_time },
                renew_time: now,
                lease_transitions: Some(transitions),
                ..LeaseSpec::default()
            }),
        };
        let written = self.leases.replace(LEASE_NAME, &Default::default(), &lease).await;
        let written = written.map_err(|error| match ApiError::from(error) {
            // Another replica has just created the Lease. That is a lost race, like any other conflict.
            ApiError::Refused { code: 422, message }
                if self.lease.is_none() && message.contains("resourceVersion") =>
            {
                ApiError::Refused { code: 409, message }
            }
            failure => failure,
        })?;
        self.lease = Some(written);
        Ok(())
    }
}

async fn with_timeout<T>(call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|_| Err(ApiError::no_answer(CALL_TIMEOUT)))
}

/// The margin over `RENEW_DEADLINE` lets the old leader's writes in flight finish before a successor starts.
const LEASE_DURATION_SECONDS: i32 = 15;
/// How long the leader may write after it began its last successful renewal.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(4);
