//! Replaces nodes by cheaper ones, whatever their utilisation.
//!
//! - `pool` divides the nodes into pools that are small enough to search, and describes a pool by its sizes and prices.
//! - `search` proposes a consolidation, and orders the candidates of an ordinary scale-down by what their removal saves.
//! - `operation` takes a consolidation through its steps. Each old node goes by an ordinary removal.
//! - `notice` has the reasons and the events.

mod notice;
mod operation;
pub(super) mod pool;
mod search;

pub(super) use self::search::{Search, best_to_remove, is_being_right_sized};
pub use self::{
    notice::{ConsolidationNotice, ConsolidationWait, NotConsolidated},
    search::SearchLog,
};
