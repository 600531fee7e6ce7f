//! Evicts pods. plimsoll removes a pod in no other way.

use k8s_openapi::{
    api::policy::v1::Eviction,
    apimachinery::pkg::apis::meta::v1::{DeleteOptions, ObjectMeta, Preconditions},
};
use kube::{Client, core::Request};

use crate::{
    config::Interval,
    feed::ApiError,
    model::{Key, Pod},
};

/// The eviction is conditional on the pod's UID, because a StatefulSet's replacement pod has the same name.
/// `max_grace_period` can only shorten the pod's own grace period.
pub async fn evict(client: &Client, pod: &Pod, max_grace_period: Option<Interval>) -> Result<(), ApiError> {
    let Key { namespace, name } = &pod.key;
    let grace = max_grace_period.map(Interval::seconds).filter(|max| pod.spec.grace_period > Some(*max));
    let eviction = Eviction {
        metadata: ObjectMeta {
            namespace: Some(namespace.to_string()),
            name: Some(name.to_string()),
            ..ObjectMeta::default()
        },
        delete_options: Some(DeleteOptions {
            preconditions: Some(Preconditions { uid: Some(pod.uid.to_string()), resource_version: None }),
            grace_period_seconds: grace,
            ..DeleteOptions::default()
        }),
    };
    let pods = Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
    client
        .request_text(pods.create_subresource(
            "eviction",
            name,
            &Default::default(),
            serde_json::to_vec(&eviction)?,
        )?)
        .await?;
    Ok(())
}
