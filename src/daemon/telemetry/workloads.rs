//! The series of each workload's cost, which `plimsoll report` reads.

use std::sync::Arc;

use super::{heading, write_line};
use crate::capacity::WorkloadCost;

/// Each chunk is rendered only when it is sent.
pub fn chunks(costs: Arc<[WorkloadCost]>) -> impl Iterator<Item = String> {
    let count = costs.len();
    let chunks = FAMILIES
        .into_iter()
        .flat_map(move |family| (0..count).step_by(PER_CHUNK).map(move |from| (family, from)));
    chunks.map(move |((name, value), from)| {
        let mut lines = if from == 0 { heading(name) } else { String::new() };
        for cost @ WorkloadCost { workload, .. } in costs[from..].iter().take(PER_CHUNK) {
            let labels = [
                ("workload_namespace", &*workload.key.namespace),
                ("workload_kind", workload.kind.name()),
                ("workload_name", &workload.key.name),
            ];
            write_line(&mut lines, name, &labels, value(cost));
        }
        lines
    })
}

type Family = (&'static str, fn(&WorkloadCost) -> f64);

const FAMILIES: [Family; 2] =
    [("plimsoll_workload_hourly_cost", |it| it.cost.get()), ("plimsoll_workload_pods", |it| it.pods.into())];
const PER_CHUNK: usize = 500;
