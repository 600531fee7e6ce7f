//! Reads objects whose kinds are known only from references to them: the `/scale` subresource of custom
//! controllers, which cannot be watched, and Cluster API's infrastructure templates.
//!
//! If a read fails, the cache keeps the result of the last successful read.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use k8s_openapi::{
    api::autoscaling::v1,
    apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList},
};
use kube::{Client, core::Request};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{ApiError, Store};
use crate::model::{Infrastructure, InfrastructureError, Object, Owner, OwnerKind, Scale};

/// Reads each target's `/scale` into the store. Targets that are not custom resources are skipped.
pub async fn read_scales(store: &Store, client: &Client, mut targets: BTreeSet<Owner>) {
    targets.retain(|target| matches!(&target.kind, OwnerKind::Custom { group, .. } if group.contains('.')));
    let reads = locate(client, targets).await.for_each_concurrent(
        CONCURRENT_READS,
        |(target, api_path)| async move {
            let answer = match api_path {
                Ok(Some(ApiPath { path, has_scale: true })) => read_scale(client, path).await,
                Ok(Some(_)) => Ok(Scale::NotScalable),
                Ok(None) => Ok(Scale::KindNotServed),
                Err(failure) => Err(failure),
            };
            match answer {
                Ok(scale) => store.set_scale(&target, scale),
                Err(_) if matches!(store.snapshot().scale(&target), Some(Scale::Found { .. })) => {}
                Err(failure) => store.set_scale(&target, Scale::Unreadable(failure.to_string())),
            }
        },
    );
    reads.await;
}

/// Reads the status of each infrastructure template into the store.
pub async fn read_infrastructure(store: &Store, client: &Client, templates: BTreeSet<Owner>) {
    let reads = locate(client, templates).await.for_each_concurrent(
        CONCURRENT_READS,
        |(template, api_path)| async move {
            let answer = match api_path {
                Ok(Some(api_path)) => get::<Object<IgnoredAny, Infrastructure>>(client, api_path.path).await,
                other => other.map(|_| None),
            };
            let answer = match answer {
                Ok(found) => found.map(|object| object.status).ok_or(InfrastructureError::Missing),
                Err(_) if store.snapshot().infrastructure(&template).is_some_and(Result::is_ok) => return,
                Err(failure) => Err(InfrastructureError::Unreadable(failure.to_string())),
            };
            store.set_infrastructure(&template, Some(answer));
        },
    );
    reads.await;
}

/// Where a kind or one of its objects is served.
#[derive(Clone)]
struct ApiPath {
    path: String,
    has_scale: bool,
}

/// Finds the API path of each object. The path is `None` if the object's kind is not served.
async fn locate(
    client: &Client,
    objects: BTreeSet<Owner>,
) -> impl futures_util::Stream<Item = (Owner, Result<Option<ApiPath>, ApiError>)> {
    let mut api_paths = BTreeMap::new();
    for kind in objects.iter().map(|object| object.kind.clone()).collect::<BTreeSet<_>>() {
        let api_path = discover(client, &kind).await;
        api_paths.insert(kind, api_path);
    }
    stream::iter(objects).map(move |object| {
        let of_object = |ApiPath { path, has_scale }| ApiPath {
            path: format!("{}/{}", path.replace(NAMESPACE, &object.key.namespace), segment(&object.key.name)),
            has_scale,
        };
        let api_path = api_paths[&object.kind].clone().map(|api_path| api_path.map(of_object));
        (object, api_path)
    })
}

/// Finds the API path of a kind, with a placeholder for the namespace. Prefers a version that has `/scale`.
async fn discover(client: &Client, kind: &OwnerKind) -> Result<Option<ApiPath>, ApiError> {
    let OwnerKind::Custom { group, kind } = kind else { return Ok(None) };
    let mut first = None;
    let served = get::<APIGroup>(client, format!("/apis/{}", segment(group))).await?;
    for version in served.into_iter().flat_map(|group| group.versions) {
        let root = format!("/apis/{}", version.group_version);
        let resources = get::<APIResourceList>(client, root.clone()).await?.unwrap_or_default().resources;
        if let Some(found) =
            resources.iter().find(|resource| resource.kind == **kind && !resource.name.contains('/'))
        {
            let has_scale = resources.iter().any(|resource| resource.name == format!("{}/scale", found.name));
            let api_path =
                ApiPath { path: format!("{root}/namespaces/{NAMESPACE}/{}", found.name), has_scale };
            if has_scale {
                return Ok(Some(api_path));
            }
            first.get_or_insert(api_path);
        }
    }
    Ok(first)
}

async fn read_scale(client: &Client, object: String) -> Result<Scale, ApiError> {
    let Some(v1::Scale { spec, status, .. }) = get(client, format!("{object}/scale")).await? else {
        return Ok(Scale::Missing);
    };
    Ok(Scale::Found {
        replicas: spec.and_then(|spec| spec.replicas).unwrap_or(0).max(0).unsigned_abs(),
        selector: status.and_then(|status| status.selector?.parse().ok()),
    })
}

/// Returns `None` for a 404.
async fn get<T: DeserializeOwned>(client: &Client, path: String) -> Result<Option<T>, ApiError> {
    match client.request_text(Request::new(path).list(&Default::default())?).await.map_err(ApiError::from) {
        Ok(json) => Ok(Some(serde_json::from_str(&json)?)),
        Err(failure) if failure.is(404) => Ok(None),
        Err(failure) => Err(failure),
    }
}

/// Makes a URL path segment of a target's group or name, which a user wrote. An invalid name becomes `-`, which no
/// object has, so the request gets a 404 and the text cannot alter the URL.
fn segment(text: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || it == '-' || it == '.';
    if text.starts_with(char::is_alphanumeric) && text.chars().all(is_plain) {
        text.into()
    } else {
        "-".into()
    }
}

const CONCURRENT_READS: usize = 8;
const NAMESPACE: &str = "{namespace}";
