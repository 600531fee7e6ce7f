//! What sizing adds to a VPA's status: the bounds that nodes and OOM kills set, and the caps on its next pod.

use jiff::Timestamp;

use super::{CapSource, Sizer, Untouched};
use crate::{
    api::{Condition, Vpa, VpaStatus},
    model::{Resource, joined},
};

/// The reason and message of a VPA's `Capped` condition.
pub struct Capped {
    pub reason: &'static str,
    pub message: String,
}

impl Sizer<'_> {
    /// The VPA as it will be once the recommender's `status` is completed and published.
    pub fn with_status(&self, vpa: &Vpa, status: VpaStatus, now: Timestamp) -> Vpa {
        let mut next = Vpa { status, ..vpa.clone() };
        self.keep_within_kill_bound(&mut next);
        self.keep_within_nodes(&mut next);
        if let Some(Capped { reason, message }) = self.capped(&next) {
            next.status.add(Condition::new(
                Condition::CAPPED,
                true,
                (reason, message),
                &vpa.status.conditions,
                now,
            ));
        }
        next
    }

    /// Why the VPA's next pod would not get its target. `None` if it would, or if another VPA governs the pod.
    pub fn capped(&self, vpa: &Vpa) -> Option<Capped> {
        let governs = |pod: &_| self.cluster.vpa_for(pod).is_some_and(|winner| winner.key == vpa.key);
        let pod = self.cluster.example_pod(&vpa.target).filter(|pod| governs(pod))?;
        match self.size_under(vpa, pod) {
            Ok(sized) => {
                // The last cap decided the value, so it normally gives the reason. The bound on OOM kills takes
                // precedence, because it can leave a pod crashing.
                let main_cap = sized
                    .caps
                    .iter()
                    .find(|cap| cap.source == CapSource::OomKillBound)
                    .or(sized.caps.last())?;
                Some(Capped { reason: main_cap.source.label(), message: joined(&sized.caps, "; ") })
            }
            Err(
                cause @ (Untouched::NoValidSize(_)
                | Untouched::UnreadableRule(..)
                | Untouched::Restored(_)
                | Untouched::PodsRefused(_)),
            ) => Some(Capped { reason: cause.label(), message: cause.to_string() }),
            Err(_) => None,
        }
    }

    /// The target within the VPA's container policy, even if the status ignores that policy. If plimsoll cut its
    /// own published target to a node's size or to the bound on OOM kills, this returns the target before the cut,
    /// because sizing applies those bounds again itself.
    pub fn target(&self, vpa: &Vpa, container: &str, resource: Resource) -> Option<i64> {
        let policy = Some(vpa.policy(container)).filter(|policy| policy.controls(resource))?;
        let published = vpa.status.container(container)?;
        let target = published.target.amount(resource).filter(|target| *target > 0)?;
        let may_be_cut =
            self.settings.recommends_for(vpa) && published.upper_bound.amount(resource) == Some(target);
        let uncut = published.uncapped_target.amount(resource).filter(|_| may_be_cut);
        let uncut = uncut.map(|uncapped| self.settings.recommender.bound(policy, resource, uncapped));
        Some(policy.bound(resource, target).max(uncut.unwrap_or(0)))
    }

    fn keep_within_kill_bound(&self, vpa: &mut Vpa) {
        let has_kills = vpa.limit_evidence.has_kill();
        let Some(example) = has_kills.then(|| self.cluster.example_pod(&vpa.target)).flatten() else {
            return;
        };
        for container in self.written(example).running() {
            let Some(ceiling) = self.bounds_after_kills(vpa, container).request_ceiling else { continue };
            let entries = vpa
                .status
                .recommendation
                .iter_mut()
                .flat_map(|recommendation| &mut recommendation.container_recommendations);
            for entry in entries.filter(|entry| entry.container_name == container.name) {
                if entry.target.amount(Resource::Memory) > Some(ceiling.amount) {
                    entry.cap_at(Resource::Memory, ceiling.amount);
                }
            }
        }
    }

    /// Cuts the recommendation to the largest node's room. No amount is cut below the request of a scheduled pod,
    /// so the cut never causes an eviction.
    fn keep_within_nodes(&self, vpa: &mut Vpa) {
        let (Some(example), Some(recommendation)) =
            (self.cluster.example_pod(&vpa.target), &mut vpa.status.recommendation)
        else {
            return;
        };
        let placed =
            self.cluster.pods_of(&vpa.target).into_iter().filter(|pod| pod.node.is_some() && pod.is_live());
        let mut specs: Vec<_> = placed.map(|pod| &pod.spec).collect();
        specs.dedup();
        // A DaemonSet's pod is tied to one node, and its template is not.
        let template = self.cluster.workload(&vpa.target).map(|workload| &workload.template);
        let example = template.filter(|_| example.is_per_node()).unwrap_or(example);
        for resource in Resource::ALL {
            let Some(room) = self.largest_room(example, resource) else { continue };
            for entry in &mut recommendation.container_recommendations {
                let containers = specs
                    .iter()
                    .flat_map(|spec| spec.running())
                    .filter(|container| container.name == entry.container_name);
                let most = containers
                    .filter_map(|container| container.resources.requests.amount(resource))
                    .fold(room, i64::max);
                entry.cap_at(resource, most);
            }
        }
    }
}
