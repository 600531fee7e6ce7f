//! Node first: the operation for a pod whose replacement would fit no node. The pod keeps running until a node
//! for that replacement has come.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{
    Inputs, Planner,
    operation::{Overdue, Progress, Wait, advance},
    resize::{Hold, Standing, Verdict, lessons},
    scale_up::Outlook,
};
use crate::{
    gate::Blocked,
    model::{Key, Name},
    state::{Mishap, NodeOrder, Operation, Replacement, Step},
};

enum Ending {
    /// If the pod still needs a node, a new operation begins in the same step.
    Overdue,
    /// Other pods have filled the node of this group.
    RoomTaken(Name),
}

fn check(step: Step, operation: &Operation<Replacement>, outlook: Option<&Outlook>) -> Progress<(), Ending> {
    let hours = match (step, outlook) {
        (_, Some(Outlook::RoomTaken(group))) => return Err(Ending::RoomTaken(group.clone())),
        // Until scale-up has run, a new leader stays at the stored step.
        (_, None) if step != operation.step => return Ok(None),
        (Step::OrderNode | Step::AwaitNode, Some(Outlook::Fits)) => return Ok(None),
        (Step::OrderNode, Some(Outlook::Coming(_))) => return Ok(None),
        (Step::OrderNode | Step::AwaitNode, _) => 1,
        // The pod's turn may not come before the next of `updater.windows`.
        _ => 24,
    };
    let deadline = SignedDuration::from_hours(hours);
    Ok(Some(Wait { status: (), deadline, when_overdue: Overdue::End(Ending::Overdue) }))
}

impl Planner {
    pub(super) fn advance_replacements(&mut self, Inputs { cluster, now, .. }: Inputs) {
        self.state.replacements.retain(|key, operation| {
            let outlook = self.outlooks.get(key);
            match advance(operation, now, |step, operation| check(step, operation, outlook)) {
                Ok(waiting) => return waiting.is_some(),
                Err(Ending::Overdue) => {}
                Err(Ending::RoomTaken(group)) => {
                    self.outlooks.remove(key);
                    let record = cluster.vpa(key).map(|vpa| self.state.updates.record_of(vpa));
                    record
                        .into_iter()
                        .for_each(|it| lessons::pause(it, Mishap::RoomTaken, group.clone(), now));
                }
            }
            false
        });
    }

    /// Begins an operation for each VPA with a pod that needs a node. An operation lasts while its pod waits for
    /// that node or only for its turn, so that one node is ordered for it.
    pub(super) fn update_replacements(&mut self, verdicts: &[Verdict], now: Timestamp) {
        let (earlier, mut current) = (&self.state.replacements, BTreeMap::new());
        for Verdict { pod, vpa, decision, .. } in verdicts {
            let operation = earlier.get(&vpa.key);
            let needs_a_node = decision.as_ref().is_err_and(Hold::needs_a_node);
            let awaits_its_turn = decision.as_ref().map_or_else(
                |hold| hold.standing() == Standing::Waiting && *hold != Hold::Gate(Blocked::Rollout),
                |action| action.patch().is_none(),
            );
            match operation.filter(|it| it.target.pod == pod.key.name) {
                Some(operation) if needs_a_node || awaits_its_turn => {
                    current.insert(vpa.key.clone(), operation.clone());
                }
                _ if needs_a_node && !current.contains_key(&vpa.key) => {
                    // A sibling can use the node that was ordered for a pod that no longer needs it.
                    let order = operation.and_then(|it| it.target.order.clone());
                    current
                        .insert(vpa.key.clone(), Replacement { pod: pod.key.name.clone(), order }.begin(now));
                }
                _ => {}
            }
        }
        let is_new = |(vpa, operation): (&Key, &Operation<Replacement>)| earlier.get(vpa) != Some(operation);
        self.news.replacements_begun += u64::from(current.iter().any(is_new));
        self.outlooks.retain(|vpa, _| current.contains_key(vpa));
        self.state.replacements = current;
    }

    pub(super) fn set_outlooks(&mut self, outlooks: BTreeMap<Key, Outlook>) {
        for operation in self.state.replacements.values_mut() {
            operation.target.order.take_if(|order| order.has_failed(&self.state.groups));
        }
        self.news.outlooks_changed += u64::from(outlooks != self.outlooks);
        self.outlooks = outlooks;
    }

    /// Notes that a group has been grown for the replacements that were to get a node of it.
    pub(super) fn note_order_for_replacements(&mut self, group: &Name, at: Timestamp) {
        for (vpa, outlook) in &mut self.outlooks {
            if let Some(operation) =
                self.state.replacements.get_mut(vpa).filter(|_| outlook.group() == Some(group))
            {
                operation.target.order.get_or_insert(NodeOrder { group: group.clone(), at });
                operation.go_to(Step::AwaitNode, at);
                *outlook = Outlook::Coming(group.clone());
            }
        }
    }
}
