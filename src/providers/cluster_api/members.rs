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

    /// The cluster's node that has this provider id.
    pub fn node_with(&self, provider_id: &str) -> Option<&'a Name> {
        self.node_ids.node(provider_id)
    }

    /// The name of a Machine's node, which may have been deleted. Names repeat across clusters, so a node of that name
    /// is not the Machine's if it has another provider id.
    fn node_of(&self, machine: &'a Machine) -> Option<&'a Name> {
        let has_no_other_id = |name: &&Name| {
            machine.provider_id.is_empty()
                || self.cluster.node(name).is_none_or(|node| node.provider_id.is_empty())
        };
        self.node_with(&machine.provider_id)
            .or(machine.node.as_ref().filter(has_no_other_id))
            .or(self.nodes_by_machine.get(&machine.key).copied())
    }

    /// Why Cluster API might delete this machine, instead of the one that plimsoll has marked, when the replica count
    /// falls.
    fn deletion_priority_reason(
        &self,
        machine: &Machine,
        node: Option<&Name>,
        deletes_marked_first: bool,
    ) -> Option<&'static str> {
        match (&machine.delete_mark, node.and_then(|name| self.cluster.node(name))) {
            (Some(mark), _) if !super::scale::is_own_mark(mark) => Some("is marked for deletion"),
            _ if deletes_marked_first => None,
            _ if machine.failure.is_some() => Some("has failed"),
            (_, Some(node)) if machine.node.is_some() && !node.ready => Some("is not Ready"),
            (_, Some(_)) if machine.node.is_some() => machine.is_unhealthy.then_some("is unhealthy"),
            _ => Some("has no node"),
        }
    }

    pub fn instances(&self, kind: &'a str, group: &'a MachineGroup) -> Vec<Instance> {
        let machines = self.machines(kind, group);
        let is_pool = kind == "MachinePool";
        // A pool's infrastructure provider has its own order of deletion.
        let deletes_marked_first = group.deletes_marked_first && !is_pool;
        let of_machines = machines.iter().map(|Member { machine, set }| {
            let node = self.node_of(machine);
            Instance {
                id: machine.key.name.clone(),
                node: node.cloned(),
                created: machine.created,
                failure: machine.failure.clone(),
                progress: machine.progress.clone(),
                terminating: machine.deleted.is_some(),
                holds_place_since: machine.deleted.filter(|_| !is_pool),
                is_outdated: set.is_some_and(|set| {
                    set.revision.infrastructure.is_some() && set.revision != group.revision
                }),
                is_anonymous: is_pool && !pool_honours_marks(group),
                goes_first: self
                    .deletion_priority_reason(machine, node, deletes_marked_first)
                    .map(|state| format!("{} {state}", machine.key.name)),
                ..Instance::default()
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
                node: self.node_with(id).cloned(),
                is_anonymous: true,
                ..Instance::default()
            }))
            .collect()
    }
}

/// Whether a MachinePool deletes the Machine that is marked. Most infrastructure providers only lower the size of the
/// cloud's own group, and the cloud then chooses the instance.
fn pool_honours_marks(pool: &MachineGroup) -> bool {
    pool.annotations.get("plimsoll.dev/deletes-marked-machine") == Some("true")
        || pool.revision.infrastructure.as_ref().is_some_and(|it| it.kind.name() == "AzureMachinePool")
}
