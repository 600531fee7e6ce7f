//! The only code that changes the cache, and so the only code that keeps its indexes true.

use std::sync::Arc;

use super::{Cluster, Kind, Record};
use crate::{
    api::FieldError,
    model::{Key, Owner, Pod, State},
};

impl Cluster {
    /// Adds an object, or replaces its earlier version.
    pub fn apply(&mut self, kind: Kind, mut record: Record) {
        let key = record.key();
        if let Record::Pod(pod) = &mut record {
            self.share_with_relatives(pod);
            if pod.needs_a_node()
                && self.pods_needing_nodes.get(&key).is_none_or(|known| known.uid != pod.uid)
            {
                self.pods_turned_unschedulable += 1;
            }
        }
        let earlier_pod = self.pods.get(&key).filter(|_| kind == Kind::Pod).cloned();
        self.remove(kind, &key);
        match record {
            Record::Pod(pod) => {
                let pod = Arc::new(pod);
                for kill in pod
                    .kills
                    .iter()
                    .filter(|kill| earlier_pod.as_ref().is_none_or(|it| !it.kills.contains(kill)))
                {
                    self.kills.note(&pod, kill);
                }
                self.pods_by_controller.insert(pod.controller.as_deref(), &pod.key, &pod);
                self.pods_by_node.insert(pod.occupied_node(), &pod.key, &pod);
                if pod.needs_a_node() {
                    self.pods_needing_nodes.insert(pod.key.clone(), pod.clone());
                }
                self.pods.insert(pod.key.clone(), pod);
            }
            Record::Workload(workload) => {
                let workload = Arc::new(workload);
                self.workloads_by_controller.insert(workload.controller.as_ref(), &workload.id, &workload);
                self.workloads.insert(workload.id.clone(), workload);
            }
            Record::Vpa(vpa) => {
                let vpa = Arc::new(vpa);
                self.vpas_by_target.insert(Some(&vpa.target), &key, &vpa);
                self.vpas.insert(key, vpa);
            }
            Record::Event(event) => {
                let victim = self
                    .pods
                    .get(&event.pod)
                    .filter(|pod| event.pod_uid.is_empty() || pod.uid == event.pod_uid);
                victim
                    .into_iter()
                    .for_each(|pod| event.kills.iter().for_each(|kill| self.kills.note(pod, kill)));
            }
            Record::Node(node) => drop(self.nodes.insert(key.name, Arc::new(node))),
            Record::LimitRange(range) => drop(self.limit_ranges.insert(key, Arc::new(range))),
            Record::ResourceQuota(quota) => drop(self.quotas.insert(key, Arc::new(quota))),
            Record::ConfigMap(map) => {
                if &*key.name == State::CONFIG_MAP {
                    self.state = Arc::new(State::read(&map));
                }
                self.config_maps.insert(key, Arc::new(map));
            }
            Record::MachineDeployment(group) => drop(self.machine_deployments.insert(key, Arc::new(group))),
            Record::MachineSet(set) => drop(self.machine_sets.insert(key, Arc::new(set))),
            Record::Machine(machine) => drop(self.machines.insert(key, Arc::new(machine))),
        }
    }

    /// Notes an object that does not decode. Its earlier version is no longer true, so it goes.
    pub fn set_aside(&mut self, kind: Kind, key: Key, error: FieldError) {
        self.remove(kind, &key);
        self.unreadable.insert((kind, key), error);
    }

    pub fn remove(&mut self, kind: Kind, key: &Key) {
        self.unreadable.remove(&(kind, key.clone()));
        match kind {
            Kind::Pod => {
                let Some(pod) = self.pods.remove(key) else { return };
                self.pods_by_controller.remove(pod.controller.as_deref(), key);
                self.pods_by_node.remove(pod.occupied_node(), key);
                self.pods_needing_nodes.remove(key);
            }
            Kind::Vpa => {
                let Some(vpa) = self.vpas.remove(key) else { return };
                self.vpas_by_target.remove(Some(&vpa.target), key);
            }
            Kind::Event => {}
            Kind::Node => drop(self.nodes.remove(&key.name)),
            Kind::LimitRange => drop(self.limit_ranges.remove(key)),
            Kind::ResourceQuota => drop(self.quotas.remove(key)),
            Kind::ConfigMap => {
                if &*key.name == State::CONFIG_MAP {
                    self.state = Arc::default();
                }
                self.config_maps.remove(key);
            }
            Kind::MachineDeployment => drop(self.machine_deployments.remove(key)),
            Kind::MachineSet => drop(self.machine_sets.remove(key)),
            Kind::Machine => drop(self.machines.remove(key)),
            _ => {
                let id = Owner { kind: kind.owner_kind(), key: key.clone() };
                let Some(workload) = self.workloads.remove(&id) else { return };
                self.workloads_by_controller.remove(workload.controller.as_ref(), &id);
            }
        }
    }

    /// Replicas end up with one copy of their spec, labels and strings, and no pool needs
    /// collecting. Two siblings are enough to catch both sizes of a half-updated workload.
    fn share_with_relatives(&self, pod: &mut Pod) {
        let controller = pod.controller.clone();
        let mut siblings = controller.iter().flat_map(|controller| self.pods_by_controller.get(controller));
        let neighbour = pod.node.as_ref().and_then(|node| self.pods_by_node.get(node).next());
        for relative in [self.pods.get(&pod.key), neighbour, siblings.next_back(), siblings.next()] {
            relative.into_iter().for_each(|relative| pod.share_with(relative));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixture::{World, pod};

    #[test]
    fn indexes_follow_a_pod_and_vanish_with_it() {
        let key = Key::new("shop", "p");
        let mut world = World::default();
        world.add(pod("p").owned_by("ReplicaSet", "web-1").unschedulable());
        assert_eq!(world.cluster.pods_needing_nodes().count(), 1);

        world.add(pod("p").owned_by("ReplicaSet", "web-2").running_on("a"));
        assert_eq!(world.cluster.pods_needing_nodes().count(), 0);
        assert_eq!(world.cluster.pods_on(&"a".into()).count(), 1);

        world.cluster.remove(Kind::Pod, &key);
        assert!(world.cluster.pods_by_controller.is_empty() && world.cluster.pods_by_node.is_empty());
    }

    #[test]
    fn a_finished_pod_takes_no_room() {
        let mut world = World::default();
        world.add(pod("p").running_on("a").with("status.phase", "Succeeded"));
        assert_eq!(world.cluster.pods_on(&"a".into()).count(), 0);
    }

    #[test]
    fn replicas_share_one_spec() {
        let mut world = World::default();
        world.deployment("web", 5, "100m", "50Mi");
        let specs: Vec<_> = world.cluster.pods().map(|pod| &pod.spec).collect();
        assert!(specs.len() == 5 && specs.iter().all(|spec| Arc::ptr_eq(spec, specs[0])));
    }

    #[test]
    fn a_snapshot_does_not_see_later_changes() {
        let mut world = World::default();
        world.add(pod("p").running_on("a"));
        let snapshot = world.cluster.clone();
        world.cluster.remove(Kind::Pod, &Key::new("shop", "p"));
        assert_eq!((snapshot.pods_on(&"a".into()).count(), world.cluster.pods().count()), (1, 0));
    }

    #[test]
    fn only_a_newly_unschedulable_pod_counts_as_news() {
        let mut world = World::default();
        world.add(pod("p").unschedulable()).add(pod("p").unschedulable().with("metadata.labels.a", "b"));
        assert_eq!(world.cluster.pods_turned_unschedulable(), 1);
    }
}
