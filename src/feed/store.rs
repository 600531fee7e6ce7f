//! The shared home of the cache, and of what is known about each watch behind it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::ApiError;
use crate::{
    cluster::{BlockedUpdate, Cluster, Kind},
    model::{Infrastructure, InfrastructureError, Key, Name, Owner, Scale},
};

/// The lock inside is held for one record's update or one snapshot's clone, never longer.
#[derive(Clone)]
pub struct Store {
    cluster: watch::Sender<Cluster>,
    feeds: watch::Sender<BTreeMap<Kind, Feed>>,
    /// When each watch last showed that it is alive.
    heard: watch::Sender<BTreeMap<Kind, Instant>>,
    /// When each watch was last asked to connect afresh.
    doubted: watch::Sender<BTreeMap<Kind, Instant>>,
}

#[derive(Default)]
struct Feed {
    listed: bool,
    failure: Option<ApiError>,
}

impl Feed {
    fn is_live(&self) -> bool {
        self.listed && self.failure.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FeedState {
    #[error("still listing {0} objects")]
    Listing(Kind),
    #[error("{}", advice(*.0, .1))]
    Failing(Kind, ApiError),
}

impl Store {
    pub fn new(own_namespace: Name) -> Self {
        Self {
            cluster: watch::Sender::new(Cluster::new(own_namespace)),
            feeds: watch::Sender::default(),
            heard: watch::Sender::default(),
            doubted: watch::Sender::default(),
        }
    }

    pub fn snapshot(&self) -> Cluster {
        self.cluster.borrow().clone()
    }

    /// Waits until `test`, which runs under the lock and must be quick, holds.
    pub async fn when(&self, test: impl FnMut(&Cluster) -> bool) -> Cluster {
        self.cluster.subscribe().wait_for(test).await.expect("the store holds the sender").clone()
    }

    /// Whether each kind has been listed whole at least once.
    pub fn synced(&self, kinds: &[Kind]) -> Result<(), FeedState> {
        check(&self.feeds.borrow(), kinds, |feed| feed.listed)
    }

    pub async fn until_synced(&self, kinds: &[Kind]) {
        let mut feeds = self.feeds.subscribe();
        let _ = feeds.wait_for(|feeds| check(feeds, kinds, |feed| feed.listed).is_ok()).await;
    }

    /// Whether each kind is being followed right now, so that the cache is fit to disrupt by.
    pub fn live(&self, kinds: &[Kind]) -> Result<(), FeedState> {
        check(&self.feeds.borrow(), kinds, Feed::is_live)
    }

    /// How long each watch has been silent.
    pub fn ages(&self) -> Vec<(Kind, Duration)> {
        self.heard.borrow().iter().map(|(kind, heard)| (*kind, heard.elapsed())).collect()
    }

    /// A watch that hangs looks like a quiet cluster. So those that have been silent connect afresh,
    /// which brings whatever they have missed. Returns whether any had to.
    pub async fn rule_out_a_hang(&self, kinds: &[Kind]) -> Result<bool, FeedState> {
        let (began, ages) = (Instant::now(), self.ages().into_iter());
        let silent: Vec<_> = ages
            .filter(|(kind, age)| kinds.contains(kind) && *age > TRUSTED_SILENCE)
            .map(|it| it.0)
            .collect();
        if silent.is_empty() {
            return Ok(false);
        }
        self.doubted.send_modify(|doubted| doubted.extend(silent.iter().map(|kind| (*kind, began))));
        let mut heard = self.heard.subscribe();
        for kind in silent {
            let answered = heard.wait_for(|heard| heard.get(&kind) >= Some(&began));
            if timeout_at(began + TRUSTED_SILENCE, answered).await.is_err() {
                return Err(FeedState::Failing(kind, ApiError::no_answer(TRUSTED_SILENCE)));
            }
        }
        sleep(TIME_TO_CATCH_UP).await;
        // A quiet watch often cannot resume, and lists again instead.
        let mut feeds = self.feeds.subscribe();
        let relisted = feeds.wait_for(|feeds| check(feeds, kinds, Feed::is_live).is_ok());
        drop(timeout_at(began + TRUSTED_SILENCE, relisted).await);
        self.live(kinds).map(|()| true)
    }

    pub(super) async fn until_doubted(&self, kind: Kind, since: Instant) {
        let _ = self.doubted.subscribe().wait_for(|doubted| doubted.get(&kind) > Some(&since)).await;
    }

    pub(super) fn note_heard(&self, kind: Kind) {
        self.heard.send_modify(|heard| _ = heard.insert(kind, Instant::now()));
    }

    /// Empties a kind that is no longer watched.
    pub fn forget(&self, kind: Kind) {
        self.feeds.send_modify(|feeds| drop(feeds.remove(&kind)));
        self.heard.send_modify(|heard| _ = heard.remove(&kind));
        self.cluster.send_modify(|cluster| cluster.set_watch_failure(kind, None));
        self.retain(kind, &HashSet::new());
    }

    /// Decodes and stores one object. One that does not decode is set aside, and costs nothing else.
    pub(super) fn ingest(&self, kind: Kind, json: &str) -> Option<Key> {
        match kind.decode(json) {
            Ok(record) => {
                let key = record.key();
                self.cluster.send_modify(|cluster| cluster.apply(kind, record));
                Some(key)
            }
            Err(error) => {
                let key = Identity::of(json).ok()?.key();
                tracing::warn!(%kind, object = %key, %error, "ignoring an object that cannot be decoded");
                self.cluster.send_modify(|cluster| cluster.set_aside(kind, key.clone(), error));
                Some(key)
            }
        }
    }

    pub(super) fn set_scale(&self, target: &Owner, scale: Scale) {
        self.cluster.send_modify(|cluster| cluster.set_scale(target, scale));
    }

    pub fn set_infrastructure(
        &self,
        template: &Owner,
        answer: Option<Result<Infrastructure, InfrastructureError>>,
    ) {
        self.cluster.send_modify(|cluster| cluster.set_infrastructure(template, answer));
    }

    pub(super) fn set_privileged_accounts(&self, accounts: BTreeSet<Key>) {
        self.cluster.send_modify(|cluster| cluster.set_privileged_accounts(accounts));
    }

    pub fn set_probe_failure(&self, cause: Option<Name>) {
        self.cluster.send_modify(|cluster| cluster.set_probe_failure(cause));
    }

    pub fn set_blocked_updates(&self, blocked_updates: Option<BTreeMap<Key, BlockedUpdate>>) {
        self.cluster.send_modify(|cluster| cluster.set_blocked_updates(blocked_updates));
    }

    pub(super) fn remove(&self, kind: Kind, key: &Key) {
        self.cluster.send_modify(|cluster| cluster.remove(kind, key));
    }

    pub(super) fn retain(&self, kind: Kind, present: &HashSet<Key>) {
        let cluster = self.snapshot();
        let unreadable = cluster.unreadable().filter(|(of, ..)| *of == kind).map(|(_, key, _)| key.clone());
        cluster
            .keys(kind)
            .chain(unreadable)
            .filter(|key| !present.contains(key))
            .for_each(|key| self.remove(kind, &key));
    }

    /// Records how a kind's feed is doing, and returns whether that is news.
    pub fn report(&self, kind: Kind, failure: Option<ApiError>) -> bool {
        let cause = failure.as_ref().map(|failure| advice(kind, failure).into());
        if self.cluster.borrow().watch_failure(kind) != cause.as_ref() {
            self.cluster.send_modify(|cluster| cluster.set_watch_failure(kind, cause));
        }
        self.feeds.send_if_modified(|feeds| {
            let feed = feeds.entry(kind).or_default();
            let next = Feed { listed: feed.listed || failure.is_none(), failure };
            let before = std::mem::replace(feed, next);
            before.listed != feed.listed || before.failure != feed.failure
        })
    }
}

const TRUSTED_SILENCE: Duration = Duration::from_secs(5);
const TIME_TO_CATCH_UP: Duration = Duration::from_millis(300);

fn check(feeds: &BTreeMap<Kind, Feed>, kinds: &[Kind], is_good: fn(&Feed) -> bool) -> Result<(), FeedState> {
    let Some(&kind) = kinds.iter().find(|kind| !feeds.get(kind).is_some_and(is_good)) else { return Ok(()) };
    let failure = feeds.get(&kind).and_then(|feed| feed.failure.clone());
    Err(failure.map_or(FeedState::Listing(kind), |failure| FeedState::Failing(kind, failure)))
}

fn advice(kind: Kind, failure: &ApiError) -> String {
    if failure.is(404) && Kind::CLUSTER_API.contains(&kind) {
        format!(
            "Cluster API's {kind} CRD is not installed; install Cluster API, or set nodes.clusterApi.enabled to false"
        )
    } else if failure.is(404) {
        format!("the {kind} CRD is not installed; run `kubectl apply -f manifests/crds/`")
    } else if failure.is(403) {
        format!("no permission to read {kind} objects ({failure}); grant what manifests/rbac.yaml grants")
    } else {
        format!("cannot follow {kind} objects: {failure}")
    }
}

/// What can be read of any object, however odd the rest of it is.
#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Identity {
    namespace: Name,
    name: Name,
    pub resource_version: String,
}

impl Identity {
    pub fn of(json: &str) -> Result<Self, serde_json::Error> {
        #[derive(serde::Deserialize)]
        struct Outline {
            metadata: Identity,
        }
        serde_json::from_str::<Outline>(json).map(|outline| outline.metadata)
    }

    pub fn key(&self) -> Key {
        Key::new(self.namespace.clone(), self.name.clone())
    }
}
