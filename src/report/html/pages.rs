//! The dashboard's lists of pending pods, nodes, groups and changes.

use maud::html;

use super::{Page, TableQuery, link, plain, section, table};
use crate::{
    capacity::{Bill, GroupOffer, NodePrice},
    cluster::Cluster,
    config::NodeSettings,
    model::{Key, Name, Price, counted, rough_duration},
    plan::scale_up::GroupHealth,
    report::{Document, Forecast, Subject, Tone, node::NodeSummary, pending::PendingPodStatus, plan::marked},
    state::{History, PastChange},
};

impl Page {
    pub fn pending(forecast: &Forecast, table_query: &TableQuery) -> Self {
        let mut pods = forecast.pending_pods();
        pods.retain(|status| table_query.matches_filter(&status.pod.key.to_string()));
        let (shown, controls) = table_query.show(&pods);
        let rows = shown.iter().map(|PendingPodStatus { pod, reason, message }| {
            let age = pod.created.map(|created| rough_duration(forecast.now.duration_since(created)));
            let name = link(Some(format!("pod/{}", pod.key)), &pod.key.to_string());
            (Tone::Plain, vec![name, plain(age.unwrap_or_default()), plain(reason), plain(message)])
        });
        let table = table(
            &["Pod", "Age", "Reason", "Answer"],
            rows,
            table_query.if_empty("No pod is waiting for a node."),
        );
        let body = html! { h1 { "Pending pods" } (controls) (table) };
        Self { title: "Pending pods".into(), body }
    }

    /// Nodes that are due for removal come first, then the nodes whose removal the user could unblock.
    pub fn nodes(forecast: &Forecast, overview: &super::Overview, table_query: &TableQuery) -> Self {
        let nodes = forecast.nodes.iter().map(|(name, verdict)| (name, NodeSummary::new(verdict)));
        let mut nodes: Vec<_> = nodes.filter(|(name, _)| table_query.matches_filter(name)).collect();
        nodes.sort_by_key(|(_, summary)| summary.tone);
        let (shown, controls) = table_query.show(&nodes);
        let price = |name: &Name, group: Option<&Name>| {
            let group = group.and_then(|id| forecast.groups.get(id));
            Some(shown_price(NodePrice::of_node(
                &forecast.settings.nodes.prices,
                &forecast.cluster,
                forecast.cluster.node(name)?,
                group,
            )))
        };
        let rows = shown.iter().map(|(name, NodeSummary { group, action, why, tone })| {
            let (price, group) =
                (price(name, group.as_ref()).unwrap_or_default(), group.as_deref().unwrap_or_default());
            let cells = [group, &price, action, &why.message].map(plain);
            (*tone, [link(Some(format!("node/{name}")), name)].into_iter().chain(cells).collect())
        });
        let table = table(
            &["Node", "Group", "An hour", "Action", "Why"],
            rows,
            table_query.if_empty("The cluster has no node."),
        );
        let body = html! { h1 { "Nodes" } p { (overview.cost_in_words()) } (controls) (table) };
        Self { title: "Nodes".into(), body }
    }

    pub fn groups(Forecast { growth, settings, .. }: &Forecast) -> Self {
        let Some(growth) = growth else {
            let cause = if settings.nodes.has_provider() {
                "the scaler has not listed them yet"
            } else {
                NodeSettings::NO_PROVIDER
            };
            return Self::problem("Node groups", &format!("There are none: {cause}."));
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
            @for part in &page.sections { (section(part, &|_, _| None)) }
        };
        Self { title: "Node groups".into(), body }
    }

    /// The filter matches the workload or node, a pod, the action or the reason.
    pub fn actions(cluster: &Cluster, table_query: &TableQuery) -> Self {
        let history = cluster.history();
        let matches = |change: &&PastChange| {
            let own = [change.subject(), change.action.to_string(), change.reason.to_string()];
            let pods = change.pods.iter().map(|pod| &**pod);
            own.iter().map(String::as_str).chain(pods).any(|text| table_query.matches_filter(text))
        };
        let changes: Vec<_> = history.0.iter().rev().filter(matches).collect();
        let (shown, controls) = table_query.show(&changes);
        let if_there = |subject: String| {
            Subject::split(&subject, &Name::default())
                .is_ok_and(|(kind, key)| match kind {
                    "Node" => cluster.node(&key.name).is_some(),
                    "pod" => cluster.pod(&key).is_some(),
                    _ => !key.namespace.is_empty(),
                })
                .then_some(subject)
        };
        let rows = shown.iter().map(|change| {
            let pod = change
                .pods
                .first()
                .map(|pod| format!("pod/{}", Key::new(change.key.namespace.clone(), pod.clone())));
            let cells = vec![
                plain(format!("{:.0}", change.at)),
                link(if_there(change.subject()), &change.subject()),
                html! { (change.action) " " (link(pod.and_then(if_there), &change.pods_in_brief())) },
                plain(&change.change),
                plain(&change.message),
                plain(change.how_it_ended()),
            ];
            (Tone::Plain, cells)
        });
        let header = ["Time", "Workload or node", "Action", "From and to", "Why", "Outcome"];
        let body = html! {
            h1 { "Changes" }
            p.quiet { (History::what_is_kept()) }
            (controls)
            (table(&header, rows, table_query.if_empty("plimsoll has changed nothing yet.")))
        };
        Self { title: "Changes".into(), body }
    }
}

fn shown_price(price: NodePrice) -> String {
    marked(price.range.highest.to_string(), price.is_estimate())
}

pub(super) fn cost_in_words(Bill { nodes, cost, estimated, bound, .. }: &Bill) -> String {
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
