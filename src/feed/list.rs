//! Lists one kind into the cache.

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::{Client, api::ListParams, core::Request};

use super::{ApiError, Store, read_items, store::Identity};
use crate::{
    cluster::{Address, Kind},
    model::Name,
};

/// The collection and resource version at which a list ended, and from which a watch can start.
pub struct Cursor {
    pub(super) collection: Request,
    pub(super) version: String,
}

/// Lists one kind into the store. Objects are stored as they arrive, but deleted objects are removed only after the
/// last page, so an interrupted list removes nothing from the cache.
pub async fn list_into(
    store: &Store,
    client: &Client,
    kind: Kind,
    namespace: Option<&Name>,
) -> Result<Cursor, ApiError> {
    let own_namespace = kind.is_own_namespace_only().then(|| store.snapshot().own_namespace().clone());
    let collection = collection(client, kind, own_namespace.as_ref().or(namespace)).await?;
    let parameters =
        ListParams { field_selector: kind.field_selector(), ..Default::default() }.limit(PAGE_SIZE);
    let mut present = HashSet::new();
    let version =
        read_items(client, &collection, parameters, |item| present.extend(store.ingest(kind, item))).await?;
    tokio::task::block_in_place(|| store.retain(kind, &present));
    Ok(Cursor { collection, version })
}

/// Returns a cursor at the current resource version, without listing the objects. The cached objects of this kind
/// are dropped, because their deletions may have been missed.
pub(super) async fn skip_to_now(store: &Store, client: &Client, kind: Kind) -> Result<Cursor, ApiError> {
    let collection = collection(client, kind, None).await?;
    // This omits the field selector, which would make the API server scan until it found a match.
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
