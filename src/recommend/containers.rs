//! Computes the recommendation for each container of one VPA, and the evidence behind it.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    Histories, bounds,
    estimate::{Estimate, EstimateInputs},
    evidence::{Adjustment, AdjustmentLog, Evidence},
    history::ContainerHistory,
    hpa::HpaSizes,
    tuning::tuned,
};
use crate::{
    api::{ContainerRecommendation, LimitPolicy, Vpa},
    cluster::{Cluster, Originals},
    config::{Model, RecommenderSettings, Settings},
    model::{Field, Name, PerResource, Pod, PodSpec, Resource},
};

pub(super) struct Containers<'a> {
    cluster: &'a Cluster,
    vpa: &'a Vpa,
    histories: &'a Histories,
    pub live: Vec<&'a Pod>,
    pub template: Option<&'a Pod>,
    /// The containers that exist and whose mode is not `Off`, each with its largest requests in any pod or the
    /// template.
    largest_requests: BTreeMap<&'a Name, PerResource<i64>>,
    pub hpa_sizes: HpaSizes,
    is_fetching: bool,
    keeps_written_limits: bool,
}

impl Histories {
    /// Recomputes a VPA's recommendation and records each adjustment, for an explanation.
    pub fn evidence(
        &self,
        cluster: &Cluster,
        settings: &Settings,
        vpa: &Vpa,
        now: Timestamp,
    ) -> Vec<Evidence> {
        let is_fetching = vpa.status.holds(crate::api::Condition::FETCHING_HISTORY);
        let containers = Containers::new(cluster, settings, vpa, self, is_fetching);
        containers.names().filter_map(|name| containers.evidence(name, &settings.recommender, now)).collect()
    }
}

impl<'a> Containers<'a> {
    pub fn new(
        cluster: &'a Cluster,
        settings: &Settings,
        vpa: &'a Vpa,
        histories: &'a Histories,
        is_fetching: bool,
    ) -> Self {
        let live: Vec<&Pod> =
            cluster.pods_of(&vpa.target).into_iter().map(|pod| &**pod).filter(|pod| pod.is_live()).collect();
        let template = cluster.workload(&vpa.target).map(|workload| &workload.template);
        let mut largest_requests = largest_requests(live.iter().copied().chain(template));
        largest_requests.retain(|name, _| !vpa.policy(name).is_off());
        let keeps_written_limits = settings.limit_policy(vpa, Resource::Memory) == LimitPolicy::Floor;
        let hpa_sizes = HpaSizes::of(cluster, settings, vpa, histories, &live);
        Self {
            cluster,
            vpa,
            histories,
            live,
            template,
            largest_requests,
            hpa_sizes,
            is_fetching,
            keeps_written_limits,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &'a Name> {
        self.largest_requests.keys().copied()
    }

    pub fn recommend(&self, settings: &RecommenderSettings, now: Timestamp) -> Vec<ContainerRecommendation> {
        let recommend = |name: &Name| {
            self.recommend_one(name, &tuned(settings, self.vpa, name), now, &mut AdjustmentLog::default())
        };
        self.names().filter_map(recommend).collect()
    }

    fn recommend_one(
        &self,
        name: &Name,
        settings: &RecommenderSettings,
        now: Timestamp,
        adjustments: &mut AdjustmentLog,
    ) -> Option<ContainerRecommendation> {
        let (policy, published) = (self.vpa.policy(name), self.vpa.status.container(name));
        let inputs = EstimateInputs {
            siblings: self.names().filter(|other| *other != name && self.history(other).is_some()).count(),
            written: self.written_requests(name),
            controls_limits: policy.controls_limits(),
            share_of_limit: if settings.model == Model::Adaptive { self.share_of_limit(name) } else { 0.0 },
            kept_limit: self
                .template
                .filter(|_| self.keeps_written_limits)
                .and_then(|template| template.spec.container(name)?.limit(Resource::Memory))
                .unwrap_or(0),
            starved_cpu: self.starved_cpu(name).unwrap_or(0),
            wants_whole_cores: self.vpa.wants_whole_cores(name),
            published: PerResource::from_fn(|resource| bounds::from_status_entry(published?, resource)),
            is_fetching: self.is_fetching,
        };
        let empty = ContainerHistory::default();
        let mut estimates =
            self.history(name).unwrap_or(&empty).estimates(settings, &inputs, now.as_second(), adjustments);
        for resource in Resource::ALL {
            let Some(sized) = self.hpa_sizes.get(name, resource) else {
                // A container that has no demand yet must not get the usual target, which ignores the HPA.
                let pod = self.live.first().copied().or(self.template);
                let is_scaled_on =
                    pod.is_some_and(|pod| self.cluster.hpa_depending_on(pod, name, resource).is_some());
                estimates[resource].take_if(|_| is_scaled_on && self.hpa_sizes.obstacle(resource).is_none());
                continue;
            };
            // More replicas do not lower what each needs of memory, nor end its throttling.
            let floor = match resource {
                Resource::Cpu => Some(Estimate::flat(inputs.starved_cpu)).filter(|_| inputs.controls_limits),
                Resource::Memory => estimates.memory.map(|usual| Estimate { upper: usual.target, ..usual }),
            };
            let estimate = floor.map_or(sized.estimate, |floor| sized.estimate.at_least(floor));
            if resource == Resource::Cpu || estimate.target == sized.estimate.target {
                adjustments.restart(resource, &sized.steps);
                adjustments.note(resource, Adjustment::Throttled, estimate.target);
            }
            estimates[resource] = Some(estimate);
        }
        bounds::to_status_entry(
            name,
            policy,
            settings,
            estimates,
            *self.largest_requests.get(name)?,
            adjustments,
        )
    }

    fn evidence(&self, name: &Name, settings: &RecommenderSettings, now: Timestamp) -> Option<Evidence> {
        let (history, settings) = (self.history(name)?, tuned(settings, self.vpa, name));
        let mut adjustments = AdjustmentLog::recording();
        self.recommend_one(name, &settings, now, &mut adjustments)?;
        let profile = |resource| history.profile_in_use(resource, &settings);
        Some(Evidence {
            container: name.clone(),
            models: PerResource::from_fn(|resource| {
                if profile(resource).is_some() { Model::Adaptive } else { Model::Classic }
            }),
            chosen: settings.model,
            samples: history.samples,
            sampled: history.sampled,
            usage: PerResource {
                cpu: profile(Resource::Cpu)
                    .map_or_else(|| history.histograms.cpu.bars(), |profile| profile.cpu.bars()),
                memory: profile(Resource::Memory)
                    .map_or_else(|| history.histograms.memory.bars(), |profile| profile.memory.bars()),
            },
            steps: adjustments.into_steps(),
        })
    }

    /// A live pod shows the requests that a LimitRange fills in, and those of injected containers.
    fn written_requests(&self, name: &Name) -> PerResource<i64> {
        let requests = |spec: &PodSpec| {
            PerResource::from_fn(|resource| {
                spec.container(name).and_then(|it| it.amount(Field::Request, resource))
            })
        };
        let in_template = self.template.map(|template| requests(&template.spec)).unwrap_or_default();
        let in_pod = |resource| {
            let pod = self.live.iter().find(|pod| pod.spec.container(name).is_some())?;
            requests(&Originals::of(self.cluster, pod).restore(&pod.spec))[resource]
        };
        PerResource::from_fn(|resource| in_template[resource].or_else(|| in_pod(resource)).unwrap_or(0))
    }

    fn starved_cpu(&self, name: &Name) -> Option<i64> {
        self.histories
            .0
            .get(&self.vpa.key)?
            .limit_evidence
            .get(name)?
            .evidence
            .throttling
            .as_ref()?
            .least_request
    }

    fn history(&self, name: &Name) -> Option<&'a ContainerHistory> {
        self.histories.container(&self.vpa.key, name).filter(|history| !history.is_empty())
    }

    /// The largest ratio of the container's written memory request to its written limit, over all pods.
    fn share_of_limit(&self, name: &Name) -> f64 {
        // A live pod shows the limit that a LimitRange fills in. Without a live pod, assume that this limit equals
        // the request.
        let may_be_defaulted =
            self.live.is_empty() && self.cluster.limit_ranges_in(&self.vpa.key.namespace).next().is_some();
        let distinct_pods = self.live.chunk_by(|a, b| a.is_sized_like(b)).map(|pods| pods[0]);
        let shares = distinct_pods.chain(self.template).filter_map(|pod| {
            let written = Originals::of(self.cluster, pod).restore(&pod.spec);
            let resources = &written.running().find(|container| container.name == *name)?.resources;
            let Some(limit) = resources.limits.amount(Resource::Memory).filter(|bytes| *bytes > 0) else {
                return may_be_defaulted.then_some(1.0);
            };
            let request =
                resources.requests.amount(Resource::Memory).filter(|bytes| *bytes > 0).unwrap_or(limit);
            Some((request as f64 / limit as f64).min(1.0))
        });
        shares.fold(0.0, f64::max)
    }
}

fn largest_requests<'a>(pods: impl Iterator<Item = &'a Pod>) -> BTreeMap<&'a Name, PerResource<i64>> {
    let mut containers = BTreeMap::<_, PerResource<i64>>::new();
    let mut specs: Vec<_> = pods.map(|pod| &pod.spec).collect();
    specs.dedup();
    for container in specs.into_iter().flat_map(|spec| spec.running()) {
        let largest = containers.entry(&container.name).or_default();
        for resource in Resource::ALL {
            largest[resource] =
                largest[resource].max(container.resources.requests.amount(resource).unwrap_or(0));
        }
    }
    containers
}
