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
    Refused,
    Unimplemented,
    /// The call was throttled or never sent, so it had no effect.
    NotTaken,
    /// The call may have had its effect.
    Unanswered,
}

impl CallError {
    pub fn refused(message: impl Into<String>) -> Self {
        Self { kind: CallErrorKind::Refused, message: message.into() }
    }
}

/// Each message follows the group's name.
#[derive(Clone, Debug, thiserror::Error)]
pub enum GroupError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    InvalidNote(#[from] InvalidMetadata),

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
    #[error("its sizes in nodes.aws.groups lie outside its own, {min} to {max}")]
    SettingsOutsideOwnSizes { min: u32, max: u32 },
    #[error("it has no launch template")]
    NoLaunchTemplate,
    #[error("EC2 describes no instance type for it")]
    NoInstanceType,

    #[error("its sizes, {min} to {max}, make no range")]
    InvalidSizes { min: i32, max: i32 },
    #[error("it has the option zeroOrMaxNodeScaling, which plimsoll does not support")]
    ZeroOrMax,
    #[error("its {0:.80} is not a quantity")]
    InvalidCapacity(String),
}
