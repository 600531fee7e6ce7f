//! Derives what a group's new nodes will be like from its annotations and templates.

use crate::{
    cluster::Cluster,
    model::{
        Attribute, Declared, DeclaredDevices, Infrastructure, Labels, MachineGroup, Node, ResourceName,
        Taint, TaintEffect,
    },
    providers::group_metadata::{Expected, GroupMetadata, InvalidMetadata, quantity},
};

/// Annotations override the infrastructure template.
pub fn declared(cluster: &Cluster, group: &MachineGroup) -> Result<Declared, InvalidMetadata> {
    let (annotations, key) =
        (GroupMetadata::annotations(&group.annotations), |suffix: &str| format!("{CAPACITY}{suffix}"));
    let template = group
        .revision
        .infrastructure
        .as_ref()
        .and_then(|template| Some((template, cluster.infrastructure(template)?)));
    let Infrastructure { mut capacity, node_info } =
        template.and_then(|(_, read)| read.clone().ok()).unwrap_or_default();

    let gpus = group.annotations.get(&key("gpu-type")).map(|resource| ("gpu-count", resource.trim()));
    let sources =
        [("cpu", "cpu"), ("memory", "memory"), ("ephemeral-disk", "ephemeral-storage"), ("maxPods", "pods")];
    for (suffix, resource) in sources.into_iter().chain(gpus) {
        if let Some(quantity) = annotations.parsed(&key(suffix), quantity)? {
            capacity.set(ResourceName::named(resource), quantity);
        }
    }

    let labels = annotations
        .parsed(&key("labels"), |text| list(text, "a list of key=value", |entry| entry.split_once('=')))?;
    let machine =
        [("kubernetes.io/os", &*node_info.operating_system), ("kubernetes.io/arch", &node_info.architecture)];
    let zone = match &group.revision.failure_domains[..] {
        [domain] if failure_domain_is_zone(group, domain) => Some((Node::ZONE, &**domain)),
        _ => None,
    };
    let assumed = [("kubernetes.io/os", "linux"), ("kubernetes.io/arch", "amd64")];
    let inferred: Labels =
        assumed.into_iter().chain(machine).chain(zone).filter(|(_, value)| !value.is_empty()).collect();
    let labels = inferred
        .overlaid(&group.machine_labels.filtered(|key, _| reaches_the_node(key)))
        .overlaid(&labels.into_iter().flatten().collect());

    let mut taints = annotations
        .parsed(&key("taints"), |text| list(text, "a list of key=value:Effect", taint))?
        .unwrap_or_default();
    let is_new =
        |taint: &&Taint| !taints.iter().any(|other| (&other.key, other.effect) == (&taint.key, taint.effect));
    taints.extend(group.taints.iter().filter(is_new).cloned().collect::<Vec<_>>());

    let limit = |entry: &str| {
        let (driver, limit) = entry.split_once('=')?;
        Some((driver.trim().into(), Some(limit.trim().parse().ok()?).filter(|limit| *limit > 0)))
    };
    let limits =
        annotations.parsed(&key("csi-driver"), |text| list(text, "a list of driver=limit", limit))?;
    let count = |text: &str| text.trim().parse().map_err(|_| Expected("a number of devices up to 255"));
    let devices = match group.annotations.get(&key("dra-driver")) {
        Some(driver) => annotations.parsed(&key("gpu-count"), count)?.map(|count| DeclaredDevices {
            driver: driver.trim().into(),
            count,
            attributes: [("type".into(), Attribute::String("gpu".into()))].into(),
            capacity: Default::default(),
        }),
        None => None,
    };
    let mut advice = format!("declare it in the group's {CAPACITY}* annotations");
    if let Some((template, Err(cause))) = template {
        advice += &format!(" ({template} cannot be read: {cause})");
    }
    let attach_limits = limits.into_iter().flatten().collect();
    Ok(Declared {
        capacity,
        labels,
        taints,
        attach_limits,
        devices: devices.into_iter().collect(),
        advice,
        ..Declared::default()
    })
}

/// Whether nodes have this failure domain as their zone label. Azure's failure domains are numbers, and Hetzner's
/// are regions.
fn failure_domain_is_zone(group: &MachineGroup, domain: &str) -> bool {
    let kind = group.revision.infrastructure.as_ref().map_or("", |template| template.kind.name());
    domain.parse::<u32>().is_err() && !["HCloud", "Hetzner"].iter().any(|prefix| kind.starts_with(prefix))
}

/// Whether Cluster API copies this label from a Machine to its node.
fn reaches_the_node(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let is_under =
        |parent: &str| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    domain == "node-role.kubernetes.io"
        || is_under("node-restriction.kubernetes.io")
        || is_under("node.cluster.x-k8s.io")
}

/// Parses a comma-separated list. `form` describes the expected format for the error message.
fn list<'a, T>(
    text: &'a str,
    form: &'static str,
    entry: impl Fn(&'a str) -> Option<T>,
) -> Result<Vec<T>, Expected> {
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(entry).collect::<Option<_>>().ok_or(Expected(form))
}

fn taint(entry: &str) -> Option<Taint> {
    let (pair, effect) = entry.rsplit_once(':')?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    Some(Taint { key: key.into(), value: value.into(), effect: TaintEffect::named(effect)? })
}

pub const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io/";
