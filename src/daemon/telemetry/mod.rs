//! The `/metrics` page. Series that describe the cluster are computed at scrape time, so they always match the cache
//! and disappear with their objects.

mod process;
mod series;
mod vpas;
mod workloads;

use std::{collections::BTreeMap, fmt::Write, iter, time::Duration};

use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use tokio_util::sync::CancellationToken;

use super::leadership::Role;
use crate::{actors::ActorContext, cluster::Kind};

pub fn install() -> Result<PrometheusHandle, BuildError> {
    let buckets = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];
    let handle = PrometheusBuilder::new().set_buckets(&buckets)?.install_recorder()?;
    for (name, help) in series::all() {
        match series::kind(name) {
            "counter" => metrics::describe_counter!(name, help),
            "histogram" => metrics::describe_histogram!(name, help),
            _ => metrics::describe_gauge!(name, help),
        }
    }
    metrics::gauge!("plimsoll_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    metrics::gauge!("process_start_time_seconds").set(jiff::Timestamp::now().as_second() as f64);
    Ok(handle)
}

/// Renders the page as chunks of text, so that it can be streamed.
pub fn render(
    handle: &PrometheusHandle,
    context: &ActorContext,
    role: &Role,
) -> impl Iterator<Item = String> + use<> {
    let mut per_vpa = None;
    let (mut page, cluster) = (Page::default(), context.store.snapshot());
    for kind in Kind::all() {
        let unreadable = cluster.unreadable().filter(|(other, ..)| *other == kind).count();
        page.add("plimsoll_cache_objects", &[("kind", &kind.to_string())], cluster.count(kind) as f64);
        page.add("plimsoll_cache_unreadable_objects", &[("kind", &kind.to_string())], unreadable as f64);
    }
    for (kind, age) in context.store.ages() {
        page.add("plimsoll_cache_age_seconds", &[("kind", &kind.to_string())], age.as_secs_f64());
    }
    let autoscaler_kinds =
        context.settings().map_or(&[][..], |settings| Kind::of_cluster_autoscaler(&settings.nodes));
    page.add(
        "plimsoll_cache_live",
        &[],
        context.store.live(Kind::CORE).and(context.store.live(autoscaler_kinds)).is_ok().into(),
    );
    page.add("plimsoll_dry_run", &[], context.settings().is_some_and(|settings| settings.dry_run).into());
    page.add("plimsoll_leader", &[], matches!(role, Role::Leader { .. }).into());
    process::measure(&mut page);
    if let Role::Leader { gauges, .. } = role {
        for (name, series) in gauges.read() {
            for (labels, value) in series {
                page.add(
                    name,
                    &labels.iter().map(|(key, value)| (*key, &**value)).collect::<Vec<_>>(),
                    value,
                );
            }
        }
        let totals = vpas::measure(&mut page, &cluster);
        per_vpa = context
            .settings()
            .filter(|settings| settings.metrics.per_vpa)
            .map(|_| vpas::per_vpa_chunks(totals).chain(workloads::chunks(gauges.workload_costs())));
    }
    iter::once(page.append_to(handle.render())).chain(per_vpa.into_iter().flatten())
}

/// Drains the histograms' samples periodically. Otherwise they would pile up in memory when nothing scrapes the daemon.
pub async fn upkeep(handle: PrometheusHandle, stopping: CancellationToken) {
    while stopping.run_until_cancelled(tokio::time::sleep(Duration::from_secs(10))).await.is_some() {
        handle.run_upkeep();
    }
}

/// The lines of each metric family, by name, in Prometheus's text format.
#[derive(Default)]
struct Page(BTreeMap<&'static str, String>);

impl Page {
    fn add(&mut self, name: &'static str, labels: &[(&str, &str)], value: f64) {
        write_line(self.0.entry(name).or_default(), name, labels, value);
    }

    fn append_to(self, mut text: String) -> String {
        for (name, lines) in self.0 {
            text.extend([heading(name), lines]);
        }
        text
    }
}

fn heading(name: &str) -> String {
    let help = series::all().find(|(known, _)| *known == name).map_or("", |(_, help)| help);
    format!("# HELP {name} {help}\n# TYPE {name} {}\n", series::kind(name))
}

fn write_line(lines: &mut String, name: &str, labels: &[(&str, &str)], value: f64) {
    lines.push_str(name);
    write_labels(lines, '{', labels);
    lines.extend((!labels.is_empty()).then_some('}'));
    write_value(lines, value);
}

fn write_labels(lines: &mut String, before: char, labels: &[(&str, &str)]) {
    for (index, (key, text)) in labels.iter().enumerate() {
        lines.push(if index == 0 { before } else { ',' });
        lines.push_str(key);
        lines.push_str("=\"");
        match text.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
            true => lines.push_str(&text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")),
            false => lines.push_str(text),
        }
        lines.push('"');
    }
}

fn write_value(lines: &mut String, value: f64) {
    // Most values are whole, and an integer is much faster to format.
    let _ = match value as i64 {
        whole if whole as f64 == value => writeln!(lines, " {whole}"),
        _ => writeln!(lines, " {value}"),
    };
}
