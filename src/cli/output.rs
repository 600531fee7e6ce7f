//! Prints a report in the chosen format, and shows progress during slow steps.

use std::io::{self, IsTerminal};

use clap::ValueEnum;
use console::Term;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::{CommandError, print};
use crate::{
    api::yaml,
    report::{Document, Terminal},
};

#[derive(Clone, Copy, ValueEnum)]
pub enum Output {
    Table,
    Json,
    Yaml,
    Markdown,
}

impl Output {
    /// Prints the report as JSON or YAML, or as the tables that `document` makes of it.
    pub fn print<R: Serialize>(self, report: &R, document: fn(&R) -> Document) -> Result<(), CommandError> {
        print(&match self {
            Self::Table => terminal().show(&document(report)),
            Self::Markdown => document(report).markdown(),
            Self::Json => serde_json::to_string_pretty(report).map_err(CommandError::at_run_time)?,
            Self::Yaml => yaml::to_string(report).map_err(CommandError::at_run_time)?,
        })
    }
}

fn terminal() -> Terminal {
    let from_environment =
        std::env::var("COLUMNS").ok().and_then(|text| text.parse().ok()).filter(|width| *width > 0);
    let width = Term::stdout().size_checked().map(|(_, columns)| columns.into()).or(from_environment);
    let has_colour = io::stdout().is_terminal() && console::colors_enabled();
    Terminal { width: width.unwrap_or(Terminal::FILE.width), has_colour }
}

/// A progress bar on stderr, shown only if that is a terminal. The bar is cleared when it is dropped.
pub fn progress(what: &'static str, steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}").unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(steps as u64)
        .with_style(style)
        .with_message(what)
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
