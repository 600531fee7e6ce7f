//! Sizes the requests that an HPA scales on, from the workload's total demand.
//!
//! `demand` is the history, `service` chooses the sum of the requests for one metric, and `workload` shares that sum
//! among the containers.

mod demand;
pub mod replay;
mod service;
mod workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

pub(super) use self::{demand::Demand, workload::HpaObstacle};
use self::{
    demand::{DAY, LARGEST_TOTAL},
    workload::{HpaEstimate, ScaledWorkload},
};
use super::{Histories, history::LARGEST_SAMPLE};
use crate::{
    api::Vpa,
    cluster::{Cluster, Originals},
    config::Settings,
    model::{Key, Name, PerResource, Pod, PodUsage, Resource},
};

/// By resource, the containers whose requests are sized for an HPA.
pub(super) struct HpaSizes(PerResource<Result<BTreeMap<Name, HpaEstimate>, HpaObstacle>>);

impl Histories {
    /// Whether less than a day of the demand of the VPA's pods is known. That includes none at all.
    pub fn has_short_demand(&self, vpa: &Key) -> bool {
        let containers = self.0.get(vpa).into_iter().flat_map(|history| history.containers.values());
        let longest = containers.filter_map(|history| Some(history.demand.as_ref()?.seconds)).max();
        longest.is_none_or(|seconds| seconds < DAY)
    }

    /// `usage` must have all the samples of a workload, or none.
    pub(super) fn observe_demand(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        usage: &[(&Arc<Pod>, &PodUsage)],
        now: Timestamp,
    ) {
        let (mut totals, mut counted) =
            (BTreeMap::<(&Key, &Name), PerResource<Option<i64>>>::new(), BTreeSet::new());
        let siblings = usage.chunk_by(|(a, _), (b, _)| a.is_owned_like(b));
        let scaled =
            siblings.filter(|siblings| cluster.hpas_on_requests(siblings[0].0).next().is_some()).flatten();
        let serving =
            scaled.filter(|(pod, sample)| has_started_serving(pod) && pod.is_live() && !sample.is_stale(now));
        for (pod, sample) in serving.filter(|(pod, _)| counted.insert(&pod.key)) {
            for vpa in cluster.vpas_claiming(pod).filter(|vpa| settings.recommends_for(vpa)) {
                for container in &sample.containers {
                    let total = totals.entry((&vpa.key, &container.name)).or_default();
                    for resource in Resource::ALL {
                        let amount = container.usage[resource]
                            .filter(|it| (0..=LARGEST_SAMPLE[resource]).contains(it));
                        let sum =
                            amount.map(|amount| (amount + total[resource].unwrap_or(0)).min(LARGEST_TOTAL));
                        total[resource] = sum.or(total[resource]);
                    }
                }
            }
        }
        for ((vpa, container), total) in totals {
            if let Some(history) =
                self.0.get_mut(vpa).and_then(|history| history.containers.get_mut(container))
            {
                let demand = history.demand.get_or_insert_with(|| Demand::starting(now.as_second()).into());
                demand.observe(now.as_second(), total, &settings.recommender);
            }
        }
    }
}

impl HpaSizes {
    pub fn of(
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        histories: &Histories,
        live: &[&Pod],
    ) -> Self {
        let any_pod = live.first().copied().or_else(|| Some(&cluster.workload(&vpa.target)?.template));
        let hpas: Vec<_> = any_pod.into_iter().flat_map(|pod| cluster.hpas_on_requests(pod)).collect();
        // A pod shows injected sidecars, which the HPA counts too.
        let Some(example) = hpas.first().and_then(|_| cluster.example_pod(&vpa.target)) else {
            return Self(PerResource::from_fn(|_| Ok(BTreeMap::new())));
        };
        if !live.iter().all(|pod| cluster.hpas_on_requests(pod).eq(hpas.iter().copied())) {
            return Self(PerResource::from_fn(|_| Err(HpaObstacle::DifferentHpas)));
        }
        let workload = ScaledWorkload {
            vpa,
            histories,
            live,
            written: Originals::of(cluster, example).restore(&example.spec),
        };
        Self(PerResource::from_fn(|resource| {
            let mut estimates = Vec::new();
            for hpa in &hpas {
                for metric in hpa.metrics_on(resource) {
                    estimates.extend(workload.size(metric, hpa.scaling(metric), resource, settings)?);
                }
            }
            // Of two estimates for one container, the larger comes last, and so wins.
            estimates.sort_by_key(|(_, it)| it.estimate.target);
            Ok(estimates.into_iter().collect())
        }))
    }

    pub fn get(&self, container: &Name, resource: Resource) -> Option<&HpaEstimate> {
        self.0[resource].as_ref().ok()?.get(container)
    }

    pub fn obstacle(&self, resource: Resource) -> Option<&HpaObstacle> {
        self.0[resource].as_ref().err()
    }
}

/// An overloaded pod may have turned unready, and its usage is still demand.
fn has_started_serving(pod: &Pod) -> bool {
    let times = pod.ready_changed.zip(pod.started);
    pod.ready || times.is_some_and(|(changed, started)| changed.duration_since(started).as_secs() > 10)
}
