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

/// Whether the API server's words could be about a pod's size. A quota is left out because sizing
/// keeps within it, and the rest of these have causes of their own.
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
    let says = |words: &&str| refusal.contains(words);
    VERDICTS.iter().any(says) && !OTHER_CAUSES.iter().any(says)
}

/// The name of the ResourceQuota that the API server's words blame, if they blame one.
pub fn refusing_quota(refusal: &str) -> Option<&str> {
    refusal.split_once("exceeded quota: ")?.1.split(',').next()
}

/// What the refused pod would have been charged under an entry of the quota. Only exceeded entries are listed.
pub fn requested_of_quota(refusal: &str, entry: &str) -> Option<Quantity> {
    let amounts = refusal.split_once(", requested: ")?.1.split(", used: ").next()?;
    amounts.split(',').find_map(|amount| amount.strip_prefix(entry)?.strip_prefix('=')?.parse().ok())
}

/// The start of a refusal's cause, without the pod's name, which differs from one try to the next.
pub fn policy_words(refusal: &str) -> &str {
    let cause = &refusal[VERDICTS.iter().filter_map(|verdict| refusal.find(verdict)).min().unwrap_or(0)..];
    truncated(cause, 300)
}

const VERDICTS: [&str; 3] = ["forbidden", "denied", "is invalid"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireEvent {
    metadata: Metadata,
    involved_object: Involved,
    last_timestamp: Option<Timestamp>,
    series: Option<Series>,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Involved {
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
    fn from(WireEvent { metadata, involved_object: it, last_timestamp, series, message }: WireEvent) -> Self {
        let message = message.trim_start_matches("(combined from similar events): ");
        Self {
            key: metadata.key(),
            controller: Owner {
                kind: OwnerKind::new(&it.api_version, &it.kind),
                key: Key::new(metadata.namespace, it.name),
            },
            at: series
                .and_then(|it| it.last_observed_time)
                .or(last_timestamp)
                .or(metadata.creation_timestamp),
            message: truncated(message, 500).into(),
        }
    }
}
