//! Answers admission reviews from the cache alone. A pod is never denied.

mod patch;

use std::time::Duration;

use serde_json::Value;

use super::Context;
use crate::{
    api::{
        self, FieldError,
        admission::{Request, Response, Review},
        validation,
    },
    cluster::{Cluster, Kind},
    model::Pod,
    sizing::{Sizer, Untouched},
};

/// Sizes a pod that is being created.
pub async fn mutate(context: &Context, body: &str) -> Result<Value, FieldError> {
    let Review { request } = api::from_json(body)?;
    let (response, result) = match size(context, &request).await {
        Ok(response) => (response, "Patched"),
        Err(reason) => (Response::Allow, reason),
    };
    if !request.dry_run {
        metrics::counter!("plimsoll_admissions_total", "result" => result).increment(1);
    }
    Ok(response.into_review(&request.uid))
}

/// Judges a VPA that is being created or updated.
pub fn validate(body: &str) -> Result<Value, FieldError> {
    let Review { request } = api::from_json(body)?;
    let old = request.old_object.map(|object| object.get());
    let findings = object_of(&request, Kind::Vpa).map(|new| validation::validate(new, old));
    Ok(findings.map_or(Response::Allow, Response::Judge).into_review(&request.uid))
}

/// The patch, or the label of the reason that there is none.
async fn size(context: &Context, request: &Request<'_>) -> Result<Response, &'static str> {
    let json =
        object_of(request, Kind::Pod).filter(|_| request.operation == "CREATE").ok_or("NotAPodCreation")?;
    let settings =
        context.settings().filter(|_| context.store.synced(Kind::CORE).is_ok()).ok_or("NotReady")?;
    let unreadable = |error: FieldError| {
        tracing::warn!(%error, "passing a pod that cannot be decoded");
        "Unreadable"
    };
    let pod: Pod = api::from_json(json).map_err(unreadable)?;
    let cluster = cache_with_controllers(context, &pod).await;
    let vpa = cluster.vpa_for(&pod).ok_or_else(|| {
        if is_decidable(&cluster, &pod) { Untouched::NoVpa.label() } else { "OwnerUnknown" }
    })?;
    let sized =
        Sizer::new(&cluster, &settings).size_under(vpa, &pod).map_err(|untouched| untouched.label())?;
    let patch = patch::build(&pod, &api::from_json(json).map_err(unreadable)?, &vpa.key.name, &sized);
    match patch.is_empty() {
        true => Err("RightSize"),
        false if settings.dry_run => Err("DryRun"),
        false => Ok(Response::Patch(patch)),
    }
}

fn object_of<'a>(request: &Request<'a>, kind: Kind) -> Option<&'a str> {
    let address = kind.address();
    let is_of_kind = request.kind.group == address.group && request.kind.kind == address.kind;
    request.object.filter(|_| is_of_kind).map(|object| object.get())
}

/// A new ReplicaSet's first pods can get here before its own watch event does.
async fn cache_with_controllers(context: &Context, pod: &Pod) -> Cluster {
    let waited =
        tokio::time::timeout(LONGEST_WAIT, context.store.when(|cluster| is_decidable(cluster, pod))).await;
    waited.unwrap_or_else(|_| context.store.snapshot())
}

fn is_decidable(cluster: &Cluster, pod: &Pod) -> bool {
    cluster.missing_controller(pod).is_none() || cluster.vpas_in(&pod.key.namespace).next().is_none()
}

const LONGEST_WAIT: Duration = Duration::from_millis(500);
