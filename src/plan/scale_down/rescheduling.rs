//! Simulates moving the pods of nodes that are to be removed onto the nodes that stay. Pending pods, replacements,
//! the pods that someone else is draining, and growing pods get their room first.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use super::{
    blocker,
    decision::{KeepReason, NeedsRoom},
};
use crate::{
    api::{UpdateMode, Vpa},
    capacity::{Arrival, ArrivalKind, Arrivals, GroupOffer, Move, Placing, Projection, SpareRoom},
    fit::{Host, HostId, IncomingPod, Search},
    gate::{Blocked, Call, Cause, Gate, Request},
    model::{Amounts, Key, Mark, Name, Node, PerResource, Pod, ProvisioningRequest, ResizeState},
    plan::{
        PlanContext,
        resize::{
            SkipReason,
            choice::{self, Direction},
        },
    },
    sizing::Untouched,
    state::Consolidation,
};

pub struct Rescheduling<'a> {
    context: &'a PlanContext<'a>,
    pub projection: Projection<'a>,
    /// A consolidation packs too tightly to count on more than the scheduler will do.
    placing: Placing,
    /// The nodes of a consolidation that have yet to come.
    new_nodes: Vec<HostId>,
    /// By node, the first pod that was given room on that node.
    needed_nodes: BTreeMap<Name, NeedsRoom>,
    /// The running pods that will leave their node anyway, and whose replacements already have room on another node.
    already_placed: BTreeSet<Key>,
    /// Whether any room has been given to the pods of a node that someone else is draining.
    pub has_displaced_pods: bool,
    /// The pending pods, replacements and growing pods that fit no node that stays.
    unplaced: Vec<(Rc<IncomingPod>, NeedsRoom)>,
    /// For each VPA that evicts, one pod that will grow.
    growing: BTreeMap<&'a Key, (&'a Vpa, &'a Pod)>,
    spare_room: SpareRoom,
    /// By set, where the placeholders go before any node is removed.
    placeholders_to_keep: Vec<Vec<HostId>>,
}

impl<'a> Rescheduling<'a> {
    /// Pods are placed on the `destinations` in the given order, and never on the `leaving` nodes.
    pub fn new(context: &'a PlanContext<'a>, destinations: &[&Arc<Node>], leaving: &[&Arc<Node>]) -> Self {
        let PlanContext { cluster, settings, at_admission, now, .. } = context;
        let nodes = destinations.iter().chain(leaving).map(|node| Arc::clone(node));
        let mut projection = Projection::new(cluster, settings, at_admission, nodes, *now);
        (0..projection.hosts().len())
            .for_each(|host| projection.set_closed(host, host >= destinations.len()));
        let mut needed_nodes = BTreeMap::new();
        for pod in cluster.pods().filter(|pod| !settings.nodes.is_expendable(pod)) {
            // A drain waits for room that is being freed, so the review can count on that room.
            if pod.is_stopping_in_time(*now) {
                projection.remove(pod);
            } else if let Some(node) =
                pod.nominated_node.as_deref().cloned().filter(|_| pod.node.is_none() && pod.is_live())
            {
                needed_nodes.insert(node, NeedsRoom::Pending(pod.key.clone()));
            }
        }
        let mut this = Self {
            context,
            spare_room: SpareRoom::new(&projection, context.placeholders()),
            placeholders_to_keep: Vec::new(),
            projection,
            placing: Placing::FirstFit,
            new_nodes: Vec::new(),
            needed_nodes,
            already_placed: BTreeSet::new(),
            has_displaced_pods: false,
            unplaced: Vec::new(),
            growing: BTreeMap::new(),
        };
        this.reserve_for_arrivals(context.arrivals());
        let is_ours = |node: &Node| {
            cluster.state().removals.under_way.contains_key(&node.name) || node.mark() == Some(Mark::Leaving)
        };
        let unusable = destinations.iter().filter(|node| node.cordoned || !node.ready);
        leaving
            .iter()
            .chain(unusable)
            .filter(|node| !is_ours(node))
            .for_each(|node| this.reserve_for_displaced_pods(node));
        this.reserve_for_growth();
        this.placeholders_to_keep = this.projection.what_if(|projection| this.spare_room.place(projection));
        for (set, hosts) in context.placeholders().iter().zip(this.placeholders_to_keep.clone()) {
            if hosts.len() < set.count {
                let (incoming, needed_by) =
                    (IncomingPod::new(cluster, set.pod.clone()), NeedsRoom::Placeholder(set.owner.clone()));
                this.keep_nodes_that_may_fit(&incoming, set.count, &needed_by);
                this.unplaced.push((incoming.into(), needed_by));
            }
        }
        this
    }

    /// For pods that have found no room: keeps the nodes that they lost only to other placeholders, and the nodes with devices
    /// on which their claims cannot be judged.
    fn keep_nodes_that_may_fit(&mut self, incoming: &IncomingPod, count: usize, needed_by: &NeedsRoom) {
        let is_open = |host: &&Host| host.node.ready && !host.is_closed();
        let has_devices = |host: &Host| self.context.cluster.slices_of(&host.node.name).next().is_some();
        let hosts = self.projection.hosts().iter().enumerate().filter(|(_, host)| is_open(host));
        let hosts = Vec::from_iter(hosts.map(|(at, host)| (at, has_devices(host))));
        let node_filter = self.projection.node_filter(incoming);
        let may_fit = |(host, has_devices): &(HostId, bool)| {
            node_filter.obstacles(*host).iter().all(|it| *has_devices && it.is_unjudged())
        };
        let kept = Vec::from_iter(hosts.into_iter().filter(may_fit).take(count));
        kept.into_iter().for_each(|(host, _)| self.mark_needed(host, needed_by));
    }

    /// Each placeholder that has room, with the name of its node.
    pub fn placeholders(&self) -> impl Iterator<Item = (&'a Arc<Pod>, &Name)> {
        let sets = self.context.placeholders().iter().zip(&self.placeholders_to_keep);
        sets.flat_map(move |(set, hosts)| {
            hosts.iter().map(move |host| (&set.pod, &self.projection.hosts()[*host].node.name))
        })
    }

    fn reserve_for_arrivals(&mut self, arrivals: &Arrivals) {
        let context @ PlanContext { settings, now, .. } = self.context;
        let has_a_placeholder = |pod: &Pod| {
            let request = ProvisioningRequest::consumed_by(pod)
                .map(|name| Key::new(pod.key.namespace.clone(), name.clone()));
            let mut sets = request.iter().flat_map(|_| context.placeholders());
            sets.any(|set| !set.is_of_a_buffer() && Some(&set.owner.key) == request.as_ref())
        };
        let could_use_room = |arrival: &&Arrival| {
            !settings.nodes.is_expendable(&arrival.pod)
                && !has_a_placeholder(&arrival.pod)
                && !arrival.is_held_back_by_unmodelled_rule(settings, *now)
        };
        for Arrival { kind, pod, count } in arrivals.all.iter().filter(could_use_room) {
            let needed_by = match kind {
                ArrivalKind::Unscheduled => NeedsRoom::Pending(pod.key.clone()),
                ArrivalKind::Replacement(_) => NeedsRoom::Replacement(pod.key.clone()),
                ArrivalKind::MissingReplica(controller) => NeedsRoom::MissingReplica((*controller).clone()),
            };
            self.reserve(IncomingPod::new(self.context.cluster, pod.clone()).into(), *count, needed_by);
        }
    }

    fn reserve_for_displaced_pods(&mut self, node: &Node) {
        let context = self.context;
        for pod in context.pods_to_move(node).into_iter().filter(|pod| pod.controller.is_some()) {
            let needed_by = NeedsRoom::Displaced { pod: pod.key.clone(), from: node.name.clone() };
            let replacement = Rc::new(context.replacement(pod));
            let placed = self.projection.attempt(|projection| {
                projection.remove_but_hold_room(pod);
                projection.place_anywhere(&replacement).ok_or(())
            });
            match placed {
                Ok(host) => {
                    self.mark_needed(host, &needed_by);
                    self.already_placed.insert(pod.key.clone());
                    self.has_displaced_pods = true;
                }
                Err(()) => self
                    .unplaced
                    .extend((self.unplaced.len() < MAX_UNPLACED).then_some((replacement, needed_by))),
            }
        }
    }

    /// Reserves room for each pod's growth, to its target or back to its written size: on its own node if the pod can stay there, or else for a
    /// replacement.
    fn reserve_for_growth(&mut self) {
        let PlanContext { cluster, settings, once_started, .. } = self.context;
        let updates_pods = |vpa: &Vpa| !matches!(vpa.mode(), UpdateMode::Off | UpdateMode::Initial);
        for vpa in cluster.vpas().filter(|vpa| updates_pods(vpa) || self.context.may_restore(vpa)) {
            let replacement = cluster.state().replacements.get(&vpa.key);
            for pod in cluster.pods_under(vpa).filter(|pod| !settings.nodes.is_expendable(pod)) {
                let host = pod.node.as_ref().and_then(|node| self.projection.find(node));
                let stays = |host: &HostId| {
                    !self.projection.hosts()[*host].is_closed() && !self.already_placed.contains(&pod.key)
                };
                let Some(host) = host.filter(stays) else {
                    continue;
                };
                let growth = match once_started.size(pod) {
                    Err(Untouched::Restored(_)) => once_started.written(pod).demand().beyond(&pod.demand()),
                    _ if !updates_pods(vpa) => continue,
                    sized => sized.map(|sized| sized.spec.demand().beyond(&pod.demand())).unwrap_or_default(),
                };
                let is_deferred =
                    pod.resize.as_ref().is_some_and(|resize| resize.state == ResizeState::Deferred);
                let awaits_node = replacement.is_some_and(|operation| operation.target.pod == pod.key.name);
                let cannot_come_back =
                    self.projection.hosts()[host].node.cordoned && !vpa.mode().resizes_in_place();
                let may_stay = !(is_deferred
                    || awaits_node
                    || cannot_come_back
                    || self.grows_by_a_surge(vpa, pod, &growth));
                if may_stay && growth == Amounts::default() {
                    continue;
                } else if vpa.mode().evicts() {
                    self.growing.entry(&vpa.key).or_insert((vpa, pod));
                }
                if may_stay && self.projection.room_for(pod, host).holds(&growth) {
                    self.projection.hold_room(host, growth);
                } else if awaits_node || self.will_be_evicted(vpa, pod) {
                    self.projection.remove_but_hold_room(pod);
                    let replacement = self.context.replacement(pod);
                    if self.reserve(replacement.into(), 1, NeedsRoom::Growth(pod.key.clone())) {
                        self.already_placed.insert(pod.key.clone());
                    }
                }
            }
        }
    }

    /// Such a pod needs room for a whole second pod, and not only for its growth.
    fn grows_by_a_surge(&self, vpa: &Vpa, pod: &Pod, growth: &Amounts) -> bool {
        let eviction = Request { pod, vpa: Some(vpa), cause: Cause::Update, call: Call::Evict };
        *growth != Amounts::default()
            && !vpa.mode().resizes_in_place()
            && self.context.gate_inputs().prefer_surge(eviction).is_surge()
    }

    /// Whether the updater will evict the pod. A pod that will never move must not keep a node for ever.
    fn will_be_evicted(&self, vpa: &Vpa, pod: &Pod) -> bool {
        let is_due = || match choice::choose(self.context, vpa, pod, Direction::Any) {
            Ok(action) => {
                matches!(
                    self.context.check_controls(vpa, pod, &action),
                    Ok(()) | Err(SkipReason::Gate(Blocked::OutsideWindow(_)))
                )
            }
            // The review has no usage samples, so it assumes that an eviction which waits for a sample will happen.
            Err(skip_reason) => matches!(
                skip_reason,
                SkipReason::Young { .. } | SkipReason::Resizing(_) | SkipReason::Unmeasured(_)
            ),
        };
        let eviction = Request { pod, vpa: Some(vpa), cause: Cause::Update, call: Call::Evict };
        vpa.mode().evicts() && !pod.is_per_node() && self.context.has_min_replicas(vpa, eviction) && is_due()
    }

    /// A pod that is due to be evicted for a larger size, and whose replacement has few nodes to spare. The scheduler
    /// may put the `moved_pods` on other nodes than the simulation did, and each could fill one of those nodes.
    pub fn pod_whose_growth_is_at_risk(&mut self, moved_pods: usize) -> Option<Key> {
        let (context, needed) = (self.context, moved_pods.min(ENOUGH_SPARE_NODES));
        let is_due = |(vpa, pod): &&(&Vpa, &Pod)| {
            let action = choice::choose(context, vpa, pod, Direction::Any);
            action.is_ok_and(|action| {
                action.patch().is_none() && choice::is_allowed(context, vpa, pod, &action)
            })
        };
        let mut due = self.growing.values().take(MAX_GROWING_EXAMINED).filter(is_due);
        let at_risk = due.find(|(_, pod)| {
            self.projection.node_filter(&context.replacement(pod)).fitting().take(needed).count() < needed
        });
        at_risk.map(|(_, pod)| pod.key.clone())
    }

    /// Places `count` copies of a pod. Returns whether all of them fit.
    fn reserve(&mut self, incoming: Rc<IncomingPod>, count: usize, needed_by: NeedsRoom) -> bool {
        let mut search = Search::default();
        for _ in 0..count {
            let Some(host) = self.projection.node_filter(&incoming).first_fit(&mut search) else {
                if self.unplaced.len() < MAX_UNPLACED {
                    if !incoming.pod.spec.placement.resource_claims.is_empty() {
                        self.keep_nodes_that_may_fit(&incoming, count, &needed_by);
                    }
                    self.unplaced.push((incoming, needed_by));
                }
                return false;
            };
            self.projection.place(host, &incoming);
            self.mark_needed(host, &needed_by);
        }
        true
    }

    fn mark_needed(&mut self, host: HostId, needed_by: &NeedsRoom) {
        self.needed_nodes
            .entry(self.projection.hosts()[host].node.name.clone())
            .or_insert_with(|| needed_by.clone());
    }

    /// Returns a reason to undo a node's removal, if a pod that fits no other node would fit this node.
    pub fn place_unplaced_pod_on(&mut self, node: &Node) -> Option<KeepReason> {
        let host = self.projection.find(&node.name).filter(|_| node.ready)?;
        let at = self
            .unplaced
            .iter()
            .position(|(incoming, _)| self.projection.node_filter(incoming).obstacles(host).is_empty())?;
        let (incoming, needed_by) = self.unplaced.swap_remove(at);
        self.projection.place(host, &incoming);
        Some(KeepReason::KeptFor(needed_by))
    }

    pub fn keep_reason(&self, node: &Node) -> Option<KeepReason> {
        self.needed_nodes.get(&node.name).cloned().map(KeepReason::KeptFor)
    }

    /// From now on, pods are placed as the scheduler would place them, and not on the consolidation's old nodes.
    pub fn begin_consolidation(&mut self, consolidation: &Consolidation) {
        self.placing = Placing::AsTheSchedulerWould;
        close_old_nodes(&mut self.projection, consolidation);
    }

    pub fn add_new_nodes(&mut self, consolidation: &Consolidation, offers: &[GroupOffer]) {
        self.new_nodes = add_new_nodes(&mut self.projection, consolidation, offers);
    }

    /// No other removal may count on a node that has yet to come.
    pub fn end_consolidation(&mut self) {
        self.placing = Placing::FirstFit;
        self.new_nodes.drain(..).for_each(|host| self.projection.set_closed(host, true));
    }

    /// Tries a consolidation, and changes nothing. Returns the turn of the first old node whose pods find no place.
    pub fn first_node_without_room(
        &mut self,
        gate: &mut Gate,
        consolidation: &Consolidation,
        offers: &[GroupOffer],
    ) -> Option<usize> {
        let Self { context, projection, already_placed, spare_room, placeholders_to_keep, .. } = self;
        projection.what_if(|projection| {
            close_old_nodes(projection, consolidation);
            add_new_nodes(projection, consolidation, offers);
            let without_room = consolidation.old_nodes.iter().position(|old| {
                let pods = context
                    .cluster
                    .node(&old.name)
                    .map(|node| context.pods_to_move(node))
                    .unwrap_or_default();
                let moves = pods
                    .iter()
                    .filter(|pod| needs_room(pod, already_placed))
                    .map(|pod| move_of(context, gate, pod));
                projection.move_all(moves, Placing::AsTheSchedulerWould).is_err()
            });
            let last = consolidation.old_nodes.len().checked_sub(1);
            without_room.or_else(|| displaced_set(spare_room, placeholders_to_keep, projection).and(last))
        })
    }

    /// Closes a node and moves all its pods. Changes nothing if any of the pods fits no other node.
    pub fn simulate_drain(
        &mut self,
        gate: &mut Gate,
        node: &Node,
        pods: &[&Arc<Pod>],
    ) -> Result<(), KeepReason> {
        self.simulate(gate, node, pods, false)
    }

    /// As [`Self::simulate_drain`], but the placeholders must still fit afterwards. They keep no particular node.
    pub fn simulate_removal(
        &mut self,
        gate: &mut Gate,
        node: &Node,
        pods: &[&Arc<Pod>],
    ) -> Result<(), KeepReason> {
        self.simulate(gate, node, pods, true)
    }

    fn simulate(
        &mut self,
        gate: &mut Gate,
        node: &Node,
        pods: &[&Arc<Pod>],
        keeps_spare_room: bool,
    ) -> Result<(), KeepReason> {
        let context = self.context;
        let Some(source) = self.projection.find(&node.name) else { return Ok(()) };
        let pods: Vec<_> = pods.iter().filter(|pod| needs_room(pod, &self.already_placed)).collect();
        let moves = pods.iter().map(|pod| move_of(context, gate, pod));
        let hosts = self.projection.attempt(|projection| {
            projection.set_closed(source, true);
            let hosts = projection.move_all(moves, self.placing).map_err(|unplaced| KeepReason::NoPlace {
                pod: unplaced.replacement.pod.key.clone(),
                demand: PerResource::from_fn(|resource| unplaced.replacement.demand.get(&resource.into())),
                nearest: unplaced.nearest,
            })?;
            match keeps_spare_room
                .then(|| displaced_set(&self.spare_room, &self.placeholders_to_keep, projection))
                .flatten()
            {
                Some(set) => Err(KeepReason::KeptFor(NeedsRoom::Placeholder(
                    context.placeholders()[set].owner.clone(),
                ))),
                None => Ok(hosts),
            }
        })?;
        for (host, pod) in hosts.into_iter().zip(pods) {
            self.mark_needed(host, &NeedsRoom::Move { pod: pod.key.clone(), from: node.name.clone() });
        }
        Ok(())
    }
}

/// The first set of which fewer placeholders fit than before.
fn displaced_set(
    spare_room: &SpareRoom,
    before: &[Vec<HostId>],
    projection: &mut Projection,
) -> Option<usize> {
    let after = projection.what_if(|projection| spare_room.place(projection));
    after.iter().zip(before).position(|(after, before)| after.len() < before.len())
}

fn needs_room(pod: &Pod, already_placed: &BTreeSet<Key>) -> bool {
    pod.controller.is_some() && !already_placed.contains(&pod.key)
}

fn move_of<'p>(context: &PlanContext, gate: &mut Gate, pod: &'p Arc<Pod>) -> Move<'p> {
    let old_pod = gate.surge_if_required(blocker::request(context.cluster, pod)).old_pod();
    Move { pod, replacement: context.replacement(pod).into(), old_pod }
}

fn close_old_nodes(projection: &mut Projection, consolidation: &Consolidation) {
    for old in &consolidation.old_nodes {
        projection.find(&old.name).into_iter().for_each(|host| projection.set_closed(host, true));
    }
}

fn add_new_nodes(
    projection: &mut Projection,
    consolidation: &Consolidation,
    offers: &[GroupOffer],
) -> Vec<HostId> {
    let ordered =
        offers.iter().filter_map(|offer| Some((offer, consolidation.orders.get(&offer.group)?.count)));
    let hosts = ordered.flat_map(|(offer, count)| (0..count as usize).map(|number| offer.host(number)));
    hosts.map(|host| projection.add_node(host)).collect()
}

const MAX_UNPLACED: usize = 200;
/// Limits how long a review takes.
const MAX_GROWING_EXAMINED: usize = 200;
const ENOUGH_SPARE_NODES: usize = 10;
