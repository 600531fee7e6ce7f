//! Rounds a workload's proposed size to values that a person would write.
//!
//! The rounded requests go through sizing once more as targets, so that every cap holds for them too.

use super::{Doubts, Omission};
use crate::{
    api::{UpdateMode, Vpa},
    cluster::Cluster,
    model::{Container, Field, Name, PodSpec, Requirements, Resource, Role},
    sizing::{SizedPod, Sizer},
};

/// One container of the template.
pub struct ContainerSize {
    pub name: Name,
    pub role: Role,
    /// The values that are sized.
    pub resources: Requirements,
    /// Those, and the template's other values.
    pub whole: Requirements,
}

/// In the order of the template. A sidecar that is injected at admission is in no template, and is left out.
pub fn sizes(
    cluster: &Cluster,
    sizer: &Sizer,
    vpa: &Vpa,
    doubts: &Doubts,
) -> Result<Vec<ContainerSize>, Omission> {
    let pod = cluster.example_pod(&vpa.target).ok_or(Omission::Missing)?;
    let mut vpa = acting(vpa);
    let proposed = sizer.size_under(&vpa, pod).map_err(Omission::Untouched)?;
    let recommendations =
        vpa.status.recommendation.iter_mut().flat_map(|it| &mut it.container_recommendations);
    for recommended in recommendations {
        for resource in Resource::ALL.into_iter() {
            let container = proposed.spec.container(&recommended.container_name);
            let request = container.and_then(|it| it.amount(Field::Request, resource));
            let rounded = recommended.target.get(resource).and(request).map(|it| resource.rounded_up(it));
            recommended.target.set(resource, rounded.map(|it| resource.quantity(it)));
        }
    }
    let sized = sizer.size_under(&vpa, pod).map_err(Omission::Untouched)?;
    // A request that is rounded up to its limit could make the pod Guaranteed, and it could then not shrink again.
    let sized = if sized.spec.qos() == proposed.spec.qos() { sized } else { proposed };
    let rounded = with_the_rest_rounded(&sized);
    let spec = if sizer.violated_limit_range(pod, &rounded).is_none() { &rounded } else { &*sized.spec };

    let template = cluster.workload(&vpa.target).map_or(&sized.written, |workload| &workload.template.spec);
    let size = |Container { name, role, resources: in_template, .. }: &Container| {
        let (mut resources, mut whole) = (Requirements::default(), in_template.clone());
        let is_sized = |resource: &Resource| {
            *role != Role::Init
                && sizer.target(&vpa, name, *resource).is_some()
                && doubts[*resource].is_none()
        };
        for (resource, field) in
            Resource::ALL.into_iter().filter(is_sized).flat_map(|it| Field::ALL.map(|field| (it, field)))
        {
            let [value, written] = [spec, &*sized.written]
                .map(|it| it.container(name).and_then(|it| it.resources[field].get(resource)));
            // A LimitRange's default stays out of the template, unless it changes.
            let is_stated =
                field == Field::Request || in_template[field].get(resource).is_some() || value != written;
            let value = value.filter(|_| is_stated).map(|it| resource.quantity(resource.amount(it)));
            resources[field].set(resource, value);
            whole[field].set(resource, value);
        }
        ContainerSize { name: name.clone(), role: *role, resources, whole }
    };
    Ok(template.containers.iter().map(size).collect())
}

/// The VPA in a mode that sizes pods. The `minAllowed` of an earlier export must not keep a later export from falling.
fn acting(vpa: &Vpa) -> Vpa {
    let mut acting = vpa.clone();
    acting.update_policy.get_or_insert_default().update_mode = Some(UpdateMode::Initial);
    if super::files::is_exported(vpa) {
        acting.container_policies.iter_mut().for_each(|policy| policy.min_allowed = Default::default());
        let recommendations =
            acting.status.recommendation.iter_mut().flat_map(|it| &mut it.container_recommendations);
        recommendations
            .filter(|it| !it.uncapped_target.is_empty())
            .for_each(|it| it.target = it.uncapped_target.clone());
    }
    acting
}

/// A limit that has changed is rounded up, unless it equals its request. Memory that a cap has left at an odd number of
/// bytes is rounded down to whole MiB.
fn with_the_rest_rounded(SizedPod { written, spec, .. }: &SizedPod) -> PodSpec {
    let mut spec = PodSpec::clone(spec);
    for (container, written) in spec.containers.iter_mut().zip(&written.containers) {
        for resource in Resource::ALL {
            let kept = [written.limit(resource), container.amount(Field::Request, resource)];
            if let Some(limit) = container.limit(resource).filter(|limit| !kept.contains(&Some(*limit))) {
                container.resources.limits.set(resource, Some(resource.quantity(resource.rounded_up(limit))));
            }
        }
        let request = container.amount(Field::Request, Resource::Memory);
        let odd = request
            .filter(|bytes| *bytes > MEBIBYTE && request != written.amount(Field::Request, Resource::Memory));
        for (field, bytes) in Field::ALL.into_iter().zip(odd.into_iter().cycle()) {
            if container.amount(field, Resource::Memory) == Some(bytes) {
                container.resources[field]
                    .set(Resource::Memory, Some(Resource::Memory.quantity(bytes / MEBIBYTE * MEBIBYTE)));
            }
        }
    }
    spec
}

const MEBIBYTE: i64 = 1 << 20;
