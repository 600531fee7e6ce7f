//! Answers admission reviews from the cache alone. A pod is never denied.

pub mod patch;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout_at},
};

use self::patch::Outline;
use super::ActorContext;
use crate::{
    api::{
        self, FieldError,
        admission::{PatchOperation, Request, Response, Review},
        validation,
    },
    cluster::{Cluster, Kind},
    config::Settings,
    model::{Name, Pod},
    sizing::{Ledgers, SizedPod, Sizer, Untouched},
};

/// The label that sends the probe's ConfigMap to the webhook, which changes its value from `asked` to `answered`.
pub const PROBE_LABEL: &str = "plimsoll.dev/probe";

/// Keeps the ResourceQuota ledgers between admissions, together with the settings that they were built with.
#[derive(Default)]
pub struct LedgerCache(Mutex<Option<(Arc<Settings>, Ledgers)>>);

/// Sizes a pod that is being created.
pub async fn mutate(context: &ActorContext, ledgers: &LedgerCache, body: &str) -> Result<String, FieldError> {
    let began = Instant::now();
    let request = match api::from_json::<Review<Pod>>(body) {
        Ok(Review { request }) => request,
        Err(error) => {
            let Review::<IgnoredAny> { request } = api::from_json(body)?;
            tracing::warn!(%error, "admitting a pod unchanged, because it cannot be decoded");
            return Ok(count_and_respond(&request, began, Err("Unreadable")));
        }
    };
    if object_of(&request, Kind::ConfigMap).is_some() {
        return Ok(answer_probe(context).into_review(&request.uid));
    }
    Ok(count_and_respond(&request, began, size(context, ledgers, &request, body).await))
}

/// Counts the outcome in the metrics, and returns the AdmissionReview to send back.
fn count_and_respond<T>(
    request: &Request<T>,
    began: Instant,
    outcome: Result<Response, &'static str>,
) -> String {
    let (response, result) = match outcome {
        Ok(response) => (response, "Patched"),
        Err(reason) => (Response::Allow, reason),
    };
    if !request.dry_run {
        metrics::counter!("plimsoll_admissions_total", "result" => result).increment(1);
        let (applied, status) = match result {
            "Patched" => ("true", "applied"),
            "Unreadable" | "NotReady" => ("false", "error"),
            _ => ("false", "skipped"),
        };
        metrics::counter!("vpa_admission_controller_admission_pods_total", "applied" => applied).increment(1);
        metrics::histogram!("vpa_admission_controller_admission_latency_seconds", "status" => status, "resource" => "Pod").record(began.elapsed());
    }
    response.into_review(&request.uid)
}

/// Validates a VPA that is being created or updated.
pub fn validate(body: &str) -> Result<String, FieldError> {
    let Review::<&RawValue> { request } = api::from_json(body)?;
    let old = request.old_object.map(|object| object.get());
    let findings = object_of(&request, Kind::Vpa).map(|new| validation::validate(new.get(), old));
    Ok(findings
        .map_or(Response::Allow, |findings| Response::Validated(request.name, findings))
        .into_review(&request.uid))
}

/// Labels the probe's ConfigMap as answered, if this replica is ready. No other ConfigMap has the label that the
/// webhook's object selector matches.
fn answer_probe(context: &ActorContext) -> Response {
    let path = format!("/metadata/labels/{}", PROBE_LABEL.replace('/', "~1"));
    match settings_once_ready(context) {
        Some(_) => Response::Patch(vec![PatchOperation::Add { path, value: "answered".into() }]),
        None => Response::Allow,
    }
}

fn settings_once_ready(context: &ActorContext) -> Option<Arc<Settings>> {
    context.settings().filter(|_| context.store.synced(Kind::CORE).is_ok())
}

/// Returns the patch, or the metric label that says why the pod is not patched.
async fn size(
    context: &ActorContext,
    ledgers: &LedgerCache,
    request: &Request<Pod>,
    body: &str,
) -> Result<Response, &'static str> {
    let pod =
        object_of(request, Kind::Pod).filter(|_| request.operation == "CREATE").ok_or("NotAPodCreation")?;
    let settings = settings_once_ready(context).ok_or("NotReady")?;
    if context.store.snapshot().upstream(&settings, Timestamp::now()).is_some() {
        return Err("UpstreamActive");
    }
    let (vpa, sized) = size_when_the_cache_has_caught_up(context, &settings, ledgers, pod).await?;
    let outline = serde_json::from_str::<Review<Outline>>(body).ok().and_then(|review| review.request.object);
    let patch = patch::build(pod, &outline.ok_or("Unreadable")?, &vpa, &sized);
    match patch.is_empty() {
        true => Err("RightSize"),
        false if settings.dry_run => Err("DryRun"),
        false => Ok(Response::Patch(patch)),
    }
}

fn object_of<T>(request: &Request<T>, kind: Kind) -> Option<&T> {
    let address = kind.address();
    let is_of_kind = request.kind.group == address.group && request.kind.kind == address.kind;
    request.object.as_ref().filter(|_| is_of_kind)
}

/// Returns the name of the pod's VPA and the sized pod.
///
/// Waits up to `MAX_CACHE_WAIT` if the admission is ahead of the cache. That happens to the first pods of a new
/// ReplicaSet, and to a pod whose deleted predecessor still counts against a quota.
async fn size_when_the_cache_has_caught_up(
    context: &ActorContext,
    settings: &Arc<Settings>,
    ledgers: &LedgerCache,
    pod: &Pod,
) -> Result<(Name, SizedPod), &'static str> {
    let (store, namespace) = (&context.store, &pod.key.namespace);
    // A StatefulSet reuses a name only after the old pod is gone, so a terminating pod with this name means that the
    // cache is behind.
    let has_caught_up = |cluster: &Cluster| {
        can_find_vpa(cluster, pod) && cluster.pod(&pod.key).is_none_or(|old| !old.is_terminating())
    };
    let deadline = Instant::now() + MAX_CACHE_WAIT;
    if !has_caught_up(&store.snapshot()) {
        drop(timeout_at(deadline, store.when(has_caught_up)).await);
    }
    loop {
        // The snapshot is taken under the lock, so that the ledgers never see an older snapshot after a newer one.
        let mut cached = ledgers.0.lock().await;
        let cluster = store.snapshot();
        let no_vpa = if can_find_vpa(&cluster, pod) { Untouched::NoVpa.label() } else { "OwnerUnknown" };
        let vpa = cluster.vpa_for(pod).ok_or(no_vpa)?.clone();
        let sized = {
            let earlier = cached.take().filter(|(built_with, _)| Arc::ptr_eq(built_with, settings));
            let sizer = Sizer::new(&cluster, settings)
                .with_ledgers(earlier.map(|(_, ledgers)| ledgers).unwrap_or_default());
            let sized = sizer.size_under(&vpa, pod);
            *cached = Some((settings.clone(), sizer.into_ledgers()));
            sized.map_err(|untouched| untouched.label())?
        };
        drop(cached);
        if sized.awaits_quota() && Instant::now() < deadline {
            let quota_updated =
                store.when(|later| later.quotas_in(namespace).ne(cluster.quotas_in(namespace)));
            if timeout_at(deadline, quota_updated).await.is_ok() {
                continue;
            }
        }
        return Ok((vpa.key.name.clone(), sized));
    }
}

/// Whether the cache knows enough to say which VPA, if any, covers the pod.
fn can_find_vpa(cluster: &Cluster, pod: &Pod) -> bool {
    cluster.missing_controller(pod).is_none() || cluster.vpas_in(&pod.key.namespace).next().is_none()
}

const MAX_CACHE_WAIT: Duration = Duration::from_millis(500);
