//! Which nodes go, and why each of the others stays.
//!
//! The scaler calls [`review`]. `progress` sees to the removals that are under way, and
//! `candidates` picks the little-used nodes. One of those is unneeded if no pod of it has a
//! `blocker` and all find `room` elsewhere; `timing` says when it may go. The updater then calls
//! [`drain`], which evicts each pod when the gate allows.

mod blocker;
mod candidates;
mod decision;
mod drain;
mod progress;
mod room;
#[cfg(test)]
mod tests;
mod timing;

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use self::{
    candidates::{Candidate, Floors, Membership},
    progress::{Ending, Subject},
    room::Room,
};
pub use self::{
    decision::{Delay, KeepReason, NodeDecision, Step},
    drain::{Drains, drain},
};
use super::resize::{Facts, Scene};
use crate::{
    cluster::Cluster,
    config::Settings,
    gate::Gate,
    model::{Mark, Name, Node, NodeGroups, Pod},
    plan::scale_up,
    state::{Removal, RemovalCause, Removals, Stage},
};

#[derive(Default)]
pub struct Review {
    /// One for every node, by its name.
    pub verdicts: BTreeMap<Name, NodeVerdict>,
    /// To be published before anything else is done, so that a successor can undo that.
    pub removals: Removals,
    /// The removals that have ended with the node still there, and why.
    pub undone: Vec<(Arc<Node>, KeepReason)>,
    /// Each with the mark that it should have instead of its own.
    pub marks: Vec<(Arc<Node>, Option<Mark>)>,
    /// To be asked to stop, as their nodes are about to go.
    pub last_pods: Vec<Arc<Pod>>,
    /// By group. Only one at a time, so that a refusal leaves no doubt about which has gone.
    pub deletions: BTreeMap<Name, Deletion>,
}

pub struct NodeVerdict {
    pub node: Arc<Node>,
    pub group: Option<Name>,
    pub fate: NodeDecision,
}

pub struct Deletion {
    pub to: u32,
    pub instance: Name,
    pub node: Arc<Node>,
}

struct Reviewer<'a> {
    scene: &'a Scene<'a>,
    groups: &'a NodeGroups,
    growth: &'a scale_up::Plan,
    members: BTreeMap<&'a Name, Membership<'a>>,
    floors: Floors<'a>,
    review: Review,
}

/// `growth` is this pass's plan for scale-up, and `cluster` has its state.
pub fn review(
    (cluster, groups, growth): (&Cluster, &NodeGroups, &scale_up::Plan),
    settings: &Settings,
    facts: &Facts,
    now: Timestamp,
) -> Review {
    let scene = Scene::new(cluster, settings, facts, now);
    let instances = groups.usable.iter().flat_map(|group| group.instances.iter().map(move |it| (group, it)));
    let members: BTreeMap<_, _> =
        instances.filter_map(|member| Some((member.1.node.as_ref()?, member))).collect();
    let mut removals = cluster.state().removals.clone();
    // A provider's outage is no break in its nodes' time, as a restart is none.
    removals
        .unneeded
        .retain(|name, _| groups.is_partial && cluster.node(name).is_some() && !members.contains_key(name));
    removals.under_way.retain(|name, removal| cluster.node(name).is_some_and(|node| node.uid == removal.uid));
    removals
        .failures
        .retain(|name, it| cluster.node(name).is_some() && now.duration_since(it.until) < FAILURE_LIFE);
    let is_gone = |node: &&Arc<Node>| {
        members.get(&node.name).is_some_and(|(_, instance)| instance.terminating)
            || removals.under_way.get(&node.name).is_some_and(|it| it.stage == Stage::Accepted)
    };
    let floors =
        Floors::new(&scene, cluster.nodes().filter(|node| !is_gone(node)).collect::<Vec<_>>().into_iter());
    let review = Review { removals, ..Review::default() };
    let mut reviewer = Reviewer { scene: &scene, groups, growth, members, floors, review };
    reviewer.continue_removals();
    let candidates = reviewer.candidates();
    if !candidates.is_empty() || reviewer.review.removals.is_busy() {
        reviewer.find_unneeded(candidates);
    }
    reviewer.list_writes();
    reviewer.review
}

impl<'a> Reviewer<'a> {
    fn continue_removals(&mut self) {
        let (scene, mut under_way) = (self.scene, Vec::from_iter(self.review.removals.under_way.clone()));
        // If a minimum has been raised, the latest are the ones that are undone.
        under_way.sort_by_key(|(_, removal)| removal.began);
        for (name, mut removal) in under_way {
            let Some(node) = scene.cluster.node(&name) else { continue };
            let (member, group, stage) =
                (self.members.get(&name).copied(), self.groups.get(&removal.group), removal.stage);
            let mut others = self.review.removals.under_way.values();
            let is_queued = others.any(|it| it.stage == Stage::Asked && it.group == removal.group);
            let subject = Subject { node, member, group, growth: self.growth, is_queued };
            match subject.advance(scene, &mut removal, &self.floors) {
                Ok(step) => {
                    if (stage, removal.stage) == (Stage::Draining, Stage::Emptied) {
                        self.review.last_pods.extend(progress::last_pods(scene, node, &removal));
                    }
                    group
                        .filter(|_| removal.stage < Stage::Accepted)
                        .inspect(|group| self.floors.take(node, group));
                    self.review.removals.under_way.insert(name, removal);
                    self.decide(node, NodeDecision::Goes(step));
                }
                Err(Ending::Undone(cause)) => self.undo(node, KeepReason::Undone(cause)),
                Err(Ending::Failed(cause)) => {
                    self.review.removals.fail(&name, cause, scene.now);
                    self.undo(node, KeepReason::Failed(self.review.removals.failures[&name].clone()));
                }
            }
        }
    }

    /// In the order in which they go: the empty first, and then those whose time is already running.
    fn candidates(&mut self) -> Vec<Candidate<'a>> {
        let (cluster, mut candidates) = (self.scene.cluster, Vec::new());
        for node in cluster.nodes() {
            if !self.review.verdicts.contains_key(&node.name) {
                match self.candidate(node) {
                    Ok(candidate) => candidates.push(candidate),
                    Err(need) => self.decide(node, NodeDecision::Stays(need)),
                }
            }
        }
        candidates.sort_by_key(|it| {
            let since =
                cluster.state().removals.unneeded.get(&it.node.name).copied().unwrap_or(Timestamp::MAX);
            (!it.pods.is_empty(), it.node.ready, since, it.utilization.ratio.to_bits())
        });
        candidates
    }

    fn candidate(&self, node: &'a Arc<Node>) -> Result<Candidate<'a>, KeepReason> {
        if !self.scene.settings.nodes.scale_down.enabled {
            return Err(KeepReason::Disabled);
        }
        let member = *self
            .members
            .get(&node.name)
            .ok_or(KeepReason::NoGroup { is_partial: self.groups.is_partial })?;
        if self.is_leaving_otherwise(node) {
            return Err(KeepReason::LeavingOtherwise);
        } else if self.growth.starting.contains(&node.name) {
            return Err(KeepReason::Starting);
        }
        let candidate = Candidate::new(self.scene, node, member)?;
        self.floors.check(node, member.0)?;
        let failure = self.review.removals.failures.get(&node.name).filter(|it| self.scene.now < it.until);
        failure.map_or(Ok(candidate), |failure| Err(KeepReason::Failed(failure.clone())))
    }

    fn find_unneeded(&mut self, candidates: Vec<Candidate<'a>>) {
        let scene = self.scene;
        let is_leaving = |node: &&Arc<Node>| {
            self.review.removals.under_way.contains_key(&node.name) || self.is_leaving_otherwise(node)
        };
        let decided = scene.cluster.nodes().filter(|node| self.review.verdicts.contains_key(&node.name));
        let (leaving, mut open): (Vec<_>, Vec<_>) = decided.partition(is_leaving);
        // Pods go to the nodes that stay anyway, and then to the candidates that would go last.
        open.extend(candidates.iter().rev().map(|it| it.node));
        let mut room = Room::new(scene, &open, &leaving);
        for node in leaving {
            // By its stage before this pass, which is what scale-up has counted on.
            let was_recallable = scene
                .cluster
                .state()
                .removals
                .under_way
                .get(&node.name)
                .is_some_and(|it| it.stage < Stage::Asked);
            if was_recallable
                && self.review.removals.under_way.get(&node.name).is_some_and(|it| it.stage < Stage::Accepted)
            {
                match room.take_back(node) {
                    Some(need) => self.undo(node, KeepReason::Undone(need.to_string())),
                    // If they have no place now, the drain finds that out and says so.
                    None => drop(room.vacate(node, &scene.pods_to_move(node))),
                }
            }
        }
        let mut gate = scene.gate();
        for candidate in candidates {
            let fate = self.judge(&candidate, &mut gate, &mut room).unwrap_or_else(NodeDecision::Stays);
            self.decide(candidate.node, fate);
        }
    }

    fn judge(
        &mut self,
        candidate: &Candidate,
        gate: &mut Gate,
        room: &mut Room,
    ) -> Result<NodeDecision, KeepReason> {
        let (Candidate { node, member: (group, _), pods, utilization }, Scene { cluster, now, .. }) =
            (candidate, self.scene);
        if self.review.removals.unneeded.len() >= MOST_UNNEEDED {
            return Err(KeepReason::Unreviewed);
        }
        let mut turn = None;
        for pod in pods {
            match blocker::check(self.scene, gate, pod) {
                Ok(()) => {}
                Err(blocker) if blocker.is_passing() => {
                    turn = turn.or(Some(Delay::Pod(pod.key.clone(), blocker)))
                }
                Err(blocker) => return Err(KeepReason::Pod(pod.key.clone(), blocker.into())),
            }
        }
        self.floors.check(node, group)?;
        room.claim_on(node).map_or(Ok(()), Err)?;
        room.vacate(node, pods)?;
        self.floors.take(node, group);

        let earlier = cluster.state().removals.unneeded.get(&node.name).copied();
        let since =
            earlier.filter(|since| node.created.is_none_or(|created| created <= *since)).unwrap_or(*now);
        let removals = &mut self.review.removals;
        if let Some(delay) = timing::delay(self.scene, (self.growth, removals), candidate, (since, turn)) {
            removals.unneeded.insert(node.name.clone(), since);
            return Ok(NodeDecision::Waits(delay));
        }
        let cause = match pods.len() {
            0 if node.ready => RemovalCause::Empty,
            _ if node.ready => RemovalCause::Underutilized,
            _ => RemovalCause::Unready,
        };
        let (uid, group, pods) = (node.uid.clone(), group.id.clone(), pods.len());
        let removal =
            Removal { uid, group, cause, began: *now, stage: Stage::Draining, progressed: *now, pods };
        removals.under_way.insert(node.name.clone(), removal);
        Ok(NodeDecision::Goes(Step::Begins { cause, pods, utilization: utilization.clone() }))
    }

    fn list_writes(&mut self) {
        let Review { verdicts, marks, deletions, .. } = &mut self.review;
        let mut soft_changes = 0;
        for NodeVerdict { node, fate, .. } in verdicts.values() {
            let member = self.members.get(&node.name);
            let wanted = match fate {
                NodeDecision::Goes(_) => Some(Mark::Leaving),
                NodeDecision::Waits(_) if self.growth.stand_by.is_none() => Some(Mark::Candidate),
                _ if member.is_some_and(|(_, instance)| instance.terminating) => node.mark(),
                _ => None,
            };
            let is_soft = ![wanted, node.mark()].contains(&Some(Mark::Leaving));
            let has_lost_its_taint = wanted == Some(Mark::Leaving) && node.doomed_at().is_none();
            if (wanted != node.mark() || has_lost_its_taint) && (!is_soft || soft_changes < MOST_SOFT_CHANGES)
            {
                soft_changes += usize::from(is_soft);
                marks.push((node.clone(), wanted));
            }

            if let Some((group, instance)) = member.filter(|_| *fate == NodeDecision::Goes(Step::Asked)) {
                let (to, instance) = (group.target.saturating_sub(1), instance.id.clone());
                deletions.insert(group.id.clone(), Deletion { to, instance, node: node.clone() });
            }
        }
    }

    fn is_leaving_otherwise(&self, node: &Node) -> bool {
        self.members.get(&node.name).is_some_and(|(_, instance)| instance.terminating)
            || (node.doomed_at().is_some() && node.mark() != Some(Mark::Leaving))
    }

    fn undo(&mut self, node: &Arc<Node>, need: KeepReason) {
        self.review.removals.under_way.remove(&node.name);
        self.review.last_pods.retain(|pod| pod.node.as_ref() != Some(&node.name));
        self.review.undone.push((node.clone(), need.clone()));
        self.decide(node, NodeDecision::Stays(need));
    }

    fn decide(&mut self, node: &Arc<Node>, fate: NodeDecision) {
        let group = self.members.get(&node.name).map(|(group, _)| group.id.clone());
        self.review.verdicts.insert(node.name.clone(), NodeVerdict { node: node.clone(), group, fate });
    }
}

/// Their times must fit the state ConfigMap.
const MOST_UNNEEDED: usize = 500;
const MOST_SOFT_CHANGES: usize = 10;
const FAILURE_LIFE: SignedDuration = SignedDuration::from_hours(24);
