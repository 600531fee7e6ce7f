//! The reasons why a pod cannot be drained from its node, apart from the room that its replacement needs.

use std::fmt;

use crate::{
    capacity::next_pod,
    cluster::Cluster,
    config::ScaleDownSettings,
    fit::Unmodelled,
    gate::{
        Blocked, Call, Cause, Gate, Request, Severity, controls,
        marks::{NoEvictionMark, SAFE_TO_EVICT},
    },
    model::{Name, Owner, Pod, PodSpec, Scale, joined},
    plan::{PlanContext, resize::SkipReason},
    sizing::Untouched,
};

/// Displays as a sentence about the pod.
#[derive(Clone, Debug, PartialEq)]
pub enum DrainBlocker {
    /// One of the updater's reasons to skip a pod, which include the gate's reasons.
    Skipped(SkipReason),
    ControllerGone(Owner),
    /// The API server refuses the controller's new pods, with this message.
    PodsRefused(Name),
    /// The replacement would name this object, which does not exist. Holds its kind and its name.
    NeedsMissing(&'static str, Name),
    /// This LimitRange would refuse the replacement.
    OutsideLimitRange(Name),
    NoController,
    CustomController(Owner),
    SystemPod,
    LocalStorage(Vec<Name>),
    ToleratesDrain,
    TiedToNode,
    Unmodelled(Unmodelled),
    /// Pending pods could take the room that the replacement needs.
    NoPlace,
    /// Arises only during a drain.
    EvictionRefused(String),
}

impl PlanContext<'_> {
    /// Whether a drain must evict the pod and wait for it to stop. Other pods end with their node.
    pub(in crate::plan) fn must_leave_before_removal(&self, pod: &Pod) -> bool {
        let is_stuck = pod.is_terminating() && !pod.is_stopping_in_time(self.now);
        // As in cluster-autoscaler, `safe-to-evict` on a DaemonSet's pod is ignored. It would keep every node.
        let is_marked = || {
            NoEvictionMark::on(pod, self.now)
                .is_some_and(|mark| !(pod.is_per_node() && mark.key == SAFE_TO_EVICT))
        };
        let is_expendable =
            self.settings.nodes.is_expendable(pod) && self.settings.namespaces.covers(&pod.key.namespace);
        // A PodDisruptionBudget is honoured even on an expendable pod, and on a pod that only looks like a daemon.
        let has_a_budget = || self.cluster.pdbs_of(pod).next().is_some();
        let needs_no_drain =
            pod.is_declared_per_node() || ((pod.is_per_node() || is_expendable) && !has_a_budget());
        let ends_with_its_node = needs_no_drain && !is_marked();
        !(ends_with_its_node || is_stuck || pod.node.is_none())
    }
}

pub fn request<'a>(cluster: &'a Cluster, pod: &'a Pod) -> Request<'a> {
    Request { pod, vpa: cluster.vpa_for(pod).map(|vpa| &**vpa), cause: Cause::Drain, call: Call::Evict }
}

/// Returns what blocks draining this pod, and prefers a lasting reason. Update windows, a failed webhook probe and
/// cluster-wide limits decide only when a drain may happen, so `reserve_eviction` checks those.
pub fn check(context: &PlanContext, gate: &mut Gate, pod: &Pod) -> Result<(), DrainBlocker> {
    // `false` sorts first.
    all(context, gate, pod).into_iter().min_by_key(DrainBlocker::is_temporary).map_or(Ok(()), Err)
}

/// Everything that blocks draining this pod, the most useful explanation first.
pub fn all(context: &PlanContext, gate: &mut Gate, pod: &Pod) -> Vec<DrainBlocker> {
    let request = context.gate_inputs().prefer_surge(request(context.cluster, pod));
    if pod.released_from().is_some() {
        return vec![Blocked::Surging(pod.key.name.clone()).into()];
    } else if !context.settings.namespaces.covers(&pod.key.namespace) {
        return vec![SkipReason::Untouched(Untouched::NamespaceExcluded).into()];
    }
    let mut blockers: Vec<DrainBlocker> = controls::blocks(context.gate_inputs(), request)
        .filter(|blocked| !blocked.is_cluster_wide())
        .map(Into::into)
        .collect();
    let controller = pod.controller.as_deref();
    let gone = controller.filter(|owner| !context.cluster.has(owner));
    blockers.extend(gone.cloned().map(DrainBlocker::ControllerGone));
    if pod.annotations.get(SAFE_TO_EVICT) != Some("true") {
        blockers.extend(lifted_by_safe_to_evict(context, pod));
    }
    // Nothing replaces a pod without a controller, so it needs no other node.
    if let Some(controller) = controller {
        blockers.extend(against_replacement(context, pod, controller));
    }
    blockers.extend(gate.shared_limits(request).filter(|blocked| !blocked.is_cluster_wide()).map(Into::into));
    blockers
}

/// Why the replacement would not be created, or could not be placed on another node whatever room there is.
fn against_replacement(
    context: &PlanContext,
    pod: &Pod,
    controller: &Owner,
) -> impl Iterator<Item = DrainBlocker> {
    let PlanContext { cluster, settings, at_admission, .. } = context;
    let next = next_pod(cluster, at_admission, pod);
    let PodSpec { priority_class, service_account, placement, .. } = &*next.spec;
    let blockers = [
        cluster
            .workload(controller)
            .and_then(|workload| workload.refusal.clone())
            .map(DrainBlocker::PodsRefused),
        cluster
            .lacks_priority_class(priority_class)
            .then(|| DrainBlocker::NeedsMissing("PriorityClass", priority_class.clone())),
        cluster
            .lacks_service_account(&pod.key.namespace, service_account)
            .then(|| DrainBlocker::NeedsMissing("ServiceAccount", service_account.clone())),
        at_admission
            .refusing_limit_range(pod, || at_admission.admitted_spec(&next))
            .map(DrainBlocker::OutsideLimitRange),
        at_admission.tied_node(pod).map(|_| DrainBlocker::TiedToNode),
        Unmodelled::of(placement, &settings.nodes).map(DrainBlocker::Unmodelled),
    ];
    blockers.into_iter().flatten()
}

fn lifted_by_safe_to_evict(
    PlanContext { cluster, settings, now, .. }: &PlanContext,
    pod: &Pod,
) -> impl Iterator<Item = DrainBlocker> {
    let ScaleDownSettings {
        skip_custom_controllers,
        skip_system_pods,
        system_pod_timeout,
        skip_local_storage,
        ..
    } = settings.nodes.scale_down;
    // A custom resource that has a `/scale` keeps a number of replicas, as a ReplicaSet does.
    let keeps_replicas = |owner: &Owner| matches!(cluster.scale(owner), Some(Scale::Found { .. }));
    let is_unknown =
        |owner: &&Owner| !owner.kind.is_built_in() && !cluster.controllers(pod).any(keeps_replicas);
    let is_young = || pod.created.is_none_or(|created| now.duration_since(created) < system_pod_timeout.0);
    let is_system_pod =
        &*pod.key.namespace == "kube-system" && is_young() && cluster.pdbs_of(pod).next().is_none();
    let safe_volumes = pod.annotations.get(SAFE_VOLUMES).unwrap_or_default().split(',').map(str::trim);
    let local =
        pod.spec.local_volumes.iter().filter(|name| !safe_volumes.clone().any(|safe| safe == &***name));
    let local: Vec<_> = local.cloned().collect();
    let blockers = [
        pod.controller.is_none().then_some(DrainBlocker::NoController),
        pod.controller
            .as_deref()
            .filter(|owner| skip_custom_controllers && is_unknown(owner))
            .cloned()
            .map(DrainBlocker::CustomController),
        (skip_system_pods && is_system_pod).then_some(DrainBlocker::SystemPod),
        (skip_local_storage && !local.is_empty()).then_some(DrainBlocker::LocalStorage(local)),
        pod.spec.placement.tolerates_drain().then_some(DrainBlocker::ToleratesDrain),
    ];
    blockers.into_iter().flatten()
}

impl From<SkipReason> for DrainBlocker {
    fn from(skip_reason: SkipReason) -> Self {
        Self::Skipped(skip_reason)
    }
}

impl From<Blocked> for DrainBlocker {
    fn from(blocked: Blocked) -> Self {
        Self::Skipped(blocked.into())
    }
}

impl DrainBlocker {
    /// Whether the blocker ends without anyone's help.
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::Skipped(skip_reason) if skip_reason.severity() == Severity::Waiting)
    }

    pub fn label(&self) -> &'static str {
        match self {
            Self::Skipped(skip_reason) => skip_reason.label(),
            Self::ControllerGone(_) | Self::NoController => "NotReplicated",
            Self::PodsRefused(_) => "PodsRefused",
            Self::NeedsMissing(..) | Self::OutsideLimitRange(_) => "ReplacementRefused",
            Self::CustomController(_) => "CustomController",
            Self::SystemPod => "SystemPod",
            Self::LocalStorage(_) => "LocalStorage",
            Self::ToleratesDrain => "ToleratesDrain",
            Self::TiedToNode => "TiedToNode",
            Self::Unmodelled(_) => "Unmodelled",
            Self::NoPlace => "NoPlace",
            Self::EvictionRefused(_) => "EvictionRefused",
        }
    }
}

impl fmt::Display for DrainBlocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_annotate = format!("annotate it {SAFE_TO_EVICT}=true");
        match self {
            Self::Skipped(skip_reason) => skip_reason.fmt(f),
            Self::ControllerGone(owner) => write!(f, "its {owner} no longer exists, so nothing would replace it"),
            Self::PodsRefused(message) => write!(f, "the API server refuses its controller's new pods: {message}"),
            Self::NeedsMissing(kind, name) => write!(f, "the API server would refuse its replacement, because the {kind} {name} does not exist"),
            Self::OutsideLimitRange(name) => write!(f, "the LimitRange {name} would refuse its replacement"),
            Self::NoController => write!(f, "it has no controller to replace it; {or_annotate} to allow its eviction"),
            Self::CustomController(owner) => write!(
                f,
                "its controller, {owner}, is a custom one without a scale subresource, so it may not replace the pod; {or_annotate}, or turn off nodes.scaleDown.skipCustomControllers"
            ),
            Self::SystemPod => f.write_str(
                "it is in kube-system, has no PodDisruptionBudget, and is younger than nodes.scaleDown.systemPodTimeout",
            ),
            Self::LocalStorage(names) => write!(
                f,
                "it would lose its local volume {}; to allow that, name the volume in the pod's annotation {SAFE_VOLUMES}",
                joined(names, " and ")
            ),
            Self::ToleratesDrain => {
                write!(f, "it tolerates a drain's taint and cordon, so its replacement could land here again; {or_annotate} to drain it anyway")
            }
            Self::TiedToNode => f.write_str("its template names this node"),
            Self::Unmodelled(rule) => write!(f, "it uses {rule}, so no other node is sure to suit it"),
            Self::NoPlace => f.write_str("no other node is sure to have room for its replacement"),
            Self::EvictionRefused(message) => write!(f, "its eviction failed: {message}"),
        }
    }
}

const SAFE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
