//! Completes each VPA's status with its caps, and writes those that have changed.

use std::sync::Arc;

use futures_util::StreamExt;
use jiff::Timestamp;
use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{
    json,
    value::{RawValue, to_raw_value},
};

use super::paced;
use crate::{
    actors::Context,
    api::{Condition, Vpa, VpaStatus},
    cluster::Cluster,
    config::{RecommenderSettings, Settings},
    feed::Failure,
    model::Key,
    sizing::Sizer,
};

/// As text, which is a third of the size: after an install there is one for every VPA.
pub struct Write {
    vpa: Key,
    patch: Box<RawValue>,
}

/// The statuses that should change.
pub fn changed(
    context: &Context,
    cluster: &Cluster,
    settings: &Settings,
    vpas: &[&Arc<Vpa>],
    status_of: impl Fn(&Vpa) -> VpaStatus,
    now: Timestamp,
) -> Vec<Write> {
    let sizer = Sizer::new(cluster, settings);
    let mut changed = Vec::new();
    for vpa in vpas {
        if !settings.recommends_for(vpa) {
            // Its status is another recommender's.
            sizer
                .capped(vpa)
                .into_iter()
                .for_each(|it| context.events.normal(&***vpa, Condition::CAPPED, it.message));
            continue;
        }
        let next = sizer.with_status(vpa, status_of(vpa), now);
        if next.status.supersedes(&vpa.status) {
            let patch = json!({"metadata": {"resourceVersion": vpa.resource_version}, "status": next.status});
            changed.extend(to_raw_value(&patch).map(|patch| Write { vpa: next.key, patch }));
        }
    }
    changed
}

/// Returns the VPAs that had changed meanwhile, and so need another look.
pub async fn write_all(context: &Context, settings: &RecommenderSettings, writes: Vec<Write>) -> Vec<Key> {
    let writes = paced(context, settings, writes).map(|Write { vpa, patch }| async move {
        let result = match write(context, &vpa, &patch).await {
            Ok(()) => "written",
            Err(failure) if failure.is(409) || failure.is(404) => SUPERSEDED,
            Err(error) => {
                tracing::warn!(%vpa, %error, "cannot write the status");
                "failed"
            }
        };
        metrics::counter!("plimsoll_status_writes_total", "result" => result).increment(1);
        (result == SUPERSEDED).then_some(vpa)
    });
    writes.buffer_unordered(CONCURRENT_WRITES).filter_map(std::future::ready).collect().await
}

async fn write(context: &Context, key: &Key, patch: &RawValue) -> Result<(), Failure> {
    let patch = Patch::Merge(patch);
    let vpas = Request::new(format!(
        "/apis/autoscaling.k8s.io/v1/namespaces/{}/verticalpodautoscalers",
        key.namespace
    ));
    let send = async |request| context.client.request_text(request).await.map(drop).map_err(Failure::from);
    match send(vpas.patch_subresource("status", &key.name, &PatchParams::default(), &patch)?).await {
        // Before 1.0, upstream's CRD had no status subresource.
        Err(failure) if failure.is(404) => {
            send(vpas.patch(&key.name, &PatchParams::default(), &patch)?).await
        }
        outcome => outcome,
    }
}

const SUPERSEDED: &str = "superseded";
const CONCURRENT_WRITES: usize = 8;
