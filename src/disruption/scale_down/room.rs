//! Finds the pods of the nodes that go a place on those that stay, after all who have an earlier claim.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::fate::{Claim, Need};
use crate::{
    api::{UpdateMode, Vpa},
    disruption::{
        Hold, Scene,
        budget::{self, Budget},
        choice, controls,
    },
    fit::{self, Guest, HostId, Layout, Obstacle, Search},
    model::{Amounts, Key, Name, Node, PerResource, Pod, PodSpec, ResizeState},
};

pub struct Room<'a> {
    scene: &'a Scene<'a>,
    layout: Layout<'a>,
    closed: BTreeSet<HostId>,
    /// By node, the first pod that has been given a place on it.
    kept: BTreeMap<Name, (Key, Claim)>,
    /// The running pods that have been given one.
    placed: BTreeSet<Key>,
    /// Those with an earlier claim that fit no node that stays.
    unplaced: Vec<(Guest, Claim)>,
}

impl<'a> Room<'a> {
    /// Pods fill the `open` nodes in their order, and none of the `leaving` ones.
    pub fn new(
        scene: &'a Scene<'a>,
        (open, leaving): (&[&Arc<Node>], &[&Arc<Node>]),
        unborn: &[(&Arc<Pod>, Arc<PodSpec>)],
    ) -> Self {
        let cluster = scene.cluster;
        let view = |node: &&Arc<Node>| match cluster.state().removals.can_take_back(node) {
            true => Arc::new(node.unmarked()),
            false => Arc::clone(node),
        };
        let counts = |pod: &Pod| !(scene.is_expendable(pod) || pod.is_about_to_go(scene.now));
        let mut layout = Layout::of_nodes(cluster, open.iter().chain(leaving).map(view), counts);
        let closed: BTreeSet<_> = (open.len()..layout.hosts().len()).collect();
        closed.iter().for_each(|host| layout.set_closed(*host, true));
        let mut this = Self {
            scene,
            layout,
            closed,
            kept: BTreeMap::new(),
            placed: BTreeSet::new(),
            unplaced: Vec::new(),
        };

        let mut unscheduled = BTreeMap::<_, Vec<_>>::new();
        for pod in cluster.pods().filter(|pod| pod.node.is_none() && pod.is_live() && counts(pod)) {
            match &pod.nominated_node {
                Some(node) => drop(this.kept.insert(node.clone(), (pod.key.clone(), Claim::Pending))),
                None if pod.spec.placement.gates.is_empty() => {
                    unscheduled.entry((&pod.controller, Arc::as_ptr(&pod.spec))).or_default().push(pod);
                }
                None => {}
            }
        }
        let mut unscheduled: Vec<_> = unscheduled.into_values().collect();
        unscheduled.sort_by_key(|pods| &pods[0].key);
        for pods in unscheduled {
            // Once one fits nowhere, its like will not either.
            let _ =
                pods.into_iter().all(|pod| this.reserve(Guest::new(cluster, pod.clone()), Claim::Pending));
        }
        for (pod, spec) in unborn {
            this.reserve(Guest::like(cluster, pod, spec.clone()), Claim::Replacement);
        }
        this.reserve_growth();
        this
    }

    /// Each pod is counted at the size that it is to grow to, on its own node if that has room.
    fn reserve_growth(&mut self) {
        let Scene { cluster, once_started, at_admission, .. } = self.scene;
        for vpa in cluster.vpas().filter(|vpa| !matches!(vpa.mode(), UpdateMode::Off | UpdateMode::Initial)) {
            for pod in cluster.pods_under(vpa).filter(|pod| !self.scene.is_expendable(pod)) {
                let host = pod.node.as_ref().and_then(|node| self.layout.find(node));
                let Some(host) = host.filter(|host| !self.closed.contains(host)) else { continue };
                let growth = once_started
                    .size(pod)
                    .map(|it| it.spec.demand().beyond(&pod.demand()))
                    .unwrap_or_default();
                let is_deferred = pod.resize.as_ref().is_some_and(|it| it.state == ResizeState::Deferred);
                if !is_deferred && growth == Amounts::default() {
                    continue;
                } else if !is_deferred && self.layout.hosts()[host].free().holds(&growth) {
                    self.layout.place(host, &Guest::ballast(cluster, growth));
                } else if self.is_to_be_evicted(vpa, pod) {
                    // It will not stand in its replacement's way by any rule, but its room is not on offer.
                    let resident = self.layout.lift(host, pod);
                    self.layout.place(host, &Guest::ballast(cluster, resident.demand));
                    if self.reserve(Guest::like(cluster, pod, at_admission.admitted_spec(pod)), Claim::Growth)
                    {
                        self.placed.insert(pod.key.clone());
                    }
                }
            }
        }
    }

    /// A pod that will never move must not keep a node for ever.
    fn is_to_be_evicted(&self, vpa: &Vpa, pod: &Pod) -> bool {
        let Scene { cluster, settings, now, .. } = *self.scene;
        let is_due = match choice::choose(self.scene, vpa, pod) {
            Ok(action) => {
                matches!(controls::check(self.scene, vpa, pod, &action), Ok(()) | Err(Hold::OutsideWindow(_)))
            }
            Err(hold) => matches!(hold, Hold::Young { .. } | Hold::Resizing(_)),
        };
        let replicas = || {
            Budget::new(cluster, settings, budget::holder(cluster, pod).unwrap_or(&vpa.target), now).replicas
        };
        is_due
            && vpa.mode() != UpdateMode::InPlace
            && !pod.is_per_node()
            && replicas() >= budget::min_replicas(settings, vpa)
    }

    fn reserve(&mut self, guest: Guest, claim: Claim) -> bool {
        let Some(host) = self.layout.judge(&guest).first_fit(&mut Search::default()) else {
            self.unplaced.extend((self.unplaced.len() < MOST_UNPLACED).then_some((guest, claim)));
            return false;
        };
        self.layout.place(host, &guest);
        self.keep(host, &guest.pod.key, claim);
        true
    }

    fn keep(&mut self, host: HostId, pod: &Key, claim: Claim) {
        self.kept.entry(self.layout.hosts()[host].node.name.clone()).or_insert((pod.clone(), claim));
    }

    /// Who has no place but on this leaving node. It is then theirs.
    pub fn take_back(&mut self, node: &Node) -> Option<Need> {
        let host = self.layout.find(&node.name).filter(|_| node.ready)?;
        let at = self
            .unplaced
            .iter()
            .position(|(guest, _)| self.layout.judge(guest).obstacles(host).is_empty())?;
        let (guest, claim) = self.unplaced.swap_remove(at);
        self.layout.place(host, &guest);
        Some(Need::KeptFor(guest.pod.key.clone(), claim))
    }

    pub fn claim_on(&self, node: &Node) -> Option<Need> {
        self.kept.get(&node.name).map(|(pod, claim)| Need::KeptFor(pod.clone(), claim.clone()))
    }

    /// Moves all of a node's pods, one at a time as a drain would, or none.
    pub fn vacate(&mut self, node: &Node, pods: &[&Arc<Pod>]) -> Result<(), Need> {
        let Scene { cluster, at_admission, .. } = self.scene;
        let Some(source) = self.layout.find(&node.name) else { return Ok(()) };
        let was_open = self.closed.insert(source);
        self.layout.set_closed(source, true);
        let (mut lifted, mut moved) = (Vec::new(), Vec::new());
        for pod in pods {
            if pod.controller.is_none() || self.placed.contains(&pod.key) {
                continue;
            }
            lifted.push(self.layout.lift(source, pod));
            let guest = Guest::like(cluster, pod, at_admission.admitted_spec(pod));
            if let Some(host) = self.layout.judge(&guest).first_fit(&mut Search::default()) {
                self.layout.place(host, &guest);
                moved.push((host, guest));
                continue;
            }
            let nearest = self.nearest(&guest);
            moved.iter().for_each(|(host, guest)| drop(self.layout.lift(*host, &guest.pod)));
            lifted.iter().for_each(|resident| self.layout.place(source, resident));
            if was_open {
                self.closed.remove(&source);
                self.layout.set_closed(source, false);
            }
            let demand = PerResource::from_fn(|it| guest.demand.get(&it.into()));
            return Err(Need::NoPlace { pod: pod.key.clone(), demand, nearest });
        }
        for (host, guest) in moved {
            self.keep(host, &guest.pod.key, Claim::MoveFrom(node.name.clone()));
        }
        Ok(())
    }

    /// A node that the pod is not meant for says nothing about why it has no place.
    fn nearest(&mut self, guest: &Guest) -> Option<(Name, Vec<Obstacle>)> {
        let hosts = self.layout.hosts().iter().map(|host| &host.node).enumerate();
        let open = hosts.filter(|(id, node)| node.ready && !self.closed.contains(id));
        let suited =
            open.filter(|(_, node)| fit::exclusions(&guest.pod.spec.placement, node).next().is_none());
        let hosts: Vec<_> = suited.take(FEW_HOSTS).map(|(id, node)| (id, node.name.clone())).collect();
        let judge = self.layout.judge(guest);
        hosts
            .into_iter()
            .map(|(id, node)| (node, judge.obstacles(id)))
            .min_by_key(|(_, obstacles)| obstacles.len())
    }
}

const MOST_UNPLACED: usize = 200;
/// How many are asked for their obstacles, which costs more than a search.
const FEW_HOSTS: usize = 16;
