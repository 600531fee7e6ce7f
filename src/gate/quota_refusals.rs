//! The controllers whose pods a ResourceQuota refuses.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::{
    cluster::Cluster,
    model::{Name, Owner, OwnerKind, ResourceName, ResourceQuota, refusing_quota, requested_of_quota},
    sizing::{Sizer, quota_charge},
};

pub struct QuotaRefusal<'a> {
    pub controller: &'a Owner,
    /// For a custom controller the number is unknown, and is taken to be 1.
    pub missing_pods: i128,
    message: &'a str,
}

/// The refusals in each namespace.
pub type QuotaRefusals<'a> = BTreeMap<Name, Vec<QuotaRefusal<'a>>>;

/// Finds refusals in the status of ReplicaSets and ReplicationControllers, and in any controller's events.
pub fn quota_refusals(cluster: &Cluster, now: Timestamp) -> QuotaRefusals<'_> {
    let sets = [OwnerKind::ReplicaSet, OwnerKind::ReplicationController];
    let from_status = sets.into_iter().flat_map(|kind| cluster.workloads(kind));
    let from_status = from_status.filter_map(|set| Some((&set.id, set.refusal.as_ref()?)));
    // An event remains after the refusal has ended, so it is ignored once a later pod has been created.
    let from_events = cluster.failed_creates().filter(|event| {
        event.at.is_some_and(|at| now.duration_since(at) < EVENT_MAX_AGE)
            && cluster.pods_of(&event.controller).iter().all(|pod| pod.created <= event.at)
    });
    let reports = from_events.map(|event| (&event.controller, &event.message)).chain(from_status);
    let messages: BTreeMap<_, _> = reports.filter(|(_, message)| refusing_quota(message).is_some()).collect();
    let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
    for (controller, message) in messages.into_iter().filter(|(controller, _)| cluster.has(controller)) {
        let live = cluster.pods_of(controller).iter().filter(|pod| pod.is_live()).count() as i128;
        let missing_pods =
            cluster.workload(controller).map_or(1, |workload| i128::from(workload.replicas) - live);
        if missing_pods > 0 {
            let refusal = QuotaRefusal { controller, missing_pods, message };
            by_namespace.entry(controller.key.namespace.clone()).or_default().push(refusal);
        }
    }
    by_namespace
}

impl QuotaRefusal<'_> {
    /// What one missing pod is charged at the smaller of its written and admitted sizes, in thousandths of a unit.
    pub fn charge(
        &self,
        cluster: &Cluster,
        sizer: &Sizer,
        quota: &ResourceQuota,
        entry: &ResourceName,
    ) -> i128 {
        let example = cluster.example_pod(self.controller);
        let charge = example.and_then(|pod| {
            let specs = [sizer.admitted_spec(pod), sizer.written(pod).into()];
            let charges =
                specs.map(|spec| if quota.covers(&spec) { quota_charge(entry, &spec).millis() } else { 0 });
            charges.into_iter().min()
        });
        // A template lacks the sidecars that admission injects, but the amount in the API server's message includes
        // them.
        let is_from_template = example.is_none_or(|pod| pod.key.name.is_empty());
        let is_this_quota = refusing_quota(self.message) == Some(&*quota.key.name);
        let requested =
            requested_of_quota(self.message, entry.as_str()).filter(|_| is_from_template && is_this_quota);
        charge.max(requested.map(|amount| amount.millis())).unwrap_or(0)
    }
}

/// A controller whose pods are refused tries again, and reports it, at least every 17 minutes.
const EVENT_MAX_AGE: SignedDuration = SignedDuration::from_mins(20);
