//! A controller's report that it could not create a pod.

use jiff::Timestamp;
use serde::Deserialize;

use super::{Key, Metadata, Name, Owner, OwnerKind, Quantity, truncated};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WireEvent")]
pub struct FailedCreate {
    pub key: Key,
    pub controller: Owner,
    pub at: Option<Timestamp>,
    pub message: Name,
}

/// Whether the pod's size could be the cause of this refusal by the API server. Quota refusals do not count,
/// because sizing stays within quotas. The other excluded messages name causes that are unrelated to size.
pub fn may_concern_size(refusal: &str) -> bool {
    const OTHER_CAUSES: [&str; 9] = [
        "exceeded quota",
        "status unknown for quota",
        "error looking up service account",
        "violates PodSecurity",
        "unable to validate against any security context constraint",
        "is being terminated",
        "no PriorityClass with name",
        "pod rejected: RuntimeClass",
        "failed to create PVC",
    ];
    let contains = |phrase: &&str| refusal.contains(phrase);
    REFUSAL_PHRASES.iter().any(contains) && !OTHER_CAUSES.iter().any(contains)
}

/// The name of the exceeded ResourceQuota, if the refusal names one.
pub fn refusing_quota(refusal: &str) -> Option<&str> {
    refusal.split_once("exceeded quota: ")?.1.split(',').next()
}

/// The amount that the refused pod requested of a quota entry, such as `requests.cpu`. The API server's message
/// lists only the entries that were exceeded.
pub fn requested_of_quota(refusal: &str, entry: &str) -> Option<Quantity> {
    let amounts = refusal.split_once(", requested: ")?.1.split(", used: ").next()?;
    amounts.split(',').find_map(|amount| amount.strip_prefix(entry)?.strip_prefix('=')?.parse().ok())
}

/// The first 300 bytes of a refusal's cause. The pod's name is cut off, because it differs with each attempt.
pub fn refusal_cause(refusal: &str) -> &str {
    let cause =
        &refusal[REFUSAL_PHRASES.iter().filter_map(|phrase| refusal.find(phrase)).min().unwrap_or(0)..];
    truncated(cause, 300)
}

const REFUSAL_PHRASES: [&str; 3] = ["forbidden", "denied", "is invalid"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireEvent {
    metadata: Metadata,
    involved_object: InvolvedObject,
    last_timestamp: Option<Timestamp>,
    series: Option<Series>,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct InvolvedObject {
    api_version: String,
    kind: String,
    name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Series {
    last_observed_time: Option<Timestamp>,
}

impl From<WireEvent> for FailedCreate {
    fn from(WireEvent { metadata, involved_object, last_timestamp, series, message }: WireEvent) -> Self {
        let message = message.trim_start_matches("(combined from similar events): ");
        Self {
            key: metadata.key(),
            controller: Owner {
                kind: OwnerKind::new(&involved_object.api_version, &involved_object.kind),
                key: Key::new(metadata.namespace, involved_object.name),
            },
            at: series
                .and_then(|series| series.last_observed_time)
                .or(last_timestamp)
                .or(metadata.creation_timestamp),
            message: truncated(message, 500).into(),
        }
    }
}
