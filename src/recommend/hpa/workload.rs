//! Shares the request for one metric among a workload's containers, and moves each container toward its share.

use std::fmt;

use super::{
    demand::{Demand, LARGEST_TOTAL},
    service::{Goal, Load, Service},
};
use crate::{
    api::{UpdateMode, Vpa},
    config::Settings,
    model::{Container, Field, Name, PerResource, Pod, PodSpec, Resource, Scaling, Utilization},
    recommend::{Estimate, Histories, classic::scale, evidence::Adjustment},
};

pub struct ScaledWorkload<'a> {
    pub vpa: &'a Vpa,
    pub histories: &'a Histories,
    pub live: &'a [&'a Pod],
    pub written: PodSpec,
}

/// One resource of one container.
pub struct HpaEstimate {
    pub estimate: Estimate,
    /// Each step, with the request after it.
    pub steps: Vec<(Adjustment, i64)>,
}

/// Why a request cannot be sized for its HPA.
#[derive(Clone, Debug, PartialEq)]
pub enum HpaObstacle {
    NoRequest(Name),
    PodLevelResources,
    NoSamples,
    DifferentHpas,
}

/// A container that the metric covers.
struct Member<'a> {
    name: &'a Name,
    written: i64,
    /// The median request of the running pods.
    current: Option<i64>,
    demand: Option<&'a Demand>,
    /// The peak of the demand, if the container is sized.
    weight: Option<i64>,
}

impl ScaledWorkload<'_> {
    pub fn size(
        &self,
        metric: &Utilization,
        scaling: Scaling,
        resource: Resource,
        settings: &Settings,
    ) -> Result<Vec<(Name, HpaEstimate)>, HpaObstacle> {
        // The HPA would divide by the pod-level request, which plimsoll does not size.
        if self.written.has_pod_level_resources() {
            return Err(HpaObstacle::PodLevelResources);
        }
        let covered = self.written.running().filter(|container| metric.covers(&container.name));
        let members =
            covered.map(|container| self.member(container, resource)).collect::<Result<Vec<_>, _>>()?;
        let sum = |value: &dyn Fn(&Member) -> Option<i64>| {
            members.iter().filter_map(value).fold(0, i64::saturating_add)
        };
        let (written, weights) = (sum(&|it| Some(it.written)), sum(&|it| it.weight));
        let fixed = sum(&|it| it.weight.is_none().then_some(it.written));
        let sized = || members.iter().filter_map(|member| Some((member, member.weight?)));
        let has_own_maximum = sized().all(|(member, _)| self.vpa.policy(member.name).max(resource).is_some());
        let demands: Vec<_> = members.iter().filter_map(|member| member.demand).collect();
        let service = Service {
            resource,
            scaling,
            written,
            least: fixed.saturating_add((written - fixed) / MAX_REDUCTION),
            most: if has_own_maximum { i64::MAX } else { written.saturating_mul(MAX_GROWTH) },
            current: members.iter().try_fold(0_i64, |sum, member| Some(sum.saturating_add(member.current?))),
            other_requests: self.other_requests(metric, resource),
            load: Load::of(&demands, resource).ok_or(HpaObstacle::NoSamples)?,
        };
        let Goal { request, lowest, is_current_enough, steps, advice } = service.goal(&settings.recommender);
        let estimates = sized().zip([advice].into_iter().chain(std::iter::repeat(None))).map(
            |((member, weight), advice)| {
                let share =
                    |sum: i64| match i128::from(sum - fixed) * i128::from(weight) / i128::from(weights) {
                        _ if sum == written => member.written,
                        share => (share.min(LARGEST_TOTAL.into()) as i64)
                            .max(member.written / MAX_REDUCTION)
                            .max(1),
                    };
                let mut steps: Vec<_> = steps.iter().map(|(step, sum)| (*step, share(*sum))).collect();
                let (step, target) = self.next_request(member, resource, share(request), is_current_enough);
                steps.push((step, target));
                steps.extend(advice.map(|advice| (advice, target)));
                // A pod above the upper bound is resized without waiting for `minPodAge`.
                let below_current = member
                    .current
                    .filter(|current| *current > target)
                    .map_or(i64::MAX, |it| target.midpoint(it));
                let upper = scale(target, 1.2).min(below_current).max(target);
                (
                    member.name.clone(),
                    HpaEstimate {
                        estimate: Estimate { lower: share(lowest).min(target), target, upper },
                        steps,
                    },
                )
            },
        );
        Ok(estimates.collect())
    }

    /// A container that has no history yet, such as a new sidecar, keeps its written request.
    fn member<'a>(&'a self, container: &'a Container, resource: Resource) -> Result<Member<'a>, HpaObstacle> {
        let name = &container.name;
        let written = container.amount(Field::Request, resource).filter(|it| *it > 0);
        let demand =
            self.histories.container(&self.vpa.key, name).and_then(|history| history.demand.as_deref());
        let mut requests: Vec<_> = self.running_requests(name, resource).collect();
        requests.sort_unstable();
        Ok(Member {
            name,
            written: written.ok_or_else(|| HpaObstacle::NoRequest(name.clone()))?,
            current: requests.get(requests.len() / 2).copied().filter(|_| self.vpa.mode() != UpdateMode::Off),
            demand,
            weight: demand
                .filter(|_| self.vpa.policy(name).controls(resource))
                .map(|it| it.peak(resource).max(1)),
        })
    }

    fn running_requests(&self, container: &Name, resource: Resource) -> impl Iterator<Item = i64> {
        let pods = self.live.iter().filter(|pod| !pod.is_boosted(container));
        pods.filter_map(move |pod| pod.spec.container(container)?.amount(Field::Request, resource))
    }

    fn next_request(
        &self,
        member: &Member,
        resource: Resource,
        goal: i64,
        is_current_enough: bool,
    ) -> (Adjustment, i64) {
        let status = Some(&self.vpa.status).filter(|status| status.is_sized_for_hpa(resource));
        let published = status.and_then(|status| status.container(member.name)?.target.amount(resource));
        let step = match member.current {
            _ if self.vpa.mode() == UpdateMode::Off => goal,
            Some(current) if is_current_enough || is_near(current, goal) => {
                return (Adjustment::HpaHeld, current);
            }
            // Larger pods, such as those that missed the webhook, must not undo a step that other pods have taken.
            Some(current) => {
                let is_taken =
                    |published: &i64| self.running_requests(member.name, resource).any(|it| it <= *published);
                next_step(current).min(published.filter(is_taken).unwrap_or(i64::MAX))
            }
            None => published.unwrap_or(next_step(member.written)),
        };
        (Adjustment::HpaStep(LARGEST_CUT), step.max(goal))
    }

    /// What the requests of a running replica cost, apart from those that the metric covers.
    fn other_requests(&self, metric: &Utilization, resource: Resource) -> f64 {
        let spec = self.live.first().map_or(&self.written, |pod| &pod.spec);
        let cost = |container: &Container, of: Resource| match of == resource
            && metric.covers(&container.name)
        {
            true => 0.0,
            false => container.amount(Field::Request, of).unwrap_or(0) as f64 * PRICE[of] / PRICE[resource],
        };
        spec.running().flat_map(|container| Resource::ALL.map(|of| cost(container, of))).sum()
    }
}

pub fn next_step(current: i64) -> i64 {
    scale(current, 1.0 - LARGEST_CUT)
}

pub fn is_near(current: i64, goal: i64) -> bool {
    (goal..=scale(goal, 1.1)).contains(&current)
}

impl fmt::Display for HpaObstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRequest(container) => {
                write!(f, "the container {container} has no such request, which the HPA needs too")
            }
            Self::PodLevelResources => f.write_str("the pod has pod-level resources"),
            Self::NoSamples => f.write_str("no Ready pod has been sampled yet"),
            Self::DifferentHpas => {
                f.write_str("the VPA's pods have different HPAs; give each workload its own VPA")
            }
        }
    }
}

/// Of a millicore and of a byte. In the large clouds a core costs about as much as 7.5 GiB.
pub const PRICE: PerResource<f64> = PerResource { cpu: 1e-3, memory: 1.0 / (7.5 * (1_u64 << 30) as f64) };
/// No request falls to less than the written one divided by this.
pub const MAX_REDUCTION: i64 = 20;
/// A busy loop uses whatever it is given. Only `maxAllowed` permits more than this multiple of the written request.
pub const MAX_GROWTH: i64 = 4;
/// A cut of this share raises the utilisation by less than half, which the HPA makes up for in one step.
const LARGEST_CUT: f64 = 0.3;
