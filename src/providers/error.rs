//! Why a call to a provider failed, and why a group cannot be used.

use super::group_metadata::InvalidMetadata;
use crate::model::Name;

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
    OfAnotherCluster,
    #[error("its maximum size ({max}) is below its minimum ({min})")]
    MaximumBelowMinimum { min: u32, max: u32 },
    #[error("its spec.paused is true")]
    Paused,
    #[error("it has the annotation {0}")]
    PausedByAnnotation(&'static str),

    #[error("its status is {0:?}")]
    Status(String),
    #[error("its Launch process is suspended")]
    LaunchSuspended,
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
