//! Every dashboard page except the front page.

use maud::html;

use super::{Page, TableQuery, chart, explain, section, table};
use crate::{
    capacity::{Bill, GroupOffer, NodePrice},
    config::NodeSettings,
    model::{Name, Price, Resource, counted, rough_duration},
    plan::scale_up::GroupHealth,
    report::{
        Document, Explanation, Forecast, Tone,
        node::NodeSummary,
        plan::{PendingPodStatus, marked},
    },
    state::{History, PastChange},
};

impl Page {
    pub fn explanation(explanation: &Explanation) -> Self {
        let Document { opening, sections, .. } = explanation.document();
        let body = html! {
            @for (index, line) in opening.iter().enumerate() { @if index == 0 { h1 { (line) } } @else { p { (line) } } }
            div.charts {
                @for container in &explanation.containers {
                    @for resource in Resource::ALL {
                        @if let Some(derivation) = &container.resources[resource] {
                            (chart::usage(&container.name, resource, derivation))
                        }
                    }
                }
            }
            @for part in &sections { (section(part)) }
        };
        Self { title: explanation.subject.clone(), body }
    }

    pub fn pending(forecast: &Forecast, table_query: &TableQuery) -> Self {
        let mut pods = forecast.pending_pods();
        pods.retain(|status| table_query.matches_filter(&status.pod.key.to_string()));
        let (shown, controls) = table_query.show(&pods);
        let rows = html! {
            @for PendingPodStatus { pod, reason, message } in shown {
                tr {
                    td { a href=(explain(&format!("pod/{}", pod.key))) { (pod.key) } }
                    td { @if let Some(created) = pod.created { (rough_duration(forecast.now.duration_since(created))) } }
                    td { (reason) }
                    td { (message.to_string()) }
                }
            }
        };
        let body =
            html! { h1 { "Pending pods" } (controls) (table(&["Pod", "Age", "Reason", "Answer"], rows)) };
        Self { title: "Pending pods".into(), body }
    }

    /// Nodes that are due for removal come first, then the nodes whose removal the user could unblock.
    pub fn nodes(forecast: &Forecast, table_query: &TableQuery) -> Self {
        let nodes = forecast.nodes.iter().map(|(name, verdict)| (name, NodeSummary::new(verdict)));
        let mut nodes: Vec<_> = nodes.filter(|(name, _)| table_query.matches_filter(name)).collect();
        nodes.sort_by_key(|(_, summary)| summary.tone);
        let (shown, controls) = table_query.show(&nodes);
        let price = |name: &Name, group: Option<&Name>| {
            let group = group.and_then(|id| forecast.groups.get(id));
            Some(shown_price(NodePrice::of_node(
                &forecast.settings.nodes.prices,
                forecast.cluster.node(name)?,
                group,
            )))
        };
        let rows = html! {
            @for (name, NodeSummary { group, action, why, .. }) in shown {
                tr {
                    td { a href=(explain(&format!("node/{name}"))) { (name) } }
                    td { (group.as_deref().unwrap_or_default()) }
                    td.number { (price(name, group.as_ref()).unwrap_or_default()) }
                    td { (action) }
                    td { (why.message) }
                }
            }
        };
        let table = table(&["Node", "Group", "An hour", "Action", "Why"], rows);
        let body = html! { h1 { "Nodes" } p { (cost_in_words(&forecast.bill())) } (controls) (table) };
        Self { title: "Nodes".into(), body }
    }

    pub fn groups(Forecast { growth, .. }: &Forecast) -> Self {
        let Some(growth) = growth else {
            return Self::problem("Node groups", &format!("There are none: {}.", NodeSettings::NO_PROVIDER));
        };
        let usable = growth.groups.iter().map(|GroupHealth { id, min, max, target, health, backoff }| {
            let (tone, state) = match (backoff, growth.scale_ups.iter().find(|up| up.group == *id)) {
                (Some(backoff), _) => {
                    (Tone::Blocked, format!("in back-off until {:.0}: {}", backoff.until, backoff.cause))
                }
                _ if !health.is_healthy => (Tone::Blocked, "unhealthy, so it does not grow".into()),
                (_, Some(up)) => (Tone::Active, format!("to grow to {}", up.to)),
                _ if health.is_growing => (Tone::Active, "growing".into()),
                _ if target >= max => (Tone::Plain, "at its maximum".into()),
                _ => (Tone::Plain, "healthy".into()),
            };
            let coming = health.not_started + health.unregistered as usize;
            let counts =
                [*target as usize, health.ready, coming, health.unready].map(|count| count.to_string());
            let offer = growth.offers.iter().find(|offer| offer.group == *id);
            let price = offer.map(|GroupOffer { price, .. }| shown_price(*price)).unwrap_or_default();
            (tone, [&[id.to_string(), price, format!("{min} to {max}")][..], &counts, &[state]].concat())
        });
        let mut page = Document::default();
        page.add_toned(
            "Groups",
            &["Group", "A node, an hour", "Bounds", "Size", "Ready", "Coming", "Unready", "State"],
            usable,
        );
        let unusable = growth
            .unusable
            .iter()
            .map(|group| (Tone::Blocked, vec![group.id.to_string(), group.problem.clone()]));
        page.add_toned("Unusable", &["Group", "Why"], unusable);
        let body = html! {
            h1 { "Node groups" }
            @if page.sections.is_empty() { p { "The enabled providers have no node group; give one a maximum size." } }
            @for part in &page.sections { (section(part)) }
        };
        Self { title: "Node groups".into(), body }
    }

    /// The filter matches the workload or node, a pod, the action or the reason.
    pub fn actions(history: &History, table_query: &TableQuery) -> Self {
        let matches = |change: &&PastChange| {
            let own = [change.subject(), change.action.to_string(), change.reason.to_string()];
            let pods = change.pods.iter().map(|pod| &**pod);
            own.iter().map(String::as_str).chain(pods).any(|text| table_query.matches_filter(text))
        };
        let changes: Vec<_> = history.0.iter().rev().filter(matches).collect();
        let (shown, controls) = table_query.show(&changes);
        let rows = html! {
            @for change in shown {
                tr {
                    td { (format!("{:.0}", change.at)) }
                    td {
                        @if change.key.namespace.is_empty() { (change.subject()) }
                        @else { a href=(explain(&change.subject())) { (change.subject()) } }
                    }
                    td { (change.action) " " (change.pods_in_brief()) }
                    td { (change.change) }
                    td { (change.message) }
                    td { (change.how_it_ended()) }
                }
            }
        };
        let body = html! {
            h1 { "Changes" }
            (controls)
            (table(&["Time", "Workload or node", "Action", "From and to", "Why", "Outcome"], rows))
        };
        Self { title: "Changes".into(), body }
    }
}

fn shown_price(price: NodePrice) -> String {
    marked(price.range.highest.to_string(), price.is_estimate())
}

fn cost_in_words(Bill { nodes, cost, estimated, bound, .. }: &Bill) -> String {
    let hourly = marked(format!("{cost} an hour"), *estimated > Price::ZERO);
    let distance = match *bound > Price::ZERO {
        true => format!(
            " That is {:.0}% above the bound of {bound}, the price of the cheapest nodes that hold the sum of the requests.",
            (cost.get() / bound.get() - 1.0) * 100.0
        ),
        false => String::new(),
    };
    format!(
        "The bill for {} is {hourly}, or {:.0} a month.{distance}",
        counted(*nodes, "node"),
        cost.monthly()
    )
}
