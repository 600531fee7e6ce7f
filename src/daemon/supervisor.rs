//! Restarts an actor that panics, and reports one that stalls or keeps panicking.
//!
//! Restarting only the actor keeps the webhook serving. A stall or repeated panics fail `/healthz`, so that the kubelet
//! restarts the container.

use std::{collections::BTreeMap, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use crate::actors::held_lease::Heartbeat;

#[derive(Clone, Default)]
pub struct Supervisor(watch::Sender<BTreeMap<&'static str, ActorHealth>>);

struct ActorHealth {
    heartbeat: Heartbeat,
    panics_in_a_row: u32,
}

/// Removes an actor from the supervisor when dropped, however the actor's run ends.
struct RunningActor<'a> {
    supervisor: &'a Supervisor,
    name: &'static str,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unhealthy {
    #[error("the {actor} has made no progress for {seconds}s")]
    Stalled { actor: &'static str, seconds: u64 },
    #[error("the {actor} has panicked {count} times in a row")]
    Panicking { actor: &'static str, count: u32 },
}

impl Supervisor {
    /// Runs an actor until it returns, and restarts it after each panic. Dropping the future stops the actor.
    pub async fn run<F: Future<Output = ()> + Send + 'static>(
        &self,
        name: &'static str,
        start: impl Fn(Heartbeat) -> F,
    ) {
        let _running = RunningActor { supervisor: self, name };
        let mut panics_in_a_row = 0;
        loop {
            let (heartbeat, began) = (Heartbeat::default(), Instant::now());
            self.0.send_modify(|actors| {
                drop(actors.insert(name, ActorHealth { heartbeat: heartbeat.clone(), panics_in_a_row }))
            });
            let Err(panic) = AbortOnDropHandle::new(tokio::spawn(start(heartbeat))).await else { return };
            panics_in_a_row = if began.elapsed() < STALL_TIMEOUT { panics_in_a_row + 1 } else { 1 };
            metrics::counter!("plimsoll_actor_restarts_total", "actor" => name).increment(1);
            tracing::error!(actor = name, %panic, "restarting an actor");
            sleep(Duration::from_secs(1 << panics_in_a_row.min(5))).await;
        }
    }

    pub fn health(&self) -> Result<(), Unhealthy> {
        self.0.borrow().iter().try_for_each(|(name, ActorHealth { heartbeat, panics_in_a_row })| {
            match heartbeat.last_progress().map(|last| last.elapsed()) {
                Some(stall) if stall >= STALL_TIMEOUT => {
                    Err(Unhealthy::Stalled { actor: name, seconds: stall.as_secs() })
                }
                _ if *panics_in_a_row >= MAX_PANICS => {
                    Err(Unhealthy::Panicking { actor: name, count: *panics_in_a_row })
                }
                _ => Ok(()),
            }
        })
    }
}

impl Drop for RunningActor<'_> {
    fn drop(&mut self) {
        self.supervisor.0.send_modify(|actors| drop(actors.remove(self.name)));
    }
}

/// Every API call counts as progress and times out after 30 s, so a working actor never reaches this limit.
const STALL_TIMEOUT: Duration = Duration::from_mins(5);
const MAX_PANICS: u32 = 5;

#[cfg(test)]
mod tests {
    use std::{
        future,
        sync::atomic::{AtomicU32, Ordering},
    };

    use tokio::time::timeout;

    use super::*;

    /// Runs an actor for `seconds` and returns its health. Also checks that the supervisor is healthy once the actor
    /// has stopped.
    async fn health_after<F: Future<Output = ()> + Send + 'static>(
        seconds: u64,
        start: impl Fn(Heartbeat) -> F,
    ) -> Result<(), Unhealthy> {
        let supervisor = Supervisor::default();
        let mut running = Box::pin(supervisor.run("updater", start));
        assert!(timeout(Duration::from_secs(seconds), &mut running).await.is_err());
        let health = supervisor.health();
        drop(running);
        assert_eq!(supervisor.health(), Ok(()));
        health
    }

    #[tokio::test(start_paused = true)]
    async fn a_panicking_actor_is_restarted_and_repeated_panics_are_reported() {
        for (panics, expected) in [(2, Ok(())), (5, Err(Unhealthy::Panicking { actor: "updater", count: 5 }))]
        {
            let starts = AtomicU32::new(0);
            let start = |_| {
                let succeeds = starts.fetch_add(1, Ordering::Relaxed) >= panics;
                async move {
                    assert!(succeeds, "a planted fault");
                    future::pending().await
                }
            };
            assert_eq!((health_after(100, start).await, starts.into_inner()), (expected, panics + 1));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_actor_is_reported_and_an_idle_actor_is_not() {
        let actor = |state: fn(&Heartbeat)| {
            move |heartbeat| async move {
                state(&heartbeat);
                future::pending().await
            }
        };
        assert_eq!(health_after(299, actor(Heartbeat::mark_busy)).await, Ok(()));
        assert_eq!(
            health_after(300, actor(Heartbeat::mark_busy)).await,
            Err(Unhealthy::Stalled { actor: "updater", seconds: 300 })
        );
        assert_eq!(health_after(9999, actor(Heartbeat::mark_idle)).await, Ok(()));
    }
}
