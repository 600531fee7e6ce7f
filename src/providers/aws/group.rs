//! Turns an Auto Scaling group into a node group.

use futures_util::future::join;

use super::{
    GroupError, activity,
    catalog::Catalog,
    client::Client,
    declared::{Sources, TEMPLATE, declared},
    own_cluster::OwnCluster,
    prices::Purchase,
    wire::Group,
};
use crate::{
    cluster::Cluster,
    config::AwsSettings,
    model::{
        GroupPrices, Instance, Key, Labels, Node, NodeGroup, Owner, OwnerKind, Price, ResourceName, shortened,
    },
    providers::{NodeIds, group_metadata::GroupMetadata, shape_of},
};

/// Reads the groups of one listing.
pub struct GroupReader<'a> {
    client: &'a Client,
    catalog: &'a Catalog,
    settings: &'a AwsSettings,
    cluster: &'a Cluster,
    node_ids: NodeIds<'a>,
    own_cluster: OwnCluster<'a>,
    has_vpc_cni: bool,
    has_prefix_delegation: bool,
}

impl<'a> GroupReader<'a> {
    pub fn new(
        client: &'a Client,
        catalog: &'a Catalog,
        settings: &'a AwsSettings,
        cluster: &'a Cluster,
        groups: &[&'a Group],
    ) -> Self {
        let vpc_cni = Owner { kind: OwnerKind::DaemonSet, key: Key::new("kube-system", "aws-node") };
        // No instance type of up to 8 cores has addresses for 110 pods, unless it is given whole prefixes.
        let has_more_pods_than_addresses = |node: &Node| {
            node.capacity.get(&ResourceName::Cpu) <= 8000 && node.capacity.get(&ResourceName::Pods) >= 110
        };
        Self {
            client,
            catalog,
            settings,
            cluster,
            node_ids: NodeIds::of(cluster),
            own_cluster: OwnCluster::find(cluster, settings, groups),
            has_vpc_cni: cluster.workload(&vpc_cni).is_some(),
            has_prefix_delegation: cluster.nodes().any(|node| has_more_pods_than_addresses(node)),
        }
    }

    /// Also returns what to look up the group's prices by, and the problems that do not make the group unusable.
    pub async fn read(&self, found: &Group) -> Result<(NodeGroup, Purchase, Vec<String>), GroupError> {
        let Self { client, catalog, .. } = self;
        let is_known_ours = self.own_cluster.check(found)?;
        check_scalable(found)?;
        let (min, max) = self.bounds(found)?;
        let tags: Labels = found.tags.items.iter().map(|tag| (&*tag.key, &*tag.value)).collect();
        let (options, unsettled) = GroupMetadata { noun: "tag", entries: &tags }
            .options(&format!("{TEMPLATE}autoscaling-options/"))?;
        let (hardware, nodegroup) =
            join(catalog.hardware(client, found), catalog.nodegroup(client, found)).await;
        let mut zones = found.availability_zones.items.clone();
        zones.sort();
        let (declared, invalid_tags) = declared(&Sources {
            region: &client.access.region,
            zones: &zones,
            tags: &tags,
            hardware: &hardware,
            nodegroup: nodegroup.as_ref().map(Result::as_ref),
            pods_need_addresses: (self.has_vpc_cni || nodegroup.is_some()) && !self.has_prefix_delegation,
        });
        let types = hardware.as_ref().map(|hardware| &hardware.types[..]).unwrap_or_default();
        let rebalances = zones.len() > 1 && !found.has_suspended("AZRebalance");
        // Only the prices for Linux are looked up.
        let has_prices =
            self.settings.prices && !types.is_empty() && declared.labels.get(Node::OS) != Some("windows");
        let markets = if has_prices { catalog.markets(client, found).await } else { Vec::new() };
        let purchase = Purchase { types: types.into(), zones, markets };
        let mut group = NodeGroup {
            id: (*found.name).into(),
            min,
            max,
            target: found.desired_capacity,
            instances: instances(found, types),
            // The shape leaves out the launch template's version, which changes with every new image.
            shape: shape_of(&(
                types,
                &declared.capacity,
                &declared.labels,
                &declared.zones,
                &declared.taints,
            )),
            declared,
            prices: GroupPrices {
                annotated: tags.value(Price::ANNOTATION).cloned(),
                ..GroupPrices::default()
            },
            version: found.desired_capacity.to_string().into(),
            options,
            unsettled,
            // EKS drains a managed group's instance before a rebalance terminates that instance.
            cannot_shrink: (rebalances && nodegroup.is_none()).then(|| REBALANCES.into()),
            cannot_grow: found.has_suspended("Launch").then(|| "has its Launch process suspended".into()),
            is_known_ours,
            ..NodeGroup::default()
        };

        let mut problems: Vec<_> = invalid_tags.iter().map(ToString::to_string).collect();
        if group.present().count() < group.target as usize {
            let failure = activity::last_failure(client, found).await;
            group.failure = failure.map_err(|error| problems.push(error.message)).unwrap_or_default();
        }
        // The extra call is worth making only for a group that is about to lose a node.
        if group.present().any(|instance| self.is_marked_for_removal(instance)) {
            let is_rolling_out = activity::is_rolling_out(client, found).await;
            group.is_rolling_out =
                is_rolling_out.map_err(|error| problems.push(error.message)).unwrap_or_default();
            problems.extend((rebalances && nodegroup.is_some()).then(|| MANAGED_GROUP_REBALANCES.into()));
        }
        problems.extend(nodegroup.and_then(Result::err).map(|error| error.message));
        problems.extend(hardware.err().map(|error| error.to_string()));
        Ok((group, purchase, problems))
    }

    fn is_marked_for_removal(&self, instance: &Instance) -> bool {
        let node = self.node_ids.node(&instance.id).and_then(|name| self.cluster.node(name));
        node.is_some_and(|node| node.mark().is_some())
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
}

fn check_scalable(group: &Group) -> Result<(), GroupError> {
    let mut overrides = group.mixed_instances_policy.launch_template.overrides.items.iter();
    if !group.status.is_empty() {
        Err(GroupError::Status(shortened(&group.status)))
    } else if !group.operator.principal.is_empty() {
        Err(GroupError::HasOperator(shortened(&group.operator.principal)))
    } else if !matches!(&*group.desired_capacity_type, "" | "units")
        || overrides.any(|launch| !matches!(&*launch.weighted_capacity, "" | "1"))
    {
        Err(GroupError::Weighted)
    } else {
        Ok(())
    }
}

/// The instances that count toward the desired capacity, or that did until they began to terminate.
pub fn instances(group: &Group, types: &[String]) -> Vec<Instance> {
    let is_uncounted = |state: &str| ["Standby", "Warmed", "Detach"].iter().any(|word| state.contains(word));
    let members = group.instances.items.iter().filter(|instance| !is_uncounted(&instance.lifecycle_state));
    let instances = members.map(|instance| {
        let is_launching = instance.lifecycle_state.starts_with("Pending");
        Instance {
            id: instance.provider_id().into(),
            terminating: instance.lifecycle_state.starts_with("Terminat"),
            progress: is_launching.then(|| format!("it is {}", instance.lifecycle_state)),
            is_launching,
            is_protected: instance.protected_from_scale_in,
            is_outdated: !(types.is_empty()
                || instance.instance_type.is_empty()
                || types.contains(&instance.instance_type)),
            ..Instance::default()
        }
    });
    let mut instances: Vec<_> = instances.collect();
    instances.sort_by(|a, b| a.id.cmp(&b.id));
    instances
}

const REBALANCES: &str = "spans zones and has AZRebalance on, so AWS could then terminate an instance that nobody has \
                          drained; suspend that process";
const MANAGED_GROUP_REBALANCES: &str = "it spans zones, so AWS may replace other nodes after a scale-down to even out \
                                        the zones; prefer one managed group for each zone";
