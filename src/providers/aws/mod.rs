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
    group_metadata::GroupMetadata, node_ids::comparable, scale_in::ScaleIn,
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

/// What one listing leaves for the next.
#[derive(Default)]
struct ListingState {
    catalog: Catalog,
    /// What the last one and this one found wrong, short of breaking a group. Each is logged once.
    warned: BTreeSet<String>,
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
        let client = Client(Access::new(region, credentials, Some(endpoint)));
        Self { client: client.into(), ..Self::new(settings) }
    }

    async fn client(&self) -> Result<&Client, CallError> {
        self.client.get_or_try_init(async || Access::standard(&self.settings.region).await.map(Client)).await
    }

    async fn list(&self) -> Result<NodeGroups, CallError> {
        let (client, mut groups) = (self.client().await?, NodeGroups::default());
        let found = self.find(client).await?;
        let mut listing = self.listing.lock().await;
        for (name, group) in &found {
            groups.add((**name).into(), self.group(client, &mut listing, group).await);
        }
        for missing in self.settings.groups.iter().filter(|it| !found.contains_key(&it.name)) {
            let problem = format!("there is no such Auto Scaling group in {}", client.0.region);
            groups.add((*missing.name).into(), Err(problem));
        }
        if found.is_empty() && self.settings.groups.is_empty() {
            let problem = format!("no Auto Scaling group in {} has all of nodes.aws.tags", client.0.region);
            groups.add("aws".into(), Err(problem));
        }
        let ListingState { warned, warnings, .. } = &mut *listing;
        warnings.difference(warned).for_each(|warning| tracing::warn!("{warning}"));
        *warned = std::mem::take(warnings);
        Ok(groups)
    }

    async fn find(&self, client: &Client) -> Result<BTreeMap<String, Group>, CallError> {
        let (names, mut found): (Vec<_>, _) =
            (self.settings.groups.iter().map(|it| &it.name).collect(), Vec::new());
        for batch in names.chunks(MOST_NAMES) {
            found.extend(describe(client, numbered("AutoScalingGroupNames.member", batch)).await?);
        }
        let filters = self.settings.required_tags().zip(1..).flat_map(|((key, value), at)| {
            let (name, value) = value.map_or(("tag-key".into(), key), |value| (format!("tag:{key}"), value));
            [
                (format!("Filters.member.{at}.Name"), name),
                (format!("Filters.member.{at}.Values.member.1"), value.into()),
            ]
        });
        let filters: Parameters = filters.collect();
        if !filters.is_empty() {
            // Another cluster's group must never be taken for ours, however the filters are combined.
            let has_them = |group: &Group| {
                let tags = tags(group);
                let has = |(key, value): (_, Option<_>)| {
                    tags.get(key).is_some_and(|it| value.is_none_or(|value| it == value))
                };
                self.settings.required_tags().all(has)
            };
            found.extend(describe(client, filters).await?.into_iter().filter(has_them));
        }
        Ok(found.into_iter().map(|group| (group.name.clone(), group)).collect())
    }

    async fn group(
        &self,
        client: &Client,
        listing: &mut ListingState,
        found: &Group,
    ) -> Result<NodeGroup, GroupError> {
        check(found)?;
        let (min, max) = self.bounds(found)?;
        let (tags, mut faults) = (tags(found), Vec::new());
        let (options, unsettled) = GroupMetadata { noun: "tag", entries: &tags }
            .options(&format!("{TEMPLATE}autoscaling-options/"))?;
        let hardware = listing.catalog.hardware(client, found).await;
        let mut nodegroup = None;
        if let Some((cluster, name)) = tags.get("eks:cluster-name").zip(tags.get("eks:nodegroup-name")) {
            nodegroup = listing
                .catalog
                .nodegroup(client, cluster, name)
                .await
                .map_err(|it| faults.push(it.to_string()))
                .ok();
        }
        let mut zones = found.availability_zones.items.clone();
        zones.sort();
        let (declared, unreadable) = declared(&Sources {
            region: &client.0.region,
            zones: &zones,
            tags: &tags,
            hardware: &hardware,
            nodegroup: nodegroup.as_ref(),
        });
        let types = hardware.as_ref().map(|it| &it.types[..]).unwrap_or_default();
        let mut group = NodeGroup {
            id: (*found.name).into(),
            min,
            max,
            target: found.desired_capacity,
            instances: instances(found, types),
            // Not the launch template's version, which changes with every new image.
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
            group.failure = last_failure(client, &found.name).await.unwrap_or_else(|fault| {
                faults.push(fault.message);
                None
            });
        }
        let faults = faults.into_iter().chain(unreadable.iter().map(ToString::to_string));
        let faults = faults.chain(hardware.err().map(|it| it.to_string()));
        listing.warnings.extend(faults.map(|fault| format!("group {}: {fault}", found.name)));
        Ok(group)
    }

    /// AWS refuses a size outside the group's own.
    fn bounds(&self, Group { name, min_size, max_size, .. }: &Group) -> Result<(u32, u32), GroupError> {
        let named = self.settings.groups.iter().find(|it| it.name == *name);
        let min = named.and_then(|it| it.min).unwrap_or(0).max(*min_size);
        let max = named.and_then(|it| it.max).unwrap_or(u32::MAX).min(*max_size);
        (min <= max)
            .then_some((min, max))
            .ok_or(GroupError::SettingsOutsideOwnSizes { min: *min_size, max: *max_size })
    }

    async fn change(&self, resize: ResizeRequest<'_>) -> Result<(), ResizeError> {
        let (client, name) = (self.client().await?, &*resize.group.id);
        let fresh = describe(client, numbered("AutoScalingGroupNames.member", &[name])).await?.pop();
        let fresh =
            fresh.filter(|it| it.desired_capacity == resize.group.target).ok_or(ResizeError::Changed)?;
        let write = async |action, asked: Parameters| {
            resize.check_lease()?;
            Ok::<_, ResizeError>(client.write(action, &asked, resize.may_write).await?)
        };
        let mut size = Some(resize.to);
        if resize.to < fresh.desired_capacity {
            let ScaleIn { remove, lower } = ScaleIn::new(resize, &instances(&fresh, &[]))?;
            for id in remove {
                let asked =
                    parameters([("InstanceId", comparable(id)), ("ShouldDecrementDesiredCapacity", "true")]);
                write("TerminateInstanceInAutoScalingGroup", asked).await?;
            }
            size = lower.map(|(_, to)| to);
        }
        let Some(size) = size.map(|size| size.to_string()) else { return Ok(()) };
        let asked = [("AutoScalingGroupName", name), ("DesiredCapacity", &size), ("HonorCooldown", "false")];
        write("SetDesiredCapacity", parameters(asked)).await
    }
}

/// Each try starts from a fresh read, and sets an absolute size, so another is safe.
impl From<CallError> for ResizeError {
    fn from(CallError { kind, message }: CallError) -> Self {
        if kind == CallErrorKind::Refused { Self::Refused(message) } else { Self::Passing(message) }
    }
}

fn check(group: &Group) -> Result<(), GroupError> {
    let mut weights = group.mixed_instances_policy.launch_template.overrides.items.iter();
    if !group.status.is_empty() {
        Err(GroupError::Status(shortened(&group.status)))
    } else if group.suspended_processes.items.iter().any(|it| it.process_name == "Launch") {
        Err(GroupError::LaunchSuspended)
    } else if !matches!(&*group.desired_capacity_type, "" | "units")
        || weights.any(|it| !matches!(&*it.weighted_capacity, "" | "1"))
    {
        Err(GroupError::Weighted)
    } else {
        Ok(())
    }
}

fn tags(group: &Group) -> Labels {
    group.tags.items.iter().map(|tag| (&*tag.key, &*tag.value)).collect()
}

/// Those that count toward the desired capacity, or did until they began to terminate.
fn instances(group: &Group, types: &[String]) -> Vec<Instance> {
    let is_aside = |state: &str| ["Standby", "Warmed", "Detach"].iter().any(|word| state.contains(word));
    let members = group.instances.items.iter().filter(|it| !is_aside(&it.lifecycle_state));
    let instances = members.map(|it| Instance {
        id: format!("aws:///{}/{}", it.availability_zone, it.instance_id).into(),
        terminating: it.lifecycle_state.starts_with("Terminat"),
        progress: it.lifecycle_state.starts_with("Pending").then(|| format!("it is {}", it.lifecycle_state)),
        is_outdated: !(types.is_empty() || it.instance_type.is_empty() || types.contains(&it.instance_type)),
        ..Instance::default()
    });
    let mut instances: Vec<_> = instances.collect();
    instances.sort_by(|a, b| a.id.cmp(&b.id));
    instances
}

async fn describe(client: &Client, mut asked: Parameters) -> Result<Vec<Group>, CallError> {
    // Without this a call takes only 50 names.
    asked.push(("MaxRecords".into(), MOST_NAMES.to_string()));
    client
        .read_pages(Service::AutoScaling, "DescribeAutoScalingGroups", &asked, |it: Reply<Group>| {
            it.page.split()
        })
        .await
}

/// Raising the desired capacity succeeds even if EC2 can launch nothing. Only the activities tell.
async fn last_failure(client: &Client, group: &str) -> Result<Option<GroupFailure>, CallError> {
    let asked = parameters([("AutoScalingGroupName", group), ("MaxRecords", "20")]);
    let reply: Reply<Activity> =
        client.read(Service::AutoScaling, "DescribeScalingActivities", &asked).await?;
    let launches = reply.page.split().0.into_iter().filter(|it| it.description.starts_with("Launching"));
    let has_failed = |it: &Activity| matches!(&*it.status_code, "Failed" | "Cancelled");
    let failed = launches.max_by_key(|it| (it.start_time, has_failed(it))).filter(has_failed);
    Ok(failed.map(|it| GroupFailure {
        words: shortened(if it.status_message.is_empty() { &it.description } else { &it.status_message }),
        at: it.start_time,
    }))
}

fn parameters<const N: usize>(pairs: [(&str, &str); N]) -> Parameters {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

fn numbered(key: &str, values: &[impl ToString]) -> Parameters {
    values.iter().zip(1..).map(|(value, at)| (format!("{key}.{at}"), value.to_string())).collect()
}

const MOST_NAMES: usize = 100;
