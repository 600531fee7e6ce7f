//! Lists VerticalPodAutoscalerCheckpoints, which are not cached.

use kube::{Client, api::ListParams, core::Request};

use super::{ApiError, read_items};

/// Calls `take` with the JSON of each checkpoint in one namespace, or with `None` in all namespaces.
pub async fn read_checkpoints(
    client: &Client,
    namespace: Option<&str>,
    take: impl FnMut(&str),
) -> Result<(), ApiError> {
    read_items(client, &checkpoints_in(namespace), ListParams::default().limit(500), take).await.map(drop)
}

/// The API path of the checkpoints in one namespace, or with `None` in all namespaces.
pub fn checkpoints_in(namespace: Option<&str>) -> Request {
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    Request::new(format!("/apis/autoscaling.k8s.io/v1{scope}/verticalpodautoscalercheckpoints"))
}
