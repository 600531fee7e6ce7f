//! Cluster API's MachineDeployments, MachineSets and MachinePools as node groups, marked with
//! cluster-autoscaler's annotations.

mod declared;
mod members;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::{
    Client,
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};

use self::{
    declared::{declared, parsed},
    members::Members,
};
use crate::{
    cluster::{Cluster, Kind},
    config::{ClusterApiSettings, Discovery, Period},
    model::{BrokenGroup, Instance, Key, MachineGroup, Name, NodeGroup, NodeGroups, Owner, joined},
};

/// Every group that discovery finds and that has a maximum size. A faulty one is reported and hides no other.
pub fn groups(cluster: &Cluster, settings: &ClusterApiSettings) -> NodeGroups {
    let members = Members::of(cluster);
    let mut groups = NodeGroups::default();
    for (kind, found) in discovered(cluster, settings) {
        let (id, instances) = (id(kind, &found.key), members.instances(kind.address().kind, found));
        match belongs_here(cluster, settings, &instances).and_then(|()| group(cluster, &id, found, instances))
        {
            Ok(group) => groups.usable.push(group),
            Err(problem) => groups.broken.push(BrokenGroup { id, problem }),
        }
    }
    let is_a_group = |kind: Kind| kind.is_cluster_api() && kind != Kind::Machine;
    for (kind, key, error) in cluster.unreadable().filter(|(kind, ..)| is_a_group(*kind)) {
        groups.broken.push(BrokenGroup { id: id(kind, key), problem: error.to_string() });
    }
    groups
}

/// The infrastructure templates that say how large the groups' machines are.
pub fn templates(cluster: &Cluster, settings: &ClusterApiSettings) -> BTreeSet<Owner> {
    discovered(cluster, settings).filter_map(|(_, group)| group.blueprint.infrastructure.clone()).collect()
}

/// Sets the replica count, unless the group has changed since it was read (409). The machines
/// in `doomed` are marked to be the first to go.
pub async fn resize(
    client: &Client,
    cluster: &Cluster,
    group: &NodeGroup,
    size: u32,
    doomed: &[Name],
) -> kube::Result<()> {
    let gone = || {
        kube::Error::Api(kube::core::Status::failure("the group is gone", "NotFound").with_code(404).boxed())
    };
    let (kind, found) =
        cluster.machine_groups().find(|(kind, it)| id(*kind, &it.key) == group.id).ok_or_else(gone)?;
    let collection = |kind: Kind| {
        Request::new(format!(
            "/apis/{}/namespaces/{}/{}",
            found.api_version,
            found.key.namespace,
            kind.address().plural
        ))
    };
    let send = async |request: Result<_, _>| {
        client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
    };
    let parameters = PatchParams::default();
    for machine in doomed {
        let mark =
            json!({"metadata": {"annotations": {"cluster.x-k8s.io/delete-machine": Timestamp::now()}}});
        send(collection(Kind::Machine).patch(machine, &parameters, &Patch::Merge(mark))).await?;
    }
    let scale = json!({"metadata": {"resourceVersion": group.version}, "spec": {"replicas": size}});
    send(collection(kind).patch_subresource("scale", &found.key.name, &parameters, &Patch::Merge(scale)))
        .await
}

fn discovered<'a>(
    cluster: &'a Cluster,
    settings: &'a ClusterApiSettings,
) -> impl Iterator<Item = (Kind, &'a MachineGroup)> {
    cluster.machine_groups().map(|(kind, group)| (kind, &**group)).filter(|(_, group)| {
        let selects = |Discovery { namespace, cluster_name, labels }: &Discovery| {
            namespace.as_ref().is_none_or(|it| *it == group.key.namespace)
                && cluster_name.as_ref().is_none_or(|it| *it == group.cluster_name)
                && labels.iter().all(|(key, value)| group.labels.value(key) == Some(value))
        };
        // A MachineDeployment hands its annotations down to its MachineSets.
        group.controller.as_ref().is_none_or(|owner| owner.kind.name() != "MachineDeployment")
            && group.annotations.get(MAX_SIZE).is_some_and(|max| max.trim() != "0")
            && !group.terminating
            && (settings.discovery.is_empty() || settings.discovery.iter().any(selects))
    })
}

/// A management cluster holds the groups of many clusters, and growing another's helps no pod here.
fn belongs_here(
    cluster: &Cluster,
    settings: &ClusterApiSettings,
    instances: &[Instance],
) -> Result<(), String> {
    let nodes: Vec<_> =
        instances.iter().filter(|it| !it.terminating).filter_map(|it| it.node.as_ref()).collect();
    let is_foreign = settings.discovery.is_empty()
        && nodes.len() > 1
        && nodes.iter().all(|node| cluster.node(node).is_none());
    if is_foreign {
        Err("none of its machines' nodes is in this cluster; see nodes.clusterApi.discovery".into())
    } else {
        Ok(())
    }
}

fn group(
    cluster: &Cluster,
    id: &Name,
    found: &MachineGroup,
    instances: Vec<Instance>,
) -> Result<NodeGroup, String> {
    let annotations = &found.annotations;
    let size = |key| {
        parsed(annotations, key, |text| {
            text.parse::<u32>().ok().filter(|it| *it <= i32::MAX as u32).ok_or("is not a whole number".into())
        })
    };
    let (min, max) = (size(MIN_SIZE)?.unwrap_or(0), size(MAX_SIZE)?.unwrap_or(0));
    if max < min {
        return Err(format!("its maximum size ({max}) is below its minimum ({min})"));
    }
    if found.paused {
        return Err("its spec.paused is true".into());
    }
    if annotations.get(PAUSED).is_some() {
        return Err(format!("it has the annotation {PAUSED}"));
    }
    let option = |name: &str| {
        let read = |text: &str| {
            Period::try_from(Value::from(text))
                .ok()
                .filter(|it| it.0.is_positive())
                .ok_or("is not a duration".into())
        };
        parsed(annotations, &format!("cluster.x-k8s.io/autoscaling-options-{name}"), read)
            .map(|it| it.map(|period| period.0))
    };
    let blueprint = &found.blueprint;
    let declarations = annotations.iter().filter(|(key, _)| key.starts_with(declared::CAPACITY));
    let declarations =
        declarations.map(|(key, value)| format!("{}={value}", &key[declared::CAPACITY.len()..]));
    let parts = blueprint
        .infrastructure
        .iter()
        .map(|it| &it.key.name)
        .chain([&blueprint.bootstrap])
        .chain(&blueprint.failure_domains);
    Ok(NodeGroup {
        id: id.clone(),
        min,
        max,
        target: found.replicas,
        instances,
        declared: declared(cluster, found)?,
        shape: joined(parts.map(ToString::to_string).chain(declarations), " ").trim().into(),
        version: found.resource_version.clone(),
        max_provision_time: option("maxnodeprovisiontime")?,
        max_startup_time: option("maxnodestartuptime")?,
        failure: found.failure.clone(),
    })
}

fn id(kind: Kind, key: &Key) -> Name {
    format!("{kind}/{key}").into()
}

const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
const PAUSED: &str = "cluster.x-k8s.io/paused";
