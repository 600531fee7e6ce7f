//! Writes the state ConfigMap.

use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::json;

use super::Context;
use crate::{cluster::Cluster, feed::Failure, model::State};

/// Writes only a change. After a failure the next pass tries again.
pub async fn publish(context: &Context, cluster: &Cluster, state: &State) {
    if cluster.state() != state
        && let Err(error) = write(context, cluster, state).await
    {
        tracing::warn!(%error, "cannot write the ConfigMap {}, so pods may not grow into new nodes", State::CONFIG_MAP);
    }
}

async fn write(context: &Context, cluster: &Cluster, state: &State) -> Result<(), Failure> {
    let config_maps = Request::new(format!("/api/v1/namespaces/{}/configmaps", cluster.own_namespace()));
    let body =
        json!({"metadata": {"name": State::CONFIG_MAP}, "data": {State::KEY: json!(state).to_string()}});
    let request = match cluster.config_map(State::CONFIG_MAP) {
        Some(_) => config_maps.patch(State::CONFIG_MAP, &PatchParams::default(), &Patch::Merge(body))?,
        None => config_maps.create(&Default::default(), body.to_string().into_bytes())?,
    };
    context.client.request_text(request).await?;
    Ok(())
}
