//! Completes each VPA's status with its caps, and writes those that have changed.

use std::sync::Arc;

use futures_util::StreamExt;
use jiff::Timestamp;
use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::json;

use super::paced;
use crate::{
    actors::Context,
    api::{Condition, Vpa, VpaStatus},
    cluster::Cluster,
    config::{RecommenderSettings, Settings},
    feed::Failure,
    sizing::{Capped, Sizer},
};

/// The VPAs whose status should change, each with its new one.
pub fn changed<'a>(
    context: &Context,
    cluster: &Cluster,
    settings: &Settings,
    vpas: impl Iterator<Item = &'a Arc<Vpa>>,
    status_of: impl Fn(&Vpa) -> VpaStatus,
    now: Timestamp,
) -> Vec<Vpa> {
    let sizer = Sizer::new(cluster, settings);
    let mut changed = Vec::new();
    for vpa in vpas {
        if !vpa.is_served_by(&settings.recommender.name) {
            // Its status is another recommender's.
            sizer
                .capped(vpa)
                .into_iter()
                .for_each(|it| context.events.normal(&**vpa, Condition::CAPPED, it.message));
            continue;
        }
        let mut next = Vpa { status: status_of(vpa), ..Vpa::clone(vpa) };
        if let Some(Capped { reason, message }) = sizer.capped(&next) {
            next.status.add(Condition::new(
                Condition::CAPPED,
                true,
                (reason, message),
                &vpa.status.conditions,
                now,
            ));
        }
        changed.extend(next.status.supersedes(&vpa.status).then_some(next));
    }
    changed
}

pub async fn write_all(context: &Context, settings: &RecommenderSettings, vpas: Vec<Vpa>) {
    let writes = paced(context, settings, vpas).for_each_concurrent(CONCURRENT_WRITES, |vpa| async move {
        let result = match write(context, &vpa).await {
            Ok(()) => "written",
            // The VPA was edited or deleted meanwhile, and the next pass starts from that.
            Err(failure) if failure.is(409) || failure.is(404) => "superseded",
            Err(error) => {
                tracing::warn!(vpa = %vpa.key, %error, "cannot write the status");
                "failed"
            }
        };
        metrics::counter!("plimsoll_status_writes_total", "result" => result).increment(1);
    });
    writes.await;
}

async fn write(context: &Context, Vpa { key, resource_version, status, .. }: &Vpa) -> Result<(), Failure> {
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": resource_version}, "status": status}));
    let collection = Request::new(format!(
        "/apis/autoscaling.k8s.io/v1/namespaces/{}/verticalpodautoscalers",
        key.namespace
    ));
    context
        .client
        .request_text(collection.patch_subresource("status", &key.name, &PatchParams::default(), &patch)?)
        .await?;
    Ok(())
}

const CONCURRENT_WRITES: usize = 8;
