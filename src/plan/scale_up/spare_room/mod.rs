//! Finds room for the placeholders of ProvisioningRequests and CapacityBuffers, after all real pods have theirs.
//!
//! `requests` and `buffers` decide on each object, and `outcome` has what they are told.

mod buffers;
mod outcome;
mod requests;

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

pub use self::outcome::{RoomOutcome, RoomVerdict, StatusWrite};
use self::requests::OpenRequest;
use super::{Plan, Refusal, demand::PodClass, expanders::Expanders, pack::Packer, rejection};
use crate::{
    capacity::{BufferProblem, BufferSize, Placeholders, SpareRoom, buffer_sizes},
    cluster::Cluster,
    config::NodeSettings,
    fit::{IncomingPod, Unmodelled},
    model::{BrokenGroup, CapacityBuffer, Name},
    sizing::Sizer,
};

/// The objects that ask for room in this pass.
pub struct Wanted<'a> {
    cluster: &'a Cluster,
    settings: &'a NodeSettings,
    now: Timestamp,
    requests: Vec<OpenRequest<'a>>,
    buffers: Vec<(&'a Arc<CapacityBuffer>, Result<BufferSize, BufferProblem>)>,
}

/// Where a set of placeholders has gone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Room {
    /// How many are on nodes that can take pods now.
    pub free: usize,
    /// How many are on nodes that are on their way, or that this plan orders.
    pub coming: usize,
    pub missing: usize,
    /// Why no node can be added for those that are missing. `None` if no node may be.
    pub refusal: Option<Box<Refusal>>,
}

impl<'a> Wanted<'a> {
    /// Gives the plan the verdict on each request that needs no packing.
    pub fn of(
        cluster: &'a Cluster,
        settings: &'a NodeSettings,
        sizer: &Sizer,
        now: Timestamp,
        plan: &mut Plan,
    ) -> Self {
        let mut this =
            Self { cluster, settings, now, requests: Vec::new(), buffers: buffer_sizes(cluster, sizer) };
        this.requests = this.open_requests(sizer, plan);
        this
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.buffers.is_empty()
    }

    /// `has_all_groups` is false while a provider cannot be listed.
    pub fn place(
        &'a self,
        packer: &mut Packer<'a, '_>,
        expanders: &Expanders,
        has_all_groups: bool,
        plan: &mut Plan,
    ) {
        if self.is_empty() {
            return;
        }
        // The room of a terminating pod is as good as free, or every rollout would order a node. But a request's pods
        // cannot wait long for that room.
        let stopping = self.cluster.pods().filter(|pod| pod.is_stopping_in_time(self.now));
        let (soon, later): (Vec<_>, Vec<_>) =
            stopping.partition(|pod| pod.deleted.is_some_and(|due| due.duration_since(self.now) <= SOON));
        soon.into_iter().for_each(|pod| packer.projection.remove(pod));
        self.requests
            .iter()
            .for_each(|request| self.place_request(request, packer, expanders, has_all_groups, plan));
        later.into_iter().for_each(|pod| packer.projection.remove(pod));
        self.place_buffers(packer, expanders, plan);
    }

    /// Returns the room of each set.
    fn find_room(
        &self,
        sets: &[&'a Placeholders],
        may_order: bool,
        packer: &mut Packer<'a, '_>,
        expanders: &Expanders,
        unusable: &Arc<[BrokenGroup]>,
    ) -> Vec<Room> {
        let unmodelled = |set: &Placeholders| Unmodelled::of(&set.pod.spec.placement, self.settings);
        let judged = sets.iter().map(|set| Placeholders {
            count: if unmodelled(set).is_some() { 0 } else { set.count },
            ..(*set).clone()
        });
        let judged = Vec::from_iter(judged);
        let mut places = SpareRoom::new(packer.projection, &judged).place(packer.projection);
        let classes =
            (0..sets.len()).filter(|at| may_order && places[*at].len() < judged[*at].count).map(|at| {
                PodClass {
                    pods: vec![&sets[at].pod; sets[at].count - places[at].len()],
                    ..PodClass::new(IncomingPod::new(self.cluster, sets[at].pod.clone()))
                }
            });
        let mut refusals = BTreeMap::new();
        for batch in packer.pack(classes.collect(), expanders, false) {
            for (class, hosts) in batch.classes.into_iter().zip(batch.places) {
                let Some(at) = sets.iter().position(|set| Arc::ptr_eq(&set.pod, &class.incoming.pod)) else {
                    continue;
                };
                places[at].extend(hosts);
                if class.waiting() > 0 {
                    let node_filter = packer.projection.node_filter(&class.incoming);
                    refusals.insert(
                        at,
                        rejection::refusal(
                            &node_filter,
                            &class.incoming.pod,
                            packer.supplies,
                            packer.totals,
                            unusable,
                        ),
                    );
                }
            }
        }
        let room = |(at, hosts): (usize, Vec<usize>)| {
            let free = hosts.iter().filter(|host| packer.origins[**host].is_none()).count();
            let refusal =
                refusals.remove(&at).or_else(|| unmodelled(sets[at]).map(Refusal::Unmodelled)).map(Box::new);
            Room { free, coming: hosts.len() - free, missing: sets[at].count - hosts.len(), refusal }
        };
        places.into_iter().enumerate().map(room).collect()
    }
}

const SOON: SignedDuration = SignedDuration::from_mins(1);

impl Room {
    fn sum(rooms: Vec<Self>) -> Self {
        rooms.into_iter().fold(Self::default(), |a, b| Self {
            free: a.free + b.free,
            coming: a.coming + b.coming,
            missing: a.missing + b.missing,
            refusal: a.refusal.or(b.refusal),
        })
    }
}

impl Packer<'_, '_> {
    /// By group, how many nodes the plan orders so far.
    fn orders(&self) -> BTreeMap<Name, u32> {
        self.supplies
            .iter()
            .filter_map(|supply| supply.scale_up())
            .map(|up| (up.group, up.to - up.from))
            .collect()
    }
}
