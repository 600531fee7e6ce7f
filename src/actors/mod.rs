//! The daemon's loops. Each actor gathers inputs, calls the decision code and carries out the result. Actors contain
//! timers and I/O, but no decision rules.

mod background;
pub mod decisions;
pub mod events;
mod eviction;
pub mod feeds;
pub mod gauges;
pub mod generator;
pub mod held_lease;
pub mod history;
pub mod planner;
pub mod probe;
pub mod recommender;
pub mod scaler;
pub mod settings;
pub mod signals;
pub mod state;
pub mod surge;
pub mod updater;
pub mod webhook;

use std::{future, sync::Arc, time::Duration};

use kube::Client;
use tokio::{
    sync::watch,
    task::block_in_place,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use self::{
    decisions::Decisions,
    events::Events,
    gauges::{CountsByReason, Gauges},
    held_lease::{Heartbeat, HeldLease},
};
use crate::{
    config::{Interval, Settings},
    feed::Store,
};

/// The handles that every actor needs.
#[derive(Clone)]
pub struct ActorContext {
    pub client: Client,
    pub store: Store,
    /// `None` until valid settings have been read. No actor changes anything before then.
    pub settings: watch::Sender<Option<Arc<Settings>>>,
    /// Why the latest settings were refused, and what is in force instead.
    pub settings_fault: watch::Sender<Option<String>>,
    pub events: Events,
    /// Cancelled when the actor should finish its work and return.
    pub stopping: CancellationToken,
    pub heartbeat: Heartbeat,
}

/// The context of an actor that runs only on the leader. Its client refuses writes once `held_lease` has expired.
#[derive(Clone)]
pub struct LeaderContext {
    pub context: ActorContext,
    pub held_lease: HeldLease,
    pub gauges: Gauges,
    pub decisions: Decisions,
}

impl std::ops::Deref for LeaderContext {
    type Target = ActorContext;

    fn deref(&self) -> &ActorContext {
        &self.context
    }
}

impl ActorContext {
    pub fn settings(&self) -> Option<Arc<Settings>> {
        self.settings.borrow().clone()
    }

    /// Whether `settings` are still in force. A plan made under older settings must not be carried out, because the
    /// edit may have turned on `dryRun`.
    fn settings_are_current(&self, settings: &Settings) -> bool {
        self.settings.borrow().as_deref() == Some(settings)
    }

    /// Waits until `interval` has passed since `last_pass`, or until `wake` completes, and returns the settings for the
    /// next pass. A change to the interval takes effect at once. Returns `None` when the actor should stop.
    async fn next_pass(
        &self,
        last_pass: Option<Instant>,
        interval: fn(&Settings) -> Interval,
        wake: impl Future<Output = ()>,
    ) -> Option<Arc<Settings>> {
        let due = async {
            let mut edits = self.settings.subscribe();
            loop {
                let settings = edits.borrow_and_update().clone();
                let elapsed = async {
                    match (settings, last_pass) {
                        (None, _) => future::pending().await,
                        (Some(settings), Some(last_pass)) => {
                            sleep_until(last_pass + interval(&settings).duration()).await
                        }
                        (Some(_), None) => {}
                    }
                };
                tokio::select! {
                    () = elapsed => return,
                    _ = edits.changed() => {}
                }
            }
        };
        self.heartbeat.mark_idle();
        let settings = tokio::select! {
            biased;
            () = self.stopping.cancelled() => None,
            () = due => self.settings(),
            () = wake, if last_pass.is_some() => self.settings(),
        };
        self.heartbeat.mark_busy();
        settings
    }
}

/// Runs and times the CPU-bound part of a pass. Meanwhile, the runtime moves its other tasks to another thread.
fn decide<T>(actor: &'static str, decision: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let decided = block_in_place(decision);
    metrics::histogram!("plimsoll_decision_duration_seconds", "actor" => actor).record(began.elapsed());
    decided
}

fn record_pass(actor: &'static str, took: Duration) {
    metrics::histogram!("plimsoll_pass_duration_seconds", "actor" => actor).record(took);
    if matches!(actor, "recommender" | "updater") {
        metrics::histogram!(format!("vpa_{actor}_execution_latency_seconds"), "step" => "total").record(took);
    }
}
