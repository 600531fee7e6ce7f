//! What a group's instances are made from. That changes seldom, so each answer is kept for a while.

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

/// The least that any of a group's instances has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hardware {
    /// Empty if they are chosen by their attributes.
    pub types: Vec<String>,
    pub cpus: u32,
    pub mebibytes: u32,
    pub gpus: u32,
    /// As Kubernetes names it.
    pub architecture: Option<&'static str>,
}

impl Catalog {
    pub async fn hardware(&mut self, client: &Client, group: &Group) -> Result<Hardware, GroupError> {
        let overrides = &group.mixed_instances_policy.launch_template.overrides.items;
        let says_which = |it: &&Launch| !it.instance_type.is_empty() || it.instance_requirements.is_some();
        let mut choices: Vec<_> = overrides.iter().filter(says_which).cloned().collect();
        if choices.is_empty() {
            choices.push(self.launch(client, group).await?);
        }
        let mut types: Vec<_> = choices.iter().map(|it| it.instance_type.clone()).collect();
        types.retain(|name| !name.is_empty());
        types.sort();
        types.dedup();
        if !types.is_empty() {
            let found = self.types.get(&types, describe_types(client, &types)).await?;
            return least(found.iter().map(Hardware::of_type), types);
        }
        let image = self.launch(client, group).await?.image_id;
        let mut architecture = None;
        // Any other is the name of a parameter, which would take one more permission to read.
        if image.starts_with("ami-") {
            architecture =
                known_architecture(&self.architectures.get(&image, describe_image(client, &image)).await?);
        }
        let minimums = choices.iter().filter_map(|it| it.instance_requirements.as_ref());
        least(minimums.map(|it| Hardware { architecture, ..Hardware::required(it) }), types)
    }

    pub async fn nodegroup(
        &mut self,
        client: &Client,
        cluster: &str,
        name: &str,
    ) -> Result<Nodegroup, GroupError> {
        let [cluster, name] =
            [cluster, name].map(|it| form_urlencoded::byte_serialize(it.as_bytes()).collect::<String>());
        let path = format!("/clusters/{cluster}/node-groups/{name}");
        let ask = async {
            client
                .read_json(Service::Eks, "DescribeNodegroup", &path)
                .await
                .map(|it: NodegroupReply| it.nodegroup)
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
        let nvidia =
            described.gpu_info.gpus.items.iter().filter(|it| it.manufacturer.eq_ignore_ascii_case("nvidia"));
        let architectures = &described.processor_info.supported_architectures.items;
        Self {
            types: Vec::new(),
            cpus: described.v_cpu_info.count,
            mebibytes: described.memory_info.count,
            gpus: nvidia.map(|gpu| gpu.count).fold(0, u32::saturating_add),
            architecture: architectures.iter().find_map(|it| known_architecture(it)),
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

fn least(all: impl Iterator<Item = Hardware>, types: Vec<String>) -> Result<Hardware, GroupError> {
    let least = all.reduce(|a, b| Hardware {
        cpus: a.cpus.min(b.cpus),
        mebibytes: a.mebibytes.min(b.mebibytes),
        gpus: a.gpus.min(b.gpus),
        architecture: a.architecture.filter(|_| a.architecture == b.architecture),
        ..a
    });
    Ok(Hardware { types, ..least.ok_or(GroupError::NoInstanceType)? })
}

fn known_architecture(name: &str) -> Option<&'static str> {
    [("x86_64", "amd64"), ("arm64", "arm64")].into_iter().find(|(ec2, _)| *ec2 == name).map(|(_, ours)| ours)
}

async fn describe_template(client: &Client, template: &TemplateName) -> Result<Launch, CallError> {
    let TemplateName { id, name, version } = template;
    let which = if id.is_empty() { ("LaunchTemplateName", &**name) } else { ("LaunchTemplateId", &**id) };
    let asked = parameters([
        which,
        ("LaunchTemplateVersion.1", if version.is_empty() { "$Default" } else { version }),
    ]);
    let page: Page<TemplateVersion> =
        client.read(Service::Ec2, "DescribeLaunchTemplateVersions", &asked).await?;
    the_one(page, "launch template", which.1).map(|it| it.launch_template_data)
}

async fn describe_configuration(client: &Client, name: &str) -> Result<Launch, CallError> {
    let asked = parameters([("LaunchConfigurationNames.member.1", name)]);
    let reply: Reply<Launch> =
        client.read(Service::AutoScaling, "DescribeLaunchConfigurations", &asked).await?;
    the_one(reply.page, "launch configuration", name)
}

async fn describe_image(client: &Client, id: &str) -> Result<String, CallError> {
    let page: Page<Image> =
        client.read(Service::Ec2, "DescribeImages", &parameters([("ImageId.1", id)])).await?;
    the_one(page, "image", id).map(|image| image.architecture)
}

/// A group has at most 40, and a call takes 100.
async fn describe_types(client: &Client, names: &[String]) -> Result<Vec<InstanceType>, CallError> {
    client
        .read_pages(Service::Ec2, "DescribeInstanceTypes", &numbered("InstanceType", names), Page::split)
        .await
}

fn the_one<T>(page: Page<T>, what: &str, name: &str) -> Result<T, CallError> {
    page.split().0.pop().ok_or_else(|| CallError::refused(format!("its {what} {name} is not found")))
}

/// Answers, each with when to ask again.
struct ExpiringCache<K, V>(BTreeMap<K, (Result<V, GroupError>, Instant)>);

impl<K, V> Default for ExpiringCache<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone, V: Clone> ExpiringCache<K, V> {
    /// The last good answer outlasts a failure to renew it.
    async fn get(
        &mut self,
        key: &K,
        ask: impl Future<Output = Result<V, CallError>>,
    ) -> Result<V, GroupError> {
        let now = Instant::now();
        self.0.retain(|_, (_, due)| now < *due + UNUSED_LIFE);
        let earlier = self.0.get(key).cloned();
        let (answer, life) = match earlier {
            Some((answer, due)) if now < due => return answer,
            _ => match ask.await {
                Ok(answer) => (Ok(answer), LIFE),
                Err(fault) => (earlier.and_then(|(it, _)| it.ok()).ok_or(fault.into()), PAUSE_AFTER_FAILURE),
            },
        };
        self.0.insert(key.clone(), (answer.clone(), now + life));
        answer
    }
}

const LIFE: Duration = Duration::from_mins(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
const UNUSED_LIFE: Duration = Duration::from_hours(1);
