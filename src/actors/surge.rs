//! The writes with which a surge takes a pod out of its ReplicaSet, and puts it back.

use kube::{
    Client,
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};

use super::eviction::evict;
use crate::{
    feed::ApiError,
    model::Pod,
    plan::{Release, StrayPod},
};

/// The reference to the Deployment makes the garbage collector delete the pod with the Deployment, even while plimsoll
/// is down. It also keeps GitOps tools from pruning the pod as an object that has no owner.
pub async fn release(
    client: &Client,
    Release { pod, replica_set, deployment, .. }: &Release,
) -> Result<(), ApiError> {
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": deployment.id.key.name, "uid": deployment.uid});
    let metadata = json!({
        "labels": {Pod::TEMPLATE_HASH: null},
        "annotations": {Pod::RELEASED_FROM: replica_set},
        "ownerReferences": [owner],
    });
    patch(client, pod, metadata).await
}

pub async fn undo(client: &Client, pod: &Pod, stray: &StrayPod) -> Result<(), ApiError> {
    match stray {
        StrayPod::Relabel(hash) => patch(client, pod, json!({"labels": {Pod::TEMPLATE_HASH: hash}})).await,
        StrayPod::Unmark(deployment) => {
            let mut metadata = json!({"annotations": {Pod::RELEASED_FROM: null}});
            if let Some(uid) = deployment {
                metadata["ownerReferences"] = json!([{"$patch": "delete", "uid": uid}]);
            }
            patch(client, pod, metadata).await
        }
        StrayPod::Evict => evict(client, pod, None).await,
    }
}

async fn patch(client: &Client, pod: &Pod, mut metadata: Value) -> Result<(), ApiError> {
    metadata["uid"] = json!(pod.uid);
    let (pods, body) = (
        Request::new(format!("/api/v1/namespaces/{}/pods", pod.key.namespace)),
        json!({"metadata": metadata}),
    );
    client.request_text(pods.patch(&pod.key.name, &PatchParams::default(), &Patch::Strategic(body))?).await?;
    Ok(())
}
