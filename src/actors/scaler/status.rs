//! Publishes the state of the node groups in cluster-autoscaler's status ConfigMap, and in events on that ConfigMap.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::{
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use crate::{
    actors::{ActorContext, LeaderContext, events::InvolvedObject},
    api::yaml,
    cluster::Kind,
    config::Settings,
    feed::ApiError,
    model::{AutoscalerStatus, Key, Name, joined},
    plan::{
        GroupResizeOutcome,
        scale_up::{GroupHealth, Health, Notice, Plan, ScaleUp, Withdrawal},
    },
    state::BackoffReason,
};

pub struct Status {
    /// The content of the last attempted write, without its timestamps, and the time of that attempt.
    written: Option<((Health, Vec<GroupHealth>), Instant)>,
    config_map: watch::Sender<Option<InvolvedObject>>,
    /// The status of each condition and the time of its last transition, by group and condition. The cluster-wide
    /// conditions have an empty group name.
    transitions: BTreeMap<(Name, &'static str), (&'static str, Timestamp)>,
}

impl Status {
    pub fn new(config_map: watch::Sender<Option<InvolvedObject>>) -> Self {
        Self { written: None, config_map, transitions: BTreeMap::new() }
    }

    pub async fn publish(
        &mut self,
        context: &LeaderContext,
        settings: &Settings,
        plan: &Plan,
        outcomes: &BTreeMap<Name, GroupResizeOutcome>,
    ) {
        super::gauges::measure(&context.gauges, Some(plan));
        let content = (plan.health.clone(), plan.groups.clone());
        let is_current = |(written, at): &(_, Instant)| {
            *written == content && at.elapsed() < settings.nodes.interval.duration()
        };
        if !settings.nodes.write_status || plan.stand_by.is_some() {
            self.config_map.send_replace(None);
        } else if !self.written.as_ref().is_some_and(is_current) {
            self.written = Some((content, Instant::now()));
            let key = Key::new(settings.nodes.config_map_namespace.clone(), NAME);
            match self.write(context, &key, plan).await {
                Ok(uid) => {
                    _ = self.config_map.send_replace(Some(InvolvedObject { kind: Kind::ConfigMap, key, uid }))
                }
                Err(error) => tracing::warn!(%error, "cannot write the ConfigMap {key}"),
            }
        }
        plan.notices.iter().for_each(|notice| self.report_notice(context, notice));
        self.report_groups(context, plan, outcomes);
    }

    fn report_notice(&self, context: &ActorContext, notice: &Notice) {
        let events = &context.events;
        match notice {
            Notice::BackedOff(group, backoff) => {
                tracing::warn!("{notice}");
                let reason = backoff.reason.label();
                metrics::counter!("plimsoll_scale_up_failures_total", "group" => group.to_string(), "reason" => reason).increment(1);
                let (event, upstream_reason) = match backoff.reason {
                    BackoffReason::ResizeRefused | BackoffReason::ResizeReverted => {
                        ("FailedToScaleUpGroup", "apiCallError")
                    }
                    BackoffReason::MachineFailed | BackoffReason::NodeDiffers => {
                        ("ScaleUpFailed", "cloudProviderError")
                    }
                    BackoffReason::TimedOut => ("ScaleUpTimedOut", "timeout"),
                };
                metrics::counter!("cluster_autoscaler_failed_scale_ups_total", "reason" => upstream_reason)
                    .increment(1);
                self.warning_event(context, event, notice.to_string());
            }
            Notice::TemplateCorrected(..) => {
                tracing::warn!("{notice}");
                self.warning_event(context, "TemplateCorrected", notice.to_string());
            }
            Notice::WithdrawalHeld(..) => {
                self.warning_event(context, "FailedToRevertScaleUp", notice.to_string())
            }
            Notice::InvalidPrice(..) => self.warning_event(context, "InvalidPrice", notice.to_string()),
            Notice::InvalidDelay(pod, _) => events.warning(&**pod, "InvalidScaleUpDelay", notice),
            Notice::InvalidPriorities(map, _) => {
                let subject =
                    InvolvedObject { kind: Kind::ConfigMap, key: map.key.clone(), uid: map.uid.clone() };
                events.warning(subject, "PriorityConfigMapInvalid", notice);
            }
            Notice::PodsRefused(workload) => {
                let kind = Kind::all()
                    .find(|kind| kind.owner_kind() == workload.id.kind)
                    .unwrap_or(Kind::ReplicaSet);
                events.normal(
                    InvolvedObject { kind, key: workload.id.key.clone(), uid: workload.uid.clone() },
                    "NotTriggerScaleUp",
                    notice,
                );
            }
            Notice::BelowMinimum { .. } => {}
        }
    }

    /// Reports each lasting problem in one event for all groups, so that the message stays the same and is
    /// deduplicated.
    fn report_groups(
        &self,
        context: &ActorContext,
        plan: &Plan,
        outcomes: &BTreeMap<Name, GroupResizeOutcome>,
    ) {
        let below = plan.notices.iter().filter(|notice| matches!(notice, Notice::BelowMinimum { .. }));
        self.warning_event(context, "GroupBelowMinimum", joined(below, ". "));
        self.warning_event(
            context,
            "GroupUnusable",
            joined(plan.unusable.iter().map(|group| format!("{}: {}", group.id, group.problem)), ". "),
        );
        if !plan.health.is_healthy {
            let (unready, nodes) = (plan.health.unready, plan.health.registered());
            self.warning_event(
                context,
                "ClusterUnhealthy",
                format!("Cluster is unhealthy: {unready} of {nodes} nodes are unready, so no node is added"),
            );
        }
        if plan.answers.iter().any(|(_, answer)| answer.label() == "MaxNodesTotal") {
            self.warning_event(
                context,
                "MaxNodesTotalReached",
                "Max total nodes in cluster reached: see nodes.maxNodesTotal".into(),
            );
        }
        for ScaleUp { group, from, to, max } in plan
            .scale_ups
            .iter()
            .filter(|up| matches!(outcomes.get(&up.group), Some(GroupResizeOutcome::Done)))
        {
            self.normal_event(
                context,
                "ScaledUpGroup",
                format!("Scale-up: group {group} size set to {to} instead of {from} (max: {max})"),
            );
        }
        for Withdrawal { group, from, to, .. } in &plan.withdrawals {
            match outcomes.get(group) {
                Some(GroupResizeOutcome::Done) => {
                    let message = format!(
                        "Group {group} size set to {to} instead of {from}, to remove machines that will not register"
                    );
                    self.normal_event(context, "DeleteUnregistered", message);
                }
                Some(GroupResizeOutcome::WithdrawalFailed(error)) => {
                    self.warning_event(
                        context,
                        "FailedToRevertScaleUp",
                        format!("Failed to decrease target size for group {group}: {error}"),
                    );
                }
                _ => {}
            }
        }
    }

    fn normal_event(&self, context: &ActorContext, reason: &'static str, message: String) {
        if let Some(subject) = self.config_map.borrow().clone() {
            context.events.normal_always(subject, reason, message);
        }
    }

    fn warning_event(&self, context: &ActorContext, reason: &'static str, message: String) {
        if let Some(subject) = self.config_map.borrow().clone().filter(|_| !message.is_empty()) {
            context.events.warning(subject, reason, message);
        }
    }

    /// Returns the ConfigMap's UID. It uses server-side apply, which RBAC can restrict to one name, unlike a create.
    async fn write(&mut self, context: &ActorContext, key: &Key, plan: &Plan) -> Result<Name, ApiError> {
        let now = Timestamp::now();
        let time = now.strftime("%F %T.%9f +0000 UTC").to_string();
        self.transitions
            .retain(|(group, _), _| group.is_empty() || plan.groups.iter().any(|known| known.id == *group));
        let groups: Vec<_> = plan.groups.iter().map(|group| self.group_status(group, now)).collect();
        let scale_up_status = if plan.health.is_growing { "InProgress" } else { "NoActivity" };
        let cluster_wide = self.conditions(&Name::default(), &plan.health, scale_up_status, now);
        let status = json!({"time": time, "autoscalerStatus": "Running", "clusterWide": cluster_wide, "nodeGroups": groups});
        let object = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": NAME, "annotations": {"cluster-autoscaler.kubernetes.io/last-updated": time}},
            "data": {"status": yaml::to_string(&status).map_err(|error| ApiError::Malformed(error.to_string()))?},
        });
        let config_maps = Request::new(format!("/api/v1/namespaces/{}/configmaps", key.namespace));
        let request = config_maps.patch(
            NAME,
            &PatchParams::apply(AutoscalerStatus::OWN_FIELD_MANAGER).force(),
            &Patch::Apply(object),
        )?;
        let written: Value = context.client.request(request).await?;
        Ok(written["metadata"]["uid"].as_str().unwrap_or_default().into())
    }

    fn group_status(
        &mut self,
        GroupHealth { id, min, max, target, health, backoff }: &GroupHealth,
        now: Timestamp,
    ) -> Value {
        let states = [
            (health.is_growing, "InProgress"),
            (!health.is_healthy, "Unhealthy"),
            (backoff.is_some(), "Backoff"),
        ];
        let scale_up_status =
            states.into_iter().find(|(holds, _)| *holds).map_or("NoActivity", |(_, state)| state);
        let mut group = self.conditions(id, health, scale_up_status, now);
        group["name"] = json!(id);
        for (key, size) in [("cloudProviderTarget", target), ("minSize", min), ("maxSize", max)] {
            group["health"][key] = json!(size);
        }
        if let Some(backoff) = backoff {
            let code =
                if backoff.reason == BackoffReason::TimedOut { "timeout" } else { backoff.reason.label() };
            group["scaleUp"]["backoffInfo"] = json!({"errorCode": code, "errorMessage": backoff.cause});
        }
        group
    }

    fn conditions(
        &mut self,
        group: &Name,
        health: &Health,
        scale_up_status: &'static str,
        now: Timestamp,
    ) -> Value {
        let mut conditions = json!({});
        let health_status = if health.is_healthy { "Healthy" } else { "Unhealthy" };
        let scale_down_status = if health.unneeded > 0 { "CandidatesPresent" } else { "NoCandidates" };
        for (condition, status) in
            [("health", health_status), ("scaleUp", scale_up_status), ("scaleDown", scale_down_status)]
        {
            let (last, since) = self.transitions.entry((group.clone(), condition)).or_insert((status, now));
            if std::mem::replace(last, status) != status {
                *since = now;
            }
            conditions[condition] = json!({"status": status, "lastProbeTime": format!("{now:.0}"), "lastTransitionTime": format!("{since:.0}")});
        }
        if health.unneeded > 0 {
            conditions["scaleDown"]["candidates"] = health.unneeded.into();
        }
        conditions["health"]["nodeCounts"] = json!({
            "registered": {
                "total": health.registered(), "ready": health.ready, "notStarted": health.not_started, "suspended": 0,
                "unready": {"total": health.unready, "resourceUnready": health.without_devices},
            },
            "longUnregistered": health.long_unregistered,
            "unregistered": health.unregistered,
        });
        conditions
    }
}

const NAME: &str = AutoscalerStatus::NAME;
