//! Meets all the bounds on one resource together. When they conflict, values are lowered in a fixed order.
//!
//! Requests are decided first, assuming the lowest limits that they could have. Limits then take the room that is
//! left. So under a bound on a total, every limit comes down to its request or to its `least_limit` before any
//! request falls short of its target.

use super::{
    cap::{Cap, CapSource},
    desired::{DesiredSize, LimitRule},
    rules::{Bound, Rules},
    search::{Distribution, furthest_allowed, largest_passing},
};
use crate::{
    api::LimitPolicy,
    model::{Field, PodSpec, Quantity, Resource, Role},
};

/// Writes the sizes into `spec`, which holds the written values, and returns the caps that applied. If the rules
/// contradict each other, the result breaks one of them, so the caller must check it.
pub fn solve(
    spec: &mut PodSpec,
    resource: Resource,
    desired_sizes: &[DesiredSize],
    rules: &Rules,
) -> Vec<Cap> {
    let mut by_name: Vec<usize> = (0..desired_sizes.len()).collect();
    by_name.sort_by_key(|i| &spec.containers[desired_sizes[*i].index].name);
    let millis_per_amount = resource.quantity(1).millis();
    let problem = Problem { written: spec, resource, millis_per_amount, desired_sizes, rules, by_name };

    let mut caps = Vec::new();
    let requests = problem.requests(&mut caps);
    let limits = problem.limits(&requests, &mut caps);
    for (i, desired) in desired_sizes.iter().enumerate() {
        let resources = &mut spec.containers[desired.index].resources;
        resources.requests.set(resource, resource.quantity(requests[i]));
        if desired.sets(Field::Limit) {
            resources.limits.set(resource, resource.quantity(limits[i]));
        }
    }
    caps
}

/// Every list of amounts here has one element for each of `desired_sizes`, in millicores or bytes.
struct Problem<'a> {
    written: &'a PodSpec,
    resource: Resource,
    /// Converts an amount to the unit of a [`Bound`]: 1 for CPU, and 1000 for memory.
    millis_per_amount: i128,
    desired_sizes: &'a [DesiredSize],
    rules: &'a Rules,
    /// Indexes into `desired_sizes`, sorted by container name. This order breaks ties, so that the order of
    /// containers in the spec does not matter.
    by_name: Vec<usize>,
}

/// A list of requests or limits that records a [`Cap`] for each change.
struct TrackedAmounts<'a> {
    problem: &'a Problem<'a>,
    field: Field,
    values: Vec<i64>,
    caps: &'a mut Vec<Cap>,
}

impl Problem<'_> {
    fn requests(&self, caps: &mut Vec<Cap>) -> Vec<i64> {
        let mut requests = TrackedAmounts {
            problem: self,
            field: Field::Request,
            values: self.per_container(|_, desired| desired.request),
            caps,
        };
        let (least, most) = self.bound_each_request(&mut requests);

        // To meet a total, requests first lose their boosts, then their growth beyond minAllowed, then all growth.
        // Only then do they fall below the written values.
        let without_growth =
            self.per_container(|i, desired| desired.target.min(desired.written_request).max(least[i]));
        let up_to_min_allowed =
            self.per_container(|i, desired| without_growth[i].max(desired.min_allowed.min(desired.target)));
        let unboosted = self.per_container(|i, desired| up_to_min_allowed[i].max(desired.target));
        let totals_of = |wanted| self.rules.totals.iter().filter(move |(field, _)| *field == wanted);
        // A limit is at least its request, so a bound on the total of limits also bounds the requests under those
        // limits.
        for (field, bound) in totals_of(Field::Limit).chain(totals_of(Field::Request)) {
            let counted_at_least =
                self.per_container(|_, desired| if *field == Field::Limit { desired.least_limit } else { 0 });
            requests.shrink(
                *field,
                bound,
                &[&least, &without_growth, &up_to_min_allowed, &unboosted],
                &counted_at_least,
                Distribution::Equal,
            );
        }

        let within_max_allowed = self.per_container(|i, desired| most[i].min(desired.max_allowed));
        if let Some(min) = &self.rules.pod.min {
            requests.grow(&[&most, &within_max_allowed], &min.source, |requests| {
                let limits = self.per_container(|i, desired| self.highest_limit(desired, requests[i]));
                let reaches = |total: Option<i128>| total.is_none_or(|total| total >= min.millis);
                reaches(self.total(Field::Request, requests)) && reaches(self.total(Field::Limit, &limits))
            });
        }
        if let Some(ratio) = &self.rules.pod.ratio {
            requests.grow(&[&most, &within_max_allowed], &ratio.source, |requests| {
                self.keeps_pod_ratio(ratio, &self.least_limits(requests), requests)
            });
        }
        for (i, desired) in self.desired_sizes.iter().enumerate() {
            let whole = requests.values[i] / desired.granularity * desired.granularity;
            if whole > 0 && whole >= least[i] {
                requests.set(i, whole, &CapSource::WholeCores);
            }
        }
        requests.values
    }

    /// Applies the rules for single containers, and returns the lowest and the highest value that each request may
    /// still take.
    fn bound_each_request(&self, requests: &mut TrackedAmounts) -> (Vec<i64>, Vec<i64>) {
        let Rules { container, largest_limit, .. } = self.rules;
        let (mut least, mut most) = (self.per_container(|_, _| 1), self.per_container(|_, _| i64::MAX));
        for (i, desired) in self.desired_sizes.iter().enumerate() {
            let fixed = if let LimitRule::Fixed(limit) = desired.limit {
                Some(Bound::new(limit, CapSource::FixedLimit(limit)))
            } else {
                None
            };
            let mut floors: Vec<_> =
                container.min.iter().map(|min| (self.amount_up(min.millis), &min.source)).collect();
            let least_limit = fixed.as_ref().map_or(self.millis(desired.least_limit), |limit| limit.millis);
            if let Some(ratio) = container.ratio.as_ref().filter(|_| least_limit > 0) {
                let too_small = |request| !ratio.allows_ratio(least_limit, self.millis(request));
                floors.push((
                    largest_passing(0, self.amount_up(least_limit), too_small).saturating_add(1),
                    &ratio.source,
                ));
            }
            for (floor, source) in floors {
                least[i] = least[i].max(floor);
                requests.set(i, requests.values[i].max(floor), source);
            }
            let pod_limit = largest_limit.as_ref().filter(|_| desired.sets(Field::Limit));
            for ceiling in container.max.iter().chain(&fixed).chain(pod_limit) {
                most[i] = most[i].min(self.amount_down(ceiling.millis));
                requests.set(i, requests.values[i].min(most[i]), &ceiling.source);
            }
        }
        (least, most)
    }

    fn limits(&self, requests: &[i64], caps: &mut Vec<Cap>) -> Vec<i64> {
        let by_ratio = self.per_container(|i, desired| desired.limit_by_ratio(requests[i]));
        let mut limits = TrackedAmounts { problem: self, field: Field::Limit, values: by_ratio, caps };
        let (least, mut needs) = (self.least_limits(requests), requests.to_vec());
        for (i, desired) in self.desired_sizes.iter().enumerate() {
            let LimitRule::Follows { written, policy, need } = desired.limit else { continue };
            match policy {
                LimitPolicy::Ratio => {}
                // Keeping the written limit is the default, so no cap reports it.
                LimitPolicy::Floor => limits.values[i] = limits.values[i].max(written),
                LimitPolicy::Cap(ceiling) => {
                    let ceiling = ceiling.map_or(written, |quantity| self.resource.amount_down(quantity));
                    let capped = limits.values[i].min(ceiling).max(requests[i]);
                    limits.set(i, capped, &CapSource::LimitPolicy(policy));
                }
            }
            if let Some(ceiling) = &desired.limit_bounds.ceiling {
                limits.set(i, limits.values[i].min(ceiling.amount).max(requests[i]), &ceiling.source);
            }
            let floor = desired.limit_bounds.highest_floor();
            if let Some(floor) = floor {
                limits.set(i, limits.values[i].max(floor.amount), &floor.source);
            }
            limits.set(i, limits.values[i].max(need), &CapSource::KnownNeed);
            needs[i] = least[i].max(need).max(floor.map_or(0, |floor| floor.amount));
            for (ceiling, source) in self.limit_ceilings(requests[i]) {
                limits.set(i, limits.values[i].min(ceiling), source);
            }
        }

        for (_, bound) in self.rules.totals.iter().filter(|(field, _)| *field == Field::Limit) {
            limits.shrink(
                Field::Limit,
                bound,
                &[&least, &needs],
                &self.per_container(|_, _| 0),
                Distribution::Proportional,
            );
        }
        if let Some(ratio) = &self.rules.pod.ratio {
            let waypoints = limits.waypoints(&[&least, &needs], i64::min);
            limits.move_along(&waypoints, Distribution::Proportional, &ratio.source, |limits| {
                self.keeps_pod_ratio(ratio, limits, requests)
            });
        }
        if let Some(min) = &self.rules.pod.min {
            let highest = self.per_container(|i, desired| self.highest_limit(desired, requests[i]));
            limits.grow(&[&highest], &min.source, |limits| {
                self.total(Field::Limit, limits).is_none_or(|total| total >= min.millis)
            });
        }
        limits.values
    }

    /// The lowest limits that can go with these requests.
    fn least_limits(&self, requests: &[i64]) -> Vec<i64> {
        self.per_container(|i, desired| requests[i].max(desired.least_limit))
    }

    fn limit_ceilings(&self, request: i64) -> impl Iterator<Item = (i64, &CapSource)> {
        let Rules { container, largest_limit, .. } = self.rules;
        let by_ratio = container.ratio.iter().map(move |ratio| {
            (
                largest_passing(request, i64::MAX, |limit| {
                    ratio.allows_ratio(self.millis(limit), self.millis(request))
                }),
                &ratio.source,
            )
        });
        container
            .max
            .iter()
            .chain(largest_limit)
            .map(|max| (self.amount_down(max.millis), &max.source))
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

    /// The pod's total in thousandths, or `None` if neither the pod nor any container sets this field.
    fn total(&self, field: Field, values: &[i64]) -> Option<i128> {
        if let Some(pod_level) = self.written.resources[field].get(self.resource) {
            return Some(pod_level.millis());
        }
        let exists = self.desired_sizes.iter().any(|desired| desired.sets(field))
            || self.written.containers_total(field, self.resource).is_some();
        self.peak_indexes().map(|last| self.sum_at(last, field, values)).max().filter(|_| exists)
    }

    /// The indexes of the containers at whose start the pod's total may peak: each init container, and the last
    /// container.
    fn peak_indexes(&self) -> impl Iterator<Item = usize> {
        let containers = &self.written.containers;
        (0..containers.len())
            .filter(|index| containers[*index].role == Role::Init || index + 1 == containers.len())
    }

    /// The sum, in thousandths, over the containers that are running once the container at index `last` has
    /// started.
    fn sum_at(&self, last: usize, field: Field, values: &[i64]) -> i128 {
        let mut sized =
            self.desired_sizes.iter().zip(values).filter(|(desired, _)| desired.sets(field)).peekable();
        let started = self.written.containers.iter().enumerate().take(last + 1);
        let running = started.filter(|(index, container)| container.role != Role::Init || *index == last);
        let amounts =
            running.map(|(index, container)| match sized.next_if(|(desired, _)| desired.index == index) {
                Some((_, value)) => self.millis(*value),
                None => container.resources[field].get(self.resource).map_or(0, Quantity::millis),
            });
        amounts.sum()
    }

    fn per_container(&self, value: impl Fn(usize, &DesiredSize) -> i64) -> Vec<i64> {
        self.desired_sizes.iter().enumerate().map(|(i, desired)| value(i, desired)).collect()
    }

    fn millis(&self, amount: i64) -> i128 {
        i128::from(amount) * self.millis_per_amount
    }

    fn amount_down(&self, millis: i128) -> i64 {
        i64::try_from(millis.max(0) / self.millis_per_amount).unwrap_or(i64::MAX)
    }

    fn amount_up(&self, millis: i128) -> i64 {
        self.amount_down(millis + self.millis_per_amount - 1)
    }
}

impl TrackedAmounts<'_> {
    fn set(&mut self, i: usize, value: i64, source: &CapSource) {
        let Problem { written, desired_sizes, resource, .. } = self.problem;
        let wanted = std::mem::replace(&mut self.values[i], value);
        if wanted != value {
            let container = &written.containers[desired_sizes[i].index];
            self.caps.extend(Cap::between(container, *resource, self.field, wanted, value, source.clone()));
        }
    }

    /// Lowers the values until the sum of `field` is within `bound` at every point of the pod's start-up. They fall
    /// to the last list in `floors`, then to the list before it, and so on. Only the containers that count in a sum
    /// are lowered for it. A value counts as at least its element of `counted_at_least`, so it is not lowered below
    /// that element.
    fn shrink(
        &mut self,
        field: Field,
        bound: &Bound,
        floors: &[&[i64]],
        counted_at_least: &[i64],
        distribution: Distribution,
    ) {
        let problem = self.problem;
        for last in problem.peak_indexes() {
            let mut waypoints = self.waypoints(floors, i64::min);
            for (i, desired) in problem.desired_sizes.iter().enumerate() {
                let counts = desired.index <= last && desired.sets(field);
                let lowest = if counts { self.values[i].min(counted_at_least[i]) } else { self.values[i] };
                waypoints.iter_mut().for_each(|waypoint| waypoint[i] = waypoint[i].max(lowest));
            }
            self.move_along(&waypoints, distribution, &bound.source, |values| {
                let counted = problem.per_container(|i, _| values[i].max(counted_at_least[i]));
                problem.sum_at(last, field, &counted) <= bound.millis
            });
        }
    }

    /// Raises the values until they are `enough`. They rise to the last list in `ceilings`, then to the list before
    /// it, and so on.
    fn grow(&mut self, ceilings: &[&[i64]], source: &CapSource, enough: impl Fn(&[i64]) -> bool) {
        self.move_along(&self.waypoints(ceilings, i64::max), Distribution::Equal, source, enough);
    }

    /// Builds a path from `stops` to the current values. `clamp` keeps every stop at or below the current values
    /// (`min`), or at or above them (`max`).
    fn waypoints(&self, stops: &[&[i64]], clamp: fn(i64, i64) -> i64) -> Vec<Vec<i64>> {
        let clamped = stops
            .iter()
            .map(|stop| stop.iter().zip(&self.values).map(|(stop, value)| clamp(*stop, *value)).collect());
        clamped.chain([self.values.clone()]).collect()
    }

    fn move_along(
        &mut self,
        waypoints: &[Vec<i64>],
        distribution: Distribution,
        source: &CapSource,
        allowed: impl Fn(&[i64]) -> bool,
    ) {
        let reached = furthest_allowed(waypoints, distribution, &self.problem.by_name, allowed);
        reached.into_iter().enumerate().for_each(|(i, value)| self.set(i, value, source));
    }
}

impl DesiredSize {
    /// Whether sizing writes this field of the container.
    fn sets(&self, field: Field) -> bool {
        field == Field::Request || matches!(self.limit, LimitRule::Locked { .. } | LimitRule::Follows { .. })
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
