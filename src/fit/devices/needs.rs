//! Resolves a pod's `resourceClaims` into needs that are the same for every node.

use std::sync::Arc;

use super::DeviceProblem;
use crate::{
    cluster::Cluster,
    fit::Obstacle,
    model::{DeviceClaim, Key, Name, Pod, PodClaim},
};

#[derive(Default)]
pub struct DeviceNeeds {
    /// The obstacles that rule out every node.
    pub blockers: Vec<Obstacle>,
    pub claims: Vec<ClaimNeed>,
    /// Whether this is a pod that already runs, and so has its devices.
    pub is_running: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ClaimNeed {
    /// The claim's name, or the name of the pod's entry if the claim comes from a template.
    pub name: Name,
    /// Set if the claim can be allocated already, or can be shared with other pods.
    pub key: Option<Key>,
    pub devices: Arc<DeviceClaim>,
}

impl DeviceNeeds {
    pub fn of(cluster: &Cluster, pod: &Arc<Pod>) -> Self {
        let mut needs = Self::default();
        let entries = &pod.spec.placement.resource_claims;
        if entries.is_empty() {
            return needs;
        }
        // Any other pod is yet to be created, and will get new claims from its templates.
        let exists = cluster.pod(&pod.key).is_some_and(|cached| Arc::ptr_eq(cached, pod));
        needs.is_running = exists && pod.node.is_some();
        for entry in entries {
            let need = match cluster.why_devices_are_unknown() {
                Some(cause) => Err(DeviceProblem::Unjudged(cause)),
                None => ClaimNeed::of(cluster, pod, entry, exists),
            };
            match need {
                Ok(need) if need.key.is_some() && needs.claims.contains(&need) => {}
                Ok(need) => needs.claims.push(need),
                Err(problem) => needs.blockers.push(problem.of(entry.claim.as_ref().unwrap_or(&entry.name))),
            }
        }
        needs
    }

    /// The fewest devices that the claims take from other pods.
    pub fn fewest_devices(&self) -> i64 {
        let requests = self.claims.iter().flat_map(|claim| &claim.devices.requests);
        let counts = requests.filter_map(|request| {
            request
                .alternatives()
                .iter()
                .map(|it| if it.admin_access { 0 } else { it.count().unwrap_or(1) })
                .min()
        });
        counts.fold(0_usize, usize::saturating_add).try_into().unwrap_or(i64::MAX)
    }
}

impl ClaimNeed {
    fn of(cluster: &Cluster, pod: &Pod, entry: &PodClaim, exists: bool) -> Result<Self, DeviceProblem> {
        let key = |name: &Name| Key::new(pod.key.namespace.clone(), name.clone());
        if let Some(name) = &entry.claim {
            let claim = cluster
                .resource_claim(&key(name))
                .ok_or_else(|| DeviceProblem::Missing("ResourceClaim", name.clone()))?;
            return match claim.is_terminating && !(exists && pod.node.is_some()) {
                true => Err(DeviceProblem::Terminating),
                false => Ok(Self {
                    name: name.clone(),
                    key: Some(claim.key.clone()),
                    devices: claim.devices.clone(),
                }),
            };
        }
        let name = entry.name.clone();
        match exists.then(|| cluster.claim_made_for(pod, &name)).flatten() {
            // Without a key, pods whose claims are alike can be packed together.
            Some(claim) => Ok(Self {
                name,
                key: claim.allocation.as_ref().map(|_| claim.key.clone()),
                devices: claim.devices.clone(),
            }),
            None => match cluster.resource_claim_template(&key(&entry.template)) {
                Some(template) => Ok(Self { name, key: None, devices: template.devices.clone() }),
                None => Err(DeviceProblem::Missing("ResourceClaimTemplate", entry.template.clone())),
            },
        }
    }
}
