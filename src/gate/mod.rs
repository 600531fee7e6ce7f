//! Answers "may this pod be resized or evicted now?". Only the eviction of a drained node's DaemonSet pods
//! and expendable pods does not ask.
//!
//! Updates, rescues and drains all pass the same checks in the same order. Their intended differences are listed as
//! data in `cause`. `controls` has the checks that look at one pod alone. The [`Gate`] adds the limits that pods
//! share: the workload's `budget`, `pdbs`, `quotas`, and the limits for the whole cluster.

mod blocked;
pub mod budget;
mod cause;
pub mod controls;
pub mod marks;
mod pdbs;
mod quota_refusals;
mod quotas;
pub mod surge;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

pub use self::{
    blocked::{Blocked, Severity, Stall},
    cause::Cause,
    quota_refusals::{QuotaRefusal, QuotaRefusals, quota_refusals},
};
use self::{
    budget::Budget,
    cause::{CauseRules, DuringRollouts},
    pdbs::Pdbs,
    quotas::Quotas,
    surge::NoSurge,
};
use crate::{
    api::Vpa,
    capacity::{Arrivals, OldPod},
    cluster::{Cluster, Upstream},
    config::Settings,
    model::{Owner, Phase, Pod, PodSpec},
};

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    /// Why the API server cannot call the webhook, if it cannot.
    pub webhook_failure: Option<&'a str>,
    pub now: Timestamp,
}

/// A proposed eviction or resize of one pod.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub pod: &'a Pod,
    pub vpa: Option<&'a Vpa>,
    pub cause: Cause,
    pub call: Call<'a>,
}

/// The API call that would make the change.
#[derive(Clone, Copy)]
pub enum Call<'a> {
    Evict,
    /// Start the replacement, and evict the pod once the replacement is available.
    Surge,
    Resize {
        spec: &'a PodSpec,
        restarts: bool,
    },
}

/// How many calls `updater.rateLimit` allows in this pass.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub evictions: usize,
    pub resizes: usize,
}

/// Create a gate for each pass. Call [`Gate::check`] for each change, and [`Gate::spend`] if the change is then
/// made.
pub struct Gate<'a> {
    inputs: Inputs<'a>,
    allowance: Allowance,
    upstream: Option<Upstream>,
    quota_refusals: &'a QuotaRefusals<'a>,
    budgets: BTreeMap<Owner, Budget>,
    pdbs: Pdbs<'a>,
    quotas: Quotas<'a>,
    /// How many disrupted pods in the whole cluster are not back yet.
    under_way: u32,
    /// The workloads that have spent budget in this pass.
    disrupted: BTreeSet<Owner>,
    /// The controllers that have had a pod evicted in this pass.
    evicted_from: BTreeSet<Owner>,
}

type Check<'a> = fn(&mut Gate<'a>, Request) -> Result<(), Blocked>;

impl<'a> Gate<'a> {
    pub fn new(
        inputs: Inputs<'a>,
        arrivals: &'a Arrivals<'a>,
        quota_refusals: &'a QuotaRefusals<'a>,
        allowance: Allowance,
    ) -> Self {
        let Inputs { cluster, settings, now, .. } = inputs;
        Self {
            inputs,
            allowance,
            upstream: cluster.upstream(settings, now),
            quota_refusals,
            budgets: BTreeMap::new(),
            pdbs: Pdbs::new(cluster),
            quotas: Quotas::new(inputs, arrivals, quota_refusals),
            under_way: cluster.updates().under_way(),
            disrupted: BTreeSet::new(),
            evicted_from: BTreeSet::new(),
        }
    }

    /// Fails with the first reason that blocks the request.
    pub fn check(&mut self, request: Request) -> Result<(), Blocked> {
        self.blocks(request).next().map_or(Ok(()), Err)
    }

    /// Turns an eviction into a surge, if a surge is possible and the eviction itself is not allowed.
    pub fn surge_if_required<'r>(&mut self, eviction: Request<'r>) -> Request<'r> {
        let preferred = self.inputs.prefer_surge(eviction);
        let is_required = preferred.is_surge()
            && (self.check_min_replicas(eviction).is_err() || self.check_pdbs(eviction).is_err());
        if is_required { preferred } else { eviction }
    }

    /// Every reason that blocks the request. The checks run lazily.
    pub fn blocks(&mut self, request: Request) -> impl Iterator<Item = Blocked> {
        controls::blocks(self.inputs, request).chain(self.shared_limits(request))
    }

    /// The reasons among [`Self::blocks`] that do not come from `controls`.
    pub fn shared_limits(&mut self, request: Request) -> impl Iterator<Item = Blocked> {
        let checks: [Check<'a>; 9] = [
            Self::check_rollout,
            Self::check_min_replicas,
            Self::check_tolerance,
            Self::check_ordinals,
            Self::check_pdbs,
            Self::check_upstream,
            Self::check_max_disruptions,
            Self::check_quotas,
            Self::check_rate_limit,
        ];
        checks.into_iter().filter_map(move |check| check(self, request).err())
    }

    /// Whether a PodDisruptionBudget forbids the change, and will still do so once other pods are back.
    pub fn is_kept_by_a_pdb(&mut self, request: Request) -> bool {
        let request = self.inputs.prefer_surge(request);
        self.check_pdbs(request).is_err_and(|blocked| blocked.severity() == Severity::Blocked)
    }

    /// Counts a change against every budget and limit, so that later requests in this pass see it.
    pub fn spend(&mut self, request: Request) {
        let Request { pod, call, .. } = request;
        self.quotas.spend(request);
        match call {
            Call::Resize { .. } => self.allowance.resizes = self.allowance.resizes.saturating_sub(1),
            Call::Evict | Call::Surge => {
                self.allowance.evictions = self.allowance.evictions.saturating_sub(1);
                self.evicted_from.extend(pod.controller.as_deref().cloned());
            }
        }
        if request.spends_budget() {
            self.disrupted.extend(self.holder(request).cloned());
            self.budget(request).into_iter().for_each(|budget| budget.spend(pod));
            if !request.is_surge() {
                self.pdbs.spend(pod);
            }
            self.under_way += u32::from(request.adds_a_disruption());
        }
    }

    /// How many replicas of the pod's workload are not serving.
    pub fn replicas_down(&mut self, request: Request) -> u32 {
        self.budget(request).map_or(0, |budget| budget.down())
    }

    /// Whether any disrupted pod is not back yet, or a pod is evicted in this pass.
    pub fn has_disruptions_in_flight(&self) -> bool {
        self.under_way > 0 || !self.evicted_from.is_empty()
    }

    fn check_rollout(&mut self, request: Request) -> Result<(), Blocked> {
        let Some(budget) = self.budget(request).filter(|budget| budget.is_rolling_out) else { return Ok(()) };
        match request.cause.rules().during_rollouts {
            DuringRollouts::GoesAhead => Ok(()),
            DuringRollouts::WaitsUnlessAtRest if budget.stall.is_some() || budget.is_rollout_idle => Ok(()),
            DuringRollouts::Waits | DuringRollouts::WaitsUnlessAtRest => {
                Err(budget.escalate_if_stalled(Blocked::Rollout))
            }
        }
    }

    fn check_min_replicas(&mut self, request: Request) -> Result<(), Blocked> {
        let Some(floor) = request.replica_floor(self.inputs.settings) else { return Ok(()) };
        let Some(budget) = self.budget_for_cause(request) else { return Ok(()) };
        let Err(too_few) = floor.check(budget.replicas) else { return Ok(()) };
        if floor.has_exceptions() && (budget.replicas == 0 || self.may_drain_only_pod(request)?) {
            return Ok(());
        }
        let may_be_replaced = request.is_eviction() || request.vpa.is_some_and(|vpa| vpa.mode().evicts());
        let is_starting = !budget::is_long_unready(request.pod, self.inputs.now);
        Err(
            match surge::check(self.inputs, request).err().filter(|_| may_be_replaced && budget.replicas == 1)
            {
                None | Some(NoSurge::NotApplicable) => too_few,
                Some(NoSurge::RollingOut) => budget.escalate_if_stalled(Blocked::Rollout),
                Some(NoSurge::NotReady) if is_starting => Blocked::OnlyPodStarting,
                Some(NoSurge::Undone(undone)) if undone.blocks_evictions() => Blocked::SurgeUndone(undone),
                Some(cause) => Blocked::TooFewReplicas { replicas: 1, floor, no_surge: Some(cause.into()) },
            },
        )
    }

    /// Whether a workload's only pod serves nobody, or someone has accepted its downtime. `check_job` rules on a Job's
    /// pod. Fails while the pod's PodDisruptionBudget is used up only for a moment.
    fn may_drain_only_pod(&mut self, request @ Request { pod, .. }: Request) -> Result<bool, Blocked> {
        let Inputs { cluster, now, .. } = self.inputs;
        if pod.annotations.get(marks::SAFE_TO_EVICT) == Some("true")
            || budget::is_long_unready(pod, now)
            || controls::is_job_like(cluster, pod)
        {
            return Ok(true);
        }
        match self.pdbs.covers(pod).then(|| self.check_pdbs(request)) {
            Some(Err(blocked)) if blocked.severity() == Severity::Waiting => Err(blocked),
            checked => Ok(checked == Some(Ok(()))),
        }
    }

    fn check_tolerance(&mut self, request: Request) -> Result<(), Blocked> {
        let Some(budget) = self.budget_for_cause(request).filter(|_| request.spends_budget()) else {
            return Ok(());
        };
        let min_live = request.replica_floor(self.inputs.settings).map_or(0, |floor| floor.min_live());
        match budget.check(request.pod, min_live) {
            // The pod may be unready because of its size, and would then wait for the budget for ever.
            Err(_)
                if budget::is_long_unready(request.pod, self.inputs.now) && !self.has_disruption(request) =>
            {
                Ok(())
            }
            checked => checked.map_err(|blocked| budget.escalate_if_stalled(blocked)),
        }
    }

    /// A StatefulSet that is not `Parallel` creates a pod only while every earlier pod is Ready.
    fn check_ordinals(&mut self, request: Request) -> Result<(), Blocked> {
        let (Inputs { cluster, now, .. }, pod) = (self.inputs, request.pod);
        let set = pod.controller.as_ref().and_then(|owner| cluster.workload(owner));
        let Some(set) = set.filter(|set| set.ordered_from.is_some() && request.is_eviction()) else {
            return Ok(());
        };
        let has_terminating_sibling =
            || cluster.pods_of(&set.id).iter().any(|sibling| sibling.is_stopping_in_time(now));
        let blocked = match budget::earlier_ordinal(cluster, pod) {
            Some(earlier) => Blocked::EarlierOrdinal(earlier),
            None if self.evicted_from.contains(&set.id) || (pod.ready && has_terminating_sibling()) => {
                Blocked::OneOrdinalAtATime
            }
            None => return Ok(()),
        };
        Err(self.escalate_if_stalled(request, blocked))
    }

    fn check_pdbs(&mut self, request: Request) -> Result<(), Blocked> {
        // The API server checks PodDisruptionBudgets for every eviction, even a rescue, unless the pod is Pending.
        if !(request.spends_budget() || (request.is_eviction() && request.pod.phase != Phase::Pending)) {
            return Ok(());
        }
        let is_recovering = self.replicas_down(request) > 0;
        self.pdbs.check(request, is_recovering).map_err(|blocked| self.escalate_if_stalled(request, blocked))
    }

    /// The upstream VPA would give the pod or its replacement a size of its own.
    fn check_upstream(&mut self, request: Request) -> Result<(), Blocked> {
        self.upstream
            .clone()
            .filter(|_| request.vpa.is_some())
            .map_or(Ok(()), |upstream| Err(Blocked::Upstream(upstream)))
    }

    fn check_max_disruptions(&mut self, request: Request) -> Result<(), Blocked> {
        let max = self.inputs.settings.updater.max_disruptions;
        let is_over = request.adds_a_disruption() && max > 0 && self.under_way >= max;
        if is_over { Err(Blocked::MaxDisruptions(max)) } else { Ok(()) }
    }

    fn check_quotas(&mut self, request: Request) -> Result<(), Blocked> {
        self.quotas.check(request)
    }

    fn check_rate_limit(&mut self, request: Request) -> Result<(), Blocked> {
        let left = if request.is_eviction() { self.allowance.evictions } else { self.allowance.resizes };
        if left == 0 { Err(Blocked::RateLimit) } else { Ok(()) }
    }

    /// The workload whose budget the request spends.
    fn holder<'r>(&self, request: Request<'r>) -> Option<&'r Owner>
    where
        'a: 'r,
    {
        budget::budget_owner(self.inputs.cluster, request.pod).or(request.vpa.map(|vpa| &vpa.target))
    }

    fn budget(&mut self, request: Request) -> Option<&mut Budget> {
        let (Inputs { cluster, settings, now, .. }, owner) = (self.inputs, self.holder(request)?);
        Some(self.budgets.entry(owner.clone()).or_insert_with(|| Budget::new(cluster, settings, owner, now)))
    }

    /// The workload's budget. Replicas that a quota refuses are left out, unless the request's cause counts them.
    fn budget_for_cause(&mut self, request: Request) -> Option<Budget> {
        let (Inputs { cluster, settings, .. }, budget) = (self.inputs, self.budget(request)?.clone());
        let workload = self.holder(request)?;
        let is_refused = |refusal: &QuotaRefusal| {
            refusal.controller == workload
                || cluster.workloads_of(workload).any(|set| set.id == *refusal.controller)
        };
        let mut refusals = self.quota_refusals.get(&workload.key.namespace).into_iter().flatten();
        if request.cause.rules().counts_refused_replicas || !refusals.any(is_refused) {
            return Some(budget);
        }
        let record = request.vpa.and_then(|vpa| cluster.updates().vpas.get(&vpa.key));
        Some(budget.without_refused_pods(
            settings,
            record.and_then(|record| record.under_way).map_or(0, |disrupted| disrupted.pods),
        ))
    }

    /// Whether a pod of the same workload has been disrupted and is not back yet.
    fn has_disruption(&self, request: Request) -> bool {
        let (updates, workload) = (self.inputs.cluster.updates(), self.holder(request));
        workload.is_some_and(|workload| {
            self.disrupted.contains(workload) || updates.moving.contains_key(workload)
        }) || request
            .vpa
            .and_then(|vpa| updates.vpas.get(&vpa.key))
            .is_some_and(|record| record.under_way.is_some())
    }

    fn escalate_if_stalled(&mut self, request: Request, blocked: Blocked) -> Blocked {
        match self.budget(request) {
            Some(budget) => budget.escalate_if_stalled(blocked),
            None => blocked,
        }
    }
}

impl Request<'_> {
    /// Whether the pod is replaced, with or without a surge.
    pub fn is_eviction(&self) -> bool {
        matches!(self.call, Call::Evict | Call::Surge)
    }

    pub fn is_surge(&self) -> bool {
        matches!(self.call, Call::Surge)
    }

    pub fn old_pod(&self) -> OldPod {
        if self.is_surge() { OldPod::KeepsRunning } else { OldPod::Stops }
    }

    /// Whether the change stops a container.
    pub fn disrupts(&self) -> bool {
        !matches!(self.call, Call::Resize { restarts: false, .. })
    }

    /// Whether the change counts toward `updater.maxDisruptions`. A pod that is already waiting for a restart was
    /// counted earlier.
    pub fn adds_a_disruption(&self) -> bool {
        self.spends_budget() && !budget::will_restart(self.pod)
    }

    /// `None` if the request may go ahead however few replicas the workload has.
    pub fn replica_floor(&self, settings: &Settings) -> Option<budget::ReplicaFloor> {
        let CauseRules { min_replicas, .. } = self.cause.rules();
        min_replicas
            .filter(|_| self.disrupts() && !self.is_surge())
            .map(|source| budget::ReplicaFloor::of(source, settings, self.vpa))
    }

    fn spends_budget(&self) -> bool {
        let CauseRules { spends_budget, unready_pods_spend_budget, .. } = self.cause.rules();
        self.disrupts() && spends_budget && (self.pod.ready || unready_pods_spend_budget)
    }
}
