//! The part of a pod that its replicas have in common.

use super::{
    Amounts, Field, Name, PerResource, Placement, Program, Quantity, Requirements, Resource, ResourceList,
    ResourceName, UpstreamProgram,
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
    pub priority_class: Name,
    /// Empty if the spec names none, which means `default`.
    pub service_account: Name,
    /// Whether the `restartPolicy` lets the pod finish, as a Job's pod does.
    pub runs_to_completion: bool,
    /// This field and the next are used only to match ResourceQuota scopes.
    pub has_deadline: bool,
    pub has_cross_namespace_affinity: bool,
    pub is_for_windows: bool,
    /// `terminationGracePeriodSeconds`.
    pub grace_period: Option<i64>,
    /// The names of the volumes that are on the node's disk: `hostPath`, and `emptyDir` unless it is in memory.
    pub local_volumes: Box<[Name]>,
    pub has_host_path: bool,
    /// Set if the pod seems to run one of the programs that plimsoll replaces.
    pub upstream: Option<Box<UpstreamProgram>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub name: Name,
    pub role: Role,
    pub resources: Requirements,
    /// For each resource, whether the `resizePolicy` requires a restart to change it.
    pub restarts_for: PerResource<bool>,
    pub program: Program,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Runs to completion before the next container starts.
    Init,
    /// An init container that keeps running.
    Sidecar,
    Main,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qos {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl Container {
    pub fn is_main(&self) -> bool {
        self.role == Role::Main
    }

    /// A request or a limit, in millicores or bytes. A value of 0 counts as not set.
    pub fn amount(&self, field: Field, resource: Resource) -> Option<i64> {
        self.resources[field].amount(resource).filter(|amount| *amount > 0)
    }

    pub fn has_a_limit(&self) -> bool {
        Resource::ALL.into_iter().any(|resource| self.limit(resource).is_some())
    }

    /// In millicores or bytes. A limit that is written as 0 is no limit.
    pub fn limit(&self, resource: Resource) -> Option<i64> {
        self.amount(Field::Limit, resource)
    }
}

impl PodSpec {
    /// The containers that run for the pod's whole life.
    pub fn running(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|container| container.role != Role::Init)
    }

    pub fn container(&self, name: &str) -> Option<&Container> {
        self.containers.iter().find(|container| *container.name == *name)
    }

    /// Whether the pod is Guaranteed by its containers' own values, so that no request can move
    /// without its limit.
    pub fn is_guaranteed_by_containers(&self) -> bool {
        !self.has_pod_level_resources() && self.qos() == Qos::Guaranteed
    }

    /// The highest sum of a request or limit over the containers that run at the same time, init containers
    /// included. `None` if no container sets the value.
    pub fn containers_total(&self, field: Field, name: impl Into<ResourceName>) -> Option<Quantity> {
        let name = name.into();
        let (mut running, mut peak) = (Quantity::ZERO, None);
        for container in &self.containers {
            let Some(value) = container.resources[field].get(name.clone()) else { continue };
            peak = peak.max(Some(running + value));
            if container.role != Role::Init {
                running = running + value;
            }
        }
        peak
    }

    /// The pod-level value, or else the containers' total. Overhead is not included.
    pub fn total(&self, field: Field, name: impl Into<ResourceName> + Clone) -> Option<Quantity> {
        self.resources[field].get(name.clone()).or_else(|| self.containers_total(field, name))
    }

    /// Whether resizing to `next` would restart a container.
    pub fn restarts_to_become(&self, next: &Self) -> bool {
        self.containers.iter().zip(&next.containers).any(|(from, to)| {
            let differs = |resource| {
                Field::ALL
                    .iter()
                    .any(|field| from.resources[*field].get(resource) != to.resources[*field].get(resource))
            };
            Resource::ALL.into_iter().any(|resource| from.restarts_for[resource] && differs(resource))
        })
    }

    pub fn has_pod_level_resources(&self) -> bool {
        self.resources != Requirements::default()
    }

    pub fn qos(&self) -> Qos {
        let of_containers = self.containers.iter().map(|container| &container.resources);
        let counted: Vec<_> =
            if self.has_pod_level_resources() { vec![&self.resources] } else { of_containers.collect() };
        let pairs = || {
            counted.iter().flat_map(|resources| {
                Resource::ALL.map(|resource| {
                    Field::ALL
                        .map(|field| resources[field].get(resource).filter(|quantity| quantity.is_positive()))
                })
            })
        };
        if pairs().all(|pair| pair == [None, None]) {
            Qos::BestEffort
        } else if pairs().all(|[request, limit]| limit.is_some() && request == limit) {
            Qos::Guaranteed
        } else {
            Qos::Burstable
        }
    }

    /// Fills in pod-level requests as the API server does for a pod that has pod-level limits.
    pub(super) fn with_pod_level_defaults(mut self) -> Self {
        for resource in
            Resource::ALL.into_iter().filter(|_| !self.resources.limits.is_empty()).collect::<Vec<_>>()
        {
            let request = self.total(Field::Request, resource).or(self.resources.limits.get(resource));
            self.resources.requests.set(resource, request);
        }
        self
    }

    /// The resources that the scheduler counts against a node for this pod, including 1 of the resource `pods`.
    pub fn demand(&self) -> Amounts {
        let lists = self.containers.iter().map(|container| &container.resources.requests);
        let lists = lists.chain([&self.resources.requests, &self.overhead]);
        let mut demand = Amounts::default();
        for (name, _) in lists.flat_map(ResourceList::iter) {
            if !demand.lists(name) {
                let request = self.total(Field::Request, name.clone()).unwrap_or_default();
                demand.add_amount(
                    name,
                    name.amount(request + self.overhead.get(name.clone()).unwrap_or_default()),
                );
            }
        }
        demand.add_amount(&ResourceName::Pods, 1);
        demand
    }
}
