//! The part of a pod that its replicas have in common.

use std::collections::BTreeSet;

use serde::{Deserialize, de::IgnoredAny};

use super::{
    Amounts, HostPort, Labels, Name, NodeTerm, Placement, Quantity, Requirements, ResourceList, ResourceName,
    UnmodelledRule, placement::Toleration,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodSpec {
    /// In starting order: `initContainers`, then `containers`.
    pub containers: Vec<Container>,
    /// The pod-level `spec.resources`.
    pub resources: Requirements,
    pub overhead: ResourceList,
    pub placement: Placement,
    pub priority: i32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub name: Name,
    pub role: Role,
    pub resources: Requirements,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Runs to completion before the next container starts.
    Init,
    /// An init container that keeps running.
    Sidecar,
    Main,
}

impl PodSpec {
    /// The containers that run for the pod's whole life.
    pub fn running(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|container| container.role != Role::Init)
    }

    /// The most that the containers need at any one moment, given what each needs.
    pub fn peak(&self, need: impl Fn(&Container) -> Option<Quantity>) -> Quantity {
        let (mut running, mut peak) = (Quantity::ZERO, Quantity::ZERO);
        for container in &self.containers {
            let with_this_one = running + need(container).unwrap_or_default();
            peak = peak.max(with_this_one);
            if container.role != Role::Init {
                running = with_this_one;
            }
        }
        peak
    }

    /// What the scheduler charges a node for this pod, its place in the pod count included.
    pub fn demand(&self) -> Amounts {
        let lists = self.containers.iter().map(|container| &container.resources.requests);
        let lists = lists.chain([&self.resources.requests, &self.overhead]);
        let names: BTreeSet<_> = lists.flat_map(ResourceList::iter).map(|(name, _)| name).collect();

        let mut demand = Amounts::default();
        demand.add_amount(&ResourceName::Pods, 1);
        for name in names {
            let containers = || self.peak(|container| container.resources.requests.get(name.clone()));
            let request = self.resources.requests.get(name.clone()).unwrap_or_else(containers);
            demand
                .add_amount(name, name.amount(request + self.overhead.get(name.clone()).unwrap_or_default()));
        }
        demand
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WirePodSpec {
    pub(super) node_name: Name,
    containers: Vec<WireContainer>,
    init_containers: Vec<WireContainer>,
    resources: Requirements,
    overhead: ResourceList,
    priority: i32,
    host_network: bool,
    node_selector: Labels,
    affinity: Affinity,
    tolerations: Vec<Toleration>,
    topology_spread_constraints: Vec<Spread>,
    volumes: Vec<Volume>,
    resource_claims: Vec<IgnoredAny>,
}

impl From<WirePodSpec> for PodSpec {
    fn from(wire: WirePodSpec) -> Self {
        let unmodelled = wire.unmodelled_rules();
        let init = wire.init_containers.into_iter().map(|container| {
            (if container.restart_policy == "Always" { Role::Sidecar } else { Role::Init }, container)
        });
        let main = wire.containers.into_iter().map(|container| (Role::Main, container));

        let mut host_ports = Vec::new();
        let containers = init.chain(main).map(|(role, WireContainer { name, mut resources, ports, .. })| {
            if role != Role::Init {
                host_ports.extend(ports.into_iter().filter_map(|port| port.on_host(wire.host_network)));
            }
            // The API server does this to pods, but not to templates or to files.
            resources.requests.fill_from(&resources.limits);
            Container { name, role, resources }
        });
        Self {
            containers: containers.collect(),
            resources: wire.resources,
            overhead: wire.overhead,
            priority: wire.priority,
            placement: Placement {
                node_selector: wire.node_selector,
                node_terms: wire.affinity.node_affinity.required.map(|required| required.node_selector_terms),
                tolerations: wire.tolerations,
                host_ports,
                unmodelled,
            },
        }
    }
}

impl WirePodSpec {
    fn unmodelled_rules(&self) -> Vec<UnmodelledRule> {
        let Affinity { pod_affinity, pod_anti_affinity, .. } = &self.affinity;
        let is_hard = |spread: &Spread| spread.when_unsatisfiable == "DoNotSchedule";
        let is_claim =
            |volume: &Volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some();
        [
            (
                UnmodelledRule::PodAffinity,
                !pod_affinity.required.is_empty() || !pod_anti_affinity.required.is_empty(),
            ),
            (UnmodelledRule::TopologySpread, self.topology_spread_constraints.iter().any(is_hard)),
            (UnmodelledRule::Volumes, self.volumes.iter().any(is_claim)),
            (UnmodelledRule::ResourceClaims, !self.resource_claims.is_empty()),
        ]
        .into_iter()
        .filter_map(|(rule, used)| used.then_some(rule))
        .collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireContainer {
    name: Name,
    restart_policy: String,
    resources: Requirements,
    ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    container_port: i32,
    host_port: i32,
    #[serde(rename = "hostIP")]
    host_ip: Name,
    protocol: Option<Name>,
}

impl Port {
    fn on_host(self, host_network: bool) -> Option<HostPort> {
        let number = if host_network { self.container_port } else { self.host_port };
        (number > 0).then(|| HostPort {
            number,
            protocol: self.protocol.unwrap_or_else(|| "TCP".into()),
            address: Some(self.host_ip).filter(|address| !matches!(&**address, "" | "0.0.0.0")),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: Required<Option<NodeSelector>>,
    pod_affinity: Required<Vec<IgnoredAny>>,
    pod_anti_affinity: Required<Vec<IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Required<T: Default> {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: T,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<NodeTerm>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spread {
    when_unsatisfiable: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    persistent_volume_claim: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
}
