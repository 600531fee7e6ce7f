//! AWS Auto Scaling groups as node groups.

mod access;
mod activity;
mod catalog;
mod client;
mod declared;
mod endpoints;
mod group;
mod look_ups;
mod own_cluster;
mod prices;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use aws_credential_types::Credentials;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use tokio::sync::{Mutex, OnceCell};

use self::{
    access::{Access, Service},
    catalog::Catalog,
    client::{Client, Parameters},
    group::{GroupReader, instances},
    prices::PriceList,
    wire::{Group, Reply},
};
use super::{
    CallError, CallErrorKind, GroupError, ListError, Provider, ResizeError, ResizeRequest,
    node_ids::comparable_part, scale_in::ScaleIn,
};
use crate::{
    cluster::Cluster,
    config::AwsSettings,
    model::{Name, NodeGroups},
};

pub struct Aws {
    settings: AwsSettings,
    client: OnceCell<Arc<Client>>,
    catalog: Catalog,
    prices: PriceList,
    /// The previous listing's warnings, which are kept so that a lasting problem is logged only once.
    warned: Mutex<BTreeSet<String>>,
}

impl Provider for Aws {
    fn groups<'a>(&'a self, cluster: &'a Cluster) -> BoxFuture<'a, Result<NodeGroups, ListError>> {
        async { Ok(self.list(cluster).await?) }.boxed()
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
        Self {
            settings,
            client: OnceCell::new(),
            catalog: Catalog::default(),
            prices: PriceList::default(),
            warned: Mutex::default(),
        }
    }

    /// Sends every call to one endpoint, and looks up neither a region nor credentials.
    pub fn at_endpoint(
        settings: AwsSettings,
        region: String,
        credentials: Credentials,
        endpoint: String,
    ) -> Self {
        let client = Client::new(Access::new(region, credentials, Some(endpoint)));
        Self { client: Arc::new(client).into(), ..Self::new(settings) }
    }

    async fn client(&self) -> Result<&Arc<Client>, CallError> {
        self.client
            .get_or_try_init(async || {
                Access::standard(&self.settings.region).await.map(Client::new).map(Arc::new)
            })
            .await
    }

    async fn list(&self, cluster: &Cluster) -> Result<NodeGroups, CallError> {
        let (client, mut groups, mut warnings) =
            (self.client().await?, NodeGroups::default(), BTreeSet::new());
        let found = self.find(client).await?;
        let all = Vec::from_iter(found.values());
        let reader = GroupReader::new(client, &self.catalog, &self.settings, cluster, &all);
        let reads: Vec<_> = all.iter().map(|group| reader.read(group)).collect();
        let read: Vec<_> = stream::iter(reads).buffered(CONCURRENT_GROUPS).collect().await;
        self.prices.refresh(client, read.iter().flatten().map(|(_, purchase, _)| purchase).collect()).await;
        warnings.extend(self.prices.warnings());
        for (name, read) in found.keys().zip(read) {
            match read {
                Ok((mut group, purchase, problems)) => {
                    group.prices.types = self.prices.of(&purchase);
                    warnings.extend(problems.iter().map(|problem| format!("group {name}: {problem}")));
                    groups.usable.push(group);
                }
                Err(error) => groups.broken.push(error.into_broken_group((**name).into())),
            }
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
        let mut warned = self.warned.lock().await;
        warnings.difference(&warned).for_each(|warning| tracing::warn!("{warning}"));
        *warned = warnings;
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
                let has = |(key, value): (_, Option<_>)| {
                    group.tag(key).is_some_and(|actual| value.is_none_or(|value| actual == value))
                };
                self.settings.required_tags().all(has)
            };
            found.extend(describe(client, filters).await?.into_iter().filter(has_required_tags));
        }
        Ok(found.into_iter().map(|group| (group.name.clone(), group)).collect())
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
            let has_a_node =
                |id: &&Name| resize.group.instances.iter().any(|it| it.id == **id && it.node.is_some());
            if remove.iter().any(has_a_node)
                && activity::is_rolling_out(client, &fresh).await.unwrap_or(false)
            {
                return Err(ResizeError::Changed);
            }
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

async fn describe(client: &Client, mut request: Parameters) -> Result<Vec<Group>, CallError> {
    // Without `MaxRecords`, a call accepts only 50 names.
    request.push(("MaxRecords".into(), MAX_NAMES_PER_CALL.to_string()));
    client
        .read_pages(Service::AutoScaling, "DescribeAutoScalingGroups", &request, |reply: Reply<Group>| {
            reply.page.split()
        })
        .await
}

fn parameters<const N: usize>(pairs: [(&str, &str); N]) -> Parameters {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

/// Encodes a list as AWS's query API expects it: `key.1`, `key.2` and so on.
fn numbered(key: &str, values: &[impl ToString]) -> Parameters {
    values.iter().zip(1..).map(|(value, index)| (format!("{key}.{index}"), value.to_string())).collect()
}

const MAX_NAMES_PER_CALL: usize = 100;
const CONCURRENT_GROUPS: usize = 8;
