//! Why a claim cannot be met on a node.

use std::fmt;

use crate::{
    fit::Obstacle,
    model::{Name, counted, truncated},
};

#[derive(Clone, Debug, PartialEq)]
pub enum DeviceProblem {
    /// Holds the kind and the name of the object.
    Missing(&'static str, Name),
    Terminating,
    /// The claim is allocated, and the node cannot reach its devices.
    AllocatedElsewhere,
    /// Fewer devices match than the request needs, even if all were free.
    TooFew {
        request: Name,
        class: Name,
        wanted: usize,
        matching: usize,
        /// The claim's selector that rules out the devices of the class that are missing.
        selector: Option<Name>,
    },
    /// Enough devices match, but other claims have them.
    InUse,
    /// No choice of the free devices meets the constraint on this attribute.
    Constraint(Name),
    /// The requests need more devices together than the node has, or than a claim can hold.
    TooMany,
    /// plimsoll cannot tell what the scheduler would do, for this reason.
    Unjudged(Name),
}

impl DeviceProblem {
    pub(super) fn of(self, claim: &Name) -> Obstacle {
        Obstacle::Devices { claim: claim.clone(), problem: self }
    }

    pub fn label(&self) -> &'static str {
        match self {
            Self::Missing(..) | Self::Terminating => "ResourceClaimMissing",
            Self::AllocatedElsewhere => "ResourceClaimAllocated",
            Self::TooFew { .. } | Self::TooMany => "TooFewDevices",
            Self::InUse => "DevicesInUse",
            Self::Constraint(_) => "DeviceConstraint",
            Self::Unjudged(_) => "ResourceClaims",
        }
    }
}

/// Completes the sentence "resource claim NAME …".
impl fmt::Display for DeviceProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing("ResourceClaim", _) => f.write_str("does not exist"),
            Self::Missing(kind, name) => write!(f, "needs the {kind} {name}, which does not exist"),
            Self::Terminating => f.write_str("is being deleted"),
            Self::AllocatedElsewhere => f.write_str("is allocated to devices that the node cannot reach"),
            Self::TooFew { request, class, wanted, matching, selector } => {
                write!(f, "needs {} of class {class} for its request {request}", counted(*wanted, "device"))?;
                selector.iter().try_for_each(|selector| write!(f, " with {}", quoted(selector)))?;
                if *matching == 0 {
                    f.write_str(", and the node has none")
                } else {
                    write!(f, ", and the node has {matching}")
                }
            }
            Self::InUse => f.write_str("needs devices that other claims have there"),
            Self::Constraint(attribute) => {
                write!(f, "finds no free devices there that meet its constraint on {attribute}")
            }
            Self::TooMany => {
                f.write_str("needs more devices for all requests together than it can have there")
            }
            Self::Unjudged(cause) => write!(f, "cannot be judged, because {cause}"),
        }
    }
}

/// A selector on one line, cut to fit in an event.
pub(super) fn quoted(selector: &str) -> String {
    let line = Vec::from_iter(selector.split_whitespace()).join(" ");
    let kept = truncated(&line, 200);
    format!("the selector `{kept}{}`", if kept.len() < line.len() { "..." } else { "" })
}
