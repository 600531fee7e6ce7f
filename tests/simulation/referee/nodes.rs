//! The rules for adding and removing nodes.

use super::{Referee, Rule};
use crate::run::{HOUR, Simulation};

#[derive(Default)]
pub struct Purchases {
    /// When a recommendation, a share of the quota, a price or a replica count last changed, or a node was lost.
    demand_changed: i64,
    /// The times of the rollout steps and failed machines that have not yet been used to excuse the order of a node.
    extra_needs: Vec<i64>,
    /// The node that was removed last, and when it was tainted for removal.
    last_removal: Option<(String, i64)>,
}

impl Referee {
    pub fn note_change_of_demand(&mut self, now: i64) {
        self.purchases.demand_changed = now;
        self.note_upset();
    }

    /// Excuses the order of one node. A rollout step creates its new pod before the old pod has gone, and a failed
    /// machine has to be ordered again.
    pub fn note_need_of_one_node(&mut self, now: i64) {
        self.purchases.extra_needs.push(now);
    }
}

impl Simulation {
    /// Called just before the node is removed.
    pub fn judge_removal(&mut self, node: &str) {
        let resident = self.model.pods.iter().find(|pod| pod.node.as_deref() == Some(node));
        let resident = resident.map(|pod| pod.name.clone());
        self.require(Rule::OnlyEmptyNodesAreRemoved, resident.is_none(), || {
            format!("{node} has {resident:?}")
        });
        let machine = self.model.nodes(self.now).find(|(machine, _)| machine.name == node);
        let tainted = machine.and_then(|(machine, _)| machine.tainted).unwrap_or(self.now);
        self.referee.purchases.last_removal = Some((node.into(), tainted));
    }

    /// A consolidation may buy from any group but the one that has just lost a node.
    pub(super) fn judge_buying_back(&mut self, group: &str) {
        if self
            .referee
            .purchases
            .last_removal
            .as_ref()
            .is_some_and(|(node, began)| node.starts_with(group) && self.now - began < HOUR)
        {
            self.judge_purchase();
        }
    }

    /// Called for each node that is ordered for a pod.
    pub fn judge_purchase(&mut self) {
        let Purchases { demand_changed, extra_needs, last_removal } = &mut self.referee.purchases;
        // Exempt: demand has changed since the removal began.
        let Some((node, began)) = last_removal.clone().filter(|(_, began)| began > demand_changed) else {
            return;
        };
        // Exempt: one node for each step of a rollout and each failed machine since then.
        let is_excused = extra_needs.pop_if(|step| *step >= began).is_some();
        self.require(Rule::RemovedNodesAreNotBoughtBack, is_excused, || format!("{node} went for nothing"));
    }

    /// Called after a pass that has ordered nodes. `again` is the number of scale-ups that a new leader would
    /// plan straight afterwards.
    pub fn judge_orders(&mut self, again: usize) {
        self.require(Rule::NoNodeIsOrderedTwice, again == 0, || format!("{again} groups would grow again"));
        let (model, now) = (&self.model, self.now);
        // Exempt: nodes from earlier passes that are still starting, because their pods may have found other nodes.
        let ordered: usize =
            model.groups.iter().map(|it| (it.target as usize).saturating_sub(it.machines.len())).sum();
        let pending = model.pods.iter().filter(|pod| pod.node.is_none()).count();
        // An app orders a node for one replacement at a time.
        let may_be_replaced = |app: &usize| {
            let is_off_target = |pod| self.daemon.target_of(model, pod).is_some_and(|it| it != pod.applied);
            model.apps[*app].mode != "InPlace" && model.live_pods(*app).any(is_off_target)
        };
        let wanted = pending + (0..model.apps.len()).filter(may_be_replaced).count();
        self.require(Rule::EachOrderedNodeHasAPod, ordered <= wanted, || {
            format!("{ordered} nodes are ordered for {wanted} pods in minute {now}")
        });
    }
}
