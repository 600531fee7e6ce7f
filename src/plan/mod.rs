//! The planner, which owns all work in progress and decides every change to pods, nodes and node groups.
//!
//! [`Planner::step`] does one [`Task`], and returns effects for an actor to carry out. The actor reports the outcome of
//! each effect back (`pod_effects`, `node_effects`). `scale_up`, `resize` and `scale_down` propose what to do. Work
//! that spans several steps is a stored `Operation`: a `replacement`, a `surge`, one of the `shrinks`, a
//! `scale_down::removal` or a `scale_down::consolidation`.

mod context;
mod facts;
pub mod history;
mod node_effects;
mod operation;
mod pod_effects;
mod pod_writes;
mod rate_limit;
mod replacement;
pub mod resize;
pub mod scale_down;
pub mod scale_up;
mod shrinks;
mod surge;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use self::{
    context::PlanContext,
    node_effects::GroupWrites,
    pod_writes::PodWrites,
    rate_limit::RateLimits,
    resize::{Approvals, LazyApprovals, PodVerdict},
    scale_down::{
        ConsolidationNotice, DrainWait, KeepReason, NodeReview, NodeVerdict, Reviewer, ScaleUpSummary,
        SearchLog,
    },
    scale_up::ReplacementFit,
};
pub use self::{
    facts::{Facts, MissingFacts, WebhookProbe},
    node_effects::{GroupListing, GroupResize, GroupResizeOutcome, NodeEffects, UnsavedEffects},
    pod_effects::{Outcome, PodEffect, PodEffects, Release, Update},
    shrinks::ShrinkNotice,
    surge::StrayPod,
};
use crate::{
    cluster::Cluster,
    config::Settings,
    model::{Key, Name, Node, NodeGroups},
    state::{Omission, PauseReason, Removals, State, Step},
};

#[derive(Default)]
pub struct Planner {
    /// The authoritative state. The ConfigMap holds a copy, which the planner loads once per term as leader.
    state: State,
    /// The nodes whose removals were begun by an earlier leader.
    inherited_removals: BTreeSet<Name>,
    /// By node, the step of its removal that has been saved to the ConfigMap.
    saved_removal_steps: BTreeMap<Name, Step>,
    /// The `ordered_at` of the consolidation that has been saved to the ConfigMap.
    saved_orders: Option<Timestamp>,
    search_log: SearchLog,
    /// Why the last write of the ConfigMap failed, if it did.
    save_failure: Option<Name>,
    pod_writes: PodWrites,
    group_writes: GroupWrites,
    rate_limits: RateLimits,
    last_scale_up: ScaleUpSummary,
    /// By VPA, where the last scale-up placed the replacement pod that waits for a node.
    replacement_fits: BTreeMap<Key, ReplacementFit>,
    /// By node, what its drain was waiting for in the last `UpdatePods` step.
    drain_waits: BTreeMap<Name, DrainWait>,
    /// By node, when its drain first met a lasting blocker since it last made progress.
    drains_blocked_since: BTreeMap<Name, Timestamp>,
    /// By node, the step of its removal whose last pods have been handed to the scaler to evict.
    last_pods_evicted: BTreeMap<Name, Step>,
    /// By namespace, when a pod was last shrunk to make room in a ResourceQuota.
    last_give_backs: BTreeMap<Name, Timestamp>,
    /// What has become of shrinks since the last plan that the updater could act on.
    shrink_notices: Vec<ShrinkNotice>,
    counters: WorkCounters,
}

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    pub facts: &'a Facts,
    pub now: Timestamp,
}

#[derive(Clone, Copy)]
pub enum Task<'a> {
    /// Find nodes for the pending pods, and then for the replacements that wait for a node.
    AddNodes(&'a GroupListing),
    /// Evict pods from the nodes that are being drained, and then resize or evict the pods in this scope.
    UpdatePods(PodScope<'a>),
    /// Advance each node removal that is in progress, and begin new removals.
    RemoveNodes(&'a GroupListing, &'a NodeReview),
}

#[derive(Clone, Copy)]
pub enum PodScope<'a> {
    AllPods,
    /// Only the pods that should not have to wait for the next pass over all pods: the crashing pods of these VPAs,
    /// canaries, and pods whose shrink has just been put back.
    CrashingPods(&'a BTreeSet<Key>),
}

/// The result of one pass. Each task fills only its own fields.
#[derive(Default)]
pub struct Plan {
    /// If this is not empty, the plan has no effects. Run the checks, add their results to the facts, and step again.
    pub missing_facts: MissingFacts,
    /// `None` without a provider.
    pub scale_up: Option<scale_up::Plan>,
    pub pods: Vec<PodVerdict>,
    pub shrink_notices: Vec<ShrinkNotice>,
    pub nodes: BTreeMap<Name, NodeVerdict>,
    /// The nodes whose removal was undone or failed in this pass, each with the reason.
    pub ended_early: Vec<(Arc<Node>, KeepReason)>,
    pub consolidation_notices: Vec<ConsolidationNotice>,
    pub pod_effects: PodEffects,
    pub node_effects: UnsavedEffects,
}

/// Counters that rise when one task leaves work for another. The actors wake up when a counter changes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct WorkCounters {
    pub replacements_begun: u64,
    pub replacement_fits_changed: u64,
    pub scale_ups_planned: u64,
    pub removals_begun: u64,
}

impl Planner {
    /// Starts from the stored state and carries on with its removals, as reports need.
    pub fn new(cluster: &Cluster) -> Self {
        Self { state: cluster.state().clone(), ..Self::default() }
    }

    /// Starts a new leader. `Task::RemoveNodes` then undoes each stored removal that can still be undone.
    pub fn take_over(cluster: &Cluster) -> Self {
        Self {
            inherited_removals: cluster.state().removals.under_way.keys().cloned().collect(),
            ..Self::new(cluster)
        }
    }

    pub fn step(&mut self, inputs: Inputs, task: Task) -> Plan {
        match task {
            Task::AddNodes(listing) => self.add_nodes(inputs, listing),
            Task::UpdatePods(scope) => self.update_pods(inputs, scope),
            Task::RemoveNodes(listing, review) => self.remove_nodes(inputs, listing, review),
        }
    }

    /// Stays true after scale-down is turned off, until its records and node marks have been cleaned up.
    pub fn has_nodes_to_review(&self, cluster: &Cluster, settings: &Settings) -> bool {
        let Removals { under_way, unneeded, failures, consolidation, .. } = &self.state.removals;
        settings.nodes.scale_down.enabled
            || !(under_way.is_empty()
                && unneeded.is_empty()
                && failures.is_empty()
                && consolidation.is_none())
            || self.state.groups.values().any(|group| group.take_back.is_some())
            || cluster.nodes().any(|node| node.mark().is_some())
    }

    /// Takes a snapshot for a review of the nodes. The review is slow, so it runs without holding the planner.
    pub fn reviewer(&self, cluster: &Cluster, listing: &GroupListing, now: Timestamp) -> Reviewer {
        let groups = self.group_writes.applied_to(listing);
        Reviewer {
            cluster: self.cluster_with_own_writes(cluster, now),
            groups,
            last_scale_up: self.last_scale_up.clone(),
            search_log: self.search_log.clone(),
            now,
        }
    }

    /// The cluster as it will be once the cache shows the planner's state and its writes to pods.
    pub fn cluster_with_own_writes(&self, cluster: &Cluster, now: Timestamp) -> Cluster {
        // The webhook sees only the saved state. So keep a `PodsRefused` pause that is still in the ConfigMap, and drop
        // the node templates that did not fit there.
        let (stored, mut state) = (cluster.stored(), self.state.clone());
        for (vpa, record) in &mut state.updates.vpas {
            let pause = stored.state.updates.pause(vpa, PauseReason::PodsRefused);
            record.pauses.extend(pause.map(|pause| (PauseReason::PodsRefused, pause.clone())));
        }
        state
            .addable_nodes
            .retain(|node| !stored.omissions.contains(&Omission::Template(node.group.clone())));
        self.pod_writes.applied_to(cluster.with_state(state), now)
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn work_counters(&self) -> WorkCounters {
        self.counters
    }

    pub fn set_polled_groups(&mut self, mut groups: Option<NodeGroups>) {
        // No reader needs the id of an instance that has a node, and there can be thousands of such instances.
        let instances =
            groups.iter_mut().flat_map(|groups| &mut groups.usable).flat_map(|group| &mut group.instances);
        instances
            .filter(|instance| instance.node.is_some())
            .for_each(|instance| instance.id = Name::default());
        self.state.polled_groups = groups.map(Arc::new);
    }

    /// Records which removal steps are saved. After a failed write, no step counts as saved.
    pub fn record_save(&mut self, outcome: Result<&State, Name>) {
        let removals = outcome.iter().flat_map(|state| &state.removals.under_way);
        self.saved_removal_steps = removals.map(|(node, removal)| (node.clone(), removal.step)).collect();
        self.saved_orders =
            outcome.as_ref().ok().and_then(|state| state.removals.consolidation.as_ref()?.target.ordered_at);
        self.save_failure = outcome.err();
    }

    fn add_nodes(
        &mut self,
        Inputs { cluster, settings, facts, now }: Inputs,
        listing: &GroupListing,
    ) -> Plan {
        if !settings.nodes.has_provider() {
            (self.last_scale_up, self.replacement_fits) = Default::default();
            self.counters.scale_ups_planned += 1;
            return Plan::default();
        }
        self.expire_group_writes(listing, settings, now);
        let groups = self.group_writes.applied_to(listing);
        let mut plan = scale_up::plan(&self.cluster_with_own_writes(cluster, now), settings, &groups, now);
        let resizes = GroupResize::for_scale_up(&plan, &groups, now);
        if !resizes.is_empty() && !facts.are_watches_checked {
            return Plan { missing_facts: MissingFacts::WATCHES, ..Plan::default() };
        }
        plan.notices.append(&mut self.group_writes.notices);
        self.state.groups.clone_from(&plan.records);
        self.state.addable_nodes.clone_from(&plan.addable_nodes);
        self.state.provisionings.clone_from(&plan.provisionings);
        if settings.nodes.scale_down.enabled {
            let last_added = &mut self.state.removals.cool_downs.last_added;
            *last_added = plan.last_added.map(|added| added.min(now)).max(*last_added);
        }
        self.last_scale_up = ScaleUpSummary::of(&plan);
        self.set_replacement_fits(std::mem::take(&mut plan.replacement_fits));
        self.counters.scale_ups_planned += 1;
        let node_effects =
            UnsavedEffects { effects: NodeEffects { resizes, ..NodeEffects::default() }, orders: Vec::new() };
        Plan { scale_up: Some(plan), node_effects, ..Plan::default() }
    }

    fn update_pods(&mut self, inputs: Inputs, scope: PodScope) -> Plan {
        let Inputs { settings, facts, now, .. } = inputs;
        self.reconcile_earlier_effects(inputs);
        self.advance_replacements(inputs);
        self.advance_shrinks(inputs, scope);
        let surge_effects = self.advance_surges(inputs);
        let (cluster, allowance) = (
            self.cluster_with_own_writes(inputs.cluster, inputs.now),
            self.rate_limits.allowance(settings, now),
        );
        let context = PlanContext::new(Inputs { cluster: &cluster, ..inputs }, allowance);
        let replacement_fits = self.replacement_fits.clone();
        let new_approvals = || Approvals::new(&context, &replacement_fits);
        let mut approvals = LazyApprovals::new(&new_approvals);
        // Drains get the disruption budgets first, because a node costs money while its drain waits.
        let drains = scale_down::choose_evictions(&context, &mut approvals, &self.inherited_removals);
        let pods =
            resize::plan(&context, &mut approvals, scope, &drains.evictions, self.save_failure.as_ref());
        drop(approvals);
        let missing_facts = MissingFacts::before_changing_pods(
            facts,
            settings,
            &cluster,
            &pods,
            &drains.evictions,
            &surge_effects,
        );
        if !missing_facts.is_empty() {
            return Plan { missing_facts, pods, ..Plan::default() };
        }
        if let PodScope::AllPods = scope {
            self.begin_and_end_replacements(&context, &pods);
        }
        self.record_drain_waits(drains.waits, now);
        let pod_effects = match settings.dry_run {
            // These can only be undos.
            true => PodEffects::new(&context, surge_effects, Vec::new(), Vec::new(), Vec::new()),
            false => {
                self.begin_and_end_shrinks(&cluster, settings, &pods, now);
                let to_wake = self.pods_to_wake(&cluster, settings, now);
                let updates = pods.iter().filter_map(|verdict @ PodVerdict { pod, vpa, decision, .. }| {
                    let action = decision
                        .as_ref()
                        .ok()
                        .filter(|action| !self.awaits_stored_shrink(&cluster, settings, verdict, action))?;
                    Some(Update { pod: pod.clone(), vpa: vpa.clone(), action: action.clone() })
                });
                PodEffects::new(&context, surge_effects, drains.evictions, updates.collect(), to_wake)
            }
        };
        Plan {
            pods,
            pod_effects,
            shrink_notices: std::mem::take(&mut self.shrink_notices),
            ..Plan::default()
        }
    }

    fn remove_nodes(&mut self, inputs: Inputs, listing: &GroupListing, review: &NodeReview) -> Plan {
        let (cluster, groups) =
            (self.cluster_with_own_writes(inputs.cluster, inputs.now), self.group_writes.applied_to(listing));
        let context = PlanContext::new(Inputs { cluster: &cluster, ..inputs }, RateLimits::UNLIMITED);
        let scale_down::Plan {
            removals,
            verdicts,
            ended_early,
            effects,
            orders,
            begun,
            consolidation_notices,
            has_ended_consolidation,
        } = scale_down::plan(&context, self, &groups, review);
        let acts =
            begun > 0 || !orders.is_empty() || !effects.resizes.is_empty() || !effects.last_pods.is_empty();
        if acts && !inputs.facts.are_watches_checked {
            return Plan { missing_facts: MissingFacts::WATCHES, ..Plan::default() };
        }
        self.last_pods_evicted
            .retain(|node, step| removals.under_way.get(node).is_some_and(|it| it.step == *step));
        self.drain_waits.retain(|node, _| removals.under_way.contains_key(node));
        self.inherited_removals.retain(|node| removals.under_way.contains_key(node));
        self.state.removals = removals;
        self.counters.removals_begun += begun;
        review.search_log.iter().for_each(|log| self.search_log.clone_from(log));
        self.search_log.last.take_if(|_| has_ended_consolidation);
        let node_effects = UnsavedEffects { effects, orders };
        Plan { nodes: verdicts, ended_early, consolidation_notices, node_effects, ..Plan::default() }
    }
}
