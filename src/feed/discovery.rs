//! Finds out how far the API server supports in-place resizes.

use kube::Client;

use super::ApiError;
use crate::model::ResizeSupport;

pub async fn resize_support(client: &Client) -> Result<ResizeSupport, ApiError> {
    if !client
        .list_core_api_resources("v1")
        .await?
        .resources
        .iter()
        .any(|resource| resource.name == "pods/resize")
    {
        return Ok(ResizeSupport::None);
    }
    // Some providers write the minor version as `33+`.
    let minor = client.apiserver_version().await?.minor.trim_end_matches('+').parse::<u32>();
    Ok(if minor.is_ok_and(|minor| minor < 34) { ResizeSupport::Limited } else { ResizeSupport::Full })
}
