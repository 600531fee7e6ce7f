//! What the updater has learnt and asked for. It is published in the state ConfigMap, where every
//! replica's webhook, the scaler, a successor and `plan` read it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::DrainWait;
use crate::model::{Field, Key, Name, Owner, Quantity, Resource};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Updates {
    /// Only those with something to remember are listed.
    pub vpas: BTreeMap<Key, UpdateRecord>,
    /// By node.
    pub drains: BTreeMap<Name, DrainWait>,
    /// By workload, the pods that drains have evicted.
    pub moving: Vec<(Owner, UnderWay)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UpdateRecord {
    /// The VPA that this is about.
    pub uid: Name,
    /// An edit of the VPA's spec ends its pauses.
    pub spec_hash: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub suspicions: Vec<Suspicion>,
    /// When plimsoll's size was last shown to be why pods were refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_refused_at: Option<Timestamp>,
    /// During the pause for refused pods, even a pod with only its memory sized was refused.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub refuses_memory_alone: bool,
    /// One that is over stays for a while, so that the next is longer.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pauses: BTreeMap<Mishap, Pause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial: Option<Trial>,
    /// When a replacement was last seen to come back changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proven: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub under_way: Option<UnderWay>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub demand: Option<Demand>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mishap {
    /// The API server refused pods that plimsoll had sized.
    PodsRefused,
    CameBackUnchanged,
    EvictionRefused,
    ResizeRefused,
    /// Other pods took the room on a node that was added for a replacement.
    RoomTaken,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    pub until: Timestamp,
    /// Set by the updater, since sizing has no clock.
    pub is_over: bool,
    /// How many there have been in a row.
    pub count: u32,
    /// The API server's words, or the name of a pod or a group.
    pub evidence: Name,
    /// The pod for which a call was refused, unless that would have happened to any.
    pub pod: Option<Name>,
}

/// The API server refuses a controller's pods, and plimsoll's size may be why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Suspicion {
    pub controller: Owner,
    /// Of a StatefulSet's or a DaemonSet's template.
    pub revision: Option<Name>,
    /// The API server's words.
    pub words: Name,
    pub since: Timestamp,
    /// When admission began to leave the controller's pods as written.
    pub published: Option<Timestamp>,
    /// When a pod was refused as written too, so that sizing went on.
    pub cleared: Option<Timestamp>,
    /// Pods were refused as written in an earlier test, and have been refused ever since.
    #[serde(default)]
    pub is_retest: bool,
}

/// Evictions whose outcome is not known yet. They were meant to change this request or limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub at: Timestamp,
    pub container: Name,
    pub resource: Resource,
    #[serde(default)]
    pub field: Field,
    #[serde(rename = "request")]
    pub value: Option<Quantity>,
    /// How many live pods there were before, and how many of the others had that value.
    pub pods: usize,
    pub alike: usize,
}

/// Disrupted pods that are not back yet.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnderWay {
    pub at: Timestamp,
    pub pods: u32,
}

/// A request to the scaler for a node on which this pod's replacement would fit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    pub pod: Name,
    pub since: Timestamp,
}

impl Updates {
    pub const KEY: &str = "updates.json";

    /// The pause that is in force.
    pub fn pause(&self, vpa: &Key, mishap: Mishap) -> Option<&Pause> {
        self.vpas.get(vpa)?.pauses.get(&mishap).filter(|pause| !pause.is_over)
    }

    pub fn suspicion(&self, vpa: &Key, controller: &Owner) -> Option<&Suspicion> {
        self.vpas.get(vpa)?.suspicions.iter().find(|suspicion| suspicion.controller == *controller)
    }

    pub fn demands(&self) -> impl Iterator<Item = (&Key, &Demand)> {
        self.vpas.iter().filter_map(|(vpa, record)| Some((vpa, record.demand.as_ref()?)))
    }

    /// The disrupted pods of the whole cluster that are not back yet.
    pub fn under_way(&self) -> u32 {
        let all =
            self.vpas.values().filter_map(|it| it.under_way).chain(self.moving.iter().map(|(_, it)| *it));
        all.map(|it| it.pods).fold(0, u32::saturating_add)
    }

    /// As much as fits in about so many bytes, starting with what others act on. What a namespace has beyond
    /// an eighth of the room goes last, so that no tenant can crowd out the others.
    pub fn within(&self, mut bytes: usize) -> Self {
        let size =
            |record: &(&Key, &UpdateRecord)| serde_json::to_string(record).map_or(0, |json| json.len());
        let mut records: Vec<_> = self.vpas.iter().map(|record| (record, size(&record))).collect();
        records.sort_by_key(|((vpa, record), _)| {
            (
                self.pause(vpa, Mishap::PodsRefused).is_none()
                    && record.suspicions.iter().all(|suspicion| suspicion.cleared.is_some()),
                record.demand.is_none(),
                record.under_way.is_none(),
            )
        });
        let (mut used, share) = (BTreeMap::<_, usize>::new(), bytes / 8);
        let (first, last): (Vec<_>, Vec<_>) = records.into_iter().partition(|((vpa, _), size)| {
            let used = used.entry(&vpa.namespace).or_default();
            std::mem::replace(used, *used + size) < share
        });
        let fitting = first.into_iter().chain(last).take_while(|(_, size)| {
            bytes = bytes.saturating_sub(*size);
            bytes > 0
        });
        let vpas = fitting.map(|((vpa, record), _)| (vpa.clone(), record.clone())).collect();
        Self {
            vpas,
            drains: self.drains.clone(),
            moving: self.moving.iter().take(MOST_MOVING).cloned().collect(),
        }
    }
}

const MOST_MOVING: usize = 200;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_that_was_stored_without_a_field_is_about_a_request() {
        let stored = r#"{"at": "2026-01-01T00:00:00Z", "container": "app", "resource": "cpu",
                         "request": "100m", "pods": 2, "alike": 1}"#;
        let trial: Trial = serde_json::from_str(stored).unwrap();
        assert_eq!((trial.field, trial.value), (Field::Request, "100m".parse().ok()));
    }
}
