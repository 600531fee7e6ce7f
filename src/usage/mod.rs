//! Where usage samples come from.

pub mod metrics_api;
