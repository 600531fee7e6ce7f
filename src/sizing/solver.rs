//! Meets all the bounds on one resource together, giving way in a fixed order.
//!
//! Requests are settled first, against the least that their limits could be. Limits then take what
//! is left. So under a total, every limit comes down to its request, or to the least limit of its
//! wish, before any request falls short.

use super::{
    cap::{Cap, CapSource},
    desired::{DesiredSize, LimitRule},
    rules::{Bound, Rules},
    search::{Pace, furthest, largest},
};
use crate::{
    api::LimitPolicy,
    model::{Field, PodSpec, Quantity, Resource, Role},
};

/// Writes the sizes into `spec`, which holds the written values, and returns the caps that applied.
/// Where the rules contradict each other the result breaks one, so the caller checks it.
pub fn solve(
    spec: &mut PodSpec,
    resource: Resource,
    desired_sizes: &[DesiredSize],
    rules: &Rules,
) -> Vec<Cap> {
    let mut by_name: Vec<usize> = (0..desired_sizes.len()).collect();
    by_name.sort_by_key(|at| &spec.containers[desired_sizes[*at].index].name);
    let unit = resource.quantity(1).millis();
    let problem = Problem { written: spec, resource, unit, desired_sizes, rules, by_name };

    let mut caps = Vec::new();
    let requests = problem.requests(&mut caps);
    let limits = problem.limits(&requests, &mut caps);
    for (at, desired) in desired_sizes.iter().enumerate() {
        let resources = &mut spec.containers[desired.index].resources;
        resources.requests.set(resource, resource.quantity(requests[at]));
        if desired.moves(Field::Limit) {
            resources.limits.set(resource, resource.quantity(limits[at]));
        }
    }
    caps
}

/// Lists of amounts here run parallel to `wishes`.
struct Problem<'a> {
    written: &'a PodSpec,
    resource: Resource,
    /// Thousandths in one amount.
    unit: i128,
    desired_sizes: &'a [DesiredSize],
    rules: &'a Rules,
    /// Breaks ties, so that the order of containers does not matter.
    by_name: Vec<usize>,
}

/// A list of amounts that notes each move and its cause.
struct Tracked<'a> {
    problem: &'a Problem<'a>,
    field: Field,
    values: Vec<i64>,
    caps: &'a mut Vec<Cap>,
}

impl Problem<'_> {
    fn requests(&self, caps: &mut Vec<Cap>) -> Vec<i64> {
        let mut requests = Tracked {
            problem: self,
            field: Field::Request,
            values: self.each(|_, desired| desired.request),
            caps,
        };
        let (least, most) = self.bound_each_request(&mut requests);

        // Boosts go first, then growth beyond minAllowed, then all growth, and only then what was written.
        let kept = self.each(|at, desired| desired.target.min(desired.written_request).max(least[at]));
        let assured = self.each(|at, desired| kept[at].max(desired.min_allowed.min(desired.target)));
        let unboosted = self.each(|at, desired| assured[at].max(desired.target));
        let of = |wanted| self.rules.totals.iter().filter(move |(field, _)| *field == wanted);
        // A limit is at least its request, so a total of limits bounds those requests too.
        for (field, bound) in of(Field::Limit).chain(of(Field::Request)) {
            let counted_as =
                self.each(|_, desired| if *field == Field::Limit { desired.least_limit } else { 0 });
            requests.shrink(*field, bound, &[&least, &kept, &assured, &unboosted], &counted_as, Pace::Level);
        }

        let polite = self.each(|at, desired| most[at].min(desired.max_allowed));
        if let Some(min) = &self.rules.pod.min {
            requests.grow(&[&most, &polite], &min.source, |requests| {
                let limits = self.each(|at, desired| self.highest_limit(desired, requests[at]));
                let reaches = |total: Option<i128>| total.is_none_or(|total| total >= min.millis);
                reaches(self.total(Field::Request, requests)) && reaches(self.total(Field::Limit, &limits))
            });
        }
        if let Some(ratio) = &self.rules.pod.ratio {
            requests.grow(&[&most, &polite], &ratio.source, |requests| {
                self.keeps_pod_ratio(ratio, &self.least_limits(requests), requests)
            });
        }
        for (at, desired) in self.desired_sizes.iter().enumerate() {
            let whole = requests.values[at] / desired.granularity * desired.granularity;
            if whole > 0 && whole >= least[at] {
                requests.set(at, whole, &CapSource::WholeCores);
            }
        }
        requests.values
    }

    /// Applies the rules that concern one container, and returns the range left for each request.
    fn bound_each_request(&self, requests: &mut Tracked) -> (Vec<i64>, Vec<i64>) {
        let Rules { container, largest_limit, .. } = self.rules;
        let (mut least, mut most) = (self.each(|_, _| 1), self.each(|_, _| i64::MAX));
        for (at, desired) in self.desired_sizes.iter().enumerate() {
            let fixed = if let LimitRule::Fixed(limit) = desired.limit {
                Some(Bound::new(limit, CapSource::FixedLimit(limit)))
            } else {
                None
            };
            let mut floors: Vec<_> =
                container.min.iter().map(|min| (self.up(min.millis), &min.source)).collect();
            let least_limit = fixed.as_ref().map_or(self.millis(desired.least_limit), |limit| limit.millis);
            if let Some(ratio) = container.ratio.as_ref().filter(|_| least_limit > 0) {
                let too_small = |request| !ratio.allows_ratio(least_limit, self.millis(request));
                floors.push((largest(0, self.up(least_limit), too_small).saturating_add(1), &ratio.source));
            }
            for (floor, source) in floors {
                least[at] = least[at].max(floor);
                requests.set(at, requests.values[at].max(floor), source);
            }
            let through_limit = largest_limit.as_ref().filter(|_| desired.moves(Field::Limit));
            for ceiling in container.max.iter().chain(&fixed).chain(through_limit) {
                most[at] = most[at].min(self.down(ceiling.millis));
                requests.set(at, requests.values[at].min(most[at]), &ceiling.source);
            }
        }
        (least, most)
    }

    fn limits(&self, requests: &[i64], caps: &mut Vec<Cap>) -> Vec<i64> {
        let by_ratio = self.each(|at, desired| desired.limit_by_ratio(requests[at]));
        let mut limits = Tracked { problem: self, field: Field::Limit, values: by_ratio, caps };
        let (least, mut needs) = (self.least_limits(requests), requests.to_vec());
        for (at, desired) in self.desired_sizes.iter().enumerate() {
            let LimitRule::Follows { written, policy, need } = desired.limit else { continue };
            match policy {
                LimitPolicy::Ratio => {}
                // Keeping the written limit is the default, so no cap reports it.
                LimitPolicy::Floor => limits.values[at] = limits.values[at].max(written),
                LimitPolicy::Cap(ceiling) => {
                    let ceiling = ceiling.map_or(written, |it| self.resource.amount_down(it));
                    let capped = limits.values[at].min(ceiling).max(requests[at]);
                    limits.set(at, capped, &CapSource::LimitPolicy(policy));
                }
            }
            if let Some(ceiling) = &desired.limit_bounds.ceiling {
                limits.set(at, limits.values[at].min(ceiling.amount).max(requests[at]), &ceiling.source);
            }
            let floor = desired.limit_bounds.highest_floor();
            if let Some(floor) = floor {
                limits.set(at, limits.values[at].max(floor.amount), &floor.source);
            }
            limits.set(at, limits.values[at].max(need), &CapSource::KnownNeed);
            needs[at] = least[at].max(need).max(floor.map_or(0, |floor| floor.amount));
            for (ceiling, source) in self.limit_ceilings(requests[at]) {
                limits.set(at, limits.values[at].min(ceiling), source);
            }
        }

        for (_, bound) in self.rules.totals.iter().filter(|(field, _)| *field == Field::Limit) {
            limits.shrink(Field::Limit, bound, &[&least, &needs], &self.each(|_, _| 0), Pace::Proportional);
        }
        if let Some(ratio) = &self.rules.pod.ratio {
            let waypoints = limits.waypoints(&[&least, &needs], i64::min);
            limits.travel(&waypoints, Pace::Proportional, &ratio.source, |limits| {
                self.keeps_pod_ratio(ratio, limits, requests)
            });
        }
        if let Some(min) = &self.rules.pod.min {
            let highest = self.each(|at, desired| self.highest_limit(desired, requests[at]));
            limits.grow(&[&highest], &min.source, |limits| {
                self.total(Field::Limit, limits).is_none_or(|it| it >= min.millis)
            });
        }
        limits.values
    }

    /// The lowest limits that can go with these requests.
    fn least_limits(&self, requests: &[i64]) -> Vec<i64> {
        self.each(|at, desired| requests[at].max(desired.least_limit))
    }

    fn limit_ceilings(&self, request: i64) -> impl Iterator<Item = (i64, &CapSource)> {
        let Rules { container, largest_limit, .. } = self.rules;
        let by_ratio = container.ratio.iter().map(move |ratio| {
            (
                largest(request, i64::MAX, |limit| {
                    ratio.allows_ratio(self.millis(limit), self.millis(request))
                }),
                &ratio.source,
            )
        });
        container
            .max
            .iter()
            .chain(largest_limit)
            .map(|max| (self.down(max.millis), &max.source))
            .chain(by_ratio)
    }

    fn highest_limit(&self, desired: &DesiredSize, request: i64) -> i64 {
        match desired.limit {
            LimitRule::Follows { .. } => {
                self.limit_ceilings(request).map(|(ceiling, _)| ceiling).min().unwrap_or(i64::MAX)
            }
            _ => request,
        }
    }

    fn keeps_pod_ratio(&self, ratio: &Bound, limits: &[i64], requests: &[i64]) -> bool {
        let totals = self.total(Field::Limit, limits).zip(self.total(Field::Request, requests));
        totals.is_none_or(|(limit, request)| ratio.allows_ratio(limit, request))
    }

    /// The pod's total in thousandths, if anything in it has this field.
    fn total(&self, field: Field, values: &[i64]) -> Option<i128> {
        if let Some(pod_level) = self.written.resources[field].get(self.resource) {
            return Some(pod_level.millis());
        }
        let exists = self.desired_sizes.iter().any(|desired| desired.moves(field))
            || self.written.containers_total(field, self.resource).is_some();
        self.moments().map(|last| self.sum_at(last, field, values)).max().filter(|_| exists)
    }

    /// The containers at whose start the pod's total may peak: each init container, and the last.
    fn moments(&self) -> impl Iterator<Item = usize> {
        let containers = &self.written.containers;
        (0..containers.len())
            .filter(|index| containers[*index].role == Role::Init || index + 1 == containers.len())
    }

    /// The sum, in thousandths, over the containers that run while the one at `last` does.
    fn sum_at(&self, last: usize, field: Field, values: &[i64]) -> i128 {
        let mut sized =
            self.desired_sizes.iter().zip(values).filter(|(desired, _)| desired.moves(field)).peekable();
        let started = self.written.containers.iter().enumerate().take(last + 1);
        let running = started.filter(|(index, container)| container.role != Role::Init || *index == last);
        let each =
            running.map(|(index, container)| match sized.next_if(|(desired, _)| desired.index == index) {
                Some((_, value)) => self.millis(*value),
                None => container.resources[field].get(self.resource).map_or(0, Quantity::millis),
            });
        each.sum()
    }

    fn each(&self, value: impl Fn(usize, &DesiredSize) -> i64) -> Vec<i64> {
        self.desired_sizes.iter().enumerate().map(|(at, desired)| value(at, desired)).collect()
    }

    fn millis(&self, amount: i64) -> i128 {
        i128::from(amount) * self.unit
    }

    fn down(&self, millis: i128) -> i64 {
        i64::try_from(millis.max(0) / self.unit).unwrap_or(i64::MAX)
    }

    fn up(&self, millis: i128) -> i64 {
        self.down(millis + self.unit - 1)
    }
}

impl Tracked<'_> {
    fn set(&mut self, at: usize, value: i64, source: &CapSource) {
        let Problem { written, desired_sizes, resource, .. } = self.problem;
        let wanted = std::mem::replace(&mut self.values[at], value);
        if wanted != value {
            let container = &written.containers[desired_sizes[at].index];
            self.caps.extend(Cap::between(container, *resource, self.field, (wanted, value), source.clone()));
        }
    }

    /// Lowers the values, through `floors` from the last to the first, until the sum of `field` is
    /// within the bound at every moment. Only the containers that count in a sum give way for it.
    /// Each value counts as at least its entry in `counted_as`, so it is not lowered past that.
    fn shrink(&mut self, field: Field, bound: &Bound, floors: &[&[i64]], counted_as: &[i64], pace: Pace) {
        let problem = self.problem;
        for last in problem.moments() {
            let mut waypoints = self.waypoints(floors, i64::min);
            for (at, desired) in problem.desired_sizes.iter().enumerate() {
                let counts = desired.index <= last && desired.moves(field);
                let lowest = if counts { self.values[at].min(counted_as[at]) } else { self.values[at] };
                waypoints.iter_mut().for_each(|waypoint| waypoint[at] = waypoint[at].max(lowest));
            }
            self.travel(&waypoints, pace, &bound.source, |values| {
                let counted = problem.each(|at, _| values[at].max(counted_as[at]));
                problem.sum_at(last, field, &counted) <= bound.millis
            });
        }
    }

    /// Raises the values, through `ceilings` from the last to the first, until they are `enough`.
    fn grow(&mut self, ceilings: &[&[i64]], source: &CapSource, enough: impl Fn(&[i64]) -> bool) {
        self.travel(&self.waypoints(ceilings, i64::max), Pace::Level, source, enough);
    }

    /// The stops, each kept to one side of the present values, and then those values.
    fn waypoints(&self, stops: &[&[i64]], side: fn(i64, i64) -> i64) -> Vec<Vec<i64>> {
        let kept = stops
            .iter()
            .map(|stop| stop.iter().zip(&self.values).map(|(stop, value)| side(*stop, *value)).collect());
        kept.chain([self.values.clone()]).collect()
    }

    fn travel(
        &mut self,
        waypoints: &[Vec<i64>],
        pace: Pace,
        source: &CapSource,
        allowed: impl Fn(&[i64]) -> bool,
    ) {
        let reached = furthest(waypoints, pace, &self.problem.by_name, allowed);
        reached.into_iter().enumerate().for_each(|(at, value)| self.set(at, value, source));
    }
}

impl DesiredSize {
    fn moves(&self, field: Field) -> bool {
        field == Field::Request || matches!(self.limit, LimitRule::Locked | LimitRule::Follows { .. })
    }

    fn limit_by_ratio(&self, request: i64) -> i64 {
        match self.limit {
            LimitRule::Follows { written, .. } if self.written_request > 0 => {
                let scaled = i128::from(written) * i128::from(request) / i128::from(self.written_request);
                i64::try_from(scaled).unwrap_or(i64::MAX).max(request)
            }
            _ => request,
        }
    }
}
