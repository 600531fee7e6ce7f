//! Decodes a pod's spec, keeping only what [`PodSpec`] holds.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::{
    Component, Container, HostPort, Labels, Name, NodeTerm, Placement, PodSpec, Requirements, ResourceList,
    Role, UnmodelledRule, placement::Toleration,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WirePodSpec {
    pub(super) node_name: Name,
    containers: Vec<WireContainer>,
    init_containers: Vec<WireContainer>,
    resources: Requirements,
    overhead: ResourceList,
    priority: i32,
    priority_class_name: Name,
    active_deadline_seconds: Option<i64>,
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
            priority_class: wire.priority_class_name,
            has_deadline: wire.active_deadline_seconds.is_some(),
            has_cross_namespace_affinity: [wire.affinity.pod_affinity, wire.affinity.pod_anti_affinity]
                .iter()
                .any(PodAffinity::crosses_namespaces),
            placement: Placement {
                node_selector: wire.node_selector,
                node_terms: wire.affinity.node_affinity.required.map(|required| required.node_selector_terms),
                tolerations: wire.tolerations,
                host_ports,
                unmodelled,
            },
            upstream: None,
        }
    }
}

impl WirePodSpec {
    pub(super) fn upstream(&self, pod: &str) -> Option<Component> {
        // The program comes first, and a sidecar in a pod of the stock name must not be taken for it.
        let names = std::iter::once(pod).chain(std::iter::repeat(""));
        self.containers.iter().zip(names).find_map(|(container, pod)| {
            Component::recognise(&container.image, pod, || {
                let lists = [&container.command, &container.args].into_iter().flatten();
                lists
                    .flat_map(|list| serde_json::from_str::<Vec<String>>(list.get()).unwrap_or_default())
                    .collect()
            })
        })
    }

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
    image: String,
    command: Option<Box<RawValue>>,
    args: Option<Box<RawValue>>,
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
    node_affinity: NodeAffinity,
    pod_affinity: PodAffinity,
    pod_anti_affinity: PodAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Vec<PodTerm>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferred: Vec<WeightedPodTerm>,
}

impl PodAffinity {
    fn crosses_namespaces(&self) -> bool {
        let mut terms = self.required.iter().chain(self.preferred.iter().map(|it| &it.pod_affinity_term));
        terms.any(|term| !term.namespaces.is_empty() || term.namespace_selector.is_some())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WeightedPodTerm {
    pod_affinity_term: PodTerm,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodTerm {
    namespaces: Vec<IgnoredAny>,
    namespace_selector: Option<IgnoredAny>,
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
