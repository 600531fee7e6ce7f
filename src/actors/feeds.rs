//! Keeps one watch running per kind, for the kinds that the settings call for.

use std::sync::Arc;

use futures_util::future::join_all;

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

async fn follow_all(context: &Context, connection: &Connection, kinds: &[Kind]) {
    join_all(kinds.iter().map(|kind| feed::follow(context.store.clone(), connection.clone(), *kind))).await;
}
