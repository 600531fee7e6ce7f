//! Whether the quotas would admit a change, after the others that have been promised.

use std::collections::BTreeMap;

use super::{Hold, hold::Shortage};
use crate::{
    cluster::Cluster,
    model::{Key, OwnerKind, Pod, PodSpec, Quantity, ResourceName, ResourceQuota},
    sizing::{Sizer, quota_charge},
};

#[derive(Default)]
pub struct Quotas(BTreeMap<(Key, ResourceName), Quantity>);

/// What one change adds to each entry of each quota.
pub struct Charges<'a> {
    entries: Vec<(&'a ResourceQuota, &'a ResourceName, Quantity)>,
    overlaps: bool,
}

impl<'a> Charges<'a> {
    /// A ReplicaSet creates the new pod while the old one is still charged.
    pub fn of_replacement(cluster: &'a Cluster, pod: &Pod, next: &PodSpec) -> Self {
        let kind = pod.controller.as_ref().map(|owner| &owner.kind);
        let comes_after =
            pod.node.is_none() || matches!(kind, Some(OwnerKind::StatefulSet | OwnerKind::DaemonSet));
        Self::new(cluster, pod, next, !comes_after)
    }

    /// What `next` is charged beyond the pod as it is.
    pub fn of_growth(cluster: &'a Cluster, pod: &Pod, next: &PodSpec) -> Self {
        Self::new(cluster, pod, next, false)
    }

    fn new(cluster: &'a Cluster, pod: &Pod, next: &PodSpec, overlaps: bool) -> Self {
        let mut entries = Vec::new();
        for quota in cluster.quotas_in(&pod.key.namespace).filter(|quota| quota.covers(next)) {
            for (entry, _) in quota.hard.iter() {
                let is_returned = !overlaps && quota.covers(&pod.spec);
                let returned = if is_returned { quota_charge(entry, &pod.spec) } else { Quantity::ZERO };
                let added = quota_charge(entry, next) - returned;
                entries.extend(added.is_positive().then_some((&**quota, entry, added)));
            }
        }
        Self { entries, overlaps }
    }
}

impl Quotas {
    pub fn check(&self, sizer: &Sizer, Charges { entries, overlaps }: &Charges) -> Result<(), Hold> {
        for &(quota, entry, needed) in entries {
            let [hard, used] =
                [&quota.hard, &quota.used].map(|list| list.get(entry.clone()).unwrap_or_default());
            let promised = self.0.get(&(quota.key.clone(), entry.clone())).copied().unwrap_or_default();
            if used + needed > hard {
                let (name, free) = (quota.key.name.clone(), (hard - used).max(Quantity::ZERO));
                let shortage = Shortage { name, entry: entry.clone(), needed, free, overlaps: *overlaps };
                return Err(Hold::QuotaFull(Box::new(shortage)));
            } else if promised.is_positive()
                && used + promised + needed + sizer.kept_free(quota, entry) > hard
            {
                // Each size was predicted as if it were the only change.
                return Err(Hold::OthersFirst);
            }
        }
        Ok(())
    }

    pub fn promise(&mut self, charges: Charges) {
        for (quota, entry, added) in charges.entries {
            let promised = self.0.entry((quota.key.clone(), entry.clone())).or_default();
            *promised = *promised + added;
        }
    }
}
