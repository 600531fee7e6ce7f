//! Lists one kind into the cache.

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::{Client, api::ListParams, core::Request};

use super::{ApiError, Store, read_items, store::Identity};
use crate::{
    cluster::{Address, Kind},
    model::Name,
};

/// Where a finished list leaves off, for a watch to take up.
pub struct Cursor {
    pub(super) collection: Request,
    pub(super) version: String,
}

/// Objects are stored as they arrive, but what has vanished is removed only after the last page.
/// A list that breaks off therefore loses nothing.
pub async fn list_into(
    store: &Store,
    client: &Client,
    kind: Kind,
    namespace: Option<&Name>,
) -> Result<Cursor, ApiError> {
    let own = kind.is_private().then(|| store.snapshot().own_namespace().clone());
    let collection = collection(client, kind, own.as_ref().or(namespace)).await?;
    let parameters =
        ListParams { field_selector: kind.field_selector(), ..Default::default() }.limit(PAGE_SIZE);
    let mut present = HashSet::new();
    let version =
        read_items(client, &collection, parameters, |item| present.extend(store.ingest(kind, item))).await?;
    tokio::task::block_in_place(|| store.retain(kind, &present));
    Ok(Cursor { collection, version })
}

/// A cursor at the present, found without reading the objects. Those of this kind that the cache holds
/// are dropped, because their deletions may have been missed.
pub(super) async fn skip_to_now(store: &Store, client: &Client, kind: Kind) -> Result<Cursor, ApiError> {
    let collection = collection(client, kind, None).await?;
    // With a field selector, the API server would scan until it had a match.
    let first_page = client.request_text(collection.list(&ListParams::default().limit(1))?).await?;
    store.retain(kind, &HashSet::new());
    Ok(Cursor { collection, version: Identity::of(&first_page)?.resource_version })
}

async fn collection(client: &Client, kind: Kind, namespace: Option<&Name>) -> Result<Request, ApiError> {
    let Address { group, version, plural, .. } = kind.address();
    let root = match version {
        Some(version) if group.is_empty() => format!("/api/{version}"),
        Some(version) => format!("/apis/{group}/{version}"),
        None => {
            let served: APIGroup =
                client.request(Request::new("/apis").get(group, &Default::default())?).await?;
            format!("/apis/{}", served.preferred_version.unwrap_or_default().group_version)
        }
    };
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    Ok(Request::new(format!("{root}{scope}/{plural}")))
}

const PAGE_SIZE: u32 = 500;
