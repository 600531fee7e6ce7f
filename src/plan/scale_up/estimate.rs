//! A quick packing by size alone, which is used only to compare groups. The real packing is in `pack`.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::demand::PodClass;
use crate::{
    fit::{self, Host},
    model::{Amounts, Name, Node, Placement, Pod, ResourceName},
};

#[derive(Default)]
pub struct NodeEstimate {
    pub nodes: u64,
    pub pods: u64,
    /// The unused shares of CPU, memory and each kind of accelerator, summed, in millionths.
    pub waste: i128,
}

/// An evenly spaced sample of the classes that still have pods to place.
pub struct PodSample<'a> {
    sampled: Vec<SampledPods<'a>>,
    /// The sample holds one class in every `stride`.
    stride: usize,
}

struct SampledPods<'a> {
    demand: Amounts,
    count: i64,
    max_per_node: i64,
    /// Set if the pods keep off the nodes of all pods that have the same rules, as a StatefulSet's pods may.
    exclusive: Option<&'a Placement>,
}

impl<'a> PodSample<'a> {
    /// `candidates` are new nodes of the groups that are being compared.
    pub fn of(classes: &'a [PodClass], candidates: &[&Host]) -> Self {
        let waiting: Vec<_> = classes.iter().filter(|class| class.waiting() > 0).collect();
        let stride = waiting.len().div_ceil(MAX_SAMPLED_CLASSES).max(1);
        let domains = |key: &Name| {
            candidates.iter().map(|host| host.node.labels.get(key)).collect::<BTreeSet<_>>().len()
        };
        let sampled = waiting.into_iter().step_by(stride).map(|class| {
            let (count, max_per_node) = (class.waiting(), max_per_node(&class.incoming.pod));
            // A group in one zone gets only that zone's share of the pods that spread over zones.
            let spreads = class.incoming.pod.spec.placement.spreads.iter();
            let keys = spreads.map(|spread| &spread.topology_key).filter(|key| &***key != Node::HOSTNAME);
            let count = count.div_ceil(keys.map(domains).max().unwrap_or(1).max(1));
            let exclusive =
                class.incoming.pod.runs_once_per_node().then_some(&class.incoming.pod.spec.placement);
            SampledPods {
                demand: class.incoming.demand_with_devices(),
                count: count as i64,
                max_per_node,
                exclusive,
            }
        });
        Self { sampled: sampled.collect(), stride }
    }

    /// Packs the sample first-fit onto at most `room` copies of `host`.
    pub fn pack_onto(&self, host: &Host, room: u32) -> NodeEstimate {
        let (names, empty): (Vec<_>, Vec<_>) =
            host.free_with_devices().iter().map(|(name, free)| (name.clone(), free)).unzip();
        let max_nodes = (room as usize).div_ceil(self.stride);
        let (mut nodes, mut pods) = (Vec::<Vec<i64>>::new(), 0);
        let mut first_open_node = HashMap::default();
        for SampledPods { demand, count, max_per_node, exclusive } in &self.sampled {
            let needs: Vec<_> = names.iter().map(|name| demand.get(name)).collect();
            let (mut left, mut at) =
                (*count, exclusive.and_then(|rules| first_open_node.get(rules).copied()).unwrap_or(0));
            let fits_one_pod = |free: &[i64]| free.iter().zip(&needs).all(|(free, need)| free >= need);
            while left > 0 && (at < nodes.len() || (at < max_nodes && fits_one_pod(&empty))) {
                if at == nodes.len() {
                    nodes.push(empty.clone());
                }
                if fits_one_pod(&nodes[at]) {
                    let fitting = nodes[at]
                        .iter()
                        .zip(&needs)
                        .filter_map(|(free, need)| free.checked_div(*need).filter(|_| *need > 0));
                    let taken = fitting.fold(left.min(*max_per_node), i64::min);
                    nodes[at]
                        .iter_mut()
                        .zip(&needs)
                        .for_each(|(free, need)| *free = free.saturating_sub(need.saturating_mul(taken)));
                    left -= taken;
                }
                at += 1;
            }
            pods += count - left;
            first_open_node.extend(exclusive.map(|rules| (rules, at)));
        }
        let is_paid_for = |name: &ResourceName| {
            matches!(name, ResourceName::Cpu | ResourceName::Memory)
                || name.is_accelerator()
                || *name == fit::any_device()
        };
        let waste = names.iter().enumerate().filter(|(_, name)| is_paid_for(name)).map(|(at, name)| {
            let used: i128 = nodes.iter().map(|free| i128::from(empty[at]) - i128::from(free[at])).sum();
            let capacity = i128::from(host.node.capacity.get(name).max(empty[at])) * nodes.len() as i128;
            (capacity - used) * 1_000_000 / capacity.max(1)
        });
        NodeEstimate {
            waste: waste.sum(),
            nodes: (nodes.len() * self.stride) as u64,
            pods: pods as u64 * self.stride as u64,
        }
    }
}

fn max_per_node(pod: &Pod) -> i64 {
    let placement = &pod.spec.placement;
    let selects_itself =
        |selector: Option<crate::model::Selector>| selector.is_some_and(|it| it.matches(&pod.labels));

    let by_host = placement.spreads.iter().filter(|spread| {
        &*spread.topology_key == Node::HOSTNAME && selects_itself(spread.filter(pod).selector)
    });
    let skew = by_host.map(|spread| i64::from(spread.max_skew.max(1))).min();
    if pod.runs_once_per_node() { 1 } else { skew.unwrap_or(i64::MAX) }
}

const MAX_SAMPLED_CLASSES: usize = 128;
