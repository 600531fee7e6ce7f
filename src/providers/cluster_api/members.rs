//! Which machines and nodes belong to which group.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::{
    cluster::Cluster,
    model::{Instance, Key, Machine, MachineGroup, Name},
    providers::node_ids::{NodeIds, comparable_part},
};

pub struct Members<'a> {
    cluster: &'a Cluster,
    /// The machines of each group, by the group's kind and key.
    machines: BTreeMap<(&'a str, &'a Key), Vec<Member<'a>>>,
    node_ids: NodeIds<'a>,
    nodes_by_machine: HashMap<&'a Key, &'a Name>,
}

pub struct Member<'a> {
    pub machine: &'a Machine,
    /// The MachineSet that owns the machine, if there is one.
    pub set: Option<&'a MachineGroup>,
}

impl<'a> Members<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let mut machines = BTreeMap::<_, Vec<_>>::new();
        for (machine, owner) in
            cluster.machines().filter_map(|machine| Some((&**machine, machine.controller.as_ref()?)))
        {
            let set = cluster
                .machine_set(&owner.key)
                .filter(|_| owner.kind.name() == "MachineSet")
                .map(|set| &**set);
            let deployment = set
                .and_then(|set| set.controller.as_ref())
                .filter(|controller| controller.kind.name() == "MachineDeployment");
            let group = deployment.unwrap_or(owner);
            machines.entry((group.kind.name(), &group.key)).or_default().push(Member { machine, set });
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

    /// Why Cluster API would prefer to delete this machine when the replica count falls. Such a machine may be
    /// deleted instead of the one that plimsoll has marked.
    fn deletion_priority_reason(&self, machine: &Machine, node: Option<&Name>) -> Option<&'static str> {
        match (&machine.delete_mark, node.and_then(|name| self.cluster.node(name))) {
            (Some(mark), _) if !super::scale::is_own_mark(mark) => Some("is marked for deletion"),
            _ if machine.failure.is_some() => Some("has failed"),
            (_, Some(node)) if machine.node.is_some() => (!node.ready).then_some("is not Ready"),
            _ => Some("has no node"),
        }
    }

    pub fn instances(&self, kind: &'a str, group: &'a MachineGroup) -> Vec<Instance> {
        let machines = self.machines(kind, group);
        let node_with = |provider_id: &str| self.node_ids.node(provider_id);
        // In a MachinePool on AWS, the Auto Scaling group chooses the instance to remove, whichever Machine is
        // marked.
        let is_on_aws = group
            .revision
            .infrastructure
            .as_ref()
            .is_some_and(|template| template.kind.name().starts_with("AWS"));
        let of_machines = machines.iter().map(|Member { machine, set }| {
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
                goes_first: self
                    .deletion_priority_reason(machine, node)
                    .map(|state| format!("{} {state}", machine.key.name)),
            }
        });
        // A MachinePool has Machines only if its infrastructure provider creates them. Its other instances are
        // known only by their provider ids.
        let with_a_machine: HashSet<_> =
            machines.iter().map(|member| comparable_part(&member.machine.provider_id)).collect();
        let listed = group.provider_ids.iter().filter(|id| !with_a_machine.contains(comparable_part(id)));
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
