//! Which machines and nodes belong to which group.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::{
    cluster::Cluster,
    model::{Instance, Key, Machine, MachineGroup, Name},
    providers::node_ids::{NodeIds, comparable},
};

pub struct Members<'a> {
    cluster: &'a Cluster,
    /// By the kind and key of each group.
    machines: BTreeMap<(&'a str, &'a Key), Vec<Member<'a>>>,
    node_ids: NodeIds<'a>,
    nodes_by_machine: HashMap<&'a Key, &'a Name>,
}

/// With the MachineSet between it and its group, if there is one.
pub type Member<'a> = (&'a Machine, Option<&'a MachineGroup>);

impl<'a> Members<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let mut machines = BTreeMap::<_, Vec<_>>::new();
        for (machine, owner) in cluster.machines().filter_map(|it| Some((&**it, it.controller.as_ref()?))) {
            let set = cluster
                .machine_set(&owner.key)
                .filter(|_| owner.kind.name() == "MachineSet")
                .map(|set| &**set);
            let deployment = set
                .and_then(|set| set.controller.as_ref())
                .filter(|it| it.kind.name() == "MachineDeployment");
            let group = deployment.unwrap_or(owner);
            machines.entry((group.kind.name(), &group.key)).or_default().push((machine, set));
        }
        Self {
            cluster,
            machines,
            node_ids: NodeIds::of(cluster),
            nodes_by_machine: cluster
                .nodes()
                .filter_map(|node| Some((node.machine.as_ref()?, &node.name)))
                .collect(),
        }
    }

    pub fn machines(&self, kind: &'a str, group: &'a MachineGroup) -> &[Member<'a>] {
        self.machines.get(&(kind, &group.key)).map_or(&[], Vec::as_slice)
    }

    /// A lower replica count removes a marked machine only if no other ranks as high, as these may.
    fn rank(&self, machine: &Machine, node: Option<&Name>) -> Option<&'static str> {
        match (&machine.delete_mark, node.and_then(|name| self.cluster.node(name))) {
            (Some(mark), _) if !super::scale::is_ours(mark) => Some("is marked for deletion"),
            _ if machine.failure.is_some() => Some("has failed"),
            (_, Some(node)) if machine.node.is_some() => (!node.ready).then_some("is not Ready"),
            _ => Some("has no node"),
        }
    }

    pub fn instances(&self, kind: &'a str, group: &'a MachineGroup) -> Vec<Instance> {
        let machines = self.machines(kind, group);
        let node_with = |provider_id: &str| self.node_ids.node(provider_id);
        // There the Auto Scaling group chooses, whichever Machine is marked.
        let is_on_aws =
            group.revision.infrastructure.as_ref().is_some_and(|it| it.kind.name().starts_with("AWS"));
        let of_machines = machines.iter().map(|(machine, set)| {
            let node = node_with(&machine.provider_id)
                .or(machine.node.as_ref())
                .or(self.nodes_by_machine.get(&machine.key).copied());
            Instance {
                id: machine.key.name.clone(),
                node: node.cloned(),
                created: machine.created,
                failure: machine.failure.clone(),
                progress: machine.progress.clone(),
                terminating: machine.terminating,
                is_outdated: set.is_some_and(|set| {
                    set.revision.infrastructure.is_some() && set.revision != group.revision
                }),
                is_anonymous: kind == "MachinePool" && is_on_aws,
                goes_first: self.rank(machine, node).map(|state| format!("{} {state}", machine.key.name)),
            }
        });
        // A pool has Machines only if its infrastructure provider makes them.
        let with_a_machine: HashSet<_> = machines.iter().map(|(it, _)| comparable(&it.provider_id)).collect();
        let listed = group.provider_ids.iter().filter(|id| !with_a_machine.contains(comparable(id)));
        of_machines
            .chain(listed.map(|id| Instance {
                id: id.clone(),
                node: node_with(id).cloned(),
                is_anonymous: true,
                ..Instance::default()
            }))
            .collect()
    }
}
