//! What the planner has learnt from its resizes and evictions.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::Vpa;
use crate::model::{Field, Key, Name, Owner, Quantity, Resource};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Updates {
    /// Only those with something to remember are listed.
    pub vpas: BTreeMap<Key, UpdateRecord>,
    /// By workload, the pods that drains have evicted.
    pub moving: BTreeMap<Owner, DisruptedPods>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UpdateRecord {
    /// The end of the VPA's UID, since a later VPA may have the same name. Whole UIDs do not compress, and those
    /// of 15,000 VPAs would take a third of the ConfigMap.
    pub uid: Name,
    /// An edit of the VPA's spec ends its pauses.
    pub spec_hash: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub suspicions: Vec<SuspectedRefusal>,
    /// When plimsoll's size was last shown to be why pods were refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_refused_at: Option<Timestamp>,
    /// During the pause for refused pods, even a pod with only its memory sized was refused.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub refuses_memory_alone: bool,
    /// One that is over stays for a while, so that the next is longer.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pauses: BTreeMap<PauseReason, Pause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial: Option<EvictionTrial>,
    /// When a replacement was last seen to come back changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proven: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub under_way: Option<DisruptedPods>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PauseReason {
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
pub struct SuspectedRefusal {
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
pub struct EvictionTrial {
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
pub struct DisruptedPods {
    pub at: Timestamp,
    pub pods: u32,
}

impl DisruptedPods {
    pub fn one_more_than(earlier: Option<Self>, now: Timestamp) -> Self {
        Self { at: now, pods: earlier.map_or(0, |it| it.pods).saturating_add(1) }
    }
}

impl UpdateRecord {
    pub fn is_about(&self, vpa: &Vpa) -> bool {
        vpa.uid.ends_with(&*self.uid)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self { uid: self.uid.clone(), spec_hash: self.spec_hash, ..Self::default() }
    }

    pub(super) fn omit_messages(&mut self) {
        let refusals = [PauseReason::PodsRefused, PauseReason::EvictionRefused, PauseReason::ResizeRefused];
        let pauses = self.pauses.iter_mut().filter(|(pause_reason, _)| refusals.contains(pause_reason));
        let suspicions = self.suspicions.iter_mut().map(|suspicion| &mut suspicion.words);
        for message in
            pauses.map(|(_, pause)| &mut pause.evidence).chain(suspicions).filter(|it| !it.is_empty())
        {
            *message = "not stored for lack of room; see the workload's events".into();
        }
    }
}

impl Updates {
    pub fn record_of(&mut self, vpa: &Vpa) -> &mut UpdateRecord {
        self.vpas.entry(vpa.key.clone()).or_insert_with(|| UpdateRecord {
            uid: vpa.uid[vpa.uid.floor_char_boundary(vpa.uid.len().saturating_sub(8))..].into(),
            spec_hash: Some(vpa.spec_hash),
            ..UpdateRecord::default()
        })
    }

    /// The pause that is in force.
    pub fn pause(&self, vpa: &Key, pause_reason: PauseReason) -> Option<&Pause> {
        self.vpas.get(vpa)?.pauses.get(&pause_reason).filter(|pause| !pause.is_over)
    }

    pub fn suspicion(&self, vpa: &Key, controller: &Owner) -> Option<&SuspectedRefusal> {
        self.vpas.get(vpa)?.suspicions.iter().find(|suspicion| suspicion.controller == *controller)
    }

    /// The disrupted pods of the whole cluster that are not back yet.
    pub fn under_way(&self) -> u32 {
        let all = self.vpas.values().filter_map(|it| it.under_way).chain(self.moving.values().copied());
        all.map(|it| it.pods).fold(0, u32::saturating_add)
    }
}
