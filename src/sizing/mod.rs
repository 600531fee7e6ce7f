//! Computes the size that a pod would be given if it were created now.
//!
//! The webhook, the updater, the scaler and `plan` all use [`Sizer`], so they cannot disagree. It reads only
//! watched objects, so every replica of plimsoll gives the same answer.
//!
//! `desired` computes the size that the VPA asks for, within the bounds from `limits`. `limit_range`, `quota` and
//! `ceiling` turn LimitRanges, ResourceQuotas and node sizes into `rules`, and `solver` meets all the rules
//! together. The result is then checked as the API server will check it, and a resource that fails keeps its
//! written values.
//!
//! "Written" always means the value that a pod would have without plimsoll. A [`Cap`] records each step by which a
//! value moved away from the VPA's target, whether up or down.

mod cap;
mod ceiling;
mod change;
mod curve;
mod desired;
mod holds;
mod ledger;
mod limit_range;
mod limits;
mod preconditions;
mod quota;
mod rooms;
mod rules;
mod search;
mod share;
mod solution;
mod solver;
mod status;
#[cfg(test)]
mod tests;
mod untouched;

use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeMap,
    sync::Arc,
};

pub use cap::{Cap, CapSource};
pub use change::{Change, changes, originals};
pub use ledger::Ledgers;
use quota::QuotaRoom;
pub use quota::{QuotaEntry, quota_charge};
pub use untouched::Untouched;

use self::{
    desired::{DesiredSize, LimitRule, SizesGiven},
    rooms::NodeRooms,
    rules::Bound,
    share::{PodToSize, ThreeSizes},
    solution::{ResourceSizing, revert_to_written, solve},
};
use crate::{
    api::{UpdateMode, Vpa},
    cluster::{Cluster, Originals},
    config::Settings,
    model::{
        Container, Field, LimitRange, Name, Node, Owner, PerResource, Pod, PodSpec, Quantity, Resource,
        ResourceName, ResourceQuota,
    },
    state::PauseReason,
};

/// Sizes pods against one snapshot of the cluster. Reuse it for a whole pass, because it caches each namespace's
/// quota charges.
pub struct Sizer<'a> {
    cluster: &'a Cluster,
    settings: &'a Settings,
    /// Only a new pod gets a start-up boost, and is held at the limits that a canary has proven.
    is_for_admission: bool,
    is_in_place: bool,
    /// Whether a pod's size must fit the node that the pod runs on.
    stays_on_node: bool,
    ledgers: RefCell<Ledgers>,
    rooms: NodeRooms<'a>,
    /// The node that each group would add.
    next_nodes: OnceCell<Vec<Node>>,
    /// The last running pod that was sized, and its result. Its replicas usually come next and reuse the result.
    last_sized: RefCell<Option<(&'a Pod, Result<SizedPod, Untouched>)>>,
    sizes_given: RefCell<BTreeMap<Owner, SizesGiven>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SizedPod {
    /// The pod's spec as it would be admitted without plimsoll.
    pub written: Arc<PodSpec>,
    /// The pod's spec with its new size.
    pub spec: Arc<PodSpec>,
    pub caps: Vec<Cap>,
    /// The containers, by index, whose CPU includes a start-up boost.
    pub boosted: Vec<usize>,
    /// The lowest limits that each container may have, by index. A running pod with lower limits gets a new size.
    pub least_limits: Vec<PerResource<i64>>,
}

/// The annotation that says why a sized pod did not get the VPA's target.
pub const CAPS_ANNOTATION: &str = "plimsoll.dev/caps";

impl<'a> Sizer<'a> {
    pub fn new(cluster: &'a Cluster, settings: &'a Settings) -> Self {
        Self {
            cluster,
            settings,
            is_for_admission: true,
            is_in_place: false,
            stays_on_node: false,
            ledgers: RefCell::default(),
            rooms: NodeRooms::default(),
            next_nodes: OnceCell::new(),
            last_sized: RefCell::default(),
            sizes_given: RefCell::default(),
        }
    }

    /// Takes over the ledgers of a sizer that had the same settings and an earlier snapshot.
    pub fn with_ledgers(self, mut ledgers: Ledgers) -> Self {
        ledgers.catch_up(self.cluster);
        Self { ledgers: ledgers.into(), ..self }
    }

    pub fn into_ledgers(self) -> Ledgers {
        self.ledgers.into_inner()
    }

    /// Gives the sizes that pods should have in the end: once they have started, and any canary has passed.
    pub fn without_boosts(self) -> Self {
        Self { is_for_admission: false, ..self }
    }

    /// Gives the sizes that running pods could be resized to.
    pub fn in_place(self) -> Self {
        Self { is_in_place: true, ..self.without_boosts() }
    }

    /// Gives the sizes that running pods could be resized to within the free room of their own nodes.
    pub fn on_own_node(self) -> Self {
        Self { stays_on_node: true, ..self.in_place() }
    }

    /// Sizes a pod that is being created, or predicts the replacement of one that exists.
    pub fn size(&self, pod: &Pod) -> Result<SizedPod, Untouched> {
        let compute = || self.size_under(self.cluster.vpa_for(pod).ok_or(Untouched::NoVpa)?, pod);
        let cached = self.cluster.pod(&pod.key).filter(|cached| std::ptr::eq(&***cached, pod));
        let Some(cached) = cached.filter(|_| pod.is_live() && !self.stays_on_node) else { return compute() };
        match &*self.last_sized.borrow() {
            Some((last, sized)) if last.is_sized_like(pod) && last.is_owned_like(pod) => {
                return sized.clone();
            }
            _ => {}
        }
        let sized = compute();
        self.last_sized.replace(self.tied_node(pod).is_none().then(|| (&**cached, sized.clone())));
        sized
    }

    /// The spec that a pod would be admitted with, sized or not.
    pub fn admitted_spec(&self, pod: &Pod) -> Arc<PodSpec> {
        let sized = self.size(pod).ok().filter(|_| self.cluster.webhook_skips(pod).is_none());
        sized.map_or_else(|| Arc::new(self.written(pod)), |sized| sized.spec)
    }

    /// The largest spec that a pod's replacement may get, and so may need a node for. It exceeds
    /// [`Self::admitted_spec`] while other pods use part of this pod's share of a quota, because they may free that
    /// part before the replacement is created.
    pub fn largest_admitted_spec(&self, pod: &Pod) -> Arc<PodSpec> {
        let has_quota = self.cluster.quotas_in(&pod.key.namespace).next().is_some();
        let vpa = has_quota
            .then(|| self.cluster.vpa_for(pod))
            .flatten()
            .filter(|_| self.cluster.webhook_skips(pod).is_none());
        let sized = vpa.and_then(|vpa| self.size_within(QuotaRoom::WholeShare, vpa, pod).ok());
        sized.map_or_else(|| self.admitted_spec(pod), |sized| sized.spec)
    }

    /// Like [`Self::size`], but uses the given VPA, whose status may be newer than the cached one.
    pub fn size_under(&self, vpa: &Vpa, pod: &Pod) -> Result<SizedPod, Untouched> {
        self.size_within(QuotaRoom::FreeNow, vpa, pod)
    }

    fn size_within(&self, quota_room: QuotaRoom, vpa: &Vpa, pod: &Pod) -> Result<SizedPod, Untouched> {
        self.check_preconditions(vpa, pod)?;
        let written = self.written(pod);
        let mut sizings = self.resource_sizings(vpa, pod, &written);
        if Resource::ALL
            .iter()
            .map(|resource| &sizings[*resource])
            .all(|sizing| sizing.desired_sizes.is_empty() && sizing.policy_caps.is_empty())
        {
            return Err(if vpa.mode() == UpdateMode::Off {
                Untouched::ModeOff
            } else {
                Untouched::NoRecommendation
            });
        }

        // A workload whose sized pods were refused gets here only after an OOM kill, so only its memory is sized.
        if !self.is_in_place && self.cluster.updates().pause(&vpa.key, PauseReason::PodsRefused).is_some() {
            let caps = revert_to_written(
                &mut written.clone(),
                &written,
                Resource::Cpu,
                &sizings.cpu,
                &CapSource::PodsRefused,
            );
            (sizings.cpu.desired_sizes, sizings.cpu.policy_caps) = (Vec::new(), caps);
        }

        // Quotas and nodes limit only growth, so a first solution without them shows whether they matter.
        let (wanted, _) = solve(&written, &sizings);
        let allowances = self.allowances(quota_room, pod, &written, &wanted);
        for (quota_entry, allowance) in &allowances {
            sizings[quota_entry.resource].bound_whole_pod(
                &written,
                quota_entry.field,
                quota_entry.resource,
                allowance,
            );
        }
        let ceilings = [
            self.node_ceiling(pod, &written, &solve(&written, &sizings).0),
            self.reserved_room(vpa, pod, &written),
        ];
        for ceiling in ceilings.into_iter().flatten() {
            for resource in Resource::ALL {
                sizings[resource].bound_whole_pod(&written, Field::Request, resource, &ceiling[resource]);
            }
        }
        let (spec, caps) = self.checked_solution(pod, &written, &sizings, &allowances)?;

        let cpu =
            |desired: &DesiredSize| spec.containers[desired.index].resources.requests.amount(Resource::Cpu);
        let boosted = sizings
            .cpu
            .desired_sizes
            .iter()
            .filter(|desired| desired.request > desired.target && cpu(desired) > Some(desired.target));
        let boosted = boosted.map(|desired| desired.index).collect();
        let mut caps = [caps.cpu, caps.memory].concat();
        caps.sort_by(|a, b| a.container.cmp(&b.container));
        let mut least_limits = limits_of(&written);
        for resource in Resource::ALL {
            for desired in &sizings[resource].desired_sizes {
                let least = &mut least_limits[desired.index][resource];
                match desired.limit {
                    LimitRule::Follows { .. } => *least = desired.least_limit,
                    LimitRule::Locked { lowest } => *least = lowest.min(*least),
                    LimitRule::Absent | LimitRule::Fixed(_) => {}
                }
            }
        }
        Ok(SizedPod { written: Arc::new(written), spec: Arc::new(spec), caps, boosted, least_limits })
    }

    /// The amount of a quota's entry that sizing keeps free for replicas that have not been created yet.
    pub fn kept_free(&self, quota: &ResourceQuota, entry: &ResourceName) -> Quantity {
        let Some(quota_entry) = QuotaEntry::all(quota).find(|quota_entry| quota_entry.entry == entry) else {
            return Quantity::ZERO;
        };
        let reserved = self.ledgers.borrow_mut().entry_charges(self, &quota_entry).reserved();
        Quantity::from_millis(reserved.try_into().unwrap_or(i64::MAX))
    }

    /// The LimitRange that would refuse a pod at this size.
    pub fn violated_limit_range(&self, pod: &Pod, spec: &PodSpec) -> Option<CapSource> {
        Resource::ALL
            .into_iter()
            .find_map(|resource| limit_range::violation(spec, resource, &self.limit_ranges(pod)))
    }

    /// The pod's spec as it would be admitted without plimsoll.
    pub fn written(&self, pod: &Pod) -> PodSpec {
        let mut written = Originals::of(self.cluster, pod).restore(&pod.spec);
        limit_range::apply_defaults(&mut written, &self.limit_ranges(pod));
        written
    }

    /// The LimitRange for which the API server would refuse a new pod with this spec.
    pub fn refusing_limit_range(&self, pod: &Pod, spec: impl FnOnce() -> Arc<PodSpec>) -> Option<Name> {
        let ranges = Some(self.limit_ranges(pod)).filter(|ranges| !ranges.is_empty())?;
        let spec = spec();
        Resource::ALL.into_iter().find_map(|resource| {
            match limit_range::violation(&spec, resource, &ranges)? {
                CapSource::LimitRange { name, .. } => Some(name),
                // A request above its limit passes validation only while a LimitRange has yet to supply that limit.
                CapSource::FixedLimit(limit) => {
                    let source =
                        ranges.iter().find(|range| range.containers.default.get(resource) == Some(limit));
                    source.map(|range| range.key.name.clone())
                }
                _ => None,
            }
        })
    }

    /// The pod as written, and as it would be with no quota and no node to fit.
    fn three_sizes(&self, pod: &Pod) -> ThreeSizes {
        let written = self.written(pod);
        let vpa = self
            .cluster
            .vpa_for(pod)
            .filter(|vpa| vpa.changes_new_pods() && self.restored_by(vpa, pod).is_none());
        let wanted = vpa.map_or_else(
            || written.clone(),
            |vpa| solve(&written, &self.resource_sizings(vpa, pod, &written)).0,
        );
        ThreeSizes::new(written, wanted)
    }

    fn resource_sizings(&self, vpa: &Vpa, pod: &Pod, written: &PodSpec) -> PerResource<ResourceSizing> {
        let ranges = self.limit_ranges(pod);
        PerResource::from_fn(|resource| {
            let (desired_sizes, policy_caps) = self.desired_sizes(vpa, pod, written, resource);
            ResourceSizing {
                desired_sizes,
                policy_caps,
                rules: limit_range::rules(written, resource, &ranges),
            }
        })
    }

    /// Whether the pod already exists. A pod in admission has no UID yet, and may have the name of a predecessor
    /// that is still in the cache.
    fn is_cached(&self, pod: &Pod) -> bool {
        self.cluster.pod(&pod.key).is_some_and(|known| known.uid == pod.uid)
    }

    fn limit_ranges(&self, pod: &Pod) -> Vec<&'a LimitRange> {
        self.cluster.limit_ranges_in(&pod.key.namespace).map(|range| &**range).collect()
    }

    /// The most that each quota entry may charge the pod. Empty if the pod would be charged no more than as
    /// written.
    fn allowances(
        &self,
        quota_room: QuotaRoom,
        pod: &Pod,
        written: &PodSpec,
        wanted: &PodSpec,
    ) -> Vec<(QuotaEntry<'a>, Bound)> {
        let namespace = &pod.key.namespace;
        let quotas = self.cluster.quotas_in(namespace).filter(|quota| quota.covers(wanted));
        let quota_entries: Vec<_> = quotas.flat_map(|quota| QuotaEntry::all(quota)).collect();
        if quota_entries.iter().all(|quota_entry| quota_entry.charge(wanted) <= quota_entry.charge(written)) {
            return Vec::new();
        }
        let mut ledgers = self.ledgers.borrow_mut();
        let pod_to_size = PodToSize {
            workload: self.cluster.replicating_controller(pod),
            sizes: ThreeSizes::new(written.clone(), wanted.clone()),
            replaces: self.is_cached(pod).then_some(pod),
            is_in_place: self.is_in_place,
            has_oom_kill: self.cluster.vpa_for(pod).is_some_and(|vpa| vpa.limit_evidence.has_kill()),
        };
        quota_entries
            .into_iter()
            .map(|quota_entry| {
                (
                    quota_entry,
                    quota_entry.allowance(
                        quota_room,
                        ledgers.entry_charges(self, &quota_entry),
                        &pod_to_size,
                    ),
                )
            })
            .collect()
    }
}

impl SizedPod {
    pub fn as_written(written: PodSpec) -> Self {
        let (least_limits, spec) = (limits_of(&written), Arc::new(written));
        Self { written: spec.clone(), spec, caps: Vec::new(), boosted: Vec::new(), least_limits }
    }

    /// The record of written values, which the webhook stores in an annotation on the pod.
    pub fn originals(&self) -> Originals {
        let mut record = originals(&changes(&self.written, &self.spec));
        record.record_unwritten_pod_level(&self.written);
        record
    }

    /// Whether the size was capped by a quota whose `status.used` is stale, and so will soon show more room.
    pub fn awaits_quota(&self) -> bool {
        self.caps.iter().any(|cap| matches!(cap.source, CapSource::QuotaFree { is_stale: true, .. }))
    }
}

fn limits_of(spec: &PodSpec) -> Vec<PerResource<i64>> {
    let limits =
        |container: &Container| PerResource::from_fn(|resource| container.limit(resource).unwrap_or(0));
    spec.containers.iter().map(limits).collect()
}
