//! Lookups of CapacityBuffers, ProvisioningRequests and PodTemplates.

use std::sync::Arc;

use super::Cluster;
use crate::model::{CapacityBuffer, Key, Name, PodTemplate, ProvisioningRequest, RuntimeClass};

impl Cluster {
    pub fn capacity_buffers(&self) -> impl Iterator<Item = &Arc<CapacityBuffer>> {
        self.plain.capacity_buffers.values()
    }

    pub fn provisioning_requests(&self) -> impl Iterator<Item = &Arc<ProvisioningRequest>> {
        self.plain.provisioning_requests.values()
    }

    pub fn provisioning_request(&self, key: &Key) -> Option<&Arc<ProvisioningRequest>> {
        self.plain.provisioning_requests.get(key)
    }

    pub fn runtime_class(&self, name: &Name) -> Option<&Arc<RuntimeClass>> {
        self.plain.runtime_classes.get(&Key::global(name))
    }

    pub fn pod_template(&self, namespace: &Name, name: &Name) -> Option<&Arc<PodTemplate>> {
        self.plain.pod_templates.get(&Key::new(namespace.clone(), name.clone()))
    }
}
