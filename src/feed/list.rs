//! Lists one kind into the cache, a page at a time.

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, ListMeta};
use kube::{Client, api::ListParams, core::Request};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Failure, Store};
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
) -> Result<Cursor, Failure> {
    let own = kind.is_private().then(|| store.snapshot().own_namespace().clone());
    let collection = collection(client, kind, own.as_ref().or(namespace)).await?;
    let mut parameters =
        ListParams { field_selector: kind.field_selector(), ..Default::default() }.limit(PAGE_SIZE);
    let mut present = HashSet::new();
    loop {
        let text = client.request_text(collection.list(&parameters)?).await?;
        let metadata = tokio::task::block_in_place(|| {
            let page: Page = serde_json::from_str(&text)?;
            present
                .extend(page.items.into_iter().flatten().filter_map(|item| store.ingest(kind, item.get())));
            Ok::<_, Failure>(page.metadata)
        })?;
        parameters.continue_token = metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            tokio::task::block_in_place(|| store.retain(kind, &present));
            return Ok(Cursor { collection, version: metadata.resource_version.unwrap_or_default() });
        }
    }
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

async fn collection(client: &Client, kind: Kind, namespace: Option<&Name>) -> Result<Request, Failure> {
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
