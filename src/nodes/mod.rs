//! Which node groups to grow for the pods that the scheduler cannot place, and an answer for
//! every one of those pods.

mod answer;
mod pack;
mod supply;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, sync::Arc};

use jiff::Timestamp;
use serde::Serialize;

pub use answer::Answer;

use self::{
    answer::{Closest, Limit, Refusal},
    pack::Packing,
    supply::Supply,
};
use crate::{
    cluster::Cluster,
    config::Settings,
    fit::{Guest, Host},
    model::{Name, NodeGroups, Pod, ResourceName, State},
    sizing::Sizer,
};

#[derive(Default)]
pub struct Plan {
    pub scale_ups: Vec<ScaleUp>,
    pub answers: Vec<(Arc<Pod>, Answer)>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ScaleUp {
    pub group: Name,
    pub from: u32,
    pub to: u32,
    pub max: u32,
}

struct Waiting<'a> {
    pod: &'a Arc<Pod>,
    guest: Guest,
}

pub fn plan(cluster: &Cluster, settings: &Settings, groups: &NodeGroups, now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    let mut waiting = Vec::new();
    for pod in cluster.pods_needing_nodes() {
        match answer_without_packing(pod) {
            Some(answer) => plan.answers.push((pod.clone(), answer)),
            None => waiting.push(Waiting { pod, guest: Guest::new(pod) }),
        }
    }
    if waiting.is_empty() {
        return plan;
    }
    // The scheduler's order, and within a priority the largest first, which packs best.
    waiting.sort_by_key(|Waiting { guest, .. }| {
        Reverse((
            guest.spec.priority,
            guest.demand.get(&ResourceName::Cpu),
            guest.demand.get(&ResourceName::Memory),
        ))
    });

    let mut supplies = supplies(cluster, settings, groups, now);
    place_on_present_and_upcoming_nodes(cluster, &supplies, &mut waiting, &mut plan);

    let mut cluster_room = cluster_room(cluster, settings, &supplies);
    while let Some((index, packing)) = best_packing(&supplies, &waiting, cluster_room) {
        let supply = &mut supplies[index];
        let scale_up = supply.order(packing.nodes());
        cluster_room -= packing.nodes();
        let mut placed = packing.placed.into_iter();
        let helped = waiting.extract_if(.., |_| placed.next() == Some(true));
        plan.answers.extend(helped.map(|helped| (helped.pod.clone(), Answer::Triggers(scale_up.clone()))));
        plan.scale_ups.push(scale_up);
    }

    let cluster_limit = (cluster_room == 0).then_some(Limit::MaxNodesTotal(settings.nodes.max_nodes_total));
    for Waiting { pod, guest } in waiting {
        plan.answers.push((pod.clone(), Answer::Refused(refusal(&guest, &supplies, groups, cluster_limit))));
    }
    plan
}

/// What sizing needs to know about the groups. It is published rather than passed, because every
/// replica sizes pods and only one talks to the providers.
pub fn state(cluster: &Cluster, settings: &Settings, groups: &NodeGroups, now: Timestamp) -> State {
    let supplies = supplies(cluster, settings, groups, now);
    let room = cluster_room(cluster, settings, &supplies);
    State { addable_nodes: supplies.iter().filter_map(|supply| supply.addable(room)).collect() }
}

fn supplies<'a>(
    cluster: &Cluster,
    settings: &Settings,
    groups: &'a NodeGroups,
    now: Timestamp,
) -> Vec<Supply<'a>> {
    let sizer = Sizer::new(cluster, settings);
    groups.usable.iter().map(|group| Supply::new(cluster, &sizer, group, now)).collect()
}

/// How many more nodes `nodes.maxNodesTotal` allows.
fn cluster_room(cluster: &Cluster, settings: &Settings, supplies: &[Supply]) -> u32 {
    let total = supplies
        .iter()
        .map(|supply| supply.unregistered)
        .fold(cluster.nodes().len() as u32, u32::saturating_add);
    match settings.nodes.max_nodes_total {
        0 => u32::MAX,
        most => most.saturating_sub(total),
    }
}

fn answer_without_packing(pod: &Pod) -> Option<Answer> {
    let unmodelled = &pod.spec.placement.unmodelled;
    if let Some(node) = &pod.nominated_node {
        Some(Answer::Nominated(node.clone()))
    } else if pod.is_per_node() {
        Some(Answer::Refused(Refusal::DaemonSetPod))
    } else if pod.spec.priority < answer::EXPENDABLE_BELOW {
        Some(Answer::Refused(Refusal::Expendable(pod.spec.priority)))
    } else if !unmodelled.is_empty() {
        Some(Answer::Refused(Refusal::Unmodelled(unmodelled.clone())))
    } else {
        None
    }
}

/// Room that exists or has been ordered is used first, so that nothing is ordered twice.
fn place_on_present_and_upcoming_nodes(
    cluster: &Cluster,
    supplies: &[Supply],
    waiting: &mut Vec<Waiting>,
    plan: &mut Plan,
) {
    let is_starting = |name: &Name| supplies.iter().any(|supply| supply.starting.contains(name));
    let present = cluster.nodes().filter(|node| node.ready && !is_starting(&node.name));
    let present = present.map(|node| (Host::occupied(cluster, node), Answer::Fits(node.name.clone())));
    let upcoming = supplies.iter().flat_map(|supply| {
        supply.upcoming(waiting.len()).map(|host| (host, Answer::AwaitsNode(supply.group.id.clone())))
    });
    let mut hosts: Vec<_> = present.chain(upcoming).collect();
    waiting.retain(|Waiting { pod, guest }| {
        let Some((host, answer)) = hosts.iter_mut().find(|(host, _)| host.fits(guest)) else { return true };
        host.add(guest);
        plan.answers.push(((*pod).clone(), answer.clone()));
        false
    });
}

/// The group that helps the most pods, and of those the one that wastes least.
fn best_packing(supplies: &[Supply], waiting: &[Waiting], cluster_room: u32) -> Option<(usize, Packing)> {
    let packings = supplies.iter().enumerate().filter_map(|(index, supply)| {
        let guests = waiting.iter().map(|waiting| &waiting.guest);
        Some((index, Packing::new(supply.template.as_ref()?, guests, supply.room().min(cluster_room))))
    });
    packings
        .filter(|(_, packing)| packing.nodes() > 0)
        .min_by_key(|(_, packing)| (Reverse(packing.pods()), packing.waste()))
}

fn refusal(guest: &Guest, supplies: &[Supply], groups: &NodeGroups, cluster_limit: Option<Limit>) -> Refusal {
    let judged = supplies.iter().filter_map(|supply| {
        let full = (supply.room() == 0).then_some(Limit::GroupMaximum(supply.group.max));
        Some(Closest {
            group: supply.group.id.clone(),
            model: supply.model.clone(),
            obstacles: supply.template.as_ref()?.obstacles(guest).collect(),
            limits: full.into_iter().chain(cluster_limit).collect(),
        })
    });
    let judged: Vec<_> = judged.collect();
    let shapeless = supplies.iter().filter(|supply| supply.template.is_none()).map(Supply::lack_of_template);
    Refusal::NoGroup {
        others: judged.len().saturating_sub(1),
        closest: judged.into_iter().min_by_key(Closest::distance),
        broken: groups.broken.iter().cloned().chain(shapeless).collect(),
    }
}
