//! Takes back the part of an order whose machines will not register.

use super::GroupSupply;
use crate::{
    model::NodeGroup,
    plan::scale_up::{Notice, Withdrawal},
};

impl GroupSupply<'_> {
    pub fn withdrawal(&self) -> Option<Withdrawal> {
        self.wanted_withdrawal().filter(|withdrawal| self.reason_to_hold(withdrawal).is_none())
    }

    pub fn held_withdrawal(&self) -> Option<Notice> {
        Some(Notice::WithdrawalHeld(self.group.id.clone(), self.reason_to_hold(&self.wanted_withdrawal()?)?))
    }

    pub(super) fn wanted_withdrawal(&self) -> Option<Withdrawal> {
        let NodeGroup { id, target, min, .. } = self.group;
        let to = self.members.target_without_failed.max(*min).max(self.record.grown_from?);
        (to < *target).then(|| Withdrawal {
            group: id.clone(),
            from: *target,
            to,
            instances: self.members.to_remove.clone(),
        })
    }

    /// Why the provider might not remove exactly the failed machines, as the rest of a sentence that begins "the
    /// group".
    fn reason_to_hold(&self, withdrawal: &Withdrawal) -> Option<String> {
        let Self { group, members, .. } = self;
        let mut others =
            group.present().filter(|it| members.failures.iter().all(|failure| failure.id != it.id));
        let has_deleting_machines = group.instances.iter().any(|it| it.holds_place_since.is_some());
        if self.instances_of_others().next().is_some() {
            Some("may belong to another cluster, where those machines may be running pods".into())
        } else if withdrawal.instances.is_empty() {
            None
        } else if group.is_rolling_out {
            Some("is rolling out".into())
        } else if has_deleting_machines && group.present().count() < group.target as usize {
            Some("counts a machine that is still being deleted, and would give up that machine's place instead".into())
        } else {
            others
                .find_map(|other| other.goes_first.as_ref())
                .map(|state| format!("could lose the wrong machine, as {state}"))
        }
    }
}
