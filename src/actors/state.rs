//! Writes the state ConfigMap, in which each of the leader's actors owns one key.

use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::{feed::Failure, state::State};

/// Returns whether it was written. After a failure the next pass tries again.
pub async fn publish(context: &Context, namespace: &str, key: &str, state: &impl Serialize) -> bool {
    publish_text(context, namespace, key, &json!(state).to_string()).await
}

pub async fn publish_text(context: &Context, namespace: &str, key: &str, text: &str) -> bool {
    let data = json!({key: text});
    let body = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": State::CONFIG_MAP}, "data": data});
    let write = async {
        let config_maps = Request::new(format!("/api/v1/namespaces/{namespace}/configmaps"));
        let options = PatchParams::apply(&format!("plimsoll-{key}")).force();
        context
            .client
            .request_text(config_maps.patch(State::CONFIG_MAP, &options, &Patch::Apply(body))?)
            .await?;
        Ok::<_, Failure>(())
    };
    let written = write.await.inspect_err(|error| {
        tracing::warn!(%error, key, "cannot write the ConfigMap {}, so what was learnt is not shared", State::CONFIG_MAP);
    });
    written.is_ok()
}
