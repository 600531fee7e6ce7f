//! Fills the cache: from the API server by list and watch, or from files.

mod accounts;
mod api_error;
mod checkpoints;
mod connection;
mod custom;
mod discovery;
mod dump;
pub mod files;
mod items;
mod list;
pub mod manifests;
mod store;
pub mod traces;
mod watch;

pub use accounts::AccountReviews;
pub use api_error::ApiError;
pub use checkpoints::{checkpoints_in, read_checkpoints};
pub use connection::{ConnectError, Connection};
pub use custom::{read_infrastructure, read_scales};
pub use discovery::resize_support;
pub use items::read_items;
pub use list::list_into;
pub use store::{FeedState, Store};
pub use watch::follow;
