//! What the planner remembers of a ProvisioningRequest until its status says that it is provisioned.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::Name;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Provisioning {
    /// The request's UID, since a later request may have the same name.
    pub uid: Name,
    pub failures: u32,
    pub retry_at: Option<Timestamp>,
    /// Set while every pod of the request has room, on nodes that exist or are on their way.
    pub attempt: Option<ProvisioningAttempt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProvisioningAttempt {
    pub began: Timestamp,
    /// By group, how many nodes have been ordered for the request.
    pub ordered: BTreeMap<Name, u32>,
}

/// Nodes that were ordered for a request which has not got all of its nodes. They are removed even if scale-down is off.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TakeBack {
    /// The nodes register between these times.
    pub since: Timestamp,
    pub until: Timestamp,
    /// The most nodes that are left to remove.
    pub nodes: u32,
}
