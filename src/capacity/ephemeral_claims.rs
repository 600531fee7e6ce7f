//! A new pod's ephemeral claim says nothing about where that pod can run until the claim has settled.

use jiff::{SignedDuration, Timestamp};

use crate::{
    cluster::Cluster,
    model::{Claim, Key, Name, OwnerKind, Pod, Volume},
};

/// An ephemeral claim of this unscheduled pod that is about to change, and the time until which that is expected.
pub fn unsettled_claim(cluster: &Cluster, pod: &Pod, now: Timestamp) -> Option<(Name, Timestamp)> {
    let until = pod.created?.checked_add(TIME_TO_SETTLE).ok().filter(|until| now < *until)?;
    // A StatefulSet's pod has its predecessor's name, so a bound claim may be the predecessor's.
    let may_be_inherited = pod.controller.as_ref().is_some_and(|owner| owner.kind == OwnerKind::StatefulSet);
    // The scheduler binds such a claim once it has chosen a node, and binds the pod a moment later.
    let is_bound_by_scheduler = |claim: &Claim| {
        cluster.storage_class(&claim.traits.class).is_some_and(|class| class.waits_for_first_consumer())
    };
    let is_unsettled = |name: &Name| {
        cluster.claim(&Key::new(pod.key.namespace.clone(), name.clone())).is_none_or(|claim| {
            claim.terminating
                || (claim.volume.is_some() && (may_be_inherited || is_bound_by_scheduler(claim)))
        })
    };
    let ephemeral = pod.volumes.iter().filter(|volume| matches!(volume, Volume::Ephemeral(_)));
    let name = ephemeral.filter_map(|volume| volume.claim_name(&pod.key.name)).find(is_unsettled)?;
    Some((name, until))
}

const TIME_TO_SETTLE: SignedDuration = SignedDuration::from_secs(30);
