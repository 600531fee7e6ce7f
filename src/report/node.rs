//! Summarises the scale-down decision on a node, in the form that all reports share.

use serde::Serialize;

use super::{Reason, Tone};
use crate::{
    model::Name,
    plan::scale_down::{KeepReason, NodeDecision, NodeVerdict},
};

#[derive(Serialize)]
pub struct NodeSummary {
    pub group: Option<Name>,
    pub action: &'static str,
    #[serde(flatten)]
    pub why: Reason,
    #[serde(skip)]
    pub tone: Tone,
}

impl NodeSummary {
    pub fn new(NodeVerdict { group, decision, .. }: &NodeVerdict) -> Self {
        let (action, tone) = match decision {
            NodeDecision::Goes(_) => ("remove", Tone::Active),
            NodeDecision::Waits(_) => ("wait", Tone::Active),
            NodeDecision::Stays(KeepReason::Pod(..) | KeepReason::Failed(_)) => ("keep", Tone::Blocked),
            NodeDecision::Stays(_) => ("keep", Tone::Plain),
        };
        Self { group: group.clone(), action, why: Reason::new(decision.label(), decision), tone }
    }
}
