//! Keeps one kind up to date in the cache: lists, watches, and lists again when the watch cannot resume.
//!
//! kube's own watcher is not used because it restarts the whole list at one undecodable object, keeps retrying an
//! expired resource version, and does not limit the length of an event.

use std::{pin::pin, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::{AsyncBufReadExt, AsyncReadExt};
use hyper::header::{ACCEPT_ENCODING, HeaderValue};
use kube::api::WatchParams;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};

use super::{
    ApiError, Connection, FeedState, Store,
    connection::CALL_DEADLINE,
    list::{Cursor, list_into, skip_to_now},
    store::Identity,
};
use crate::{cluster::Kind, model::Name};

/// Lists and watches one kind, retrying after every failure. Never returns.
pub async fn follow(store: Store, connection: Connection, kind: Kind, namespace: Option<Name>) {
    let is_events = Kind::EVENTS.contains(&kind);
    let max_backoff = if is_events { MAX_BACKOFF_FOR_EVENTS } else { MAX_BACKOFF };
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(max_backoff)
        .with_jitter()
        .without_max_times();
    store.report_unlisted(kind);
    let mut delays = backoff.build();
    let (mut cursor, mut start) = (None, Start::List);
    loop {
        let began = Instant::now();
        let version = |cursor: &Option<Cursor>| cursor.as_ref().map(|cursor| cursor.version.clone());
        let from = version(&cursor);
        let outcome = watch_once(&store, &connection, kind, namespace.as_ref(), start, &mut cursor).await;
        // Listing events scans all of them in etcd. That is worth doing once, so later watches start from now.
        if is_events {
            start = Start::Now;
        }
        if kind.is_optional() && outcome.as_ref().is_err_and(|failure| failure.is(404)) {
            store.retain(kind, &Default::default());
            store.report(kind, None);
            cursor = None;
            sleep(MISSING_CRD_RETRY).await;
            continue;
        }
        // During a burst of changes the server closes a watch that lags. A watch that made progress must reconnect
        // without backing off.
        let made_progress = outcome.is_ok() && version(&cursor) != from;
        if let Err(failure) = outcome {
            // After a broken connection or a 429 the watch can resume. Any other error, usually 410, needs a new
            // list.
            if !matches!(failure, ApiError::Transport(_)) && !failure.is(429) {
                cursor = None;
            }
            metrics::counter!("plimsoll_watch_errors_total", "kind" => kind.to_string()).increment(1);
            if store.report(kind, Some(failure.clone())) && !failure.is(410) {
                let state = FeedState::Failing(kind, failure);
                match is_events {
                    true => tracing::warn!("{state}. Going on without these events, and retrying"),
                    false => tracing::error!("{state}. Retrying"),
                }
            }
        }
        if made_progress || began.elapsed() > max_backoff {
            delays = backoff.build();
        }
        sleep(delays.next().unwrap_or(max_backoff)).await;
    }
}

/// How a watch gets its starting point when it has no cursor to resume from.
#[derive(Clone, Copy)]
enum Start {
    List,
    /// Start at the current resource version, without listing.
    Now,
}

/// Finds a cursor if there is none, then watches until the server ends the stream.
async fn watch_once(
    store: &Store,
    connection: &Connection,
    kind: Kind,
    namespace: Option<&Name>,
    start: Start,
    cursor: &mut Option<Cursor>,
) -> Result<(), ApiError> {
    let cursor = match (cursor, start) {
        (Some(cursor), _) => cursor,
        (cursor, Start::Now) => cursor.insert(skip_to_now(store, &connection.client, kind).await?),
        (cursor, Start::List) => {
            let listed = list_into(store, &connection.client, kind, namespace).await?;
            metrics::counter!("plimsoll_lists_total", "kind" => kind.to_string()).increment(1);
            cursor.insert(listed)
        }
    };
    let parameters =
        WatchParams { field_selector: kind.field_selector(), ..Default::default() }.timeout(WATCH_SECONDS);
    let mut request = cursor.collection.watch(&parameters, &cursor.version)?;
    // Newer servers compress each event separately, which kube cannot read.
    request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let opened = timeout(CALL_DEADLINE, connection.streaming.request_stream(request)).await;
    let mut stream = pin!(opened.map_err(|_| ApiError::no_answer(CALL_DEADLINE))??);
    if store.report(kind, None) {
        tracing::debug!(%kind, "watching");
    }

    let reconnect_requested = store.until_reconnect_requested(kind, Instant::now());
    let events = async {
        loop {
            store.record_activity(kind);
            let (mut line, mut rest) = (Vec::new(), stream.as_mut().take(MAX_EVENT_BYTES));
            let Ok(read) = timeout(MAX_SILENCE, rest.read_until(b'\n', &mut line)).await else {
                return Ok(());
            };
            match read.map_err(|error| ApiError::Transport(error.to_string()))? {
                _ if line.ends_with(b"\n") => cursor.version = handle(store, kind, &line)?,
                length if length as u64 == MAX_EVENT_BYTES => {
                    return Err(ApiError::Malformed(format!(
                        "a watch event is larger than {} MiB",
                        MAX_EVENT_BYTES >> 20
                    )));
                }
                _ => return Ok(()),
            }
        }
    };
    tokio::select! {
        outcome = events => outcome,
        () = reconnect_requested => Ok(()),
    }
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// Applies one watch event to the cache, and returns the event's resource version.
fn handle(store: &Store, kind: Kind, line: &[u8]) -> Result<String, ApiError> {
    let event: Event = serde_json::from_slice(line)?;
    let json = event.object.get();
    if event.kind == "ERROR" {
        return Err(kube::Error::Api(serde_json::from_str(json)?).into());
    }
    let identity = Identity::of(json)?;
    match event.kind {
        "ADDED" | "MODIFIED" => drop(store.ingest(kind, json)),
        "DELETED" => store.remove(kind, &identity.key()),
        _ => {}
    }
    Ok(identity.resource_version)
}

const WATCH_SECONDS: u32 = 290;
/// The API server sends a bookmark every minute, so a connection that is silent for this long may be dead.
const MAX_SILENCE: Duration = Duration::from_secs(75);
const MAX_BACKOFF: Duration = Duration::from_secs(4);
const MAX_BACKOFF_FOR_EVENTS: Duration = Duration::from_secs(60);
/// etcd stores objects of at most 1.5 MiB, but JSON escaping can make them several times larger.
const MAX_EVENT_BYTES: u64 = 16 << 20;
/// How long to wait before checking again whether the CRD of an optional kind has been installed.
const MISSING_CRD_RETRY: Duration = Duration::from_secs(20);
