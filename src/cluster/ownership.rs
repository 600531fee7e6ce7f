//! The ownership rule that all of plimsoll uses: a pod belongs to every controller in its chain of owner
//! references.
//!
//! A built-in controller counts only while it exists. A custom controller is known only from the references to it.
//! Labels play no part, so workloads with overlapping selectors are never confused.
//!
//! The exception is a custom resource that owns its pods through another custom resource. Reading that intermediate
//! resource would need permission to read everything, so the selector in the target's `/scale` is used instead.

use std::{collections::BTreeSet, iter, sync::Arc};

use super::{Cluster, table::in_namespace};
use crate::{
    api::Vpa,
    model::{Hpa, Name, Owner, OwnerKind, Pod, Resource, Scale, Selector, Workload},
};

impl Cluster {
    /// The pod's controllers, nearest first.
    pub fn controllers<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Owner> {
        let known = self.controller_references(pod.controller.as_deref()).take_while(|owner| self.has(owner));
        known.flat_map(|owner| iter::once(owner).chain(self.inferred_controller(owner, pod)))
    }

    /// The last of the chain of owner references that begins with `controller`.
    pub fn top_controller<'a>(&'a self, controller: &'a Owner) -> &'a Owner {
        self.controller_references(Some(controller)).last().unwrap_or(controller)
    }

    /// The first controller above the pod that the cache has not seen, or that is gone.
    pub fn missing_controller<'a>(&'a self, pod: &'a Pod) -> Option<&'a Owner> {
        self.controller_references(pod.controller.as_deref()).find(|owner| !self.has(owner))
    }

    /// The workload that a pod is a replica of: its highest built-in controller, or else its direct controller.
    pub fn replicating_controller<'a>(&'a self, pod: &'a Pod) -> Option<&'a Owner> {
        self.controllers(pod).filter(|owner| owner.kind.is_built_in()).last().or(pod.controller.as_deref())
    }

    /// A pod that shows what the target's next pod will look like. The newest live pod is preferred to the
    /// template, because it includes what admission adds, such as injected sidecars.
    pub fn example_pod(&self, target: &Owner) -> Option<&Pod> {
        let live = self.pods_of(target).into_iter().filter(|pod| pod.is_live());
        let newest = live.max_by_key(|pod| (pod.started.is_none(), pod.started)).map(|pod| &**pod);
        newest.or(self.workload(target).map(|workload| &workload.template))
    }

    /// How many pods a workload would have, if it was read from a manifest that has not been applied. A DaemonSet counts
    /// one pod for each known node.
    pub fn planned_replicas(&self, target: &Owner) -> Option<u32> {
        let workload =
            self.workload(target).filter(|it| it.uid.is_empty() && self.pods_of(target).is_empty())?;
        Some(if target.kind == OwnerKind::DaemonSet {
            self.nodes.len().max(1) as u32
        } else {
            workload.replicas
        })
    }

    /// Whether an owner exists. Custom resources are not watched, and are assumed to exist.
    pub fn has(&self, owner: &Owner) -> bool {
        !owner.kind.is_built_in() || self.workloads.contains_key(owner)
    }

    /// Every pod that has `target` among its controllers, live or not.
    pub fn pods_of(&self, target: &Owner) -> Vec<&Arc<Pod>> {
        if self.scale(target).and_then(|scale| self.fallback_selector(target, scale)).is_none() {
            return self.descendants(target);
        }
        let in_namespace = self.pods_in(&target.key.namespace);
        in_namespace.filter(|pod| self.controllers(pod).any(|owner| owner == target)).collect()
    }

    /// The workloads whose direct controller is `owner`, such as a Deployment's ReplicaSets.
    pub fn workloads_of<'a>(&'a self, owner: &Owner) -> impl Iterator<Item = &'a Arc<Workload>> + use<'a> {
        self.workloads_by_controller.get(owner)
    }

    /// The targets of the generated VPAs that would cover the pods of `target`.
    pub fn generatable_targets(&self, target: &Owner) -> BTreeSet<Owner> {
        let children = self.workloads_of(target).filter(|_| !target.kind.is_built_in());
        self.workload(target)
            .into_iter()
            .chain(children)
            .map(|workload| workload.vpa_target().clone())
            .collect()
    }

    /// The pods that lead to `target` by owner references alone.
    pub(super) fn descendants(&self, target: &Owner) -> Vec<&Arc<Pod>> {
        let mut pods = Vec::new();
        let mut generation = if self.has(target) { vec![target] } else { Vec::new() };
        for _ in 0..MAX_OWNER_DEPTH {
            pods.extend(generation.iter().flat_map(|owner| self.pods_by_controller.get(owner)));
            let children = generation.iter().flat_map(|owner| self.workloads_by_controller.get(owner));
            // Each object has one controller, so a cycle can only lead back to the target.
            generation = children.map(|child| &child.id).filter(|child| *child != target).collect();
        }
        pods
    }

    /// The VPA that governs a pod. A written VPA wins over a generated one, then a VPA that changes pods over one that
    /// only recommends, and then the oldest.
    pub fn vpa_for(&self, pod: &Pod) -> Option<&Arc<Vpa>> {
        let rank =
            |vpa: &&Arc<Vpa>| (vpa.is_generated(), !vpa.changes_new_pods(), vpa.created, vpa.key.clone());
        // Most pods have one VPA, which then needs no rank.
        self.vpas_claiming(pod).min_by(|a, b| rank(a).cmp(&rank(b)))
    }

    /// Every VPA that targets one of the pod's controllers.
    pub fn vpas_claiming<'a: 'b, 'b>(&'a self, pod: &'b Pod) -> impl Iterator<Item = &'a Arc<Vpa>> + 'b {
        self.controllers(pod).flat_map(|owner| self.vpas_by_target.get(owner))
    }

    /// The VPAs that target an object or one of its controllers.
    pub fn vpas_above<'a>(&'a self, owner: &'a Owner) -> impl Iterator<Item = &'a Arc<Vpa>> {
        self.controller_references(Some(owner)).flat_map(|owner| self.vpas_by_target.get(owner))
    }

    /// The live pods that a VPA governs.
    pub fn pods_under<'a>(&'a self, vpa: &'a Vpa) -> impl Iterator<Item = &'a Arc<Pod>> {
        // Consecutive pods mostly have the same owners, so the previous pod's answer is reused.
        let mut previous = None::<(&Pod, bool)>;
        self.pods_of(&vpa.target).into_iter().filter(|pod| pod.is_live()).filter(move |&pod| {
            previous.take_if(|(sibling, _)| !sibling.is_owned_like(pod));
            let is_governed = || self.vpa_for(pod).is_some_and(|winner| winner.key == vpa.key);
            previous.get_or_insert_with(|| (pod, is_governed())).1
        })
    }

    /// The HPA that scales a pod's workload by the utilisation of one of its requests.
    pub fn hpa_depending_on(&self, pod: &Pod, container: &Name, resource: Resource) -> Option<&Arc<Hpa>> {
        self.hpas_on_requests(pod).find(|hpa| hpa.depends_on(container, resource))
    }

    /// The HPAs that scale a pod's workload by the utilisation of any request.
    pub fn hpas_on_requests<'a: 'b, 'b>(&'a self, pod: &'b Pod) -> impl Iterator<Item = &'a Arc<Hpa>> + 'b {
        let has_hpas = in_namespace(&self.hpas, &pod.key.namespace).next().is_some();
        let controllers = has_hpas.then(|| self.controllers(pod)).into_iter().flatten();
        controllers.flat_map(|owner| self.hpas_by_target.get(owner)).filter(|hpa| hpa.depends_on_a_request())
    }

    /// Follows controller references upward from `first`, which is included. The last owner may not exist.
    pub(super) fn controller_references<'a>(
        &'a self,
        first: Option<&'a Owner>,
    ) -> impl Iterator<Item = &'a Owner> {
        iter::successors(first, |owner| self.workloads.get(*owner)?.controller.as_ref()).take(MAX_OWNER_DEPTH)
    }

    /// The VPA target that is taken to control the custom resource `owner`, because the selector in the target's
    /// `/scale` matches the pod.
    fn inferred_controller(&self, owner: &Owner, pod: &Pod) -> Option<&Owner> {
        // A static pod's controller is its Node, which is not a custom resource.
        if !matches!(&owner.kind, OwnerKind::Custom { group, .. } if !group.is_empty()) {
            return None;
        }
        let mut others = self
            .scales
            .iter()
            .filter(|(target, _)| target.key.namespace == owner.key.namespace && target.kind != owner.kind);
        let selects = |target, scale| {
            self.fallback_selector(target, scale).is_some_and(|selector| selector.matches(&pod.labels))
        };
        others.find(|(target, scale)| selects(target, scale)).map(|(target, _)| target)
    }

    /// The selector in a target's `/scale`, if no pod or workload names that target as its controller.
    fn fallback_selector<'a>(&self, target: &Owner, scale: &'a Scale) -> Option<&'a Selector> {
        let Scale::Found { selector, .. } = scale else { return None };
        selector.as_ref().filter(|_| !self.is_named_as_controller(target))
    }

    pub(super) fn is_named_as_controller(&self, owner: &Owner) -> bool {
        self.pods_by_controller.get(owner).next().is_some() || self.workloads_of(owner).next().is_some()
    }
}

const MAX_OWNER_DEPTH: usize = 8;

#[cfg(test)]
mod tests {
    use crate::cluster::fixture::{World, object, pod, vpa};

    #[test]
    fn a_pod_belongs_to_the_controllers_above_it_and_not_to_a_matching_selector() {
        let mut world = World::default();
        world.deployment("web", 2, "100m", "50Mi").add(vpa("web"));
        world.add(pod("stray").with("metadata.labels.app", "web"));
        assert_eq!(world.cluster.pods_of(&world.vpa("web").target).len(), 2);
        assert!(world.cluster.vpa_for(&world.pod("web-0")).is_some());
        assert!(world.cluster.vpa_for(&world.pod("stray")).is_none());
    }

    #[test]
    fn a_custom_kind_is_not_taken_for_the_built_in_one_of_its_name() {
        let mut world = World::default();
        world
            .deployment("web", 1, "100m", "50Mi")
            .add(vpa("web").with("spec.targetRef.apiVersion", "example.com/v1"));
        assert!(world.cluster.vpa_for(&world.pod("web-0")).is_none());
    }

    #[test]
    fn the_oldest_vpa_that_acts_wins() {
        let created_in = |name: &str, year: u32| {
            vpa("web")
                .with("metadata.name", name)
                .with("metadata.creationTimestamp", format!("{year}-01-01T00:00:00Z"))
        };
        let mut world = World::default();
        world.deployment("web", 1, "100m", "50Mi");
        world
            .add(created_in("a", 2022))
            .add(created_in("b", 2021))
            .add(created_in("watcher", 2020).mode("Off"));
        assert_eq!(&*world.cluster.vpa_for(&world.pod("web-0")).unwrap().key.name, "b");
    }

    #[test]
    fn a_cycle_of_owners_does_not_loop_for_ever() {
        let mut world = World::default();
        world.add(object("apps/v1", "Deployment", "web").owned_by("ReplicaSet", "web-1"));
        world.add(object("apps/v1", "ReplicaSet", "web-1").owned_by("Deployment", "web"));
        world.add(pod("p").owned_by("ReplicaSet", "web-1")).add(vpa("web"));
        assert_eq!(world.cluster.pods_of(&world.vpa("web").target).len(), 1);
        assert!(world.cluster.vpa_for(&world.pod("p")).is_some());
    }
}
