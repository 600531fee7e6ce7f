//! The reasons why a pod cannot be resized in place.

use std::fmt;

use crate::{
    model::{Name, Qos, ResizeState, Resource, ResourceName},
    sizing::{CapSource, Change},
};

#[derive(Clone, Debug, PartialEq)]
pub enum NotInPlace {
    NotServed,
    OldKubelet,
    Windows,
    PodLevelResources,
    Qos(Qos, Qos),
    Removal(Box<Change>),
    LimitCannotFall,
    /// The kubelet has refused a lower memory limit, because the usage with page cache is above that limit.
    PageCache,
    /// The kubelet has found a change of this resource infeasible.
    Infeasible(Resource),
    /// This container is not running, and its kubelet would apply only part of a resize.
    ContainerDown(Name),
    LimitRange(Box<CapSource>),
    LargerThanNode {
        node: Name,
        resource: ResourceName,
        allocatable: i64,
    },
    NoRoom(Name),
    /// The resize would restart a container of the workload's only pod.
    RestartsOnlyPod,
    /// The pod's resize is stuck in this state. The text is the kubelet's message, or for `DidNotHelp` the container.
    Blocked(ResizeState, Name),
    Refused(Name),
}

impl NotInPlace {
    /// Whether the pod can be resized in general, and only this resize is refused.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::LimitCannotFall
                | Self::PageCache
                | Self::Infeasible(_)
                | Self::Blocked(..)
                | Self::Refused(_)
        )
    }

    pub fn label(&self) -> &'static str {
        match self {
            Self::LargerThanNode { .. } | Self::Infeasible(_) | Self::Blocked(ResizeState::Infeasible, _) => {
                "ResizeInfeasible"
            }
            Self::ContainerDown(_) => "ContainerDown",
            Self::Blocked(ResizeState::DidNotHelp, _) => "ResizeDidNotHelp",
            Self::NoRoom(_) | Self::Blocked(ResizeState::Deferred, _) => "ResizeDeferred",
            Self::Blocked(..) | Self::PageCache => "ResizeUnfinished",
            Self::Refused(_) => "ResizeRefused",
            _ => "NotResizable",
        }
    }
}

impl fmt::Display for NotInPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotServed => f.write_str("this cluster does not serve pods/resize"),
            Self::OldKubelet => f.write_str("its node's kubelet cannot resize pods"),
            Self::RestartsOnlyPod => f.write_str("a resize would restart its workload's only pod"),
            Self::Windows => f.write_str("a Windows pod cannot be resized"),
            Self::PodLevelResources => f.write_str("plimsoll resizes no pod with pod-level resources"),
            Self::Qos(from, to) => write!(f, "a resize cannot change its QoS class from {from:?} to {to:?}"),
            Self::Removal(change) => write!(f, "a resize cannot remove a value ({change})"),
            Self::LimitCannotFall => {
                f.write_str("before Kubernetes 1.34 a resize cannot lower a memory limit")
            }
            Self::LimitRange(source) => write!(f, "the resize would be refused: {source}"),
            Self::LargerThanNode { node, resource, allocatable } => {
                let allocatable = resource.quantity(*allocatable);
                write!(f, "it would request more {resource} than the {allocatable} that its node {node} has")
            }
            Self::NoRoom(node) => write!(f, "its node {node} has no room for the new size"),
            Self::PageCache => f.write_str(
                "the kubelet refuses a memory limit that is below current usage, page cache included",
            ),
            Self::Infeasible(resource) => {
                write!(f, "the kubelet finds a change of its {resource} infeasible")
            }
            Self::ContainerDown(container) => write!(
                f,
                "{container} is not running, and a kubelet before 1.37 would then leave the pod's cgroup at the old size"
            ),
            Self::Blocked(ResizeState::DidNotHelp, container) => write!(
                f,
                "{container} is still OOM-killed after a resize, which its kubelet may not have applied to the pod's cgroup"
            ),
            Self::Blocked(state, message) => {
                f.write_str(match state {
                    ResizeState::Infeasible => "the kubelet finds its resize infeasible",
                    ResizeState::Deferred => "the kubelet keeps deferring its resize",
                    ResizeState::Failing => "its resize keeps failing",
                    _ => "its resize has not finished within updater.resizeTimeouts.inProgress",
                })?;
                if message.is_empty() { Ok(()) } else { write!(f, " ({message})") }
            }
            Self::Refused(message) => write!(f, "the API server keeps refusing its resize ({message})"),
        }
    }
}
