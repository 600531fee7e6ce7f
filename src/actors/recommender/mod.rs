//! Samples usage, writes each VPA's status when it changes, and keeps the history in checkpoints.

mod checkpoints;

use std::{future, sync::Arc};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::json;
use tokio::{task::block_in_place, time::Instant};

use self::checkpoints::{Checkpoints, RETRY_LOADING_AFTER};
use super::{Context, record_pass};
use crate::{
    api::{Condition, Vpa, VpaStatus},
    config::Settings,
    feed::Failure,
    recommend::Histories,
    sizing::{Capped, Sizer},
    usage::metrics_api,
};

pub async fn run(context: Context) {
    let (mut histories, mut checkpoints) = (Histories::default(), Checkpoints::default());
    let (mut last, mut is_loaded) = (None, false);
    while let Some(settings) =
        context.next_pass(last, |settings| settings.recommender.interval, future::pending()).await
    {
        let began = Instant::now();
        let work = async {
            // A status from less history than is stored would be false, so loading comes first.
            if !is_loaded
                && let Err(error) = checkpoints.load(&context, &settings.recommender, &mut histories).await
            {
                let mend = if error.is(404) { "; run `kubectl apply -f manifests/crds/`" } else { "" };
                tracing::error!("recommending nothing until the checkpoints can be read: {error}{mend}");
                return tokio::time::sleep(RETRY_LOADING_AFTER).await;
            }
            (is_loaded, last) = (true, Some(began));
            pass(&context, &settings, &mut histories).await;
            checkpoints.maintain(&context, &settings.recommender, &mut histories).await;
            record_pass("recommender", began.elapsed());
        };
        context.stopping.run_until_cancelled(work).await;
    }
    if let Some(settings) = context.settings().filter(|_| is_loaded) {
        let unsaved = histories.unsaved();
        checkpoints.save(&context, &settings.recommender, &mut histories, unsaved).await;
    }
}

async fn pass(context: &Context, settings: &Settings, histories: &mut Histories) {
    let (usage, failure) = match metrics_api::pod_usage(&context.client).await {
        Ok(usage) => (usage, None),
        Err(error) => (Vec::new(), Some(Failure::from(error).to_string())),
    };
    metrics::gauge!("plimsoll_metrics_api_up").set(u8::from(failure.is_none()));
    if let Some(error) = &failure {
        tracing::warn!(error, "cannot read metrics.k8s.io; check that metrics-server runs");
    }

    let (cluster, now) = (context.store.snapshot(), Timestamp::now());
    let changed: Vec<(Arc<Vpa>, VpaStatus)> = block_in_place(|| {
        histories.observe(&cluster, &settings.recommender, &usage, now);
        let sizer = Sizer::new(&cluster, settings);
        let mut changed = Vec::new();
        for vpa in cluster.vpas() {
            if !vpa.is_served_by(&settings.recommender.name) {
                // Its status is another recommender's.
                sizer
                    .capped(vpa)
                    .into_iter()
                    .for_each(|it| context.events.normal(&**vpa, Condition::CAPPED, it.message));
                continue;
            }
            let status = histories.status(&cluster, &settings.recommender, vpa, failure.as_deref(), now);
            let mut next = Vpa { status, ..Vpa::clone(vpa) };
            if let Some(Capped { reason, message }) = sizer.capped(&next) {
                next.status.add(Condition::new(
                    Condition::CAPPED,
                    true,
                    (reason, message),
                    &vpa.status.conditions,
                    now,
                ));
            }
            changed.extend((next.status != vpa.status).then(|| (vpa.clone(), next.status)));
        }
        changed
    });
    drop((cluster, usage));

    let writes = stream::iter(changed).for_each_concurrent(CONCURRENT_WRITES, |(vpa, status)| async move {
        let result = match write_status(context, &vpa, &status).await {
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

async fn write_status(context: &Context, vpa: &Vpa, status: &VpaStatus) -> Result<(), Failure> {
    let patch =
        Patch::Merge(json!({"metadata": {"resourceVersion": vpa.resource_version}, "status": status}));
    let collection =
        format!("/apis/autoscaling.k8s.io/v1/namespaces/{}/verticalpodautoscalers", vpa.key.namespace);
    let request = Request::new(collection).patch_subresource(
        "status",
        &vpa.key.name,
        &PatchParams::default(),
        &patch,
    )?;
    context.client.request_text(request).await?;
    Ok(())
}

const CONCURRENT_WRITES: usize = 8;
