//! The reasons why a pod cannot be drained from its node, apart from the room that its replacement needs.

use std::fmt;

use crate::{
    cluster::Cluster,
    config::ScaleDownSettings,
    fit::Unmodelled,
    gate::{
        Blocked, Call, Cause, Gate, Request, Severity, controls,
        marks::{NoEvictionMark, SAFE_TO_EVICT},
    },
    model::{Mark, Name, Owner, Pod, Taint, TaintEffect, joined},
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
        let ends_with_its_node = (pod.is_per_node() || is_expendable) && !is_marked();
        !(ends_with_its_node || is_stuck || pod.node.is_none())
    }
}

pub fn request<'a>(cluster: &'a Cluster, pod: &'a Pod) -> Request<'a> {
    Request { pod, vpa: cluster.vpa_for(pod).map(|vpa| &**vpa), cause: Cause::Drain, call: Call::Evict }
}

/// Returns what blocks draining this pod, and prefers a lasting reason. Update windows, a failed webhook probe and
/// cluster-wide limits decide only when a drain may happen, so `reserve_eviction` checks those.
pub fn check(context: &PlanContext, gate: &mut Gate, pod: &Pod) -> Result<(), DrainBlocker> {
    let request = request(context.cluster, pod);
    if !context.settings.namespaces.covers(&pod.key.namespace) {
        return Err(SkipReason::Untouched(Untouched::NamespaceExcluded).into());
    }
    // An annotation against eviction is a more useful explanation than the rules below, so it is checked first.
    if let Some(blocked) =
        controls::blocks(context.gate_inputs(), request).find(|blocked| !blocked.is_cluster_wide())
    {
        return Err(blocked.into());
    }
    check_can_move(context, pod)?;
    let blocks = gate.blocks(request).filter(|blocked| !blocked.is_cluster_wide());
    // `false` sorts first, so a lasting reason wins.
    blocks
        .min_by_key(|blocked| blocked.severity() == Severity::Waiting)
        .map_or(Ok(()), |blocked| Err(blocked.into()))
}

/// Checks that the pod would be recreated on another node, and would lose no data.
fn check_can_move(context: &PlanContext, pod: &Pod) -> Result<(), DrainBlocker> {
    let PlanContext { cluster, settings, at_admission, .. } = context;
    let controller = pod.controller.as_deref();
    let workload = controller.and_then(|owner| cluster.workload(owner));
    if let Some(owner) = controller.filter(|owner| owner.kind.is_built_in() && workload.is_none()) {
        return Err(DrainBlocker::ControllerGone(owner.clone()));
    } else if pod.annotations.get(SAFE_TO_EVICT) != Some("true") {
        check_rules_lifted_by_safe_to_evict(context, pod)?;
    }
    // Nothing replaces a pod without a controller, so it needs no other node.
    if controller.is_none() {
        Ok(())
    } else if let Some(message) = workload.and_then(|workload| workload.refusal.clone()) {
        Err(DrainBlocker::PodsRefused(message))
    } else if at_admission.tied_node(pod).is_some() {
        Err(DrainBlocker::TiedToNode)
    } else {
        Unmodelled::of(&pod.spec.placement, &settings.nodes)
            .map_or(Ok(()), |rule| Err(DrainBlocker::Unmodelled(rule)))
    }
}

fn check_rules_lifted_by_safe_to_evict(
    PlanContext { cluster, settings, now, .. }: &PlanContext,
    pod: &Pod,
) -> Result<(), DrainBlocker> {
    let ScaleDownSettings {
        skip_custom_controllers,
        skip_system_pods,
        system_pod_timeout,
        skip_local_storage,
        ..
    } = settings.nodes.scale_down;
    let controller = pod.controller.as_deref().ok_or(DrainBlocker::NoController)?;
    let is_young = || pod.created.is_none_or(|created| now.duration_since(created) < system_pod_timeout.0);
    let safe_volumes = pod.annotations.get(SAFE_VOLUMES).unwrap_or_default().split(',').map(str::trim);
    let local =
        pod.spec.local_volumes.iter().filter(|name| !safe_volumes.clone().any(|safe| safe == &***name));
    let local: Vec<_> = local.cloned().collect();
    let tolerates = |key: &str| {
        pod.spec.placement.tolerates(&Taint {
            key: key.into(),
            value: "0".into(),
            effect: TaintEffect::NoSchedule,
        })
    };
    if skip_custom_controllers && !controller.kind.is_built_in() {
        Err(DrainBlocker::CustomController(controller.clone()))
    } else if skip_system_pods
        && &*pod.key.namespace == "kube-system"
        && is_young()
        && cluster.pdbs_of(pod).next().is_none()
    {
        Err(DrainBlocker::SystemPod)
    } else if skip_local_storage && !local.is_empty() {
        Err(DrainBlocker::LocalStorage(local))
    } else if tolerates(Mark::Leaving.taint_key()) && tolerates("node.kubernetes.io/unschedulable") {
        Err(DrainBlocker::ToleratesDrain)
    } else {
        Ok(())
    }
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
            Self::NoController => write!(f, "it has no controller to replace it; {or_annotate} to allow its eviction"),
            Self::CustomController(owner) => write!(
                f,
                "its controller, {owner}, is a custom one; {or_annotate}, or turn off nodes.scaleDown.skipCustomControllers"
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
