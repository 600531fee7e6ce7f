//! What is done to a pod, and why.

use std::{cmp::Reverse, fmt, sync::Arc};

use super::not_in_place::NotInPlace;
use crate::{
    api::{ChangeRequirement, Vpa},
    cluster::Originals,
    config::Period,
    gate::{Call, Cause, Request},
    model::{Field, Name, Pod, PodSpec, Quantity, Resource, joined, rough_duration},
    sizing::{Cap, Change},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Action {
    pub update_reason: UpdateReason,
    /// From the size that the pod has, or in a resize from the size in its spec.
    pub changes: Arc<[Change]>,
    /// The change of a request or a limit that the motive rests on.
    pub deciding_change: Option<Change>,
    /// The relative change of the requests.
    pub difference: f64,
    pub method: UpdateMethod,
}

#[derive(Clone, Debug, PartialEq)]
pub enum UpdateMethod {
    /// With why a resize would not do, if the mode prefers one.
    Evict(Option<NotInPlace>),
    Resize(Box<Patch>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub spec: Arc<PodSpec>,
    pub restarts: bool,
    /// It cannot become an eviction, so if it were deferred it would only hold room.
    pub must_fit: bool,
    /// What must be recorded on the pod first, unless it is there.
    pub originals: Option<Arc<Originals>>,
    /// `None` leaves the pod's account of its caps as it is.
    pub caps: Option<Vec<Cap>>,
    /// The containers whose boost ends with this.
    pub unboosted: Vec<Name>,
    /// Other annotations to write before the resize. `None` removes one.
    pub records: Vec<(&'static str, Option<String>)>,
    /// Why a part of the new size is left out.
    pub left_out: Option<NotInPlace>,
}

impl Patch {
    pub(super) fn record(&mut self, pod: &Pod, key: &'static str, value: Option<String>) {
        if pod.annotations.get(key) != value.as_deref() {
            self.records.push((key, value));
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
    /// It missed the webhook, and would have been given more.
    Unsized,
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
    /// The limit policy gives another limit for much the same request.
    LimitOffPolicy {
        container: Name,
        resource: Resource,
    },
    /// Unschedulable at a size that plimsoll gave it and would no longer give.
    Stranded,
    /// A quota refuses the pods of this controller, and this pod has grown.
    GivesBack {
        quota: Name,
        refused: Name,
    },
    BoostOver,
    /// A blocked resize is taken back.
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
        }
    }

    /// Whether a container stops for it.
    pub fn disrupts(&self) -> bool {
        self.patch().is_none_or(|patch| patch.restarts)
    }

    pub fn patch(&self) -> Option<&Patch> {
        match &self.method {
            UpdateMethod::Resize(patch) => Some(patch),
            UpdateMethod::Evict(_) => None,
        }
    }

    /// The pod serves nobody because of its size, so there is nothing to lose.
    pub fn is_rescue(&self) -> bool {
        matches!(
            self.update_reason,
            UpdateReason::Stranded
                | UpdateReason::QuickOom { is_down: true, .. }
                | UpdateReason::LimitTooLow { is_down: true, .. }
        )
    }

    /// What the gate is asked.
    pub fn request<'a>(&'a self, vpa: &'a Vpa, pod: &'a Pod) -> Request<'a> {
        let cause = match self.update_reason {
            _ if self.is_rescue() => Cause::Rescue,
            UpdateReason::QuickOom { .. } => Cause::OomKill,
            UpdateReason::GivesBack { .. } => Cause::GiveBack,
            UpdateReason::ResizeNeedless => Cause::CancelResize,
            UpdateReason::BoostOver => Cause::EndBoost,
            _ => Cause::Update,
        };
        let call = self
            .patch()
            .map_or(Call::Evict, |patch| Call::Resize { spec: &patch.spec, restarts: patch.restarts });
        Request { pod, vpa: Some(vpa), cause, call }
    }

    /// One container must meet every requirement, each through any of the resources that it lists.
    /// Where the motive is a limit, the limits stand in for the requests.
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

    /// Limits cost nothing, so a lower one is not worth a disruption.
    pub(super) fn only_lowers_a_limit(&self) -> bool {
        matches!(self.update_reason, UpdateReason::LimitOffPolicy { .. })
            && self.deciding_change.as_ref().is_some_and(|change| change.to < change.from)
    }

    fn grows(&self) -> bool {
        matches!(self.update_reason, UpdateReason::LimitTooLow { .. })
            || self.changes.iter().any(|change| change.field == Field::Request && change.to > change.from)
    }

    /// Resizes that only free room go first, then rescues. After that starved pods go before
    /// wasteful ones, and the larger difference first.
    pub(super) fn priority(&self) -> impl Ord + use<> {
        let frees_room = self.patch().is_some() && !self.disrupts() && !self.grows();
        Reverse((frees_room, self.is_rescue(), self.grows(), self.difference.to_bits()))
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
            Self::Stranded => "Stranded",
            Self::GivesBack { .. } => "GivesBack",
            Self::BoostOver => "BoostOver",
            Self::ResizeNeedless => "ResizeNeedless",
        }
    }

    /// It only undoes what plimsoll did.
    pub(super) fn undoes_earlier_change(&self) -> bool {
        matches!(self, Self::BoostOver | Self::ResizeNeedless | Self::Stranded | Self::GivesBack { .. })
    }
}

impl fmt::Display for UpdateReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRequest { container, resource } => write!(f, "{container} has no {resource} request"),
            Self::BelowLowerBound { container, resource, request, bound } => {
                let [request, bound] = request.told_apart(*bound);
                write!(f, "{container} requests {resource} {request}, below the lower bound of {bound}")
            }
            Self::AboveUpperBound { container, resource, request, bound } => {
                let [request, bound] = request.told_apart(*bound);
                write!(f, "{container} requests {resource} {request}, above the upper bound of {bound}")
            }
            Self::Drifted { difference, min_age } => {
                write!(f, "it has run for over {min_age} and its requests are {} off", percent(*difference))
            }
            Self::Unsized => f.write_str("it was created unsized"),
            Self::QuickOom { container, after, .. } => {
                write!(f, "{container} was OOM-killed {} after it started", rough_duration(*after))
            }
            Self::LimitTooLow { container, resource, limit, least, .. } => {
                let [limit, least] = limit.told_apart(*least);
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
            Self::BoostOver => f.write_str("its start-up boost is over"),
            Self::ResizeNeedless => f.write_str("its blocked resize is no longer needed"),
        }
    }
}

pub fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}
