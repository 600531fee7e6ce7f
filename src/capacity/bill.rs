//! What the cluster's nodes cost, what they could cost at the least, and each workload's share.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;

use super::{
    GroupOffer, NodePrice,
    packing::{Axes, Offer, Size, cheapest_room},
    prices::{estimate, units},
};
use crate::{
    cluster::Cluster,
    config::PriceSettings,
    model::{Amounts, Key, Name, Node, NodeGroup, NodeGroups, Owner, OwnerKind, Price},
};

pub struct Bill {
    pub nodes: usize,
    /// A node whose price is a range counts at the highest.
    pub cost: Price,
    /// The part of `cost` that is estimated.
    pub estimated: Price,
    /// The price of the cheapest nodes whose summed room holds the summed requests. Nodes with accelerators, and nodes
    /// that plimsoll cannot remove because they are in no group, count at their price.
    pub bound: Price,
    /// Sorted by workload. The rest of `cost` pays for room that no pod requests.
    pub workloads: Arc<[WorkloadCost]>,
    /// What a core, a GiB and an accelerator cost, on average over all nodes.
    rates: [f64; 3],
}

/// The pods of a namespace that have no controller count as one workload of the kind `Pod`, without a name.
pub struct WorkloadCost {
    pub workload: Owner,
    pub pods: u32,
    pub cost: Price,
}

/// By node, its group.
fn groups_by_node(groups: &NodeGroups) -> HashMap<&Name, &NodeGroup> {
    let members = groups.usable.iter().flat_map(|group| group.instances.iter().map(move |it| (it, group)));
    members.filter_map(|(instance, group)| Some((instance.node.as_ref()?, group))).collect()
}

impl Bill {
    pub fn of(
        cluster: &Cluster,
        settings: &PriceSettings,
        groups: &NodeGroups,
        offers: &[GroupOffer],
    ) -> Self {
        let (groups, axes) = (groups_by_node(groups), Axes::of([]));
        let offer = |room: Size, price: Price| Offer { room, allocatable: room, price, available: u32::MAX };
        let can_be_swapped =
            |node: &Node, capacity: &Amounts| units(capacity)[2] == 0.0 && !node.is_control_plane();
        let offers = offers
            .iter()
            .filter(|it| can_be_swapped(&it.hosts[0].node, &it.hosts[0].capacity_with_devices()));
        let mut offers: Vec<_> =
            offers.map(|it| offer(axes.size(&it.hosts[0].free()), it.price.range.highest)).collect();
        let (mut nodes, [mut cost, mut estimated, mut fixed]) = (0, [Price::ZERO; 3]);
        let (mut spent, mut bought, mut demand) = ([0.0; 3], [0.0; 3], Size::default());
        let mut requested = HashMap::<_, (u32, [f64; 3])>::default();
        for node in cluster.nodes().filter(|node| !node.is_virtual()) {
            let group = groups.get(&node.name).copied();
            let known = NodePrice::of_node(settings, cluster, node, group);
            let price = known.range.highest;
            (nodes, cost) = (nodes + 1, cost + price);
            estimated = estimated + if known.is_estimate() { price } else { Price::ZERO };
            let parts = estimate(settings.estimate, &node.allocatable);
            let whole = parts.into_iter().sum::<Price>().get().max(f64::MIN_POSITIVE);
            add(&mut spent, parts.map(|part| price.get() * part.get() / whole));
            add(&mut bought, units(&node.allocatable));

            let (mut room, mut taken) = (axes.size(&node.allocatable), Size::default());
            for pod in cluster.pods_on(&node.name).filter(|pod| pod.is_live() && pod.node.is_some()) {
                let amounts = pod.demand();
                match pod.is_per_node() {
                    true => room = room - axes.size(&amounts),
                    false => taken = taken + axes.size(&amounts),
                }
                let controller = pod.controller.as_deref().filter(|_| !pod.is_mirror());
                let (pods, sum) = requested.entry((&pod.key.namespace, controller)).or_default();
                *pods += 1;
                add(sum, units(&amounts));
            }
            if can_be_swapped(node, &cluster.capacity_with_devices(node))
                && (group.is_some() || groups.is_empty())
            {
                demand = demand + taken;
                offers.push(offer(room, price));
            } else {
                fixed = fixed + price;
            }
        }
        let rates =
            std::array::from_fn(|unit| if bought[unit] > 0.0 { spent[unit] / bought[unit] } else { 0.0 });
        let bound = (fixed + cheapest_room(&offers, demand)).min(cost);
        let mut workloads = BTreeMap::<_, (u32, Price)>::new();
        for ((namespace, controller), (pods, sum)) in requested {
            let bare = || Owner { kind: OwnerKind::new("v1", "Pod"), key: Key::new(namespace.clone(), "") };
            let total = workloads
                .entry(controller.map_or_else(bare, |it| cluster.top_controller(it).clone()))
                .or_default();
            *total = (total.0 + pods, total.1 + priced(rates, sum));
        }
        let workloads =
            workloads.into_iter().map(|(workload, (pods, cost))| WorkloadCost { workload, pods, cost });
        Self { nodes, cost, estimated, bound, workloads: workloads.collect(), rates }
    }

    /// The share of the cost that these requests take.
    pub fn share_of(&self, requests: &Amounts) -> Price {
        priced(self.rates, units(requests))
    }
}

fn priced(rates: [f64; 3], units: [f64; 3]) -> Price {
    Price::rounded(rates.into_iter().zip(units).map(|(rate, count)| rate * count).sum())
}

fn add(sums: &mut [f64; 3], more: [f64; 3]) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}
