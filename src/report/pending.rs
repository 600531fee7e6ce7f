//! The pods that have no node, each with what plimsoll does about it.

use std::collections::BTreeMap;

use super::Forecast;
use crate::{
    config::NodeSettings,
    model::{Phase, Pod},
};

pub struct PendingPodStatus<'a> {
    pub pod: &'a Pod,
    pub reason: &'static str,
    pub message: String,
}

impl Forecast {
    /// Sorted by namespace and name.
    pub fn pending_pods(&self) -> Vec<PendingPodStatus<'_>> {
        let answers = self.growth.iter().flat_map(|plan| &plan.answers);
        let answers: BTreeMap<_, _> = answers.map(|(pod, answer)| (&pod.key, answer)).collect();
        let status = |pod| {
            let (reason, message) = match self.overlooked(pod) {
                Some(cause) => cause,
                None if !self.settings.nodes.has_provider() => {
                    ("NoProvider", NodeSettings::NO_PROVIDER.into())
                }
                None => answers
                    .get(&pod.key)
                    .map_or(("NextPass", "the scaler looks at it in its next pass".into()), |it| {
                        (it.label(), it.to_string())
                    }),
            };
            PendingPodStatus { pod, reason, message }
        };
        self.cluster.pods().map(|pod| &**pod).filter(|pod| self.is_pending(pod)).map(status).collect()
    }

    pub(super) fn is_pending(&self, pod: &Pod) -> bool {
        pod.needs_a_node() || self.overlooked(pod).is_some()
    }

    /// Why a pod stays Pending although no scheduler has refused it. No new node would help such a pod.
    fn overlooked(&self, pod: &Pod) -> Option<(&'static str, String)> {
        let age = self.now.duration_since(pod.created.filter(|_| pod.phase == Phase::Pending)?);
        match (&pod.node, &pod.spec.placement.scheduler) {
            _ if pod.needs_a_node() || !pod.is_live() => None,
            // Files may hold pods without their nodes.
            (Some(node), _) => {
                (self.cluster.node(node).is_none() && self.cluster.nodes().len() > 0).then(|| {
                    (
                        "NodeGone",
                        format!("it is bound to the node {node}, which does not exist; delete the pod"),
                    )
                })
            }
            (None, None) if age.as_secs() < SCHEDULING_SECONDS => None,
            (None, scheduler) => {
                let scheduler = scheduler.as_deref().unwrap_or("default-scheduler");
                Some((
                    "NotScheduled",
                    format!(
                        "the scheduler {scheduler} has not tried to place it; check that this scheduler runs"
                    ),
                ))
            }
        }
    }
}

/// The default scheduler may take this long to reach a pod.
const SCHEDULING_SECONDS: i64 = 30;
