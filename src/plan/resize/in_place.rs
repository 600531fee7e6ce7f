//! Decides whether a pod can be resized in place, and to which size.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{
    Action, Patch, PlanContext, SkipReason, UpdateMethod, UpdateReason, boost,
    choice::{self, Direction},
    keep,
    last_result::LastResult,
    not_in_place::NotInPlace,
    refusals::{self, Refusals},
    update_reason,
};
use crate::{
    api::Vpa,
    cluster::{MemoryBeforeResize, MemorySize, Originals},
    model::{
        Annotations, Field, Name, Node, Owner, Phase, Pod, PodSpec, Resize, ResizeState, ResizeSupport,
        Resource, Role, RunState,
    },
    sizing::{self, Change, QuotaEntry, SizedPod, Untouched},
    state::PauseReason,
};

/// Caches the changes of a resize, and the new annotation of original resources if the pod needs one.
pub type LastPatch = LastResult<PatchKey, (Arc<[Change]>, Option<Arc<Originals>>)>;

#[derive(PartialEq)]
pub struct PatchKey {
    from: Arc<PodSpec>,
    to: Arc<PodSpec>,
    annotations: Annotations,
    controller: Option<Arc<Owner>>,
}

pub enum NoResize {
    SkipReason(SkipReason),
    /// Only a new pod could get the size.
    Impossible(NotInPlace),
}

/// Plans an in-place resize. The caller has checked that any resize in progress is stuck. With `must_stay`, the new
/// size is limited to the free room on the pod's node.
pub fn resize(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    direction: Direction,
    must_stay: bool,
) -> Result<Action, NoResize> {
    let sized = if must_stay { &context.on_own_node } else { &context.in_place }
        .size(pod)
        .map_err(SkipReason::Untouched)?;
    let mut next = size_for_running_pod(context, vpa, pod, &sized);
    direction.apply(pod, &mut next);
    let assessment = match (update_reason::assess(context, vpa, pod, &next, &sized), pod.resize.as_deref()) {
        (assessment, Some(Resize { state: state @ ResizeState::DidNotHelp, message, .. })) => {
            return Err(assessment
                .map_or_else(NoResize::SkipReason, |_| NotInPlace::Blocked(*state, message.clone()).into()));
        }
        // A stuck resize holds its room on the node for as long as it is stuck, so revert one that is not needed.
        (Err(_), Some(resize)) => {
            return Ok(action(context, pod, resize.applied.clone(), UpdateReason::ResizeNeedless, |_| {})?);
        }
        (assessment, _) => assessment?,
    };
    if sized.written.is_guaranteed_by_containers() {
        keep::unproven_resources(vpa, pod, &mut next);
    }
    // While an admission policy refuses plimsoll's sizes, pods only grow.
    let assessment = match context.cluster.updates().pause(&vpa.key, PauseReason::PodsRefused) {
        Some(pause) => {
            keep::falling_resources(pod, &mut next);
            let growth = update_reason::assess(context, vpa, pod, &next, &sized);
            growth.map_err(|_| SkipReason::Untouched(Untouched::PodsRefused(pause.clone())))?
        }
        None => assessment,
    };
    let assessment =
        leave_out_what_a_quota_refuses(context, vpa, pod, &mut next, &sized).unwrap_or(assessment);
    check(context, pod, &next)?;
    if pod.phase == Phase::Pending && !assessment.is_rescue() {
        return Err(SkipReason::Starting.into());
    }
    check_containers_run(context, vpa, pod, &next, &assessment)?;
    let Remainder { assessment, refusals: refused, left_out } =
        leave_out_refused(context, vpa, pod, &mut next, &sized, assessment)?;
    let refusals = context.cluster.updates().pause(&vpa.key, PauseReason::ResizeRefused);
    if let Some(pause) =
        refusals.filter(|pause| pause.count > TOLERATED_REFUSALS && pause.pod.as_ref() == Some(&pod.key.name))
    {
        return Err(NotInPlace::Refused(pause.evidence.clone()).into());
    }
    let resize_to = |next, Action { update_reason, deciding_change, difference, .. }| {
        let resize = action(context, pod, next, update_reason, |patch| {
            (patch.caps, patch.must_fit, patch.left_out) =
                (Some(sized.caps.clone()), must_stay, left_out.clone());
            patch.record(pod, Refusals::ANNOTATION, refused.to_json());
        })?;
        Ok::<_, NoResize>(Action { deciding_change, difference, ..resize })
    };
    let whole = resize_to(next.clone(), assessment)?;
    if !whole.disrupts() || pod.resize.is_some() || choice::is_allowed(context, vpa, pod, &whole) {
        return Ok(whole);
    }
    // A restart is forbidden, but a resource that needs no restart can still change.
    for resource in Resource::ALL {
        if pod.spec.containers.iter().any(|container| container.restarts_for[resource]) {
            keep::resource(pod, &mut next, resource);
        }
    }
    let rest = update_reason::assess(context, vpa, pod, &next, &sized).ok();
    Ok(rest.and_then(|assessment| resize_to(next, assessment).ok()).unwrap_or(whole))
}

/// The size that a new pod would get, without the changes that cannot be applied to a running pod.
fn size_for_running_pod(context: &PlanContext, vpa: &Vpa, pod: &Pod, sized: &SizedPod) -> Arc<PodSpec> {
    let mut next = boost::kept(pod, &sized.spec);
    for (at, current) in
        pod.spec.containers.iter().enumerate().filter(|(_, container)| container.role == Role::Init)
    {
        if next.containers[at] != *current {
            Arc::make_mut(&mut next).containers[at].clone_from(current);
        }
    }
    // If the new size would cut a request to below its target, keep that resource as it is. Only a resize can do this.
    for change in sizing::changes(pod.applied(), &next) {
        if update_reason::starves(context, vpa, &change) {
            let current = &pod.applied().containers[change.index];
            boost::copy(&mut Arc::make_mut(&mut next).containers[change.index], current, change.resource);
        }
    }
    keep::limits(context, pod, &mut next, |container, resource| {
        let reads_limit = container.program.reads_limit[resource] && !container.restarts_for[resource];
        reads_limit || context.settings.low_confidence(vpa, resource).is_some()
    });
    next
}

/// Leaves out of `next` a resource that a quota has no room for, so that the other resource can still change. A pod
/// that has shrunk may find no room even to return to its written size. Returns a new assessment if `next` changed.
fn leave_out_what_a_quota_refuses(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    next: &mut Arc<PodSpec>,
    sized: &SizedPod,
) -> Option<Action> {
    let mut quota_entries =
        context.cluster.quotas_in(&pod.key.namespace).flat_map(|quota| QuotaEntry::all(quota));
    let full = quota_entries.find(|quota_entry| {
        quota_entry.charge(next) - quota_entry.charge(&pod.spec) > quota_entry.free().max(0)
    })?;
    let mut rest = next.clone();
    keep::resource(pod, &mut rest, full.resource);
    let assessment = update_reason::assess(context, vpa, pod, &rest, sized).ok()?;
    *next = rest;
    Some(assessment)
}

/// What is left of a resize once the refused parts are out.
struct Remainder {
    assessment: Action,
    /// The refusals to record on the pod.
    refusals: Refusals,
    left_out: Option<NotInPlace>,
}

/// Removes from `next` the changes that the kubelet refuses, and those that are unsafe at the current memory usage.
fn leave_out_refused(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    next: &mut Arc<PodSpec>,
    sized: &SizedPod,
    assessment: Action,
) -> Result<Remainder, NoResize> {
    let recorded = Refusals::recorded(pod, context.now);
    let refused = recorded.clone().with_latest(pod, context.now);
    let changes = |next: &PodSpec, resource| {
        sizing::changes(pod.applied(), next).iter().any(|change| change.resource == resource)
    };
    let mut cause = keep::memory_limits(context, pod, next, &refused)?;
    for resource in Resource::ALL.into_iter().filter(|resource| recorded.has((*resource).into())) {
        if changes(next, resource) {
            keep::resource(pod, next, resource);
            cause = Some(NotInPlace::Infeasible(resource).into());
        }
    }
    let left_out = if let Some(NoResize::Impossible(cause)) = &cause { Some(cause.clone()) } else { None };
    let assessment = match cause {
        Some(cause) => update_reason::assess(context, vpa, pod, next, sized).map_err(|_| cause)?,
        None => assessment,
    };
    let Some(resize) = pod.resize.as_deref() else {
        return Ok(Remainder { assessment, refusals: recorded, left_out });
    };
    let infeasible = Some(NotInPlace::Blocked(resize.state, resize.message.clone()));
    match refusals::infeasible_resources(pod)[..] {
        // The kubelet does not say which resource it refuses. Try memory alone first, as a lack of memory kills.
        [_, _] => {
            if changes(next, Resource::Memory) {
                keep::resource(pod, next, Resource::Cpu);
            }
            let assessment = update_reason::assess(context, vpa, pod, next, sized).unwrap_or(assessment);
            return Ok(Remainder { assessment, refusals: refused, left_out: infeasible });
        }
        [resource] => {
            let mut other_alone = next.clone();
            keep::resource(pod, &mut other_alone, resource);
            if let Ok(assessment) = update_reason::assess(context, vpa, pod, &other_alone, sized) {
                *next = other_alone;
                return Ok(Remainder { assessment, refusals: refused, left_out: infeasible });
            }
        }
        _ => {}
    }
    // Without the lower memory limit this is a different resize, even if its requests are the same.
    if refusals::is_blocked_by_page_cache(resize) {
        return Ok(Remainder { assessment, refusals: refused, left_out });
    }
    check_retry(context, pod, resize, next)?;
    Ok(Remainder { assessment, refusals: recorded, left_out })
}

/// A kubelet before 1.37 leaves the pod's cgroup as it is when it resizes a container that is not running.
pub fn check_containers_run(
    context: &PlanContext,
    vpa: &Vpa,
    pod: &Pod,
    next: &PodSpec,
    assessment: &Action,
) -> Result<(), NoResize> {
    if pod.restarts.is_empty() || kubelet_minor_version(context, pod) >= Some(37) {
        return Ok(());
    }
    for change in sizing::changes(pod.applied(), next).iter().filter(|change| change.to > change.from) {
        let Some(restart) = pod.restart_of(&change.container) else { continue };
        let is_killed_at_start = update_reason::quick_oom_kills(context, vpa, pod)
            .any(|(kill, _)| kill.container == change.container);
        match restart.state {
            // The status shows a container as running for a second or so after it has been killed again.
            RunState::Running { since: Some(since) }
                if is_killed_at_start && context.now.duration_since(since) < STABLE_AFTER =>
            {
                return Err(SkipReason::Starting.into());
            }
            _ if restart.is_running() || pod.ready => {}
            _ if assessment.is_rescue() || restart.is_repeated() => {
                return Err(NotInPlace::ContainerDown(change.container.clone()).into());
            }
            _ => return Err(SkipReason::Starting.into()),
        }
    }
    Ok(())
}

/// The container that keeps failing, if `cause` means that only a new pod can give it a higher limit.
pub fn container_needing_a_new_pod<'a>(
    context: &PlanContext,
    pod: &Pod,
    cause: &'a NotInPlace,
) -> Option<&'a Name> {
    let (NotInPlace::ContainerDown(container) | NotInPlace::Blocked(ResizeState::DidNotHelp, container)) =
        cause
    else {
        return None;
    };
    (kubelet_minor_version(context, pod) < Some(37)).then_some(container)
}

fn kubelet_minor_version(context: &PlanContext, pod: &Pod) -> Option<u16> {
    node_of(context, pod)?.kubelet_minor_version
}

fn node_of<'a>(context: &PlanContext<'a>, pod: &Pod) -> Option<&'a Arc<Node>> {
    context.cluster.node(pod.node.as_ref()?)
}

/// Builds the annotation with the current memory of each container whose limit rises because of OOM kills.
fn memory_before_resize(
    context: &PlanContext,
    pod: &Pod,
    next: &PodSpec,
    update_reason: &UpdateReason,
) -> Option<String> {
    let raised = pod.applied().containers.iter().zip(&next.containers).filter(|(current, next)| {
        let is_killed =
            matches!(update_reason, UpdateReason::QuickOom { container, .. } if *container == current.name);
        (is_killed || pod.is_down_because_of(&current.name))
            && current.limit(Resource::Memory) < next.limit(Resource::Memory)
    });
    let containers = raised.map(|(current, _)| (current.name.clone(), MemorySize::of(current))).collect();
    // A container's start is reported in whole seconds.
    let record = MemoryBeforeResize { at: Timestamp::from_second(context.now.as_second()).ok()?, containers };
    (!record.containers.is_empty()).then(|| serde_json::to_string(&record).ok())?
}

/// Builds the resize to `next`, unless the API server or the kubelet is certain to refuse it. `complete` fills in the
/// rest of the patch.
pub fn action(
    context: &PlanContext,
    pod: &Pod,
    next: Arc<PodSpec>,
    update_reason: UpdateReason,
    complete: impl FnOnce(&mut Patch),
) -> Result<Action, NotInPlace> {
    let key = PatchKey {
        from: pod.spec.clone(),
        to: next.clone(),
        annotations: pod.annotations.clone(),
        controller: pod.controller.clone(),
    };
    let (changes, originals) = context.caches.last_patch.get_or_compute(key, || {
        // The resize may still fail, so the annotation must be right for the current size as well.
        let written = context.in_place.written(pod);
        let originals =
            sizing::originals(&[&pod.spec, &next].map(|spec| sizing::changes(&written, spec)).concat());
        let is_changed = originals != Originals::of(context.cluster, pod);
        (sizing::changes(&pod.spec, &next).into(), is_changed.then(|| originals.into()))
    });
    if !changes.is_empty() {
        check(context, pod, &next)?;
    }
    let before = memory_before_resize(context, pod, &next, &update_reason);
    let mut patch = Patch {
        restarts: pod.applied().restarts_to_become(&next),
        originals,
        spec: next,
        must_fit: false,
        caps: None,
        unboosted: Vec::new(),
        annotations_to_write: Vec::new(),
        left_out: None,
    };
    patch.record(pod, MemoryBeforeResize::ANNOTATION, before);
    complete(&mut patch);
    Ok(Action {
        update_reason,
        changes,
        deciding_change: None,
        difference: 0.0,
        method: UpdateMethod::Resize(Box::new(patch)),
        is_canary: false,
        is_surge: false,
    })
}

fn check(context: &PlanContext, pod: &Pod, next: &PodSpec) -> Result<(), NotInPlace> {
    let removal = || sizing::changes(&pod.spec, next).into_iter().find(|change| change.to.is_none());
    let too_large = || {
        let node = node_of(context, pod)?;
        let needed = next.demand();
        let excess = needed.beyond(&node.allocatable);
        let (resource, _) =
            excess.iter().find(|(name, _)| needed.get(name) > pod.applied().demand().get(name))?;
        let allocatable = node.allocatable.get(resource);
        Some(NotInPlace::LargerThanNode { node: node.name.clone(), resource: resource.clone(), allocatable })
    };
    // Resizing is on by default from 1.33.
    let is_too_old = || kubelet_minor_version(context, pod).is_some_and(|version| version < 33);
    let cause = match () {
        () if context.facts.resizing == ResizeSupport::None => Some(NotInPlace::NotServed),
        () if pod.reports_resources.map_or_else(is_too_old, |reports| !reports) => {
            Some(NotInPlace::OldKubelet)
        }
        () if context.cluster.runs_on_windows(pod) => Some(NotInPlace::Windows),
        () if pod.spec.has_pod_level_resources() => Some(NotInPlace::PodLevelResources),
        () if pod.spec.qos() != next.qos() => Some(NotInPlace::Qos(pod.spec.qos(), next.qos())),
        () => removal().map(|change| NotInPlace::Removal(Box::new(change))),
    };
    let range = || {
        context.in_place.violated_limit_range(pod, next).map(|range| NotInPlace::LimitRange(Box::new(range)))
    };
    cause.or_else(range).or_else(too_large).map_or(Ok(()), Err)
}

/// A stuck resize is replaced only by one that has room now and is clearly different. A deferred resize may also be
/// replaced by any smaller one, because a little growth that does not fit must not hold up a large shrink.
fn check_retry(context: &PlanContext, pod: &Pod, resize: &Resize, next: &PodSpec) -> Result<(), NotInPlace> {
    let changes = sizing::changes(&pod.spec, next);
    let requests: Vec<_> = changes.iter().filter(|change| change.field == Field::Request).collect();
    let is_smaller =
        resize.state == ResizeState::Deferred && requests.iter().all(|change| change.to < change.from);
    let is_different = !requests.is_empty()
        && (is_smaller
            || update_reason::difference(&pod.spec, &requests) >= context.settings.updater.change_threshold);
    match is_different && has_room(context, pod, next) {
        true => Ok(()),
        false => Err(NotInPlace::Blocked(resize.state, resize.message.clone())),
    }
}

/// Whether the pod's node has room for the pod to grow to `next`.
pub fn has_room(context: &PlanContext, pod: &Pod, next: &PodSpec) -> bool {
    let Some(node) = node_of(context, pod) else { return false };
    let mut free = context.caches.free_by_node.borrow_mut();
    let free = free.entry(node.name.clone()).or_insert_with(|| {
        let mut free = node.allocatable.clone();
        context.cluster.pods_on(&node.name).for_each(|other| free.subtract(&other.demand()));
        free
    });
    // Only the resources that grow need room.
    let (needed, held) = (next.demand(), pod.demand());
    let growth = needed.beyond(&pod.applied().demand());
    growth.iter().all(|(name, _)| needed.get(name) <= free.get(name).saturating_add(held.get(name)))
}

impl From<SkipReason> for NoResize {
    fn from(skip_reason: SkipReason) -> Self {
        Self::SkipReason(skip_reason)
    }
}

impl From<NotInPlace> for NoResize {
    fn from(cause: NotInPlace) -> Self {
        Self::Impossible(cause)
    }
}

/// The first three refusals cause pauses of 1, 2 and 4 minutes. A fourth shows that the problem is not temporary.
const TOLERATED_REFUSALS: u32 = 3;
const STABLE_AFTER: SignedDuration = SignedDuration::from_secs(10);
