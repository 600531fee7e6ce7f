//! The planning of updates, scale-ups and removals.

pub mod resize;
pub mod scale_down;
pub mod scale_up;
