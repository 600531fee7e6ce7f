//! An in-place resize that a pod's spec asks for and its containers do not have yet.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Name, PodSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct Resize {
    pub state: ResizeState,
    pub since: Option<Timestamp>,
    /// The kubelet's message.
    pub message: Name,
    /// The spec with the resources that the containers actually have.
    pub applied: Arc<PodSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResizeState {
    /// The kubelet has not answered.
    Asked,
    InProgress,
    /// The node has no room for the new size at present.
    Deferred,
    /// The node can never provide the new size.
    Infeasible,
    /// The runtime reported an error, and the kubelet keeps trying.
    Failing,
    /// The status shows the larger memory limit, but the container is still killed as it starts.
    DidNotHelp,
}

impl Resize {
    /// The pod annotation that records when plimsoll last requested a resize. If the kubelet does not answer, no
    /// other timestamp shows how long the resize has waited.
    pub const ANNOTATION: &str = "plimsoll.dev/resized-at";
}

/// How far the API server supports in-place resize.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ResizeSupport {
    None,
    /// Before 1.34, a memory limit can fall only with a restart.
    Limited,
    #[default]
    Full,
}
