//! Whether it is too early to choose the nodes that stay.

use std::{collections::BTreeMap, sync::Arc};

use super::pool;
use crate::{
    api::UpdateMode,
    model::{Node, Pod},
    plan::{
        PlanContext,
        resize::{
            SkipReason,
            choice::{self, Direction},
        },
        scale_down::candidates::NodeChecks,
    },
};

/// Whether so many of the nodes' pods are about to get a new size or template that the best nodes for them will change.
pub fn is_being_right_sized(context: &PlanContext, nodes: &[&Arc<Node>]) -> bool {
    let (cluster, mut gate) = (context.cluster, context.gate());
    let mut rollouts = BTreeMap::new();
    let mut is_rolling_out = |pod: &Pod| {
        let Some(top) = cluster.controllers(pod).last().and_then(|owner| cluster.workload(owner)) else {
            return false;
        };
        *rollouts
            .entry(&top.id)
            .or_insert_with(|| !top.is_stalled && top.is_rolling_out(&cluster.pods_of(&top.id)))
    };
    let mut is_due = |pod: &Pod| {
        let vpa = cluster.vpa_for(pod).filter(|vpa| {
            !matches!(vpa.mode(), UpdateMode::Off | UpdateMode::Initial)
                || context.restored_by(vpa, pod).is_some()
        });
        vpa.is_some_and(|vpa| match choice::choose(context, vpa, pod, Direction::Any) {
            Ok(action) => {
                choice::is_allowed(context, vpa, pod, &action)
                    && !gate.is_kept_by_a_pdb(action.request(vpa, pod))
            }
            Err(reason) => matches!(reason, SkipReason::Resizing(_)),
        })
    };
    let pods = nodes
        .iter()
        .flat_map(|node| cluster.pods_on(&node.name))
        .filter(|pod| pod.is_live() && !pod.is_per_node());
    let (mut all, mut changing) = (0, 0);
    for pod in pods {
        all += 1;
        changing += usize::from(is_rolling_out(pod) || is_due(pod));
    }
    changing * 100 > all * MAX_CHANGING_PERCENT
}

/// Whether an ordinary scale-down should wait. Among the nodes of one group there is little to choose, so waiting would
/// only cost money. The first pool is a sample of the whole cluster.
pub fn is_too_early_to_choose(context: &PlanContext, checks: &NodeChecks) -> bool {
    let in_use = checks.groups.usable.iter().filter(|group| group.target > 0);
    in_use.count() > 1
        && is_being_right_sized(context, &pool::divide(context.cluster.nodes().collect(), checks, 0)[0])
}

const MAX_CHANGING_PERCENT: usize = 5;
