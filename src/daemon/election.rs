//! Chooses the one replica that acts, by a Lease.
//!
//! Every write is conditional. No clock is compared with another's: a Lease has expired when this
//! replica has seen it stand still for its duration, and the holder stops acting well before that.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{actors::held_lease::HeldLease, feed::ApiError};

pub const LEASE_NAME: &str = "plimsoll";

pub struct Election {
    leases: Api<Lease>,
    identity: String,
    /// As last read or written.
    lease: Option<Lease>,
}

impl Election {
    pub fn new(client: Client, namespace: &str) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "plimsoll".into());
        let mut random = [0; 4];
        let _ = super::crypto_provider().secure_random.fill(&mut random);
        Self {
            leases: Api::namespaced(client, namespace),
            identity: format!("{host}_{:08x}", u32::from_le_bytes(random)),
            lease: None,
        }
    }

    /// Waits for the Lease. `follow` is told of each other replica that is seen to hold it.
    pub async fn acquire(&mut self, mut follow: impl FnMut(&str)) -> HeldLease {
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
                // A Lease that someone has deleted may still have its holder.
                let is_free =
                    holder == self.identity || (holder.is_empty() && !(was_held && self.lease.is_none()));
                if !is_free && since.elapsed() < duration {
                    was_held = true;
                    follow(holder);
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
                    // After an outage the holder gets its whole time again, and so keeps its history.
                    last_seen = None;
                    if last_failure.replace(failure.clone()).as_ref() != Some(&failure) {
                        tracing::error!(
                            "cannot take part in the election by the Lease {LEASE_NAME}: {failure}"
                        );
                    }
                }
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Renews until that fails for too long, or another has the Lease. Returns why.
    pub async fn keep_renewing(&mut self, held_lease: &HeldLease) -> String {
        let (mut pause, mut cause) = (RENEW_INTERVAL, "this process did not run".to_owned());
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

    /// Lets a successor start at once. If this fails, it waits for the Lease to expire.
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

    /// Returns whether the Lease is still ours. A conflict may be with our own write, whose answer was lost.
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

    /// Without a version, an update of a Lease creates it, and fails if it exists.
    async fn write(&mut self, holds: bool) -> Result<(), ApiError> {
        let (now, before) = (Some(MicroTime(Timestamp::now())), self.spec().cloned().unwrap_or_default());
        let is_new_holder = self.holder() != self.identity;
        let transitions =
            before.lease_transitions.map_or(0, |count| count.checked_add(is_new_holder.into()).unwrap_or(0));
        let new_metadata = || ObjectMeta { name: Some(LEASE_NAME.into()), ..ObjectMeta::default() };
        let lease = Lease {
            metadata: self.lease.as_ref().map_or_else(new_metadata, |lease| lease.metadata.clone()),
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
            // Another replica has just created it. That is a lost race like any other conflict.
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

/// In seconds. What it has over the mandate is for writes that are still in flight.
const LEASE_DURATION_SECONDS: i32 = 15;
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(4);
