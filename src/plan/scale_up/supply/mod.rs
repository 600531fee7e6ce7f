//! What one node group can deliver: the nodes on their way, and those that it could add.

mod members;
mod record;
mod taints;
mod template;

use std::sync::Arc;

use jiff::Timestamp;

use self::{
    members::{GroupMembers, InstanceClassifier},
    record::note_order,
};
pub use self::{
    record::{back_off, note_resize},
    taints::is_start_up,
};
use super::{
    ScaleUp, Withdrawal,
    limits::{ClusterTotals, ScaleUpLimit},
};
use crate::{
    cluster::Cluster,
    config::NodeSettings,
    fit::{self, Host, IncomingPod},
    model::{Container, Labels, Name, Node, NodeGroup, Pod, PodSpec, Requirements, ResourceName, Role},
    state::{AddableNode, Backoff, GroupRecord, NodeTemplate},
};

pub struct GroupSupply<'a> {
    pub group: &'a NodeGroup,
    pub members: GroupMembers<'a>,
    pub record: GroupRecord,
    /// The failure that this pass has found.
    pub new_backoff: Option<Backoff>,
    pub template: Option<NodeTemplate>,
    /// A new member with its DaemonSets' pods, for each zone, and how many members that zone has.
    variants: Vec<(Host, u32)>,
    /// Starting members that run nothing yet, as they will be. Like the unregistered ones, each
    /// enters the layout only when a pod needs it, so that a later pass repeats this one's packing.
    idle: Vec<Host>,
    unregistered: u32,
    ordered: u32,
    named: u32,
    /// What rules out ordering, other than a size.
    stoppages: Vec<ScaleUpLimit>,
    pub next_nodes: Vec<NextNode>,
}

/// A node that the layout could be given next.
pub struct NextNode {
    pub host: Host,
    pub origin: Origin,
    variant: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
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
        let earlier = record.learnt.clone();
        record.learnt.take_if(|learnt| learnt.shape != group.shape);
        record
            .backoff
            .take_if(|it| now >= it.until && now.duration_since(it.failed) >= settings.backoff.reset_after.0);
        let expected = record.learnt.clone().or_else(|| template::declared(cluster, settings, group));
        let members = InstanceClassifier {
            cluster,
            settings,
            group,
            record: &record,
            expected: expected.as_ref(),
            now,
        }
        .members();
        record.learnt =
            template::learnt(cluster, settings, group, &members, expected.as_ref(), earlier.as_ref())
                .or(record.learnt);

        let mut this = Self {
            template: record.learnt.clone().or(expected),
            unregistered: members.unregistered,
            group,
            members,
            record,
            new_backoff: None,
            variants: Vec::new(),
            idle: Vec::new(),
            ordered: 0,
            named: 0,
            stoppages: Vec::new(),
            next_nodes: Vec::new(),
        };
        this.update_record(settings, now);
        this.add_per_node_pods(cluster, settings, daemons);
        this.refresh_offers();
        this
    }

    fn update_record(&mut self, settings: &NodeSettings, now: Timestamp) {
        let must_withdraw = self.withdrawal().is_some();
        let Self { members, record, .. } = self;
        let is_paused = record.backoff.as_ref().is_some_and(|backoff| now < backoff.until);
        let news = members.failures.iter().find(|failure| !record.blamed.contains(&failure.id));
        // An old failure that takes the place of a new order must not lead to a loop of orders.
        if let Some(failure) = news.or(members.failures.first().filter(|_| must_withdraw && !is_paused)) {
            self.new_backoff = Some(back_off(record, settings, failure.reason, failure.cause.clone(), now));
        }
        record.blamed = members.failures.iter().map(|failure| failure.id.clone()).collect();
        record.missing.clone_from(&members.missing);
        record.grown_from.take_if(|_| members.upcoming() == 0 && !must_withdraw);
        record.failed_before.retain(|_| record.grown_from.is_some());
        match members.upcoming() {
            0 => record.order = None,
            _ => note_order(record, self.group.target, now),
        }

        self.stoppages
            .extend(record.backoff.clone().filter(|backoff| now < backoff.until).map(ScaleUpLimit::Backoff));
        let (unready, nodes) = (members.unready.len(), members.registered());
        self.stoppages.extend(
            settings
                .unhealthy_beyond
                .is_passed(unready, nodes)
                .then_some(ScaleUpLimit::GroupUnhealthy { unready, nodes }),
        );
    }

    /// Puts on a new member, and on each idle starting one, the pods that every node gets.
    fn add_per_node_pods(&mut self, cluster: &Cluster, settings: &NodeSettings, daemons: &[IncomingPod]) {
        let Some(template) = &self.template else { return };
        let statics: Vec<_> =
            template.static_pods.iter().map(|it| IncomingPod::new(cluster, static_pod(it.clone()))).collect();
        let with_per_node_pods = |node: Node| {
            let mut host = Host::new(Arc::new(node), template.drivers.clone());
            let node = host.node.clone();
            let runs_here = |it: &&IncomingPod| {
                it.pod.node.is_none() && fit::exclusions(&it.pod.spec.placement, &node).next().is_none()
            };
            daemons.iter().filter(runs_here).chain(&statics).for_each(|incoming| host.add(incoming));
            host
        };
        let members =
            || [&self.members.ready, &self.members.starting, &self.members.unready].into_iter().flatten();
        let zones = if template.zones.is_empty() { &[Labels::default()][..] } else { &template.zones };
        self.variants = zones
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
                let in_zone = members().filter(|it| it.node.labels.get(Node::ZONE) == zone.get(Node::ZONE));
                (with_per_node_pods(self.with_name(node, 0)), in_zone.count() as u32)
            })
            .collect();
        let idle = self.members.starting.iter().filter(|it| is_idle(cluster, it.node));
        self.idle = idle.map(|it| with_per_node_pods(self.once_started(it.node, settings))).collect();

        // If the newest member did not go to the emptiest zone, the next will not either.
        let newest = members()
            .max_by_key(|it| (it.node.created, &it.node.name))
            .and_then(|it| it.node.labels.get(Node::ZONE));
        let fewest = self.variants.iter().map(|(_, members)| *members).min().unwrap_or(0);
        if let Some(at) = self
            .variants
            .iter()
            .position(|(host, members)| host.node.labels.get(Node::ZONE) == newest && *members > fewest + 1)
        {
            self.variants = vec![self.variants.swap_remove(at)];
        }
    }

    /// A starting member as it will be.
    pub fn once_started(&self, node: &Node, settings: &NodeSettings) -> Node {
        let mut node = Node { ready: true, ..node.clone() };
        let Some(template) = &self.template else { return node };
        node.taints.retain(|taint| template.taints.contains(taint) && !taints::is_passing(taint, settings));
        node.labels = template.labels.overlaid(&node.labels);
        for (name, quantity) in template.allocatable.iter() {
            let lack = if node.allocatable.get(name) == 0 { name.amount(quantity) } else { 0 };
            node.allocatable.add_amount(name, lack);
        }
        node
    }

    /// Any new member, to judge the group by.
    pub fn samples(&self) -> impl Iterator<Item = &Host> {
        self.variants.iter().map(|(host, _)| host).chain(
            self.next_nodes.iter().filter(|it| matches!(it.origin, Origin::Starting(_))).map(|it| &it.host),
        )
    }

    /// The member that would come after those that the plan uses.
    pub fn next(&self) -> Option<&Host> {
        self.next_nodes.last().map(|next_node| &next_node.host)
    }

    pub fn take(&mut self, next_node: usize, totals: &mut ClusterTotals) -> (Host, Origin) {
        let NextNode { host, origin, variant } = self.next_nodes.swap_remove(next_node);
        match origin {
            Origin::Starting(at) => drop(self.idle.remove(at)),
            Origin::Unregistered => self.unregistered -= 1,
            Origin::ToOrder => {
                self.ordered += 1;
                totals.add(&host.node.capacity, 1);
            }
        }
        self.variants[variant].1 += u32::from(!matches!(origin, Origin::Starting(_)));
        self.refresh_offers();
        (host, origin)
    }

    /// One starting member of each zone, and then a new one. Clouds put that in their emptiest zone.
    fn refresh_offers(&mut self) {
        self.next_nodes.clear();
        let zone = |host: &Host| host.node.labels.value(Node::ZONE).cloned();
        for (at, host) in self.idle.iter().enumerate() {
            if self.next_nodes.iter().all(|next_node| zone(&next_node.host) != zone(host)) {
                self.next_nodes.push(NextNode {
                    host: host.clone(),
                    origin: Origin::Starting(at),
                    variant: 0,
                });
            }
        }
        self.named += 1;
        let Some((variant, (host, _))) =
            self.variants.iter().enumerate().min_by_key(|(_, (_, members))| *members)
        else {
            return;
        };
        let origin = if self.unregistered > 0 { Origin::Unregistered } else { Origin::ToOrder };
        self.next_nodes.push(NextNode {
            host: host.moved_to(self.with_name(Node::clone(&host.node), self.named)),
            origin,
            variant,
        });
    }

    fn with_name(&self, node: Node, number: u32) -> Node {
        let name = Name::from(format!("new node {number} of {}", self.group.id));
        let keys =
            self.template.iter().flat_map(|it| &it.name_labels).map(|key| &**key).chain([Node::HOSTNAME]);
        Node { labels: node.labels.overlaid(&keys.map(|key| (key, name.clone())).collect()), name, ..node }
    }

    /// All that forbids ordering one more node.
    pub fn limits(&self, totals: &ClusterTotals) -> Vec<ScaleUpLimit> {
        let full = (self.headroom() == 0).then_some(ScaleUpLimit::GroupMaximum(self.group.max));
        let reached = self.next().into_iter().flat_map(|next| totals.limits(&next.node.capacity));
        self.stoppages.iter().cloned().chain(full).chain(reached).collect()
    }

    /// How many more nodes could be ordered.
    pub fn room(&self, totals: &ClusterTotals) -> u32 {
        let next = self.next().filter(|_| self.stoppages.is_empty());
        next.map_or(0, |next| self.headroom().min(totals.room(&next.node.capacity)))
    }

    /// The nodes on their way that the plan has not used yet.
    pub fn unused(&self) -> u32 {
        self.unregistered + self.idle.len() as u32
    }

    /// The members that exist or that the plan uses.
    pub fn size_in_use(&self) -> u32 {
        self.group.target.saturating_add(self.ordered).saturating_sub(self.unused())
    }

    pub fn is_healthy(&self) -> bool {
        !self.stoppages.iter().any(|limit| matches!(limit, ScaleUpLimit::GroupUnhealthy { .. }))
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

    pub fn withdrawal(&self) -> Option<Withdrawal> {
        let NodeGroup { id, target, min, .. } = self.group;
        let to = self.members.target_without_failed.max(*min).max(self.record.grown_from?);
        (to < *target).then(|| Withdrawal {
            group: id.clone(),
            from: *target,
            to,
            instances: self.members.to_remove.clone(),
        })
    }

    /// A new member of each zone, if one is on its way or its size would allow one. A back-off
    /// passes, and must not change the size of pods meanwhile.
    pub fn addable(&self, totals: &ClusterTotals) -> impl Iterator<Item = AddableNode> {
        let is_allowed = |node: &Node| self.headroom() > 0 && totals.allows_size(&node.capacity);
        let coming = self
            .variants
            .iter()
            .filter(move |(host, _)| self.members.upcoming() > 0 || is_allowed(&host.node));
        coming.map(|(host, _)| {
            let Node { labels, taints, .. } = Node::clone(&host.node);
            AddableNode { group: self.group.id.clone(), labels, taints, room: (&host.free()).into() }
        })
    }

    fn headroom(&self) -> u32 {
        self.group.max.saturating_sub(self.group.target).saturating_sub(self.ordered)
    }
}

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
