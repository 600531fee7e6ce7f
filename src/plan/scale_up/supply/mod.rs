//! The nodes that one group can supply: those that are on their way, and those that could be ordered.

mod corrections;
mod devices;
mod learning;
mod members;
mod record;
mod reverts;
mod taints;
mod template;
mod withdrawal;

use std::sync::Arc;

use jiff::Timestamp;

use self::{learning::Learnt, members::GroupMembers, record::note_order};
pub use self::{
    record::{back_off, note_resize},
    taints::has_started,
};
use super::{
    Notice, ScaleUp,
    limits::{ClusterTotals, ScaleUpLimit},
};
use crate::{
    capacity::{GroupOffer, NodePrice},
    cluster::Cluster,
    config::NodeSettings,
    fit::{self, Host, IncomingPod},
    model::{
        Container, Declared, Instance, Labels, Name, Node, NodeGroup, Pod, PodSpec, Price, Requirements,
        ResourceName, Role,
    },
    state::{AddableNode, GroupRecord, NodeTemplate},
};

/// A group as a source of nodes for the packer. Other modules refer to a supply by its index in the list of supplies.
#[derive(Clone)]
pub struct GroupSupply<'a> {
    pub group: &'a NodeGroup,
    pub members: GroupMembers<'a>,
    pub record: GroupRecord,
    /// The back-offs and corrections that began in this pass.
    pub notices: Vec<Notice>,
    /// When the newest node of the open order registered, once that node is ready.
    pub last_added: Option<Timestamp>,
    /// Why the group is unusable, if it is. It then has no template.
    pub problem: Option<String>,
    pub template: Option<NodeTemplate>,
    /// `None` without a template.
    price: Option<NodePrice>,
    /// Has one entry if the group does not span zones, and none if the group has no template.
    zones: Vec<Zone>,
    /// The starting nodes that run only per-node pods, as they will be once started. Like an unregistered node, each
    /// enters the projection only when a pod needs it, so that a later pass repeats this pass's packing.
    idle: Vec<Host>,
    /// The unregistered nodes that the plan has not used yet.
    unregistered: u32,
    /// The nodes that this plan orders.
    ordered: u32,
    names_used: u32,
    /// The back-off or bad health that forbids ordering from this group.
    blocking_limits: Vec<ScaleUpLimit>,
    pub next_nodes: Vec<NextNode>,
}

#[derive(Clone)]
struct Zone {
    /// A new node in this zone, with its DaemonSet and static pods.
    host: Host,
    /// How many members the zone has, including the new nodes that the plan uses.
    members: u32,
}

/// A node that the packer could add to the projection next.
#[derive(Clone)]
pub struct NextNode {
    pub host: Host,
    pub origin: Origin,
    zone_index: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// A registered node that is still starting, by its index in `GroupSupply::idle`.
    Starting(usize),
    Unregistered,
    ToOrder,
}

impl<'a> GroupSupply<'a> {
    pub fn new(
        cluster: &'a Cluster,
        settings: &NodeSettings,
        group: &'a NodeGroup,
        daemons: &[IncomingPod],
        now: Timestamp,
    ) -> Self {
        let mut record = cluster.state().groups.get(&group.id).cloned().unwrap_or_default();
        record.backoff.take_if(|backoff| {
            now >= backoff.until && now.duration_since(backoff.failed) >= settings.backoff.reset_after.0
        });
        let reverted = reverts::check(&mut record, group, settings, now);
        let Learnt { members, template, notice } =
            learning::learn(cluster, settings, group, &mut record, now);
        // An order that was refused or withdrawn brings no node to take back.
        if let Some(take_back) = &mut record.take_back {
            let delivered = take_back.delivered(members.all().map(|member| &**member.node)).len() as u32;
            take_back.nodes = take_back.nodes.min(delivered + members.unregistered);
        }
        record.take_back.take_if(|it| it.nodes == 0 || now >= it.until);
        let is_ordered = |created: &Timestamp| {
            record.order.is_some_and(|order| created.as_second() >= order.opened.as_second())
        };

        let mut this = Self {
            template,
            unregistered: members.unregistered,
            last_added: members
                .ready
                .iter()
                .filter_map(|member| member.node.created)
                .filter(is_ordered)
                .max(),
            notices: reverted
                .map(|backoff| Notice::BackedOff(group.id.clone(), backoff))
                .into_iter()
                .chain(notice)
                .collect(),
            problem: None,
            price: None,
            group,
            members,
            record,
            zones: Vec::new(),
            idle: Vec::new(),
            ordered: 0,
            names_used: 0,
            blocking_limits: Vec::new(),
            next_nodes: Vec::new(),
        };
        this.check_usable();
        this.update_record(settings, now);
        this.add_per_node_pods(cluster, settings, daemons);
        this.refresh_next_nodes();
        this.price = this.next().map(|next| NodePrice::of_next_node(&settings.prices, cluster, group, next));
        this
    }

    fn check_usable(&mut self) {
        let Declared { advice, unreliable, .. } = &self.group.declared;
        let maximum = if self.group.max == 0 { "its maximum size is 0, and " } else { "" };
        let has_timed_out = |id: &Name| self.members.failures.iter().any(|failure| failure.id == *id);
        let never_joined = self.instances_of_others().find(|instance| has_timed_out(&instance.id));
        self.problem = match (never_joined, unreliable) {
            (Some(instance), _) => Some(format!(
                "none of its machines, such as {}, has ever joined this cluster, so it may be another cluster's; \
                 narrow the settings that select groups, or repair those machines",
                instance.id
            )),
            _ if self.template.is_some() => return,
            (None, Some(cause)) => Some(format!(
                "{maximum}no node of it has been seen, and its taints and operating system are unknown: {cause}"
            )),
            (None, None) => Some(format!(
                "{maximum}no node of it has been seen, so its cpu and memory are unknown; {advice}"
            )),
        };
        self.template = None;
    }

    /// The instances that plimsoll did not order, if nothing shows that the group belongs to this cluster.
    fn instances_of_others(&self) -> impl Iterator<Item = &'a Instance> + use<'a, '_> {
        let Self { group, members, record, .. } = self;
        let is_unproven = !group.is_known_ours && record.learnt.is_none() && members.registered() == 0;
        let is_ordered =
            |instance: &Instance| record.grown_from.is_some() && !record.failed_before.contains(&instance.id);
        let instances = is_unproven.then(|| group.present()).into_iter().flatten();
        instances.filter(move |instance| {
            instance.node.is_none() && instance.failure.is_none() && !is_ordered(instance)
        })
    }

    fn update_record(&mut self, settings: &NodeSettings, now: Timestamp) {
        let (must_withdraw, withdraws) = (self.wanted_withdrawal().is_some(), self.withdrawal().is_some());
        self.blocking_limits.extend(self.group.cannot_grow.clone().map(ScaleUpLimit::GroupCannotGrow));
        if self.instances_of_others().next().is_some() {
            let cause =
                "has machines that plimsoll did not order, and waits for one of them to join this cluster";
            self.blocking_limits.push(ScaleUpLimit::GroupCannotGrow(cause.into()));
        }
        let Self { members, record, .. } = self;
        let is_backed_off = record.backoff.as_ref().is_some_and(|backoff| now < backoff.until);
        let new_failure = members.failures.iter().find(|failure| !record.blamed.contains(&failure.id));
        // If an old failure makes a new order be withdrawn, back off again. Otherwise the order would repeat for ever.
        if let Some(failure) =
            new_failure.or(members.failures.first().filter(|_| withdraws && !is_backed_off))
        {
            let backoff = back_off(record, settings, failure.reason, failure.cause.clone(), now);
            self.notices.push(Notice::BackedOff(self.group.id.clone(), backoff));
        }
        record.blamed = members.failures.iter().map(|failure| failure.id.clone()).collect();
        record.missing.clone_from(&members.missing);
        record.first_listed.clone_from(&members.first_listed);
        record.grown_from.take_if(|_| members.upcoming() == 0 && !must_withdraw);
        record.failed_before.retain(|_| record.grown_from.is_some());
        if record.grown_from.is_none() {
            record.unready_before = members.unready.iter().map(|member| member.node.name.clone()).collect();
        }
        match members.upcoming() {
            0 => record.order = None,
            _ => note_order(record, self.group.target, now),
        }

        self.blocking_limits
            .extend(record.backoff.clone().filter(|backoff| now < backoff.until).map(ScaleUpLimit::Backoff));
        let (unready, nodes) = (members.unready.len(), members.registered());
        self.blocking_limits.extend(
            settings
                .unhealthy_beyond
                .is_exceeded(unready, nodes)
                .then_some(ScaleUpLimit::GroupUnhealthy { unready, nodes }),
        );
    }

    /// Builds `zones` and `idle`, with the DaemonSet and static pods that each of those nodes will run.
    fn add_per_node_pods(&mut self, cluster: &Cluster, settings: &NodeSettings, daemons: &[IncomingPod]) {
        let Some(template) = &self.template else { return };
        let statics: Vec<_> = template
            .static_pods
            .iter()
            .map(|requests| IncomingPod::new(cluster, static_pod(requests.clone())))
            .collect();
        let devices = fit::Devices::new(cluster);
        let with_per_node_pods = |node: Node| {
            let mut host = Host::new(Arc::new(node), template.drivers.clone());
            let node = host.node.clone();
            host.expect_devices(&template.devices);
            let runs_here = |daemon: &&IncomingPod| {
                daemon.pod.node.is_none()
                    && fit::exclusions(&daemon.pod.spec.placement, &node).next().is_none()
            };
            for incoming in daemons.iter().filter(runs_here).chain(&statics) {
                host.add(incoming);
                devices.set_aside(incoming, &mut host);
            }
            host
        };
        let members = || self.members.all();
        let zone_labels = if template.zones.is_empty() { &[Labels::default()][..] } else { &template.zones };
        self.zones = zone_labels
            .iter()
            .map(|zone| {
                let node = Node {
                    labels: template.labels.overlaid(zone),
                    taints: template.taints.clone(),
                    capacity: (&template.capacity).into(),
                    allocatable: (&template.allocatable).into(),
                    ready: true,
                    ..Node::default()
                };
                let in_zone =
                    members().filter(|member| member.node.labels.get(Node::ZONE) == zone.get(Node::ZONE));
                Zone { host: with_per_node_pods(self.with_name(node, 0)), members: in_zone.count() as u32 }
            })
            .collect();
        let idle = self.members.starting.iter().filter(|member| is_idle(cluster, member.node));
        self.idle = idle.map(|member| with_per_node_pods(self.once_started(member.node, settings))).collect();

        // If the newest member went to a zone that was not the emptiest, assume that the next one goes there too.
        let newest = members()
            .max_by_key(|member| (member.node.created, &member.node.name))
            .and_then(|member| member.node.labels.get(Node::ZONE));
        let fewest = self.zones.iter().map(|zone| zone.members).min().unwrap_or(0);
        let is_overfilled =
            |zone: &Zone| zone.host.node.labels.get(Node::ZONE) == newest && zone.members > fewest + 1;
        if let Some(at) = self.zones.iter().position(is_overfilled) {
            self.zones = vec![self.zones.swap_remove(at)];
        }
    }

    /// Returns a starting node as it will be once it has started.
    pub fn once_started(&self, node: &Node, settings: &NodeSettings) -> Node {
        let mut node = Node { ready: true, ..node.clone() };
        let Some(template) = &self.template else { return node };
        node.taints.retain(|taint| template.taints.contains(taint) && !taints::is_temporary(taint, settings));
        node.labels = template.labels.overlaid(&node.labels);
        for (name, quantity) in template.allocatable.iter() {
            let missing = if node.allocatable.get(name) == 0 { name.amount(quantity) } else { 0 };
            node.allocatable.add_amount(name, missing);
        }
        node
    }

    /// One node of each kind that the group can supply, for checking whether the group suits a pod.
    pub fn sample_nodes(&self) -> impl Iterator<Item = &Host> {
        let starting = self.next_nodes.iter().filter(|next| matches!(next.origin, Origin::Starting(_)));
        self.zones.iter().map(|zone| &zone.host).chain(starting.map(|next| &next.host))
    }

    /// The new node that would follow those that the plan uses.
    pub fn next(&self) -> Option<&Host> {
        self.next_nodes.last().map(|next_node| &next_node.host)
    }

    /// The most that a new node can cost. Zero if the group cannot add one.
    pub fn highest_price(&self) -> Price {
        self.price.map(|price| price.range.highest).unwrap_or_default()
    }

    pub fn offer(&self, totals: &ClusterTotals, priority: Option<i64>, family: usize) -> Option<GroupOffer> {
        let mut zones: Vec<_> = self.zones.iter().collect();
        zones.sort_by_key(|zone| zone.members);
        let hosts = zones.into_iter().map(|zone| zone.host.clone()).collect();
        Some(GroupOffer {
            group: self.group.id.clone(),
            hosts,
            price: self.price?,
            room: self.room(totals),
            priority,
            family,
        })
    }

    /// Uses the node at this index of `next_nodes`.
    pub fn take(&mut self, next_node: usize, totals: &mut ClusterTotals) -> (Host, Origin) {
        let NextNode { host, origin, zone_index } = self.next_nodes.swap_remove(next_node);
        match origin {
            Origin::Starting(at) => drop(self.idle.remove(at)),
            Origin::Unregistered => self.unregistered -= 1,
            Origin::ToOrder => {
                self.ordered += 1;
                totals.add(&host.node.capacity, 1);
            }
        }
        self.zones[zone_index].members += u32::from(!matches!(origin, Origin::Starting(_)));
        self.refresh_next_nodes();
        (host, origin)
    }

    /// Offers one idle starting node from each zone, and then a new node in the emptiest zone, where a cloud would put
    /// it.
    fn refresh_next_nodes(&mut self) {
        self.next_nodes.clear();
        let zone = |host: &Host| host.node.labels.value(Node::ZONE).cloned();
        for (at, host) in self.idle.iter().enumerate() {
            if self.next_nodes.iter().all(|next_node| zone(&next_node.host) != zone(host)) {
                self.next_nodes.push(NextNode {
                    host: host.clone(),
                    origin: Origin::Starting(at),
                    zone_index: 0,
                });
            }
        }
        self.names_used += 1;
        let Some((zone_index, Zone { host, .. })) =
            self.zones.iter().enumerate().min_by_key(|(_, zone)| zone.members)
        else {
            return;
        };
        let origin = if self.unregistered > 0 { Origin::Unregistered } else { Origin::ToOrder };
        self.next_nodes.push(NextNode {
            host: host.moved_to(self.with_name(Node::clone(&host.node), self.names_used)),
            origin,
            zone_index,
        });
    }

    fn with_name(&self, node: Node, number: u32) -> Node {
        let name = Name::from(format!("new node {number} of {}", self.group.id));
        let keys = self
            .template
            .iter()
            .flat_map(|template| &template.name_labels)
            .map(|key| &**key)
            .chain([Node::HOSTNAME]);
        Node { labels: node.labels.overlaid(&keys.map(|key| (key, name.clone())).collect()), name, ..node }
    }

    /// Every limit that forbids ordering one more node.
    pub fn limits(&self, totals: &ClusterTotals) -> Vec<ScaleUpLimit> {
        let full = (self.headroom() == 0).then_some(ScaleUpLimit::GroupMaximum(self.group.max));
        let reached = self.next().into_iter().flat_map(|next| totals.limits(&next.node.capacity));
        self.blocking_limits.iter().cloned().chain(full).chain(reached).collect()
    }

    /// How many more nodes could be ordered.
    pub fn room(&self, totals: &ClusterTotals) -> u32 {
        let next = self.next().filter(|_| self.blocking_limits.is_empty());
        next.map_or(0, |next| self.headroom().min(totals.room(&next.node.capacity)))
    }

    /// How many of the nodes on their way the plan has not used yet.
    pub fn unused(&self) -> u32 {
        self.unregistered + self.idle.len() as u32
    }

    /// The group's size with the plan's orders, and without the unused nodes on their way.
    pub fn size_in_use(&self) -> u32 {
        self.group.target.saturating_add(self.ordered).saturating_sub(self.unused())
    }

    pub fn is_healthy(&self) -> bool {
        !self.blocking_limits.iter().any(|limit| matches!(limit, ScaleUpLimit::GroupUnhealthy { .. }))
    }

    pub fn order_up_to_minimum(&mut self, totals: &mut ClusterTotals) {
        let missing = self.group.min.saturating_sub(self.group.target + self.ordered).min(self.room(totals));
        self.next().inspect(|next| totals.add(&next.node.capacity, missing));
        self.ordered += missing;
    }

    pub fn scale_up(&self) -> Option<ScaleUp> {
        let NodeGroup { id, target, max, .. } = self.group;
        (self.ordered > 0).then(|| ScaleUp {
            group: id.clone(),
            from: *target,
            to: target + self.ordered,
            max: *max,
        })
    }

    /// A new node for each zone, if a node is on its way or the size limits allow one more. Back-offs are ignored,
    /// because they are temporary and must not change the size of pods.
    pub fn addable(&self, totals: &ClusterTotals) -> impl Iterator<Item = AddableNode> {
        let is_allowed = |node: &Node| {
            self.headroom() > 0 && self.group.cannot_grow.is_none() && totals.allows_size(&node.capacity)
        };
        let coming =
            self.zones.iter().filter(move |zone| self.members.upcoming() > 0 || is_allowed(&zone.host.node));
        coming.map(|Zone { host, .. }| {
            let Node { labels, taints, .. } = Node::clone(&host.node);
            AddableNode { group: self.group.id.clone(), labels, taints, room: (&host.free()).into() }
        })
    }

    fn headroom(&self) -> u32 {
        self.group.max.saturating_sub(self.group.target).saturating_sub(self.ordered)
    }
}

/// Whether the node runs only DaemonSet and static pods.
pub fn is_idle(cluster: &Cluster, node: &Node) -> bool {
    cluster.pods_on(&node.name).all(|pod| pod.is_per_node())
}

fn static_pod(mut requests: crate::model::ResourceList) -> Arc<Pod> {
    requests.set(ResourceName::Pods, None);
    let container = Container {
        name: Name::default(),
        role: Role::Main,
        restarts_for: Default::default(),
        program: Default::default(),
        resources: Requirements { requests, ..Default::default() },
    };
    Arc::new(Pod {
        spec: Arc::new(PodSpec { containers: vec![container], ..Default::default() }),
        ..Default::default()
    })
}
