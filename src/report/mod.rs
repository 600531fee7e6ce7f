//! Reports of the daemon's decisions, for people and for scripts. The serialised field names are a stable
//! interface.
//!
//! A [`Forecast`] runs the daemon's decisions once. Each report is built from the forecast, and is either
//! serialised or turned into a [`Document`], which both the terminal and the dashboard can show.

mod backtest;
mod costs;
mod document;
mod explanation;
pub mod export;
mod forecast;
mod hpa_backtest;
pub mod html;
mod markdown;
mod node;
mod pending;
mod plan;
mod sizes;
mod spare_room;
mod terminal;
mod usage;

use serde::Serialize;

pub use self::{
    backtest::{Backtest, ScoredTrace},
    costs::Costs,
    document::{Document, Section, Tone},
    explanation::{Explanation, Subject},
    forecast::{Forecast, note_on_switches},
    hpa_backtest::HpaBacktest,
    plan::Plan,
    sizes::{RequestTotals, Size, Sizes},
    terminal::Terminal,
    usage::Usage,
};
use crate::{cluster::Cluster, config::Settings, model::Owner, sizing::Sizer};

/// A machine-readable reason with its message, as in a Kubernetes condition.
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

struct Sizers<'a> {
    /// Gives the size of a new pod, including any start-up boost.
    at_admission: Sizer<'a>,
    /// Gives the size without start-up boosts.
    once_started: Sizer<'a>,
}

impl<'a> Sizers<'a> {
    fn new(cluster: &'a Cluster, settings: &'a Settings) -> Self {
        Self {
            at_admission: Sizer::new(cluster, settings),
            once_started: Sizer::new(cluster, settings).without_boosts(),
        }
    }
}

/// `KIND/NAMESPACE/NAME`, which `plimsoll explain` accepts.
fn full_name(Owner { kind, key }: &Owner) -> String {
    format!("{}/{key}", kind.name())
}
