//! The kinds that need a table but no index. To add a kind, add a line to the list at the end of this file.

use std::sync::Arc;

use super::{Kind, table::Table};
use crate::{
    api::{self, FieldError},
    model::{
        AutoscalerStatus, CapacityBuffer, Claim, ConfigMap, CsiDriver, CsiNode, DeviceClass, FailedCreate,
        Key, Lease, LimitRange, Machine, MachineGroup, Named, Namespace, NetworkPolicy, Pdb,
        PersistentVolume, PodTemplate, ProvisioningRequest, ResourceClaim, ResourceClaimTemplate,
        ResourceQuota, ResourceSlice, RuntimeClass, Service, StorageCapacity, StorageClass, VolumeAttachment,
        WebhookConfiguration,
    },
};

macro_rules! plain_tables {
    ($($kind:ident => $table:ident: $record:ty,)*) => {
        #[derive(Clone, Default)]
        pub(super) struct Tables {
            $(pub $table: Table<$record>,)*
        }

        #[derive(Debug)]
        pub enum Plain {
            $($kind(Arc<$record>),)*
        }

        impl Plain {
            pub(super) fn decode(kind: Kind, json: &str) -> Result<Self, FieldError> {
                match kind {
                    $(Kind::$kind => api::from_json(json).map(Self::$kind),)*
                    _ => Err(FieldError { field: "kind".into(), problem: format!("{kind} has no table") }),
                }
            }

            pub(super) fn key(&self) -> &Key {
                match self {
                    $(Self::$kind(record) => &record.key,)*
                }
            }
        }

        impl Tables {
            pub fn insert(&mut self, record: Plain) {
                match record {
                    $(Plain::$kind(record) => drop(self.$table.insert(record.key.clone(), record)),)*
                }
            }

            pub fn remove(&mut self, kind: Kind, key: &Key) {
                match kind {
                    $(Kind::$kind => drop(self.$table.remove(key)),)*
                    _ => {}
                }
            }

            pub fn keys(&self, kind: Kind) -> Box<dyn Iterator<Item = Key> + '_> {
                match kind {
                    $(Kind::$kind => Box::new(self.$table.keys().cloned()),)*
                    _ => Box::new(std::iter::empty()),
                }
            }
        }
    };
}

plain_tables! {
    LimitRange => limit_ranges: LimitRange,
    ResourceQuota => quotas: ResourceQuota,
    ConfigMap => config_maps: ConfigMap,
    Lease => leases: Lease,
    WebhookConfiguration => webhook_configurations: WebhookConfiguration,
    AutoscalerLease => autoscaler_leases: Lease,
    AutoscalerStatus => autoscaler_statuses: AutoscalerStatus,
    FailedCreate => failed_creates: FailedCreate,
    Pdb => pdbs: Pdb,
    Service => services: Service,
    NetworkPolicy => network_policies: NetworkPolicy,
    MachineDeployment => machine_deployments: MachineGroup,
    MachineSet => machine_sets: MachineGroup,
    MachinePool => machine_pools: MachineGroup,
    Machine => machines: Machine,
    Priorities => priorities: ConfigMap,
    Namespace => namespaces: Namespace,
    PriorityClass => priority_classes: Named,
    ServiceAccount => service_accounts: Named,
    Claim => claims: Claim,
    PersistentVolume => volumes: PersistentVolume,
    StorageClass => storage_classes: StorageClass,
    CsiNode => csi_nodes: CsiNode,
    CsiDriver => csi_drivers: CsiDriver,
    StorageCapacity => storage_capacities: StorageCapacity,
    VolumeAttachment => attachments: VolumeAttachment,
    PodTemplate => pod_templates: PodTemplate,
    RuntimeClass => runtime_classes: RuntimeClass,
    CapacityBuffer => capacity_buffers: CapacityBuffer,
    ProvisioningRequest => provisioning_requests: ProvisioningRequest,
    DeviceClass => device_classes: DeviceClass,
    ResourceSlice => resource_slices: ResourceSlice,
    ResourceClaim => resource_claims: ResourceClaim,
    ResourceClaimTemplate => resource_claim_templates: ResourceClaimTemplate,
}
