//! Takes a running pod back to its written size. That is done in place in every update mode, and by eviction only if
//! a resize cannot do it, and the mode evicts or the pod is down under a lowered limit.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Action, PlanContext, SkipReason, UpdateMethod, UpdateReason, choice,
    in_place::{self, NoResize},
    keep,
    not_in_place::NotInPlace,
    refusals::Refusals,
};
use crate::{
    api::Vpa,
    cluster::{Originals, SwitchedOn},
    model::{Field, Phase, Pod, PodSpec},
    sizing::{self, Untouched},
};

pub fn choose(context: &PlanContext, vpa: &Vpa, pod: &Pod, by: SwitchedOn) -> Result<Action, SkipReason> {
    let originals = Originals::of(context.cluster, pod);
    let written = Arc::new(originals.restore(&pod.spec));
    let changes = sizing::changes(pod.applied(), &written);
    let is_asked_for = sizing::changes(&pod.spec, &written).is_empty();
    if originals == Originals::default() || (changes.is_empty() && is_asked_for) {
        return Err(SkipReason::Untouched(Untouched::Restored(by)));
    }
    let unfinished =
        pod.resize.as_deref().filter(|resize| !choice::is_resize_stuck(context, vpa, pod, resize));
    if let Some(resize) = unfinished.filter(|_| is_asked_for) {
        return Err(SkipReason::Resizing(resize.state));
    }
    let deciding_change = changes.first().cloned();
    let eviction =
        Action::eviction(UpdateReason::Restore { by: by.clone(), is_down: false }, changes, deciding_change);
    let resize =
        resize(context, vpa, pod, &written, &eviction).and_then(|action| {
            match choice::needs_a_surge(context, vpa, pod, &action) {
                true => Err(NotInPlace::RestartsOnlyPod.into()),
                false => Ok(action),
            }
        });
    match resize {
        Ok(action) => Ok(action),
        Err(NoResize::SkipReason(skip_reason)) => Err(skip_reason),
        Err(NoResize::Impossible(cause)) => {
            let is_down =
                in_place::container_needing_a_new_pod(context, pod, &cause).is_some_and(|container| {
                    let mut limits = eviction
                        .changes
                        .iter()
                        .filter(|it| (&it.container, it.field) == (container, Field::Limit));
                    limits.any(|limit| limit.from.is_some() && limit.to > limit.from)
                });
            if let Some(resize) = unfinished {
                return Err(SkipReason::Resizing(resize.state));
            } else if !vpa.mode().evicts() && !is_down {
                return Err(SkipReason::NotRestored(cause));
            }
            keep::check_replacement(context, pod, &written)?;
            let update_reason = UpdateReason::Restore { by, is_down };
            Ok(Action { update_reason, method: UpdateMethod::Evict(Some(cause)), ..eviction })
        }
    }
}

/// Restores as much as a resize safely can. Fails with what is in the way, once nothing else is left.
fn resize(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    written: &Arc<PodSpec>,
    whole: &Action,
) -> Result<Action, NoResize> {
    if pod.phase == Phase::Pending {
        return Err(SkipReason::Starting.into());
    }
    let mut next = written.clone();
    keep::values(pod, &mut next, |change| change.to.is_none());
    let refusals = Refusals::recorded(pod, context.now).with_latest(pod, context.now);
    let removal = whole.changes.iter().find(|change| change.to.is_none());
    let obstacle = keep::memory_limits(context, pod, &mut next, &refusals)?
        .or_else(|| Some(NotInPlace::Removal(Box::new(removal?.clone())).into()));
    if sizing::changes(&pod.spec, &next).is_empty() {
        let stuck = pod
            .resize
            .as_deref()
            .map(|resize| NotInPlace::Blocked(resize.state, resize.message.clone()).into());
        return Err(obstacle.or(stuck).unwrap_or(SkipReason::RightSize.into()));
    }
    in_place::check_containers_run(context, vpa, pod, &next, whole)?;
    let action = in_place::action(context, pod, next.clone(), whole.update_reason.clone(), |patch| {
        (patch.must_fit, patch.caps) = (true, Some(Vec::new()));
        patch.record(pod, Refusals::ANNOTATION, refusals.to_json());
    })?;
    match in_place::has_room(context, pod, &next) {
        true => Ok(action),
        false => Err(NotInPlace::NoRoom(pod.node.clone().unwrap_or_default()).into()),
    }
}

/// The pods that are to be restored although their VPA has been deleted, each with a placeholder for that VPA.
pub fn pods_without_a_vpa<'a>(context: &PlanContext<'a>) -> Vec<(Arc<Vpa>, &'a Arc<Pod>)> {
    let (cluster, mut stand_ins) = (context.cluster, BTreeMap::new());
    let pods = context.restores_any_workload().then(|| cluster.pods()).into_iter().flatten();
    let sized = pods.filter(|pod| pod.is_live() && pod.annotations.get(Originals::ANNOTATION).is_some());
    let with_stand_ins = sized.filter(|pod| cluster.vpa_for(pod).is_none()).filter_map(|pod| {
        let workload = cluster.replicating_controller(pod)?;
        let vpa = stand_ins.entry(workload).or_insert_with(|| Arc::new(Vpa::stand_in(workload)));
        context.restored_by(vpa, pod).map(|_| (vpa.clone(), pod))
    });
    with_stand_ins.collect()
}
