//! `plimsoll report`: prints what a period cost.

use std::path::PathBuf;

use clap::Args;
use jiff::Timestamp;

use super::{CommandError, output::Output, period, print_diagnostic, prometheus_failed, with_prometheus_url};
use crate::{
    actors,
    config::{Period, Settings},
    model::Name,
    report::Costs,
    usage::prometheus::costs,
};

#[derive(Args)]
#[command(after_help = "Examples:
  plimsoll report --prometheus http://127.0.0.1:9090
  plimsoll report --prometheus http://127.0.0.1:9090 --since 7d -n shop -o json")]
pub struct Arguments {
    /// A Prometheus that has scraped the daemon
    #[arg(long, value_name = "URL")]
    prometheus: String,
    /// The length of the period
    #[arg(long, value_name = "DURATION", value_parser = period, default_value = "30d")]
    since: Period,
    /// The end of the period, as in 2027-01-01T12:00:00Z. A date means its start, in UTC [default: now]
    #[arg(long, value_name = "TIME", value_parser = time_or_date)]
    until: Option<Timestamp>,
    /// List only these namespaces [default: all]
    #[arg(short, long = "namespace", value_name = "NAMESPACE", value_delimiter = ',', value_parser = super::namespace)]
    namespaces: Vec<Name>,
    /// Take Prometheus's credentials and matchers from these settings
    #[arg(long, env = "PLIMSOLL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
}

fn time_or_date(text: &str) -> Result<Timestamp, &'static str> {
    (text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()))
        .map_err(|_| "expected a date such as 2027-01-01, or a time such as 2027-01-01T12:00:00Z")
}

pub async fn execute(
    Arguments { prometheus, since, until, namespaces, config, output }: Arguments,
) -> Result<(), CommandError> {
    let settings = config.map_or_else(|| Ok(Settings::default()), |path| actors::settings::read_file(&path));
    let source = with_prometheus_url(Some(&prometheus), settings.map_err(CommandError::bad_input)?)?
        .recommender
        .prometheus;
    let until = until.unwrap_or_else(Timestamp::now).as_second().max(0);
    let recorded = costs::read(&source, (until - since.0.as_secs()).max(0), until).await;
    let recorded = recorded.map_err(|cause| prometheus_failed(&source, &cause))?.ok_or_else(|| {
        CommandError::AtRunTime(format!(
            "Prometheus at {} has no plimsoll_cluster_hourly_cost in that period of {since}; have it scrape the daemon's /metrics",
            source.url
        ))
    })?;
    for name in namespaces.iter().filter(|name| recorded.workloads.keys().all(|[known, ..]| known != *name)) {
        print_diagnostic(
            "warning",
            format!("Prometheus has no costs of the namespace {name} in that period"),
        );
    }
    output.print(
        &Costs::new(&recorded, since.0, |name| namespaces.is_empty() || namespaces.contains(name)),
        Costs::document,
    )
}
