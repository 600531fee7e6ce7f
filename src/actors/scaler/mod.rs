//! Carries out the planner's changes to nodes and node groups. Scale-up and scale-down run in separate loops, so that a
//! slow scale-down review never delays a pending pod.

mod answers;
mod calls;
mod costs;
mod gauges;
pub mod marks;
mod poller;
mod provider_set;
mod removals;
mod spare_room;
mod status;

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::{Mutex, watch},
    task::block_in_place,
    time::{Instant, sleep, timeout},
};

pub use self::removals::remove_nodes;
use self::{
    answers::Answers,
    costs::Costs,
    provider_set::{Inventory, ProviderSet},
    status::Status,
};
use super::{LeaderContext, events::InvolvedObject, planner::SharedPlanner, record_pass};
use crate::{
    cluster::{Kind, StandBy},
    config::Settings,
    plan::{Facts, GroupResizeOutcome, NodeEffects, Plan, Task, scale_down::NodeReview},
    providers::Clients,
};

/// The state that the scale-up and scale-down loops share.
pub struct Scaler {
    planner: SharedPlanner,
    provider_set: ProviderSet,
    /// Held while groups are resized, because not every provider can make a write conditional.
    resize_lock: Mutex<()>,
    /// cluster-autoscaler's status ConfigMap, once it has been written. Events about groups are put on it.
    status_config_map: watch::Sender<Option<InvolvedObject>>,
}

impl Scaler {
    pub fn new(planner: SharedPlanner, clients: Clients) -> Arc<Self> {
        let (resize_lock, status_config_map) = Default::default();
        Arc::new(Self { planner, provider_set: ProviderSet::new(clients), resize_lock, status_config_map })
    }

    /// Lists the node groups and runs one planning step: scale-down if `review` is given, and otherwise scale-up.
    /// Returns `None` if a watch may be out of date or the settings have changed.
    async fn plan(
        &self,
        context: &LeaderContext,
        settings: &Settings,
        review: Option<&NodeReview>,
    ) -> Option<(Inventory, Plan)> {
        let mut facts = Facts::unchecked();
        while context.settings_are_current(settings) {
            let inventory = self.provider_set.list(context, &settings.nodes).await?;
            let (label, task) = match review {
                Some(review) => ("scale-down_step", Task::RemoveNodes(&inventory.listing, review)),
                None => ("scaler", Task::AddNodes(&inventory.listing)),
            };
            let plan = self.planner.step(label, &inventory.cluster, settings, &facts, task).await;
            if plan.missing_facts.is_empty() {
                return Some((inventory, plan));
            }
            // The watches of node groups need no check, because each resize checks that its group's target is unchanged.
            let checked =
                context.store.reconnect_silent_watches(&[Kind::Pod, Kind::Node, Kind::ConfigMap]).await;
            checked.inspect_err(|state| tracing::warn!(cause = %state, "resizing no group")).ok()?;
            facts.are_watches_checked = true;
        }
        None
    }
}

struct ScaleUpLoop {
    context: LeaderContext,
    scaler: Arc<Scaler>,
    /// The cache's count of capacity changes at the start of the last pass.
    changes_seen: u64,
    /// The planner's count of replacements begun, at the start of the last pass.
    replacements_seen: u64,
    retries_soon: bool,
    answers: Answers,
    costs: Costs,
    status: Status,
    saw_cluster_autoscaler: bool,
}

/// Runs the scale-up loop.
pub async fn add_nodes(context: LeaderContext, scaler: Arc<Scaler>) {
    let mut scale_ups = ScaleUpLoop {
        context: context.clone(),
        status: Status::new(scaler.status_config_map.clone()),
        scaler,
        changes_seen: 0,
        replacements_seen: 0,
        retries_soon: false,
        answers: Answers::default(),
        costs: Costs::default(),
        saw_cluster_autoscaler: false,
    };
    let mut last = None;
    while context.next_pass(last, |settings| settings.nodes.interval, scale_ups.wake()).await.is_some() {
        let _ = timeout(MAX_BATCH_WAIT, scale_ups.until_changes_stop()).await;
        let Some(settings) = context.settings() else { continue };
        let began = *last.insert(Instant::now());
        scale_ups.pass(&settings).await;
        record_pass("scaler", began.elapsed());
    }
}

impl ScaleUpLoop {
    async fn wake(&self) {
        let mut edits = self.context.settings.subscribe();
        tokio::select! {
            () = sleep(DEBOUNCE), if self.retries_soon => {}
            () = self.changes_since(self.changes_seen) => {}
            () = self.scaler.planner.until(|counters| counters.replacements_begun > self.replacements_seen) => {}
            () = self.scaler.provider_set.groups_changed.notified() => {}
            _ = edits.changed() => {}
        }
    }

    /// Waits for a burst of changes to end. Pods become unschedulable one at a time, and pack better when they are
    /// planned together.
    async fn until_changes_stop(&self) {
        let mut seen = self.changes_seen;
        while let latest = self.context.store.snapshot().capacity_changes()
            && latest > seen
        {
            seen = latest;
            let _ = timeout(DEBOUNCE, self.changes_since(seen)).await;
        }
    }

    async fn changes_since(&self, seen: u64) {
        self.context.store.when(|cluster| cluster.capacity_changes() > seen).await;
    }

    async fn pass(&mut self, settings: &Settings) {
        self.report_cluster_autoscaler(settings);
        let Self { context, scaler, answers, costs, status, .. } = self;
        self.changes_seen = context.store.snapshot().capacity_changes();
        self.replacements_seen = scaler.planner.work_counters().replacements_begun;
        let planned = scaler.plan(context, settings, None).await;
        self.retries_soon = planned.is_none() && settings.nodes.has_provider();
        let Some((mut inventory, Plan { scale_up, node_effects, .. })) = planned else { return };
        // Without a provider, pending pods are left to another autoscaler.
        let scale_up = scale_up.map(Arc::new);
        context.decisions.record(|decided| {
            (decided.growth, decided.growth_at) = (scale_up.clone(), Some(Timestamp::now()))
        });
        let Some(plan) = scale_up else {
            answers.report(context, &[], &BTreeMap::new());
            costs.publish(context, settings, &inventory, &[]);
            return gauges::measure(&context.gauges, None);
        };
        let (NodeEffects { resizes, .. }, is_removing) = {
            let released = scaler.planner.with(|planner| {
                planner.set_polled_groups(inventory.polled.take());
                (planner.effects_safe_to_run(node_effects), planner.state().removals.has_steps_left())
            });
            released.await
        };
        let is_idle = !plan.health.is_growing && !is_removing && resizes.is_empty();
        scaler.provider_set.set_poll_interval(&settings.nodes, is_idle).await;
        let resized = scaler.resize(context, settings, &inventory, resizes).await.into_iter();
        let outcomes: BTreeMap<_, _> =
            resized.map(|resized| (resized.resize.group.id, resized.outcome)).collect();
        self.retries_soon = outcomes.values().any(|outcome| *outcome == GroupResizeOutcome::PlanAgain);
        scaler.planner.save(context).await;
        block_in_place(|| answers.report(context, &plan.answers, &outcomes));
        spare_room::write_statuses(context, &plan).await;
        status.publish(context, settings, &plan, &outcomes).await;
        costs.publish(context, settings, &inventory, &plan.offers);
    }

    fn report_cluster_autoscaler(&mut self, settings: &Settings) {
        let evidence = self.context.store.snapshot().cluster_autoscaler(settings, Timestamp::now());
        self.context.gauges.set("plimsoll_cluster_autoscaler_active", evidence.is_some());
        match (mem::replace(&mut self.saw_cluster_autoscaler, evidence.is_some()), evidence) {
            (false, Some(evidence)) => {
                tracing::warn!(
                    "{}, so plimsoll adds and removes no node",
                    StandBy::ClusterAutoscaler(evidence)
                )
            }
            (true, None) => tracing::info!("no longer standing by for cluster-autoscaler"),
            _ => {}
        }
    }
}

const DEBOUNCE: Duration = Duration::from_millis(500);
const MAX_BATCH_WAIT: Duration = Duration::from_millis(1800);
