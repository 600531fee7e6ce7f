//! The one way in which plimsoll ends a pod.

use kube::{Client, core::Request};
use serde_json::json;

use crate::{
    config::Interval,
    feed::Failure,
    model::{Key, Pod},
};

/// It is conditional on the UID, as a StatefulSet's next pod has the same name.
pub async fn evict(client: &Client, pod: &Pod, longest_grace: Option<Interval>) -> Result<(), Failure> {
    let Key { namespace, name } = &pod.key;
    let grace = longest_grace.map(Interval::seconds).filter(|most| pod.spec.grace_period > Some(*most));
    let body = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": grace},
    });
    let pods = Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
    client
        .request_text(pods.create_subresource(
            "eviction",
            name,
            &Default::default(),
            body.to_string().into_bytes(),
        )?)
        .await?;
    Ok(())
}
