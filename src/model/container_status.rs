//! Decodes one container's status: whether it has stopped, and whether the kernel killed it.

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::{Kill, Name, Requirements, ResourceList};

/// A container that has stopped at least once, other than by completing its work.
#[derive(Clone, Debug, PartialEq)]
pub struct Restart {
    pub container: Name,
    pub count: u32,
    pub last_stop: Timestamp,
    pub state: RunState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunState {
    Running { since: Option<Timestamp> },
    Stopped,
    CrashLoopBackOff,
}

impl Restart {
    pub fn is_running(&self) -> bool {
        matches!(self.state, RunState::Running { .. })
    }

    /// Whether the container has stopped more than once.
    pub fn is_repeated(&self) -> bool {
        self.count >= 2 || self.state == RunState::CrashLoopBackOff
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ContainerStatus {
    pub name: Name,
    state: State,
    last_state: State,
    restart_count: u32,
    pub resources: Option<Requirements>,
    pub allocated_resources: ResourceList,
}

#[derive(Default, Deserialize)]
struct State {
    running: Option<Running>,
    waiting: Option<Waiting>,
    terminated: Option<Termination>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Running {
    started_at: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Waiting {
    reason: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Termination {
    reason: String,
    message: String,
    exit_code: Option<i32>,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
}

impl ContainerStatus {
    /// The OOM kills that the status shows, whether the container is running, waiting or terminated.
    ///
    /// `grace_period` is how long the kubelet would wait before sending SIGKILL itself.
    pub fn kills(&self, grace_period: SignedDuration) -> impl Iterator<Item = Kill> {
        let terminations =
            [&self.last_state, &self.state].into_iter().filter_map(|state| state.terminated.as_ref());
        terminations.filter_map(move |termination| {
            let at = termination.finished_at?;
            let failed_to_start =
                termination.reason == "StartError" && termination.message.contains("OOM-killed");
            // containerd often reports an OOM kill soon after a start as a plain `Error`. A failed probe also ends
            // in SIGKILL, but only after the grace period.
            let is_unreported_kill = termination.reason == "Error"
                && termination.exit_code == Some(SIGKILL_EXIT_CODE)
                && termination
                    .started_at
                    .is_some_and(|start| at.duration_since(start) < grace_period.min(SOON_AFTER_START));
            (termination.reason == "OOMKilled" || failed_to_start || is_unreported_kill).then(|| Kill {
                container: self.name.clone(),
                at,
                usage_at_eviction: None,
                started: if failed_to_start { Some(at) } else { termination.started_at },
            })
        })
    }

    /// `None` if the container has never stopped, or has exited with code 0 and stays stopped.
    pub fn restart(&self) -> Option<Restart> {
        let State { running, waiting, terminated } = &self.state;
        if terminated.as_ref().is_some_and(|termination| termination.exit_code == Some(0)) {
            return None;
        }
        Some(Restart {
            last_stop: terminated.as_ref().or(self.last_state.terminated.as_ref())?.finished_at?,
            container: self.name.clone(),
            count: self.restart_count,
            state: match (running, waiting) {
                (Some(running), _) => RunState::Running { since: running.started_at },
                (_, Some(waiting)) if waiting.reason == "CrashLoopBackOff" => RunState::CrashLoopBackOff,
                _ => RunState::Stopped,
            },
        })
    }

    pub fn is_running(&self) -> bool {
        self.state.running.is_some()
    }
}

const SIGKILL_EXIT_CODE: i32 = 137;
const SOON_AFTER_START: SignedDuration = SignedDuration::from_secs(10);
