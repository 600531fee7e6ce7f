//! Writes Kubernetes events from a queue, so that no caller waits. An event with the same object, reason and message as
//! a recent event is skipped.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{Client, core::Request};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

use super::history::Changes;
use crate::{
    api::Vpa,
    cluster::Kind,
    feed::ApiError,
    model::{Key, Name, Node, Pod, Workload, truncated},
    state::{ChangeKind, ChangeOutcome, PastChange},
};

/// The sending side of the event queue. When the queue is full, new events are dropped.
#[derive(Clone)]
pub struct Events {
    queue: mpsc::Sender<Event>,
    pub changes: Changes,
}

/// The receiving side of the event queue, which writes to the API server.
pub struct Queue {
    events: mpsc::Receiver<Event>,
    changes: Changes,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct InvolvedObject {
    pub kind: Kind,
    pub key: Key,
    pub uid: Name,
}

struct Event {
    subject: InvolvedObject,
    event_type: &'static str,
    reason: &'static str,
    message: String,
    skips_deduplication: bool,
}

impl Events {
    pub fn new() -> (Self, Queue) {
        let ((queue, events), changes) = (mpsc::channel(QUEUE_LENGTH), Changes::default());
        (Self { queue, changes: changes.clone() }, Queue { events, changes })
    }

    pub fn normal(&self, subject: impl Into<InvolvedObject>, reason: &'static str, message: impl ToString) {
        self.send(Event::new(subject.into(), "Normal", reason, message.to_string()));
    }

    pub fn warning(&self, subject: impl Into<InvolvedObject>, reason: &'static str, message: impl ToString) {
        self.send(Event::new(subject.into(), "Warning", reason, message.to_string()));
    }

    /// Queues a Normal event that is written even if an identical event was written recently. Returns whether the queue
    /// had room for it.
    pub fn normal_always(
        &self,
        subject: impl Into<InvolvedObject>,
        reason: &'static str,
        message: impl ToString,
    ) -> bool {
        self.send(Event {
            skips_deduplication: true,
            ..Event::new(subject.into(), "Normal", reason, message.to_string())
        })
    }

    /// Queues a Warning event that is written even if an identical event was written recently.
    pub fn warning_always(
        &self,
        subject: impl Into<InvolvedObject>,
        reason: &'static str,
        message: impl ToString,
    ) {
        self.send(Event {
            skips_deduplication: true,
            ..Event::new(subject.into(), "Warning", reason, message.to_string())
        });
    }

    fn send(&self, event: Event) -> bool {
        self.queue
            .try_send(event)
            .inspect_err(|_| metrics::counter!("plimsoll_events_dropped_total").increment(1))
            .is_ok()
    }
}

impl Event {
    fn new(subject: InvolvedObject, event_type: &'static str, reason: &'static str, message: String) -> Self {
        Self { subject, event_type, reason, message, skips_deduplication: false }
    }

    /// The scaler reports each of its changes in an event, so the history takes those changes from here.
    fn as_change_of_nodes(&self) -> Option<PastChange> {
        let is_node = self.subject.kind == Kind::Node;
        let (action, outcome) = match self.reason {
            "ScaledUpGroup" => (ChangeKind::ScaleUp, ChangeOutcome::Done),
            "FailedToScaleUpGroup" | "ScaleUpFailed" | "ScaleUpTimedOut" => {
                (ChangeKind::ScaleUp, ChangeOutcome::Failed)
            }
            "DeleteUnregistered" => (ChangeKind::ScaleDown, ChangeOutcome::Done),
            "ScaleDown" if is_node => (ChangeKind::ScaleDown, ChangeOutcome::Done),
            "ScaleDownFailed" if is_node => (ChangeKind::ScaleDown, ChangeOutcome::Failed),
            "ScaleDownUndone" if is_node => (ChangeKind::ScaleDown, ChangeOutcome::Undone),
            _ => return None,
        };
        let (kind, key) =
            if is_node { ("Node", self.subject.key.clone()) } else { ("NodeGroup", Key::default()) };
        (self.subject.kind != Kind::Pod).then(|| PastChange {
            reason: self.reason.into(),
            message: self.message.as_str().into(),
            outcome,
            ..PastChange::new(action, kind, key, Timestamp::now())
        })
    }
}

impl Queue {
    /// Writes events until `flush` is cancelled and the queue is empty.
    pub async fn run(mut self, client: Client, flush: CancellationToken) {
        let mut last_written: HashMap<(InvolvedObject, &str), (String, Instant)> = HashMap::new();
        let mut last_pruned = Instant::now();
        loop {
            let event = tokio::select! {
                biased;
                Some(event) = self.events.recv() => event,
                () = flush.cancelled() => return,
            };
            if last_pruned.elapsed() > REPEAT_AFTER || last_written.len() >= MAX_DEDUPLICATION_ENTRIES {
                let keep_any = last_written.len() < MAX_DEDUPLICATION_ENTRIES;
                last_written.retain(|_, (_, at)| keep_any && at.elapsed() < REPEAT_AFTER);
                last_pruned = Instant::now();
            }
            let event_key = (event.subject.clone(), event.reason);
            if !event.skips_deduplication
                && last_written
                    .get(&event_key)
                    .is_some_and(|(message, at)| *message == event.message && at.elapsed() < REPEAT_AFTER)
            {
                continue;
            }
            event.as_change_of_nodes().into_iter().for_each(|change| self.changes.record(change, None));
            match write(&client, &event).await {
                Ok(()) if event.skips_deduplication => {}
                Ok(()) => drop(last_written.insert(event_key, (event.message, Instant::now()))),
                Err(error) => {
                    metrics::counter!("plimsoll_events_dropped_total").increment(1);
                    tracing::warn!(object = %event.subject.key, reason = event.reason, %error, "cannot write an event");
                }
            }
        }
    }
}

async fn write(
    client: &Client,
    Event { subject, event_type, reason, message, .. }: &Event,
) -> Result<(), ApiError> {
    let InvolvedObject { kind, key, uid } = subject;
    let address = kind.address();
    let api_version = format!("{}/{}", address.group, address.version.unwrap_or_default());
    let now = Some(Time(Timestamp::now()));
    let event = v1::Event {
        metadata: ObjectMeta { generate_name: Some(format!("{}-", key.name)), ..ObjectMeta::default() },
        involved_object: v1::ObjectReference {
            api_version: Some(api_version.trim_start_matches('/').into()),
            kind: Some(address.kind.into()),
            namespace: Some(key.namespace.to_string()),
            name: Some(key.name.to_string()),
            uid: Some(uid.to_string()),
            ..v1::ObjectReference::default()
        },
        type_: Some(event_type.to_string()),
        reason: Some(reason.to_string()),
        message: Some(shortened(message)),
        source: Some(v1::EventSource { component: Some("plimsoll".into()), host: None }),
        first_timestamp: now.clone(),
        last_timestamp: now,
        count: Some(1),
        ..v1::Event::default()
    };
    let namespace = if key.namespace.is_empty() { "default" } else { &key.namespace };
    let collection = Request::new(format!("/api/v1/namespaces/{namespace}/events"));
    client.request_text(collection.create(&Default::default(), serde_json::to_vec(&event)?)?).await?;
    Ok(())
}

fn shortened(message: &str) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message.into();
    }
    format!("{}...", truncated(message, MAX_MESSAGE_BYTES - 3))
}

impl From<&Pod> for InvolvedObject {
    fn from(pod: &Pod) -> Self {
        Self { kind: Kind::Pod, key: pod.key.clone(), uid: pod.uid.clone() }
    }
}

impl From<&Node> for InvolvedObject {
    fn from(node: &Node) -> Self {
        Self { kind: Kind::Node, key: Key::global(&node.name), uid: node.uid.clone() }
    }
}

impl From<&Vpa> for InvolvedObject {
    fn from(vpa: &Vpa) -> Self {
        Self { kind: Kind::Vpa, key: vpa.key.clone(), uid: vpa.uid.clone() }
    }
}

impl From<&Workload> for InvolvedObject {
    fn from(workload: &Workload) -> Self {
        let kind = Kind::all().find(|kind| kind.is_workload() && kind.owner_kind() == workload.id.kind);
        Self {
            kind: kind.unwrap_or(Kind::Deployment),
            key: workload.id.key.clone(),
            uid: workload.uid.clone(),
        }
    }
}

const QUEUE_LENGTH: usize = 32_768;
const MAX_DEDUPLICATION_ENTRIES: usize = 200_000;
const MAX_MESSAGE_BYTES: usize = 1024;
/// How long an identical event is skipped. The API server deletes events after an hour, so an event about a lasting
/// problem must be repeated to stay visible.
pub const REPEAT_AFTER: Duration = Duration::from_mins(30);
