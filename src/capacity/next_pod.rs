//! The pod that a controller would create in place of a running pod.

use std::{borrow::Cow, sync::Arc};

use crate::{
    cluster::{Cluster, Originals},
    model::{Container, Field, OwnerKind, Placement, Pod, PodSpec, Resource, Toleration, Volume, Workload},
    sizing::Sizer,
};

/// The pod's replacement, at the largest size that it may be admitted with.
pub fn replacement(cluster: &Cluster, sizer: &Sizer, pod: &Pod) -> Pod {
    let next = next_pod(cluster, sizer, pod);
    next.recreated_with(sizer.largest_admitted_spec(&next))
}

/// The replacement before plimsoll sizes it. That is the pod itself, unless the pod or its controller's template has
/// been edited since the pod was created.
pub fn next_pod<'a>(cluster: &Cluster, sizer: &Sizer, pod: &'a Pod) -> Cow<'a, Pod> {
    // A DaemonSet's template lacks the affinity that ties each pod to its node.
    let workload =
        pod.controller.as_ref().and_then(|owner| cluster.workload(owner)).filter(|_| !pod.is_per_node());
    match workload {
        Some(workload) if workload.pod_is_outdated(pod) || was_edited(workload, sizer, pod) => {
            Cow::Owned(from_new_template(cluster, workload, pod))
        }
        Some(workload) if !workload.has_outdated_pods || workload.pod_is_current(pod) => {
            without_edits(cluster, sizer, workload, pod)
        }
        _ => Cow::Borrowed(pod),
    }
}

fn from_new_template(cluster: &Cluster, workload: &Workload, pod: &Pod) -> Pod {
    // A pod of the new revision shows what admission adds to the template.
    let is_current = |sibling: &&Arc<Pod>| sibling.is_live() && workload.pod_is_current(sibling);
    let (spec, annotations) = match cluster.replicas_of(pod).find(is_current) {
        Some(sibling) => (sibling.spec.clone(), sibling.annotations.clone()),
        None => {
            (as_admitted(&workload.template.spec, &pod.spec).into(), workload.template.annotations.clone())
        }
    };
    Pod {
        spec,
        annotations,
        labels: pod.labels.overlaid(&workload.template.labels),
        volumes: pod.volumes.iter().chain(added_volumes(workload, pod)).cloned().collect(),
        ..pod.clone()
    }
}

/// The template's claims and disks that the pod lacks.
fn added_volumes<'a>(workload: &'a Workload, pod: &'a Pod) -> impl Iterator<Item = &'a Volume> {
    let volumes = workload.template.volumes.iter();
    volumes.filter(|volume| !matches!(volume, Volume::Ephemeral(_)) && !pod.volumes.contains(volume))
}

/// A running pod can be resized and given tolerations, and its replacement inherits neither.
fn without_edits<'a>(cluster: &Cluster, sizer: &Sizer, workload: &Workload, pod: &'a Pod) -> Cow<'a, Pod> {
    let (template, mut next) = (&workload.template.spec, Cow::Borrowed(pod));
    let is_below_template = |spec: &PodSpec| {
        template.containers.iter().any(|written| {
            spec.container(&written.name).is_some_and(|running| {
                Resource::ALL.into_iter().any(|resource| {
                    running.amount(Field::Request, resource) < written.amount(Field::Request, resource)
                })
            })
        })
    };
    if is_below_template(&pod.spec) && is_below_template(&sizer.written(pod)) {
        let mut spec = sizer.written(pod);
        for container in &mut spec.containers {
            if let Some(written) = template.container(&container.name) {
                container.resources = written.resources.clone();
            }
        }
        let next = next.to_mut();
        (next.spec, next.annotations) =
            (spec.into(), pod.annotations.with(Originals::ANNOTATION, "{}".into()));
    }
    let comes_back = |toleration: &Toleration| {
        template.placement.tolerations.contains(toleration)
            || is_from_admission(cluster, workload, pod, toleration)
    };
    if !pod.spec.placement.tolerations.iter().all(comes_back) {
        Arc::make_mut(&mut next.to_mut().spec).placement.tolerations.retain(comes_back);
    }
    next
}

/// Whether a toleration that the template lacks was added when the pod was created. That is so if Kubernetes adds the
/// toleration, if the pod needed it to get its node, or if other pods have been given it too.
fn is_from_admission(cluster: &Cluster, workload: &Workload, pod: &Pod, toleration: &Toleration) -> bool {
    let was_given_it = |other: &Arc<Pod>| {
        let has_it = |pod: &Pod| pod.spec.placement.tolerations.contains(toleration);
        let controller = || cluster.workload(other.controller.as_ref()?);
        // A bare ReplicaSet's other pods may all come from an earlier template.
        other.key != pod.key
            && has_it(other)
            && controller().is_some_and(|it| !has_it(&it.template) && (it.id != workload.id || !is_bare(it)))
    };
    let node = || cluster.node(pod.node.as_ref()?);
    toleration.is_for_a_node_condition()
        || (!is_bare(workload)
            && node().is_some_and(|node| node.taints.iter().any(|it| toleration.matches(it))))
        || cluster
            .replicas_of(pod)
            .chain(cluster.pods_in(&pod.key.namespace))
            .take(MAX_COMPARED)
            .any(was_given_it)
}

fn is_bare(workload: &Workload) -> bool {
    matches!(workload.id.kind, OwnerKind::ReplicaSet | OwnerKind::ReplicationController)
        && workload.controller.is_none()
}

/// A ReplicaSet that no Deployment owns has no revisions, so its template is compared with the pod. Admission only
/// adds to a template.
fn was_edited(workload: &Workload, sizer: &Sizer, pod: &Pod) -> bool {
    if !is_bare(workload) {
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
        || workload.template.labels.iter().any(|(key, value)| pod.labels.value(key) != Some(value))
        || added_volumes(workload, pod).next().is_some()
        || pod_affinity.len() > running.pod_affinity.len()
        || pod_anti_affinity.len() > running.pod_anti_affinity.len()
        || spreads.len() > running.spreads.len()
        || template.placement.resource_claims.iter().any(|claim| !running.resource_claims.contains(claim))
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

const MAX_COMPARED: usize = 200;
