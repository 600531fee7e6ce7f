//! The cache that every decision reads: slim records of the watched objects, and indexes over them.
//!
//! A [`Cluster`] is a value. A clone is a consistent snapshot that costs a few reference counts,
//! so a planning pass holds no lock and delays neither the watches nor an admission.

#[cfg(test)]
mod device_fixture;
mod devices;
#[cfg(test)]
pub mod fixture;
mod journal;
mod killed_size;
mod kind;
mod originals;
mod ownership;
mod plain;
mod published;
mod quota_changes;
mod raises;
mod sharing;
mod signals;
mod spare_room;
#[cfg(test)]
pub mod spare_room_fixture;
mod storage;
mod switches;
mod table;
mod update;
mod upstream;
mod webhook;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use imbl::OrdMap;

pub use killed_size::{MemoryBeforeResize, MemorySize};
pub use kind::{Address, Kind, Record};
pub use originals::Originals;
pub use published::BlockedUpdate;
pub use quota_changes::QuotaChange;
pub use raises::RaisedValue;
pub use signals::{NodeSignals, Observation, Strain};
pub use switches::{Switch, SwitchedOn};
pub use upstream::{StandBy, Upstream};
pub use webhook::WebhookFault;

use self::{
    journal::Journal,
    table::{Index, Table, in_namespace},
};
use crate::{
    api::{FieldError, Vpa},
    config::Settings,
    model::{
        ConfigMap, FailedCreate, Hpa, Infrastructure, InfrastructureError, Key, Kill, Labels, LimitRange,
        Machine, MachineGroup, Name, Node, Owner, OwnerKind, Pdb, Pod, ResourceQuota, Scale, Workload,
    },
    state::{State, StoredState},
};

#[derive(Clone, Default)]
pub struct Cluster {
    own_namespace: Name,
    pods: Table<Pod>,
    pods_by_controller: Index<Owner, Pod>,
    pods_by_node: Index<Name, Pod>,
    per_node_pods: Index<Name, Pod>,
    pods_needing_nodes: Table<Pod>,
    pods_marked_by_surges: Table<Pod>,
    capacity_changes: u64,
    /// The running pods that look like a part of the upstream VPA, or like cluster-autoscaler.
    upstream_pods: Table<Pod>,
    upstream_pod_changes: u64,
    /// The ServiceAccounts of `upstream_pods` that have an autoscaler's rights. `None` until the rights have first
    /// been checked.
    privileged_accounts: Option<Arc<BTreeSet<Key>>>,
    kills: Journal<RecordedKill>,
    dirty_vpas: Journal<Key>,
    crashing_vpas: Journal<Key>,
    quota_changes: Journal<QuotaChange>,
    nodes: Table<Node, Name>,
    workloads: Table<Workload, Owner>,
    workloads_by_controller: Index<Owner, Workload>,
    scales: OrdMap<Owner, Scale>,
    vpas: Table<Vpa>,
    vpas_by_target: Index<Owner, Vpa>,
    /// By workload, the last VPA that was deleted while it targeted that workload.
    deleted_vpas: OrdMap<Owner, Key>,
    vpa_generation_changes: u64,
    hpas: Table<Hpa>,
    hpas_by_target: Index<Owner, Hpa>,
    infrastructure: OrdMap<Owner, Result<Infrastructure, InfrastructureError>>,
    plain: plain::Tables,
    devices: devices::DeviceIndexes,
    state: Arc<State>,
    stored: Arc<StoredState>,
    refusal_count: u64,
    watch_failures: OrdMap<Kind, Name>,
    blocked_updates: Option<Arc<BTreeMap<Key, BlockedUpdate>>>,
    probe_failure: Option<Name>,
    /// Only the leader reads signals.
    signals: OrdMap<Name, NodeSignals>,
    /// By workload, the raises of its template that its VPA's limit evidence does not show yet.
    unpublished_raises: OrdMap<Owner, Vec<RaisedValue>>,
    unreadable: OrdMap<(Kind, Key), FieldError>,
}

/// A container's kill, with its pod and that pod's VPAs. They are kept here because the pod and its controllers may
/// be gone by the time the kill is read.
#[derive(Clone)]
pub struct RecordedKill {
    pub kill: Kill,
    pub pod: Arc<Pod>,
    pub vpas: Vec<Key>,
}

impl Cluster {
    pub fn new(own_namespace: Name) -> Self {
        Self { own_namespace, ..Self::default() }
    }

    /// The namespace that the daemon runs in.
    pub fn own_namespace(&self) -> &Name {
        &self.own_namespace
    }

    /// For a cluster that is read from files, where the daemon's namespace is known only after reading them.
    pub fn set_own_namespace(&mut self, namespace: Name) {
        self.own_namespace = namespace;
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

    /// The pods in a namespace whose names start with `prefix`.
    pub fn pods_named<'a>(
        &'a self,
        namespace: &'a Name,
        prefix: &'a str,
    ) -> impl Iterator<Item = &'a Arc<Pod>> {
        let range = self.pods.range(Key::new(namespace.clone(), prefix)..).map(|(_, pod)| pod);
        range.take_while(move |pod| pod.key.namespace == *namespace && pod.key.name.starts_with(prefix))
    }

    /// The unfinished pods that are bound or nominated to a node, and so take up its resources.
    pub fn pods_on<'a>(&'a self, node: &Name) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        self.pods_by_node.get(node)
    }

    /// The DaemonSet pods and static pods among [`Self::pods_on`].
    pub fn per_node_pods_on<'a>(&'a self, node: &Name) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        self.per_node_pods.get(node)
    }

    /// The pods that are unschedulable or have scheduling gates.
    pub fn pods_needing_nodes(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods_needing_nodes.values()
    }

    /// The pods that have the annotation [`Pod::RELEASED_FROM`].
    pub fn pods_marked_by_surges(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods_marked_by_surges.values()
    }

    /// A counter that rises when a pod starts to need a node, and when a node or a node group changes.
    pub fn capacity_changes(&self) -> u64 {
        self.capacity_changes
    }

    /// A counter that rises when a change may affect which VPAs should be generated.
    pub fn vpa_generation_changes(&self) -> u64 {
        self.vpa_generation_changes
    }

    /// A counter that rises when the API server refuses the pods of a VPA, perhaps because of their size.
    pub fn refusal_count(&self) -> u64 {
        self.refusal_count
    }

    /// The error of this kind's watch, while the watch is failing and the cached objects may be out of date.
    pub fn watch_failure(&self, kind: Kind) -> Option<&Name> {
        self.watch_failures.get(&kind)
    }

    pub fn kills(&self) -> &Journal<RecordedKill> {
        &self.kills
    }

    /// The VPAs whose conditions must be recomputed, because the VPA was edited or a related object has changed.
    pub fn dirty_vpas(&self) -> &Journal<Key> {
        &self.dirty_vpas
    }

    /// The VPAs whose pods may have become ready for a rescue: a container has stopped or started
    /// again, or the recommendation has changed while one is down. Also the VPAs whose shrink may be doing harm.
    pub fn crashing_vpas(&self) -> &Journal<Key> {
        &self.crashing_vpas
    }

    /// The pods that have the same direct controller as this one.
    pub fn replicas_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<Pod>> {
        pod.controller.iter().flat_map(|controller| self.pods_by_controller.get(controller))
    }

    /// Whether a pod asks for Windows, or it or its replicas run on a Windows node.
    pub fn runs_on_windows(&self, pod: &Pod) -> bool {
        let node =
            pod.node.as_ref().or_else(|| self.replicas_of(pod).find_map(|replica| replica.node.as_ref()));
        pod.spec.is_for_windows || node.and_then(|name| self.node(name)).is_some_and(|node| node.is_windows())
    }

    /// The latest result of polling the `/scale` of one of the [`Self::scale_targets`].
    pub fn scale(&self, target: &Owner) -> Option<&Scale> {
        self.scales.get(target)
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
        let range = self.workloads.range(Owner { kind: kind.clone(), key: Key::default() }..);
        range.take_while(move |(id, _)| id.kind == kind).map(|(_, workload)| workload)
    }

    pub fn workloads_in<'a>(&'a self, namespace: &'a Name) -> impl Iterator<Item = &'a Arc<Workload>> {
        OwnerKind::BUILT_IN.into_iter().flat_map(move |kind| {
            let first = Owner { kind: kind.clone(), key: Key::new(namespace.clone(), Name::default()) };
            let range = self.workloads.range(first..).map(|(_, workload)| workload);
            range.take_while(move |workload| {
                workload.id.kind == kind && workload.id.key.namespace == *namespace
            })
        })
    }

    pub fn limit_ranges_in<'a>(
        &'a self,
        namespace: &Name,
    ) -> impl Iterator<Item = &'a Arc<LimitRange>> + use<'a> {
        in_namespace(&self.plain.limit_ranges, namespace)
    }

    pub fn quotas_in<'a>(
        &'a self,
        namespace: &Name,
    ) -> impl Iterator<Item = &'a Arc<ResourceQuota>> + use<'a> {
        in_namespace(&self.plain.quotas, namespace)
    }

    pub fn pdbs_in<'a>(&'a self, namespace: &Name) -> impl Iterator<Item = &'a Arc<Pdb>> + use<'a> {
        in_namespace(&self.plain.pdbs, namespace)
    }

    pub fn pdbs_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<Pdb>> {
        in_namespace(&self.plain.pdbs, &pod.key.namespace).filter(|pdb| pdb.selects(pod))
    }

    /// A Service or a NetworkPolicy that would treat the pod differently without its `pod-template-hash`.
    pub fn selector_of_hash(&self, pod: &Pod) -> Option<(Kind, &Key)> {
        let service =
            in_namespace(&self.plain.services, &pod.key.namespace).find(|service| service.selects(pod));
        service.map(|service| (Kind::Service, &service.key)).or_else(|| {
            let policy =
                self.plain.network_policies.values().find(|policy| policy.depends_on_hash_of(pod))?;
            Some((Kind::NetworkPolicy, &policy.key))
        })
    }

    pub fn failed_creates(&self) -> impl Iterator<Item = &Arc<FailedCreate>> {
        self.plain.failed_creates.values()
    }

    pub fn vpa(&self, key: &Key) -> Option<&Arc<Vpa>> {
        self.vpas.get(key)
    }

    pub fn vpas(&self) -> impl Iterator<Item = &Arc<Vpa>> {
        self.vpas.values()
    }

    /// The last VPA of this target that this process has seen deleted.
    pub fn deleted_vpa_of(&self, target: &Owner) -> Option<&Key> {
        self.deleted_vpas.get(target)
    }

    pub fn deleted_vpas(&self) -> impl Iterator<Item = (&Owner, &Key)> {
        self.deleted_vpas.iter()
    }

    pub fn vpas_in<'a>(&'a self, namespace: &Name) -> impl Iterator<Item = &'a Arc<Vpa>> + use<'a> {
        in_namespace(&self.vpas, namespace)
    }

    /// A ConfigMap in the daemon's own namespace.
    pub fn config_map(&self, name: &str) -> Option<&Arc<ConfigMap>> {
        self.plain.config_maps.get(&Key::new(self.own_namespace.clone(), name))
    }

    /// The MachineDeployments, MachineSets and MachinePools.
    pub fn machine_groups(&self) -> impl Iterator<Item = (Kind, &Arc<MachineGroup>)> {
        let plain::Tables { machine_deployments, machine_sets, machine_pools, .. } = &self.plain;
        [
            (Kind::MachineDeployment, machine_deployments),
            (Kind::MachineSet, machine_sets),
            (Kind::MachinePool, machine_pools),
        ]
        .into_iter()
        .flat_map(|(kind, table)| table.values().map(move |group| (kind, group)))
    }

    pub fn machine_set(&self, key: &Key) -> Option<&Arc<MachineGroup>> {
        self.plain.machine_sets.get(key)
    }

    pub fn machines(&self) -> impl Iterator<Item = &Arc<Machine>> {
        self.plain.machines.values()
    }

    /// The latest result of reading a Cluster API infrastructure template.
    pub fn infrastructure(&self, template: &Owner) -> Option<&Result<Infrastructure, InfrastructureError>> {
        self.infrastructure.get(template)
    }

    pub fn infrastructure_templates(&self) -> impl Iterator<Item = &Owner> {
        self.infrastructure.keys()
    }

    /// The ConfigMap of cluster-autoscaler's priority expander.
    pub fn priorities(&self, namespace: &Name) -> Option<&Arc<ConfigMap>> {
        self.plain.priorities.get(&Key::new(namespace.clone(), ConfigMap::PRIORITIES))
    }

    pub fn namespace_labels(&self, name: &Name) -> Option<&Labels> {
        self.plain.namespaces.get(&Key::global(name)).map(|namespace| &namespace.labels)
    }

    /// Every cluster has two built-in PriorityClasses, so a cache without any has not read that kind.
    pub fn lacks_priority_class(&self, name: &Name) -> bool {
        let classes = &self.plain.priority_classes;
        !(name.is_empty() || classes.is_empty() || classes.contains_key(&Key::global(name)))
    }

    /// Every namespace has a ServiceAccount `default`, so a cache without that one has not read that kind.
    pub fn lacks_service_account(&self, namespace: &Name, name: &Name) -> bool {
        let has = |name: &str| self.plain.service_accounts.contains_key(&Key::new(namespace.clone(), name));
        !name.is_empty() && has("default") && !has(name)
    }

    /// The custom resources whose `/scale` is needed: those that VPAs target, and with scale-down also those that
    /// control pods.
    pub fn scale_targets(&self, settings: &Settings) -> BTreeSet<Owner> {
        let pods = settings.nodes.scale_down.enabled.then(|| self.pods()).into_iter().flatten();
        let controllers = pods.filter_map(|pod| pod.controller.as_deref());
        let owners = self.vpas().map(|vpa| &vpa.target).chain(controllers);
        owners.filter(|owner| !owner.kind.is_built_in()).cloned().collect()
    }

    /// The objects that exist but could not be decoded, and so are in no table.
    pub fn unreadable(&self) -> impl Iterator<Item = (Kind, &Key, &FieldError)> {
        self.unreadable.iter().map(|((kind, key), error)| (*kind, key, error))
    }

    pub fn count(&self, kind: Kind) -> usize {
        if kind == Kind::Pod { self.pods.len() } else { self.keys(kind).count() }
    }

    /// The keys of every decoded object of a kind.
    pub fn keys(&self, kind: Kind) -> Box<dyn Iterator<Item = Key> + '_> {
        match kind {
            Kind::Pod => Box::new(self.pods.keys().cloned()),
            Kind::Node => Box::new(self.nodes.keys().map(Key::global)),
            Kind::Vpa => Box::new(self.vpas.keys().cloned()),
            Kind::Hpa => Box::new(self.hpas.keys().cloned()),
            _ if kind.is_workload() => {
                Box::new(self.workloads(kind.owner_kind()).map(|workload| workload.id.key.clone()))
            }
            _ => self.plain.keys(kind),
        }
    }
}
