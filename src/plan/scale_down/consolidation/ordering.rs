//! Orders the candidates of an ordinary scale-down by what their removal saves.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::pool::{self, Pool, PoolNode};
use crate::{
    capacity::{
        Projection,
        packing::{Swap, SwapRules},
    },
    model::{Mark, Name, Node, Pod, Price},
    plan::{
        PlanContext,
        scale_down::{
            blocker,
            candidates::{Candidate, NodeChecks},
        },
    },
};

/// Each node that was searched, with its turn if it is among the candidates whose removal together saves the most. Empty
/// if all candidates are of one group, since the emptiest are then the best. In a large cluster, only the first pools are
/// searched.
///
/// A search may miss the set that an earlier search has found. So the nodes that have the soft taint stay the choice,
/// unless a better one is found. During a drain none is looked for, because the room of its pods would seem free.
pub fn best_to_remove<'a, 'c>(
    context: &PlanContext<'c>,
    checks: &NodeChecks<'a, 'c>,
    candidates: &[Candidate<'a>],
) -> BTreeMap<&'a Name, Option<usize>> {
    let PlanContext { cluster, settings, at_admission, now, .. } = context;
    let is_of_first_group = |it: &Candidate| it.member.group.id == candidates[0].member.group.id;
    let is_marked = |node: &Node| node.mark() == Some(Mark::Unneeded);
    let is_draining = cluster.state().removals.under_way.values().any(|removal| removal.is_draining());
    if candidates.iter().all(is_of_first_group) || candidates.iter().all(|it| it.pods.is_empty()) {
        return BTreeMap::new();
    }
    let (mut gate, names) = (context.gate(), BTreeSet::from_iter(candidates.iter().map(|it| &it.node.name)));
    let is_staying = |node: &&Arc<Node>| {
        node.ready
            && !cluster.state().removals.under_way.contains_key(&node.name)
            && !checks.is_removed_by_others(node)
    };
    let (mut best, mut searched) = (Vec::new(), BTreeMap::new());
    for members in
        pool::divide(cluster.nodes().filter(is_staying).collect(), checks, 0).into_iter().take(POOLS_TO_ORDER)
    {
        let mut projection = Projection::new(
            cluster,
            settings,
            at_admission,
            members.iter().map(|node| Arc::clone(node)),
            *now,
        );
        for pod in members
            .iter()
            .flat_map(|node| cluster.pods_on(&node.name))
            .filter(|pod| pod.is_stopping_in_time(*now))
        {
            projection.remove(pod);
        }
        let describe = |node: &'a Arc<Node>| {
            let pods = if names.contains(&node.name) { context.pods_to_move(node) } else { Vec::new() };
            let may_move = |pod: &&Arc<Pod>| {
                blocker::check(context, &mut gate, pod).err().is_none_or(|it| it.is_temporary())
            };
            let may_go = names.contains(&node.name) && pods.iter().all(may_move);
            PoolNode { pods, may_go, ..PoolNode::new(context, checks, node) }
        };
        let pool = Pool {
            nodes: members.into_iter().map(describe).collect(),
            offers: Vec::new(),
            arrivals: Vec::new(),
            placeholders: Vec::new(),
        };
        let (fleet, _) = pool.fleet(&mut projection, checks, &[], |pod| context.replacement(pod));
        let rules = SwapRules { min_saving: 0.0, max_removed: usize::MAX, max_bought: 0, effort: EFFORT };
        let marked =
            (0..pool.nodes.len()).filter(|at| pool.nodes[*at].may_go && is_marked(pool.nodes[*at].node));
        let earlier = fleet.removal_of(marked.collect());
        let found = (earlier.is_none() || !is_draining).then(|| fleet.cheapest_swap(rules)).flatten();
        let saving = |swap: &Swap| swap.removed.iter().map(|at| fleet.nodes[*at].price).sum::<Price>();
        let chosen = found.into_iter().chain(earlier).max_by_key(saving).unwrap_or_default();
        best.extend(chosen.removed.into_iter().map(|at| &pool.nodes[at].node.name));
        searched.extend(pool.nodes.iter().map(|it| (&it.node.name, None)));
    }
    searched.extend(best.into_iter().zip((0..).map(Some)));
    searched
}

// These bound the time that a review takes.
const POOLS_TO_ORDER: usize = 2;
const EFFORT: usize = 2_000_000;
