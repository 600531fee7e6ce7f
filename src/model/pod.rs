use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;

use super::{
    Annotations, Key, Kill, Labels, Name, Object, Owner, OwnerKind, PodSpec, kill::ContainerStatus,
    meta::StatusCondition, pod_wire::WirePodSpec,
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
    pub node: Option<Name>,
    /// The node on which the scheduler is preempting others to make room.
    pub nominated_node: Option<Name>,
    pub phase: Phase,
    pub started: Option<Timestamp>,
    pub terminating: bool,
    pub ready: bool,
    /// The scheduler has tried the pod and found no node.
    pub unschedulable: bool,
    /// The OOM kills that its status shows.
    pub kills: Box<[Kill]>,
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
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Neither finished nor on its way out.
    pub fn is_live(&self) -> bool {
        !self.is_finished() && !self.terminating
    }

    /// A DaemonSet's pod, or a static pod, whose controller is its node.
    pub fn is_per_node(&self) -> bool {
        self.controller
            .as_ref()
            .is_some_and(|owner| owner.kind == OwnerKind::DaemonSet || owner.kind.name() == "Node")
    }

    pub fn needs_a_node(&self) -> bool {
        self.unschedulable && self.node.is_none() && self.is_live()
    }

    /// The node whose room the pod takes, as it does until it is gone or finished.
    pub fn occupied_node(&self) -> Option<&Name> {
        self.node.as_ref().or(self.nominated_node.as_ref()).filter(|_| !self.is_finished())
    }

    /// Drops this pod's copy of whatever `other` holds too.
    pub fn share_with(&mut self, other: &Self) {
        fn share<T: Clone + PartialEq>(mine: &mut T, theirs: &T) {
            if mine == theirs {
                mine.clone_from(theirs);
            }
        }
        share(&mut self.key.namespace, &other.key.namespace);
        share(&mut self.key.name, &other.key.name);
        share(&mut self.labels, &other.labels);
        share(&mut self.annotations, &other.annotations);
        share(&mut self.controller, &other.controller);
        share(&mut self.spec, &other.spec);
        share(&mut self.node, &other.node);
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    phase: Phase,
    start_time: Option<Timestamp>,
    nominated_node_name: Name,
    conditions: Vec<StatusCondition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

impl From<Object<WirePodSpec, WireStatus>> for Pod {
    fn from(Object { metadata, spec, status, .. }: Object<WirePodSpec, WireStatus>) -> Self {
        let present = |name: &Name| (!name.is_empty()).then(|| name.clone());
        let conditions = || status.conditions.iter();
        Self {
            key: metadata.key(),
            controller: metadata.controller().map(Arc::new),
            terminating: metadata.deletion_timestamp.is_some(),
            uid: metadata.uid,
            labels: metadata.labels,
            annotations: metadata.annotations,
            node: present(&spec.node_name),
            spec: Arc::new(PodSpec { upstream: spec.upstream(&metadata.name), ..spec.into() }),
            nominated_node: present(&status.nominated_node_name),
            kills: status
                .init_container_statuses
                .iter()
                .chain(&status.container_statuses)
                .flat_map(ContainerStatus::kills)
                .collect(),
            phase: status.phase,
            started: status.start_time,
            ready: conditions().any(|condition| condition.is("Ready", "True")),
            unschedulable: conditions().any(|condition| {
                condition.is("PodScheduled", "False") && condition.reason == "Unschedulable"
            }),
        }
    }
}
