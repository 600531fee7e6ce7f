//! Which pods to resize or evict so that they get a better size, and why the rest stay.
//!
//! `choice` looks at one pod: whether it has a [`Motive`], and by which [`Means`] it can change.
//! `turns` then takes the pods in order. Each needs leave from the gate and a node for its replacement, or
//! else gets a [`Hold`]. `lessons` and `suspicions` learn from what earlier changes did.

pub(super) mod action;
mod advice;
mod boost;
pub(super) mod choice;
mod give_back;
mod hold;
mod in_place;
mod keep;
mod last;
pub(super) mod lessons;
mod limit_motive;
mod motive;
mod not_in_place;
mod refusals;
mod suspicions;
#[cfg(test)]
mod tests;
mod turns;
mod wake_ups;

use std::{
    cell::{LazyCell, OnceCell, RefCell},
    collections::BTreeSet,
    sync::Arc,
};

use foldhash::HashMap;

use self::last::Last;
pub(super) use self::turns::Turns;
pub use self::{
    action::{Action, Means, Motive, Patch},
    hold::Hold,
    wake_ups::WAKE_UP_ANNOTATION,
};
use super::{Context, Scope};
pub use crate::gate::Standing;
use crate::{
    api::Vpa,
    cluster::Kind,
    gate::Blocked,
    model::{Amounts, Name, Pod},
};

pub struct Verdict {
    pub pod: Arc<Pod>,
    pub vpa: Arc<Vpa>,
    /// Boxed, since there is one of these for every pod and few have an action.
    pub decision: Result<Box<Action>, Hold>,
    /// What will be done when its turn comes.
    pub postponed: Option<Box<Action>>,
}

/// Taking turns needs the projection, which a step with nothing to do should not pay for.
pub(super) type LazyTurns<'a, 'b> = LazyCell<Turns<'a>, &'b dyn Fn() -> Turns<'a>>;

/// Answers that hold for a whole step.
#[derive(Default)]
pub(super) struct Memos {
    assessed: Last<motive::Question, Result<Action, Hold>>,
    recorded: in_place::Recorded,
    give_backs: OnceCell<give_back::GiveBacks>,
    /// By node, as the step found it.
    free: RefCell<HashMap<Name, Amounts>>,
}

/// A verdict on each live pod in the scope that is not `drained`, with the actions in the order to take them.
pub(super) fn plan(
    context: &Context,
    turns: &mut LazyTurns,
    scope: Scope,
    drained: &[Arc<Pod>],
) -> Vec<Verdict> {
    let (cluster, mut verdicts) = (context.cluster, Vec::new());
    match scope {
        Scope::AllPods => {
            verdicts.reserve(cluster.count(Kind::Pod));
            for vpa in cluster.vpas() {
                verdicts.extend(cluster.pods_under(vpa).map(|pod| judge(context, vpa, pod)));
            }
        }
        Scope::Rescues(_) if context.settings.dry_run => {}
        Scope::Rescues(vpas) => {
            for vpa in vpas.iter().filter_map(|key| cluster.vpa(key)) {
                let crashing = cluster.pods_under(vpa).filter(|pod| !pod.ready && !pod.restarts.is_empty());
                verdicts.extend(crashing.map(|pod| judge(context, vpa, pod)));
            }
            verdicts.retain(|verdict| verdict.decision.as_ref().ok().is_none_or(|action| action.is_rescue()));
        }
    }
    let drained: BTreeSet<_> = drained.iter().map(|pod| &pod.key).collect();
    verdicts.retain(|verdict| !drained.contains(&verdict.pod.key));
    take_turns(context, turns, verdicts)
}

fn judge(context: &Context, vpa: &Arc<Vpa>, pod: &Arc<Pod>) -> Verdict {
    let decision = choice::choose(context, vpa, pod)
        .and_then(|action| context.check_controls(vpa, pod, &action).map(|()| Box::new(action)));
    Verdict { pod: pod.clone(), vpa: vpa.clone(), decision, postponed: None }
}

/// Puts the actions in order, and holds back those for which there is no budget, quota or room.
fn take_turns(context: &Context, turns: &mut LazyTurns, mut verdicts: Vec<Verdict>) -> Vec<Verdict> {
    let cluster = context.cluster;
    // A pod that the API server has refused must not stand in its siblings' way.
    let was_refused = |Verdict { pod, vpa, .. }: &Verdict| {
        let mut pauses = cluster.updates().vpas.get(&vpa.key).into_iter().flat_map(|it| it.pauses.values());
        pauses.any(|pause| pause.pod.as_ref() == Some(&pod.key.name))
    };
    verdicts.sort_by_cached_key(|it| {
        it.decision.as_ref().ok().map(|action| Box::new((was_refused(it), action.turn())))
    });

    for Verdict { pod, vpa, decision, postponed } in &mut verdicts {
        if let Ok(action) = decision
            && let Err(hold) = turns.take(vpa, pod, action)
        {
            let is_waiting = hold.standing() == Standing::Waiting;
            let hold = match hold {
                Hold::Gate(Blocked::TooFewReplicas { .. })
                    if vpa.has_missed(pod) && !context.settings.dry_run =>
                {
                    Hold::Lasting(Box::new(hold), Motive::Unsized.to_string())
                }
                hold => hold,
            };
            *postponed = std::mem::replace(decision, Err(hold)).ok().filter(|_| is_waiting);
        }
    }
    verdicts
}
