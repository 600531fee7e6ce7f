//! Cluster API MachineDeployments as node groups, marked with cluster-autoscaler's annotations.

use std::collections::BTreeMap;

use kube::{
    Client,
    api::{Patch, PatchParams},
    core::Request,
};
use serde_json::json;

use crate::{
    cluster::{Cluster, Kind},
    model::{
        Annotations, BrokenGroup, Key, Machine, MachineGroup, Name, Node, NodeGroup, NodeGroups, Quantity,
        ResourceList, ResourceName, Taint, TaintEffect,
    },
};

/// Every MachineDeployment with a maximum size. A faulty one is reported and hides no other.
pub fn groups(cluster: &Cluster) -> NodeGroups {
    let mut members = members(cluster);
    let mut groups = NodeGroups::default();
    for deployment in cluster.machine_deployments() {
        match group(deployment, members.remove(&deployment.key).unwrap_or_default()) {
            Ok(group) => groups.usable.extend(group),
            Err(problem) => groups.broken.push(BrokenGroup { id: id(&deployment.key), problem }),
        }
    }
    for (_, key, error) in cluster.unreadable().filter(|(kind, ..)| *kind == Kind::MachineDeployment) {
        groups.broken.push(BrokenGroup { id: id(key), problem: error.to_string() });
    }
    groups
}

/// Sets the replica count, unless the group has changed since it was read (409).
pub async fn resize(client: &Client, cluster: &Cluster, group: &NodeGroup, size: u32) -> kube::Result<()> {
    let deployment = cluster.machine_deployments().find(|deployment| id(&deployment.key) == group.id);
    let gone = || {
        kube::Error::Api(kube::core::Status::failure("the group is gone", "NotFound").with_code(404).boxed())
    };
    let MachineGroup { api_version, key, .. } = &**deployment.ok_or_else(gone)?;
    let patch =
        Patch::Merge(json!({"metadata": {"resourceVersion": group.version}, "spec": {"replicas": size}}));
    let request =
        Request::new(format!("/apis/{api_version}/namespaces/{}/machinedeployments", key.namespace))
            .patch_subresource("scale", &key.name, &PatchParams::default(), &patch);
    client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
}

fn id(key: &Key) -> Name {
    format!("MachineDeployment/{key}").into()
}

/// The registered nodes of each MachineDeployment.
fn members(cluster: &Cluster) -> BTreeMap<&Key, Vec<Name>> {
    let identified = cluster.nodes().filter(|node| !node.provider_id.is_empty());
    let by_provider_id: BTreeMap<_, _> = identified.map(|node| (&node.provider_id, &node.name)).collect();
    let deployment_of =
        |machine: &Machine| cluster.machine_set(&machine.controller.as_ref()?.key)?.controller.as_ref();

    let mut members = BTreeMap::<_, Vec<_>>::new();
    for machine in cluster.machines().filter(|machine| !machine.terminating) {
        let node = machine.node.as_ref().or(by_provider_id.get(&machine.provider_id).copied());
        if let (Some(deployment), Some(node)) = (deployment_of(machine), node) {
            members.entry(&deployment.key).or_default().push(node.clone());
        }
    }
    members
}

fn group(deployment: &MachineGroup, nodes: Vec<Name>) -> Result<Option<NodeGroup>, String> {
    let annotations = &deployment.annotations;
    let size = |key| {
        parsed(annotations, key, |text| text.parse::<u32>().map_err(|_| "is not a whole number".into()))
    };
    let (min, max) = (size(MIN_SIZE)?.unwrap_or(0), size(MAX_SIZE)?.unwrap_or(0));
    if max == 0 {
        return Ok(None);
    }
    if max < min {
        return Err(format!("its maximum size ({max}) is below its minimum ({min})"));
    }
    if deployment.paused {
        return Err("its spec.paused is true".into());
    }
    if annotations.get(PAUSED).is_some() {
        return Err(format!("it has the annotation {PAUSED}"));
    }
    Ok(Some(NodeGroup {
        id: id(&deployment.key),
        max,
        target: deployment.replicas,
        nodes,
        declared: declared_node(annotations)?,
        version: deployment.resource_version.clone(),
    }))
}

/// What the `capacity.…` annotations describe, if they give both CPU and memory.
fn declared_node(annotations: &Annotations) -> Result<Option<Node>, String> {
    let key = |suffix: &str| format!("{CAPACITY}{suffix}");
    let mut capacity = ResourceList::default();
    capacity.set(ResourceName::Pods, Quantity::from_count(110));
    let gpus = annotations.get(&key("gpu-type")).map(|resource| ("gpu-count", resource));
    let sources =
        [("cpu", "cpu"), ("memory", "memory"), ("ephemeral-disk", "ephemeral-storage"), ("maxPods", "pods")];
    for (suffix, resource) in sources.into_iter().chain(gpus) {
        let read = |text: &str| text.parse::<Quantity>().map_err(|_| "is not a quantity".into());
        if let Some(quantity) = parsed(annotations, &key(suffix), read)? {
            capacity.set(ResourceName::named(resource), quantity);
        }
    }
    if capacity.get(ResourceName::Cpu).is_none() || capacity.get(ResourceName::Memory).is_none() {
        return Ok(None);
    }

    let labels =
        parsed(annotations, &key("labels"), |text| list(text, "key=value", |entry| entry.split_once('=')))?;
    let taints = parsed(annotations, &key("taints"), |text| list(text, "key=value:Effect", taint))?;
    let assumed = [("kubernetes.io/os", "linux"), ("kubernetes.io/arch", "amd64")];
    Ok(Some(Node {
        labels: assumed.into_iter().chain(labels.unwrap_or_default()).collect(),
        taints: taints.unwrap_or_default(),
        allocatable: (&capacity).into(),
        ready: true,
        ..Node::default()
    }))
}

fn parsed<'a, T>(
    annotations: &'a Annotations,
    key: &str,
    parse: impl Fn(&'a str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    let describe = |text: &str, problem| format!("its annotation {key}, {text:?}, {problem}");
    annotations.get(key).map(|text| parse(text.trim()).map_err(|problem| describe(text, problem))).transpose()
}

fn list<'a, T>(text: &'a str, form: &str, entry: impl Fn(&'a str) -> Option<T>) -> Result<Vec<T>, String> {
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(entry).collect::<Option<_>>().ok_or_else(|| format!("is not a list of {form}"))
}

fn taint(entry: &str) -> Option<Taint> {
    let (pair, effect) = entry.rsplit_once(':')?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    Some(Taint { key: key.into(), value: value.into(), effect: TaintEffect::named(effect)? })
}

const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
const PAUSED: &str = "cluster.x-k8s.io/paused";
const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io/";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{Draft, World, node, object};

    fn capi(kind: &str, name: &str) -> Draft {
        object("cluster.x-k8s.io/v1beta1", kind, name)
    }

    #[test]
    fn annotations_describe_a_group_at_zero() {
        let declared =
            [("cpu", "4"), ("memory", "16Gi"), ("labels", "pool=gpu, a=b"), ("taints", "gpu:NoSchedule")];
        let deployment = capi("MachineDeployment", "gpu").annotated(MAX_SIZE, "3");
        let deployment = declared
            .iter()
            .fold(deployment, |it, (key, value)| it.annotated(&format!("{CAPACITY}{key}"), value));
        let group = groups(&World::default().add(deployment).cluster).usable.remove(0);
        let node = group.declared.unwrap();
        assert_eq!((&*group.id, group.max), ("MachineDeployment/shop/gpu", 3));
        assert_eq!((node.allocatable.get(&ResourceName::Cpu), node.labels.get("a")), (4000, Some("b")));
        assert_eq!(node.taints[0].to_string(), "gpu:NoSchedule");
    }

    #[test]
    fn a_member_is_found_by_provider_id_before_its_machine_names_it() {
        let mut world = World::default();
        world.add(capi("MachineDeployment", "md").annotated(MAX_SIZE, "3"));
        world.add(capi("MachineSet", "ms").owned_by("MachineDeployment", "md"));
        world.add(capi("Machine", "m").owned_by("MachineSet", "ms").with("spec.providerID", "cloud://1"));
        world.add(capi("Machine", "booting").owned_by("MachineSet", "ms"));
        world.add(node("n", "1", "1Gi").with("spec.providerID", "cloud://1")).add(node("other", "1", "1Gi"));
        assert_eq!(groups(&world.cluster).usable[0].nodes, ["n".into()]);
    }

    #[test]
    fn a_broken_group_is_named_and_hides_no_other() {
        let mut world = World::default();
        world.add(capi("MachineDeployment", "bad").annotated(MAX_SIZE, "ten"));
        world
            .add(capi("MachineDeployment", "good").annotated(MAX_SIZE, "10"))
            .add(capi("MachineDeployment", "fixed"));
        world.add(capi("MachineDeployment", "paused").annotated(MAX_SIZE, "10").with("spec.paused", true));
        let NodeGroups { usable, broken } = groups(&world.cluster);
        assert_eq!((usable.len(), broken.len()), (1, 2));
        assert_eq!(broken[0].problem, format!("its annotation {MAX_SIZE}, \"ten\", is not a whole number"));
    }
}
