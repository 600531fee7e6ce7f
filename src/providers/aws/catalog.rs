//! Looks up the launch templates, instance types and managed node groups behind Auto Scaling groups. These seldom
//! change, so the results are cached.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    CallError, GroupError,
    access::Service,
    client::Client,
    numbered, parameters,
    wire::{
        Group, Image, InstanceType, Launch, Nodegroup, NodegroupReply, Page, Reply, Requirements,
        TemplateName, TemplateVersion,
    },
};

#[derive(Default)]
pub struct Catalog {
    configurations: ExpiringCache<String, Launch>,
    templates: ExpiringCache<TemplateName, Launch>,
    types: ExpiringCache<Vec<String>, Vec<InstanceType>>,
    architectures: ExpiringCache<String, String>,
    nodegroups: ExpiringCache<String, Nodegroup>,
}

/// The smallest hardware that an instance of a group can have, taken separately for each resource.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hardware {
    /// The instance types. Empty if the group selects instance types by their attributes.
    pub types: Vec<String>,
    pub cpus: u32,
    pub mebibytes: u32,
    pub gpus: u32,
    /// The architecture as Kubernetes names it, such as `amd64`. `None` if it is unknown or differs between types.
    pub architecture: Option<&'static str>,
}

impl Catalog {
    pub async fn hardware(&mut self, client: &Client, group: &Group) -> Result<Hardware, GroupError> {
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
        if !types.is_empty() {
            let found = self.types.get(&types, describe_types(client, &types)).await?;
            return smallest(found.iter().map(Hardware::of_type), types);
        }
        let image = self.launch(client, group).await?.image_id;
        let mut architecture = None;
        // Any other image id names an SSM parameter, which would take one more IAM permission to read.
        if image.starts_with("ami-") {
            architecture =
                known_architecture(&self.architectures.get(&image, describe_image(client, &image)).await?);
        }
        let minimums = choices.iter().filter_map(|launch| launch.instance_requirements.as_ref());
        smallest(
            minimums.map(|requirements| Hardware { architecture, ..Hardware::required(requirements) }),
            types,
        )
    }

    pub async fn nodegroup(
        &mut self,
        client: &Client,
        cluster: &str,
        name: &str,
    ) -> Result<Nodegroup, GroupError> {
        let [cluster, name] =
            [cluster, name].map(|part| form_urlencoded::byte_serialize(part.as_bytes()).collect::<String>());
        let path = format!("/clusters/{cluster}/node-groups/{name}");
        let ask = async {
            client
                .read_json(Service::Eks, "DescribeNodegroup", &path)
                .await
                .map(|reply: NodegroupReply| reply.nodegroup)
        };
        self.nodegroups.get(&path, ask).await
    }

    async fn launch(&mut self, client: &Client, group: &Group) -> Result<Launch, GroupError> {
        let mixed = &group.mixed_instances_policy.launch_template.launch_template_specification;
        match (group.launch_template.as_ref().or(mixed.as_ref()), &group.launch_configuration_name) {
            (Some(template), _) => self.templates.get(template, describe_template(client, template)).await,
            (None, name) if name.is_empty() => Err(GroupError::NoLaunchTemplate),
            (None, name) => self.configurations.get(name, describe_configuration(client, name)).await,
        }
    }
}

impl Hardware {
    fn of_type(described: &InstanceType) -> Self {
        let nvidia = described
            .gpu_info
            .gpus
            .items
            .iter()
            .filter(|gpu| gpu.manufacturer.eq_ignore_ascii_case("nvidia"));
        let architectures = &described.processor_info.supported_architectures.items;
        Self {
            types: Vec::new(),
            cpus: described.v_cpu_info.count,
            mebibytes: described.memory_info.count,
            gpus: nvidia.map(|gpu| gpu.count).fold(0, u32::saturating_add),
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

fn smallest(all: impl Iterator<Item = Hardware>, types: Vec<String>) -> Result<Hardware, GroupError> {
    let minimum = all.reduce(|a, b| Hardware {
        cpus: a.cpus.min(b.cpus),
        mebibytes: a.mebibytes.min(b.mebibytes),
        gpus: a.gpus.min(b.gpus),
        architecture: a.architecture.filter(|_| a.architecture == b.architecture),
        ..a
    });
    Ok(Hardware { types, ..minimum.ok_or(GroupError::NoInstanceType)? })
}

fn known_architecture(name: &str) -> Option<&'static str> {
    [("x86_64", "amd64"), ("arm64", "arm64")].into_iter().find(|(ec2, _)| *ec2 == name).map(|(_, ours)| ours)
}

async fn describe_template(client: &Client, template: &TemplateName) -> Result<Launch, CallError> {
    let TemplateName { id, name, version } = template;
    let (key, value) =
        if id.is_empty() { ("LaunchTemplateName", &**name) } else { ("LaunchTemplateId", &**id) };
    let request = parameters([
        (key, value),
        ("LaunchTemplateVersion.1", if version.is_empty() { "$Default" } else { version }),
    ]);
    let page: Page<TemplateVersion> =
        client.read(Service::Ec2, "DescribeLaunchTemplateVersions", &request).await?;
    single_item(page, "launch template", value).map(|version| version.launch_template_data)
}

async fn describe_configuration(client: &Client, name: &str) -> Result<Launch, CallError> {
    let request = parameters([("LaunchConfigurationNames.member.1", name)]);
    let reply: Reply<Launch> =
        client.read(Service::AutoScaling, "DescribeLaunchConfigurations", &request).await?;
    single_item(reply.page, "launch configuration", name)
}

async fn describe_image(client: &Client, id: &str) -> Result<String, CallError> {
    let page: Page<Image> =
        client.read(Service::Ec2, "DescribeImages", &parameters([("ImageId.1", id)])).await?;
    single_item(page, "image", id).map(|image| image.architecture)
}

/// One call is enough: a group has at most 40 instance types, and a call accepts 100.
async fn describe_types(client: &Client, names: &[String]) -> Result<Vec<InstanceType>, CallError> {
    client
        .read_pages(Service::Ec2, "DescribeInstanceTypes", &numbered("InstanceType", names), Page::split)
        .await
}

fn single_item<T>(page: Page<T>, what: &str, name: &str) -> Result<T, CallError> {
    page.split().0.pop().ok_or_else(|| CallError::refused(format!("its {what} {name} is not found")))
}

/// Caches the results of calls, each with the time at which it expires.
struct ExpiringCache<K, V>(BTreeMap<K, (Result<V, GroupError>, Instant)>);

impl<K, V> Default for ExpiringCache<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone, V: Clone> ExpiringCache<K, V> {
    /// Returns the cached result, or awaits `fetch` if that has expired. If `fetch` fails, the last successful
    /// result is kept.
    async fn get(
        &mut self,
        key: &K,
        fetch: impl Future<Output = Result<V, CallError>>,
    ) -> Result<V, GroupError> {
        let now = Instant::now();
        self.0.retain(|_, (_, expiry)| now < *expiry + KEEP_AFTER_EXPIRY);
        let earlier = self.0.get(key).cloned();
        let (answer, ttl) = match earlier {
            Some((answer, expiry)) if now < expiry => return answer,
            _ => match fetch.await {
                Ok(answer) => (Ok(answer), TTL),
                Err(error) => {
                    (earlier.and_then(|(result, _)| result.ok()).ok_or(error.into()), TTL_AFTER_FAILURE)
                }
            },
        };
        self.0.insert(key.clone(), (answer.clone(), now + ttl));
        answer
    }
}

const TTL: Duration = Duration::from_mins(10);
const TTL_AFTER_FAILURE: Duration = Duration::from_secs(30);
const KEEP_AFTER_EXPIRY: Duration = Duration::from_hours(1);
