//! Checks that each replacement will have a node, wherever the scheduler puts the pods that are ahead of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    rc::Rc,
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    Arrival, ArrivalKind, Arrivals, Projection,
    arrivals::is_past_scheduling_time,
    next_pod,
    reservation::{NodeOption, Reservation, RoomChanges, may_select},
    unsettled_claim,
};
use crate::{
    fit::{Host, HostId, IncomingPod, Obstacle, Unmodelled},
    model::{Amounts, Labels, Node, Owner, Pod, PodSpec, ResizeState, Resource},
    sizing::Sizer,
};

pub struct Reservations<'a> {
    /// The cluster as it was when the pass began. Reserved pods are not placed in it, because their nodes are not
    /// known.
    projection: Projection<'a>,
    sizer: &'a Sizer<'a>,
    changes: RoomChanges,
    /// The reservations of the pods that fit some node.
    granted: Vec<Rc<Reservation>>,
    /// The pods that fit no node, or are overdue. They could take any room that is or becomes free.
    waiting: Vec<Rc<Reservation>>,
    /// The pods that are terminating, or are evicted in this pass.
    leaving: Vec<Arc<Pod>>,
    /// The pods that are about to be scheduled, but whose nodes are not known yet because of an ephemeral claim.
    unsettled: Vec<Arc<Pod>>,
    /// The last search for each controller's pods.
    searches: BTreeMap<Arc<Owner>, CachedSearch>,
}

/// The nodes that fit a pod with these labels and this spec.
struct CachedSearch {
    labels: Labels,
    spec: Arc<PodSpec>,
    hosts: Vec<HostId>,
}

/// What becomes of a pod while its replacement is scheduled.
#[derive(Clone, Copy, PartialEq)]
pub enum OldPod {
    Stops,
    KeepsRunning,
}

impl OldPod {
    fn gone(self, pod: &Arc<Pod>) -> Option<&Arc<Pod>> {
        (self == Self::Stops).then_some(pod)
    }
}

pub enum NotReserved {
    /// No node is sure to have room. Holds the obstacles on the pod's own node.
    NoNode(Vec<Obstacle>),
    /// The change could take the node that an earlier pod needs, or must wait for earlier pods to be scheduled.
    OthersFirst,
}

impl<'a> Reservations<'a> {
    pub fn new(
        projection: Projection<'a>,
        sizer: &'a Sizer<'a>,
        arrivals: &Arrivals,
        now: Timestamp,
    ) -> Self {
        let (cluster, settings) = (projection.cluster, projection.settings);
        let mut reservations = Self {
            projection,
            sizer,
            changes: RoomChanges::default(),
            granted: Vec::new(),
            waiting: Vec::new(),
            leaving: cluster.pods().filter(|pod| pod.is_stopping_in_time(now)).cloned().collect(),
            unsettled: (arrivals.all.iter())
                .filter(|arrival| unsettled_claim(cluster, &arrival.pod, now).is_some())
                .flat_map(|arrival| iter::repeat_n(arrival.pod.clone(), arrival.count))
                .take(MAX_RESERVATIONS)
                .collect(),
            searches: BTreeMap::new(),
        };
        for pod in cluster.pods().filter(|pod| !settings.nodes.is_expendable(pod)) {
            if pod.is_stopping_in_time(now) {
                reservations.record_freed(pod, &pod.demand());
            } else if is_being_resized(pod, now) {
                reservations.record_freed(pod, &pod.demand().beyond(&pod.spec.demand()));
            }
        }
        // Replacements go first, because the number of reservations is limited and plimsoll has promised them a
        // node.
        let is_replacement = |arrival: &&Arrival| matches!(arrival.kind, ArrivalKind::Replacement(_));
        let (replacements, others): (Vec<_>, Vec<_>) = arrivals.all.iter().partition(is_replacement);
        for arrival in replacements.into_iter().chain(others) {
            reservations.add_arrival(arrival, arrivals.predecessors_of(&arrival.pod), now);
        }
        reservations
    }

    /// Whether an unscheduled pod fits a node at its current size, and so is only waiting for the scheduler.
    pub fn fits_as_it_is(&mut self, pod: &Arc<Pod>) -> bool {
        let incoming = IncomingPod::new(self.projection.cluster, pod.clone());
        self.projection.node_filter(&incoming).fitting().next().is_some()
    }

    /// Whether pods that wait for room could fill every other node that fits the replacement. A drain of the pod's
    /// node would then never finish.
    pub fn is_contested(&mut self, pod: &Arc<Pod>, replacement: impl FnOnce() -> IncomingPod) -> bool {
        if self.waiting.is_empty() {
            return false;
        }
        let mut reservation = self.options_for(&replacement(), &[pod]);
        reservation.options.retain(|option| Some(&option.node.name) != pod.node.as_ref());
        !reservation.options.is_empty()
            && !reservation.holds_against(self.waiting.iter().map(|it| &**it), &self.changes)
    }

    /// Whether any node fits the replacement.
    pub fn fits_a_node(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>, old_pod: OldPod) -> bool {
        let incoming = self.incoming(pod, replacement);
        !self.options_for(&incoming, old_pod.gone(pod).as_slice()).options.is_empty()
    }

    /// Checks that some node will have room for the replacement of a pod that is about to be evicted, and counts the
    /// replacement for the rest of this pass.
    pub fn reserve(
        &mut self,
        pod: &Arc<Pod>,
        replacement: &Arc<PodSpec>,
        old_pod: OldPod,
    ) -> Result<(), NotReserved> {
        let (incoming, gone) = (self.incoming(pod, replacement), old_pod.gone(pod));
        let (reservation, node) =
            (Rc::new(self.options_for(&incoming, gone.as_slice())), pod.node.clone().unwrap_or_default());
        let freed_before = self.changes.freed.get(&node).cloned().unwrap_or_default();
        gone.into_iter().for_each(|pod| self.record_freed(pod, &pod.demand()));
        // A pod without a node is being rescued. Its pending siblings are being rescued too, so they are not ahead
        // of it.
        let is_ahead = |other: &&Reservation| pod.node.is_some() || other.pod.controller != pod.controller;
        let follows_a_sibling = self.granted.iter().any(|other| other.pod.controller == pod.controller);
        let outcome = if !reservation
            .holds_against(self.waiting.iter().map(|it| &**it).filter(is_ahead), &self.changes)
        {
            Err(NotReserved::NoNode(self.obstacles_on_own_node(pod, &incoming, old_pod)))
        } else if self.granted.len() >= MAX_RESERVATIONS
            || (follows_a_sibling && reservation.has_rules_across_nodes())
            || self.depends_on_moving_pods(pod, &reservation)
        {
            Err(NotReserved::OthersFirst)
        } else {
            self.granted.push(reservation.clone());
            let is_affected =
                |other: &Reservation| other.counts_on(&node) || reservation.is_rival_of(other, &self.changes);
            self.check_granted(is_affected).inspect_err(|_| drop(self.granted.pop()))
        };
        self.leaving.extend(outcome.is_ok().then(|| pod.clone()));
        outcome.inspect_err(|_| drop(self.changes.freed.insert(node, freed_before)))
    }

    /// Whether the nodes that fit a drained pod's replacement depend on pods that are about to leave or to be
    /// scheduled. A pod that is not drained can return to the place that it has left.
    fn depends_on_moving_pods(&self, pod: &Pod, reservation: &Reservation) -> bool {
        let is_drained =
            self.projection.host_of(pod).is_some_and(|host| self.projection.hosts()[host].is_closed());
        let mut affinity = reservation.pod.spec.placement.pod_affinity.iter().map(|term| term.filter(pod));
        is_drained
            && (reservation.could_lose_its_nodes_to(&self.unsettled)
                || self.granted.iter().any(|other| reservation.depends_on(other))
                || affinity.any(|filter| self.leaving.iter().any(|other| may_select(&filter, other))))
    }

    /// Reserves the room for a resize. Unless `must_fit` is set, the resize is allowed even if the node is full, in
    /// which case the kubelet defers it.
    pub fn resize(&mut self, pod: &Arc<Pod>, next: &PodSpec, must_fit: bool) -> Result<(), NotReserved> {
        let (Some(node), growth) = (&pod.node, next.demand().beyond(&pod.demand())) else { return Ok(()) };
        if let Some(host) = self.projection.find(node).filter(|_| growth != Amounts::default()) {
            let taken_before = self.changes.taken.get(node).cloned().unwrap_or_default();
            let mut left = self.projection.room_with_preemption(host);
            left.subtract(&taken_before);
            if must_fit && !left.holds(&growth) {
                return Err(NotReserved::NoNode(Vec::new()));
            }
            self.changes.taken.entry(node.clone()).or_default().add(&growth);
            self.check_granted(|reservation| reservation.counts_on(node))
                .inspect_err(|_| drop(self.changes.taken.insert(node.clone(), taken_before)))?;
        }
        self.record_freed(pod, &pod.demand().beyond(&next.demand()));
        Ok(())
    }

    /// Whether a replacement will fit once other pods have shrunk or gone.
    pub fn is_room_being_freed(
        &mut self,
        pod: &Arc<Pod>,
        replacement: &Arc<PodSpec>,
        old_pod: OldPod,
    ) -> bool {
        let incoming = self.incoming(pod, replacement);
        let freeing = self.changes.freed.iter().filter(|(_, freed)| **freed != Amounts::default());
        let freeing: Vec<_> =
            freeing.filter_map(|(node, freed)| Some((self.projection.find(node)?, freed))).collect();
        self.projection.what_if(|projection| {
            old_pod.gone(pod).into_iter().for_each(|pod| projection.remove(pod));
            let node_filter = projection.node_filter(&incoming);
            freeing.into_iter().any(|(host, freed)| {
                let mut room = node_filter.host(host).free();
                room.add(freed);
                !node_filter.host(host).is_closed()
                    && room.holds(&incoming.demand)
                    && node_filter.obstacles(host).iter().all(is_insufficient_resource)
            })
        })
    }

    /// Whether the replacement could run on a new node that is like the pod's own, but has the size in
    /// `nodes.otherAutoscaler.largestNode`.
    pub fn fits_a_node_of_another_autoscaler(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>) -> bool {
        let (cluster, largest) =
            (self.projection.cluster, self.projection.settings.nodes.other_autoscaler.largest_node);
        let Some(own) = pod.node.as_ref().and_then(|name| cluster.node(name)) else { return false };
        let mut node = Node { name: "a new node".into(), cordoned: false, ..Node::clone(own) };
        node.labels = node.labels.overlaid(&[(Node::HOSTNAME, node.name.clone())].into_iter().collect());
        node.taints.retain(|taint| pod.spec.placement.tolerates(taint));
        for resource in Resource::ALL {
            let name = resource.into();
            node.allocatable
                .add_amount(&name, resource.amount_down(largest[resource]) - own.allocatable.get(&name));
        }
        let incoming = self.incoming(pod, replacement);
        self.projection.what_if(|projection| {
            projection.remove(pod);
            let host = projection.add_node(Host::new(Arc::new(node), cluster.drivers_of(&own.name).cloned()));
            projection.node_filter(&incoming).obstacles(host).is_empty()
        })
    }

    fn incoming(&self, pod: &Pod, replacement: &Arc<PodSpec>) -> IncomingPod {
        let cluster = self.projection.cluster;
        IncomingPod::like(cluster, &next_pod(cluster, self.sizer, pod), replacement.clone())
    }

    /// Fails if any granted reservation for which `affects` is true no longer holds.
    fn check_granted(&self, affects: impl Fn(&Reservation) -> bool) -> Result<(), NotReserved> {
        let holds = |(at, reservation): (usize, &Rc<Reservation>)| {
            let others = self.granted[..at].iter().chain(&self.granted[at + 1..]).chain(&self.waiting);
            // A pending pod that is being rescued does not compete with its own replacement.
            let others =
                others.filter(|other| other.pod.key != reservation.pod.key || !other.options.is_empty());
            !affects(reservation) || reservation.holds_against(others.map(|it| &**it), &self.changes)
        };
        self.granted.iter().enumerate().all(holds).then_some(()).ok_or(NotReserved::OthersFirst)
    }

    fn record_freed(&mut self, pod: &Pod, amounts: &Amounts) {
        pod.node.iter().for_each(|node| self.changes.freed.entry(node.clone()).or_default().add(amounts));
    }

    fn add_arrival(&mut self, arrival: &Arrival, predecessors: &[&Arc<Pod>], now: Timestamp) {
        let Arrival { pod, count, .. } = arrival;
        if self.granted.len() >= MAX_RESERVATIONS {
            return;
        }
        let incoming = IncomingPod::new(self.projection.cluster, pod.clone());
        let mut reservation = self.options_for(&incoming, predecessors);
        let is_held_back = arrival.is_held_back_by_unmodelled_rule(self.projection.settings, now);
        // A pod that has long left its room unused may never use it. The pod stays a rival, but holds no
        // reservation, so a replacement gets a new node instead of waiting behind it for ever.
        let is_old = |option: &NodeOption| is_past_scheduling_time(option.node.created, now);
        if arrival.is_overdue(now) && reservation.options.iter().all(is_old) {
            reservation.options.clear();
        }
        if !reservation.options.is_empty() {
            self.granted.extend(iter::repeat_n(Rc::new(reservation), MAX_RESERVATIONS.min(*count)));
        } else if self.waiting.len() < MAX_RESERVATIONS {
            let hosts = self.projection.hosts().len();
            let node_filter = self.projection.node_filter(&incoming);
            let is_excluded = |host: &HostId| {
                let obstacles = node_filter.obstacles(*host);
                !obstacles.iter().all(Obstacle::is_lack_of_room) || (is_held_back && obstacles.is_empty())
            };
            reservation.excluded_nodes =
                (0..hosts).filter(is_excluded).map(|host| node_filter.host(host).node.name.clone()).collect();
            self.waiting.extend(iter::repeat_n(Rc::new(reservation), MAX_WAITING_SIBLINGS.min(*count)));
        }
    }

    /// The nodes that would fit the pod once its predecessors are gone.
    fn options_for(&mut self, incoming: &IncomingPod, predecessors: &[&Arc<Pod>]) -> Reservation {
        let pod = &incoming.pod;
        // A rule that plimsoll cannot evaluate is known to be met only on the node where the pod runs.
        let must_stay =
            self.unmodelled(pod).is_some() || (pod.node.is_some() && self.sizer.tied_node(pod).is_some());
        let (own, vacated): (_, BTreeSet<_>) = (
            self.projection.host_of(pod),
            predecessors.iter().filter_map(|predecessor| self.projection.host_of(predecessor)).collect(),
        );
        let known = if must_stay { Some(Vec::new()) } else { self.nodes_that_fit_siblings(incoming) };
        let fitting = self.projection.what_if(|projection| {
            predecessors.iter().for_each(|predecessor| projection.remove(predecessor));
            let node_filter = projection.node_filter(incoming);
            let hosts: BTreeSet<_> = match known {
                None => node_filter.fitting().take(MAX_OPTIONS).map(|(host, _)| host).collect(),
                Some(known) => {
                    let others = if must_stay { own.into_iter().collect() } else { vacated };
                    others.into_iter().filter(|host| node_filter.fits(*host)).chain(known).collect()
                }
            };
            hosts.into_iter().map(|host| (host, node_filter.host(host).free())).collect::<Vec<_>>()
        });
        let options = fitting.into_iter().map(|(host, free_without_predecessors)| NodeOption {
            node: self.projection.hosts()[host].node.clone(),
            free_at_start: self.projection.room_with_preemption(host),
            free_without_predecessors,
        });
        Reservation {
            pod: pod.clone(),
            demand: incoming.demand.clone(),
            may_take_shared_devices: !incoming.resource_claims().is_empty()
                && self.projection.cluster.shared_slices().next().is_some(),
            options: options.collect(),
            excluded_nodes: BTreeSet::new(),
        }
    }

    /// The nodes that fit the pod while its predecessors are still there. The search may have to try every node, so
    /// its result is shared by all replicas. Returns `None` if removing a predecessor could change the answer for a
    /// node other than the predecessor's own.
    fn nodes_that_fit_siblings(&mut self, incoming: &IncomingPod) -> Option<Vec<HostId>> {
        let Pod { controller, labels, spec, volumes, .. } = &*incoming.pod;
        let placement = &spec.placement;
        let has_only_rules_within_a_node = volumes.is_empty()
            && placement.resource_claims.is_empty()
            && placement.pod_affinity.is_empty()
            && placement.spreads.is_empty()
            && placement.pod_anti_affinity.iter().all(|term| &*term.topology_key == Node::HOSTNAME);
        let controller = controller.clone().filter(|_| has_only_rules_within_a_node)?;
        if self
            .searches
            .get(&controller)
            .is_none_or(|earlier| earlier.labels != *labels || earlier.spec != *spec)
        {
            let hosts = self
                .projection
                .node_filter(incoming)
                .fitting()
                .take(MAX_OPTIONS)
                .map(|(host, _)| host)
                .collect();
            self.searches.insert(
                controller.clone(),
                CachedSearch { labels: labels.clone(), spec: spec.clone(), hosts },
            );
        }
        self.searches.get(&controller).map(|search| search.hosts.clone())
    }

    fn obstacles_on_own_node(
        &mut self,
        pod: &Arc<Pod>,
        replacement: &IncomingPod,
        old_pod: OldPod,
    ) -> Vec<Obstacle> {
        let Some(host) = self.projection.host_of(pod) else { return Vec::new() };
        let cordon = self.projection.hosts()[host].is_closed().then_some(Obstacle::Cordoned);
        self.projection.what_if(|projection| {
            old_pod.gone(pod).into_iter().for_each(|pod| projection.remove(pod));
            cordon.into_iter().chain(projection.node_filter(replacement).obstacles(host)).collect()
        })
    }

    fn unmodelled(&self, pod: &Pod) -> Option<Unmodelled> {
        Unmodelled::of(&pod.spec.placement, &self.projection.settings.nodes)
    }
}

fn is_insufficient_resource(obstacle: &Obstacle) -> bool {
    matches!(obstacle, Obstacle::Insufficient { .. })
}

/// Whether the kubelet is applying a resize. After five minutes plimsoll stops counting on the room that the resize
/// would free.
fn is_being_resized(pod: &Pod, now: Timestamp) -> bool {
    pod.resize.as_ref().is_some_and(|resize| {
        matches!(resize.state, ResizeState::Asked | ResizeState::InProgress)
            && resize.since.is_none_or(|since| now.duration_since(since) < SignedDuration::from_mins(5))
    })
}

/// With this many pods about to be scheduled, the next eviction waits.
const MAX_RESERVATIONS: usize = 100;
/// A search stops at this many nodes, which is enough to outnumber the rivals.
const MAX_OPTIONS: usize = 2 * MAX_RESERVATIONS;
/// How many of one workload's pending pods are counted as rivals, so that other workloads' pods are counted too.
const MAX_WAITING_SIBLINGS: usize = 20;
