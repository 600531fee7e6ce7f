//! The placeholders of a ProvisioningRequest.

use jiff::{SignedDuration, Timestamp};

use super::Placeholders;
use crate::{
    cluster::Cluster,
    model::{Name, Pod, ProvisioningRequest},
    sizing::Sizer,
};

/// One placeholder for each pod of the request that has not been scheduled. Fails with the name of a missing PodTemplate.
pub fn placeholders_of_request(
    cluster: &Cluster,
    sizer: &Sizer,
    request: &ProvisioningRequest,
) -> Result<Vec<Placeholders>, Name> {
    let set = |(name, count): &(Name, u32)| {
        let template = cluster.pod_template(&request.key.namespace, name).ok_or_else(|| name.clone())?;
        let pod = super::admitted(cluster, sizer, template, request.id());
        Ok(Placeholders { owner: request.id(), pod: pod.into(), count: (*count).min(MAX_COUNT) as usize })
    };
    let mut sets: Vec<_> =
        request.pod_sets.iter().take(MAX_POD_SETS).map(set).collect::<Result<_, Name>>()?;
    let is_scheduled =
        |pod: &Pod| pod.node.is_some() && ProvisioningRequest::consumed_by(pod) == Some(&request.key.name);
    for pod in cluster.pods_in(&request.key.namespace).filter(|pod| is_scheduled(pod)) {
        // Nothing says which set a pod belongs to, so its size decides.
        let open = sets.iter_mut().filter(|set| set.count > 0);
        open.min_by_key(|set| set.pod.demand() != pod.demand()).into_iter().for_each(|set| set.count -= 1);
    }
    Ok(sets)
}

/// `None` if the request has not been provisioned. The time comes from the request's status, so every leader knows it.
pub fn booked_until(request: &ProvisioningRequest) -> Option<Timestamp> {
    let since = request.holds(ProvisioningRequest::PROVISIONED)?.last_transition_time.unwrap_or_default();
    Some(since.checked_add(BOOKING).unwrap_or(since))
}

const BOOKING: SignedDuration = SignedDuration::from_mins(10);

// The limits of the API.
const MAX_POD_SETS: usize = 32;
const MAX_COUNT: u32 = 16_384;
