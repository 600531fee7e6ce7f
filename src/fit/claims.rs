//! Resolves a pod's volumes into requirements that are the same for every node.

use std::sync::Arc;

use super::{ClaimProblem, Obstacle};
use crate::{
    cluster::Cluster,
    model::{Claim, Key, Migration, Name, PersistentVolume, Pod, StorageClass, Volume},
};

#[derive(Default)]
pub struct VolumeNeeds {
    /// The obstacles that rule out every node.
    pub blockers: Vec<Obstacle>,
    pub bound: Vec<BoundClaim>,
    /// The unbound `WaitForFirstConsumer` claims, smallest first.
    pub delayed: Vec<DelayedClaim>,
    /// The `ReadWriteOncePod` claims.
    pub exclusive: Vec<Key>,
    pub attachments: Vec<Attachment>,
}

pub struct BoundClaim {
    pub claim: Name,
    pub volume: Arc<PersistentVolume>,
    /// The scheduler does not read the zone labels of an ephemeral volume.
    pub is_ephemeral: bool,
}

pub struct DelayedClaim {
    pub claim: Arc<Claim>,
    pub class: Arc<StorageClass>,
}

/// A volume that counts toward a driver's limit.
#[derive(Clone, PartialEq)]
pub struct Attachment {
    pub driver: Name,
    pub handle: Name,
}

impl VolumeNeeds {
    pub fn of(cluster: &Cluster, pod: &Pod) -> Self {
        let mut needs = Self::default();
        for volume in &pod.volumes {
            if let Volume::Inline(disk) = volume {
                needs.attach(disk.migration().map(|migration| (migration.driver.into(), disk.handle())));
            }
            let Some(name) = volume.claim_name(&pod.key.name) else { continue };
            let claim = cluster.claim(&Key::new(pod.key.namespace.clone(), name.clone()));
            let is_ephemeral = !matches!(volume, Volume::Claim(_));
            if let Volume::RecreatedEphemeral(_) = volume
                && let Some(delayed) = claim.and_then(|claim| next_claim(cluster, claim))
            {
                // A class without a provisioner does not name the driver, but the old volume does.
                let (driver, handle) = future_volume(&delayed.claim, &delayed.class);
                let old_volume = claim.and_then(|claim| cluster.volume(claim.volume.as_ref()?)?.csi.clone());
                needs.attach(Some((old_volume.map_or(driver, |(driver, _)| driver), handle)));
                needs.delayed.push(delayed);
                continue;
            }
            if let Err(problem) = claim
                .ok_or(ClaimProblem::Missing)
                .and_then(|claim| needs.add(cluster, pod, claim, is_ephemeral))
            {
                needs.blockers.push(Obstacle::Claim { claim: name, problem });
            }
        }
        needs.delayed.sort_by_key(|delayed| delayed.claim.traits.size);
        needs
    }

    fn add(
        &mut self,
        cluster: &Cluster,
        pod: &Pod,
        claim: &Arc<Claim>,
        is_ephemeral: bool,
    ) -> Result<(), ClaimProblem> {
        let volume = claim.volume.as_ref().and_then(|name| cluster.volume(name));
        let class = cluster.storage_class(&claim.traits.class);
        self.attach(match volume {
            Some(volume) => volume.csi.clone().or_else(|| {
                let disk = volume.disk.as_ref()?;
                Some((disk.migration()?.driver.into(), disk.handle()))
            }),
            None => class.map(|class| future_volume(claim, class)),
        });
        if !is_ephemeral && claim.traits.access_modes.iter().any(|mode| &**mode == "ReadWriteOncePod") {
            self.exclusive.push(claim.key.clone());
        }

        let is_owned =
            claim.controller.as_ref().is_some_and(|owner| owner.kind.name() == "Pod" && owner.key == pod.key);
        match (&claim.volume, volume, class) {
            _ if claim.terminating => return Err(ClaimProblem::Terminating),
            _ if is_ephemeral && !is_owned => return Err(ClaimProblem::NotOwnedByPod),
            (Some(name), ..) if claim.is_lost => return Err(ClaimProblem::VolumeMissing(name.clone())),
            (Some(name), None, _) => return Err(ClaimProblem::VolumeMissing(name.clone())),
            (_, Some(volume), _) if claim.is_bound => {
                self.bound.push(BoundClaim {
                    claim: claim.key.name.clone(),
                    volume: volume.clone(),
                    is_ephemeral,
                });
            }
            (None, _, Some(class)) if class.waits_for_first_consumer() => {
                self.delayed.push(DelayedClaim { claim: claim.clone(), class: class.clone() })
            }
            (_, _, class) => {
                return Err(ClaimProblem::Unbound {
                    class: claim.traits.class.clone(),
                    class_exists: class.is_some(),
                });
            }
        }
        Ok(())
    }

    fn attach(&mut self, volume: Option<(Name, Name)>) {
        let attachment = volume.map(|(driver, handle)| Attachment { driver, handle });
        if let Some(attachment) = attachment.filter(|attachment| !self.attachments.contains(attachment)) {
            self.attachments.push(attachment);
        }
    }
}

/// The unbound claim that an ephemeral volume's next pod will get. Returns `None` if the class provisions volumes
/// before scheduling. The old volume is then the best guess at where the new one will be.
fn next_claim(cluster: &Cluster, claim: &Claim) -> Option<DelayedClaim> {
    let class = cluster.storage_class(&claim.traits.class)?;
    let key = Key::new(claim.key.namespace.clone(), format!("{} (recreated)", claim.key.name));
    let claim = Claim {
        key,
        volume: None,
        is_bound: false,
        terminating: false,
        selected_node: None,
        ..claim.clone()
    };
    (class.waits_for_first_consumer() || !class.can_provision())
        .then(|| DelayedClaim { claim: claim.into(), class: class.clone() })
}

/// The driver of the volume that an unbound claim will get, and a stand-in for its handle.
fn future_volume(claim: &Claim, class: &StorageClass) -> (Name, Name) {
    let migrated = Migration::ALL.into_iter().find(|migration| migration.plugin == &*class.provisioner);
    let driver = migrated.map_or(class.provisioner.clone(), |migration| migration.driver.into());
    (driver, format!("claim {}", claim.key).into())
}
