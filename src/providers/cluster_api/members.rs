//! Which machines and nodes belong to which group.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::{
    cluster::Cluster,
    model::{Instance, Key, Machine, MachineGroup, Name},
};

pub struct Members<'a> {
    /// By the kind and key of each group.
    machines: BTreeMap<(&'a str, &'a Key), Vec<Member<'a>>>,
    nodes_by_provider_id: HashMap<&'a str, &'a Name>,
    nodes_by_machine: HashMap<&'a Key, &'a Name>,
}

/// With the MachineSet between it and its group, if there is one.
type Member<'a> = (&'a Machine, Option<&'a MachineGroup>);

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
        let identified = cluster.nodes().filter(|node| !node.provider_id.is_empty());
        Self {
            machines,
            nodes_by_provider_id: identified
                .map(|node| (comparable(&node.provider_id), &node.name))
                .collect(),
            nodes_by_machine: cluster
                .nodes()
                .filter_map(|node| Some((node.machine.as_ref()?, &node.name)))
                .collect(),
        }
    }

    pub fn instances(&self, kind: &'a str, group: &'a MachineGroup) -> Vec<Instance> {
        let machines = self.machines.get(&(kind, &group.key)).map_or(&[][..], Vec::as_slice);
        let node_with = |provider_id: &str| self.nodes_by_provider_id.get(comparable(provider_id)).copied();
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
                    set.blueprint.infrastructure.is_some() && set.blueprint != group.blueprint
                }),
                is_removable: true,
            }
        });
        // A pool has Machines only if its infrastructure provider makes them.
        let has_a_machine = |id: &Name| {
            machines.iter().any(|(machine, _)| comparable(&machine.provider_id) == comparable(id))
        };
        let listed = group.provider_ids.iter().filter(|id| !has_a_machine(id));
        of_machines
            .chain(listed.map(|id| Instance {
                id: id.clone(),
                node: node_with(id).cloned(),
                ..Instance::default()
            }))
            .collect()
    }
}

/// Providers and kubelets agree only on the last part, which in an Azure scale set is a mere index.
fn comparable(provider_id: &str) -> &str {
    let last = provider_id.rsplit('/').next().unwrap_or_default();
    if last.bytes().all(|byte| byte.is_ascii_digit()) { provider_id } else { last }
}
