//! Fetches a list, and hands its items over as they arrive.

use std::pin::pin;

use futures_util::AsyncBufReadExt;
use kube::{Client, api::ListParams, core::Request};

use super::ApiError;
use crate::{api::ListReader, model::root_cause};

/// Calls `take` with the JSON of each item, following the list's pages. Returns the list's resource version.
pub async fn read_items(
    client: &Client,
    collection: &Request,
    mut parameters: ListParams,
    mut take: impl FnMut(&str),
) -> Result<String, ApiError> {
    loop {
        let mut reply = pin!(client.request_stream(collection.list(&parameters)?).await?);
        let mut reader = ListReader::default();
        loop {
            let arrived = reply.fill_buf().await.map_err(|error| ApiError::Transport(root_cause(&error)))?;
            let chunk = &arrived[..arrived.len().min(MAX_CHUNK_BYTES)];
            let length @ 1.. = chunk.len() else { break };
            reader.feed(chunk, &mut take)?;
            reply.consume_unpin(length);
            tokio::task::yield_now().await;
        }
        let metadata = reader.finish(&mut take)?;
        parameters.continue_token = metadata.next_page.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() || parameters.limit.is_none() {
            return Ok(metadata.resource_version.unwrap_or_default());
        }
    }
}

/// Decoding this much takes about a millisecond. The reader then yields to other tasks.
const MAX_CHUNK_BYTES: usize = 128 << 10;
