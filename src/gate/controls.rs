//! What forbids an action whatever becomes of other pods: the operators' wishes, and past mishaps.

use super::{Action, Hold, Means, Motive, Scene, marks::NoEvictionMark};
use crate::{
    api::{ChangeRequirement, Vpa},
    cluster::Cluster,
    model::{Annotations, Field, Mishap, OwnerKind, Pod},
};

pub const PROTECTED: &str = "plimsoll.dev/protected";

pub fn check(scene: &Scene, vpa: &Vpa, pod: &Pod, action: &Action) -> Result<(), Hold> {
    let cluster = scene.cluster;
    // Admission goes on boosting, so taking the boost back must go on too.
    if action.motive != Motive::BoostOver || action.disrupts() {
        check_annotations(cluster, Some(vpa), pod)?;
    }
    if action.disrupts() {
        check_disruption(scene, vpa, pod, action)?;
    }
    let unless_paused = |mishap| match cluster.updates().pause(&vpa.key, mishap) {
        Some(pause) => Err(Hold::BackedOff(mishap, pause.clone())),
        None => Ok(()),
    };
    if let Means::Evict(_) = action.means {
        unless_paused(Mishap::CameBackUnchanged)?;
        unless_paused(Mishap::EvictionRefused)?;
        return scene.facts.webhook.clone().map_err(Hold::WebhookUnreachable);
    }
    let node = pod.node.as_ref().and_then(|name| cluster.node(name));
    match node.filter(|node| node.taints.iter().any(|taint| LEAVING.contains(&&*taint.key))) {
        Some(node) => Err(Hold::NodeLeaving(node.name.clone())),
        None => unless_paused(Mishap::ResizeRefused),
    }
}

pub fn check_annotations(cluster: &Cluster, vpa: Option<&Vpa>, pod: &Pod) -> Result<(), Hold> {
    // Not a ReplicaSet's: it keeps the copy of an annotation that its Deployment has since lost.
    let workload = cluster.replicating_controller(pod).and_then(|owner| cluster.workload(owner));
    if let Some(vpa) = vpa.filter(|vpa| is_set(&vpa.annotations, Vpa::PAUSED)) {
        Err(Hold::Paused(format!("the VPA {}", vpa.key.name)))
    } else if let Some(workload) = workload.filter(|it| is_set(&it.annotations, Vpa::PAUSED)) {
        Err(Hold::Paused(workload.id.to_string()))
    } else if is_set(&pod.annotations, PROTECTED) {
        Err(Hold::Protected)
    } else {
        Ok(())
    }
}

pub fn check_disruption(scene: &Scene, vpa: &Vpa, pod: &Pod, action: &Action) -> Result<(), Hold> {
    let Scene { cluster, settings, now, .. } = scene;
    let is_emergency = action.is_rescue() || matches!(action.motive, Motive::QuickOom { .. });
    let controller = pod.controller.as_ref().and_then(|owner| cluster.workload(owner));
    if !settings.updater.evict_job_pods && cluster.controllers(pod).any(|owner| owner.kind == OwnerKind::Job)
    {
        Err(Hold::Job)
    } else if let Some(mark) = NoEvictionMark::on(pod, *now) {
        Err(Hold::Marked(mark))
    } else if !action.motive.takes_back() && !meets_eviction_requirements(vpa, action) {
        Err(Hold::EvictionRequirements)
    } else if action.patch().is_none() && controller.is_some_and(|it| it.has_outgrown(pod)) {
        Err(Hold::OutdatedRevision)
    } else if let Some(hold) = check_replacement(cluster, vpa, pod).err().filter(|_| action.patch().is_none())
    {
        Err(hold)
    } else if let Some(opens) = settings.updater.closed_until(*now).filter(|_| !is_emergency) {
        Err(Hold::OutsideWindow(Box::new(opens)))
    } else {
        Ok(())
    }
}

/// Fails if the pod's replacement would be refused, or would not come to the webhook.
fn check_replacement(cluster: &Cluster, vpa: &Vpa, pod: &Pod) -> Result<(), Hold> {
    check_not_refused(cluster, vpa, pod).and_then(|()| check_webhook_selects(cluster, pod))
}

pub fn check_not_refused(cluster: &Cluster, vpa: &Vpa, pod: &Pod) -> Result<(), Hold> {
    let suspicion = pod.controller.as_ref().and_then(|owner| cluster.updates().suspicion(&vpa.key, owner));
    suspicion
        .filter(|it| !it.words.is_empty())
        .map_or(Ok(()), |it| Err(Hold::ReplacementRefused(it.words.clone())))
}

pub fn check_webhook_selects(cluster: &Cluster, pod: &Pod) -> Result<(), Hold> {
    let fault = cluster.webhook_skips(pod).or_else(|| cluster.webhook_may_skip(pod));
    fault.map_or(Ok(()), |fault| Err(Hold::WebhookUnreachable(fault.to_string())))
}

/// Whoever writes anything but `false` there means to be careful.
pub fn is_set(annotations: &Annotations, key: &str) -> bool {
    annotations.get(key).is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"))
}

/// One container must meet every requirement, each through any of the resources that it lists.
/// Where the motive is a limit, the limits stand in for the requests.
fn meets_eviction_requirements(vpa: &Vpa, action: &Action) -> bool {
    let field = action.lead.as_ref().map_or(Field::Request, |lead| lead.field);
    let changes: Vec<_> = action.changes.iter().filter(|change| change.field == field).collect();
    changes.chunk_by(|a, b| a.index == b.index).any(|of_one_container| {
        vpa.update_policy.iter().flat_map(|policy| &policy.eviction_requirements).all(|requirement| {
            let wants_growth = requirement.change_requirement == ChangeRequirement::TargetHigherThanRequests;
            of_one_container
                .iter()
                .any(|change| requirement.lists(change.resource) && (change.to > change.from) == wants_growth)
        })
    })
}

/// The taints of cluster-autoscaler and Karpenter on a node that they are draining.
const LEAVING: [&str; 2] = ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"];
