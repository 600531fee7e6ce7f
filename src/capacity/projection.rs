//! The nodes and their pods, with changes that can be tried and rolled back.
//!
//! The same rules apply to every caller:
//! - A node that is being removed takes no pod, unless its removal is undone with [`Projection::set_closed`].
//! - A new node has its DaemonSets' pods, even before they are created.
//! - An expendable pod's room counts as free, except for a pod that may not preempt it.
//! - A terminating pod holds its room until [`Projection::remove`] takes it off.

use std::{rc::Rc, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{
    OldPod, daemon_pods,
    packing::scheduler::{self, Choice},
    reservation::may_select,
};
use crate::{
    cluster::Cluster,
    config::Settings,
    fit::{self, Host, HostId, IncomingPod, Layout, NodeFilter, Obstacle, Search},
    model::{Amounts, Name, Node, NodeDevices, NodeDrivers, OwnerKind, Pod, Resource},
    sizing::Sizer,
};

pub struct Projection<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) settings: &'a Settings,
    /// The layout without the expendable pods, for incoming pods that may preempt them.
    layout: Layout<'a>,
    /// The layout with the expendable pods, if there are any. Every change is made to both layouts.
    with_expendable_pods: Option<Layout<'a>>,
    /// The changes that an open trial may have to roll back. `None` outside a trial.
    undo_log: Option<Vec<Edit>>,
}

struct PlacedPod {
    host: HostId,
    incoming: Rc<IncomingPod>,
}

enum Edit {
    Placed(PlacedPod),
    Removed(PlacedPod),
    AddedNode,
    SetClosed { host: HostId, was_closed: bool },
}

/// A running pod, and the pod that will replace it on another node.
pub struct Move<'a> {
    pub pod: &'a Arc<Pod>,
    pub replacement: Rc<IncomingPod>,
    pub old_pod: OldPod,
}

/// Which of the nodes that fit a pod is chosen.
#[derive(Clone, Copy)]
pub enum Placing {
    FirstFit,
    AsTheSchedulerWould,
}

/// The first replacement that fits no node.
pub struct Unplaced {
    pub replacement: Rc<IncomingPod>,
    /// The node with the fewest obstacles for the replacement, and those obstacles.
    pub nearest: Option<(Name, Vec<Obstacle>)>,
}

impl<'a> Projection<'a> {
    /// A search tries the nodes in the order given.
    pub fn new(
        cluster: &'a Cluster,
        settings: &'a Settings,
        sizer: &Sizer,
        nodes: impl Iterator<Item = Arc<Node>>,
        now: Timestamp,
    ) -> Self {
        let removals = &cluster.state().removals;
        let mut leaving = Vec::new();
        let nodes = nodes.enumerate().map(|(host, node)| {
            let can_undo_removal = removals.can_undo_removal(&node);
            leaving.extend((can_undo_removal || removals.under_way.contains_key(&node.name)).then_some(host));
            if can_undo_removal { Arc::new(node.unmarked()) } else { node }
        });
        let (nodes, mut has_expendable_pods) = (nodes.collect::<Vec<_>>(), false);
        let layout = Layout::of_nodes(cluster, nodes.iter().cloned(), |pod| {
            has_expendable_pods |= is_preemptible(settings, pod);
            !is_preemptible(settings, pod)
        });
        let with_expendable_pods =
            has_expendable_pods.then(|| Layout::of_nodes(cluster, nodes.into_iter(), |_| true));
        let mut projection = Self { cluster, settings, layout, with_expendable_pods, undo_log: None };
        leaving.into_iter().for_each(|host| projection.set_closed(host, true));
        projection.add_missing_daemon_pods(sizer, now);
        projection
    }

    pub fn cluster(&self) -> &'a Cluster {
        self.cluster
    }

    pub fn hosts(&self) -> &[Host] {
        self.layout.hosts()
    }

    pub fn find(&self, node: &str) -> Option<HostId> {
        self.layout.find(node)
    }

    pub fn host_of(&self, pod: &Pod) -> Option<HostId> {
        self.find(pod.occupied_node()?)
    }

    /// Answers where this pod could run.
    pub fn node_filter<'b>(&'b mut self, incoming: &'b IncomingPod) -> NodeFilter<'b> {
        let may_preempt = self.may_preempt(&incoming.pod);
        self.with_expendable_pods
            .as_mut()
            .filter(|_| !may_preempt)
            .unwrap_or(&mut self.layout)
            .node_filter(incoming)
    }

    /// Quicker than [`Self::node_filter`] for a host that is full.
    pub fn fits(&mut self, host: HostId, incoming: &IncomingPod) -> bool {
        self.layout.may_have_room(host, incoming) && self.node_filter(incoming).fits(host)
    }

    /// The resources on a node that this pod's replacement could use.
    pub fn room_for(&self, pod: &Pod, host: HostId) -> Amounts {
        let layout = self.with_expendable_pods.as_ref().filter(|_| !self.may_preempt(pod));
        layout.unwrap_or(&self.layout).hosts()[host].free()
    }

    /// The resources that are free on a node for a pod that may preempt the expendable pods.
    pub fn room_with_preemption(&self, host: HostId) -> Amounts {
        self.hosts()[host].free()
    }

    /// Keeps the changes that `trial` makes if it succeeds, and rolls them back if it fails.
    pub fn attempt<T, E>(&mut self, trial: impl FnOnce(&mut Self) -> Result<T, E>) -> Result<T, E> {
        self.run_trial(trial, Result::is_ok)
    }

    /// Rolls back whatever `trial` changes.
    pub fn what_if<T>(&mut self, trial: impl FnOnce(&mut Self) -> T) -> T {
        self.run_trial(trial, |_| false)
    }

    pub fn add_node(&mut self, host: Host) -> HostId {
        self.log(Edit::AddedNode);
        self.with_expendable_pods.iter_mut().for_each(|layout| _ = layout.add_host(host.clone()));
        self.layout.add_host(host)
    }

    /// A closed node takes no pod. Like a tainted node, it remains a domain for a topology spread, unless that spread
    /// honours taints.
    pub fn set_closed(&mut self, host: HostId, is_closed: bool) {
        let was_closed = self.hosts()[host].is_closed();
        self.layouts().for_each(|layout| layout.set_closed(host, is_closed));
        self.log(Edit::SetClosed { host, was_closed });
    }

    /// Gives a node that is still starting the CSI drivers that it will have.
    pub fn expect_drivers(&mut self, node: &str, drivers: &NodeDrivers) {
        self.layouts().for_each(|layout| layout.expect_drivers(node, drivers));
    }

    pub fn expect_devices(&mut self, node: &str, devices: &Arc<NodeDevices>) {
        self.layouts().for_each(|layout| layout.expect_devices(node, devices));
    }

    /// How many of the devices that a host can reach are free. The host need not be in the projection.
    pub fn free_devices(&self, host: &Host) -> i64 {
        self.layout.free_devices(host)
    }

    pub fn place(&mut self, host: HostId, incoming: &Rc<IncomingPod>) {
        self.layouts().for_each(|layout| layout.place(host, incoming));
        self.log(Edit::Placed(PlacedPod { host, incoming: incoming.clone() }));
    }

    /// Places a pod on the first node that fits it.
    pub fn place_anywhere(&mut self, incoming: &Rc<IncomingPod>) -> Option<HostId> {
        let host = self.node_filter(incoming).first_fit(&mut Search::default())?;
        self.place(host, incoming);
        Some(host)
    }

    /// In a large cluster the scheduler, too, scores only some of the nodes that fit.
    fn place_as_the_scheduler_would(&mut self, incoming: &Rc<IncomingPod>) -> Option<HostId> {
        let choice = |(node, host): (HostId, &Host)| {
            let [cpu, memory] = Resource::ALL.map(|resource| {
                let name = resource.into();
                host.taken().get(&name).saturating_add(incoming.demand.get(&name)) as f64
                    / host.node.allocatable.get(&name).max(1) as f64
            });
            let siblings = host.pods().iter().filter(|pod| pod.controller == incoming.pod.controller).count();
            Choice { node, siblings: siblings.try_into().unwrap_or(u16::MAX), fullness: cpu.max(memory) }
        };
        let choices: Vec<_> =
            self.node_filter(incoming).fitting().take(MAX_NODES_SCORED).map(choice).collect();
        scheduler::choose(&choices).inspect(|host| self.place(*host, incoming))
    }

    /// Marks resources on a node as taken, without placing a real pod.
    pub fn hold_room(&mut self, host: HostId, amounts: Amounts) {
        self.place(host, &Rc::new(IncomingPod::placeholder(self.cluster, amounts)));
    }

    /// Takes a pod of the cluster off its node.
    pub fn remove(&mut self, pod: &Arc<Pod>) {
        let Some(host) = self.host_of(pod) else { return };
        let incoming = Rc::new(IncomingPod::new(self.cluster, pod.clone()));
        if self.layouts().filter_map(|layout| layout.remove(host, &incoming).then_some(())).count() > 0 {
            self.log(Edit::Removed(PlacedPod { host, incoming }));
        }
    }

    /// Removes a pod whose replacement needs another node. The pod's resources stay taken. Its ports, volumes and
    /// anti-affinity will be gone, so they must not rule out any node for the replacement.
    pub fn remove_but_hold_room(&mut self, pod: &Arc<Pod>) {
        let Some(host) = self.host_of(pod) else { return };
        self.remove(pod);
        self.hold_room(host, pod.demand());
    }

    /// Moves every pod or none. They move one at a time, as in a drain. Returns the node of each replacement.
    pub fn move_all<'p>(
        &mut self,
        moves: impl IntoIterator<Item = Move<'p>>,
        placing: Placing,
    ) -> Result<Vec<HostId>, Unplaced> {
        self.attempt(|projection| {
            let move_one = |Move { pod, replacement, old_pod }| {
                let is_in_the_way = old_pod == OldPod::KeepsRunning || attracts_its_replacement(pod);
                if !is_in_the_way {
                    projection.remove(pod);
                }
                let host = match placing {
                    Placing::FirstFit => projection.place_anywhere(&replacement),
                    Placing::AsTheSchedulerWould => projection.place_as_the_scheduler_would(&replacement),
                };
                if is_in_the_way {
                    projection.remove(pod);
                }
                host.ok_or_else(|| Unplaced { nearest: projection.nearest_miss(&replacement), replacement })
            };
            moves.into_iter().map(move_one).collect()
        })
    }

    /// The node with the fewest obstacles for a pod. Only nodes that the pod's selectors and tolerations allow are
    /// considered, since the others would not explain why the pod does not fit.
    fn nearest_miss(&mut self, incoming: &IncomingPod) -> Option<(Name, Vec<Obstacle>)> {
        let is_allowed = |host: &Host| {
            host.node.ready
                && !host.is_closed()
                && fit::exclusions(&incoming.pod.spec.placement, &host.node).next().is_none()
        };
        let allowed = self.hosts().iter().enumerate().filter(|(_, host)| is_allowed(host));
        let nodes: Vec<_> =
            allowed.take(MAX_NODES_EXAMINED).map(|(id, host)| (id, host.node.name.clone())).collect();
        let node_filter = self.node_filter(incoming);
        let misses = nodes.into_iter().map(|(host, node)| (node, node_filter.obstacles(host)));
        misses.min_by_key(|(_, obstacles)| obstacles.len())
    }

    fn may_preempt(&self, pod: &Pod) -> bool {
        let placement = &pod.spec.placement;
        // The scheduler preempts on one node only, so expendable pods on the other nodes still count for such rules.
        !(placement.never_preempts
            || placement.depends_on_other_nodes()
            || self.settings.nodes.is_expendable(pod))
    }

    fn layouts(&mut self) -> impl Iterator<Item = &mut Layout<'a>> {
        self.with_expendable_pods.iter_mut().chain([&mut self.layout])
    }

    fn run_trial<T>(&mut self, trial: impl FnOnce(&mut Self) -> T, commits: impl FnOnce(&T) -> bool) -> T {
        let outer_log = self.undo_log.replace(Vec::new());
        let outcome = trial(self);
        let edits = std::mem::replace(&mut self.undo_log, outer_log).unwrap_or_default();
        match commits(&outcome) {
            true => edits.into_iter().for_each(|edit| self.log(edit)),
            false => edits.into_iter().rev().for_each(|edit| self.undo(edit)),
        }
        outcome
    }

    fn log(&mut self, edit: Edit) {
        if let Some(log) = &mut self.undo_log {
            log.push(edit);
        }
    }

    fn undo(&mut self, edit: Edit) {
        match edit {
            Edit::Placed(PlacedPod { host, incoming }) => {
                self.layouts().for_each(|layout| _ = layout.remove(host, &incoming))
            }
            Edit::Removed(PlacedPod { host, incoming }) => {
                self.with_expendable_pods.iter_mut().for_each(|layout| layout.place(host, &incoming));
                if !is_preemptible(self.settings, &incoming.pod) {
                    self.layout.place(host, &incoming);
                }
            }
            Edit::AddedNode => self.layouts().for_each(Layout::remove_last_host),
            Edit::SetClosed { host, was_closed } => {
                self.layouts().for_each(|layout| layout.set_closed(host, was_closed))
            }
        }
    }

    /// A node can be Ready before its DaemonSets' pods have been created.
    fn add_missing_daemon_pods(&mut self, sizer: &Sizer, now: Timestamp) {
        let (cluster, mut daemons) = (self.cluster, None);
        for host in 0..self.hosts().len() {
            let node = self.hosts()[host].node.clone();
            if node.created.is_none_or(|created| now.duration_since(created) >= NEW_NODE_AGE) {
                continue;
            }
            for daemon in daemons.get_or_insert_with(|| daemon_pods(cluster, sizer)).iter() {
                let is_missing = daemon.pod.node.is_none()
                    && fit::exclusions(&daemon.pod.spec.placement, &node).next().is_none()
                    && cluster.pods_on(&node.name).all(|pod| pod.controller != daemon.pod.controller);
                if is_missing {
                    self.layouts().for_each(|layout| layout.place(host, daemon));
                }
            }
        }
    }
}

/// Preempting on one node does not lift the anti-affinity of a pod on another node in the same domain.
fn is_preemptible(settings: &Settings, pod: &Pod) -> bool {
    settings.nodes.is_expendable(pod) && !pod.spec.placement.has_anti_affinity_across_nodes()
}

/// A node that is younger than this may still lack some of its DaemonSets' pods.
const NEW_NODE_AGE: SignedDuration = SignedDuration::from_mins(15);
/// Listing a node's obstacles costs more than a search does.
const MAX_NODES_EXAMINED: usize = 16;
const MAX_NODES_SCORED: usize = 100;

/// A pod with affinity to its own kind still counts while it terminates, so its replacement is tied to its domain. The
/// scheduler then retries only after five minutes. A StatefulSet's replacement comes once the pod has gone.
fn attracts_its_replacement(pod: &Pod) -> bool {
    pod.controller.as_ref().is_some_and(|owner| owner.kind != OwnerKind::StatefulSet)
        && pod.spec.placement.pod_affinity.iter().any(|term| may_select(&term.filter(pod), pod))
}
