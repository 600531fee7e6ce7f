//! Every node with its pods, as a plan would leave them.

use std::{cmp::Reverse, sync::Arc};

use foldhash::HashMap;

use super::{
    Devices, Host, IncomingPod, Obstacle,
    claims::Attachment,
    neighbours::{HostToCheck, Neighbours, TopologyRules},
    tallies::Tallies,
    volumes::Storage,
};
use crate::{
    cluster::Cluster,
    model::{Amounts, Name, Node, NodeDevices, NodeDrivers, Pod, ResourceName},
};

pub type HostId = usize;

pub struct Layout<'a> {
    hosts: Vec<Host>,
    /// Indexed by host. A separate, compact list lets a search skip full hosts quickly.
    free_resources: Vec<FreeResources>,
    by_name: HashMap<Name, HostId>,
    tallies: Tallies<'a>,
    storage: Storage<'a>,
    devices: Devices<'a>,
}

/// The amounts that a search compares before it runs the full filters.
#[derive(Clone, Copy)]
struct FreeResources {
    pods: i64,
    cpu: i64,
    memory: i64,
}

impl<'a> Layout<'a> {
    /// A layout of these nodes, with the pods for which `includes` is true. A search tries the nodes in this order.
    pub fn of_nodes(
        cluster: &'a Cluster,
        nodes: impl Iterator<Item = Arc<Node>>,
        mut includes: impl FnMut(&Pod) -> bool,
    ) -> Self {
        let mut layout = Self {
            hosts: Vec::new(),
            free_resources: Vec::new(),
            by_name: HashMap::default(),
            tallies: Tallies::new(cluster),
            storage: Storage::new(cluster),
            devices: Devices::new(cluster),
        };
        for node in nodes {
            let id = layout.add_host(Host::new(node.clone(), cluster.drivers_of(&node.name).cloned()));
            for pod in cluster.pods_on(&node.name).filter(|pod| includes(pod)) {
                layout.add_pod(id, &IncomingPod::new(cluster, pod.clone()));
            }
        }
        for attachment in cluster.attachments() {
            let handle = cluster.volume(&attachment.volume).and_then(|volume| volume.csi.clone());
            if let (Some(id), Some((_, handle))) = (layout.find(&attachment.node), handle) {
                layout.hosts[id]
                    .volume_attachments
                    .push(Attachment { driver: attachment.driver.clone(), handle });
            }
        }
        layout
    }

    /// A layout of every node and pod in the cluster.
    pub fn whole(cluster: &'a Cluster) -> Self {
        Self::of_nodes(cluster, cluster.nodes().cloned(), |_| true)
    }

    /// Gives a node that is still starting the CSI drivers that it will have.
    pub fn expect_drivers(&mut self, node: &str, drivers: &NodeDrivers) {
        if let Some(id) = self.find(node) {
            self.hosts[id].drivers = Some(Arc::new(drivers.clone()));
        }
    }

    /// Gives a node that is still starting the devices that it will publish.
    pub fn expect_devices(&mut self, node: &str, devices: &Arc<NodeDevices>) {
        self.find(node).into_iter().for_each(|id| self.hosts[id].expect_devices(devices));
    }

    /// How many of the devices that a host can reach are free. The host need not be in the layout.
    pub fn free_devices(&self, host: &Host) -> i64 {
        self.devices.free_on(host)
    }

    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    pub fn find(&self, node: &str) -> Option<HostId> {
        self.by_name.get(node).copied()
    }

    pub fn add_host(&mut self, host: Host) -> HostId {
        let id = self.hosts.len();
        self.tallies.add_host(&host);
        host.pods.iter().for_each(|pod| self.tallies.count(id, &host.node, pod, 1));
        self.by_name.insert(host.node.name.clone(), id);
        self.free_resources.push(FreeResources::of(&host));
        self.hosts.push(host);
        id
    }

    pub fn place(&mut self, id: HostId, incoming: &IncomingPod) {
        self.storage.bind(incoming, &self.hosts[id]);
        self.devices.allocate(incoming, &self.hosts[id]);
        self.add_pod(id, incoming);
    }

    /// Undoes the last [`Self::add_host`].
    pub fn remove_last_host(&mut self) {
        let Some(host) = self.hosts.pop() else { return };
        host.pods.iter().for_each(|pod| self.tallies.count(self.hosts.len(), &host.node, pod, -1));
        self.tallies.remove_last_host(&host.node);
        self.by_name.remove(&host.node.name);
        self.free_resources.pop();
    }

    /// Takes a pod off a host. Returns whether the pod was there.
    pub fn remove(&mut self, id: HostId, incoming: &IncomingPod) -> bool {
        let host = &mut self.hosts[id];
        let was_there = host.remove(incoming);
        if was_there {
            self.tallies.count(id, &host.node, &incoming.pod, -1);
            self.storage.release(incoming);
            self.devices.release(incoming, host);
            self.free_resources[id] = FreeResources::of(host);
        }
        was_there
    }

    /// Searches skip a closed host. The host keeps its pods, and still counts for affinity, and for a topology spread
    /// that ignores taints.
    pub fn set_closed(&mut self, id: HostId, is_closed: bool) {
        if std::mem::replace(&mut self.hosts[id].is_closed, is_closed) != is_closed {
            self.tallies.update_scopes(id, &self.hosts[id]);
        }
        self.free_resources[id] = FreeResources::of(&self.hosts[id]);
    }

    /// Looks only at pod slots, CPU and memory.
    pub fn may_have_room(&self, id: HostId, incoming: &IncomingPod) -> bool {
        self.free_resources[id].holds(FreeResources::for_demand(&incoming.demand))
    }

    pub fn node_filter<'b>(&'b mut self, incoming: &'b IncomingPod) -> NodeFilter<'b> {
        let rules = incoming
            .topology_rules
            .get_or_init(|| TopologyRules::of(&incoming.pod, &mut self.tallies, &self.hosts));
        let neighbours = Neighbours {
            tallies: &self.tallies,
            pod: &incoming.pod,
            rules,
            others_anti_affinity: self.tallies.anti_affinity_against(&incoming.pod),
        };
        let blockers = [self.storage.blockers(incoming), self.devices.blockers(incoming)].concat();
        NodeFilter {
            hosts: &self.hosts,
            free_resources: &self.free_resources,
            storage: &self.storage,
            devices: &self.devices,
            incoming,
            neighbours,
            blockers,
        }
    }

    fn add_pod(&mut self, id: HostId, incoming: &IncomingPod) {
        let host = &mut self.hosts[id];
        host.add(incoming);
        self.tallies.count(id, &host.node, &incoming.pod, 1);
        self.storage.record_use(incoming);
        self.free_resources[id] = FreeResources::of(host);
    }
}

/// Checks one incoming pod against the hosts of a layout.
pub struct NodeFilter<'a> {
    hosts: &'a [Host],
    free_resources: &'a [FreeResources],
    storage: &'a dyn StorageRules,
    devices: &'a Devices<'a>,
    incoming: &'a IncomingPod,
    neighbours: Neighbours<'a>,
    /// The obstacles that rule out every node, existing or new.
    pub blockers: Vec<Obstacle>,
}

/// Hides the lifetime of [`Storage`], which its lazy indexes make invariant.
trait StorageRules {
    fn obstacles(&self, incoming: &IncomingPod, host: &Host) -> Vec<Obstacle>;
}

impl StorageRules for Storage<'_> {
    fn obstacles(&self, incoming: &IncomingPod, host: &Host) -> Vec<Obstacle> {
        Storage::obstacles(self, incoming, host)
    }
}

/// The progress of a search, which can be resumed for further identical pods. It stays valid only while no pod is
/// removed from the layout.
#[derive(Default)]
pub struct Search {
    next_unseen: HostId,
    /// The hosts seen so far that may have room for another such pod.
    candidates: Vec<HostId>,
    /// The hosts that pod affinity or topology spread ruled out. They are tried again when
    /// `affinity_and_spread_state` changes.
    blocked: Vec<HostId>,
    affinity_and_spread_state: Vec<usize>,
}

impl NodeFilter<'_> {
    pub fn host(&self, id: HostId) -> &Host {
        &self.hosts[id]
    }

    /// Whether the host is Ready, is not closed, and has no obstacle for the pod.
    pub fn fits(&self, id: HostId) -> bool {
        self.hosts[id].node.ready && !self.hosts[id].is_closed && self.obstacles(id).is_empty()
    }

    /// Every obstacle on a host of the layout.
    pub fn obstacles(&self, id: HostId) -> Vec<Obstacle> {
        self.obstacles_at(HostToCheck { host: &self.hosts[id], is_new: false })
    }

    /// Every obstacle that a new host would have if it were added to the layout.
    pub fn obstacles_on_new(&self, host: &Host) -> Vec<Obstacle> {
        self.obstacles_at(HostToCheck { host, is_new: true })
    }

    /// Whether the pod would fit a new host that is not in the layout yet.
    pub fn fits_new(&self, host: &Host) -> bool {
        self.could_ever_fit_new(host)
            && self
                .neighbours
                .affinity_and_spread_conflicts(HostToCheck { host, is_new: true })
                .next()
                .is_none()
    }

    /// Whether the pod would fit a new host, either now or once other pods satisfy its affinity and spread.
    pub fn could_ever_fit_new(&self, host: &Host) -> bool {
        self.blockers.is_empty() && self.could_ever_fit(HostToCheck { host, is_new: true })
    }

    /// How many pods in a new host's domains match the incoming pod's spread constraints.
    pub fn matching_pods_in_domains(&self, host: &Host) -> u32 {
        self.neighbours.matching_pods_in_domains(HostToCheck { host, is_new: true })
    }

    /// The topology keys of the pod's spread constraints for which a new host would add a domain.
    pub fn new_domains(&self, host: &Host) -> Vec<Name> {
        self.neighbours.new_domains(HostToCheck { host, is_new: true })
    }

    /// The first Ready host that fits the pod.
    pub fn first_fit(&self, search: &mut Search) -> Option<HostId> {
        if !self.blockers.is_empty() {
            return None;
        }
        let (needed, state) =
            (FreeResources::for_demand(&self.incoming.demand), self.neighbours.affinity_and_spread_state());
        if search.affinity_and_spread_state != state {
            search.affinity_and_spread_state = state;
            search.candidates.append(&mut search.blocked);
            search.candidates.sort_unstable_by_key(|id| Reverse(*id));
        }
        loop {
            let id = search.candidates.pop().or_else(|| {
                let skipped =
                    self.free_resources[search.next_unseen..].iter().position(|free| free.holds(needed));
                search.next_unseen =
                    skipped.map_or(self.hosts.len(), |skipped| search.next_unseen + skipped + 1);
                skipped.map(|_| search.next_unseen - 1)
            })?;
            let candidate = HostToCheck { host: &self.hosts[id], is_new: false };
            if !(self.free_resources[id].holds(needed)
                && candidate.host.node.ready
                && self.could_ever_fit(candidate))
            {
                continue;
            }
            if self.neighbours.affinity_and_spread_conflicts(candidate).next().is_none() {
                search.candidates.push(id);
                return Some(id);
            }
            search.blocked.push(id);
        }
    }

    /// Every Ready host that fits the pod.
    pub fn fitting(&self) -> impl Iterator<Item = (HostId, &Host)> {
        let mut search = Search::default();
        std::iter::from_fn(move || {
            let id = self.first_fit(&mut search)?;
            search.candidates.pop();
            Some((id, &self.hosts[id]))
        })
    }

    /// Runs every filter except pod affinity and topology spread, which placing other pods can satisfy.
    fn could_ever_fit(&self, candidate: HostToCheck) -> bool {
        candidate.host.admits(self.incoming)
            && self.neighbours.anti_affinity_conflicts(candidate).next().is_none()
            && self.storage.obstacles(self.incoming, candidate.host).is_empty()
            && self.devices.obstacle(self.incoming, candidate.host).is_none()
    }

    fn obstacles_at(&self, candidate: HostToCheck) -> Vec<Obstacle> {
        let conflicts = self
            .neighbours
            .anti_affinity_conflicts(candidate)
            .chain(self.neighbours.affinity_and_spread_conflicts(candidate))
            .map(Obstacle::from);
        let mut obstacles = self.blockers.clone();
        obstacles.extend(
            candidate
                .host
                .obstacles(self.incoming)
                .chain(self.storage.obstacles(self.incoming, candidate.host)),
        );
        if !obstacles.iter().any(|blocker| matches!(blocker, Obstacle::Devices { .. })) {
            obstacles.extend(self.devices.obstacle(self.incoming, candidate.host));
        }
        for conflict in conflicts {
            // Replicas exclude each other by the same anti-affinity term, which is reported only once.
            let is_mutual = obstacles.iter().any(|earlier| match (earlier, &conflict) {
                (Obstacle::PodAntiAffinity { term: own, .. }, Obstacle::OthersAntiAffinity { term, .. }) => {
                    own == term
                }
                _ => false,
            });
            if !is_mutual {
                obstacles.push(conflict);
            }
        }
        obstacles
    }
}

impl FreeResources {
    fn from_fn(amount: impl Fn(&ResourceName) -> i64) -> Self {
        Self {
            pods: amount(&ResourceName::Pods),
            cpu: amount(&ResourceName::Cpu),
            memory: amount(&ResourceName::Memory),
        }
    }

    fn of(host: &Host) -> Self {
        if host.is_closed {
            return Self::from_fn(|_| -1);
        }
        Self::from_fn(|name| host.node.allocatable.get(name).saturating_sub(host.taken().get(name)).max(0))
    }

    fn for_demand(demand: &Amounts) -> Self {
        Self::from_fn(|name| demand.get(name))
    }

    fn holds(self, needed: Self) -> bool {
        (self.pods >= needed.pods) & (self.cpu >= needed.cpu) & (self.memory >= needed.memory)
    }
}
