//! The resource metrics API, which metrics-server provides.

use std::pin::pin;

use futures_util::AsyncReadExt;
use kube::{Client, Error, core::Request};

use crate::{
    api::{self, ListReader},
    cluster::{Cluster, Kind},
    model::{Name, PodUsage},
};

/// Returns the latest sample of every cached pod, or of the cached pods in one namespace. An item that does not
/// decode is left out.
pub async fn pod_usage(
    client: &Client,
    cluster: &Cluster,
    namespace: Option<&Name>,
) -> kube::Result<Vec<PodUsage>> {
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    let collection = Request::new(format!("/apis/metrics.k8s.io/v1beta1{scope}/pods"));
    let (mut usage, mut undecodable, mut first_error) = (Vec::new(), 0, None);
    usage.reserve_exact(if namespace.is_none() { cluster.count(Kind::Pod) } else { 0 });
    let mut take = |item: &str| match api::from_json::<PodUsage>(item) {
        Ok(sample) => usage.extend(cluster.pod(&sample.pod).map(|pod| sample.sharing_names_with(pod))),
        Err(error) => {
            undecodable += 1;
            first_error.get_or_insert(error);
        }
    };
    let request = collection.list(&Default::default()).map_err(Error::BuildRequest)?;
    let (mut reply, mut reader) = (pin!(client.request_stream(request).await?), ListReader::default());
    let mut chunk = vec![0; 64 << 10];
    while let length @ 1.. = reply.read(&mut chunk).await.map_err(Error::ReadEvents)? {
        reader.feed(&chunk[..length], &mut take).map_err(Error::SerdeError)?;
        tokio::task::yield_now().await;
    }
    reader.finish(&mut take).map_err(Error::SerdeError)?;
    if let Some(first) = first_error {
        tracing::warn!(count = undecodable, %first, "ignoring pod metrics that cannot be decoded");
    }
    Ok(usage)
}

#[cfg(test)]
mod tests {
    use kube::client::Body;

    use super::*;
    use crate::cluster::fixture::{World, pod};

    #[tokio::test]
    async fn an_undecodable_item_is_skipped_and_the_rest_are_kept() {
        let item = |name, cpu| {
            format!(
                r#"{{"metadata": {{"namespace": "shop", "name": "{name}"}}, "timestamp": "2026-01-01T00:00:00Z",
                    "containers": [{{"name": "app", "usage": {{"cpu": "{cpu}"}}}}]}}"#
            )
        };
        let list = format!(
            r#"{{"items": [{}, 7, {}, {}]}}"#,
            item("a", "lots"),
            item("b", "5n"),
            item("unknown", "1")
        );
        let server = tower::service_fn(move |_| {
            std::future::ready(Ok::<_, tower::BoxError>(hyper::Response::new(Body::from(
                list.clone().into_bytes(),
            ))))
        });
        let mut world = World::default();
        world.add(pod("a")).add(pod("b"));
        let usage = pod_usage(&Client::new(server, ""), &world.cluster, None).await.unwrap();
        assert_eq!(usage.iter().map(|sample| &*sample.pod.name).collect::<Vec<_>>(), ["b"]);
    }
}
