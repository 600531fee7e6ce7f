//! Opens the providers that the settings enable, and merges their node groups into one list.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use tokio::sync::{Mutex, Notify};

use super::poller::{Polled, Poller};
use crate::{
    actors::ActorContext,
    cluster::{Cluster, Kind},
    config::NodeSettings,
    feed::{FeedState, Store},
    model::{Name, NodeGroups},
    plan::GroupListing,
    providers::{self, Clients, ListError, NodeIds, Provider, ProviderSettings},
};

pub struct ProviderSet {
    clients: Clients,
    pollers: Mutex<Vec<Poller>>,
    /// Notified when a polled provider's groups have changed.
    pub groups_changed: Arc<Notify>,
}

/// The node groups of all providers at one moment.
#[derive(Default)]
pub struct Inventory {
    /// The cache snapshot that the groups' instances were matched against.
    pub cluster: Cluster,
    pub listing: GroupListing,
    /// The provider of each group, by group ID.
    pub providers: BTreeMap<Name, Arc<dyn Provider>>,
    /// The groups of polled providers. Only the leader lists these, so it publishes them in the state ConfigMap.
    pub polled: Option<NodeGroups>,
}

impl ProviderSet {
    pub fn new(clients: Clients) -> Self {
        Self { clients, pollers: Mutex::default(), groups_changed: Arc::default() }
    }

    /// `None` until the watches that the scaler depends on have caught up.
    pub async fn list(&self, context: &ActorContext, settings: &NodeSettings) -> Option<Inventory> {
        let (polled, watched): (Vec<_>, Vec<_>) =
            ProviderSettings::enabled(settings).into_iter().partition(ProviderSettings::is_polled);
        let mut pollers = self.pollers.lock().await;
        pollers.retain(|poller| polled.contains(&poller.settings) && poller.is_running());
        for (index, provider_settings) in polled.into_iter().enumerate() {
            if pollers.get(index).is_none_or(|poller| poller.settings != provider_settings) {
                let (provider, interval) =
                    (provider_settings.open(&self.clients), settings.interval.duration());
                pollers.insert(
                    index,
                    Poller::start(
                        provider_settings,
                        provider,
                        context.store.clone(),
                        interval,
                        self.groups_changed.clone(),
                    ),
                );
                pollers[index].await_first_listing().await;
            }
        }
        has_caught_up(&context.store, settings).then_some(())?;
        let mut inventory = Inventory { cluster: context.store.snapshot(), ..Inventory::default() };
        for provider_settings in watched {
            let provider = provider_settings.open(&self.clients);
            let groups = match providers::list(&*provider, &inventory.cluster).await {
                Err(ListError::NotReady) => return None,
                listed => {
                    listed.unwrap_or_else(|problem| NodeGroups::outage(provider_settings.name(), problem))
                }
            };
            inventory.add(provider, groups, Timestamp::now());
        }
        for poller in pollers.iter() {
            let Polled { groups, asked_at } = poller.latest();
            let groups = NodeIds::of(&inventory.cluster).join(groups);
            inventory.polled.get_or_insert_default().merge(groups.clone());
            inventory.add(poller.provider.clone(), groups, asked_at);
        }
        Some(inventory)
    }

    /// Some providers are polled less often while no node is being added or removed (`is_idle`).
    pub async fn set_poll_interval(&self, settings: &NodeSettings, is_idle: bool) {
        for poller in self.pollers.lock().await.iter() {
            let intervals = if is_idle { poller.settings.idle_poll_intervals() } else { 1 };
            poller.interval.send_replace(settings.interval.duration() * intervals);
        }
    }

    pub async fn list_again(&self) {
        self.pollers.lock().await.iter().for_each(Poller::list_again);
    }
}

/// Whether the cache is current enough to plan with. A provider's watch that keeps failing counts as an outage of that
/// provider, and does not block the other providers.
fn has_caught_up(store: &Store, settings: &NodeSettings) -> bool {
    let is_temporary =
        |state: &FeedState| !matches!(state, FeedState::Failing(_, failure) if !failure.is(410));
    let kinds = Kind::of_providers(settings).into_iter().chain(Kind::DEVICES.iter().copied());
    let states: Vec<_> = kinds.filter_map(|kind| store.live(&[kind]).err()).collect();
    let has_outage = |state: &FeedState| matches!(state, FeedState::Failing(kind, _) if !kind.is_optional());
    store.live(Kind::CORE).and(store.live(Kind::of_cluster_autoscaler(settings))).is_ok()
        && (!states.iter().any(is_temporary)
            || states.iter().any(|state| has_outage(state) && !is_temporary(state)))
}

impl Inventory {
    fn add(&mut self, provider: Arc<dyn Provider>, groups: NodeGroups, asked_at: Timestamp) {
        for group in &groups.usable {
            self.providers.entry(group.id.clone()).or_insert_with(|| provider.clone());
            self.listing.asked_at.entry(group.id.clone()).or_insert(asked_at);
        }
        self.listing.groups.merge(groups);
    }
}
