//! PodDisruptionBudgets, with the disruptions that their status does not show yet.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::{Blocked, Call, Request, budget::will_restart};
use crate::{
    cluster::Cluster,
    model::{Name, Pdb, Pod},
};

pub struct Pdbs<'a> {
    cluster: &'a Cluster,
    /// A namespace is indexed when one of its pods is first asked about.
    namespaces: BTreeMap<Name, Index<'a>>,
}

/// Finds a pod's PodDisruptionBudgets without trying every selector in the namespace.
#[derive(Default)]
struct Index<'a> {
    entries: Vec<Entry<'a>>,
    /// Each entry is listed under one label that its selector requires, if there is such a label.
    by_label: HashMap<&'a Name, HashMap<&'a Name, Vec<usize>>>,
    without_label: Vec<usize>,
}

struct Entry<'a> {
    pdb: &'a Pdb,
    /// How many of the selected pods are Ready.
    healthy: i32,
    /// How many of the Ready pods a resize is about to restart.
    restarting: i32,
    /// How many Ready pods have been disrupted in this pass.
    spent: i32,
}

impl<'a> Pdbs<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, namespaces: BTreeMap::new() }
    }

    /// `is_recovering` says that the workload has pods on their way back.
    pub fn check(&mut self, Request { pod, call, .. }: Request, is_recovering: bool) -> Result<(), Blocked> {
        let index = self.index_for(pod);
        match index.selecting(pod)[..] {
            [] => Ok(()),
            [at] => {
                let Entry { pdb, healthy, restarting, spent } = index.entries[at];
                let no_longer_healthy = pdb.status.current_healthy.saturating_sub(healthy).max(0);
                let not_in_status =
                    no_longer_healthy.saturating_add(spent + if will_restart(pod) { 0 } else { restarting });
                let is_temporary = not_in_status > 0 || (is_recovering && pod.ready);
                let blocked =
                    || Blocked::Pdb { name: pdb.key.name.clone(), status: pdb.status, is_temporary };
                let is_allowed = match call {
                    Call::Surge => pdb.allows_surge(not_in_status),
                    _ => pdb.allows(pod, not_in_status),
                };
                is_allowed.then_some(()).ok_or_else(blocked)
            }
            ref several => Err(Blocked::SeveralPdbs(
                several.iter().map(|at| index.entries[*at].pdb.key.name.clone()).collect(),
            )),
        }
    }

    pub fn covers(&mut self, pod: &Pod) -> bool {
        !self.index_for(pod).selecting(pod).is_empty()
    }

    pub fn spend(&mut self, pod: &Pod) {
        let index = self.index_for(pod);
        for at in index.selecting(pod).into_iter().filter(|_| pod.ready) {
            index.entries[at].spent += 1;
            index.entries[at].restarting -= i32::from(will_restart(pod));
        }
    }

    fn index_for(&mut self, pod: &Pod) -> &mut Index<'a> {
        let namespace = pod.key.namespace.clone();
        self.namespaces.entry(namespace).or_insert_with_key(|namespace| Index::of(self.cluster, namespace))
    }
}

impl<'a> Index<'a> {
    fn of(cluster: &'a Cluster, namespace: &Name) -> Self {
        let mut index = Self::default();
        for (at, pdb) in cluster.pdbs_in(namespace).enumerate() {
            index.entries.push(Entry { pdb, healthy: 0, restarting: 0, spent: 0 });
            let entries_listed_under = |(key, values): &(&Name, &[Name])| -> usize {
                values.iter().filter_map(|value| index.by_label.get(key)?.get(value)).map(Vec::len).sum()
            };
            match pdb
                .selector
                .iter()
                .flat_map(|selector| selector.required_labels())
                .min_by_key(entries_listed_under)
            {
                Some((key, values)) => {
                    let by_value = index.by_label.entry(key).or_default();
                    values.iter().for_each(|value| by_value.entry(value).or_default().push(at));
                }
                None => index.without_label.push(at),
            }
        }
        if !index.entries.is_empty() {
            for pod in cluster.pods_in(namespace).filter(|pod| pod.ready && pod.is_live()) {
                for at in index.selecting(pod) {
                    index.entries[at].healthy += 1;
                    index.entries[at].restarting += i32::from(will_restart(pod));
                }
            }
        }
        index
    }

    /// The positions in `entries` of the budgets that select a pod, in the order of the budgets' names.
    fn selecting(&self, pod: &Pod) -> Vec<usize> {
        let labelled =
            pod.labels.iter().filter_map(|(key, value)| self.by_label.get(key)?.get(value)).flatten();
        let mut found: Vec<_> = labelled
            .chain(&self.without_label)
            .copied()
            .filter(|at| self.entries[*at].pdb.selects(pod))
            .collect();
        found.sort_unstable();
        found.dedup();
        found
    }
}
