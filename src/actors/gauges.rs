//! The leader's gauges. An actor replaces all series of a metric at once, so a series disappears with its object. All
//! the gauges disappear when this replica stops leading.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::watch;

use crate::capacity::WorkloadCost;

pub type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Default)]
pub struct Gauges {
    series: watch::Sender<BTreeMap<&'static str, Vec<(Labels, f64)>>>,
    /// These are too many to keep as text.
    workload_costs: watch::Sender<Arc<[WorkloadCost]>>,
}

impl Gauges {
    pub fn set(&self, name: &'static str, value: impl Into<f64>) {
        self.set_all(name, [(Labels::new(), value.into())]);
    }

    pub fn set_all(&self, name: &'static str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let series = series.into_iter().collect();
        self.series.send_modify(|all| drop(all.insert(name, series)));
    }

    pub fn read(&self) -> BTreeMap<&'static str, Vec<(Labels, f64)>> {
        self.series.borrow().clone()
    }

    /// The value of a metric that has no labels.
    pub fn value(&self, name: &str) -> Option<f64> {
        Some(self.series.borrow().get(name)?.first()?.1)
    }

    pub fn set_workload_costs(&self, costs: Arc<[WorkloadCost]>) {
        self.workload_costs.send_replace(costs);
    }

    pub fn workload_costs(&self) -> Arc<[WorkloadCost]> {
        self.workload_costs.borrow().clone()
    }
}

/// A gauge that counts objects by a `reason` label. A reason that no longer occurs is reported as zero.
pub(super) struct CountsByReason {
    metric: &'static str,
    counts: BTreeMap<&'static str, u32>,
}

impl CountsByReason {
    pub fn new(metric: &'static str) -> Self {
        Self { metric, counts: BTreeMap::new() }
    }

    pub fn publish(&mut self, gauges: &Gauges, reasons: impl Iterator<Item = &'static str>) {
        self.counts.values_mut().for_each(|count| *count = 0);
        reasons.for_each(|reason| *self.counts.entry(reason).or_default() += 1);
        let series =
            self.counts.iter().map(|(reason, count)| (vec![("reason", (*reason).into())], (*count).into()));
        gauges.set_all(self.metric, series);
    }
}
