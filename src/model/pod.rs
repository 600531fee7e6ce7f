use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::{
    Amounts, Annotations, InitContainerKill, Key, Kill, Labels, Name, Object, Owner, OwnerKind, PodSpec,
    Resize, Resource, Restart, Role, RunState, Volume, container_status::ContainerStatus,
    pod_status::WireStatus, pod_wire::WirePodSpec, share, truncated,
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
    /// Kept apart from the spec, which a StatefulSet's replicas could not share otherwise.
    pub volumes: Box<[Volume]>,
    pub node: Option<Name>,
    /// The node on which the scheduler is preempting others to make room.
    pub nominated_node: Option<Name>,
    pub phase: Phase,
    pub created: Option<Timestamp>,
    pub started: Option<Timestamp>,
    /// When its grace period ends, once it is being deleted.
    pub deleted: Option<Timestamp>,
    pub ready: bool,
    /// When `ready` last changed.
    pub ready_changed: Option<Timestamp>,
    /// The scheduler's words, if it has tried the pod and found no node.
    pub unschedulable: Option<Name>,
    /// What it holds on its node during a resize, if that is not what its spec asks for.
    pub resizing_demand: Option<Box<Amounts>>,
    pub resize: Option<Box<Resize>>,
    /// Whether its kubelet reports the resources of containers, which one that can resize them does.
    /// `None` while no container has shown that.
    pub reports_resources: Option<bool>,
    /// The OOM kills that its status shows.
    pub kills: Box<[Kill]>,
    pub restarts: Box<[Restart]>,
}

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

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Neither finished nor on its way out.
    pub fn is_live(&self) -> bool {
        !self.is_finished() && !self.is_terminating()
    }

    pub fn is_terminating(&self) -> bool {
        self.deleted.is_some()
    }

    /// Terminating, and not stuck at it, as on a lost node or behind a finalizer.
    pub fn is_about_to_go(&self, now: Timestamp) -> bool {
        !self.is_finished()
            && self.deleted.is_some_and(|due| now.duration_since(due) < SignedDuration::from_mins(1))
    }

    /// Whether the two are sure to have the same controllers, and so the same VPAs.
    pub fn is_owned_like(&self, other: &Self) -> bool {
        self.controller == other.controller && self.labels == other.labels
    }

    /// Whether the two are replicas with one size, and one account of how they came by it.
    pub fn is_sized_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.spec, &other.spec)
            && (&self.annotations, &self.controller, &self.resize)
                == (&other.annotations, &other.controller, &other.resize)
    }

    /// The size that its containers really have.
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

    /// Whether the pod serves nobody because this container keeps stopping. A container that is
    /// starting up after a single stop, such as a database that replays its log, is not down.
    pub fn is_down_by(&self, container: &str) -> bool {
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
            let container = self.spec.container(&kill.container).filter(|it| it.role == Role::Init)?;
            self.restart_of(&kill.container).map(|_| InitContainerKill {
                container: container.name.clone(),
                limit: container.resources.limits.get(Resource::Memory),
            })
        })
    }

    /// A DaemonSet's pod, one marked as such, or a static pod, whose controller is its node.
    pub fn is_per_node(&self) -> bool {
        self.is_mirror()
            || self.controller.as_ref().is_some_and(|owner| owner.kind == OwnerKind::DaemonSet)
            || self.annotations.get("cluster-autoscaler.kubernetes.io/daemonset-pod") == Some("true")
    }

    pub fn is_mirror(&self) -> bool {
        self.controller.as_ref().is_some_and(|owner| owner.kind.name() == "Node")
    }

    /// Its place in a StatefulSet.
    pub fn ordinal(&self) -> Option<u32> {
        self.key.name.rsplit_once('-')?.1.parse().ok()
    }

    pub fn needs_a_node(&self) -> bool {
        let is_stopped = self.unschedulable.is_some() || !self.spec.placement.gates.is_empty();
        is_stopped && self.node.is_none() && self.is_live()
    }

    pub fn demand(&self) -> Amounts {
        self.resizing_demand.as_deref().map_or_else(|| self.spec.demand(), Clone::clone)
    }

    /// The node whose room the pod takes, as it does until it is gone or finished.
    pub fn occupied_node(&self) -> Option<&Name> {
        self.node.as_ref().or(self.nominated_node.as_ref()).filter(|_| !self.is_finished())
    }

    /// The pod that its controller would create in its place, with this spec.
    pub fn recreated_with(&self, spec: Arc<PodSpec>) -> Self {
        Self { spec, resizing_demand: None, resize: None, deleted: None, unschedulable: None, ..self.clone() }
    }

    /// Drops this pod's copy of whatever `other` holds too.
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
        let present = |name: &Name| (!name.is_empty()).then(|| name.clone());
        let conditions = || status.conditions.iter();
        let refusal = conditions().find(|it| it.is("PodScheduled", "False") && it.reason == "Unschedulable");
        let (node, volumes) = (present(&spec.node_name), spec.take_volumes());
        let spec = Arc::new(PodSpec { upstream: spec.upstream(&metadata.name), ..spec.into() });
        // The kubelet may stop a pod that is being deleted without any wait.
        let grace_seconds = spec.grace_period.unwrap_or(30);
        let grace_period =
            SignedDuration::from_secs(if metadata.deletion_timestamp.is_some() { 0 } else { grace_seconds });
        Self {
            key: metadata.key(),
            controller: metadata.controller().map(Arc::new),
            created: metadata.creation_timestamp,
            deleted: metadata.deletion_timestamp,
            resize: status.resize(&spec, &metadata).map(Box::new),
            reports_resources: status
                .containers()
                .filter(|container| container.is_running() || container.resources.is_some())
                .map(|container| container.resources.is_some())
                .min(),
            ready_changed: conditions().find(|it| it.kind == "Ready").and_then(|it| it.last_transition_time),
            uid: metadata.uid,
            labels: metadata.labels,
            annotations: metadata.annotations,
            resizing_demand: status.demand_while_resizing(&spec).map(Box::new),
            node,
            spec,
            volumes,
            nominated_node: present(&status.nominated_node_name),
            kills: status.containers().flat_map(|container| container.kills(grace_period)).collect(),
            restarts: status.containers().filter_map(ContainerStatus::restart).collect(),
            phase: status.phase,
            started: status.start_time,
            ready: conditions().any(|condition| condition.is("Ready", "True")),
            unschedulable: refusal.map(|it| truncated(&it.message, 500).into()),
        }
    }
}
