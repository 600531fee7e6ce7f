//! Lists a remote provider's node groups in a background task, so that a slow provider does not delay the scaler.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    feed::Store,
    model::NodeGroups,
    providers::{self, Provider, ProviderSettings},
};

pub struct Poller {
    pub settings: ProviderSettings,
    pub provider: Arc<dyn Provider>,
    latest: watch::Receiver<Option<Polled>>,
    /// The pause between listings.
    pub interval: watch::Sender<Duration>,
    list_now: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
pub struct Polled {
    pub groups: NodeGroups,
    /// When the listing began. The groups may not reflect a resize that was made after this time.
    pub asked_at: Timestamp,
}

impl Poller {
    /// `groups_changed` is notified of each listing that differs from the one before.
    pub fn start(
        settings: ProviderSettings,
        provider: Arc<dyn Provider>,
        store: Store,
        interval: Duration,
        groups_changed: Arc<Notify>,
    ) -> Self {
        let (listings, latest) = watch::channel(None);
        let (interval, list_now) = (watch::Sender::new(interval), Arc::new(Notify::new()));
        let task =
            PollTask { name: settings.name(), provider: provider.clone(), store, listings, groups_changed };
        let task = tokio::spawn(task.run(interval.subscribe(), list_now.clone()));
        Self { settings, provider, latest, interval, list_now, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn await_first_listing(&mut self) {
        let _ = timeout(FIRST_LISTING_TIMEOUT, self.latest.wait_for(Option::is_some)).await;
    }

    pub fn is_running(&self) -> bool {
        self.latest.has_changed().is_ok()
    }

    pub fn latest(&self) -> Polled {
        self.latest.borrow().clone().unwrap_or_else(|| Polled {
            groups: NodeGroups::outage(self.settings.name(), "its groups are still being listed"),
            asked_at: Timestamp::now(),
        })
    }

    pub fn list_again(&self) {
        self.list_now.notify_one();
    }
}

struct PollTask {
    name: &'static str,
    provider: Arc<dyn Provider>,
    store: Store,
    listings: watch::Sender<Option<Polled>>,
    groups_changed: Arc<Notify>,
}

impl PollTask {
    async fn run(self, mut interval: watch::Receiver<Duration>, list_now: Arc<Notify>) {
        let mut has_failed = true;
        loop {
            let asked_at = Timestamp::now();
            let listed = providers::list(&*self.provider, &self.store.snapshot()).await;
            let (ended, failed_before) =
                (Instant::now(), std::mem::replace(&mut has_failed, listed.is_err()));
            let result = if has_failed { "failed" } else { "ok" };
            metrics::counter!("plimsoll_provider_listings_total", "provider" => self.name, "result" => result).increment(1);
            match listed {
                Ok(groups) => self.publish(Polled { groups, asked_at }),
                // A single failure is not treated as an outage. The last listing is safe to use, because each resize
                // reads its group again.
                Err(_) if !failed_before => {}
                Err(problem) => {
                    self.publish(Polled { groups: NodeGroups::outage(self.name, problem), asked_at })
                }
            }
            loop {
                let pause = (*interval.borrow_and_update()).min(if has_failed {
                    RETRY_INTERVAL
                } else {
                    Duration::MAX
                });
                tokio::select! {
                    () = sleep_until(ended + pause) => break,
                    () = list_now.notified() => break,
                    Ok(()) = interval.changed() => {}
                }
            }
        }
    }

    fn publish(&self, listing: Polled) {
        let has_changed_groups =
            self.listings.borrow().as_ref().is_none_or(|earlier| earlier.groups != listing.groups);
        if let Some(outage) =
            listing.groups.broken.first().filter(|_| has_changed_groups && listing.groups.is_partial)
        {
            tracing::error!(provider = self.name, "cannot list node groups: {}", outage.problem);
        }
        self.listings.send_replace(Some(listing));
        if has_changed_groups {
            self.groups_changed.notify_one();
        }
    }
}

const FIRST_LISTING_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
