//! The plan in money: what the nodes cost now and in the end, and what each obstacle costs.

use serde::Serialize;

use crate::{
    capacity::invalid_prices,
    config::Settings,
    model::{Name, Node, Price, counted},
    plan::{
        scale_down::{CostlyObstacle, Outlook, Total},
        scale_up::Notice,
    },
    report::{Document, Forecast, Reason},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Money {
    now: Nodes,
    after: Nodes,
    after_scale_down: Nodes,
    after_consolidation: Nodes,
    /// For the present requests.
    bound: Price,
    /// What would have to be done for `after` to come true.
    assumptions: Vec<&'static str>,
    obstacles: Vec<Obstacle>,
    /// The nodes whose saving the forecast does not look for.
    left_out: Vec<String>,
    #[serde(skip)]
    has_provider: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
struct Nodes {
    nodes: usize,
    hourly_cost: Price,
    monthly_cost: f64,
    estimated: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Obstacle {
    subject: String,
    #[serde(flatten)]
    why: Reason,
    monthly_cost: f64,
    estimated: bool,
    shared: bool,
    #[serde(skip)]
    shared_with: Vec<String>,
}

impl Money {
    pub fn new(outlook: &Outlook, settings: &Settings, sizes_all: bool) -> Self {
        let (bill, after) = (&outlook.now, outlook.after());
        let now = Total { nodes: bill.nodes, cost: bill.cost, is_estimate: bill.estimated > Price::ZERO };
        let assumptions = [
            (sizes_all, "every workload gets its proposed size"),
            (
                outlook.has_inferred_groups,
                "each kind of node that the cluster has is a group that can grow and shrink",
            ),
            (!settings.nodes.scale_down.enabled, "nodes.scaleDown is enabled, with consolidate"),
            (settings.dry_run, "dryRun is off"),
        ];
        let obstacle =
            |CostlyObstacle { subject, reason, message, cost, shared_with }: &CostlyObstacle| Obstacle {
                subject: subject.clone(),
                why: Reason::new(reason, message),
                monthly_cost: cost.monthly(),
                estimated: now.is_estimate || after.is_estimate,
                shared: !shared_with.is_empty(),
                shared_with: shared_with.clone(),
            };
        let left_out = [
            (outlook.ungrouped, "A node stays if it is in no node group that plimsoll can scale"),
            (
                outlook.incomparable,
                "Consolidation replaces no node whose price is only an estimate while others are real",
            ),
        ];
        let left_out = left_out.into_iter().filter(|(total, _)| total.nodes > 0).map(|(total, why)| {
            format!("{why}: {} at {:.0} a month.", counted(total.nodes, "node"), total.cost.monthly())
        });
        Self {
            left_out: left_out.collect(),
            has_provider: settings.nodes.has_provider(),
            now: now.into(),
            after: after.into(),
            after_scale_down: outlook.after_scale_down.into(),
            after_consolidation: outlook.after_consolidation.into(),
            bound: bill.bound,
            assumptions: assumptions.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text).collect(),
            obstacles: outlook.obstacles.iter().map(obstacle).collect(),
        }
    }

    pub fn add_tables(&self, page: &mut Document) {
        let stages = [
            ("now", self.now),
            ("after sizing and scale-down", self.after_scale_down),
            ("with consolidation too", self.after_consolidation),
        ];
        let rows = stages.into_iter().filter(|_| self.has_nodes()).map(|(when, it)| {
            let [hourly, monthly] = [it.hourly_cost.to_string(), format!("{:.0}", it.monthly_cost)]
                .map(|amount| marked(amount, it.estimated));
            vec![when.into(), it.nodes.to_string(), hourly, monthly]
        });
        page.add("Cost of the cluster's nodes", &["When", "Nodes", "An hour", "A month"], rows);
        let obstacles = self.obstacles.iter().map(
            |Obstacle { subject, why, monthly_cost, estimated, shared_with, .. }| {
                let others = match &shared_with[..] {
                    [] => String::new(),
                    [other] => format!(". This saves nothing unless {other} goes too"),
                    [first, ..] => {
                        format!(". This saves nothing unless other obstacles go too, such as {first}")
                    }
                };
                vec![
                    subject.clone(),
                    marked(format!("{monthly_cost:.0}"), *estimated),
                    format!("{}{others}", why.message),
                ]
            },
        );
        page.add(
            "What keeps the cluster's cost up",
            &["Obstacle", "A month", "Why, and what to change"],
            obstacles,
        );
    }

    /// One paragraph each.
    pub fn summary(&self) -> impl Iterator<Item = String> {
        let Self { now, after, assumptions, .. } = self;
        let [before, later] =
            [now, after].map(|it| format!("{} at {:.0} a month", counted(it.nodes, "node"), it.monthly_cost));
        let assuming = match assumptions.is_empty() {
            true => String::new(),
            false => format!(", if {}", assumptions.join(", and ")),
        };
        let estimate = match now.estimated || after.estimated {
            true if !self.has_provider => {
                " Some prices are estimates; set nodes.prices.instanceTypes to correct them. A node group's price is read \
                 only if its provider is enabled, as with --config."
            }
            true => {
                " Some prices are estimates; set plimsoll.dev/hourly-price or nodes.prices to correct them."
            }
            false => "",
        };
        let forecast =
            self.has_nodes().then(|| format!("Forecast: from {before} to {later}{assuming}.{estimate}"));
        forecast.into_iter().chain(self.left_out.iter().cloned())
    }

    fn has_nodes(&self) -> bool {
        self.now.nodes + self.after.nodes > 0
    }
}

impl From<Total> for Nodes {
    fn from(Total { nodes, cost, is_estimate }: Total) -> Self {
        Self { nodes, hourly_cost: cost, monthly_cost: cost.monthly(), estimated: is_estimate }
    }
}

/// Prices and devices that the user has stated and that are not used. With a provider, the scaler reports invalid annotations.
pub fn unused_settings(Forecast { cluster, settings, growth, groups, .. }: &Forecast) -> Vec<String> {
    let is_used = |name: &&Name| {
        let new_nodes = growth.iter().flat_map(|plan| &*plan.offers).map(|offer| &offer.hosts[0].node);
        cluster.nodes().chain(new_nodes).any(|node| node.labels.value(Node::INSTANCE_TYPE) == Some(name))
            || groups.usable.iter().any(|group| group.prices.types.contains_key(*name))
    };
    // A list of prices may well have more types than the cluster, but not only other types.
    let types = &settings.nodes.prices.instance_types;
    let unknown_types =
        types.keys().next().filter(|_| cluster.nodes().len() > 0 && !types.keys().any(|name| is_used(&name)));
    let unknown_types = unknown_types
        .map(|name| format!("no node has an instance type of nodes.prices.instanceTypes, such as {name}"));
    let Some(growth) = growth else {
        let invalid = invalid_prices(cluster, &[]).take(MAX_NOTES);
        return invalid
            .map(|(subject, problem)| Notice::InvalidPrice(subject, problem).to_string())
            .chain(unknown_types)
            .collect();
    };
    let is_known = |id: &Name| {
        growth.offers.iter().any(|it| it.group == *id) || growth.unusable.iter().any(|it| it.id == *id)
    };
    let priced = settings.nodes.prices.groups.keys().map(|id| ("nodes.prices.groups", id));
    let unknown = priced.chain(settings.nodes.devices.keys().map(|id| ("nodes.devices", id)));
    let unknown = unknown.filter(|(_, id)| !is_known(id)).take(MAX_NOTES);
    let example =
        growth.offers.first().map(|it| format!("; a group's id reads like {}", it.group)).unwrap_or_default();
    let unknown =
        unknown.map(|(setting, id)| format!("{setting} has {id}, but no such group can add a node{example}"));
    unknown.chain(unknown_types).collect()
}

const MAX_NOTES: usize = 10;

pub fn marked(amount: String, is_estimate: bool) -> String {
    if is_estimate { format!("{amount} (estimate)") } else { amount }
}
