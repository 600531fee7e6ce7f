//! Why a call to a provider failed, and why a group cannot be used.

use super::group_metadata::InvalidMetadata;
use crate::model::{BrokenGroup, Key, Name};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    pub kind: CallErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallErrorKind {
    /// The provider rejected the call or gave an unusable reply, so a retry will not help.
    Refused,
    Unimplemented,
    /// The call was throttled or never sent, so it had no effect.
    NotApplied,
    /// The call timed out, or the connection or the server failed. The call may have taken effect.
    Unanswered,
}

impl CallError {
    pub fn refused(message: impl Into<String>) -> Self {
        Self { kind: CallErrorKind::Refused, message: message.into() }
    }
}

/// Why a group cannot be used. Each message is written to follow the group's name.
#[derive(Clone, Debug, thiserror::Error)]
pub enum GroupError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    InvalidMetadata(#[from] InvalidMetadata),

    #[error("{0}")]
    WatchFailing(Name),
    #[error("none of its machines' nodes is in this cluster; see nodes.clusterApi.discovery")]
    NodesElsewhere,
    #[error(
        "it belongs to the cluster {name}, and this cluster's nodes do not; narrow {setting} to leave it out"
    )]
    OfAnotherCluster { name: String, setting: &'static str },
    #[error(
        "no node here says which Cluster it belongs to; if this is the Cluster {}, set \
         nodes.clusterApi.discovery to [{{namespace: {}, clusterName: {}}}]", .0.name, .0.namespace, .0.name
    )]
    ClusterUnclear(Key),
    #[error("its maximum size ({max}) is below its minimum ({min})")]
    MaximumBelowMinimum { min: u32, max: u32 },
    #[error("Cluster API has paused it{}{}", if .0.is_empty() { "" } else { ": " }, .0)]
    Paused(String),
    #[error("it has the annotation {0}, so something else sets its size")]
    SizeManagedElsewhere(&'static str),
    #[error("it has the annotation {0}")]
    PausedByAnnotation(&'static str),

    #[error("its status is {0:?}")]
    Status(String),
    #[error(
        "nothing shows that it belongs to this cluster; add a tag that only this cluster's groups have to \
         nodes.aws.tags, such as k8s.io/cluster-autoscaler/CLUSTER, or name the group in nodes.aws.groups"
    )]
    TagsUnclear,
    #[error("only its operator, {0}, may change it")]
    HasOperator(String),
    #[error("its desired capacity is weighted, so it is not a number of nodes")]
    Weighted,
    #[error(
        "its min and max in nodes.aws.groups are outside the Auto Scaling group's own range, {min} to {max}"
    )]
    SettingsOutsideOwnSizes { min: u32, max: u32 },
    #[error("it has no launch template")]
    NoLaunchTemplate,
    #[error("EC2 describes no instance type for it")]
    NoInstanceType,

    #[error("its minimum size ({min}) and maximum size ({max}) are not a valid range")]
    InvalidSizes { min: i32, max: i32 },
    #[error("it has the option zeroOrMaxNodeScaling, which plimsoll does not support")]
    ZeroOrMax,
    #[error("its {0:.80} is not a quantity")]
    InvalidCapacity(String),
}

impl GroupError {
    pub fn into_broken_group(self, id: Name) -> BrokenGroup {
        let is_of_another_cluster = matches!(self, Self::NodesElsewhere | Self::OfAnotherCluster { .. });
        BrokenGroup { is_of_another_cluster, ..BrokenGroup::new(id, self) }
    }
}
