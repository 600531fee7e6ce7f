//! Lookups of ResourceSlices, ResourceClaims, their templates and DeviceClasses, and the indexes behind them.

use std::{borrow::Cow, sync::Arc};

use super::{
    Cluster, Kind,
    plain::Plain,
    table::{Index, Keyed},
};
use crate::model::{
    Amounts, DeviceClass, Key, Name, Node, NodeDevices, Pod, ResourceClaim, ResourceClaimTemplate,
    ResourceSlice,
};

#[derive(Clone, Default)]
pub(super) struct DeviceIndexes {
    slices_by_node: Index<Name, ResourceSlice>,
    slices_by_pool: Index<(Name, Name), ResourceSlice>,
    claims_by_pod: Index<Key, ResourceClaim>,
}

impl Cluster {
    pub fn device_class(&self, name: &Name) -> Option<&Arc<DeviceClass>> {
        self.plain.device_classes.get(&Key::global(name))
    }

    pub fn resource_claim(&self, key: &Key) -> Option<&Arc<ResourceClaim>> {
        self.plain.resource_claims.get(key)
    }

    pub fn resource_claims(&self) -> impl Iterator<Item = &Arc<ResourceClaim>> {
        self.plain.resource_claims.values()
    }

    pub fn resource_claim_template(&self, key: &Key) -> Option<&Arc<ResourceClaimTemplate>> {
        self.plain.resource_claim_templates.get(key)
    }

    /// The claim that has been made from a template for this entry of the pod's `resourceClaims`.
    pub fn claim_made_for(&self, pod: &Pod, entry: &Name) -> Option<&Arc<ResourceClaim>> {
        let mut claims = self.devices.claims_by_pod.get(&pod.key);
        claims.find(|claim| claim.made_for.as_ref().is_some_and(|it| it.uid == pod.uid && it.entry == *entry))
    }

    /// Why the cache cannot tell which devices exist and which are free.
    pub fn why_devices_are_unknown(&self) -> Option<Name> {
        let failure = Kind::DEVICES.iter().find_map(|kind| self.watch_failure(*kind).cloned());
        failure.or_else(|| {
            self.plain
                .device_classes
                .is_empty()
                .then(|| "there is no DeviceClass of resource.k8s.io/v1".into())
        })
    }

    /// The slices of the newest generation of each pool.
    pub fn resource_slices(&self) -> impl Iterator<Item = &Arc<ResourceSlice>> {
        self.plain.resource_slices.values().filter(|slice| self.is_newest(slice))
    }

    /// The [`Self::resource_slices`] that belong to one node.
    pub fn slices_of<'a>(&'a self, node: &Name) -> impl Iterator<Item = &'a Arc<ResourceSlice>> + use<'a> {
        self.devices.slices_by_node.get(node).filter(|slice| self.is_newest(slice))
    }

    /// The [`Self::resource_slices`] that several nodes share.
    pub fn shared_slices(&self) -> impl Iterator<Item = &Arc<ResourceSlice>> {
        self.slices_of(&Name::default())
    }

    /// Whether the driver has published every slice of this slice's pool.
    pub fn is_pool_complete(&self, slice: &ResourceSlice) -> bool {
        let pool = self.devices.slices_by_pool.get(&slice.pool);
        pool.filter(|other| other.generation == slice.generation).count() == slice.slices_in_pool
    }

    /// The devices in the node's complete pools.
    pub fn devices_of(&self, node: &Name) -> NodeDevices {
        let mut devices = NodeDevices::default();
        for slice in
            self.slices_of(node).filter(|slice| !slice.devices.is_empty() && self.is_pool_complete(slice))
        {
            devices.0.entry(slice.pool.0.clone()).or_default().extend(slice.devices.iter().cloned());
        }
        devices
    }

    /// The node's capacity, with the count of each driver's devices.
    pub fn capacity_with_devices<'a>(&self, node: &'a Node) -> Cow<'a, Amounts> {
        let mut capacity = Cow::Borrowed(&node.capacity);
        self.devices_of(&node.name)
            .counts()
            .for_each(|(name, count)| capacity.to_mut().add_amount(&name, count));
        capacity
    }

    fn is_newest(&self, slice: &ResourceSlice) -> bool {
        self.devices.slices_by_pool.get(&slice.pool).all(|other| other.generation <= slice.generation)
    }

    pub(super) fn index_device_object(&mut self, record: &Plain) {
        match record {
            Plain::ResourceSlice(slice) => {
                self.devices.slices_by_node.insert(Some(&slice.node), slice);
                self.devices.slices_by_pool.insert(Some(&slice.pool), slice);
            }
            Plain::ResourceClaim(claim) => {
                self.devices.claims_by_pod.insert(claim.made_for.as_ref().map(|it| &it.pod), claim)
            }
            _ => {}
        }
    }

    /// Takes the cached version of an object out of the indexes.
    pub(super) fn unindex_device_object(&mut self, kind: Kind, key: &Key) {
        if let Some(slice) = self.plain.resource_slices.get(key).filter(|_| kind == Kind::ResourceSlice) {
            self.devices.slices_by_node.remove(Some(&slice.node), slice);
            self.devices.slices_by_pool.remove(Some(&slice.pool), slice);
        } else if let Some(claim) =
            self.plain.resource_claims.get(key).filter(|_| kind == Kind::ResourceClaim)
        {
            self.devices.claims_by_pod.remove(claim.made_for.as_ref().map(|it| &it.pod), claim);
        }
    }
}

impl Keyed for ResourceSlice {
    fn key(&self) -> &impl Ord {
        &self.key
    }
}

impl Keyed for ResourceClaim {
    fn key(&self) -> &impl Ord {
        &self.key
    }
}
