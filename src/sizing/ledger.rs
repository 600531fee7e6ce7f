//! Keeps an [`EntryCharges`] for each entry of each quota, and brings it up to date one workload at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Sizer,
    quota::QuotaEntry,
    share::{EntryCharges, ThreeSizes, WorkloadCharges},
};
use crate::{
    cluster::{Cluster, QuotaChange},
    model::{Name, Owner, PodSpec, ResourceName},
};

/// The cached quota charges of each namespace. The webhook keeps them between admissions. They are valid only while
/// the settings stay the same.
#[derive(Default)]
pub struct Ledgers {
    by_namespace: BTreeMap<Name, Ledger>,
    /// How far [`Cluster::quota_changes`] has been read.
    changes_seen: u64,
}

struct Ledger {
    /// Keyed by the quota's name and the entry's name.
    entries: BTreeMap<(Name, ResourceName), EntryCharges>,
    /// The workloads whose charges must be recomputed before the next use.
    outdated: BTreeSet<Owner>,
}

impl Ledgers {
    /// Marks the charges that have changed since the last call. `cluster` must be no older than at that call.
    pub(super) fn catch_up(&mut self, cluster: &Cluster) {
        let journal = cluster.quota_changes();
        let seen = std::mem::replace(&mut self.changes_seen, journal.count());
        if self.by_namespace.is_empty() || journal.has_dropped_since(seen) {
            return self.by_namespace.clear();
        }
        for change in journal.since(seen) {
            match change {
                QuotaChange::Namespace(namespace) => drop(self.by_namespace.remove(namespace)),
                QuotaChange::Holder(holder) => match self.by_namespace.get_mut(&holder.key.namespace) {
                    Some(ledger) if ledger.outdated.len() < MAX_OUTDATED_WORKLOADS => {
                        ledger.outdated.insert(holder.clone());
                    }
                    _ => drop(self.by_namespace.remove(&holder.key.namespace)),
                },
            }
        }
    }

    pub(super) fn entry_charges(&mut self, sizer: &Sizer, quota_entry: &QuotaEntry) -> &mut EntryCharges {
        let (cluster, namespace) = (sizer.cluster, &quota_entry.quota.key.namespace);
        let ledger = self.by_namespace.entry(namespace.clone()).or_insert_with(|| {
            let of_pods = cluster.pods_in(namespace).map(|pod| cluster.quota_holder(pod));
            let workloads = cluster.workloads_in(namespace).map(|workload| workload.id.clone());
            Ledger { entries: BTreeMap::new(), outdated: of_pods.chain(workloads).collect() }
        });
        while let Some(holder) = ledger.outdated.pop_first() {
            let pods = WorkloadPods::of(sizer, &holder);
            for quota_entry in cluster.quotas_in(namespace).flat_map(|quota| QuotaEntry::all(quota)) {
                ledger.entry_charges(&quota_entry).replace(&holder, pods.charges(&quota_entry));
            }
        }
        ledger.entry_charges(quota_entry)
    }
}

impl Ledger {
    fn entry_charges(&mut self, quota_entry: &QuotaEntry) -> &mut EntryCharges {
        self.entries.entry((quota_entry.quota.key.name.clone(), quota_entry.entry.clone())).or_default()
    }
}

/// One workload's existing pods, and the number and sizes of the pods that it may create.
#[derive(Default)]
struct WorkloadPods {
    live: SpecCounts,
    terminating: SpecCounts,
    /// The desired replicas plus the surge of a rollout.
    replicas_with_surge: usize,
    /// How many more replicas an HPA may add.
    hpa_headroom: usize,
    /// The sizes of the template, and of one live pod, which also shows the containers that admission injects.
    pod_sizes: Vec<ThreeSizes>,
}

impl WorkloadPods {
    fn of(sizer: &Sizer, holder: &Owner) -> Self {
        let (cluster, mut pods) = (sizer.cluster, Self::default());
        let hpa_maximum = cluster.hpa_maximum(holder);
        for pod in cluster.pods_held_by(holder) {
            // A surge's old pod will go too, so it takes nothing from the shares.
            if pod.is_terminating() || pod.released_from().is_some() {
                pods.terminating.add(&pod.spec);
                continue;
            }
            if pods.live.0.is_empty() && (hpa_maximum.is_some() || cluster.vpa_for(pod).is_some()) {
                pods.pod_sizes.push(sizer.three_sizes(pod));
            }
            pods.live.add(&pod.spec);
        }
        let mut replicas = pods.live.count();
        if let Some(workload) = cluster.workload(holder) {
            if cluster.replicating_controller(&workload.template) != Some(holder) {
                return pods;
            }
            replicas = workload.replicas as usize;
            pods.replicas_with_surge = replicas + workload.surge as usize;
            pods.pod_sizes.push(sizer.three_sizes(&workload.template));
        }
        pods.hpa_headroom = hpa_maximum.map_or(0, |most| (most as usize).saturating_sub(replicas));
        pods
    }

    fn charges(&self, quota_entry: &QuotaEntry) -> WorkloadCharges {
        WorkloadCharges {
            live: self.live.charges(quota_entry).collect(),
            terminating: self
                .terminating
                .charges(quota_entry)
                .map(|(charge, count)| charge * count as i128)
                .sum(),
            uncreated: self.replicas_with_surge.saturating_sub(self.live.count()),
            hpa_headroom: self.hpa_headroom,
            sizes: self
                .pod_sizes
                .iter()
                .map(|sizes| sizes.charges(quota_entry))
                .reduce(|a, b| a.max(b))
                .unwrap_or_default(),
        }
    }
}

/// Pod specs, each with its number of pods. Replicas share one spec, so the list stays short.
#[derive(Default)]
struct SpecCounts(Vec<(Arc<PodSpec>, usize)>);

impl SpecCounts {
    fn add(&mut self, spec: &Arc<PodSpec>) {
        match self.0.iter_mut().rev().take(4).find(|(known, _)| Arc::ptr_eq(known, spec)) {
            Some((_, count)) => *count += 1,
            None => self.0.push((spec.clone(), 1)),
        }
    }

    fn count(&self) -> usize {
        self.0.iter().map(|(_, count)| count).sum()
    }

    fn charges(&self, quota_entry: &QuotaEntry) -> impl Iterator<Item = (i128, usize)> {
        self.0.iter().map(|(spec, count)| (quota_entry.charge(spec), *count))
    }
}

/// With more outdated workloads than this, rebuilding the namespace's ledger is as cheap as updating it.
const MAX_OUTDATED_WORKLOADS: usize = 5000;
