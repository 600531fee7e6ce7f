//! Takes a removal that is under way to its next stage, or ends it.

use std::sync::Arc;

use jiff::SignedDuration;

use super::{
    candidates::{Floors, Membership, protecting_annotation},
    decision::Step,
};
use crate::{
    model::{Node, NodeGroup, Pod, rough_duration},
    plan::{resize::Scene, scale_up},
    state::{DrainWait, Removal, RemovalCause, Stage},
};

pub enum Ending {
    /// Nothing went wrong, but it is no longer wanted.
    Undone(String),
    Failed(String),
}

/// `member` is `None` if no listed group has the node, and `group` if the removal's is not listed.
pub struct Subject<'a> {
    pub node: &'a Node,
    pub member: Option<Membership<'a>>,
    pub group: Option<&'a NodeGroup>,
    pub growth: &'a scale_up::Plan,
    /// The provider is being asked to remove another of the group.
    pub is_queued: bool,
}

impl Subject<'_> {
    pub fn advance(&self, scene: &Scene, removal: &mut Removal, floors: &Floors) -> Result<Step, Ending> {
        if self.member.is_some_and(|(_, instance)| instance.terminating) {
            removal.stage = Stage::Accepted;
            return Ok(Step::Accepted);
        } else if removal.stage >= Stage::Asked {
            return self.await_provider(scene, removal, floors);
        }
        if removal.began < scene.facts.leading_since {
            return Err(Ending::Undone("a restart or a change of leader interrupted it".into()));
        }
        let member = self.still_wanted(scene, removal, floors).map_err(Ending::Undone)?;
        if let Some(pod) = self.intruder(scene) {
            return Err(Ending::Failed(format!("pod {} was put on it in spite of its taint", pod.key)));
        }
        let pods = scene.pods_to_move(self.node).len();
        let is_stopping = self.stopping_pod(scene).is_some();
        if pods > 0 || is_stopping || !scene.is_fenced(self.node) {
            if pods < removal.pods || is_stopping || removal.stage != Stage::Draining {
                removal.progressed = scene.now;
            }
            (removal.stage, removal.pods) = (Stage::Draining, pods);
            return self.await_pods(scene, removal);
        }
        let is_just_emptied = removal.stage == Stage::Draining;
        if is_just_emptied {
            (removal.stage, removal.progressed, removal.pods) = (Stage::Emptied, scene.now, 0);
        }
        let waited = scene.now.duration_since(removal.progressed);
        let delay = self.node.annotations.iter().find(|(key, _)| key.starts_with(DELAY_DELETION));
        let mut residents = scene.cluster.pods_on(&self.node.name);
        if let Some((key, _)) =
            delay.filter(|_| waited < scene.settings.nodes.scale_down.max_deletion_delay.0)
        {
            Ok(Step::Emptied(format!(
                "it has the annotation {key}, which is waited for up to nodes.scaleDown.maxDeletionDelay"
            )))
        } else if (is_just_emptied && !last_pods(scene, self.node, removal).is_empty())
            || (waited < LAST_PODS_PATIENCE && residents.any(|pod| pod.is_about_to_go(scene.now)))
        {
            Ok(Step::Emptied("its last pods are stopping".into()))
        } else if let Some(state) = unsettled(self.growth, member) {
            let words = format!("group {} {state}", removal.group);
            if waited < TURN_PATIENCE { Ok(Step::Emptied(words)) } else { Err(Ending::Failed(words)) }
        } else if self.is_queued {
            Ok(Step::Emptied("its provider is asked for one node at a time".into()))
        } else {
            (removal.stage, removal.progressed) = (Stage::Asked, scene.now);
            Ok(Step::Asked)
        }
    }

    fn still_wanted(
        &self,
        scene: &Scene,
        removal: &Removal,
        floors: &Floors,
    ) -> Result<Membership<'_>, String> {
        if let Some(cause) = scene.cluster.node_stand_by(scene.settings, scene.now) {
            return Err(cause.to_string());
        } else if !scene.settings.nodes.scale_down.enabled {
            return Err("nodes.scaleDown was turned off".into());
        }
        protecting_annotation(self.node)
            .map_or(Ok(()), |key| Err(format!("it was given the annotation {key}")))?;
        let group = self.group.ok_or_else(|| format!("group {} can no longer be scaled", removal.group))?;
        let member = self.member.ok_or_else(|| format!("it has left group {}", removal.group))?;
        floors.check(self.node, group).map(|()| member).map_err(|need| need.to_string())
    }

    fn stopping_pod<'a>(&self, scene: &Scene<'a>) -> Option<&'a Arc<Pod>> {
        scene.cluster.pods_on(&self.node.name).find(|pod| pod.is_terminating() && scene.has_to_move(pod))
    }

    /// Its replacement would come back too, and the drain would never end.
    fn intruder<'a>(&self, scene: &Scene<'a>) -> Option<&'a Arc<Pod>> {
        let slack = scene.settings.nodes.scale_down.delay_after_taint.0.max(SCHEDULER_LAG);
        let fenced = self.node.doomed_at()?.checked_add(slack).ok()?;
        scene
            .cluster
            .pods_on(&self.node.name)
            .find(|pod| pod.created > Some(fenced) && scene.has_to_move(pod))
    }

    fn await_pods(&self, scene: &Scene, removal: &Removal) -> Result<Step, Ending> {
        let rules = &scene.settings.nodes.scale_down;
        let stopping = self.stopping_pod(scene).and_then(|pod| {
            let words = format!("pod {} is stopping, and has until {:.0}", pod.key, pod.deleted?);
            Some(DrainWait { words, is_passing: true })
        });
        let wait = scene
            .cluster
            .updates()
            .drains
            .get(&self.node.name)
            .filter(|_| removal.pods > 0)
            .cloned()
            .or(stopping);
        let patience = match &wait {
            Some(wait) if !wait.is_passing => rules.max_eviction_time.0,
            _ => rules.max_eviction_time.0.max(TURN_PATIENCE),
        };
        if scene.now.duration_since(removal.progressed) < patience + rules.delay_after_taint.0 {
            return Ok(Step::Draining { pods: removal.pods, wait });
        }
        let cause = wait.map(|wait| format!(", as {}", wait.words)).unwrap_or_default();
        Err(Ending::Failed(format!("the drain made no progress for {}{cause}", rough_duration(patience))))
    }

    fn await_provider(&self, scene: &Scene, removal: &Removal, floors: &Floors) -> Result<Step, Ending> {
        let patience = if self.member.is_some() { PROVIDER_PATIENCE } else { TURN_PATIENCE };
        // Its machine has gone, and only the Node is left.
        let is_husk = self.group.is_some() && self.member.is_none() && !self.node.ready;
        if scene.now.duration_since(removal.progressed) < patience || is_husk {
            let may_ask = removal.stage == Stage::Asked
                && self
                    .still_wanted(scene, removal, floors)
                    .is_ok_and(|it| unsettled(self.growth, it).is_none())
                && scene.is_fenced(self.node)
                && scene.pods_to_move(self.node).is_empty();
            Ok(match removal.stage {
                _ if may_ask => Step::Asked,
                Stage::Asked => Step::Unconfirmed,
                _ => Step::Accepted,
            })
        } else if self.member.is_some_and(|(group, _)| has_surplus(group)) {
            Ok(Step::Overdue(patience))
        } else {
            Err(Ending::Failed(format!("its provider had not removed it after {}", rough_duration(patience))))
        }
    }
}

/// What keeps a group from losing exactly this member, as a predicate of the group.
pub fn unsettled(growth: &scale_up::Plan, (group, instance): Membership) -> Option<String> {
    let mut resized =
        growth.scale_ups.iter().map(|it| &it.group).chain(growth.withdrawals.iter().map(|it| &it.group));
    let rival = group.present().filter(|it| it.node != instance.node).find_map(|it| it.goes_first.as_ref());
    let causes = [
        group.unsettled.clone(),
        has_surplus(group).then(|| "has more machines than its target".into()),
        resized.any(|id| *id == group.id).then(|| "is being resized".into()),
        rival.map(|state| format!("could lose the wrong machine, as {state}")),
    ];
    causes.into_iter().flatten().next()
}

fn has_surplus(group: &NodeGroup) -> bool {
    group.present().count() > group.target as usize
}

/// The pods that end with the node, and are first asked to stop. No refusal keeps the node.
pub fn last_pods(scene: &Scene, node: &Node, removal: &Removal) -> Vec<Arc<Pod>> {
    let is_asked = |pod: &&Arc<Pod>| match pod.annotations.get(EVICT_DAEMON) {
        _ if !pod.is_live() || pod.is_mirror() || pod.node.is_none() => false,
        _ if !scene.settings.namespaces.covers(&pod.key.namespace) => false,
        _ if !pod.is_per_node() => true,
        Some(wish) => wish == "true",
        None => removal.cause == RemovalCause::Underutilized,
    };
    scene.cluster.pods_on(&node.name).filter(is_asked).cloned().collect()
}

const DELAY_DELETION: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/";
const EVICT_DAEMON: &str = "cluster-autoscaler.kubernetes.io/enable-ds-eviction";
const SCHEDULER_LAG: SignedDuration = SignedDuration::from_secs(5);
const LAST_PODS_PATIENCE: SignedDuration = SignedDuration::from_mins(1);
const PROVIDER_PATIENCE: SignedDuration = SignedDuration::from_mins(5);
/// For what passes by itself, such as a sibling's start.
const TURN_PATIENCE: SignedDuration = SignedDuration::from_mins(15);
