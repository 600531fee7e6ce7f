//! Room that is kept for pods which do not exist yet. Each such pod is a placeholder, which exists only in a projection.
//!
//! `buffer` and `request` turn the two kinds of object into placeholders, and [`SpareRoom`] puts those on nodes.

mod buffer;
mod request;

use std::{cmp::Reverse, rc::Rc, sync::Arc};

use jiff::Timestamp;

pub use self::{
    buffer::{BufferProblem, BufferSize, buffer_sizes},
    request::{booked_until, placeholders_of_request},
};
use super::Projection;
use crate::{
    cluster::Cluster,
    fit::{HostId, IncomingPod},
    model::{Owner, Pod, ProvisioningRequest, Resource},
    sizing::Sizer,
};

/// Identical placeholders.
#[derive(Clone)]
pub struct Placeholders {
    /// A CapacityBuffer or a ProvisioningRequest.
    pub owner: Owner,
    pub pod: Arc<Pod>,
    pub count: usize,
}

impl Placeholders {
    pub fn is_of_a_buffer(&self) -> bool {
        self.owner.kind.name() == "CapacityBuffer"
    }
}

/// The placeholders of each request that is booked or has nodes on their way, and then those of each buffer.
pub fn all_placeholders(cluster: &Cluster, sizer: &Sizer, now: Timestamp) -> Vec<Placeholders> {
    let holds_room = |request: &&Arc<ProvisioningRequest>| {
        let has_attempt = cluster
            .state()
            .provisionings
            .get(&request.key)
            .is_some_and(|it| it.uid == request.uid && it.attempt.is_some());
        request.ending().is_none() && booked_until(request).map_or(has_attempt, |until| now < until)
    };
    let requests = cluster.provisioning_requests().filter(|it| it.is_of_a_known_class()).filter(holds_room);
    let of_requests =
        requests.flat_map(|request| placeholders_of_request(cluster, sizer, request).unwrap_or_default());
    let of_buffers =
        buffer_sizes(cluster, sizer).into_iter().filter_map(|(_, size)| Some(size.ok()?.placeholders));
    of_requests.chain(of_buffers).filter(|it| it.count > 0).collect()
}

/// Scale-up and scale-down must agree on whether the placeholders fit, or a node would be bought and removed for ever. So
/// both place them here, in an order that does not depend on the order of the projection's nodes.
pub struct SpareRoom {
    sets: Vec<(Rc<IncomingPod>, usize)>,
    /// Indexes into the sets: the requests' before the buffers', and the largest pods first.
    order: Vec<usize>,
    /// The hosts that the projection had at first, by name. Those that are being removed come last.
    hosts: Vec<HostId>,
}

impl SpareRoom {
    pub fn new(projection: &Projection, sets: &[Placeholders]) -> Self {
        let (cluster, count) =
            (projection.cluster, if sets.is_empty() { 0 } else { projection.hosts().len() });
        let mut hosts = Vec::from_iter(0..count);
        hosts.sort_by_cached_key(|host| {
            let name = &projection.hosts()[*host].node.name;
            (cluster.state().removals.under_way.contains_key(name), name)
        });
        let mut order = Vec::from_iter(0..sets.len());
        order.sort_by_cached_key(|at| {
            let demand = sets[*at].pod.demand();
            (sets[*at].is_of_a_buffer(), Reverse(Resource::ALL.map(|resource| demand.get(&resource.into()))))
        });
        let sets = sets.iter().map(|it| (IncomingPod::new(cluster, it.pod.clone()).into(), it.count));
        Self { sets: sets.collect(), order, hosts }
    }

    /// Places as many as fit. Returns the hosts of each set's placeholders.
    pub fn place(&self, projection: &mut Projection) -> Vec<Vec<HostId>> {
        let mut places = vec![Vec::new(); self.sets.len()];
        for at in self.order.iter().copied() {
            let ((incoming, count), places) = (&self.sets[at], &mut places[at]);
            // A topology spread may admit a pod to a host only once other hosts have some.
            loop {
                let before = places.len();
                for host in self.hosts.iter().copied().chain(self.hosts.len()..projection.hosts().len()) {
                    while places.len() < *count && projection.fits(host, incoming) {
                        projection.place(host, incoming);
                        places.push(host);
                    }
                }
                if [before, *count].contains(&places.len()) || incoming.pod.spec.placement.spreads.is_empty()
                {
                    break;
                }
            }
        }
        places
    }
}
