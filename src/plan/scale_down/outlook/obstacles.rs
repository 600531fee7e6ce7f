//! What keeps nodes that could otherwise go, and what each of those obstacles costs.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Model, future::passes_in_time};
use crate::{
    capacity::{Bill, Placeholders, estimate, packing::Fleet},
    config::UnitPrices,
    gate::{Blocked, Gate},
    model::{Amounts, Hpa, Name, Owner, Pod, Price, Resource, counted, joined},
    plan::{
        PlanContext,
        resize::SkipReason,
        scale_down::{
            KeepReason, NodeDecision,
            blocker::{self, DrainBlocker},
            candidates::{Minimums, NodeChecks},
            consolidation::pool::PoolNode,
        },
    },
    sizing::CapSource,
};

pub struct CostlyObstacle {
    /// What to change, as `KIND/NAMESPACE/NAME` or `KIND/NAME`.
    pub subject: String,
    pub reason: &'static str,
    pub message: String,
    pub cost: Price,
    /// The subjects of the other obstacles that must go too before the cost does.
    pub shared_with: Vec<String>,
}

/// An HPA whose minimum is above what its workload needs now.
pub struct IdleReplicas {
    pub hpa: Arc<Hpa>,
    pub needed: usize,
    pub demand: Amounts,
}

/// What a workload's pods request above their target, because they are Guaranteed.
pub struct HeldRequests {
    pub why: CapSource,
    pub excess: Amounts,
}

/// The index of a pool, and of a node in that pool.
type Place = (usize, usize);

#[derive(Default)]
pub struct Obstacles {
    /// By subject and reason.
    found: BTreeMap<(String, &'static str), Found>,
    /// By node, how many obstacles keep it. A node that is in no group has one that cannot be lifted.
    counts: BTreeMap<Place, usize>,
}

struct Found {
    message: String,
    nodes: BTreeSet<Place>,
    /// Set if the obstacle is this group's minimum size.
    minimum_of: Option<Name>,
}

impl Obstacles {
    /// Records what keeps the node, and returns whether anything does apart from a group's minimum. `minimums` has counted
    /// the earlier nodes that may go.
    pub fn note(
        &mut self,
        context: &PlanContext,
        checks: &NodeChecks,
        gate: &mut Gate,
        minimums: &mut Minimums,
        place: Place,
        PoolNode { node, group, pods, .. }: &PoolNode,
    ) -> bool {
        let Some(group) = group else { return true };
        let mut add = |subject: String,
                       reason: &'static str,
                       message: &dyn Fn() -> String,
                       minimum_of: Option<&Name>| {
            let new =
                || Found { message: message(), nodes: BTreeSet::new(), minimum_of: minimum_of.cloned() };
            let is_new = self.found.entry((subject, reason)).or_insert_with(new).nodes.insert(place);
            if is_new && minimum_of.is_none() {
                *self.counts.entry(place).or_default() += 1;
            }
        };
        if group.min > 0 {
            let message = || {
                format!("it keeps at least {}; lower its minimum size", counted(group.min as usize, "node"))
            };
            add(format!("Group/{}", group.id), "GroupAtMinimum", &message, Some(&group.id));
        }
        for reason in checks.obstacles(node).chain(minimums.check(node, group).err()) {
            let subject = match reason {
                KeepReason::Annotated(_) | KeepReason::ScaleInProtected => format!("Node/{}", node.name),
                KeepReason::NotRemovable(_) | KeepReason::GroupCannotShrink(..) => {
                    format!("Group/{}", group.id)
                }
                KeepReason::ClusterMinimum { .. } => "Cluster".into(),
                _ => continue,
            };
            add(subject, NodeDecision::Stays(reason.clone()).label(), &|| reason.to_string(), None);
        }
        for pod in pods {
            for blocker in blocker::all(context, gate, pod).into_iter().filter(is_lasting) {
                add(subject(context, pod, &blocker), blocker.label(), &|| advice(pod, &blocker), None);
            }
        }
        let is_kept = self.counts.contains_key(&place);
        if !is_kept && minimums.removable(group) > 0 {
            minimums.count_as_removed(node, group);
        }
        is_kept
    }

    /// Lifts each obstacle in the `settled` fleets, and lets them settle again. If every node of an obstacle has another
    /// obstacle too, those are lifted with it. In a large cluster, a few pools stand for the rest.
    pub fn priced(
        &self,
        models: &[Model],
        settled: &[Fleet],
        settle: impl Fn(&Model, Fleet) -> Fleet,
    ) -> Vec<CostlyObstacle> {
        let mut found: Vec<_> = self.found.iter().collect();
        found.sort_by_cached_key(|(_, found)| {
            Reverse(
                found
                    .nodes
                    .iter()
                    .map(|(pool, at)| models[*pool].pool.nodes[*at].price.range.highest)
                    .sum::<Price>(),
            )
        });
        let mut baselines = BTreeMap::new();
        let price =
            |((subject, reason), Found { message, nodes, minimum_of }): (&(String, &'static str), &Found)| {
                let alone: BTreeSet<_> =
                    nodes.iter().filter(|place| minimum_of.is_some() || self.counts[place] == 1).collect();
                let (mut is_shared, lifted) =
                    if alone.is_empty() { (true, nodes.iter().collect()) } else { (false, alone) };
                let pools = BTreeSet::from_iter(lifted.iter().map(|(pool, _)| *pool));
                let savings = pools.iter().take(MAX_POOLS).map(|pool| {
                    let (model, mut fleet) = (&models[*pool], settled[*pool].clone());
                    let before =
                        *baselines.entry(*pool).or_insert_with(|| settle(model, fleet.clone()).price());
                    for node in fleet.nodes.iter_mut().filter(|node| {
                        model.node_at(node.bin.column).is_some_and(|at| lifted.contains(&(*pool, at)))
                    }) {
                        let is_at_minimum = settled[*pool].removable[node.group] == 0;
                        is_shared |= is_at_minimum && minimum_of.is_none();
                        node.may_go |= minimum_of.is_none();
                        if is_at_minimum || minimum_of.is_some() {
                            fleet.removable[node.group] = u32::MAX;
                        }
                    }
                    let is_unchanged = fleet.removable == settled[*pool].removable && minimum_of.is_some();
                    if is_unchanged { Price::ZERO } else { before - settle(model, fleet).price() }
                });
                let cost =
                    savings.sum::<Price>().times(pools.len() as f64 / pools.len().min(MAX_POOLS) as f64);
                let others = self.found.iter().filter(|(other, found)| {
                    is_shared
                        && (&other.0, &other.1) != (subject, reason)
                        && lifted.iter().any(|place| found.nodes.contains(place))
                });
                let shared_with =
                    others.map(|((subject, reason), _)| format!("{subject} ({reason})")).collect();
                CostlyObstacle {
                    subject: subject.clone(),
                    reason,
                    message: message.clone(),
                    cost,
                    shared_with,
                }
            };
        found.into_iter().take(MAX_PRICED).map(price).collect()
    }
}

impl IdleReplicas {
    pub fn priced(&self, bill: &Bill) -> CostlyObstacle {
        let (min, needed) = (self.hpa.min_replicas() as usize, self.needed);
        CostlyObstacle {
            subject: format!("HorizontalPodAutoscaler/{}", self.hpa.key),
            reason: "MinReplicas",
            message: format!(
                "its minReplicas is {min}, and the present usage needs {}; lower minReplicas. This is what the idle replicas request, and is saved only as nodes go",
                counted(needed, "replica")
            ),
            cost: bill.share_of(&self.demand).times((min - needed) as f64),
            shared_with: Vec::new(),
        }
    }
}

impl HeldRequests {
    pub fn priced(&self, workload: &Owner, bill: &Bill) -> CostlyObstacle {
        let excess = Resource::ALL.into_iter().filter_map(|resource| {
            let amount = self.excess.get(&resource.into());
            (amount > 0).then(|| format!("{resource} {}", resource.roughly(amount)))
        });
        CostlyObstacle {
            subject: format!("{}/{}", workload.kind.name(), workload.key),
            reason: self.why.label(),
            message: format!(
                "its pods together request {} above their target: {}. To free that, write requests below the limits. \
                 The money is saved only as nodes go",
                joined(excess, " and "),
                self.why
            ),
            cost: bill.share_of(&self.excess),
            shared_with: Vec::new(),
        }
    }
}

/// Divides the cost of the nodes that all buffers keep among them, by their requests.
pub fn of_buffers(buffers: &[&Placeholders], cost: Price, rates: UnitPrices) -> Vec<CostlyObstacle> {
    let weight = |set: &Placeholders| {
        estimate(rates, &set.pod.demand()).into_iter().sum::<Price>().get().max(1e-6) * set.count as f64
    };
    let whole: f64 = buffers.iter().map(|set| weight(set)).sum();
    let obstacle = |set: &&Placeholders| CostlyObstacle {
        subject: format!("CapacityBuffer/{}", set.owner.key),
        reason: "SpareRoom",
        message: format!(
            "it asks for room for {}; lower its replicas, percentage or limits",
            counted(set.count, "pod")
        ),
        cost: cost.times(weight(set) / whole),
        shared_with: Vec::new(),
    };
    buffers.iter().map(obstacle).collect()
}

fn is_lasting(blocker: &DrainBlocker) -> bool {
    match blocker {
        DrainBlocker::Skipped(SkipReason::Gate(blocked)) => !passes_in_time(blocked),
        DrainBlocker::SystemPod => false,
        other => !other.is_temporary(),
    }
}

fn subject(context: &PlanContext, pod: &Pod, blocker: &DrainBlocker) -> String {
    match (blocker, pod.controller.as_deref().map(|owner| context.cluster.top_controller(owner))) {
        (DrainBlocker::Skipped(SkipReason::Gate(Blocked::Pdb { name, .. })), _) => {
            format!("PodDisruptionBudget/{}/{name}", pod.key.namespace)
        }
        (DrainBlocker::Skipped(SkipReason::Gate(Blocked::Paused(switch))), _)
            if switch.is_for_whole_cluster() =>
        {
            "Cluster".into()
        }
        (_, Some(workload)) => format!("{}/{}", workload.kind.name(), workload.key),
        (_, None) => format!("Pod/{}", pod.key),
    }
}

/// The other blockers' own messages say what to change.
fn advice(pod: &Pod, blocker: &DrainBlocker) -> String {
    let remedy = match blocker {
        DrainBlocker::Skipped(SkipReason::Gate(Blocked::Pdb { .. })) => {
            "; let the budget allow one disruption"
        }
        DrainBlocker::Skipped(SkipReason::Gate(Blocked::Paused(switch))) if switch.is_for_whole_cluster() => {
            "; set it to false"
        }
        DrainBlocker::Skipped(SkipReason::Gate(
            Blocked::Protected | Blocked::Marked(_) | Blocked::Paused(_),
        )) => "; remove that annotation",
        DrainBlocker::Skipped(SkipReason::Gate(Blocked::TooFewReplicas { .. })) => {
            ". A further replica would also free the node"
        }
        _ => "",
    };
    format!("pod {} cannot move: {blocker}{remedy}", pod.key.name)
}

// These bound the time that a forecast takes.
const MAX_PRICED: usize = 40;
const MAX_POOLS: usize = 2;
