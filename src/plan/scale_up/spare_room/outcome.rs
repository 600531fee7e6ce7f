//! What has become of a CapacityBuffer or a ProvisioningRequest in one pass. The labels are upstream's reasons, where
//! upstream has one.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::Room;
use crate::{
    api::Condition,
    capacity::{BufferProblem, TemplateProblem},
    cluster::Kind,
    model::{Name, Owner, ProvisioningRequest, counted},
};

pub struct RoomVerdict {
    pub object: Owner,
    pub outcome: RoomOutcome,
    /// `None` if the status is up to date.
    pub write: Option<StatusWrite>,
}

pub struct StatusWrite {
    pub kind: Kind,
    /// A merge patch that applies only to the version of the object that was planned with.
    pub patch: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RoomOutcome {
    Buffered {
        room: Room,
        /// The ResourceQuota that limits the buffer, and how many pods the buffer asks for.
        quota: Option<(Name, usize)>,
    },
    InvalidBuffer(BufferProblem),
    OtherClass(Name),
    BadTemplate {
        problem: TemplateProblem,
        is_final: bool,
    },
    /// `at` is `None` if other requests come first. `earlier` is the message of the last attempt.
    AwaitsAttempt {
        at: Option<Timestamp>,
        earlier: Option<String>,
    },
    GroupsUnknown,
    NotFound {
        room: Room,
        adds_nodes: bool,
        is_final: bool,
    },
    AwaitsNodes(Room),
    Provisioned {
        room: Room,
        adds_nodes: bool,
    },
    Booked {
        until: Timestamp,
        room: Room,
    },
    BookingUsed,
    BookingExpired,
    /// The size of the booked pods is no longer known.
    BookingLost(TemplateProblem),
    Expired,
    Ended(Box<Condition>),
}

impl StatusWrite {
    pub(super) fn new(kind: Kind, resource_version: &Name, status: &impl Serialize) -> Self {
        let mut status = json!(status);
        // The schema requires a message, even an empty one of another controller's.
        for condition in
            status["conditions"].as_array_mut().into_iter().flatten().filter(|it| it["message"].is_null())
        {
            condition["message"] = "".into();
        }
        Self { kind, patch: json!({"metadata": {"resourceVersion": resource_version}, "status": status}) }
    }
}

impl RoomOutcome {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Buffered { room, .. } if room.missing > 0 => "CapacityIsNotFound",
            Self::Buffered { room, .. } if room.total() == 0 => "BufferIsEmpty",
            Self::Buffered { .. } => "FakePodsInjected",
            Self::InvalidBuffer(problem) => problem.label(),
            Self::OtherClass(_) => "OtherClass",
            Self::BadTemplate { .. } | Self::BookingLost(_) => "FailedToCreatePods",
            Self::AwaitsAttempt { .. } => "AwaitsAttempt",
            Self::GroupsUnknown => "GroupsUnknown",
            Self::NotFound { .. } => "CapacityIsNotFound",
            Self::AwaitsNodes(_) => "AwaitsNodes",
            Self::Provisioned { adds_nodes: true, .. } => "CapacityIsProvisioned",
            Self::Provisioned { .. } => "CapacityIsFound",
            Self::Booked { .. } => "Booked",
            Self::BookingUsed => "CapacityBookingConsumed",
            Self::BookingExpired => "CapacityReservationTimeExpired",
            Self::Expired => "Expired",
            Self::Ended(_) => "Ended",
        }
    }

    /// The type of the condition that this outcome sets on a request, and whether the condition is true.
    pub(super) fn condition(&self) -> Option<(&'static str, bool)> {
        match self {
            Self::BadTemplate { is_final: true, .. }
            | Self::NotFound { is_final: true, .. }
            | Self::Expired => Some((ProvisioningRequest::FAILED, true)),
            Self::BadTemplate { .. } | Self::NotFound { .. } | Self::GroupsUnknown | Self::AwaitsNodes(_) => {
                Some((ProvisioningRequest::PROVISIONED, false))
            }
            Self::Provisioned { .. } => Some((ProvisioningRequest::PROVISIONED, true)),
            Self::BookingUsed | Self::BookingExpired | Self::BookingLost(_) => {
                Some((ProvisioningRequest::BOOKING_EXPIRED, true))
            }
            _ => None,
        }
    }
}

impl fmt::Display for RoomOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Buffered { room, quota } => {
                write!(f, "{room}")?;
                quota.iter().try_for_each(|(quota, wanted)| {
                    write!(f, "; it asks for {wanted}, but the ResourceQuota {quota} has no room for more")
                })?;
                room.write_refusal(f)
            }
            Self::InvalidBuffer(problem) => write!(f, "{problem}"),
            Self::OtherClass(class) => write!(f, "its class {class} is left to another controller"),
            Self::BadTemplate { problem, .. } => write!(f, "{problem}"),
            Self::BookingLost(problem) => write!(f, "its room is no longer kept, because {problem}"),
            Self::AwaitsAttempt { at, earlier } => {
                match at {
                    Some(at) => write!(f, "it is tried again at {at:.0}"),
                    None => f.write_str("older requests are tried first"),
                }?;
                earlier.iter().try_for_each(|message| write!(f, ". At the last attempt, {message}"))
            }
            Self::GroupsUnknown => {
                f.write_str("its pods do not all fit, and a provider's node groups cannot be listed")
            }
            Self::NotFound { room, adds_nodes: true, .. } => {
                write!(
                    f,
                    "no node is added, because {} of its {} would have none",
                    room.missing,
                    counted(room.total(), "pod")
                )?;
                room.write_refusal(f)
            }
            Self::NotFound { room, .. } => {
                write!(f, "the nodes have room for {} of its {}", room.free, counted(room.total(), "pod"))?;
                room.write_refusal(f)
            }
            Self::AwaitsNodes(room) | Self::Provisioned { room, .. } => write!(f, "{room}"),
            Self::Booked { until, room } => {
                write!(f, "it is booked until {until:.0}; {room}")?;
                room.write_refusal(f)
            }
            Self::BookingUsed => f.write_str("all of its pods have been scheduled"),
            Self::BookingExpired => f.write_str("its room was kept for 10 minutes"),
            Self::Expired => f.write_str("no room was found for it in 7 days"),
            Self::Ended(condition) => {
                let Condition { kind, message, .. } = &**condition;
                write!(f, "it has the condition {kind}: {message}")
            }
        }
    }
}

impl Room {
    fn total(&self) -> usize {
        self.free + self.coming + self.missing
    }

    fn write_refusal(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.refusal.iter().try_for_each(|refusal| write!(f, ". For one such pod, {refusal}"))
    }
}

impl fmt::Display for Room {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.total() {
            0 => return f.write_str("it keeps room for no pod"),
            total if total == self.free => write!(f, "the nodes have room for {}", counted(total, "pod")),
            total => write!(f, "the nodes have room for {} of {}", self.free, counted(total, "pod")),
        }?;
        if self.coming > 0 { write!(f, ", and new nodes will have room for {}", self.coming) } else { Ok(()) }
    }
}
