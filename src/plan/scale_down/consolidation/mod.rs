//! Replaces nodes by cheaper ones, whatever their utilisation.
//!
//! - `pool` divides the nodes into pools that are small enough to search, and describes a pool by its sizes and prices.
//! - `search` takes the pools in turn once `right_sizing` has ended, and `proposal` finds a pool's best consolidation.
//! - `ordering` orders the candidates of an ordinary scale-down by what their removal saves.
//! - `operation` takes a consolidation through its steps. Each old node goes by an ordinary removal.
//! - `notice` has the reasons and the events.

mod notice;
mod operation;
mod ordering;
pub(super) mod pool;
mod proposal;
mod right_sizing;
mod search;

pub use self::{
    notice::{ConsolidationNotice, ConsolidationWait, NotConsolidated},
    search::SearchLog,
};
pub(super) use self::{
    ordering::best_to_remove,
    right_sizing::{is_being_right_sized, is_too_early_to_choose},
    search::Search,
};
