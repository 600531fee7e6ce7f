//! Holds the shared cache, and the health of each watch that fills it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::ApiError;
use crate::{
    cluster::{BlockedUpdate, Cluster, Kind, Observation},
    model::{CgroupReading, Infrastructure, InfrastructureError, Key, Name, Owner, Scale, SignalsFailure},
};

/// A cheaply cloned handle to the cache. Its lock is held only to update one record or to clone a snapshot.
#[derive(Clone)]
pub struct Store {
    cluster: watch::Sender<Cluster>,
    feeds: watch::Sender<BTreeMap<Kind, Feed>>,
    /// When each watch last showed that it is alive.
    last_heard: watch::Sender<BTreeMap<Kind, Instant>>,
    /// When each watch was last asked to reconnect.
    reconnect_requests: watch::Sender<BTreeMap<Kind, Instant>>,
}

/// The health of the list and watch of one kind.
#[derive(Default)]
struct Feed {
    /// Whether the kind has been listed completely at least once.
    listed: bool,
    failure: Option<ApiError>,
}

impl Feed {
    fn is_live(&self) -> bool {
        self.listed && self.failure.is_none()
    }
}

/// Why the cached objects of a kind cannot be relied on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FeedState {
    #[error("still listing {0} objects")]
    Listing(Kind),
    #[error("{}", failure_message(*.0, .1))]
    Failing(Kind, ApiError),
}

impl Store {
    pub fn new(own_namespace: Name) -> Self {
        Self {
            cluster: watch::Sender::new(Cluster::new(own_namespace)),
            feeds: watch::Sender::default(),
            last_heard: watch::Sender::default(),
            reconnect_requests: watch::Sender::default(),
        }
    }

    pub fn snapshot(&self) -> Cluster {
        self.cluster.borrow().clone()
    }

    /// Waits until `test` holds, and returns that snapshot. `test` runs under the lock, so it must be quick.
    pub async fn when(&self, test: impl FnMut(&Cluster) -> bool) -> Cluster {
        self.cluster.subscribe().wait_for(test).await.expect("the store holds the sender").clone()
    }

    /// Checks that each kind has been listed completely at least once.
    pub fn synced(&self, kinds: &[Kind]) -> Result<(), FeedState> {
        check(&self.feeds.borrow(), kinds, |feed| feed.listed)
    }

    pub async fn until_synced(&self, kinds: &[Kind]) {
        let mut feeds = self.feeds.subscribe();
        let _ = feeds.wait_for(|feeds| check(feeds, kinds, |feed| feed.listed).is_ok()).await;
    }

    /// Checks that each kind has been listed and its watch is not failing. Disruptions need a cache this current.
    pub fn live(&self, kinds: &[Kind]) -> Result<(), FeedState> {
        check(&self.feeds.borrow(), kinds, Feed::is_live)
    }

    /// How long each watch has been silent.
    pub fn ages(&self) -> Vec<(Kind, Duration)> {
        self.last_heard.borrow().iter().map(|(kind, at)| (*kind, at.elapsed())).collect()
    }

    /// Makes the watches that have been silent reconnect, and waits for them to deliver any events that they
    /// missed. This is needed because a hung watch looks the same as a quiet cluster.
    pub async fn reconnect_silent_watches(&self, kinds: &[Kind]) -> Result<(), FeedState> {
        let (began, ages) = (Instant::now(), self.ages().into_iter());
        let silent: Vec<_> = ages
            .filter(|(kind, age)| kinds.contains(kind) && *age > MAX_TRUSTED_SILENCE)
            .map(|(kind, _)| kind)
            .collect();
        if silent.is_empty() {
            return Ok(());
        }
        self.reconnect_requests
            .send_modify(|requests| requests.extend(silent.iter().map(|kind| (*kind, began))));
        let mut last_heard = self.last_heard.subscribe();
        for kind in silent {
            let answered = last_heard.wait_for(|last_heard| last_heard.get(&kind) >= Some(&began));
            if timeout_at(began + MAX_TRUSTED_SILENCE, answered).await.is_err() {
                return Err(FeedState::Failing(kind, ApiError::no_answer(MAX_TRUSTED_SILENCE)));
            }
        }
        sleep(TIME_TO_CATCH_UP).await;
        // The resource version of a quiet watch has often expired, so wait for the relist that follows.
        let mut feeds = self.feeds.subscribe();
        let relisted = feeds.wait_for(|feeds| check(feeds, kinds, Feed::is_live).is_ok());
        drop(timeout_at(began + MAX_TRUSTED_SILENCE, relisted).await);
        self.live(kinds)
    }

    pub(super) async fn until_reconnect_requested(&self, kind: Kind, since: Instant) {
        let _ =
            self.reconnect_requests.subscribe().wait_for(|requests| requests.get(&kind) > Some(&since)).await;
    }

    pub(super) fn record_activity(&self, kind: Kind) {
        self.last_heard.send_modify(|last_heard| _ = last_heard.insert(kind, Instant::now()));
    }

    /// Drops the objects and the watch health of a kind that is no longer watched.
    pub fn forget(&self, kind: Kind) {
        self.feeds.send_modify(|feeds| drop(feeds.remove(&kind)));
        self.last_heard.send_modify(|last_heard| _ = last_heard.remove(&kind));
        self.cluster.send_modify(|cluster| cluster.set_watch_failure(kind, None));
        self.retain(kind, &HashSet::new());
    }

    /// Decodes and stores one object, and returns its key. An object that does not decode is recorded as
    /// unreadable, and affects no other object.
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

    pub fn apply_readings(
        &self,
        node: &Name,
        outcome: Result<Vec<CgroupReading>, SignalsFailure>,
        now: Timestamp,
    ) -> Vec<Observation> {
        let mut observations = Vec::new();
        self.cluster.send_modify(|cluster| observations = cluster.apply_readings(node, outcome, now));
        observations
    }

    pub fn forget_signals(&self) {
        self.cluster.send_modify(Cluster::forget_signals);
    }

    pub(super) fn remove(&self, kind: Kind, key: &Key) {
        self.cluster.send_modify(|cluster| cluster.remove(kind, key));
    }

    /// Removes the cached objects of a kind whose keys are not in `present`, unreadable objects included.
    pub(super) fn retain(&self, kind: Kind, present: &HashSet<Key>) {
        let cluster = self.snapshot();
        let unreadable = cluster.unreadable().filter(|(of, ..)| *of == kind).map(|(_, key, _)| key.clone());
        cluster
            .keys(kind)
            .chain(unreadable)
            .filter(|key| !present.contains(key))
            .for_each(|key| self.remove(kind, &key));
    }

    /// Nothing waits for the kinds of devices, so decisions must see in the cache that those kinds are incomplete.
    pub(super) fn report_unlisted(&self, kind: Kind) {
        if Kind::DEVICES.contains(&kind) {
            let cause = format!("plimsoll is {}", FeedState::Listing(kind));
            self.cluster.send_modify(|cluster| cluster.set_watch_failure(kind, Some(cause.into())));
        }
    }

    /// Records that a kind's list and watch are working (`None`) or failing. Returns whether that is a change.
    pub fn report(&self, kind: Kind, failure: Option<ApiError>) -> bool {
        let cause = failure.as_ref().map(|failure| failure_message(kind, failure).into());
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

/// A watch that has been silent for longer must reconnect before it is trusted, and gets as long to do so.
const MAX_TRUSTED_SILENCE: Duration = Duration::from_secs(5);
/// How long a reconnected watch gets to deliver the events that it missed.
const TIME_TO_CATCH_UP: Duration = Duration::from_millis(300);

fn check(feeds: &BTreeMap<Kind, Feed>, kinds: &[Kind], is_good: fn(&Feed) -> bool) -> Result<(), FeedState> {
    let Some(&kind) = kinds.iter().find(|kind| !feeds.get(kind).is_some_and(is_good)) else { return Ok(()) };
    let failure = feeds.get(&kind).and_then(|feed| feed.failure.clone());
    Err(failure.map_or(FeedState::Listing(kind), |failure| FeedState::Failing(kind, failure)))
}

fn failure_message(kind: Kind, failure: &ApiError) -> String {
    if failure.is(404) && Kind::CLUSTER_API.contains(&kind) {
        format!(
            "Cluster API's {kind} CRD is not installed; install Cluster API, or set nodes.clusterApi.enabled to false"
        )
    } else if failure.is(404) {
        format!("the {kind} CRD is not installed; run `kubectl apply -f manifests/crds/`")
    } else if failure.is(403) {
        format!("no permission to read {kind} objects ({failure}); grant what manifests/rbac.yaml grants")
    } else {
        format!("cannot watch {kind} objects: {failure}")
    }
}

/// The metadata that identifies an object. It can be read even if the rest of the object does not decode.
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
