//! Fills the cache: runs one watch for each kind that the settings need, and polls the objects that cannot be watched.

use std::{future, sync::Arc, time::Duration};

use futures_util::future::{join, join_all, join3};
use kube::Client;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::ActorContext;
use crate::{
    cluster::Kind,
    config::Settings,
    feed::{self, AccountReviews, ApiError, Connection},
    model::InfrastructureError,
    model::Name,
    providers::cluster_api,
};

/// Watches the kinds that are needed under any settings.
pub async fn core(context: ActorContext, connection: Connection) {
    let follow = |kinds: &[Kind]| {
        join_all(
            kinds.iter().map(|kind| feed::follow(context.store.clone(), connection.clone(), *kind, None)),
        )
    };
    // The event watches start last, because an event is ignored unless its pod or controller is in the cache.
    let events = async {
        context.store.until_synced(Kind::CORE).await;
        follow(Kind::EVENTS).await
    };
    context.stopping.run_until_cancelled(join3(follow(Kind::CORE), follow(Kind::DEVICES), events)).await;
}

/// Checks whether each pod that looks like another autoscaler has an autoscaler's RBAC permissions. The check runs when
/// such a pod starts, and then periodically.
pub async fn upstream_accounts(ActorContext { store, client, stopping, .. }: ActorContext) {
    let reviewing = async {
        let (mut reviews, mut last_failure) = (AccountReviews::default(), None);
        loop {
            let upstream_pods_seen = store.snapshot().upstream_pod_changes();
            let failure = reviews.refresh(&store, &client).await.err();
            if let Some(error) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!(%error, "cannot tell whether a pod that looks like another autoscaler has an autoscaler's permissions");
            }
            let pause = if failure.is_some() { Duration::from_secs(10) } else { AccountReviews::TTL };
            last_failure = failure;
            let _ = timeout(pause, store.when(|cluster| cluster.upstream_pod_changes() > upstream_pods_seen))
                .await;
            sleep(Duration::from_millis(500)).await;
        }
    };
    stopping.run_until_cancelled(reviewing).await;
}

/// Watches the kinds that the enabled providers need, and restarts those watches when the settings change. Cluster
/// API's kinds are watched in the management cluster, and a client for that cluster is published in `management`.
pub async fn providers(context: ActorContext, own: Connection, management: watch::Sender<Option<Client>>) {
    let watch_targets = |settings: &Option<Arc<Settings>>| {
        let nodes = &settings.as_ref()?.nodes;
        let provider = Some(&nodes.cluster_api).filter(|provider| provider.enabled);
        Some((
            Kind::of_providers(nodes),
            provider.map(|provider| (provider.kubeconfig.clone(), provider.only_namespace().cloned())),
        ))
    };
    let mut edits = context.settings.subscribe();
    let following = async {
        loop {
            let current = watch_targets(&edits.borrow_and_update());
            let (kinds, cluster_api) = current.clone().unwrap_or_default();
            let follow = |connection: &Connection, is_cluster_api: bool, namespace: Option<Name>| {
                let kinds = kinds.iter().filter(|kind| kind.is_cluster_api() == is_cluster_api);
                join_all(kinds.map(|kind| {
                    feed::follow(context.store.clone(), connection.clone(), *kind, namespace.clone())
                }))
            };
            let follow_cluster_api = async {
                let Some((kubeconfig, namespace)) = cluster_api else { return };
                let connection = if kubeconfig.is_empty() {
                    own.clone()
                } else {
                    connect_to_management_cluster(&context, &kubeconfig).await
                };
                management.send_replace(Some(connection.client.clone()));
                join(
                    follow(&connection, true, namespace),
                    infrastructure_templates(&context, &connection.client),
                )
                .await;
            };
            tokio::select! {
                _ = join3(follow_cluster_api, follow(&own, false, None), future::pending::<()>()) => {}
                _ = edits.wait_for(|settings| watch_targets(settings) != current) => {}
            }
            management.send_replace(None);
            kinds.iter().for_each(|kind| context.store.forget(*kind));
        }
    };
    context.stopping.run_until_cancelled(following).await;
}

/// Polls Cluster API's infrastructure templates, which can be of any kind and so cannot be watched. A new template is
/// read at once, and all templates are read again every minute.
async fn infrastructure_templates(context: &ActorContext, client: &Client) {
    let (store, mut edits, mut last_full_read) =
        (&context.store, context.settings.subscribe(), Instant::now());
    while let Some(settings) = { edits.borrow_and_update().clone() } {
        let cluster = store.snapshot();
        let mut templates = cluster_api::templates(&cluster, &settings.nodes.cluster_api);
        let unused = cluster.infrastructure_templates().filter(|template| !templates.contains(template));
        unused.for_each(|template| store.set_infrastructure(template, None));
        if last_full_read.elapsed() < TEMPLATE_REFRESH_INTERVAL {
            templates.retain(|template| cluster.infrastructure(template).is_none());
        } else {
            last_full_read = Instant::now();
        }
        let seen = cluster.capacity_changes();
        drop(cluster);
        let _ =
            timeout(TEMPLATE_READ_TIMEOUT, feed::read_infrastructure(store, client, templates.clone())).await;
        for unanswered in
            templates.iter().filter(|template| store.snapshot().infrastructure(template).is_none())
        {
            store.set_infrastructure(
                unanswered,
                Some(Err(InfrastructureError::Unreadable(
                    ApiError::no_answer(TEMPLATE_READ_TIMEOUT).to_string(),
                ))),
            );
        }
        tokio::select! {
            _ = store.when(|cluster| cluster.capacity_changes() > seen) => sleep(Duration::from_millis(100)).await,
            _ = edits.changed() => {}
            () = sleep_until(last_full_read + TEMPLATE_REFRESH_INTERVAL) => {}
        }
    }
}

async fn connect_to_management_cluster(context: &ActorContext, kubeconfig: &str) -> Connection {
    loop {
        let cause = match Connection::to_management_cluster(kubeconfig).await {
            Ok(connection) => return connection,
            Err(cause) => cause,
        };
        let failure = ApiError::Transport(cause.to_string());
        if context.store.report(Kind::MachineDeployment, Some(failure.clone())) {
            tracing::error!("{failure}. Retrying");
        }
        sleep(Duration::from_secs(3)).await;
    }
}

/// Reads the scale subresource of each custom target as soon as a VPA names the target. Every recommender interval,
/// it reads those again, with those of pods' custom controllers.
pub async fn scales(context: ActorContext) {
    let (mut last, mut dirty_seen) = (None::<Instant>, 0);
    loop {
        let dirty = async {
            context.store.when(|cluster| cluster.dirty_vpas().count() > dirty_seen).await;
            sleep(Duration::from_millis(200)).await;
        };
        let Some(settings) = context.next_pass(last, |settings| settings.recommender.interval, dirty).await
        else {
            return;
        };
        let cluster = context.store.snapshot();
        let is_due = last.is_none_or(|last| last.elapsed() >= settings.recommender.interval.duration());
        let targets = if is_due {
            last = Some(Instant::now());
            cluster.scale_targets(&settings)
        } else {
            let dirty = cluster.dirty_vpas().since(dirty_seen).filter_map(|vpa| cluster.vpa(vpa));
            dirty.map(|vpa| vpa.target.clone()).filter(|target| cluster.scale(target).is_none()).collect()
        };
        dirty_seen = cluster.dirty_vpas().count();
        drop(cluster);
        context
            .stopping
            .run_until_cancelled(feed::read_scales(&context.store, &context.client, targets))
            .await;
    }
}

const TEMPLATE_REFRESH_INTERVAL: Duration = Duration::from_mins(1);
const TEMPLATE_READ_TIMEOUT: Duration = Duration::from_secs(5);
