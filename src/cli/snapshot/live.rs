//! Builds a snapshot from a live cluster, by listing each kind once.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, api::ListParams};
use tokio::{sync::watch, time::timeout};

use super::{Snapshot, SnapshotArguments};
use crate::{
    cli::{ClusterArguments, CommandError, output::progress, print_diagnostic},
    cluster::{Cluster, Kind},
    config::{CONFIG_MAP_NAME, DEFAULT_NAMESPACE, NodeSettings},
    feed::{self, AccountReviews, Connection, FeedState, Store},
    model::{Name, NodeGroups},
    providers::{self, Clients, NodeIds, cluster_api},
    recommend::Histories,
    state::State,
    usage,
};

pub async fn read(source: &SnapshotArguments) -> Result<Snapshot, CommandError> {
    let ClusterArguments { kubeconfig, context } = &source.cluster;
    let connection = Connection::open(kubeconfig.as_deref(), context.as_deref())
        .await
        .map_err(CommandError::at_run_time)?;
    let namespace = daemon_namespace(&connection, source.plimsoll_namespace.clone()).await;
    let (store, bar) = (Store::new(namespace.clone()), progress("Reading the cluster", Kind::CORE.len() + 1));
    try_join_all(
        Kind::CORE.iter().map(async |kind| list(&store, &connection, *kind, None).await.map(|()| bar.inc(1))),
    )
    .await?;
    try_join_all(Kind::DEVICES.iter().map(|kind| list(&store, &connection, *kind, None))).await?;
    // The next two steps may fail. The report then lacks only node-pressure evictions, refused pods, and any other
    // autoscaler that runs outside kube-system.
    let events = Kind::EVENTS.iter().map(|kind| feed::list_into(&store, &connection.client, *kind, None));
    drop(timeout(EVENT_LIST_TIMEOUT, join_all(events)).await);
    drop(AccountReviews::default().refresh(&store, &connection.client).await);
    let settings = source.settings(&store.snapshot())?;
    read_groups(&store, &connection, &settings.nodes).await?;
    let targets = store.snapshot().scale_targets(&settings);
    feed::read_scales(&store, &connection.client, targets).await;
    let mut cluster = store.snapshot();
    // The groups that the daemon published reflect its own settings, so with `--config` the providers are asked
    // again.
    if source.config.is_some() || cluster.state().polled_groups.is_none() {
        cluster = with_polled_groups(&cluster, &connection, &settings.nodes).await;
    }
    let usage = usage::read(&connection.client, &cluster, &settings, None).await;
    drop(bar);
    if source.config.is_none() && settings.is_default() && cluster.config_map(CONFIG_MAP_NAME).is_none() {
        print_diagnostic(
            "warning",
            format!(
                "there is no ConfigMap {CONFIG_MAP_NAME} in namespace {namespace}, so the default settings are used; \
                 if plimsoll runs elsewhere, pass --plimsoll-namespace"
            ),
        );
    }
    for (kind, key, error) in cluster.unreadable() {
        print_diagnostic("warning", format!("ignoring {kind} {key}: {error}"));
    }
    Ok(Snapshot {
        resizing: feed::resize_support(&connection.client).await.map_err(CommandError::at_run_time)?,
        client: Some(connection.client),
        now: jiff::Timestamp::now(),
        histories: Histories::default(),
        rejected: Vec::new(),
        cluster,
        settings,
        usage,
    })
}

/// Finds the daemon's namespace from the Service in plimsoll's webhook configuration, which no tenant can change. A
/// daemon outside the cluster has no Service, and is found by its ConfigMap if there is only one.
pub async fn daemon_namespace(connection: &Connection, given: Option<Name>) -> Name {
    if let Some(namespace) = given {
        return namespace;
    }
    let store = Store::new(Name::default());
    drop(feed::list_into(&store, &connection.client, Kind::WebhookConfiguration, None).await);
    if let Some(namespace) = store.snapshot().webhook_namespace() {
        return namespace.clone();
    }
    let named = ListParams::default().fields(&format!("metadata.name={CONFIG_MAP_NAME}")).limit(2);
    let found = Api::<ConfigMap>::all(connection.client.clone()).list_metadata(&named).await;
    match found.as_ref().map(|list| &list.items[..]) {
        Ok([only])
            if let Some(namespace) =
                only.metadata.namespace.as_deref().filter(|namespace| *namespace != DEFAULT_NAMESPACE) =>
        {
            print_diagnostic(
                "note",
                format!("using the ConfigMap {CONFIG_MAP_NAME} in namespace {namespace}"),
            );
            namespace.into()
        }
        _ => DEFAULT_NAMESPACE.into(),
    }
}

/// Lists the groups of the polled providers, and puts them in the state as if the daemon had published them.
async fn with_polled_groups(cluster: &Cluster, own: &Connection, settings: &NodeSettings) -> Cluster {
    let mut groups = NodeGroups::default();
    let clients = Clients { own: own.client.clone(), management: watch::channel(None).1 };
    for remote in providers::ProviderSettings::enabled(settings)
        .into_iter()
        .filter(providers::ProviderSettings::is_polled)
    {
        let listed = providers::list(&*remote.open(&clients), cluster).await;
        groups.merge(listed.unwrap_or_else(|problem| NodeGroups::outage(remote.name(), problem)));
    }
    let polled_groups = Some(NodeIds::of(cluster).join(groups).into());
    cluster.with_state(State { polled_groups, ..cluster.state().clone() })
}

/// Lists the kinds that the enabled providers need, and Cluster API's infrastructure templates, into the store.
async fn read_groups(store: &Store, own: &Connection, settings: &NodeSettings) -> Result<(), CommandError> {
    let provider = &settings.cluster_api;
    let management = match &*provider.kubeconfig {
        path if path.is_empty() || !provider.enabled => own.clone(),
        path => Connection::to_management_cluster(path).await.map_err(|cause| {
            CommandError::AtRunTime(format!(
                "{cause}. To use a kubeconfig on this machine, name it in a settings file \
                 and pass that with --config"
            ))
        })?,
    };
    let lists = Kind::of_providers(settings).into_iter().map(|kind| match kind.is_cluster_api() {
        true => list(store, &management, kind, provider.only_namespace()),
        false => list(store, own, kind, None),
    });
    try_join_all(lists).await?;
    feed::read_infrastructure(store, &management.client, cluster_api::templates(&store.snapshot(), provider))
        .await;
    Ok(())
}

async fn list(
    store: &Store,
    connection: &Connection,
    kind: Kind,
    namespace: Option<&Name>,
) -> Result<(), CommandError> {
    let is_optional = kind.is_optional();
    match feed::list_into(store, &connection.client, kind, namespace).await {
        // A plan is useful even before any CRD is installed.
        Err(failure) if failure.is(404) && (kind == Kind::Vpa || is_optional) => Ok(()),
        Err(failure) if failure.is(403) && (kind == Kind::WebhookConfiguration || is_optional) => {
            store.report(kind, Some(failure.clone()).filter(|_| Kind::DEVICES.contains(&kind)));
            print_diagnostic(
                "warning",
                format!("{}. Going on without these objects", FeedState::Failing(kind, failure)),
            );
            Ok(())
        }
        outcome => {
            outcome.map(drop).map_err(|failure| CommandError::at_run_time(FeedState::Failing(kind, failure)))
        }
    }
}

const EVENT_LIST_TIMEOUT: Duration = Duration::from_secs(5);
