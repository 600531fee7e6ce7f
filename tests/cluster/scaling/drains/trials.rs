//! Finds out, by draining them, which of the nodes that plimsoll kept could have gone.

use std::collections::BTreeMap;

use super::{super::*, is_expendable, scenario_of, wait_until_quiet};
use crate::testbed::PodState;

#[derive(Default)]
pub struct Trials {
    /// Every pod of the node was evicted, and every replacement runs.
    pub could_have_gone: usize,
    pub stranded_a_pod: usize,
    pub blocked_by_a_budget: usize,
}

/// Tries the nodes of each scenario one after another. A node that could go stays tainted. A scenario's trials end at
/// its first stranded pod, because that leaves the scenario in a state that plimsoll never saw.
pub fn try_draining(bed: &Testbed) -> Trials {
    let (mut trials, mut untried) = (Trials::default(), BTreeMap::<_, Vec<_>>::new());
    let mut nodes = node_names(bed);
    let all_pods = pods(bed);
    // The node with the fewest pods is the likeliest to go, and is tried first.
    nodes.sort_by_key(|node| {
        std::cmp::Reverse(all_pods.iter().filter(|pod| pod["spec"]["nodeName"] == **node).count())
    });
    nodes.into_iter().for_each(|node| untried.entry(scenario_of(&node).to_owned()).or_default().push(node));
    while !untried.is_empty() {
        let round: Vec<_> = untried.values_mut().filter_map(Vec::pop).collect();
        round.iter().for_each(|node| set_tainted(bed, node, true));
        while evict_one_pod_from_each(bed, &round) > 0 {
            wait_until_quiet(bed);
        }
        let pods = pods(bed);
        for node in &round {
            let mut own =
                pods.iter().filter(|pod| pod["metadata"]["labels"]["scenario"] == scenario_of(node));
            if own.clone().any(|pod| PodState::of(pod) != PodState::Ready) {
                trials.stranded_a_pod += 1;
                untried.remove(scenario_of(node));
            } else if own.any(|pod| pod["spec"]["nodeName"] == **node) {
                trials.blocked_by_a_budget += 1;
                set_tainted(bed, node, false);
            } else {
                trials.could_have_gone += 1;
            }
        }
        untried.retain(|_, nodes| !nodes.is_empty());
    }
    trials
}

fn pods(bed: &Testbed) -> Vec<Value> {
    bed.api.list("/api/v1/namespaces/default/pods").into_iter().filter(|pod| !is_expendable(pod)).collect()
}

fn set_tainted(bed: &Testbed, node: &str, is_tainted: bool) {
    let taints = is_tainted.then(|| json!([{"key": "trial", "effect": "NoSchedule"}]));
    bed.api.patch(&format!("/api/v1/nodes/{node}"), json!({"spec": {"taints": taints}}));
}

/// Returns how many pods were evicted. A scenario that has a stranded pod is left alone.
fn evict_one_pod_from_each(bed: &Testbed, nodes: &[String]) -> usize {
    let pods = pods(bed);
    let evict = |pod: &&Value| {
        let name = &pod["metadata"]["name"];
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        bed.api.post(&format!("{}/eviction", object("v1", "Pod", text(name)).path()), &eviction).is_ok()
    };
    let evict_one = |node: &&String| {
        let own = pods.iter().filter(|pod| pod["metadata"]["labels"]["scenario"] == scenario_of(node));
        own.clone().all(|pod| PodState::of(pod) == PodState::Ready)
            && own.filter(|pod| pod["spec"]["nodeName"] == **node).any(|pod| evict(&pod))
    };
    nodes.iter().filter(evict_one).count()
}
