//! Applies changes to the cache. No other code writes to its tables, so the indexes are kept consistent here.

use std::sync::Arc;

use super::{Cluster, Kind, Record, RecordedKill, plain::Plain};
use crate::{
    api::{FieldError, Vpa},
    model::{
        Infrastructure, InfrastructureError, Key, Kill, Name, Node, Owner, Phase, Pod, Scale,
        may_concern_size,
    },
    state::State,
};

impl Cluster {
    /// Adds an object, or replaces its earlier version.
    ///
    /// A relist brings every object again. An unchanged pod, workload or node keeps its cached copy, so that a snapshot
    /// which is held meanwhile does not keep a second copy of the cluster.
    pub fn apply(&mut self, kind: Kind, mut record: Record) {
        self.share_into(&mut record);
        let key = record.key();
        self.unreadable.remove(&(kind, key.clone()));
        match record {
            Record::Pod(pod) => self.apply_pod(pod),
            Record::Workload(workload)
                if self.workloads.get(&workload.id).is_some_and(|earlier| **earlier == workload) => {}
            Record::Workload(workload) => {
                let (id, workload) = (workload.id.clone(), Arc::new(workload));
                let wants_other_pods =
                    self.workloads.get(&id).is_none_or(|earlier| !earlier.wants_the_same_pods(&workload));
                // The controller may change, so the quota holders are noted both before and after the update.
                if wants_other_pods {
                    self.note_workload_for_quotas(&id);
                }
                let earlier = self.workloads.insert(id.clone(), workload.clone());
                self.workloads_by_controller
                    .remove(earlier.as_ref().and_then(|earlier| earlier.controller.as_ref()), &workload);
                self.workloads_by_controller.insert(workload.controller.as_ref(), &workload);
                if wants_other_pods {
                    self.note_workload_for_quotas(&id);
                    self.note_raises(earlier.as_deref(), &workload);
                }
                if let Some(message) = &workload.refusal
                    && earlier.as_ref().is_none_or(|earlier| earlier.refusal.is_none())
                {
                    self.note_refusal(&id, message);
                }
                let earlier_top_level = earlier.as_ref().and_then(|earlier| earlier.top_level.as_ref());
                self.vpa_generation_changes += u64::from(earlier_top_level != workload.top_level.as_ref());
                if earlier.is_none_or(|earlier| earlier.controller != workload.controller) {
                    self.mark_owners_dirty(&id);
                }
            }
            Record::Vpa(vpa) => {
                let vpa = Arc::new(vpa);
                let earlier = self.vpas.insert(key.clone(), vpa.clone());
                self.vpas_by_target.remove(earlier.as_ref().map(|earlier| &earlier.target), &vpa);
                self.vpas_by_target.insert(Some(&vpa.target), &vpa);
                self.forget_published_raises(&vpa);
                let earlier_target =
                    earlier.as_ref().map(|earlier| &earlier.target).filter(|target| **target != vpa.target);
                earlier_target
                    .into_iter()
                    .chain([&vpa.target])
                    .for_each(|target| self.note_workload_for_quotas(target));
                let gives_new_sizes = earlier.as_ref().is_none_or(|earlier| {
                    (&earlier.status.recommendation, earlier.spec_hash, &earlier.annotations)
                        != (&vpa.status.recommendation, vpa.spec_hash, &vpa.annotations)
                });
                let is_crashing = |pod: &&Arc<Pod>| !pod.ready && !pod.restarts.is_empty();
                if gives_new_sizes && self.pods_of(&vpa.target).iter().any(is_crashing) {
                    self.crashing_vpas.note(key);
                }
                let is_edited = |earlier: Arc<Vpa>| {
                    (&earlier.uid, earlier.spec_hash, &earlier.annotations)
                        != (&vpa.uid, vpa.spec_hash, &vpa.annotations)
                };
                let has_another_spec = |earlier: &Arc<Vpa>| {
                    (earlier.spec_hash, earlier.is_generated()) != (vpa.spec_hash, vpa.is_generated())
                };
                self.vpa_generation_changes += u64::from(earlier.as_ref().is_none_or(has_another_spec));
                if earlier.is_none_or(is_edited) {
                    self.mark_owners_dirty(&vpa.target);
                }
            }
            Record::Hpa(hpa) if self.hpas.get(&key).is_some_and(|earlier| **earlier == hpa) => {}
            Record::Hpa(hpa) => {
                self.remove(kind, &key);
                let hpa = Arc::new(hpa);
                self.hpas_by_target.insert(Some(&hpa.target), &hpa);
                self.mark_owners_dirty(&hpa.target);
                self.note_workload_for_quotas(&hpa.target);
                self.hpas.insert(key, hpa);
            }
            Record::Event(event) => {
                let evicted = self.pods.get(&event.pod).cloned();
                if let Some(pod) = evicted.filter(|pod| event.pod_uid.is_empty() || pod.uid == event.pod_uid)
                {
                    event.kills.into_iter().for_each(|kill| self.note_kill(&pod, kill));
                }
            }
            Record::Node(node) if self.nodes.get(&key.name).is_some_and(|earlier| **earlier == node) => {}
            Record::Node(node) => {
                let earlier = self.nodes.get(&key.name);
                let differs_beyond_volumes = |earlier: &Arc<Node>| {
                    **earlier != Node { volumes: earlier.volumes.clone(), ..node.clone() }
                };
                self.capacity_changes += u64::from(earlier.is_none_or(differs_beyond_volumes));
                self.nodes.insert(key.name, Arc::new(node));
            }
            Record::Plain(Plain::Service(service)) if !service.selects_on_hash() => {
                self.plain.remove(kind, &key)
            }
            Record::Plain(Plain::NetworkPolicy(policy)) if !policy.selects_on_hash() => {
                self.plain.remove(kind, &key)
            }
            Record::Plain(record) => {
                self.capacity_changes += u64::from(kind.affects_capacity());
                self.unindex_device_object(kind, &key);
                self.index_device_object(&record);
                if let Plain::Namespace(namespace) = &record {
                    self.vpa_generation_changes +=
                        u64::from(self.namespace_labels(&key.name) != Some(&namespace.labels));
                }
                match &record {
                    Plain::ConfigMap(map) if &*key.name == State::CONFIG_MAP => {
                        self.set_stored(map.stored.clone())
                    }
                    Plain::FailedCreate(event) => self.note_refusal(&event.controller, &event.message),
                    Plain::LimitRange(_) => self.note_namespace_for_quotas(&key.namespace),
                    Plain::Namespace(namespace)
                        if self
                            .plain
                            .namespaces
                            .get(&key)
                            .is_some_and(|earlier| earlier.annotations != namespace.annotations) =>
                    {
                        self.note_namespace_for_quotas(&key.name)
                    }
                    Plain::ResourceQuota(quota)
                        if self
                            .plain
                            .quotas
                            .get(&key)
                            .is_none_or(|earlier| !earlier.has_the_same_rules(quota)) =>
                    {
                        self.note_namespace_for_quotas(&key.namespace)
                    }
                    _ => {}
                }
                self.plain.insert(record);
            }
        }
    }

    /// Records that an object cannot be decoded, and removes its earlier version, which is out of date.
    pub fn set_aside(&mut self, kind: Kind, key: Key, error: FieldError) {
        self.remove(kind, &key);
        self.unreadable.insert((kind, key), error);
    }

    pub fn remove(&mut self, kind: Kind, key: &Key) {
        self.unreadable.remove(&(kind, key.clone()));
        self.capacity_changes += u64::from(kind.affects_capacity());
        match kind {
            Kind::Pod => {
                let Some(pod) = self.take_pod(key) else { return };
                self.mark_pods_vpas_dirty(&pod);
                self.note_pod_for_quotas(&pod);
                pod.controller.iter().for_each(|controller| self.forget_unused_scale(controller));
            }
            Kind::Vpa => {
                let Some(vpa) = self.vpas.remove(key) else { return };
                self.vpas_by_target.remove(Some(&vpa.target), &vpa);
                self.unpublished_raises.remove(&vpa.target);
                self.vpa_generation_changes += 1;
                for target in self.generatable_targets(&vpa.target) {
                    self.deleted_vpas.insert(target, vpa.key.clone());
                }
                self.mark_owners_dirty(&vpa.target);
                self.note_workload_for_quotas(&vpa.target);
                self.forget_unused_scale(&vpa.target);
            }
            Kind::Hpa => {
                let Some(hpa) = self.hpas.remove(key) else { return };
                self.hpas_by_target.remove(Some(&hpa.target), &hpa);
                self.mark_owners_dirty(&hpa.target);
                self.note_workload_for_quotas(&hpa.target);
            }
            Kind::Node => {
                self.nodes.remove(&key.name);
                self.signals.remove(&key.name);
            }
            _ if kind.is_workload() => {
                let id = Owner { kind: kind.owner_kind(), key: key.clone() };
                self.mark_owners_dirty(&id);
                self.note_workload_for_quotas(&id);
                let Some(workload) = self.workloads.remove(&id) else { return };
                self.deleted_vpas.remove(&id);
                self.vpa_generation_changes += u64::from(workload.top_level.is_some());
                self.workloads_by_controller.remove(workload.controller.as_ref(), &workload);
                let unused = workload
                    .controller
                    .as_ref()
                    .filter(|it| !it.kind.is_built_in() && !self.is_named_as_controller(it));
                unused.into_iter().for_each(|controller| _ = self.deleted_vpas.remove(controller));
            }
            _ => {
                if kind == Kind::ConfigMap && &*key.name == State::CONFIG_MAP {
                    self.set_stored(None);
                }
                if matches!(kind, Kind::LimitRange | Kind::ResourceQuota) {
                    self.note_namespace_for_quotas(&key.namespace);
                }
                self.unindex_device_object(kind, key);
                self.plain.remove(kind, key);
            }
        }
    }

    pub fn set_scale(&mut self, target: &Owner, scale: Scale) {
        // Of a controller that no VPA targets, only a `/scale` that exists says anything.
        let is_useful = matches!(scale, Scale::Found { .. }) && self.is_named_as_controller(target);
        if !is_useful && self.vpas_by_target.get(target).next().is_none() {
            self.scales.remove(target);
        } else if self.scales.get(target) != Some(&scale) {
            self.scales.insert(target.clone(), scale);
            self.mark_owners_dirty(target);
            self.note_workload_for_quotas(target);
        }
    }

    fn forget_unused_scale(&mut self, owner: &Owner) {
        if self.scales.contains_key(owner)
            && self.vpas_by_target.get(owner).next().is_none()
            && !self.is_named_as_controller(owner)
        {
            self.scales.remove(owner);
        }
    }

    pub fn set_watch_failure(&mut self, kind: Kind, failure: Option<Name>) {
        self.watch_failures = self.watch_failures.alter(|_| failure, kind);
    }

    /// Stores the result of reading an infrastructure template. `None` removes the template from the cache.
    pub fn set_infrastructure(
        &mut self,
        template: &Owner,
        answer: Option<Result<Infrastructure, InfrastructureError>>,
    ) {
        if self.infrastructure.get(template) != answer.as_ref() {
            self.infrastructure = self.infrastructure.alter(|_| answer, template.clone());
            self.capacity_changes += 1;
        }
    }

    fn apply_pod(&mut self, mut pod: Pod) {
        if pod.resize.is_none() {
            pod.resize = self.resize_that_did_not_help(&pod).map(Box::new);
        }
        if self.pods.get(&pod.key).is_some_and(|earlier| **earlier == pod) {
            return;
        }
        let pod = Arc::new(pod);
        let earlier = self.take_pod(&pod.key);
        let has_the_same_quota_charge = |earlier: &Pod| {
            earlier.is_sized_like(&pod)
                && earlier.labels == pod.labels
                && (earlier.is_finished(), earlier.is_terminating(), &earlier.node)
                    == (pod.is_finished(), pod.is_terminating(), &pod.node)
        };
        if !earlier.as_deref().is_some_and(has_the_same_quota_charge) {
            let with_other_controller = earlier.iter().filter(|earlier| earlier.controller != pod.controller);
            with_other_controller.chain([&pod]).for_each(|pod| self.note_pod_for_quotas(pod));
        }
        let earlier = earlier.as_deref().filter(|earlier| earlier.uid == pod.uid);
        for kill in
            pod.kills.iter().filter(|kill| earlier.is_none_or(|earlier| !earlier.kills.contains(kill)))
        {
            self.note_kill(&pod, kill.clone());
        }
        if earlier.is_none_or(|earlier| {
            (earlier.phase, earlier.is_terminating()) != (pod.phase, pod.is_terminating())
        }) {
            self.mark_pods_vpas_dirty(&pod);
        }
        if !pod.restarts.is_empty()
            && earlier.is_none_or(|earlier| (&earlier.restarts, earlier.ready) != (&pod.restarts, pod.ready))
        {
            self.mark_pods_vpas_dirty(&pod);
            let vpa = self.vpa_for(&pod).map(|vpa| vpa.key.clone());
            vpa.into_iter().for_each(|vpa| self.crashing_vpas.note(vpa));
        }
        if earlier.is_some_and(|earlier| earlier.ready) && !pod.ready && pod.is_live() {
            let watched = self
                .vpa_for(&pod)
                .map(|vpa| vpa.key.clone())
                .filter(|vpa| self.updates().shrink(vpa).is_some());
            watched.into_iter().for_each(|vpa| self.crashing_vpas.note(vpa));
        }
        if pod.needs_a_node() {
            let was_unschedulable = earlier.is_some_and(|earlier| {
                earlier.unschedulable.is_some() && earlier.nominated_node == pod.nominated_node
            });
            self.capacity_changes += u64::from(!was_unschedulable);
            self.pods_needing_nodes.insert(pod.key.clone(), pod.clone());
        }
        if pod.spec.upstream.is_some() && pod.phase == Phase::Running {
            self.upstream_pod_changes += 1;
            self.upstream_pods.insert(pod.key.clone(), pod.clone());
        }
        if pod.annotations.get(Pod::RELEASED_FROM).is_some() {
            self.pods_marked_by_surges.insert(pod.key.clone(), pod.clone());
        }
        self.pods_by_controller.insert(pod.controller.as_deref(), &pod);
        self.per_node_pods.insert(pod.occupied_node().filter(|_| pod.is_per_node()), &pod);
        self.pods_by_node.insert(pod.occupied_node(), &pod);
        self.pods.insert(pod.key.clone(), pod);
    }

    fn take_pod(&mut self, key: &Key) -> Option<Arc<Pod>> {
        let pod = self.pods.remove(key)?;
        self.pods_by_controller.remove(pod.controller.as_deref(), &pod);
        self.pods_by_node.remove(pod.occupied_node(), &pod);
        self.per_node_pods.remove(pod.occupied_node().filter(|_| pod.is_per_node()), &pod);
        self.pods_needing_nodes.remove(key);
        self.upstream_pods.remove(key);
        self.pods_marked_by_surges.remove(key);
        Some(pod)
    }

    pub(super) fn note_kill(&mut self, pod: &Arc<Pod>, kill: Kill) {
        let vpas = self.vpas_claiming(pod).map(|vpa| vpa.key.clone()).collect();
        self.kills.note(RecordedKill { kill, pod: pod.clone(), vpas });
    }

    fn note_refusal(&mut self, controller: &Owner, message: &str) {
        self.refusal_count +=
            u64::from(may_concern_size(message) && self.vpas_above(controller).next().is_some());
    }

    fn mark_pods_vpas_dirty(&mut self, pod: &Pod) {
        let vpas: Vec<_> = self.vpas_claiming(pod).map(|vpa| vpa.key.clone()).collect();
        vpas.into_iter().for_each(|vpa| self.dirty_vpas.note(vpa));
    }

    /// Marks the VPAs of an object and of its controllers.
    fn mark_owners_dirty(&mut self, owner: &Owner) {
        let vpas: Vec<_> = self.vpas_above(owner).map(|vpa| vpa.key.clone()).collect();
        vpas.into_iter().for_each(|vpa| self.dirty_vpas.note(vpa));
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
    fn a_relist_shares_unchanged_objects_with_an_earlier_snapshot() {
        let mut world = World::default();
        world.deployment("web", 2, "100m", "50Mi");
        let snapshot = world.cluster.clone();
        world.deployment("web", 2, "100m", "50Mi");
        let addresses = |cluster: &Cluster| {
            let pods: Vec<_> = cluster.pods.values().map(Arc::as_ptr).collect();
            (pods, cluster.workloads.values().map(Arc::as_ptr).collect::<Vec<_>>())
        };
        assert_eq!(snapshot.pods().count(), 2);
        assert_eq!(addresses(&snapshot), addresses(&world.cluster));
    }

    #[test]
    fn only_a_newly_unschedulable_pod_counts_as_a_capacity_change() {
        let mut world = World::default();
        world.add(pod("p").unschedulable()).add(pod("p").unschedulable().with("metadata.labels.a", "b"));
        assert_eq!(world.cluster.capacity_changes(), 1);
    }
}
