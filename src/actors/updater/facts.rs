//! What the updater finds out only when a plan depends on it.

use std::collections::BTreeSet;

use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};

use crate::{
    actors::{Context, webhook::PROBE_LABEL},
    cluster::Cluster,
    config::Settings,
    disruption::{Hold, Verdict},
    feed::Failure,
    model::{PodUsage, State},
    usage,
};

/// The present usage, if a memory limit is waiting to be lowered.
pub async fn usage<'a>(
    context: &Context,
    cluster: &Cluster,
    settings: &Settings,
    verdicts: impl IntoIterator<Item = &'a Verdict>,
) -> Option<Vec<PodUsage>> {
    let unmeasured = verdicts.into_iter().filter(|it| matches!(it.decision, Err(Hold::Unmeasured(_))));
    let namespaces: BTreeSet<_> = unmeasured.map(|it| it.pod.key.namespace.clone()).collect();
    namespaces.first()?;
    let only = Some(&namespaces).filter(|it| it.len() <= FEW_NAMESPACES);
    Some(usage::read(&context.client, cluster, settings, only).await.samples)
}

/// Has the API server call the webhook, by a dry run that takes no right to create a pod.
pub async fn probe(context: &Context, namespace: &str) -> Result<(), String> {
    let ask = async {
        let metadata = json!({"name": State::CONFIG_MAP, "labels": {PROBE_LABEL: "asked"}});
        let body = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        let config_maps = Request::new(format!("/api/v1/namespaces/{namespace}/configmaps"));
        let options = PatchParams::apply("plimsoll-probe").dry_run();
        let request = config_maps.patch(State::CONFIG_MAP, &options, &Patch::Apply(body))?;
        Ok::<Value, Failure>(context.client.request(request).await?)
    };
    match ask.await {
        Ok(reply) if reply["metadata"]["labels"][PROBE_LABEL] == "answered" => Ok(()),
        Ok(_) => Err("a dry run shows that the API server does not reach plimsoll's webhook; check the \
                      MutatingWebhookConfiguration plimsoll, its Service, and any firewall before the webhook's port"
            .into()),
        Err(failure) => Err(format!("the dry run that tests the webhook failed: {failure}")),
    }
}

/// For more, one call about all is cheaper.
const FEW_NAMESPACES: usize = 8;
