//! Writes the state ConfigMap, and reports records that could not be read or did not fit.

use kube::{
    api::{ListParams, Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{ActorContext, LeaderContext, events::InvolvedObject};
use crate::{
    cluster::{Cluster, Kind},
    feed::{ApiError, read_items},
    model::{Key, counted, joined, printable},
    state::{Encoded, State, StoredState, Unreadable},
};

#[derive(Default)]
pub struct StateWriter {
    /// The state that was last encoded.
    latest: Option<(State, Encoded)>,
    /// The unreadable records that were last reported.
    reported_unreadable: Vec<Unreadable>,
}

impl StateWriter {
    /// Makes no call if the ConfigMap holds this state already.
    pub async fn write(&mut self, context: &LeaderContext, state: &State) -> Result<(), ApiError> {
        let cluster = context.store.snapshot();
        let StoredState { unreadable, checksum, state: stored, .. } = cluster.stored();
        if *unreadable != self.reported_unreadable {
            self.reported_unreadable.clone_from(unreadable);
            report_unreadable(context, &cluster, unreadable);
        }
        let is_changed = self.latest.take_if(|(latest, _)| latest != state).is_some();
        let (_, encoded) =
            self.latest.get_or_insert_with(|| (state.clone(), block_in_place(|| state.encode())));
        let is_blank = unreadable.is_empty() && **stored == *state && *state == State::default();
        // A changed state is always written. Just after a write, the cache may still show an older ConfigMap that
        // happens to equal the new state.
        let outcome = match !is_changed && (is_blank || *checksum == Some(encoded.checksum())) {
            true => Ok(()),
            false => patch_config_map(context, State::CONFIG_MAP, encoded.patch(unreadable)).await,
        };
        if let Err(error) = &outcome {
            tracing::warn!(%error, "cannot write the ConfigMap {}, so no node is removed and no canary shrinks", State::CONFIG_MAP);
        }
        context.gauges.set("plimsoll_state_bytes", encoded.bytes as f64);
        context.gauges.set("plimsoll_state_saved", outcome.is_ok() && encoded.omissions.is_empty());
        if !encoded.omissions.is_empty() {
            let message = format!(
                "The ConfigMap is full, so these records are not saved: {}",
                joined(encoded.omissions.iter().take(10), "; ")
            );
            is_changed.then(|| tracing::warn!(config_map = State::CONFIG_MAP, "{}", printable(&message)));
            context.events.warning(state_config_map(&cluster), "StateFull", message);
        }
        outcome
    }
}

/// The cache, with one of plimsoll's ConfigMaps as the API server has it now. The watch may not have delivered the
/// earlier leader's last write, which a new leader's first write would then replace.
pub async fn with_latest(context: &ActorContext, name: &str) -> Cluster {
    let mut cluster = context.store.snapshot();
    let config_maps = Request::new(format!("/api/v1/namespaces/{}/configmaps", cluster.own_namespace()));
    let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
    let apply = |json: &str| {
        Kind::ConfigMap.decode(json).into_iter().for_each(|map| cluster.apply(Kind::ConfigMap, map))
    };
    if let Err(error) = read_items(&context.client, &config_maps, by_name, apply).await {
        tracing::warn!(%error, "cannot read the ConfigMap {name}, so starting from the cached copy");
    }
    cluster
}

fn report_unreadable(context: &ActorContext, cluster: &Cluster, unreadable: &[Unreadable]) {
    let Some(first) = unreadable.first() else { return };
    let count = counted(unreadable.len(), "record");
    let message =
        format!("Moved {count} that could not be read to the key unreadable.jsonl. First error: {first}");
    tracing::warn!(config_map = State::CONFIG_MAP, "{}", printable(&message));
    context.events.warning(state_config_map(cluster), "StateUnreadable", message);
    metrics::counter!("plimsoll_state_unreadable_records_total").increment(unreadable.len() as u64);
}

fn state_config_map(cluster: &Cluster) -> InvolvedObject {
    let uid = cluster.config_map(State::CONFIG_MAP).map(|map| map.uid.clone()).unwrap_or_default();
    InvolvedObject {
        kind: Kind::ConfigMap,
        key: Key::new(cluster.own_namespace().clone(), State::CONFIG_MAP),
        uid,
    }
}

/// Sends a merge patch to one of plimsoll's ConfigMaps, and creates the ConfigMap if it does not exist.
pub async fn patch_config_map(context: &ActorContext, name: &str, patch: Value) -> Result<(), ApiError> {
    let config_maps = format!("/api/v1/namespaces/{}/configmaps", context.store.snapshot().own_namespace());
    let send = async |options: &PatchParams, patch: &Patch<Value>| {
        let request = Request::new(&config_maps).patch(name, options, patch)?;
        context.client.request_text(request).await.map(drop).map_err(ApiError::from)
    };
    let (options, patch) = (PatchParams::default(), Patch::Merge(patch));
    match send(&options, &patch).await {
        Err(failure) if failure.is(404) => {
            // RBAC can restrict a server-side apply to one name, but cannot restrict a create.
            let empty = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}});
            send(&PatchParams::apply("plimsoll"), &Patch::Apply(empty)).await?;
            send(&options, &patch).await
        }
        outcome => outcome,
    }
}
