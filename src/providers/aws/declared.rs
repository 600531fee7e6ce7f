//! Derives what a group's new nodes will be like from its hardware, its tags and its EKS managed node group.

use super::{
    CallError, GroupError,
    catalog::Hardware,
    wire::{Nodegroup, NodegroupTaint},
};
use crate::{
    model::{Declared, Labels, Node, Quantity, ResourceList, ResourceName, Taint, TaintEffect, joined},
    providers::group_metadata::{Expected, GroupMetadata, InvalidMetadata, quantity},
};

pub struct Sources<'a> {
    pub region: &'a str,
    pub zones: &'a [String],
    pub tags: &'a Labels,
    pub hardware: &'a Result<Hardware, GroupError>,
    /// `None` for a group that EKS does not manage.
    pub nodegroup: Option<Result<&'a Nodegroup, &'a CallError>>,
    /// Whether a node's number of pods is limited by the addresses of its network interfaces.
    pub pods_need_addresses: bool,
}

pub const TEMPLATE: &str = "k8s.io/cluster-autoscaler/node-template/";

/// The managed node group overrides the tags, and the tags override the hardware. Like upstream, this skips a tag
/// that it cannot parse. The second return value lists the skipped tags.
pub fn declared(sources: &Sources) -> (Declared, Vec<InvalidMetadata>) {
    let Sources { tags, hardware, .. } = *sources;
    let (nodegroup, nodegroup_error) =
        (sources.nodegroup.and_then(Result::ok), sources.nodegroup.and_then(Result::err));
    let mut estimated = hardware.as_ref().map(|hardware| estimated(sources, hardware)).unwrap_or_default();
    let (mut capacity, mut errors) = (ResourceList::default(), Vec::new());
    if let Ok(Hardware { cpus, mebibytes, gpus, neurons, .. }) = hardware {
        let count = |count: &u32| (*count > 0).then(|| Quantity::from_count((*count).into()));
        capacity.set(ResourceName::Cpu, count(cpus));
        capacity.set(ResourceName::named("nvidia.com/gpu"), count(gpus));
        capacity.set(ResourceName::named("aws.amazon.com/neuron"), count(neurons));
        let bytes = i64::from(*mebibytes) << 20;
        capacity.set(ResourceName::Memory, (bytes > 0).then(|| Quantity::from_bytes(bytes)));
    }
    for entries in [Some(tags), nodegroup.and_then(|group| group.tags.as_ref())].into_iter().flatten() {
        for (name, amount) in parse_tags(entries, "resources/", |_, text| quantity(text), &mut errors) {
            capacity.set(ResourceName::named(name), amount);
            estimated.set(ResourceName::named(name), None);
        }
    }
    let mut taints: Vec<_> =
        parse_tags(tags, "taint/", taint, &mut errors).into_iter().map(|(_, taint)| taint).collect();
    let managed =
        nodegroup.into_iter().flat_map(|group| group.taints.iter().flatten()).filter_map(managed_taint);
    taints.extend(managed.filter(|taint| !taints.contains(taint)).collect::<Vec<_>>());

    let (mut labels, mut zones) = (labels(sources), Vec::new());
    if labels.get(Node::ZONE).is_none() {
        let zone = |zone: &String| [(Node::ZONE, &**zone)].into_iter().collect();
        match sources.zones {
            [only] => labels = Labels::overlaid(&zone(only), &labels),
            several => zones = several.iter().map(zone).collect(),
        }
    }
    let causes = hardware.as_ref().err().map(|cause| format!(" ({cause})")).into_iter();
    let causes = causes.chain(nodegroup_error.map(|cause| format!(" ({cause})")));
    let causes = causes.chain(errors.iter().map(|cause| format!(" ({cause})")));
    let advice = format!("declare it in the group's {TEMPLATE}* tags{}", joined(causes.take(2), ""));
    let is_tagged = |part: &str| {
        tags.iter().any(|(key, _)| key.strip_prefix(TEMPLATE).is_some_and(|it| it.starts_with(part)))
    };
    let declared = Declared {
        capacity,
        estimated,
        labels,
        zones,
        taints,
        advice,
        is_mixed: hardware.as_ref().is_ok_and(|hardware| hardware.types.len() != 1),
        is_incomplete: nodegroup_error.is_some() || matches!(hardware, Err(GroupError::Call(_))),
        unreliable: nodegroup_error
            .filter(|_| !is_tagged("label/") && !is_tagged("taint/"))
            .map(ToString::to_string),
        ..Declared::default()
    };
    (declared, errors)
}

/// The pods and the memory that a kubelet with EKS's defaults would offer.
fn estimated(sources: &Sources, hardware: &Hardware) -> ResourceList {
    // A managed group caps the number of pods.
    let most = if sources.nodegroup.is_none() {
        u32::MAX
    } else if hardware.cpus < 30 {
        110
    } else {
        250
    };
    let pods = Some(hardware.pods.min(most)).filter(|pods| *pods > 0 && sources.pods_need_addresses);
    // The kernel and the hypervisor keep up to 7.5% of the memory. The kubelet then reserves 255Mi, 11Mi for each pod,
    // and 100Mi as its threshold for evictions.
    let reserved = 355 + 11 * i64::from(pods.unwrap_or(0));
    let mebibytes = i64::from(hardware.mebibytes) * 925 / 1000 - reserved;
    let mut estimated = ResourceList::default();
    estimated.set(ResourceName::Pods, pods.map(|pods| Quantity::from_count(pods.into())));
    estimated.set(ResourceName::Memory, (mebibytes > 0).then(|| Quantity::from_bytes(mebibytes << 20)));
    estimated
}

fn labels(Sources { region, tags, hardware, nodegroup, .. }: &Sources) -> Labels {
    let os = match nodegroup {
        Some(Ok(Nodegroup { ami_type: Some(ami_type), .. })) if ami_type.starts_with("WINDOWS") => {
            Some("windows")
        }
        Some(Err(_)) => None,
        _ => Some("linux"),
    };
    let nodegroup = nodegroup.and_then(Result::ok);
    let hardware = hardware.as_ref().ok();
    // If the group has several instance types, a new node's type is unknown.
    let only_type = hardware.filter(|hardware| hardware.types.len() == 1).map(|hardware| &*hardware.types[0]);
    let inferred = [
        ("kubernetes.io/os", os),
        ("kubernetes.io/arch", hardware.and_then(|hardware| hardware.architecture)),
        (Node::INSTANCE_TYPE, only_type),
        ("topology.kubernetes.io/region", Some(region)),
        ("eks.amazonaws.com/nodegroup", tags.get("eks:nodegroup-name")),
        ("eks.amazonaws.com/capacityType", nodegroup.and_then(|group| group.capacity_type.as_deref())),
    ];
    let inferred = inferred.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let tagged = tags.iter().filter_map(|(key, value)| {
        let own = key.strip_prefix(TEMPLATE).and_then(|rest| rest.strip_prefix("label/"));
        Some((own.filter(|key| !key.is_empty())?, &**value))
    });
    let managed = nodegroup.and_then(|group| group.labels.clone()).unwrap_or_default();
    inferred.chain(tagged).collect::<Labels>().overlaid(&managed)
}

/// Parses the tags whose keys start with [`TEMPLATE`] and `part`. Returns each value with the rest of its key.
fn parse_tags<'a, T>(
    entries: &'a Labels,
    part: &str,
    parse: impl Fn(&str, &str) -> Result<T, Expected>,
    errors: &mut Vec<InvalidMetadata>,
) -> Vec<(&'a str, T)> {
    let read_one = |key: &'a str| {
        let name = key.strip_prefix(TEMPLATE)?.strip_prefix(part).filter(|name| !name.is_empty())?;
        let value = GroupMetadata { noun: "tag", entries }.parsed(key, |text| parse(name, text));
        Some((name, value.map_err(|error| errors.push(error)).ok()??))
    };
    entries.iter().map(|(key, _)| &**key).filter_map(read_one).collect()
}

fn taint(key: &str, text: &str) -> Result<Taint, Expected> {
    let parts = text.rsplit_once(':').and_then(|(value, effect)| Some((value, TaintEffect::named(effect)?)));
    let (value, effect) = parts.ok_or(Expected("value:Effect"))?;
    Ok(Taint { key: key.into(), value: value.into(), effect })
}

fn managed_taint(NodegroupTaint { key, value, effect }: &NodegroupTaint) -> Option<Taint> {
    let effect = match &**effect {
        "NO_SCHEDULE" => TaintEffect::NoSchedule,
        "NO_EXECUTE" => TaintEffect::NoExecute,
        "PREFER_NO_SCHEDULE" => TaintEffect::PreferNoSchedule,
        _ => return None,
    };
    Some(Taint { key: (**key).into(), value: value.as_deref().unwrap_or_default().into(), effect })
}
