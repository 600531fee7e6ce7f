//! Exact quantities, and Kubernetes objects reduced to the fields that decisions read.
//!
//! Each type decodes directly from the API server's JSON, and skips the fields that it does not keep.

mod amounts;
mod backoff;
mod cluster_autoscaler;
mod config_map;
mod container_status;
mod device;
mod failed_create;
mod group;
mod hash_selector;
mod hpa;
mod kill;
mod labels;
mod limit_range;
mod machine;
mod mark;
mod meta;
mod named;
mod namespace;
mod node;
mod pdb;
mod placement;
mod pod;
mod pod_spec;
mod pod_status;
mod pod_wire;
mod price;
mod program;
mod quantity;
mod quota;
mod resize;
mod resource_claim;
mod resources;
mod sample;
mod scale;
mod selector;
mod signals;
mod spare_room;
mod storage;
mod text;
mod topology;
mod upstream;
mod volume;
mod webhook;
mod workload;

pub use amounts::Amounts;
pub use backoff::exponential_backoff;
pub use cluster_autoscaler::AutoscalerStatus;
pub use config_map::ConfigMap;
pub use container_status::{Restart, RunState};
pub use device::{Attribute, DeclaredDevices, Device, DeviceId, NodeDevices, ResourceSlice};
pub use failed_create::{FailedCreate, may_concern_size, refusal_cause, refusing_quota, requested_of_quota};
pub use group::{
    BrokenGroup, Declared, GroupFailure, GroupOptions, Instance, NodeGroup, NodeGroups, ResizeError,
};
pub use hash_selector::{NetworkPolicy, Service};
pub use hpa::{Hpa, Scaling, Utilization};
pub use kill::{InitContainerKill, Kill, PressureEviction};
pub use labels::{Annotations, Labels};
pub use limit_range::{LimitRange, Limits};
pub use machine::{Infrastructure, InfrastructureError, Machine, MachineGroup};
pub use mark::Mark;
pub use meta::{Key, Metadata, Name, Object, Owner, OwnerKind, share};
pub use named::Named;
pub use namespace::Namespace;
pub use node::Node;
pub use pdb::{Pdb, PdbStatus};
pub use placement::{HostPort, NodeTerm, Placement, Taint, TaintEffect, Toleration};
pub use pod::{Phase, Pod};
pub use pod_spec::{Container, PodSpec, Qos, Role};
pub use price::{GroupPrices, NotAPrice, Price, PriceRange};
pub use program::{Heap, Program};
pub use quantity::Quantity;
pub use quota::ResourceQuota;
pub use resize::{Resize, ResizeState, ResizeSupport};
pub use resource_claim::{
    Consumer, DeviceClaim, DeviceClass, DeviceConstraint, DeviceRequest, DeviceSelector, ExactRequest,
    PodClaim, ResourceClaim, ResourceClaimTemplate,
};
pub use resources::{Field, PerResource, Requirements, Resource, ResourceList, ResourceName};
pub use sample::{ContainerUsage, PastSeries, PodUsage, TracePoint};
pub use scale::Scale;
pub use selector::Selector;
pub use signals::{CgroupReading, CgroupReadings, Series, SeriesLabels, SignalsFailure, Values};
pub use spare_room::{
    BufferStatus, CapacityBuffer, PodTemplate, ProvisioningRequest, RuntimeClass, TemplateReference,
};
pub use storage::{
    Claim, CsiDriver, CsiNode, NodeDrivers, PersistentVolume, StorageCapacity, StorageClass, VolumeAttachment,
};
pub use text::{counted, is_dns_label, joined, printable, root_cause, rough_duration, shortened, truncated};
pub use topology::{PodFilter, PodTerm, Spread};
pub use upstream::{Component, Flag, Lease, UpstreamProgram};
pub use volume::{Disk, Migration, Volume};
pub use webhook::WebhookConfiguration;
pub use workload::Workload;
