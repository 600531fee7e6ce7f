//! Decides which pods to resize or evict so that they get a better size, and why the other pods are skipped.
//!
//! `choice` looks at one pod: whether it has an [`UpdateReason`], and by which [`UpdateMethod`] it can change.
//! `approvals` then takes the pods in order. Each needs the gate's permission and room on a node, or else gets a
//! [`SkipReason`]. `lessons` and `suspicions` learn from the outcomes of earlier changes.

pub(super) mod action;
mod advice;
mod approvals;
mod boost;
pub(super) mod choice;
mod give_back;
mod in_place;
mod keep;
mod last_result;
pub(super) mod lessons;
mod limit_change;
mod not_in_place;
mod refusals;
mod skip_reason;
mod suspicions;
#[cfg(test)]
mod tests;
mod update_reason;
mod wake_ups;

use std::{
    cell::{LazyCell, OnceCell, RefCell},
    collections::BTreeSet,
    sync::Arc,
};

use foldhash::HashMap;

pub(super) use self::approvals::Approvals;
use self::last_result::LastResult;
pub use self::{
    action::{Action, Patch, UpdateMethod, UpdateReason},
    skip_reason::SkipReason,
    wake_ups::WAKE_UP_ANNOTATION,
};
use super::{PlanContext, PodScope};
pub use crate::gate::Severity;
use crate::{
    api::Vpa,
    cluster::Kind,
    gate::Blocked,
    model::{Amounts, Name, Pod},
};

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
    drained: &[Arc<Pod>],
) -> Vec<PodVerdict> {
    let (cluster, mut verdicts) = (context.cluster, Vec::new());
    match scope {
        PodScope::AllPods => {
            verdicts.reserve(cluster.count(Kind::Pod));
            for vpa in cluster.vpas() {
                verdicts.extend(cluster.pods_under(vpa).map(|pod| decide(context, vpa, pod)));
            }
        }
        PodScope::CrashingPods(_) if context.settings.dry_run => {}
        PodScope::CrashingPods(vpas) => {
            for vpa in vpas.iter().filter_map(|key| cluster.vpa(key)) {
                let crashing = cluster.pods_under(vpa).filter(|pod| !pod.ready && !pod.restarts.is_empty());
                verdicts.extend(crashing.map(|pod| decide(context, vpa, pod)));
            }
            verdicts.retain(|verdict| verdict.decision.as_ref().ok().is_none_or(|action| action.is_rescue()));
        }
    }
    let drained: BTreeSet<_> = drained.iter().map(|pod| &pod.key).collect();
    verdicts.retain(|verdict| !drained.contains(&verdict.pod.key));
    schedule_actions(context, approvals, verdicts)
}

fn decide(context: &PlanContext, vpa: &Arc<Vpa>, pod: &Arc<Pod>) -> PodVerdict {
    let decision = choice::choose(context, vpa, pod)
        .and_then(|action| context.check_controls(vpa, pod, &action).map(|()| Box::new(action)));
    PodVerdict { pod: pod.clone(), vpa: vpa.clone(), decision, postponed: None }
}

/// Puts the actions in order, and holds back those for which there is no budget, quota or room.
fn schedule_actions(
    context: &PlanContext,
    approvals: &mut LazyApprovals,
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
        if let Ok(action) = decision
            && let Err(skip_reason) = approvals.approve(vpa, pod, action)
        {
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
