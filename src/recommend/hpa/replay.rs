//! Replays a trace as the total usage of a service whose HPA scales on CPU, with its written request and with plimsoll's.

use super::{
    demand::Demand,
    service::{Load, Service},
    workload::{MAX_GROWTH, MAX_REDUCTION, PRICE, is_near, next_step},
};
use crate::{
    config::Settings,
    model::{PerResource, Resource, Scaling, TracePoint},
    recommend::replay::WARM_UP,
};

#[derive(Clone, Copy, Debug)]
pub struct WrittenService {
    pub scaling: Scaling,
    /// Each replica's requests.
    pub requests: PerResource<i64>,
}

/// What one run came to after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HpaTotals {
    pub hours: f64,
    pub core_hours: f64,
    pub replica_hours: f64,
    pub hours_at_minimum: f64,
    pub hours_at_maximum: f64,
    pub resizes: u64,
}

/// Returns the totals as written, and then as sized. The points must be in order of time.
pub fn replay(points: &[TracePoint], written: WrittenService, settings: &Settings) -> [HpaTotals; 2] {
    let (WrittenService { scaling, requests }, settings) = (written, &settings.recommender);
    let Some(first) = points.first() else { return Default::default() };
    let mut demand = Demand::starting(first.time.as_second());
    let mut runs =
        [Run { request: requests.cpu, replicas: scaling.min_replicas, totals: HpaTotals::default() }; 2];
    for (point, next) in points.iter().zip(&points[1..]) {
        let is_scored = point.time.duration_since(first.time) >= WARM_UP;
        let hours = if is_scored {
            (next.time.duration_since(point.time).as_secs_f64() / 3600.0).min(1.0)
        } else {
            0.0
        };
        runs.iter_mut().for_each(|run| run.serve(point.usage.cpu, scaling, hours));
        demand.observe(
            point.time.as_second(),
            PerResource { cpu: Some(point.usage.cpu), memory: None },
            settings,
        );
        let (Some(load), sized) = (Load::of(&[&demand], Resource::Cpu), &mut runs[1]) else { continue };
        let service = Service {
            resource: Resource::Cpu,
            scaling,
            written: requests.cpu,
            least: requests.cpu / MAX_REDUCTION,
            most: requests.cpu.saturating_mul(MAX_GROWTH),
            current: Some(sized.request),
            other_requests: requests.memory as f64 * PRICE.memory / PRICE.cpu,
            load,
        };
        let goal = service.goal(settings);
        let is_held = goal.is_current_enough || is_near(sized.request, goal.request);
        let target = if is_held { sized.request } else { goal.request.max(next_step(sized.request)).max(1) };
        sized.totals.resizes += u64::from(is_scored && target != sized.request);
        sized.request = target;
    }
    runs.map(|run| run.totals)
}

#[derive(Clone, Copy)]
struct Run {
    request: i64,
    replicas: u32,
    totals: HpaTotals,
}

impl Run {
    /// The HPA is taken to settle within a sample.
    fn serve(&mut self, demand: i64, scaling: Scaling, hours: f64) {
        let wanted = demand as f64 / (self.request as f64 * scaling.target());
        if (wanted / f64::from(self.replicas) - 1.0).abs() > HPA_TOLERANCE {
            self.replicas = (wanted.ceil() as u32).min(scaling.max_replicas).max(scaling.min_replicas);
        }
        let (totals, replicas) = (&mut self.totals, self.replicas);
        totals.hours += hours;
        totals.replica_hours += hours * f64::from(replicas);
        totals.core_hours += hours * f64::from(replicas) * self.request as f64 / 1000.0;
        totals.hours_at_minimum += if replicas == scaling.min_replicas { hours } else { 0.0 };
        totals.hours_at_maximum += if replicas == scaling.max_replicas { hours } else { 0.0 };
    }
}

const HPA_TOLERANCE: f64 = 0.1;
