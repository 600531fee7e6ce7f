//! Finds the pending pods that a new node could help, and sorts them into classes of equivalent pods.

use std::{rc::Rc, sync::Arc};

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};

use super::{Answer, Notice, Plan, Refusal};
use crate::{
    capacity::unsettled_claim,
    cluster::Cluster,
    config::{NodeSettings, Period, ValueError},
    fit::{IncomingPod, Search, Unmodelled},
    model::{Key, Pod, ProvisioningRequest, Volume},
};

/// Pods that every scheduler filter treats alike.
pub struct PodClass<'a> {
    pub incoming: Rc<IncomingPod>,
    /// The oldest first, so that every pass places the same pods.
    pub pods: Vec<&'a Arc<Pod>>,
    /// How many of the pods, from the start of the list, have been placed.
    pub placed: usize,
    pub search: Search,
    /// If false, the pods may use only nodes that exist or are already on their way.
    pub may_order: bool,
}

impl PodClass<'_> {
    pub fn new(incoming: IncomingPod) -> Self {
        Self {
            incoming: incoming.into(),
            pods: Vec::new(),
            placed: 0,
            search: Search::default(),
            may_order: true,
        }
    }

    pub fn waiting(&self) -> usize {
        self.pods.len() - self.placed
    }

    /// Whether the pods' sizes and their candidate groups say enough about where the pods fit.
    pub fn packs_by_size(&self) -> bool {
        let (pod, placement) = (&self.incoming.pod, &self.incoming.pod.spec.placement);
        !(placement.depends_on_other_nodes() || pod.runs_once_per_node())
            && placement.resource_claims.is_empty()
    }

    /// Whether placing other pods can make a node suitable, because of pod affinity or a topology spread.
    pub fn depends_on_other_pods(&self) -> bool {
        let placement = &self.incoming.pod.spec.placement;
        !(placement.pod_affinity.is_empty() && placement.spreads.is_empty())
    }
}

/// Returns the classes of pods to pack. A pod that needs no packing gets its answer in `plan` instead.
pub fn classes<'a>(
    cluster: &'a Cluster,
    settings: &NodeSettings,
    now: Timestamp,
    plan: &mut Plan,
) -> Vec<PodClass<'a>> {
    let mut classes = Vec::<PodClass>::new();
    let mut by_traits = HashMap::default();
    for pod in cluster.pods_needing_nodes() {
        let delay = delay(pod, settings).unwrap_or_else(|problem| {
            plan.notices.push(Notice::InvalidDelay(pod.clone(), problem));
            settings.new_pod_delay.0
        });
        if let Some(answer) = answer_without_packing(cluster, settings, pod, delay, now) {
            plan.answers.push((pod.clone(), Arc::new(answer)));
            continue;
        }
        // The claim of an ephemeral volume is named after its pod.
        let name = pod.volumes.iter().any(|it| matches!(it, Volume::Ephemeral(_))).then_some(&pod.key.name);
        let has_claims = !pod.spec.placement.resource_claims.is_empty();
        let claims = has_claims.then(|| IncomingPod::new(cluster, pod.clone()).resource_claims().to_vec());
        let traits = (
            &pod.key.namespace,
            &pod.labels,
            &pod.spec.placement,
            pod.spec.priority,
            pod.demand(),
            &pod.volumes,
            name,
            claims,
        );
        let at = *by_traits.entry(traits).or_insert_with(|| {
            classes.push(PodClass::new(IncomingPod::new(cluster, pod.clone())));
            classes.len() - 1
        });
        classes[at].pods.push(pod);
    }
    classes.iter_mut().for_each(|class| class.pods.sort_by_key(|pod| pod.created));
    classes
}

fn answer_without_packing(
    cluster: &Cluster,
    settings: &NodeSettings,
    pod: &Pod,
    delay: SignedDuration,
    now: Timestamp,
) -> Option<Answer> {
    let (placement, cutoff) = (&pod.spec.placement, settings.expendable_priority_cutoff);
    let due = pod.created.and_then(|created| created.checked_add(delay).ok()).filter(|_| delay.is_positive());
    let refusal = if !placement.gates.is_empty() {
        Refusal::Gated(placement.gates.clone())
    } else if let Some(node) =
        pod.nominated_node.as_deref().cloned().filter(|node| cluster.node(node).is_some())
    {
        return Some(Answer::Nominated(node));
    } else if pod.is_per_node() {
        Refusal::DaemonSetPod
    } else if let Some(name) = ProvisioningRequest::consumed_by(pod) {
        let request = cluster.provisioning_request(&Key::new(pod.key.namespace.clone(), name.clone()));
        Refusal::ProvisioningRequest {
            name: name.clone(),
            is_open: request.is_some_and(|it| it.ending().is_none()),
        }
    } else if settings.is_expendable(pod) {
        Refusal::Expendable { priority: pod.spec.priority, cutoff }
    } else if let Some(rule) = Unmodelled::of(placement, settings) {
        Refusal::Unmodelled(rule)
    } else if let Some((claim, until)) = unsettled_claim(cluster, pod, now) {
        Refusal::UnsettledClaim { claim, until }
    } else {
        Refusal::Delayed {
            until: due.filter(|due| now < *due)?,
            by_annotation: delay > settings.new_pod_delay.0,
        }
    };
    Some(Answer::Refused(refusal))
}

/// The pod's annotation can lengthen `nodes.newPodDelay`, but not shorten it.
fn delay(pod: &Pod, settings: &NodeSettings) -> Result<SignedDuration, ValueError> {
    let written = pod
        .annotations
        .get(DELAY_ANNOTATION)
        .map(|text| Period::try_from(serde_json::Value::from(text)))
        .transpose()?;
    Ok(written.map_or(SignedDuration::ZERO, |period| period.0).max(settings.new_pod_delay.0))
}

pub const DELAY_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/pod-scale-up-delay";
