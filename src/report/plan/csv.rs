//! The plan's sizes for a spreadsheet: one row for each container and resource, in cores and MiB.

use super::{Plan, Workload};
use crate::{
    model::{Quantity, Resource, printable},
    report::Size,
};

impl Plan {
    pub fn csv(&self) -> Result<String, csv::Error> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(HEADER.split(','))?;
        for workload in &self.workloads {
            workload.sizes.iter().try_for_each(|size| writer.write_record(row(workload, size)))?;
        }
        let bytes = writer.into_inner().map_err(csv::IntoInnerError::into_error)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

const HEADER: &str = "namespace,workload,container,resource,unit,pods,usedNow,usedP95,request,proposedRequest,limit,proposedLimit,saved";

fn row(
    workload: &Workload,
    Size { container, resource, usage, current, proposed, .. }: &Size,
) -> Vec<String> {
    let (unit, per_unit) = if *resource == Resource::Cpu { ("cores", 1000.0) } else { ("MiB", 1_048_576.0) };
    let amount = |value: Option<Quantity>| value.map(|it| resource.amount(it) as f64 / per_unit);
    let saved = (amount(current.request).unwrap_or(0.0) - amount(proposed.request).unwrap_or(0.0))
        * workload.replicas as f64;
    let amounts =
        [usage.now, usage.p95, current.request, proposed.request, current.limit, proposed.limit].map(amount);
    let numbers = [Some(workload.replicas as f64)].into_iter().chain(amounts).chain([Some(saved)]);
    let numbers = numbers
        .map(|number| number.map(|it| ((it * 1000.0).round() / 1000.0).to_string()).unwrap_or_default());
    [&*workload.namespace, &workload.target, container, resource.name(), unit]
        .map(as_text)
        .into_iter()
        .chain(numbers)
        .collect()
}

/// A spreadsheet would run a cell that begins like a formula.
fn as_text(text: &str) -> String {
    let text = printable(text).replace('\n', " ");
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}
