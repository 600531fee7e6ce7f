//! Memory peaks, OOM kills and restart loops of a VPA's containers, which sizing uses to keep limits high enough.
//!
//! A VPA's status has no field for this, so the leader publishes it in an annotation on the VPA.
//! Sizing has no clock, so the leader also removes the entries that have expired.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Annotations, Name};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LimitEvidence(pub Vec<ContainerEvidence>);

/// The evidence about one container. All amounts are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerEvidence {
    pub container: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak: Option<MemoryPeak>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oom_kill: Option<OomKill>,
    /// When the container was last in a restart loop under a limit below the written one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_loop: Option<Timestamp>,
}

/// The highest memory use of the container in any pod of the workload.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemoryPeak {
    pub at: Timestamp,
    /// The peak plus a margin. It is capped at the pod's limit or the written limit, whichever is higher, so that a
    /// container that fills any limit with page cache does not keep raising its own limit.
    pub least_limit: i64,
}

/// The latest OOM kill, with the largest size at which the container has been killed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OomKill {
    pub at: Timestamp,
    pub request: i64,
    /// 0 for a container without a limit.
    pub limit: i64,
    /// `limit` raised by the OOM bump.
    pub next_limit: i64,
}

impl LimitEvidence {
    pub const ANNOTATION: &str = "plimsoll.dev/limit-evidence";

    /// A damaged annotation is read as empty, and the leader then writes it again.
    pub fn read(annotations: &Annotations) -> Self {
        annotations.get(Self::ANNOTATION).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// The annotation's value, or `None` if there is nothing to publish.
    pub fn to_json(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| !self.0.is_empty())
    }

    pub fn of(&self, container: &str) -> Option<&ContainerEvidence> {
        self.0.iter().find(|entry| *entry.container == *container)
    }

    pub fn has_kill(&self) -> bool {
        self.0.iter().any(|entry| entry.oom_kill.is_some())
    }

    /// Whether this evidence differs enough from `published` to be worth a write. A change of up to 5% in a peak
    /// does not count, because the margin covers it. A later timestamp hardly moves the expiry, so it counts only
    /// after a day for a peak, and after an hour otherwise.
    pub fn supersedes(&self, published: &Self) -> bool {
        let is_soon_after =
            |ours: Timestamp, theirs: Timestamp, hours| ours.duration_since(theirs).as_hours() < hours;
        let is_alike = |(ours, theirs): (&ContainerEvidence, &ContainerEvidence)| {
            ours.container == theirs.container
                && are_alike(ours.peak, theirs.peak, |ours, theirs| {
                    ours.least_limit.abs_diff(theirs.least_limit) <= theirs.least_limit.unsigned_abs() / 20
                        && is_soon_after(ours.at, theirs.at, 24)
                })
                && are_alike(ours.oom_kill, theirs.oom_kill, |ours, theirs| {
                    OomKill { at: theirs.at, ..ours } == theirs && is_soon_after(ours.at, theirs.at, 1)
                })
                && are_alike(ours.restart_loop, theirs.restart_loop, |ours, theirs| {
                    is_soon_after(ours, theirs, 1)
                })
        };
        self.0.len() != published.0.len() || !self.0.iter().zip(&published.0).all(is_alike)
    }
}

fn are_alike<T>(ours: Option<T>, theirs: Option<T>, test: impl FnOnce(T, T) -> bool) -> bool {
    match (ours, theirs) {
        (Some(ours), Some(theirs)) => test(ours, theirs),
        (ours, theirs) => ours.is_none() && theirs.is_none(),
    }
}
