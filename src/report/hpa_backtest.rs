//! What services under an HPA would have requested, as written and as sized.

use serde::Serialize;

use super::Document;
use crate::recommend::hpa::replay::HpaTotals;

#[derive(Default, Serialize)]
pub struct HpaBacktest {
    traces: Vec<Trace>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Trace {
    name: String,
    hours: f64,
    written: Run,
    sized: Run,
    resizes: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Run {
    core_hours: f64,
    replica_hours: f64,
    hours_at_min_replicas: f64,
    hours_at_max_replicas: f64,
}

impl HpaBacktest {
    pub fn add(&mut self, name: String, totals @ [_, HpaTotals { hours, resizes, .. }]: [HpaTotals; 2]) {
        let [written, sized] = totals.map(|run| Run {
            core_hours: run.core_hours,
            replica_hours: run.replica_hours,
            hours_at_min_replicas: run.hours_at_minimum,
            hours_at_max_replicas: run.hours_at_maximum,
        });
        self.traces.push(Trace { name, hours, written, sized, resizes });
    }

    pub fn is_empty(&self) -> bool {
        self.traces.is_empty()
    }

    pub fn document(&self) -> Document {
        let rows = self.traces.iter().map(|Trace { name, hours, written, sized, resizes }| {
            vec![
                name.clone(),
                format!("{:.0} -> {:.0}", written.core_hours, sized.core_hours),
                format!("{:.0}%", 100.0 * (1.0 - sized.core_hours / written.core_hours)),
                format!("{:.1} -> {:.1}", written.replica_hours / hours, sized.replica_hours / hours),
                format!("{:.1} -> {:.1}", written.hours_at_max_replicas, sized.hours_at_max_replicas),
                resizes.to_string(),
            ]
        });
        let mut page = Document::default();
        let header = ["Trace", "Core-hours", "Saved", "Mean replicas", "Hours at maximum", "Resizes"];
        page.add("Under the HPA; as written -> as sized", &header, rows);
        page
    }
}
