//! How low and how high one container's limit may go, whatever the limit policy says.
//!
//! Requests cost money and limits do not, so whenever a lower limit might be unsafe, the limit stays up.

use super::{Sizer, cap::CapSource};
use crate::{
    api::Vpa,
    model::{Container, Field, Heap, Pod, PodSpec, Resource},
};

/// Millicores or bytes, with the reason for the bound.
#[derive(Clone)]
pub struct LimitBound {
    pub amount: i64,
    pub source: CapSource,
}

/// The bounds on one resource of a container.
#[derive(Clone, Default)]
pub struct LimitBounds {
    /// The limit is at least each of these.
    pub floors: Vec<LimitBound>,
    /// The limit does not follow its request beyond this.
    pub ceiling: Option<LimitBound>,
    /// The request does not follow its target beyond this.
    pub request_ceiling: Option<LimitBound>,
}

impl LimitBounds {
    pub fn highest_floor(&self) -> Option<&LimitBound> {
        self.floors.iter().max_by_key(|floor| floor.amount)
    }
}

/// OOM kills raise a size to at most this many times the written one.
pub const KILL_GROWTH_FACTOR: i64 = 8;

/// Whether a memory limit has been lowered to less than its container's declared heap needs.
pub fn cuts_into_a_heap(written: &PodSpec, sized: &PodSpec) -> bool {
    written.containers.iter().zip(&sized.containers).any(|(written, sized)| {
        let least = written.program.heap.map(Heap::least_limit).min(written.limit(Resource::Memory));
        sized.limit(Resource::Memory) < least
    })
}

impl Sizer<'_> {
    /// `container` must hold the written values.
    pub(super) fn limit_bounds(
        &self,
        vpa: &Vpa,
        pod: &Pod,
        container: &Container,
        resource: Resource,
    ) -> LimitBounds {
        let policy = vpa.policy(&container.name);
        let mut bounds = if resource == Resource::Memory {
            self.bounds_after_kills(vpa, container)
        } else {
            LimitBounds::default()
        };
        let Some(written) = container.limit(resource).filter(|_| policy.controls_limits()) else {
            return bounds;
        };
        let evidence = vpa.limit_evidence.of(&container.name);
        let mut add_floor = |amount: i64, source| bounds.floors.push(LimitBound { amount, source });
        if evidence.is_some_and(|evidence| evidence.restart_loop.is_some()) {
            add_floor(written, CapSource::RestartLoop);
        }
        // On Windows nothing would report that a limit is too low.
        if self.settings.lowers_limits(vpa, resource) && self.cluster.runs_on_windows(pod) {
            add_floor(written, CapSource::Windows);
        }
        // People set maxAllowed to contain a leak or a busy loop. So no evidence raises a limit beyond maxAllowed times the
        // written ratio of limit to request.
        let request = container.resources.requests.amount(resource).filter(|request| *request > 0);
        let at_max_allowed = policy.max(resource).map_or(i64::MAX, |max| {
            let scaled = i128::from(max) * i128::from(written) / i128::from(request.unwrap_or(written));
            i64::try_from(scaled).unwrap_or(i64::MAX).max(written)
        });
        for hold in self.holds(vpa, container, resource, Field::Limit) {
            add_floor(hold.amount.min(at_max_allowed), hold.source);
        }
        if resource == Resource::Cpu {
            let throttling = vpa.limit_evidence.throttling(&container.name);
            throttling
                .into_iter()
                .for_each(|it| add_floor(it.least_limit.min(at_max_allowed), CapSource::Throttled));
            return bounds;
        }

        if let Some(peak) = evidence.and_then(|evidence| evidence.peak) {
            add_floor(peak.least_limit.min(at_max_allowed), CapSource::KnownNeed);
        }
        if let Some(heap) = container.program.heap {
            let bytes = if let Heap::Bytes(bytes) = heap { Some(resource.quantity(bytes)) } else { None };
            let least = heap.least_limit();
            // A written limit that is too low for the heap is not raised, but a limit that has already grown is not
            // lowered again.
            let current = if least > written { self.limit_of_replicas(pod, container) } else { written };
            add_floor(least.min(current), CapSource::DeclaredHeap(bytes));
        }
        let kill = evidence.and_then(|evidence| evidence.oom_kill);
        if kill.is_some() {
            add_floor(written, CapSource::OomKill);
        }
        if container.program.reads_limit.memory {
            // This process's usage follows its limit, so a limit that followed usage would grow without end. Only
            // an OOM kill or minAllowed raises the limit.
            add_floor(self.limit_of_replicas(pod, container).min(at_max_allowed), CapSource::SizedFromLimit);
            let after_kill = kill.map_or(0, |kill| kill.next_limit).min(at_max_allowed);
            let kill_bound = bounds.ceiling.take().filter(|bound| bound.amount < after_kill);
            add_floor(kill_bound.as_ref().map_or(after_kill, |bound| bound.amount), CapSource::OomKill);
            let amount = bounds.highest_floor().map_or(written, |floor| floor.amount);
            let fixed = LimitBound {
                amount: amount.max(policy.min(resource).unwrap_or(0)),
                source: kill_bound.map_or(CapSource::SizedFromLimit, |bound| bound.source),
            };
            let tighter = bounds.request_ceiling.take().filter(|bound| bound.amount < fixed.amount);
            bounds.request_ceiling = tighter.or(Some(fixed.clone()));
            bounds.ceiling = Some(fixed);
        }
        bounds
    }

    /// The highest memory limit of a container: as written, in this pod, or in any of its replicas. A replica with
    /// a different written limit does not count, so that an edit of the template takes effect.
    fn limit_of_replicas(&self, pod: &Pod, written: &Container) -> i64 {
        let limit_in = |spec: &PodSpec| spec.container(&written.name)?.limit(Resource::Memory);
        let replicas =
            self.cluster.replicas_of(pod).filter(|replica| !replica.is_finished()).take(REPLICAS_TO_LOOK_AT);
        let pods = replicas.map(|replica| &**replica).chain(self.is_cached(pod).then_some(pod));
        let written = written.limit(Resource::Memory);
        let highest = pods.fold(written, |highest, pod| match limit_in(pod.applied()) {
            limit if limit > highest && limit_in(&self.written(pod)) == written => limit,
            _ => highest,
        });
        highest.unwrap_or(0)
    }

    /// The ceilings on memory while a container has a recent OOM kill and its VPA has no `maxAllowed`. They are
    /// never below the size at which the container was killed, or below its known peak.
    pub(super) fn bounds_after_kills(&self, vpa: &Vpa, container: &Container) -> LimitBounds {
        let policy = vpa.policy(&container.name);
        let evidence =
            vpa.limit_evidence.of(&container.name).filter(|_| policy.max(Resource::Memory).is_none());
        let Some((evidence, kill)) = evidence.and_then(|evidence| Some((evidence, evidence.oom_kill?)))
        else {
            return LimitBounds::default();
        };
        let pod_minimum = Resource::Memory.amount(self.settings.recommender.memory.pod_minimum);
        let without_kills =
            evidence.peak.map_or(0, |peak| peak.least_limit).max(policy.bound(Resource::Memory, pod_minimum));
        let bound = |written: i64, when_killed: i64| LimitBound {
            amount: written.saturating_mul(KILL_GROWTH_FACTOR).max(when_killed).max(without_kills),
            source: CapSource::OomKillBound,
        };
        let written_request =
            container.resources.requests.amount(Resource::Memory).filter(|request| *request > 0);
        let mut request_ceiling = bound(written_request.unwrap_or(pod_minimum), kill.request);
        let ceiling = container.limit(Resource::Memory).map(|written| bound(written, kill.limit));
        request_ceiling.amount =
            ceiling.iter().fold(request_ceiling.amount, |most, limit| most.min(limit.amount));
        LimitBounds { floors: Vec::new(), ceiling, request_ceiling: Some(request_ceiling) }
    }
}

/// Replicas mostly have the same size, and an admission must not take longer in a large workload.
const REPLICAS_TO_LOOK_AT: usize = 32;
