//! A pool is a few dozen nodes, among which pods are moved in one search.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    rc::Rc,
    sync::Arc,
};

use foldhash::{HashMap, fast::FixedState};

use crate::{
    capacity::{
        GroupOffer, NodePrice, Projection,
        packing::{Axes, Bin, Fleet, FleetNode, Offer, PodKind, Size},
    },
    fit::{self, HostId, IncomingPod, Obstacle},
    model::{Amounts, Key, Name, Node, NodeGroup, Pod},
    plan::{PlanContext, scale_down::candidates::NodeChecks},
};

pub struct PoolNode<'a> {
    pub node: &'a Arc<Node>,
    pub group: Option<&'a NodeGroup>,
    pub price: NodePrice,
    /// The pods that a drain would move. They may be left out if the node may not go.
    pub pods: Vec<&'a Arc<Pod>>,
    pub may_go: bool,
}

pub struct Pool<'a> {
    pub nodes: Vec<PoolNode<'a>>,
    pub offers: Vec<&'a GroupOffer>,
    /// Pods that have no node in the pool, and need one.
    pub arrivals: Vec<&'a Arc<Pod>>,
    /// Each placeholder with the index of its node. One without a node counts as an arrival.
    pub placeholders: Vec<(&'a Arc<Pod>, Option<usize>)>,
}

/// In even rounds each pool is a sample of the whole cluster, and in odd rounds a pool has the nodes of few groups.
/// Each round shuffles the nodes anew, so that any two nodes meet in time.
pub fn divide<'a>(mut nodes: Vec<&'a Arc<Node>>, checks: &NodeChecks, round: u64) -> Vec<Vec<&'a Arc<Node>>> {
    let count = pool_count(nodes.len());
    if count == 1 {
        return vec![nodes];
    }
    let group = |node: &Node| checks.member(&node.name).map(|member| member.group.id.clone());
    nodes.sort_by_cached_key(|node| (group(node), FixedState::with_seed(round).hash_one(&node.name)));
    let pool_of = |at: usize| if round.is_multiple_of(2) { at % count } else { at * count / nodes.len() };
    let mut pools = vec![Vec::new(); count];
    nodes.iter().enumerate().for_each(|(at, node)| pools[pool_of(at)].push(*node));
    pools
}

pub fn pool_count(nodes: usize) -> usize {
    nodes.div_ceil(MAX_POOL_SIZE).max(1)
}

/// The groups that a consolidation may buy from. An estimate cannot be compared with a real price, and says nothing
/// about a mixed group's dearest type.
pub fn trusted_offers<'a>(offers: &'a [GroupOffer], checks: &NodeChecks) -> Vec<&'a GroupOffer> {
    let has_real_prices = offers.iter().any(|offer| !offer.price.is_estimate());
    let is_mixed =
        |offer: &GroupOffer| checks.groups.get(&offer.group).is_none_or(|group| group.declared.is_mixed);
    let is_trusted =
        |offer: &&GroupOffer| !(offer.price.is_estimate() && (has_real_prices || is_mixed(offer)));
    offers.iter().filter(is_trusted).collect()
}

/// If so, a node at an estimated price is neither bought nor consolidated.
pub fn has_real_prices(offers: &[&GroupOffer], nodes: &[PoolNode]) -> bool {
    let members = nodes.iter().filter(|it| it.group.is_some());
    offers.iter().map(|it| it.price).chain(members.map(|it| it.price)).any(|price| !price.is_estimate())
}

impl<'a> PoolNode<'a> {
    /// The node may not go, until the caller says so.
    pub fn new(context: &PlanContext, checks: &NodeChecks<'a, '_>, node: &'a Arc<Node>) -> Self {
        let group = checks.member(&node.name).map(|member| member.group);
        let price = NodePrice::of_node(&context.settings.nodes.prices, context.cluster, node, group);
        Self { node, group, price, pods: Vec::new(), may_go: false }
    }
}

impl Pool<'_> {
    /// The fleet has the pool's nodes and offers in the same order. Also returns the kind of each arrival.
    pub fn fleet(
        &self,
        projection: &mut Projection,
        checks: &NodeChecks,
        priorities: &[GroupOffer],
        replacement: impl Fn(&Pod) -> IncomingPod,
    ) -> (Fleet, Vec<usize>) {
        let priority = |group: &NodeGroup| priorities.iter().find(|offer| offer.group == group.id)?.priority;
        let (mut examples, mut known) = (Vec::new(), HashMap::default());
        let mut kind_of = |pod: &Arc<Pod>, on: Option<&PoolNode>, is_placeholder: bool| {
            let (incoming, priority) = (replacement(pod), on.and_then(|it| priority(it.group?)));
            // Where such a pod may go depends on the zone that it leaves.
            let zone = on
                .filter(|_| pod.spec.placement.depends_on_other_nodes())
                .and_then(|it| it.node.labels.value(Node::ZONE).cloned());
            let shares_a_claim = incoming.resource_claims().iter().any(|claim| claim.key.is_some());
            let own_volumes = (!pod.volumes.is_empty() || shares_a_claim || pod.controller.is_none())
                .then(|| pod.key.clone());
            *known
                .entry((
                    pod.controller.clone(),
                    incoming.demand.clone(),
                    own_volumes,
                    priority,
                    zone,
                    is_placeholder,
                ))
                .or_insert_with(|| {
                    examples.push((pod.clone(), incoming, priority, is_placeholder));
                    examples.len() - 1
                })
        };
        let pods: Vec<Vec<_>> = (self.nodes.iter())
            .map(|it| {
                it.pods
                    .iter()
                    .filter(|pod| pod.controller.is_some())
                    .map(|pod| kind_of(pod, Some(it), false))
                    .collect()
            })
            .collect();
        let mut arrivals = Vec::from_iter(self.arrivals.iter().map(|pod| kind_of(pod, None, false)));
        let placeholders =
            Vec::from_iter(self.placeholders.iter().map(|(pod, at)| (*at, kind_of(pod, None, true))));

        let mut counted_claims = BTreeSet::new();
        let demands = examples
            .iter()
            .map(|(pod, incoming, ..)| self.demand_of(projection, pod, incoming, &mut counted_claims));
        let demands = Vec::from_iter(demands);
        let (axes, counts_devices) =
            (Axes::of(&demands), demands.iter().any(|it| it.get(&fit::any_device()) > 0));
        let free_on = |projection: &Projection, host: &fit::Host| {
            let mut free = host.node.allocatable.clone();
            free.subtract(host.taken());
            if counts_devices {
                free.add_amount(&fit::any_device(), projection.free_devices(host));
            }
            axes.size(&free)
        };
        let kinds =
            examples.iter().zip(&demands).map(|((pod, incoming, priority, is_placeholder), demand)| {
                PodKind {
                    is_placeholder: *is_placeholder,
                    size: axes.size(demand),
                    max_per_node: if incoming.pod.runs_once_per_node() { 1 } else { u16::MAX },
                    suits: self.columns_that_suit(projection, pod, incoming, *priority),
                }
            });
        let kinds: Vec<_> = kinds.collect();
        // An order is balanced over similar groups, so the dearest of them counts.
        let dearest = |family: usize| {
            self.offers.iter().filter(move |it| it.family == family).map(|it| it.price.range.highest).max()
        };
        let offers = self.offers.iter().map(|offer @ GroupOffer { hosts, family, room, .. }| Offer {
            room: Size(free_on(projection, &hosts[0]).0.map(|free| free.max(0))),
            allocatable: axes.size(&offer.hosts[0].node.allocatable),
            price: dearest(*family).unwrap_or_default(),
            available: *room,
        });

        let mut by_controller = HashMap::<_, Vec<_>>::default();
        for (kind, (pod, ..)) in examples.iter().enumerate().filter(|(_, (pod, ..))| pod.controller.is_some())
        {
            by_controller.entry(&pod.controller).or_default().push(kind);
        }
        let mut groups: Vec<Option<&Name>> = self.offers.iter().map(|offer| Some(&offer.group)).collect();
        let mut indexes: BTreeMap<_, _> = groups.iter().copied().zip(0..).collect();
        let mut nodes = Vec::new();
        for (PoolNode { node, group, price, may_go, .. }, pods) in self.nodes.iter().zip(pods) {
            let (allocatable, mut counts) = (axes.size(&node.allocatable), vec![0_u16; kinds.len()]);
            let host = projection.find(&node.name).map(|host| &projection.hosts()[host]);
            for pod in host.into_iter().flat_map(|host| host.pods()) {
                by_controller
                    .get(&pod.controller)
                    .into_iter()
                    .flatten()
                    .for_each(|kind| counts[*kind] = counts[*kind].saturating_add(1));
            }
            let free = host.map(|host| free_on(projection, host)).unwrap_or_default();
            let id = group.map(|group| &group.id);
            let group = *indexes.entry(id).or_insert_with(|| {
                groups.push(id);
                groups.len() - 1
            });
            let bin = Bin { column: self.offers.len() + nodes.len(), free, allocatable, counts };
            nodes.push(FleetNode { bin, price: price.range.lowest, group, pods, may_go: *may_go });
        }
        let removable = groups
            .iter()
            .map(|id| id.and_then(|id| checks.groups.get(id)).map_or(0, |it| checks.minimums.removable(it)));
        let mut fleet = Fleet { kinds, offers: offers.collect(), nodes, removable: removable.collect() };
        for (node, kind) in placeholders {
            match node {
                Some(node) => fleet.place(node, kind),
                None => arrivals.push(kind),
            }
        }
        (fleet, arrivals)
    }

    /// All devices count as one resource. Under `All` or `firstAvailable` their number depends on the node, so it is what
    /// the pod has now, or else the fewest that it would take on a new node. Pending pods that share a claim count it once.
    fn demand_of(
        &self,
        projection: &mut Projection,
        pod: &Arc<Pod>,
        incoming: &IncomingPod,
        counted_claims: &mut BTreeSet<Key>,
    ) -> Amounts {
        let (mut demand, claims) = (incoming.demand_with_devices(), incoming.resource_claims());
        let new_claims =
            claims.iter().filter(|it| it.key.clone().is_none_or(|key| counted_claims.insert(key)));
        if new_claims.count() == 0 && (claims.is_empty() || pod.node.is_none()) {
            return incoming.demand.clone();
        }
        let free = |projection: &Projection, host: HostId| projection.free_devices(&projection.hosts()[host]);
        let taken = match projection.host_of(pod) {
            Some(host) => projection.what_if(|projection| {
                let before = free(projection, host);
                projection.remove(pod);
                Some(free(projection, host) - before)
            }),
            None => {
                let copy = Rc::new(IncomingPod::new(projection.cluster(), incoming.pod.clone()));
                let on_new_node = |offer: &&GroupOffer| {
                    projection.what_if(|projection| {
                        let host = projection.add_node(offer.host(0));
                        let before = free(projection, host);
                        projection.fits(host, &copy).then(|| {
                            projection.place(host, &copy);
                            before - free(projection, host)
                        })
                    })
                };
                self.offers.iter().filter_map(on_new_node).min()
            }
        };
        demand.add_amount(&fit::any_device(), (taken.unwrap_or(0) - demand.get(&fit::any_device())).max(0));
        demand
    }

    /// No pod moves to a new node of a group whose priority is below that of its present group.
    fn columns_that_suit(
        &self,
        projection: &mut Projection,
        pod: &Arc<Pod>,
        incoming: &IncomingPod,
        priority: Option<i64>,
    ) -> Rc<[bool]> {
        let placement = &incoming.pod.spec.placement;
        let offers = |suits: &dyn Fn(&fit::Host) -> bool| -> Vec<_> {
            self.offers
                .iter()
                .map(|offer| offer.priority >= priority && offer.hosts.iter().all(suits))
                .collect()
        };
        if incoming.pod.volumes.is_empty()
            && !placement.depends_on_other_nodes()
            && placement.pod_anti_affinity.is_empty()
            && placement.host_ports.is_empty()
            && placement.resource_claims.is_empty()
        {
            let suits = |node: &Node| node.ready && fit::exclusions(placement, node).next().is_none();
            return offers(&|host| suits(&host.node))
                .into_iter()
                .chain(self.nodes.iter().map(|it| suits(it.node)))
                .collect();
        }
        // The scheduler's spreading is part of the search, and so is room.
        let is_left_to_the_search = |obstacle: &Obstacle| match obstacle {
            Obstacle::Spread { constraint, .. } => &*constraint.topology_key == Node::HOSTNAME,
            other => other.is_lack_of_room(),
        };
        let hosts: Vec<_> =
            self.nodes.iter().map(|it| projection.find(&it.node.name).filter(|_| it.node.ready)).collect();
        projection.what_if(|projection| {
            projection.remove(pod);
            let node_filter = projection.node_filter(incoming);
            let existing = hosts.iter().map(|host| {
                host.is_some_and(|host| node_filter.obstacles(host).iter().all(is_left_to_the_search))
            });
            offers(&|host| node_filter.obstacles_on_new(host).iter().all(is_left_to_the_search))
                .into_iter()
                .chain(existing)
                .collect()
        })
    }
}

const MAX_POOL_SIZE: usize = 48;
