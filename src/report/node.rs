//! What becomes of a node, as every report gives it.

use serde::Serialize;

use super::{Reason, Tone};
use crate::{
    disruption::scale_down::{Fate, Need, NodeVerdict},
    model::Name,
};

#[derive(Serialize)]
pub struct NodeFate {
    pub group: Option<Name>,
    pub action: &'static str,
    #[serde(flatten)]
    pub why: Reason,
    #[serde(skip)]
    pub tone: Tone,
}

impl NodeFate {
    pub fn new(NodeVerdict { group, fate, .. }: &NodeVerdict) -> Self {
        let (action, tone) = match fate {
            Fate::Goes(_) => ("remove", Tone::Active),
            Fate::Waits(_) => ("wait", Tone::Active),
            Fate::Stays(Need::Pod(..) | Need::Failed(_)) => ("keep", Tone::Blocked),
            Fate::Stays(_) => ("keep", Tone::Plain),
        };
        Self { group: group.clone(), action, why: Reason::new(fate.label(), fate), tone }
    }
}
