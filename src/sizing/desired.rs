//! The size that a VPA asks for one container, before LimitRanges, quotas and nodes are considered.

use std::collections::BTreeMap;

use super::{
    Sizer,
    cap::{Cap, CapSource, LimitStays},
    limits::{LimitBound, LimitBounds},
};
use crate::{
    api::{Condition, ContainerPolicy, CpuBoost, LimitPolicy, LowConfidence, UpdateMode, Vpa},
    cluster::Originals,
    model::{Container, Field, Name, Owner, PerResource, Pod, PodSpec, Quantity, Resource, Role},
};

/// The desired size of one resource of one container. Amounts are millicores or bytes.
#[derive(Clone)]
pub struct DesiredSize {
    /// The container's index in [`PodSpec::containers`].
    pub index: usize,
    pub written_request: i64,
    pub min_allowed: i64,
    pub max_allowed: i64,
    pub target: i64,
    /// The target, or more with a start-up boost.
    pub request: i64,
    /// The request is a multiple of this: 1000 for a container that keeps whole cores, and otherwise 1.
    pub granularity: i64,
    pub limit: LimitRule,
    pub limit_bounds: LimitBounds,
    /// A limit that follows its request stays at least this high, even if requests must be lowered to allow it.
    /// This is never above the written limit, so a pod that is valid as written can always meet it.
    pub least_limit: i64,
}

/// How a container's limit changes with its request.
#[derive(Clone, Copy)]
pub enum LimitRule {
    /// The container has no limit, and none is added.
    Absent,
    /// The limit stays as written, under `RequestsOnly`.
    Fixed(Quantity),
    /// The limit always equals the request, so that the pod stays Guaranteed. It should be at least `lowest`.
    Locked { lowest: i64 },
    /// The limit follows the request according to `policy`. It should stay at least `need`, even if the request is
    /// capped.
    Follows { written: i64, policy: LimitPolicy, need: i64 },
}

/// The sizes of the pods of one controller.
#[derive(Default)]
pub struct SizesGiven {
    /// By container, the largest requests that a VPA has given.
    largest: BTreeMap<Name, PerResource<i64>>,
    /// Some pod still has its written size.
    has_unsized_pod: bool,
}

impl Sizer<'_> {
    /// The desired sizes for one resource in container order, and the caps that applied to them.
    pub(super) fn desired_sizes(
        &self,
        vpa: &Vpa,
        pod: &Pod,
        written: &PodSpec,
        resource: Resource,
    ) -> (Vec<DesiredSize>, Vec<Cap>) {
        let is_guaranteed = written.is_guaranteed_by_containers();
        let mut caps = Vec::new();
        let containers =
            written.containers.iter().enumerate().filter(|(_, container)| container.role != Role::Init);
        let desired_sizes = containers.filter_map(|(index, container)| {
            let policy = vpa.policy(&container.name);
            let boost = vpa
                .boost(&container.name)
                .filter(|_| self.is_for_admission && resource == Resource::Cpu && !policy.is_off());
            DesiredSizeBuilder { sizer: self, vpa, pod, container, policy, boost, resource, caps: &mut caps }
                .build(index, is_guaranteed)
        });
        (desired_sizes.collect(), caps)
    }

    /// The lowest request that shrinks nothing. It applies while confidence in the recommendation is low.
    fn low_confidence_request(
        &self,
        low_confidence: LowConfidence,
        pod: &Pod,
        container: &Container,
        resource: Resource,
    ) -> i64 {
        let written = container.resources.requests.amount(resource).unwrap_or(0);
        let Some(controller) = pod.controller.as_deref() else { return written };
        let mut by_controller = self.sizes_given.borrow_mut();
        let sizes =
            by_controller.entry(controller.clone()).or_insert_with(|| self.sizes_given_to(controller));
        let given = sizes.largest.get(&container.name).map_or(0, |sizes| sizes[resource]);
        // The running pods were sized from a full history. A gap in the samples does not invalidate that size, so a
        // new pod need not grow back to the written size.
        let keeps_given_size =
            low_confidence == LowConfidence::NoRecentUsage && given > 0 && !sizes.has_unsized_pod;
        if keeps_given_size { given } else { given.max(written) }
    }

    /// Terminating pods count too, because their replacements are the pods that must not shrink.
    fn sizes_given_to(&self, controller: &Owner) -> SizesGiven {
        let mut sizes = SizesGiven::default();
        for pod in
            self.cluster.pods_of(controller).iter().filter(|pod| pod.node.is_some() && !pod.is_finished())
        {
            let annotations = [Pod::SIZED_AT_ADMISSION, Originals::ANNOTATION];
            if annotations.iter().all(|key| pod.annotations.get(key).is_none()) {
                sizes.has_unsized_pod = true;
                continue;
            }
            let is_boosted = pod.annotations.iter().any(|(key, _)| key.starts_with(Pod::BOOSTED));
            for resource in
                Resource::ALL.into_iter().filter(|resource| !(is_boosted && *resource == Resource::Cpu))
            {
                for container in pod.spec.running() {
                    let largest = &mut sizes.largest.entry(container.name.clone()).or_default()[resource];
                    *largest = container.resources.requests.amount(resource).unwrap_or(0).max(*largest);
                }
            }
        }
        sizes
    }
}

struct DesiredSizeBuilder<'a, 'cluster> {
    sizer: &'a Sizer<'cluster>,
    vpa: &'a Vpa,
    pod: &'a Pod,
    container: &'a Container,
    policy: &'a ContainerPolicy,
    boost: Option<&'a CpuBoost>,
    resource: Resource,
    caps: &'a mut Vec<Cap>,
}

impl DesiredSizeBuilder<'_, '_> {
    /// Returns `None` if this resource of the container stays as written.
    fn build(mut self, index: usize, is_guaranteed: bool) -> Option<DesiredSize> {
        let Self { sizer, vpa, pod, policy, resource, container, .. } = self;
        let written_request = container.resources.requests.amount(resource).unwrap_or(0);
        let mut limit_bounds = sizer.limit_bounds(vpa, pod, container, resource);
        let proven = sizer
            .proven_limit(vpa, pod, container, resource, is_guaranteed)
            .filter(|_| policy.controls_limits());
        let recommended = self.recommended(written_request, limit_bounds.request_ceiling.as_ref());
        let (mut target, need) = recommended.unwrap_or((written_request, 0));
        let is_locked = is_guaranteed && policy.controls_limits();
        // Whole cores let a node with the static CPU policy pin the container.
        let keeps_whole_cores = is_locked && resource == Resource::Cpu && written_request % CORE == 0;
        let lowest = vpa.limit_evidence.lowest(&container.name, resource);
        // Of equal floors the last one is named, and the others last longer than this one.
        limit_bounds.floors.splice(..0, proven);
        if is_locked && recommended.is_some() {
            target = self.guaranteed_request(target, lowest, written_request, &limit_bounds);
        }
        if keeps_whole_cores {
            target = self.in_whole_cores(target, policy.bound(resource, i64::MAX).max(written_request));
        }
        // `plimsoll export` writes such a request, and there is then nothing left to change.
        if written_request == resource.rounded_up(target)
            && is_locked == is_guaranteed
            && written_request <= policy.bound(resource, i64::MAX)
        {
            target = written_request;
        }
        let request = self.boosted(target);
        if recommended.is_none() && request == target {
            return None;
        }

        let limit = match container.resources.limits.get(resource) {
            None => LimitRule::Absent,
            Some(limit) if !limit.is_positive() => {
                return self.leave_as_written(request, CapSource::FixedLimit(limit));
            }
            Some(limit) if is_guaranteed && !policy.controls_limits() => {
                let source = match target > written_request {
                    true => CapSource::FixedLimit(limit),
                    false => CapSource::Guaranteed(LimitStays::RequestsOnly),
                };
                return self
                    .leave_as_written(if target == written_request { request } else { target }, source);
            }
            Some(limit) if !policy.controls_limits() => LimitRule::Fixed(limit),
            Some(_) if is_guaranteed => {
                let floor = limit_bounds.highest_floor().map_or(0, |floor| floor.amount);
                LimitRule::Locked { lowest: lowest.unwrap_or(written_request).max(floor) }
            }
            Some(limit) => {
                let written = resource.amount(limit);
                // A need beyond maxAllowed keeps a limit from falling but does not raise it, because people set
                // maxAllowed to contain a memory leak.
                let need = if resource == Resource::Memory { target.max(need.min(written)) } else { 0 };
                LimitRule::Follows { written, policy: sizer.settings.limit_policy(vpa, resource), need }
            }
        };
        let request = match limit {
            // A request equal to its limit could make the pod Guaranteed. A resize cannot change the QoS class, so
            // the boost could then never be removed.
            LimitRule::Fixed(limit) if request > target && request >= resource.amount(limit) => self
                .record_cap(request, (resource.amount(limit) - 1).max(target), CapSource::FixedLimit(limit)),
            _ => request,
        };
        let (min_allowed, max_allowed) = (policy.bound(resource, 0), policy.bound(resource, i64::MAX));
        let least_limit = match limit {
            LimitRule::Follows { written, policy: LimitPolicy::Floor, .. } => written,
            LimitRule::Follows { written, .. } => {
                limit_bounds.highest_floor().map_or(0, |floor| floor.amount.min(written))
            }
            _ => 0,
        };
        Some(DesiredSize {
            index,
            written_request,
            min_allowed,
            max_allowed,
            target,
            request,
            granularity: if keeps_whole_cores { CORE } else { 1 },
            limit,
            limit_bounds,
            least_limit,
        })
    }

    /// A Guaranteed container's request equals its limit, so every floor on the limit is a floor on the request
    /// too. Without a `lowest` limit, the container does not shrink.
    fn guaranteed_request(
        &mut self,
        target: i64,
        lowest: Option<i64>,
        written: i64,
        bounds: &LimitBounds,
    ) -> i64 {
        let source = match (lowest, self.resource) {
            (None, _) if self.vpa.status.holds(Condition::SIGNALS_UNAVAILABLE) => {
                CapSource::Guaranteed(LimitStays::NoSignals)
            }
            (None, _) => {
                CapSource::Guaranteed(LimitStays::NoProofYet(self.sizer.settings.sizing.lower_limits_after))
            }
            (Some(_), Resource::Cpu) => CapSource::GuaranteedCpu,
            (Some(_), Resource::Memory) => CapSource::KnownNeed,
        };
        let kept = self.record_cap(target, target.max(lowest.unwrap_or(written).min(written)), source);
        bounds
            .highest_floor()
            .map_or(kept, |floor| self.record_cap(kept, kept.max(floor.amount), floor.source.clone()))
    }

    /// Rounds up to whole cores, or down if rounding up would exceed `most`.
    fn in_whole_cores(&mut self, millicores: i64, most: i64) -> i64 {
        let rounded = millicores.saturating_add(CORE - 1).min(most) / CORE * CORE;
        self.record_cap(millicores, rounded, CapSource::WholeCores)
    }

    /// Returns the target within the VPA's container policy, even if the status ignores that policy, and the need,
    /// which is the target before any policy. `None` if the VPA does not size this resource.
    fn recommended(&mut self, written_request: i64, ceiling: Option<&LimitBound>) -> Option<(i64, i64)> {
        let Self { sizer, vpa, pod, policy, resource, container, .. } = *self;
        let name = &container.name;
        let target = sizer.target(vpa, name, resource).filter(|_| vpa.mode() != UpdateMode::Off)?;
        if let Some(hpa) = sizer
            .cluster
            .hpa_depending_on(pod, name, resource)
            .filter(|_| !sizer.settings.is_sized_for_hpa(vpa, resource))
        {
            self.record_cap(target, written_request, CapSource::Hpa(hpa.key.name.clone()));
            return None;
        }
        let recommendation = vpa.status.container(name)?;
        let published = recommendation.target.amount(resource)?;
        let uncapped = recommendation.uncapped_target.amount(resource).unwrap_or(published);
        let unbounded =
            [uncapped, published].into_iter().find(|amount| policy.bound(resource, *amount) == target);
        let wanted = unbounded.unwrap_or(target);
        self.record_cap(
            wanted,
            target,
            if wanted < target { CapSource::MinAllowed } else { CapSource::MaxAllowed },
        );

        let mut target = ceiling
            .map_or(target, |most| self.record_cap(target, target.min(most.amount), most.source.clone()));
        if let Some(low_confidence) = sizer.settings.low_confidence(vpa, resource) {
            let least = policy
                .bound(resource, sizer.low_confidence_request(low_confidence, pod, container, resource));
            target = self.record_cap(target, target.max(least), CapSource::LowConfidence(low_confidence));
        }
        for hold in sizer.holds(vpa, container, resource, Field::Request) {
            target = self.record_cap(target, target.max(policy.bound(resource, hold.amount)), hold.source);
        }
        Some((target, uncapped.max(published)))
    }

    fn boosted(&mut self, base: i64) -> i64 {
        let Some(boost) = self.boost else { return base };
        let wanted = boost.apply(base);
        match Resource::Cpu.amount_down(self.sizer.settings.sizing.max_cpu_boost) {
            _ if self.container.restarts_for.cpu => self.record_cap(wanted, base, CapSource::BoostRestarts),
            0 => wanted,
            most => self.record_cap(wanted, wanted.min(most).max(base), CapSource::MaxBoost),
        }
    }

    /// Records why the request stays as written instead of becoming `wanted`.
    fn leave_as_written(&mut self, wanted: i64, source: CapSource) -> Option<DesiredSize> {
        self.record_cap(wanted, self.container.resources.requests.amount(self.resource).unwrap_or(0), source);
        None
    }

    /// Records a cap if `given` differs from `wanted`, and returns `given`.
    fn record_cap(&mut self, wanted: i64, given: i64, source: CapSource) -> i64 {
        self.caps.extend(Cap::between(self.container, self.resource, Field::Request, wanted, given, source));
        given
    }
}

const CORE: i64 = 1000;
