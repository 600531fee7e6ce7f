//! The operation that replaces a Deployment's only pod without downtime.
//!
//! The old pod is released: it loses the label `pod-template-hash`, so its ReplicaSet disowns it and creates a new pod,
//! while its Services still select it. Once the new pod is available, the old pod is evicted. A released pod that has no
//! operation gets its label back, so ending the operation is the whole undo. The ReplicaSet then adopts the old pod,
//! and deletes the pod that is less ready.

mod stray;
#[cfg(test)]
mod tests;

use std::{cell::LazyCell, sync::Arc};

use jiff::{SignedDuration, Timestamp};

pub use self::stray::StrayPod;
use super::{
    Inputs, PlanContext, Planner, PodEffect, RateLimits, Release, Update,
    operation::{Overdue, Progress, Wait, advance},
};
use crate::{
    config::Settings,
    gate::{Call, Cause, Gate, Request, controls, marks::NoEvictionMark, surge::NoSurge},
    model::{Key, Name, Owner, OwnerKind, Pod, Workload, shortened},
    state::{Operation, RefusedEviction, Step, Surge, SurgeFailure, SurgeUpdate},
};

fn owner(kind: OwnerKind, pod: &Pod, name: &Name) -> Owner {
    Owner { kind, key: Key::new(pod.key.namespace.clone(), name.clone()) }
}

impl Planner {
    /// Ends the surges that are over or have to be undone, and returns the calls that are due.
    pub(super) fn advance_surges(&mut self, inputs: Inputs) -> Vec<PodEffect> {
        let (surges, now) = (&mut self.state.surges, inputs.now);
        surges.undone.retain(|_, undone| now.duration_since(undone.retry_at()).as_hours() < 24);
        if surges.under_way.is_empty() && inputs.cluster.pods_marked_by_surges().next().is_none() {
            return Vec::new();
        }
        let (cluster, mut effects) = (self.cluster_with_own_writes(inputs.cluster, now), Vec::new());
        let context = PlanContext::new(Inputs { cluster: &cluster, ..inputs }, RateLimits::UNLIMITED);
        let mut gate = LazyCell::new(|| context.gate());
        for (key, mut operation) in std::mem::take(&mut self.state.surges.under_way) {
            let Surge { pod, uid, .. } = &operation.target;
            let pod = cluster.pod(&Key::new(key.namespace.clone(), pod.clone()));
            let Some(pod) = pod.filter(|pod| pod.uid == *uid && pod.is_live()) else {
                self.state.surges.undone.remove(&key);
                continue;
            };
            match advance_surge(&context, &mut gate, &key, pod, &mut operation) {
                Ok(is_eviction_due) => {
                    effects.extend(
                        is_eviction_due
                            .then(|| PodEffect::EndSurge(pod.clone(), operation.target.clone().into())),
                    );
                    self.state.surges.under_way.insert(key, operation);
                }
                Err(cause) => self.undo_surge(&key, &operation.target, cause, now),
            }
        }
        let surges = &self.state.surges;
        for pod in cluster.pods_marked_by_surges() {
            let is_allowed =
                |stray: &StrayPod| !(inputs.settings.dry_run && matches!(stray, StrayPod::Evict));
            let Some(stray) = StrayPod::of(&cluster, pod).filter(is_allowed) else { continue };
            if surges.under_way.values().all(|operation| operation.target.uid != pod.uid) {
                let mut undone = surges.undone.iter();
                let undone =
                    undone.find(|(key, it)| key.namespace == pod.key.namespace && it.pod == pod.key.name);
                effects.push(PodEffect::UndoSurge(
                    pod.clone(),
                    stray,
                    undone.map(|(_, it)| it.cause.clone()),
                ));
            }
        }
        effects
    }

    /// Undoes every surge. A leader that stops cannot know that another will follow, and without a leader a released
    /// pod would outlive a rollout.
    pub fn abandon_surges(&mut self, inputs: Inputs) -> Vec<PodEffect> {
        let cluster = self.cluster_with_own_writes(inputs.cluster, inputs.now);
        for (key, Operation { target, .. }) in std::mem::take(&mut self.state.surges.under_way) {
            if cluster.pods_marked_by_surges().any(|pod| pod.uid == target.uid && pod.is_live()) {
                self.undo_surge(
                    &key,
                    &target,
                    SurgeFailure::Interrupted("plimsoll has been stopped".into()),
                    inputs.now,
                );
            }
        }
        self.advance_surges(inputs)
    }

    /// Whether a surge or its undo needs a pass soon.
    pub fn has_surges(&self, now: Timestamp) -> bool {
        let surges = &self.state.surges;
        !surges.under_way.is_empty()
            || surges.undone.values().any(|undone| now.duration_since(undone.at) < UNDO_TIME)
    }

    pub(super) fn begin_surge(&mut self, release: &Release, now: Timestamp) {
        self.state.surges.under_way.insert(release.deployment.id.key.clone(), release.surge().begin(now));
    }

    pub(super) fn note_refused_release(&mut self, release: &Release, message: &str, now: Timestamp) {
        let cause = SurgeFailure::ReleaseRefused(shortened(message).into());
        self.state.surges.record_undo(&release.deployment.id.key, &release.surge(), cause, now);
    }

    pub(super) fn note_refused_end_of_surge(&mut self, pod: &Pod, message: &str, at: Timestamp) {
        for operation in self.state.surges.under_way.values_mut().filter(|it| it.target.uid == pod.uid) {
            operation.target.refused_eviction =
                Some(RefusedEviction { pod: pod.key.clone(), at, message: shortened(message) });
        }
    }

    fn undo_surge(&mut self, deployment: &Key, surge: &Surge, cause: SurgeFailure, now: Timestamp) {
        // The old pod would look like a replacement that came back unchanged.
        if let Some(record) =
            surge.update.as_ref().and_then(|update| self.state.updates.vpas.get_mut(&update.vpa))
        {
            record.trial = None;
        }
        self.state.surges.record_undo(deployment, surge, cause, now);
    }
}

impl Release {
    /// `None` unless a Deployment's ReplicaSet controls the pod.
    pub(super) fn new(context: &PlanContext, pod: &Arc<Pod>, update: Option<Update>) -> Option<Self> {
        let (set, deployment) = crate::gate::surge::owners(context.gate_inputs(), pod)?;
        Some(Self {
            pod: pod.clone(),
            replica_set: set.id.key.name.clone(),
            deployment: deployment.clone(),
            deadline: deadline(deployment, context.settings, context.now),
            update,
        })
    }

    fn surge(&self) -> Surge {
        let update = self.update.as_ref().map(|Update { pod, vpa, action }| SurgeUpdate {
            is_undo: action.request(vpa, pod).cause.is_undo(),
            vpa: vpa.key.clone(),
            reason: action.update_reason.label().into(),
            message: shortened(&action.to_string()).into(),
        });
        Surge {
            pod: self.pod.key.name.clone(),
            uid: self.pod.uid.clone(),
            replica_set: self.replica_set.clone(),
            deadline: self.deadline,
            update,
            refused_eviction: None,
        }
    }
}

/// The new pod gets as long as the Deployment's own rollout would give it.
fn deadline(deployment: &Workload, settings: &Settings, now: Timestamp) -> Timestamp {
    let to_start = SignedDuration::from_secs(deployment.progress_deadline.into()).min(MAX_START_TIME);
    now.checked_add(to_start.saturating_add(settings.updater.surge.min_ready_time.0)).unwrap_or(now)
}

/// Returns whether the old pod is to be evicted now.
fn advance_surge<'a>(
    context: &PlanContext,
    gate: &mut LazyCell<Gate<'a>, impl FnOnce() -> Gate<'a>>,
    deployment: &Key,
    pod: &Pod,
    operation: &mut Operation<Surge>,
) -> Result<bool, SurgeFailure> {
    let set = check_still_wanted(context, deployment, pod, &operation.target)
        .map_err(|cause| SurgeFailure::Interrupted(cause.into()))?;
    let record =
        operation.target.update.as_ref().and_then(|update| context.cluster.updates().vpas.get(&update.vpa));
    if let Some(put_back) =
        record.and_then(|record| record.put_back.as_ref()).filter(|it| it.at > operation.began)
    {
        return Err(SurgeFailure::NewPodHarmed(put_back.harm.to_string().into()));
    }
    let suspicion = record.and_then(|record| record.shrink.as_ref()?.target.suspicion.as_ref());
    let unavailable = suspicion.map(ToString::to_string).or_else(|| check_new_pods(context, set, pod).err());
    let refused = operation.target.refused_eviction.clone();
    let request = Request { pod, vpa: None, cause: Cause::EndSurge, call: Call::Evict };
    let blocked = unavailable.is_none().then(|| gate.check(request).err()).flatten();
    let wait = |timeout, failure| Ok(Some(Wait { status: (), timeout, when_overdue: Overdue::End(failure) }));
    let check = |step, operation: &Operation<Surge>| -> Progress<(), SurgeFailure> {
        match (step, &unavailable) {
            (Step::ReleasePod, _) if pod.released_from().is_none() => wait(
                UNDO_TIME,
                SurgeFailure::ReleaseRefused("the pod still has its label, or has been given it back".into()),
            ),
            (Step::AwaitNewPod, Some(state)) => wait(
                operation.target.deadline.duration_since(operation.progressed),
                SurgeFailure::NewPodUnavailable(state.as_str().into()),
            ),
            (Step::EvictOldPod, _) => {
                let cause =
                    blocked.as_ref().map(ToString::to_string).or(refused.clone().map(|it| it.message));
                let cause = cause.unwrap_or_else(|| "the API server did not answer".into());
                wait(MAX_EVICTION_TIME, SurgeFailure::EvictionBlocked(cause.into()))
            }
            _ => Ok(None),
        }
    };
    advance(operation, context.now, check)?
        .ok_or(SurgeFailure::Interrupted("its steps are unknown".into()))?;
    let has_just_been_refused =
        refused.is_some_and(|it| context.now.duration_since(it.at) < EVICTION_RETRY_DELAY);
    let is_due = operation.step == Step::EvictOldPod && blocked.is_none() && !has_just_been_refused;
    if is_due {
        gate.spend(request);
    }
    Ok(is_due)
}

/// Returns the old pod's ReplicaSet, or why the surge has to be undone.
fn check_still_wanted<'a>(
    context: &PlanContext<'a>,
    deployment: &Key,
    pod: &Pod,
    surge: &Surge,
) -> Result<&'a Workload, String> {
    let PlanContext { cluster, settings, now, .. } = *context;
    let deployment = cluster.workload(&owner(OwnerKind::Deployment, pod, &deployment.name));
    let set = cluster.workload(&owner(OwnerKind::ReplicaSet, pod, &surge.replica_set));
    let (deployment, set) = deployment.zip(set).ok_or("its Deployment or its ReplicaSet has been deleted")?;
    let has_another_revision =
        cluster.workloads_of(&deployment.id).any(|other| other.id != set.id && other.replicas > 0);
    // Pauses are set on the workload and on its VPA, to which a released pod no longer leads.
    let owned = Pod { controller: Some(set.id.clone().into()), ..pod.clone() };
    if deployment.replicas == 0 {
        Err("its Deployment has been scaled to zero".into())
    } else if has_another_revision || set.replicas == 0 {
        Err("its Deployment has begun a rollout".into())
    } else if settings.dry_run {
        Err("dryRun has been turned on".into())
    } else if !settings.updater.surge.enabled || !settings.namespaces.covers(&pod.key.namespace) {
        Err("the settings no longer allow it".into())
    } else if let Some((kind, key)) =
        cluster.selector_of_hash(&Pod { labels: set.template.labels.clone(), ..pod.clone() })
    {
        Err(NoSurge::SelectedByHash(kind, key.clone()).to_string())
    } else if let Some(mark) = NoEvictionMark::on(pod, now) {
        Err(format!("the old pod has the annotation {mark}"))
    } else {
        let vpa = cluster.vpa_for(&owned).map(|vpa| &**vpa);
        controls::check_not_paused(context.gate_inputs(), vpa, &owned)
            .map_err(|paused| paused.to_string())?;
        let is_for_a_recommendation = surge.update.as_ref().is_some_and(|update| !update.is_undo);
        let restore =
            vpa.filter(|_| is_for_a_recommendation).and_then(|vpa| context.restored_by(vpa, &owned));
        restore.map_or(Ok(set), |by| Err(by.to_string()))
    }
}

/// Fails with the state of the first replica that could not take over yet. An HPA may have asked for several.
fn check_new_pods(
    PlanContext { cluster, settings, now, .. }: &PlanContext,
    set: &Workload,
    old: &Pod,
) -> Result<(), String> {
    let mut pods = cluster.pods_of(&set.id);
    pods.retain(|pod| pod.is_live() && pod.uid != old.uid);
    let min_ready_time = settings.updater.surge.min_ready_time;
    for pod in &pods {
        let name = &pod.key.name;
        if let Some(message) = pod.unschedulable.as_ref().filter(|_| pod.node.is_none()) {
            return Err(shortened(&format!("{name} is unschedulable: {message}")));
        } else if old.kills.is_empty() && pod.kills.iter().any(|kill| pod.resized_at() < Some(kill.at)) {
            return Err(format!("{name} has been OOM-killed"));
        } else if !pod.ready {
            return Err(format!("{name} is not Ready"));
        } else if pod.ready_changed.is_some_and(|since| now.duration_since(since) < min_ready_time.0) {
            return Err(format!(
                "{name} has not been Ready for updater.surge.minReadyTime ({min_ready_time})"
            ));
        }
    }
    match &set.refusal {
        _ if pods.len() >= set.replicas as usize => {}
        Some(message) => return Err(shortened(&format!("the API server refuses it: {message}"))),
        None => return Err("its ReplicaSet has not created it".into()),
    }
    match set.available.is_none_or(|available| available >= set.replicas) {
        true => Ok(()),
        false => Err("it has not been Ready for minReadySeconds".into()),
    }
}

/// Limits a `progressDeadlineSeconds` that means "never".
const MAX_START_TIME: SignedDuration = SignedDuration::from_hours(1);
const MAX_EVICTION_TIME: SignedDuration = SignedDuration::from_mins(5);
const EVICTION_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(5);
/// How long it may take until the cache shows a change of the label, and what the ReplicaSet has done about it.
const UNDO_TIME: SignedDuration = SignedDuration::from_secs(30);
