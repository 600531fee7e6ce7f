//! The volumes of a pod that limit which nodes it can run on.

use serde::{Deserialize, de::IgnoredAny};

use super::{Name, Resource, program::ResourceFieldRef};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Volume {
    Claim(Name),
    /// Holds the volume's name. The claim's name is made from the pod's name and the volume's.
    Ephemeral(Name),
    /// An ephemeral volume of a pod that is yet to replace the pod of the same name. It will get a new claim.
    RecreatedEphemeral(Name),
    Inline(Disk),
}

impl Volume {
    /// The name of the volume's claim, or for a recreated volume that of the claim before it.
    pub fn claim_name(&self, pod: &str) -> Option<Name> {
        match self {
            Self::Claim(name) => Some(name.clone()),
            // A pod template has no name, and its ephemeral claims do not exist yet.
            Self::Ephemeral(volume) | Self::RecreatedEphemeral(volume) => {
                (!pod.is_empty()).then(|| format!("{pod}-{volume}").into())
            }
            Self::Inline(_) => None,
        }
    }

    pub fn recreated(&self) -> Self {
        if let Self::Ephemeral(name) = self { Self::RecreatedEphemeral(name.clone()) } else { self.clone() }
    }
}

/// A disk that is referenced through one of the in-tree volume plugins that predate CSI.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Disk {
    kind: DiskKind,
    pub id: Name,
    read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum DiskKind {
    Migrated(&'static Migration),
    Iscsi,
    /// Holds the addresses of the Ceph monitors.
    Rbd(Vec<Name>),
}

/// An in-tree plugin, and the CSI driver that now does its work.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Migration {
    pub plugin: &'static str,
    pub driver: &'static str,
    /// The driver's own node label for the zone, if CSI migration translates a volume's zone to that label.
    pub zone_label: Option<&'static str>,
}

const EBS: Migration = Migration {
    plugin: "kubernetes.io/aws-ebs",
    driver: "ebs.csi.aws.com",
    zone_label: Some("topology.ebs.csi.aws.com/zone"),
};
const GCE: Migration = Migration {
    plugin: "kubernetes.io/gce-pd",
    driver: "pd.csi.storage.gke.io",
    zone_label: Some("topology.gke.io/zone"),
};
const CINDER: Migration = Migration {
    plugin: "kubernetes.io/cinder",
    driver: "cinder.csi.openstack.org",
    zone_label: Some("topology.cinder.csi.openstack.org/zone"),
};
const AZURE: Migration =
    Migration { plugin: "kubernetes.io/azure-disk", driver: "disk.csi.azure.com", zone_label: None };
const PORTWORX: Migration =
    Migration { plugin: "kubernetes.io/portworx-volume", driver: "pxd.portworx.com", zone_label: None };

impl Migration {
    pub const ALL: [&Self; 5] = [&EBS, &GCE, &CINDER, &AZURE, &PORTWORX];
}

impl Disk {
    pub fn migration(&self) -> Option<&'static Migration> {
        if let DiskKind::Migrated(migration) = self.kind { Some(migration) } else { None }
    }

    /// The id as the CSI driver knows it: `aws://zone/vol-1` is `vol-1`.
    pub fn handle(&self) -> Name {
        self.id
            .rsplit('/')
            .next()
            .filter(|_| self.migration() == Some(&EBS))
            .map_or(self.id.clone(), Into::into)
    }

    /// Whether the two disks cannot be mounted by two pods on the same node.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let is_written = !(self.read_only && other.read_only);
        self.id == other.id
            && match (&self.kind, &other.kind) {
                (DiskKind::Rbd(ours), DiskKind::Rbd(theirs)) => {
                    is_written && ours.iter().any(|monitor| theirs.contains(monitor))
                }
                (ours, theirs) if ours != theirs => false,
                (DiskKind::Migrated(migration), _) => {
                    **migration == EBS || (**migration == GCE && is_written)
                }
                _ => is_written,
            }
    }
}

/// A pod's volume, or the spec of a PersistentVolume, which names its disk in the same way.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireVolume {
    name: String,
    persistent_volume_claim: Option<Box<Source>>,
    ephemeral: Option<IgnoredAny>,
    pub host_path: Option<IgnoredAny>,
    empty_dir: Option<EmptyDir>,
    #[serde(rename = "downwardAPI")]
    downward_api: Option<DownwardApi>,
    aws_elastic_block_store: Option<Box<Source>>,
    gce_persistent_disk: Option<Box<Source>>,
    cinder: Option<Box<Source>>,
    azure_disk: Option<Box<Source>>,
    portworx_volume: Option<Box<Source>>,
    iscsi: Option<Box<Source>>,
    rbd: Option<Box<Source>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Source {
    #[serde(
        alias = "claimName",
        alias = "volumeID",
        alias = "pdName",
        alias = "diskURI",
        alias = "iqn",
        alias = "image"
    )]
    id: Name,
    pool: Option<String>,
    monitors: Vec<Name>,
    read_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EmptyDir {
    medium: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DownwardApi {
    items: Vec<DownwardFile>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DownwardFile {
    resource_field_ref: Option<ResourceFieldRef>,
}

impl WireVolume {
    /// The limits that this volume exposes through the downward API, each as a container's name and a resource.
    pub fn limits_read(&self) -> impl Iterator<Item = (Name, Resource)> {
        let files = self.downward_api.iter().flat_map(|volume| &volume.items);
        let references = files.filter_map(|file| file.resource_field_ref.as_ref());
        references.filter_map(|reference| Some((reference.container_name.clone(), reference.limit_read()?)))
    }

    /// The volume's name, if its data is on the node's disk.
    pub fn local_name(&self) -> Option<Name> {
        let is_local = self.host_path.is_some()
            || self.empty_dir.as_ref().is_some_and(|empty_dir| empty_dir.medium != "Memory");
        is_local.then(|| self.name.as_str().into())
    }

    pub fn into_volume(self) -> Option<Volume> {
        match &self.persistent_volume_claim {
            Some(claim) => Some(Volume::Claim(claim.id.clone())),
            None if self.ephemeral.is_some() => Some(Volume::Ephemeral(self.name.into())),
            None => self.into_disk().map(Volume::Inline),
        }
    }

    pub fn into_disk(self) -> Option<Disk> {
        if let Some(Source { id, pool, monitors, read_only }) = self.rbd.map(|source| *source) {
            let id = format!("{}/{id}", pool.as_deref().unwrap_or("rbd")).into();
            return Some(Disk { kind: DiskKind::Rbd(monitors), id, read_only });
        }
        let migrated = [
            self.aws_elastic_block_store,
            self.gce_persistent_disk,
            self.cinder,
            self.azure_disk,
            self.portworx_volume,
        ];
        let mut sources = Migration::ALL
            .map(DiskKind::Migrated)
            .into_iter()
            .zip(migrated)
            .chain([(DiskKind::Iscsi, self.iscsi)]);
        sources.find_map(|(kind, source)| {
            source.map(|source| Disk { kind, id: source.id, read_only: source.read_only })
        })
    }
}
