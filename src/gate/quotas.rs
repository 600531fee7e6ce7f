//! Whether the ResourceQuotas would admit a change, after making room for the pods and resizes that come before it.

use std::collections::BTreeMap;

use super::{Blocked, Call, Inputs, QuotaRefusals, Request, blocked::QuotaShortage};
use crate::{
    capacity::{ArrivalKind, Arrivals, next_pod},
    cluster::Cluster,
    model::{Key, Name, OwnerKind, Pod, PodSpec, Quantity, ResizeState, ResourceName, ResourceQuota},
    sizing::{Sizer, quota_charge},
};

pub struct Quotas<'a> {
    cluster: &'a Cluster,
    sizer: Sizer<'a>,
    arrivals: &'a Arrivals<'a>,
    refusals: &'a QuotaRefusals<'a>,
    /// The charges that each quota's `used` does not show yet, by namespace and then by quota and entry. A
    /// namespace is added when it is first checked.
    pending: BTreeMap<Name, BTreeMap<(Key, ResourceName), Quantity>>,
}

/// What one change adds to each entry of each quota that must admit it.
#[derive(Default)]
struct Charges<'a> {
    entries: Vec<Charge<'a>>,
    is_old_pod_still_charged: bool,
}

struct Charge<'a> {
    quota: &'a ResourceQuota,
    entry: &'a ResourceName,
    added: Quantity,
}

impl<'a> Charges<'a> {
    /// A ReplicaSet creates the new pod while the old pod is still charged. A StatefulSet or a DaemonSet waits
    /// until the old pod is gone.
    fn of_replacement(cluster: &'a Cluster, pod: &Pod, next: &PodSpec) -> Self {
        let kind = pod.controller.as_ref().map(|owner| &owner.kind);
        let waits_for_old_pod = matches!(kind, Some(OwnerKind::StatefulSet | OwnerKind::DaemonSet));
        Self::new(cluster, &pod.key.namespace, waits_for_old_pod.then_some(&pod.spec), next)
    }

    /// What `next` is charged in addition to the pod's current charge.
    fn of_growth(cluster: &'a Cluster, pod: &Pod, next: &PodSpec) -> Self {
        let mut charges = Self::new(cluster, &pod.key.namespace, Some(&pod.spec), next);
        charges.entries.retain(|charge| charge.added.is_positive());
        charges
    }

    /// The charges of `next`, less those of the spec that is `released` for it.
    fn new(cluster: &'a Cluster, namespace: &Name, released: Option<&PodSpec>, next: &PodSpec) -> Self {
        let mut entries = Vec::new();
        for quota in cluster.quotas_in(namespace).filter(|quota| quota.covers(next)) {
            for (entry, _) in quota.hard.iter() {
                let released =
                    released.filter(|spec| quota.covers(spec)).map(|spec| quota_charge(entry, spec));
                let charge = Some(quota_charge(entry, next)).filter(|charge| charge.is_positive());
                entries.extend(charge.map(|charge| Charge {
                    quota,
                    entry,
                    added: charge - released.unwrap_or_default(),
                }));
            }
        }
        Self { entries, is_old_pod_still_charged: released.is_none() }
    }
}

impl<'a> Quotas<'a> {
    pub fn new(inputs: Inputs<'a>, arrivals: &'a Arrivals<'a>, refusals: &'a QuotaRefusals<'a>) -> Self {
        let Inputs { cluster, settings, .. } = inputs;
        Self { cluster, sizer: Sizer::new(cluster, settings), arrivals, refusals, pending: BTreeMap::new() }
    }

    pub fn check(&mut self, request: Request) -> Result<(), Blocked> {
        let Charges { entries, is_old_pod_still_charged } = self.charges(request);
        for Charge { quota, entry, added } in entries {
            let [hard, used] =
                [&quota.hard, &quota.used].map(|list| list.get(entry.clone()).unwrap_or_default());
            let pending = self.pending_in(&quota.key.namespace);
            let promised = pending.get(&(quota.key.clone(), entry.clone())).copied().unwrap_or_default();
            // Sizing chose each size as if it were the only change, so the room that sizing keeps free is checked
            // again here.
            let kept_free =
                || if added.is_positive() { self.sizer.kept_free(quota, entry) } else { Quantity::ZERO };
            if used + added > hard {
                let (quota, entry) = (quota.key.name.clone(), entry.clone());
                let shortage =
                    QuotaShortage { quota, entry, shortfall: used + added - hard, is_old_pod_still_charged };
                return Err(Blocked::QuotaFull(Box::new(shortage)));
            } else if promised.is_positive() && used + promised + added + kept_free() > hard {
                return Err(Blocked::QuotaClaimed(quota.key.name.clone()));
            }
        }
        Ok(())
    }

    pub fn spend(&mut self, request: Request) {
        self.add_pending(self.charges(request));
    }

    fn charges(&self, Request { pod, cause, call, .. }: Request) -> Charges<'a> {
        let Self { cluster, sizer, .. } = self;
        let has_quota = cluster.quotas_in(&pod.key.namespace).next().is_some();
        let replacement = || sizer.admitted_spec(&next_pod(cluster, sizer, pod));
        match call {
            Call::Resize { spec, .. } => Charges::of_growth(cluster, pod, spec),
            // Nothing replaces a pod without a controller.
            _ if pod.controller.is_none() || !has_quota => Charges::default(),
            Call::Evict if cause.rules().charges_only_growth => {
                Charges::of_growth(cluster, pod, &replacement())
            }
            Call::Evict | Call::Surge => Charges::of_replacement(cluster, pod, &replacement()),
        }
    }

    fn add_pending(&mut self, charges: Charges) {
        for Charge { quota, entry, added } in
            charges.entries.into_iter().filter(|charge| charge.added.is_positive())
        {
            let promised =
                self.pending_in(&quota.key.namespace).entry((quota.key.clone(), entry.clone())).or_default();
            *promised = *promised + added;
        }
    }

    fn pending_in(&mut self, namespace: &Name) -> &mut BTreeMap<(Key, ResourceName), Quantity> {
        if !self.pending.contains_key(namespace) {
            self.pending.insert(namespace.clone(), BTreeMap::new());
            self.initial_pending_charges(namespace).into_iter().for_each(|charges| self.add_pending(charges));
        }
        self.pending.entry(namespace.clone()).or_default()
    }

    /// The charges of replacements, of missing replicas, and of resizes that the quota's status may not show yet.
    fn initial_pending_charges(&self, namespace: &Name) -> Vec<Charges<'a>> {
        let (cluster, sizer) = (self.cluster, &self.sizer);
        let mut pending = Vec::new();
        for arrival in self.arrivals.all.iter().filter(|arrival| arrival.pod.key.namespace == *namespace) {
            if let ArrivalKind::Replacement(predecessor) = arrival.kind {
                pending.push(Charges::of_replacement(
                    cluster,
                    predecessor,
                    &sizer.admitted_spec(&next_pod(cluster, sizer, predecessor)),
                ));
            }
        }
        for set in cluster
            .workloads_in(namespace)
            .filter(|workload| matches!(workload.id.kind, OwnerKind::ReplicaSet | OwnerKind::StatefulSet))
        {
            let present = cluster.pods_of(&set.id).iter().filter(|pod| !pod.is_finished()).count();
            for _ in present..(set.replicas as usize).min(present + MAX_MISSING_REPLICAS) {
                pending.push(Charges::new(cluster, namespace, None, &sizer.written(&set.template)));
            }
        }
        // A refusal is the only sign that a custom controller lacks a pod.
        let refusals = self.refusals.get(namespace).into_iter().flatten();
        for refusal in refusals.filter(|refusal| !refusal.controller.kind.is_built_in()) {
            let entries = cluster.quotas_in(namespace).flat_map(|quota| {
                quota.hard.iter().map(|(entry, _)| {
                    let millis = refusal.charge(cluster, sizer, quota, entry).try_into().unwrap_or(i64::MAX);
                    Charge { quota, entry, added: Quantity::from_millis(millis) }
                })
            });
            pending.push(Charges { entries: entries.collect(), is_old_pod_still_charged: false });
        }
        for pod in cluster.pods_in(namespace) {
            let asked = pod.resize.as_ref().filter(|resize| resize.state == ResizeState::Asked);
            pending.extend(
                asked.map(|resize| Charges::new(cluster, namespace, Some(&resize.applied), &pod.spec)),
            );
        }
        pending
    }
}

const MAX_MISSING_REPLICAS: usize = 100;
