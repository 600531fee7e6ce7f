//! Carries out scale-down: marks nodes, has their machines removed, and undoes what is no longer wanted.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Pass, Scaler, fleet::Inventory, marks};
use crate::{
    actors::{Census, decide, eviction::evict},
    cluster::{Cluster, Kind, StandBy},
    config::Settings,
    model::{Mark, Node},
    plan::{
        resize::Facts,
        scale_down::{self, Delay, KeepReason, NodeDecision, NodeVerdict, Review, Step},
        scale_up,
    },
    providers::ResizeError,
    state::{RemovalCause, Removals, State},
};

pub struct Reviews {
    leading_since: Timestamp,
    /// A review of a large cluster is dear, and is made no sooner than this.
    next: Instant,
    census: Census,
}

impl Default for Reviews {
    fn default() -> Self {
        Self {
            leading_since: Timestamp::now(),
            next: Instant::now(),
            census: Census::new("plimsoll_scale_down_nodes"),
        }
    }
}

impl Scaler {
    /// Also while scale-down is off, to take off the marks that it has left.
    pub(super) async fn shrink(
        &mut self,
        settings: &Settings,
        inventory: &Inventory,
        growth: &scale_up::Plan,
    ) -> Pass {
        let (context, began) = (self.context.clone(), Instant::now());
        let state = self.state.get_or_insert_with(|| context.store.snapshot().state().clone()).clone();
        if began < self.reviews.next {
            return if state.removals.is_busy() { Pass::Busy } else { Pass::Done };
        }
        let cluster = context.store.snapshot().with_state(state.clone());
        let facts = Facts { leading_since: self.reviews.leading_since, ..Facts::default() };
        let mut review = decide("scale-down", || {
            scale_down::review((&cluster, &inventory.groups, growth), settings, &facts, Timestamp::now())
        });
        let pause = began.elapsed() * if review.removals.is_busy() { 3 } else { 20 };
        let begins = |it: &NodeVerdict| matches!(it.fate, NodeDecision::Goes(Step::Begins { .. }));
        if !(review.deletions.is_empty() && review.last_pods.is_empty())
            || review.verdicts.values().any(begins)
        {
            let kinds = [Kind::Pod, Kind::Node, Kind::ConfigMap];
            if context.store.rule_out_a_hang(&kinds).await != Ok(false) || !context.still_has(settings) {
                return Pass::RetrySoon;
            }
        }
        self.reviews.next = began + if pause > NEGLIGIBLE { pause } else { Duration::ZERO };
        self.report(&review);

        // Save each removal to the ConfigMap before tainting or deleting, so that a new leader can finish or undo it.
        let is_recorded = self.remember(State { removals: review.removals.clone(), ..state.clone() }).await;
        review.marks.retain(|(_, mark)| is_recorded || *mark != Some(Mark::Leaving));
        let is_marked = self.mark(&mut review).await;
        if is_recorded {
            let mut evictions = Vec::new();
            for pod in &review.last_pods {
                evictions.push(evict(&context.client, pod, Some(settings.nodes.scale_down.max_grace_period)));
            }
            let results: Vec<_> = stream::iter(evictions).buffered(CONCURRENT_EVICTIONS).collect().await;
            for (pod, error) in
                review.last_pods.iter().zip(results).filter_map(|(pod, it)| Some((pod, it.err()?)))
            {
                tracing::info!(pod = %pod.key, %error, "a pod could not be asked to stop before its node");
            }
            self.delete(&cluster, settings, inventory, &mut review).await;
        }
        let is_busy = review.removals.is_busy() || !is_marked;
        self.remember(State { removals: review.removals, ..state }).await;
        if is_busy { Pass::Busy } else { Pass::Done }
    }

    /// Returns whether none must be tried again soon.
    async fn mark(&self, Review { marks, removals, .. }: &mut Review) -> bool {
        let (events, mut is_done) = (&self.context.events, true);
        for (node, mark) in marks {
            match marks::set(&self.context.client, node, *mark).await {
                Ok(true) if node.mark() == Some(Mark::Leaving) && *mark != Some(Mark::Leaving) => {
                    let message = format!("removed {} taint from node {}", Mark::Leaving.taint(), node.name);
                    events.once(&**node, "ClusterAutoscalerCleanup", message);
                }
                Ok(_) => {}
                Err(error) if error.is(404) || error.is(409) || error.may_pass() => is_done = false,
                Err(error) if removals.draining().any(|(name, _)| *name == node.name) => {
                    self.fail(
                        removals,
                        node,
                        format!("failed to mark the node as toBeDeleted/unschedulable: {error}"),
                    );
                }
                Err(error) => events.warning(
                    &**node,
                    "ScaleDownFailed",
                    format!("cannot change the node's taints: {error}"),
                ),
            }
        }
        is_done
    }

    async fn delete(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        inventory: &Inventory,
        review: &mut Review,
    ) {
        let Review { deletions, removals, .. } = review;
        let changes =
            deletions.iter().map(|(group, it)| (group, it.to, std::slice::from_ref(&it.instance))).collect();
        for (group, _, result) in self.resizes.write((&self.context, cluster, inventory), changes).await {
            self.fleet.set_pace(&settings.nodes, false, true);
            let node = &deletions[&group.id].node;
            match &result {
                Ok(()) | Err(ResizeError::InDoubt(_)) => self.accept(removals, node, result.is_ok()),
                Err(ResizeError::Changed) => {}
                Err(ResizeError::Passing(words)) => {
                    let message =
                        format!("the provider failed to remove the node, and is asked again: {words}");
                    self.context.events.warning(&**node, "ScaleDownFailed", message);
                }
                Err(ResizeError::Refused(words)) => {
                    self.fail(removals, node, format!("group {} refused to remove it: {words}", group.id));
                }
            }
        }
    }

    fn accept(&self, removals: &mut Removals, node: &Node, is_certain: bool) {
        removals.accept(&node.name, Timestamp::now());
        let Some(removal) = removals.under_way.get(&node.name).filter(|_| is_certain) else { return };
        let (name, cause) = (&node.name, removal.cause.label());
        tracing::info!(node = %name, group = %removal.group, cause, "removed");
        self.context.events.once(node, "ScaleDown", format!("node removed from group {}", removal.group));
        match removal.cause {
            RemovalCause::Empty => self.status.note(
                &self.context,
                "ScaleDownEmpty",
                format!("Scale-down: empty node {name} removed"),
            ),
            _ => self.status.note(
                &self.context,
                "ScaleDown",
                format!("Scale-down: node {name} removed with drain"),
            ),
        }
        metrics::counter!("plimsoll_nodes_removed_total", "group" => removal.group.to_string(), "reason" => cause).increment(1);
        metrics::counter!("cluster_autoscaler_scaled_down_nodes_total", "reason" => cause).increment(1);
    }

    fn fail(&self, removals: &mut Removals, node: &Node, cause: String) {
        removals.fail(&node.name, cause, Timestamp::now());
        removals
            .failures
            .get(&node.name)
            .inspect(|it| self.report_undoing(node, &KeepReason::Failed((*it).clone())));
    }

    fn report(&mut self, Review { verdicts, undone, removals, .. }: &Review) {
        let context = &self.context;
        let judged = verdicts.values().filter(|it| it.fate != NodeDecision::Stays(KeepReason::Disabled));
        self.reviews.census.publish(&context.gauges, judged.map(|it| it.fate.label()));
        context.gauges.set("cluster_autoscaler_unneeded_nodes_count", removals.unneeded.len() as f64);
        for NodeVerdict { node, fate, .. } in verdicts.values() {
            match fate {
                NodeDecision::Goes(Step::Begins { .. }) => {
                    tracing::info!(node = %node.name, "removing: {fate}");
                    context.events.once(
                        &**node,
                        "ScaleDown",
                        format!("marked the node as toBeDeleted/unschedulable: {fate}"),
                    );
                }
                NodeDecision::Goes(Step::Overdue(_)) => {
                    context.events.warning(&**node, "ScaleDownFailed", format!("Node lingers: {fate}"))
                }
                NodeDecision::Waits(Delay::StandingBy(StandBy::DryRun)) => {
                    context.events.normal(&**node, "DryRunScaleDown", format!("Node stays: {fate}."))
                }
                _ => {}
            }
        }
        undone.iter().for_each(|(node, need)| self.report_undoing(node, need));
    }

    fn report_undoing(&self, node: &Node, need: &KeepReason) {
        let (events, message) = (&self.context.events, format!("Node stays: {need}"));
        tracing::warn!(node = %node.name, "{need}");
        let result = if let KeepReason::Failed(_) = need {
            events.warning(node, "ScaleDownFailed", message);
            "failed"
        } else {
            events.once(node, "ScaleDownUndone", message);
            "unwanted"
        };
        metrics::counter!("plimsoll_removals_undone_total", "reason" => result).increment(1);
    }
}

const NEGLIGIBLE: Duration = Duration::from_millis(500);
const CONCURRENT_EVICTIONS: usize = 8;
