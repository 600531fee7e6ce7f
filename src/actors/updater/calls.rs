//! The updater's writes to pods. Each write is conditional on the pod's UID, because a StatefulSet's replacement pod
//! has the same name.

use hyper::header::{CONTENT_TYPE, HeaderValue};
use jiff::Timestamp;
use kube::{
    Client,
    api::{Patch as Body, PatchParams},
    core::Request,
};
use serde_json::{Map, Value, json};

use crate::{
    actors::{eviction::evict, surge},
    cluster::Originals,
    config::Settings,
    feed::ApiError,
    model::{Pod, Resize, joined},
    plan::{
        PodEffect, Update,
        resize::{Action, Patch, WAKE_UP_ANNOTATION},
    },
    sizing::CAPS_ANNOTATION,
};

pub async fn apply(client: &Client, effect: &PodEffect, settings: &Settings) -> Result<(), ApiError> {
    match effect {
        PodEffect::Drain(pod) => evict(client, pod, Some(settings.nodes.scale_down.max_grace_period)).await,
        PodEffect::Update(Update { pod, action, .. }) => match action.patch() {
            Some(patch) => resize(client, pod, action, patch).await,
            None => evict(client, pod, None).await,
        },
        PodEffect::BeginSurge(release) => surge::release(client, release).await,
        PodEffect::EndSurge(pod, surge) => {
            evict(client, pod, surge.update.is_none().then_some(settings.nodes.scale_down.max_grace_period))
                .await
        }
        PodEffect::UndoSurge(pod, stray, _) => surge::undo(client, pod, stray).await,
        PodEffect::WakeController(pod) => {
            annotate(client, pod, json!({WAKE_UP_ANNOTATION: format!("{:.0}", Timestamp::now())})).await
        }
    }
}

/// Records the pod's original requests and limits in an annotation before it resizes. Without that record, the next
/// size would be computed from the resized values.
async fn resize(client: &Client, pod: &Pod, action: &Action, patch: &Patch) -> Result<(), ApiError> {
    let mut annotations = Map::new();
    annotations.extend(
        patch.unboosted.iter().map(|container| (format!("{}{container}", Pod::BOOSTED), Value::Null)),
    );
    if action.changes.is_empty() {
        return annotate(client, pod, annotations.into()).await;
    }
    let originals =
        patch.originals.iter().map(|originals| (Originals::ANNOTATION, Some(originals.to_json())));
    let annotations_to_write: Map<_, _> = originals
        .chain(patch.annotations_to_write.iter().cloned())
        .map(|(key, value)| (key.into(), value.into()))
        .collect();
    if !annotations_to_write.is_empty() {
        annotate(client, pod, annotations_to_write.into()).await?;
    }
    let body = Body::Merge(resize_operations(pod, action));
    let mut request = pods(pod).patch_subresource("resize", &pod.key.name, &PatchParams::default(), &body)?;
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json-patch+json"));
    client.request_text(request).await?;

    annotations.insert("vpaInPlaceUpdated".into(), "true".into());
    annotations.insert(Resize::ANNOTATION.into(), format!("{:.0}", Timestamp::now()).into());
    if let Some(caps) = &patch.caps {
        annotations.insert(CAPS_ANNOTATION.into(), (!caps.is_empty()).then(|| joined(caps, "; ")).into());
    }
    if let Err(error) = annotate(client, pod, annotations.into()).await {
        tracing::warn!(pod = %pod.key, %error, "cannot annotate a resized pod");
    }
    Ok(())
}

fn resize_operations(pod: &Pod, action: &Action) -> Vec<Value> {
    let containers = &pod.spec.containers;
    let init_containers = containers.iter().filter(|container| !container.is_main()).count();
    let mut resize_operations = vec![json!({"op": "test", "path": "/metadata/uid", "value": pod.uid})];
    for change in action.changes.iter() {
        let (list, index) = match change.index.checked_sub(init_containers) {
            Some(index) => ("containers", index),
            None => ("initContainers", change.index),
        };
        let values = format!("/spec/{list}/{index}/resources/{}s", change.field.name());
        let creation = json!({"op": "add", "path": values, "value": {}});
        if containers[change.index].resources[change.field].is_empty()
            && !resize_operations.contains(&creation)
        {
            resize_operations.push(creation);
        }
        resize_operations
            .push(json!({"op": "add", "path": format!("{values}/{}", change.resource), "value": change.to}));
    }
    resize_operations
}

async fn annotate(client: &Client, pod: &Pod, annotations: Value) -> Result<(), ApiError> {
    let body = Body::Merge(json!({"metadata": {"uid": pod.uid, "annotations": annotations}}));
    client.request_text(pods(pod).patch(&pod.key.name, &PatchParams::default(), &body)?).await?;
    Ok(())
}

fn pods(pod: &Pod) -> Request {
    Request::new(format!("/api/v1/namespaces/{}/pods", pod.key.namespace))
}
