//! LimitRanges and pod-level resources: the defaults that they give, the bounds that they set, and
//! the API server's own test of a finished pod.

use super::{
    cap::{CapSource, RangeRule, Scope},
    rules::{Bound, Range, Rules},
};
use crate::model::{Field, LimitRange, Limits, PodSpec, Quantity, Resource};

/// Fills in the LimitRanges' defaults. The API server has not applied them to a template, or to a container that an
/// earlier webhook injected.
pub fn apply_defaults(spec: &mut PodSpec, ranges: &[&LimitRange]) {
    for container in &mut spec.containers {
        for range in ranges {
            container.resources.limits.fill_from(&range.containers.default);
            container.resources.requests.fill_from(&range.containers.default_request);
        }
    }
}

/// The bounds that LimitRanges and pod-level resources put on one resource of the pod.
pub fn rules(spec: &PodSpec, resource: Resource, ranges: &[&LimitRange]) -> Rules {
    let tightest = |scope| {
        let all = |rule| {
            bounds(ranges, scope, resource).filter(move |(kind, _)| *kind == rule).map(|(_, bound)| bound)
        };
        Range {
            min: all(RangeRule::Min).max_by_key(|bound| bound.millis),
            max: all(RangeRule::Max).min_by_key(|bound| bound.millis),
            ratio: all(RangeRule::Ratio).min_by_key(|bound| bound.millis),
        }
    };
    let mut rules =
        Rules { container: tightest(Scope::Container), pod: tightest(Scope::Pod), ..Rules::default() };
    // A LimitRange checks a pod-level value instead of the containers' total, so its pod maximum bounds the total
    // only if there is no pod-level value.
    for field in Field::ALL {
        match (field, pod_level(spec, field, resource)) {
            (_, None) => rules.totals.extend(rules.pod.max.clone().map(|max| (field, max))),
            (Field::Request, Some(_)) => {}
            (Field::Limit, bound) => rules.largest_limit = bound,
        }
    }
    rules.totals.extend(bound_on_total_request(spec, resource).map(|bound| (Field::Request, bound)));
    rules
}

/// The rule by which the API server would refuse the pod, if any. This function checks the solver's result, so it
/// deliberately does not use the solver's arithmetic.
pub fn violation(spec: &PodSpec, resource: Resource, ranges: &[&LimitRange]) -> Option<CapSource> {
    let broken_rule = |scope, request: Option<Quantity>, limit: Option<Quantity>| {
        let (request, limit) = (request.map(Quantity::millis), limit.map(Quantity::millis));
        let mut failing = bounds(ranges, scope, resource).filter(|(rule, bound)| match rule {
            RangeRule::Min => {
                request.is_none_or(|request| request < bound.millis)
                    || limit.is_some_and(|limit| limit < bound.millis)
            }
            RangeRule::Max => {
                limit.is_none_or(|limit| limit > bound.millis)
                    || request.is_some_and(|request| request > bound.millis)
            }
            RangeRule::Ratio => !bound.allows_ratio(limit.unwrap_or(0), request.unwrap_or(0)),
        });
        failing.next().map(|(_, bound)| bound.source)
    };
    let above = |bound: Option<Bound>, value: Option<Quantity>| {
        bound.filter(|bound| value.map(Quantity::millis) > Some(bound.millis)).map(|bound| bound.source)
    };
    let in_a_container = spec.containers.iter().find_map(|container| {
        let (request, limit) =
            (container.resources.requests.get(resource), container.resources.limits.get(resource));
        (limit.filter(|limit| request > Some(*limit)).map(CapSource::FixedLimit))
            .or_else(|| broken_rule(Scope::Container, request, limit))
            .or_else(|| above(pod_level(spec, Field::Limit, resource), limit.filter(|_| container.is_main())))
    });
    in_a_container
        .or_else(|| {
            above(bound_on_total_request(spec, resource), spec.containers_total(Field::Request, resource))
        })
        .or_else(|| {
            broken_rule(Scope::Pod, spec.total(Field::Request, resource), spec.total(Field::Limit, resource))
        })
}

/// The pod-level request, or else the pod-level limit. From Kubernetes 1.37, the API server sets a missing
/// pod-level request to the containers' total after the webhooks have run, and that total must be within the limit.
fn bound_on_total_request(spec: &PodSpec, resource: Resource) -> Option<Bound> {
    pod_level(spec, Field::Request, resource).or_else(|| pod_level(spec, Field::Limit, resource))
}

fn pod_level(spec: &PodSpec, field: Field, resource: Resource) -> Option<Bound> {
    spec.resources[field].get(resource).map(|bound| Bound::new(bound, CapSource::PodLevel { field, bound }))
}

fn bounds<'a>(
    ranges: &'a [&LimitRange],
    scope: Scope,
    resource: Resource,
) -> impl Iterator<Item = (RangeRule, Bound)> + 'a {
    ranges.iter().flat_map(move |range| {
        let Limits { min, max, max_limit_request_ratio: ratio, .. } = match scope {
            Scope::Container => &range.containers,
            Scope::Pod => &range.pods,
        };
        [(RangeRule::Min, min), (RangeRule::Max, max), (RangeRule::Ratio, ratio)].into_iter().filter_map(
            move |(rule, list)| {
                let bound = list.get(resource)?;
                Some((
                    rule,
                    Bound::new(
                        bound,
                        CapSource::LimitRange { name: range.key.name.clone(), scope, rule, bound },
                    ),
                ))
            },
        )
    })
}
