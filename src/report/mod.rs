//! Decisions gathered for people and scripts to read. The serialised field names are a stable interface.
//!
//! A [`Forecast`] runs the daemon's decisions once. Each report is drawn from it, and becomes either
//! data or a [`Document`], which the terminal and the dashboard both show.

mod backtest;
mod document;
mod explanation;
mod forecast;
pub mod html;
mod node;
mod plan;
mod sizes;
mod terminal;

use serde::Serialize;

pub use self::{
    backtest::Backtest,
    document::{Document, Section, Tone},
    explanation::{Explanation, Subject},
    forecast::Forecast,
    plan::Plan,
    sizes::{RequestTotals, Size, Sizes},
    terminal::Terminal,
};
use crate::model::Owner;

#[derive(Clone, Serialize)]
struct Reason {
    reason: String,
    message: String,
}

impl Reason {
    fn new(reason: &str, message: impl ToString) -> Self {
        Self { reason: reason.into(), message: message.to_string() }
    }
}

/// As `explain` takes it.
fn full_name(Owner { kind, key }: &Owner) -> String {
    format!("{}/{key}", kind.name())
}
