//! Finds each replacement a place that the pods ahead of it cannot take away.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    rc::Rc,
    sync::Arc,
};

use jiff::SignedDuration;

use super::{
    Hold, Scene,
    promise::{Promise, Room, Shifts},
};
use crate::{
    fit::{self, Guest, Host, HostId, Layout, Obstacle, Unmodelled},
    model::{Amounts, Name, Node, Pod, PodSpec, Resize, ResizeState, Resource},
    nodes,
};

pub struct Places<'a> {
    scene: &'a Scene<'a>,
    /// As the pass found it.
    layout: Layout<'a>,
    shifts: Shifts,
    /// To the pods that are unscheduled or not yet created, and that fit somewhere.
    promises: Vec<Rc<Promise>>,
    /// Those that fit nowhere. They take any room that is freed.
    waiting: Vec<Rc<Promise>>,
}

impl<'a> Places<'a> {
    /// `unborn` are the terminating pods whose replacements have not been created, with their specs.
    pub fn new(scene: &'a Scene<'a>, unborn: &[(&'a Arc<Pod>, Arc<PodSpec>)]) -> Self {
        let cluster = scene.cluster;
        let layout = Layout::of(cluster, |node| Some(node.clone()), |pod| !scene.is_expendable(pod));
        let mut this =
            Self { scene, layout, shifts: Shifts::default(), promises: Vec::new(), waiting: Vec::new() };
        this.furnish_new_nodes();

        let (mut unscheduled, mut leaving) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for pod in cluster.pods().filter(|pod| !scene.is_expendable(pod)) {
            if pod.is_about_to_go(scene.now) {
                this.free(pod, &pod.demand());
                leaving.entry(&pod.controller).or_default().push(pod);
            } else if pod.is_live() && pod.occupied_node().is_none() && pod.spec.placement.gates.is_empty() {
                unscheduled.entry((&pod.controller, Arc::as_ptr(&pod.spec))).or_default().push(pod);
            } else if pod.resize.as_deref().is_some_and(|resize| scene.is_being_applied(resize)) {
                this.free(pod, &pod.demand().beyond(&pod.spec.demand()));
            }
        }
        // Nothing says which pod replaces which, so each may count on the room of all its siblings.
        let predecessors = |pod: &Pod| {
            leaving.get(&pod.controller).filter(|_| pod.controller.is_some()).cloned().unwrap_or_default()
        };
        for (pod, spec) in unborn {
            this.expect(&Guest::like(cluster, pod, spec.clone()), &predecessors(pod), 1);
        }
        for pods in unscheduled.into_values() {
            this.expect(&Guest::new(cluster, pods[0].clone()), &predecessors(pods[0]), pods.len());
        }
        this
    }

    /// Whether an unscheduled pod has a place as it is, and needs only the scheduler's attention.
    pub fn fits_as_it_is(&mut self, pod: &Arc<Pod>) -> bool {
        self.layout.judge(&Guest::new(self.scene.cluster, pod.clone())).fitting().next().is_some()
    }

    pub fn reserve(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>) -> Result<(), Hold> {
        let (promise, obstacles) =
            self.rooms_for(&Guest::like(self.scene.cluster, pod, replacement.clone()), &[pod]);
        let (promise, node) = (Rc::new(promise), pod.node.clone().unwrap_or_default());
        let before = self.shifts.freed.get(&node).cloned().unwrap_or_default();
        self.free(pod, &pod.demand());
        // A pod without a node is being rescued, and so are the others like it.
        let is_ahead = |it: &&Rc<Promise>| pod.node.is_some() || it.pod.controller != pod.controller;
        let follows_a_sibling = self.promises.iter().any(|it| it.pod.controller == pod.controller);
        let outcome = if !promise
            .holds_against(self.waiting.iter().filter(is_ahead).map(|it| &**it), &self.shifts)
        {
            let unmodelled = Unmodelled::of(&pod.spec.placement, &self.scene.settings.nodes);
            Err(Hold::NoPlace { node: node.clone(), obstacles, unmodelled })
        } else if self.promises.len() >= MOST_PROMISES || (follows_a_sibling && promise.has_wide_rules()) {
            Err(Hold::OthersFirst)
        } else {
            self.promises.push(promise.clone());
            let is_affected =
                |other: &Promise| other.has_room_on(&node) || promise.is_rival_of(other, &self.shifts);
            self.check(is_affected).inspect_err(|_| drop(self.promises.pop()))
        };
        outcome.inspect_err(|_| drop(self.shifts.freed.insert(node, before)))
    }

    /// Takes the room for a resize. Unless it `must_fit`, the kubelet may find none and defer it.
    /// Returns whether it may go ahead.
    pub fn resize(&mut self, pod: &Arc<Pod>, next: &PodSpec, must_fit: bool) -> Result<bool, Hold> {
        let (Some(node), growth) = (&pod.node, next.demand().beyond(&pod.demand())) else { return Ok(true) };
        if let Some(host) = self.layout.find(node).filter(|_| growth != Amounts::default()) {
            let before = self.shifts.taken.get(node).cloned().unwrap_or_default();
            let mut left = self.layout.hosts()[host].free();
            left.subtract(&before);
            if must_fit && !left.holds(&growth) {
                return Ok(false);
            }
            self.shifts.taken.entry(node.clone()).or_default().add(&growth);
            self.check(|it| it.has_room_on(node))
                .inspect_err(|_| drop(self.shifts.taken.insert(node.clone(), before)))?;
        }
        self.free(pod, &pod.demand().beyond(&next.demand()));
        Ok(true)
    }

    /// Whether a replacement will have a place once other pods have shrunk or gone.
    pub fn is_room_being_freed(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>) -> bool {
        let guest = Guest::like(self.scene.cluster, pod, replacement.clone());
        self.without(&[pod], |Self { layout, shifts, .. }, _| {
            let freeing = shifts.freed.iter().filter(|(_, freed)| **freed != Amounts::default());
            let hosts: Vec<_> =
                freeing.filter_map(|(node, freed)| Some((layout.find(node)?, freed))).collect();
            hosts.into_iter().any(|(host, freed)| {
                let mut room = layout.hosts()[host].free();
                room.add(freed);
                room.holds(&guest.demand) && layout.judge(&guest).obstacles(host).iter().all(is_about_room)
            })
        })
    }

    /// Whether the replacement could run on a node like its own, of the size that another
    /// autoscaler is said to add.
    pub fn fits_a_node_of_another_autoscaler(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>) -> bool {
        let (cluster, largest) =
            (self.scene.cluster, self.scene.settings.nodes.other_autoscaler.largest_node);
        let Some(own) = pod.node.as_ref().and_then(|name| cluster.node(name)) else { return false };
        let mut node = Node { name: "a new node".into(), cordoned: false, ..Node::clone(own) };
        node.labels = node.labels.overlaid(&[(Node::HOSTNAME, node.name.clone())].into_iter().collect());
        node.taints.retain(|taint| pod.spec.placement.tolerates(taint));
        for resource in Resource::ALL {
            let name = resource.into();
            node.allocatable
                .add_amount(&name, resource.amount_down(largest[resource]) - own.allocatable.get(&name));
        }
        let host = Host::new(Arc::new(node), cluster.drivers_of(&own.name).cloned());
        let guest = Guest::like(cluster, pod, replacement.clone());
        self.without(&[pod], |this, _| this.layout.judge(&guest).fits_new(&host))
    }

    /// Whether the promises that are `affected` by a change still hold.
    fn check(&self, affected: impl Fn(&Promise) -> bool) -> Result<(), Hold> {
        let holds = |(at, promise): (usize, &Rc<Promise>)| {
            let others = self.promises[..at].iter().chain(&self.promises[at + 1..]).chain(&self.waiting);
            let others = others.filter(|it| it.pod.key != promise.pod.key || !it.rooms.is_empty());
            !affected(promise) || promise.holds_against(others.map(|it| &**it), &self.shifts)
        };
        self.promises.iter().enumerate().all(holds).then_some(()).ok_or(Hold::OthersFirst)
    }

    fn free(&mut self, pod: &Pod, amounts: &Amounts) {
        pod.node.iter().for_each(|node| self.shifts.freed.entry(node.clone()).or_default().add(amounts));
    }

    fn expect(&mut self, guest: &Guest, predecessors: &[&Arc<Pod>], count: usize) {
        if count == 0 || self.promises.len() >= MOST_PROMISES {
            return;
        }
        let (mut promise, _) = self.rooms_for(guest, predecessors);
        if !promise.rooms.is_empty() {
            return self.promises.extend(iter::repeat_n(Rc::new(promise), count.min(MOST_PROMISES)));
        }
        if self.waiting.len() < MOST_PROMISES {
            let nodes: Vec<_> = self.layout.hosts().iter().map(|host| host.node.name.clone()).collect();
            let judge = self.layout.judge(guest);
            let is_barred = |(host, _): &(HostId, Name)| !judge.obstacles(*host).iter().all(is_about_room);
            promise.barred = nodes.into_iter().enumerate().filter(is_barred).map(|(_, node)| node).collect();
            self.waiting.extend(iter::repeat_n(Rc::new(promise), count.min(MOST_ALIKE)));
        }
    }

    /// Where the guest would fit once its predecessors are gone, and what is in its way on its own node.
    fn rooms_for(&mut self, guest: &Guest, predecessors: &[&Arc<Pod>]) -> (Promise, Vec<Obstacle>) {
        let (scene, pod) = (self.scene, &guest.pod);
        // Rules that `fit` cannot judge are known to be met only where the pod already runs.
        let may_move = Unmodelled::of(&pod.spec.placement, &scene.settings.nodes).is_none()
            && (pod.node.is_none() || scene.at_admission.tied_node(pod).is_none());
        let preempts = !scene.is_expendable(pod) && !pod.spec.placement.never_preempts;
        self.without(predecessors, |this, lifted| {
            let own = pod.node.as_ref().and_then(|node| this.layout.find(node));
            let judge = this.layout.judge(guest);
            let rooms = judge.fitting().filter(|(id, _)| may_move || Some(*id) == own).map(|(id, host)| {
                let (mut vacant, mut assured) = (host.free(), host.free());
                lifted.iter().filter(|(host, _)| *host == id).for_each(|(_, it)| vacant.subtract(&it.demand));
                let others = scene.cluster.pods_on(&host.node.name).filter(|it| it.key != pod.key);
                others
                    .filter(|it| !preempts && scene.is_expendable(it))
                    .for_each(|it| assured.subtract(&it.demand()));
                Room { node: host.node.clone(), vacant, assured }
            });
            let rooms =
                rooms.filter(|room| room.assured.holds(&guest.demand)).take(2 * MOST_PROMISES).collect();
            let promise =
                Promise { pod: pod.clone(), demand: guest.demand.clone(), rooms, barred: BTreeSet::new() };
            (promise, own.map(|own| judge.obstacles(own)).unwrap_or_default())
        })
    }

    /// Looks at the layout with some pods taken off their hosts.
    fn without<T>(&mut self, pods: &[&Arc<Pod>], look: impl FnOnce(&mut Self, &[(HostId, Guest)]) -> T) -> T {
        let mut lifted = Vec::new();
        for pod in pods.iter().filter(|pod| !self.scene.is_expendable(pod)) {
            let host = pod.node.as_ref().and_then(|node| self.layout.find(node));
            lifted.extend(host.map(|host| (host, self.layout.lift(host, pod))));
        }
        let seen = look(self, &lifted);
        lifted.iter().for_each(|(host, resident)| self.layout.place(*host, resident));
        seen
    }

    /// A node can be Ready before its DaemonSets' pods have been created.
    fn furnish_new_nodes(&mut self) {
        let Scene { cluster, now, at_admission, .. } = self.scene;
        let is_new = |node: &&Arc<Node>| node.created.is_some_and(|it| now.duration_since(it) < NEW_NODE);
        let mut daemons = None;
        for node in cluster.nodes().filter(is_new) {
            for daemon in daemons.get_or_insert_with(|| nodes::daemon_pods(cluster, at_admission)).iter() {
                let is_due = fit::exclusions(&daemon.pod.spec.placement, node).next().is_none()
                    && cluster.pods_on(&node.name).all(|pod| pod.controller != daemon.pod.controller);
                if let Some(host) = self.layout.find(&node.name).filter(|_| is_due) {
                    self.layout.place(host, daemon);
                }
            }
        }
    }
}

fn is_about_room(obstacle: &Obstacle) -> bool {
    matches!(obstacle, Obstacle::Insufficient { .. })
}

impl Scene<'_> {
    /// The scheduler clears such a pod away for another.
    pub(super) fn is_expendable(&self, pod: &Pod) -> bool {
        pod.spec.priority < self.settings.nodes.expendable_priority_cutoff
    }

    fn is_being_applied(&self, resize: &Resize) -> bool {
        matches!(resize.state, ResizeState::Asked | ResizeState::InProgress)
            && resize.since.is_none_or(|since| self.now.duration_since(since) < LONGEST_SHRINKING)
    }
}

/// With this many pods about to be scheduled, the next waits.
const MOST_PROMISES: usize = 100;
/// How many of one workload's pending pods are counted as rivals, so that others are too.
const MOST_ALIKE: usize = 20;
const NEW_NODE: SignedDuration = SignedDuration::from_mins(15);
/// Room that takes longer to free is not waited for.
const LONGEST_SHRINKING: SignedDuration = SignedDuration::from_mins(5);
