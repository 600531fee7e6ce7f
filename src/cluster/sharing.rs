//! Lets a new record use the copies of specs, labels and strings that the cache already holds.
//!
//! Only closely related objects are compared, so there is no global pool to garbage-collect.

use std::sync::Arc;

use super::{Cluster, Record};
use crate::model::{Key, Owner, Pod, Workload, share};

impl Cluster {
    pub(super) fn share_into(&self, record: &mut Record) {
        match record {
            Record::Pod(pod) => self.share_into_pod(pod),
            Record::Workload(workload) => self.share_into_workload(workload),
            Record::Vpa(vpa) => self.share_namespace([&mut vpa.key, &mut vpa.target.key]),
            _ => {}
        }
    }

    /// Compares the pod with its earlier version, a pod on the same node, and the first and last of its siblings.
    /// Two siblings are enough to find both sizes of a half-updated workload.
    fn share_into_pod(&self, pod: &mut Pod) {
        let controller = pod.controller.as_mut().and_then(Arc::get_mut).map(|owner| &mut owner.key);
        self.share_namespace([&mut pod.key].into_iter().chain(controller));
        let controller = pod.controller.clone();
        let mut siblings = controller.iter().flat_map(|controller| self.pods_by_controller.get(controller));
        let on_same_node = pod.node.as_ref().and_then(|node| self.pods_by_node.get(node).next());
        for relative in [self.pods.get(&pod.key), on_same_node, siblings.next_back(), siblings.next()] {
            relative.into_iter().for_each(|relative| pod.share_with(relative));
        }
    }

    /// Most revisions of a workload differ only in an image. The cache does not hold images, so those revisions can
    /// share one template.
    fn share_into_workload(&self, Workload { id, controller, top_level, template, .. }: &mut Workload) {
        self.share_namespace(
            [&mut id.key, &mut template.key]
                .into_iter()
                .chain(controller.iter_mut().map(|owner| &mut owner.key)),
        );
        template.controller = Some(Arc::new(Owner::clone(id)));
        let parent = controller.as_ref().and_then(|owner| self.workloads.get(owner));
        let sibling = controller.as_ref().and_then(|owner| self.workloads_by_controller.get(owner).next());
        let child = self.workloads_by_controller.get(id).next();
        for relative in [child, sibling, parent, self.workloads.get(id)].into_iter().flatten() {
            template.share_with(&relative.template);
            share(controller, &relative.controller);
        }
        top_level.iter_mut().for_each(|top_level| top_level.labels.share_with(&template.labels));
    }

    /// The keys must all be in the same namespace.
    fn share_namespace<'a>(&self, keys: impl IntoIterator<Item = &'a mut Key>) {
        let mut keys = keys.into_iter().peekable();
        if let Some(known) =
            keys.peek().and_then(|key| self.plain.namespaces.get(&Key::global(&key.namespace)))
        {
            keys.for_each(|key| key.namespace = known.key.name.clone());
        }
    }
}
