//! Which of the nodes that fit a pod kube-scheduler would choose, under its default profile.
//!
//! The scheduler does not pack. Its scores for least allocation and for balance add up to a preference for the node
//! whose fuller resource is least full. Its default topology spread weighs more, and prefers the nodes that have the
//! fewest of the pod's siblings. Zones, preferred affinities and images are left out.

use super::{Offer, PodKind, Size};

/// A node that fits the pod.
#[derive(Clone, Copy)]
pub struct Choice {
    pub node: usize,
    pub siblings: u16,
    /// With the pod, the larger of the shares of the node's CPU and memory that are requested.
    pub fullness: f64,
}

pub fn choose(choices: &[Choice]) -> Option<usize> {
    let weight = ((choices.len() + 2) as f64).ln();
    let crowding = |siblings: u16| (f64::from(siblings) * weight + DEFAULT_MAX_SKEW - 1.0).round();
    let most = crowding(choices.iter().map(|choice| choice.siblings).max()?);
    let penalty = |choice: &Choice| choice.fullness + SPREAD_WEIGHT * crowding(choice.siblings) / most;
    let penalties = choices.iter().map(|choice| (penalty(choice), choice.node));
    penalties.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, node)| node)
}

/// A node, existing or not, as the scheduler sees it.
#[derive(Clone)]
pub struct Bin {
    /// An index into `PodKind::suits`.
    pub column: usize,
    pub free: Size,
    pub allocatable: Size,
    /// By kind, how many pods the node has.
    pub counts: Vec<u16>,
}

impl Bin {
    pub(super) fn bought(offers: &[Offer], offer: usize, kinds: usize) -> Self {
        let Offer { room, allocatable, .. } = offers[offer];
        Self { column: offer, free: room, allocatable, counts: vec![0; kinds] }
    }

    pub(super) fn add(&mut self, kinds: &[PodKind], kind: usize) {
        self.free = self.free - kinds[kind].size;
        self.counts[kind] = self.counts[kind].saturating_add(1);
    }
}

/// Schedules pods of these kinds in order. Yields each pod's kind with its bin, or with `None` if no bin fits it.
pub(super) fn schedule(
    bins: &mut [Bin],
    kinds: &[PodKind],
    pods: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = (usize, Option<usize>)> {
    let mut choices = Vec::with_capacity(bins.len());
    pods.into_iter().map(move |kind| {
        let PodKind { size, max_per_node, suits, is_placeholder } = &kinds[kind];
        choices.clear();
        for (node, bin) in bins.iter().enumerate() {
            if bin.free.holds(size) && suits[bin.column] && bin.counts[kind] < *max_per_node {
                let ([cpu, memory], [all_cpu, all_memory]) =
                    ((bin.free - *size).cpu_and_memory(), bin.allocatable.cpu_and_memory());
                let fullness = 1.0 - (cpu / all_cpu.max(1.0)).min(memory / all_memory.max(1.0));
                choices.push(Choice { node, siblings: bin.counts[kind], fullness });
            }
        }
        let chosen =
            if *is_placeholder { choices.first().map(|choice| choice.node) } else { choose(&choices) };
        (kind, chosen.inspect(|node| bins[*node].add(kinds, kind)))
    })
}

const DEFAULT_MAX_SKEW: f64 = 3.0;
const SPREAD_WEIGHT: f64 = 2.0;
