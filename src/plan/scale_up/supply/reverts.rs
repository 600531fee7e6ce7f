//! Notices when something else undoes plimsoll's resize of a group, as a GitOps tool or a ClusterClass does.

use jiff::{SignedDuration, Timestamp};

use super::back_off;
use crate::{
    config::NodeSettings,
    model::NodeGroup,
    state::{Backoff, BackoffReason, GroupRecord, OwnResize},
};

/// Returns the back-off, if one begins. A person may undo one resize for good reasons, so it takes two reverts in a
/// row to stop plimsoll, unless a scale-up is reverted before its nodes have come.
pub fn check(
    record: &mut GroupRecord,
    group: &NodeGroup,
    settings: &NodeSettings,
    now: Timestamp,
) -> Option<Backoff> {
    record.no_removals_until.take_if(|until| now >= *until);
    let resize = record.last_resize.as_mut()?;
    let OwnResize { at, from, to, .. } = *resize;
    let (age, was_raised) = (now.duration_since(at), to > from);
    let is_back = if was_raised { group.target <= from } else { group.target >= from };
    resize.version.take_if(|_| !is_back);
    let may_predate_resize =
        resize.version.as_ref() == Some(&group.version) && age < OwnResize::MAX_LISTING_LAG;
    if !is_back || may_predate_resize {
        if age >= WATCHED_FOR {
            (record.last_resize, record.reverts) = (None, 0);
        }
        return None;
    }
    record.last_resize = None;
    record.reverts = if age < WATCHED_FOR { record.reverts.saturating_add(1) } else { 0 };
    if was_raised && (record.reverts > 1 || record.order.is_some()) {
        let cause = format!(
            "something else set its size back to {} after plimsoll had raised it to {to}; take the size out of Git, or \
             whatever else sets it",
            group.target
        );
        return Some(back_off(record, settings, BackoffReason::ResizeReverted, cause, now));
    } else if record.reverts > 1 {
        record.no_removals_until = now.checked_add(settings.backoff.reset_after.0).ok();
    }
    None
}

const WATCHED_FOR: SignedDuration = SignedDuration::from_mins(15);
