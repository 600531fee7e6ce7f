//! The one planner. It owns all work in flight, and decides every change to pods, nodes and groups.
//!
//! [`Planner::step`] does one [`Task`], and returns the effects for an actor to carry out. The actor reports
//! each outcome back (`pod_effects`, `node_effects`). `scale_up`, `resize` and `scale_down` propose what to do.
//! Work that takes several steps is a stored `Operation`: a `replacement` or a `scale_down::removal`.

mod context;
mod facts;
mod node_effects;
mod operation;
mod pod_effects;
mod rate_limit;
mod replacement;
pub mod resize;
pub mod scale_down;
pub mod scale_up;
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
    pod_effects::PodWrites,
    rate_limit::RateLimits,
    resize::{Disruptions, LazyDisruptions, PodVerdict},
    scale_down::{DrainWait, KeepReason, NodeReview, NodeVerdict, Reviewer, ScaleUpSummary},
    scale_up::ReplacementFit,
};
pub use self::{
    facts::{Checks, Facts, WebhookProbe},
    node_effects::{GroupListing, GroupResize, NodeEffects, ResizeOutcome, UnsavedEffects},
    pod_effects::{Outcome, PodEffect, PodEffects, Update},
};
use crate::{
    cluster::Cluster,
    config::Settings,
    model::{Key, Name, Node, NodeGroups},
    state::{Omission, PauseReason, Removals, State, Step},
};

pub struct Planner {
    /// The original. The ConfigMap is a copy, which the planner reads only when it starts.
    state: State,
    /// A removal that began earlier was another leader's.
    leading_since: Timestamp,
    /// By node, the step that the ConfigMap has for its removal.
    saved_removals: BTreeMap<Name, Step>,
    save_failure: Option<Name>,
    pod_writes: PodWrites,
    group_writes: GroupWrites,
    rate_limits: RateLimits,
    /// What the last scale-up found.
    last_scale_up: ScaleUpSummary,
    /// By VPA, what the last scale-up found for its replacement.
    replacement_fits: BTreeMap<Key, ReplacementFit>,
    /// By node, what held up its drain when pods were last looked at.
    drain_waits: BTreeMap<Name, DrainWait>,
    /// By namespace, when a pod last gave growth back to a quota.
    last_give_backs: BTreeMap<Name, Timestamp>,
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
    /// Find nodes for the pending pods, and then for the replacements that wait for one.
    AddNodes(&'a GroupListing),
    /// Evict for the drains that are under way, and then resize or evict the pods in this scope.
    UpdatePods(PodScope<'a>),
    /// Take each removal to its next step, and begin new ones.
    RemoveNodes(&'a GroupListing, &'a NodeReview),
}

#[derive(Clone, Copy)]
pub enum PodScope<'a> {
    AllPods,
    /// The crashing pods of these VPAs, which do not wait for the next look at all pods.
    Rescues(&'a BTreeSet<Key>),
}

/// Each task fills its own fields.
#[derive(Default)]
pub struct Plan {
    /// Unless this is empty, the step has begun nothing. Add the answers to the facts, and step again.
    pub checks: Checks,
    /// `None` without a provider.
    pub scale_up: Option<scale_up::Plan>,
    pub pods: Vec<PodVerdict>,
    pub nodes: BTreeMap<Name, NodeVerdict>,
    /// The removals that have ended with the node still there, and why.
    pub undone: Vec<(Arc<Node>, KeepReason)>,
    pub pod_effects: PodEffects,
    pub node_effects: UnsavedEffects,
}

/// Counts that rise when one task leaves work for another.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct WorkCounters {
    pub replacements_begun: u64,
    pub replacement_fits_changed: u64,
    pub scale_ups_planned: u64,
    pub removals_begun: u64,
}

impl Planner {
    /// Starts from what the ConfigMap holds.
    pub fn new(cluster: &Cluster, leading_since: Timestamp) -> Self {
        Self {
            state: cluster.state().clone(),
            leading_since,
            saved_removals: BTreeMap::new(),
            save_failure: None,
            pod_writes: PodWrites::default(),
            group_writes: GroupWrites::default(),
            rate_limits: RateLimits::default(),
            last_scale_up: ScaleUpSummary::default(),
            replacement_fits: BTreeMap::new(),
            drain_waits: BTreeMap::new(),
            last_give_backs: BTreeMap::new(),
            counters: WorkCounters::default(),
        }
    }

    pub fn step(&mut self, inputs: Inputs, task: Task) -> Plan {
        match task {
            Task::AddNodes(listing) => self.add_nodes(inputs, listing),
            Task::UpdatePods(scope) => self.update_pods(inputs, scope),
            Task::RemoveNodes(listing, review) => self.remove_nodes(inputs, listing, review),
        }
    }

    /// Also while scale-down is off, until its records and marks are gone.
    pub fn has_nodes_to_review(&self, cluster: &Cluster, settings: &Settings) -> bool {
        let Removals { under_way, unneeded, failures, .. } = &self.state.removals;
        settings.nodes.scale_down.enabled
            || !(under_way.is_empty() && unneeded.is_empty() && failures.is_empty())
            || cluster.nodes().any(|node| node.mark().is_some())
    }

    /// What a review of nodes starts from. The review is slow, and so runs without the planner.
    pub fn reviewer(&self, cluster: &Cluster, listing: &GroupListing, now: Timestamp) -> Reviewer {
        let groups = self.group_writes.applied_to(listing);
        Reviewer {
            cluster: self.view(cluster, now),
            groups,
            starting: self.last_scale_up.starting.clone(),
            now,
        }
    }

    /// The cluster as it will be once the cache shows the planner's state and its writes to pods.
    pub fn view(&self, cluster: &Cluster, now: Timestamp) -> Cluster {
        // A replacement is sized by the webhook, and so by what the ConfigMap holds.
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

    pub fn news(&self) -> WorkCounters {
        self.counters
    }

    pub fn set_polled_groups(&mut self, mut groups: Option<NodeGroups>) {
        // Readers decide nothing by the id of a machine that has a node, and there are thousands of those.
        let instances =
            groups.iter_mut().flat_map(|groups| &mut groups.usable).flat_map(|group| &mut group.instances);
        instances
            .filter(|instance| instance.node.is_some())
            .for_each(|instance| instance.id = Name::default());
        self.state.polled_groups = groups.map(Arc::new);
    }

    /// With the state that the ConfigMap now holds, or else why it could not be written.
    pub fn record_save(&mut self, outcome: Result<&State, Name>) {
        let removals = outcome.iter().flat_map(|state| &state.removals.under_way);
        self.saved_removals = removals.map(|(node, removal)| (node.clone(), removal.step)).collect();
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
        let mut plan = scale_up::plan(&self.view(cluster, now), settings, &groups, now);
        let resizes = GroupResize::for_scale_up(&plan, &groups, now);
        if !resizes.is_empty() && !facts.are_watches_checked {
            return Plan { checks: Checks::WATCHES, ..Plan::default() };
        }
        plan.notices.append(&mut self.group_writes.notices);
        self.state.groups.clone_from(&plan.records);
        self.state.addable_nodes.clone_from(&plan.addable_nodes);
        let orders_nodes = plan.stand_by.is_none() && !plan.scale_ups.is_empty();
        if settings.nodes.scale_down.enabled && (plan.health.is_growing || orders_nodes) {
            self.state.removals.cool_downs.last_added = Some(now);
        }
        self.last_scale_up = ScaleUpSummary::of(&plan);
        self.set_replacement_fits(std::mem::take(&mut plan.replacement_fits));
        self.counters.scale_ups_planned += 1;
        let node_effects = UnsavedEffects(NodeEffects { resizes, ..NodeEffects::default() });
        Plan { scale_up: Some(plan), node_effects, ..Plan::default() }
    }

    fn update_pods(&mut self, inputs: Inputs, scope: PodScope) -> Plan {
        let Inputs { settings, facts, now, .. } = inputs;
        self.learn(inputs);
        self.advance_replacements(inputs);
        let (cluster, allowance) =
            (self.view(inputs.cluster, inputs.now), self.rate_limits.allowance(settings, now));
        let context = PlanContext::new(Inputs { cluster: &cluster, ..inputs }, allowance);
        let new_disruptions = || Disruptions::new(&context, &self.replacement_fits);
        let mut disruptions = LazyDisruptions::new(&new_disruptions);
        // Drains go first, because their nodes are paid for while they wait.
        let drains = scale_down::drain(&context, &mut disruptions, self.leading_since);
        let pods = resize::plan(&context, &mut disruptions, scope, &drains.evictions);
        drop(disruptions);
        let checks = Checks::before_changing_pods(facts, settings, &cluster, &pods, &drains.evictions);
        if !checks.is_empty() {
            return Plan { checks, pods, ..Plan::default() };
        }
        if let PodScope::AllPods = scope {
            self.update_replacements(&pods, now);
        }
        self.drain_waits = drains.waits;
        let pod_effects = match settings.dry_run {
            true => PodEffects::default(),
            false => {
                let to_wake = self.pods_to_wake(&cluster, settings, now);
                PodEffects::new(&cluster, drains.evictions, &pods, to_wake, now)
            }
        };
        Plan { pods, pod_effects, ..Plan::default() }
    }

    fn remove_nodes(&mut self, inputs: Inputs, listing: &GroupListing, review: &NodeReview) -> Plan {
        let (cluster, groups) =
            (self.view(inputs.cluster, inputs.now), self.group_writes.applied_to(listing));
        let context = PlanContext::new(Inputs { cluster: &cluster, ..inputs }, RateLimits::UNLIMITED);
        let scale_down::Plan { removals, verdicts, undone, effects, begun } =
            scale_down::plan(&context, self, &groups, review);
        let acts = begun > 0 || !effects.resizes.is_empty() || !effects.last_pods.is_empty();
        if acts && !inputs.facts.are_watches_checked {
            return Plan { checks: Checks::WATCHES, ..Plan::default() };
        }
        self.state.removals = removals;
        self.counters.removals_begun += begun;
        Plan { nodes: verdicts, undone, node_effects: UnsavedEffects(effects), ..Plan::default() }
    }
}
