//! Sources of node groups.

pub mod cluster_api;
