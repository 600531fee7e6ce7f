//! Puts placeholders on the nodes of a projection.

use std::{cmp::Reverse, iter, rc::Rc};

use super::Placeholders;
use crate::{
    capacity::Projection,
    fit::{HostId, IncomingPod},
    model::{Amounts, Pod, Resource},
};

/// Scale-up and scale-down must agree on whether the placeholders fit, or a node would be bought and removed for ever. So
/// both place them here, in an order that does not depend on the order of the projection's nodes.
pub struct SpareRoom {
    sets: Vec<Set>,
    /// Indexes into the sets, for each request in turn and then for all buffers together.
    turns: Vec<Vec<usize>>,
    /// Whether placing one placeholder can let another one fit.
    has_dependent_pods: bool,
    /// The hosts that the projection had at first, by name. Those that are being removed come last.
    hosts: Vec<HostId>,
}

struct Set {
    incoming: Rc<IncomingPod>,
    count: usize,
    /// Whether only its size matters to other placeholders, so that a host's share can be placed as one amount.
    is_plain: bool,
}

impl SpareRoom {
    pub fn new(projection: &Projection, sets: &[Placeholders]) -> Self {
        let cluster = projection.cluster;
        let mut hosts = Vec::from_iter(0..if sets.is_empty() { 0 } else { projection.hosts().len() });
        hosts.sort_by_cached_key(|host| {
            let name = &projection.hosts()[*host].node.name;
            (cluster.state().removals.under_way.contains_key(name), name)
        });
        let indexes = Vec::from_iter(0..sets.len());
        let share_a_turn =
            |a: &usize, b: &usize| sets[*a].is_of_a_buffer() || sets[*a].owner == sets[*b].owner;
        let mut turns = Vec::from_iter(indexes.chunk_by(share_a_turn).map(<[usize]>::to_vec));
        turns.iter_mut().for_each(|turn| turn.sort_by_cached_key(|at| rank(&sets[*at].pod)));

        let placements = || sets.iter().map(|set| &set.pod.spec.placement);
        let has_dependent_pods =
            placements().any(|it| !(it.pod_affinity.is_empty() && it.spreads.is_empty()));
        let labels_matter = has_dependent_pods || placements().any(|it| !it.pod_anti_affinity.is_empty());
        let set = |Placeholders { pod, count, .. }: &Placeholders| Set {
            incoming: IncomingPod::new(cluster, pod.clone()).into(),
            count: *count,
            is_plain: !labels_matter
                && pod.volumes.is_empty()
                && pod.spec.placement.host_ports.is_empty()
                && pod.spec.placement.resource_claims.is_empty(),
        };
        Self { sets: sets.iter().map(set).collect(), turns, has_dependent_pods, hosts }
    }

    /// Places as many as fit. Returns the hosts of each set's placeholders.
    pub fn place(&self, projection: &mut Projection) -> Vec<Vec<HostId>> {
        let mut places = vec![Vec::new(); self.sets.len()];
        for turn in &self.turns {
            loop {
                let placed: usize =
                    turn.iter().map(|at| self.place_set(projection, &self.sets[*at], &mut places[*at])).sum();
                if placed == 0 || !self.has_dependent_pods {
                    break;
                }
            }
        }
        places
    }

    /// Goes over the hosts once, and returns how many placeholders it has placed.
    fn place_set(
        &self,
        projection: &mut Projection,
        Set { incoming, count, is_plain }: &Set,
        places: &mut Vec<HostId>,
    ) -> usize {
        let before = places.len();
        let mut hosts = self.hosts.iter().copied().chain(self.hosts.len()..projection.hosts().len());
        while places.len() < *count
            && let Some(host) = hosts.next()
        {
            while places.len() < *count && projection.fits(host, incoming) {
                let (demand, left) = (&incoming.demand, (count - places.len()) as i64);
                if *is_plain {
                    let room = projection.room_for(&incoming.pod, host);
                    let fitting = demand.iter().filter_map(|(name, each)| room.get(name).checked_div(each));
                    let (copies, mut all) = (fitting.fold(left, i64::min).max(1), Amounts::default());
                    demand.iter().for_each(|(name, each)| all.add_amount(name, each.saturating_mul(copies)));
                    projection.hold_room(host, all);
                    places.extend(iter::repeat_n(host, copies as usize));
                } else {
                    projection.place(host, incoming);
                    places.push(host);
                }
            }
        }
        places.len() - before
    }
}

/// The pods that suit only some nodes go first, and then the largest.
fn rank(pod: &Pod) -> (bool, Reverse<[i64; 2]>) {
    let (placement, demand) = (&pod.spec.placement, pod.demand());
    let fits_anywhere = placement.node_selector.iter().next().is_none()
        && placement.node_terms.is_none()
        && placement.resource_claims.is_empty()
        && demand.iter().all(|(name, _)| !name.is_extended());
    (fits_anywhere, Reverse(Resource::ALL.map(|resource| demand.get(&resource.into()))))
}
