//! The messages of cluster-autoscaler's `externalgrpc.proto`, by their field numbers.
//!
//! cluster-autoscaler 1.35 moved some fields to new numbers and reused no old number. So plimsoll sends both forms
//! and reads either.

use std::collections::BTreeMap;

use prost::Message;

/// Any request that holds only a group's id. With an empty id, it also encodes every empty message.
#[derive(Clone, PartialEq, Message)]
pub struct Id {
    #[prost(string, tag = 1)]
    pub id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Groups {
    #[prost(message, repeated, tag = 1)]
    pub groups: Vec<Group>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Group {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(int32, tag = 2)]
    pub min_size: i32,
    #[prost(int32, tag = 3)]
    pub max_size: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct TargetSize {
    #[prost(int32, tag = 1)]
    pub size: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Delta {
    #[prost(int32, tag = 1)]
    pub delta: i32,
    #[prost(string, tag = 2)]
    pub id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Deletion {
    #[prost(message, repeated, tag = 1)]
    pub nodes: Vec<NamedNode>,
    #[prost(string, tag = 2)]
    pub id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct NamedNode {
    #[prost(string, tag = 1)]
    pub provider_id: String,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(btree_map = "string, string", tag = 3)]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = 4)]
    pub annotations: BTreeMap<String, String>,
}

/// Each time is in seconds, in both forms.
#[derive(Clone, PartialEq, Message)]
pub struct PriceRequest {
    #[prost(message, optional, tag = 1)]
    pub node: Option<NamedNode>,
    #[prost(message, optional, tag = 2)]
    pub start_before_1_35: Option<Count>,
    #[prost(message, optional, tag = 3)]
    pub end_before_1_35: Option<Count>,
    #[prost(message, optional, tag = 4)]
    pub start: Option<Count>,
    #[prost(message, optional, tag = 5)]
    pub end: Option<Count>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PriceReply {
    #[prost(double, tag = 1)]
    pub price: f64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Instances {
    #[prost(message, repeated, tag = 1)]
    pub instances: Vec<Instance>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Instance {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(message, optional, tag = 2)]
    pub status: Option<InstanceStatus>,
}

#[derive(Clone, PartialEq, Message)]
pub struct InstanceStatus {
    #[prost(int32, tag = 1)]
    pub state: i32,
    #[prost(message, optional, tag = 2)]
    pub error: Option<InstanceError>,
}

impl InstanceStatus {
    pub const UNSPECIFIED: i32 = 0;
    pub const DELETING: i32 = 3;
}

#[derive(Clone, PartialEq, Message)]
pub struct InstanceError {
    #[prost(string, tag = 1)]
    pub code: String,
    #[prost(string, tag = 2)]
    pub message: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Template {
    #[prost(message, optional, tag = 1)]
    pub node_before_1_35: Option<Node>,
    /// The protocol declares this field as bytes, which have the same wire format as an embedded message.
    #[prost(message, optional, tag = 2)]
    pub node: Option<Node>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Node {
    #[prost(message, optional, tag = 1)]
    pub metadata: Option<Metadata>,
    #[prost(message, optional, tag = 2)]
    pub spec: Option<NodeSpec>,
    #[prost(message, optional, tag = 3)]
    pub status: Option<NodeStatus>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Metadata {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(btree_map = "string, string", tag = 11)]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeSpec {
    #[prost(message, repeated, tag = 5)]
    pub taints: Vec<Taint>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Taint {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub value: String,
    #[prost(string, tag = 3)]
    pub effect: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeStatus {
    #[prost(btree_map = "string, message", tag = 1)]
    pub capacity: BTreeMap<String, Quantity>,
    #[prost(btree_map = "string, message", tag = 2)]
    pub allocatable: BTreeMap<String, Quantity>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Quantity {
    #[prost(string, tag = 1)]
    pub text: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct OptionsRequest {
    #[prost(string, tag = 1)]
    pub id: String,
    #[prost(message, optional, tag = 2)]
    pub defaults: Option<Options>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OptionsReply {
    #[prost(message, optional, tag = 1)]
    pub options: Option<Options>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Options {
    #[prost(double, tag = 1)]
    pub utilization_threshold: f64,
    #[prost(double, tag = 2)]
    pub gpu_utilization_threshold: f64,
    #[prost(message, optional, tag = 3)]
    pub unneeded_nanoseconds: Option<Count>,
    #[prost(message, optional, tag = 4)]
    pub unready_nanoseconds: Option<Count>,
    #[prost(message, optional, tag = 5)]
    pub provision_nanoseconds: Option<Count>,
    #[prost(bool, tag = 6)]
    pub is_zero_or_max: bool,
    #[prost(bool, tag = 7)]
    pub ignore_daemon_sets: bool,
    #[prost(message, optional, tag = 8)]
    pub unneeded_seconds: Option<Count>,
    #[prost(message, optional, tag = 9)]
    pub unready_seconds: Option<Count>,
    #[prost(message, optional, tag = 10)]
    pub provision_seconds: Option<Count>,
}

/// A duration in either form. The first field is nanoseconds in meta/v1's `Duration`, and seconds in protobuf's.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Count {
    #[prost(int64, tag = 1)]
    pub count: i64,
}
