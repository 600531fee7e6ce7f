//! The resource metrics API, which metrics-server provides.

use kube::{Client, core::Request};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    api,
    model::{Name, PodUsage},
};

/// The latest sample of every pod, or of those in a namespace. An item that does not decode is left out.
pub async fn pod_usage(client: &Client, namespace: Option<&Name>) -> kube::Result<Vec<PodUsage>> {
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    let request = Request::new(format!("/apis/metrics.k8s.io/v1beta1{scope}/pods")).list(&Default::default());
    let text = client.request_text(request.map_err(kube::Error::BuildRequest)?).await?;
    tokio::task::block_in_place(|| decode(&text))
}

fn decode(text: &str) -> kube::Result<Vec<PodUsage>> {
    #[derive(Deserialize)]
    struct List<'a> {
        #[serde(borrow)]
        items: Option<Vec<&'a RawValue>>,
    }
    let list: List = serde_json::from_str(text).map_err(kube::Error::SerdeError)?;
    let mut usage = Vec::new();
    let mut errors = Vec::new();
    for item in list.items.into_iter().flatten() {
        match api::from_json(item.get()) {
            Ok(sample) => usage.push(sample),
            Err(error) => errors.push(error),
        }
    }
    if let Some(first) = errors.first() {
        tracing::warn!(count = errors.len(), %first, "ignoring pod metrics that cannot be decoded");
    }
    Ok(usage)
}

#[cfg(test)]
mod tests {
    #[test]
    fn one_bad_item_does_not_cost_the_rest() {
        let item = |cpu| {
            format!(
                r#"{{"metadata": {{"name": "{cpu}"}}, "timestamp": "2026-01-01T00:00:00Z",
                    "containers": [{{"name": "app", "usage": {{"cpu": "{cpu}"}}}}]}}"#
            )
        };
        let usage = super::decode(&format!(r#"{{"items": [{}, 7, {}]}}"#, item("lots"), item("5n"))).unwrap();
        assert_eq!(usage.iter().map(|sample| &*sample.pod.name).collect::<Vec<_>>(), ["5n"]);
    }
}
