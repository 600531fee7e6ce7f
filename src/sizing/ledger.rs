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

/// The webhook keeps these from one admission to the next. They are good for one set of settings.
#[derive(Default)]
pub struct Ledgers {
    by_namespace: BTreeMap<Name, Ledger>,
    news_seen: u64,
}

struct Ledger {
    /// By the name of the quota, and its entry.
    accounts: BTreeMap<(Name, ResourceName), EntryCharges>,
    outdated: BTreeSet<Owner>,
}

impl Ledgers {
    /// `cluster` must be no older than at the last call.
    pub(super) fn catch_up(&mut self, cluster: &Cluster) {
        let journal = cluster.quota_changes();
        let seen = std::mem::replace(&mut self.news_seen, journal.count());
        if self.by_namespace.is_empty() || journal.has_dropped_since(seen) {
            return self.by_namespace.clear();
        }
        for news in journal.since(seen) {
            match news {
                QuotaChange::Namespace(namespace) => drop(self.by_namespace.remove(namespace)),
                QuotaChange::Holder(holder) => match self.by_namespace.get_mut(&holder.key.namespace) {
                    Some(ledger) if ledger.outdated.len() < MOST_OUTDATED => {
                        ledger.outdated.insert(holder.clone());
                    }
                    _ => drop(self.by_namespace.remove(&holder.key.namespace)),
                },
            }
        }
    }

    pub(super) fn account(&mut self, sizer: &Sizer, quota_entry: &QuotaEntry) -> &mut EntryCharges {
        let (cluster, namespace) = (sizer.cluster, &quota_entry.quota.key.namespace);
        let ledger = self.by_namespace.entry(namespace.clone()).or_insert_with(|| {
            let of_pods = cluster.pods_in(namespace).map(|pod| cluster.quota_holder(pod));
            let workloads = cluster.workloads_in(namespace).map(|workload| workload.id.clone());
            Ledger { accounts: BTreeMap::new(), outdated: of_pods.chain(workloads).collect() }
        });
        while let Some(holder) = ledger.outdated.pop_first() {
            let holdings = WorkloadPods::of(sizer, &holder);
            for quota_entry in cluster.quotas_in(namespace).flat_map(|quota| QuotaEntry::all(quota)) {
                ledger.account(&quota_entry).replace(&holder, holdings.claim(&quota_entry));
            }
        }
        ledger.account(quota_entry)
    }
}

impl Ledger {
    fn account(&mut self, quota_entry: &QuotaEntry) -> &mut EntryCharges {
        self.accounts.entry((quota_entry.quota.key.name.clone(), quota_entry.entry.clone())).or_default()
    }
}

/// What one workload has and wants.
#[derive(Default)]
struct WorkloadPods {
    live: Specs,
    terminating: Specs,
    /// Replicas plus surge.
    places: usize,
    /// The further replicas that an HPA may add.
    spare: usize,
    /// The template's, and a live pod's for what admission injects.
    shapes: Vec<ThreeSizes>,
}

impl WorkloadPods {
    fn of(sizer: &Sizer, holder: &Owner) -> Self {
        let (cluster, mut holdings) = (sizer.cluster, Self::default());
        let hpa_maximum = cluster.hpa_maximum(holder);
        for pod in cluster.pods_held_by(holder) {
            if pod.is_terminating() {
                holdings.terminating.add(&pod.spec);
                continue;
            }
            if holdings.live.0.is_empty() && (hpa_maximum.is_some() || cluster.vpa_for(pod).is_some()) {
                holdings.shapes.push(sizer.shape(pod));
            }
            holdings.live.add(&pod.spec);
        }
        let mut replicas = holdings.live.count();
        if let Some(workload) = cluster.workload(holder) {
            if cluster.replicating_controller(&workload.template) != Some(holder) {
                return holdings;
            }
            replicas = workload.replicas as usize;
            holdings.places = replicas + workload.surge as usize;
            holdings.shapes.push(sizer.shape(&workload.template));
        }
        holdings.spare = hpa_maximum.map_or(0, |most| (most as usize).saturating_sub(replicas));
        holdings
    }

    fn claim(&self, quota_entry: &QuotaEntry) -> WorkloadCharges {
        WorkloadCharges {
            live: self.live.charges(quota_entry).collect(),
            terminating: self
                .terminating
                .charges(quota_entry)
                .map(|(charge, count)| charge * count as i128)
                .sum(),
            vacant: self.places.saturating_sub(self.live.count()),
            spare: self.spare,
            sizes: self
                .shapes
                .iter()
                .map(|shape| shape.charges(quota_entry))
                .reduce(|a, b| a.max(b))
                .unwrap_or_default(),
        }
    }
}

/// Specs with their counts. Replicas share theirs, so the list stays short.
#[derive(Default)]
struct Specs(Vec<(Arc<PodSpec>, usize)>);

impl Specs {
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

/// With more, reading the namespace afresh costs no more.
const MOST_OUTDATED: usize = 5000;
