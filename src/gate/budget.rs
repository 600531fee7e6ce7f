//! A workload's disruption budget, which all its ReplicaSets share.

use std::{collections::BTreeSet, fmt, sync::Arc};

use jiff::Timestamp;

use super::{Blocked, Severity, blocked::Stall, cause::MinReplicas, marks::SAFE_TO_EVICT};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    model::{Key, Name, Owner, OwnerKind, Pod, ResizeState, Scale},
};

#[derive(Clone)]
pub struct Budget {
    /// How many pods the workload should have.
    pub replicas: u32,
    live: u32,
    /// The Ready pods, except those that a resize is about to restart.
    ready: u32,
    /// The Ready pods that a resize is about to restart.
    restarting: u32,
    /// How many replicas may be down at once.
    tolerated: u32,
    pub is_rolling_out: bool,
    /// Whether a rollout has long made no step, as a canary does that waits for its promotion.
    pub is_rollout_idle: bool,
    pub stall: Option<Stall>,
}

/// How many replicas a workload needs before any of its pods is disrupted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReplicaFloor {
    min: u32,
    setting: MinReplicas,
    is_from_vpa: bool,
}

impl ReplicaFloor {
    /// A VPA's `minReplicas` replaces the updater's setting, and can only raise the setting of scale-down.
    pub(super) fn of(setting: MinReplicas, settings: &Settings, vpa: Option<&Vpa>) -> Self {
        let from_vpa =
            vpa.and_then(|vpa| vpa.update_policy.as_ref()?.min_replicas).map(|min| min.max(1) as u32);
        let (from_vpa, from_settings) = match setting {
            MinReplicas::OfUpdater => (from_vpa, settings.updater.min_replicas),
            MinReplicas::OfScaleDown => {
                let min = settings.nodes.scale_down.min_replicas;
                (from_vpa.filter(|from_vpa| *from_vpa >= min), min)
            }
        };
        Self { min: from_vpa.unwrap_or(from_settings), setting, is_from_vpa: from_vpa.is_some() }
    }

    pub fn check(self, replicas: u32) -> Result<(), Blocked> {
        if replicas < self.min {
            Err(Blocked::TooFewReplicas { replicas, floor: self, no_surge: None })
        } else {
            Ok(())
        }
    }

    /// A surge's new pod counts as a replica.
    pub fn allows_surge(self) -> bool {
        self.min <= 2
    }

    /// Whether this is scale-down's default, which protects a workload's only pod and has exceptions.
    pub fn has_exceptions(self) -> bool {
        self.setting == MinReplicas::OfScaleDown && self.min == 2 && !self.is_from_vpa
    }

    /// How many live pods the workload needs. As in upstream's updater, an update waits until `minReplicas` pods
    /// exist.
    pub(super) fn min_live(self) -> u32 {
        if self.setting == MinReplicas::OfUpdater { self.min } else { 0 }
    }
}

impl fmt::Display for ReplicaFloor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let min = self.min;
        match self.setting {
            MinReplicas::OfUpdater => write!(
                f,
                "fewer than minReplicas ({min}); lower the VPA's updatePolicy.minReplicas to accept the downtime"
            ),
            MinReplicas::OfScaleDown if self.is_from_vpa => {
                write!(f, "fewer than its VPA's updatePolicy.minReplicas ({min})")
            }
            MinReplicas::OfScaleDown if self.has_exceptions() => write!(
                f,
                "fewer than nodes.scaleDown.minReplicas ({min}); to accept the downtime, annotate the pod {SAFE_TO_EVICT}=true"
            ),
            MinReplicas::OfScaleDown => write!(f, "fewer than nodes.scaleDown.minReplicas ({min})"),
        }
    }
}

/// The workload whose budget a pod spends. A custom resource that directly controls ReplicaSets is treated like a
/// Deployment. If a custom resource's replica count is unknown, the first of the pod's controllers with a known
/// `/scale` is used instead.
pub fn budget_owner<'a>(cluster: &'a Cluster, pod: &'a Pod) -> Option<&'a Owner> {
    let nearest = cluster.replicating_controller(pod)?;
    let above = cluster.workload(nearest).and_then(|workload| workload.controller.as_ref());
    let budget_owner = above
        .filter(|owner| nearest.kind == OwnerKind::ReplicaSet && !owner.kind.is_built_in())
        .unwrap_or(nearest);
    if budget_owner.kind.is_built_in() {
        return Some(budget_owner);
    }
    cluster.controllers(pod).find(|owner| scale_replicas(cluster, owner).is_some()).or(Some(budget_owner))
}

fn scale_replicas(cluster: &Cluster, owner: &Owner) -> Option<u32> {
    if let Some(Scale::Found { replicas, .. }) = cluster.scale(owner) { Some(*replicas) } else { None }
}

/// How many pods an owner should have, including those that are missing.
fn wanted_replicas(cluster: &Cluster, owner: &Owner, pods: &[&Arc<Pod>]) -> u32 {
    if let Some(workload) = cluster.workload(owner) {
        return workload.replicas.saturating_add(missing_from_custom_owner(cluster, owner, pods));
    }
    let live = pods.iter().filter(|pod| pod.is_live()).count() as u32;
    // A `/scale` may count something larger than a pod, such as a shard.
    scale_replicas(cluster, owner).map(|replicas| replicas.max(live)).unwrap_or_else(|| {
        let of_workloads = cluster.workloads_of(owner).map(|set| set.replicas).fold(0, u32::saturating_add);
        let existing = pods.iter().filter(|pod| !pod.is_finished()).count() as u32;
        // No object states a replica count, so the number of pods before the last eviction is used.
        let trials =
            cluster.vpas_above(owner).filter_map(|vpa| cluster.updates().vpas.get(&vpa.key)?.trial.as_ref());
        trials.map(|trial| trial.pods as u32).fold(of_workloads.max(existing), u32::max)
    })
}

/// How many replicas a custom resource above a workload wants, beyond the replicas of its workloads that have pods.
fn missing_from_custom_owner(cluster: &Cluster, workload: &Owner, pods: &[&Arc<Pod>]) -> u32 {
    let mut above =
        pods.iter().take(1).flat_map(|pod| cluster.controllers(pod)).filter(|owner| *owner != workload);
    let Some((top, wanted)) = above.find_map(|owner| Some((owner, scale_replicas(cluster, owner)?))) else {
        return 0;
    };
    let all = cluster.pods_of(top);
    let members: BTreeSet<_> = all.iter().filter_map(|pod| cluster.replicating_controller(pod)).collect();
    let of_workloads =
        members.into_iter().filter_map(|member| cluster.workload(member)).map(|workload| workload.replicas);
    let live = all.iter().filter(|pod| pod.is_live()).count() as u32;
    wanted.saturating_sub(of_workloads.fold(0, u32::saturating_add).max(live))
}

impl Budget {
    pub fn new(cluster: &Cluster, settings: &Settings, owner: &Owner, now: Timestamp) -> Self {
        let (pods, workload) = (cluster.pods_of(owner), cluster.workload(owner));
        let live = || pods.iter().filter(|pod| pod.is_live());
        let replicas = wanted_replicas(cluster, owner, &pods);
        let sets = live()
            .filter_map(|pod| pod.controller.as_ref())
            .filter(|owner| owner.kind == OwnerKind::ReplicaSet);
        let is_rolling_out = workload.is_some_and(|workload| workload.is_rolling_out(&pods))
            || sets.collect::<BTreeSet<_>>().len() > 1;
        let ready = live().filter(|pod| pod.ready).count() as u32;
        let restarting = live().filter(|pod| pod.ready && will_restart(pod)).count() as u32;
        // The status still counts the pods that were evicted a moment ago.
        let terminating = pods.iter().filter(|pod| pod.ready && pod.is_terminating()).count() as u32;
        let available = workload.and_then(|workload| workload.available).map(|available| {
            if available > ready { available.saturating_sub(terminating) } else { available }
        });
        let long_unready = live().find(|pod| is_long_unready(pod, now));
        let stall = match (workload.filter(|workload| workload.is_stalled && is_rolling_out), long_unready) {
            (Some(_), _) => Some(Stall::RolloutStopped),
            (None, Some(pod)) => Some(Stall::LongUnready(pod.key.name.clone())),
            (None, None) => cluster
                .workloads_of(owner)
                .chain(workload)
                .find_map(|workload| workload.refusal.as_ref())
                .map(|_| Stall::PodsRefused),
        };
        Self {
            stall,
            replicas,
            live: live().count() as u32,
            ready: ready.min(available.unwrap_or(ready)).saturating_sub(restarting),
            restarting,
            tolerated: tolerated(settings, replicas),
            is_rollout_idle: is_rolling_out && has_long_been_unchanged(cluster, &pods, now),
            is_rolling_out,
        }
    }

    /// The budget if the workload wanted only its live pods, plus the `disrupted` pods that are not back yet.
    pub fn without_refused_pods(&self, settings: &Settings, disrupted: u32) -> Self {
        let replicas = self.replicas.min(self.live.saturating_add(disrupted));
        Self { replicas, tolerated: tolerated(settings, replicas), ..self.clone() }
    }

    pub fn check(&self, pod: &Pod, min_live: u32) -> Result<(), Blocked> {
        let Self { replicas, ready, tolerated, .. } = *self;
        let left = match will_restart(pod) {
            // This pod was counted when its resize was requested. If the other pods' pending restarts counted
            // against it, none of those pods could ever be disrupted.
            true => (ready + self.restarting).saturating_sub(pod.ready.into()),
            false => ready.saturating_sub(pod.ready.into()),
        };
        let is_short = self.live.min(replicas) < min_live || replicas.saturating_sub(left) > tolerated;
        if is_short { Err(Blocked::Tolerance { ready, replicas, tolerated }) } else { Ok(()) }
    }

    /// Turns a temporary wait into [`Blocked::Stalled`] if the workload is not going to recover by itself.
    pub fn escalate_if_stalled(&self, blocked: Blocked) -> Blocked {
        match &self.stall {
            Some(stall) if blocked.severity() == Severity::Waiting => {
                Blocked::Stalled(blocked.into(), stall.clone())
            }
            _ => blocked,
        }
    }

    pub fn spend(&mut self, pod: &Pod) {
        let count = if will_restart(pod) { &mut self.restarting } else { &mut self.ready };
        *count = count.saturating_sub(pod.ready.into());
    }

    /// How many replicas are not serving.
    pub fn down(&self) -> u32 {
        self.replicas.saturating_sub(self.ready)
    }
}

/// Whether no pod and no ReplicaSet of a workload has been created or deleted for a while. What a drain that is still
/// under way may have caused is left out.
fn has_long_been_unchanged(cluster: &Cluster, pods: &[&Arc<Pod>], now: Timestamp) -> bool {
    let removals = &cluster.state().removals.under_way;
    let is_drained = |pod: &Pod| pod.node.as_ref().is_some_and(|node| removals.contains_key(node));
    if pods.iter().any(|pod| pod.is_stopping_in_time(now) && !is_drained(pod)) {
        return false;
    }
    let drains = removals.values().filter(|removal| removal.is_draining());
    let drain_began = drains.map(|removal| removal.began).min().unwrap_or(Timestamp::MAX);
    let (earlier, later): (Vec<&Arc<Pod>>, Vec<_>) =
        pods.iter().partition(|pod| pod.created < Some(drain_began));
    let templates: BTreeSet<_> = earlier.iter().map(|pod| (&pod.controller, pod.revision())).collect();
    let begins_a_rollout = |pod: &&Arc<Pod>| !templates.contains(&(&pod.controller, pod.revision()));
    let of_pods = earlier
        .iter()
        .copied()
        .chain(later.into_iter().filter(begins_a_rollout))
        .filter_map(|pod| pod.created);
    let of_sets = pods.iter().filter_map(|pod| cluster.workload(pod.controller.as_ref()?)?.created);
    of_pods.chain(of_sets).max().is_some_and(|last| now.duration_since(last).as_mins() >= 15)
}

fn tolerated(settings: &Settings, replicas: u32) -> u32 {
    ((f64::from(replicas) * settings.updater.eviction_tolerance.get()) as u32).max(1)
}

/// Whether the pod has been unready for longer than a start should take.
pub fn is_long_unready(pod: &Pod, now: Timestamp) -> bool {
    !pod.ready
        && pod.ready_changed.or(pod.created).is_some_and(|since| now.duration_since(since).as_mins() >= 10)
}

/// The first earlier pod of an ordered StatefulSet that is missing or unready. The StatefulSet would not recreate
/// `pod` until that earlier pod is Ready.
pub fn earlier_ordinal(cluster: &Cluster, pod: &Pod) -> Option<Name> {
    let set = cluster.workload(pod.controller.as_ref()?)?;
    let names = (set.ordered_from?..pod.ordinal()?).map(|ordinal| format!("{}-{ordinal}", set.id.key.name));
    let mut keys = names.map(|name| Key::new(pod.key.namespace.clone(), name));
    keys.find(|key| cluster.pod(key).is_none_or(|earlier| !(earlier.ready && earlier.is_live())))
        .map(|key| key.name)
}

/// Whether the pod has a pending resize that will restart a container.
pub fn will_restart(pod: &Pod) -> bool {
    pod.resize
        .as_ref()
        .filter(|resize| !matches!(resize.state, ResizeState::Infeasible | ResizeState::DidNotHelp))
        .is_some_and(|resize| resize.applied.restarts_to_become(&pod.spec))
}
