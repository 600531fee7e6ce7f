//! Decides which pods to resize or evict so that they get a better size, and why the other pods are skipped.
//!
//! `choice` looks at one pod: whether it has an [`UpdateReason`], and by which [`UpdateMethod`] it can change.
//! `approvals` then takes the pods in order. Each needs the gate's permission and room on a node, or else gets a
//! [`SkipReason`]. `canaries` lets a shrink go to one pod first. `lessons` and `suspicions` learn from the outcomes of earlier changes.

pub(super) mod action;
mod advice;
mod approvals;
mod boost;
pub(super) mod canaries;
pub(super) mod choice;
mod give_back;
mod handover;
mod in_place;
mod keep;
mod last_result;
pub(super) mod lessons;
mod limit_change;
mod not_in_place;
mod refusals;
mod restore;
mod skip_reason;
mod suspicions;
#[cfg(test)]
mod tests;
mod throttling;
mod update_reason;
mod wake_ups;

use std::{
    cell::{LazyCell, OnceCell, RefCell},
    collections::BTreeSet,
    sync::Arc,
};

use foldhash::HashMap;

pub(super) use self::approvals::Approvals;
pub use self::{
    action::{Action, Patch, UpdateMethod, UpdateReason},
    skip_reason::SkipReason,
    wake_ups::WAKE_UP_ANNOTATION,
};
use self::{canaries::Canaries, choice::Direction, last_result::LastResult};
use super::{PlanContext, PodScope, scale_down::DrainedPod, shrinks};
pub use crate::gate::Severity;
use crate::{
    api::Vpa,
    cluster::Kind,
    gate::Blocked,
    model::{Amounts, Name, Pod},
};

#[derive(Clone)]
pub struct PodVerdict {
    pub pod: Arc<Pod>,
    pub vpa: Arc<Vpa>,
    /// The action is boxed, because there is a verdict for every pod and few pods have an action.
    pub decision: Result<Box<Action>, SkipReason>,
    /// The action that will be taken once the pod's wait is over.
    pub postponed: Option<Box<Action>>,
}

/// [`Approvals`] builds a projection of the cluster, which a pass with no actions should not pay for.
pub(super) type LazyApprovals<'a, 'b> = LazyCell<Approvals<'a>, &'b dyn Fn() -> Approvals<'a>>;

/// Results that stay valid for a whole pass.
#[derive(Default)]
pub(super) struct PassCaches {
    last_assessment: LastResult<update_reason::AssessmentKey, Result<Action, SkipReason>>,
    last_patch: in_place::LastPatch,
    give_backs: OnceCell<give_back::GiveBacks>,
    /// By node, the free resources at the start of the pass.
    free_by_node: RefCell<HashMap<Name, Amounts>>,
}

/// Returns a verdict on each live pod that is in the scope and not in `drained`. Actions are in the order to take them.
pub(super) fn plan(
    context: &PlanContext,
    approvals: &mut LazyApprovals,
    scope: PodScope,
    drained: &[DrainedPod],
    save_failure: Option<&Name>,
) -> Vec<PodVerdict> {
    let (cluster, mut verdicts) = (context.cluster, Vec::new());
    match scope {
        PodScope::AllPods => {
            verdicts.reserve(cluster.count(Kind::Pod));
            for vpa in cluster.vpas() {
                verdicts.extend(cluster.pods_under(vpa).map(|pod| decide(context, vpa, pod)));
            }
            verdicts.extend(
                restore::pods_without_a_vpa(context).iter().map(|(vpa, pod)| decide(context, vpa, pod)),
            );
        }
        PodScope::CrashingPods(_) if context.settings.dry_run => {}
        PodScope::CrashingPods(vpas) => {
            for vpa in vpas.iter().filter_map(|key| cluster.vpa(key)) {
                let crashing = cluster.pods_under(vpa).filter(|pod| !pod.ready && !pod.restarts.is_empty());
                verdicts.extend(crashing.map(|pod| decide(context, vpa, pod)));
            }
            verdicts.retain(|verdict| verdict.decision.as_ref().ok().is_none_or(|action| action.is_rescue()));
            add_urgent_shrink_work(context, &mut verdicts);
        }
    }
    let drained: BTreeSet<_> = drained.iter().map(|drained| &drained.pod.key).collect();
    verdicts.retain(|verdict| !drained.contains(&verdict.pod.key));
    schedule_actions(context, approvals, Canaries::new(context, save_failure), verdicts)
}

/// Adds the canaries that have been chosen, and the pods whose shrink has just been put back. Neither waits for the
/// next pass over all pods.
fn add_urgent_shrink_work(context: &PlanContext, verdicts: &mut Vec<PodVerdict>) {
    let cluster = context.cluster;
    let records =
        cluster.updates().vpas.iter().filter(|(_, record)| shrinks::has_urgent_pods(record, context.now));
    for (vpa, record) in records.filter_map(|(key, record)| Some((cluster.vpa(key)?, record))) {
        for pod in cluster.pods_under(vpa) {
            let is_canary =
                record.shrink.as_ref().is_some_and(|operation| operation.target.is_about_to_change(pod));
            if (is_canary || record.put_back.is_some())
                && verdicts.iter().all(|verdict| verdict.pod.key != pod.key)
            {
                let verdict = decide(context, vpa, pod);
                let is_put_back = verdict
                    .decision
                    .as_ref()
                    .is_ok_and(|it| matches!(it.update_reason, UpdateReason::PutBack(_)));
                verdicts.extend((is_canary || is_put_back).then_some(verdict));
            }
        }
    }
}

fn decide(context: &PlanContext, vpa: &Arc<Vpa>, pod: &Arc<Pod>) -> PodVerdict {
    let decision = allowed_action(context, vpa, pod, Direction::Any);
    PodVerdict { pod: pod.clone(), vpa: vpa.clone(), decision, postponed: None }
}

fn allowed_action(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    direction: Direction,
) -> Result<Box<Action>, SkipReason> {
    let action = choice::choose(context, vpa, pod, direction)?;
    context.check_controls(vpa, pod, &action).map(|()| Box::new(action))
}

/// Puts the actions in order, and holds back those for which there is no budget, quota or room.
fn schedule_actions(
    context: &PlanContext,
    approvals: &mut LazyApprovals,
    mut canaries: Canaries,
    mut verdicts: Vec<PodVerdict>,
) -> Vec<PodVerdict> {
    let cluster = context.cluster;
    // A pod whose update the API server has refused goes last, so that it does not block its siblings.
    let was_refused = |PodVerdict { pod, vpa, .. }: &PodVerdict| {
        let mut pauses =
            cluster.updates().vpas.get(&vpa.key).into_iter().flat_map(|record| record.pauses.values());
        pauses.any(|pause| pause.pod.as_ref() == Some(&pod.key.name))
    };
    verdicts.sort_by_cached_key(|verdict| {
        verdict.decision.as_ref().ok().map(|action| Box::new((was_refused(verdict), action.priority())))
    });

    for PodVerdict { pod, vpa, decision, postponed } in &mut verdicts {
        let Ok(action) = decision else { continue };
        let allowed = match canaries.check(vpa, pod, action) {
            Ok(is_canary) => {
                action.is_canary = is_canary;
                Ok(())
            }
            Err(held) => match allowed_action(context, vpa, pod, Direction::GrowthOnly) {
                Ok(growth) => {
                    *action = growth;
                    Ok(())
                }
                Err(_) => Err(held),
            },
        };
        let outcome = allowed.and_then(|()| approvals.approve(vpa, pod, action));
        if outcome.is_ok() && action.is_canary {
            canaries.choose(vpa, pod);
        }
        if let Err(skip_reason) = outcome {
            let is_waiting = skip_reason.severity() == Severity::Waiting;
            let skip_reason = match skip_reason {
                SkipReason::Gate(Blocked::TooFewReplicas { .. })
                    if vpa.missed_at_admission(pod) && !context.settings.dry_run =>
                {
                    SkipReason::Lasting(Box::new(skip_reason), UpdateReason::Unsized.to_string())
                }
                skip_reason => skip_reason,
            };
            *postponed = std::mem::replace(decision, Err(skip_reason)).ok().filter(|_| is_waiting);
        }
    }
    verdicts
}
