//! The pods that will need a node and have none yet, whether or not they have been created.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::replacement;
use crate::{
    cluster::Cluster,
    config::Settings,
    fit::Unmodelled,
    model::{Owner, OwnerKind, Pod, Workload},
    sizing::Sizer,
};

pub struct Arrivals<'a> {
    /// Unscheduled pods come first, then replacements, then missing replicas.
    pub all: Vec<Arrival<'a>>,
    /// By controller, the pods that are terminating and not stuck.
    terminating: BTreeMap<&'a Owner, Vec<&'a Arc<Pod>>>,
}

/// One or more identical pods.
pub struct Arrival<'a> {
    pub kind: ArrivalKind<'a>,
    /// The pod as the scheduler will see it. A pod that does not exist yet has the name of the pod that it is
    /// modelled on.
    pub pod: Arc<Pod>,
    pub count: usize,
}

#[derive(Clone, Copy)]
pub enum ArrivalKind<'a> {
    Unscheduled,
    /// The replacement for this terminating pod, which its controller has yet to create.
    Replacement(&'a Arc<Pod>),
    /// A replica that this controller has yet to create, and that replaces no terminating pod.
    MissingReplica(&'a Owner),
}

impl Arrival<'_> {
    /// Whether the pod has been Pending for so long that a scheduler would have used any room that suits it.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        matches!(self.kind, ArrivalKind::Unscheduled)
            && self.pod.created.is_some()
            && is_past_scheduling_time(self.pod.created, now)
    }

    /// Whether a rule that plimsoll cannot evaluate keeps the pod off the nodes that have room for it.
    pub fn is_held_back_by_unmodelled_rule(&self, settings: &Settings, now: Timestamp) -> bool {
        (self.pod.unschedulable.is_some() || self.is_overdue(now))
            && Unmodelled::of(&self.pod.spec.placement, &settings.nodes).is_some()
    }
}

/// kube-scheduler retries every unschedulable pod at least every five minutes.
pub(super) fn is_past_scheduling_time(created: Option<Timestamp>, now: Timestamp) -> bool {
    created.is_none_or(|created| now.duration_since(created) > SignedDuration::from_mins(10))
}

impl<'a> Arrivals<'a> {
    /// Expendable pods are left out unless they are replacements, because the scheduler preempts them for any other
    /// pod.
    pub fn of(cluster: &'a Cluster, settings: &Settings, sizer: &Sizer, now: Timestamp) -> Self {
        let (mut unscheduled, mut terminating) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for pod in cluster.pods() {
            if let Some(controller) = pod.controller.as_deref().filter(|_| pod.is_stopping_in_time(now)) {
                terminating.entry(controller).or_default().push(pod);
            } else if pod.is_live() && pod.occupied_node().is_none() && pod.spec.placement.gates.is_empty() {
                let is_unschedulable = pod.unschedulable.is_some();
                unscheduled
                    .entry((&pod.controller, Arc::as_ptr(&pod.spec), is_unschedulable))
                    .or_default()
                    .push(pod);
            }
        }
        let unscheduled = unscheduled.into_values().map(|pods| Arrival {
            kind: ArrivalKind::Unscheduled,
            // The youngest pod stands for its siblings, so that no new pod counts as overdue.
            pod: Arc::clone(pods.iter().rev().max_by_key(|pod| pod.created).unwrap_or(&pods[0])),
            count: pods.len(),
        });
        let mut arrivals = Self { all: unscheduled.collect(), terminating };
        arrivals.all.sort_by(|a, b| a.pod.key.cmp(&b.pod.key));
        arrivals.add_replacements(cluster, sizer);
        arrivals.add_missing_replicas(cluster, sizer);
        arrivals.all.retain(|arrival| {
            matches!(arrival.kind, ArrivalKind::Replacement(_)) || !settings.nodes.is_expendable(&arrival.pod)
        });
        arrivals
    }

    /// The terminating pods of the same controller. Kubernetes does not record which pod replaces which, so a pod
    /// may count on the room of all of them.
    pub fn predecessors_of(&self, pod: &Pod) -> &[&'a Arc<Pod>] {
        pod.controller.as_deref().and_then(|owner| self.terminating.get(owner)).map_or(&[], Vec::as_slice)
    }

    fn add_replacements(&mut self, cluster: &Cluster, sizer: &Sizer) {
        for (controller, pods) in &self.terminating {
            // A custom controller's replica count is unknown, so its pod is expected back only if plimsoll may
            // have evicted that pod. A DaemonSet's pod on a node that is being removed does not come back.
            let comes_back = |pod: &&&Arc<Pod>| {
                let removals = &cluster.state().removals.under_way;
                match pod.node.as_ref().is_some_and(|node| removals.contains_key(node)) {
                    true => !pod.is_per_node(),
                    false => REPLICATING_KINDS.contains(&controller.kind) || cluster.vpa_for(pod).is_some(),
                }
            };
            let missing = match cluster.workload(controller) {
                Some(workload) => {
                    (workload.replicas as usize).saturating_sub(live_pods(cluster, controller).count())
                }
                None if controller.kind.is_built_in() => 0,
                None => usize::MAX,
            };
            self.all.extend(pods.iter().filter(comes_back).take(missing).map(|pod| Arrival {
                kind: ArrivalKind::Replacement(pod),
                pod: Arc::new(replacement(cluster, sizer, pod)),
                count: 1,
            }));
        }
    }

    /// An evicted pod can be gone before its controller has created the replacement.
    fn add_missing_replicas(&mut self, cluster: &'a Cluster, sizer: &Sizer) {
        let mut refused = None;
        for workload in REPLICATING_KINDS.into_iter().flat_map(|kind| cluster.workloads(kind)) {
            let terminating = self.terminating.get(&workload.id).map_or(0, Vec::len);
            let count = missing_replicas(cluster, workload, terminating);
            if count == 0
                || refused.get_or_insert_with(|| refused_controllers(cluster)).contains(&workload.id)
            {
                continue;
            }
            let example = cluster.example_pod(&workload.id).unwrap_or(&workload.template);

            // The example's claims may be its own, as in a StatefulSet, and would tie the pod to the wrong zone.
            let pod = Pod { volumes: Box::default(), node: None, ..replacement(cluster, sizer, example) };
            self.all.push(Arrival {
                kind: ArrivalKind::MissingReplica(&workload.id),
                pod: pod.into(),
                count,
            });
        }
    }
}

/// How many pods the controller is free to create now, besides the replacements of its terminating pods.
fn missing_replicas(cluster: &Cluster, workload: &Workload, terminating: usize) -> usize {
    if workload.replicas == 0 || workload.refusal.is_some() {
        return 0;
    }
    let pods = cluster.pods_of(&workload.id);
    let present = match workload.id.kind {
        // A pod that is stuck at terminating keeps its name, which its replacement needs.
        OwnerKind::StatefulSet => pods.iter().filter(|pod| !pod.is_finished()).count(),
        _ => pods.iter().filter(|pod| pod.is_live()).count() + terminating,
    };
    let missing = (workload.replicas as usize).saturating_sub(present);
    match workload.ordered_from {
        Some(_) if missing > 0 => usize::from(live_pods(cluster, &workload.id).all(|pod| pod.ready)),
        _ => missing,
    }
}

/// The controllers whose latest attempt to create a pod has failed.
fn refused_controllers(cluster: &Cluster) -> BTreeSet<&Owner> {
    let current = cluster
        .failed_creates()
        .filter(|event| cluster.pods_of(&event.controller).iter().all(|pod| pod.created <= event.at));
    current.map(|event| &event.controller).collect()
}

fn live_pods<'a>(cluster: &'a Cluster, controller: &Owner) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
    cluster.pods_of(controller).into_iter().filter(|pod| pod.is_live())
}

/// The controllers that keep a stated number of pods, on any node.
const REPLICATING_KINDS: [OwnerKind; 3] =
    [OwnerKind::ReplicaSet, OwnerKind::ReplicationController, OwnerKind::StatefulSet];
