//! Which pods of the nodes that are being drained are evicted now. The updater carries this out.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::{
    blocker::{self, DrainBlocker},
    decision::about_pod,
};
use crate::{
    capacity::{NotReserved, Reservations},
    cluster::Cluster,
    config::Settings,
    gate::Gate,
    model::{Mark, Name, Node, Pod, ResourceName},
    plan::resize::{Facts, Hold, Scene, UpdaterState},
    state::DrainWait,
};

#[derive(Default)]
pub struct Drains {
    pub evictions: Vec<Arc<Pod>>,
    /// By node, what holds up the pods that are left.
    pub waits: BTreeMap<Name, DrainWait>,
}

struct Drainer<'a> {
    scene: &'a Scene<'a>,
    memory: &'a UpdaterState,
    gate: Gate<'a>,
    reservations: Reservations<'a>,
    evictions: Vec<Arc<Pod>>,
}

/// `cluster` is as `memory` has reviewed it.
pub fn drain(
    cluster: &Cluster,
    settings: &Settings,
    (facts, memory): (&Facts, &UpdaterState),
    now: Timestamp,
) -> Drains {
    let scene = Scene::new(cluster, settings, facts, now);
    let ours =
        cluster.state().removals.draining().filter(|(_, removal)| removal.began >= facts.leading_since);
    let nodes = ours.filter_map(|(name, removal)| cluster.node(name).filter(|node| node.uid == removal.uid));
    let nodes = nodes.filter(|node| scene.is_fenced(node)).map(|node| (node, scene.pods_to_move(node)));
    let nodes: Vec<_> = nodes.filter(|(_, pods)| !pods.is_empty()).collect();
    if nodes.is_empty()
        || cluster.node_stand_by(settings, now).is_some()
        || !settings.nodes.scale_down.enabled
    {
        return Drains::default();
    }
    let mut drainer = Drainer {
        reservations: scene.reservations(),
        gate: scene.gate(),
        evictions: Vec::new(),
        scene: &scene,
        memory,
    };
    let waits = nodes.into_iter().filter_map(|(node, pods)| {
        let (pod, blocker) = drainer.drain(pods)?;
        Some((
            node.name.clone(),
            DrainWait { words: about_pod(&pod.key, &blocker), is_passing: blocker.is_passing() },
        ))
    });
    Drains { waits: waits.collect(), evictions: drainer.evictions }
}

impl<'a> Drainer<'a> {
    /// Returns a pod that is left, if possible one that will stay so.
    fn drain(&mut self, pods: Vec<&'a Arc<Pod>>) -> Option<(&'a Arc<Pod>, DrainBlocker)> {
        // No pod is moved for a drain that cannot end.
        for pod in &pods {
            let refusal =
                self.memory.refusal_to_move(pod).map(|words| DrainBlocker::EvictionFailed(words.into()));
            if let Some(blocker) = refusal
                .or(blocker::check(self.scene, &mut self.gate, pod).err().filter(|it| !it.is_passing()))
            {
                return Some((pod, blocker));
            }
        }
        let mut left = None;
        for pod in pods {
            match self.take_turn(pod) {
                Ok(()) => self.evictions.push(pod.clone()),
                Err(blocker) if blocker.is_passing() => left = left.or(Some((pod, blocker))),
                Err(blocker) => return Some((pod, blocker)),
            }
        }
        left
    }

    fn take_turn(&mut self, pod: &Arc<Pod>) -> Result<(), DrainBlocker> {
        let request = blocker::request(self.scene.cluster, pod);
        self.gate.check(request)?;
        if pod.controller.is_some() {
            let replacement = self.scene.at_admission.largest_admitted_spec(pod);
            self.reservations.reserve(pod, &replacement).map_err(|hold| match hold {
                NotReserved::NoNode(_) if self.gate.is_busy() => Hold::OthersFirst.into(),
                NotReserved::NoNode(_) if self.reservations.is_room_being_freed(pod, &replacement) => {
                    Hold::RoomBeingFreed.into()
                }
                NotReserved::NoNode(_) => DrainBlocker::NoPlace,
                NotReserved::OthersFirst => Hold::OthersFirst.into(),
            })?;
        }
        self.gate.spend(request);
        Ok(())
    }
}

impl<'a> Scene<'a> {
    /// Whether the scheduler has had time to see plimsoll's taint.
    pub(super) fn is_fenced(&self, node: &Node) -> bool {
        let delay = self.settings.nodes.scale_down.delay_after_taint.0;
        node.mark() == Some(Mark::Leaving)
            && node.doomed_at().is_some_and(|at| self.now.duration_since(at) >= delay)
    }

    /// The largest first, since those have the fewest places to go.
    pub(super) fn pods_to_move(&self, node: &Node) -> Vec<&'a Arc<Pod>> {
        let mut pods: Vec<_> =
            self.cluster.pods_on(&node.name).filter(|pod| pod.is_live() && self.has_to_move(pod)).collect();
        pods.sort_by_cached_key(|pod| {
            let demand = pod.demand();
            let shares = demand.iter().filter(|(name, _)| **name != ResourceName::Pods);
            let shares = shares.map(|(name, amount)| {
                i128::from(amount) * 1000 / i128::from(node.allocatable.get(name).max(1))
            });
            (Reverse(shares.max()), pod.key.clone())
        });
        pods
    }
}
