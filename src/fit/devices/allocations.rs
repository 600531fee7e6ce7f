//! Which devices are taken and by which claims, as pods are placed and removed.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::{
    cluster::Cluster,
    model::{Consumer, DeviceId, Key, Name, Node, NodeTerm, Pod, ResourceClaim},
};

#[derive(Default)]
pub struct Allocations {
    taken: HashSet<DeviceId>,
    by_claim: HashMap<Key, Allocated>,
    /// By node and pod, the devices of the claims that have no key. Identical pods share a `Pod`, and each has an entry
    /// in the list.
    by_pod: HashMap<(Name, *const Pod), Vec<Vec<DeviceId>>>,
}

#[derive(Default)]
pub struct Allocated {
    pub devices: Vec<DeviceId>,
    /// Set if a device belongs to this node.
    pub node: Option<Name>,
    /// A node must match one term of each list.
    pub node_terms: Vec<Arc<[NodeTerm]>>,
    /// The UIDs of the pods that use the claim. Kubernetes frees the devices when the last of them has gone.
    pub users: Vec<Name>,
}

impl Allocated {
    /// `None` if the claim has no devices.
    pub fn of(claim: &ResourceClaim) -> Option<Self> {
        let allocation = claim.allocation.clone()?;
        Some(Self {
            devices: allocation.devices,
            node_terms: allocation.node_terms.into_iter().collect(),
            ..Self::default()
        })
    }

    pub fn reaches(&self, node: &Node) -> bool {
        self.node.as_ref().is_none_or(|name| *name == node.name)
            && self.node_terms.iter().all(|terms| terms.iter().any(|term| term.matches(node)))
    }
}

impl Allocations {
    /// A claim whose pods have all gone or finished is about to be freed, and so takes nothing.
    pub fn of(cluster: &Cluster) -> Self {
        let mut this = Self::default();
        for claim in cluster.resource_claims() {
            let Some(allocated) = Allocated::of(claim) else { continue };
            let is_there = |Consumer { resource, name, uid }: &&Consumer| {
                let pod = cluster.pod(&Key::new(claim.key.namespace.clone(), name.clone()));
                &**resource != "pods" || pod.is_some_and(|pod| pod.uid == *uid && !pod.is_finished())
            };
            let users = match claim.reserved_for.is_empty() {
                true => vec![NO_POD.into()],
                false => claim.reserved_for.iter().filter(is_there).map(|it| it.uid.clone()).collect(),
            };
            if !users.is_empty() {
                this.allocate(claim.key.clone(), Allocated { users, ..allocated });
            }
        }
        this
    }

    pub fn is_taken(&self, device: &DeviceId) -> bool {
        self.taken.contains(device)
    }

    pub fn get(&self, claim: &Key) -> Option<&Allocated> {
        self.by_claim.get(claim)
    }

    pub fn allocate(&mut self, claim: Key, allocated: Allocated) {
        self.taken.extend(allocated.devices.iter().cloned());
        self.by_claim.insert(claim, allocated);
    }

    pub fn add_user(&mut self, claim: &Key, pod: &Pod) {
        self.by_claim.get_mut(claim).into_iter().for_each(|allocated| allocated.users.push(pod.uid.clone()));
    }

    pub fn remove_user(&mut self, claim: &Key, pod: &Pod) {
        let Some(Allocated { users, devices, .. }) = self.by_claim.get_mut(claim) else { return };
        users.iter().position(|user| *user == pod.uid).map(|at| users.swap_remove(at));
        if users.is_empty() {
            devices.iter().for_each(|device| _ = self.taken.remove(device));
            self.by_claim.remove(claim);
        }
    }

    pub fn give_to_pod(&mut self, node: &Name, pod: &Arc<Pod>, devices: Vec<DeviceId>) {
        self.taken.extend(devices.iter().cloned());
        self.by_pod.entry((node.clone(), Arc::as_ptr(pod))).or_default().push(devices);
    }

    /// Undoes the last [`Self::give_to_pod`].
    pub fn take_from_pod(&mut self, node: &Name, pod: &Arc<Pod>) {
        let devices = self.by_pod.get_mut(&(node.clone(), Arc::as_ptr(pod))).and_then(Vec::pop);
        devices.iter().flatten().for_each(|device| _ = self.taken.remove(device));
    }
}

/// The user of a claim that is allocated but reserved for nobody. Nothing frees such a claim.
const NO_POD: &str = "no pod";
