//! Whether the quotas would admit a change, after the pods that have an earlier claim on them.

use std::collections::BTreeMap;

use super::{Blocked, Call, Inputs, QuotaRefusals, Request, blocked::QuotaShortage};
use crate::{
    capacity::{ArrivalKind, Arrivals},
    cluster::Cluster,
    model::{Key, Name, OwnerKind, Pod, PodSpec, Quantity, ResizeState, ResourceName, ResourceQuota},
    sizing::{Sizer, quota_charge},
};

pub struct Quotas<'a> {
    cluster: &'a Cluster,
    sizer: Sizer<'a>,
    arrivals: &'a Arrivals<'a>,
    refusals: &'a QuotaRefusals<'a>,
    /// What will be charged beyond each quota's `used`. A namespace is listed once it has been looked at.
    claims: BTreeMap<Name, BTreeMap<(Key, ResourceName), Quantity>>,
}

/// What one change adds to each entry of each quota that must admit it.
#[derive(Default)]
struct Charges<'a> {
    entries: Vec<(&'a ResourceQuota, &'a ResourceName, Quantity)>,
    overlaps: bool,
}

impl<'a> Charges<'a> {
    /// A ReplicaSet creates the new pod while the old one is still charged.
    fn of_replacement(cluster: &'a Cluster, pod: &Pod, next: &PodSpec) -> Self {
        let kind = pod.controller.as_ref().map(|owner| &owner.kind);
        let comes_after = matches!(kind, Some(OwnerKind::StatefulSet | OwnerKind::DaemonSet));
        Self::new(cluster, &pod.key.namespace, comes_after.then_some(&pod.spec), next)
    }

    /// What `next` is charged beyond the pod as it is.
    fn of_growth(cluster: &'a Cluster, pod: &Pod, next: &PodSpec) -> Self {
        let mut charges = Self::new(cluster, &pod.key.namespace, Some(&pod.spec), next);
        charges.entries.retain(|(.., added)| added.is_positive());
        charges
    }

    fn new(cluster: &'a Cluster, namespace: &Name, returned: Option<&PodSpec>, next: &PodSpec) -> Self {
        let mut entries = Vec::new();
        for quota in cluster.quotas_in(namespace).filter(|quota| quota.covers(next)) {
            for (entry, _) in quota.hard.iter() {
                let returned = returned.filter(|it| quota.covers(it)).map(|it| quota_charge(entry, it));
                let charge = Some(quota_charge(entry, next)).filter(|charge| charge.is_positive());
                entries.extend(charge.map(|charge| (&**quota, entry, charge - returned.unwrap_or_default())));
            }
        }
        Self { entries, overlaps: returned.is_none() }
    }
}

impl<'a> Quotas<'a> {
    pub fn new(inputs: Inputs<'a>, arrivals: &'a Arrivals<'a>, refusals: &'a QuotaRefusals<'a>) -> Self {
        let Inputs { cluster, settings, .. } = inputs;
        Self { cluster, sizer: Sizer::new(cluster, settings), arrivals, refusals, claims: BTreeMap::new() }
    }

    pub fn check(&mut self, request: Request) -> Result<(), Blocked> {
        let Charges { entries, overlaps } = self.charges(request);
        for (quota, entry, needed) in entries {
            let [hard, used] =
                [&quota.hard, &quota.used].map(|list| list.get(entry.clone()).unwrap_or_default());
            let claims = self.claims_in(&quota.key.namespace);
            let claimed = claims.get(&(quota.key.clone(), entry.clone())).copied().unwrap_or_default();
            // Each size was predicted as if it were the only change.
            let kept_free =
                || if needed.is_positive() { self.sizer.kept_free(quota, entry) } else { Quantity::ZERO };
            if used + needed > hard {
                let (quota, entry) = (quota.key.name.clone(), entry.clone());
                let shortage = QuotaShortage { quota, entry, short: used + needed - hard, overlaps };
                return Err(Blocked::QuotaFull(Box::new(shortage)));
            } else if claimed.is_positive() && used + claimed + needed + kept_free() > hard {
                return Err(Blocked::QuotaClaimed(quota.key.name.clone()));
            }
        }
        Ok(())
    }

    pub fn spend(&mut self, request: Request) {
        self.claim(self.charges(request));
    }

    fn charges(&self, Request { pod, cause, call, .. }: Request) -> Charges<'a> {
        let Self { cluster, sizer, .. } = self;
        let has_quota = cluster.quotas_in(&pod.key.namespace).next().is_some();
        match call {
            Call::Resize { spec, .. } => Charges::of_growth(cluster, pod, spec),
            // Nothing replaces a pod without a controller.
            Call::Evict if pod.controller.is_none() || !has_quota => Charges::default(),
            Call::Evict if cause.rules().charges_only_growth => {
                Charges::of_growth(cluster, pod, &sizer.admitted_spec(pod))
            }
            Call::Evict => Charges::of_replacement(cluster, pod, &sizer.admitted_spec(pod)),
        }
    }

    fn claim(&mut self, charges: Charges) {
        for (quota, entry, added) in charges.entries.into_iter().filter(|(.., added)| added.is_positive()) {
            let claimed =
                self.claims_in(&quota.key.namespace).entry((quota.key.clone(), entry.clone())).or_default();
            *claimed = *claimed + added;
        }
    }

    fn claims_in(&mut self, namespace: &Name) -> &mut BTreeMap<(Key, ResourceName), Quantity> {
        if !self.claims.contains_key(namespace) {
            self.claims.insert(namespace.clone(), BTreeMap::new());
            self.earlier_claims(namespace).into_iter().for_each(|charges| self.claim(charges));
        }
        self.claims.entry(namespace.clone()).or_default()
    }

    /// Of replacements, of replicas that are missing, and of resizes that the quota's watch may not show yet.
    fn earlier_claims(&self, namespace: &Name) -> Vec<Charges<'a>> {
        let (cluster, sizer) = (self.cluster, &self.sizer);
        let mut claims = Vec::new();
        for arrival in self.arrivals.all.iter().filter(|it| it.pod.key.namespace == *namespace) {
            if let ArrivalKind::Replacement(predecessor) = arrival.kind {
                claims.push(Charges::of_replacement(cluster, predecessor, &sizer.admitted_spec(predecessor)));
            }
        }
        for set in cluster
            .workloads_in(namespace)
            .filter(|it| matches!(it.id.kind, OwnerKind::ReplicaSet | OwnerKind::StatefulSet))
        {
            let present = cluster.pods_of(&set.id).iter().filter(|pod| !pod.is_finished()).count();
            for _ in present..(set.replicas as usize).min(present + MOST_MISSING) {
                claims.push(Charges::new(cluster, namespace, None, &sizer.written(&set.template)));
            }
        }
        // Only its refusal shows that a custom controller lacks a pod.
        let refusals = self.refusals.get(namespace).into_iter().flatten();
        for refusal in refusals.filter(|refusal| !refusal.controller.kind.is_built_in()) {
            let entries = cluster.quotas_in(namespace).flat_map(|quota| {
                quota.hard.iter().map(|(entry, _)| {
                    let millis = refusal.charge(cluster, sizer, quota, entry).try_into().unwrap_or(i64::MAX);
                    (&**quota, entry, Quantity::from_millis(millis))
                })
            });
            claims.push(Charges { entries: entries.collect(), overlaps: false });
        }
        for pod in cluster.pods_in(namespace) {
            let asked = pod.resize.as_ref().filter(|resize| resize.state == ResizeState::Asked);
            claims.extend(
                asked.map(|resize| Charges::new(cluster, namespace, Some(&resize.applied), &pod.spec)),
            );
        }
        claims
    }
}

const MOST_MISSING: usize = 100;
