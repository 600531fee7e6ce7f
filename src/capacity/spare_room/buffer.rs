//! How many placeholders a CapacityBuffer asks for, and of what size.

use std::{collections::BTreeMap, fmt, sync::Arc};

use super::{Placeholders, TemplateProblem};
use crate::{
    capacity::replacement,
    cluster::Cluster,
    model::{CapacityBuffer, Key, Name, Owner, Pod, ResourceName},
    sizing::{Sizer, quota_charge},
};

pub struct BufferSize {
    pub placeholders: Placeholders,
    /// The ResourceQuota that has room for no more than these placeholders, and how many the buffer asks for.
    pub quota: Option<(Name, usize)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BufferProblem {
    OtherStrategy(Name),
    /// The buffer has both references, or neither.
    UnclearPod,
    Template(TemplateProblem),
    TargetMissing(Owner),
    NoCount,
}

/// The buffers of a namespace share what its quotas have left, in the order of their names.
pub fn buffer_sizes<'a>(
    cluster: &'a Cluster,
    sizer: &Sizer,
) -> Vec<(&'a Arc<CapacityBuffer>, Result<BufferSize, BufferProblem>)> {
    let mut charged = BTreeMap::new();
    let size = |buffer: &'a Arc<CapacityBuffer>| {
        (
            buffer,
            wanted(cluster, sizer, buffer)
                .map(|placeholders| within_quotas(cluster, placeholders, &mut charged)),
        )
    };
    cluster.capacity_buffers().map(size).collect()
}

fn wanted(cluster: &Cluster, sizer: &Sizer, buffer: &CapacityBuffer) -> Result<Placeholders, BufferProblem> {
    let (pod, target_replicas) = match (&buffer.template, &buffer.scalable) {
        _ if *buffer.strategy != *CapacityBuffer::ACTIVE_CAPACITY => {
            return Err(BufferProblem::OtherStrategy(buffer.strategy.clone()));
        }
        (Some(name), None) => {
            (super::admitted(cluster, sizer, name, buffer.id()).map_err(BufferProblem::Template)?, None)
        }
        (None, Some(target)) => {
            let example =
                cluster.example_pod(target).ok_or_else(|| BufferProblem::TargetMissing(target.clone()))?;
            let live = || cluster.pods_of(target).into_iter().filter(|pod| pod.is_live()).count() as u32;
            // The example's volumes may be its own, as in a StatefulSet, and would tie the placeholders to one zone.
            let pod = Pod {
                volumes: Box::default(),
                node: None,
                nominated_node: None,
                ..replacement(cluster, sizer, example)
            };
            (pod, Some(cluster.workload(target).map_or_else(live, |workload| workload.replicas)))
        }
        _ => return Err(BufferProblem::UnclearPod),
    };
    let share = buffer
        .percentage
        .zip(target_replicas)
        .map(|(percent, replicas)| (u64::from(percent) * u64::from(replicas)).div_ceil(100));
    let stated = buffer.replicas.map(u64::from).max(share);
    let demand = pod.demand();
    // A limit may also be named as in a ResourceQuota, such as `requests.cpu`.
    let limited = buffer.limits.iter().filter_map(|(name, limit)| {
        let each = name.quantity(demand.get(name)).max(quota_charge(name, &pod.spec));
        limit.millis_down().max(0).checked_div(each.millis())
    });
    let count = limited
        .map(|most| u64::try_from(most).unwrap_or(u64::MAX))
        .chain(stated)
        .min()
        .ok_or(BufferProblem::NoCount)?;
    Ok(Placeholders::new(buffer.id(), pod, count.min(MAX_PLACEHOLDERS) as usize))
}

/// Room for pods that a quota would refuse is of no use. `charged` holds what earlier buffers have taken of each entry.
fn within_quotas(
    cluster: &Cluster,
    mut placeholders: Placeholders,
    charged: &mut BTreeMap<(Key, ResourceName), i128>,
) -> BufferSize {
    let (spec, wanted, mut limiting) = (placeholders.pod.spec.clone(), placeholders.count, None);
    let quotas = cluster.quotas_in(&placeholders.owner.key.namespace).filter(|quota| quota.covers(&spec));
    let entries = quotas.flat_map(|quota| quota.hard.iter().map(move |(entry, hard)| (quota, entry, hard)));
    let charges = Vec::from_iter(entries.map(|(quota, entry, hard)| {
        let (key, each) = ((quota.key.clone(), entry.clone()), quota_charge(entry, &spec).millis());
        let free = hard.millis_down()
            - quota.used.get(entry.clone()).unwrap_or_default().millis()
            - charged.get(&key).unwrap_or(&0);
        if let Some(most) = free
            .max(0)
            .checked_div(each)
            .and_then(|it| usize::try_from(it).ok())
            .filter(|most| *most < placeholders.count)
        {
            (placeholders.count, limiting) = (most, Some((quota.key.name.clone(), wanted)));
        }
        (key, each)
    }));
    charges
        .into_iter()
        .for_each(|(key, each)| *charged.entry(key).or_default() += each * placeholders.count as i128);
    BufferSize { placeholders, quota: limiting }
}

impl BufferProblem {
    pub fn label(&self) -> &'static str {
        match self {
            Self::OtherStrategy(_) => "OtherStrategy",
            Self::UnclearPod | Self::NoCount | Self::Template(TemplateProblem::Refused { .. }) => {
                "InvalidSpec"
            }
            Self::Template(TemplateProblem::Missing(_)) => "FailedToGetPodTemplate",
            Self::TargetMissing(_) => "TargetMissing",
        }
    }
}

impl fmt::Display for BufferProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OtherStrategy(strategy) => write!(f, "its provisioningStrategy {strategy} is left to another controller"),
            Self::UnclearPod => f.write_str("it must have either podTemplateRef or scalableRef"),
            Self::Template(problem) => problem.fmt(f),
            Self::TargetMissing(target) if target.kind.is_built_in() => write!(f, "{target} does not exist"),
            Self::TargetMissing(target) => write!(f, "{target} has no pod whose size plimsoll could copy"),
            Self::NoCount => f.write_str("it must have replicas, a percentage of a scalableRef, or a limit on a resource that its pod requests"),
        }
    }
}

/// Bounds the time that a pass takes.
const MAX_PLACEHOLDERS: u64 = 16_384;
