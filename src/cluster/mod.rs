//! The one cache: slim records of everything that decisions read, and indexes over them.
//!
//! A [`Cluster`] is a value. A clone is a consistent snapshot that costs a few reference counts,
//! so a planning pass holds no lock and delays neither the watches nor an admission.

#[cfg(test)]
pub mod fixture;
mod kills;
mod kind;
mod ownership;
mod table;
mod update;

use std::sync::Arc;

use imbl::OrdMap;

pub use kind::{Address, Kind, Record};

use self::{
    kills::Kills,
    table::{Index, Table, in_namespace},
};
use crate::{
    api::{FieldError, Vpa},
    model::{
        ConfigMap, Key, LimitRange, Machine, MachineGroup, Name, Node, Owner, OwnerKind, Pod, ResourceQuota,
        State, Workload,
    },
};

#[derive(Clone, Default)]
pub struct Cluster {
    own_namespace: Name,
    pods: Table<Pod>,
    pods_by_controller: Index<Owner, Pod>,
    pods_by_node: Index<Name, Pod>,
    pods_needing_nodes: Table<Pod>,
    pods_turned_unschedulable: u64,
    kills: Kills,
    nodes: Table<Node, Name>,
    workloads: Table<Workload, Owner>,
    workloads_by_controller: Index<Owner, Workload, Owner>,
    limit_ranges: Table<LimitRange>,
    quotas: Table<ResourceQuota>,
    vpas: Table<Vpa>,
    vpas_by_target: Index<Owner, Vpa>,
    config_maps: Table<ConfigMap>,
    state: Arc<State>,
    machine_deployments: Table<MachineGroup>,
    machine_sets: Table<MachineGroup>,
    machines: Table<Machine>,
    unreadable: OrdMap<(Kind, Key), FieldError>,
}

impl Cluster {
    pub fn new(own_namespace: Name) -> Self {
        Self { own_namespace, ..Self::default() }
    }

    /// The namespace that the daemon runs in.
    pub fn own_namespace(&self) -> &Name {
        &self.own_namespace
    }

    pub fn pod(&self, key: &Key) -> Option<&Arc<Pod>> {
        self.pods.get(key)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.values()
    }

    pub fn pods_in<'a>(&'a self, namespace: &Name) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        in_namespace(&self.pods, namespace)
    }

    /// The pods that take room on a node.
    pub fn pods_on<'a>(&'a self, node: &Name) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        self.pods_by_node.get(node)
    }

    pub fn pods_needing_nodes(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods_needing_nodes.values()
    }

    /// Rises each time a pod starts to need a node.
    pub fn pods_turned_unschedulable(&self) -> u64 {
        self.pods_turned_unschedulable
    }

    pub fn kills(&self) -> &Kills {
        &self.kills
    }

    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.get(name)
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Arc<Node>> {
        self.nodes.values()
    }

    pub fn workload(&self, id: &Owner) -> Option<&Arc<Workload>> {
        self.workloads.get(id)
    }

    pub fn workloads(&self, kind: OwnerKind) -> impl Iterator<Item = &Arc<Workload>> {
        let from_the_first = self.workloads.range(Owner { kind: kind.clone(), key: Key::default() }..);
        from_the_first.take_while(move |(id, _)| id.kind == kind).map(|(_, workload)| workload)
    }

    pub fn workloads_in<'a>(&'a self, namespace: &'a Name) -> impl Iterator<Item = &'a Arc<Workload>> {
        OwnerKind::BUILT_IN.into_iter().flat_map(move |kind| {
            let first = Owner { kind: kind.clone(), key: Key::new(namespace.clone(), Name::default()) };
            let from_the_first = self.workloads.range(first..).map(|(_, workload)| workload);
            from_the_first.take_while(move |it| it.id.kind == kind && it.id.key.namespace == *namespace)
        })
    }

    pub fn limit_ranges_in<'a>(
        &'a self,
        namespace: &Name,
    ) -> impl Iterator<Item = &'a Arc<LimitRange>> + use<'a> {
        in_namespace(&self.limit_ranges, namespace)
    }

    pub fn quotas_in<'a>(
        &'a self,
        namespace: &Name,
    ) -> impl Iterator<Item = &'a Arc<ResourceQuota>> + use<'a> {
        in_namespace(&self.quotas, namespace)
    }

    /// What the state ConfigMap holds.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// This cache as it will be once `state` is published.
    pub fn with_state(&self, state: State) -> Self {
        Self { state: Arc::new(state), ..self.clone() }
    }

    pub fn vpa(&self, key: &Key) -> Option<&Arc<Vpa>> {
        self.vpas.get(key)
    }

    pub fn vpas(&self) -> impl Iterator<Item = &Arc<Vpa>> {
        self.vpas.values()
    }

    pub fn vpas_in<'a>(&'a self, namespace: &Name) -> impl Iterator<Item = &'a Arc<Vpa>> + use<'a> {
        in_namespace(&self.vpas, namespace)
    }

    /// A ConfigMap in the daemon's own namespace.
    pub fn config_map(&self, name: &str) -> Option<&Arc<ConfigMap>> {
        self.config_maps.get(&Key::new(self.own_namespace.clone(), name))
    }

    pub fn machine_deployments(&self) -> impl Iterator<Item = &Arc<MachineGroup>> {
        self.machine_deployments.values()
    }

    pub fn machine_set(&self, key: &Key) -> Option<&Arc<MachineGroup>> {
        self.machine_sets.get(key)
    }

    pub fn machines(&self) -> impl Iterator<Item = &Arc<Machine>> {
        self.machines.values()
    }

    /// The objects that exist but could not be decoded, and so are in no table.
    pub fn unreadable(&self) -> impl Iterator<Item = (Kind, &Key, &FieldError)> {
        self.unreadable.iter().map(|((kind, key), error)| (*kind, key, error))
    }

    /// The keys of every decoded object of a kind.
    pub fn keys(&self, kind: Kind) -> Box<dyn Iterator<Item = Key> + '_> {
        match kind {
            Kind::Pod => Box::new(self.pods.keys().cloned()),
            Kind::Node => Box::new(self.nodes.keys().map(|name| Key::new(Name::default(), name.clone()))),
            Kind::LimitRange => Box::new(self.limit_ranges.keys().cloned()),
            Kind::ResourceQuota => Box::new(self.quotas.keys().cloned()),
            Kind::Event => Box::new(std::iter::empty()),
            Kind::Vpa => Box::new(self.vpas.keys().cloned()),
            Kind::ConfigMap => Box::new(self.config_maps.keys().cloned()),
            Kind::MachineDeployment => Box::new(self.machine_deployments.keys().cloned()),
            Kind::MachineSet => Box::new(self.machine_sets.keys().cloned()),
            Kind::Machine => Box::new(self.machines.keys().cloned()),
            _ => Box::new(self.workloads(kind.owner_kind()).map(|workload| workload.id.key.clone())),
        }
    }
}
