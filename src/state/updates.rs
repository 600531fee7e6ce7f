//! What the planner has learnt from its resizes and evictions.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Cut, Operation, PutBack, Shrink};
use crate::api::Vpa;
use crate::model::{Field, Key, Name, Owner, PerResource, Quantity, Resource};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Updates {
    /// Only the VPAs that have something to remember are listed.
    pub vpas: BTreeMap<Key, UpdateRecord>,
    /// By workload, the pods that drains have evicted and that are not back yet.
    pub moving: BTreeMap<Owner, DisruptedPods>,
}

/// What the planner remembers about one VPA.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UpdateRecord {
    /// The last 8 characters of the VPA's UID, since a later VPA may have the same name. Whole UIDs do not
    /// compress, and for 15,000 VPAs they would take a third of the ConfigMap.
    pub uid: Name,
    /// Detects an edit of the VPA's spec, which ends its pauses.
    pub spec_hash: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub suspicions: Vec<SuspectedRefusal>,
    /// When a test last confirmed that the API server refused pods because of plimsoll's size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_refused_at: Option<Timestamp>,
    /// Whether, during a `PodsRefused` pause, the API server also refused a pod in which only memory was changed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub refuses_memory_alone: bool,
    /// A pause that is over stays listed for a while, so that the next pause for the same reason is longer.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pauses: BTreeMap<PauseReason, Pause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial: Option<EvictionTrial>,
    /// When an eviction was last seen to work, in that the replacement pod had a different size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proven: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub under_way: Option<DisruptedPods>,
    /// By name, the evicted pods of a StatefulSet that have not been created again yet.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub reserved_room: BTreeMap<Name, ReservedRoom>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shrink: Option<Arc<Operation<Shrink>>>,
    /// The shrink that was being watched when `shrink` began, and that is still watched.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier_shrink: Option<Arc<Operation<Shrink>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub put_back: Option<Arc<PutBack>>,
    /// The limits that a canary of a Guaranteed workload has passed with. New pods get none lower.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub proven_limits: Arc<[Cut]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PauseReason {
    /// The API server refused pods that plimsoll had sized.
    PodsRefused,
    /// An evicted pod's replacement had the same size as before.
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
    /// Whether `until` has passed. The planner sets this, because sizing has no clock.
    pub is_over: bool,
    /// How many pauses there have been in a row for this reason.
    pub count: u32,
    /// The API server's message, or the name of a pod or a group, depending on the reason.
    pub evidence: Name,
    /// The pod whose eviction or resize was refused. `None` if the pause applies to all the VPA's pods.
    pub pod: Option<Name>,
}

/// A suspicion that plimsoll's size is why the API server refuses a controller's pods. To test the suspicion,
/// admission leaves the controller's pods as written for a while.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SuspectedRefusal {
    pub controller: Owner,
    /// The revision of the template, if the controller is a StatefulSet or a DaemonSet.
    pub revision: Option<Name>,
    /// The API server's message.
    pub words: Name,
    pub since: Timestamp,
    /// When the suspicion was first seen in the state ConfigMap. From then on, admission leaves the controller's
    /// pods as written.
    pub published: Option<Timestamp>,
    /// When the test ended without blaming the size, and sizing resumed. That happens when a pod is refused as
    /// written too, the test times out, or the template changes.
    pub cleared: Option<Timestamp>,
    /// Whether an earlier test ended without blaming the size, and pods have been refused ever since.
    #[serde(default)]
    pub is_retest: bool,
}

/// Evictions whose outcome is not known yet. The fields name the request or limit that they should change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvictionTrial {
    pub at: Timestamp,
    pub container: Name,
    pub resource: Resource,
    #[serde(default)]
    pub field: Field,
    /// The value before the evictions.
    #[serde(rename = "request")]
    pub value: Option<Quantity>,
    /// How many live pods the VPA had before the evictions.
    pub pods: usize,
    /// How many of the pods that were not evicted had `value`. If more pods have it later, a replacement came back
    /// unchanged.
    pub alike: usize,
}

/// Disrupted pods that are not back yet.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DisruptedPods {
    pub at: Timestamp,
    pub pods: u32,
}

/// The requests for which a node had room when a pod was evicted. A StatefulSet creates the replacement only once the
/// pod has terminated, and by then the target or the share of a quota may have risen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReservedRoom {
    pub at: Timestamp,
    pub requests: PerResource<i64>,
    /// The pod's written requests at the time. If a new template has raised those, the pod gets them.
    pub written: PerResource<i64>,
}

impl DisruptedPods {
    pub fn one_more_than(earlier: Option<Self>, now: Timestamp) -> Self {
        Self { at: now, pods: earlier.map_or(0, |disrupted| disrupted.pods).saturating_add(1) }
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
        for message in pauses
            .map(|(_, pause)| &mut pause.evidence)
            .chain(suspicions)
            .filter(|message| !message.is_empty())
        {
            *message = "not stored for lack of room; see the workload's events".into();
        }
    }
}

impl Updates {
    /// The VPA's record, which is created if it does not exist.
    pub fn record_of(&mut self, vpa: &Vpa) -> &mut UpdateRecord {
        self.vpas.entry(vpa.key.clone()).or_insert_with(|| UpdateRecord {
            uid: vpa.uid[vpa.uid.floor_char_boundary(vpa.uid.len().saturating_sub(8))..].into(),
            spec_hash: Some(vpa.spec_hash),
            ..UpdateRecord::default()
        })
    }

    /// The VPA's pause for this reason, unless it is over.
    pub fn pause(&self, vpa: &Key, pause_reason: PauseReason) -> Option<&Pause> {
        self.vpas.get(vpa)?.pauses.get(&pause_reason).filter(|pause| !pause.is_over)
    }

    pub fn shrink(&self, vpa: &Key) -> Option<&Operation<Shrink>> {
        self.vpas.get(vpa)?.shrink.as_deref()
    }

    pub fn shrinks(&self) -> impl Iterator<Item = (&Key, &Operation<Shrink>)> {
        self.vpas.iter().filter_map(|(vpa, record)| Some((vpa, record.shrink.as_deref()?)))
    }

    pub fn reserved_room(&self, vpa: &Key, pod: &Name) -> Option<&ReservedRoom> {
        self.vpas.get(vpa)?.reserved_room.get(pod)
    }

    pub fn put_back(&self, vpa: &Key) -> Option<&Arc<PutBack>> {
        self.vpas.get(vpa)?.put_back.as_ref()
    }

    pub fn suspicion(&self, vpa: &Key, controller: &Owner) -> Option<&SuspectedRefusal> {
        self.vpas.get(vpa)?.suspicions.iter().find(|suspicion| suspicion.controller == *controller)
    }

    /// How many disrupted pods in the whole cluster are not back yet.
    pub fn under_way(&self) -> u32 {
        let all =
            self.vpas.values().filter_map(|record| record.under_way).chain(self.moving.values().copied());
        all.map(|disrupted| disrupted.pods).fold(0, u32::saturating_add)
    }
}
