//! The quick checks that make a node a candidate for removal, and the minimum sizes that limit how many nodes may go.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
};

use super::{
    decision::{KeepReason, Utilization},
    utilization::utilization,
};
use crate::{
    cluster::Cluster,
    config::Settings,
    gate::marks::DO_NOT_DISRUPT,
    model::{Instance, Mark, Name, Node, NodeGroup, NodeGroups, PerResource, Pod, Resource},
    plan::PlanContext,
    state::{Consolidation, Operation, Removal},
};

pub const DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

/// Returns the key of the annotation that forbids removing the node, if the node has one.
pub fn protecting_annotation(node: &Node) -> Option<&'static str> {
    [DISABLED, DO_NOT_DISRUPT].into_iter().find(|key| node.annotations.is_set(key))
}

/// A node's group, and its instance in that group.
#[derive(Clone, Copy)]
pub struct Membership<'a> {
    pub group: &'a NodeGroup,
    pub instance: &'a Instance,
}

pub struct Candidate<'a> {
    pub node: &'a Arc<Node>,
    pub member: Membership<'a>,
    pub utilization: Utilization,
    /// The pods that a drain would have to evict.
    pub pods: Vec<&'a Arc<Pod>>,
}

/// Knows each node's group, and runs the checks that do not search for room on other nodes.
pub struct NodeChecks<'a, 'c> {
    context: &'a PlanContext<'c>,
    pub groups: &'a NodeGroups,
    starting: &'a BTreeSet<Name>,
    consolidation: Option<&'a Consolidation>,
    members: BTreeMap<&'a Name, Membership<'a>>,
    taken_back: BTreeSet<&'a Name>,
    pub minimums: Minimums<'a>,
}

impl<'a, 'c> NodeChecks<'a, 'c> {
    pub fn new(
        context: &'a PlanContext<'c>,
        groups: &'a NodeGroups,
        starting: &'a BTreeSet<Name>,
        consolidation: Option<&'a Consolidation>,
    ) -> Self {
        let instances = groups
            .usable
            .iter()
            .flat_map(|group| group.instances.iter().map(move |instance| Membership { group, instance }));
        let members = instances.filter_map(|member| Some((member.instance.node.as_ref()?, member))).collect();
        let taken_back =
            groups.usable.iter().flat_map(|group| nodes_to_take_back(context.cluster, group)).collect();
        let minimums = Minimums {
            settings: context.settings,
            removed_by_group: BTreeMap::new(),
            capacity: PerResource::default(),
        };
        let mut this = Self { context, groups, starting, consolidation, members, taken_back, minimums };
        let removals = &context.cluster.state().removals.under_way;
        let stays = |node: &&Arc<Node>| {
            !this.is_terminating(node) && !removals.get(&node.name).is_some_and(Operation::awaits_deletion)
        };
        let staying: Vec<_> = context.cluster.nodes().filter(stays).collect();
        this.minimums.capacity = PerResource::from_fn(|resource| {
            staying.iter().map(|node| node.capacity.get(&resource.into())).fold(0, i64::saturating_add)
        });
        this
    }

    pub fn member(&self, node: &Name) -> Option<Membership<'a>> {
        self.members.get(node).copied()
    }

    /// The node's place in the order of drains, if the consolidation removes it.
    pub fn turn_of(&self, node: &Node) -> Option<usize> {
        self.consolidation?.turn_of(node)
    }

    fn is_kept_for_consolidation(&self, node: &Node, member: Option<Membership>) -> bool {
        self.consolidation.is_some_and(|Consolidation { kept_nodes, orders, .. }| {
            node.ready
                && (kept_nodes.contains(&node.name)
                    || member.is_some_and(|it| orders.contains_key(&it.group.id)))
        })
    }

    /// Such a node goes without waiting, and even if scale-down is off.
    pub fn is_taken_back(&self, node: &Node) -> bool {
        self.taken_back.contains(&node.name)
    }

    pub fn is_terminating(&self, node: &Node) -> bool {
        self.member(&node.name).is_some_and(|member| member.instance.terminating)
    }

    pub fn is_removed_by_others(&self, node: &Node) -> bool {
        self.is_terminating(node) || (node.has_drain_taint() && node.mark() != Some(Mark::Leaving))
    }

    /// Counts a removal against the minimums, unless its group's target has been lowered for it already.
    pub fn count_removal(&mut self, node: &Node, removal: &Operation<Removal>) {
        if let Some(group) = self.groups.get(&removal.target.group).filter(|_| !removal.awaits_deletion()) {
            self.minimums.count_as_removed(node, group);
        }
    }

    pub fn check(&self, node: &'a Arc<Node>) -> Result<Candidate<'a>, KeepReason> {
        self.obstacles(node).next().map_or(Ok(()), Err)?;
        let member =
            self.member(&node.name).ok_or(KeepReason::NoGroup { is_partial: self.groups.is_partial })?;
        let utilization = utilization(self.context, node, member.group.options);
        Ok(Candidate { node, member, utilization, pods: self.context.pods_to_move(node) })
    }

    /// Every reason from these checks that keeps the node. The checks run lazily.
    pub fn obstacles<'s>(&'s self, node: &'s Node) -> impl Iterator<Item = KeepReason> + 's {
        let (PlanContext { cluster, settings, now, .. }, member) = (self.context, self.member(&node.name));
        let of_node = [
            (!settings.nodes.scale_down.enabled && !self.is_taken_back(node))
                .then_some(KeepReason::ScaleDownOff),
            member.is_none().then_some(KeepReason::NoGroup { is_partial: self.groups.is_partial }),
            self.is_removed_by_others(node).then_some(KeepReason::RemovedByOthers),
            self.starting.contains(&node.name).then_some(KeepReason::Starting),
            protecting_annotation(node).map(KeepReason::Annotated),
        ];
        let utilized = iter::once_with(move || {
            let utilization =
                utilization(self.context, node, member.map(|it| it.group.options).unwrap_or_default());
            match self.turn_of(node) {
                Some(_) => None,
                None if self.is_taken_back(node) => None,
                None if utilization.ratio > utilization.threshold => Some(KeepReason::Utilized(utilization)),
                None => {
                    self.is_kept_for_consolidation(node, member).then_some(KeepReason::KeptForConsolidation)
                }
            }
        });
        let minimum = member.into_iter().map(|member| self.minimums.check(node, member.group).err());
        let failure =
            cluster.state().removals.failures.get(&node.name).filter(|failure| *now < failure.until);
        (of_node.into_iter().flatten())
            .chain(member.into_iter().flat_map(|member| self.provider_obstacles(member)))
            .chain(utilized.chain(minimum).flatten())
            .chain(failure.cloned().map(KeepReason::Failed))
    }

    /// Why the provider must not be asked to remove this member.
    pub fn provider_obstacles(
        &self,
        Membership { group, instance }: Membership,
    ) -> impl Iterator<Item = KeepReason> + use<> {
        let record = self.context.cluster.state().groups.get(&group.id);
        let reverted =
            record.and_then(|record| record.no_removals_until).filter(|until| self.context.now < *until);
        let obstacles = [
            instance.is_anonymous.then(|| KeepReason::NotRemovable(group.id.clone())),
            instance.is_protected.then_some(KeepReason::ScaleInProtected),
            group.cannot_shrink.clone().map(|cause| KeepReason::GroupCannotShrink(group.id.clone(), cause)),
            reverted.map(|until| KeepReason::RemovalsReverted(group.id.clone(), until)),
        ];
        obstacles.into_iter().flatten()
    }
}

/// The nodes of a partial delivery that have no pod of their own.
fn nodes_to_take_back<'a>(cluster: &'a Cluster, group: &NodeGroup) -> Vec<&'a Name> {
    let Some(take_back) = cluster.state().groups.get(&group.id).and_then(|record| record.take_back) else {
        return Vec::new();
    };
    let nodes = group.present().filter_map(|instance| Some(&**cluster.node(instance.node.as_ref()?)?));
    let names = take_back.delivered(nodes).into_iter().map(|node| &node.name);
    names.filter(|name| cluster.pods_on(name).all(|pod| pod.is_per_node())).collect()
}

/// Checks the minimum sizes of the groups and the cluster, after subtracting the nodes that are to be removed.
#[derive(Clone)]
pub struct Minimums<'a> {
    settings: &'a Settings,
    /// By group, how many nodes are to be removed that its target size still includes.
    removed_by_group: BTreeMap<Name, u32>,
    capacity: PerResource<i64>,
}

impl Minimums<'_> {
    pub fn check(&self, node: &Node, group: &NodeGroup) -> Result<(), KeepReason> {
        let rules = &self.settings.nodes.scale_down;
        if self.removable(group) == 0 {
            return Err(KeepReason::GroupMinimum { group: group.id.clone(), min: group.min });
        }
        for (resource, minimum) in
            [(Resource::Cpu, rules.min_cores_total), (Resource::Memory, rules.min_memory_total)]
        {
            let left = self.capacity[resource].saturating_sub(node.capacity.get(&resource.into()));
            if minimum.is_positive() && left < resource.amount(minimum) {
                return Err(KeepReason::ClusterMinimum { resource, minimum });
            }
        }
        Ok(())
    }

    /// How many more nodes the group's own minimum lets go.
    pub fn removable(&self, group: &NodeGroup) -> u32 {
        group
            .target
            .saturating_sub(self.removed_by_group.get(&group.id).copied().unwrap_or(0))
            .saturating_sub(group.min)
    }

    /// Counts the node as removed.
    pub fn count_as_removed(&mut self, node: &Node, group: &NodeGroup) {
        *self.removed_by_group.entry(group.id.clone()).or_default() += 1;
        self.capacity = PerResource::from_fn(|resource| {
            self.capacity[resource].saturating_sub(node.capacity.get(&resource.into()))
        });
    }
}
