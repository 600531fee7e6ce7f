//! The parts of a VPA's spec that are valid, but have no effect.

use super::finding::Finding;
use crate::{
    api::{Condition, ContainerPolicy, Vpa},
    cluster::Cluster,
    config::Settings,
    model::{Name, Pod, joined},
};

/// Each misconfiguration as a reason and a message. The status need not be up to date.
pub fn misconfigurations(cluster: &Cluster, settings: &Settings, vpa: &Vpa) -> Vec<(&'static str, String)> {
    let policies = unmatched_policies(cluster, vpa).map(|it| (Condition::UNMATCHED_POLICY, it.to_string()));
    let recommender = missing_recommender(settings, vpa).map(|message| ("RecommenderMissing", message));
    policies.into_iter().chain(recommender).collect()
}

pub(super) fn unmatched_policies(cluster: &Cluster, vpa: &Vpa) -> Option<Finding> {
    let named = || vpa.container_policies.iter().filter(|policy| &*policy.container_name != "*");
    named().next()?;
    let live: Vec<&Pod> =
        cluster.pods_of(&vpa.target).into_iter().map(|pod| &**pod).filter(|pod| pod.is_live()).collect();
    let pods = live.iter().copied().chain(cluster.workload(&vpa.target).map(|workload| &workload.template));
    let mut containers: Vec<Name> =
        pods.flat_map(|pod| &pod.spec.containers).map(|it| it.name.clone()).collect();
    containers.sort();
    containers.dedup();
    // Only a pod shows an injected sidecar, and such a container is the usual one to turn off.
    let may_be_injected = |policy: &ContainerPolicy| live.is_empty() && policy.is_off();
    let unmatched =
        named().filter(|policy| !containers.contains(&policy.container_name) && !may_be_injected(policy));
    let policies: Vec<_> = unmatched.map(|policy| policy.container_name.clone()).collect();
    (!policies.is_empty() && !containers.is_empty())
        .then_some(Finding::UnmatchedPolicies { policies, containers })
}

/// Describes the recommender that a VPA asks for, if that is not plimsoll and has written no status.
fn missing_recommender(settings: &Settings, vpa: &Vpa) -> Option<String> {
    let own = &settings.recommender.name;
    if vpa.is_served_by(own) || !vpa.status.containers().is_empty() || !vpa.status.conditions.is_empty() {
        return None;
    }
    let asked = if vpa.recommenders.is_empty() { "default".into() } else { joined(&vpa.recommenders, ", ") };
    let remedy = match &**own {
        "default" => "remove spec.recommenders".into(),
        _ => format!("name {own:?} in spec.recommenders"),
    };
    Some(format!(
        "the recommender {asked} has written no status, so no pod is sized. Check that it runs; to use plimsoll instead, {remedy}"
    ))
}
