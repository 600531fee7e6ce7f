//! What a VPA asks for one container, before anything outside the VPA has a say.

use std::collections::BTreeMap;

use super::{
    BOOST_ANNOTATION, Sizer, UPDATES_ANNOTATION,
    cap::{Cap, Source},
};
use crate::{
    api::{Condition, ContainerPolicy, CpuBoost, LimitPolicy, UpdateMode, Vpa},
    cluster::Originals,
    model::{Container, Field, Name, PerResource, Pod, PodSpec, Qos, Quantity, Resource, Role},
};

/// For one resource. Amounts are millicores or bytes.
#[derive(Clone)]
pub struct Wish {
    /// The container's place in [`PodSpec::containers`].
    pub index: usize,
    pub written_request: i64,
    pub min_allowed: i64,
    pub max_allowed: i64,
    pub target: i64,
    /// The target, or more with a start-up boost.
    pub request: i64,
    pub limit: Limit,
}

#[derive(Clone, Copy)]
pub enum Limit {
    Absent,
    Fixed(Quantity),
    /// Always equal to the request, so that the pod stays Guaranteed.
    Locked,
    /// `need` is the least that it should be, whatever becomes of the request.
    Follows {
        written: i64,
        policy: LimitPolicy,
        need: i64,
    },
}

/// By container, the largest requests that a VPA has given to the pods of one controller.
pub type SizesGiven = BTreeMap<Name, PerResource<i64>>;

impl Sizer<'_> {
    /// The wishes for one resource in container order, and the caps that shaped them.
    pub(super) fn wishes(
        &self,
        vpa: &Vpa,
        pod: &Pod,
        written: &PodSpec,
        resource: Resource,
    ) -> (Vec<Wish>, Vec<Cap>) {
        let is_guaranteed = written.qos() == Qos::Guaranteed && !written.has_pod_level_resources();
        let mut caps = Vec::new();
        let containers =
            written.containers.iter().enumerate().filter(|(_, container)| container.role != Role::Init);
        let wishes = containers.filter_map(|(index, container)| {
            let policy = vpa.policy(&container.name);
            let boost = vpa
                .boost(&container.name)
                .filter(|_| self.boosts && resource == Resource::Cpu && !policy.is_off());
            Wisher { sizer: self, vpa, pod, container, policy, boost, resource, caps: &mut caps }
                .wish(index, is_guaranteed)
        });
        (wishes.collect(), caps)
    }

    /// A pod on its way out counts: its replacement is the one that must not shrink.
    fn largest_given(&self, pod: &Pod, container: &Name, resource: Resource) -> i64 {
        let Some(controller) = pod.controller.as_deref() else { return 0 };
        let mut known = self.sizes_given.borrow_mut();
        let sizes = known.entry(controller.clone()).or_insert_with(|| {
            let mut sizes = SizesGiven::new();
            let siblings = self
                .cluster
                .pods_of(controller)
                .into_iter()
                .filter(|it| it.node.is_some() && !it.is_finished());
            let marks = [UPDATES_ANNOTATION, Originals::ANNOTATION];
            for sibling in siblings.filter(|it| marks.iter().any(|mark| it.annotations.get(mark).is_some())) {
                let is_boosted = sibling.annotations.iter().any(|(key, _)| key.starts_with(BOOST_ANNOTATION));
                let resources = Resource::ALL.into_iter().filter(|it| !(is_boosted && *it == Resource::Cpu));
                for (resource, container) in
                    resources.flat_map(|it| std::iter::repeat(it).zip(sibling.spec.running()))
                {
                    let largest = &mut sizes.entry(container.name.clone()).or_default()[resource];
                    *largest = container.resources.requests.amount(resource).unwrap_or(0).max(*largest);
                }
            }
            sizes
        });
        sizes.get(container).map_or(0, |sizes| sizes[resource])
    }
}

struct Wisher<'a, 'cluster> {
    sizer: &'a Sizer<'cluster>,
    vpa: &'a Vpa,
    pod: &'a Pod,
    container: &'a Container,
    policy: &'a ContainerPolicy,
    boost: Option<&'a CpuBoost>,
    resource: Resource,
    caps: &'a mut Vec<Cap>,
}

impl Wisher<'_, '_> {
    fn wish(mut self, index: usize, is_guaranteed: bool) -> Option<Wish> {
        let Self { policy, resource, container, .. } = self;
        let written_request = container.resources.requests.amount(resource).unwrap_or(0);
        let recommended = self.recommended(written_request);
        let (target, need) = recommended.unwrap_or((written_request, 0));
        let request = self.boosted(target);
        if recommended.is_none() && request == target {
            return None;
        }

        let limit = match container.resources.limits.get(resource) {
            None => Limit::Absent,
            Some(limit) if !limit.is_positive() => return self.leave(request, Source::FixedLimit(limit)),
            Some(limit) if is_guaranteed && !policy.controls_limits() => {
                let source =
                    if target > written_request { Source::FixedLimit(limit) } else { Source::Guaranteed };
                return self.leave(if target == written_request { request } else { target }, source);
            }
            Some(limit) if !policy.controls_limits() => Limit::Fixed(limit),
            Some(_) if is_guaranteed => Limit::Locked,
            Some(limit) => {
                let written = resource.amount(limit);
                // Beyond maxAllowed, need keeps a limit from falling but does not raise it:
                // maxAllowed is how people contain a leak.
                let need = if resource == Resource::Memory { target.max(need.min(written)) } else { 0 };
                let policy = self
                    .vpa
                    .limit_policy(resource)
                    .unwrap_or(self.sizer.settings.sizing.limit_policy[resource]);
                Limit::Follows { written, policy, need }
            }
        };
        let request = match limit {
            // At its limit the pod could turn Guaranteed, and then the boost could not be taken back.
            Limit::Fixed(limit) if request > target && request >= resource.amount(limit) => {
                self.step(request, (resource.amount(limit) - 1).max(target), Source::FixedLimit(limit))
            }
            _ => request,
        };
        let (min_allowed, max_allowed) = (policy.bound(resource, 0), policy.bound(resource, i64::MAX));
        Some(Wish { index, written_request, min_allowed, max_allowed, target, request, limit })
    }

    /// The target within the policy, whatever the status holds, and the need before any policy.
    fn recommended(&mut self, written_request: i64) -> Option<(i64, i64)> {
        let Self { sizer, vpa, pod, policy, resource, container, .. } = *self;
        let name = &container.name;
        let target = sizer.target(vpa, name, resource).filter(|_| vpa.mode() != UpdateMode::Off)?;
        if let Some(hpa) =
            sizer.cluster.hpa_depending_on(pod, name, resource).filter(|_| !vpa.overrides_hpa())
        {
            self.step(target, written_request, Source::Hpa(hpa.key.name.clone()));
            return None;
        }
        let recommendation = vpa.status.container(name)?;
        let published = recommendation.target.amount(resource)?;
        let uncapped = recommendation.uncapped_target.amount(resource).unwrap_or(published);
        let unbounded =
            [uncapped, published].into_iter().find(|amount| policy.bound(resource, *amount) == target);
        let wanted = unbounded.unwrap_or(target);
        self.step(wanted, target, if wanted < target { Source::MinAllowed } else { Source::MaxAllowed });

        let mut least = 0;
        if sizer.settings.forbids_shrinking(vpa) {
            least = policy.bound(resource, written_request.max(sizer.largest_given(pod, name, resource)));
        }
        let doubt = if vpa.status.holds(Condition::FETCHING_HISTORY) {
            Source::FetchingHistory
        } else {
            Source::LowConfidence
        };
        Some((self.step(target, target.max(least), doubt), uncapped.max(published)))
    }

    fn boosted(&mut self, base: i64) -> i64 {
        let Some(boost) = self.boost else { return base };
        let wanted = boost.apply(base);
        match Resource::Cpu.amount_down(self.sizer.settings.sizing.max_cpu_boost) {
            _ if self.container.restarts_for.cpu => self.step(wanted, base, Source::BoostRestarts),
            0 => wanted,
            most => self.step(wanted, wanted.min(most).max(base), Source::MaxBoost),
        }
    }

    fn leave(&mut self, wanted: i64, source: Source) -> Option<Wish> {
        self.step(wanted, self.container.resources.requests.amount(self.resource).unwrap_or(0), source);
        None
    }

    fn step(&mut self, wanted: i64, given: i64, source: Source) -> i64 {
        self.caps.extend(Cap::between(
            self.container,
            self.resource,
            Field::Request,
            (wanted, given),
            source,
        ));
        given
    }
}
