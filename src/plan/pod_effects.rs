//! The changes that the updater makes to pods for a plan, and how the planner records their outcomes.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    Inputs, Planner,
    resize::{Action, Patch, UpdateReason, lessons},
};
use crate::{
    api::Vpa,
    cluster::{Cluster, Kind, Originals, Record},
    config::Settings,
    gate::budget,
    model::{Key, Pod, PodSpec, Resize, ResizeState, shortened},
    sizing::Change,
    state::{DisruptedPods, EvictionTrial, PauseReason, RefusedEviction},
};

pub enum PodEffect {
    /// Evict a pod, to empty its node.
    Drain(Arc<Pod>),
    Update(Update),
    /// Annotate a pod, so that its controller retries creating its missing pods.
    WakeController(Arc<Pod>),
}

/// Resize or evict a pod, to give it a new size.
pub struct Update {
    pub pod: Arc<Pod>,
    pub vpa: Arc<Vpa>,
    pub action: Box<Action>,
}

/// The effects of one pass. Take each with [`Planner::next_pod_effect`], and then record its outcome.
#[derive(Default)]
pub struct PodEffects {
    queue: VecDeque<PodEffect>,
    planned_on: Cluster,
    planned_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome<'a> {
    Done,
    /// The pod has been deleted or replaced meanwhile.
    PodGone,
    Refused {
        code: u16,
        message: &'a str,
    },
    /// The API server gave no clear answer, so the call may have taken effect.
    Unknown,
}

impl<'a> Outcome<'a> {
    /// Classifies a failed call. A 500 counts as a refusal, because an eviction gets that status if several
    /// PodDisruptionBudgets select the pod.
    pub fn of_failure(code: u16, message: &'a str) -> Self {
        match code {
            404 | 409 => Self::PodGone,
            ..=500 => Self::Refused { code, message },
            _ => Self::Unknown,
        }
    }
}

impl PodEffects {
    /// Queues the disruptive effects first, because they are carried out only while the plan is fresh.
    pub(super) fn new(
        cluster: &Cluster,
        drained: Vec<Arc<Pod>>,
        mut updates: Vec<Update>,
        to_wake: Vec<Arc<Pod>>,
        now: Timestamp,
    ) -> Self {
        updates.sort_by_key(|update| !update.action.disrupts());
        let queue = (drained.into_iter().map(PodEffect::Drain))
            .chain(updates.into_iter().map(PodEffect::Update))
            .chain(to_wake.into_iter().map(PodEffect::WakeController));
        Self { queue: queue.collect(), planned_on: cluster.clone(), planned_at: now }
    }
}

impl Planner {
    /// Returns the next effect to carry out. Stale effects are skipped, and a later pass plans them again.
    pub fn next_pod_effect(
        &mut self,
        effects: &mut PodEffects,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<PodEffect> {
        let age = now.duration_since(effects.planned_at).unsigned_abs();
        let is_current = |effect: &PodEffect| match effect {
            PodEffect::Drain(pod) => {
                let removal = pod.node.as_ref().and_then(|node| self.state.removals.under_way.get(node));
                age < MAX_PLAN_AGE && removal.is_some_and(|removal| removal.is_draining())
            }
            PodEffect::Update(Update { vpa, action, .. }) => {
                let has_been_refused =
                    self.state.updates.pause(&vpa.key, pause_reason_if_refused(action)).is_some();
                !has_been_refused
                    && (age < MAX_PLAN_AGE
                        || !action.disrupts() && age < settings.updater.interval.duration())
            }
            PodEffect::WakeController(_) => true,
        };
        std::iter::from_fn(|| effects.queue.pop_front()).find(is_current)
    }

    pub fn record_pod_effect(
        &mut self,
        effects: &mut PodEffects,
        effect: &PodEffect,
        outcome: Outcome,
        now: Timestamp,
    ) {
        match effect {
            PodEffect::Drain(_) => self.rate_limits.evictions_spent += 1.0,
            PodEffect::Update(update) if update.action.patch().is_none() => {
                self.rate_limits.evictions_spent += 1.0
            }
            PodEffect::Update(_) => self.rate_limits.resizes_spent += 1.0,
            PodEffect::WakeController(_) => {}
        }
        match (effect, outcome) {
            (PodEffect::WakeController(_), _) | (_, Outcome::PodGone) => {}
            (PodEffect::Drain(pod), Outcome::Done | Outcome::Unknown) => {
                self.note_drain_eviction(&effects.planned_on, pod, now)
            }
            (PodEffect::Drain(pod), Outcome::Refused { message, .. }) => {
                if let Some(removal) =
                    pod.node.as_ref().and_then(|node| self.state.removals.under_way.get_mut(node))
                {
                    let (pod, message) = (pod.key.clone(), shortened(message));
                    removal.target.refused_eviction = Some(RefusedEviction { pod, at: now, message });
                }
                // The other evictions of the drains were planned on the assumption that this pod leaves.
                effects.queue.retain(|effect| !matches!(effect, PodEffect::Drain(_)));
            }
            (PodEffect::Update(update), Outcome::Done | Outcome::Unknown) => {
                self.note_update(&effects.planned_on, update, now);
            }
            (PodEffect::Update(_), Outcome::Refused { code: 500, .. }) => {}
            (PodEffect::Update(Update { pod, vpa, action }), Outcome::Refused { code, message }) => {
                let (record, pause_reason) =
                    (self.state.updates.record_of(vpa), pause_reason_if_refused(action));
                lessons::pause(record, pause_reason, message.into(), now);
                let would_hit_any_pod = action.patch().is_some() && matches!(code, 401 | 408 | 429);
                record
                    .pauses
                    .entry(pause_reason)
                    .and_modify(|pause| pause.pod = (!would_hit_any_pod).then(|| pod.key.name.clone()));
            }
        }
        if outcome == Outcome::Unknown {
            effects.queue.clear();
        }
    }

    /// Finds the outcome of earlier effects in the cluster, and updates the state.
    pub(super) fn reconcile_earlier_effects(&mut self, Inputs { cluster, settings, now, .. }: Inputs) {
        self.pod_writes.0.retain(|_, write| write.is_unseen_in(cluster, now));
        self.last_give_backs.retain(|_, at| now.duration_since(*at) < LONGEST_CONTROLLER_BACKOFF);
        let view = self.pod_writes.applied_to(cluster.with_state(self.state.clone()), now);
        lessons::learn(&mut self.state.updates, &view, settings, now);
    }

    fn note_drain_eviction(&mut self, cluster: &Cluster, pod: &Arc<Pod>, now: Timestamp) {
        self.pod_writes.note(pod, None, now);
        if let Some(workload) = budget::budget_owner(cluster, pod).filter(|_| pod.ready) {
            let earlier = self.state.updates.moving.get(workload).copied();
            self.state.updates.moving.insert(workload.clone(), DisruptedPods::one_more_than(earlier, now));
        }
    }

    fn note_update(&mut self, cluster: &Cluster, Update { pod, vpa, action }: &Update, now: Timestamp) {
        if action.patch().is_some_and(|patch| patch.spec == pod.spec) {
            return;
        }
        self.pod_writes.note(pod, action.patch(), now);
        if matches!(action.update_reason, UpdateReason::GivesBack { .. }) {
            self.last_give_backs.insert(pod.key.namespace.clone(), now);
        }
        let record = self.state.updates.record_of(vpa);
        if action.request(vpa, pod).adds_a_disruption() {
            record.under_way = Some(DisruptedPods::one_more_than(record.under_way, now));
        }
        let Some(deciding_change) = action.deciding_change.as_ref().filter(|_| action.patch().is_none())
        else {
            record.pauses.remove(&PauseReason::ResizeRefused);
            return;
        };
        record.pauses.remove(&PauseReason::EvictionRefused);
        self.replacement_fits.remove(&vpa.key);
        if self.state.replacements.remove(&vpa.key).is_some() {
            record.pauses.remove(&PauseReason::RoomTaken);
        }
        let Change { container, resource, field, from: value, .. } = deciding_change.clone();
        let pods = cluster.pods_under(vpa).count().max(record.trial.as_ref().map_or(0, |trial| trial.pods));
        let mut trial = EvictionTrial { at: now, container, resource, field, value, pods, alike: 0 };
        let stays =
            |pod: &&Arc<Pod>| self.pod_writes.0.get(&pod.key).is_none_or(|write| write.spec.is_some());
        trial.alike =
            cluster.pods_under(vpa).filter(stays).filter(|pod| lessons::has_old_value(&trial, pod)).count();
        record.trial = Some(trial);
    }
}

fn pause_reason_if_refused(action: &Action) -> PauseReason {
    if action.patch().is_some() { PauseReason::ResizeRefused } else { PauseReason::EvictionRefused }
}

/// The evictions and resizes that the cache does not show yet.
#[derive(Default)]
pub(super) struct PodWrites(BTreeMap<Key, PodWrite>);

struct PodWrite {
    at: Timestamp,
    before: Arc<Pod>,
    /// The spec after a resize, or `None` after an eviction.
    spec: Option<Arc<PodSpec>>,
    /// The new annotation of original resources, if the resize wrote one.
    originals: Option<Arc<Originals>>,
}

impl PodWrite {
    fn is_unseen_in(&self, cluster: &Cluster, now: Timestamp) -> bool {
        now.duration_since(self.at) < MAX_CACHE_LAG
            && cluster.pod(&self.before.key).is_some_and(|pod| {
                pod.uid == self.before.uid
                    && pod.is_live()
                    && (self.spec.is_none() || pod.spec == self.before.spec)
            })
    }
}

impl PodWrites {
    fn note(&mut self, pod: &Arc<Pod>, resize: Option<&Patch>, at: Timestamp) {
        let (spec, originals) =
            (resize.map(|patch| patch.spec.clone()), resize.and_then(|patch| patch.originals.clone()));
        self.0.insert(pod.key.clone(), PodWrite { at, before: pod.clone(), spec, originals });
    }

    pub fn applied_to(&self, mut cluster: Cluster, now: Timestamp) -> Cluster {
        for (key, write @ PodWrite { at, spec, originals, .. }) in &self.0 {
            let Some(pod) = cluster.pod(key).filter(|_| write.is_unseen_in(&cluster, now)) else { continue };
            let mut pod = Pod::clone(pod);
            if let Some(originals) = originals {
                pod.annotations = pod.annotations.with(Originals::ANNOTATION, originals.to_json());
            }
            match spec {
                None => pod.deleted = Some(*at),
                Some(spec) => {
                    let mut demand = pod.demand();
                    demand.add(&spec.demand().beyond(&demand));
                    let (state, applied) = (ResizeState::Asked, pod.applied().clone());
                    pod.resize =
                        Some(Box::new(Resize { state, since: Some(*at), message: "".into(), applied }));
                    (pod.spec, pod.resizing_demand) = (spec.clone(), Some(Box::new(demand)));
                }
            }
            cluster.apply(Kind::Pod, Record::Pod(pod));
        }
        cluster
    }
}

/// Evictions and restarts are dropped once their plan is this old.
const MAX_PLAN_AGE: std::time::Duration = std::time::Duration::from_secs(10);
/// A write that the cache does not show after this long did not take effect.
const MAX_CACHE_LAG: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_CONTROLLER_BACKOFF: SignedDuration = SignedDuration::from_mins(17);
