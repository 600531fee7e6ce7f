//! The operation for a pod whose replacement would fit no node. A node is added first, and the pod keeps running until
//! that node is ready.

use std::{cell::LazyCell, collections::BTreeMap};

use jiff::{SignedDuration, Timestamp};

use super::{
    Inputs, PlanContext, Planner,
    operation::{Overdue, Progress, Wait, advance},
    resize::{PodVerdict, Severity, SkipReason, lessons},
    scale_up::ReplacementFit,
};
use crate::{
    api::Vpa,
    gate::{Blocked, Call, Cause, Request},
    model::{Key, Name, Pod},
    state::{NodeOrder, Operation, PauseReason, Replacement, Step},
};

enum Ending {
    /// If the pod still needs a node, a new operation begins in the same pass.
    Overdue,
    /// Other pods have filled the node that was ordered from this group.
    RoomTaken(Name),
}

fn check(
    step: Step,
    operation: &Operation<Replacement>,
    replacement_fit: Option<&ReplacementFit>,
) -> Progress<(), Ending> {
    let hours = match (step, replacement_fit) {
        (_, Some(ReplacementFit::RoomTaken(group))) => return Err(Ending::RoomTaken(group.clone())),
        // With no result from scale-up yet, the earlier steps count as done, and the operation waits at its stored
        // step.
        (_, None) if step != operation.step => return Ok(None),
        (Step::OrderNode | Step::AwaitNode, Some(ReplacementFit::Fits)) => return Ok(None),
        (Step::OrderNode, Some(ReplacementFit::Coming(_))) => return Ok(None),
        (Step::OrderNode | Step::AwaitNode, _) => 1,
        // The eviction may have to wait for the next of the `updater.windows`.
        _ => 24,
    };
    let timeout = SignedDuration::from_hours(hours);
    // `EvictPod` is never done here. The ordinary update evicts the pod, and `note_update` ends the operation.
    Ok(Some(Wait { status: (), timeout, when_overdue: Overdue::End(Ending::Overdue) }))
}

impl Planner {
    pub(super) fn advance_replacements(&mut self, Inputs { cluster, now, .. }: Inputs) {
        self.state.replacements.retain(|key, operation| {
            let replacement_fit = self.replacement_fits.get(key);
            match advance(operation, now, |step, operation| check(step, operation, replacement_fit)) {
                Ok(waiting) => return waiting.is_some(),
                Err(Ending::Overdue) => {}
                Err(Ending::RoomTaken(group)) => {
                    self.replacement_fits.remove(key);
                    if let Some(vpa) = cluster.vpa(key) {
                        lessons::pause(self.state.updates.record_of(vpa), PauseReason::RoomTaken, group, now);
                    }
                }
            }
            false
        });
    }

    /// Begins an operation for each VPA that has a pod whose replacement needs a node. The operation lasts while the
    /// pod waits for that node, or only for its turn to be evicted, so that only one node is ordered for the pod.
    pub(super) fn begin_and_end_replacements(&mut self, context: &PlanContext, verdicts: &[PodVerdict]) {
        let mut gate = LazyCell::new(|| context.gate());
        let mut is_surge = |vpa: &Vpa, pod: &Pod| {
            gate.surge_if_required(Request { pod, vpa: Some(vpa), cause: Cause::Update, call: Call::Evict })
                .is_surge()
        };
        let (earlier, mut current) = (&self.state.replacements, BTreeMap::new());
        for PodVerdict { pod, vpa, decision, .. } in verdicts {
            let operation = earlier.get(&vpa.key);
            let needs_a_node = decision.as_ref().is_err_and(SkipReason::needs_a_node);
            let awaits_its_turn = decision.as_ref().map_or_else(
                |skip_reason| {
                    skip_reason.severity() == Severity::Waiting
                        && *skip_reason != SkipReason::Gate(Blocked::Rollout)
                },
                |action| action.patch().is_none(),
            );
            match operation.filter(|operation| operation.target.pod == pod.key.name) {
                Some(operation) if needs_a_node || awaits_its_turn => {
                    let mut operation = operation.clone();
                    operation.target.is_surge = is_surge(vpa, pod);
                    current.insert(vpa.key.clone(), operation);
                }
                _ if needs_a_node && !current.contains_key(&vpa.key) => {
                    // A sibling can use the node that was ordered for a pod that no longer needs it.
                    let order = operation.and_then(|operation| operation.target.order.clone());
                    let replacement =
                        Replacement { pod: pod.key.name.clone(), order, is_surge: is_surge(vpa, pod) };
                    current.insert(vpa.key.clone(), replacement.begin(context.now));
                }
                _ => {}
            }
        }
        let is_new = |(vpa, operation): (&Key, &Operation<Replacement>)| earlier.get(vpa) != Some(operation);
        self.counters.replacements_begun += u64::from(current.iter().any(is_new));
        self.replacement_fits.retain(|vpa, _| current.contains_key(vpa));
        self.state.replacements = current;
    }

    pub(super) fn set_replacement_fits(&mut self, replacement_fits: BTreeMap<Key, ReplacementFit>) {
        for operation in self.state.replacements.values_mut() {
            operation.target.order.take_if(|order| order.has_failed(&self.state.groups));
        }
        self.counters.replacement_fits_changed += u64::from(replacement_fits != self.replacement_fits);
        self.replacement_fits = replacement_fits;
    }

    /// Records a group's scale-up in the operation of each replacement that waits for a node of that group.
    pub(super) fn note_order_for_replacements(&mut self, group: &Name, at: Timestamp) {
        for (vpa, replacement_fit) in &mut self.replacement_fits {
            if let Some(operation) =
                self.state.replacements.get_mut(vpa).filter(|_| replacement_fit.group() == Some(group))
            {
                operation.target.order.get_or_insert(NodeOrder { group: group.clone(), at });
                operation.go_to(Step::AwaitNode, at);
                *replacement_fit = ReplacementFit::Coming(group.clone());
            }
        }
    }
}
