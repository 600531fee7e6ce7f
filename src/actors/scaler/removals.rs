//! The scale-down loop. It reviews which nodes are needed, and makes the API and provider calls that remove the others.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Scaler, calls::Resized, marks};
use crate::{
    actors::{CountsByReason, LeaderContext, decide, eviction::evict, record_pass},
    config::Settings,
    model::{Mark, Node, Pod, ResizeError},
    plan::{
        GroupResizeOutcome, NodeEffects, Plan,
        scale_down::{ConsolidationNotice, KeepReason, NodeDecision, NodeVerdict, RemovalStatus},
    },
    state::RemovalCause,
};

struct RemovalLoop {
    context: LeaderContext,
    scaler: Arc<Scaler>,
    counts_by_reason: CountsByReason,
    /// Whether work is left, so that the next pass should run soon and not wait for a scale-up pass.
    is_busy: bool,
    /// How long the last review took.
    review_time: Duration,
}

/// A pass follows each scale-up pass, whose findings it needs. While a removal has steps left, a pass also runs every
/// two seconds.
pub async fn remove_nodes(context: LeaderContext, scaler: Arc<Scaler>) {
    let (planner, counts_by_reason) =
        (scaler.planner.clone(), CountsByReason::new("plimsoll_scale_down_nodes"));
    let mut removals = RemovalLoop {
        context: context.clone(),
        scaler,
        counts_by_reason,
        is_busy: false,
        review_time: Duration::ZERO,
    };
    let (mut seen, mut began) = (0, Instant::now());
    loop {
        context.heartbeat.mark_idle();
        let due = async {
            tokio::select! {
                () = planner.until(|counters| counters.scale_ups_planned > seen) => {}
                () = sleep(BUSY_PAUSE), if removals.is_busy => {}
            }
            // Reviews take at most a third of the time while a node is being removed, and otherwise a twentieth.
            let pause = removals.review_time * if removals.is_busy { 3 } else { 20 };
            sleep_until(began + if pause > NEGLIGIBLE_PAUSE { pause } else { Duration::ZERO }).await;
        };
        let settings = context.stopping.run_until_cancelled(due).await.and_then(|()| context.settings());
        let Some(settings) = settings else { return };
        context.heartbeat.mark_busy();
        (seen, began) = (planner.work_counters().scale_ups_planned, Instant::now());
        removals.is_busy = removals.pass(&settings).await.unwrap_or(true);
        record_pass("scale-down", began.elapsed());
    }
}

impl RemovalLoop {
    /// Returns whether work is left that should not wait a whole interval, or `None` if no plan could be made.
    async fn pass(&mut self, settings: &Settings) -> Option<bool> {
        let (context, scaler) = (&self.context.clone(), self.scaler.clone());
        if !scaler
            .planner
            .with(|planner| planner.has_nodes_to_review(&context.store.snapshot(), settings))
            .await
        {
            self.report(&Plan::default(), 0);
            context.decisions.record(|decided| decided.nodes = Arc::default());
            return Some(false);
        }
        let review = {
            let inventory = scaler.provider_set.list(context, &settings.nodes).await?;
            let reviewer = scaler
                .planner
                .with(|planner| planner.reviewer(&inventory.cluster, &inventory.listing, Timestamp::now()));
            let (reviewer, began) = (reviewer.await, Instant::now());
            let review = decide("scale-down", || reviewer.review(settings));
            self.review_time = began.elapsed();
            review
        };
        let (inventory, mut plan) = scaler.plan(context, settings, Some(&review)).await?;
        scaler.planner.save(context).await;
        let effects = std::mem::take(&mut plan.node_effects);
        let (NodeEffects { marks, last_pods, resizes }, unneeded) = scaler
            .planner
            .with(|planner| (planner.effects_safe_to_run(effects), planner.state().removals.unneeded.len()))
            .await;
        self.report(&plan, unneeded);
        let verdicts = Arc::new(plan.nodes);
        context.decisions.record(|decided| decided.nodes = verdicts.clone());

        let mut must_retry = false;
        for (node, mark) in marks.into_iter().filter(|_| context.settings_are_current(settings)) {
            // A soft taint can wait for the next pass, and is not worth an early review.
            let is_urgent = [mark, node.mark()].contains(&Some(Mark::Leaving));
            must_retry |= !self.mark(&verdicts[&node.name], mark).await && is_urgent;
        }
        stream::iter(last_pods)
            .for_each_concurrent(CONCURRENT_EVICTIONS, |pod| evict_last_pod(context, settings, pod))
            .await;
        for resized in scaler.resize(context, settings, &inventory, resizes).await {
            for node in &resized.resize.nodes {
                self.report_deletion(node, &resized).await;
            }
        }
        scaler.planner.save(context).await;
        Some(must_retry || scaler.planner.with(|planner| planner.state().removals.has_steps_left()).await)
    }

    /// Sets or clears the node's scale-down mark. Returns false if the call should be retried, and true otherwise, even
    /// after a refusal. The events use cluster-autoscaler's words.
    async fn mark(&self, NodeVerdict { node, decision, .. }: &NodeVerdict, mark: Option<Mark>) -> bool {
        let (node, events) = (&**node, &self.context.events);
        let [was_leaving, is_leaving] = [node.mark(), mark].map(|mark| mark == Some(Mark::Leaving));
        match marks::set(&self.context.client, node, mark).await {
            Ok(true) if is_leaving && !was_leaving => {
                tracing::info!(node = %node.name, "removing: {decision}");
                events.normal_always(
                    node,
                    "ScaleDown",
                    format!("marked the node as toBeDeleted/unschedulable: {decision}"),
                );
            }
            Ok(true) if was_leaving && !is_leaving => {
                let message = format!("removed {} taint from node {}", Mark::Leaving.taint_key(), node.name);
                events.normal_always(node, "ClusterAutoscalerCleanup", message);
            }
            Ok(_) => {}
            Err(error) if error.is(404) || error.is(409) || error.is_transient() => return false,
            Err(error) => {
                let message = error.to_string();
                match self
                    .scaler
                    .planner
                    .with(|planner| planner.record_refused_mark(node, &message, Timestamp::now()))
                    .await
                {
                    Some(failure) => self.report_undone_removal(node, &KeepReason::Failed(failure)),
                    None => events.warning(
                        node,
                        "ScaleDownFailed",
                        format!("cannot change the node's taints: {error}"),
                    ),
                }
            }
        }
        true
    }

    async fn report_deletion(&self, node: &Node, Resized { resize, error, outcome }: &Resized) {
        let events = &self.context.events;
        match (outcome, error) {
            (GroupResizeOutcome::RemovalFailed(failure), _) => {
                self.report_undone_removal(node, &KeepReason::Failed(failure.clone()))
            }
            (_, Some(ResizeError::Transient(cause))) => {
                let message =
                    format!("the provider failed to remove the node, and plimsoll will retry: {cause}");
                events.warning(node, "ScaleDownFailed", message);
            }
            (_, Some(_)) => {}
            (_, None) => {
                let (name, group) = (&node.name, &resize.group.id);
                let cause = self
                    .scaler
                    .planner
                    .with(|planner| Some(planner.state().removals.under_way.get(name)?.target.cause));
                let Some(cause) = cause.await else { return };
                tracing::info!(node = %name, %group, cause = cause.label(), "removed");
                events.normal_always(node, "ScaleDown", format!("node removed from group {group}"));
                let (reason, message) = match cause {
                    RemovalCause::Empty | RemovalCause::TakenBack => {
                        ("ScaleDownEmpty", format!("Scale-down: empty node {name} removed"))
                    }
                    _ => ("ScaleDown", format!("Scale-down: node {name} removed with drain")),
                };
                self.scaler
                    .status_config_map
                    .borrow()
                    .clone()
                    .map(|subject| events.normal_always(subject, reason, message));
                metrics::counter!("plimsoll_nodes_removed_total", "group" => group.to_string(), "reason" => cause.label()).increment(1);
                metrics::counter!("cluster_autoscaler_scaled_down_nodes_total", "reason" => cause.upstream_label())
                    .increment(1);
            }
        }
    }

    fn report(&mut self, Plan { nodes, ended_early, consolidation_notices, .. }: &Plan, unneeded: usize) {
        let LeaderContext { context, gauges, .. } = &self.context;
        let reviewed = nodes
            .values()
            .filter(|verdict| verdict.decision != NodeDecision::Stays(KeepReason::ScaleDownOff));
        self.counts_by_reason.publish(gauges, reviewed.map(|verdict| verdict.decision.label()));
        gauges.set("cluster_autoscaler_unneeded_nodes_count", unneeded as f64);
        for verdict @ NodeVerdict { node, decision, .. } in nodes.values() {
            match decision {
                NodeDecision::Goes(RemovalStatus::Overdue(_)) => context.events.warning(
                    &**node,
                    "ScaleDownFailed",
                    format!("Node removal is overdue: {decision}"),
                ),
                _ if verdict.is_held_by_dry_run() => {
                    context.events.normal(&**node, "DryRunScaleDown", format!("Node stays: {decision}."))
                }
                _ => {}
            }
        }
        ended_early.iter().for_each(|(node, reason)| self.report_undone_removal(node, reason));
        consolidation_notices.iter().for_each(|notice| self.report_consolidation(notice));
    }

    fn report_consolidation(&self, notice: &ConsolidationNotice) {
        let ((reason, result), events) = (notice.labels(), &self.context.events);
        tracing::info!("{notice}");
        metrics::counter!("plimsoll_consolidations_total", "result" => result).increment(1);
        match (self.scaler.status_config_map.borrow().clone(), notice) {
            (Some(subject), ConsolidationNotice::Abandoned(..)) => events.warning(subject, reason, notice),
            (Some(subject), _) => _ = events.normal_always(subject, reason, notice.to_string()),
            (None, _) => {}
        }
    }

    fn report_undone_removal(&self, node: &Node, reason: &KeepReason) {
        let (events, message) = (&self.context.events, format!("Node stays: {reason}"));
        tracing::warn!(node = %node.name, "{reason}");
        let result = if let KeepReason::Failed(_) = reason {
            events.warning(node, "ScaleDownFailed", message);
            "failed"
        } else {
            events.normal_always(node, "ScaleDownUndone", message);
            "unwanted"
        };
        metrics::counter!("plimsoll_removals_undone_total", "reason" => result).increment(1);
    }
}

/// Lets a pod that is not drained, such as a DaemonSet's pod, shut down gracefully before its node is deleted.
async fn evict_last_pod(context: &LeaderContext, settings: &Settings, pod: Arc<Pod>) {
    if context.settings_are_current(settings)
        && let Err(error) =
            evict(&context.client, &pod, Some(settings.nodes.scale_down.max_grace_period)).await
    {
        tracing::info!(pod = %pod.key, %error, "cannot evict a pod before its node is deleted");
    }
}

const BUSY_PAUSE: Duration = Duration::from_secs(2);
const NEGLIGIBLE_PAUSE: Duration = Duration::from_millis(500);
const CONCURRENT_EVICTIONS: usize = 8;
