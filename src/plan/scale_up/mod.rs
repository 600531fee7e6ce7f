//! Which node groups to grow for the pods that the scheduler cannot place, and an answer for
//! every one of those pods.
//!
//! `supply` says which nodes each group has and could add, and `demand` which pods a node could help. `pack` places
//! those pods, in the groups that `mix` or `expanders` prefers and `limits` allows. `rejection` explains why the other pods get
//! no node. `replacements` then finds nodes for the replacements of running pods, and `spare_room` for pods that do not
//! exist yet.

mod answer;
mod demand;
mod differences;
mod estimate;
mod expanders;
mod health;
mod limits;
mod mix;
mod pack;
mod rejection;
mod replacements;
mod similar;
mod spare_room;
mod supply;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use serde::Serialize;

pub use self::{
    answer::{Answer, Notice, Refusal},
    health::{GroupHealth, Health},
    rejection::GroupRejection,
    replacements::ReplacementFit,
    spare_room::{RoomVerdict, StatusWrite},
    supply::{back_off, note_resize},
};
use self::{
    demand::PodClass,
    expanders::Expanders,
    limits::{ClusterTotals, ScaleUpLimit},
    pack::Packer,
    spare_room::Wanted,
    supply::{GroupSupply, Origin},
};
use crate::{
    capacity::{GroupOffer, Projection, daemon_pods, invalid_prices},
    cluster::{Cluster, StandBy},
    config::{NodeSettings, Settings},
    model::{BrokenGroup, Key, Name, NodeGroups, OwnerKind, Pod},
    sizing::Sizer,
    state::{AddableNode, GroupRecord, Provisioning},
};

#[derive(Default)]
pub struct Plan {
    /// If set, the scale-ups and withdrawals are reported but not carried out.
    pub stand_by: Option<StandBy>,
    pub scale_ups: Vec<ScaleUp>,
    pub withdrawals: Vec<Withdrawal>,
    pub answers: Vec<(Arc<Pod>, Arc<Answer>)>,
    pub notices: Vec<Notice>,
    /// Each group's record, before any of this plan is carried out.
    pub records: BTreeMap<Name, GroupRecord>,
    pub addable_nodes: Vec<AddableNode>,
    /// What each group with a template could add, once this plan is carried out.
    pub offers: Arc<[GroupOffer]>,
    /// How many more nodes the cluster's limits allow, whichever of the `offers` they come from.
    pub max_new_nodes: u32,
    /// By VPA, where the replacement that waits for a node can run.
    pub replacement_fits: BTreeMap<Key, ReplacementFit>,
    pub spare_room: Vec<RoomVerdict>,
    /// By ProvisioningRequest, what to remember.
    pub provisionings: BTreeMap<Key, Provisioning>,
    pub health: Health,
    pub groups: Vec<GroupHealth>,
    pub unusable: Arc<[BrokenGroup]>,
    /// The nodes that have registered but not finished starting.
    pub starting: BTreeSet<Name>,
    /// When the newest ordered node registered, if that node is ready and its order was open before this pass.
    pub last_added: Option<Timestamp>,
    /// The pod that [`survey`] asks about, with what each group has against it.
    survey: Option<(Key, Vec<GroupRejection>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ScaleUp {
    pub group: Name,
    pub from: u32,
    pub to: u32,
    pub max: u32,
}

/// Lowers a group's target by the nodes that failed or timed out, so that none of them arrives when no longer needed.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Withdrawal {
    pub group: Name,
    pub from: u32,
    pub to: u32,
    pub instances: Vec<Name>,
}

#[derive(Clone, Copy)]
struct Inputs<'a, 'b> {
    cluster: &'a Cluster,
    settings: &'a Settings,
    sizer: &'b Sizer<'b>,
    groups: &'a NodeGroups,
    now: Timestamp,
}

/// A pending pod that was placed on a node which has not started yet.
struct PodOnNewNode<'a> {
    pod: &'a Arc<Pod>,
    /// The index of the node's group in the supplies.
    supply: usize,
    /// Whether this plan orders the node. Otherwise the node is already on its way.
    is_ordered: bool,
}

pub fn plan(cluster: &Cluster, settings: &Settings, groups: &NodeGroups, now: Timestamp) -> Plan {
    plan_and_survey(cluster, settings, groups, None, now)
}

/// Lists what each group has against a pending pod. The groups are checked before packing if the plan places the pod,
/// and after packing if it does not.
pub fn survey(
    cluster: &Cluster,
    settings: &Settings,
    groups: &NodeGroups,
    pod: &Key,
    now: Timestamp,
) -> Vec<GroupRejection> {
    plan_and_survey(cluster, settings, groups, Some(pod), now)
        .survey
        .map(|(_, rejections)| rejections)
        .unwrap_or_default()
}

fn plan_and_survey(
    cluster: &Cluster,
    settings: &Settings,
    groups: &NodeGroups,
    surveyed: Option<&Key>,
    now: Timestamp,
) -> Plan {
    let stand_by = cluster.reason_not_to_change_nodes(settings, now);
    let inputs = Inputs { cluster, settings, sizer: &Sizer::new(cluster, settings), groups, now };
    let (sizer, settings) = (inputs.sizer, &settings.nodes);
    let daemons = daemon_pods(cluster, sizer);
    let mut supplies: Vec<_> =
        groups.usable.iter().map(|group| GroupSupply::new(cluster, settings, group, &daemons, now)).collect();
    let health = Health::of_cluster(cluster, settings, &supplies, now);
    let mut totals = totals(cluster, settings, &supplies, &health);

    let unusable_supplies = supplies.iter().filter_map(|GroupSupply { group, problem, .. }| {
        let capacity = group.declared.capacity.clone();
        Some(BrokenGroup { capacity, ..BrokenGroup::new(group.id.clone(), problem.as_ref()?) })
    });
    let mut plan = Plan {
        withdrawals: supplies.iter().filter_map(GroupSupply::withdrawal).collect(),
        groups: supplies.iter().map(|supply| GroupHealth::of(cluster, supply, settings, now)).collect(),
        unusable: groups.broken.iter().cloned().chain(unusable_supplies).collect(),
        last_added: supplies.iter().filter_map(|supply| supply.last_added).max(),
        starting: supplies
            .iter()
            .flat_map(|supply| &supply.members.starting)
            .map(|member| member.node.name.clone())
            .collect(),
        health,
        stand_by,
        survey: surveyed.map(|pod| (pod.clone(), Vec::new())),
        ..Plan::default()
    };
    record_groups(cluster, groups, &supplies, &totals, &mut plan);
    let classes = demand::classes(cluster, settings, now, &mut plan);
    let expanders = Expanders::new(cluster, settings, &supplies, &mut plan.notices);
    let wanted = Wanted::of(cluster, settings, sizer, now, &mut plan);
    let on_new_nodes = place(inputs, classes, &wanted, &mut supplies, &mut totals, &expanders, &mut plan);
    // While plimsoll stands by, no attempt begins or fails.
    if plan.stand_by.is_some() {
        plan.provisionings.clone_from(&cluster.state().provisionings);
        let earlier = |group: &Name| cluster.state().groups.get(group)?.take_back;
        plan.records
            .iter_mut()
            .for_each(|(group, record)| record.take_back = record.take_back.and(earlier(group)));
    }

    for supply in &mut supplies {
        let group = supply.group;
        if settings.enforce_min_size {
            supply.order_up_to_minimum(&mut totals);
        } else if supply.scale_up().map_or(group.target, |up| up.to) < group.min {
            plan.notices.push(Notice::BelowMinimum {
                group: group.id.clone(),
                target: group.target,
                min: group.min,
            });
        }
        plan.notices.append(&mut supply.notices);
        plan.notices.extend(supply.held_withdrawal());
    }
    plan.scale_ups = supplies.iter().filter_map(GroupSupply::scale_up).collect();
    let offer = |(at, supply): (usize, &GroupSupply)| {
        supply.offer(&totals, expanders.priorities[at], expanders.families[at])
    };
    plan.offers = supplies.iter().enumerate().filter_map(offer).collect();
    let open = plan.offers.iter().filter(|offer| offer.room > 0);
    plan.max_new_nodes = open.map(|offer| totals.room(&offer.hosts[0].node.capacity)).min().unwrap_or(0);
    let invalid = invalid_prices(cluster, &groups.usable).take(MAX_INVALID_PRICES);
    plan.notices.extend(invalid.map(|(subject, problem)| Notice::InvalidPrice(subject, problem)));
    let mut shared = BTreeMap::new();
    for PodOnNewNode { pod, supply, is_ordered } in on_new_nodes {
        let answer = shared.entry((supply, is_ordered)).or_insert_with(|| {
            let GroupSupply { group, members, .. } = &supplies[supply];
            let awaits = Answer::AwaitsNode {
                group: group.id.clone(),
                deadline: members.deadline,
                awaited: members.awaited.clone(),
            };
            Arc::new(match (supplies[supply].scale_up().filter(|_| is_ordered), plan.stand_by.clone()) {
                (None, _) => awaits,
                (Some(scale_up), None) => Answer::Triggers(scale_up),
                (Some(scale_up), Some(cause)) => Answer::Refused(Refusal::StandingBy(scale_up, cause)),
            })
        });
        plan.answers.push((pod.clone(), answer.clone()));
    }
    let replica_sets = [OwnerKind::ReplicaSet, OwnerKind::ReplicationController]
        .into_iter()
        .flat_map(|kind| cluster.workloads(kind));
    plan.notices.extend(replica_sets.filter(|set| set.refusal.is_some()).cloned().map(Notice::PodsRefused));
    plan
}

/// Packs the pending pods, and answers those that fit an existing node or get no node. Returns the other pods, whose
/// answers depend on the final size of each scale-up.
fn place<'a>(
    Inputs { cluster, settings, sizer, groups, now }: Inputs<'a, '_>,
    classes: Vec<PodClass<'a>>,
    wanted: &'a Wanted<'a>,
    supplies: &mut [GroupSupply<'a>],
    totals: &mut ClusterTotals,
    expanders: &Expanders,
    plan: &mut Plan,
) -> Vec<PodOnNewNode<'a>> {
    if classes.is_empty() && cluster.state().replacements.is_empty() && wanted.is_empty() {
        return Vec::new();
    }
    let starting: BTreeMap<_, _> = supplies
        .iter()
        .enumerate()
        .flat_map(|(at, supply)| {
            supply.members.starting.iter().map(move |member| (member.node.name.clone(), at))
        })
        .collect();
    // An idle starting node enters the projection only when a pod needs it, just as an ordered node does. Nodes that
    // are being removed come last, so that a pod is placed on one only if it fits nowhere else.
    let removals = &cluster.state().removals.under_way;
    let (leaving, staying): (Vec<_>, Vec<_>) =
        cluster.nodes().partition(|node| removals.contains_key(&node.name));
    let nodes = staying.into_iter().chain(leaving).filter_map(|node| match starting.get(&node.name) {
        None => Some(node.clone()),
        Some(_) if supply::is_idle(cluster, node) => None,
        Some(at) => Some(Arc::new(supplies[*at].once_started(node, &settings.nodes))),
    });
    let mut projection = Projection::new(cluster, settings, sizer, nodes, now);
    // Undoing a drain is quicker than adding a node.
    for host in 0..projection.hosts().len() {
        let removal = removals.get(&projection.hosts()[host].node.name);
        projection.set_closed(host, removal.is_some_and(|removal| !removal.can_be_undone()));
    }
    // A terminating sibling of a pending pod is about to free its room, so that room needs no new node.
    let waiting: BTreeSet<_> =
        classes.iter().flat_map(|class| &class.pods).filter_map(|pod| pod.controller.as_deref()).collect();
    let is_predecessor = |pod: &Pod| {
        pod.is_stopping_in_time(now) && pod.controller.as_deref().is_some_and(|owner| waiting.contains(owner))
    };
    let siblings = waiting.iter().flat_map(|controller| cluster.pods_of(controller));
    siblings.filter(|pod| is_predecessor(pod)).for_each(|pod| projection.remove(pod));
    for (node, at) in &starting {
        let Some(template) = &supplies[*at].template else { continue };
        template.drivers.iter().for_each(|drivers| projection.expect_drivers(node, drivers));
        projection.expect_devices(node, &template.devices);
    }
    let origin =
        |host: &crate::fit::Host| starting.get(&host.node.name).map(|at| (*at, Origin::Unregistered));
    let mut origins = projection.hosts().iter().map(origin).collect();
    if let Some((pod, rejections)) = &mut plan.survey
        && let Some(class) = classes.iter().find(|class| class.pods.iter().any(|it| it.key == *pod))
    {
        *rejections = rejection::survey(&projection.node_filter(&class.incoming), supplies, totals);
    }
    let mut packer = Packer {
        projection: &mut projection,
        supplies,
        totals,
        origins: &mut origins,
        opening_unusable_domain: Default::default(),
    };
    let batches = packer.pack(classes, expanders, expanders.go_by_price());
    let Packer { projection, supplies, totals, origins, .. } = &mut packer;

    let is_growing = origins.iter().any(Option::is_some);
    let mut on_new_nodes = Vec::new();
    for (class, hosts) in batches.iter().flat_map(|batch| batch.classes.iter().zip(&batch.places)) {
        let depends_on_others = is_growing && class.depends_on_other_pods();
        for (pod, host) in class.pods.iter().zip(hosts) {
            let node = projection.hosts()[*host].node.name.clone();
            let answer = match (origins[*host], cluster.pods_on(&node).find(|it| is_predecessor(it))) {
                (Some((supply, origin)), _) => {
                    on_new_nodes.push(PodOnNewNode { pod, supply, is_ordered: origin == Origin::ToOrder });
                    continue;
                }
                (None, Some(leaving)) => Answer::AwaitsPredecessor { node, pod: leaving.key.name.clone() },
                (None, None) if depends_on_others => Answer::FitsAfterOthers(node),
                (None, None) => Answer::Fits(node),
            };
            plan.answers.push(((*pod).clone(), Arc::new(answer)));
        }
        if class.waiting() > 0 {
            let node_filter = projection.node_filter(&class.incoming);
            if let Some((pod, rejections)) = &mut plan.survey
                && class.pods[class.placed..].iter().any(|it| it.key == *pod)
            {
                *rejections = rejection::survey(&node_filter, supplies, totals);
            }
            let refusal =
                rejection::refusal(&node_filter, &class.incoming.pod, supplies, totals, &plan.unusable);
            let answer = Arc::new(Answer::Refused(refusal));
            plan.answers
                .extend(class.pods[class.placed..].iter().map(|pod| ((*pod).clone(), answer.clone())));
        }
    }
    plan.replacement_fits = packer.place_replacements(cluster, sizer, expanders, plan);
    wanted.place(&mut packer, expanders, !groups.is_partial, plan);
    on_new_nodes
}

fn totals(
    cluster: &Cluster,
    settings: &NodeSettings,
    supplies: &[GroupSupply],
    health: &Health,
) -> ClusterTotals {
    let unhealthy = ScaleUpLimit::ClusterUnhealthy { unready: health.unready, nodes: health.registered() };
    let mut totals = ClusterTotals::new(cluster, settings, (!health.is_healthy).then_some(unhealthy));
    for supply in supplies {
        let capacity = supply.next().map(|next| next.node.capacity.clone()).unwrap_or_default();
        totals.add(&capacity, supply.members.unregistered);
        for member in &supply.members.starting {
            totals.add_devices(&capacity, &member.node.capacity);
        }
    }
    totals
}

/// Fills in the plan's `records` and `addable_nodes`. A broken group keeps its record. A group whose provider cannot be
/// reached also keeps its addable nodes, so that an outage does not change the size of pods.
fn record_groups(
    cluster: &Cluster,
    groups: &NodeGroups,
    supplies: &[GroupSupply],
    totals: &ClusterTotals,
    plan: &mut Plan,
) {
    let (earlier, is_broken) =
        (cluster.state(), |id: &Name| groups.broken.iter().any(|group| group.id == *id));
    let is_unlisted = |id: &Name| groups.is_partial && groups.get(id).is_none() && !is_broken(id);
    let kept = earlier.groups.iter().filter(|(id, _)| is_broken(id) || is_unlisted(id));
    let records = kept.chain(supplies.iter().map(|supply| (&supply.group.id, &supply.record)));
    let awaited = earlier.addable_nodes.iter().filter(|node| is_unlisted(&node.group)).cloned();
    plan.addable_nodes = supplies.iter().flat_map(|supply| supply.addable(totals)).chain(awaited).collect();
    plan.addable_nodes.sort_by(|a, b| a.group.cmp(&b.group));
    let records = records.filter(|(_, record)| **record != GroupRecord::default());
    plan.records = records.map(|(id, record)| (id.clone(), record.clone())).collect();
}

const MAX_INVALID_PRICES: usize = 5;
