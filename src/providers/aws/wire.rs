//! The parts of AWS's replies that plimsoll reads. Auto Scaling's field names begin with a capital letter, and
//! those of EC2 and EKS do not.

use jiff::Timestamp;
use serde::Deserialize;

use crate::model::Labels;

#[derive(Clone, Deserialize)]
pub struct List<T> {
    #[serde(default = "Vec::new", rename = "member", alias = "item")]
    pub items: Vec<T>,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { items: Vec::new() }
    }
}

/// A reply from Auto Scaling. The result element is required, so that a reply from some other program is an error
/// and not an empty list.
#[derive(Deserialize)]
pub struct Reply<T> {
    #[serde(
        rename = "DescribeAutoScalingGroupsResult",
        alias = "DescribeScalingActivitiesResult",
        alias = "DescribeInstanceRefreshesResult",
        alias = "DescribeLaunchConfigurationsResult"
    )]
    pub page: Page<T>,
}

#[derive(Deserialize)]
pub struct Page<T> {
    #[serde(
        default = "List::default",
        rename = "AutoScalingGroups",
        alias = "Activities",
        alias = "InstanceRefreshes",
        alias = "LaunchConfigurations",
        alias = "launchTemplateVersionSet",
        alias = "instanceTypeSet",
        alias = "imagesSet",
        alias = "spotPriceHistorySet"
    )]
    list: List<T>,
    #[serde(default, rename = "NextToken", alias = "nextToken")]
    next_token: String,
}

impl<T> Page<T> {
    /// Returns the items and the next page's token, which is empty on the last page.
    pub fn split(self) -> (Vec<T>, String) {
        (self.list.items, self.next_token)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Group {
    #[serde(rename = "AutoScalingGroupName")]
    pub name: String,
    pub min_size: u32,
    pub max_size: u32,
    pub desired_capacity: u32,
    pub desired_capacity_type: String,
    /// Set only while the group is being deleted.
    pub status: String,
    pub availability_zones: List<String>,
    pub instances: List<Instance>,
    pub suspended_processes: List<Process>,
    pub tags: List<Tag>,
    pub launch_configuration_name: String,
    pub launch_template: Option<TemplateName>,
    pub mixed_instances_policy: MixedPolicy,
    pub operator: Operator,
}

impl Group {
    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.items.iter().find(|tag| tag.key == key).map(|tag| &*tag.value)
    }

    /// The names of the EKS cluster and of the managed node group, if this group belongs to one.
    pub fn nodegroup(&self) -> Option<(&str, &str)> {
        self.tag("eks:cluster-name").zip(self.tag("eks:nodegroup-name"))
    }

    pub fn has_suspended(&self, process: &str) -> bool {
        self.suspended_processes.items.iter().any(|suspended| suspended.process_name == process)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Operator {
    pub principal: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Instance {
    pub instance_id: String,
    pub instance_type: String,
    pub availability_zone: String,
    pub lifecycle_state: String,
    pub protected_from_scale_in: bool,
}

impl Instance {
    pub fn provider_id(&self) -> String {
        format!("aws:///{}/{}", self.availability_zone, self.instance_id)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct InstanceRefresh {
    pub status: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Process {
    pub process_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Tag {
    pub key: String,
    pub value: String,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default)]
pub struct TemplateName {
    #[serde(rename = "LaunchTemplateId")]
    pub id: String,
    #[serde(rename = "LaunchTemplateName")]
    pub name: String,
    #[serde(rename = "Version")]
    pub version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct MixedPolicy {
    pub launch_template: MixedTemplate,
    pub instances_distribution: Option<Distribution>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Distribution {
    pub on_demand_base_capacity: u32,
    /// `None` means 100.
    pub on_demand_percentage_above_base_capacity: Option<u32>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MarketOptions {
    pub market_type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SpotPrice {
    pub instance_type: String,
    pub availability_zone: String,
    pub spot_price: String,
    pub timestamp: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct MixedTemplate {
    pub launch_template_specification: Option<TemplateName>,
    pub overrides: List<Launch>,
}

/// A launch configuration, a launch template's data, or an override of a launch template.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Launch {
    #[serde(alias = "instanceType")]
    pub instance_type: String,
    #[serde(alias = "imageId")]
    pub image_id: String,
    #[serde(alias = "instanceRequirements")]
    pub instance_requirements: Option<Requirements>,
    pub weighted_capacity: String,
    #[serde(rename = "cpuOptions")]
    pub cpu_options: CpuOptions,
    #[serde(rename = "instanceMarketOptions")]
    pub market_options: MarketOptions,
    /// A launch configuration has this only if it asks for spot instances.
    pub spot_price: String,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CpuOptions {
    pub core_count: Option<u32>,
    pub threads_per_core: Option<u32>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Requirements {
    #[serde(alias = "vCpuCount")]
    pub v_cpu_count: Range,
    #[serde(alias = "memoryMiB")]
    pub memory_mi_b: Range,
    #[serde(alias = "acceleratorCount")]
    pub accelerator_count: Range,
    #[serde(alias = "acceleratorManufacturerSet")]
    pub accelerator_manufacturers: List<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Range {
    #[serde(alias = "Min")]
    pub min: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Activity {
    pub description: String,
    pub status_code: String,
    pub status_message: String,
    pub start_time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateVersion {
    pub launch_template_data: Launch,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Image {
    pub architecture: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstanceType {
    pub v_cpu_info: Cpus,
    pub memory_info: Memory,
    pub gpu_info: Gpus,
    pub neuron_info: Neurons,
    pub network_info: Network,
    pub processor_info: Processor,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Cpus {
    pub default_v_cpus: u32,
    pub default_cores: u32,
    pub default_threads_per_core: u32,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Memory {
    pub size_in_mi_b: u32,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Neurons {
    pub neuron_devices: List<Device>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    pub maximum_network_interfaces: u32,
    pub ipv4_addresses_per_interface: u32,
    pub default_network_card_index: u32,
    pub network_cards: List<NetworkCard>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkCard {
    pub network_card_index: u32,
    pub maximum_network_interfaces: u32,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Gpus {
    pub gpus: List<Device>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    pub manufacturer: String,
    /// 0 for a type that has a fraction of a GPU.
    pub count: u32,
    pub logical_gpu_count: u32,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Processor {
    pub supported_architectures: List<String>,
}

#[derive(Deserialize)]
pub struct NodegroupReply {
    pub nodegroup: Nodegroup,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Nodegroup {
    pub labels: Option<Labels>,
    pub tags: Option<Labels>,
    pub taints: Option<Vec<NodegroupTaint>>,
    pub capacity_type: Option<String>,
    pub ami_type: Option<String>,
    pub status: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct NodegroupTaint {
    pub key: String,
    pub value: Option<String>,
    pub effect: String,
}
