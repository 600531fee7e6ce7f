//! The rules for new pods. An evicted pod's replacement must be admitted, and must have a node as soon as its
//! predecessor has terminated.

use super::{Referee, Rule};
use crate::{
    model::{Model, Pod, Size, reserved_by_scheduler},
    run::Simulation,
};

pub struct Replacement {
    app: usize,
    /// `None` until the replacement is created.
    name: Option<String>,
    /// A rescued pod's replacement may wait for the quota that the rescued pod still holds.
    is_rescue: bool,
    /// The pods created since the eviction that replace no evicted pod, and that plimsoll therefore could not foresee.
    latecomers: Vec<String>,
}

impl Referee {
    pub(super) fn expect_replacement(&mut self, evicted: &Pod, is_rescue: bool) {
        self.replacements.push(Replacement {
            app: evicted.app,
            name: None,
            is_rescue,
            latecomers: Vec::new(),
        });
    }

    /// Exempt: after a rollout or a scaling, the app's next pods are not the
    /// ones that were planned for. Replacements that exist, and those of other apps, are still judged.
    pub fn note_app_change(&mut self, app: usize) {
        self.replacements.retain(|it| it.app != app || it.name.is_some());
        self.note_upset();
    }

    /// Exempt: a ReplicaSet's replacement that has not been created yet, when its recommendation rises. A real
    /// ReplicaSet takes milliseconds to create it, and the model a minute.
    pub fn note_larger_target(&mut self, model: &Model, app: usize) {
        self.replacements.retain(|it| it.app != app || it.name.is_some() || model.apps[app].is_stateful);
        self.note_upset();
    }

    /// Exempt, for the same reason: scaling an app down raises the other apps' shares of the quota.
    pub fn note_larger_quota_shares(&mut self, model: &Model) {
        self.replacements.retain(|it| it.name.is_some() || model.apps[it.app].is_stateful);
    }

    /// Exempt: replacements that plimsoll may have planned to run on the lost node.
    pub fn note_node_loss(&mut self, model: &Model, lost: &str, now: i64) {
        let Some(node) = model.nodes(now).find(|(machine, _)| machine.name == lost) else { return };
        self.replacements.retain(|replacement| {
            let pod = model.pods.iter().find(|pod| Some(&pod.name) == replacement.name.as_ref());
            let holds_room = |other: &Pod| other.is_live() && !replacement.latecomers.contains(&other.uid);
            pod.is_some_and(|pod| {
                !model.fits_among(pod, pod.desired, node, reserved_by_scheduler, holds_room)
            })
        });
    }
}

impl Simulation {
    /// Called with each pod that a controller submits, once the webhook has sized it.
    pub fn judge_creation(&mut self, pod: &Pod, written: Size) {
        let (model, refusal) = (&self.model, self.refusal(pod.desired, 0));
        let at = self.referee.replacements.iter().position(|it| it.app == pod.app && it.name.is_none());
        // Exempt: a pod that the quota would also refuse at its written size. A replacement is exempt only if its share
        // of the quota is held by latecomers or by its rescued predecessor.
        let may_be_refused = self.refusal(written, 0).is_some()
            && at.map(|at| &self.referee.replacements[at]).is_none_or(|replacement| {
                let is_excuse = |it: &&Pod| {
                    replacement.latecomers.contains(&it.uid)
                        || (replacement.is_rescue && it.app == pod.app && !it.is_live())
                };
                let held: i64 = model.pods.iter().filter(is_excuse).map(|it| it.desired.cpu).sum();
                model.cpu_quota.is_some_and(|hard| model.cpu_charged() - held + written.cpu <= hard)
            });
        let keeps_limit = model.lowers_limits || pod.desired.memory_limit >= written.memory_limit;
        self.require(Rule::WrittenLimitsAreKept, keeps_limit, || {
            format!("{} gets {:?}", pod.name, pod.desired)
        });
        self.require(Rule::NewPodsAreAdmitted, refusal.is_none() || may_be_refused, || {
            format!("{} is refused by {refusal:?}", pod.name)
        });
        let replacements = &mut self.referee.replacements;
        match (at, refusal) {
            (Some(at), None) => replacements[at].name = Some(pod.name.clone()),
            (None, None) => replacements.iter_mut().for_each(|it| it.latecomers.push(pod.uid.clone())),
            (_, Some(_)) => {}
        }
    }

    /// Called after the scheduler has tried every pod.
    pub fn judge_replacements(&mut self) {
        self.forget_finished_disruptions();
        let (model, now, mut stranded) = (&self.model, self.now, None);
        self.referee.replacements.retain(|replacement| {
            let Some(name) = &replacement.name else { return true };
            let pending = model.pods.iter().find(|pod| pod.name == *name && pod.node.is_none());
            let Some(pod) = pending else { return false };
            if model.pods.iter().any(|it| it.app == pod.app && !it.is_live()) {
                return true;
            }
            // Exempt: a replacement that would fit a node if the latecomers were not there.
            let was_foreseen = |other: &Pod| !replacement.latecomers.contains(&other.uid);
            let mut open = model.nodes(now).filter(|(machine, _)| machine.tainted.is_none());
            if !open.any(|node| model.fits_among(pod, pod.desired, node, reserved_by_scheduler, was_foreseen))
            {
                stranded = Some(name.clone());
            }
            false
        });
        self.require(Rule::ReplacementsHaveANode, stranded.is_none(), || format!("{stranded:?} is Pending"));
    }
}
