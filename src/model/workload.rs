//! One type for all the built-in controllers of pods, such as Deployments and Jobs.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Annotations, Key, Labels, Metadata, Name, Object, Owner, OwnerKind, Pod, PodSpec, meta::StatusCondition,
    pod_wire::WirePodSpec,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub id: Owner,
    pub uid: Name,
    pub created: Option<Timestamp>,
    pub controller: Option<Owner>,
    /// `None` if a built-in controller owns the workload, or the workload is being deleted.
    pub top_level: Option<Box<TopLevel>>,
    /// How many pods the workload should run at once.
    pub replicas: u32,
    /// How many extra pods a rollout, or an overlapping run of a CronJob, may add.
    pub surge: u32,
    /// A Deployment's `progressDeadlineSeconds`.
    pub progress_deadline: u32,
    pub annotations: Annotations,
    /// Whether the status counts pods from an earlier template.
    pub has_outdated_pods: bool,
    /// Whether the status shows outdated pods that the controller will replace. It replaces none under `OnDelete`,
    /// and none below a partition.
    pub is_replacing_pods: bool,
    /// Whether the controller has yet to observe the latest generation of the spec.
    has_unobserved_edit: bool,
    /// The key and value of the label on pods from a StatefulSet's or a DaemonSet's current template.
    revision: Option<(&'static str, Name)>,
    /// A StatefulSet recreates the pods below this ordinal from their old template.
    partition: u32,
    /// The first ordinal, if this is a StatefulSet that creates a pod only when all earlier pods are Ready.
    pub ordered_from: Option<u32>,
    /// Whether the rollout is paused or past its progress deadline.
    pub is_stalled: bool,
    /// How many pods have been Ready for `minReadySeconds`. `None` if that is not set.
    pub available: Option<u32>,
    /// The API server's message, while it refuses to create this workload's pods.
    pub refusal: Option<Name>,
    /// The pod that the controller would create now, before admission.
    pub template: Pod,
}

/// What is needed to generate a workload's VPA.
#[derive(Clone, Debug, PartialEq)]
pub struct TopLevel {
    pub labels: Labels,
    /// The `apiVersion` of the custom resource that controls the workload.
    pub controller_api_version: Option<Name>,
}

impl Workload {
    pub fn new(kind: OwnerKind, Object { metadata, spec, status, .. }: Object<WireSpec, WireStatus>) -> Self {
        let may_overlap = matches!(&*spec.concurrency_policy, "" | "Allow");
        let is_suspended = spec.suspend;
        let mut spec = match spec.job_template {
            Some(job) => job.spec,
            None => spec,
        };
        let replicas = match kind {
            // A controller creates no pod for an object that is being deleted.
            _ if metadata.deletion_timestamp.is_some() => 0,
            OwnerKind::Job | OwnerKind::CronJob if is_suspended => 0,
            OwnerKind::DaemonSet => status.desired_number_scheduled,
            OwnerKind::Job
                if status
                    .conditions
                    .iter()
                    .flatten()
                    .any(|condition| condition.is("Complete", "True") || condition.is("Failed", "True")) =>
            {
                0
            }
            _ => spec.replicas.or(spec.parallelism).unwrap_or(1).min(spec.completions.unwrap_or(u32::MAX)),
        };
        let surge = match kind {
            OwnerKind::Deployment => spec.strategy.surge(replicas, "25%"),
            // A DaemonSet's first pods are created before its status counts them.
            OwnerKind::DaemonSet => spec.update_strategy.surge(replicas.max(1), "0%"),
            OwnerKind::CronJob if may_overlap => replicas,
            _ => 0,
        };
        let rolls_out = matches!(kind, OwnerKind::Deployment | OwnerKind::StatefulSet | OwnerKind::DaemonSet);
        let has_outdated_pods = rolls_out && status.updated_replicas < status.replicas;
        let Strategy { kind: strategy, rolling_update } = &spec.update_strategy;
        let is_replacing_pods = strategy != "OnDelete"
            && status.updated_replicas < status.replicas.saturating_sub(rolling_update.partition);
        let has_unobserved_edit = status.observed_generation.is_some_and(|seen| seen < metadata.generation);
        let revision = match metadata.annotations.value("deprecated.daemonset.template.generation") {
            Some(generation) => Some(("pod-template-generation", generation.clone())),
            None => status.update_revision.clone().map(|revision| ("controller-revision-hash", revision)),
        };
        let available = (spec.min_ready_seconds > 0).then_some(status.available_replicas);
        let is_ordered = kind == OwnerKind::StatefulSet && spec.pod_management_policy != "Parallel";
        let is_stalled = spec.paused
            || status.conditions.iter().flatten().any(|condition| condition.is("Progressing", "False"));
        let id = Owner { kind, key: metadata.key() };
        let template = Pod {
            key: Key::new(metadata.namespace.clone(), ""),
            labels: spec.template.metadata.labels,
            controller: Some(Arc::new(id.clone())),
            annotations: spec.template.metadata.annotations,
            node: Some(spec.template.spec.node_name.clone()).filter(|name| !name.is_empty()),
            volumes: spec.template.spec.take_volumes(),
            spec: Arc::new(PodSpec::from(spec.template.spec).with_pod_level_defaults()),
            ..Pod::default()
        };
        let controller = metadata.controller();
        let is_top_level = controller.as_ref().is_none_or(|owner| !owner.kind.is_built_in());
        let top_level = (is_top_level && metadata.deletion_timestamp.is_none()).then(|| {
            let controller_api_version = metadata.controller_api_version();
            Box::new(TopLevel { labels: metadata.labels.clone(), controller_api_version })
        });
        Self {
            id,
            controller,
            top_level,
            uid: metadata.uid,
            created: metadata.creation_timestamp,
            refusal: status
                .conditions
                .iter()
                .flatten()
                .find(|condition| {
                    condition.is("ReplicaFailure", "True") && condition.reason == "FailedCreate"
                })
                .map(|condition| condition.message.as_str().into()),
            replicas,
            surge,
            progress_deadline: spec.progress_deadline_seconds.unwrap_or(600),
            annotations: metadata.annotations,
            has_outdated_pods,
            is_replacing_pods: rolls_out && is_replacing_pods,
            has_unobserved_edit: rolls_out && has_unobserved_edit,
            revision,
            partition: spec.update_strategy.rolling_update.partition,
            ordered_from: is_ordered.then_some(spec.ordinals.start),
            is_stalled,
            available,
            template,
        }
    }

    /// The target of the workload's generated VPA. A ReplicaSet that has a controller, such as an Argo Rollout, lasts
    /// for only one revision.
    pub fn vpa_target(&self) -> &Owner {
        self.controller.as_ref().filter(|_| self.id.kind == OwnerKind::ReplicaSet).unwrap_or(&self.id)
    }

    /// A StatefulSet's status never counts a terminating pod as updated, which looks like a rollout. So for a
    /// StatefulSet, one of `pods` must also be outdated.
    pub fn is_rolling_out(&self, pods: &[&Arc<Pod>]) -> bool {
        let is_confirmed_by_pods =
            || self.revision.is_none() || pods.iter().any(|pod| self.pod_is_outdated(pod));
        self.has_unobserved_edit
            || (self.is_replacing_pods && (self.id.kind != OwnerKind::StatefulSet || is_confirmed_by_pods()))
    }

    /// Whether two versions of a workload ask for the same pods, whatever their statuses say.
    pub fn wants_the_same_pods(&self, other: &Self) -> bool {
        (self.replicas, self.surge, &self.controller, &self.template, &self.annotations)
            == (other.replicas, other.surge, &other.controller, &other.template, &other.annotations)
    }

    /// The revision of a StatefulSet's or a DaemonSet's current template.
    pub fn revision(&self) -> Option<&Name> {
        self.revision.as_ref().map(|(_, revision)| revision)
    }

    /// Whether this pod is known to come from a StatefulSet's or a DaemonSet's current template.
    pub fn pod_is_current(&self, pod: &Pod) -> bool {
        self.revision.as_ref().is_some_and(|(key, value)| pod.labels.value(key) == Some(value))
    }

    /// Whether this pod's replacement would come from another template.
    pub fn pod_is_outdated(&self, pod: &Pod) -> bool {
        let differs = |(key, value): &(&str, Name)| pod.labels.value(key).is_some_and(|label| label != value);
        let is_below_partition = pod.ordinal().is_some_and(|ordinal| ordinal < self.partition);
        self.has_outdated_pods && !is_below_partition && self.revision.as_ref().is_some_and(differs)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireSpec {
    replicas: Option<u32>,
    parallelism: Option<u32>,
    completions: Option<u32>,
    concurrency_policy: String,
    min_ready_seconds: u32,
    progress_deadline_seconds: Option<u32>,
    paused: bool,
    suspend: bool,
    pod_management_policy: String,
    ordinals: Ordinals,
    strategy: Strategy,
    update_strategy: Strategy,
    template: Template<WirePodSpec>,
    job_template: Option<Box<Template<Self>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template<Spec: Default> {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireStatus {
    observed_generation: Option<i64>,
    update_revision: Option<Name>,
    desired_number_scheduled: u32,
    #[serde(alias = "currentNumberScheduled")]
    replicas: u32,
    #[serde(alias = "updatedNumberScheduled")]
    updated_replicas: u32,
    #[serde(alias = "numberAvailable")]
    available_replicas: u32,
    conditions: Option<Vec<StatusCondition>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    #[serde(rename = "type")]
    kind: String,
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    /// A count, or a percentage as a string.
    max_surge: Value,
    partition: u32,
}

impl Strategy {
    fn surge(&self, replicas: u32, default: &str) -> u32 {
        let written = &self.rolling_update.max_surge;
        let by_percentage = || {
            let percent: u32 = written.as_str().unwrap_or(default).strip_suffix('%')?.parse().ok()?;
            Some((u64::from(replicas) * u64::from(percent)).div_ceil(100))
        };
        let is_rolling = matches!(&*self.kind, "" | "RollingUpdate");
        // A rollout never has more new pods than there are replicas.
        written.as_u64().or_else(by_percentage).filter(|_| is_rolling).unwrap_or(0).min(replicas.into())
            as u32
    }
}
