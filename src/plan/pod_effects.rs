//! The changes that the updater makes to pods for a plan, and how the planner records their outcomes.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    Inputs, PlanContext, Planner, StrayPod,
    pod_writes::Write,
    resize::{Action, UpdateReason, lessons},
    scale_down::DrainedPod,
};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    gate::budget,
    model::{Key, Name, OwnerKind, PerResource, Pod, Workload, shortened},
    sizing::Change,
    state::{DisruptedPods, EvictionTrial, PauseReason, RefusedEviction, ReservedRoom, Surge, SurgeFailure},
};

pub enum PodEffect {
    /// Evict a pod, to empty its node.
    Drain(Arc<Pod>),
    Update(Update),
    BeginSurge(Box<Release>),
    /// Evict the old pod, whose replacement is available.
    EndSurge(Arc<Pod>, Box<Surge>),
    /// The cause is missing if the surge has been forgotten.
    UndoSurge(Arc<Pod>, StrayPod, Option<SurgeFailure>),
    /// Annotate a pod, so that its controller retries creating its missing pods.
    WakeController(Arc<Pod>),
}

/// Resize or evict a pod, to give it a new size.
#[derive(Clone)]
pub struct Update {
    pub pod: Arc<Pod>,
    pub vpa: Arc<Vpa>,
    pub action: Box<Action>,
}

/// Take a pod out of its ReplicaSet, instead of evicting it.
pub struct Release {
    pub pod: Arc<Pod>,
    pub replica_set: Name,
    pub deployment: Arc<Workload>,
    pub deadline: Timestamp,
    /// `None` in a drain.
    pub update: Option<Update>,
}

impl Release {
    /// The eviction that the surge stands in for.
    pub fn eviction(&self) -> PodEffect {
        self.update.clone().map_or_else(|| PodEffect::Drain(self.pod.clone()), PodEffect::Update)
    }
}

impl PodEffect {
    fn evicted_pod(&self) -> Option<&Arc<Pod>> {
        match self {
            Self::Drain(pod) => Some(pod),
            Self::Update(Update { pod, action, .. }) if action.patch().is_none() => Some(pod),
            _ => None,
        }
    }
    fn is_part_of_a_drain(&self) -> bool {
        match self {
            Self::BeginSurge(release) => release.update.is_none(),
            other => matches!(other, Self::Drain(_)),
        }
    }
}

/// The effects of one pass. Take each with [`Planner::next_pod_effect`], and then record its outcome.
#[derive(Default)]
pub struct PodEffects {
    queue: VecDeque<PodEffect>,
    planned_on: Cluster,
    planned_at: Timestamp,
    /// For each pod of a StatefulSet that is to be evicted, the room that was found for its replacement.
    replacements: BTreeMap<Key, ReservedRoom>,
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
        context: &PlanContext,
        surge_effects: Vec<PodEffect>,
        drained: Vec<DrainedPod>,
        mut updates: Vec<Update>,
        to_wake: Vec<Arc<Pod>>,
    ) -> Self {
        updates.sort_by_key(|update| !update.action.disrupts());
        let surge =
            |pod: &Arc<Pod>, update| Some(PodEffect::BeginSurge(Release::new(context, pod, update)?.into()));
        let drained = drained.into_iter().filter_map(|DrainedPod { pod, is_surge }| match is_surge {
            true => surge(&pod, None),
            false => Some(PodEffect::Drain(pod)),
        });
        let updates = updates.into_iter().filter_map(|update| match update.action.is_surge {
            true => surge(&update.pod.clone(), Some(update)),
            false => Some(PodEffect::Update(update)),
        });
        let queue: VecDeque<_> = surge_effects
            .into_iter()
            .chain(drained)
            .chain(updates)
            .chain(to_wake.into_iter().map(PodEffect::WakeController))
            .collect();
        let is_stateful =
            |pod: &&Arc<Pod>| pod.controller.as_ref().is_some_and(|it| it.kind == OwnerKind::StatefulSet);
        let replacements = queue.iter().filter_map(PodEffect::evicted_pod).filter(is_stateful).map(|pod| {
            let sizer = &context.at_admission;
            let [requests, written] =
                [sizer.largest_admitted_spec(pod).demand(), sizer.written(pod).demand()]
                    .map(|demand| PerResource::from_fn(|resource| demand.get(&resource.into())));
            (pod.key.clone(), ReservedRoom { at: context.now, requests, written })
        });
        Self {
            replacements: replacements.collect(),
            queue,
            planned_on: context.cluster.clone(),
            planned_at: context.now,
        }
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
        std::iter::from_fn(|| effects.queue.pop_front()).find(|effect| self.is_current(effect, age, settings))
    }

    fn is_current(&self, effect: &PodEffect, age: std::time::Duration, settings: &Settings) -> bool {
        match effect {
            PodEffect::BeginSurge(release) => self.is_current(&release.eviction(), age, settings),
            PodEffect::EndSurge(..) => age < MAX_PLAN_AGE,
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
            PodEffect::UndoSurge(..) | PodEffect::WakeController(_) => true,
        }
    }

    pub fn record_pod_effect(
        &mut self,
        effects: &mut PodEffects,
        effect: &PodEffect,
        outcome: Outcome,
        now: Timestamp,
    ) {
        match effect {
            PodEffect::Drain(_) | PodEffect::BeginSurge(_) => self.rate_limits.evictions_spent += 1.0,
            PodEffect::Update(update) if update.action.patch().is_none() => {
                self.rate_limits.evictions_spent += 1.0
            }
            PodEffect::Update(_) => self.rate_limits.resizes_spent += 1.0,
            PodEffect::EndSurge(..) | PodEffect::UndoSurge(..) | PodEffect::WakeController(_) => {}
        }
        if let Some(pod) =
            effect.evicted_pod().filter(|_| matches!(outcome, Outcome::Done | Outcome::Unknown))
            && let Some((vpa, &room)) =
                effects.planned_on.vpa_for(pod).zip(effects.replacements.get(&pod.key))
        {
            self.state.updates.record_of(vpa).reserved_room.insert(pod.key.name.clone(), room);
        }
        match (effect, outcome) {
            (PodEffect::UndoSurge(..) | PodEffect::WakeController(_), _) | (_, Outcome::PodGone) => {}
            (PodEffect::BeginSurge(release), Outcome::Done | Outcome::Unknown) => {
                match &release.update {
                    Some(update) => self.note_update(&effects.planned_on, update, now),
                    None => self.note_drain_eviction(&effects.planned_on, &release.pod, now),
                }
                self.pod_writes.note(&release.pod, Write::Release(release.replica_set.clone()), now);
                self.begin_surge(release, now);
            }
            (PodEffect::BeginSurge(release), Outcome::Refused { message, .. }) => {
                self.note_refused_release(release, message, now);
                effects.queue.retain(|later| !(effect.is_part_of_a_drain() && later.is_part_of_a_drain()));
            }
            (PodEffect::EndSurge(pod, _), Outcome::Done) => self.pod_writes.note(pod, Write::Eviction, now),
            // The operation must outlast an eviction that may not have been made.
            (PodEffect::EndSurge(..), Outcome::Unknown) => {}
            (PodEffect::EndSurge(pod, _), Outcome::Refused { message, .. }) => {
                self.note_refused_end_of_surge(pod, message, now)
            }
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
                effects.queue.retain(|effect| !effect.is_part_of_a_drain());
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
        self.pod_writes.forget_those_seen_in(cluster, now);
        self.last_give_backs.retain(|_, at| now.duration_since(*at) < LONGEST_CONTROLLER_BACKOFF);
        let view = self.pod_writes.applied_to(cluster.with_state(self.state.clone()), now);
        lessons::learn(&mut self.state.updates, &view, settings, now);
    }

    fn note_drain_eviction(&mut self, cluster: &Cluster, pod: &Arc<Pod>, now: Timestamp) {
        self.pod_writes.note(pod, Write::Eviction, now);
        if let Some(workload) = budget::budget_owner(cluster, pod).filter(|_| pod.ready) {
            let earlier = self.state.updates.moving.get(workload).copied();
            self.state.updates.moving.insert(workload.clone(), DisruptedPods::one_more_than(earlier, now));
        }
    }

    fn note_update(&mut self, cluster: &Cluster, Update { pod, vpa, action }: &Update, now: Timestamp) {
        if action.patch().is_some_and(|patch| patch.spec == pod.spec) {
            return;
        }
        self.pod_writes.note(pod, action.patch().map_or(Write::Eviction, Write::resize), now);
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
        let stays = |pod: &&Arc<Pod>| !self.pod_writes.replaces(pod);
        trial.alike =
            cluster.pods_under(vpa).filter(stays).filter(|pod| lessons::has_old_value(&trial, pod)).count();
        record.trial = Some(trial);
    }
}

fn pause_reason_if_refused(action: &Action) -> PauseReason {
    if action.patch().is_some() { PauseReason::ResizeRefused } else { PauseReason::EvictionRefused }
}

/// Evictions and restarts are dropped once their plan is this old.
const MAX_PLAN_AGE: std::time::Duration = std::time::Duration::from_secs(10);

const LONGEST_CONTROLLER_BACKOFF: SignedDuration = SignedDuration::from_mins(17);
