use std::io::{self, IsTerminal};

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Sets up logging to stderr. Without a format, only errors are logged by default, which suits the commands that
/// print a result.
pub fn init(format: Option<LogFormat>) {
    let default = if format.is_some() { "info" } else { "error" };
    let wanted = std::env::var("PLIMSOLL_LOG").unwrap_or_else(|_| default.into());
    // kube logs the whole of any reply that it cannot decode, and that reply could be a Secret.
    let filter = EnvFilter::new(format!("{wanted},kube_client=off"));
    let builder =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).with_target(false);
    match format {
        Some(LogFormat::Json) => builder.json().flatten_event(true).init(),
        _ => builder.with_ansi(io::stderr().is_terminal()).init(),
    }
}
