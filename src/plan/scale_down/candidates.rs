//! Which nodes are worth a closer look, and how many of them the minimums let go.

use std::{collections::BTreeMap, sync::Arc};

use super::decision::{KeepReason, Utilization};
use crate::{
    gate::{controls, marks::DO_NOT_DISRUPT},
    model::{Amounts, Instance, Name, Node, NodeGroup, PerResource, Pod, Resource, ResourceName},
    plan::resize::Scene,
};

pub const DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

/// The annotation that says not to remove a node, if it has one.
pub fn protecting_annotation(node: &Node) -> Option<&'static str> {
    [DISABLED, DO_NOT_DISRUPT].into_iter().find(|key| controls::is_set(&node.annotations, key))
}

/// A node's place in a group.
pub type Membership<'a> = (&'a NodeGroup, &'a Instance);

pub struct Candidate<'a> {
    pub node: &'a Arc<Node>,
    pub member: Membership<'a>,
    pub utilization: Utilization,
    pub pods: Vec<&'a Arc<Pod>>,
}

impl<'a> Candidate<'a> {
    pub fn new(
        scene: &Scene<'a>,
        node: &'a Arc<Node>,
        (group, instance): Membership<'a>,
    ) -> Result<Self, KeepReason> {
        if let Some(key) = protecting_annotation(node) {
            return Err(KeepReason::Annotated(key));
        } else if instance.is_anonymous {
            return Err(KeepReason::Anonymous(group.id.clone()));
        }
        let utilization = utilization(scene, node, group);
        if utilization.ratio > utilization.threshold {
            return Err(KeepReason::Utilized(utilization));
        }
        Ok(Self { node, member: (group, instance), utilization, pods: scene.pods_to_move(node) })
    }
}

fn utilization(Scene { cluster, settings, now, .. }: &Scene, node: &Node, group: &NodeGroup) -> Utilization {
    let (rules, options) = (&settings.nodes.scale_down, group.options);
    let (mut requested, mut ignored) = (Amounts::default(), Amounts::default());
    for pod in cluster.pods_on(&node.name).filter(|pod| pod.is_live() || pod.is_about_to_go(*now)) {
        let is_ignored = match pod.is_mirror() {
            true => rules.ignore_mirror_pods,
            false => pod.is_per_node() && options.ignore_daemon_sets.unwrap_or(rules.ignore_daemon_sets),
        };
        if is_ignored { &mut ignored } else { &mut requested }.add(&pod.demand());
    }
    let of = |resource: ResourceName, threshold| {
        let whole = node.allocatable.get(&resource).saturating_sub(ignored.get(&resource)).max(1);
        Utilization { ratio: requested.get(&resource) as f64 / whole as f64, resource, threshold }
    };
    if let Some((gpu, _)) =
        node.allocatable.iter().find(|(name, count)| *count > 0 && name.as_str().ends_with("/gpu"))
    {
        return of(
            gpu.clone(),
            options.gpu_utilization_threshold.unwrap_or(rules.gpu_utilization_threshold.get()),
        );
    }
    let threshold = options.utilization_threshold.unwrap_or(rules.utilization_threshold.get());
    let [cpu, memory] = Resource::ALL.map(|it| of(it.into(), threshold));
    if memory.ratio > cpu.ratio { memory } else { cpu }
}

/// What is left once the nodes that go have gone.
pub struct Floors<'a> {
    scene: &'a Scene<'a>,
    /// By group, how many of its target go.
    going: BTreeMap<Name, u32>,
    capacity: PerResource<i64>,
}

impl<'a> Floors<'a> {
    pub fn new<'b>(scene: &'a Scene<'a>, nodes: impl Iterator<Item = &'b Arc<Node>> + Clone) -> Self {
        let total = |it: Resource| {
            nodes.clone().map(|node| node.capacity.get(&it.into())).fold(0, i64::saturating_add)
        };
        Self { scene, going: BTreeMap::new(), capacity: PerResource::from_fn(total) }
    }

    pub fn check(&self, node: &Node, group: &NodeGroup) -> Result<(), KeepReason> {
        let rules = &self.scene.settings.nodes.scale_down;
        if group.target.saturating_sub(self.going.get(&group.id).copied().unwrap_or(0)) <= group.min {
            return Err(KeepReason::GroupMinimum { group: group.id.clone(), min: group.min });
        }
        for (resource, least) in
            [(Resource::Cpu, rules.min_cores_total), (Resource::Memory, rules.min_memory_total)]
        {
            let left = self.capacity[resource].saturating_sub(node.capacity.get(&resource.into()));
            if least.is_positive() && left < resource.amount(least) {
                return Err(KeepReason::ClusterMinimum { resource, least });
            }
        }
        Ok(())
    }

    pub fn take(&mut self, node: &Node, group: &NodeGroup) {
        *self.going.entry(group.id.clone()).or_default() += 1;
        self.capacity =
            PerResource::from_fn(|it| self.capacity[it].saturating_sub(node.capacity.get(&it.into())));
    }
}
