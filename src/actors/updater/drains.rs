//! Evicts the pods of the nodes that the scaler is removing. The updater does it so that one
//! memory holds every disruption, and no budget is spent twice.

use jiff::Timestamp;
use tokio::time::Instant;

use super::{FRESH, Updater};
use crate::{
    actors::{decide, eviction::evict, probe},
    cluster::Cluster,
    config::Settings,
    feed::{Failure, FeedState},
    model::Pod,
    plan::{
        resize::Facts,
        scale_down::{self, Drains},
    },
};

impl Updater {
    pub(super) async fn drain(&mut self, settings: &Settings) -> Result<(), FeedState> {
        let evictions = self.evictions.available(settings.updater.rate_limit);
        let mut facts = Facts { evictions, leading_since: self.leading_since, ..Facts::default() };
        let mut planned = self.plan_drains(settings, &facts);
        if let (cluster, Drains { evictions, .. }) = &planned
            && !evictions.is_empty()
        {
            if evictions.iter().any(|pod| cluster.vpa_for(pod).is_some()) {
                facts.webhook = probe::before_eviction(&self.context, &self.registration).await;
            }
            self.rule_out_a_hang().await?;
            planned = self.plan_drains(settings, &facts);
        }
        let ((cluster, Drains { evictions, waits }), began) = (planned, Instant::now());
        self.memory.updates.drains = waits;
        for pod in &evictions {
            if began.elapsed() >= FRESH
                || self.context.stopping.is_cancelled()
                || !self.context.still_has(settings)
            {
                break;
            }
            self.evictions.spend();
            let result =
                evict(&self.context.client, pod, Some(settings.nodes.scale_down.max_grace_period)).await;
            self.report_move(pod, &result);
            match result {
                Ok(()) => self.memory.note_moved(&cluster, pod, Timestamp::now()),
                Err(Failure::Refused { code: 404 | 409, .. }) => {}
                // The rest were planned on this one's going.
                Err(Failure::Refused { code: ..=500, message }) => {
                    self.memory.note_immovable(pod, message, Timestamp::now());
                    break;
                }
                Err(_) => {
                    self.memory.note_moved(&cluster, pod, Timestamp::now());
                    break;
                }
            }
        }
        Ok(())
    }

    fn plan_drains(&mut self, settings: &Settings, facts: &Facts) -> (Cluster, Drains) {
        decide("drain", || {
            let now = Timestamp::now();
            let cluster = self.memory.review(&self.context.store.snapshot(), settings, now);
            let drains = scale_down::drain(&cluster, settings, (facts, &self.memory), now);
            (cluster, drains)
        })
    }

    fn report_move(&self, pod: &Pod, result: &Result<(), Failure>) {
        let (events, node) = (&self.context.events, pod.node.as_deref().unwrap_or_default());
        let (own, upstreams) = match result {
            Ok(()) => {
                tracing::info!(pod = %pod.key, node, "evicted for a drain");
                events.once(
                    pod,
                    "ScaleDown",
                    format!("deleting pod for node scale down: node {node} is not needed"),
                );
                ("evicted", "succeeded")
            }
            Err(Failure::Refused { code: 404 | 409, .. }) => ("gone", "succeeded"),
            Err(error) => {
                tracing::warn!(pod = %pod.key, node, %error, "a pod could not be evicted for a drain");
                events.warning(
                    pod,
                    "ScaleDownFailed",
                    format!("failed to delete pod for ScaleDown: {error}"),
                );
                (
                    if matches!(error, Failure::Refused { code: ..500, .. }) { "refused" } else { "failed" },
                    "failed",
                )
            }
        };
        metrics::counter!("plimsoll_evictions_total", "result" => own, "reason" => "Drain").increment(1);
        metrics::counter!("cluster_autoscaler_evicted_pods_total", "eviction_result" => upstreams)
            .increment(1);
    }
}
