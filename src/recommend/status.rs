//! Derives a VPA's whole status afresh.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    Histories,
    classic::{self, Estimate},
    finding::{self, Finding},
    tuning::tuned,
};
use crate::{
    api::{ContainerRecommendation, Recommendation, Vpa, VpaStatus},
    cluster::Cluster,
    config::{Model, RecommenderSettings},
    model::{Name, OwnerKind, PerResource, Pod, Resource},
};

impl Histories {
    /// The status that `vpa` should have. `metrics_failure` is why the last round of samples failed.
    pub fn status(
        &self,
        cluster: &Cluster,
        settings: &RecommenderSettings,
        vpa: &Vpa,
        metrics_failure: Option<&str>,
        now: Timestamp,
    ) -> VpaStatus {
        let live: Vec<&Pod> =
            cluster.pods_of(&vpa.target).into_iter().map(|pod| &**pod).filter(|pod| pod.is_live()).collect();
        let template = cluster.workload(&vpa.target).map(|workload| &workload.template);
        let mut containers = largest_requests(live.iter().copied().chain(template));
        containers.retain(|name, _| !vpa.policy(name).is_off());

        let known: Vec<_> =
            containers.keys().filter_map(|name| Some((name, self.container(&vpa.key, name)?))).collect();
        let mut recommendations = Vec::new();
        for (name, history) in &known {
            let mut estimates = PerResource::from_fn(|resource| match settings.model {
                Model::Classic => classic::estimate(history, resource, known.len(), settings),
            });
            let policy = vpa.policy(name);
            if let Some(Estimate { lower, target, upper }) =
                estimates.memory.as_mut().filter(|_| policy.controls_limits())
            {
                let floor = history.floor_at(now.as_second(), &tuned(settings, policy));
                [lower, target, upper].into_iter().for_each(|amount| *amount = floor.max(*amount));
            }
            recommendations.extend(publishable(vpa, settings, name, estimates, containers[*name]));
        }

        let mut findings = Vec::new();
        if matches!(&vpa.target.kind, OwnerKind::Custom { group, .. } if !group.contains('.')) {
            findings.push(Finding::UnknownKind(vpa.target.clone()));
        } else if !cluster.has(&vpa.target) {
            findings.push(Finding::TargetMissing(vpa.target.clone()));
        }
        if live.is_empty() {
            findings.push(Finding::NoPods(vpa.target.clone()));
        }
        if !containers
            .keys()
            .any(|name| Resource::ALL.iter().any(|resource| vpa.policy(name).controls(*resource)))
        {
            findings.push(Finding::NothingControlled);
        }
        findings.extend(metrics_failure.map(|cause| Finding::MetricsUnavailable(cause.into())));
        let spans =
            recommendations.iter().filter_map(|listed| self.container(&vpa.key, &listed.container_name));
        match spans.map(|history| history.span()).min() {
            None => findings.push(Finding::NoSamples),
            Some(have) if have < settings.min_history.0 => {
                findings.push(Finding::ShortHistory { have, need: settings.min_history });
            }
            Some(_) => {}
        }

        let mut winners = live.iter().copied().chain(template).filter_map(|pod| cluster.vpa_for(pod));
        findings.extend(
            winners
                .find(|winner| winner.key != vpa.key)
                .map(|winner| Finding::Overlap(winner.key.name.clone())),
        );

        let provided = !recommendations.is_empty();
        VpaStatus {
            recommendation: provided.then_some(Recommendation { container_recommendations: recommendations }),
            conditions: finding::conditions(provided, &findings, &vpa.status.conditions, now),
            observed_generation: Some(vpa.generation),
        }
    }
}

/// The containers that exist, each with the largest request that it has in any of the pods.
fn largest_requests<'a>(pods: impl Iterator<Item = &'a Pod>) -> BTreeMap<&'a Name, PerResource<i64>> {
    let mut containers = BTreeMap::<_, PerResource<i64>>::new();
    for container in pods.flat_map(|pod| pod.spec.running()) {
        let largest = containers.entry(&container.name).or_default();
        for resource in Resource::ALL {
            largest[resource] =
                largest[resource].max(container.resources.requests.amount(resource).unwrap_or(0));
        }
    }
    containers
}

fn publishable(
    vpa: &Vpa,
    settings: &RecommenderSettings,
    name: &Name,
    estimates: PerResource<Option<Estimate>>,
    largest_request: PerResource<i64>,
) -> Option<ContainerRecommendation> {
    let policy = vpa.policy(name);
    let mut entry = ContainerRecommendation { container_name: name.clone(), ..Default::default() };
    for resource in Resource::ALL.into_iter().filter(|resource| policy.controls(*resource)) {
        let Some(Estimate { lower, target, upper }) = estimates[resource] else { continue };
        let tuning = settings.of(resource);
        let core = if resource == Resource::Cpu && vpa.wants_whole_cores(name) { 1000 } else { 1 };
        let rounded = |amount| round_up(round_up(amount, resource.amount(tuning.round_up_to)), core);
        let maximum = Some(resource.amount_down(tuning.container_maximum))
            .filter(|it| *it > 0 && policy.max(resource).is_none());
        let bounded = |amount| policy.bound(resource, rounded(amount)).min(maximum.unwrap_or(i64::MAX));

        // With little history the model's upper bound is astronomical. No current request lies
        // above this cap, so it changes no eviction.
        let plausible = bounded(target).saturating_mul(10).max(largest_request[resource]);
        entry.lower_bound.set(resource, resource.quantity(bounded(lower)));
        entry.target.set(resource, resource.quantity(bounded(target)));
        entry.upper_bound.set(resource, resource.quantity(bounded(upper).min(plausible)));
        entry.uncapped_target.set(resource, resource.quantity(rounded(target)));
    }
    (!entry.target.is_empty()).then_some(entry)
}

fn round_up(amount: i64, step: i64) -> i64 {
    if step > 1 { amount.saturating_add((step - amount % step) % step) } else { amount }
}
