//! The filter for dynamic resource allocation: whether a pod's ResourceClaims can be met on a node.
//!
//! `needs` finds a pod's claims, `matching` the devices that each request could use, and `search` a choice among those.
//! `allocations` records which devices are taken.

mod allocations;
mod matching;
mod needs;
mod problem;
mod search;
mod selector;
#[cfg(test)]
mod tests;

use std::{
    cell::{OnceCell, RefCell},
    rc::Rc,
    sync::Arc,
};

use foldhash::HashMap;

use self::{
    allocations::{Allocated, Allocations},
    matching::{Match, Matcher},
    search::{Request, Rules},
};
pub use self::{
    needs::{ClaimNeed, DeviceNeeds},
    problem::DeviceProblem,
};
use super::{Host, IncomingPod, Obstacle, exclusions};
use crate::{
    cluster::Cluster,
    model::{Device, DeviceClaim, DeviceId, ExactRequest, Name, ResourceSlice},
};

/// The devices of a layout. It does no work until a pod has a claim.
pub struct Devices<'a> {
    cluster: &'a Cluster,
    matcher: Matcher<'a>,
    allocations: OnceCell<Allocations>,
    failures: RefCell<HashMap<Arc<DeviceClaim>, Rc<[SelectorFailure]>>>,
}

/// A device that a node can reach.
struct Candidate<'a> {
    id: DeviceId,
    device: &'a Arc<Device>,
    /// `None` for a device that a new node is expected to get.
    slice: Option<&'a ResourceSlice>,
    is_taken: bool,
}

/// A device on which one of a claim's selectors ends in an error.
struct SelectorFailure {
    /// Empty if several nodes share the device.
    node: Name,
    device: DeviceId,
    problem: DeviceProblem,
}

impl<'a> Devices<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            matcher: Matcher::new(cluster),
            allocations: OnceCell::new(),
            failures: RefCell::default(),
        }
    }

    /// The obstacles that rule out every node.
    pub fn blockers(&self, incoming: &IncomingPod) -> Vec<Obstacle> {
        let of_claim = |need: &ClaimNeed| {
            let mut alternatives = need.devices.requests.iter().flat_map(|request| request.alternatives());
            let problem = alternatives.find_map(|it| self.problem_of_request(it));
            Some(
                problem
                    .or_else(|| unpredictable(&need.devices))
                    .or_else(|| self.selector_failure(incoming, &need.devices))?
                    .of(&need.name),
            )
        };
        let of_claims = self.unallocated(incoming).filter_map(of_claim);
        incoming.device_needs.blockers.iter().cloned().chain(of_claims).collect()
    }

    pub fn obstacle(&self, incoming: &IncomingPod, host: &Host) -> Option<Obstacle> {
        let is_elsewhere = |need: &&ClaimNeed| self.allocated(need).is_some_and(|it| !it.reaches(&host.node));
        match incoming.device_needs.claims.iter().find(is_elsewhere) {
            Some(need) => Some(DeviceProblem::AllocatedElsewhere.of(&need.name)),
            None => self.choose(&Vec::from_iter(self.unallocated(incoming)), host).err(),
        }
    }

    /// Gives the pod its devices, as the scheduler would on this host.
    pub fn allocate(&mut self, incoming: &IncomingPod, host: &Host) {
        let (DeviceNeeds { claims, is_running, .. }, cluster) = (&incoming.device_needs, self.cluster);
        if claims.is_empty() {
            return;
        }
        let needs = Vec::from_iter(self.unallocated(incoming));
        let chosen: Vec<_> = match is_running {
            true => {
                let own = |need: &&ClaimNeed| Allocated::of(cluster.resource_claim(need.key.as_ref()?)?);
                needs.iter().map(|need| own(need).unwrap_or_default()).collect()
            }
            false => self.choose(&needs, host).unwrap_or_default(),
        };
        let (allocations, mut of_pod) = (self.allocations_mut(), Vec::new());
        for (need, mut allocated) in needs.into_iter().zip(chosen) {
            match &need.key {
                Some(key) => allocations.allocate(key.clone(), allocated),
                None => of_pod.append(&mut allocated.devices),
            }
        }
        claims.iter().flat_map(|need| &need.key).for_each(|key| allocations.add_user(key, &incoming.pod));
        allocations.give_to_pod(&host.node.name, &incoming.pod, of_pod);
    }

    /// Frees the devices that no other pod shares.
    pub fn release(&mut self, incoming: &IncomingPod, host: &Host) {
        let claims = &incoming.device_needs.claims;
        if !claims.is_empty() {
            let allocations = self.allocations_mut();
            claims
                .iter()
                .flat_map(|need| &need.key)
                .for_each(|key| allocations.remove_user(key, &incoming.pod));
            allocations.take_from_pod(&host.node.name, &incoming.pod);
        }
    }

    /// Sets aside those of a new node's devices that a DaemonSet's pod will take.
    pub fn set_aside(&self, daemon: &IncomingPod, host: &mut Host) {
        let chosen = self.choose(&Vec::from_iter(self.unallocated(daemon)), host).unwrap_or_default();
        let devices = chosen.into_iter().flat_map(|allocated| allocated.devices);
        host.devices_set_aside
            .extend(devices.filter(|id| id.pool == host.node.name).map(|id| (id.driver, id.device)));
    }

    /// How many of the devices that the host can reach are free, whatever their kind.
    pub fn free_on(&self, host: &Host) -> i64 {
        self.candidates(host).iter().filter(|candidate| !candidate.is_taken).count() as i64
    }

    fn allocations(&self) -> &Allocations {
        self.allocations.get_or_init(|| Allocations::of(self.cluster))
    }

    fn allocations_mut(&mut self) -> &mut Allocations {
        self.allocations();
        self.allocations.get_mut().expect("the line above has set it")
    }

    fn allocated(&self, need: &ClaimNeed) -> Option<&Allocated> {
        need.key.as_ref().and_then(|key| self.allocations().get(key))
    }

    fn unallocated<'p>(&self, incoming: &'p IncomingPod) -> impl Iterator<Item = &'p ClaimNeed> {
        incoming.device_needs.claims.iter().filter(|need| self.allocated(need).is_none())
    }

    fn problem_of_request(&self, request: &ExactRequest) -> Option<DeviceProblem> {
        let unjudged = |field: &str| Some(DeviceProblem::Unjudged(format!("a request sets {field}").into()));
        match &*request.allocation_mode {
            _ if self.cluster.device_class(&request.device_class_name).is_none() => {
                Some(DeviceProblem::Missing("DeviceClass", request.device_class_name.clone()))
            }
            _ if request.asks_for_capacity => unjudged("capacity"),
            "" | "ExactCount" | "All" => None,
            mode => unjudged(&format!("allocationMode {mode}")),
        }
    }

    /// If a selector fails on any device that the scheduler tries, the scheduler places the pod nowhere.
    fn selector_failure(&self, incoming: &IncomingPod, claim: &Arc<DeviceClaim>) -> Option<DeviceProblem> {
        let find_all = || {
            let devices = self
                .cluster
                .resource_slices()
                .flat_map(|slice| slice.devices.iter().map(move |it| (slice, it)));
            let failures = devices.filter_map(|(slice, device)| {
                let mut alternatives = claim.requests.iter().flat_map(|request| request.alternatives());
                let problem =
                    alternatives.find_map(|it| self.matcher.check(it, &slice.pool.0, device).err())?;
                Some(SelectorFailure { node: slice.node.clone(), device: id_of(slice, device), problem })
            });
            failures.collect()
        };
        let failures = self.failures.borrow_mut().entry(claim.clone()).or_insert_with(find_all).clone();
        let is_tried = |SelectorFailure { node, device, .. }: &&SelectorFailure| {
            let is_allowed = |node: &_| exclusions(&incoming.pod.spec.placement, node).next().is_none();
            !self.allocations().is_taken(device)
                && (node.is_empty() || self.cluster.node(node).is_some_and(|it| is_allowed(it)))
        };
        failures.iter().find(is_tried).map(|failure| failure.problem.clone())
    }

    /// A driver's expected devices stand in until the driver has published a complete pool for the node.
    fn candidates<'h>(&'h self, host: &'h Host) -> Vec<Candidate<'h>> {
        let (cluster, node) = (self.cluster, &host.node);
        let has_published = |driver: &Name| {
            cluster
                .slices_of(&node.name)
                .any(|slice| slice.pool.0 == *driver && cluster.is_pool_complete(slice))
        };
        let expected = Vec::from_iter(
            host.expected_devices.iter().flat_map(|it| &it.0).filter(|(driver, _)| !has_published(driver)),
        );
        let own = cluster
            .slices_of(&node.name)
            .filter(|slice| expected.iter().all(|(driver, _)| **driver != slice.pool.0));
        let shared = cluster.shared_slices().filter(|slice| {
            slice.node_terms.as_ref().is_none_or(|terms| terms.iter().any(|term| term.matches(node)))
        });
        let published = own.chain(shared).flat_map(|slice| {
            slice.devices.iter().map(move |device| (id_of(slice, device), device, Some(&**slice)))
        });
        let expected = expected.iter().flat_map(|(driver, devices)| {
            let id = |device: &Device| DeviceId {
                driver: (*driver).clone(),
                pool: node.name.clone(),
                device: device.name.clone(),
            };
            devices.iter().map(move |device| (id(device), device, None))
        });
        let candidate = |(id, device, slice): (DeviceId, _, Option<_>)| {
            let is_set_aside = slice.is_none()
                && host
                    .devices_set_aside
                    .iter()
                    .any(|(driver, name)| *driver == id.driver && *name == id.device);
            Candidate { is_taken: is_set_aside || self.allocations().is_taken(&id), id, device, slice }
        };
        published.chain(expected).map(candidate).collect()
    }

    /// Returns the devices for each claim.
    fn choose(&self, needs: &[&ClaimNeed], host: &Host) -> Result<Vec<Allocated>, Obstacle> {
        let Some(first) = needs.first() else { return Ok(Vec::new()) };
        let (devices, mut requests, mut doubt) = (self.candidates(host), Vec::new(), None);
        for (claim, ClaimNeed { name, devices: spec, .. }) in needs.iter().enumerate() {
            for request in &spec.requests {
                let (mut alternatives, mut shortage) = (Vec::new(), None);
                for alternative in request.alternatives() {
                    let Matching { usable, selector, doubt: cause } =
                        self.matching(alternative, &devices).map_err(|it| it.of(name))?;
                    doubt = doubt.or(cause.map(|cause| DeviceProblem::Unjudged(cause).of(name)));
                    let (wanted, class) =
                        (alternative.count().unwrap_or(1), alternative.device_class_name.clone());
                    match usable.len() {
                        matching if matching < wanted => {
                            _ = shortage.get_or_insert(DeviceProblem::TooFew {
                                request: request.name.clone(),
                                class,
                                wanted,
                                matching,
                                selector,
                            })
                        }
                        _ => alternatives.push((alternative, usable)),
                    }
                }
                if alternatives.is_empty() {
                    let unknown =
                        || DeviceProblem::Unjudged("a request has neither exactly nor firstAvailable".into());
                    return Err(doubt.unwrap_or_else(|| shortage.unwrap_or_else(unknown).of(name)));
                }
                requests.push(Request { claim, spec, request, alternatives });
            }
        }
        let search = |heeds_other_claims, heeds_constraints| {
            search::choose(&requests, &devices, Rules { heeds_other_claims, heeds_constraints }).map_err(
                |_| {
                    DeviceProblem::Unjudged("its requests can be met in too many ways to try".into())
                        .of(&first.name)
                },
            )
        };
        let Some(choices) = search(true, true)? else {
            let constrained = needs.iter().find_map(|need| {
                Some(
                    DeviceProblem::Constraint(need.devices.constraints.first()?.attribute().into())
                        .of(&need.name),
                )
            });
            return Err(match (doubt, constrained) {
                (Some(doubt), _) => doubt,
                _ if !matches!(search(false, true), Ok(None)) => DeviceProblem::InUse.of(&first.name),
                (_, Some(constraint)) if !matches!(search(false, false), Ok(None)) => constraint,
                _ => DeviceProblem::TooMany.of(&first.name),
            });
        };
        let mut allocated = Vec::from_iter(needs.iter().map(|_| Allocated::default()));
        for choice in choices {
            let (Candidate { id, slice, .. }, it) = (&devices[choice.device], &mut allocated[choice.claim]);
            it.devices.extend((!choice.alternative.admin_access).then(|| id.clone()));
            match slice.filter(|slice| slice.node.is_empty()) {
                Some(shared) => it.node_terms.extend(shared.node_terms.clone()),
                None => it.node = Some(host.node.name.clone()),
            }
        }
        Ok(allocated)
    }

    fn matching(&self, request: &ExactRequest, devices: &[Candidate]) -> Result<Matching, DeviceProblem> {
        let (mut it, wants_all) = (Matching::default(), request.count().is_none());
        for (at, Candidate { id, device, slice, is_taken }) in devices.iter().enumerate() {
            let is_complete = slice.is_none_or(|slice| self.cluster.is_pool_complete(slice));
            let incomplete =
                || Name::from(format!("the driver {} is still publishing its pool {}", id.driver, id.pool));
            let outcome = match self.matcher.check(request, &id.driver, device) {
                _ if wants_all && !is_complete => return Err(DeviceProblem::Unjudged(incomplete())),
                // The scheduler does not try a selector on a device that is taken.
                Err(_) if *is_taken && !wants_all && !request.admin_access => continue,
                outcome => outcome?,
            };
            let doubt = match (outcome, &device.unjudged_field) {
                (Match::NotSelected(selector), _) => {
                    it.selector.get_or_insert_with(|| selector.clone());
                    continue;
                }
                (Match::Tainted, _) if wants_all => {
                    format!("its request for all devices includes the tainted device {}", id.device).into()
                }
                (Match::OtherClass | Match::Tainted, _) => continue,
                (Match::Yes, Some(field)) => format!("a device of {} has {field}", id.driver).into(),
                // From Kubernetes 1.35 the scheduler uses no device of such a pool.
                (Match::Yes, None) if !is_complete => incomplete(),
                (Match::Yes, None) => {
                    it.usable.push(at);
                    continue;
                }
            };
            if wants_all {
                return Err(DeviceProblem::Unjudged(doubt));
            }
            it.doubt.get_or_insert(doubt);
        }
        Ok(it)
    }
}

#[derive(Default)]
struct Matching {
    /// Indexes into the candidates, whether taken or free.
    usable: Vec<usize>,
    /// One of the request's selectors that has ruled out a device of the class.
    selector: Option<Name>,
    /// Why the scheduler might also use a device that is not in `usable`.
    doubt: Option<Name>,
}

/// Two uses of `allocationMode: All` have no outcome that could be relied on.
fn unpredictable(claim: &DeviceClaim) -> Option<DeviceProblem> {
    let all = claim
        .requests
        .iter()
        .flat_map(|request| request.alternatives().iter().enumerate().map(move |it| (request, it)));
    let cause = all.filter(|(_, (_, alternative))| alternative.count().is_none()).find_map(
        |(request, (at, alternative))| {
            if at > 0 {
                // After the first device, the scheduler of Kubernetes 1.34 goes on with the first alternative.
                Some("a later entry of firstAvailable asks for all devices")
            } else {
                // If such a constraint fails on one node, the scheduler places the pod on no node.
                let is_constrained = claim.constraints.iter().any(|it| it.applies_to(request, alternative));
                is_constrained.then_some("a constraint applies to a request for all devices")
            }
        },
    );
    cause.map(|cause| DeviceProblem::Unjudged(cause.into()))
}

fn id_of(slice: &ResourceSlice, device: &Device) -> DeviceId {
    DeviceId { driver: slice.pool.0.clone(), pool: slice.pool.1.clone(), device: device.name.clone() }
}
