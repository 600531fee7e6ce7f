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
            let (name, is_ephemeral) = match volume {
                Volume::Claim(name) => (name.clone(), false),
                // A pod template has no name, and its ephemeral claims do not exist yet.
                Volume::Ephemeral(_) if pod.key.name.is_empty() => continue,
                Volume::Ephemeral(volume) => (format!("{}-{volume}", pod.key.name).into(), true),
                Volume::Inline(disk) => {
                    needs.attach(disk.migration().map(|migration| (migration.driver.into(), disk.handle())));
                    continue;
                }
            };
            let claim = cluster.claim(&Key::new(pod.key.namespace.clone(), name.clone()));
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
            None => class.map(|class| {
                let migrated =
                    Migration::ALL.into_iter().find(|migration| migration.plugin == &*class.provisioner);
                (
                    migrated.map_or(class.provisioner.clone(), |migration| migration.driver.into()),
                    format!("claim {}", claim.key).into(),
                )
            }),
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
