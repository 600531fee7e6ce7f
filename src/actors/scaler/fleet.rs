//! The providers that the settings enable, and their groups as one list.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kube::Client;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use super::poller::{Listing, Poller};
use crate::{
    actors::{Term, state},
    cluster::{Cluster, Kind},
    config::{ClusterApiSettings, NodeSettings},
    feed::{self, FeedState},
    model::{Name, NodeGroups},
    providers::{
        NodeIds, Provider, Remote,
        cluster_api::{self, ClusterApi},
    },
};

pub struct Fleet {
    context: Term,
    /// The client for the cluster that holds Cluster API's objects, once it has been reached.
    management: watch::Receiver<Option<Client>>,
    templates_read: Option<Instant>,
    pollers: Vec<Poller>,
    pub news: Arc<Notify>,
}

#[derive(Default)]
pub struct Inventory {
    pub groups: NodeGroups,
    /// By group, its provider, and the time before which its listing shows every write.
    pub origins: BTreeMap<Name, (Arc<dyn Provider>, Instant)>,
    /// Those of the remote providers, as they were listed.
    remote: Option<NodeGroups>,
}

/// A watch that the scaler depends on has not caught up yet.
pub struct TooEarly;

impl Fleet {
    pub fn new(context: Term, management: watch::Receiver<Option<Client>>) -> Self {
        Self { context, management, templates_read: None, pollers: Vec::new(), news: Arc::default() }
    }

    /// Follows an edit of the settings, and reads what a listing needs.
    pub async fn prepare(&mut self, settings: &NodeSettings) {
        let (wanted, Term { context, .. }) = (Remote::enabled(settings), &self.context);
        self.pollers.retain(|poller| wanted.contains(&poller.remote));
        for (at, remote) in wanted.into_iter().enumerate() {
            if self.pollers.get(at).is_none_or(|poller| poller.remote != remote) {
                let (provider, pace) = (remote.open(context.client.clone()), settings.interval.duration());
                self.pollers.insert(
                    at,
                    Poller::start(remote, provider, context.store.clone(), pace, self.news.clone()),
                );
                self.pollers[at].await_first_listing().await;
            }
        }
        if let Some(client) = self.management_client().filter(|_| settings.cluster_api.enabled) {
            self.read_templates(&client, &settings.cluster_api).await;
        }
    }

    /// Returns the cache that the groups were matched with.
    pub async fn list(&self, settings: &NodeSettings) -> Result<(Cluster, Inventory), TooEarly> {
        let outage = self.outage(settings)?;
        let (cluster, mut inventory) = (self.context.store.snapshot(), Inventory::default());
        match (outage, self.management_client().filter(|_| settings.cluster_api.enabled)) {
            (Some(outage), _) => inventory.groups = NodeGroups::outage("clusterApi", outage),
            (None, Some(client)) => {
                let provider = ClusterApi { client, settings: settings.cluster_api.clone() };
                let listed = provider.groups(&cluster).await;
                let groups = listed.unwrap_or_else(|problem| NodeGroups::outage("clusterApi", problem));
                inventory.add(
                    Arc::new(provider),
                    Listing { groups: self.without_stale_pools(groups), began: Instant::now() },
                );
            }
            (None, None) => {}
        }
        for poller in &self.pollers {
            let Listing { groups, began } = poller.listing();
            let groups = NodeIds::of(&cluster).join(groups);
            inventory.remote.get_or_insert_default().merge(groups.clone());
            inventory.add(poller.provider.clone(), Listing { groups, began });
        }
        Ok((cluster, inventory))
    }

    /// `has_written` says that the last listings are out of date.
    pub fn set_pace(&self, settings: &NodeSettings, is_at_rest: bool, has_written: bool) {
        for poller in &self.pollers {
            let intervals = if is_at_rest { poller.remote.intervals_at_rest() } else { 1 };
            poller.pace.send_replace(settings.interval.duration() * intervals);
            if has_written {
                poller.list_again();
            }
        }
    }

    /// For the other replica's dashboard, `plan` and `explain`, which decide nothing by an id.
    pub async fn publish(&self, cluster: &Cluster, inventory: &Inventory) {
        let mut groups = inventory.remote.clone();
        let instances = groups.iter_mut().flat_map(|it| &mut it.usable).flat_map(|it| &mut it.instances);
        instances.filter(|it| it.node.is_some()).for_each(|instance| instance.id = Name::default());
        if cluster.published_groups() != groups.as_ref() {
            groups.take_if(|it| serde_json::to_vec(it).is_ok_and(|json| json.len() > ROOM_FOR_GROUPS));
        }
        if cluster.published_groups() != groups.as_ref() {
            state::publish(&self.context, cluster.own_namespace(), NodeGroups::KEY, &groups).await;
        }
    }

    fn management_client(&self) -> Option<Client> {
        self.management.borrow().clone().map(|client| self.context.mandate.guard(client, &self.context.pulse))
    }

    /// What keeps Cluster API's groups from being known.
    fn outage(&self, settings: &NodeSettings) -> Result<Option<FeedState>, TooEarly> {
        let store = &self.context.store;
        let is_passing =
            |state: &FeedState| !matches!(state, FeedState::Failing(_, failure) if !failure.is(410));
        let followed = Kind::of_providers(settings).into_iter().filter(|kind| Kind::OPTIONAL.contains(kind));
        let mut optional = followed.filter_map(|kind| store.live(&[kind]).err());
        let outage = store.live(Kind::CLUSTER_API).err().filter(|_| settings.cluster_api.enabled);
        let must_wait =
            store.live(Kind::CORE).and(store.live(Kind::of_cluster_autoscaler(settings))).is_err()
                || outage.as_ref().map_or_else(|| optional.any(|it| is_passing(&it)), is_passing);
        if must_wait { Err(TooEarly) } else { Ok(outage) }
    }

    fn without_stale_pools(&self, mut groups: NodeGroups) -> NodeGroups {
        if let Err(outage) = self.context.store.live(&[Kind::MachinePool]) {
            let pools = groups.usable.extract_if(.., |group| group.id.starts_with("MachinePool/"));
            let ids: Vec<_> = ["MachinePool/*".into()].into_iter().chain(pools.map(|pool| pool.id)).collect();
            ids.into_iter().for_each(|id| groups.add(id, Err(outage.to_string())));
        }
        groups
    }

    /// A new template is read before its group is judged, and all of them once a minute.
    async fn read_templates(&mut self, client: &Client, provider: &ClusterApiSettings) {
        let (store, cluster) = (&self.context.store, self.context.store.snapshot());
        let mut templates = cluster_api::templates(&cluster, provider);
        cluster
            .infrastructure_templates()
            .filter(|it| !templates.contains(it))
            .for_each(|it| store.set_infrastructure(it, None));
        if self.templates_read.is_some_and(|read| read.elapsed() < TEMPLATE_LIFE) {
            templates.retain(|template| cluster.infrastructure(template).is_none());
        } else {
            self.templates_read = Some(Instant::now());
        }
        let _ = timeout(LONGEST_TEMPLATE_READ, feed::read_infrastructure(store, client, templates)).await;
    }
}

impl Inventory {
    fn add(&mut self, provider: Arc<dyn Provider>, Listing { groups, began }: Listing) {
        for group in &groups.usable {
            self.origins.entry(group.id.clone()).or_insert_with(|| (provider.clone(), began));
        }
        self.groups.merge(groups);
    }
}

const TEMPLATE_LIFE: Duration = Duration::from_mins(1);
const LONGEST_TEMPLATE_READ: Duration = Duration::from_secs(5);
/// A ConfigMap holds 1 MiB, and the actors' records need the rest.
const ROOM_FOR_GROUPS: usize = 256 << 10;
