//! The placeholders of a ProvisioningRequest.

use jiff::{SignedDuration, Timestamp};

use super::{Placeholders, TemplateProblem};
use crate::{
    cluster::Cluster,
    model::{Amounts, Name, Pod, ProvisioningRequest},
    sizing::Sizer,
};

/// One placeholder for each pod of the request that has not been scheduled.
pub fn placeholders_of_request(
    cluster: &Cluster,
    sizer: &Sizer,
    request: &ProvisioningRequest,
) -> Result<Vec<Placeholders>, TemplateProblem> {
    let set = |(name, count): &(Name, u32)| {
        let pod = super::admitted(cluster, sizer, name, request.id())?;
        Ok(Placeholders::new(request.id(), pod, (*count).min(MAX_COUNT) as usize))
    };
    let mut sets: Vec<_> =
        request.pod_sets.iter().take(MAX_POD_SETS).map(set).collect::<Result<_, TemplateProblem>>()?;
    let is_scheduled =
        |pod: &Pod| pod.node.is_some() && ProvisioningRequest::consumed_by(pod) == Some(&request.key.name);
    for pod in cluster.pods_in(&request.key.namespace).filter(|pod| is_scheduled(pod)) {
        // Nothing says which set a pod belongs to, so the nearest size decides. An injected sidecar changes the size.
        let open = sets.iter_mut().filter(|set| set.count > 0);
        open.min_by_key(|set| distance(&set.pod.demand(), &pod.demand()))
            .into_iter()
            .for_each(|set| set.count -= 1);
    }
    Ok(sets)
}

/// The sum of the differences, each in thousandths of the larger amount.
fn distance(a: &Amounts, b: &Amounts) -> i128 {
    let difference = |name| {
        let [a, b] = [a, b].map(|amounts| i128::from(amounts.get(name)));
        (a - b).abs() * 1000 / a.max(b).max(1)
    };
    a.iter().chain(b.iter().filter(|(name, _)| a.get(name) == 0)).map(|(name, _)| difference(name)).sum()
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
