//! Publishes what the cluster costs as metrics.

use std::time::Duration;

use tokio::{task::block_in_place, time::Instant};

use super::provider_set::Inventory;
use crate::{
    actors::LeaderContext,
    capacity::{Bill, GroupOffer},
    config::Settings,
};

#[derive(Default)]
pub struct Costs {
    /// When the bill is computed next. `None` means at once.
    due: Option<Instant>,
}

impl Costs {
    /// The bill takes a pass over all pods, so in a large cluster it is computed less often than this is called.
    pub fn publish(
        &mut self,
        LeaderContext { gauges, decisions, .. }: &LeaderContext,
        settings: &Settings,
        inventory: &Inventory,
        offers: &[GroupOffer],
    ) {
        let prices = offers.iter().map(|GroupOffer { group, price, .. }| {
            (
                vec![("group", group.to_string()), ("source", price.source.label().into())],
                price.range.highest.get(),
            )
        });
        gauges.set_all("plimsoll_node_group_hourly_price", prices);
        let (began, cluster) = (Instant::now(), &inventory.cluster);
        if self.due.is_some_and(|due| began < due) {
            return;
        }
        let bill =
            block_in_place(|| Bill::of(cluster, &settings.nodes.prices, &inventory.listing.groups, offers));
        gauges.set("plimsoll_cluster_nodes", bill.nodes as f64);
        gauges.set("plimsoll_cluster_hourly_cost", bill.cost);
        gauges.set("plimsoll_cluster_estimated_hourly_cost", bill.estimated);
        gauges.set("plimsoll_cluster_bound_hourly_cost", bill.bound);
        decisions.record_bill(&bill);
        gauges.set_workload_costs(bill.workloads);
        let pods = cluster.count(crate::cluster::Kind::Pod).try_into().unwrap_or(u32::MAX);
        self.due = Some(began + PAUSE_PER_POD.saturating_mul(pods).min(LONGEST_PAUSE));
    }
}

const PAUSE_PER_POD: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_mins(5);
