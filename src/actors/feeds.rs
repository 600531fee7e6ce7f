//! Keeps one watch running per kind, for the kinds that the settings call for.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Context;
use crate::{
    cluster::Kind,
    config::Settings,
    feed::{self, Connection},
};

pub async fn core(context: Context, connection: Connection) {
    context.stopping.run_until_cancelled(follow_all(&context, &connection, Kind::CORE)).await;
}

/// Cluster API's kinds are watched only while that provider is enabled.
pub async fn cluster_api(context: Context, connection: Connection) {
    let enabled =
        |settings: &Option<Arc<Settings>>| settings.as_ref().is_some_and(|it| it.nodes.cluster_api.enabled);
    let mut edits = context.settings.subscribe();
    let toggling = async {
        while edits.wait_for(enabled).await.is_ok() {
            tokio::select! {
                () = follow_all(&context, &connection, Kind::CLUSTER_API) => {}
                _ = edits.wait_for(|settings| !enabled(settings)) => {}
            }
            Kind::CLUSTER_API.iter().for_each(|kind| context.store.forget(*kind));
        }
    };
    context.stopping.run_until_cancelled(toggling).await;
}

/// Asks about a custom target as soon as a VPA names it, and again every recommender interval.
pub async fn scales(context: Context) {
    let (mut last, mut stirs_seen) = (None::<Instant>, 0);
    loop {
        let stirred = async {
            context.store.when(|cluster| cluster.stirred_vpas().count() > stirs_seen).await;
            sleep(Duration::from_millis(200)).await;
        };
        let Some(settings) = context.next_pass(last, |it| it.recommender.interval, stirred).await else {
            return;
        };
        let cluster = context.store.snapshot();
        let is_due = last.is_none_or(|last| last.elapsed() >= settings.recommender.interval.duration());
        let vpas: Vec<_> = if is_due {
            last = Some(Instant::now());
            cluster.vpas().collect()
        } else {
            let stirred = cluster.stirred_vpas().since(stirs_seen).filter_map(|vpa| cluster.vpa(vpa));
            stirred.filter(|vpa| cluster.scale(&vpa.target).is_none()).collect()
        };
        let targets = vpas.into_iter().map(|vpa| vpa.target.clone()).collect();
        stirs_seen = cluster.stirred_vpas().count();
        drop(cluster);
        context
            .stopping
            .run_until_cancelled(feed::read_scales(&context.store, &context.client, targets))
            .await;
    }
}

async fn follow_all(context: &Context, connection: &Connection, kinds: &[Kind]) {
    join_all(kinds.iter().map(|kind| feed::follow(context.store.clone(), connection.clone(), *kind))).await;
}
