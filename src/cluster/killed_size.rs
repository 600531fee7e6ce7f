//! The memory that an OOM-killed container really had.
//!
//! A pod's status can report the wrong limit. When a container is resized while it is not running, kubelets before
//! 1.37 report the new limit but leave the pod's cgroup at the old limit, where the kills continue. So a resize
//! counts only once the container has been seen to survive with the new size.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Cluster, Originals};
use crate::model::{Container, Kill, Name, Pod, PodSpec, Resize, ResizeState, Resource};

/// A container's memory request and limit, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemorySize {
    pub request: Option<i64>,
    pub limit: Option<i64>,
}

/// Recorded on a pod before a resize gives more memory to a container that is being killed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryBeforeResize {
    pub at: Timestamp,
    pub containers: BTreeMap<Name, MemorySize>,
}

impl MemoryBeforeResize {
    pub const ANNOTATION: &str = "plimsoll.dev/memory-before-resize";
}

impl MemorySize {
    pub fn of(container: &Container) -> Self {
        Self {
            request: container.resources.requests.amount(Resource::Memory).filter(|bytes| *bytes > 0),
            limit: container.limit(Resource::Memory),
        }
    }
}

impl Cluster {
    /// The memory that the container had when it was killed. `None` if the pod has no such container.
    pub fn size_at_kill(&self, pod: &Pod, kill: &Kill) -> Option<MemorySize> {
        let applied = MemorySize::of(pod.applied().container(&kill.container)?);
        Some(match self.size_before_unproven_resize(pod, kill) {
            Some((_, before)) => before,
            // The size before the resize was not recorded, so the lower of the two known sizes is used.
            None if pod.resized_at().is_some_and(|resized| kill.at < resized) => {
                let written = self.written_size(pod, &kill.container)?;
                if written.limit < applied.limit { written } else { applied }
            }
            None => applied,
        })
    }

    /// The resize of a pod whose container has been killed again since it was given more memory.
    pub(super) fn resize_that_did_not_help(&self, pod: &Pod) -> Option<Resize> {
        pod.kills.iter().filter(|kill| pod.is_down_because_of(&kill.container)).find_map(|kill| {
            let (resized, before) = self.size_before_unproven_resize(pod, kill)?;
            let mut applied = PodSpec::clone(&pod.spec);
            let container =
                applied.containers.iter_mut().find(|container| container.name == kill.container)?;
            if kill.started? < resized || before.limit >= container.limit(Resource::Memory) {
                return None;
            }
            let quantity = |bytes| Resource::Memory.quantity(bytes);
            container.resources.requests.set(Resource::Memory, before.request.map(quantity));
            container.resources.limits.set(Resource::Memory, before.limit.map(quantity));
            Some(Resize {
                state: ResizeState::DidNotHelp,
                since: Some(resized),
                message: kill.container.clone(),
                applied: Arc::new(applied),
            })
        })
    }

    /// The time of the last resize and the size before it, if that resize raised the limit and the killed container
    /// has not yet been seen to survive with the new size.
    fn size_before_unproven_resize(&self, pod: &Pod, kill: &Kill) -> Option<(Timestamp, MemorySize)> {
        let is_unready_since = |time| !pod.ready && pod.ready_changed.is_some_and(|changed| changed <= time);
        let record = pod.annotations.get(MemoryBeforeResize::ANNOTATION);
        let (resized, before) = match record.and_then(|json| serde_json::from_str(json).ok()) {
            Some(MemoryBeforeResize { at, containers }) => (at, *containers.get(&kill.container)?),
            // A pod that admission did not size started at its written size.
            None if pod.annotations.get(Pod::SIZED_AT_ADMISSION).is_none() => (
                pod.resized_at().filter(|at| is_unready_since(*at))?,
                self.written_size(pod, &kill.container)?,
            ),
            None => return None,
        };
        let since_resize = kill.at.duration_since(resized);
        let was_down_for_resize = kill.started? >= resized || since_resize < TIME_TO_APPLY;
        let is_same_crash_loop =
            kill.run_time()? < SHORT_RUN && (since_resize < MAX_CRASH_LOOP || is_unready_since(resized));
        let is_raised = before.limit < pod.spec.container(&kill.container)?.limit(Resource::Memory);
        (was_down_for_resize && is_same_crash_loop && is_raised).then_some((resized, before))
    }

    fn written_size(&self, pod: &Pod, container: &str) -> Option<MemorySize> {
        Originals::of(self, pod).restore(&pod.spec).container(container).map(MemorySize::of)
    }
}

/// How long a kubelet may take to apply a resize to a running container.
const TIME_TO_APPLY: SignedDuration = SignedDuration::from_secs(10);
/// A container that runs for longer than this has shown that it can survive with its limit.
const SHORT_RUN: SignedDuration = SignedDuration::from_mins(10);
/// A kill this long after a resize counts as a new problem, unless the pod has been unready the whole time.
const MAX_CRASH_LOOP: SignedDuration = SignedDuration::from_hours(1);
