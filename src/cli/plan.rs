//! `plimsoll plan`: prints the decisions that the daemon would make now.

use clap::{Args, ValueEnum};

use super::{CommandError, output::Output, print, selection::Selection};
use crate::report::{Plan, Usage};

#[derive(Args)]
#[command(after_help = "Examples:
  plimsoll plan -n shop
  plimsoll plan --all-workloads --prometheus http://127.0.0.1:9090
  plimsoll plan -f dump.json -o json")]
pub struct Arguments {
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
    Yaml,
    Markdown,
    Csv,
}

pub async fn execute(Arguments { output, selection }: Arguments) -> Result<(), CommandError> {
    let snapshot = selection.read().await?;
    let usage = Usage { samples: &snapshot.usage.samples, histories: &snapshot.histories };
    let plan = Plan::new(&snapshot.forecast(), usage, selection.all_workloads, |name| selection.shows(name));
    match output {
        Format::Table => Output::Table.print(&plan, Plan::document),
        Format::Json => Output::Json.print(&plan, Plan::document),
        Format::Yaml => Output::Yaml.print(&plan, Plan::document),
        Format::Markdown => Output::Markdown.print(&plan, Plan::document),
        Format::Csv => print(&plan.csv().map_err(CommandError::at_run_time)?),
    }?;
    snapshot.report_rejected()
}
