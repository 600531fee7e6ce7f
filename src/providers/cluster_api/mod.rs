//! Cluster API's MachineDeployments, MachineSets and MachinePools as node groups, marked with
//! cluster-autoscaler's annotations.

mod declared;
mod members;
mod own_cluster;
mod scale;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use futures_util::{FutureExt, future::BoxFuture};
use kube::Client;

use self::{
    declared::declared,
    members::{Member, Members},
    own_cluster::OwnCluster,
};
use super::{GroupError, group_metadata::Expected};
use super::{ListError, Provider, ResizeError, ResizeRequest, group_metadata::GroupMetadata, shape_of};
use crate::{
    cluster::{Cluster, Kind},
    config::{ClusterApiSettings, Discovery},
    model::{
        BrokenGroup, GroupFailure, GroupPrices, Key, MachineGroup, Name, NodeGroup, NodeGroups, Owner, Price,
        joined,
    },
};

pub struct ClusterApi {
    /// A client for the management cluster, which holds Cluster API's objects. `None` until it has connected.
    pub client: Option<Client>,
    pub settings: ClusterApiSettings,
}

impl Provider for ClusterApi {
    fn groups<'a>(&'a self, cluster: &'a Cluster) -> BoxFuture<'a, Result<NodeGroups, ListError>> {
        let listing = async {
            if let Some(failure) = Kind::CLUSTER_API.iter().find_map(|kind| cluster.watch_failure(*kind)) {
                Err(ListError::WatchFailing(failure.clone()))
            } else if templates(cluster, &self.settings)
                .iter()
                .any(|template| cluster.infrastructure(template).is_none())
            {
                Err(ListError::NotReady)
            } else {
                Ok(groups(cluster, &self.settings))
            }
        };
        listing.boxed()
    }

    fn resize<'a>(
        &'a self,
        cluster: &'a Cluster,
        resize: ResizeRequest<'a>,
    ) -> BoxFuture<'a, Result<(), ResizeError>> {
        let unreached =
            || ResizeError::Transient("there is no connection to the management cluster yet".into());
        async move { scale::resize(self.client.as_ref().ok_or_else(unreached)?, cluster, resize).await }
            .boxed()
    }
}

/// Lists every group that matches the discovery settings and has a maximum size. An invalid group is listed as
/// broken, and does not affect the others.
pub fn groups(cluster: &Cluster, settings: &ClusterApiSettings) -> NodeGroups {
    let members = Members::of(cluster);
    let mut groups = NodeGroups::default();
    let stale_pools = cluster.watch_failure(Kind::MachinePool).cloned().map(GroupError::WatchFailing);
    stale_pools.iter().for_each(|failure| groups.add("MachinePool/*".into(), Err(failure.clone())));
    let own_cluster = OwnCluster::find(cluster, settings, &members);
    for (kind, found) in discovered(cluster, settings) {
        let id = id(kind, &found.key);
        let group = (stale_pools.clone().filter(|_| kind == Kind::MachinePool).map_or(Ok(()), Err))
            .and_then(|()| own_cluster.check(kind, found))
            .and_then(|()| group(cluster, &members, kind, found));
        match group {
            Ok(group) => groups.usable.push(group),
            Err(error) => groups.broken.push(BrokenGroup {
                capacity: declared(cluster, found).map(|declared| declared.capacity).unwrap_or_default(),
                ..error.into_broken_group(id)
            }),
        }
    }
    let is_a_group = |kind: Kind| kind.is_cluster_api() && kind != Kind::Machine;
    for (kind, key, error) in cluster.unreadable().filter(|(kind, ..)| is_a_group(*kind)) {
        groups.add(id(kind, key), Err(error));
    }
    groups
}

/// The infrastructure templates that say how large the groups' machines are.
pub fn templates(cluster: &Cluster, settings: &ClusterApiSettings) -> BTreeSet<Owner> {
    discovered(cluster, settings).filter_map(|(_, group)| group.revision.infrastructure.clone()).collect()
}

fn discovered<'a>(
    cluster: &'a Cluster,
    settings: &'a ClusterApiSettings,
) -> impl Iterator<Item = (Kind, &'a MachineGroup)> {
    cluster.machine_groups().map(|(kind, group)| (kind, &**group)).filter(|(_, group)| {
        // A MachineDeployment copies its annotations to its MachineSets, which must not count as groups too.
        group.controller.as_ref().is_none_or(|owner| owner.kind.name() != "MachineDeployment")
            && group.annotations.get(MAX_SIZE).is_some()
            && !group.terminating
            && (settings.discovery.is_empty()
                || settings.discovery.iter().any(|filter| selects(filter, group)))
    })
}

fn selects(Discovery { namespace, cluster_name, labels }: &Discovery, group: &MachineGroup) -> bool {
    namespace.as_ref().is_none_or(|namespace| *namespace == group.key.namespace)
        && cluster_name.as_ref().is_none_or(|name| *name == group.cluster_name)
        && labels.iter().all(|(key, value)| group.labels.value(key) == Some(value))
}

fn group<'a>(
    cluster: &Cluster,
    members: &Members<'a>,
    kind: Kind,
    found: &'a MachineGroup,
) -> Result<NodeGroup, GroupError> {
    let (annotations, group_metadata) = (&found.annotations, GroupMetadata::annotations(&found.annotations));
    let size = |key| {
        group_metadata.parsed(key, |text| {
            text.parse::<u32>().ok().filter(|size| *size <= i32::MAX as u32).ok_or(Expected("a whole number"))
        })
    };
    let (min, max) = (size(MIN_SIZE)?.unwrap_or(0), size(MAX_SIZE)?.unwrap_or(0));
    if max < min {
        return Err(GroupError::MaximumBelowMinimum { min, max });
    }
    if let Some(message) = &found.paused {
        return Err(GroupError::Paused(message.clone()));
    }
    if annotations.get(MANAGED_BY).is_some_and(|manager| manager != "false") {
        return Err(GroupError::SizeManagedElsewhere(MANAGED_BY));
    }
    if annotations.get(PAUSED).is_some() {
        return Err(GroupError::PausedByAnnotation(PAUSED));
    }
    let (options, invalid_option) = group_metadata.options("cluster.x-k8s.io/autoscaling-options-")?;
    let instances = members.instances(kind.address().kind, found);
    let present = || instances.iter().filter(|instance| !instance.terminating);
    let is_rolling_out = spans_machine_sets(members.machines(kind.address().kind, found))
        || present().any(|instance| instance.is_outdated);
    let is_creating = present().count() < found.replicas as usize;
    let cannot_shrink = [
        // A maximum of 0 is how people switch autoscaling off for one group.
        (max == 0, "has a maximum size of 0, which switches its autoscaling off"),
        (found.is_rollout_paused, "has spec.paused set, so Cluster API chooses which MachineSet shrinks"),
    ];
    let revision = &found.revision;
    let declarations = annotations.iter().filter(|(key, _)| key.starts_with(declared::CAPACITY));
    let declarations =
        declarations.map(|(key, value)| format!("{}={value}", &key[declared::CAPACITY.len()..]));
    let parts = revision
        .infrastructure
        .iter()
        .map(|template| &template.key.name)
        .chain([&revision.bootstrap])
        .chain(&revision.failure_domains);
    let (declared, names) =
        (declared(cluster, found)?, joined(parts.map(ToString::to_string).chain(declarations), " "));
    let is_deleting = instances.iter().any(|instance| instance.holds_place_since.is_some());
    let change = if is_deleting {
        "is replacing a Machine that is still being deleted"
    } else {
        "is creating machines"
    };
    Ok(NodeGroup {
        id: id(kind, &found.key),
        min,
        max,
        target: found.replicas,
        instances,
        shape: format!(
            "{names} {}",
            shape_of(&(
                &found.machine_labels.filtered(|key, _| declared.labels.get(key).is_some()),
                &found.taints
            ))
        )
        .trim()
        .into(),
        version_1_shape: Some(names.trim().into()),
        declared,
        prices: GroupPrices {
            annotated: annotations.value(Price::ANNOTATION).cloned(),
            ..GroupPrices::default()
        },
        version: found.resource_version.clone(),
        options,
        failure: found.failure.clone().map(|words| GroupFailure { words, at: None }),
        unsettled: invalid_option.or_else(|| is_creating.then(|| change.into())),
        cannot_shrink: cannot_shrink.into_iter().find(|(holds, _)| *holds).map(|(_, cause)| cause.into()),
        is_rolling_out,
        is_known_ours: !found.cluster_name.is_empty(),
        ..NodeGroup::default()
    })
}

fn spans_machine_sets(machines: &[Member]) -> bool {
    let present = machines.iter().filter(|member| member.machine.deleted.is_none());
    present.filter_map(|member| member.set.map(|set| &set.key)).collect::<BTreeSet<_>>().len() > 1
}

fn id(kind: Kind, key: &Key) -> Name {
    format!("{kind}/{key}").into()
}

const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
const PAUSED: &str = "cluster.x-k8s.io/paused";
const MANAGED_BY: &str = "cluster.x-k8s.io/replicas-managed-by";
