//! Lookups of PersistentVolumeClaims, volumes, storage classes and CSI objects.

use std::sync::Arc;

use super::Cluster;
use crate::model::{
    Claim, CsiDriver, Key, Name, NodeDrivers, PersistentVolume, StorageCapacity, StorageClass,
    VolumeAttachment,
};

impl Cluster {
    pub fn claim(&self, key: &Key) -> Option<&Arc<Claim>> {
        self.plain.claims.get(key)
    }

    pub fn volume(&self, name: &Name) -> Option<&Arc<PersistentVolume>> {
        self.plain.volumes.get(&Key::global(name))
    }

    pub fn volumes(&self) -> impl Iterator<Item = &Arc<PersistentVolume>> {
        self.plain.volumes.values()
    }

    pub fn storage_class(&self, name: &Name) -> Option<&Arc<StorageClass>> {
        self.plain.storage_classes.get(&Key::global(name))
    }

    /// `None` if the node has no CSINode.
    pub fn drivers_of(&self, node: &Name) -> Option<&NodeDrivers> {
        self.plain.csi_nodes.get(&Key::global(node)).map(|node| &node.drivers)
    }

    pub fn csi_driver(&self, name: &Name) -> Option<&Arc<CsiDriver>> {
        self.plain.csi_drivers.get(&Key::global(name))
    }

    /// The CSI drivers that must be installed on a node before the scheduler puts a pod with their volumes there.
    pub fn required_drivers(&self) -> impl Iterator<Item = &Name> {
        self.plain
            .csi_drivers
            .values()
            .filter(|driver| driver.must_be_installed)
            .map(|driver| &driver.key.name)
    }

    pub fn storage_capacities(&self) -> impl Iterator<Item = &Arc<StorageCapacity>> {
        self.plain.storage_capacities.values()
    }

    pub fn attachments(&self) -> impl Iterator<Item = &Arc<VolumeAttachment>> {
        self.plain.attachments.values()
    }
}
