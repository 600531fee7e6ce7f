//! Decodes a pod's spec, keeping only what [`PodSpec`] holds.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{
    Component, Container, HostPort, Labels, Name, Node, NodeTerm, PerResource, Placement, PodClaim, PodSpec,
    PodTerm, Program, Requirements, Resource, ResourceList, Role, Spread, Toleration, UpstreamProgram,
    Volume, placement::NodeSelector, program::Variable, volume::WireVolume,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WirePodSpec {
    pub(super) node_name: Name,
    pub(super) runtime_class_name: Name,
    containers: Vec<WireContainer>,
    init_containers: Vec<WireContainer>,
    resources: Requirements,
    overhead: ResourceList,
    priority: i32,
    priority_class_name: Name,
    active_deadline_seconds: Option<i64>,
    termination_grace_period_seconds: Option<i64>,
    host_network: bool,
    os: Option<Named>,
    node_selector: Labels,
    affinity: Affinity,
    tolerations: Vec<Toleration>,
    topology_spread_constraints: Vec<Spread>,
    volumes: Vec<WireVolume>,
    scheduler_name: String,
    service_account_name: Option<String>,
    scheduling_gates: Vec<Named>,
    preemption_policy: String,
    restart_policy: String,
    resource_claims: Vec<PodClaim>,
}

impl From<WirePodSpec> for PodSpec {
    fn from(wire: WirePodSpec) -> Self {
        let Affinity { node_affinity, pod_affinity, pod_anti_affinity } = wire.affinity;
        let has_cross_namespace_affinity =
            pod_affinity.crosses_namespaces() || pod_anti_affinity.crosses_namespaces();
        let init = wire.init_containers.into_iter().map(|container| {
            (if container.restart_policy == "Always" { Role::Sidecar } else { Role::Init }, container)
        });
        let main = wire.containers.into_iter().map(|container| (Role::Main, container));

        let mut host_ports = Vec::new();
        // A `resourceFieldRef` may name another container of the pod.
        let mut limits_read: Vec<_> = wire.volumes.iter().flat_map(WireVolume::limits_read).collect();
        let containers = init.chain(main).map(|(role, container)| {
            let WireContainer { name, mut resources, ports, resize_policy, command, args, variables, .. } =
                container;
            if role != Role::Init {
                host_ports.extend(ports.into_iter().filter_map(|port| port.on_host(wire.host_network)));
            }
            // The API server defaults requests to limits in pods, but not in templates or in objects read from
            // files.
            resources.requests.fill_from(&resources.limits);
            let restarts_for = PerResource::from_fn(|resource| {
                resize_policy.iter().any(|policy| {
                    policy.resource_name == resource.name() && policy.restart_policy == "RestartContainer"
                })
            });
            let variables: Vec<Variable> = items(&variables);
            for reference in variables.iter().filter_map(Variable::resource_field_ref) {
                let owner =
                    if reference.container_name.is_empty() { &name } else { &reference.container_name };
                limits_read.extend(reference.limit_read().map(|resource| (owner.clone(), resource)));
            }
            let program = Program::read(&[items(&command), items(&args)].concat(), &variables);
            Container { name, role, resources, restarts_for, program }
        });
        let mut containers: Vec<_> = containers.collect();
        limits_read.sort();
        for container in &mut containers {
            for resource in Resource::ALL {
                container.program.reads_limit[resource] |=
                    limits_read.binary_search(&(container.name.clone(), resource)).is_ok();
            }
        }
        let node_terms = node_affinity.required.map(|required| required.node_selector_terms);
        let requires_windows = |terms: &Vec<NodeTerm>| terms.iter().any(|term| term.lists(Node::OS, WINDOWS));
        let is_for_windows = wire.os.is_some_and(|os| &*os.name == WINDOWS)
            || wire.node_selector.get(Node::OS) == Some(WINDOWS)
            || node_terms.as_ref().is_some_and(requires_windows);
        Self {
            containers,
            resources: wire.resources,
            overhead: wire.overhead,
            priority: wire.priority,
            priority_class: wire.priority_class_name,
            service_account: wire.service_account_name.map(Into::into).unwrap_or_default(),
            runs_to_completion: matches!(&*wire.restart_policy, "Never" | "OnFailure"),
            has_deadline: wire.active_deadline_seconds.is_some(),
            has_cross_namespace_affinity,
            is_for_windows,
            grace_period: wire.termination_grace_period_seconds,
            local_volumes: wire.volumes.iter().filter_map(WireVolume::local_name).collect(),
            has_host_path: wire.volumes.iter().any(|volume| volume.host_path.is_some()),
            placement: Placement {
                node_selector: wire.node_selector,
                node_terms,
                tolerations: wire.tolerations,
                host_ports,
                pod_affinity: pod_affinity.required,
                pod_anti_affinity: pod_anti_affinity.required,
                spreads: wire.topology_spread_constraints.into_iter().filter(Spread::is_hard).collect(),
                scheduler: (!matches!(&*wire.scheduler_name, "" | "default-scheduler"))
                    .then(|| wire.scheduler_name.into()),
                gates: wire.scheduling_gates.into_iter().map(|gate| gate.name).collect(),
                resource_claims: wire.resource_claims.into(),
                never_preempts: wire.preemption_policy == "Never",
            },
            upstream: None,
        }
    }
}

impl WirePodSpec {
    pub(super) fn upstream(&self, pod: &str) -> Option<Box<UpstreamProgram>> {
        // The pod's name identifies only the first container. Otherwise a sidecar in a pod with upstream's standard
        // name would be mistaken for the upstream program.
        let names = std::iter::once(pod).chain(std::iter::repeat(""));
        let component = self.containers.iter().zip(names).find_map(|(container, pod)| {
            let arguments = || [items(&container.command), items(&container.args)].concat();
            Component::recognise(&container.image, pod, arguments)
                .or_else(|| Component::cluster_autoscaler(&container.image, arguments))
        })?;
        let service_account = self.service_account_name.as_deref().unwrap_or("default").into();
        Some(Box::new(UpstreamProgram { component, service_account }))
    }

    pub(super) fn take_volumes(&mut self) -> Box<[Volume]> {
        self.volumes
            .extract_if(.., |volume| volume.local_name().is_none() && volume.limits_read().next().is_none())
            .filter_map(WireVolume::into_volume)
            .collect()
    }
}

/// A list that does not decode counts as empty, so that it cannot make the whole pod unreadable.
fn items<T: DeserializeOwned>(list: &Option<Box<RawValue>>) -> Vec<T> {
    list.as_ref().and_then(|list| serde_json::from_str(list.get()).ok()).unwrap_or_default()
}

const WINDOWS: &str = "windows";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireContainer {
    name: Name,
    image: String,
    command: Option<Box<RawValue>>,
    args: Option<Box<RawValue>>,
    #[serde(rename = "env")]
    variables: Option<Box<RawValue>>,
    restart_policy: String,
    resources: Requirements,
    ports: Vec<Port>,
    resize_policy: Vec<ResizePolicy>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResizePolicy {
    resource_name: String,
    restart_policy: String,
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
        let mut terms =
            self.required.iter().chain(self.preferred.iter().map(|weighted| &weighted.pod_affinity_term));
        terms.any(PodTerm::crosses_namespaces)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WeightedPodTerm {
    pod_affinity_term: PodTerm,
}

#[derive(Deserialize)]
struct Named {
    name: Name,
}
