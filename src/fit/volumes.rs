//! The storage filters: binding, zones, attach limits and volumes that cannot be shared.

use std::{borrow::Cow, cell::OnceCell, collections::BTreeSet, sync::Arc};

use foldhash::{HashMap, HashSet};

use super::{
    ClaimProblem, Host, IncomingPod, Obstacle,
    claims::{Attachment, BoundClaim, DelayedClaim},
};
use crate::{
    cluster::Cluster,
    model::{
        Claim, Key, Labels, Name, Node, NodeTerm, PersistentVolume, Pod, StorageCapacity, StorageClass,
        Volume,
    },
};

/// The claims and volumes that the pods of a layout use.
pub struct Storage<'a> {
    cluster: &'a Cluster,
    /// The pods that use each `ReadWriteOncePod` claim.
    users: HashMap<Key, Vec<Name>>,
    /// The volumes that have been chosen for the delayed claims of placed pods.
    promised_volumes: HashSet<Name>,
    /// By claim, the node and volume that were chosen for it.
    bindings: HashMap<Key, Binding>,
    /// The volumes that can still be bound, by class. Reserved volumes come first, and then the smallest.
    unbound: OnceCell<HashMap<&'a Name, Vec<&'a PersistentVolume>>>,
    capacities: OnceCell<HashMap<&'a Name, Vec<&'a StorageCapacity>>>,
}

struct Binding {
    /// The pod whose placement bound the claim.
    pod: Name,
    node: Name,
    /// `None` if no existing volume matches, so that a new volume is provisioned.
    volume: Option<Name>,
}

impl<'a> Storage<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            users: HashMap::default(),
            promised_volumes: HashSet::default(),
            bindings: HashMap::default(),
            unbound: OnceCell::new(),
            capacities: OnceCell::new(),
        }
    }

    pub fn record_use(&mut self, incoming: &IncomingPod) {
        for claim in &incoming.volume_needs.exclusive {
            self.users.entry(claim.clone()).or_default().push(incoming.pod.key.name.clone());
        }
    }

    /// Undoes [`Self::record_use`] and [`Self::bind`].
    pub fn release(&mut self, incoming: &IncomingPod) {
        let pod = &incoming.pod.key.name;
        for claim in &incoming.volume_needs.exclusive {
            self.users.entry(claim.clone()).or_default().retain(|user| user != pod);
        }
        for DelayedClaim { claim, .. } in &incoming.volume_needs.delayed {
            if self.bindings.get(&claim.key).is_some_and(|binding| binding.pod == *pod)
                && let Some(Binding { volume: Some(volume), .. }) = self.bindings.remove(&claim.key)
            {
                self.promised_volumes.remove(&volume);
            }
        }
    }

    /// Binds the pod's delayed claims as the scheduler would on this host.
    pub fn bind(&mut self, incoming: &IncomingPod, host: &Host) {
        for DelayedClaim { claim, .. } in &incoming.volume_needs.delayed {
            if !self.bindings.contains_key(&claim.key) {
                let volume =
                    self.matching_volume(claim, &host.node, &[]).map(|volume| volume.key.name.clone());
                self.promised_volumes.extend(volume.clone());
                let (pod, node) = (incoming.pod.key.name.clone(), host.node.name.clone());
                self.bindings.insert(claim.key.clone(), Binding { pod, node, volume });
            }
        }
    }

    /// The obstacles that rule out every node.
    pub fn blockers(&self, incoming: &IncomingPod) -> Vec<Obstacle> {
        let in_use = incoming.volume_needs.exclusive.iter().filter_map(|claim| {
            let user = self.users.get(claim)?.first()?.clone();
            Some(Obstacle::Claim { claim: claim.name.clone(), problem: ClaimProblem::InUse(user) })
        });
        incoming.volume_needs.blockers.iter().cloned().chain(in_use).collect()
    }

    pub fn obstacles(&self, incoming: &IncomingPod, host: &Host) -> Vec<Obstacle> {
        if incoming.pod.volumes.is_empty() {
            return Vec::new();
        }
        let mut obstacles: Vec<_> = incoming
            .volume_needs
            .bound
            .iter()
            .flat_map(|bound| bound_volume_obstacles(bound, host))
            .collect();
        let mut chosen = Vec::new();
        for DelayedClaim { claim, class } in &incoming.volume_needs.delayed {
            let selected =
                claim.selected_node.as_ref().or(self.bindings.get(&claim.key).map(|binding| &binding.node));
            let volume = self.matching_volume(claim, &host.node, &chosen).filter(|_| selected.is_none());
            match (selected, volume) {
                (Some(node), _) if *node != host.node.name => obstacles.push(Obstacle::Claim {
                    claim: claim.key.name.clone(),
                    problem: ClaimProblem::TiedToNode(node.clone()),
                }),
                (Some(_), _) if claim.selected_node.is_none() => {}
                (_, Some(volume)) => chosen.push(&volume.key.name),
                (_, None) => obstacles.extend(self.provisioning_obstacle(claim, class, &host.node.labels)),
            }
        }
        obstacles.extend(self.missing_drivers(&incoming.volume_needs.attachments, host));
        obstacles.extend(over_attach_limits(&incoming.volume_needs.attachments, host));
        obstacles.extend(disk_conflicts(&incoming.pod, &host.pods));
        obstacles
    }

    fn missing_drivers(&self, wanted: &[Attachment], host: &Host) -> impl Iterator<Item = Obstacle> {
        let is_missing = |driver: &&Name| {
            wanted.iter().any(|attachment| attachment.driver == **driver)
                && host.drivers.as_ref().is_none_or(|drivers| !drivers.limits.contains_key(*driver))
        };
        self.cluster.required_drivers().filter(is_missing).cloned().map(Obstacle::MissingDriver)
    }

    /// The existing volume that the claim would be bound to on this node. A volume that is reserved for the claim
    /// ends the search, even if the node cannot reach that volume.
    fn matching_volume(&self, claim: &Claim, node: &Node, chosen: &[&Name]) -> Option<&'a PersistentVolume> {
        let unbound = self.unbound.get_or_init(|| {
            let mut by_class = HashMap::<_, Vec<_>>::default();
            let can_be_bound = |volume: &PersistentVolume| match &volume.claim {
                Some((claim, _)) => self.cluster.claim(claim).is_some_and(|claim| !claim.is_bound),
                None => volume.is_available,
            };
            for volume in self.cluster.volumes().filter(|volume| !volume.terminating && can_be_bound(volume))
            {
                by_class.entry(&volume.traits.class).or_default().push(&**volume);
            }
            by_class.values_mut().for_each(|volumes| {
                volumes.sort_by_key(|volume| (volume.claim.is_none(), volume.traits.size))
            });
            by_class
        });
        let wanted = &claim.traits;
        for volume in unbound.get(&wanted.class)? {
            let (name, offered) = (&volume.key.name, &volume.traits);
            if offered.size < wanted.size
                || (offered.is_block, &offered.attributes_class)
                    != (wanted.is_block, &wanted.attributes_class)
                || chosen.contains(&name)
                || self.promised_volumes.contains(name)
            {
                continue;
            }
            let is_in_reach = || matches_any_term(volume.node_terms.as_deref(), &node.labels);
            match &volume.claim {
                Some((key, uid)) if *key == claim.key && (uid.is_empty() || *uid == claim.uid) => {
                    return is_in_reach().then_some(volume);
                }
                None if claim.selector.as_ref().is_none_or(|selector| selector.matches(&volume.labels))
                    && wanted.access_modes.iter().all(|mode| offered.access_modes.contains(mode))
                    && is_in_reach() =>
                {
                    return Some(volume);
                }
                _ => {}
            }
        }
        None
    }

    fn provisioning_obstacle(
        &self,
        claim: &Claim,
        class: &Arc<StorageClass>,
        labels: &Labels,
    ) -> Option<Obstacle> {
        let (topologies, size) = (class.topologies(), claim.traits.size);
        let (claim, name) = (claim.key.name.clone(), class.key.name.clone());
        if !class.can_provision() {
            return Some(Obstacle::NoVolume { claim, class: name });
        }
        if !topologies.is_empty() && !matches_any_term(Some(&topologies), labels) {
            return Some(Obstacle::ClassTopology { claim, class: name, terms: topologies });
        }
        self.cluster.csi_driver(&class.provisioner).filter(|driver| driver.tracks_capacity)?;
        let capacities = self.capacities.get_or_init(|| {
            let mut by_class = HashMap::<_, Vec<_>>::default();
            self.cluster.storage_capacities().for_each(|capacity| {
                by_class.entry(&capacity.storage_class_name).or_default().push(&**capacity)
            });
            by_class
        });
        let in_reach = capacities.get(&name).into_iter().flatten();
        let in_reach = in_reach.filter(|capacity| {
            capacity.node_topology.as_ref().is_some_and(|selector| selector.matches(labels))
        });
        let largest = in_reach.filter_map(|capacity| capacity.largest_volume()).max();
        (largest < Some(size)).then_some(Obstacle::StorageCapacity { claim, class: name, size, largest })
    }
}

fn matches_any_term(terms: Option<&[NodeTerm]>, labels: &Labels) -> bool {
    terms.is_none_or(|terms| terms.iter().any(|term| term.matches_labels(labels)))
}

fn bound_volume_obstacles(
    BoundClaim { claim, volume, is_ephemeral }: &BoundClaim,
    host: &Host,
) -> Vec<Obstacle> {
    let labels = &host.node.labels;
    let mut obstacles = Vec::new();
    if let Some(terms) = node_terms(volume, host).filter(|terms| !matches_any_term(Some(terms), labels)) {
        obstacles.push(Obstacle::VolumeAffinity { claim: claim.clone(), terms: terms.into_owned() });
    }
    // A node without any of these labels is taken to be in every zone.
    if !is_ephemeral && TOPOLOGY_LABELS.iter().any(|(key, _)| labels.get(key).is_some()) {
        for (key, stable) in TOPOLOGY_LABELS {
            let Some(listed) = volume.labels.value(key).filter(|listed| !zones(listed).any(str::is_empty))
            else {
                continue;
            };
            if !labels
                .get(key)
                .or(labels.get(stable))
                .is_some_and(|own| zones(listed).any(|zone| zone == own))
            {
                obstacles.push(Obstacle::VolumeZone { claim: claim.clone(), key, value: listed.clone() });
            }
        }
    }
    obstacles
}

/// The volume's node affinity. If the node has migrated the volume's in-tree plugin to CSI, the zone is looked up
/// under the CSI driver's label.
fn node_terms<'a>(volume: &'a PersistentVolume, host: &Host) -> Option<Cow<'a, [NodeTerm]>> {
    let written = volume.node_terms.as_deref();
    let is_migrated = |plugin| {
        host.drivers
            .iter()
            .flat_map(|drivers| &drivers.migrated_plugins)
            .any(|migrated| &**migrated == plugin)
    };
    let migration = volume
        .disk
        .as_ref()
        .and_then(|disk| disk.migration())
        .filter(|migration| is_migrated(migration.plugin));
    let Some(driver_key) = migration.and_then(|migration| migration.zone_label) else {
        return written.map(Cow::Borrowed);
    };
    let terms = written.unwrap_or_default();
    if let Some(key) =
        ZONE_LABELS.into_iter().find(|key| terms.iter().any(|term| term.rekeyed(key, driver_key).is_some()))
    {
        return Some(
            terms.iter().map(|term| term.rekeyed(key, driver_key).unwrap_or(term.clone())).collect(),
        );
    }
    let Some(listed) = ZONE_LABELS.into_iter().find_map(|key| volume.labels.get(key)) else {
        return written.map(Cow::Borrowed);
    };
    let listed: Vec<Name> = zones(listed).map(Into::into).collect();
    let zone = NodeTerm::of_labels([(&driver_key.into(), &listed[..])].into_iter());
    Some(
        if terms.is_empty() {
            vec![zone]
        } else {
            terms.iter().map(|term| term.clone().and(&zone)).collect()
        }
        .into(),
    )
}

fn zones(listed: &str) -> impl Iterator<Item = &str> {
    listed.split("__").map(str::trim)
}

fn over_attach_limits<'a>(wanted: &'a [Attachment], host: &'a Host) -> impl Iterator<Item = Obstacle> + 'a {
    let limits = host.drivers.iter().flat_map(|drivers| &drivers.limits);
    limits.filter_map(|(driver, limit)| {
        let wanted = wanted
            .iter()
            .filter(|attachment| attachment.driver == *driver && !host.attached.contains(attachment))
            .count();
        let limit = limit.filter(|_| wanted > 0)?;
        let present = host
            .attached
            .iter()
            .chain(&host.volume_attachments)
            .filter(|attachment| attachment.driver == *driver);
        let attached = present.map(|it| &it.handle).collect::<BTreeSet<_>>().len();
        (attached + wanted > limit as usize).then(|| Obstacle::AttachLimit {
            driver: driver.clone(),
            limit,
            attached,
            wanted,
        })
    })
}

fn disk_conflicts<'a>(pod: &'a Pod, others: &'a [Arc<Pod>]) -> impl Iterator<Item = Obstacle> + 'a {
    fn disks(pod: &Pod) -> impl Iterator<Item = &crate::model::Disk> {
        pod.volumes
            .iter()
            .filter_map(|volume| if let Volume::Inline(disk) = volume { Some(disk) } else { None })
    }
    disks(pod).filter_map(|disk| {
        let holder = others.iter().find(|other| disks(other).any(|held| held.conflicts_with(disk)))?;
        Some(Obstacle::DiskInUse { disk: disk.id.clone(), pod: holder.key.clone() })
    })
}

const ZONE_LABELS: [&str; 2] = [Node::ZONE, "failure-domain.beta.kubernetes.io/zone"];
/// Each topology label of a volume, with the stable label that is used if the node lacks the first.
const TOPOLOGY_LABELS: [(&str, &str); 4] = [
    (ZONE_LABELS[0], Node::ZONE),
    (ZONE_LABELS[1], Node::ZONE),
    ("topology.kubernetes.io/region", "topology.kubernetes.io/region"),
    ("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"),
];
