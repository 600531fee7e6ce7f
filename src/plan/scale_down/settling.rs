//! Whether a provider would remove exactly the machine that it is asked to remove.

use super::{ScaleUpSummary, candidates::Membership};
use crate::model::{Name, NodeGroup};

/// Says why the group cannot remove exactly this member now, as the rest of a sentence that begins "the group".
///
/// `goes_too` says whether a node is to be removed by the same request. If the provider would choose several machines
/// before all others, it is safe to remove those machines together, although none of them may go alone.
pub fn unsettled_reason(
    last_scale_up: &ScaleUpSummary,
    Membership { group, instance }: Membership,
    goes_too: impl Fn(&Name) -> bool,
) -> Option<String> {
    let others = group.present().filter(|other| other.node != instance.node);
    let removed_first = others
        .filter(|other| instance.goes_first.is_none() || !other.node.as_ref().is_some_and(&goes_too))
        .find_map(|other| other.goes_first.as_ref());
    let causes = [
        group.is_rolling_out.then(|| ROLLING_OUT.into()),
        group.unsettled.clone(),
        has_more_machines_than_target(group).then(|| "has more machines than its target".into()),
        last_scale_up.resized_groups.contains(&group.id).then(|| "is being resized".into()),
        removed_first.map(|state| format!("could lose the wrong machine, as {state}")),
    ];
    causes.into_iter().flatten().next()
}

pub fn has_more_machines_than_target(group: &NodeGroup) -> bool {
    group.present().count() > group.target as usize
}

pub const ROLLING_OUT: &str = "is rolling out";
