//! What a period cost, by namespace and workload, and what changed in it.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{Document, plan::marked};
use crate::{
    model::{Name, Price, counted, rough_duration},
    usage::prometheus::costs::{Actions, Recorded, RecordedCosts},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Costs {
    from: Timestamp,
    to: Timestamp,
    hours: f64,
    /// The length of the windows over which `start` and `end` are means.
    window_hours: f64,
    /// The length of the period that was asked for.
    #[serde(skip)]
    asked: SignedDuration,
    actions: Actions,
    estimated: bool,
    /// How much less the nodes cost than they would have at the hourly cost of the start.
    saved: f64,
    /// The bill. Its counts are nodes.
    cluster: Cost,
    /// The part of the bill that no pod requested. `None` if the daemon serves no series of workloads.
    unrequested: Option<Cost>,
    namespaces: Vec<Named>,
    workloads: Vec<Named>,
}

#[derive(Serialize)]
struct Named {
    namespace: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<Name>,
    #[serde(flatten)]
    cost: Cost,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Cost {
    cost: f64,
    start: Moment,
    end: Moment,
    /// From the start to the end, for a month. A saving is negative.
    monthly_change: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Moment {
    hourly_cost: Price,
    count: f64,
}

impl Costs {
    pub fn new(recorded: &RecordedCosts, asked: SignedDuration, is_shown: impl Fn(&Name) -> bool) -> Self {
        let (mut namespaces, mut unrequested) = (BTreeMap::<_, Recorded>::new(), recorded.cluster);
        for ([namespace, ..], workload) in &recorded.workloads {
            add(namespaces.entry(namespace).or_default(), workload, 1.0);
            add(&mut unrequested, workload, -1.0);
        }
        let sorted = |all: &mut dyn Iterator<Item = Named>| {
            let mut shown: Vec<_> = all.filter(|it| is_shown(&it.namespace)).collect();
            shown.sort_by(|a, b| b.cost.cost.total_cmp(&a.cost.cost));
            shown
        };
        let time = |second| Timestamp::from_second(second).unwrap_or_default();
        Self {
            from: time(recorded.first),
            to: time(recorded.last),
            hours: recorded.seconds as f64 / 3600.0,
            window_hours: recorded.window as f64 / 3600.0,
            asked,
            actions: recorded.actions,
            estimated: recorded.is_estimate,
            saved: Price::rounded(recorded.cluster.hourly[0] * recorded.seconds as f64 / 3600.0).get()
                - Price::rounded(recorded.cluster.total).get(),
            cluster: recorded.cluster.into(),
            unrequested: (!namespaces.is_empty()).then(|| Recorded { count: [0.0; 2], ..unrequested }.into()),
            namespaces: sorted(&mut namespaces.into_iter().map(|(namespace, sum)| Named {
                namespace: namespace.clone(),
                kind: None,
                name: None,
                cost: sum.into(),
            })),
            workloads: sorted(&mut recorded.workloads.iter().map(|([namespace, kind, name], it)| Named {
                namespace: namespace.clone(),
                kind: Some(kind.clone()),
                name: Some(name.clone()),
                cost: (*it).into(),
            })),
        }
    }

    fn saving(&self) -> String {
        let (amount, monthly) = (self.saved.abs(), self.cluster.monthly_change);
        let rate = match monthly {
            ..=-0.5 => format!("fell by {:.0}", -monthly),
            0.5.. => format!("rose by {monthly:.0}"),
            _ => "stayed the same".into(),
        };
        let total = if self.saved < -0.005 { "an extra cost" } else { "a saving" };
        format!(
            "The monthly bill {rate}. Against keeping the nodes of the period's start, that is {total} of {amount:.2} so far."
        )
    }

    pub fn document(&self) -> Document {
        let duration =
            |hours: f64| rough_duration(SignedDuration::from_secs((hours * 3600.0).round() as i64));
        let mut page = Document::default();
        let period = self.to.duration_since(self.from).as_secs_f64() / 3600.0;
        let gaps = match period - self.hours {
            missing if missing > period / 100.0 => {
                format!(", apart from {} for which Prometheus has no data", duration(missing))
            }
            _ => String::new(),
        };
        let change = match self.hours < 1.0 {
            true => {
                "That is too short to tell a change of the bill, so the monthly changes below mean little."
                    .into()
            }
            false => self.saving(),
        };
        page.opening.push(format!(
            "From {:.0} to {:.0} the cluster's nodes cost {}{gaps}. {change}",
            self.from,
            self.to,
            marked(format!("{:.2}", self.cluster.cost), self.estimated),
        ));
        if period < 0.9 * self.asked.as_secs_f64() / 3600.0 {
            let [known, asked] = [duration(self.hours), rough_duration(self.asked)];
            page.opening
                .push(format!("Prometheus has costs for only {known} of the {asked} that you asked for."));
        }
        let Actions { pods_resized, pods_evicted, nodes_added, nodes_removed } = self.actions;
        page.opening.push(format!(
            "In the whole cluster, plimsoll resized {} in place and evicted {pods_evicted}. It added {} and removed {nodes_removed}.",
            counted(pods_resized, "pod"),
            counted(nodes_added, "node"),
        ));
        let header = |subject, counted| [subject, "Cost", "An hour, start -> end", counted, "Change a month"];
        let unrequested = self.unrequested.iter().map(|cost| cost.row("room that no pod requests".into()));
        page.add(
            "The bill",
            &header("Part", "Nodes"),
            [self.cluster.row("all nodes".into())].into_iter().chain(unrequested),
        );
        page.add("Namespaces", &header("Namespace", "Pods"), self.namespaces.iter().map(Named::row));
        page.add(
            "Dearest workloads",
            &header("Workload", "Pods"),
            self.workloads.iter().filter(|it| !it.cost.is_negligible()).take(MAX_ROWS).map(Named::row),
        );
        let mut changed: Vec<_> =
            self.workloads.iter().filter(|it| it.cost.monthly_change.abs() >= 0.5).collect();
        changed.sort_by(|a, b| b.cost.monthly_change.abs().total_cmp(&a.cost.monthly_change.abs()));
        page.add(
            "Largest changes",
            &header("Workload", "Pods"),
            changed.into_iter().take(MAX_ROWS).map(Named::row),
        );
        page.closing.push(format!(
            "Amounts are in the currency of the nodes' prices. Start and end are means over {}. A workload is charged for its requests, so only the change of the bill is money saved.",
            duration(self.window_hours)
        ));
        let more = (self.workloads.len() > MAX_ROWS)
            .then(|| format!("-o json lists all {} workloads.", self.workloads.len()));
        let none = self
            .unrequested
            .is_none()
            .then(|| "Prometheus has no costs of workloads; they need metrics.perVpa.".into());
        page.closing.extend(more.or(none));
        page
    }
}

impl Named {
    fn row(&self) -> Vec<String> {
        self.cost.row(match (&self.kind, &self.name) {
            (Some(_), Some(name)) if name.is_empty() => {
                format!("pods of {} without a controller", self.namespace)
            }
            (Some(kind), Some(name)) => format!("{kind}/{}/{name}", self.namespace),
            _ => self.namespace.to_string(),
        })
    }
}

impl Cost {
    fn is_negligible(&self) -> bool {
        self.cost < 0.005 && self.start.count.max(self.end.count) < 0.5
    }
    fn row(&self, subject: String) -> Vec<String> {
        let Self { cost, start, end, monthly_change } = self;
        // A mean of 0.2 pods tells of a CronJob, while the fraction of 14.1 pods tells nothing.
        let count = |mean: f64| if mean < 1.0 { mean } else { mean.round() };
        let counts = if start.count + end.count > 0.0 {
            format!("{} -> {}", count(start.count), count(end.count))
        } else {
            String::new()
        };
        vec![
            subject,
            format!("{cost:.2}"),
            format!("{} -> {}", start.hourly_cost, end.hourly_cost),
            counts,
            signed(*monthly_change),
        ]
    }
}

impl From<Recorded> for Cost {
    fn from(Recorded { total, hourly, count }: Recorded) -> Self {
        let [start, end] = [0, 1].map(|at| Moment {
            hourly_cost: Price::rounded(hourly[at]),
            count: (count[at] * 10.0).round() / 10.0,
        });
        Self {
            cost: Price::rounded(total).get(),
            monthly_change: (end.hourly_cost - start.hourly_cost).monthly(),
            start,
            end,
        }
    }
}

fn add(sum: &mut Recorded, more: &Recorded, sign: f64) {
    sum.total += sign * more.total;
    for end in 0..2 {
        sum.hourly[end] += sign * more.hourly[end];
        sum.count[end] += sign * more.count[end];
    }
}

fn signed(amount: f64) -> String {
    if amount.abs() < 0.5 { "0".into() } else { format!("{amount:+.0}") }
}

const MAX_ROWS: usize = 20;
