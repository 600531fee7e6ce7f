//! Reports which pods were updated, and why others were not, in events, metrics, the log and each VPA's condition.

use std::{collections::BTreeMap, fmt::Display, sync::Arc};

use jiff::Timestamp;

use super::surges;
use crate::{
    actors::{CountsByReason, LeaderContext, gauges::Labels},
    api::Vpa,
    cluster::{BlockedUpdate, Cluster, StandBy},
    config::Settings,
    feed::ApiError,
    model::{Key, Pod, counted},
    plan::{
        Outcome, PodEffect, ShrinkNotice, Update, history,
        resize::{Action, PodVerdict, Severity, SkipReason},
    },
    sizing::Untouched,
    state::{PauseReason, Updates},
};

pub struct Reports {
    context: LeaderContext,
    counts_by_reason: CountsByReason,
    /// The upstream VPA's counters, by metric name. Their labels name a VPA, so each series is dropped when its VPA is
    /// deleted.
    counts: BTreeMap<&'static str, BTreeMap<(Key, Labels), u32>>,
}

/// A resize, or an eviction for a new size.
struct SizeChange<'a> {
    is_resize: bool,
    reason: &'a str,
    text: &'a dyn Display,
}

impl Reports {
    pub fn new(context: LeaderContext) -> Self {
        Self {
            context,
            counts_by_reason: CountsByReason::new("plimsoll_updater_pods"),
            counts: BTreeMap::new(),
        }
    }

    pub fn publish(&mut self, settings: &Settings, verdicts: &[PodVerdict]) {
        let method = |action: &Action| match action.patch() {
            _ if settings.dry_run => StandBy::DryRun.label(),
            Some(_) => "Resize",
            None => "Evict",
        };
        self.counts_by_reason.publish(
            &self.context.gauges,
            verdicts.iter().map(|verdict| verdict.decision.as_deref().map_or_else(SkipReason::label, method)),
        );

        let (events, mut blocked) = (&self.context.events, BTreeMap::<_, Vec<_>>::new());
        for verdict @ PodVerdict { pod, vpa, decision, postponed } in verdicts {
            postponed
                .iter()
                .chain(decision)
                .filter(|_| settings.dry_run)
                .for_each(|action| self.report_dry_run(verdict, action));
            match decision {
                Err(skip_reason) if skip_reason.severity() == Severity::Blocked => {
                    blocked.entry(&vpa.key).or_default().push((verdict, skip_reason));
                }
                Err(skip_reason @ SkipReason::AwaitsNode(Some(_))) if !settings.dry_run => {
                    events.normal(&**pod, "WaitingForNode", format!("Pod keeps running: {skip_reason}."));
                }
                _ => {}
            }
        }
        let mut blocked_updates = BTreeMap::new();
        for (key, mut pods) in blocked {
            pods.sort_by_key(|(verdict, _)| &verdict.pod.key);
            for (PodVerdict { pod, .. }, skip_reason) in pods.iter().take(MAX_EVENTS_PER_VPA) {
                events.normal(&**pod, "NotResized", format!("Pod keeps its size: {skip_reason}."));
            }
            let (PodVerdict { pod, vpa, .. }, skip_reason) = pods[0];
            let others = match pods.len() - 1 {
                0 => String::new(),
                more => format!(", like {}", counted(more, "other pod")),
            };
            let message = format!("pod {} keeps its size{others}: {skip_reason}", pod.key.name);
            // plimsoll does not write the status of another recommender's VPA, so an event replaces the condition.
            if !settings.recommends_for(vpa) && !vpa.is_stand_in() {
                events.normal(&**vpa, "UpdateBlocked", &message);
            }
            blocked_updates.insert(key.clone(), BlockedUpdate { reason: skip_reason.label(), message });
        }
        for PodVerdict { vpa, .. } in
            verdicts.iter().filter(|verdict| settings.dry_run && verdict.decision.is_ok())
        {
            blocked_updates.entry(vpa.key.clone()).or_insert_with(|| BlockedUpdate {
                reason: StandBy::DryRun.label(),
                message: format!("pods keep their size, because {}", StandBy::DryRun),
            });
        }
        self.context.store.set_blocked_updates(Some(blocked_updates));
    }

    /// Warns on each VPA that is paused because the API server refused its sized pods.
    pub fn announce_refusals(&self, cluster: &Cluster, updates: &Updates) {
        for vpa in updates.vpas.keys().filter_map(|key| cluster.vpa(key)) {
            if let Some(pause) = updates.pause(&vpa.key, PauseReason::PodsRefused) {
                self.context.events.warning(&**vpa, "PodsRefused", Untouched::PodsRefused(pause.clone()));
            }
        }
    }

    pub fn report_shrink(&self, notice: &ShrinkNotice) {
        let (events, cluster) = (&self.context.events, self.context.store.snapshot());
        let result = match notice {
            ShrinkNotice::CanaryPassed { vpa, canary } => {
                events.normal_always(
                    &**vpa,
                    "CanaryPassed",
                    format!("Pod {canary} runs well at the smaller size, so any other pods may follow."),
                );
                "passed"
            }
            ShrinkNotice::PutBack { vpa, began, put_back } => {
                tracing::warn!(vpa = %vpa.key, "putting the size back: {put_back}");
                let message = format!(
                    "Each pod that is not paused or blocked gets its earlier size back, because {put_back}."
                );
                events.warning_always(&**vpa, "ShrinkPutBack", &message);
                cluster
                    .workload(&vpa.target)
                    .into_iter()
                    .for_each(|it| events.warning_always(&**it, "ShrinkPutBack", &message));
                events.changes.record_put_back(vpa.target.clone(), *began, put_back.clone());
                "put_back"
            }
        };
        metrics::counter!("plimsoll_shrinks_total", "result" => result).increment(1);
    }

    fn report_dry_run(&self, PodVerdict { pod, decision, .. }: &PodVerdict, action: &Action) {
        let (reason, verb) = if action.patch().is_some() {
            ("DryRunResize", "resized in place")
        } else {
            ("DryRunEviction", "evicted")
        };
        let when = if decision.is_ok() { "" } else { " in its turn" };
        self.context.events.normal(
            &**pod,
            reason,
            format!("Pod would be {verb}{when} but for dryRun: {action}"),
        );
    }

    pub fn report_outcome(&mut self, effect: &PodEffect, outcome: Outcome, error: Option<&ApiError>) {
        let result = match outcome {
            Outcome::Done
                if let PodEffect::Update(update) = effect
                    && update.action.patch().is_some() =>
            {
                "resized"
            }
            Outcome::Done => "evicted",
            Outcome::PodGone => "gone",
            Outcome::Refused { code: ..500, .. } => "refused",
            Outcome::Refused { .. } | Outcome::Unknown => "failed",
        };
        let error = error.filter(|_| outcome != Outcome::PodGone);
        if outcome != Outcome::PodGone {
            let vpa = if let PodEffect::Update(update) = effect { Some(update.vpa.clone()) } else { None };
            let change = history::of_effect(
                &self.context.store.snapshot(),
                effect,
                error.map(ToString::to_string),
                Timestamp::now(),
            );
            change.into_iter().for_each(|change| self.context.events.changes.record(change, vpa.clone()));
        }
        match (effect, error) {
            (PodEffect::Drain(pod), _) => self.report_drain_eviction(pod, result, error),
            (PodEffect::Update(Update { pod, vpa, action }), _) => {
                let change = SizeChange {
                    is_resize: action.patch().is_some(),
                    reason: action.update_reason.label(),
                    text: action,
                };
                if !(result == "resized" && action.changes.is_empty()) {
                    self.report_update(pod, vpa, change, result, error);
                }
            }
            (PodEffect::BeginSurge(release), _) => {
                surges::report_release(&self.context, release, outcome, error)
            }
            (PodEffect::EndSurge(pod, surge), _) => {
                surges::count(outcome == Outcome::Done, "finished");
                let Some(update) = &surge.update else {
                    return self.report_drain_eviction(pod, result, error);
                };
                if let Some(vpa) = self.context.store.snapshot().vpa(&update.vpa) {
                    let change =
                        SizeChange { is_resize: false, reason: &update.reason, text: &update.message };
                    self.report_update(pod, vpa, change, result, error);
                }
            }
            (PodEffect::UndoSurge(pod, stray, cause), _) => {
                surges::report_undo(&self.context, pod, stray, cause.as_ref(), outcome, error)
            }
            (PodEffect::WakeController(pod), Some(error)) => {
                tracing::warn!(pod = %pod.key, %error, "cannot annotate the pod to wake its controller; the controller will retry after its own back-off");
            }
            (PodEffect::WakeController(_), None) => {}
        }
    }

    fn report_drain_eviction(&self, pod: &Pod, result: &'static str, error: Option<&ApiError>) {
        let (events, node) = (&self.context.events, pod.node.as_deref().unwrap_or_default());
        if let Some(error) = error {
            tracing::warn!(pod = %pod.key, node, %error, "a pod could not be evicted for a drain");
            events.warning(pod, "ScaleDownFailed", format!("failed to delete pod for ScaleDown: {error}"));
        } else if result == "evicted" {
            tracing::info!(pod = %pod.key, node, "evicted for a drain");
            events.normal_always(
                pod,
                "ScaleDown",
                format!("deleting pod for node scale down: node {node} is not needed"),
            );
        }
        let upstream_result = if error.is_some() { "failed" } else { "succeeded" };
        metrics::counter!("plimsoll_evictions_total", "result" => result, "reason" => "Drain").increment(1);
        metrics::counter!("cluster_autoscaler_evicted_pods_total", "eviction_result" => upstream_result)
            .increment(1);
    }

    fn report_update(
        &mut self,
        pod: &Arc<Pod>,
        vpa: &Arc<Vpa>,
        SizeChange { is_resize, reason, text: action }: SizeChange,
        result: &'static str,
        error: Option<&ApiError>,
    ) {
        let events = &self.context.events;
        match (result, error) {
            (_, Some(error)) => {
                let (reason, verb) =
                    if is_resize { ("ResizeFailed", "resized") } else { ("EvictionFailed", "evicted") };
                tracing::warn!(pod = %pod.key, %error, "a pod could not be {verb}");
                events.warning(
                    &**pod,
                    reason,
                    format!("Pod could not be {verb} to change its size: {error}"),
                );
            }

            ("resized", _) => {
                tracing::info!(pod = %pod.key, vpa = %vpa.key.name, "resized: {action}");
                events.normal_always(
                    &**pod,
                    "InPlaceResizedByVPA",
                    format!("Pod was resized in place by VPA Updater: {action}"),
                );
            }
            ("evicted", _) => {
                tracing::info!(pod = %pod.key, vpa = %vpa.key.name, "evicted: {action}");
                let why = match reason {
                    "Restore" | "PutBack" => {
                        format!("to give it an earlier size: {action}")
                    }
                    _ => format!("to apply resource recommendation: {action}"),
                };
                events.normal_always(&**pod, "EvictedByVPA", format!("Pod was evicted by VPA Updater {why}"));
                events.normal_always(
                    &**vpa,
                    "EvictedPod",
                    format!("VPA Updater evicted Pod {} {why}", pod.key.name),
                );
            }
            _ => {}
        }
        let own_metric = if is_resize { "plimsoll_resizes_total" } else { "plimsoll_evictions_total" };
        metrics::counter!(own_metric, "result" => result, "reason" => reason.to_owned()).increment(1);

        let Key { namespace, name } = &vpa.key;
        let mut labels = vec![("vpa_name", name.to_string()), ("vpa_namespace", namespace.to_string())];
        labels.extend((!is_resize).then(|| ("update_mode", vpa.mode().to_string())));
        let upstream_metric = match (result, is_resize) {
            ("gone", _) => return,
            ("evicted", _) => "vpa_updater_evicted_pods_total",
            ("resized", _) => "vpa_updater_in_place_updated_pods_total",
            (_, false) => "vpa_updater_failed_eviction_attempts_total",
            (_, true) => "vpa_updater_failed_in_place_update_attempts_total",
        };
        *self.counts.entry(upstream_metric).or_default().entry((vpa.key.clone(), labels)).or_default() += 1;
    }

    pub fn publish_counts(&mut self, cluster: &Cluster, settings: &Settings) {
        for (name, counts) in &mut self.counts {
            counts.retain(|(vpa, _), _| settings.metrics.per_vpa && cluster.vpa(vpa).is_some());
            self.context
                .gauges
                .set_all(name, counts.iter().map(|((_, labels), count)| (labels.clone(), (*count).into())));
        }
    }
}

/// Keeps a paused DaemonSet with thousands of pods from crowding out all other events.
const MAX_EVENTS_PER_VPA: usize = 50;
