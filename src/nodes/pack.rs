//! First-fit packing of pods onto copies of one template.

use crate::{
    fit::{Guest, Host},
    model::Resource,
};

pub struct Packing {
    hosts: Vec<Host>,
    /// For each pod, in the order given, whether it got a place.
    pub placed: Vec<bool>,
}

impl Packing {
    pub fn new<'a>(template: &Host, guests: impl Iterator<Item = &'a Guest>, most_nodes: u32) -> Self {
        let mut hosts: Vec<Host> = Vec::new();
        let placed = guests.map(|guest| {
            if !template.fits(guest) {
                return false;
            }
            let at = hosts.iter().position(|host| host.fits(guest)).unwrap_or(hosts.len());
            if at == hosts.len() && hosts.len() < most_nodes as usize {
                hosts.push(template.clone());
            }
            hosts.get_mut(at).map(|host| host.add(guest)).is_some()
        });
        Self { placed: placed.collect(), hosts }
    }

    pub fn nodes(&self) -> u32 {
        self.hosts.len() as u32
    }

    pub fn pods(&self) -> usize {
        self.placed.iter().filter(|placed| **placed).count()
    }

    /// The unused share of CPU plus that of memory, in millionths.
    pub fn waste(&self) -> i128 {
        let unused_share = |resource: Resource| {
            let total =
                |amount: &dyn Fn(&Host) -> i64| self.hosts.iter().map(|host| i128::from(amount(host))).sum();
            let bought: i128 = total(&|host| host.node.allocatable.get(&resource.into()));
            let used: i128 = total(&|host| host.taken().get(&resource.into()));
            (bought - used) * 1_000_000 / bought.max(1)
        };
        Resource::ALL.into_iter().map(unused_share).sum()
    }
}
