//! Keeps a group's record: its open order, and its back-off after a failure.

use jiff::{SignedDuration, Timestamp};

use crate::{
    config::NodeSettings,
    model::{NodeGroup, exponential_backoff},
    state::{Backoff, BackoffReason, GroupRecord, Order},
};

/// Records that plimsoll has raised a group's target size to `to`.
pub fn note_resize(record: &mut GroupRecord, resized: &NodeGroup, to: u32, now: Timestamp) {
    let from = resized.target;
    if record.grown_from.is_none() {
        let nodeless =
            resized.present().filter(|instance| instance.node.is_none()).map(|instance| instance.id.clone());
        record.failed_before = nodeless.chain(record.blamed.iter().cloned()).collect();
    }
    record.grown_from = Some(record.grown_from.map_or(from, |earlier| earlier.min(from)));
    note_order(record, to, now);
    record.own_order = record.order;
}

/// Records that nodes are on their way to reach this target size, whoever ordered them.
pub(super) fn note_order(record: &mut GroupRecord, target: u32, now: Timestamp) {
    let earlier = record.order.unwrap_or(Order { opened: now, raised: now, target });
    record.order =
        Some(Order { raised: if target > earlier.target { now } else { earlier.raised }, target, ..earlier });
}

/// The back-off doubles with each failure, unless the failure comes during a back-off.
pub fn back_off(
    record: &mut GroupRecord,
    settings: &NodeSettings,
    reason: BackoffReason,
    cause: String,
    now: Timestamp,
) -> Backoff {
    let [initial, max] =
        [settings.backoff.initial, settings.backoff.max].map(|it| SignedDuration::from_secs(it.seconds()));
    let length = record.backoff.as_ref().map_or(initial, |earlier| {
        exponential_backoff(earlier.until.duration_since(earlier.failed), (now >= earlier.until).into(), max)
    });
    let until = now.checked_add(length.max(initial)).unwrap_or(now);
    record.backoff.insert(Backoff { failed: now, until, reason, cause }).clone()
}
