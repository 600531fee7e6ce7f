//! Asks about the custom resources that VPAs target. A `/scale` cannot be watched.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use k8s_openapi::{
    api::autoscaling::v1,
    apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList},
};
use kube::{Client, core::Request};
use serde::de::DeserializeOwned;

use super::{Failure, Store};
use crate::model::{Owner, OwnerKind, Scale};

/// Targets that are not custom resources are skipped. A passing failure leaves the last answer in the cache.
pub async fn read_scales(store: &Store, client: &Client, mut targets: BTreeSet<Owner>) {
    targets.retain(|target| matches!(&target.kind, OwnerKind::Custom { group, .. } if group.contains('.')));
    let mut homes = BTreeMap::new();
    for kind in targets.iter().map(|target| &target.kind).collect::<BTreeSet<_>>() {
        homes.insert(kind.clone(), discover(client, kind).await);
    }
    let homes = &homes;
    let reads = stream::iter(targets).for_each_concurrent(CONCURRENT_READS, |target| async move {
        let answer = match homes[&target.kind].clone() {
            Ok(Home::Scalable { root, plural }) => read(client, &root, &plural, &target).await,
            Ok(Home::None(answer)) => Ok(answer),
            Err(failure) => Err(failure),
        };
        match answer {
            Ok(scale) => store.set_scale(&target, scale),
            Err(_) if matches!(store.snapshot().scale(&target), Some(Scale::Found { .. })) => {}
            Err(failure) => store.set_scale(&target, Scale::Unreadable(failure.to_string())),
        }
    });
    reads.await;
}

#[derive(Clone)]
enum Home {
    Scalable { root: String, plural: String },
    None(Scale),
}

async fn discover(client: &Client, kind: &OwnerKind) -> Result<Home, Failure> {
    let mut absence = Scale::KindNotServed;
    let OwnerKind::Custom { group, kind } = kind else { return Ok(Home::None(absence)) };
    let served = get::<APIGroup>(client, format!("/apis/{}", segment(group))).await?;
    for version in served.into_iter().flat_map(|group| group.versions) {
        let root = format!("/apis/{}", version.group_version);
        let resources = get::<APIResourceList>(client, root.clone()).await?.unwrap_or_default().resources;
        if let Some(found) = resources.iter().find(|it| it.kind == **kind && !it.name.contains('/')) {
            if resources.iter().any(|it| it.name == format!("{}/scale", found.name)) {
                return Ok(Home::Scalable { root, plural: found.name.clone() });
            }
            absence = Scale::NotScalable;
        }
    }
    Ok(Home::None(absence))
}

async fn read(
    client: &Client,
    root: &str,
    plural: &str,
    Owner { key, .. }: &Owner,
) -> Result<Scale, Failure> {
    let path = format!("{root}/namespaces/{}/{plural}/{}/scale", key.namespace, segment(&key.name));
    let Some(v1::Scale { spec, status, .. }) = get(client, path).await? else { return Ok(Scale::Missing) };
    Ok(Scale::Found {
        replicas: spec.and_then(|spec| spec.replicas).unwrap_or(0).max(0).unsigned_abs(),
        selector: status.and_then(|status| status.selector?.parse().ok()),
    })
}

async fn get<T: DeserializeOwned>(client: &Client, path: String) -> Result<Option<T>, Failure> {
    match client.request_text(Request::new(path).list(&Default::default())?).await.map_err(Failure::from) {
        Ok(json) => Ok(Some(serde_json::from_str(&json)?)),
        Err(failure) if failure.is(404) => Ok(None),
        Err(failure) => Err(failure),
    }
}

/// A target's group and name are a user's text. What no name can hold becomes what none does.
fn segment(text: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || it == '-' || it == '.';
    if text.starts_with(char::is_alphanumeric) && text.chars().all(is_plain) {
        text.into()
    } else {
        "-".into()
    }
}

const CONCURRENT_READS: usize = 8;
