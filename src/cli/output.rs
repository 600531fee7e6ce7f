//! How a report reaches its reader, and what is shown while it takes long.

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
}

impl Output {
    pub fn print<R: Serialize>(self, report: &R, document: fn(&R) -> Document) -> Result<(), CommandError> {
        print(&match self {
            Self::Table => terminal().show(&document(report)),
            Self::Json => serde_json::to_string_pretty(report).map_err(CommandError::at_run_time)?,
            Self::Yaml => yaml::to_string(report).map_err(CommandError::at_run_time)?,
        })
    }
}

fn terminal() -> Terminal {
    let asked = std::env::var("COLUMNS").ok().and_then(|it| it.parse().ok()).filter(|it| *it > 0);
    let width = Term::stdout().size_checked().map(|(_, columns)| columns.into()).or(asked);
    let has_colour = io::stdout().is_terminal() && console::colors_enabled();
    Terminal { width: width.unwrap_or(Terminal::FILE.width), has_colour }
}

/// On stderr, and only if that is a terminal. It vanishes when it is dropped.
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
