use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::{
    Amounts, Annotations, InitContainerKill, Key, Kill, Labels, Name, Object, Owner, PodSpec, Resize,
    Resource, Restart, Role, RunState, Volume, container_status::ContainerStatus, pod_status::WireStatus,
    pod_wire::WirePodSpec, share, truncated,
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Object<WirePodSpec, WireStatus>")]
pub struct Pod {
    pub key: Key,
    pub uid: Name,
    pub labels: Labels,
    pub annotations: Annotations,
    pub controller: Option<Arc<Owner>>,
    pub spec: Arc<PodSpec>,
    /// Kept outside `spec` because each replica of a StatefulSet has its own claims, which would prevent the
    /// replicas from sharing one spec.
    pub volumes: Box<[Volume]>,
    pub node: Option<Name>,
    /// The node on which the scheduler is preempting other pods to make room for this pod. The box keeps a pod within
    /// `CACHED_POD_BYTES`.
    pub nominated_node: Option<Box<Name>>,
    pub phase: Phase,
    pub created: Option<Timestamp>,
    pub started: Option<Timestamp>,
    /// The `deletionTimestamp`, which is when the grace period of a terminating pod ends.
    pub deleted: Option<Timestamp>,
    pub ready: bool,
    /// When `ready` last changed.
    pub ready_changed: Option<Timestamp>,
    /// The scheduler's message, if it has tried to place the pod and found no node.
    pub unschedulable: Option<Name>,
    /// The resources that the pod occupies on its node during a resize, if they differ from its spec.
    pub resizing_demand: Option<Box<Amounts>>,
    pub resize: Option<Box<Resize>>,
    /// Whether the containers' statuses include their resources, which shows that the kubelet supports in-place
    /// resize. `None` until a container is running or has reported its resources.
    pub reports_resources: Option<bool>,
    /// The OOM kills that its status shows.
    pub kills: Box<[Kill]>,
    pub restarts: Box<[Restart]>,
}

/// The allocator's next block size is 384 bytes, which would cost 9 MiB more for 150,000 pods.
const CACHED_POD_BYTES: usize = 320;
const _: () = assert!(size_of::<Pod>() + 2 * size_of::<usize>() <= CACHED_POD_BYTES);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

impl Pod {
    /// Upstream's annotation on a pod that admission has sized.
    pub const SIZED_AT_ADMISSION: &str = "vpaUpdates";
    /// Upstream's annotation on a pod that admission has sized, or has found at the right size.
    pub const SEEN_AT_ADMISSION: &str = "vpaObservedContainers";

    /// The prefix of upstream's annotation on a pod whose CPU is boosted. The container's name follows it.
    pub const BOOSTED: &str = "vpaCpuStartupBoost/";

    /// The label by which a Deployment's ReplicaSets tell their pods apart.
    pub const TEMPLATE_HASH: &str = "pod-template-hash";
    /// On a pod that a surge has taken out of its ReplicaSet. The value is the ReplicaSet's name.
    pub const RELEASED_FROM: &str = "plimsoll.dev/released-from";

    /// The ReplicaSet that a surge has taken the pod out of, until that ReplicaSet has adopted the pod again.
    pub fn released_from(&self) -> Option<&Name> {
        self.controller.is_none().then(|| self.annotations.value(Self::RELEASED_FROM))?
    }

    pub fn is_boosted(&self, container: &str) -> bool {
        self.annotations.iter().any(|(key, _)| key.strip_prefix(Self::BOOSTED) == Some(container))
    }

    /// The hash of the template that the pod was made from. It is empty if the controller has no revisions.
    pub fn revision(&self) -> &str {
        let keys = [Self::TEMPLATE_HASH, "controller-revision-hash", "rollouts-pod-template-hash"];
        keys.into_iter().find_map(|key| self.labels.get(key)).unwrap_or_default()
    }

    /// Whether its anti-affinity or a host port keeps the pod off every node that has one of its siblings.
    pub fn runs_once_per_node(&self) -> bool {
        let placement = &self.spec.placement;
        let mut selectors = placement.pod_anti_affinity.iter().filter_map(|term| term.filter(self).selector);
        !placement.host_ports.is_empty() || selectors.any(|selector| selector.matches(&self.labels))
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether the pod is neither finished nor terminating.
    pub fn is_live(&self) -> bool {
        !self.is_finished() && !self.is_terminating()
    }

    pub fn is_terminating(&self) -> bool {
        self.deleted.is_some()
    }

    /// Whether the pod is terminating and should be gone soon. A pod that is a minute past its grace period counts
    /// as stuck, as happens on a lost node or with a finalizer.
    pub fn is_stopping_in_time(&self, now: Timestamp) -> bool {
        !self.is_finished()
            && self.deleted.is_some_and(|due| now.duration_since(due) < SignedDuration::from_mins(1))
    }

    /// Whether the two pods are certain to have the same controllers, and so the same VPAs.
    pub fn is_owned_like(&self, other: &Self) -> bool {
        self.controller == other.controller && self.labels == other.labels
    }

    /// Whether the two pods are replicas with the same spec, the same resize in progress, and the same annotations,
    /// which record how they were sized.
    pub fn is_sized_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.spec, &other.spec)
            && (&self.annotations, &self.controller, &self.resize)
                == (&other.annotations, &other.controller, &other.resize)
    }

    /// The spec with the resources that the containers actually have, which differ from `spec` during a resize.
    pub fn applied(&self) -> &Arc<PodSpec> {
        self.resize.as_ref().map_or(&self.spec, |resize| &resize.applied)
    }

    /// When plimsoll last resized the pod in place.
    pub fn resized_at(&self) -> Option<Timestamp> {
        self.annotations.get(Resize::ANNOTATION)?.parse().ok()
    }

    pub fn restart_of(&self, container: &str) -> Option<&Restart> {
        self.restarts.iter().find(|restart| *restart.container == *container)
    }

    /// Whether the pod is not Ready because this container keeps stopping. A container that is starting up after a
    /// single stop, such as a database that replays its log, does not count as down.
    pub fn is_down_because_of(&self, container: &str) -> bool {
        let is_down = |restart: &Restart| match restart.state {
            // Old restarts say nothing about a pod that has been Ready since.
            RunState::Running { since } => {
                restart.is_repeated()
                    && since.zip(self.ready_changed).is_none_or(|(since, unready)| unready <= since)
            }
            RunState::Stopped | RunState::CrashLoopBackOff => true,
        };
        !self.ready && self.restart_of(container).is_some_and(is_down)
    }

    /// The init container that has been OOM-killed and has not completed since, if there is one.
    pub fn init_container_kill(&self) -> Option<InitContainerKill> {
        self.kills.iter().find_map(|kill| {
            let container =
                self.spec.container(&kill.container).filter(|container| container.role == Role::Init)?;
            self.restart_of(&kill.container).map(|_| InitContainerKill {
                container: container.name.clone(),
                limit: container.resources.limits.get(Resource::Memory),
            })
        })
    }

    /// Whether the pod belongs to its node: a static pod, or the pod of a DaemonSet or of a controller that acts like
    /// one.
    pub fn is_per_node(&self) -> bool {
        self.is_declared_per_node() || self.is_pinned_like_a_daemon()
    }

    /// Whether the pod's controller or its annotation says that the pod belongs to its node.
    pub fn is_declared_per_node(&self) -> bool {
        self.is_mirror()
            || self.controller.as_ref().is_some_and(|owner| owner.kind.name().ends_with("DaemonSet"))
            || self.annotations.get("cluster-autoscaler.kubernetes.io/daemonset-pod") == Some("true")
    }

    fn is_pinned_like_a_daemon(&self) -> bool {
        self.controller.as_ref().is_some_and(|owner| !owner.kind.is_built_in())
            && !self.spec.runs_to_completion
            && self.spec.placement.only_node().is_some()
            && self.spec.placement.tolerates_cordon()
    }

    pub fn is_mirror(&self) -> bool {
        self.controller.as_ref().is_some_and(|owner| owner.kind.name() == "Node")
    }

    /// The number at the end of the pod's name, which for a StatefulSet's pod is its ordinal.
    pub fn ordinal(&self) -> Option<u32> {
        self.key.name.rsplit_once('-')?.1.parse().ok()
    }

    /// Whether the pod is live, has no node, and is unschedulable or has a scheduling gate.
    pub fn needs_a_node(&self) -> bool {
        let is_blocked = self.unschedulable.is_some() || !self.spec.placement.gates.is_empty();
        is_blocked && self.node.is_none() && self.is_live()
    }

    /// The resources that the scheduler counts against the pod's node.
    pub fn demand(&self) -> Amounts {
        self.resizing_demand.as_deref().map_or_else(|| self.spec.demand(), Clone::clone)
    }

    /// The node that the pod is bound or nominated to. A pod occupies its node until it finishes or is gone.
    pub fn occupied_node(&self) -> Option<&Name> {
        self.node.as_ref().or(self.nominated_node.as_deref()).filter(|_| !self.is_finished())
    }

    /// The pod that its controller would create in its place, with this spec.
    pub fn recreated_with(&self, spec: Arc<PodSpec>) -> Self {
        let volumes = self.volumes.iter().map(Volume::recreated).collect();
        Self {
            spec,
            volumes,
            resizing_demand: None,
            resize: None,
            deleted: None,
            unschedulable: None,
            ..self.clone()
        }
    }

    /// Saves memory by sharing the allocations of the fields that are equal in `other`.
    pub fn share_with(&mut self, other: &Self) {
        share(&mut self.key.namespace, &other.key.namespace);
        share(&mut self.key.name, &other.key.name);
        self.labels.share_with(&other.labels);
        share(&mut self.annotations, &other.annotations);
        share(&mut self.controller, &other.controller);
        share(&mut self.spec, &other.spec);
        share(&mut self.node, &other.node);
        share(&mut self.unschedulable, &other.unschedulable);
    }
}

impl From<Object<WirePodSpec, WireStatus>> for Pod {
    fn from(Object { metadata, mut spec, status, .. }: Object<WirePodSpec, WireStatus>) -> Self {
        let non_empty = |name: &Name| (!name.is_empty()).then(|| name.clone());
        let conditions = || status.conditions.iter();
        let unschedulable = conditions()
            .find(|condition| condition.is("PodScheduled", "False") && condition.reason == "Unschedulable");
        let (node, volumes) = (non_empty(&spec.node_name), spec.take_volumes());
        let spec = Arc::new(PodSpec { upstream: spec.upstream(&metadata.name), ..spec.into() });
        // The kubelet may stop a pod that is being deleted without any wait.
        let grace_seconds = spec.grace_period.unwrap_or(30);
        let grace_period =
            SignedDuration::from_secs(if metadata.deletion_timestamp.is_some() { 0 } else { grace_seconds });
        // The ReplicaSet takes a moment to remove its reference from a released pod.
        let is_released = |owner: &Owner| {
            metadata.annotations.value(Self::RELEASED_FROM) == Some(&owner.key.name)
                && metadata.labels.get(Self::TEMPLATE_HASH).is_none()
        };
        Self {
            key: metadata.key(),
            controller: metadata.controller().filter(|owner| !is_released(owner)).map(Arc::new),
            created: metadata.creation_timestamp,
            deleted: metadata.deletion_timestamp,
            resize: status.resize(&spec, &metadata).map(Box::new),
            reports_resources: status
                .containers()
                .filter(|container| container.is_running() || container.resources.is_some())
                .map(|container| container.resources.is_some())
                .min(),
            ready_changed: conditions()
                .find(|condition| condition.kind == "Ready")
                .and_then(|condition| condition.last_transition_time),
            uid: metadata.uid,
            labels: metadata.labels,
            annotations: metadata.annotations,
            resizing_demand: status.demand_while_resizing(&spec).map(Box::new),
            node,
            spec,
            volumes,
            nominated_node: non_empty(&status.nominated_node_name).map(Box::new),
            kills: status.containers().flat_map(|container| container.kills(grace_period)).collect(),
            restarts: status.containers().filter_map(ContainerStatus::restart).collect(),
            phase: status.phase,
            started: status.start_time,
            ready: conditions().any(|condition| condition.is("Ready", "True")),
            unschedulable: unschedulable.map(|condition| truncated(&condition.message, 500).into()),
        }
    }
}
