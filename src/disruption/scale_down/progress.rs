//! Takes a removal that is under way to its next stage, or ends it.

use std::sync::Arc;

use jiff::SignedDuration;

use super::{
    candidates::{DISABLED, Floors, Membership},
    fate::Step,
};
use crate::{
    disruption::{Scene, controls},
    model::{Node, NodeGroup, Pod, Removal, RemovalCause, Stage, rough_duration},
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
}

impl Subject<'_> {
    pub fn advance(&self, scene: &Scene, removal: &mut Removal, floors: &Floors) -> Result<Step, Ending> {
        let is_going = self.group.is_some() && self.member.is_none_or(|(_, instance)| instance.terminating);
        if is_going {
            removal.stage = Stage::Accepted;
            return Ok(Step::Accepted);
        } else if removal.stage >= Stage::Asked {
            return self.await_provider(scene, removal);
        }
        let group = self.still_wanted(scene, removal, floors).map_err(Ending::Undone)?;
        let pods = scene.pods_to_move(self.node).len();
        let mut residents = scene.cluster.pods_on(&self.node.name);
        let is_stopping = residents.any(|pod| pod.is_terminating() && scene.has_to_move(pod));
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
            Ok(Step::Emptied(format!("it has the annotation {key}")))
        } else if (is_just_emptied && !last_pods(scene, self.node, removal).is_empty())
            || (waited < LAST_PODS_PATIENCE && residents.any(|pod| pod.is_about_to_go(scene.now)))
        {
            Ok(Step::Emptied("its last pods are stopping".into()))
        } else if let Some(state) = unsettled(group) {
            let words = format!("group {} {state}", group.id);
            if waited < TURN_PATIENCE { Ok(Step::Emptied(words)) } else { Err(Ending::Failed(words)) }
        } else {
            (removal.stage, removal.progressed) = (Stage::Asked, scene.now);
            Ok(Step::Asked)
        }
    }

    fn still_wanted(&self, scene: &Scene, removal: &Removal, floors: &Floors) -> Result<&NodeGroup, String> {
        let Scene { settings, facts, .. } = scene;
        let causes = [
            (removal.began < facts.leading_since, "a restart or a change of leader interrupted it".into()),
            (settings.dry_run, "dryRun was turned on".into()),
            (!settings.nodes.scale_down.enabled, "nodes.scaleDown was turned off".into()),
            (
                controls::is_set(&self.node.annotations, DISABLED),
                format!("it was given the annotation {DISABLED}"),
            ),
        ];
        causes.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, cause)| Err(cause))?;
        let group = self.group.ok_or_else(|| format!("group {} can no longer be scaled", removal.group))?;
        floors.check(self.node, group).map(|()| group).map_err(|need| need.to_string())
    }

    fn await_pods(&self, scene: &Scene, removal: &Removal) -> Result<Step, Ending> {
        let rules = &scene.settings.nodes.scale_down;
        let wait = scene.cluster.updates().drains.get(&self.node.name).filter(|_| removal.pods > 0).cloned();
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

    /// A group with more machines than its target is about to lose one, and this one is marked.
    fn await_provider(&self, scene: &Scene, removal: &Removal) -> Result<Step, Ending> {
        let (patience, has_surplus) =
            self.group.map_or((TURN_PATIENCE, false), |it| (PROVIDER_PATIENCE, has_surplus(it)));
        if has_surplus || scene.now.duration_since(removal.progressed) < patience {
            Ok(if removal.stage == Stage::Asked { Step::Asked } else { Step::Accepted })
        } else {
            Err(Ending::Failed(format!(
                "its provider had not begun to remove it after {}",
                rough_duration(patience)
            )))
        }
    }
}

/// What keeps a group from losing exactly the machines that it is told to.
pub fn unsettled(group: &NodeGroup) -> Option<String> {
    group.unsettled.clone().or_else(|| has_surplus(group).then(|| "has more machines than its target".into()))
}

fn has_surplus(group: &NodeGroup) -> bool {
    group.present().count() > group.target as usize
}

/// The pods that end with the node, and are first asked to stop. No refusal keeps the node.
pub fn last_pods(scene: &Scene, node: &Node, removal: &Removal) -> Vec<Arc<Pod>> {
    let is_asked = |pod: &&Arc<Pod>| match pod.annotations.get(EVICT_DAEMON) {
        _ if !pod.is_live() || pod.is_mirror() || pod.node.is_none() => false,
        _ if !pod.is_per_node() => true,
        Some(wish) => wish == "true",
        None => removal.cause == RemovalCause::Underutilized,
    };
    scene.cluster.pods_on(&node.name).filter(is_asked).cloned().collect()
}

const DELAY_DELETION: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/";
const EVICT_DAEMON: &str = "cluster-autoscaler.kubernetes.io/enable-ds-eviction";
const LAST_PODS_PATIENCE: SignedDuration = SignedDuration::from_mins(1);
const PROVIDER_PATIENCE: SignedDuration = SignedDuration::from_mins(5);
/// For what passes by itself, such as a sibling's start.
const TURN_PATIENCE: SignedDuration = SignedDuration::from_mins(15);
