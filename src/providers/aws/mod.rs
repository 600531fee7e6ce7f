//! AWS Auto Scaling groups as node groups.

mod access;
mod catalog;
mod client;
mod declared;
mod wire;

use std::collections::{BTreeMap, BTreeSet};

use aws_credential_types::Credentials;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{Mutex, OnceCell};

use self::{
    access::{Access, Service},
    catalog::Catalog,
    client::{Client, Parameters},
    declared::{Sources, TEMPLATE, declared},
    wire::{Activity, Group, Reply},
};
use super::{
    CallError, CallErrorKind, GroupError, ListError, Provider, ResizeError, ResizeRequest,
    group_metadata::GroupMetadata, node_ids::comparable_part, scale_in::ScaleIn,
};
use crate::{
    cluster::Cluster,
    config::AwsSettings,
    model::{GroupFailure, Instance, Labels, NodeGroup, NodeGroups, shortened},
};

pub struct Aws {
    settings: AwsSettings,
    client: OnceCell<Client>,
    listing: Mutex<ListingState>,
}

/// State that is kept from one listing of the groups to the next.
#[derive(Default)]
struct ListingState {
    catalog: Catalog,
    /// The previous listing's warnings, which are kept so that a lasting problem is logged only once.
    warned: BTreeSet<String>,
    /// The problems found by the current listing that do not make a group unusable.
    warnings: BTreeSet<String>,
}

impl Provider for Aws {
    fn groups<'a>(&'a self, _: &'a Cluster) -> BoxFuture<'a, Result<NodeGroups, ListError>> {
        async { Ok(self.list().await?) }.boxed()
    }

    fn resize<'a>(
        &'a self,
        _: &'a Cluster,
        resize: ResizeRequest<'a>,
    ) -> BoxFuture<'a, Result<(), ResizeError>> {
        self.change(resize).boxed()
    }
}

impl Aws {
    pub fn new(settings: AwsSettings) -> Self {
        Self { settings, client: OnceCell::new(), listing: Mutex::default() }
    }

    /// Sends every call to one endpoint, and looks up neither a region nor credentials.
    pub fn at_endpoint(
        settings: AwsSettings,
        region: String,
        credentials: Credentials,
        endpoint: String,
    ) -> Self {
        let client = Client { access: Access::new(region, credentials, Some(endpoint)) };
        Self { client: client.into(), ..Self::new(settings) }
    }

    async fn client(&self) -> Result<&Client, CallError> {
        self.client
            .get_or_try_init(async || {
                Access::standard(&self.settings.region).await.map(|access| Client { access })
            })
            .await
    }

    async fn list(&self) -> Result<NodeGroups, CallError> {
        let (client, mut groups) = (self.client().await?, NodeGroups::default());
        let found = self.find(client).await?;
        let mut listing = self.listing.lock().await;
        for (name, group) in &found {
            groups.add((**name).into(), self.group(client, &mut listing, group).await);
        }
        for missing in self.settings.groups.iter().filter(|group| !found.contains_key(&group.name)) {
            let problem = format!("there is no such Auto Scaling group in {}", client.access.region);
            groups.add((*missing.name).into(), Err(problem));
        }
        if found.is_empty() && self.settings.groups.is_empty() {
            let problem =
                format!("no Auto Scaling group in {} has all of nodes.aws.tags", client.access.region);
            groups.add("aws".into(), Err(problem));
        }
        let ListingState { warned, warnings, .. } = &mut *listing;
        warnings.difference(warned).for_each(|warning| tracing::warn!("{warning}"));
        *warned = std::mem::take(warnings);
        Ok(groups)
    }

    /// Finds the groups that the settings name, and the groups that have all the required tags.
    async fn find(&self, client: &Client) -> Result<BTreeMap<String, Group>, CallError> {
        let (names, mut found): (Vec<_>, _) =
            (self.settings.groups.iter().map(|group| &group.name).collect(), Vec::new());
        for batch in names.chunks(MAX_NAMES_PER_CALL) {
            found.extend(describe(client, numbered("AutoScalingGroupNames.member", batch)).await?);
        }
        let filters = self.settings.required_tags().zip(1..).flat_map(|((key, value), index)| {
            let (name, value) = value.map_or(("tag-key".into(), key), |value| (format!("tag:{key}"), value));
            [
                (format!("Filters.member.{index}.Name"), name),
                (format!("Filters.member.{index}.Values.member.1"), value.into()),
            ]
        });
        let filters: Parameters = filters.collect();
        if !filters.is_empty() {
            // Check the tags here too, so that another cluster's group is never used, however AWS combines the
            // filters.
            let has_required_tags = |group: &Group| {
                let tags = tags(group);
                let has = |(key, value): (_, Option<_>)| {
                    tags.get(key).is_some_and(|actual| value.is_none_or(|value| actual == value))
                };
                self.settings.required_tags().all(has)
            };
            found.extend(describe(client, filters).await?.into_iter().filter(has_required_tags));
        }
        Ok(found.into_iter().map(|group| (group.name.clone(), group)).collect())
    }

    async fn group(
        &self,
        client: &Client,
        listing: &mut ListingState,
        found: &Group,
    ) -> Result<NodeGroup, GroupError> {
        check_scalable(found)?;
        let (min, max) = self.bounds(found)?;
        let (tags, mut errors) = (tags(found), Vec::new());
        let (options, unsettled) = GroupMetadata { noun: "tag", entries: &tags }
            .options(&format!("{TEMPLATE}autoscaling-options/"))?;
        let hardware = listing.catalog.hardware(client, found).await;
        let mut nodegroup = None;
        if let Some((cluster, name)) = tags.get("eks:cluster-name").zip(tags.get("eks:nodegroup-name")) {
            nodegroup = listing
                .catalog
                .nodegroup(client, cluster, name)
                .await
                .map_err(|error| errors.push(error.to_string()))
                .ok();
        }
        let mut zones = found.availability_zones.items.clone();
        zones.sort();
        let (declared, unreadable) = declared(&Sources {
            region: &client.access.region,
            zones: &zones,
            tags: &tags,
            hardware: &hardware,
            nodegroup: nodegroup.as_ref(),
        });
        let types = hardware.as_ref().map(|hardware| &hardware.types[..]).unwrap_or_default();
        let mut group = NodeGroup {
            id: (*found.name).into(),
            min,
            max,
            target: found.desired_capacity,
            instances: instances(found, types),
            // The shape leaves out the launch template's version, which changes with every new image.
            shape: super::shape_of(&(
                types,
                &declared.capacity,
                &declared.labels,
                &declared.zones,
                &declared.taints,
            )),
            declared,
            version: found.desired_capacity.to_string().into(),
            options,
            failure: None,
            unsettled,
        };
        if group.present().count() < group.target as usize {
            group.failure = last_failure(client, &found.name).await.unwrap_or_else(|error| {
                errors.push(error.message);
                None
            });
        }
        let errors = errors.into_iter().chain(unreadable.iter().map(ToString::to_string));
        let errors = errors.chain(hardware.err().map(|error| error.to_string()));
        listing.warnings.extend(errors.map(|error| format!("group {}: {error}", found.name)));
        Ok(group)
    }

    /// The minimum and maximum from the settings, narrowed to the group's own, because AWS refuses a size outside
    /// those.
    fn bounds(&self, Group { name, min_size, max_size, .. }: &Group) -> Result<(u32, u32), GroupError> {
        let named = self.settings.groups.iter().find(|group| group.name == *name);
        let min = named.and_then(|group| group.min).unwrap_or(0).max(*min_size);
        let max = named.and_then(|group| group.max).unwrap_or(u32::MAX).min(*max_size);
        (min <= max)
            .then_some((min, max))
            .ok_or(GroupError::SettingsOutsideOwnSizes { min: *min_size, max: *max_size })
    }

    async fn change(&self, resize: ResizeRequest<'_>) -> Result<(), ResizeError> {
        let (client, name) = (self.client().await?, &*resize.group.id);
        let fresh = describe(client, numbered("AutoScalingGroupNames.member", &[name])).await?.pop();
        let fresh = fresh
            .filter(|group| group.desired_capacity == resize.group.target)
            .ok_or(ResizeError::Changed)?;
        let write = async |action, request: Parameters| {
            resize.check_lease()?;
            Ok::<_, ResizeError>(client.write(action, &request, resize.may_write).await?)
        };
        let mut size = Some(resize.to);
        if resize.to < fresh.desired_capacity {
            let ScaleIn { remove, lower } = ScaleIn::new(resize, &instances(&fresh, &[]))?;
            for id in remove {
                let request = parameters([
                    ("InstanceId", comparable_part(id)),
                    ("ShouldDecrementDesiredCapacity", "true"),
                ]);
                write("TerminateInstanceInAutoScalingGroup", request).await?;
            }
            size = lower.map(|(_, to)| to);
        }
        let Some(size) = size.map(|size| size.to_string()) else { return Ok(()) };
        let request =
            [("AutoScalingGroupName", name), ("DesiredCapacity", &size), ("HonorCooldown", "false")];
        write("SetDesiredCapacity", parameters(request)).await
    }
}

/// A resize is safe to retry, because each attempt reads the group again and sets an absolute size.
impl From<CallError> for ResizeError {
    fn from(CallError { kind, message }: CallError) -> Self {
        if kind == CallErrorKind::Refused { Self::Refused(message) } else { Self::Transient(message) }
    }
}

fn check_scalable(group: &Group) -> Result<(), GroupError> {
    let mut overrides = group.mixed_instances_policy.launch_template.overrides.items.iter();
    if !group.status.is_empty() {
        Err(GroupError::Status(shortened(&group.status)))
    } else if group.suspended_processes.items.iter().any(|process| process.process_name == "Launch") {
        Err(GroupError::LaunchSuspended)
    } else if !matches!(&*group.desired_capacity_type, "" | "units")
        || overrides.any(|launch| !matches!(&*launch.weighted_capacity, "" | "1"))
    {
        Err(GroupError::Weighted)
    } else {
        Ok(())
    }
}

fn tags(group: &Group) -> Labels {
    group.tags.items.iter().map(|tag| (&*tag.key, &*tag.value)).collect()
}

/// The instances that count toward the desired capacity, or that did until they began to terminate.
fn instances(group: &Group, types: &[String]) -> Vec<Instance> {
    let is_uncounted = |state: &str| ["Standby", "Warmed", "Detach"].iter().any(|word| state.contains(word));
    let members = group.instances.items.iter().filter(|instance| !is_uncounted(&instance.lifecycle_state));
    let instances = members.map(|instance| Instance {
        id: format!("aws:///{}/{}", instance.availability_zone, instance.instance_id).into(),
        terminating: instance.lifecycle_state.starts_with("Terminat"),
        progress: instance
            .lifecycle_state
            .starts_with("Pending")
            .then(|| format!("it is {}", instance.lifecycle_state)),
        is_outdated: !(types.is_empty()
            || instance.instance_type.is_empty()
            || types.contains(&instance.instance_type)),
        ..Instance::default()
    });
    let mut instances: Vec<_> = instances.collect();
    instances.sort_by(|a, b| a.id.cmp(&b.id));
    instances
}

async fn describe(client: &Client, mut request: Parameters) -> Result<Vec<Group>, CallError> {
    // Without `MaxRecords`, a call accepts only 50 names.
    request.push(("MaxRecords".into(), MAX_NAMES_PER_CALL.to_string()));
    client
        .read_pages(Service::AutoScaling, "DescribeAutoScalingGroups", &request, |reply: Reply<Group>| {
            reply.page.split()
        })
        .await
}

/// Returns the failure of the group's latest launch, if that launch failed. Raising the desired capacity succeeds
/// even if EC2 can launch nothing, so failures show only in the scaling activities.
async fn last_failure(client: &Client, group: &str) -> Result<Option<GroupFailure>, CallError> {
    let request = parameters([("AutoScalingGroupName", group), ("MaxRecords", "20")]);
    let reply: Reply<Activity> =
        client.read(Service::AutoScaling, "DescribeScalingActivities", &request).await?;
    let launches =
        reply.page.split().0.into_iter().filter(|activity| activity.description.starts_with("Launching"));
    let has_failed = |activity: &Activity| matches!(&*activity.status_code, "Failed" | "Cancelled");
    let failed =
        launches.max_by_key(|activity| (activity.start_time, has_failed(activity))).filter(has_failed);
    Ok(failed.map(|activity| GroupFailure {
        words: shortened(if activity.status_message.is_empty() {
            &activity.description
        } else {
            &activity.status_message
        }),
        at: activity.start_time,
    }))
}

fn parameters<const N: usize>(pairs: [(&str, &str); N]) -> Parameters {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

/// Encodes a list as AWS's query API expects it: `key.1`, `key.2` and so on.
fn numbered(key: &str, values: &[impl ToString]) -> Parameters {
    values.iter().zip(1..).map(|(value, index)| (format!("{key}.{index}"), value.to_string())).collect()
}

const MAX_NAMES_PER_CALL: usize = 100;
