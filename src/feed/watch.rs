//! Follows one kind for ever: list, watch, and list again when the watch cannot resume.
//!
//! kube's own watcher starts its whole list again at one undecodable object, keeps retrying an
//! expired version, and puts no bound on a line. This one does none of those.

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

pub async fn follow(store: Store, connection: Connection, kind: Kind, namespace: Option<Name>) {
    let is_events = Kind::EVENTS.contains(&kind);
    let longest_pause = if is_events { LONGEST_PAUSE_FOR_EVENTS } else { LONGEST_PAUSE };
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(longest_pause)
        .with_jitter()
        .without_max_times();
    let mut pauses = backoff.build();
    let (mut cursor, mut start) = (None, Start::List);
    loop {
        let began = Instant::now();
        let version = |cursor: &Option<Cursor>| cursor.as_ref().map(|cursor| cursor.version.clone());
        let from = version(&cursor);
        let outcome = step(&store, &connection, (kind, namespace.as_ref()), start, &mut cursor).await;
        // A list of events scans all of them in etcd, which is worth one try.
        if is_events {
            start = Start::Now;
        }
        if Kind::OPTIONAL.contains(&kind) && outcome.as_ref().is_err_and(|failure| failure.is(404)) {
            store.retain(kind, &Default::default());
            store.report(kind, None);
            cursor = None;
            sleep(UNTIL_INSTALLED).await;
            continue;
        }
        // In a burst the server closes a watch that lags, and that is no time to back off.
        let is_healthy = outcome.is_ok() && version(&cursor) != from;
        if let Err(failure) = outcome {
            // A broken connection can resume. A refusal, 410 above all, calls for a fresh list.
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
        if is_healthy || began.elapsed() > longest_pause {
            pauses = backoff.build();
        }
        sleep(pauses.next().unwrap_or(longest_pause)).await;
    }
}

/// Where a watch begins that cannot resume.
#[derive(Clone, Copy)]
enum Start {
    List,
    Now,
}

/// Finds a cursor if there is none, then watches until the server ends the stream.
async fn step(
    store: &Store,
    connection: &Connection,
    (kind, namespace): (Kind, Option<&Name>),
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

    let low_confidence = store.until_doubted(kind, Instant::now());
    let events = async {
        loop {
            store.note_heard(kind);
            let (mut line, mut rest) = (Vec::new(), stream.as_mut().take(LONGEST_EVENT));
            let Ok(read) = timeout(LONGEST_SILENCE, rest.read_until(b'\n', &mut line)).await else {
                return Ok(());
            };
            match read.map_err(|error| ApiError::Transport(error.to_string()))? {
                _ if line.ends_with(b"\n") => cursor.version = handle(store, kind, &line)?,
                length if length as u64 == LONGEST_EVENT => {
                    return Err(ApiError::Malformed("an endless event".into()));
                }
                _ => return Ok(()),
            }
        }
    };
    tokio::select! {
        outcome = events => outcome,
        () = low_confidence => Ok(()),
    }
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// Applies one event, and returns the version that it brings the cache to.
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
/// The API server sends a bookmark every minute, so after this the connection may be dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(75);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_PAUSE_FOR_EVENTS: Duration = Duration::from_secs(60);
/// etcd stores at most 1.5 MiB, which JSON's escapes can multiply.
const LONGEST_EVENT: u64 = 16 << 20;
/// How often an optional kind without a CRD is looked for.
const UNTIL_INSTALLED: Duration = Duration::from_secs(20);
