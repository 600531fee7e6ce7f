//! The front page: the cluster's totals, and its workloads by waste or by risk.

use std::sync::Arc;

use maud::{Markup, html};

use super::{Page, TableQuery, class, explain};
use crate::{
    api::{Condition, UpdateMode, Vpa},
    cluster::Kind,
    model::{PerResource, Resource, counted, joined},
    plan::resize::{PodVerdict, Severity},
    report::{Forecast, RequestTotals, Sizes, Tone, full_name},
    sizing::Sizer,
};

/// One workload's row on the front page. This is all that is cached about a workload between HTTP requests.
pub struct Row {
    vpa: Arc<Vpa>,
    pods: usize,
    totals: RequestTotals,
    shortfall: PerResource<f64>,
    /// How many of the workload's pods were OOM-killed in the last 24 hours.
    killed: usize,
}

impl Row {
    pub fn all(forecast: &Forecast) -> Vec<Self> {
        let Forecast { cluster, settings, now, .. } = forecast;
        let sizer = Sizer::new(cluster, settings).without_boosts();
        let was_killed = |verdict: &&PodVerdict| {
            verdict.pod.kills.iter().any(|kill| now.duration_since(kill.at).as_hours() < 24)
        };
        let rows = cluster.vpas().map(|vpa| {
            let Sizes { pods, totals, shortfall, .. } = Sizes::new(cluster, &sizer, vpa);
            let killed = forecast.verdicts_of(&vpa.key).iter().filter(was_killed).count();
            Self { vpa: vpa.clone(), pods, totals, shortfall, killed }
        });
        rows.collect()
    }

    /// The CPU that the workload could give back, as a fraction of `all` CPU requests, plus the same for memory.
    fn waste(&self, all: &RequestTotals) -> f64 {
        Resource::ALL
            .into_iter()
            .map(|resource| {
                self.totals.of(resource).reclaimed as f64 / all.of(resource).current.max(1) as f64
            })
            .sum()
    }

    /// A score for sorting. OOM kills outrank any shortfall, and a memory shortfall counts double because it leads
    /// to kills.
    fn risk(&self) -> f64 {
        let short = self.shortfall.cpu.max(2.0 * self.shortfall.memory);
        short + if self.killed > 0 { 2.0 } else { 0.0 }
    }

    fn state(&self, forecast: &Forecast) -> (Tone, String) {
        let verdicts = forecast.verdicts_of(&self.vpa.key);
        let skip_reason = |severity| {
            verdicts.iter().find_map(|verdict| {
                verdict.decision.as_ref().err().filter(|reason| reason.severity() == severity)
            })
        };
        let changing =
            verdicts.iter().filter(|verdict| verdict.decision.is_ok() || verdict.postponed.is_some()).count();
        let status = &self.vpa.status;
        let unprovided = status
            .condition(Condition::RECOMMENDATION_PROVIDED)
            .filter(|condition| condition.status != "True");
        let blocked = status.condition(Condition::UPDATE_BLOCKED).map(|condition| &*condition.reason);
        if let Some(reason) = skip_reason(Severity::Blocked).map(|reason| reason.label()).or(blocked) {
            (Tone::Blocked, format!("Blocked: {reason}"))
        } else if let Some(condition) = unprovided.or(status.condition(Condition::OVERLAP)) {
            (Tone::Blocked, condition.reason.clone())
        } else if changing > 0 {
            (Tone::Active, format!("{} to change", counted(changing, "pod")))
        } else if self.vpa.mode() == UpdateMode::Off {
            (Tone::Plain, "Recommends only".into())
        } else if self.vpa.mode() == UpdateMode::Initial {
            (Tone::Plain, "Sizes new pods only".into())
        } else {
            (
                Tone::Plain,
                skip_reason(Severity::Waiting)
                    .or(skip_reason(Severity::NothingToDo))
                    .map_or("No pods", |reason| reason.label())
                    .into(),
            )
        }
    }

    fn markup(&self, forecast: &Forecast) -> Markup {
        let ((tone, state), vpa) = (self.state(forecast), &self.vpa);
        html! {
            tr class=[class(tone)] {
                td { a href=(explain(&format!("vpa/{}", vpa.key))) { (vpa.target.key) } " " span.quiet { (vpa.target.kind.name()) } }
                td { (vpa.mode()) }
                td.number { (self.pods) }
                @for resource in Resource::ALL { td.number { (current_to_proposed(&self.totals, resource)) } }
                td.number { (amounts(|resource| self.totals.of(resource).reclaimed)) }
                td {
                    @if self.killed > 0 { strong { (counted(self.killed, "pod")) " OOM-killed" } " " }
                    @for resource in Resource::ALL.into_iter().filter(|resource| self.shortfall[*resource] >= 0.005) {
                        div { (resource) (format!(" {:.0}% short", self.shortfall[resource] * 100.0)) }
                    }
                }
                td { (state) }
            }
        }
    }
}

impl Page {
    pub fn workloads(forecast: &Forecast, rows: &[Row], table_query: &TableQuery) -> Self {
        let all: RequestTotals = rows.iter().map(|row| row.totals).sum();
        let sort = ["risk", "name"].into_iter().find(|order| *order == table_query.sort).unwrap_or("waste");
        let mut shown: Vec<_> =
            rows.iter().filter(|row| table_query.matches_filter(&full_name(&row.vpa.target))).collect();
        match sort {
            "waste" => shown.sort_by(|a, b| b.waste(&all).total_cmp(&a.waste(&all))),
            "risk" => shown.sort_by(|a, b| b.risk().total_cmp(&a.risk())),
            _ => shown.sort_by_key(|row| &row.vpa.target.key),
        }
        let (shown, controls) = table_query.show(&shown);
        let sortable = |title: &str, by: &str| {
            let order = if by == "name" { "ascending" } else { "descending" };
            html! { th.number[by == "waste"] aria-sort=[(by == sort).then_some(order)] { a href=(table_query.sorted_by(by)) { (title) } } }
        };
        let body = html! {
            (cards(forecast, rows, &all))
            (controls)
            div.sheet { table {
                thead { tr {
                    (sortable("Workload", "name")) th { "Mode" } th.number { "Pods" }
                    th.number { "CPU requests" } th.number { "Memory requests" }
                    (sortable("Waste", "waste")) (sortable("Risk", "risk")) th { "State" }
                } }
                tbody { @for row in shown { (row.markup(forecast)) } }
            } }
            @if rows.is_empty() { p { "No workload has a VPA yet. " code { "plimsoll plan --all-workloads" } " shows what they would be given." } }
            p.quiet { (format!("As of {:.0}. Requests are summed over a workload's pods, current → proposed.", forecast.now)) }
        };
        Self { title: "Workloads".into(), body }
    }
}

fn cards(forecast: &Forecast, rows: &[Row], all: &RequestTotals) -> Markup {
    let Forecast { cluster, growth, .. } = forecast;
    let ordered: u32 = growth.iter().flat_map(|plan| &plan.scale_ups).map(|up| up.to - up.from).sum();
    html! {
        div.cards {
            @for (resource, title) in [(Resource::Cpu, "Cores requested"), (Resource::Memory, "Memory requested")] {
                @let (total, name) = (all.of(resource), resource.into());
                @let allocatable = cluster.nodes().fold(0, |sum: i64, node| sum.saturating_add(node.allocatable.get(&name)));
                div {
                    h2 { (title) }
                    strong { (current_to_proposed(all, resource)) }
                    p { (resource.roughly(total.reclaimed)) " to reclaim, " (resource.roughly(total.needed)) " to grow by; nodes have " (resource.roughly(allocatable)) }
                }
            }
            div {
                h2 { "Workloads" }
                strong { (counted(rows.len(), "VPA")) }
                p { (rows.iter().map(|row| row.pods).sum::<usize>()) " of " (counted(cluster.count(Kind::Pod), "pod")) }
            }
            div {
                h2 { "Nodes" }
                strong { (cluster.nodes().len()) }
                p { (ordered) " to add; " a href="pending" { (counted(cluster.pods_needing_nodes().count(), "pending pod")) } }
            }
        }
    }
}

fn current_to_proposed(totals: &RequestTotals, resource: Resource) -> String {
    let [current, proposed] =
        [totals.of(resource).current, totals.of(resource).proposed].map(|amount| resource.roughly(amount));
    if current == proposed { current } else { format!("{current} → {proposed}") }
}

fn amounts(of: impl Fn(Resource) -> i64) -> String {
    let [cpu, memory] =
        Resource::ALL.map(|resource| (of(resource) > 0).then(|| resource.roughly(of(resource))));
    joined(cpu.map(|cores| format!("{cores} CPU")).into_iter().chain(memory), ", ")
}
