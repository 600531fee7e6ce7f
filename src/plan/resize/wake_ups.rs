//! Finds the controllers that should retry creating a pod, because plimsoll has removed the cause of a refusal.
//!
//! A controller whose pods are refused backs off for up to 17 minutes, and is not told when a quota has room again. But
//! any change to one of its pods wakes the controller, so plimsoll changes an annotation on a pod.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{
    cluster::Cluster,
    config::Settings,
    gate::quota_refusals,
    model::{Owner, Pod},
    plan::Planner,
    sizing::{QuotaEntry, Sizer},
};

pub const WAKE_UP_ANNOTATION: &str = "plimsoll.dev/controller-woken-at";

impl Planner {
    /// Whether a controller may need waking in the next seconds.
    pub fn expects_wake_ups(&self, now: Timestamp) -> bool {
        let is_recent = |at: Timestamp| now.duration_since(at) < WAKE_UP_WINDOW;
        self.last_give_backs.values().copied().any(is_recent)
            || self.controllers_under_test(now).next().is_some()
    }

    /// Returns one pod of each controller to wake. A controller without pods cannot be woken, but it backs off only for
    /// about as long as it has been failing.
    pub(in crate::plan) fn pods_to_wake(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        now: Timestamp,
    ) -> Vec<Arc<Pod>> {
        let mut controllers: Vec<_> = self.controllers_under_test(now).collect();
        if !self.last_give_backs.is_empty() {
            let sizer = Sizer::new(cluster, settings);
            let fits = |controller: &&Owner| {
                let mut quota_entries =
                    cluster.quotas_in(&controller.key.namespace).flat_map(|quota| QuotaEntry::all(quota));
                let next = cluster.example_pod(controller).map(|pod| sizer.admitted_spec(pod));
                next.is_some_and(|next| {
                    quota_entries.all(|quota_entry| quota_entry.charge(&next) <= quota_entry.free().max(0))
                })
            };
            for (namespace, refusals) in quota_refusals(cluster, now) {
                if self.last_give_backs.contains_key(&namespace) {
                    controllers.extend(refusals.iter().map(|refusal| refusal.controller).filter(fits));
                }
            }
        }
        let was_woken = |pod: &&Arc<Pod>| {
            let at = pod.annotations.get(WAKE_UP_ANNOTATION).and_then(|at| at.parse().ok());
            at.is_some_and(|at| now.duration_since(at).abs() < MIN_INTERVAL)
        };
        let pods = controllers.into_iter().filter_map(|controller| {
            let live: Vec<_> = cluster.pods_of(controller).into_iter().filter(|pod| pod.is_live()).collect();
            let lacks_pods =
                cluster.workload(controller).is_some_and(|workload| live.len() < workload.replicas as usize);
            live.first().filter(|_| lacks_pods && !live.iter().any(was_woken)).map(|pod| Arc::clone(pod))
        });
        pods.take(MAX_AT_ONCE).collect()
    }

    /// The controllers for which a refusal test has just begun, so that their next pod is left as written.
    fn controllers_under_test(&self, now: Timestamp) -> impl Iterator<Item = &Owner> {
        let suspicions = self.state.updates.vpas.values().flat_map(|record| &record.suspicions);
        let open = suspicions.filter(move |suspicion| {
            suspicion.cleared.is_none()
                && suspicion.published.is_some_and(|at| now.duration_since(at) < WAKE_UP_WINDOW)
        });
        open.map(|suspicion| &suspicion.controller)
    }
}

const WAKE_UP_WINDOW: SignedDuration = SignedDuration::from_mins(1);
const MIN_INTERVAL: SignedDuration = SignedDuration::from_secs(10);
const MAX_AT_ONCE: usize = 50;
