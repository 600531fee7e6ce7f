//! What sizing needs to know about a VPA's containers beyond their targets: memory peaks, OOM kills, restart loops,
//! throttling, and sizes that were raised in the template.
//!
//! A VPA's status has no field for this, so the leader publishes it in an annotation on the VPA.
//! Sizing has no clock, so the leader also removes the entries that have expired.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Annotations, Field, Name, PerResource, Resource};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LimitEvidence(pub Vec<ContainerEvidence>);

/// The evidence about one container. Amounts are millicores or bytes. The rarer parts are boxed, because the leader
/// keeps this for every container.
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttling: Option<Box<Throttling>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lowest: Option<Box<Lowest>>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub raises: Box<[Raise]>,
}

/// The throttling that calls for the highest CPU limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Throttling {
    pub at: Timestamp,
    /// The share of its CPU periods in which the container was throttled.
    pub percent: u8,
    /// The limit under which that happened.
    pub limit: i64,
    pub least_limit: i64,
    /// Set if the container is starved: its limit holds its usage down, so usage understates its need.
    pub least_request: Option<i64>,
}

impl Throttling {
    /// From this share on, a limit is not lowered.
    pub const NOTABLE_PERCENT: u8 = 10;
    /// From this share on, throttling is reported, and may raise the limit.
    pub const HEAVY_PERCENT: u8 = 25;
}

/// How far a Guaranteed container may shrink. A resource without an amount does not shrink at all.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lowest {
    /// When the container's signals were last read.
    pub at: Timestamp,
    pub limits: PerResource<Option<i64>>,
}

/// A request or a limit that someone raised to `value` in the workload's template.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Raise {
    pub at: Timestamp,
    pub resource: Resource,
    pub field: Field,
    pub value: i64,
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

    pub fn throttling(&self, container: &str) -> Option<&Throttling> {
        self.of(container)?.throttling.as_deref()
    }

    /// The lowest limit that a Guaranteed container may have, or `None` if it may not shrink.
    pub fn lowest(&self, container: &str, resource: Resource) -> Option<i64> {
        self.of(container)?.lowest.as_ref()?.limits[resource]
    }

    pub fn raises(&self, container: &str) -> &[Raise] {
        self.of(container).map_or(&[], |evidence| &evidence.raises)
    }

    pub fn has_raise(&self) -> bool {
        self.0.iter().any(|entry| !entry.raises.is_empty())
    }

    pub fn has_kill(&self) -> bool {
        self.0.iter().any(|entry| entry.oom_kill.is_some())
    }

    /// Whether this evidence differs enough from `published` to be worth a write. A change of up to 5% in an amount
    /// does not count, because the margin covers it. A later timestamp hardly moves the expiry, so it counts only
    /// after some hours.
    pub fn supersedes(&self, published: &Self) -> bool {
        let is_soon_after =
            |ours: Timestamp, theirs: Timestamp, hours| ours.duration_since(theirs).as_hours() < hours;
        let is_near = |ours: i64, theirs: i64| ours.abs_diff(theirs) <= theirs.unsigned_abs() / 20;
        let is_alike = |(ours, theirs): (&ContainerEvidence, &ContainerEvidence)| {
            (&ours.container, &ours.raises) == (&theirs.container, &theirs.raises)
                && are_alike(ours.peak, theirs.peak, |ours, theirs| {
                    is_near(ours.least_limit, theirs.least_limit) && is_soon_after(ours.at, theirs.at, 24)
                })
                && are_alike(ours.throttling.as_ref(), theirs.throttling.as_ref(), |ours, theirs| {
                    is_near(ours.least_limit, theirs.least_limit)
                        && ours.limit == theirs.limit
                        && ours.least_request.is_none_or(|_| theirs.least_request.is_some())
                        && is_soon_after(ours.at, theirs.at, 1)
                })
                && are_alike(ours.lowest.as_ref(), theirs.lowest.as_ref(), |ours, theirs| {
                    let is_alike =
                        |resource| are_alike(ours.limits[resource], theirs.limits[resource], is_near);
                    Resource::ALL.into_iter().all(is_alike) && is_soon_after(ours.at, theirs.at, 6)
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
