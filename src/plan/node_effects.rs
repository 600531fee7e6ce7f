//! The changes that the scaler makes to nodes and groups for a plan, and how the planner records their outcomes.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::{
    Planner,
    scale_up::{self, Notice},
};
use crate::{
    config::Settings,
    model::{Mark, Name, Node, NodeGroup, NodeGroups, Pod, ResizeError},
    state::{BackoffReason, OwnResize, RemovalCause, RemovalFailure, Step},
};

/// The groups of every provider.
#[derive(Default)]
pub struct GroupListing {
    pub groups: NodeGroups,
    /// By group, when its provider was asked for the listing. The listing includes every write before that time.
    pub asked_at: BTreeMap<Name, Timestamp>,
}

#[derive(Default)]
pub struct NodeEffects {
    /// The nodes whose mark must change, each with its new mark.
    pub marks: Vec<(Arc<Node>, Option<Mark>)>,
    /// The pods that end with their node, such as DaemonSet pods. They are evicted just before the node is deleted.
    pub last_pods: Vec<Arc<Pod>>,
    pub resizes: Vec<GroupResize>,
}

/// Effects that may have to wait until the state is saved. Only [`Planner::release`] gives access to them.
#[derive(Default)]
pub struct UnsavedEffects {
    pub(super) effects: NodeEffects,
    /// The orders of a consolidation.
    pub(super) orders: Vec<GroupResize>,
}

pub struct GroupResize {
    pub group: NodeGroup,
    /// The group's new target size.
    pub to: u32,
    /// The ids of the instances to remove.
    pub instances: Vec<Name>,
    /// The nodes to remove, if this resize is part of a scale-down.
    pub nodes: Vec<Arc<Node>>,
    pub planned_at: Timestamp,
}

#[derive(Debug, PartialEq)]
pub enum GroupResizeOutcome {
    Done,
    /// The order did not go through: the group had changed, is now in back-off, or had a transient failure.
    PlanAgain,
    /// The next listing of the group will show what is left to do.
    Unknown,
    WithdrawalFailed(ResizeError),
    RemovalFailed(RemovalFailure),
}

/// What the planner knows about its own resizes of groups that the providers' listings do not show.
#[derive(Default)]
pub(super) struct GroupWrites {
    /// By group, the last write that no listing has shown yet.
    not_yet_listed: BTreeMap<Name, GroupWrite>,
    /// By group, the number of orders in a row that ended in a transient failure.
    transient_failures: BTreeMap<Name, u32>,
    /// The new back-offs, for the next scale-up plan to report.
    pub notices: Vec<Notice>,
}

struct GroupWrite {
    at: Timestamp,
    /// The group's version before the write.
    version: Name,
    target: u32,
    instances: Vec<Name>,
    /// The error, if it is not known whether the write took effect.
    unconfirmed: Option<ResizeError>,
}

impl GroupResize {
    pub(super) fn for_scale_up(plan: &scale_up::Plan, groups: &NodeGroups, now: Timestamp) -> Vec<Self> {
        let orders = plan.scale_ups.iter().map(|up| (&up.group, up.to, Vec::new()));
        let withdrawals = plan.withdrawals.iter().map(|it| (&it.group, it.to, it.instances.clone()));
        let resizes = orders.chain(withdrawals).filter_map(|(id, to, instances)| {
            Some(Self { group: groups.get(id)?.clone(), to, instances, nodes: Vec::new(), planned_at: now })
        });
        resizes.filter(|_| plan.stand_by.is_none()).collect()
    }

    pub fn nodes_added(&self) -> u32 {
        self.to.saturating_sub(self.group.target)
    }
}

impl GroupWrite {
    fn is_missing_from(&self, listing: &GroupListing, group: &NodeGroup) -> bool {
        group.version == self.version || listing.asked_at.get(&group.id).is_some_and(|asked| *asked < self.at)
    }
}

impl GroupWrites {
    pub fn applied_to(&self, listing: &GroupListing) -> NodeGroups {
        let mut groups = listing.groups.clone();
        for group in &mut groups.usable {
            if let Some(write) =
                self.not_yet_listed.get(&group.id).filter(|write| write.is_missing_from(listing, group))
            {
                group.target = write.target;
                let removed =
                    group.instances.iter_mut().filter(|instance| write.instances.contains(&instance.id));
                removed.for_each(|instance| instance.terminating = true);
            }
        }
        groups
    }
}

impl Planner {
    /// Returns the effects that may be carried out now. An effect of a removal is dropped, and planned again in
    /// the next pass, unless the ConfigMap has its step. So a new leader can always finish or undo the removal. An order
    /// for nodes needs no such record, because the group's target size shows the order. A consolidation's order does, since
    /// no pending pod would show that it has been placed.
    pub fn effects_safe_to_run(
        &mut self,
        UnsavedEffects { mut effects, orders }: UnsavedEffects,
    ) -> NodeEffects {
        let is_saved = |node: &Name| {
            let removal = self.state.removals.under_way.get(node);
            removal.is_some_and(|removal| self.saved_removal_steps.get(node) == Some(&removal.step))
        };
        effects.marks.retain(|(node, mark)| *mark != Some(Mark::Leaving) || is_saved(&node.name));
        effects.last_pods.retain(|pod| pod.node.as_ref().is_some_and(is_saved));
        effects.resizes.retain(|resize| resize.nodes.iter().all(|node| is_saved(&node.name)));
        let consolidation = self.state.removals.consolidation.as_ref();
        if consolidation.and_then(|it| it.target.ordered_at).is_some_and(|at| self.saved_orders == Some(at)) {
            effects.resizes.extend(orders);
        }
        let nodes = effects.last_pods.iter().filter_map(|pod| pod.node.as_ref());
        self.last_pods_evicted
            .extend(nodes.filter_map(|node| Some((node.clone(), *self.saved_removal_steps.get(node)?))));
        effects
    }

    /// Fails the removal of a node whose taint was refused, because such a node cannot be drained.
    pub fn record_refused_mark(
        &mut self,
        node: &Node,
        message: &str,
        now: Timestamp,
    ) -> Option<RemovalFailure> {
        self.state.removals.under_way.get(&node.name).filter(|removal| removal.is_draining())?;
        let cause = format!("failed to mark the node as toBeDeleted/unschedulable: {message}");
        Some(self.state.removals.fail(&node.name, cause, now))
    }

    pub fn record_group_resize(
        &mut self,
        resize: &GroupResize,
        result: &Result<(), ResizeError>,
        settings: &Settings,
        now: Timestamp,
    ) -> GroupResizeOutcome {
        let (id, is_order) = (&resize.group.id, resize.nodes_added() > 0);
        let transient_failures = self.group_writes.transient_failures.remove(id).unwrap_or(0) + 1;
        if let Ok(()) | Err(ResizeError::OutcomeUnknown(_)) = result {
            self.note_group_write(resize, result.clone().err(), now);
        }
        match (result, resize.nodes.split_first()) {
            (Ok(()), _) => GroupResizeOutcome::Done,
            (Err(ResizeError::Refused(message)), Some((first, others))) => {
                let cause = format!("group {id} refused to remove it: {message}");
                others.iter().for_each(|node| _ = self.state.removals.fail(&node.name, cause.clone(), now));
                GroupResizeOutcome::RemovalFailed(self.state.removals.fail(&first.name, cause, now))
            }
            (Err(ResizeError::Changed), None) if is_order => GroupResizeOutcome::PlanAgain,
            (Err(ResizeError::Changed | ResizeError::OutcomeUnknown(_)), _) | (_, Some(_)) => {
                GroupResizeOutcome::Unknown
            }
            (Err(error), None) if !is_order => GroupResizeOutcome::WithdrawalFailed(error.clone()),
            // The order may have taken effect. So retrying the same group is safe, but trying another group is not.
            (Err(ResizeError::Transient(_)), None) if transient_failures < MAX_ATTEMPTS => {
                self.group_writes.transient_failures.insert(id.clone(), transient_failures);
                GroupResizeOutcome::PlanAgain
            }
            (Err(error), None) => {
                self.back_off(id, resize.to, error, settings, now);
                GroupResizeOutcome::PlanAgain
            }
        }
    }

    fn note_group_write(&mut self, resize: &GroupResize, unconfirmed: Option<ResizeError>, now: Timestamp) {
        let GroupResize { group, to, instances, nodes, planned_at } = resize;
        // A withdrawal is not watched, and neither is a write that may never have taken effect.
        let is_watched = unconfirmed.is_none() && (resize.nodes_added() > 0 || !nodes.is_empty());
        self.state.groups.entry(group.id.clone()).or_default().last_resize = is_watched.then(|| OwnResize {
            at: now,
            from: group.target,
            to: *to,
            version: Some(group.version.clone()),
        });
        let earlier =
            self.group_writes.not_yet_listed.remove(&group.id).into_iter().flat_map(|write| write.instances);
        let instances = earlier.chain(instances.iter().cloned()).collect();
        let write =
            GroupWrite { at: now, version: group.version.clone(), target: *to, instances, unconfirmed };
        self.group_writes.not_yet_listed.insert(group.id.clone(), write);
        for node in nodes {
            if let Some(removal) = self.state.removals.under_way.get_mut(&node.name) {
                removal.go_to(Step::AwaitDeletion, now);
                self.state.removals.cool_downs.last_removed = Some(now);
                if removal.target.cause == RemovalCause::TakenBack {
                    let record = self.state.groups.get_mut(&group.id).and_then(|it| it.take_back.as_mut());
                    record.into_iter().for_each(|it| it.nodes = it.nodes.saturating_sub(1));
                }
            }
        }
        if resize.nodes_added() > 0 {
            let record = self.state.groups.entry(group.id.clone()).or_default();
            scale_up::note_resize(record, group, *to, *planned_at);
            self.note_order_for_replacements(&group.id, *planned_at);
        }
    }

    /// Forgets the writes that the listing shows, and those that are too old to wait for. An order that got no answer
    /// and never appeared in a listing counts as refused.
    pub(super) fn expire_group_writes(
        &mut self,
        listing: &GroupListing,
        settings: &Settings,
        now: Timestamp,
    ) {
        let is_expired = |id: &Name, write: &mut GroupWrite| {
            let has_timed_out = listing.asked_at.get(id).unwrap_or(&now).duration_since(write.at)
                >= OwnResize::MAX_LISTING_LAG;
            has_timed_out
                || listing.groups.get(id).is_some_and(|group| !write.is_missing_from(listing, group))
        };
        let expired: Vec<_> = self.group_writes.not_yet_listed.extract_if(.., is_expired).collect();
        for (id, GroupWrite { version, target, unconfirmed, .. }) in expired {
            let is_lost = listing
                .groups
                .get(&id)
                .is_some_and(|group| group.version == version && group.target < target);
            if let Some(error) = unconfirmed.filter(|_| is_lost) {
                self.back_off(&id, target, &error, settings, now);
            }
        }
    }

    fn back_off(
        &mut self,
        group: &Name,
        size: u32,
        error: &ResizeError,
        settings: &Settings,
        now: Timestamp,
    ) {
        let record = self.state.groups.entry(group.clone()).or_default();
        let cause = format!("the resize to {size} failed: {error}");
        let backoff = scale_up::back_off(record, &settings.nodes, BackoffReason::ResizeRefused, cause, now);
        self.group_writes.notices.push(Notice::BackedOff(group.clone(), backoff));
    }
}

/// A group is backed off after this many transient failures in a row.
const MAX_ATTEMPTS: u32 = 3;
