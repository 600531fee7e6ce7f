//! Counts of nodes by state, for the whole cluster and for each group.

use jiff::Timestamp;

use super::supply::{GroupSupply, has_started};
use crate::{cluster::Cluster, config::NodeSettings, model::Name, state::Backoff};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    pub is_healthy: bool,
    /// If the cluster is unhealthy only because of one group's nodes, that group.
    pub unhealthy_only_in: Option<Name>,
    pub ready: usize,
    pub not_started: usize,
    pub unready: usize,
    /// How many of a group's unready nodes lack only their devices.
    pub without_devices: usize,
    pub unregistered: u32,
    /// How many ordered nodes have failed or timed out without registering.
    pub long_unregistered: u32,
    /// Whether any node is on its way.
    pub is_growing: bool,
    /// How many nodes the last scale-down review found unneeded.
    pub unneeded: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupHealth {
    pub id: Name,
    pub min: u32,
    pub max: u32,
    pub target: u32,
    pub health: Health,
    /// `None` once the back-off has ended.
    pub backoff: Option<Backoff>,
}

impl Health {
    pub(super) fn of_cluster(
        cluster: &Cluster,
        settings: &NodeSettings,
        supplies: &[GroupSupply],
        now: Timestamp,
    ) -> Self {
        let mut health = Self { unneeded: cluster.state().removals.unneeded.len(), ..Self::default() };
        for node in cluster.nodes() {
            let is_young =
                node.created.is_some_and(|created| now.duration_since(created) < settings.max_startup_time.0);
            *match has_started(node, settings) {
                true => &mut health.ready,
                false if is_young && !node.unreachable => &mut health.not_started,
                false => &mut health.unready,
            } += 1;
        }
        for supply in supplies {
            health.unregistered = health.unregistered.saturating_add(supply.members.unregistered);
            health.long_unregistered =
                health.long_unregistered.saturating_add(supply.members.never_registering);
            health.is_growing |= supply.members.upcoming() > 0;
        }
        // The machines of a warm pool are stopped on purpose.
        let stopped = cluster.nodes().filter(|node| node.unreachable && node.is_shut_down()).count();
        let is_healthy_without = |left_out: usize| {
            let [unready, nodes] =
                [health.unready, health.registered()].map(|count| count.saturating_sub(left_out));
            !settings.unhealthy_beyond.is_exceeded(unready, nodes)
        };
        let worst = supplies.iter().max_by_key(|supply| supply.members.unready.len());
        let is_healthy = is_healthy_without(stopped);
        let only_cause =
            worst.filter(|supply| !is_healthy && is_healthy_without(supply.members.unready.len()));
        (health.is_healthy, health.unhealthy_only_in) =
            (is_healthy, only_cause.map(|supply| supply.group.id.clone()));
        health
    }

    pub fn registered(&self) -> usize {
        self.ready + self.not_started + self.unready
    }
}

impl GroupHealth {
    pub(super) fn of(
        cluster: &Cluster,
        supply: &GroupSupply,
        settings: &NodeSettings,
        now: Timestamp,
    ) -> Self {
        let GroupSupply { group, members, record, .. } = supply;
        let health = Health {
            is_healthy: supply.is_healthy(),
            unhealthy_only_in: None,
            ready: members.ready.len(),
            not_started: members.starting.len(),
            unready: members.unready.len(),
            without_devices: members
                .unready
                .iter()
                .filter(|member| has_started(member.node, settings))
                .count(),
            unregistered: members.unregistered,
            long_unregistered: members.never_registering,
            is_growing: members.upcoming() > 0,
            unneeded: group
                .present()
                .flat_map(|instance| &instance.node)
                .filter(|node| cluster.state().removals.unneeded.contains_key(*node))
                .count(),
        };
        let backoff = record.backoff.clone().filter(|backoff| now < backoff.until);
        Self { id: group.id.clone(), min: group.min, max: group.max, target: group.target, health, backoff }
    }
}
