//! Which running pods to evict so that they come back at a better size, and why the rest stay.
//!
//! A pod goes only if it has a [`Motive`], its workload's budget has room, and its replacement has
//! a place.

mod budget;
mod motive;
mod places;
mod reason;
mod recent;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

pub use reason::{Hold, Motive};
pub use recent::Recent;

use self::{budget::Budget, motive::Candidate, places::Places};
use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    model::Pod,
    sizing::{Change, Sizer},
};

pub struct Verdict {
    pub pod: Arc<Pod>,
    pub vpa: Arc<Vpa>,
    pub decision: Result<Eviction, Hold>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Eviction {
    pub motive: Motive,
    /// How the replacement will differ.
    pub changes: Vec<Change>,
}

/// A verdict on every live pod that a VPA governs.
pub fn plan(cluster: &Cluster, settings: &Settings, recent: &Recent, now: Timestamp) -> Vec<Verdict> {
    let (at_admission, once_started) =
        (Sizer::new(cluster, settings), Sizer::new(cluster, settings).without_boosts());
    let mut verdicts = Vec::new();
    let mut candidates = Vec::new();
    for vpa in cluster.vpas() {
        for pod in cluster.pods_of(&vpa.target) {
            let governs = cluster.vpa_for(pod).is_some_and(|winner| winner.key == vpa.key);
            if governs && pod.is_live() && !recent.is_going(pod) {
                match motive::assess(cluster, settings, &once_started, vpa, pod, now) {
                    Ok(candidate) => candidates.push((pod, vpa, candidate)),
                    Err(hold) => {
                        verdicts.push(Verdict { pod: pod.clone(), vpa: vpa.clone(), decision: Err(hold) })
                    }
                }
            }
        }
    }
    candidates.sort_by(|(.., a), (.., b)| b.grows.cmp(&a.grows).then(b.difference.total_cmp(&a.difference)));

    let upstream = cluster.upstream(settings, now);
    let mut budgets = BTreeMap::new();
    let mut places = Places::new(cluster, &settings.nodes);
    for (pod, vpa, Candidate { eviction, .. }) in candidates {
        let workload = cluster.replicating_controller(pod).unwrap_or(&vpa.target);
        let budget =
            budgets.entry(workload).or_insert_with(|| Budget::new(cluster, settings, workload, recent));
        let decision = budget
            .check(pod, vpa)
            .and_then(|()| places.reserve(pod, at_admission.admitted_spec(pod)))
            .and_then(|()| upstream.clone().map_or(Ok(()), |upstream| Err(Hold::Upstream(upstream))))
            .map(|()| {
                budget.spend(pod);
                eviction
            });
        verdicts.push(Verdict { pod: pod.clone(), vpa: vpa.clone(), decision });
    }
    verdicts
}
