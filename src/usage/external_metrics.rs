//! Reads usage from `external.metrics.k8s.io`, which an adapter such as prometheus-adapter serves.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use kube::{Client, api::ListParams, core::Request};
use serde::Deserialize;
use serde_json::Value;

use super::{ReadFailure, Reading, error_message};
use crate::{
    cluster::Cluster,
    config::Settings,
    model::{ContainerUsage, Key, Labels, Name, PodUsage, Quantity, Resource, ResourceList},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    metric_labels: Labels,
    timestamp: Timestamp,
    value: Quantity,
}

/// Reads the usage of the running pods that plimsoll recommends for. `only` limits the namespaces.
pub async fn read(
    client: &Client,
    cluster: &Cluster,
    settings: &Settings,
    only: Option<&BTreeSet<Name>>,
) -> Reading {
    let external = &settings.recommender.external_metrics;
    let mut wanted = BTreeMap::<&Name, BTreeSet<Name>>::new();
    for vpa in cluster.vpas().filter(|vpa| settings.recommends_for(vpa)) {
        if only.is_none_or(|only| only.contains(&vpa.key.namespace)) {
            let running =
                cluster.pods_of(&vpa.target).into_iter().filter(|pod| pod.is_live() && pod.started.is_some());
            wanted.entry(&vpa.key.namespace).or_default().extend(running.map(|pod| pod.key.name.clone()));
        }
    }
    let mut requests = Vec::new();
    for (namespace, pods) in wanted.iter().filter(|(_, pods)| !pods.is_empty()) {
        for resource in Resource::ALL.into_iter().filter(|resource| !external.series[*resource].is_empty()) {
            requests.push(async move {
                (*namespace, resource, by_pod(client, namespace, &external.series[resource], pods).await)
            });
        }
    }
    let answers: Vec<_> = stream::iter(requests).buffered(CONCURRENT_READS).collect().await;

    let mut reading = Reading::default();
    let mut pods = BTreeMap::<Key, (Timestamp, BTreeMap<Name, ResourceList>)>::new();
    for (namespace, resource, (items, failure)) in answers {
        reading.failures.extend(failure.map(|cause| {
            let metric = &external.series[resource];
            let advice = "check the adapter and recommender.externalMetrics";
            ReadFailure {
                namespace: Some(namespace.clone()),
                message: format!("{metric} cannot be read from external.metrics.k8s.io ({cause}); {advice}"),
            }
        }));
        for (pod, Item { metric_labels, timestamp, value }) in items {
            let Some(container) = metric_labels.get(&external.container_label) else { continue };
            let (_, containers) =
                pods.entry(Key::new(namespace.clone(), pod)).or_insert((timestamp, BTreeMap::new()));
            let usage = containers.entry(container.into()).or_default();
            usage.set(resource, usage.get(resource).max(Some(value)));
        }
    }
    reading.samples.extend(pods.into_iter().map(|(pod, (time, containers))| {
        PodUsage {
            pod,
            time,
            containers: containers
                .into_iter()
                .map(|(name, usage)| ContainerUsage { name, usage: usage.amounts() })
                .collect(),
        }
    }));
    reading
}

/// Reads one metric for a namespace, and returns the values by pod name, with the error that cut the read short, if
/// any. One call is enough if the adapter labels each value with its pod. Otherwise this makes a call for each pod,
/// as upstream does.
async fn by_pod(
    client: &Client,
    namespace: &str,
    metric: &str,
    pods: &BTreeSet<Name>,
) -> (Vec<(Name, Item)>, Option<String>) {
    let name = form_urlencoded::byte_serialize(metric.as_bytes()).collect::<String>();
    let collection =
        Request::new(format!("/apis/external.metrics.k8s.io/v1beta1/namespaces/{namespace}/{name}"));
    let all = list(client, &collection, &ListParams::default()).await.unwrap_or_default();
    let labelled = all.into_iter().filter_map(|item| Some((item.metric_labels.get(POD_LABEL)?.into(), item)));
    let mut items: Vec<_> = labelled.collect();
    if items.is_empty() {
        for pod in pods {
            match list(client, &collection, &ListParams::default().labels(&format!("{POD_LABEL}={pod}")))
                .await
            {
                Ok(found) => items.extend(found.into_iter().map(|item| (pod.clone(), item))),
                // A name of over 63 characters is not a valid label value, so that pod is skipped.
                Err(kube::Error::Api(status)) if status.code == 400 && pod.len() > 63 => {}
                Err(error) => return (items, Some(error_message(error))),
            }
        }
    }
    (items, None)
}

/// An item that does not decode is left out.
async fn list(client: &Client, collection: &Request, parameters: &ListParams) -> kube::Result<Vec<Item>> {
    let list: Value = client.request(collection.list(parameters).map_err(kube::Error::BuildRequest)?).await?;
    Ok(list["items"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|item| Item::deserialize(item).ok())
        .collect())
}

const POD_LABEL: &str = "pod";
const CONCURRENT_READS: usize = 8;
