//! The front page: the cluster's totals, and its workloads by waste or by risk.

use std::sync::Arc;

use maud::{Markup, html};

use super::{Page, TableQuery, link, pages::cost_in_words, plain, table_under, time_chart};
use crate::{
    actors::decisions::PastBill,
    api::{Condition, UpdateMode, Vpa},
    cluster::Kind,
    model::{PerResource, Resource, counted, joined},
    plan::resize::Severity,
    recommend::misconfigurations,
    report::{Forecast, RequestTotals, Sizes, Tone, full_name},
    sizing::{CapSource, Sizer},
};

/// One workload's row on the front page.
struct Row {
    vpa: Arc<Vpa>,
    pods: usize,
    totals: RequestTotals,
    shortfall: PerResource<f64>,
    /// Whether one of the workload's pods was OOM-killed in the last 24 hours. That pod may have gone.
    was_killed: bool,
    /// A cap at `maxAllowed` that is far below what is needed.
    tight_cap: Option<Box<str>>,
}

/// What the front page shows. It takes several passes over all pods, so it is kept between requests.
pub struct Overview {
    rows: Vec<Row>,
    cost_in_words: String,
    bills: Vec<PastBill>,
    pending_pods: usize,
}

impl Overview {
    pub fn new(forecast: &Forecast, bills: Vec<PastBill>) -> Self {
        let (rows, pending_pods) = (Row::all(forecast), forecast.pending_pods().len());
        Self { rows, cost_in_words: cost_in_words(&forecast.bill()), bills, pending_pods }
    }

    pub fn cost_in_words(&self) -> &str {
        &self.cost_in_words
    }
}

impl Row {
    fn all(forecast: &Forecast) -> Vec<Self> {
        let Forecast { cluster, settings, now, .. } = forecast;
        let sizer = Sizer::new(cluster, settings).without_boosts();
        let rows = cluster.vpas().map(|vpa| {
            let Sizes { pods, totals, shortfall, caps, .. } = Sizes::new(cluster, &sizer, vpa);
            let of_pods =
                cluster.pods_of(&vpa.target).into_iter().flat_map(|pod| &pod.kills).map(|kill| kill.at);
            let published = vpa.limit_evidence.0.iter().filter_map(|it| Some(it.oom_kill?.at));
            let was_killed = of_pods.chain(published).any(|at| now.duration_since(at).as_hours() < 24);
            let tight_cap = caps.iter().flatten().find(|cap| {
                cap.source == CapSource::MaxAllowed && cap.wanted.millis() * 2 > cap.given.millis() * 3
            });
            let tight_cap = tight_cap.map(|cap| format!("{cap}; raise maxAllowed").into());
            Self { vpa: vpa.clone(), pods, totals, shortfall, was_killed, tight_cap }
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
        short + if self.was_killed || self.tight_cap.is_some() { 2.0 } else { 0.0 }
    }

    /// What is wrong with the VPA, as a reason and a message that says what to do.
    fn fault(&self, Forecast { cluster, settings, .. }: &Forecast) -> Option<(String, String)> {
        let status = &self.vpa.status;
        let unprovided =
            status.condition(Condition::RECOMMENDATION_PROVIDED).filter(|it| it.status != "True");
        let faults = [Condition::OVERLAP, Condition::CONFIG_UNSUPPORTED, Condition::METRICS_UNAVAILABLE];
        let holding =
            faults.into_iter().filter(|kind| status.holds(kind)).find_map(|kind| status.condition(kind));
        let misconfiguration = misconfigurations(cluster, settings, &self.vpa).into_iter().next();
        (misconfiguration.map(|(reason, message)| (reason.into(), message)))
            .or(unprovided.map(|it| (it.reason.clone(), it.message.clone())))
            .or(holding.map(|it| (it.kind.clone(), it.message.clone())))
            .or(self.tight_cap.as_deref().map(|cap| ("MaxAllowed".into(), cap.into())))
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
        let blocked =
            self.vpa.status.condition(Condition::UPDATE_BLOCKED).map(|condition| &*condition.reason);
        if let Some(reason) = skip_reason(Severity::Blocked).map(|reason| reason.label()).or(blocked) {
            (Tone::Blocked, format!("Blocked: {reason}"))
        } else if let Some(reason) = skip_reason(Severity::Waiting)
            .filter(|_| verdicts.iter().all(|it| it.decision.is_err()) && changing > 0)
        {
            (Tone::Active, format!("{} to change, held by {}", counted(changing, "pod"), reason.label()))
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
                    .map_or(
                        if self.pods == 0 { "No pods" } else { "Awaits the updater's next pass" },
                        |reason| reason.label(),
                    )
                    .into(),
            )
        }
    }

    fn cells(&self, forecast: &Forecast) -> (Tone, Vec<Markup>) {
        let ((tone, state), fault, vpa) = (self.state(forecast), self.fault(forecast), &self.vpa);
        let name = html! {
            (link(Some(format!("vpa/{}", vpa.key)), &vpa.target.key.to_string())) " "
            span.quiet {
                (vpa.target.kind.name())
                @if vpa.key.name != vpa.target.key.name && !vpa.is_generated() { ", VPA " (vpa.key.name) }
            }
        };
        let risk = html! {
            @if self.was_killed { strong { "OOM-killed" } " " }
            @for resource in Resource::ALL.into_iter().filter(|resource| self.shortfall[*resource] >= 0.005) {
                div { (resource) (format!(" {:.0}% short", self.shortfall[resource] * 100.0)) }
            }
        };
        // A VPA that has a fault is never said to be fine.
        let state = html! {
            @if fault.is_none() || tone != Tone::Plain { div { (state) } }
            @if let Some((reason, message)) = &fault { strong { (reason) } ": " (message) }
        };
        let [cpu, memory] = Resource::ALL.map(|resource| plain(current_to_proposed(&self.totals, resource)));
        let waste = plain(amounts(|resource| self.totals.of(resource).reclaimed));
        (
            if fault.is_some() { Tone::Blocked } else { tone },
            vec![name, plain(vpa.mode()), plain(self.pods), cpu, memory, waste, risk, state],
        )
    }
}

impl Page {
    pub fn workloads(forecast: &Forecast, overview: &Overview, table_query: &TableQuery) -> Self {
        let Overview { rows, cost_in_words, bills, .. } = overview;
        let all: RequestTotals = rows.iter().map(|row| row.totals).sum();
        let sort = ["risk", "name"].into_iter().find(|order| *order == table_query.sort).unwrap_or("waste");
        let mut shown: Vec<_> = rows
            .iter()
            .filter(|Row { vpa, .. }| {
                table_query.matches_filter(&full_name(&vpa.target))
                    || table_query.matches_filter(&vpa.key.name)
            })
            .collect();
        match sort {
            "waste" => shown.sort_by(|a, b| b.waste(&all).total_cmp(&a.waste(&all))),
            "risk" => shown.sort_by(|a, b| b.risk().total_cmp(&a.risk())),
            _ => shown.sort_by_key(|row| &row.vpa.target.key),
        }
        let (shown, controls) = table_query.show(&shown);
        let header =
            ["Workload", "Mode", "Pods", "CPU requests", "Memory requests", "Waste", "Risk", "State"];
        let orders = [
            ("Workload", "name", "ascending"),
            ("Waste", "waste", "descending"),
            ("Risk", "risk", "descending"),
        ];
        let heading = html! {
            @for title in header {
                @if let Some((_, by, order)) = orders.iter().find(|(sortable, ..)| *sortable == title) {
                    th.sortable aria-sort=[(*by == sort).then_some(order)] { a href=(table_query.sorted_by(by)) { (title) } }
                } @else { th { (title) } }
            }
        };
        let no_vpa = "No workload has a VPA yet. Give a namespace the label plimsoll.dev/mode=Off to get recommendations.";
        let decided = forecast.decided_at.map_or("The updater has made no pass yet.".into(), |at| {
            format!("States are from the updater's pass at {at:.0}.")
        });
        let body = html! {
            (cards(forecast, overview, &all))
            (time_chart::bill(bills, forecast.now, cost_in_words))
            (controls)
            (table_under(heading, &header, shown.iter().map(|row| row.cells(forecast)), table_query.if_empty(no_vpa)))
            p.quiet { (decided) " Requests are what a workload's pods reserve together, current → proposed." }
        };
        Self { title: "Workloads".into(), body }
    }
}

fn cards(forecast: &Forecast, Overview { rows, pending_pods, .. }: &Overview, all: &RequestTotals) -> Markup {
    let Forecast { cluster, growth, .. } = forecast;
    let ordered: u32 = growth.iter().flat_map(|plan| &plan.scale_ups).map(|up| up.to - up.from).sum();
    html! {
        div.cards {
            @for (resource, title) in [(Resource::Cpu, "Cores that pods under a VPA request"), (Resource::Memory, "Memory that pods under a VPA request")] {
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
                p { (ordered) " to add; " a href="pending" { (counted(*pending_pods, "pending pod")) } }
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
