//! Advances a stored operation through its steps. Each kind of operation defines what its steps wait for.

use jiff::{SignedDuration, Timestamp};

use crate::state::{Operation, Step};

/// A step that is not done yet. `Status` says what the step waits for, and `Ending` why an operation ends early.
pub struct Wait<Status, Ending> {
    pub status: Status,
    /// Counted from when the step began or last made progress.
    pub timeout: SignedDuration,
    pub when_overdue: Overdue<Status, Ending>,
}

/// What happens when a step times out.
pub enum Overdue<Status, Ending> {
    /// Skip to the next step.
    Skip,
    End(Ending),
    /// Keep waiting, and report this status. This is for a step that can be neither skipped nor undone.
    KeepWaiting(Status),
}

/// `Ok(None)` means that the step is done.
pub type Progress<Status, Ending> = Result<Option<Wait<Status, Ending>>, Ending>;

/// Moves an operation to its first step that is not done, and returns what that step waits for. `Ok(None)` means
/// that every step is done.
///
/// While the operation can be undone, the earlier steps for which `Step::is_rechecked` holds are checked again.
pub fn advance<Target, Status, Ending>(
    operation: &mut Operation<Target>,
    now: Timestamp,
    check: impl Fn(Step, &Operation<Target>) -> Progress<Status, Ending>,
) -> Result<Option<Status>, Ending> {
    let (done, can_go_back) = (operation.steps_done(), operation.can_be_undone());
    for (at, step) in operation.steps.clone().into_iter().enumerate() {
        if at < done && !(can_go_back && step.is_rechecked()) {
            continue;
        }
        let Some(Wait { status, timeout, when_overdue }) = check(step, operation)? else { continue };
        operation.go_to(step, now);
        match when_overdue {
            _ if now.duration_since(operation.progressed) < timeout => return Ok(Some(status)),
            Overdue::Skip => {}
            Overdue::End(ending) => return Err(ending),
            Overdue::KeepWaiting(status) => return Ok(Some(status)),
        }
    }
    Ok(None)
}
