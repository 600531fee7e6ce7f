//! Writes each VPA's limit evidence and status, where those have changed.

use futures_util::StreamExt;
use kube::{
    Client,
    api::{Patch, PatchParams},
    core::Request,
};
use serde::{Serialize, de::IgnoredAny};
use serde_json::{
    json,
    value::{RawValue, to_raw_value},
};

use super::paced;
use crate::{
    actors::ActorContext,
    api::{LimitEvidence, Vpa, VpaStatus},
    config::{RecommenderSettings, Settings},
    feed::ApiError,
    model::{Key, Name, Object},
};

/// A pending write to one VPA, conditional on its resource version.
pub struct Write {
    vpa: Key,
    resource_version: Name,
    limit_evidence: Option<LimitEvidence>,
    /// Kept as JSON text, which takes a third of the memory. After an install, every VPA has a pending status.
    status: Option<Box<RawValue>>,
}

impl Write {
    pub fn of_status(vpa: &Vpa, status: &VpaStatus) -> Self {
        let (vpa, resource_version) = (vpa.key.clone(), vpa.resource_version.clone());
        Self { vpa, resource_version, limit_evidence: None, status: to_raw_value(status).ok() }
    }

    /// Returns `None` if `next` does not differ enough from `published` to be worth a write.
    pub fn between(published: &Vpa, next: &Vpa, settings: &Settings) -> Option<Self> {
        // Limit evidence is used only to size pods, so it is not written for a VPA that sizes none. The exception is a
        // raise in the template, which must still be known if the VPA is turned on again.
        let has_raise = next.limit_evidence.has_raise() || published.limit_evidence.has_raise();
        let sizes_pods = (next.changes_new_pods() || has_raise) && !settings.dry_run;
        let has_new_evidence = sizes_pods && next.limit_evidence != published.limit_evidence;
        let has_new_status = next.status.supersedes(&published.status);
        (has_new_evidence || has_new_status).then(|| Self {
            vpa: published.key.clone(),
            resource_version: published.resource_version.clone(),
            limit_evidence: has_new_evidence.then(|| next.limit_evidence.clone()),
            status: has_new_status.then(|| to_raw_value(&next.status).ok()).flatten(),
        })
    }
}

/// Returns the VPAs that were changed or deleted in the meantime, and so must be checked again.
pub async fn write_all(
    context: &ActorContext,
    settings: &RecommenderSettings,
    writes: Vec<Write>,
) -> Vec<Key> {
    let writes = paced(context, settings, writes).map(|pending| async move {
        let vpa = pending.vpa.clone();
        let result = match write(&context.client, pending).await {
            Ok(()) => "written",
            Err(failure) if failure.is(409) || failure.is(404) => SUPERSEDED,
            Err(error) => {
                tracing::warn!(%vpa, %error, "cannot write the status or the limit evidence");
                "failed"
            }
        };
        metrics::counter!("plimsoll_status_writes_total", "result" => result).increment(1);
        (result == SUPERSEDED).then_some(vpa)
    });
    writes.buffer_unordered(CONCURRENT_WRITES).filter_map(std::future::ready).collect().await
}

/// Writes the limit evidence before the status, so that no pod is sized from a lower target without that evidence.
pub async fn write(client: &Client, write: Write) -> Result<(), ApiError> {
    let Write { vpa: Key { namespace, name }, mut resource_version, limit_evidence, status } = write;
    let vpas =
        Request::new(format!("/apis/autoscaling.k8s.io/v1/namespaces/{namespace}/verticalpodautoscalers"));
    let send = async |request| client.request_text(request).await.map_err(ApiError::from);
    let mut outcome = Ok(());
    if let Some(evidence) = limit_evidence {
        let annotations = json!({LimitEvidence::ANNOTATION: evidence.to_json()});
        let patch = json!({"metadata": {"resourceVersion": resource_version, "annotations": annotations}});
        match send(vpas.patch(&name, &PatchParams::default(), &Patch::Merge(patch))?).await {
            Ok(reply) => {
                let reply: Object<IgnoredAny, IgnoredAny> = serde_json::from_str(&reply)?;
                resource_version = reply.metadata.resource_version;
            }
            // If an admission policy refuses the annotation, the status must still be written.
            Err(failure @ ApiError::Refused { code: 400 | 403 | 422, .. }) => outcome = Err(failure),
            Err(failure) => return Err(failure),
        }
    }
    let Some(status) = status else { return outcome };
    let metadata = json!({"resourceVersion": resource_version});
    let patch = Patch::Merge(StatusPatch { metadata: &metadata, status: &status });
    let written = match send(vpas.patch_subresource("status", &name, &PatchParams::default(), &patch)?).await
    {
        // Before VPA 1.0, the CRD had no status subresource. A status write to the object itself raises the generation,
        // so `observedGeneration` is raised to match.
        Err(failure) if failure.is(404) => {
            let mut status: VpaStatus = serde_json::from_str(status.get())?;
            status.observed_generation = status.observed_generation.map(|seen| seen.saturating_add(1));
            let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
            send(vpas.patch(&name, &PatchParams::default(), &patch)?).await
        }
        written => written,
    };
    written.and(outcome)
}

#[derive(Debug, Serialize)]
struct StatusPatch<'a> {
    metadata: &'a serde_json::Value,
    status: &'a RawValue,
}

const SUPERSEDED: &str = "superseded";
const CONCURRENT_WRITES: usize = 8;
