//! The loops that gather, call a decision and carry it out. They hold timers and I/O, and no rules.

pub mod events;
pub mod feeds;
pub mod recommender;
pub mod scaler;
pub mod settings;
mod state;
pub mod updater;
pub mod webhook;

use std::{collections::BTreeMap, future, sync::Arc, time::Duration};

use kube::Client;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use self::events::Events;
use crate::{
    config::{Interval, Settings},
    feed::Store,
};

/// What every actor is given.
#[derive(Clone)]
pub struct Context {
    pub client: Client,
    pub store: Store,
    /// `None` until valid settings have been read, and nothing acts until then.
    pub settings: watch::Sender<Option<Arc<Settings>>>,
    pub events: Events,
    pub stopping: CancellationToken,
}

impl Context {
    pub fn settings(&self) -> Option<Arc<Settings>> {
        self.settings.borrow().clone()
    }

    /// Waits until an interval has passed since `last`, or until `wake`, and returns the settings
    /// for the next pass. An edit of the interval takes effect at once. `None` means stop.
    async fn next_pass(
        &self,
        last: Option<Instant>,
        interval: fn(&Settings) -> Interval,
        wake: impl Future<Output = ()>,
    ) -> Option<Arc<Settings>> {
        let due = async {
            let mut edits = self.settings.subscribe();
            loop {
                let settings = edits.borrow_and_update().clone();
                let elapsed = async {
                    match (settings, last) {
                        (None, _) => future::pending().await,
                        (Some(settings), Some(last)) => {
                            sleep_until(last + interval(&settings).duration()).await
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
        tokio::select! {
            biased;
            () = self.stopping.cancelled() => None,
            () = due => self.settings(),
            () = wake, if last.is_some() => self.settings(),
        }
    }
}

fn record_pass(actor: &'static str, took: Duration) {
    metrics::histogram!("plimsoll_pass_duration_seconds", "actor" => actor).record(took);
    if matches!(actor, "recommender" | "updater") {
        metrics::histogram!(format!("vpa_{actor}_execution_latency_seconds"), "step" => "total").record(took);
    }
}

/// A gauge of things by reason. A reason that no longer occurs falls to zero.
struct Census {
    metric: &'static str,
    counts: BTreeMap<&'static str, u32>,
}

impl Census {
    fn new(metric: &'static str) -> Self {
        Self { metric, counts: BTreeMap::new() }
    }

    fn publish(&mut self, reasons: impl Iterator<Item = &'static str>) {
        self.counts.values_mut().for_each(|count| *count = 0);
        reasons.for_each(|reason| *self.counts.entry(reason).or_default() += 1);
        for (reason, count) in &self.counts {
            metrics::gauge!(self.metric, "reason" => *reason).set(*count);
        }
    }
}
