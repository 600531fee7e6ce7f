//! The scores of models over recorded usage, side by side.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Document;
use crate::{api::Model, model::counted, recommend::replay::ReplayTotals};

/// The result of replaying one trace through one model.
pub struct ScoredTrace {
    pub name: String,
    pub model: Model,
    pub totals: ReplayTotals,
}

#[derive(Serialize)]
pub struct Backtest {
    total: Vec<Scores>,
    /// Scores for each set of traces whose names share a prefix, up to the first `-` or `_`.
    sets: Vec<Scores>,
    traces: Vec<Scores>,
}

/// One model's scores over one or more traces. Slacks and overruns are fractions from 0 to 1.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Scores {
    name: String,
    model: Model,
    traces: u64,
    cpu_slack: f64,
    cpu_overrun: f64,
    memory_slack: f64,
    memory_overrun: f64,
    resizes_per_week: f64,
    samples: u64,
    samples_over_cpu: u64,
    days: u64,
    days_over_memory: u64,
    resizes: u64,
}

impl Backtest {
    pub fn new(scored: &[ScoredTrace]) -> Self {
        let by = |group: fn(&str) -> &str| {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            scored.iter().for_each(|ScoredTrace { name, model, totals }| {
                groups.entry((group(name), *model)).or_default().push(*totals)
            });
            groups
                .into_iter()
                .map(|((name, model), totals)| Scores::new(name, model, totals.into_iter().sum()))
                .collect()
        };
        Self {
            total: by(|_| "all"),
            sets: by(|name| name.split(['-', '_']).next().unwrap_or(name)),
            traces: by(|name| name),
        }
    }

    pub fn document(&self) -> Document {
        let models = self.total.len();
        // Break the total down by trace, or else by set, if that gives each model a few rows.
        let breakdown = [&self.traces, &self.sets]
            .into_iter()
            .find(|scores| (2 * models..=MAX_BREAKDOWN_ROWS * models).contains(&scores.len()));
        let percent = |share: f64| format!("{:.2}%", share * 100.0);
        let rows = self.total.iter().chain(breakdown.into_iter().flatten()).map(|scores| {
            let name = if scores.traces == 1 {
                scores.name.clone()
            } else {
                format!("{} ({})", scores.name, scores.traces)
            };
            let shares = [scores.cpu_slack, scores.cpu_overrun, scores.memory_slack, scores.memory_overrun]
                .map(percent);
            [&[name, scores.model.to_string()][..], &shares, &[format!("{:.2}", scores.resizes_per_week)]]
                .concat()
        });
        let mut page = Document::default();
        let header = ["Traces", "Model", "CPU slack", "Overrun", "Mem slack", "Overrun", "Resizes"];
        page.add("Scores; lower is better", &header, rows);
        if let [classic, adaptive] = &self.total[..] {
            let change = |from: f64, to: f64| {
                format!(
                    "{:.1}% {}",
                    (to - from).abs() / from.max(f64::MIN_POSITIVE) * 100.0,
                    if to <= from { "less" } else { "more" }
                )
            };
            let [cpu, memory] = [
                change(classic.cpu_slack, adaptive.cpu_slack),
                change(classic.memory_slack, adaptive.memory_slack),
            ];
            page.closing
                .push(format!("Against classic, adaptive has {cpu} CPU slack and {memory} memory slack."));
        }
        let days = counted(self.total.first().map_or(0, |scores| scores.days as usize), "workload-day");
        page.closing.push(format!(
            "Over {days}. Slack is the idle share of the request. Overrun is the share of samples (CPU) or of days \
             (memory) above it. Resizes are per workload and week."
        ));
        page
    }
}

impl Scores {
    fn new(name: &str, model: Model, totals: ReplayTotals) -> Self {
        let ReplayTotals { traces, slack, samples, samples_over_cpu, days, days_over_memory, resizes } =
            totals;
        let per = |amount: f64, count: u64| amount / count.max(1) as f64;
        Self {
            name: name.into(),
            model,
            traces,
            cpu_slack: per(slack.cpu, traces),
            cpu_overrun: per(samples_over_cpu as f64, samples),
            memory_slack: per(slack.memory, traces),
            memory_overrun: per(days_over_memory as f64, days),
            resizes_per_week: per(7.0 * resizes as f64, days),
            samples,
            samples_over_cpu,
            days,
            days_over_memory,
            resizes,
        }
    }
}

const MAX_BREAKDOWN_ROWS: usize = 12;
