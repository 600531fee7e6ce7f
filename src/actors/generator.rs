//! Creates, updates and deletes the VPAs that labels and rules ask for.

use std::{collections::BTreeMap, future, time::Duration};

use futures_util::StreamExt;
use jiff::Timestamp;
use kube::{
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{LeaderContext, decide, recommender::paced, record_pass};
use crate::{
    api::Vpa,
    cluster::{Cluster, Kind},
    config::Settings,
    feed::ApiError,
    generate::{self, Change, Wanted},
    model::Key,
};

/// What earlier passes have left to do.
#[derive(Default)]
struct Retries {
    /// By VPA, when its write failed.
    failed: BTreeMap<Key, Instant>,
    /// Whether a write failed because its VPA had changed since the snapshot.
    has_conflict: bool,
}

pub async fn run(context: LeaderContext) {
    let (mut last_pass, mut changes_seen, mut retries) = (None, 0, Retries::default());
    let mut edits = context.settings.subscribe();
    loop {
        let has_conflict = std::mem::take(&mut retries.has_conflict);
        let wake = async {
            tokio::select! {
                _ = context.store.when(|cluster| has_conflict || cluster.vpa_generation_changes() != changes_seen) => {}
                _ = edits.changed() => {}
            }
            // This limits a burst of changes to one pass a second.
            sleep(Duration::from_secs(1)).await;
        };
        let Some(settings) = context.next_pass(last_pass, |it| it.recommender.interval, wake).await else {
            return;
        };
        let (began, cluster) = (*last_pass.insert(Instant::now()), context.store.snapshot());
        changes_seen = cluster.vpa_generation_changes();
        // The upstream VPA would act on a new VPA, and a stale cache may lack a VPA that someone has written.
        if cluster.upstream(&settings, Timestamp::now()).is_none() && context.store.live(Kind::CORE).is_ok() {
            context.stopping.run_until_cancelled(pass(&context, &cluster, &settings, &mut retries)).await;
        }
        record_pass("generator", began.elapsed());
    }
}

async fn pass(context: &LeaderContext, cluster: &Cluster, settings: &Settings, retries: &mut Retries) {
    retries.failed.retain(|_, at| at.elapsed() < RETRY_FAILURES_AFTER);
    let mut changes = decide("generator", || generate::changes(cluster, settings));
    changes.retain(|change| !retries.failed.contains_key(&change.vpa()));
    let (changes, due) = (&changes, paced(context, &settings.recommender, (0..changes.len()).collect()));
    let due = due.take_while(|_| future::ready(context.settings_are_current(settings)));
    let writes =
        due.map(|at: usize| async move { (write(context, cluster, settings, &changes[at]).await, at) });
    let mut writes = std::pin::pin!(writes.buffer_unordered(CONCURRENT_WRITES));
    while let Some((outcome, at)) = writes.next().await {
        let change = &changes[at];
        retries.has_conflict |= matches!(outcome, Ok(false));
        retries.failed.extend(outcome.is_err().then(|| (change.vpa(), Instant::now())));
        report(context, change, outcome);
    }
}

/// Returns whether the write was made. It is left to the next pass if the VPA has changed since the snapshot.
async fn write(
    context: &LeaderContext,
    cluster: &Cluster,
    settings: &Settings,
    change: &Change<'_>,
) -> Result<bool, ApiError> {
    let vpas = |namespace| {
        Request::new(format!("/apis/autoscaling.k8s.io/v1/namespaces/{namespace}/verticalpodautoscalers"))
    };
    let field_manager = Some("plimsoll".to_owned());
    let request = match change {
        Change::Create(wanted) => vpas(&wanted.target.key.namespace).create(
            &PostParams { field_manager, ..Default::default() },
            wanted.object(settings).to_string().into_bytes(),
        )?,
        Change::Update(vpa, wanted) => {
            let mut patch = wanted.patch(settings);
            patch["metadata"]["resourceVersion"] = json!(vpa.resource_version);
            let options = PatchParams { field_manager, ..Default::default() };
            vpas(&vpa.key.namespace).patch(&vpa.key.name, &options, &Patch::Merge(patch))?
        }
        Change::Delete(vpa) => {
            let resource_version = Some(vpa.resource_version.to_string());
            let preconditions = Some(Preconditions { resource_version, uid: None });
            vpas(&vpa.key.namespace)
                .delete(&vpa.key.name, &DeleteParams { preconditions, ..Default::default() })?
        }
    };
    let is_superseded = |failure: &ApiError| match change {
        // If the cache has a VPA of that name, the VPA is someone else's.
        Change::Create(_) => failure.is(409) && cluster.vpa(&change.vpa()).is_none(),
        Change::Update(..) | Change::Delete(_) => failure.is(409) || failure.is(404),
    };
    match context.client.request_text(request).await.map_err(ApiError::from) {
        Ok(_) => Ok(true),
        Err(failure) if is_superseded(&failure) => Ok(false),
        Err(failure) => Err(failure),
    }
}

fn report(context: &LeaderContext, change: &Change, outcome: Result<bool, ApiError>) {
    let result = match outcome {
        Ok(true) => "written",
        Ok(false) => "superseded",
        Err(_) => "failed",
    };
    metrics::counter!("plimsoll_generated_vpa_writes_total", "result" => result).increment(1);
    match (change, outcome) {
        (Change::Create(wanted) | Change::Update(_, wanted), Ok(true)) => {
            let Wanted { target, workload, choice } = wanted;
            tracing::info!(vpa = %Vpa::generated_key(target), mode = %choice.mode, "generated from {}", choice.source);
            choice.problem().inspect(|problem| context.events.warning(*workload, "InvalidMode", problem));
        }
        (Change::Create(wanted) | Change::Update(_, wanted), Err(failure)) => {
            let message = format!("Cannot write the VPA that {} asks for: {failure}", wanted.choice.source);
            context.events.warning(wanted.workload, "VpaNotGenerated", message);
        }
        (Change::Delete(vpa), Ok(true)) => tracing::info!(vpa = %vpa.key, "deleted a generated VPA"),
        (Change::Delete(vpa), Err(failure)) => context.events.warning(
            &***vpa,
            "VpaNotDeleted",
            format!("Cannot delete this generated VPA: {failure}"),
        ),
        (_, Ok(false)) => {}
    }
}

const CONCURRENT_WRITES: usize = 8;
const RETRY_FAILURES_AFTER: Duration = Duration::from_secs(30);
