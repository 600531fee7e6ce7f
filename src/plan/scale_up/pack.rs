//! Places each pending pod on an existing node, on a node that is on its way, or on a node to order.
//!
//! Pods of one priority that suit the same groups form a batch, and the expanders rank those groups for each batch. The
//! batches with the fewest groups go first, so that the other pods fill the gaps on their nodes. If price decides, `mix` first
//! chooses the nodes for all the batches of one priority.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    demand::PodClass,
    expanders::{Expanders, Rank},
    limits::ClusterTotals,
    supply::{GroupSupply, Origin},
};
use crate::{
    capacity::Projection,
    fit::{HostId, NodeFilter},
    model::{Node, ResourceName},
};

pub struct Packer<'a, 'b> {
    pub projection: &'b mut Projection<'a>,
    pub supplies: &'b mut [GroupSupply<'a>],
    pub totals: &'b mut ClusterTotals,
    /// By host, the index of its supply and its origin. `None` for a node that can take pods now.
    pub origins: &'b mut Vec<Option<(usize, Origin)>>,
    /// The supplies whose node would open a topology domain in which some spreading pod can get no node. That domain
    /// would stay empty, and the spread's `maxSkew` would then block all of that pod's siblings.
    pub opening_unusable_domain: BTreeSet<usize>,
}

pub struct PodBatch<'a> {
    /// The supplies that could take these pods.
    pub candidates: Vec<usize>,
    pub classes: Vec<PodClass<'a>>,
    /// The host of each placed pod, by class.
    pub places: Vec<Vec<HostId>>,
}

/// Classes with equal keys form a batch, and batches are packed in the order of their keys.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BatchKey {
    priority: Reverse<i32>,
    /// False if each candidate opens an unusable spread domain.
    may_wait: bool,
    candidate_count: usize,
    candidates: Vec<usize>,
}

impl<'a> Packer<'a, '_> {
    pub fn pack(
        &mut self,
        classes: Vec<PodClass<'a>>,
        expanders: &Expanders,
        buys_a_mix: bool,
    ) -> Vec<PodBatch<'a>> {
        let mut batches = self.batches(classes);
        let mut pods_placed = vec![0; self.supplies.len()];
        let depends_on_others = |class: &PodClass| class.waiting() > 0 && class.depends_on_other_pods();
        let priority = |batch: &PodBatch| batch.classes.first().map(|class| class.incoming.pod.spec.priority);
        let waiting = |batches: &[PodBatch]| {
            batches.iter().flat_map(|batch| &batch.classes).map(PodClass::waiting).sum::<usize>()
        };
        for round in 0..MAX_ROUNDS {
            let before = waiting(&batches);
            for peers in batches.chunk_by_mut(|a, b| priority(a) == priority(b)) {
                if buys_a_mix && round == 0 {
                    // The mix knows nothing of zones and affinities, and so cannot leave room for the pods that have them.
                    for batch in &mut *peers {
                        self.pack_batch(batch, |class| !class.packs_by_size(), expanders, &mut pods_placed);
                    }
                    self.buy_cheapest_mix(peers, expanders);
                }
                peers
                    .iter_mut()
                    .for_each(|batch| self.pack_batch(batch, |_| true, expanders, &mut pods_placed));
            }
            let placed = before - waiting(&batches);
            if placed == 0 || !batches.iter().flat_map(|batch| &batch.classes).any(depends_on_others) {
                break;
            }
        }
        batches
    }

    /// Keeps the placements and the orders that `trial` makes if it succeeds, and takes them back if it fails.
    pub fn attempt<T, E>(&mut self, trial: impl FnOnce(&mut Packer<'a, '_>) -> Result<T, E>) -> Result<T, E> {
        let Self { projection, supplies, totals, origins, opening_unusable_domain } = self;
        let before = (supplies.to_vec(), totals.clone(), origins.len());
        let opening_unusable_domain = opening_unusable_domain.clone();
        let outcome = projection.attempt(|projection| {
            trial(&mut Packer { projection, supplies, totals, origins, opening_unusable_domain })
        });
        if outcome.is_err() {
            supplies.clone_from_slice(&before.0);
            **totals = before.1;
            origins.truncate(before.2);
        }
        outcome
    }

    fn batches(&mut self, classes: Vec<PodClass<'a>>) -> Vec<PodBatch<'a>> {
        let mut keyed: Vec<_> = classes
            .into_iter()
            .map(|class| {
                let node_filter = self.projection.node_filter(&class.incoming);
                let suits = |at: &usize| {
                    self.supplies[*at].sample_nodes().any(|host| node_filter.could_ever_fit_new(host))
                };
                let candidates: Vec<_> = (0..self.supplies.len()).filter(suits).collect();
                for (at, host) in
                    self.supplies.iter().enumerate().filter_map(|(at, supply)| Some((at, supply.next()?)))
                {
                    let is_usable = |key: &str| {
                        let mut hosts = candidates.iter().flat_map(|at| self.supplies[*at].sample_nodes());
                        key == Node::HOSTNAME
                            || hosts.any(|other| other.node.labels.get(key) == host.node.labels.get(key))
                    };
                    if !candidates.is_empty()
                        && !candidates.contains(&at)
                        && !node_filter.new_domains(host).iter().all(|key| is_usable(key))
                    {
                        self.opening_unusable_domain.insert(at);
                    }
                }
                let priority = Reverse(class.incoming.pod.spec.priority);
                (BatchKey { priority, may_wait: true, candidate_count: candidates.len(), candidates }, class)
            })
            .collect();
        // First place the pods whose only groups open a new spread domain. Adding that domain later would
        // invalidate earlier placements.
        for (key, _) in &mut keyed {
            key.may_wait = !key.candidates.iter().all(|at| self.opening_unusable_domain.contains(at));
        }
        // Within a batch the largest pods go first, which packs best.
        let size = |class: &PodClass| {
            Reverse([ResourceName::Cpu, ResourceName::Memory].map(|it| class.incoming.demand.get(&it)))
        };
        keyed.sort_by(|(a, first), (b, second)| a.cmp(b).then_with(|| size(first).cmp(&size(second))));

        let mut batches = Vec::<PodBatch>::new();
        let mut last = None;
        for (key, class) in keyed {
            if last.as_ref() != Some(&key) {
                batches.push(PodBatch {
                    candidates: key.candidates.clone(),
                    classes: Vec::new(),
                    places: Vec::new(),
                });
                last = Some(key);
            }
            if let Some(batch) = batches.last_mut() {
                batch.classes.push(class);
                batch.places.push(Vec::new());
            }
        }
        batches
    }

    /// Adds the node at this index of the supply's `next_nodes` to the projection.
    pub fn add_node(&mut self, supply: usize, next_node: usize) -> HostId {
        let (host, origin) = self.supplies[supply].take(next_node, self.totals);
        self.origins.push(Some((supply, origin)));
        self.projection.add_node(host)
    }

    pub fn place(&mut self, class: &mut PodClass, places: &mut Vec<HostId>, host: HostId) {
        self.projection.place(host, &class.incoming);
        places.push(host);
        class.placed += 1;
    }

    fn pack_batch(
        &mut self,
        PodBatch { candidates, classes, places }: &mut PodBatch,
        includes: fn(&PodClass) -> bool,
        expanders: &Expanders,
        pods_placed: &mut [u64],
    ) {
        let mut ranks = None;
        for at in 0..classes.len() {
            while classes[at].waiting() > 0 && includes(&classes[at]) {
                let mut search = std::mem::take(&mut classes[at].search);
                let node_filter = self.projection.node_filter(&classes[at].incoming);
                let found = node_filter.first_fit(&mut search).ok_or_else(|| {
                    let ranks = ranks.get_or_insert_with(|| {
                        expanders.rank(&classes[at..], candidates, self.supplies, self.totals, pods_placed)
                    });
                    best_next_node(
                        &node_filter,
                        ranks,
                        self.supplies,
                        self.totals,
                        &self.opening_unusable_domain,
                    )
                    .filter(|(supply, next_node)| {
                        classes[at].may_order
                            || self.supplies[*supply].next_nodes[*next_node].origin != Origin::ToOrder
                    })
                });
                classes[at].search = search;
                let host = match found {
                    Ok(host) => host,
                    Err(None) => break,
                    Err(Some((supply, next_node))) => {
                        let (host, supply) = (self.add_node(supply, next_node), &self.supplies[supply]);
                        // The last few pods may be cheaper on a smaller node.
                        let waiting = classes[at..].iter().take(FEW_PODS).map(PodClass::waiting);
                        let are_few_left = expanders.go_by_price() && waiting.sum::<usize>() < FEW_PODS;
                        if are_few_left || (supply.unused() == 0 && supply.room(self.totals) == 0) {
                            ranks = None;
                        }
                        host
                    }
                };
                self.origins[host].inspect(|(supply, _)| pods_placed[*supply] += 1);
                self.place(&mut classes[at], &mut places[at], host);
            }
        }
    }
}

/// Returns the index of a supply, and an index into its `next_nodes`. A node that is on its way is preferred to any
/// order. A pod with a topology spread takes its emptiest domain, because opening that domain later would invalidate
/// earlier placements.
fn best_next_node(
    node_filter: &NodeFilter,
    ranks: &[(usize, Rank)],
    supplies: &[GroupSupply],
    totals: &ClusterTotals,
    opening_unusable_domain: &BTreeSet<usize>,
) -> Option<(usize, usize)> {
    let next_nodes = ranks.iter().flat_map(|&(at, rank)| {
        let supply = &supplies[at];
        supply.next_nodes.iter().enumerate().filter_map(move |(index, next_node)| {
            let is_an_order = next_node.origin == Origin::ToOrder;
            ((!is_an_order || supply.room(totals) > 0) && node_filter.fits_new(&next_node.host)).then(|| {
                let preference = (
                    is_an_order,
                    opening_unusable_domain.contains(&at),
                    rank.tier,
                    node_filter.matching_pods_in_domains(&next_node.host),
                    rank.place,
                    supply.size_in_use(),
                );
                (preference, (at, index))
            })
        })
    });
    next_nodes.min().map(|(_, next_node)| next_node)
}

const MAX_ROUNDS: usize = 8;
const FEW_PODS: usize = 64;
