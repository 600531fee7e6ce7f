//! A resize or an eviction of one pod, with its reason.

use std::{cmp::Reverse, fmt, sync::Arc};

use super::not_in_place::NotInPlace;
use crate::{
    api::{ChangeRequirement, Vpa},
    cluster::{Originals, SwitchedOn},
    config::Period,
    gate::{Call, Cause, Request},
    model::{Field, Name, Pod, PodSpec, Quantity, Resource, joined, rough_duration},
    sizing::{Cap, Change},
    state::PutBack,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Action {
    pub update_reason: UpdateReason,
    /// For an eviction these start from the pod's applied size, and for a resize from the size in its spec.
    pub changes: Arc<[Change]>,
    /// The change of a request or a limit that `update_reason` is about.
    pub deciding_change: Option<Change>,
    /// The relative change of the requests, summed over CPU and memory. 0.5 means 50%.
    pub difference: f64,
    pub method: UpdateMethod,
    /// Whether this is the first pod to get a shrink.
    pub is_canary: bool,
    /// Whether the replacement starts before the pod is evicted.
    pub is_surge: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum UpdateMethod {
    /// Holds why the pod cannot be resized in place, if the update mode prefers a resize.
    Evict(Option<NotInPlace>),
    Resize(Box<Patch>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub spec: Arc<PodSpec>,
    /// Whether the resize restarts a container.
    pub restarts: bool,
    /// The resize must fit the node now. The pod cannot be evicted instead, so a deferred resize would only hold room.
    pub must_fit: bool,
    /// The annotation of original resources to write before the resize, unless the pod already has this value.
    pub originals: Option<Arc<Originals>>,
    /// The caps to record in the pod's annotation. `None` leaves that annotation unchanged.
    pub caps: Option<Vec<Cap>>,
    /// The containers whose start-up boost this resize ends.
    pub unboosted: Vec<Name>,
    /// Other annotations to write before the resize. A value of `None` removes the annotation.
    pub annotations_to_write: Vec<(&'static str, Option<String>)>,
    /// Why a part of the new size is left out.
    pub left_out: Option<NotInPlace>,
}

impl Patch {
    /// Adds an annotation to write, unless the pod already has this value.
    pub(super) fn record(&mut self, pod: &Pod, key: &'static str, value: Option<String>) {
        if pod.annotations.get(key) != value.as_deref() {
            self.annotations_to_write.push((key, value));
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum UpdateReason {
    NoRequest {
        container: Name,
        resource: Resource,
    },
    BelowLowerBound {
        container: Name,
        resource: Resource,
        request: Quantity,
        bound: Quantity,
    },
    AboveUpperBound {
        container: Name,
        resource: Resource,
        request: Quantity,
        bound: Quantity,
    },
    Drifted {
        difference: f64,
        min_age: Period,
    },
    /// The pod missed the webhook, which would have given it larger requests.
    Unsized,
    /// A container was OOM-killed soon after it started.
    QuickOom {
        container: Name,
        after: jiff::SignedDuration,
        is_down: bool,
    },
    LimitTooLow {
        container: Name,
        resource: Resource,
        limit: Quantity,
        least: Quantity,
        is_down: bool,
    },
    /// The limit policy gives a different limit for about the same request.
    LimitOffPolicy {
        container: Name,
        resource: Resource,
    },
    Throttled {
        container: Name,
        percent: u8,
    },
    /// A shrink of the pod's workload did harm.
    PutBack(Arc<PutBack>),
    Restore {
        by: SwitchedOn,
        is_down: bool,
    },
    /// The pod is unschedulable at a size that plimsoll gave it and would no longer give.
    Stranded,
    /// A quota refuses the pods of the controller `refused`, and this pod has grown past its written size.
    GivesBack {
        quota: Name,
        refused: Name,
    },
    BoostOver,
    /// A resize that is stuck is no longer needed, and is reverted.
    ResizeNeedless,
}

impl Action {
    /// An eviction whose turn does not depend on how much the requests change.
    pub(super) fn eviction(
        update_reason: UpdateReason,
        changes: Vec<Change>,
        deciding_change: Option<Change>,
    ) -> Self {
        Self {
            update_reason,
            changes: changes.into(),
            deciding_change,
            difference: 0.0,
            method: UpdateMethod::Evict(None),
            is_canary: false,
            is_surge: false,
        }
    }

    /// Whether the action stops a container.
    pub fn disrupts(&self) -> bool {
        self.patch().is_none_or(|patch| patch.restarts)
    }

    pub fn patch(&self) -> Option<&Patch> {
        match &self.method {
            UpdateMethod::Resize(patch) => Some(patch),
            UpdateMethod::Evict(_) => None,
        }
    }

    /// Whether the pod is down or unschedulable because of its size, so that disrupting it loses nothing.
    pub fn is_rescue(&self) -> bool {
        self.update_reason.is_rescue()
    }

    /// The request that the gate must allow.
    pub fn request<'a>(&'a self, vpa: &'a Vpa, pod: &'a Pod) -> Request<'a> {
        let cause = match self.update_reason {
            UpdateReason::Restore { is_down: true, .. } => Cause::RestoreAsRescue,
            _ if self.is_rescue() => Cause::Rescue,
            UpdateReason::QuickOom { .. } => Cause::OomKill,
            UpdateReason::GivesBack { .. } => Cause::GiveBack,
            UpdateReason::ResizeNeedless => Cause::CancelResize,
            UpdateReason::BoostOver => Cause::EndBoost,
            UpdateReason::PutBack(_) => Cause::PutBack,
            UpdateReason::Restore { .. } => Cause::Restore,
            _ => Cause::Update,
        };
        let call = self
            .patch()
            .map_or(Call::Evict, |patch| Call::Resize { spec: &patch.spec, restarts: patch.restarts });
        Request { pod, vpa: Some(vpa), cause, call }
    }

    /// Checks the VPA's `evictionRequirements`. One container must meet every requirement, each through any of the
    /// resources that the requirement lists. If the update is about a limit, limits are compared instead of requests.
    pub fn meets_eviction_requirements(&self, vpa: &Vpa) -> bool {
        if !self.disrupts() || self.update_reason.undoes_earlier_change() {
            return true;
        }
        let field =
            self.deciding_change.as_ref().map_or(Field::Request, |deciding_change| deciding_change.field);
        let changes: Vec<_> = self.changes.iter().filter(|change| change.field == field).collect();
        changes.chunk_by(|a, b| a.index == b.index).any(|of_one_container| {
            vpa.update_policy.iter().flat_map(|policy| &policy.eviction_requirements).all(|requirement| {
                let wants_growth =
                    requirement.change_requirement == ChangeRequirement::TargetHigherThanRequests;
                of_one_container.iter().any(|change| {
                    requirement.lists(change.resource) && (change.to > change.from) == wants_growth
                })
            })
        })
    }

    /// The changes that take a value below what the pod has now. Undoing plimsoll's own growth is not a shrink.
    pub fn falls<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Change> {
        let may_shrink = !self.update_reason.undoes_earlier_change()
            || matches!(self.update_reason, UpdateReason::PutBack(_));
        self.changes.iter().filter(move |change| {
            let applied = pod
                .applied()
                .containers
                .get(change.index)
                .and_then(|it| it.resources[change.field].get(change.resource));
            may_shrink && change.to.is_some() && change.to < applied
        })
    }

    /// A high limit costs nothing, so lowering a limit is not worth a disruption.
    pub(super) fn only_lowers_a_limit(&self) -> bool {
        matches!(self.update_reason, UpdateReason::LimitOffPolicy { .. })
            && self.deciding_change.as_ref().is_some_and(|change| change.to < change.from)
    }

    pub(super) fn grows(&self) -> bool {
        matches!(
            self.update_reason,
            UpdateReason::LimitTooLow { .. } | UpdateReason::Throttled { .. } | UpdateReason::PutBack(_)
        ) || self.changes.iter().any(|change| change.field == Field::Request && change.to > change.from)
    }

    /// The sort key of actions. Resizes that only free room go first, and then rescues and put-backs. After those, pods that grow go
    /// before pods that shrink, and larger differences before smaller ones.
    pub(super) fn priority(&self) -> impl Ord + use<> {
        let frees_room = self.patch().is_some() && !self.disrupts() && !self.grows();
        let is_urgent = self.is_rescue() || matches!(self.update_reason, UpdateReason::PutBack(_));
        Reverse((frees_room, is_urgent, self.grows(), self.difference.to_bits()))
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let changes = joined(self.changes.iter(), ", ");
        write!(f, "{}.", self.update_reason)?;
        match &self.method {
            UpdateMethod::Evict(None) => write!(f, " Its replacement should get {changes}."),
            UpdateMethod::Evict(Some(cause)) => {
                write!(f, " Its replacement should get {changes}. Not in place: {cause}.")
            }
            UpdateMethod::Resize(_) if changes.is_empty() => Ok(()),
            UpdateMethod::Resize(patch) if patch.restarts => write!(f, " It gets {changes}, with a restart."),
            UpdateMethod::Resize(_) => write!(f, " It gets {changes}."),
        }?;
        if self.is_canary {
            f.write_str(" It shrinks first, as the canary.")?;
        }
        let left_out = self.patch().and_then(|patch| patch.left_out.as_ref());
        left_out.map_or(Ok(()), |cause| write!(f, " Part of the new size is left out: {cause}."))
    }
}

impl UpdateReason {
    pub fn label(&self) -> &'static str {
        match self {
            Self::NoRequest { .. } => "NoRequest",
            Self::BelowLowerBound { .. } => "BelowLowerBound",
            Self::AboveUpperBound { .. } => "AboveUpperBound",
            Self::Drifted { .. } => "Drifted",
            Self::Unsized => "Unsized",
            Self::QuickOom { .. } => "QuickOom",
            Self::LimitTooLow { .. } => "LimitTooLow",
            Self::LimitOffPolicy { .. } => "LimitOffPolicy",
            Self::Throttled { .. } => "Throttled",
            Self::PutBack(_) => "PutBack",
            Self::Restore { .. } => "Restore",
            Self::Stranded => "Stranded",
            Self::GivesBack { .. } => "GivesBack",
            Self::BoostOver => "BoostOver",
            Self::ResizeNeedless => "ResizeNeedless",
        }
    }

    pub(super) fn is_rescue(&self) -> bool {
        matches!(
            self,
            Self::Stranded
                | Self::QuickOom { is_down: true, .. }
                | Self::LimitTooLow { is_down: true, .. }
                | Self::Restore { is_down: true, .. }
        )
    }

    /// Whether the update only undoes an earlier change by plimsoll.
    pub(super) fn undoes_earlier_change(&self) -> bool {
        matches!(
            self,
            Self::BoostOver
                | Self::ResizeNeedless
                | Self::Stranded
                | Self::GivesBack { .. }
                | Self::PutBack(_)
                | Self::Restore { .. }
        )
    }
}

impl fmt::Display for UpdateReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRequest { container, resource } => write!(f, "{container} has no {resource} request"),
            Self::BelowLowerBound { container, resource, request, bound } => {
                let [request, bound] = request.format_distinctly(*bound);
                write!(f, "{container} requests {resource} {request}, below the lower bound of {bound}")
            }
            Self::AboveUpperBound { container, resource, request, bound } => {
                let [request, bound] = request.format_distinctly(*bound);
                write!(f, "{container} requests {resource} {request}, above the upper bound of {bound}")
            }
            Self::Drifted { difference, min_age } => {
                write!(
                    f,
                    "it has run for over {min_age} and its requests would change by {}",
                    percent(*difference)
                )
            }
            Self::Unsized => f.write_str("it was created unsized"),
            Self::QuickOom { container, after, .. } => {
                write!(f, "{container} was OOM-killed {} after it started", rough_duration(*after))
            }
            Self::LimitTooLow { container, resource, limit, least, .. } => {
                let [limit, least] = limit.format_distinctly(*least);
                write!(f, "{container} has a {resource} limit of {limit}, and should have at least {least}")
            }
            Self::LimitOffPolicy { container, resource } => {
                write!(f, "the {resource} limit of {container} is not what the limit policy gives")
            }
            Self::Stranded => {
                f.write_str("it is unschedulable at a size that plimsoll would no longer give it")
            }
            Self::GivesBack { quota, refused } => {
                write!(
                    f,
                    "ResourceQuota {quota} refuses the pods of {refused}, so this pod gives back some of its growth"
                )
            }
            Self::Throttled { container, percent } => {
                write!(f, "{container} was throttled in {percent}% of its CPU periods")
            }
            Self::PutBack(put_back) => write!(f, "a shrink is put back after a fault: {}", put_back.cause()),
            Self::Restore { by, .. } => write!(f, "it is restored to its written size: {by}"),
            Self::BoostOver => f.write_str("its start-up boost is over"),
            Self::ResizeNeedless => f.write_str("its blocked resize is no longer needed"),
        }
    }
}

pub fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}
