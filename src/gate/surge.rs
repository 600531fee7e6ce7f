//! Whether a workload's only pod can be replaced by a surge, in which the new pod starts before the old pod stops.

use std::{fmt, sync::Arc};

use super::{Call, Inputs, Request};
use crate::{
    cluster::Kind,
    model::{Key, Name, OwnerKind, Pod, Volume, Workload},
    state::{SurgeFailure, UndoneSurge},
};

/// Why the new pod cannot start first.
#[derive(Clone, Debug, PartialEq)]
pub enum NoSurge {
    /// The pod is down or gives quota back, its workload has several replicas, or `minReplicas` is above 2.
    NotApplicable,
    TurnedOff,
    /// Holds the kind of the pod's workload.
    NotADeployment(Name),
    Strategy,
    /// Holds the name of a claim that only one node or one pod can mount.
    ExclusiveClaim(Name),
    InlineDisk(Name),
    HostPath,
    SelectedByHash(Kind, Key),
    Stalled,
    RollingOut,
    Undone(Box<UndoneSurge>),
    NotReady,
}

impl Inputs<'_> {
    /// Turns an eviction into a surge, if a surge is possible.
    pub fn prefer_surge<'r>(self, request: Request<'r>) -> Request<'r> {
        match matches!(request.call, Call::Evict) && check(self, request).is_ok() {
            true => Request { call: Call::Surge, ..request },
            false => request,
        }
    }
}

/// The ReplicaSet that controls a pod, and the Deployment that controls the ReplicaSet.
pub fn owners<'a>(inputs: Inputs<'a>, pod: &Pod) -> Option<(&'a Arc<Workload>, &'a Arc<Workload>)> {
    let set = inputs.cluster.workload(pod.controller.as_ref()?)?;
    let deployment = inputs.cluster.workload(set.controller.as_ref()?)?;
    (set.id.kind == OwnerKind::ReplicaSet && deployment.id.kind == OwnerKind::Deployment)
        .then_some((set, deployment))
}

/// Lasting reasons come before temporary ones.
pub fn check(inputs: Inputs, request @ Request { pod, cause, .. }: Request) -> Result<(), NoSurge> {
    let Inputs { cluster, settings, .. } = inputs;
    if !cause.rules().may_surge || request.replica_floor(settings).is_some_and(|floor| !floor.allows_surge())
    {
        return Err(NoSurge::NotApplicable);
    }
    let Some((set, deployment)) = owners(inputs, pod) else {
        let top = cluster.controllers(pod).last();
        return Err(top.map_or(NoSurge::NotApplicable, |top| NoSurge::NotADeployment(top.kind.name().into())));
    };
    if deployment.replicas != 1 || pod.labels.get(Pod::TEMPLATE_HASH).is_none() {
        return Err(NoSurge::NotApplicable);
    } else if !settings.updater.surge.enabled {
        return Err(NoSurge::TurnedOff);
    } else if deployment.surge == 0 {
        return Err(NoSurge::Strategy);
    } else if pod.spec.has_host_path {
        return Err(NoSurge::HostPath);
    }
    pod.volumes.iter().try_for_each(|volume| check_volume(inputs, pod, volume))?;
    let pods = cluster.pods_of(&deployment.id);
    if let Some((kind, key)) = cluster.selector_of_hash(pod) {
        Err(NoSurge::SelectedByHash(kind, key.clone()))
    } else if deployment.is_stalled {
        Err(NoSurge::Stalled)
    } else if let Some(undone) = back_off(inputs, request) {
        Err(NoSurge::Undone(undone.clone().into()))
    } else if deployment.is_rolling_out(&pods)
        || set.replicas != 1
        || pods.iter().any(|other| other.is_live() && other.key != pod.key)
    {
        Err(NoSurge::RollingOut)
    } else if !pod.ready {
        Err(NoSurge::NotReady)
    } else {
        Ok(())
    }
}

/// On another node the new pod could not attach such a volume, and on the same node it would be a second writer.
fn check_volume(Inputs { cluster, .. }: Inputs, pod: &Pod, volume: &Volume) -> Result<(), NoSurge> {
    match volume {
        Volume::Claim(name) => {
            let claim = cluster.claim(&Key::new(pod.key.namespace.clone(), name.clone()));
            let mut modes = claim.into_iter().flat_map(|claim| &claim.traits.access_modes);
            let is_shared = modes.clone().next().is_some()
                && (modes.clone().all(|mode| &**mode == "ReadOnlyMany")
                    || modes.any(|mode| &**mode == "ReadWriteMany"));
            if is_shared { Ok(()) } else { Err(NoSurge::ExclusiveClaim(name.clone())) }
        }
        Volume::Inline(disk) => Err(NoSurge::InlineDisk(disk.id.clone())),
        Volume::Ephemeral(_) | Volume::RecreatedEphemeral(_) => Ok(()),
    }
}

/// The last surge of the pod's ReplicaSet, if that was undone and may not be tried again yet.
pub fn back_off<'a>(inputs: Inputs<'a>, Request { pod, cause, .. }: Request) -> Option<&'a UndoneSurge> {
    let undone = &inputs.cluster.state().surges.undone;
    let (set, deployment) = (!undone.is_empty()).then(|| owners(inputs, pod))??;
    undone
        .get(&deployment.id.key)
        .filter(|undone| undone.replica_set == set.id.key.name && inputs.now < undone.retry_at())
        .filter(|undone| {
            !cause.is_undo() || undone.was_undo || matches!(undone.cause, SurgeFailure::Interrupted(_))
        })
}

/// The old pod of the surge that this pod is part of.
pub fn old_pod<'a>(inputs: Inputs<'a>, pod: &'a Pod) -> Option<&'a Name> {
    let under_way = &inputs.cluster.state().surges.under_way;
    if pod.released_from().is_some() {
        return Some(&pod.key.name);
    }
    let (_, deployment) = (!under_way.is_empty()).then(|| owners(inputs, pod))??;
    under_way.get(&deployment.id.key).map(|operation| &operation.target.pod)
}

impl UndoneSurge {
    /// Whether an eviction has to wait as well. A refused release says nothing against a replacement.
    pub(super) fn blocks_evictions(&self) -> bool {
        !matches!(self.cause, SurgeFailure::ReleaseRefused(_))
    }
}

impl fmt::Display for NoSurge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotApplicable => f.write_str("a surge does not apply"),
            Self::TurnedOff => f.write_str("updater.surge.enabled is false"),
            Self::NotADeployment(kind) => write!(f, "its workload is a {kind}, and not a Deployment"),
            Self::Strategy => f.write_str("its Deployment has the strategy Recreate or a maxSurge of 0"),
            Self::ExclusiveClaim(name) => {
                write!(f, "its claim {name} is neither ReadWriteMany nor only ReadOnlyMany")
            }
            Self::HostPath => f.write_str("it mounts a hostPath, which two pods on one node would both use"),
            Self::InlineDisk(id) => write!(f, "it mounts the disk {id}"),
            Self::SelectedByHash(kind, key) => write!(
                f,
                "the {} {key} selects on {}, which a surge removes from the old pod",
                kind.address().kind,
                Pod::TEMPLATE_HASH
            ),
            Self::Stalled => f.write_str("its Deployment is paused or past its progress deadline"),
            Self::RollingOut => f.write_str("its Deployment is rolling out"),
            Self::Undone(undone) => undone.fmt(f),
            Self::NotReady => f.write_str("the pod is not Ready"),
        }
    }
}
