//! Derives what a group's new nodes will be like from its hardware, its tags and its EKS managed node group.

use super::{
    GroupError,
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
    pub nodegroup: Option<&'a Nodegroup>,
}

pub const TEMPLATE: &str = "k8s.io/cluster-autoscaler/node-template/";

/// The managed node group overrides the tags, and the tags override the hardware. Like upstream, this skips a tag
/// that it cannot parse. The second return value lists the skipped tags.
pub fn declared(sources: &Sources) -> (Declared, Vec<InvalidMetadata>) {
    let Sources { tags, hardware, nodegroup, .. } = *sources;
    let (mut capacity, mut errors) = (ResourceList::default(), Vec::new());
    if let Ok(Hardware { cpus, mebibytes, gpus, .. }) = hardware {
        let count = |count: &u32| (*count > 0).then(|| Quantity::from_count((*count).into()));
        capacity.set(ResourceName::Cpu, count(cpus));
        capacity.set(ResourceName::named("nvidia.com/gpu"), count(gpus));
        let bytes = i64::from(*mebibytes) << 20;
        capacity.set(ResourceName::Memory, (bytes > 0).then(|| Quantity::from_bytes(bytes)));
    }
    for entries in [Some(tags), nodegroup.and_then(|group| group.tags.as_ref())].into_iter().flatten() {
        for (name, amount) in parse_tags(entries, "resources/", |_, text| quantity(text), &mut errors) {
            capacity.set(ResourceName::named(name), amount);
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
    let causes = causes.chain(errors.iter().map(|cause| format!(" ({cause})")));
    let advice = format!("declare it in the group's {TEMPLATE}* tags{}", joined(causes.take(2), ""));
    (Declared { capacity, labels, zones, taints, advice, ..Declared::default() }, errors)
}

fn labels(Sources { region, tags, hardware, nodegroup, .. }: &Sources) -> Labels {
    let is_windows = nodegroup
        .and_then(|group| group.ami_type.as_ref())
        .is_some_and(|ami_type| ami_type.starts_with("WINDOWS"));
    let hardware = hardware.as_ref().ok();
    // If the group has several instance types, a new node's type is unknown.
    let only_type = hardware.filter(|hardware| hardware.types.len() == 1).map(|hardware| &*hardware.types[0]);
    let inferred = [
        ("kubernetes.io/os", Some(if is_windows { "windows" } else { "linux" })),
        ("kubernetes.io/arch", hardware.and_then(|hardware| hardware.architecture)),
        ("node.kubernetes.io/instance-type", only_type),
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
