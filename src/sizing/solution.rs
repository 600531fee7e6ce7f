//! Runs the solver for both resources, and checks the result as the API server will.

use super::{
    Cap, CapSource, QuotaEntry, Sizer, Untouched,
    desired::DesiredSize,
    limit_range, limits, quota,
    rules::{Bound, Rules},
    solver,
};
use crate::model::{Field, PerResource, Pod, PodSpec, Resource};

/// The solver's inputs for one resource of one pod.
pub struct ResourceSizing {
    pub desired_sizes: Vec<DesiredSize>,
    /// The caps that applied before the solver ran, such as `maxAllowed`.
    pub policy_caps: Vec<Cap>,
    pub rules: Rules,
}

impl Sizer<'_> {
    /// Solves, checks the result as the API server will, and reverts each resource that would be refused.
    pub(super) fn checked_solution(
        &self,
        pod: &Pod,
        written: &PodSpec,
        sizings: &PerResource<ResourceSizing>,
        allowances: &[(QuotaEntry, Bound)],
    ) -> Result<(PodSpec, PerResource<Vec<Cap>>), Untouched> {
        let ranges = self.limit_ranges(pod);
        let refusal = |spec: &PodSpec, resource| {
            let mut own = allowances.iter().filter(|(quota_entry, _)| quota_entry.resource == resource);
            let exceeded = own.find(|(quota_entry, allowance)| quota_entry.charge(spec) > allowance.millis);
            limit_range::violation(spec, resource, &ranges)
                .or(exceeded.map(|(_, allowance)| allowance.source.clone()))
        };
        let (mut spec, mut caps) = solve(written, sizings);
        // The solver cuts a limit below its heap only if the pod is refused as written too. Such a pod is left
        // untouched, because sizing would get it admitted with too little memory for its heap.
        if limits::cuts_into_a_heap(written, &spec)
            && let Some(source) = refusal(written, Resource::Memory)
        {
            return Err(Untouched::NoValidSize(source));
        }
        for resource in Resource::ALL {
            if let Some(source) = refusal(&spec, resource) {
                if refusal(written, resource).is_some() {
                    return Err(Untouched::NoValidSize(source));
                }
                caps[resource] = revert_to_written(&mut spec, written, resource, &sizings[resource], &source);
            }
        }
        let mut quotas = self.cluster.quotas_in(&pod.key.namespace);
        if let Some(source) = quotas.find_map(|quota| quota::refusal_on_entering_scope(quota, written, &spec))
        {
            caps = PerResource::from_fn(|resource| {
                revert_to_written(&mut spec, written, resource, &sizings[resource], &source)
            });
        }
        Ok((spec, caps))
    }
}

impl ResourceSizing {
    /// Bounds the pod's total request or limit, unless a pod-level value already fixes that total. `bound` includes
    /// the pod's overhead.
    pub fn bound_whole_pod(&mut self, written: &PodSpec, field: Field, resource: Resource, bound: &Bound) {
        if written.resources[field].get(resource).is_none() {
            let has_overhead = field == Field::Request
                || written.total(field, resource).is_some_and(|total| total.is_positive());
            let overhead = written.overhead.get(resource).filter(|_| has_overhead).unwrap_or_default();
            self.rules
                .totals
                .push((field, Bound { millis: bound.millis - overhead.millis(), ..bound.clone() }));
            // The tightest bound is applied first, so that the caps name only that bound.
            self.rules.totals.sort_by_key(|(_, bound)| bound.millis);
        }
    }
}

pub fn solve(written: &PodSpec, sizings: &PerResource<ResourceSizing>) -> (PodSpec, PerResource<Vec<Cap>>) {
    let mut spec = written.clone();
    let caps = PerResource::from_fn(|resource| {
        let ResourceSizing { desired_sizes, policy_caps, rules } = &sizings[resource];
        [policy_caps.clone(), solver::solve(&mut spec, resource, desired_sizes, rules)].concat()
    });
    (spec, caps)
}

/// Reverts one resource to its written values, and returns the caps that say why.
pub fn revert_to_written(
    spec: &mut PodSpec,
    written: &PodSpec,
    resource: Resource,
    sizing: &ResourceSizing,
    source: &CapSource,
) -> Vec<Cap> {
    let mut caps = sizing.policy_caps.clone();
    for desired in &sizing.desired_sizes {
        let container = &written.containers[desired.index];
        for field in Field::ALL {
            spec.containers[desired.index].resources[field]
                .set(resource, container.resources[field].get(resource));
        }
        caps.extend(Cap::between(
            container,
            resource,
            Field::Request,
            desired.request,
            desired.written_request,
            source.clone(),
        ));
    }
    caps
}
