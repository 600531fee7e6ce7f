//! Classifies a group's instances as ready, starting, unready, not yet registered or failed.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{devices, taints};
use crate::{
    cluster::Cluster,
    config::NodeSettings,
    model::{Instance, Name, Node, NodeGroup, ResourceName, Taint, counted, joined, rough_duration},
    state::{BackoffReason, GroupRecord, NodeTemplate},
};

#[derive(Clone, Default)]
pub struct GroupMembers<'a> {
    pub ready: Vec<Member<'a>>,
    /// The nodes that have registered, but are not Ready yet or still lack something that the template has.
    pub starting: Vec<Member<'a>>,
    pub unready: Vec<Member<'a>>,
    /// How many nodes have been ordered, and are neither registered nor overdue.
    pub unregistered: u32,
    /// The earliest time at which an unregistered or starting node times out.
    pub deadline: Option<Timestamp>,
    /// A message that says what one of the starting nodes still lacks.
    pub awaited: Option<String>,
    /// The instances that name a node which is not in the cache, each with the time when that was first seen.
    pub missing: BTreeMap<Name, Timestamp>,
    /// When each instance without a node or a creation time was first listed.
    pub first_listed: BTreeMap<Name, Timestamp>,
    /// How many places in the target are held by machines whose deletion is slow. Nothing is on its way for those.
    pub held_places: u32,
    pub failures: Vec<FailedInstance>,
    /// How many nodes of the target size will never register.
    pub never_registering: u32,
    /// The failed instances that plimsoll may remove.
    pub to_remove: Vec<Name>,
    /// The target size without `to_remove`, and without the instances that timed out or failed before they appeared.
    pub target_without_failed: u32,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub node: &'a Arc<Node>,
    pub is_outdated: bool,
    is_launching: bool,
}

#[derive(Clone)]
pub struct FailedInstance {
    /// Identifies the failure, so that each failure backs the group off only once.
    pub id: Name,
    pub reason: BackoffReason,
    pub cause: String,
}

pub struct InstanceClassifier<'a, 'b> {
    pub cluster: &'a Cluster,
    pub settings: &'b NodeSettings,
    pub group: &'b NodeGroup,
    pub record: &'b GroupRecord,
    /// The template that a starting node is compared with.
    pub expected: Option<&'b NodeTemplate>,
    pub now: Timestamp,
}

impl<'a> InstanceClassifier<'a, '_> {
    pub fn members(&self) -> GroupMembers<'a> {
        let Self { cluster, group, record, now, .. } = *self;
        let raised =
            record.order.filter(|order| order.target >= group.target).map_or(now, |order| order.raised);
        let present: Vec<_> = group.present().collect();
        let mut members = GroupMembers::default();
        for instance in &present {
            match instance.node.as_ref().and_then(|name| cluster.node(name)) {
                Some(node) => self.classify_member(&mut members, instance, node),
                None => self.classify_instance_without_node(&mut members, instance),
            }
        }

        // The part of the target that has no instance yet.
        let gap = group.target.saturating_sub(present.len() as u32);
        members.held_places =
            gap.min(group.instances.iter().filter(|it| self.is_slow_to_go(it)).count() as u32);
        let not_yet_created = gap - members.held_places;
        let (id, deadline) =
            (Name::from(format!("target {}", group.target)), after(raised, self.provision_time()));
        let is_overdue = now >= deadline || record.blamed.contains(&id);
        // An attempt that failed before the target was raised says nothing about this order.
        let failure = group.failure.as_ref().filter(|failure| {
            failure.at.is_none_or(|at| after(at, CLOCK_SKEW) >= raised) || record.blamed.contains(&id)
        });
        let mut given_up = 0;
        if not_yet_created > 0 && (is_overdue || failure.is_some()) {
            let (reason, cause) = match failure {
                Some(failure) => (BackoffReason::MachineFailed, failure.words.clone()),
                None => {
                    let machines = counted(not_yet_created as usize, "machine");
                    let timeout = rough_duration(self.provision_time());
                    (BackoffReason::TimedOut, format!("{machines} did not appear within {timeout}"))
                }
            };
            members.failures.push(FailedInstance { id, reason, cause });
            given_up = not_yet_created;
        } else if not_yet_created > 0 {
            members.unregistered += not_yet_created;
            members.note_deadline(deadline);
        }
        members.never_registering += given_up;
        // The new target is counted from the instances, not subtracted from the old target, so a retry is harmless.
        members.target_without_failed =
            group.target.min((present.len() - members.to_remove.len()) as u32 + gap - given_up);
        // The extra machines of a rollout replace others, so nothing beyond the target counts as upcoming.
        members.unregistered =
            members.unregistered.min(group.target.saturating_sub(members.registered() as u32));
        self.find_warm_starts(&mut members);
        members
    }

    /// Whether the instance keeps its successor from being created, and may go on doing so for long.
    fn is_slow_to_go(&self, instance: &Instance) -> bool {
        let node = instance.node.as_ref().and_then(|name| self.cluster.node(name));
        instance.holds_place_since.is_some_and(|since| {
            self.now >= after(since, QUICK_DELETION)
                || node.is_some_and(|node| !super::is_idle(self.cluster, node))
        })
    }

    /// A machine from a warm pool comes with its old Node, which stays unready until the machine has started. Moves
    /// such nodes from `unready` to `starting`.
    fn find_warm_starts(&self, members: &mut GroupMembers<'a>) {
        let Self { group, record, now, .. } = *self;
        let opened = record.order.map_or(now, |order| order.opened);
        let is_new =
            |member: &Member| member.node.created.is_some_and(|it| it.as_second() >= opened.as_second());
        let new_nodes = members.all().filter(|member| is_new(member)).count() as u32;
        let mut unaccounted =
            group.target.saturating_sub(record.grown_from.unwrap_or(group.target)).saturating_sub(
                new_nodes + members.unregistered + members.never_registering + members.held_places,
            );
        let deadline = after(record.order.map_or(now, |order| order.raised), self.startup_time());
        for member in std::mem::take(&mut members.unready) {
            let name = &member.node.name;
            let may_be_warm = !member.node.ready && !is_new(&member) && !record.unready_before.contains(name);
            if !may_be_warm || !(member.is_launching || unaccounted > 0) {
                members.unready.push(member);
            } else if now < deadline {
                unaccounted = unaccounted.saturating_sub(1);
                members.awaited.get_or_insert(format!("node {name} is still not Ready"));
                members.starting.push(member);
                members.note_deadline(deadline);
            } else {
                let cause =
                    format!("after {}, node {name} is still not Ready", rough_duration(self.startup_time()));
                members.failures.push(FailedInstance {
                    id: name.clone(),
                    reason: BackoffReason::TimedOut,
                    cause,
                });
                members.unready.push(member);
            }
        }
    }

    fn classify_instance_without_node(&self, members: &mut GroupMembers, instance: &Instance) {
        let since = instance.created.unwrap_or_else(|| {
            let order = self.record.order.filter(|_| self.record.failed_before.contains(&instance.id));
            let known =
                self.record.first_listed.get(&instance.id).copied().or(order.map(|order| order.opened));
            *members.first_listed.entry(instance.id.clone()).or_insert(known.unwrap_or(self.now))
        });
        let (id, mut deadline) = (&instance.id, after(since, self.provision_time()));
        // The cache may show the node a moment later than the provider does, or the node may have been deleted.
        if instance.node.is_some() && self.now < deadline {
            let noticed = self.record.missing.get(id).copied().unwrap_or(self.now);
            members.missing.insert(id.clone(), noticed);
            deadline = after(noticed, CACHE_LAG);
        }
        let (reason, cause) = match (&instance.failure, &instance.node) {
            (Some(message), None) => {
                (BackoffReason::MachineFailed, format!("machine {id} failed: {message}"))
            }
            (None, _) if self.now < deadline && !self.record.blamed.contains(id) => {
                members.unregistered += 1;
                return members.note_deadline(deadline);
            }
            // The instance did register, so this is no failed scale-up. Its node may be in another cluster.
            (_, Some(_)) => return members.never_registering += 1,
            (None, None) => {
                let progress =
                    instance.progress.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
                let timeout = rough_duration(self.provision_time());
                (BackoffReason::TimedOut, format!("machine {id} did not register within {timeout}{progress}"))
            }
        };
        members.failures.push(FailedInstance { id: id.clone(), reason, cause });
        members.never_registering += 1;
        let is_ours =
            !instance.is_anonymous && !instance.is_protected && !self.record.failed_before.contains(id);
        members.to_remove.extend(is_ours.then(|| id.clone()));
    }

    fn classify_member(&self, members: &mut GroupMembers<'a>, instance: &Instance, node: &'a Arc<Node>) {
        let member = Member { node, is_outdated: instance.is_outdated, is_launching: instance.is_launching };
        let startup_time = self.startup_time();
        let created = node.created.unwrap_or(Timestamp::UNIX_EPOCH);
        let deadline = after(created, startup_time);
        let was_ordered =
            self.record.order.is_some_and(|order| created.as_second() >= order.opened.as_second());
        // A group also gets nodes that plimsoll has not ordered, such as the replacement of a spot instance.
        let awaits_drivers = was_ordered || self.now < deadline && !instance.is_outdated;
        let unready_reason = self.unready_reason(member).or_else(|| {
            let driver = devices::awaited_driver(
                self.cluster,
                node,
                &self.expected.filter(|_| awaits_drivers)?.devices,
            )?;
            Some(format!("has no ResourceSlice from the driver {driver}"))
        });
        let awaited = unready_reason
            .clone()
            .or_else(|| self.difference_from_template(node, created).filter(|_| was_ordered));
        if let Some(awaited) = awaited.filter(|_| self.now < deadline && !node.unreachable) {
            members.awaited.get_or_insert(format!("node {} still {awaited}", node.name));
            members.starting.push(member);
            return members.note_deadline(deadline);
        }
        let Some(unready_reason) = unready_reason else { return members.ready.push(member) };
        members.unready.push(member);
        if was_ordered && (deadline..after(deadline, STARTUP_FAILURE_WINDOW)).contains(&self.now) {
            let cause =
                format!("after {}, node {} still {unready_reason}", rough_duration(startup_time), node.name);
            members.failures.push(FailedInstance {
                id: instance.id.clone(),
                reason: BackoffReason::TimedOut,
                cause,
            });
        }
    }

    /// Returns the evidence that a node of any age has not finished starting, as a predicate of the node.
    fn unready_reason(&self, Member { node, is_outdated, .. }: Member) -> Option<String> {
        let is_ruled_out =
            |device: &ResourceName| self.record.correction.as_ref().is_some_and(|it| it.rules_out(device));
        let declared = self
            .group
            .declared
            .capacity
            .iter()
            .filter(|(name, count)| name.is_extended() && count.is_positive() && !is_ruled_out(name));
        let devices: Vec<_> =
            declared.map(|(name, _)| name).filter(|name| !is_outdated && !advertises(node, name)).collect();
        let has_no_device = || {
            !node.allocatable.iter().any(|(name, count)| name.is_accelerator() && count > 0)
                && self.cluster.devices_of(&node.name).is_empty()
        };
        match node.taints.iter().find(|taint| taints::is_start_up(taint, self.settings)) {
            _ if !node.ready => Some("is not Ready".into()),
            Some(taint) => Some(format!("has the taint {taint}")),
            None if !devices.is_empty() => Some(format!("advertises no {}", joined(devices, " or "))),
            None => (node.is_labelled_with_a_gpu() && has_no_device()).then(|| "advertises no GPU".into()),
        }
    }

    /// Returns something in the template that a newly ordered node still lacks. Plugins remove their taints and add
    /// their labels and drivers after a node turns Ready. Comparing with the template avoids having to know each
    /// plugin.
    fn difference_from_template(&self, node: &Node, created: Timestamp) -> Option<String> {
        let NodeTemplate { labels, taints: expected_taints, allocatable, drivers, model, .. } =
            self.expected?;
        let is_unexpected = |taint: &&Taint| {
            taint.blocks_scheduling()
                && !expected_taints.contains(taint)
                && !taints::is_temporary(taint, self.settings)
        };
        let taint = node
            .taints
            .iter()
            .find(is_unexpected)
            .filter(|_| self.now < after(created, UNKNOWN_TAINT_TIMEOUT));
        let label = labels.iter().find(|(key, _)| node.labels.get(key).is_none());
        let device = allocatable
            .iter()
            .find(|(name, count)| count.is_positive() && name.is_extended() && !advertises(node, name));
        let installed = |driver| {
            self.cluster.drivers_of(&node.name).is_some_and(|drivers| drivers.limits.contains_key(driver))
        };
        let is_expected =
            |driver| model.is_some() || self.cluster.required_drivers().any(|required| required == driver);
        let driver = drivers
            .iter()
            .flat_map(|drivers| drivers.limits.keys())
            .find(|driver| is_expected(*driver) && !installed(*driver));
        let differences = [
            taint.map(|taint| format!("has the taint {taint}")),
            device.map(|(name, _)| format!("advertises no {name}")),
            label.map(|(key, _)| format!("lacks the label {key}")),
            driver.map(|driver| format!("lacks the driver {driver}")),
        ];
        differences.into_iter().flatten().next()
    }

    fn startup_time(&self) -> SignedDuration {
        self.group.options.max_startup_time.unwrap_or(self.settings.max_startup_time.0)
    }

    fn provision_time(&self) -> SignedDuration {
        self.group.options.max_provision_time.unwrap_or(self.settings.max_provision_time.0)
    }
}

fn after(start: Timestamp, duration: SignedDuration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}

impl<'a> GroupMembers<'a> {
    pub fn all(&self) -> impl Iterator<Item = &Member<'a>> {
        [&self.ready, &self.starting, &self.unready].into_iter().flatten()
    }

    /// The newest node that has started, or that has had its time to start and lacks only its devices.
    pub fn newest_started(&self, settings: &NodeSettings) -> Option<&'a Node> {
        let members = self.ready.iter().chain(&self.unready).filter(|member| !member.is_outdated);
        let started = members.map(|member| &**member.node).filter(|node| taints::has_started(node, settings));
        started.max_by_key(|node| (node.created, &node.name))
    }
    pub fn registered(&self) -> usize {
        self.ready.len() + self.starting.len() + self.unready.len()
    }

    pub fn upcoming(&self) -> u32 {
        self.unregistered + self.starting.len() as u32
    }

    fn note_deadline(&mut self, deadline: Timestamp) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }
}

/// A provider counts whole GPUs, which NVIDIA's plugin may advertise as shares or slices.
fn advertises(node: &Node, device: &ResourceName) -> bool {
    let is_shared_gpu = |name: &str| {
        device.as_str() == "nvidia.com/gpu"
            && ["nvidia.com/gpu.", "nvidia.com/mig-"].iter().any(|prefix| name.starts_with(prefix))
    };
    node.allocatable.iter().any(|(name, count)| count > 0 && (name == device || is_shared_gpu(name.as_str())))
}

/// A node that is unready this long after its start-up deadline has broken down, which is not a failed scale-up.
const STARTUP_FAILURE_WINDOW: SignedDuration = SignedDuration::from_mins(5);
/// After this long, an unknown taint is treated as a permanent taint of the group.
const UNKNOWN_TAINT_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(2);
const CACHE_LAG: SignedDuration = SignedDuration::from_secs(20);
/// An empty machine that is deleted in the ordinary way is gone within this time.
const QUICK_DELETION: SignedDuration = SignedDuration::from_mins(1);
