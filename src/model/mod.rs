//! Exact quantities, and Kubernetes objects reduced to the fields that decisions read.
//!
//! Each record decodes straight from the API server's JSON; everything else is skipped unparsed.

mod amounts;
mod config_map;
mod group;
mod labels;
mod machine;
mod meta;
mod node;
mod placement;
mod pod;
mod pod_spec;
mod quantity;
mod resources;
mod sample;
mod text;
mod workload;

pub use amounts::Amounts;
pub use config_map::ConfigMap;
pub use group::{BrokenGroup, NodeGroup, NodeGroups};
pub use labels::{Annotations, Labels};
pub use machine::{Machine, MachineGroup};
pub use meta::{Key, Metadata, Name, Object, Owner, OwnerKind};
pub use node::Node;
pub use placement::{HostPort, NodeTerm, Placement, Taint, TaintEffect, UnmodelledRule};
pub use pod::Pod;
pub use pod_spec::{PodSpec, Role};
pub use quantity::Quantity;
pub use resources::{PerResource, Requirements, Resource, ResourceList, ResourceName};
pub use sample::PodUsage;
pub use text::{counted, joined, printable, rough_duration};
pub use workload::Workload;
