//! Looks up the launch templates, instance types and managed node groups behind Auto Scaling groups. These seldom
//! change, so the results are cached.

use super::{
    CallError, CallErrorKind, GroupError,
    access::Service,
    client::Client,
    look_ups::ExpiringCache,
    numbered, parameters,
    prices::Market,
    wire::{
        CpuOptions, Device, Group, Image, InstanceType, Launch, Network, Nodegroup, NodegroupReply, Page,
        Reply, Requirements, TemplateName, TemplateVersion,
    },
};

#[derive(Default)]
pub struct Catalog {
    configurations: ExpiringCache<String, Launch>,
    templates: ExpiringCache<TemplateName, Launch>,
    types: ExpiringCache<Vec<String>, Vec<InstanceType>>,
    architectures: ExpiringCache<String, String>,
    nodegroups: ExpiringCache<(String, String), Nodegroup>,
}

/// The smallest hardware that an instance of a group can have, taken separately for each resource.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hardware {
    /// The instance types. Empty if the group selects instance types by their attributes.
    pub types: Vec<String>,
    pub cpus: u32,
    pub mebibytes: u32,
    pub gpus: u32,
    pub neurons: u32,
    /// How many pods the VPC CNI has addresses for, without prefix delegation. 0 if that is unknown.
    pub pods: u32,
    /// The architecture as Kubernetes names it, such as `amd64`. `None` if it is unknown or differs between types.
    pub architecture: Option<&'static str>,
}

impl Catalog {
    pub async fn hardware(&self, client: &Client, group: &Group) -> Result<Hardware, GroupError> {
        let overrides = &group.mixed_instances_policy.launch_template.overrides.items;
        let names_hardware =
            |launch: &&Launch| !launch.instance_type.is_empty() || launch.instance_requirements.is_some();
        let mut choices: Vec<_> = overrides.iter().filter(names_hardware).cloned().collect();
        if choices.is_empty() {
            choices.push(self.launch(client, group).await?);
        }
        let mut types: Vec<_> = choices.iter().map(|launch| launch.instance_type.clone()).collect();
        types.retain(|name| !name.is_empty());
        types.sort();
        types.dedup();
        let launch = self.launch(client, group).await;
        if !types.is_empty() {
            let found = self.types.get(&types, describe_types(client, &types)).await?;
            // Overrides name the types by themselves, so the policy need not allow reading the launch template.
            let cpu_options = match launch {
                Err(GroupError::Call(error)) if error.kind != CallErrorKind::Refused => {
                    return Err(error.into());
                }
                launch => launch.map(|launch| launch.cpu_options).unwrap_or_default(),
            };
            return smallest(found.iter().map(|described| Hardware::of_type(described, cpu_options)), types);
        }
        let image = launch?.image_id;
        let architecture = match image.starts_with("ami-") {
            true => {
                known_architecture(&self.architectures.get(&image, describe_image(client, &image)).await?)
            }
            // The id names an SSM parameter, which would take one more IAM permission to read. The names of AWS's own
            // parameters hold the architecture.
            false => {
                ["x86_64", "arm64"].into_iter().find(|name| image.contains(name)).and_then(known_architecture)
            }
        };
        let minimums = choices.iter().filter_map(|launch| launch.instance_requirements.as_ref());
        smallest(
            minimums.map(|requirements| Hardware { architecture, ..Hardware::required(requirements) }),
            types,
        )
    }

    /// Empty if the launch template cannot be read, and so the market is unknown.
    pub async fn markets(&self, client: &Client, group: &Group) -> Vec<Market> {
        if let Some(mix) = &group.mixed_instances_policy.instances_distribution {
            let percent = mix.on_demand_percentage_above_base_capacity.unwrap_or(100);
            let markets = [
                (Market::OnDemand, percent > 0 || mix.on_demand_base_capacity > 0),
                (Market::Spot, percent < 100),
            ];
            return markets.into_iter().filter(|(_, is_used)| *is_used).map(|(market, _)| market).collect();
        }
        let is_spot =
            |launch: Launch| launch.market_options.market_type == "spot" || !launch.spot_price.is_empty();
        let launch = self.launch(client, group).await.ok();
        launch
            .map(|launch| if is_spot(launch) { Market::Spot } else { Market::OnDemand })
            .into_iter()
            .collect()
    }

    /// `None` for a group that EKS does not manage.
    pub async fn nodegroup(&self, client: &Client, group: &Group) -> Option<Result<Nodegroup, CallError>> {
        let (cluster, name) = group.nodegroup()?;
        Some(
            self.nodegroups
                .get(&(cluster.into(), name.into()), describe_nodegroup(client, (cluster, name)))
                .await,
        )
    }

    async fn launch(&self, client: &Client, group: &Group) -> Result<Launch, GroupError> {
        let mixed = &group.mixed_instances_policy.launch_template.launch_template_specification;
        Ok(match (group.launch_template.as_ref().or(mixed.as_ref()), &group.launch_configuration_name) {
            (Some(template), _) => self.templates.get(template, describe_template(client, template)).await?,
            (None, name) if name.is_empty() => return Err(GroupError::NoLaunchTemplate),
            (None, name) => self.configurations.get(name, describe_configuration(client, name)).await?,
        })
    }
}

impl Hardware {
    fn of_type(described: &InstanceType, CpuOptions { core_count, threads_per_core }: CpuOptions) -> Self {
        let InstanceType {
            v_cpu_info: cpus,
            memory_info,
            gpu_info,
            neuron_info,
            network_info,
            processor_info,
        } = described;
        let count = |device: &Device| device.count.max(device.logical_gpu_count);
        let nvidia = gpu_info.gpus.items.iter().filter(|gpu| gpu.manufacturer.eq_ignore_ascii_case("nvidia"));
        let architectures = &processor_info.supported_architectures.items;
        let chosen_cpus = core_count
            .unwrap_or(cpus.default_cores)
            .saturating_mul(threads_per_core.unwrap_or(cpus.default_threads_per_core));
        Self {
            types: Vec::new(),
            cpus: if chosen_cpus > 0 { chosen_cpus } else { cpus.default_v_cpus },
            mebibytes: memory_info.size_in_mi_b,
            gpus: nvidia.map(count).fold(0, u32::saturating_add),
            neurons: neuron_info.neuron_devices.items.iter().map(count).fold(0, u32::saturating_add),
            pods: pods_with_addresses(network_info),
            architecture: architectures.iter().find_map(|name| known_architecture(name)),
        }
    }

    fn required(requirements: &Requirements) -> Self {
        let is_nvidia = requirements.accelerator_manufacturers.items == ["nvidia"];
        Self {
            cpus: requirements.v_cpu_count.min,
            mebibytes: requirements.memory_mi_b.min,
            gpus: if is_nvidia { requirements.accelerator_count.min } else { 0 },
            ..Self::default()
        }
    }
}

/// Each interface of the default network card keeps one address for itself. Two pods use the host's network.
fn pods_with_addresses(network: &Network) -> u32 {
    let card = network
        .network_cards
        .items
        .iter()
        .find(|card| card.network_card_index == network.default_network_card_index);
    let interfaces = card.map_or(network.maximum_network_interfaces, |card| card.maximum_network_interfaces);
    let addresses = interfaces.saturating_mul(network.ipv4_addresses_per_interface.saturating_sub(1));
    if addresses > 0 { addresses.saturating_add(2) } else { 0 }
}

fn smallest(all: impl Iterator<Item = Hardware>, types: Vec<String>) -> Result<Hardware, GroupError> {
    let minimum = all.reduce(|a, b| Hardware {
        cpus: a.cpus.min(b.cpus),
        mebibytes: a.mebibytes.min(b.mebibytes),
        gpus: a.gpus.min(b.gpus),
        neurons: a.neurons.min(b.neurons),
        pods: a.pods.min(b.pods),
        architecture: a.architecture.filter(|_| a.architecture == b.architecture),
        ..a
    });
    Ok(Hardware { types, ..minimum.ok_or(GroupError::NoInstanceType)? })
}

fn known_architecture(name: &str) -> Option<&'static str> {
    [("x86_64", "amd64"), ("arm64", "arm64")].into_iter().find(|(ec2, _)| *ec2 == name).map(|(_, ours)| ours)
}

pub async fn describe_nodegroup(
    client: &Client,
    (cluster, name): (&str, &str),
) -> Result<Nodegroup, CallError> {
    let [cluster, name] =
        [cluster, name].map(|part| form_urlencoded::byte_serialize(part.as_bytes()).collect::<String>());
    let path = format!("/clusters/{cluster}/node-groups/{name}");
    let read = client.read_json(Service::Eks, "DescribeNodegroup", &path);
    client.look_ups.run("eks:DescribeNodegroup", read).await.map(|reply: NodegroupReply| reply.nodegroup)
}

async fn describe_template(client: &Client, template: &TemplateName) -> Result<Launch, CallError> {
    let TemplateName { id, name, version } = template;
    let (key, value) =
        if id.is_empty() { ("LaunchTemplateName", &**name) } else { ("LaunchTemplateId", &**id) };
    let request = parameters([
        (key, value),
        ("LaunchTemplateVersion.1", if version.is_empty() { "$Default" } else { version }),
    ]);
    let read = client.read(Service::Ec2, "DescribeLaunchTemplateVersions", &request);
    let page: Page<TemplateVersion> = client.look_ups.run("ec2:DescribeLaunchTemplateVersions", read).await?;
    single_item(page, "launch template", value).map(|version| version.launch_template_data)
}

async fn describe_configuration(client: &Client, name: &str) -> Result<Launch, CallError> {
    let request = parameters([("LaunchConfigurationNames.member.1", name)]);
    let read = client.read(Service::AutoScaling, "DescribeLaunchConfigurations", &request);
    let reply: Reply<Launch> = client.look_ups.run("autoscaling:DescribeLaunchConfigurations", read).await?;
    single_item(reply.page, "launch configuration", name)
}

async fn describe_image(client: &Client, id: &str) -> Result<String, CallError> {
    let request = parameters([("ImageId.1", id)]);
    let read = client.read(Service::Ec2, "DescribeImages", &request);
    let page: Page<Image> = client.look_ups.run("ec2:DescribeImages", read).await?;
    single_item(page, "image", id).map(|image| image.architecture)
}

/// One call is enough: a group has at most 40 instance types, and a call accepts 100.
async fn describe_types(client: &Client, names: &[String]) -> Result<Vec<InstanceType>, CallError> {
    let request = numbered("InstanceType", names);
    let read = client.read_pages(Service::Ec2, "DescribeInstanceTypes", &request, Page::split);
    client.look_ups.run("ec2:DescribeInstanceTypes", read).await
}

fn single_item<T>(page: Page<T>, what: &str, name: &str) -> Result<T, CallError> {
    page.split().0.pop().ok_or_else(|| CallError::refused(format!("its {what} {name} is not found")))
}
