//! Finds each replacement a place that the pods ahead of it cannot take away.

use std::{collections::BTreeMap, sync::Arc};

use jiff::SignedDuration;

use super::{Hold, Scene, promise::Promise};
use crate::{
    fit::{self, Guest, Host, Layout, Unmodelled},
    model::{Amounts, Name, Node, Pod, PodSpec, ResizeState, Resource},
    nodes,
};

pub struct Places<'a> {
    scene: &'a Scene<'a>,
    layout: Layout<'a>,
    /// To the pods that are unscheduled or not yet created, and that fit somewhere.
    promises: Vec<Promise>,
    /// Those that fit nowhere, and how many are like each. They take any room that is freed.
    waiting: Vec<(Guest, usize)>,
    /// The pods that resizes are making smaller, with their new specs.
    shrinking: Vec<(Arc<Pod>, Arc<PodSpec>)>,
    /// The nodes once those have shrunk and the terminating pods are gone.
    once_freed: Option<Layout<'a>>,
}

impl<'a> Places<'a> {
    /// `unborn` are the terminating pods whose replacements have not been created, with their specs.
    pub fn new(scene: &'a Scene<'a>, unborn: &[(&'a Arc<Pod>, Arc<PodSpec>)]) -> Self {
        let cluster = scene.cluster;
        let layout = Layout::of(cluster, |node| Some(node.clone()), |pod| !scene.is_expendable(pod));
        let mut this = Self {
            scene,
            layout,
            promises: Vec::new(),
            waiting: Vec::new(),
            shrinking: Vec::new(),
            once_freed: None,
        };
        this.furnish_new_nodes();

        let (mut unscheduled, mut leaving) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for pod in cluster.pods() {
            let is_applying = |state| matches!(state, ResizeState::Asked | ResizeState::InProgress);
            if pod.is_about_to_go(scene.now) && !unborn.iter().any(|(it, _)| it.key == pod.key) {
                leaving.entry(&pod.controller).or_default().push(pod);
            } else if pod.is_live() && pod.occupied_node().is_none() && pod.spec.placement.gates.is_empty() {
                unscheduled.entry((&pod.controller, Arc::as_ptr(&pod.spec))).or_default().push(pod);
            } else if pod.resize.as_ref().is_some_and(|it| is_applying(it.state) && !scene.is_overdue(it)) {
                this.shrinking.push((pod.clone(), pod.spec.clone()));
            }
        }
        for (pod, spec) in unborn {
            this.expect(Guest::like(cluster, pod, spec.clone()), Some(pod), 1);
        }
        for ((controller, _), mut pods) in
            unscheduled.into_iter().filter(|(_, it)| !scene.is_expendable(it[0]))
        {
            while let Some(predecessor) =
                leaving.get_mut(controller).filter(|_| !pods.is_empty()).and_then(Vec::pop)
            {
                pods.pop()
                    .into_iter()
                    .for_each(|pod| this.expect(Guest::new(cluster, pod.clone()), Some(predecessor), 1));
            }
            if let Some(pod) = pods.first() {
                this.expect(Guest::new(cluster, (*pod).clone()), None, pods.len());
            }
        }
        this
    }

    /// Whether an unscheduled pod has a place as it is, and needs only the scheduler's attention.
    pub fn fits_as_it_is(&mut self, pod: &Arc<Pod>) -> bool {
        self.layout.judge(&Guest::new(self.scene.cluster, pod.clone())).fitting().next().is_some()
    }

    pub fn reserve(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>) -> Result<(), Hold> {
        let guest = Guest::like(self.scene.cluster, pod, replacement.clone());
        let (promise, obstacles) = self.rooms_for(&guest, Some(pod));
        if promise.rooms.is_empty() {
            let unmodelled = Unmodelled::of(&pod.spec.placement, &self.scene.settings.nodes);
            return Err(Hold::NoPlace { node: pod.node.clone().unwrap_or_default(), obstacles, unmodelled });
        }
        let follows_a_sibling = self.promises.iter().any(|it| it.pod.controller == pod.controller);
        if self.promises.len() >= MOST_PROMISES || (follows_a_sibling && promise.has_wide_rules()) {
            return Err(Hold::OthersFirst);
        }
        let mut promises = self.promises.clone();
        promises.push(promise.clone());
        self.adopt(promises, |other| promise.is_rival_of(other))
    }

    /// Takes the room for a resize. Unless it `must_fit`, the kubelet may find none and defer it.
    /// Returns whether it may go ahead.
    pub fn resize(&mut self, pod: &Arc<Pod>, next: &Arc<PodSpec>, must_fit: bool) -> Result<bool, Hold> {
        let growth = next.demand().beyond(&pod.demand());
        let host = pod.node.as_ref().and_then(|name| self.layout.find(name));
        if let Some(host) = host.filter(|_| growth != Amounts::default()) {
            let Host { node, .. } = &self.layout.hosts()[host];
            if must_fit && !self.layout.hosts()[host].free().holds(&growth) {
                return Ok(false);
            }
            let (name, mut promises) = (node.name.clone(), self.promises.clone());
            let rooms = promises.iter_mut().flat_map(|promise| &mut promise.rooms);
            rooms.filter(|(node, _)| node.name == name).for_each(|(_, free)| free.subtract(&growth));
            self.adopt(promises, |promise| promise.rooms.iter().any(|(node, _)| node.name == name))?;
            self.layout.place(host, &Guest::ballast(self.scene.cluster, growth));
        }
        self.shrinking.push((pod.clone(), next.clone()));
        Ok(true)
    }

    /// Whether a replacement will have a place once other pods have shrunk or gone.
    pub fn is_room_being_freed(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>) -> bool {
        let (scene, cluster) = (self.scene, self.scene.cluster);
        let frees_room = |other: &Pod| other.is_about_to_go(scene.now);
        let layout = self.once_freed.get_or_insert_with(|| {
            let mut layout =
                Layout::of(cluster, |it| Some(it.clone()), |it| !scene.is_expendable(it) && !frees_room(it));
            for (pod, spec) in
                self.shrinking.iter().filter(|(pod, _)| !scene.is_expendable(pod) && pod.is_live())
            {
                let Some(host) = pod.node.as_ref().and_then(|name| layout.find(name)) else { continue };
                layout.lift(host, pod);
                layout.place(host, &Guest::like(cluster, pod, spec.clone()));
            }
            layout
        });
        let own = pod.node.as_ref().and_then(|name| layout.find(name)).filter(|_| !scene.is_expendable(pod));
        let resident = own.map(|own| (own, layout.lift(own, pod)));
        let guest = Guest::like(cluster, pod, replacement.clone());
        let is_freeing = |node: &Name| {
            cluster.pods_on(node).any(|it| frees_room(it))
                || self.shrinking.iter().any(|(it, _)| it.node.as_ref() == Some(node) && it.key != pod.key)
        };
        let fits = layout.judge(&guest).fitting().any(|(_, host)| is_freeing(&host.node.name));
        resident.into_iter().for_each(|(own, resident)| layout.place(own, &resident));
        fits
    }

    /// Whether the replacement could run on a node like its own, of the size that another
    /// autoscaler is said to add.
    pub fn fits_a_node_of_another_autoscaler(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>) -> bool {
        let (cluster, largest) =
            (self.scene.cluster, self.scene.settings.nodes.other_autoscaler.largest_node);
        let Some(own) = pod.node.as_ref().and_then(|name| self.layout.find(name)) else { return false };
        let mut node = Node::clone(&self.layout.hosts()[own].node);
        node.name = "a new node".into();
        node.labels = node.labels.overlaid(&[(Node::HOSTNAME, node.name.clone())].into_iter().collect());
        node.cordoned = false;
        node.taints.retain(|taint| pod.spec.placement.tolerates(taint));
        for resource in Resource::ALL {
            let name = resource.into();
            node.allocatable
                .add_amount(&name, resource.amount_down(largest[resource]) - node.allocatable.get(&name));
        }
        let host =
            Host::new(Arc::new(node), pod.node.as_ref().and_then(|it| cluster.drivers_of(it)).cloned());
        let resident = (!self.scene.is_expendable(pod)).then(|| self.layout.lift(own, pod));
        let fits = self.layout.judge(&Guest::like(cluster, pod, replacement.clone())).fits_new(&host);
        resident.into_iter().for_each(|resident| self.layout.place(own, &resident));
        fits
    }

    /// Keeps these promises instead, if those that are `affected` still hold.
    fn adopt(&mut self, promises: Vec<Promise>, affected: impl Fn(&Promise) -> bool) -> Result<(), Hold> {
        for (at, promise) in promises.iter().enumerate().filter(|(_, promise)| affected(promise)) {
            if !promise.holds_against(promises[..at].iter().chain(&promises[at + 1..])) {
                return Err(Hold::OthersFirst);
            }
        }
        self.promises = promises;
        Ok(())
    }

    fn expect(&mut self, guest: Guest, predecessor: Option<&Arc<Pod>>, count: usize) {
        let room = MOST_PROMISES.saturating_sub(self.promises.len());
        match (room > 0).then(|| self.rooms_for(&guest, predecessor).0) {
            Some(promise) if !promise.rooms.is_empty() => {
                self.promises.extend(vec![promise; count.min(room)])
            }
            Some(_) if self.waiting.len() < MOST_PROMISES => self.waiting.push((guest, count)),
            _ => {}
        }
    }

    /// Where the guest would fit once its predecessor is gone, and what is in its way on that one's node.
    fn rooms_for(&mut self, guest: &Guest, predecessor: Option<&Arc<Pod>>) -> (Promise, Vec<fit::Obstacle>) {
        let Self { scene, layout, .. } = self;
        let own = predecessor.and_then(|pod| layout.find(pod.node.as_ref()?));
        let resident = own.zip(predecessor.filter(|pod| !scene.is_expendable(pod)));
        let resident = resident.map(|(own, pod)| (own, layout.lift(own, pod)));
        let mut intruders = Vec::new();
        for ((own, _), (rival, count)) in
            resident.iter().flat_map(|it| std::iter::repeat(it).zip(&self.waiting))
        {
            for _ in 0..*count {
                if !layout.judge(rival).obstacles(*own).is_empty() {
                    break;
                }
                layout.place(*own, rival);
                intruders.push((*own, &rival.pod));
            }
        }

        let (pod, judge) = (&guest.pod, layout.judge(guest));
        // Rules that `fit` cannot judge are known to be met only where the pod already runs.
        let may_move = Unmodelled::of(&pod.spec.placement, &scene.settings.nodes).is_none()
            && (predecessor.is_none() || scene.at_admission.tied_node(pod).is_none());
        let preempts = !scene.is_expendable(pod) && !pod.spec.placement.never_preempts;
        let rooms = judge.fitting().filter(|(id, _)| may_move || Some(*id) == own).filter_map(|(_, host)| {
            let mut free = host.free();
            let others = scene.cluster.pods_on(&host.node.name).filter(|it| it.key != pod.key);
            others
                .filter(|it| !preempts && scene.is_expendable(it))
                .for_each(|it| free.subtract(&it.demand()));
            free.holds(&guest.demand).then(|| (host.node.clone(), free))
        });
        let promise = Promise {
            pod: pod.clone(),
            demand: guest.demand.clone(),
            rooms: rooms.take(MOST_PROMISES + 1).collect(),
        };
        let obstacles =
            own.filter(|_| promise.rooms.is_empty()).map(|own| judge.obstacles(own)).unwrap_or_default();

        intruders.into_iter().for_each(|(own, rival)| drop(layout.lift(own, rival)));
        resident.into_iter().for_each(|(own, resident)| layout.place(own, &resident));
        (promise, obstacles)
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

impl Scene<'_> {
    /// The scheduler clears such a pod away for another.
    fn is_expendable(&self, pod: &Pod) -> bool {
        pod.spec.priority < self.settings.nodes.expendable_priority_cutoff
    }

    fn is_overdue(&self, resize: &crate::model::Resize) -> bool {
        let patience = self.settings.updater.resize_timeouts.deferred.0;
        resize.since.is_some_and(|since| self.now.duration_since(since) >= patience)
    }
}

/// With this many pods about to be scheduled, the next waits.
const MOST_PROMISES: usize = 100;
const NEW_NODE: SignedDuration = SignedDuration::from_mins(15);
