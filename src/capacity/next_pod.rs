//! The pod that a controller would create in place of a running pod.

use std::{borrow::Cow, sync::Arc};

use crate::{
    cluster::Cluster,
    model::{Container, OwnerKind, Placement, Pod, PodSpec, Workload},
    sizing::Sizer,
};

/// The largest spec that the pod's replacement may be admitted with.
pub fn replacement_spec(cluster: &Cluster, sizer: &Sizer, pod: &Pod) -> Arc<PodSpec> {
    sizer.largest_admitted_spec(&next_pod(cluster, sizer, pod))
}

/// The replacement before plimsoll sizes it. That is the pod itself, unless the controller's template has changed
/// since the pod was created.
pub fn next_pod<'a>(cluster: &Cluster, sizer: &Sizer, pod: &'a Pod) -> Cow<'a, Pod> {
    // A DaemonSet's template lacks the affinity that ties each pod to its node.
    let workload =
        pod.controller.as_ref().and_then(|owner| cluster.workload(owner)).filter(|_| !pod.is_per_node());
    let Some(workload) = workload.filter(|it| it.pod_is_outdated(pod) || was_edited(it, sizer, pod)) else {
        return Cow::Borrowed(pod);
    };
    // A pod of the new revision shows what admission adds to the template.
    let is_current = |sibling: &&Arc<Pod>| sibling.is_live() && workload.pod_is_current(sibling);
    let (spec, annotations) = match cluster.replicas_of(pod).find(is_current) {
        Some(sibling) => (sibling.spec.clone(), sibling.annotations.clone()),
        None => {
            (as_admitted(&workload.template.spec, &pod.spec).into(), workload.template.annotations.clone())
        }
    };
    Cow::Owned(Pod {
        spec,
        annotations,
        labels: pod.labels.overlaid(&workload.template.labels),
        ..pod.clone()
    })
}

/// A ReplicaSet that no Deployment owns has no revisions, so its template is compared with the pod. Admission only
/// adds to a template.
fn was_edited(workload: &Workload, sizer: &Sizer, pod: &Pod) -> bool {
    let is_bare = matches!(workload.id.kind, OwnerKind::ReplicaSet | OwnerKind::ReplicationController)
        && workload.controller.is_none();
    if !is_bare {
        return false;
    }
    let (template, written) = (&workload.template.spec, sizer.written(pod));
    let is_in_pod = |container: &Container| {
        written.container(&container.name).is_some_and(|running| {
            let mut requests = container.resources.requests.iter();
            requests.all(|(name, quantity)| running.resources.requests.get(name.clone()) == Some(quantity))
        })
    };
    let Placement { node_selector, node_terms, pod_affinity, pod_anti_affinity, spreads, host_ports, .. } =
        &template.placement;
    let running = &written.placement;
    !template.containers.iter().all(is_in_pod)
        || node_selector.iter().any(|(key, value)| running.node_selector.value(key) != Some(value))
        || (node_terms.is_some() && *node_terms != running.node_terms)
        || pod_affinity.len() > running.pod_affinity.len()
        || pod_anti_affinity.len() > running.pod_anti_affinity.len()
        || spreads.len() > running.spreads.len()
        || host_ports.iter().any(|port| !running.host_ports.contains(port))
        || (!template.priority_class.is_empty() && template.priority_class != written.priority_class)
}

/// Adds to a template what admission has added to the running pod. A container that the template lacks may have been
/// injected, so it is kept.
fn as_admitted(template: &PodSpec, running: &PodSpec) -> PodSpec {
    let mut spec = PodSpec { overhead: running.overhead.clone(), ..template.clone() };
    spec.containers
        .extend(running.containers.iter().filter(|it| template.container(&it.name).is_none()).cloned());
    if template.priority_class == running.priority_class {
        (spec.priority, spec.placement.never_preempts) = (running.priority, running.placement.never_preempts);
    }
    spec
}
