//! The one sizing function: what a pod would be given if it were created now.
//!
//! The webhook, the updater, the scaler and `plan` all ask here, so they cannot disagree. It reads
//! only watched objects, so every replica gives the same answer.

mod change;
mod originals;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

pub use change::{Change, Field, changes};
pub use originals::Originals;

use crate::{
    api::{Condition, ContainerPolicy, UpdateMode, Vpa},
    cluster::Cluster,
    model::{Pod, PodSpec, Requirements, Resource, Role},
};

#[derive(Clone, Debug)]
pub struct Sized {
    pub vpa: Arc<Vpa>,
    /// The pod's spec as its author wrote it.
    pub written: PodSpec,
    pub spec: Arc<PodSpec>,
}

/// Why a pod keeps the size that it was written with.
#[derive(Clone, Debug, PartialEq)]
pub enum Untouched {
    NoVpa,
    OwnNamespace,
    ModeOff,
    NoRecommendation,
    PodLevelResources,
}

/// Sizes a pod that is being created, or predicts the replacement of one that exists.
pub fn size(cluster: &Cluster, pod: &Pod) -> Result<Sized, Untouched> {
    let vpa = cluster.vpa_for(pod).ok_or(Untouched::NoVpa)?;
    if pod.key.namespace == *cluster.own_namespace() {
        return Err(Untouched::OwnNamespace);
    }
    if vpa.mode() == UpdateMode::Off {
        return Err(Untouched::ModeOff);
    }
    if !pod.spec.running().any(|container| vpa.status.container(&container.name).is_some()) {
        return Err(Untouched::NoRecommendation);
    }
    if pod.spec.resources != Requirements::default() {
        return Err(Untouched::PodLevelResources);
    }

    let written = Originals::of(pod).restore(&pod.spec);
    let may_shrink = !vpa.status.holds(Condition::LOW_CONFIDENCE);
    let mut spec = written.clone();
    for container in spec.containers.iter_mut().filter(|container| container.role != Role::Init) {
        let Some(recommendation) = vpa.status.container(&container.name) else { continue };
        let policy = vpa.policy(&container.name);
        for resource in Resource::ALL.into_iter().filter(|resource| policy.controls(*resource)) {
            if let Some(target) = recommendation.target.amount(resource).filter(|target| *target > 0) {
                apply(&mut container.resources, resource, target, policy, may_shrink);
            }
        }
    }
    Ok(Sized { vpa: vpa.clone(), written, spec: Arc::new(spec) })
}

/// The spec that a pod would be admitted with, sized or not.
pub fn admitted_spec(cluster: &Cluster, pod: &Pod) -> Arc<PodSpec> {
    size(cluster, pod).map_or_else(|_| pod.spec.clone(), |sized| sized.spec)
}

fn apply(
    resources: &mut Requirements,
    resource: Resource,
    target: i64,
    policy: &ContainerPolicy,
    may_shrink: bool,
) {
    let written = resources.requests.amount(resource).unwrap_or(0);
    let mut request = policy.bound(resource, if may_shrink { target } else { target.max(written) });
    match resources.limits.get(resource) {
        Some(limit) if policy.controls_limits() && limit.is_positive() => {
            let scaled =
                i128::from(resource.amount(limit)) * i128::from(request) / i128::from(written.max(1));
            let limit = if written == 0 { request } else { i64::try_from(scaled).unwrap_or(i64::MAX) };
            resources.limits.set(resource, resource.quantity(limit));
        }
        Some(limit) => request = request.min(resource.amount_down(limit)),
        None => {}
    }
    resources.requests.set(resource, resource.quantity(request));
}

impl Untouched {
    pub fn label(&self) -> &'static str {
        match self {
            Self::NoVpa => "NoVpa",
            Self::OwnNamespace => "OwnNamespace",
            Self::ModeOff => "ModeOff",
            Self::NoRecommendation => "NoRecommendation",
            Self::PodLevelResources => "PodLevelResources",
        }
    }
}

impl fmt::Display for Untouched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoVpa => "no VPA targets a controller of the pod",
            Self::OwnNamespace => "pods in plimsoll's own namespace are never sized",
            Self::ModeOff => "updateMode is Off",
            Self::NoRecommendation => "the VPA has no recommendation for its containers",
            Self::PodLevelResources => "the pod sets pod-level spec.resources",
        })
    }
}
