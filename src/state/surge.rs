//! The replacement of a Deployment's only pod, in which the new pod starts before the old pod stops.

use std::{collections::BTreeMap, fmt};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Operation, RefusedEviction, Step};
use crate::model::{Key, Name, exponential_backoff};

/// Both maps are by Deployment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Surges {
    pub under_way: BTreeMap<Key, Operation<Surge>>,
    /// Each Deployment's last surge, if that was undone.
    pub undone: BTreeMap<Key, UndoneSurge>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Surge {
    /// The old pod.
    pub pod: Name,
    pub uid: Name,
    pub replica_set: Name,
    /// When the new pod has to be available.
    pub deadline: Timestamp,
    /// `None` in a drain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update: Option<SurgeUpdate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused_eviction: Option<RefusedEviction>,
}

/// Why the pod gets a new size, for the events and the metrics of its eviction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SurgeUpdate {
    pub vpa: Key,
    pub reason: Name,
    pub message: Name,
    /// Whether this is a restore or a put-back.
    #[serde(rename = "isUndo")]
    pub is_undo: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UndoneSurge {
    pub pod: Name,
    pub replica_set: Name,
    pub at: Timestamp,
    pub cause: SurgeFailure,
    /// How many surges of this ReplicaSet have failed in a row. An interruption is not counted.
    pub failures: u32,
    /// Whether the surge was for a restore or a put-back. Those get one attempt, even soon after another failure.
    pub was_undo: bool,
}

/// Each variant holds the evidence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SurgeFailure {
    ReleaseRefused(Name),
    NewPodUnavailable(Name),
    /// The new pod was a canary, and its shrink has been put back.
    NewPodHarmed(Name),
    EvictionBlocked(Name),
    /// Nothing went wrong, but the surge is no longer wanted.
    Interrupted(Name),
}

impl Surge {
    pub fn begin(self, now: Timestamp) -> Operation<Self> {
        Operation::new(self, &[Step::ReleasePod, Step::AwaitNewPod, Step::EvictOldPod], now)
    }
}

impl Surges {
    pub fn record_undo(&mut self, deployment: &Key, surge: &Surge, cause: SurgeFailure, at: Timestamp) {
        let earlier = self.undone.get(deployment).filter(|earlier| earlier.replica_set == surge.replica_set);
        let is_failure = !matches!(cause, SurgeFailure::Interrupted(_));
        let failures = earlier.map_or(0, |earlier| earlier.failures).saturating_add(is_failure.into());
        let was_undo = surge.update.as_ref().is_some_and(|update| update.is_undo);
        let (pod, replica_set) = (surge.pod.clone(), surge.replica_set.clone());
        self.undone
            .insert(deployment.clone(), UndoneSurge { pod, replica_set, at, cause, failures, was_undo });
    }
}

impl UndoneSurge {
    pub fn retry_at(&self) -> Timestamp {
        let wait = match self.cause {
            SurgeFailure::Interrupted(_) => SignedDuration::from_mins(1),
            _ => exponential_backoff(
                SignedDuration::from_mins(30),
                self.failures.saturating_sub(1),
                SignedDuration::from_hours(24),
            ),
        };
        self.at.checked_add(wait).unwrap_or(self.at)
    }
}

impl fmt::Display for UndoneSurge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no surge is tried again before {:.0}, because {}", self.retry_at(), self.cause)
    }
}

impl fmt::Display for SurgeFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReleaseRefused(message) => {
                write!(f, "the pod could not be released from its ReplicaSet: {message}")
            }
            Self::NewPodUnavailable(state) => write!(f, "the new pod was not available in time: {state}"),
            Self::EvictionBlocked(cause) => write!(f, "the old pod could not be evicted: {cause}"),
            Self::NewPodHarmed(harm) => write!(f, "the new pod did not run well: {harm}"),
            Self::Interrupted(cause) => f.write_str(cause),
        }
    }
}
