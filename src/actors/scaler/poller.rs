//! Keeps a remote provider's groups listed, beside the scaler, so that no pass waits for a slow one.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    feed::Store,
    model::NodeGroups,
    providers::{self, Provider, Remote},
};

pub struct Poller {
    pub remote: Remote,
    pub provider: Arc<dyn Provider>,
    latest: watch::Receiver<Option<Listing>>,
    /// The pause between listings.
    pub pace: watch::Sender<Duration>,
    hurry: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
pub struct Listing {
    pub groups: NodeGroups,
    /// It shows every write that was made before this.
    pub began: Instant,
}

impl Poller {
    /// `news` is notified of each listing that differs from the one before.
    pub fn start(
        remote: Remote,
        provider: Arc<dyn Provider>,
        store: Store,
        pace: Duration,
        news: Arc<Notify>,
    ) -> Self {
        let (listings, latest) = watch::channel(None);
        let (pace, hurry) = (watch::Sender::new(pace), Arc::new(Notify::new()));
        let task = Task { name: remote.name(), provider: provider.clone(), store, listings, news };
        let task = tokio::spawn(task.run(pace.subscribe(), hurry.clone()));
        Self { remote, provider, latest, pace, hurry, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn await_first_listing(&mut self) {
        let _ = timeout(FIRST_LISTING, self.latest.wait_for(Option::is_some)).await;
    }

    pub fn listing(&self) -> Listing {
        assert!(self.latest.has_changed().is_ok(), "the listing of {} has ended", self.remote.name());
        self.latest.borrow().clone().unwrap_or_else(|| Listing {
            groups: NodeGroups::outage(self.remote.name(), "its groups are still being listed"),
            began: Instant::now(),
        })
    }

    pub fn list_again(&self) {
        self.hurry.notify_one();
    }
}

struct Task {
    name: &'static str,
    provider: Arc<dyn Provider>,
    store: Store,
    listings: watch::Sender<Option<Listing>>,
    news: Arc<Notify>,
}

impl Task {
    async fn run(self, mut pace: watch::Receiver<Duration>, hurry: Arc<Notify>) {
        let mut has_failed = true;
        loop {
            let began = Instant::now();
            let listed = providers::list(&*self.provider, &self.store.snapshot()).await;
            let (ended, failed_before) =
                (Instant::now(), std::mem::replace(&mut has_failed, listed.is_err()));
            let result = if has_failed { "failed" } else { "ok" };
            metrics::counter!("plimsoll_provider_listings_total", "provider" => self.name, "result" => result).increment(1);
            match listed {
                Ok(groups) => self.publish(Listing { groups, began }),
                // One failure is no outage. The last listing serves, as each resize reads afresh.
                Err(_) if !failed_before => {}
                Err(problem) => {
                    self.publish(Listing { groups: NodeGroups::outage(self.name, problem), began })
                }
            }
            loop {
                let pause = (*pace.borrow_and_update()).min(if has_failed { RETRY } else { Duration::MAX });
                tokio::select! {
                    () = sleep_until(ended + pause) => break,
                    () = hurry.notified() => break,
                    Ok(()) = pace.changed() => {}
                }
            }
        }
    }

    fn publish(&self, listing: Listing) {
        let is_news = self.listings.borrow().as_ref().is_none_or(|earlier| earlier.groups != listing.groups);
        if let Some(outage) = listing.groups.broken.first().filter(|_| is_news && listing.groups.is_partial) {
            tracing::error!(provider = self.name, "cannot list node groups: {}", outage.problem);
        }
        self.listings.send_replace(Some(listing));
        if is_news {
            self.news.notify_one();
        }
    }
}

const FIRST_LISTING: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(10);
