//! Fills the cache: from the API server by list and watch, or from files.

mod connection;
mod failure;
pub mod files;
mod list;
mod scale;
mod store;
mod watch;

pub use connection::{ConnectError, Connection};
pub use failure::Failure;
pub use list::list_into;
pub use scale::read_scales;
pub use store::{FeedState, Store};
pub use watch::follow;
